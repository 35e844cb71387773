use std::{fmt, sync::Arc, time::Duration};

use http::HeaderMap;

use super::{
    budget::Budget,
    event::{Cause, Event, StopReason},
    schedule::{Changes, Hint, MAX_HINTED_WAIT},
};
use crate::replay::head::RequestHead;

/// Decides whether to retry a failed attempt, and when.
///
/// [`RetryPolicy`](crate::RetryPolicy) is the standard one, and its `choose_wait` covers most reasons
/// to write another. A policy is asked only about failures that its protocol found transient and
/// safe to send again, so it cannot duplicate a side effect.
/// The retry limit, the deadline and the budget are enforced around [`decide`](Self::decide).
pub trait Policy {
    /// What saves requests and reads outcomes, such as [`Http`](crate::http::Http).
    type Protocol;
    /// What the policy remembers about one call. It is created on the call's first failure.
    type State: Default;

    /// The protocol, with its settings.
    fn protocol(&self) -> &Self::Protocol;

    /// The most retries that this call may make, unless the request overrides it.
    fn max_retries(&self, attempt: &Attempt<'_>) -> u32;

    /// The most that [`max_retries`](Self::max_retries) ever gives. Past it, no body is recorded.
    fn most_retries(&self) -> u32 {
        u32::MAX
    }

    /// How long to wait before the next retry, or why there is none.
    fn decide(&self, state: &mut Self::State, attempt: &Attempt<'_>) -> Decision;

    /// No wait starts that would end more than this long after the call began.
    fn max_elapsed(&self) -> Option<Duration> {
        None
    }

    /// The longest that a server may hold a paced destination at a time.
    fn max_hinted_wait(&self) -> Duration {
        MAX_HINTED_WAIT
    }

    /// The budget that pays for retries.
    fn budget(&self) -> Option<&Arc<dyn Budget>> {
        None
    }

    /// Hears of each [`Event`].
    fn observe(&self, _event: &Event<'_>) {}
}

/// A failed attempt, as a [`Policy`] sees it.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Attempt<'a> {
    /// Which attempt this was, counting from 1.
    pub number: u32,
    /// What went wrong.
    pub cause: Cause,
    /// The wait that the server asked for.
    pub hint: Option<Hint>,
    /// The request's URI path. Empty unless the protocol is HTTP or gRPC.
    pub path: &'a str,
    /// The request's method, URI, headers and extensions, if the protocol is HTTP or gRPC.
    pub request: Option<&'a RequestHead>,
    /// The response's headers, if there was a response and the call still has it.
    pub headers: Option<&'a HeaderMap>,
    /// What the request's route changes in the standard policy's schedule.
    pub(crate) schedule: Option<&'a Changes>,
}

impl Attempt<'_> {
    /// An attempt with no hint, request or response, for a test of your own code. Set any other
    /// field afterwards.
    pub fn new(number: u32, cause: Cause) -> Self {
        Self { number, cause, hint: None, path: "", request: None, headers: None, schedule: None }
    }
}

impl fmt::Debug for Attempt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Webhook URLs carry their secret in the path.
        f.debug_struct("Attempt")
            .field("number", &self.number)
            .field("cause", &self.cause)
            .finish_non_exhaustive()
    }
}

/// What a [`Policy`] makes of a failed attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// Wait this long, then send again.
    RetryAfter(Duration),
    /// Return the outcome in hand.
    Stop(StopReason),
}
