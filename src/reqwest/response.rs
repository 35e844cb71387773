use http::{Extensions, HeaderMap, StatusCode, Uri, response::Parts};
use reqwest::{Body, Response, ResponseBuilderExt};

use crate::http::{RequestHead, inspect::Inspectable, message::HttpResponse};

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

    fn was_redirected(&self, head: &RequestHead) -> bool {
        // As `Uri`s they compare without the fragment, which reqwest drops.
        !self.url().as_str().parse::<Uri>().is_ok_and(|uri| uri == *head.uri())
    }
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
