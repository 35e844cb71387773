//! The pacer's queue. `tests/scenarios.rs` holds what it learns to its targets.

use std::{
    convert::Infallible,
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::body::Body;
use futures_util::{FutureExt, StreamExt, future::join_all, stream};
use http::{Request, Response};
use tokio::time::{Instant, sleep};
use tonic::Code;
use tower::{Service, ServiceExt, limit::ConcurrencyLimit, service_fn, util::BoxCloneSyncService};
use tower_again::{
    Action, RetryConfig, RetryMiddleware, RetryPolicy, StopReason,
    http::{Http, Overrides},
};

use crate::{
    grpc::{call, code},
    reqwest_client::plain,
    support::*,
};

type Api<B> = BoxCloneSyncService<Request<B>, Response<Body>, Infallible>;

/// Takes one request in each `gap`, with a burst of 5, and logs every status that it gives.
fn limited<B: 'static>(gap: Duration, refusal: fn() -> Response<Body>) -> (Api<B>, Shared<bool>) {
    let full_at = Arc::new(Mutex::new(Instant::now()));
    let admitted = Shared::new();
    let log = admitted.clone();
    let service = service_fn(move |_| {
        let now = Instant::now();
        let mut full_at = full_at.lock().unwrap();
        let is_admitted = *full_at <= now + gap * 4;
        if is_admitted {
            *full_at = now.max(*full_at) + gap;
        }
        log.push(is_admitted);
        sleep(ms(5)).map(move |()| Ok(if is_admitted { Response::default() } else { refusal() }))
    });
    (BoxCloneSyncService::new(service), admitted)
}

fn too_many() -> Response<Body> {
    Response::builder().status(429).header("retry-after", 1).body("slow down".into()).unwrap()
}

fn count(admitted: &Shared<bool>, wanted: bool) -> usize {
    admitted.map(|is_admitted| *is_admitted == wanted).into_iter().filter(|is| *is).count()
}

/// An answer that leaves this much of a quota, which is reset in 10 s.
pub fn leaving(remaining: u32) -> Reply {
    status(200)
        .header("x-ratelimit-remaining", remaining.to_string())
        .header("x-ratelimit-reset", "10")
}

/// A policy whose destination is held for the next 10 s.
pub async fn held(policy: RetryPolicy<Http>) -> RetryPolicy<Http> {
    let policy = policy.paced();
    retry(policy.clone(), &script([leaving(0)])).oneshot(get()).await.unwrap();
    policy
}

