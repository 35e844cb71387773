use std::{
    fmt,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use tower_service::Service;

use super::{call::Call, future::RetryFuture, protocol::Protocol};
use crate::decide::policy::Policy;

/// The service that [`RetryLayer`](crate::RetryLayer) makes.
pub struct Retry<S, P> {
    inner: S,
    shared: Arc<Shared<S, P>>,
}

pub(super) struct Shared<S, P> {
    pub(super) policy: Arc<P>,
    /// Cloned on a call's first retry, so that a success clones nothing. It is never polled, so it
    /// reserves no capacity. The mutex spares `S` a `Sync` bound.
    pub(super) spare: Mutex<S>,
}

impl<S: Clone, P> Retry<S, P> {
    pub(super) fn new(inner: S, policy: Arc<P>) -> Self {
        let spare = Mutex::new(inner.clone());
        Self { inner, shared: Arc::new(Shared { policy, spare }) }
    }
}

impl<S, P, Req> Service<Req> for Retry<S, P>
where
    S: Service<Req> + Clone,
    P: Policy,
    P::Protocol: Protocol<Req, S::Response, S::Error>,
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
        let call = Call::start(&*self.shared.policy, &mut request);
        RetryFuture::new(self.inner.call(request), call, Arc::clone(&self.shared))
    }
}

impl<S: Clone, P> Clone for Retry<S, P> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), shared: Arc::clone(&self.shared) }
    }
}

impl<S, P: fmt::Debug> fmt::Debug for Retry<S, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A client's own `Debug` may print its default headers.
        f.debug_struct("Retry").field("policy", &self.shared.policy).finish_non_exhaustive()
    }
}
