//! An in-process HTTP service that answers from a script and logs what it sees.

use std::{
    io,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use axum::body::Body;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, request::Parts};
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep};
use tower::{BoxError, Service};

use super::Shared;

#[derive(Clone)]
pub struct Reply {
    outcome: Result<u16, fn() -> BoxError>,
    headers: HeaderMap,
    body: Arc<dyn Fn() -> Body + Send + Sync>,
    delay: Duration,
}

pub fn status(status: u16) -> Reply {
    Reply {
        outcome: Ok(status),
        headers: HeaderMap::new(),
        body: Arc::new(Body::empty),
        delay: Duration::ZERO,
    }
}

pub fn error(error: fn() -> BoxError) -> Reply {
    Reply { outcome: Err(error), ..status(0) }
}

pub fn reset() -> Reply {
    error(|| io::Error::from(io::ErrorKind::ConnectionReset).into())
}

pub fn timed_out() -> Reply {
    error(|| tower::timeout::error::Elapsed::new().into())
}

impl Reply {
    pub fn header(mut self, name: &'static str, value: impl AsRef<[u8]>) -> Self {
        self.headers.append(
            HeaderName::from_static(name),
            HeaderValue::from_bytes(value.as_ref()).unwrap(),
        );
        self
    }

    pub fn body(self, body: impl Fn() -> Body + Send + Sync + 'static) -> Self {
        Self { body: Arc::new(body), ..self }
    }

    pub fn text(self, text: &'static str) -> Self {
        self.body(move || text.into())
    }

    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }
}

pub struct Seen {
    pub at: Instant,
    pub head: Parts,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
}

#[derive(Clone)]
pub struct Script {
    replies: Arc<[Reply]>,
    pub seen: Shared<Seen>,
}

/// The last reply repeats.
pub fn script(replies: impl IntoIterator<Item = Reply>) -> Script {
    Script { replies: replies.into_iter().collect(), seen: Shared::new() }
}

pub fn statuses(statuses: impl IntoIterator<Item = u16>) -> Script {
    script(statuses.into_iter().map(status))
}

impl Script {
    pub fn attempts(&self) -> usize {
        self.seen.len()
    }

    /// The milliseconds between attempts.
    pub fn gaps(&self) -> Vec<u128> {
        self.seen
            .map(|seen| seen.at)
            .windows(2)
            .map(|pair| (pair[1] - pair[0]).as_millis())
            .collect()
    }

    pub fn bodies(&self) -> Vec<Bytes> {
        self.seen.map(|seen| seen.body.clone())
    }

    pub fn header(&self, name: &str) -> Vec<Option<String>> {
        self.seen
            .map(|seen| seen.head.headers.get(name).map(|value| value.to_str().unwrap().to_owned()))
    }
}

impl<B> Service<Request<B>> for Script
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<Body>, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let this = self.clone();
        let (head, body) = request.into_parts();
        Box::pin(async move {
            let body = body.collect().await.map_err(Into::into)?;
            let count = this.seen.push(Seen {
                at: Instant::now(),
                head,
                trailers: body.trailers().cloned(),
                body: body.to_bytes(),
            });
            let reply = &this.replies[count.min(this.replies.len()) - 1];
            if !reply.delay.is_zero() {
                sleep(reply.delay).await;
            }
            let mut response = Response::builder()
                .status(reply.outcome.map_err(|error| error())?)
                .body((reply.body)())?;
            *response.headers_mut() = reply.headers.clone();
            Ok(response)
        })
    }
}
