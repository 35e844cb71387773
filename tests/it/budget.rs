use std::{
    future::ready,
    sync::{Arc, Barrier},
};

use axum::body::Body;
use futures_util::future::join_all;
use http::{Request, Response};
use tokio::time::{Instant, sleep, timeout};
use tokio_test::{assert_pending, task};
use tower::{BoxError, Service, ServiceExt, service_fn};
use tower_again::{
    Action, Cause, RetryPolicy, RetryReport, StopReason, backoff,
    budget::{Budget, Claim, Grant, Signal, StandardBudget, Throttle},
    http::{Http, Overrides},
};

use crate::support::*;

type HttpPolicy = RetryPolicy<Http>;

fn at(host: &str) -> Request<String> {
    to(&format!("http://{host}/"), "GET", String::new())
}

/// The attempts of each of `calls` calls, made in turn, to a host that gives `reply`.
async fn in_turn(policy: &HttpPolicy, host: &str, reply: Reply, calls: usize) -> Vec<usize> {
    let mut attempts = Vec::new();
    for _ in 0..calls {
        let server = script([reply.clone()]);
        let _ = retry(policy.clone(), &server).oneshot(at(host)).await;
        attempts.push(server.attempts());
    }
    attempts
}

/// How many retries the bucket still pays for. Asking empties it.
async fn spend_all(policy: &HttpPolicy, host: &str) -> usize {
    let hasty = policy.clone().backoff(backoff::NoBackoff).max_retries(1);
    in_turn(&hasty, host, status(503), 30).await.iter().sum::<usize>() - 30
}

async fn drained() -> HttpPolicy {
    let policy = exact();
    assert_eq!(spend_all(&policy, "server").await, 12);
    policy
}

