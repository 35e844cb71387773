//! Transport errors as HTTP and gRPC see them, and when one proves that a request never arrived.

use std::{any::TypeId, error::Error};

use http::Uri;

use crate::{decide::event::Cause, drive::protocol::Advice, replay::record::Touch};

/// An error type that the layer can read. Every [`TransportError`](crate::http::TransportError) is.
pub trait Diagnose {
    /// What a classifier is shown.
    fn shown(&self) -> &(dyn Error + 'static);

    /// A few words for a log, made of nothing that the request or the server chose.
    fn describe(&self) -> Option<String>;

    /// `future` is the type of the inner service's future.
    fn diagnose(&self, future: TypeId) -> (Fault, Trust);

    /// Whether it names a URI that `is_own`. Only asked of an error that came through middleware.
    fn names(&self, _is_own: impl FnOnce(&Uri) -> bool) -> bool {
        false
    }
}

/// What a transport error comes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "hyper"), allow(dead_code, reason = "most come only from hyper"))]
pub enum Fault {
    /// Permanent or unknown.
    Permanent,
    Connect,
    /// The server reset the stream with REFUSED_STREAM.
    Refused,
    /// An HTTP/1 connection closed before the request was written.
    Unwritten,
    /// The server sent a GOAWAY. It is graceful if its code is NO_ERROR.
    GoAway {
        is_graceful: bool,
    },
    /// hyper dropped the request when its connection closed.
    Canceled,
    /// The server reset the stream with this other code.
    Reset(u32),
    ConnectionLost,
    Timeout,
}

/// How far an error can be taken to speak of the attempt's own request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trust {
    pub(crate) stack: Stack,
    /// Whether it came through reqwest, which follows redirects unless it is told not to.
    pub(crate) may_have_redirected: bool,
}

/// What stands between the layer and the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    not(feature = "reqwest-middleware"),
    allow(dead_code, reason = "some come only from it")
)]
pub(crate) enum Stack {
    /// Something that is known to make requests of its own, or to have had this one processed.
    Foreign,
    Unknown,
    /// Middleware, which may read the body, in front of a client.
    Middleware,
    PlainClient,
    /// Anything, with a watcher next to the client that has seen this request go unprocessed.
    Watched,
}

impl Fault {
    pub(crate) fn cause(self) -> Cause {
        match self {
            Self::Permanent => Cause::Other,
            Self::Connect => Cause::Connect,
            Self::Refused => Cause::RefusedStream,
            Self::Timeout => Cause::Timeout,
            _ => Cause::ConnectionLost,
        }
    }

    /// Whether a working server turned the request away, so that another connection would take it.
    pub(crate) fn is_turned_away(self) -> bool {
        matches!(self, Self::Refused | Self::GoAway { is_graceful: true } | Self::Canceled)
    }

    /// Whether this, from a client that made one request, shows that it was not processed.
    /// `is_direct` says that only the client can have touched the body.
    pub(crate) fn is_proof(self, touch: Touch, is_direct: bool) -> bool {
        match self {
            // A body that was read has reached some connection, so the error is another one's.
            Self::Connect => !matches!(touch, Touch::Polled | Touch::PolledEarly),
            Self::Refused | Self::Unwritten => true,
            // h2 gives a GOAWAY only to the streams that it disowns. hyper also gives it to a
            // request that it has just handed to h2, but then it has not polled the body.
            Self::GoAway { .. } => is_direct && touch == Touch::Polled,
            // hyper asks a body for its size before it sends the head.
            Self::Canceled => is_direct && touch == Touch::Untouched,
            Self::Permanent | Self::Reset(_) | Self::ConnectionLost | Self::Timeout => false,
        }
    }
}

/// What the user has said about the inner service.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Assurances {
    pub(crate) one_request_per_attempt: bool,
    pub(crate) redirects_are_off: bool,
}

impl Assurances {
    /// `Ok` if the request was never processed. Otherwise, the setting that would show it, if any.
    pub(crate) fn proof(
        self,
        (fault, trust): (Fault, Trust),
        touch: Touch,
    ) -> Result<(), Option<Advice>> {
        match trust.stack {
            Stack::Watched => Ok(()),
            Stack::Foreign => Err(None),
            stack if !fault.is_proof(touch, stack == Stack::PlainClient) => Err(None),
            _ if trust.may_have_redirected && !self.redirects_are_off => {
                Err(Some(Advice::RedirectsAreOff))
            }
            Stack::Unknown if !self.one_request_per_attempt => {
                Err(Some(Advice::OneRequestPerAttempt))
            }
            _ => Ok(()),
        }
    }
}
