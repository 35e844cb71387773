//! When a hedge that is due is sent, and when it is not.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use axum::body::Body;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use tokio::time::{Instant, sleep};
use tower::{BoxError, Service, service_fn};
use tower_again::{
    Action, RetryPolicy,
    budget::{Budget, Claim, StandardBudget},
    http::Http,
};

use crate::{pacing::leaving, support::*};

fn hedging() -> RetryPolicy<Http> {
    exact().hedge_after(ms(50))
}

fn slow() -> Reply {
    status(200).after(secs(1))
}

/// The attempts of a call whose first one is slow.
async fn attempts(policy: &RetryPolicy<Http>) -> usize {
    let server = script([slow(), status(200)]);
    retry(policy.clone(), &server).oneshot(get()).await.unwrap();
    server.attempts()
}

#[tokio::test(start_paused = true)]
async fn hedges_that_win_are_not_held_to_a_share() {
    let policy = hedging();
    for _ in 0..200 {
        assert_eq!(attempts(&policy).await, 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_second_hedge_is_sent_only_while_hedges_win_and_there_is_no_third() {
    let policy = exact().hedged().max_hedge_share(1.0);
    let gaps = async |replies: &[Reply]| {
        let server = script(replies.to_vec());
        retry(policy.clone(), &server).oneshot(get()).await.unwrap();
        server.gaps()
    };
    for _ in 0..10 {
        gaps(&[status(200).after(ms(10))]).await;
    }
    assert_eq!(gaps(&[slow(), slow().after(ms(500))]).await.len(), 1);
    let after_a_win = gaps(&[slow()]).await;
    assert_eq!(after_a_win, [after_a_win[0]; 2]);
    assert_eq!(gaps(&[slow()]).await.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn none_is_sent_once_the_budget_is_spent() {
    for (retries, expected) in [(9, 2), (10, 1)] {
        let budget = Arc::new(StandardBudget::new());
        for _ in 0..retries {
            budget.ask("server", Claim::new(1));
        }
        assert_eq!(attempts(&hedging().budget(budget)).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_quota_stops_hedges_only_when_it_has_no_room_for_one() {
    for (remaining, expected) in [(2, 2), (1, 1)] {
        let policy = hedging().paced();
        retry(policy.clone(), &script([leaving(remaining)])).oneshot(get()).await.unwrap();
        assert_eq!(attempts(&policy).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_destination_past_the_limit_is_hedged_once_others_are_forgotten() {
    for (pause, expected) in [(590, 1), (610, 2)] {
        let policy = hedging();
        let service = retry(policy.clone(), &statuses([200]));
        for host in 0..1024 {
            let request = to(&format!("http://host-{host}/"), "GET", String::new());
            service.clone().oneshot(request).await.unwrap();
        }
        sleep(secs(pause)).await;
        assert_eq!(attempts(&policy).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn it_waits_for_the_end_of_the_requests_body() {
    let server = script([slow(), status(200)]);
    let (policy, events) = watched(hedging());
    let (sender, body) = channel();
    let start = Instant::now();
    let call = tokio::spawn(retry(policy, &server).oneshot(request("QUERY", body)));
    sender.send(data("or")).unwrap();
    sleep(ms(150)).await;
    assert_eq!(events.len(), 0);
    sender.send(data("der")).unwrap();
    drop(sender);
    call.await.unwrap().unwrap();
    assert_eq!(start.elapsed(), ms(200));
    assert_eq!(server.bodies(), ["order"; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_body_is_read_ahead_for_it_only_up_to_the_limit() {
    let read = Shared::new();
    let log = read.clone();
    let source = stream::repeat_with(move || log.push(())).take(1000);
    let body = Body::from_stream(source.map(|_| Ok::<_, Infallible>(vec![0; 1000])));
    let never_reads = service_fn(async |_request: Request<Body>| {
        sleep(secs(1)).await;
        Ok::<_, Infallible>(Response::new(String::new()))
    });
    let (policy, events) = watched(hedging().max_body_bytes(10_000));
    retry(policy, &never_reads).oneshot(request("QUERY", body)).await.unwrap();
    assert_eq!(read.len(), 10);
    assert_eq!(events.len(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_service_that_cannot_take_it_leaves_the_first_attempt_alone() {
    #[derive(Clone)]
    struct ReadyOnce(Script, Shared<()>);
    impl Service<Request<String>> for ReadyOnce {
        type Response = Response<Body>;
        type Error = BoxError;
        type Future = <Script as Service<Request<String>>>::Future;

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
            Poll::Ready(if self.1.push(()) == 1 { Ok(()) } else { Err("closed".into()) })
        }

        fn call(&mut self, request: Request<String>) -> Self::Future {
            self.0.call(request)
        }
    }
    let service = ReadyOnce(script([slow()]), Shared::new());
    let response = retry(hedging(), &service).oneshot(get()).await.unwrap();
    assert_eq!(response.status(), 200);
    assert_eq!(service.1.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_never_failed_does_not_recover() {
    let actions = Shared::new();
    let log = actions.clone();
    attempts(&hedging().on_event(move |event| _ = log.push(event.action))).await;
    assert_eq!(actions.take(), [Action::Hedge]);
}
