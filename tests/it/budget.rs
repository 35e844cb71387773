use std::{
    future::ready,
    sync::{Arc, Barrier},
};

use axum::body::Body;
use futures_util::future::join_all;
use http::{Request, Response};
use tokio::time::{Instant, sleep, timeout};
use tokio_test::task;
use tower::{BoxError, Service, service_fn};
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

/// A policy, and its budget to look into.
fn fresh() -> (HttpPolicy, Arc<StandardBudget>) {
    let budget = Arc::new(StandardBudget::new());
    (exact().budget(budget.clone()), budget)
}

/// How many retries the bucket still pays for. Asking empties it.
fn spend_all(budget: &StandardBudget, destination: &str) -> usize {
    // Nothing but a token grants this claim.
    let mut claim = Claim::new(1);
    claim.timed_out = true;
    claim.is_waiting = true;
    claim.holds_response = true;
    (0..100).take_while(|_| budget.ask(destination, claim) == Grant::Retry).count()
}

/// No tokens are left, and the run of failures has just begun.
fn drained() -> (HttpPolicy, Arc<StandardBudget>) {
    let (policy, budget) = fresh();
    for _ in 0..10 {
        assert_eq!(budget.ask("server", Claim::new(1)), Grant::Retry);
    }
    (policy, budget)
}

