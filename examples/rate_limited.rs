//! `cargo run --features reqwest-middleware --example rate_limited`
//!
//! Sends a batch of prompts to an LLM-style API that takes 40 a second. The client is not told that.

#[path = "support/serve.rs"]
mod serve;

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{Router, extract::State, response::IntoResponse, routing::post};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use tower::BoxError;
use tower_again::{RetryMiddleware, RetryPolicy};

const PROMPTS: usize = 200;
const WORKERS: usize = 20;
const GAP: Duration = Duration::from_millis(25);
const BURST: u32 = 10;

struct Api {
    /// When the token bucket will be full again.
    full_at: Instant,
    answered: usize,
    refused: usize,
}

async fn complete(State(api): State<Arc<Mutex<Api>>>, prompt: String) -> axum::response::Response {
    let now = Instant::now();
    let mut api = api.lock().unwrap();
    if api.full_at > now + GAP * BURST {
        api.refused += 1;
        return (StatusCode::TOO_MANY_REQUESTS, [("retry-after-ms", "25")]).into_response();
    }
    api.full_at = api.full_at.max(now) + GAP;
    api.answered += 1;
    prompt.to_uppercase().into_response()
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let start = Instant::now();
    let api = Arc::new(Mutex::new(Api { full_at: start, answered: 0, refused: 0 }));
    let router = Router::new().route("/v1/complete", post(complete)).with_state(api.clone());
    let url = format!("http://{}/v1/complete", serve::serve(router).await?);

    // This API answers 429 only before it acts, so that status is safe for a POST.
    let policy = RetryPolicy::http().paced().retry_any_method_on([429]);
    let client = RetryMiddleware::client(reqwest::Client::builder().no_proxy(), policy).build()?;

    let ask = async |number| -> Result<String, BoxError> {
        let response = client.post(&url).body(format!("prompt {number}")).send().await?;
        Ok(response.error_for_status()?.text().await?)
    };
    let answers: Vec<String> =
        stream::iter(1..=PROMPTS).map(ask).buffer_unordered(WORKERS).try_collect().await?;

    let Api { answered, refused, .. } = *api.lock().unwrap();
    println!("{} answers in {:.1?}, with {refused} refusals", answers.len(), start.elapsed());
    assert_eq!(answered, PROMPTS);
    Ok(())
}
