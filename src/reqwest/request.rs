use std::{
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use http::Extensions;
use http_body::Body as _;
use reqwest::{Body, Request, Url};
use tower::BoxError;

use crate::http::{
    RequestHead,
    body::{Kept, Limits, Replayable, Storage, superseded::superseded_as},
    head::Target,
    message::{HttpRequest, Saved},
};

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
fn share(body: &mut Body) -> Body {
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

fn copy(bodiless: &Request) -> Request {
    bodiless.try_clone().expect("only a body can prevent a clone")
}

fn target(url: &Url) -> Target<'_> {
    let (scheme, authority) = (url.scheme(), url.authority());
    let path_and_query =
        url.as_str().get(scheme.len() + "://".len() + authority.len()..).unwrap_or_default();
    Target { scheme: scheme.parse().ok(), authority, path_and_query }
}

/// `extensions` are those that reqwest-middleware keeps beside the request.
pub(super) fn save(
    request: &mut Request,
    extensions: Extensions,
    limits: &Arc<Limits>,
) -> Saved<Body, Skeleton> {
    let (headers, body) = (mem::take(request.headers_mut()), request.body_mut().take());
    let rest = Skeleton { request: copy(request), has_body: body.is_some() };
    let head = RequestHead::new(request.method(), target(request.url()), &headers, extensions);
    let mut body = Kept::new(body.unwrap_or_default(), head.extensions(), limits);
    *request.headers_mut() = headers;
    *request.body_mut() = rest.has_body.then(|| body.open());
    Saved { head, body, rest }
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

    fn save(&mut self, limits: &Arc<Limits>) -> Saved<Body, Skeleton> {
        save(self, Extensions::new(), limits)
    }

    fn rebuild(saved: &mut Saved<Body, Skeleton>, _: u32) -> Self {
        rebuild(saved)
    }
}