/// Answers 503 with a page until `millis` have passed, and logs each attempt.
fn down_for(
    millis: u64,
) -> (
    impl Service<Request<String>, Response = Response<String>, Error = BoxError> + Clone,
    Shared<()>,
) {
    let start = Instant::now();
    let attempts = Shared::new();
    let log = attempts.clone();
    let server = service_fn(move |_| {
        log.push(());
        let status = if start.elapsed() < ms(millis) { 503 } else { 200 };
        async move {
            sleep(ms(1)).await;
            Ok(Response::builder().status(status).body(String::from("page"))?)
        }
    });
    (server, attempts)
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
async fn an_outage_drains_the_bucket_and_then_responses_return_at_once() {
    let policy = exact();
    assert_eq!(in_turn(&policy, "server", status(503), 4).await, [4, 4, 4, 3]);
    let start = Instant::now();
    let response = retry(policy, &script([status(503).text("busy")])).oneshot(get()).await.unwrap();
    assert_eq!((report(&response), start.elapsed()), ((1, Some(StopReason::Budget)), ms(0)));
    assert_eq!(text(response.into_body()).await, "busy");
}

#[tokio::test(start_paused = true)]
async fn timeouts_cost_extra_and_run_up_a_limited_debt() {
    let (policy, budget) = fresh();
    let hasty = policy.backoff(backoff::NoBackoff).max_retries(1);
    assert_eq!(in_turn(&hasty, "server", timed_out(), 4).await, [2, 2, 1, 1]);
    // 10 - 2 × 5 - 2 × 2 leaves a debt of 4.
    in_turn(&hasty, "server", status(200), 7).await;
    assert_eq!(spend_all(&budget, "server"), 3);
    in_turn(&hasty, "server", timed_out(), 100).await;
    in_turn(&hasty, "server", status(200), 26).await;
    assert_eq!(spend_all(&budget, "server"), 2);
    assert_eq!(in_turn(&hasty, "server", status(504), 1).await, [1], "a 504 does not wait");
}

#[tokio::test(start_paused = true)]
async fn successes_refill_a_drained_bucket_and_unretried_failures_count_as_nothing() {
    let (policy, budget) = drained();
    in_turn(&policy, "server", status(200), 2).await;
    in_turn(&policy, "server", status(404), 1).await;
    in_turn(&policy, "server", error(|| "permanent".into()), 5).await;
    for reply in [status(503), timed_out()] {
        let _ = retry(policy.clone(), &script([reply])).oneshot(post()).await;
    }
    assert_eq!(spend_all(&budget, "server"), 3);

    in_turn(&policy, "server", status(200), 1).await;
    retry(policy.clone(), &statuses([503, 200])).oneshot(get()).await.unwrap();
    assert_eq!(spend_all(&budget, "server"), 2, "a retry that works earns 2");

    in_turn(&policy, "server", status(200), 100).await;
    assert_eq!(spend_all(&budget, "server"), 10);
}

#[tokio::test(start_paused = true)]
async fn time_refills_a_bucket_that_sees_no_success() {
    let (_, budget) = drained();
    for (seconds, tokens) in [(40, 2), (10, 1), (9, 0), (3600, 10)] {
        sleep(secs(seconds)).await;
        assert_eq!(spend_all(&budget, "server"), tokens);
    }
}

#[tokio::test(start_paused = true)]
async fn each_destination_has_its_own_bucket() {
    let (policy, budget) = fresh();
    for host in ["server", "user:password@server", "server:8080"] {
        in_turn(&policy, host, status(503), 1).await;
    }
    in_turn(&policy, "healthy", status(200), 50).await;
    assert_eq!(["server", "server:8080"].map(|host| spend_all(&budget, host)), [4, 7]);

    let by_tenant = policy.budget_key(|head| head.uri().host().unwrap()[..1].to_owned());
    for host in ["a1", "a2", "b1"] {
        in_turn(&by_tenant, host, status(503), 1).await;
    }
    assert_eq!(["a", "b"].map(|tenant| spend_all(&budget, tenant)), [4, 7]);
}

#[tokio::test(start_paused = true)]
async fn destinations_past_the_limit_share_a_bucket_until_others_recover() {
    let (policy, budget) = fresh();
    for host in 0..1024 {
        budget.ask(&format!("h{host}"), Claim::new(1));
    }
    assert_eq!(["late", "later", "h7"].map(|host| spend_all(&budget, host)), [10, 0, 9]);
    in_turn(&policy, "latest", status(200), 2).await;
    assert_eq!(spend_all(&budget, "late"), 2);
    sleep(secs(15)).await;
    assert_eq!(["late", "later"].map(|host| spend_all(&budget, host)), [10, 10]);
}

#[tokio::test(start_paused = true)]
async fn policies_can_share_a_budget_which_is_full_again_after_recovery() {
    let (_, budget) = drained();
    let other = exact().budget(budget.clone());
    in_turn(&other, "server", status(200), 9).await;
    assert!(!budget.is_full());
    in_turn(&other, "server", status(200), 1).await;
    assert!(budget.is_full());
}

#[tokio::test(start_paused = true)]
async fn calls_that_enter_a_blip_together_all_get_through_soon_after_it() {
    let constant = backoff::Constant::new(ms(100));
    let seeded = || RetryPolicy::http().seed(1);
    for (policy, calls, outage, ended_by) in [
        (seeded().max_retries(8).max_elapsed(secs(8)), 10, 200, 1000),
        (seeded().max_retries(8).max_elapsed(secs(8)), 100, 200, 1000),
        (exact().max_retries(50).backoff(constant), 2, 1000, 1200),
        (exact().max_retries(50).backoff(constant), 100, 3000, 3600),
    ] {
        let start = Instant::now();
        let service = retry(policy, &down_for(outage).0);
        let responses = join_all((0..calls).map(|_| service.clone().oneshot(get()))).await;
        assert!(responses.iter().all(|response| response.as_ref().unwrap().status() == 200));
        assert!(start.elapsed() <= ms(ended_by), "{:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_sends_once_more_in_the_end_and_in_time() {
    for (max_elapsed, last_sent_at) in [(9000, 700), (350, 300)] {
        let server = script([status(503).text("busy")]);
        let start = Instant::now();
        let service = retry(drained().0.max_elapsed(ms(max_elapsed)), &server);
        for response in join_all((0..100).map(|_| service.clone().oneshot(get()))).await {
            assert_eq!(text(response.unwrap().into_body()).await, "busy");
        }
        assert_eq!(start.elapsed(), ms(last_sent_at));
        assert!((200..=204).contains(&server.attempts()), "{}", server.attempts());
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_holds_no_response_even_if_its_body_stalls() {
    let senders = Shared::new();
    let log = senders.clone();
    let stalls = status(503).header("retry-after", "5").body(move || {
        let (sender, body) = channel();
        log.push(sender);
        body
    });
    let service = retry(exact(), &script([stalls]));
    for _ in 0..30 {
        tokio::spawn(service.clone().oneshot(get()));
    }
    sleep(ms(300)).await;
    assert_eq!(senders.map(|sender| sender.is_closed()), [true; 30]);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_learns_of_a_recovery_before_its_next_backoff_ends() {
    let (policy, budget) = drained();
    let server = statuses([503, 200]);
    let (policy, events) = watched(policy);
    let call = tokio::spawn(retry(policy.clone(), &server).oneshot(get()));
    sleep(ms(99)).await;
    budget.ask("server", Claim::new(1));
    sleep(ms(50)).await;
    in_turn(&policy, "server", status(200), 1).await;
    let response = call.await.unwrap().unwrap();
    assert_eq!((report(&response), server.gaps()), ((2, None), vec![157]));
    assert_eq!(response.extensions().get::<RetryReport>().unwrap().waited(), ms(157));
    let cause = Cause::Status(http::StatusCode::SERVICE_UNAVAILABLE);
    assert_eq!(events.take(), [(1, cause, Action::Retry(ms(157)))]);
}

#[tokio::test(start_paused = true)]
async fn a_rare_success_does_not_make_an_outage_young_again() {
    let (policy, _) = drained();
    let (server, attempts) = down_for(u64::MAX);
    let service = retry(policy.clone(), &server);
    let calls = (0..5000).map(async |index| {
        sleep(ms(index)).await;
        if index % 100 == 0 {
            in_turn(&policy, "server", status(200), 1).await;
        }
        service.clone().oneshot(get()).await.unwrap();
    });
    join_all(calls).await;
    assert!(attempts.len() < 6000, "{}", attempts.len());
}

#[tokio::test(start_paused = true)]
async fn a_zero_backoff_does_not_spin_while_it_waits() {
    struct Parking(Shared<()>, Grant);
    impl Budget for Parking {
        fn record(&self, _: &str, _: u32, _: Signal) {}

        fn ask(&self, _: &str, _: Claim) -> Grant {
            assert!(self.0.push(()) < 200, "it spins");
            self.1
        }
    }
    for grant in [Grant::Park, Grant::Wait] {
        let policy = exact().backoff(backoff::NoBackoff).max_retries(u32::MAX);
        let policy = policy.budget(Arc::new(Parking(Shared::new(), grant)));
        timeout(secs(1), retry(policy, &statuses([503])).oneshot(get())).await.unwrap_err();
    }
}

/// Parks every call until its `n`th claim, and logs whether each was a last chance.
struct GrantsOn(usize, Shared<bool>);

impl Budget for GrantsOn {
    fn record(&self, _: &str, _: u32, _: Signal) {}

    fn ask(&self, _: &str, claim: Claim) -> Grant {
        if self.1.push(claim.last_chance) == self.0 { Grant::Retry } else { Grant::Park }
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_another_budget_parks_uses_up_its_backoffs_and_keeps_its_response() {
    let claims = Shared::new();
    let start = Instant::now();
    let (policy, events) = watched(exact().budget(Arc::new(GrantsOn(0, claims.clone()))));
    let busy = script([status(503).header("retry-after", "1").text("busy")]);
    let response = retry(policy.clone(), &busy).oneshot(get()).await.unwrap();
    assert_eq!((report(&response), start.elapsed()), ((1, Some(StopReason::Budget)), ms(1700)));
    assert_eq!(response.extensions().get::<RetryReport>().unwrap().waited(), ms(1700));
    assert_eq!(text(response.into_body()).await, "busy");
    assert_eq!((events.len(), claims.take()), (1, vec![false, false, false, true]));

    let start = Instant::now();
    let response =
        retry(policy.max_elapsed(ms(350)), &statuses([503])).oneshot(get()).await.unwrap();
    assert_eq!((report(&response), start.elapsed()), ((1, Some(StopReason::Budget)), ms(300)));

    let server = statuses([503, 200]);
    retry(exact().budget(Arc::new(GrantsOn(3, Shared::new()))), &server)
        .oneshot(get())
        .await
        .unwrap();
    assert_eq!(server.gaps(), [300]);
}

#[tokio::test(start_paused = true)]
async fn a_parked_call_keeps_a_live_request_body_even_if_it_overflows_meanwhile() {
    let parking =
        |turn| exact().max_body_bytes(100).budget(Arc::new(GrantsOn(turn, Shared::new())));
    let (sender, body) = channel();
    let echo = service_fn(async |request: Request<Body>| {
        Response::builder().status(503).body(request.into_body()).map_err(BoxError::from)
    });
    let parked = tokio::spawn(retry(parking(0), &echo).oneshot(request("PUT", body)));
    sender.send(data("echo")).unwrap();
    drop(sender);
    assert_eq!(text(parked.await.unwrap().unwrap().into_body()).await, "echo");

    let readers = Shared::new();
    let reads_late = service_fn(|request: Request<Body>| {
        readers.push(tokio::spawn(async {
            sleep(ms(50)).await;
            text(request.into_body()).await
        }));
        ready(Response::builder().status(503).body(String::new()).map_err(BoxError::from))
    });
    let call =
        retry(parking(2), &reads_late).oneshot(request("PUT", frames([data("x".repeat(200))])));
    assert_eq!(report(&call.await.unwrap()), (1, Some(StopReason::BodyTooLarge)));
    assert_eq!(readers.take().remove(0).await.unwrap().len(), 200);
}

#[tokio::test(start_paused = true)]
async fn waiting_calls_are_bounded_and_cancelled_ones_leak_nothing() {
    let budget = Arc::new(StandardBudget::new().max_parked(8));
    let mut service = retry(exact().budget(budget.clone()), &statuses([503]));
    for _ in 0..3 {
        let hosts = ["a", "b"].iter().flat_map(|host| [host; 30]);
        let mut calls: Vec<_> = hosts.map(|host| task::spawn(service.call(at(host)))).collect();
        let waiting: Vec<bool> = calls.iter_mut().map(|call| call.poll().is_pending()).collect();
        let count = |calls: &[bool]| calls.iter().filter(|waits| **waits).count();
        // 10 tokens each, then half of the 8 places, then half of the other 4.
        assert_eq!([count(&waiting[..30]), count(&waiting[30..])], [14, 12]);
    }
    assert_eq!(spend_all(&budget, "a"), 10);
}

#[tokio::test]
async fn two_threads_cannot_overdraw_it() {
    for _ in 0..200 {
        let budget = StandardBudget::new();
        let barrier = Barrier::new(2);
        let spent = std::thread::scope(|scope| {
            let spend = || {
                barrier.wait();
                spend_all(&budget, "server")
            };
            [scope.spawn(spend), scope.spawn(spend)].map(|thread| thread.join().unwrap())
        });
        assert_eq!(spent[0] + spent[1], 10);
    }
}

#[tokio::test(start_paused = true)]
async fn bare_operations_have_a_budget_too() {
    let policy = RetryPolicy::when(|outcome: &Result<(), usize>| outcome.is_err());
    let attempts = Shared::new();
    let calls = (0..1000).map(async |index| {
        sleep(ms(index * 10)).await;
        policy.run(|| ready(Err(attempts.push(())))).await
    });
    join_all(calls).await;
    assert!((1010..1100).contains(&attempts.len()), "{}", attempts.len());
}

#[tokio::test(start_paused = true)]
async fn an_error_that_when_does_not_retry_is_permanent() {
    let (_, budget) = fresh();
    let policy = RetryPolicy::when(|outcome| *outcome == Err("busy")).budget(budget.clone());
    let (policy, events) = watched(policy);
    let mut outcomes = [Err("busy"), Err::<(), _>("corrupt")].into_iter();
    assert_eq!(policy.run(|| ready(outcomes.next().unwrap())).await, Err("corrupt"));
    assert_eq!(events.take().pop(), Some((2, Cause::Other, Action::GiveUp(StopReason::Permanent))));
    assert_eq!(spend_all(&budget, ""), 9);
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
async fn a_call_whose_body_is_lost_does_not_wait() {
    let policy = drained().0.max_body_bytes(0);
    let start = Instant::now();
    let response =
        retry(policy, &statuses([503])).oneshot(request("PUT", chunks(["order"]))).await.unwrap();
    assert_eq!((report(&response), start.elapsed()), ((1, Some(StopReason::BodyTooLarge)), ms(0)));
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_that_names_its_end_is_waited_for_however_old_it_is() {
    for (reply, attempts) in [(status(429).header("retry-after", "1"), 2..5), (status(429), 1..2)] {
        let service = retry(exact(), &script([reply]));
        futures_util::future::join_all((0..20).map(|_| service.clone().oneshot(get()))).await;
        assert!(attempts.contains(&report(&service.oneshot(get()).await.unwrap()).0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_last_chance_is_granted_only_while_the_failures_are_young() {
    for (age, is_limited, expected) in
        [(500, false, Grant::Retry), (700, false, Grant::Refuse), (700, true, Grant::Retry)]
    {
        let (_, budget) = drained();
        for _ in 0..age / 100 {
            sleep(ms(100)).await;
            budget.ask("server", Claim::new(1));
        }
        // A rate limit that lets one call through starts a new run of failures.
        budget.record("server", 1, Signal::Success);
        let mut claim = Claim::new(1);
        claim.rate_limited = is_limited;
        assert_eq!(budget.ask("server", claim), Grant::Retry);
        claim.is_waiting = true;
        claim.last_chance = true;
        assert_eq!(budget.ask("server", claim), expected, "{age} ms");
    }
}
