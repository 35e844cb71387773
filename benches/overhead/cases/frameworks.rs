//! Whole calls through reqwest-middleware, an axum router and a tonic client, with no network.

use std::{convert::Infallible, fmt::Debug, hint::black_box};

use axum::{Router, routing::get};
use bytes::Bytes;
use futures_util::{future::BoxFuture, stream};
use http::{Extensions, HeaderMap, Method, Request, Response, Uri, uri::PathAndQuery};
use http_body::Frame;
use http_body_util::{BodyExt, Empty, Full, StreamBody};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use reqwest_middleware::{ClientBuilder, Next};
use reqwest_retry::{RetryTransientMiddleware, policies::ExponentialBackoff};
use tokio::{net::TcpListener, runtime::Builder};
use tonic::client::{Grpc, GrpcService};
use tower::{Layer, Service, ServiceExt, layer::layer_fn, service_fn, util::MapRequestLayer};
use tower_again::{RetryLayer, RetryMiddleware, RetryPolicy, grpc::ServiceConfig};

use super::{
    BARE, Case, FLOOR, OURS, Run, calls, floor,
    peers::{Collect, tower_counter},
    plain::{Get, headers},
    repeat, repeat_on,
};

pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        reqwest_middleware(),
        axum_router("GET", 0, 0.4),
        axum_router("PUT of 1 KiB", 1024, 0.5),
        tonic_unary(),
    ];
    cases.extend([10, 1000].into_iter().flat_map(service_config));
    cases.push(loopback());
    cases
}

fn reqwest_middleware() -> Case {
    fn answer<'a>(
        _: reqwest::Request,
        _: &'a mut Extensions,
        _: Next<'a>,
    ) -> BoxFuture<'a, reqwest_middleware::Result<reqwest::Response>> {
        Box::pin(async { Ok(Response::new("").into()) })
    }
    fn copy<'a>(
        mut request: reqwest::Request,
        extensions: &'a mut Extensions,
        next: Next<'a>,
    ) -> BoxFuture<'a, reqwest_middleware::Result<reqwest::Response>> {
        let headers = std::mem::take(request.headers_mut());
        black_box(request.try_clone());
        floor::copy_bytes(["", ""], &headers);
        *request.headers_mut() = headers;
        Box::pin(async { next.run(request, extensions).await })
    }
    let builder = || ClientBuilder::new(reqwest::Client::new());
    let run = |builder: ClientBuilder| {
        let client = builder.with(answer).build();
        let headers = headers(8);
        let url =
            reqwest::Url::parse("http://orders.internal:8080/v1/orders/1842?expand=items").unwrap();
        repeat(async move || {
            let mut request = reqwest::Request::new(Method::GET, url.clone());
            *request.headers_mut() = headers();
            client.execute(request).await.unwrap()
        })
    };
    let peer = RetryTransientMiddleware::new_with_policy(
        ExponentialBackoff::builder().build_with_max_retries(3),
    );
    let contenders = vec![
        (BARE, run(builder())),
        (OURS, run(builder().with(RetryMiddleware::new(RetryPolicy::http())))),
        ("reqwest-retry", run(builder().with(peer))),
        (FLOOR, run(builder().with(copy))),
    ];
    Case::new("reqwest-middleware, 8 headers", Some(0.4), contenders)
}

fn axum_router(title: &str, body_len: usize, target: f64) -> Case {
    let router = || Router::new().route("/orders/{id}", get(async || ()).put(async |_: Bytes| ()));
    let run = |router: Router| {
        let (headers, body) = (headers(8), Bytes::from(vec![b'x'; body_len]));
        calls(router.with_state::<()>(()), move || {
            let method = if body.is_empty() { Method::GET } else { Method::PUT };
            let mut request = Request::builder()
                .method(method)
                .uri("/orders/1842")
                .body(axum::body::Body::from(body.clone()))
                .unwrap();
            *request.headers_mut() = headers();
            request
        })
    };
    let contenders = vec![
        (BARE, run(router())),
        (OURS, run(router().layer(RetryLayer::new(RetryPolicy::http())))),
        ("tower-collect", run(router().layer(layer_fn(|route| Collect(tower_counter(route)))))),
        (
            FLOOR,
            run(router().layer(MapRequestLayer::new(|request| {
                floor::copy_head_and_frame(request, axum::body::Body::new)
            }))),
        ),
    ];
    Case::new(format!("axum router, {title}, 8 headers"), Some(target), contenders)
}

