//! Calls that wait must leave hyper's connections to the healthy ones.

use axum::body::Body;
use futures_util::{StreamExt, future::join_all, stream};
use http::{Request, Response};
use hyper::body::Incoming;
use tokio::time::{Instant, sleep};
use tower::{BoxError, service_fn, util::BoxCloneSyncService};
use tower_again::RetryMiddleware;

use crate::{reqwest_client::plain, support::*};

/// Answers `/down` with a 503 that has this page, and echoes any other request.
fn server(page: fn() -> Body) -> BoxCloneSyncService<Request<Incoming>, Response<Body>, BoxError> {
    BoxCloneSyncService::new(service_fn(move |request: Request<Incoming>| async move {
        if request.uri().path() == "/down" {
            return Ok(Response::builder().status(503).header("retry-after", 5).body(page())?);
        }
        Ok(Response::new(text(request.into_body()).await.into()))
    }))
}

fn failing() -> Request<Body> {
    to("http://server/down", "GET", Body::empty())
}

#[tokio::test(start_paused = true)]
async fn error_pages_do_not_fill_the_http2_window() {
    let service = retry(exact(), &Pipes::to(server(|| vec![0; 64 << 10].into())).client(true));
    for _ in 0..100 {
        tokio::spawn(service.clone().oneshot(failing()));
    }
    sleep(ms(1)).await;
    let start = Instant::now();
    let response = service.oneshot(request("PUT", Body::from("x".repeat(100_000)))).await.unwrap();
    assert_eq!((text(response.into_body()).await.len(), start.elapsed()), (100_000, ms(0)));
}

#[tokio::test(start_paused = true)]
async fn pages_of_tiny_frames_do_not_make_h2_close_the_connection() {
    let pipes = Pipes::to(server(|| chunks(["x"; 20])));
    let service = retry(exact(), &pipes.client(true));
    let (sender, body) = channel();
    let post = tokio::spawn(service.clone().oneshot(request("POST", body)));
    for _ in 0..1000 {
        tokio::spawn(service.clone().oneshot(failing()));
        sleep(std::time::Duration::from_micros(1)).await;
    }
    sender.send(data("order")).unwrap();
    drop(sender);
    assert_eq!(text(post.await.unwrap().unwrap().into_body()).await, "order");
    assert_eq!(pipes.opened(), 1);
}

#[tokio::test(start_paused = true)]
async fn waiting_calls_keep_no_http1_connection() {
    let stalled =
        || Body::from_stream(stream::iter([Ok::<_, BoxError>("page")]).chain(stream::pending()));
    let whole = || chunks(["the ", "page"]);
    for (page, most_open) in [(whole as fn() -> Body, 2), (stalled, 0)] {
        let pipes = Pipes::to(server(page));
        let service = retry(exact(), &pipes.client(false));
        for _ in 0..500 {
            tokio::spawn(service.clone().oneshot(failing()));
            sleep(ms(1)).await;
        }
        sleep(ms(300)).await;
        assert!(pipes.open() <= most_open, "{}", pipes.open());
    }
}

#[tokio::test(start_paused = true)]
async fn a_discarded_response_is_read_so_that_its_connection_is_reused() {
    for (size, connections) in [(200 << 10, 1), (8 << 20, 2)] {
        let script = script([status(503).body(move || vec![0; size].into()), status(200)]);
        let pipes = Pipes::to(script.clone());
        retry(exact(), &pipes.client(false)).oneshot(get()).await.unwrap();
        assert_eq!((script.attempts(), pipes.opened()), (2, connections));
    }
}

#[tokio::test]
async fn reqwests_timer_does_not_run_while_a_call_waits() {
    let url = serve(&script([status(503).header("retry-after", "2").text("busy")])).url;
    let client =
        RetryMiddleware::client(plain().timeout(secs(2)), exact().max_retries(1)).build().unwrap();
    let calls = (0..50).map(async |_| client.get(&url).send().await.unwrap().text().await.unwrap());
    assert_eq!(join_all(calls).await, ["busy"; 50]);
}
