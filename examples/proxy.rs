//! `cargo run --features axum --example proxy`
//!
//! An axum reverse proxy balances over two upstreams, and retries a streamed PUT that fails midway.

#[path = "support/serve.rs"]
mod serve;

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use axum::{Router, body::Body, error_handling::HandleErrorLayer, extract::Request, routing::put};
use futures_util::{StreamExt, stream};
use http::{StatusCode, Uri};
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serve::serve;
use tower::{
    BoxError, ServiceBuilder, ServiceExt, balance::p2c::Balance, discover::ServiceList,
    load::Constant,
};
use tower_again::{RetryLayer, RetryPolicy};

/// The first two uploads fail after one chunk, whichever upstream gets them.
async fn store(name: &str, mut body: Body) -> Result<String, StatusCode> {
    static UPLOADS: AtomicU32 = AtomicU32::new(0);
    if UPLOADS.fetch_add(1, Ordering::Relaxed) < 2 {
        body.frame().await;
        println!("upstream {name}: failing after one chunk");
        return Err(StatusCode::SERVICE_UNAVAILABLE);
    }
    let bytes = body.collect().await.map_err(|_| StatusCode::BAD_REQUEST)?.to_bytes();
    println!("upstream {name}: storing {bytes:?}");
    Ok(format!("stored {} bytes", bytes.len()))
}

fn aim(mut request: Request, upstream: SocketAddr) -> Request {
    let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
    *request.uri_mut() = Uri::try_from(format!("http://{upstream}{path}")).unwrap_or_default();
    request
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let client = Client::builder(TokioExecutor::new()).build_http();
    let mut upstreams = Vec::new();
    for name in ["a", "b"] {
        let address =
            serve(Router::new().route("/{file}", put(move |body| store(name, body)))).await?;
        upstreams.push(Constant::new(
            client.clone().map_request(move |request| aim(request, address)),
            0,
        ));
    }

    // The retries sit above the balancer, so each attempt picks an upstream afresh.
    let gateway = ServiceBuilder::new()
        .layer(HandleErrorLayer::new(async |_: BoxError| StatusCode::BAD_GATEWAY))
        .layer(RetryLayer::new(RetryPolicy::http()))
        .buffer(1024)
        .timeout(Duration::from_secs(5))
        .concurrency_limit(256)
        .service(Balance::new(ServiceList::new(upstreams)));
    let proxy = serve(Router::new().fallback_service(gateway)).await?;

    let chunks = stream::iter(["one ", "two ", "three"]).then(async |chunk| {
        tokio::time::sleep(Duration::from_millis(100)).await;
        Ok::<_, Infallible>(chunk)
    });
    let response = client
        .request(Request::put(format!("http://{proxy}/notes.txt")).body(Body::from_stream(chunks))?)
        .await?;
    let (status, answer) = (response.status(), response.into_body().collect().await?.to_bytes());
    println!("client: {status}, {answer:?}");
    assert_eq!(answer, "stored 13 bytes");
    Ok(())
}
