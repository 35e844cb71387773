//! Teaches the HTTP protocol reqwest's request, response and body.

use std::{
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use http::{Extensions, HeaderMap, StatusCode, Uri, response::Parts, uri::Scheme};
use http_body::Body as _;
use reqwest::{Body, Request, Response, ResponseBuilderExt, Url};
use tower::BoxError;

use crate::{
    library::error::superseded_as,
    protocol::http::{
        exchange::HttpResponse,
        inspect::{Inspectable, peekable_as_it_is},
    },
    replay::{
        HttpRequest, Origin, Saved,
        body::{Kept, Replayable, Storage},
        head::{RequestHead, Target},
        store::Pool,
    },
};

peekable_as_it_is!([] Body);

impl Replayable for Body {
    #[inline]
    fn storage(&self) -> Storage<Self> {
        match self.as_bytes() {
            Some(_) => Storage::Memory(share),
            None => {
                Storage::Stream(|reader| Self::wrap(reader.cut_off_with(superseded_as::<BoxError>)))
            }
        }
    }
}

/// A byte body gives up its `Bytes` only to a poll, which is always ready.
pub(super) fn share(body: &mut Body) -> Body {
    let Poll::Ready(Some(Ok(frame))) =
        Pin::new(&mut *body).poll_frame(&mut Context::from_waker(Waker::noop()))
    else {
        return Body::default();
    };
    let bytes = frame.into_data().unwrap_or_default();
    *body = bytes.clone().into();
    bytes.into()
}

#[expect(missing_debug_implementations, reason = "it holds a URL")]
pub struct Skeleton {
    /// The request less its headers and body. Only `try_clone` can copy its private extensions.
    request: Request,
    has_body: bool,
}

impl Clone for Skeleton {
    fn clone(&self) -> Self {
        Self { request: copy(&self.request), has_body: self.has_body }
    }
}

pub(super) fn copy(bodiless: &Request) -> Request {
    bodiless.try_clone().expect("only a body can prevent a clone")
}

#[inline]
fn target(url: &Url) -> Target<'_> {
    let name = url.scheme();
    let authority = url.authority();
    let scheme = match name {
        "https" => Some(Scheme::HTTPS),
        "http" => Some(Scheme::HTTP),
        other => other.parse().ok(),
    };
    let path_and_query =
        url.as_str().get(name.len() + "://".len() + authority.len()..).unwrap_or_default();
    Target { scheme, authority, path_and_query }
}

/// `extensions` are those that reqwest-middleware keeps beside the request.
pub(super) fn save(
    request: &mut Request,
    extensions: Extensions,
    pool: &Arc<Pool>,
    may_resend: impl FnOnce(&RequestHead) -> bool,
) -> Saved<Body, Skeleton> {
    let headers = mem::take(request.headers_mut());
    let body = request.body_mut().take();
    let has_body = body.is_some();
    let copy = request.try_clone();
    let head = RequestHead::new(
        request.method(),
        request.version(),
        target(request.url()),
        &headers,
        extensions,
    );
    let mut body = Kept::new(body.unwrap_or_default(), &head, pool, may_resend);
    *request.headers_mut() = headers;
    if has_body {
        *request.body_mut() = Some(body.open());
    }
    Saved {
        head,
        body,
        rest: Skeleton { request: copy.expect("only a body can prevent a clone"), has_body },
    }
}

pub(super) fn rebuild(Saved { head, body, rest }: &mut Saved<Body, Skeleton>) -> Request {
    let mut request = copy(&rest.request);
    *request.headers_mut() = head.to_headers();
    *request.body_mut() = rest.has_body.then(|| body.open());
    request
}

impl HttpRequest for Request {
    type Body = Body;
    type Rest = Skeleton;

    fn save(
        &mut self,
        pool: &Arc<Pool>,
        may_resend: impl FnOnce(&RequestHead) -> bool,
    ) -> Saved<Body, Skeleton> {
        save(self, Extensions::new(), pool, may_resend)
    }

    fn rebuild(saved: &mut Saved<Body, Skeleton>) -> Self {
        rebuild(saved)
    }

    fn aim(&mut self, origin: &Origin, keeps_host: bool) {
        let aimed = format!(
            "{}://{}{}",
            origin.scheme,
            origin.authority,
            target(self.url()).path_and_query
        );
        // reqwest refuses this scheme, so a request that cannot be aimed goes nowhere.
        let aimed = Url::parse(&aimed).or_else(|_| Url::parse("invalid:upstream"));
        if let Ok(own) = aimed.map(|aimed| mem::replace(self.url_mut(), aimed)) {
            origin.set_host(self.headers_mut(), keeps_host.then(|| own.authority()));
        }
    }

    fn headers_mut(&mut self) -> &mut HeaderMap {
        self.headers_mut()
    }
}

/// An extension: this response came from a client that follows no redirects.
#[derive(Clone, Copy)]
pub(super) struct Direct;

impl Direct {
    #[cfg_attr(not(feature = "reqwest-middleware"), expect(dead_code, reason = "only it can know"))]
    /// A success is spared the allocation, unless a classifier may find fault with it.
    pub(super) fn mark(response: &mut Response, is_classified: bool) {
        if is_classified || !response.status().is_success() {
            response.extensions_mut().insert(Self);
        }
    }
}

impl HttpResponse for Response {
    type Body = Body;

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

    fn into_body(self) -> Body {
        self.into()
    }

    fn was_redirected(&self, is_own: impl FnOnce(&Uri) -> bool) -> bool {
        if self.extensions().get::<Direct>().is_some() {
            return false;
        }
        !as_uri(self.url()).is_some_and(|uri| is_own(&uri))
    }
}

/// As `Uri`s, two URLs compare without the fragment, which reqwest drops.
pub(super) fn as_uri(url: &Url) -> Option<Uri> {
    url.as_str().parse().ok()
}

impl Inspectable for Response {
    type Output = Self;
    type Peekable = Body;

    #[inline]
    fn pass(self) -> Self {
        self
    }

    fn split(self) -> (Parts, Body) {
        // The conversion drops the URL, and only a builder can make the extension that restores it.
        let mut carrier = http::Response::builder().url(self.url().clone());
        let (mut parts, body) = http::Response::from(self).into_parts();
        parts.extensions.extend(carrier.extensions_mut().map(std::mem::take).unwrap_or_default());
        (parts, body)
    }

    fn join(parts: Parts, body: Body) -> Self {
        http::Response::from_parts(parts, body).into()
    }
}
