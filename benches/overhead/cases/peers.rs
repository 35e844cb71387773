//! The peers, each set up as its documentation recommends, with 3 retries.

use std::{
    fmt::Debug,
    future::{Ready, ready},
    sync::Arc,
    time::Duration,
};

use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use http_body::Body;
use http_body_util::{BodyExt, Full};
use tokio::time::Sleep;
use tower::{
    Layer, Service, ServiceExt,
    retry::{
        Policy, Retry,
        backoff::{Backoff, ExponentialBackoff, ExponentialBackoffMaker, MakeBackoff},
        budget::{Budget, TpsBudget},
    },
    util::rng::HasherRng,
};

use super::{Run, repeat};

const FIRST_WAIT: Duration = Duration::from_millis(100);

pub trait Reply {
    fn failed(&self) -> bool;
}

impl Reply for u64 {
    fn failed(&self) -> bool {
        false
    }
}

impl<B> Reply for Response<B> {
    fn failed(&self) -> bool {
        self.status().is_server_error()
    }
}

/// The least that `tower::retry` can do: count.
#[derive(Clone)]
pub struct Counter(u32);

pub fn tower_counter<S>(service: S) -> Retry<Counter, S> {
    Retry::new(Counter(3), service)
}

impl<Req: Clone, Res: Reply, E> Policy<Req, Res, E> for Counter {
    type Future = Ready<()>;

    fn retry(&mut self, _: &mut Req, outcome: &mut Result<Res, E>) -> Option<Ready<()>> {
        if outcome.as_ref().is_ok_and(|reply| !reply.failed()) {
            return None;
        }
        self.0 = self.0.checked_sub(1)?;
        Some(ready(()))
    }

    fn clone_request(&mut self, request: &Req) -> Option<Req> {
        Some(request.clone())
    }
}

/// `tower::retry` with its own backoff and budget.
#[derive(Clone)]
pub struct Budgeted {
    left: u32,
    backoff: ExponentialBackoff,
    budget: Arc<TpsBudget>,
}

pub fn tower_budgeted<S>(service: S, budget: TpsBudget) -> Retry<Budgeted, S> {
    let mut maker = ExponentialBackoffMaker::new(
        FIRST_WAIT,
        Duration::from_secs(10),
        0.5,
        HasherRng::default(),
    )
    .unwrap();
    Retry::new(
        Budgeted { left: 3, backoff: maker.make_backoff(), budget: Arc::new(budget) },
        service,
    )
}

impl<Req: Clone, Res: Reply, E> Policy<Req, Res, E> for Budgeted {
    type Future = Sleep;

    fn retry(&mut self, _: &mut Req, outcome: &mut Result<Res, E>) -> Option<Sleep> {
        if outcome.as_ref().is_ok_and(|reply| !reply.failed()) {
            self.budget.deposit();
            return None;
        }
        self.left = self.left.checked_sub(1)?;
        self.budget.withdraw().then(|| self.backoff.next_backoff())
    }

    fn clone_request(&mut self, request: &Req) -> Option<Req> {
        Some(request.clone())
    }
}

pub fn resilience<Req, S>(
    service: S,
) -> tower_resilience_retry::Retry<S, Req, S::Response, S::Error>
where
    S: Service<Req, Response: Reply + 'static, Error: 'static>,
    Req: 'static,
{
    let builder = tower_resilience_retry::RetryLayer::builder()
        .max_attempts(4)
        .exponential_backoff(FIRST_WAIT);
    builder.retry_on_response(Reply::failed).build().layer(service)
}

pub fn backon<Req: Clone, S>(service: S, request: impl Fn() -> Req + 'static) -> Run
where
    S: Service<Req, Error: Debug> + Clone + 'static,
{
    repeat(async move || {
        let request = std::hint::black_box(request());
        (|| service.clone().oneshot(request.clone()))
            .retry(ExponentialBuilder::default())
            .await
            .unwrap()
    })
}

/// What axum and tonic users write today: collect the body, so that `tower::retry` can clone it.
#[derive(Clone)]
pub struct Collect<S>(pub S);

impl<S, B> Service<Request<B>> for Collect<S>
where
    S: Service<Request<Full<Bytes>>, Future: Send> + Clone + Send + 'static,
    B: Body<Data = Bytes, Error: Debug> + Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(
        &mut self,
        cx: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let fresh = self.0.clone();
        let mut ready = std::mem::replace(&mut self.0, fresh);
        Box::pin(async move {
            let (head, body) = request.into_parts();
            let body = body.collect().await.unwrap().to_bytes();
            ready.call(Request::from_parts(head, Full::new(body))).await
        })
    }
}
