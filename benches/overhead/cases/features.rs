//! Each optional feature on a call that succeeds at once, so that it has nothing to do.

#[path = "../../support/always.rs"]
mod always;

use std::{convert::Infallible, future::ready, hint::black_box, sync::Mutex, time::Duration};

use http::{Response, StatusCode, Uri, header::ETAG, uri::Authority};
use http_body_util::{BodyExt, Empty};
use serde_json::json;
use tokio::time::Instant;
use tower::{
    Service, ServiceExt, balance::p2c::Balance, buffer::Buffer, discover::ServiceList,
    hedge::Hedge, load::Constant, service_fn,
};
use tower_again::{Retry, RetryConfig, RetryPolicy, http::Http};

use super::{
    BARE, Case, FLOOR, OURS, Run, calls, floor, paused_runtime,
    peers::tower_counter,
    plain::{Get, answer, get, headers},
    repeat_on,
};

const DEFAULT: &str = "our default";

pub fn cases() -> Vec<Case> {
    let resuming = Retry::new(RetryPolicy::http().resume_downloads(), server());
    vec![
        hedged(),
        upstreams(),
        against_default("`paced()`, no limit met", 1.2, ours(RetryPolicy::http().paced())),
        against_default("`resume_downloads()`, no download", 1.2, calls(resuming, get(headers(8)))),
        small_download(),
        against_default("1,000 routes", 2.0, ours(with_routes(json!(null)))),
        against_default("1,000 routes that pace", 2.0, ours(with_routes(json!(true)))),
    ]
}

fn server()
-> impl Service<Get, Response = Response<Empty<bytes::Bytes>>, Error = Infallible, Future: Send>
+ Clone
+ Send {
    service_fn(|request: Get| answer(request, StatusCode::OK))
}

fn bare() -> (&'static str, Run) {
    (BARE, calls(server(), get(headers(8))))
}

fn ours(policy: RetryPolicy<Http>) -> Run {
    calls(Retry::new(policy, server()), get(headers(8)))
}

fn against_default(title: &str, target: f64, run: Run) -> Case {
    Case::new(title, Some(target), vec![bare(), (OURS, run), (DEFAULT, ours(RetryPolicy::http()))])
}

/// A body that could be resumed, and is read to its end.
fn small_download() -> Case {
    fn read<S, B>(mut service: S) -> Run
    where
        S: Service<Get, Response = Response<B>, Error = Infallible> + 'static,
        B: http_body::Body + Unpin,
    {
        let request = get(headers(8));
        super::repeat(async move || {
            let Ok(mut response) = service.call(request()).await;
            while response.body_mut().frame().await.is_some() {}
        })
    }
    let server = service_fn(|_: Get| {
        let head = Response::builder().header("etag", "\"1\"").header("content-length", "2");
        ready(Ok(head.body(String::from("ok")).unwrap()))
    });
    // A body that can go on needs the validator, and a box for its own state.
    let floor = server.map_request(floor::copy_head).map_response(|response: Response<String>| {
        black_box(response.headers().get(ETAG).cloned());
        response.map(BodyExt::boxed)
    });
    let contenders = vec![
        (BARE, read(server)),
        (FLOOR, read(floor)),
        (OURS, read(Retry::new(RetryPolicy::http().resume_downloads(), server))),
        (DEFAULT, read(Retry::new(RetryPolicy::http(), server))),
    ];
    Case::new("`resume_downloads()`, a 2-byte download", Some(1.2), contenders)
}

/// The benchmark's request matches the last of them.
fn with_routes(paced: serde_json::Value) -> RetryPolicy<Http> {
    let route = |index| {
        let prefix =
            if index == 999 { "/v1/orders".into() } else { format!("/v{}/kind{index}", index % 3) };
        json!({ "method": "GET", "path_prefix": prefix, "max_retries": 2, "paced": paced })
    };
    let routes: Vec<serde_json::Value> = (0..1000).map(route).collect();
    let config: RetryConfig = serde_json::from_value(json!({ "routes": routes })).unwrap();
    RetryPolicy::http().configure(&config)
}

fn hedged() -> Case {
    // A delay can be learnt only from each call's time, kept where other calls find it.
    let times = Mutex::new(Duration::ZERO);
    let mut copying = server().map_request(floor::copy_head);
    let request = get(headers(8));
    let floor = super::repeat(async move || {
        let start = Instant::now();
        black_box(*times.lock().unwrap());
        let response = copying.call(request()).await;
        *times.lock().unwrap() = start.elapsed();
        response
    });
    let peer = Hedge::new(server(), always::Always, 10, 0.95, Duration::from_secs(10));
    let contenders = vec![
        bare(),
        (FLOOR, floor),
        (OURS, ours(RetryPolicy::http().hedged())),
        ("tower::hedge", calls(peer, get(headers(8)))),
    ];
    Case::new("`hedged()`, no hedge sent", Some(0.5), contenders)
}

fn upstreams() -> Case {
    let hosts = ["a:8080", "b:8080", "c:8080"];
    let aimed = hosts.map(|host| {
        let authority = Authority::from_static(host);
        let aim = move |mut request: Get| {
            let mut parts = std::mem::take(request.uri_mut()).into_parts();
            parts.authority = Some(authority.clone());
            *request.uri_mut() = Uri::from_parts(parts).unwrap();
            request
        };
        Constant::new(server().map_request(aim), 0)
    });
    let runtime = paused_runtime();
    let request = get(headers(8));
    let balancer = Balance::new(ServiceList::new(aimed));
    let mut peer = tower_counter(runtime.block_on(async { Buffer::new(balancer, 1024) }));
    let peer = repeat_on(runtime, async move || {
        peer.ready().await.unwrap().call(request()).await.unwrap()
    });
    let policy = RetryPolicy::http().upstreams(hosts.map(|host| format!("http://{host}"))).unwrap();
    let contenders = vec![bare(), (OURS, ours(policy)), ("tower::balance", peer)];
    Case::new("`upstreams`, 3 replicas", Some(0.33), contenders)
}
