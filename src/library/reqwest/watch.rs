//! The last middleware before the client. It sees how far hyper got with each request.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Extensions, Method};
use http_body::{Frame, SizeHint};
use reqwest::{Body, Request, Response};
use reqwest_middleware::{Middleware, Next, Result};

use crate::{library::error::diagnose, protocol::fault::Stack, replay::record::Touch};

/// An extension: what became of all the requests that the middleware have sent in one attempt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Delivery {
    Unprocessed,
    MayBeProcessed,
}

pub(super) struct Watch;

#[async_trait::async_trait]
impl Middleware for Watch {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let touches = watch(&mut request);
        // It stands even if this future is dropped.
        let earlier = extensions.insert(Delivery::MayBeProcessed);
        let outcome = next.run(request, extensions).await;
        if let Err(error) = &outcome
            && earlier != Some(Delivery::MayBeProcessed)
        {
            let touch = touches.map_or(Touch::Unknown, |touches| touches.latest());
            if diagnose(error, Stack::PlainClient).0.is_proof(touch, true) {
                extensions.insert(Delivery::Unprocessed);
            }
        }
        outcome
    }
}

/// Reads need no proof. A write with no body gets an empty one, which hyper then has to poll.
fn watch(request: &mut Request) -> Option<Arc<Touches>> {
    let takes_a_body = matches!(*request.method(), Method::POST | Method::PUT | Method::PATCH);
    if request.method().is_safe() || request.body().is_none() && !takes_a_body {
        return None;
    }
    let body = request.body_mut().take().unwrap_or_default();
    let touches = Arc::<Touches>::default();
    *request.body_mut() = Some(Body::wrap(WatchedBody { body, touches: Arc::clone(&touches) }));
    Some(touches)
}

#[derive(Default)]
struct Touches {
    sized: AtomicBool,
    polled: AtomicBool,
}

impl Touches {
    fn latest(&self) -> Touch {
        match (self.sized.load(Relaxed), self.polled.load(Relaxed)) {
            (_, true) => Touch::Polled,
            (true, false) => Touch::Sized,
            (false, false) => Touch::Untouched,
        }
    }
}

struct WatchedBody {
    body: Body,
    touches: Arc<Touches>,
}

impl http_body::Body for WatchedBody {
    type Data = Bytes;
    type Error = reqwest::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<reqwest::Result<Frame<Bytes>>>> {
        self.touches.polled.store(true, Relaxed);
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.touches.polled.load(Relaxed) && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.touches.sized.store(true, Relaxed);
        self.body.size_hint()
    }
}
