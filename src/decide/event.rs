//! What the layer tells of a call: events while it runs, and a report at its end.

use std::{error::Error, fmt, time::Duration};

use http::StatusCode;

use crate::replay::{Obstacle, head::RequestHead};

/// One thing that the layer did for a call. Its `Debug` output is safe to log.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Event<'a> {
    /// The attempts that the call has sent.
    pub attempt: u32,
    /// What went wrong with the last one, such as its status. [`Cause::Other`] if nothing did.
    pub cause: Cause,
    /// What the layer does.
    pub action: Action,
    /// The upstream, or else the URI's host and port, without credentials. Empty if there is none.
    pub host: &'a str,
    /// The HTTP method, or the gRPC method as `shop.Orders/Get`. Empty under other protocols.
    pub method: &'a str,
    /// The request as it reached the layer. Its path and headers may hold secrets.
    pub request: Option<&'a RequestHead>,
    /// The attempt's transport error. Its text may hold the URL.
    pub error: Option<&'a (dyn Error + 'static)>,
    /// A few words on that error, or a gRPC status's name. They hold no URL, header or body.
    pub description: Option<&'a str>,
    /// The setting that would have allowed a retry, if the error showed that the request never
    /// arrived but the layer could not take the inner service's word for it.
    pub advice: Option<&'static str>,
}

impl Event<'_> {
    /// An event with no request or error, for a test of your own hook. Set any other field afterwards.
    pub fn new(attempt: u32, cause: Cause, action: Action) -> Self {
        Self {
            attempt,
            cause,
            action,
            host: "",
            method: "",
            request: None,
            error: None,
            description: None,
            advice: None,
        }
    }

    fn loggable(&self) -> (u32, Cause, Action, &str, &str, Option<&str>, Option<&str>) {
        (
            self.attempt,
            self.cause,
            self.action,
            self.host,
            self.method,
            self.description,
            self.advice,
        )
    }
}

/// The request and the error are not compared.
impl PartialEq for Event<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.loggable() == other.loggable()
    }
}

impl Eq for Event<'_> {}

impl fmt::Debug for Event<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("attempt", &self.attempt)
            .field("cause", &self.cause)
            .field("action", &self.action)
            .field("host", &self.host)
            .field("method", &self.method)
            .field("description", &self.description)
            .field("advice", &self.advice)
            .finish_non_exhaustive()
    }
}

/// What the layer does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// It sends again, this long after the failure.
    Retry(Duration),
    /// It returns the outcome in hand.
    GiveUp(StopReason),
    /// It asks for the rest of a download, this long after the body failed.
    Resume(Duration),
    /// The call has its answer after a failure, having waited this long in all.
    Recover(Duration),
    /// It sends another attempt beside a slow one.
    Hedge,
    /// It kept the next attempt in the destination's queue for this long.
    Pace(Duration),
    /// It leaves out the upstream in `host`, which keeps failing.
    Eject,
    /// It takes back the upstream in `host`, which has answered.
    Readmit,
}

/// What went wrong with an attempt. `Display` gives a short text, fit for a metric's label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// A response with this HTTP status.
    Status(StatusCode),
    /// A response with this gRPC status code.
    GrpcCode(u8),
    /// No connection could be made.
    Connect,
    /// The server refused the HTTP/2 stream.
    RefusedStream,
    /// The connection or stream was lost before a response came.
    ConnectionLost,
    /// The attempt timed out.
    Timeout,
    /// The response body ended in an error.
    BodyCutOff,
    /// Any other outcome, such as one that a classifier of yours picked out.
    Other,
}

impl Cause {
    pub(crate) const GRPC_DEADLINE_EXCEEDED: u8 = 4;

    /// A 403 is a failure only if it is for a spent quota, or the user has said so.
    pub(crate) fn is_rate_limit(self) -> bool {
        const GRPC_RESOURCE_EXHAUSTED: u8 = 8;
        matches!(
            self,
            Self::Status(StatusCode::TOO_MANY_REQUESTS | StatusCode::FORBIDDEN)
                | Self::GrpcCode(GRPC_RESOURCE_EXHAUSTED)
        )
    }

    /// Whether somebody stopped waiting for work that the server may still be doing.
    pub(crate) fn is_timeout(self) -> bool {
        matches!(
            self,
            Self::Timeout
                | Self::Status(StatusCode::GATEWAY_TIMEOUT)
                | Self::GrpcCode(Self::GRPC_DEADLINE_EXCEEDED)
        )
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => write!(f, "http_{}", status.as_u16()),
            Self::GrpcCode(code) => write!(f, "grpc_{code}"),
            Self::Connect => f.write_str("connect"),
            Self::RefusedStream => f.write_str("refused_stream"),
            Self::ConnectionLost => f.write_str("connection_lost"),
            Self::Timeout => f.write_str("timeout"),
            Self::BodyCutOff => f.write_str("body_cut_off"),
            Self::Other => f.write_str("other"),
        }
    }
}

/// What the layer did for one call.
///
/// A response that was retried or hedged, or was retryable and refused a retry, carries one in its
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
    /// The last attempt was still sending a body whose type has no error to end it with.
    BodyInUse,
    /// A download could not go on, because the resource had changed or gone.
    ResourceChanged,
    /// A download that has to start over each time had read too much again.
    RereadLimit,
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
            Self::BodyInUse => "body_in_use",
            Self::ResourceChanged => "resource_changed",
            Self::RereadLimit => "reread_limit",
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

impl From<Obstacle> for StopReason {
    fn from(obstacle: Obstacle) -> Self {
        match obstacle {
            Obstacle::TooLarge => Self::BodyTooLarge,
            Obstacle::Failed => Self::BodyFailed,
            Obstacle::InUse => Self::BodyInUse,
        }
    }
}
