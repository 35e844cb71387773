//! What a call asks of a budget, and what it tells one.

use std::{mem, sync::Arc, time::Duration};

/// Grants or refuses retries, given how earlier attempts went.
///
/// A `destination` is the URI's host and port, or the policy's `budget_key`. It is empty for
/// requests that have neither.
pub trait Budget: Send + Sync + 'static {
    /// Hears how attempt number `attempt` of some call ended.
    fn record(&self, destination: &str, attempt: u32, signal: Signal);

    /// Answers a call that wants to retry.
    fn ask(&self, destination: &str, claim: Claim) -> Grant;

    /// Takes back a [`Grant::Retry`] that was never sent, or a wait that has ended.
    fn release(&self, _destination: &str, _grant: Grant) {}

    /// Whether a call that has not failed may send a hedge. That takes nothing from the budget.
    fn allows_hedge(&self, _destination: &str) -> bool {
        true
    }

    /// Whether a retry that it has granted should not leave just yet. The call asks again soon, for
    /// up to half a second.
    fn holds_back(&self, _destination: &str) -> bool {
        false
    }

    /// Whether a first-try success would change nothing, and so need not be recorded.
    fn is_full(&self) -> bool {
        false
    }

    /// Whether a gRPC call is recorded by the status in its trailers. Otherwise it counts as a
    /// success once its response headers arrive, which spares it a wrapped body.
    fn counts_trailers(&self) -> bool {
        false
    }
}

/// How an attempt ended. Permanent errors, and failures that are unsafe to retry, give no signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// An answer that is not a transient failure, an HTTP 404 included.
    Success,
    /// A gRPC status that is neither OK nor retryable.
    Rejection,
    /// A transient failure other than a timeout.
    Failure,
    /// A timeout, an HTTP 504 or gRPC's DEADLINE_EXCEEDED.
    Timeout,
}

/// A call's request for one retry.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Claim {
    /// The attempts that the call has sent.
    pub attempts: u32,
    /// Whether the last of them ended in [`Signal::Timeout`].
    pub timed_out: bool,
    /// Whether it ended in a 429, a 403 or gRPC's RESOURCE_EXHAUSTED.
    pub rate_limited: bool,
    /// Whether the server has said when to come back.
    pub has_hint: bool,
    /// Whether the call has spent its last backoff waiting, and will not ask again.
    pub last_chance: bool,
    /// Whether the last attempt ended in a response that the call still holds. An error holds
    /// nothing, but a response holds a connection or a stream.
    pub holds_response: bool,
    /// Whether the call has already been told to wait for this retry.
    pub is_waiting: bool,
    /// Whether one of its backoffs has just ended. After [`Grant::Wait`] it also asks in between.
    pub is_due: bool,
    /// The time since the call's first failure.
    pub failing_for: Duration,
}

impl Claim {
    /// The claim that follows an error, for a test of your own budget. Set any other field
    /// afterwards.
    pub fn new(attempts: u32) -> Self {
        Self {
            attempts,
            timed_out: false,
            rate_limited: false,
            has_hint: false,
            last_chance: false,
            holds_response: false,
            is_waiting: false,
            is_due: false,
            failing_for: Duration::ZERO,
        }
    }
}

/// A [`Budget`]'s answer to a [`Claim`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Grant {
    /// The call lets its outcome go and retries after its backoff.
    Retry,
    /// The call keeps its outcome, waits out its backoff and asks again. That uses up one retry.
    Park,
    /// Like `Park`, but the call lets a response go, and asks often. Having no response to return,
    /// it then sends one more attempt in the end, whatever the budget says.
    Wait,
    /// The call returns its outcome now.
    Refuse,
}

/// One call's dealings with a budget. Dropping it gives back whatever the call has not used.
pub(crate) struct Account {
    budget: Arc<dyn Budget>,
    destination: Box<str>,
    held: Option<Grant>,
}

impl Account {
    pub(crate) fn open(budget: &Arc<dyn Budget>, destination: Box<str>) -> Self {
        Self { budget: Arc::clone(budget), destination, held: None }
    }

    pub(crate) fn record(&self, attempt: u32, signal: Signal) {
        self.budget.record(&self.destination, attempt, signal);
    }

    pub(crate) fn ask(&mut self, claim: Claim) -> Grant {
        self.release();
        let grant = self.budget.ask(&self.destination, claim);
        self.held = Some(grant).filter(|&grant| grant != Grant::Refuse);
        grant
    }

    pub(crate) fn allows_hedge(&self) -> bool {
        self.budget.allows_hedge(&self.destination)
    }

    pub(crate) fn is_held_back(&self) -> bool {
        self.budget.holds_back(&self.destination)
    }

    pub(crate) fn spend(&mut self) {
        self.held = None;
    }

    pub(crate) fn release(&mut self) {
        if let Some(grant) = mem::take(&mut self.held) {
            self.budget.release(&self.destination, grant);
        }
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.release();
    }
}
