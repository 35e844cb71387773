//! Resumed downloads through reqwest.

use std::{
    pin::Pin,
    sync::Mutex,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::Uri;
use http_body::{Frame, SizeHint};
use reqwest::{Body, Response};
use tower::BoxError;

use super::message::as_uri;
use crate::{
    lock,
    protocol::http::{
        inspect::Inspectable,
        resume::{Resumable, ResumingBody},
    },
};

impl Resumable for Response {
    type Resumed = Self;

    fn pass(self) -> Self {
        self
    }

    fn wrap(self, wrap: impl FnOnce(Body) -> ResumingBody) -> Self {
        let (parts, body) = self.split();
        Self::join(parts, Body::wrap(Locked(Mutex::new(wrap(body)))))
    }

    fn uri(&self) -> Option<Uri> {
        as_uri(self.url())
    }
}

/// reqwest wants its bodies `Sync`.
struct Locked(Mutex<ResumingBody>);

impl http_body::Body for Locked {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Pin::new(&mut *lock(&self.0)).poll_frame(cx)
    }

    fn size_hint(&self) -> SizeHint {
        lock(&self.0).size_hint()
    }
}
