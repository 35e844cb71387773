//! What the HTTP and gRPC protocols need of a request and a response, whichever library made them.

use std::{mem, sync::Arc};

use http::{Extensions, HeaderMap, Request, Response, StatusCode, Version};
use http_body::Body;

use super::{
    body::{Kept, Limits, Replayable},
    error::Fault,
    head::RequestHead,
};
use crate::{Cause, StopReason};

/// A request, kept so that it can be sent again.
#[expect(missing_debug_implementations, reason = "it holds headers and a body")]
pub struct Saved<B: Replayable, Rest> {
    pub(crate) head: RequestHead,
    pub(crate) body: Kept<B>,
    pub(crate) rest: Rest,
}

pub(crate) type SavedOf<R> = Saved<<R as HttpRequest>::Body, <R as HttpRequest>::Rest>;

impl<B: Replayable, Rest> Saved<B, Rest> {
    pub(crate) fn commit(&mut self) -> Result<(), StopReason> {
        // In an outage, a great many calls wait at once.
        self.head.flat.shrink();
        self.body.commit(self.head.extensions())
    }

    /// Whether an error proves that the server never acted on the request.
    pub(crate) fn is_unprocessed(&self, fault: Fault) -> bool {
        // A body that was read has reached some connection, so the connect error is another one's.
        fault.is_proof && !(fault.cause == Cause::Connect && self.body.was_read())
    }

    /// Why the request must not be sent again. `safe` says whether processing it twice is harmless.
    pub(crate) fn barrier(&self, safe: bool, server_refuses: bool) -> Option<StopReason> {
        if !safe {
            return Some(StopReason::NotIdempotent);
        }
        self.body
            .obstacle(self.head.extensions())
            .or(server_refuses.then_some(StopReason::ServerRefused))
    }
}

#[diagnostic::on_unimplemented(
    message = "tower-again cannot send a `{Self}` again",
    note = "an HTTP policy takes `http::Request` or, with tower-again's `reqwest` feature, `reqwest::Request`",
    note = "for any other request that is `Clone`, use `RetryPolicy::when`"
)]
pub trait HttpRequest: Sized {
    type Body: Replayable;
    /// Whatever else it takes to rebuild the request.
    type Rest;

    fn save(&mut self, limits: &Arc<Limits>) -> SavedOf<Self>;
    fn rebuild(saved: &mut SavedOf<Self>, attempt: u32) -> Self;
}

impl<B: Replayable> HttpRequest for Request<B> {
    type Body = B;
    type Rest = Version;

    #[inline]
    fn save(&mut self, limits: &Arc<Limits>) -> SavedOf<Self> {
        let head = RequestHead::new(
            self.method(),
            self.uri().into(),
            self.headers(),
            self.extensions().clone(),
        );
        let mut body = Kept::new(mem::take(self.body_mut()), head.extensions(), limits);
        *self.body_mut() = body.open();
        Saved { head, body, rest: self.version() }
    }

    fn rebuild(Saved { head, body, rest: version }: &mut SavedOf<Self>, attempt: u32) -> Self {
        let mut request = Request::new(body.open());
        *request.method_mut() = head.method().clone();
        *request.uri_mut() = head.to_uri();
        *request.version_mut() = *version;
        *request.headers_mut() = head.to_headers();
        *request.extensions_mut() = head.to_extensions(attempt);
        request
    }
}

#[diagnostic::on_unimplemented(
    message = "tower-again cannot read a `{Self}` as an HTTP response",
    note = "an HTTP policy takes `http::Response` or, with tower-again's `reqwest` feature, `reqwest::Response`"
)]
pub trait HttpResponse {
    type Body: Body;

    fn status(&self) -> StatusCode;
    fn headers(&self) -> &HeaderMap;
    fn extensions_mut(&mut self) -> &mut Extensions;
    fn into_body(self) -> Self::Body;

    /// Whether this answers some later request, after the one in `head` was redirected.
    fn was_redirected(&self, _head: &RequestHead) -> bool {
        false
    }
}

impl<B: Body> HttpResponse for Response<B> {
    type Body = B;

    #[inline]
    fn status(&self) -> StatusCode {
        self.status()
    }

    #[inline]
    fn headers(&self) -> &HeaderMap {
        self.headers()
    }

    fn extensions_mut(&mut self) -> &mut Extensions {
        self.extensions_mut()
    }

    fn into_body(self) -> B {
        self.into_body()
    }
}
