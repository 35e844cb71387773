use std::{fmt, time::Duration};

/// What the layer did for one call.
///
/// A response that was retried, or was retryable and refused a retry, carries one in its
/// extensions. Any other response carries none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryReport {
    pub(crate) attempts: u32,
    pub(crate) waited: Duration,
    pub(crate) stop_reason: Option<StopReason>,
}

impl RetryReport {
    /// The attempts really sent, the first one included.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    /// The sum of the waits between attempts.
    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// Why the layer gave up, or `None` if the last attempt needed no retry.
    pub fn stop_reason(&self) -> Option<StopReason> {
        self.stop_reason
    }
}

/// Why a call was not retried again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StopReason {
    /// It had used all of its retries.
    Attempts,
    /// The [budget](crate::budget) had no retry to spare.
    Budget,
    /// The next wait would have ended past `max_elapsed` or the request's deadline.
    Deadline,
    /// The server asked for more waiting than `max_hinted_wait` allows.
    HintTooLong,
    /// The request may have been processed, and is not known to be idempotent.
    NotIdempotent,
    /// The request body passed a limit, so it was not kept.
    BodyTooLarge,
    /// The request body failed, or could not be opened again.
    BodyFailed,
    /// The server said not to retry.
    ServerRefused,
    /// A retry ended in a permanent error, or the inner service failed to get ready for it.
    Permanent,
}

impl StopReason {
    /// A `snake_case` name, fit for a metric's label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Attempts => "attempts",
            Self::Budget => "budget",
            Self::Deadline => "deadline",
            Self::HintTooLong => "hint_too_long",
            Self::NotIdempotent => "not_idempotent",
            Self::BodyTooLarge => "body_too_large",
            Self::BodyFailed => "body_failed",
            Self::ServerRefused => "server_refused",
            Self::Permanent => "permanent",
        }
    }
}

impl fmt::Display for StopReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