#[tokio::test(start_paused = true)]
async fn a_batch_of_posts_finishes_over_http1_and_http2_with_few_refusals() {
    let config: RetryConfig = toml::from_str("paced = true").unwrap();
    for (http2, policy) in [(false, exact().paced()), (true, exact().configure(&config))] {
        let (api, admitted) = limited(ms(20), too_many);
        let start = Instant::now();
        let service = retry(policy.retry_any_method_on([429]), &Pipes::to(api).client(http2));
        let statuses: Vec<u16> = stream::iter(0..1000)
            .map(async |_| service.clone().oneshot(post()).await.unwrap().status().as_u16())
            .buffer_unordered(30)
            .collect()
            .await;
        assert_eq!((statuses, count(&admitted, true)), (vec![200; 1000], 1000));
        assert!(count(&admitted, false) < 60, "{}", count(&admitted, false));
        assert!(start.elapsed() < secs(24), "{:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn grpc_calls_are_paced_on_resource_exhausted() {
    let exhausted = || tonic::Status::resource_exhausted("").into_http();
    let (api, admitted) = limited(ms(20), exhausted);
    let policy = RetryPolicy::grpc().assume_idempotent().codes([Code::ResourceExhausted]).paced();
    let service = retry(policy, &api);
    let calls = stream::iter(0..1000).map(|_| service.clone().oneshot(call("/s/m")));
    calls.buffer_unordered(30).count().await;
    assert_eq!(count(&admitted, true), 1000);
    assert!(count(&admitted, false) < 60, "{}", count(&admitted, false));

    let server = script([code(Code::ResourceExhausted)]);
    retry(RetryPolicy::grpc().paced(), &server).oneshot(call("/s/m")).await.unwrap();
    assert_eq!(server.attempts(), 1);
}

#[tokio::test]
async fn reqwest_waits_for_a_spent_quota_with_its_body_and_timer_intact() {
    let spent = status(200).header("ratelimit", "\"all\";r=0;t=0.2");
    let script = script([spent, status(200).text("done")]);
    let url = serve(&script).url;
    let client = RetryMiddleware::client(plain(), exact().paced()).build().unwrap();
    let start = Instant::now();
    client.get(&url).send().await.unwrap();
    let response = client.post(&url).body("order").send().await.unwrap();
    assert!(start.elapsed() >= ms(200));
    assert_eq!(response.text().await.unwrap(), "done");
    assert_eq!(script.bodies(), ["", "order"]);
}

#[tokio::test(start_paused = true)]
async fn it_makes_no_post_retryable() {
    let server = statuses([429]);
    let response = retry(exact().paced(), &server).oneshot(post()).await.unwrap();
    assert_eq!(report(&response), (1, Some(StopReason::NotIdempotent)));
}

#[tokio::test(start_paused = true)]
async fn ten_refusals_of_a_call_are_free_unless_it_has_no_retries() {
    for (retries, attempts) in [(0, 1), (1, 12), (3, 14)] {
        let policy = exact().paced().max_retries(retries).max_hinted_wait(secs(600));
        let response = retry(policy, &statuses([429])).oneshot(get()).await.unwrap();
        assert_eq!(report(&response), (attempts, Some(StopReason::Attempts)));
    }
}

#[tokio::test(start_paused = true)]
async fn attempts_in_flight_count_against_the_quota_and_the_rest_wait_in_order() {
    let (policy, events) = watched(exact().paced());
    let server = script(
        [leaving(3), leaving(2).after(ms(50)), leaving(1).after(ms(50))]
            .into_iter()
            .chain([leaving(0).after(ms(50)), status(200)]),
    );
    let mut service = retry(policy, &server);
    let start = Instant::now();
    service.call(get()).await.unwrap();
    join_all((0..6).map(|index| service.call(request("POST", index.to_string())))).await;
    assert_eq!(server.bodies()[1..], ["0", "1", "2", "3", "4", "5"]);
    let is_early = server.seen.map(|seen| seen.at - start < secs(9));
    assert_eq!(is_early, [true, true, true, true, false, false, false]);
    let is_paced =
        events.map(|(.., action)| matches!(action, Action::Pace(wait) if *wait > secs(9)));
    assert_eq!(is_paced, [true; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_hold_is_capped_and_belongs_to_one_destination() {
    let policy = held(exact().max_hinted_wait(secs(2))).await;
    let service = retry(policy, &statuses([200]));
    let start = Instant::now();
    service.clone().oneshot(to("http://other/", "GET", String::new())).await.unwrap();
    assert_eq!(start.elapsed(), ms(0));
    service.oneshot(get()).await.unwrap();
    assert_eq!(start.elapsed(), secs(2));
}

#[tokio::test(start_paused = true)]
async fn a_quota_that_never_returns_lets_the_queue_drain() {
    let server = script([status(429).header("retry-after", "20")]);
    let start = Instant::now();
    let service = retry(exact().paced(), &server);
    let responses = join_all((0..1000).map(|_| service.clone().oneshot(get()))).await;
    assert!(responses.into_iter().all(|response| response.unwrap().status() == 429));
    assert!(start.elapsed() < secs(200), "{:?}", start.elapsed());
    assert!(server.attempts() < 3000, "{}", server.attempts());
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_turn_would_come_too_late_is_sent_at_once() {
    let policy = held(exact()).await;
    let start = Instant::now();
    let request = with(get(), Overrides::new().deadline(start + secs(5)));
    let response = retry(policy, &statuses([418])).oneshot(request).await.unwrap();
    assert_eq!((response.status().as_u16(), start.elapsed()), (418, ms(0)));
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_or_forgotten_call_does_not_hold_up_the_next() {
    for is_dropped in [true, false] {
        let server = statuses([200]);
        let start = Instant::now();
        let mut service = retry(held(exact()).await, &server);
        let mut first = Some(Box::pin(service.call(request("POST", String::from("first")))));
        assert!(first.as_mut().unwrap().now_or_never().is_none());
        let second = tokio::spawn(service.call(request("POST", String::from("second"))));
        sleep(ms(1)).await;
        first.take_if(|_| is_dropped);
        second.await.unwrap().unwrap();
        assert_eq!(server.bodies(), ["second"]);
        assert!(start.elapsed() <= if is_dropped { ms(10_001) } else { secs(45) });
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_holds_no_inner_capacity() {
    let mut service = retry(held(exact()).await, &ConcurrencyLimit::new(statuses([200]), 1));
    let mut waiting =
        pin!(ServiceExt::<Request<String>>::ready(&mut service).await.unwrap().call(get()));
    assert!(waiting.as_mut().now_or_never().is_none());
    let (other, start) = (to("http://other/", "GET", String::new()), Instant::now());
    service.clone().oneshot(other).await.unwrap();
    assert_eq!(start.elapsed(), ms(0));
}

#[tokio::test(start_paused = true)]
async fn each_of_100_000_waiting_calls_wakes_once() {
    const CALLS: usize = 100_000;
    let ok = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new())));
    let mut service = retry(held(exact()).await, &ok);
    let polls = Arc::new(AtomicUsize::new(0));
    let mut calls = tokio::task::JoinSet::new();
    for _ in 0..CALLS {
        let mut call = Box::pin(service.call(get()));
        let polls = polls.clone();
        calls.spawn(std::future::poll_fn(move |cx| {
            polls.fetch_add(1, Relaxed);
            call.poll_unpin(cx)
        }));
    }
    assert!(calls.join_all().await.iter().all(Result::is_ok));
    assert_eq!(polls.load(Relaxed), 2 * CALLS);
}

#[tokio::test(start_paused = true)]
async fn it_lets_go_once_the_limit_has() {
    let policy = exact().paced();
    let (api, _) = limited(ms(200), too_many);
    let service = retry(policy.clone(), &api);
    join_all((0..40).map(|_| service.clone().oneshot(get()))).await;
    sleep(secs(60)).await;
    let service = retry(policy, &statuses([200]));
    let start = Instant::now();
    join_all((0..100).map(|_| service.clone().oneshot(get()))).await;
    assert_eq!(start.elapsed(), ms(0));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_nobody_polls_does_not_slow_a_stream_of_others() {
    let mut service = retry(held(exact()).await, &script([leaving(1000)]));
    let mut forgotten = Box::pin(service.call(get()));
    assert!(forgotten.as_mut().now_or_never().is_none());
    sleep(secs(11)).await;
    let start = Instant::now();
    for _ in 0..100 {
        service.call(get()).await.unwrap();
    }
    forgotten.await.unwrap();
    assert_eq!(start.elapsed(), ms(0));
}

#[tokio::test(start_paused = true)]
async fn a_late_answer_from_an_old_window_does_not_hold_the_new_one() {
    let server = script([leaving(99), leaving(0).after(secs(12)), leaving(99)]);
    let mut service = retry(exact().paced(), &server);
    service.call(get()).await.unwrap();
    let slow = tokio::spawn(service.call(get()));
    sleep(secs(11)).await;
    service.call(get()).await.unwrap();
    slow.await.unwrap().unwrap();
    let start = Instant::now();
    service.call(get()).await.unwrap();
    assert_eq!(start.elapsed(), ms(0));
}

#[tokio::test(start_paused = true)]
async fn a_learnt_rate_is_forgotten_while_answers_go_on_reporting_a_quota() {
    let policy = exact().paced();
    let (api, _) = limited(ms(200), too_many);
    let service = retry(policy.clone(), &api);
    join_all((0..40).map(|_| service.clone().oneshot(get()))).await;
    let service = retry(policy, &script([leaving(1000)]));
    for _ in 0..6 {
        sleep(secs(10)).await;
        service.clone().oneshot(get()).await.unwrap();
    }
    let start = Instant::now();
    join_all((0..100).map(|_| service.clone().oneshot(get()))).await;
    assert_eq!(start.elapsed(), ms(0));
}
