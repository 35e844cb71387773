//! Tower services with in-memory requests, and bare operations.

use std::{
    cell::Cell,
    convert::Infallible,
    fmt::Debug,
    future::{Ready, ready},
    hint::black_box,
    thread,
    time::Duration,
};

use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, Uri};
use http_body_util::Empty;
use tower::{Layer, Service, ServiceExt, retry::budget::TpsBudget, service_fn};
use tower_again::{Policy, Protocol, RetryLayer, RetryPolicy};

use super::{
    BARE, Case, FLOOR, OURS, Run, calls, floor,
    peers::{self, Reply},
    repeat,
};

pub type Get = Request<Empty<Bytes>>;

const HEADERS: [(&str, &str); 8] = [
    ("accept", "application/json"),
    ("accept-encoding", "gzip, br"),
    ("authorization", "Bearer 4f9c2a7e1b8d43c6a05e9f7d2c1b3a68"),
    ("content-type", "application/json"),
    ("user-agent", "orders-service/2.14.0"),
    ("traceparent", "00-7b1f0c9e5d3a48269c4e8a1f6b2d7035-5e2a9c4f1d8b3670-01"),
    ("x-request-id", "c1d4a9e2-6b37-4f58-9a02-7e5d3c8b1f46"),
    ("x-tenant", "north-7"),
];

/// Returns a function that parses `count` headers, as code that builds each request does.
pub fn headers(count: usize) -> impl Fn() -> HeaderMap + Clone + Send {
    let name = |index: usize| {
        if index < 8 { HEADERS[index].0.to_owned() } else { format!("x-extra-{index}") }
    };
    let texts: Vec<(String, &str)> =
        (0..count).map(|index| (name(index), HEADERS[index % 8].1)).collect();
    move || {
        texts
            .iter()
            .map(|(name, value)| {
                (HeaderName::try_from(name).unwrap(), HeaderValue::from_str(value).unwrap())
            })
            .collect()
    }
}

pub fn get(headers: impl Fn() -> HeaderMap + Clone) -> impl Fn() -> Get + Clone {
    let uri: Uri = "http://orders.internal:8080/v1/orders/1842?expand=items".parse().unwrap();
    move || {
        let mut request = Request::new(Empty::new());
        *request.uri_mut() = uri.clone();
        *request.headers_mut() = headers();
        request
    }
}

pub fn answer<Req>(
    request: Req,
    status: StatusCode,
) -> Ready<Result<Response<Empty<Bytes>>, Infallible>> {
    black_box(&request);
    let mut response = Response::new(Empty::new());
    *response.status_mut() = black_box(status);
    ready(Ok(response))
}

fn against_all<Req, S, P>(
    title: &str,
    target: Option<f64>,
    service: S,
    policy: P,
    request: impl Fn() -> Req + Clone + 'static,
) -> Case
where
    Req: Clone + Send + 'static,
    S: Service<Req, Response: Reply + Send, Error: Clone + Debug + Send, Future: Send>
        + Clone
        + Send
        + 'static,
    P: Policy<Protocol: Protocol<Req, S::Response, S::Error>> + 'static,
{
    let contenders = vec![
        (BARE, calls(service.clone(), request.clone())),
        (OURS, calls(RetryLayer::new(policy).layer(service.clone()), request.clone())),
        ("tower-counter", calls(peers::tower_counter(service.clone()), request.clone())),
        (
            "tower-budgeted",
            calls(peers::tower_budgeted(service.clone(), TpsBudget::default()), request.clone()),
        ),
        ("tower-resilience", calls(peers::resilience(service.clone()), request.clone())),
        ("backon", peers::backon(service, request)),
    ];
    Case::new(title, target, contenders)
}

fn plain_get(
    title: &str,
    target: Option<f64>,
    headers: impl Fn() -> HeaderMap + Clone + 'static,
) -> Case {
    let ok = service_fn(|request: Get| answer(request, StatusCode::OK));
    let mut case = against_all(title, target, ok, RetryPolicy::http(), get(headers.clone()));
    case.contenders.push((FLOOR, calls(ok.map_request(floor::copy_head), get(headers))));
    case
}

/// Each thread makes every call, on its own clone of one service.
fn on_two_threads<S: Service<Get, Error: Debug> + Clone + Send + 'static>(service: S) -> Run {
    Box::new(move |count| {
        thread::scope(|scope| {
            for service in [service.clone(), service.clone()] {
                scope.spawn(move || calls(service, get(HeaderMap::new))(count));
            }
        });
    })
}

pub fn cases() -> Vec<Case> {
    let ok = service_fn(|request: Get| answer(request, StatusCode::OK));
    let template = headers(8)();
    let echo = service_fn(|number: u64| ready(black_box(Ok::<u64, u8>(number))));
    let on_error = || RetryPolicy::when(|outcome: &Result<u64, u8>| outcome.is_err());
    vec![
        plain_get("GET, 5 headers", Some(0.33), headers(5)),
        plain_get("GET, 8 headers", Some(0.33), headers(8)),
        plain_get("GET, 32 headers", Some(0.33), headers(32)),
        plain_get("GET, 8 headers from a template", Some(0.33), move || template.clone()),
        plain_get("GET, no headers", None, HeaderMap::new),
        against_all("`u64` request", None, echo, on_error(), || 7),
        Case::new(
            "Two threads, one policy",
            None,
            vec![
                (BARE, on_two_threads(ok)),
                (OURS, on_two_threads(RetryLayer::new(RetryPolicy::http()).layer(ok))),
                ("tower-budgeted", on_two_threads(peers::tower_budgeted(ok, TpsBudget::default()))),
                ("tower-counter", on_two_threads(peers::tower_counter(ok))),
            ],
        ),
        bare_operation(),
        fails_twice(),
    ]
}

fn bare_operation() -> Case {
    let operation = || ready(black_box(Ok::<u64, u8>(7)));
    let policy = RetryPolicy::when(|outcome: &Result<u64, u8>| outcome.is_err());
    let contenders = vec![
        (BARE, repeat(async move || operation().await)),
        (OURS, repeat(async move || policy.run(operation).await)),
        ("backon", repeat(async move || operation.retry(ExponentialBuilder::default()).await)),
    ];
    Case::new("`run` on a bare operation", None, contenders)
}

fn fails_twice() -> Case {
    fn flaky(request: Get) -> Ready<Result<Response<Empty<Bytes>>, Infallible>> {
        thread_local!(static ATTEMPTS: Cell<u64> = const { Cell::new(0) });
        ATTEMPTS.set(ATTEMPTS.get() + 1);
        answer(
            request,
            if ATTEMPTS.get().is_multiple_of(3) {
                StatusCode::OK
            } else {
                StatusCode::SERVICE_UNAVAILABLE
            },
        )
    }
    // A budget that refused a retry would shorten the job.
    let succeeds = |response: Response<Empty<Bytes>>| assert!(response.status().is_success());
    let ours = RetryLayer::new(RetryPolicy::http()).layer(service_fn(flaky));
    let tower =
        peers::tower_budgeted(service_fn(flaky), TpsBudget::new(Duration::from_secs(10), 100, 0.2));
    // With no clone to send, each attempt has to be built from its bytes.
    let request = get(headers(8));
    let floor = repeat(async move || {
        while flaky(request()).await.unwrap().failed() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    });
    let contenders = vec![
        (FLOOR, floor),
        (OURS, calls(ours.map_response(succeeds), get(headers(8)))),
        ("tower-budgeted", calls(tower.map_response(succeeds), get(headers(8)))),
    ];
    Case::new("GET that fails twice (whole time)", Some(1.0), contenders)
}