#[tokio::test(start_paused = true)]
async fn a_call_that_has_a_fresh_policy_to_itself_gets_every_retry() {
    for reply in [status(503), status(504), timed_out()] {
        for wait in [ms(0), secs(20)] {
            let policy = exact().backoff(backoff::Constant::new(wait)).max_retries(200);
            assert_eq!(in_turn(&policy, "server", reply.clone(), 1).await, [201]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_drains_the_bucket_and_the_last_tokens_go_to_last_chances() {
    assert_eq!(in_turn(&exact(), "server", status(503), 8).await, [4, 4, 4, 2, 2, 2, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn timeouts_cost_extra_and_run_up_a_limited_debt() {
    for reply in [timed_out(), status(504)] {
        let hasty = exact().backoff(backoff::NoBackoff).max_retries(1);
        assert_eq!(in_turn(&hasty, "server", reply.clone(), 4).await, [2, 2, 2, 1]);
        // 12 - 3 × 5 - 2 leaves a debt of 5.
        in_turn(&hasty, "server", status(200), 8).await;
        assert_eq!(spend_all(&hasty, "server").await, 3);
        in_turn(&hasty, "server", reply, 100).await;
        in_turn(&hasty, "server", status(200), 26).await;
        assert_eq!(spend_all(&hasty, "server").await, 2);
    }
}

#[tokio::test(start_paused = true)]
async fn successes_refill_a_drained_bucket_and_unretried_failures_count_as_nothing() {
    let policy = drained().await;
    in_turn(&policy, "server", status(200), 2).await;
    in_turn(&policy, "server", status(404), 1).await;
    in_turn(&policy, "server", error(|| "permanent".into()), 5).await;
    for reply in [status(503), timed_out()] {
        let _ = retry(policy.clone(), &script([reply])).oneshot(post()).await;
    }
    assert_eq!(spend_all(&policy, "server").await, 3);

    in_turn(&policy, "server", status(200), 1).await;
    retry(policy.clone(), &statuses([503, 200])).oneshot(get()).await.unwrap();
    assert_eq!(spend_all(&policy, "server").await, 2, "a retry that works earns 2");

    in_turn(&policy, "server", status(200), 100).await;
    assert_eq!(spend_all(&policy, "server").await, 12);
}

#[tokio::test(start_paused = true)]
async fn time_refills_a_bucket_that_sees_no_success() {
    let policy = drained().await;
    for (seconds, tokens) in [(40, 2), (10, 1), (9, 0), (3600, 12)] {
        sleep(secs(seconds)).await;
        assert_eq!(spend_all(&policy, "server").await, tokens);
    }
}

#[tokio::test(start_paused = true)]
async fn each_destination_has_its_own_bucket() {
    let policy = drained().await;
    in_turn(&policy, "healthy", status(200), 50).await;
    assert_eq!(spend_all(&policy, "server").await, 0);
    assert_eq!(spend_all(&policy, "user:password@server").await, 0);
    assert_eq!(spend_all(&policy, "server:8080").await, 12);

    let by_tenant = exact().budget_key(|head| head.uri().host().unwrap()[..1].to_owned());
    assert_eq!(
        [
            spend_all(&by_tenant, "a1").await,
            spend_all(&by_tenant, "a2").await,
            spend_all(&by_tenant, "b1").await
        ],
        [12, 0, 12]
    );
}

#[tokio::test(start_paused = true)]
async fn destinations_past_the_limit_share_a_bucket_until_others_recover() {
    let policy = exact().backoff(backoff::NoBackoff).max_retries(1);
    for host in 0..1024 {
        in_turn(&policy, &format!("h{host}"), status(503), 1).await;
    }
    assert_eq!(
        [
            spend_all(&policy, "late").await,
            spend_all(&policy, "later").await,
            spend_all(&policy, "h7").await
        ],
        [12, 0, 11]
    );
    in_turn(&policy, "latest", status(200), 2).await;
    assert_eq!(spend_all(&policy, "late").await, 2);
    sleep(secs(15)).await;
    assert_eq!([spend_all(&policy, "late").await, spend_all(&policy, "later").await], [12, 12]);
}

#[tokio::test(start_paused = true)]
async fn policies_can_share_a_budget_which_is_full_again_after_recovery() {
    let budget = Arc::new(StandardBudget::new());
    let [one, other] = [exact(), exact()].map(|policy| policy.budget(budget.clone()));
    assert_eq!([spend_all(&one, "server").await, spend_all(&other, "server").await], [12, 0]);
    in_turn(&other, "server", status(200), 11).await;
    assert!(!budget.is_full());
    in_turn(&other, "server", status(200), 1).await;
    assert!(budget.is_full());
}

#[tokio::test(start_paused = true)]
async fn a_parked_call_uses_up_its_backoffs_and_returns_its_response_whole() {
    let ((policy, events), start) = (watched(drained().await), Instant::now());
    let response =
        retry(policy.clone(), &script([status(503).header("retry-after", "1").text("busy")]))
            .oneshot(get())
            .await
            .unwrap();
    assert_eq!((report(&response), start.elapsed()), ((1, Some(StopReason::Budget)), ms(1700)));
    assert_eq!(response.extensions().get::<RetryReport>().unwrap().waited(), ms(1700));
    assert_eq!(text(response.into_body()).await, "busy");
    assert_eq!(events.len(), 1);

    let start = Instant::now();
    let response =
        retry(policy.max_elapsed(ms(350)), &statuses([503])).oneshot(get()).await.unwrap();
    assert_eq!((report(&response), start.elapsed()), ((1, Some(StopReason::Budget)), ms(300)));
}

#[tokio::test(start_paused = true)]
async fn a_parked_call_retries_at_once_when_it_finds_a_token() {
    let ((policy, events), server) = (watched(drained().await), statuses([503, 200]));
    let call = tokio::spawn(retry(policy.clone(), &server).oneshot(get()));
    sleep(ms(150)).await;
    in_turn(&policy, "server", status(200), 5).await;
    assert_eq!(report(&call.await.unwrap().unwrap()), (2, None));
    assert_eq!(server.gaps(), [300]);
    assert_eq!(
        events.take(),
        [(1, Cause::Status(http::StatusCode::SERVICE_UNAVAILABLE), Action::Retry(ms(300)))]
    );
}

#[tokio::test(start_paused = true)]
async fn a_parked_call_keeps_a_live_request_body_even_if_it_overflows_meanwhile() {
    let (policy, (sender, body)) = (drained().await.max_body_bytes(100), channel());
    let echo = service_fn(async |request: Request<Body>| {
        Response::builder().status(503).body(request.into_body()).map_err(BoxError::from)
    });
    let parked = tokio::spawn(retry(policy.clone(), &echo).oneshot(request("PUT", body)));
    sender.send(data("echo")).unwrap();
    drop(sender);
    assert_eq!(text(parked.await.unwrap().unwrap().into_body()).await, "echo");

    let readers = Shared::new();
    let reads_late = service_fn(|request: Request<Body>| {
        readers
            .push(tokio::spawn(async { (sleep(ms(50)).await, text(request.into_body()).await).1 }));
        ready(Response::builder().status(503).body(String::new()).map_err(BoxError::from))
    });
    let mut parked = task::spawn(
        retry(policy.clone(), &reads_late).oneshot(request("PUT", frames([data("x".repeat(200))]))),
    );
    assert_pending!(parked.poll());
    in_turn(&policy, "server", status(200), 5).await;
    assert_eq!(report(&parked.await.unwrap()), (1, Some(StopReason::BodyTooLarge)));
    assert_eq!(readers.take().remove(0).await.unwrap().len(), 200);
    assert_eq!(spend_all(&policy, "server").await, 5, "the unused token goes back");
}

#[tokio::test(start_paused = true)]
async fn parked_calls_are_bounded_and_cancelled_ones_leak_nothing() {
    let policy = exact().budget(Arc::new(StandardBudget::new().max_parked(8)));
    let mut service = retry(policy.clone(), &statuses([503]));
    for _ in 0..3 {
        let mut calls: Vec<_> = ["a", "b"]
            .iter()
            .flat_map(|host| [host; 30])
            .map(|host| task::spawn(service.call(at(host))))
            .collect();
        let waiting: Vec<bool> = calls.iter_mut().map(|call| call.poll().is_pending()).collect();
        // 8 tokens each, then half of the 8 places, then half of the other 4.
        assert_eq!(
            [&waiting[..30], &waiting[30..]]
                .map(|calls| calls.iter().filter(|waits| **waits).count()),
            [12, 10]
        );
    }
    timeout(ms(1), service.call(at("a"))).await.unwrap_err();
    assert_eq!(spend_all(&policy, "a").await, 12);
}

#[test]
fn two_threads_cannot_overdraw_it() {
    for _ in 0..200 {
        let (policy, server, barrier) =
            (exact().max_retries(1).backoff(backoff::NoBackoff), statuses([503]), Barrier::new(2));
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
                    barrier.wait();
                    runtime.block_on(join_all(
                        (0..20).map(|_| retry(policy.clone(), &server).oneshot(get())),
                    ));
                });
            }
        });
        assert_eq!(server.attempts(), 40 + 12);
    }
}

#[tokio::test(start_paused = true)]
async fn bare_operations_have_a_budget_too() {
    let (policy, attempts) =
        (RetryPolicy::when(|outcome: &Result<(), usize>| outcome.is_err()), Shared::new());
    join_all((0..100).map(|_| policy.run(|| ready(Err(attempts.push(())))))).await;
    assert_eq!(attempts.len(), 100 + 12);
}

#[tokio::test(start_paused = true)]
async fn the_grpc_throttle_follows_a6() {
    let policy = exact().budget(Arc::new(Throttle::new(10.0, 0.5)));
    let start = Instant::now();
    assert_eq!(in_turn(&policy, "a", status(503), 2).await, [4, 1]);
    assert_eq!(start.elapsed(), ms(700), "it parks no call");
    for (successes, attempts) in [(2, 1), (3, 2)] {
        in_turn(&policy, "b", status(200), successes).await;
        assert_eq!(in_turn(&policy, "c", status(503), 1).await, [attempts]);
    }
    in_turn(&policy, "b", status(200), 100).await;
    assert_eq!(in_turn(&policy, "a", status(503), 2).await, [4, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_budget_of_the_users_own_hears_what_counts() {
    struct Listener(Shared<(String, u32, Signal)>);
    impl Budget for Listener {
        fn record(&self, destination: &str, attempt: u32, signal: Signal) {
            self.0.push((destination.into(), attempt, signal));
        }

        fn ask(&self, _: &str, _: Claim) -> Grant {
            Grant::Retry
        }
    }
    let heard = Shared::new();
    let policy = exact().budget(Arc::new(Listener(heard.clone())));
    retry(policy.clone(), &script([status(503), timed_out(), status(404)]))
        .oneshot(get())
        .await
        .unwrap();
    retry(policy.clone(), &statuses([503]))
        .oneshot(with(get(), Overrides::new().idempotent(false)))
        .await
        .unwrap();
    retry(policy, &statuses([200])).oneshot(get()).await.unwrap();
    let expected =
        [(1, Signal::Failure), (2, Signal::Timeout), (3, Signal::Success), (1, Signal::Success)];
    assert_eq!(
        heard.take(),
        expected.map(|(attempt, signal)| ("server".to_owned(), attempt, signal))
    );
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_body_is_lost_is_not_parked() {
    let (policy, start) = (drained().await.max_body_bytes(0), Instant::now());
    let response =
        retry(policy, &statuses([503])).oneshot(request("PUT", chunks(["order"]))).await.unwrap();
    assert_eq!((report(&response), start.elapsed()), ((1, Some(StopReason::BodyTooLarge)), ms(0)));
}
