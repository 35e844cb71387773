//! hyper, hyper-util and h2.

use std::{
    error::Error,
    fmt,
    io::{self, ErrorKind},
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use http::Uri;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use hyper_util::client::legacy::{self, connect::HttpConnector};
use tower_service::Service;

use super::{
    Library, Link,
    body::{Wrapped, wrapper},
    error::{chain, fill, is_or_times, superseded_as, transport_errors},
};
use crate::{
    protocol::{
        fault::Fault,
        http::inspect::{IntoPeekable, peekable_as_it_is},
    },
    replay::{
        body::{Replayable, Storage},
        record::reader::Reader,
    },
};

type ConnectError = <HttpConnector as Service<Uri>>::Error;

transport_errors!(hyper::Error, legacy::Error, h2::Error);

pub(super) const LIBRARY: Library = Library {
    read,
    describe,
    is_client: is_or_times::<legacy::ResponseFuture>,
    cut_off: |slot| fill(slot, some_error),
    ..Library::NOTHING
};

fn read(link: &Link) -> Option<Fault> {
    if let Some(error) = link.downcast_ref::<legacy::Error>() {
        // hyper-util names the connection in every error of a request that it has given to one.
        let failed_in_handshake = error.connect_info().is_none()
            && error.source().is_some_and(<dyn Error>::is::<hyper::Error>);
        return (error.is_connect() || failed_in_handshake).then(|| read_connect(link));
    }
    link.downcast_ref().map_or_else(|| link.downcast_ref().map(read_h2), read_hyper)
}

/// A failure to connect is transient unless it is shown to be permanent.
pub(super) fn read_connect(error: &Link) -> Fault {
    let is_permanent = |link: &Link| {
        // The connector gives a cause for everything but a bad scheme or a missing host.
        let is_bad_url = link.is::<ConnectError>() && link.source().is_none()
            || link
                .downcast_ref::<io::Error>()
                .is_some_and(|io| io.kind() == ErrorKind::InvalidInput);
        is_bad_url || matches!(link.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))
    };
    if chain(error).any(is_permanent) { Fault::Permanent } else { Fault::Connect }
}

fn read_hyper(error: &hyper::Error) -> Option<Fault> {
    let source = error.source();
    // Below a user error lies the request body's own error, which may be some other connection's.
    if error.is_user() || error.is_parse() {
        Some(Fault::Permanent)
    } else if error.is_canceled() {
        // Only HTTP/1 gives the connection's own error as the source, and only to a queued request.
        let was_queued = source.is_some_and(<dyn Error>::is::<hyper::Error>);
        Some(if was_queued { Fault::Unwritten } else { Fault::Canceled })
    } else if error.is_timeout() || source.is_none_or(<dyn Error>::is::<io::Error>) {
        // When a keep-alive ping or TCP itself times out, it is the connection that is lost.
        Some(Fault::ConnectionLost)
    } else {
        None
    }
}

fn read_h2(error: &h2::Error) -> Fault {
    let Some(reason) = error.reason() else {
        return if error.is_io() { Fault::ConnectionLost } else { Fault::Permanent };
    };
    if error.is_go_away() && error.is_remote() {
        Fault::GoAway { is_graceful: reason == h2::Reason::NO_ERROR }
    } else if !error.is_reset() {
        Fault::ConnectionLost
    } else if error.is_remote() && reason == h2::Reason::REFUSED_STREAM {
        Fault::Refused
    } else if error.is_remote() || error.is_library() {
        Fault::Reset(reason.into())
    } else {
        // hyper resets a stream itself when the request's body fails.
        Fault::Permanent
    }
}

fn describe(link: &Link) -> Option<String> {
    if let Some(error) = link.downcast_ref::<h2::Error>() {
        // Its own text would show the debug data of a GOAWAY.
        let frame = if error.is_go_away() { "GOAWAY" } else { "RST_STREAM" };
        let io = || error.get_io().map(|io| io.kind().to_string());
        return error.reason().map(|reason| format!("{frame} {reason:?}")).or_else(io);
    }
    if let Some(error) = link.downcast_ref::<rustls::Error>() {
        let is_certificate = matches!(error, rustls::Error::InvalidCertificate(_));
        return Some(if is_certificate { "invalid certificate" } else { "TLS error" }.into());
    }
    // Each of these prints a fixed text, and not its source.
    (link.is::<hyper::Error>() || link.is::<ConnectError>()).then(|| link.to_string())
}

/// `hyper::Error` has no constructor, but asking for an upgrade that was never offered gives one.
fn some_error() -> Option<hyper::Error> {
    let upgrade = pin!(hyper::upgrade::on(http::Request::new(())));
    match upgrade.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(refused) => refused.err(),
        Poll::Pending => None,
    }
}

/// The body of a hyper response that has passed an inspecting policy. Its errors are hyper's own.
pub struct InspectedBody(Wrapped<Incoming, Reader<Self, hyper::Error>>);

wrapper!([] InspectedBody[], Bytes, hyper::Error);
peekable_as_it_is!([] InspectedBody);

impl IntoPeekable for Incoming {
    type Peekable = InspectedBody;

    #[inline]
    fn into_peekable(self) -> InspectedBody {
        InspectedBody(Wrapped::Source(self))
    }
}
