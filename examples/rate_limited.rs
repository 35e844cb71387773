//! `cargo run --features reqwest-middleware --example rate_limited`
//!
//! Sends a batch of POSTs to an API that takes 10 a second. Each order is placed exactly once.

#[path = "support/serve.rs"]
mod serve;

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{Router, extract::State, response::IntoResponse, routing::post};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{StatusCode, header::RETRY_AFTER};
use reqwest_middleware::ClientBuilder;
use tower::BoxError;
use tower_again::{RetryMiddleware, RetryPolicy, RetryReport};

const ORDERS: usize = 30;

type Placed = Arc<Mutex<Vec<Instant>>>;

async fn place(State(placed): State<Placed>) -> axum::response::Response {
    let mut placed = placed.lock().unwrap();
    if placed.iter().filter(|at| at.elapsed() < Duration::from_secs(1)).count() >= 10 {
        return (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, "1")]).into_response();
    }
    placed.push(Instant::now());
    StatusCode::CREATED.into_response()
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let placed = Placed::default();
    let address =
        serve::serve(Router::new().route("/orders", post(place)).with_state(placed.clone()))
            .await?;

    // This API answers 429 only before it acts, so that status is safe for a POST.
    let policy = RetryPolicy::http().retry_any_method_on([StatusCode::TOO_MANY_REQUESTS]);
    // reqwest's own retries can run a POST twice.
    let client = reqwest::Client::builder().retry(reqwest::retry::never()).no_proxy().build()?;
    let client = ClientBuilder::new(client).with(RetryMiddleware::new(policy)).build();

    let place = async |order| -> Result<(), BoxError> {
        let response = client
            .post(format!("http://{address}/orders"))
            .body(format!("order {order}"))
            .send()
            .await?;
        let attempts = response.extensions().get().map_or(1, RetryReport::attempts);
        println!(
            "order {order:2}: {} on attempt {attempts}",
            response.error_for_status()?.status()
        );
        Ok(())
    };
    stream::iter(1..=ORDERS).map(place).buffer_unordered(5).try_collect::<()>().await?;
    assert_eq!(placed.lock().unwrap().len(), ORDERS);
    Ok(())
}
