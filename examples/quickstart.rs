//! `cargo run --example quickstart`
//!
//! Calls a flaky server through the layer, and prints each attempt and wait.

#[path = "support/serve.rs"]
mod serve;

use std::sync::atomic::{AtomicU32, Ordering};

use axum::{Router, response::IntoResponse, routing::get};
use http::{Request, StatusCode, header::RETRY_AFTER};
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{BoxError, ServiceBuilder};
use tower_again::{Action, RetryLayer, RetryPolicy, RetryReport};

async fn flaky() -> axum::response::Response {
    static REQUESTS: AtomicU32 = AtomicU32::new(0);
    match REQUESTS.fetch_add(1, Ordering::Relaxed) {
        0 => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        1 => (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, "1")]).into_response(),
        _ => "hello".into_response(),
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let address = serve::serve(Router::new().route("/", get(flaky))).await?;

    let policy = RetryPolicy::http().on_event(|event| match event.action {
        Action::Retry(wait) => {
            println!("attempt {}: {}, waiting {} ms", event.attempt, event.cause, wait.as_millis())
        }
        Action::GiveUp(reason) => {
            println!("attempt {}: {}, giving up: {reason}", event.attempt, event.cause)
        }
        _ => {}
    });
    let client = ServiceBuilder::new()
        .layer(RetryLayer::new(policy))
        .service(Client::builder(TokioExecutor::new()).build_http());

    let response =
        client.oneshot(Request::get(format!("http://{address}/")).body(String::new())?).await?;
    let status = response.status();
    let attempts = response.extensions().get().map_or(1, RetryReport::attempts);
    println!(
        "attempt {attempts}: {status}, {:?}",
        response.into_body().collect().await?.to_bytes()
    );
    assert_eq!(status, StatusCode::OK);
    Ok(())
}
