//! Budgets: limits on retries across calls, so that retries cannot feed an outage.
//!
//! Every [`RetryPolicy`](crate::RetryPolicy) starts with its own [`StandardBudget`].

mod account;
mod bucket;
mod standard;
mod table;
mod throttle;

pub(crate) use account::Account;
pub use standard::StandardBudget;
pub use throttle::Throttle;

/// Grants or refuses retries, given how earlier attempts went.
///
/// A `destination` is the URI's host and port, or the policy's `budget_key`. It is empty for
/// requests that have neither.
pub trait Budget: Send + Sync + 'static {
    /// Hears how attempt number `attempt` of some call ended.
    fn record(&self, destination: &str, attempt: u32, signal: Signal);

    /// Answers a call that wants to retry.
    fn ask(&self, destination: &str, claim: Claim) -> Grant;

    /// Takes back a [`Grant::Retry`] that was never sent, or a [`Grant::Park`] that has ended.
    fn release(&self, _destination: &str, _grant: Grant) {}

    /// Whether a first-try success would change nothing, and so need not be recorded.
    fn is_full(&self) -> bool {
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
    /// Whether the call has spent its last backoff parked, and ends unless it may retry now.
    pub last_chance: bool,
}

/// A [`Budget`]'s answer to a [`Claim`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grant {
    /// The call lets its outcome go and retries after its backoff.
    Retry,
    /// The call keeps its outcome, waits out its backoff and asks again. That uses up one retry.
    Park,
    /// The call returns its outcome now.
    Refuse,
}
