use std::{
    error::Error,
    io::{self, ErrorKind},
};

use hyper_util::client::legacy::{self, pool};

use super::fault::{Finding, Link, chain, read_io};
use crate::Cause;

transport_errors!(hyper::Error, legacy::Error, h2::Error);

pub(super) fn read(link: &Link) -> Option<Finding> {
    if let Some(error) = link.downcast_ref::<legacy::Error>() {
        return error.is_connect().then(|| read_connect(link));
    }
    link.downcast_ref().map_or_else(|| link.downcast_ref().map(read_h2), read_hyper)
}

/// DNS and certificate failures have no type of their own, so the innermost `io::Error` decides.
pub(super) fn read_connect(error: &Link) -> Finding {
    let kind = chain(error)
        .filter_map(|link| link.downcast_ref::<io::Error>())
        .last()
        .map(io::Error::kind);
    let is_transient = match kind {
        Some(kind) => {
            !matches!(kind, ErrorKind::InvalidData | ErrorKind::InvalidInput | ErrorKind::Other)
        }
        // HTTP/2 calls share one connect. When it fails, all but the first get only the pool's error.
        None => chain(error)
            .any(|link| link.is::<pool::Error>() || link.is::<tower::timeout::error::Elapsed>()),
    };
    if is_transient { Finding::Transient(Cause::Connect) } else { Finding::Permanent }
}

fn read_hyper(error: &hyper::Error) -> Option<Finding> {
    // Below a user error lies the request body's own error, which may be some other connection's.
    if error.is_user() || error.is_parse() {
        Some(Finding::Permanent)
    } else if error.is_canceled() || error.source().is_none() || has_gone_quiet(error) {
        Some(Finding::Transient(Cause::ConnectionLost))
    } else {
        None
    }
}

/// When a keep-alive ping or TCP itself times out, the connection is lost, not just one attempt.
fn has_gone_quiet(error: &hyper::Error) -> bool {
    let io = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    error.is_timeout() || io.is_some_and(|io| io.kind() == ErrorKind::TimedOut)
}

fn read_h2(error: &h2::Error) -> Finding {
    if let Some(io) = error.get_io() {
        return read_io(io).unwrap_or(Finding::Permanent);
    }
    let is_our_own_reset = error.is_reset() && !error.is_remote() && !error.is_library();
    match error.reason() {
        Some(h2::Reason::REFUSED_STREAM) if error.is_reset() && error.is_remote() => {
            Finding::Transient(Cause::RefusedStream)
        }
        // A GOAWAY is no proof: hyper also gives the connection's error to a request that it has
        // already handed to h2, and that the server may have run.
        Some(_) if !is_our_own_reset => Finding::Transient(Cause::ConnectionLost),
        _ => Finding::Permanent,
    }
}
