//! A response as the rules see it, and an attempt as a classifier sees it.

use std::{error::Error, fmt};

use http::{Extensions, HeaderMap, Response, StatusCode, Uri, header::CONTENT_TYPE};
use http_body::Body;

use crate::replay::head::RequestHead;

/// One attempt's request and outcome, as an HTTP [`Classifier`](crate::Classifier) sees them.
#[derive(Clone, Copy)]
pub struct Exchange<'a> {
    pub(super) request: &'a RequestHead,
    pub(super) outcome: Result<(StatusCode, &'a HeaderMap), &'a (dyn Error + 'static)>,
    pub(super) body: Option<&'a [u8]>,
}

impl<'a> Exchange<'a> {
    /// The request's method, URI, headers and extensions.
    pub fn request(&self) -> &'a RequestHead {
        self.request
    }

    /// The response's status, or `None` if the attempt ended in an error.
    pub fn status(&self) -> Option<StatusCode> {
        self.outcome.ok().map(|(status, _)| status)
    }

    /// The response's headers, or `None` if the attempt ended in an error.
    pub fn headers(&self) -> Option<&'a HeaderMap> {
        self.outcome.ok().map(|(_, headers)| headers)
    }

    /// The start of the response's body, if its status was given to
    /// [`inspect_body`](crate::RetryPolicy::inspect_body).
    pub fn body(&self) -> Option<&'a [u8]> {
        self.body
    }

    /// Whether [`body`](Self::body) contains `text`.
    pub fn body_contains(&self, text: impl AsRef<[u8]>) -> bool {
        self.body.is_some_and(|body| memchr::memmem::find(body, text.as_ref()).is_some())
    }

    /// The error that the attempt ended in.
    pub fn error(&self) -> Option<&'a (dyn Error + 'static)> {
        self.outcome.err()
    }
}

impl fmt::Debug for Exchange<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A reqwest error prints its full URL, so the error is left out with the headers and body.
        f.debug_struct("Exchange")
            .field("request", self.request)
            .field("status", &self.status())
            .finish_non_exhaustive()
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

    /// Whether this answers some later request, after a redirect from a URI that `is_own`.
    fn was_redirected(&self, _is_own: impl FnOnce(&Uri) -> bool) -> bool {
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

/// Whether the content type is one of `names`, with or without parameters.
pub(super) fn has_type(headers: &HeaderMap, names: &[&str]) -> bool {
    let Some(value) = headers.get(CONTENT_TYPE) else { return false };
    let start = |name: &str| value.as_bytes().get(..name.len());
    names
        .iter()
        .any(|name| start(name).is_some_and(|start| start.eq_ignore_ascii_case(name.as_bytes())))
}
