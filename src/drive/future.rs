use std::{
    fmt,
    marker::PhantomData,
    ops::ControlFlow::Break,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::{
    call::{Call, Outcome},
    protocol::Protocol,
    service::Shared,
};
use crate::{
    decide::{policy::Policy, report::StopReason},
    lock,
};

pin_project! {
    /// The future of [`Retry`](crate::Retry). Dropping it stops the attempt or the wait.
    ///
    /// Write it as `RetryFuture<S, P, Req>`. The other parameters follow from those.
    // `Call` says why they are parameters.
    pub struct RetryFuture<
        S, P, Req,
        F = <S as Service<Req>>::Future,
        C = Call<P, Req, <S as Service<Req>>::Response, <S as Service<Req>>::Error>,
    > {
        #[pin]
        attempt: Option<F>,
        call: C,
        shared: Arc<Shared<S, P>>,
        // The instance that sends this call's retries.
        sender: Option<Box<S>>,
        request: PhantomData<fn(Req)>,
    }
}

impl<S, P, Req> RetryFuture<S, P, Req>
where
    S: Service<Req> + Clone,
    P: Policy<Protocol: Protocol<Req, S::Response, S::Error>>,
{
    #[inline]
    pub(super) fn new(
        first: S::Future,
        call: Call<P, Req, S::Response, S::Error>,
        shared: Arc<Shared<S, P>>,
    ) -> Self {
        Self { attempt: Some(first), call, shared, sender: None, request: PhantomData }
    }
}

impl<S, P, Req> Future for RetryFuture<S, P, Req>
where
    S: Service<Req> + Clone,
    P: Policy<Protocol: Protocol<Req, S::Response, S::Error>>,
{
    type Output = Outcome<P, Req, S::Response, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let policy = &*this.shared.policy;
        if let Poll::Ready(outcome) = this.call.poll_cutoff(policy, cx) {
            this.attempt.set(None);
            return Poll::Ready(outcome);
        }
        loop {
            if let Some(attempt) = this.attempt.as_mut().as_pin_mut() {
                let outcome = ready!(attempt.poll(cx));
                // A finished future may still hold inner capacity, such as a concurrency permit.
                this.attempt.set(None);
                if let Break(outcome) = this.call.settle(policy, outcome) {
                    return Poll::Ready(outcome);
                }
            }
            if let Break(outcome) = ready!(this.call.poll_interlude(policy, cx)) {
                return Poll::Ready(outcome);
            }
            let sender =
                this.sender.get_or_insert_with(|| Box::new(lock(&this.shared.spare).clone()));
            if let Err(error) = ready!(sender.poll_ready(cx)) {
                return Poll::Ready(this.call.finish(
                    policy,
                    Err(error),
                    Some(StopReason::Permanent),
                ));
            }
            this.attempt.set(Some(sender.call(this.call.rebuild(policy))));
        }
    }
}

impl<S, P, Req, F, C> fmt::Debug for RetryFuture<S, P, Req, F, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RetryFuture")
            .field("sending", &self.attempt.is_some())
            .finish_non_exhaustive()
    }
}