/// Reads the request, and answers with an empty message.
async fn grpc_server(
    request: Request<tonic::body::Body>,
) -> Result<Response<tonic::body::Body>, Infallible> {
    let mut body = request.into_body();
    while body.frame().await.is_some() {}
    let trailers = HeaderMap::from_iter([(tonic::Status::GRPC_STATUS, 0.into())]);
    let frames = [Frame::data(Bytes::from_static(&[0; 5])), Frame::trailers(trailers)];
    Ok(Response::new(tonic::body::Body::new(StreamBody::new(stream::iter(
        frames.map(Ok::<_, Infallible>),
    )))))
}

fn unary<S: GrpcService<tonic::body::Body, ResponseBody = tonic::body::Body> + 'static>(
    service: S,
) -> Run {
    let mut client = Grpc::new(service);
    repeat(async move || {
        // As a generated client does it.
        client.ready().await.map_err(Into::into).unwrap();
        let mut request = tonic::Request::new(String::from("order 1842"));
        request.extensions_mut().insert(tonic::GrpcMethod::new("shop.Orders", "Get7"));
        let codec = tonic_prost::ProstCodec::<String, ()>::default();
        client.unary(request, PathAndQuery::from_static("/shop.Orders/Get7"), codec).await.unwrap()
    })
}

fn tonic_unary() -> Case {
    let server = service_fn(grpc_server);
    let boxing =
        server.map_request(|request: Request<Full<Bytes>>| request.map(tonic::body::Body::new));
    let contenders = vec![
        (BARE, unary(server)),
        (OURS, unary(RetryLayer::new(RetryPolicy::grpc().assume_idempotent()).layer(server))),
        ("tower-collect", unary(Collect(tower_counter(boxing)))),
        (
            FLOOR,
            unary(server.map_request(|request| {
                floor::copy_head_and_frame(request, tonic::body::Body::new)
            })),
        ),
    ];
    Case::new("tonic unary call", Some(0.5), contenders)
}

fn service_config(methods: usize) -> [Case; 2] {
    let entry = |index| {
        serde_json::json!({
            "name": [{ "service": "shop.Orders", "method": format!("Get{index}") }],
            "timeout": "60s",
            "retryPolicy": {
                "maxAttempts": 4, "initialBackoff": "0.1s", "maxBackoff": "10s",
                "backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE"],
            },
        })
    };
    let json = serde_json::json!({ "methodConfig": (0..methods).map(entry).collect::<Vec<_>>() })
        .to_string();
    let server = service_fn(grpc_server);
    let ours = unary(RetryLayer::new(ServiceConfig::from_json(&json).unwrap()).layer(server));
    let load = repeat(async move || ServiceConfig::from_json(&json).unwrap());
    [
        Case::new(
            format!("tonic call with a timeout, {methods}-method config"),
            None,
            vec![(BARE, unary(server)), (OURS, ours)],
        ),
        Case::new(format!("Load a {methods}-method config"), None, vec![(OURS, load)]),
    ]
}

/// A whole HTTP/1 call on a warm connection, with client and server on one thread.
fn loopback() -> Case {
    fn run<S: Service<Get, Error: Debug> + 'static>(
        wrap: impl FnOnce(Client<HttpConnector, Empty<Bytes>>) -> S,
    ) -> Run {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let uri: Uri = format!("http://{}/", listener.local_addr().unwrap()).parse().unwrap();
        runtime
            .spawn(axum::serve(listener, Router::new().route("/", get(async || ()))).into_future());
        let mut client = wrap(Client::builder(TokioExecutor::new()).build_http());
        let headers = headers(8);
        repeat_on(runtime, async move || {
            let mut request = Request::new(Empty::new());
            *request.uri_mut() = uri.clone();
            *request.headers_mut() = headers();
            client.ready().await.unwrap().call(request).await.unwrap()
        })
    }
    let contenders = vec![
        (BARE, run(|client| client)),
        (OURS, run(|client| RetryLayer::new(RetryPolicy::http()).layer(client))),
        ("tower-counter", run(tower_counter)),
    ];
    Case::new("Loopback GET through hyper, 8 headers", None, contenders)
}
