//! The settings that HTTP and gRPC policies have in common.

use std::{borrow::Cow, fmt, sync::Arc};

use super::{RequestHead, body::Limits};
use crate::RetryPolicy;

type BudgetKey = dyn Fn(&RequestHead) -> String + Send + Sync;

#[derive(Clone, Default)]
pub struct Outbound {
    pub(crate) limits: Arc<Limits>,
    budget_key: Option<Arc<BudgetKey>>,
}

impl Outbound {
    pub(crate) fn destination<'a>(&self, head: &'a RequestHead) -> Cow<'a, str> {
        self.budget_key.as_ref().map_or_else(|| head.host().into(), |key| key(head).into())
    }
}

/// A protocol that sends HTTP requests.
pub trait HttpOrGrpc {
    fn outbound(&mut self) -> &mut Outbound;
}

impl<C: HttpOrGrpc> RetryPolicy<C> {
    /// Limits the bytes recorded of one streamed request body. Default: 5 MiB.
    ///
    /// A larger body is still sent whole, once. See [`Reopen`](super::Reopen) to retry it.
    pub fn max_body_bytes(mut self, bytes: usize) -> Self {
        self.protocol.outbound().limits.change(Some(bytes), None);
        self
    }

    /// Limits the bytes recorded of all streamed request bodies at once. Default: 64 MiB.
    pub fn max_total_body_bytes(mut self, bytes: usize) -> Self {
        self.protocol.outbound().limits.change(None, Some(bytes));
        self
    }

    /// Chooses the budget's bucket for a request. Default: the URI's host and port, if it has them.
    pub fn budget_key(
        mut self,
        key: impl Fn(&RequestHead) -> String + Send + Sync + 'static,
    ) -> Self {
        self.protocol.outbound().budget_key = Some(Arc::new(key));
        self
    }
}

impl fmt::Debug for Outbound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbound").field("limits", &self.limits).finish_non_exhaustive()
    }
}
