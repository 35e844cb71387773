use std::{
    fmt,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use tower_service::Service;

use super::{call::Call, future::RetryFuture, protocol::Protocol};
use crate::{decide::policy::Policy, lock};

/// The service that [`RetryLayer`](crate::RetryLayer) makes.
pub struct Retry<S, P> {
    inner: S,
    shared: Arc<Shared<S, P>>,
    /// Threads that count references on one `Arc` slow each other down, so a clone that proves
    /// long-lived, by getting a second call, takes a `Shared` of its own. Zero once it has one.
    calls_until_own: u8,
}

pub(super) struct Shared<S, P> {
    pub(super) policy: Arc<P>,
    /// Cloned on a call's first retry, so that a success clones nothing. It is never polled, so it
    /// reserves no capacity. The mutex spares `S` a `Sync` bound.
    pub(super) spare: Mutex<S>,
}

impl<S: Clone, P> Shared<S, P> {
    fn new(service: &S, policy: Arc<P>) -> Arc<Self> {
        Arc::new(Self { policy, spare: Mutex::new(service.clone()) })
    }
}

impl<S: Clone, P> Retry<S, P> {
    pub(super) fn new(inner: S, policy: Arc<P>) -> Self {
        Self { shared: Shared::new(&inner, policy), inner, calls_until_own: 0 }
    }

    fn count_call(&mut self) {
        self.calls_until_own -= 1;
        if self.calls_until_own == 0 {
            let own = Shared::new(&*lock(&self.shared.spare), Arc::clone(&self.shared.policy));
            self.shared = own;
        }
    }
}

/// Just `S`, but the compiler sees that only once it has inferred `Req`.
///
/// Without the delay, an unsupported body or error gives a bare "no method named `call`". With it,
/// the error names the type and the trait that it lacks.
type Late<S, Req> = <Req as Known<S>>::Then;

pub trait Known<S> {
    type Then;
}

impl<S, Req> Known<S> for Req {
    type Then = S;
}

impl<S, P, Req> Service<Req> for Retry<S, P>
where
    S: Service<Req> + Clone,
    P: Policy,
    P::Protocol: Protocol<
            Req,
            <Late<S, Req> as Service<Req>>::Response,
            <Late<S, Req> as Service<Req>>::Error,
        >,
{
    type Response = <P::Protocol as Protocol<Req, S::Response, S::Error>>::Response;
    type Error = S::Error;
    type Future = RetryFuture<S, P, Req>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, mut request: Req) -> Self::Future {
        if self.calls_until_own > 0 {
            self.count_call();
        }
        let call = Call::start(&*self.shared.policy, &mut request);
        RetryFuture::new(self.inner.call(request), call, Arc::clone(&self.shared))
    }
}

impl<S: Clone, P> Clone for Retry<S, P> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), shared: Arc::clone(&self.shared), calls_until_own: 2 }
    }
}

impl<S, P: fmt::Debug> fmt::Debug for Retry<S, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A client's own `Debug` may print its default headers.
        f.debug_struct("Retry").field("policy", &self.shared.policy).finish_non_exhaustive()
    }
}
