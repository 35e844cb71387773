use std::{
    error::Error,
    io::{self, ErrorKind},
    iter,
};

use crate::Cause;

pub(super) type Link = dyn Error + 'static;

/// No real chain is this long, but one could be a cycle.
const LONGEST_CHAIN: usize = 64;

/// A transient transport error.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fault {
    pub(crate) cause: Cause,
    /// Whether the error shows that the server never acted on the request.
    pub(crate) is_proof: bool,
}

/// What one error in a chain says.
#[cfg_attr(
    not(feature = "reqwest-middleware"),
    allow(dead_code, reason = "some come only from optional libraries")
)]
pub(super) enum Finding {
    Transient(Cause),
    Permanent,
    /// This cause, or else what lies below, may have happened to a redirected request.
    MaybeRedirected(Option<Cause>),
    /// Look further, but what lies below may have happened to any other request.
    Unproven,
}

const READERS: &[fn(&Link) -> Option<Finding>] = &[
    read_plain,
    #[cfg(feature = "hyper")]
    super::hyper::read,
    #[cfg(feature = "reqwest")]
    super::reqwest::read,
    #[cfg(feature = "reqwest-middleware")]
    super::reqwest_middleware::read,
    #[cfg(feature = "tonic")]
    super::tonic::read,
];

impl Fault {
    /// The outermost error that is recognised decides. `None` means permanent or unknown.
    pub(crate) fn of(error: &Link, redirects_are_off: bool) -> Option<Self> {
        let mut can_prove = true;
        for finding in chain(error).filter_map(|link| READERS.iter().find_map(|read| read(link))) {
            let (cause, is_ours) = match finding {
                Finding::Permanent => return None,
                Finding::Transient(cause) => (Some(cause), true),
                Finding::MaybeRedirected(cause) => (cause, redirects_are_off),
                Finding::Unproven => (None, false),
            };
            can_prove &= is_ours;
            if let Some(cause) = cause {
                let is_proof = can_prove && matches!(cause, Cause::Connect | Cause::RefusedStream);
                return Some(Self { cause, is_proof });
            }
        }
        None
    }
}

pub(super) fn chain(error: &Link) -> impl Iterator<Item = &Link> {
    iter::successors(Some(error), |link| below(*link)).take(LONGEST_CHAIN)
}

/// Like `source`, but it does not skip the error that a transparent wrapper holds.
fn below(link: &Link) -> Option<&Link> {
    #[cfg(feature = "reqwest-middleware")]
    if let Some(inner) = super::reqwest_middleware::inside(link) {
        return Some(inner);
    }
    match link.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as &Link),
        None => link.source(),
    }
}

fn read_plain(link: &Link) -> Option<Finding> {
    if link.is::<tower::timeout::error::Elapsed>() || link.is::<tokio::time::error::Elapsed>() {
        return Some(Finding::Transient(Cause::Timeout));
    }
    read_io(link.downcast_ref()?)
}

pub(super) fn read_io(error: &io::Error) -> Option<Finding> {
    use ErrorKind::*;
    match error.kind() {
        TimedOut => Some(Finding::Transient(Cause::Timeout)),
        // A bare `ConnectionRefused` does not say whose connection it was, so it proves nothing.
        ConnectionRefused | ConnectionReset | ConnectionAborted | NotConnected | BrokenPipe
        | UnexpectedEof | HostUnreachable | NetworkUnreachable | NetworkDown => {
            Some(Finding::Transient(Cause::ConnectionLost))
        }
        _ => None,
    }
}
