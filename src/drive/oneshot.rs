//! `oneshot`, in a form that can be spawned whatever the inner service's type.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::service::Retry;

impl<S, P> Retry<S, P> {
    /// Waits until the service is ready and calls it once, as `tower::ServiceExt::oneshot` does.
    ///
    /// Tower's future cannot be awaited in a spawned task if the inner service's type mentions
    /// `BoxError`, as a `BoxCloneService` does: the compiler finds it "not general enough".
    pub fn oneshot<Req>(self, request: Req) -> Oneshot<Self, Req>
    where
        Self: Service<Req>,
    {
        Oneshot { waiting: Some((self, request)), call: None }
    }
}

pin_project! {
    /// The future of [`Retry::oneshot`].
    // `Call` says why the future's type is a parameter.
    #[must_use = "a future does nothing unless it is polled"]
    #[allow(missing_debug_implementations, reason = "it holds a request")]
    pub struct Oneshot<S, Req, F = <S as Service<Req>>::Future> {
        waiting: Option<(S, Req)>,
        #[pin]
        call: Option<F>,
    }
}

impl<S: Service<Req>, Req> Future for Oneshot<S, Req> {
    type Output = Result<S::Response, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if let Some((service, _)) = this.waiting {
            ready!(service.poll_ready(cx))?;
            this.call.set(this.waiting.take().map(|(mut service, request)| service.call(request)));
        }
        this.call.as_pin_mut().expect("polled after it had finished").poll(cx)
    }
}
