use std::{fmt, time::Duration};

use http::StatusCode;

use super::report::StopReason;

/// One retry or one giving-up. It holds nothing of the request but its host, so it is safe to log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event<'a> {
    /// The attempt that failed, counting from 1.
    pub attempt: u32,
    /// What went wrong with it.
    pub cause: Cause,
    /// What the layer does about it.
    pub action: Action,
    /// The URI's host and port, without credentials. Empty if the request has none.
    pub host: &'a str,
}

/// What the layer does about a failed attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// It sends again, this long after the failure.
    Retry(Duration),
    /// It returns the outcome in hand.
    GiveUp(StopReason),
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
