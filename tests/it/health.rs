//! What leaves an upstream out, and when it is tried again.

use axum::body::Body;
use futures_util::FutureExt;
use http::Request;
use tokio::time::{Instant, sleep};
use tower::{ServiceExt, service_fn};
use tower_again::{Action, RetryPolicy, http::Http};

use crate::support::*;

fn two() -> RetryPolicy<Http> {
    exact().without_budget().upstreams(["http://a", "http://b"]).unwrap()
}

/// How many calls `a` has had when it is left out, if it is. `b` is healthy.
async fn calls_until_ejected(
    policy: RetryPolicy<Http>,
    reply: Reply,
    request: fn() -> Request<Body>,
) -> Option<usize> {
    let (policy, events) = watched(policy);
    let a = script([reply]);
    let calls = Shared::new();
    let replicas = service_fn(|request: Request<Body>| {
        if request.uri().host() == Some("b") {
            return statuses([200]).oneshot(request.map(|_| Body::empty())).boxed();
        }
        calls.push(());
        a.clone().oneshot(request).boxed()
    });
    for _ in 0..30 {
        let _ = retry(policy.clone(), &replicas).oneshot(request()).await;
        if events.take().iter().any(|(.., action)| *action == Action::Eject) {
            return Some(calls.len());
        }
    }
    None
}

#[tokio::test(start_paused = true)]
async fn five_failures_that_are_the_upstreams_own_leave_it_out() {
    let read: fn() -> _ = || request("GET", Body::empty());
    let write: fn() -> _ = || request("POST", Body::empty());
    let broken_upload: fn() -> _ = || request("PUT", frames([data("half"), Err("gone".into())]));
    let spent = status(403).header("x-ratelimit-remaining", "0");
    for (case, policy, reply, request, expected) in [
        ("a 503", two(), status(503), read, Some(5)),
        ("a 503 that is not retried", two(), status(503), write, Some(5)),
        ("a permanent error", two(), error(|| "expired".into()), read, Some(5)),
        ("losing to a hedge", two().hedge_after(ms(5)), status(200).after(secs(1)), read, Some(5)),
        ("a 404", two(), status(404), read, None),
        ("a 429", two(), status(429), read, None),
        ("a spent quota", two(), spent, read, None),
        ("a broken upload", two(), status(200), broken_upload, None),
    ] {
        assert_eq!(calls_until_ejected(policy, reply, request).await, expected, "{case}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_that_is_left_out_is_probed_at_gaps_that_double_up_to_8_s() {
    let a = statuses([503]);
    let replicas = service_fn(|request: Request<String>| {
        let server = if request.uri().host() == Some("a") { a.clone() } else { statuses([200]) };
        server.oneshot(request)
    });
    let service = retry(two(), &replicas);
    for _ in 0..10 {
        service.clone().oneshot(get()).await.unwrap();
    }
    assert_eq!(a.seen.take().len(), 5);
    let start = Instant::now();
    while start.elapsed() < secs(25) {
        service.clone().oneshot(get()).await.unwrap();
        sleep(ms(100)).await;
    }
    assert_eq!(a.seen.map(|seen| (seen.at - start).as_secs()), [1, 3, 7, 15, 23]);
}
