use std::sync::Arc;

use tower_layer::Layer;

use super::service::Retry;

/// Adds retries to any Tower service that is `Clone`.
///
/// Unlike `tower::retry::RetryLayer`, it comes with policies, and it can retry requests that
/// cannot be cloned. The response and error types stay the inner service's own.
#[derive(Debug)]
pub struct RetryLayer<P> {
    policy: Arc<P>,
}

impl<P> RetryLayer<P> {
    /// Every service that this layer makes shares `policy`, and so its budget.
    pub fn new(policy: P) -> Self {
        Self { policy: Arc::new(policy) }
    }
}

impl<P> Clone for RetryLayer<P> {
    fn clone(&self) -> Self {
        Self { policy: Arc::clone(&self.policy) }
    }
}

impl<S: Clone, P> Layer<S> for RetryLayer<P> {
    type Service = Retry<S, P>;

    fn layer(&self, inner: S) -> Retry<S, P> {
        Retry::new(inner, Arc::clone(&self.policy))
    }
}
