//! Two attempts in flight. `tests/scenarios.rs` holds the learnt delay to its targets.

use std::sync::Arc;

use axum::{Router, body::Body};
use futures_util::{FutureExt, StreamExt, stream};
use http::Request;
use proptest::{collection::vec, option, prelude::*, sample::select};
use tokio::time::{Instant, sleep, timeout};
use tonic::Code;
use tower::{Service, limit::ConcurrencyLimit};
use tower_again::{
    Action, Cause, RetryConfig, RetryLayer, RetryMiddleware, RetryPolicy, StopReason,
    http::{Http, Overrides},
};

use crate::{
    grpc::{call, code},
    properties::{on_a_paused_clock, seeded},
    reqwest_client::plain,
    support::*,
};

fn hedging() -> RetryPolicy<Http> {
    exact().hedge_after(ms(50))
}

fn slow() -> Reply {
    status(200).text("slow").after(secs(1))
}

/// The body that the caller gets, and when.
async fn answer(
    policy: RetryPolicy<Http>,
    request: Request<String>,
    server: &Script,
) -> (String, u128) {
    let start = Instant::now();
    let response = retry(policy, server).oneshot(request).await.unwrap();
    (text(response.into_body()).await, start.elapsed().as_millis())
}

#[tokio::test(start_paused = true)]
async fn the_first_good_answer_wins_and_a_failure_waits_for_the_other_attempt() {
    let fast = status(200).text("fast");
    for (replies, body, at, attempts) in [
        (vec![fast.clone().after(ms(49))], "fast", 49, 1),
        (vec![slow(), fast.clone().after(ms(10))], "fast", 60, 2),
        (vec![slow(), fast.clone().after(secs(5))], "slow", 1000, 2),
        (vec![slow(), status(503)], "slow", 1000, 2),
        (vec![slow(), error(|| "unknown".into())], "slow", 1000, 2),
        (vec![status(503).after(ms(60)), fast.clone().after(ms(30))], "fast", 80, 2),
        (vec![status(503).after(ms(60)), status(503).after(ms(30)), fast], "fast", 180, 3),
    ] {
        let server = script(replies);
        assert_eq!(answer(hedging(), get(), &server).await, (body.into(), at));
        assert_eq!(server.attempts(), attempts);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hint_from_the_attempt_that_failed_first_is_still_obeyed() {
    let hint = status(503).header("retry-after", "2");
    let server = script([status(503).after(secs(1)), hint, status(200)]);
    assert!(answer(hedging(), get(), &server).await.1 >= 2050);

    let refusal = status(503).header("x-should-retry", "false");
    let server = script([status(503).after(secs(1)), refusal, status(200)]);
    let response = retry(hedging(), &server).oneshot(get()).await.unwrap();
    assert_eq!(report(&response), (2, Some(StopReason::ServerRefused)));
}

#[tokio::test(start_paused = true)]
async fn only_reads_are_hedged() {
    let named = |method| request(method, String::new());
    let upgrade = Request::get("/").header("upgrade", "websocket").body(String::new()).unwrap();
    let reads = ["GET", "HEAD", "OPTIONS", "QUERY"].map(|method| (named(method), 2));
    let writes = ["PUT", "DELETE", "POST", "PATCH"].map(|method| (named(method), 1));
    let marked = [Overrides::never_retry(), Overrides::new().idempotent(false)]
        .map(|overrides| (with(get(), overrides), 1));
    for (request, attempts) in reads.into_iter().chain(writes).chain(marked).chain([(upgrade, 1)]) {
        let server = script([slow(), status(200)]);
        answer(hedging().assume_idempotent(), request, &server).await;
        assert_eq!(server.attempts(), attempts);
    }
    for (method, attempts) in [("/s/Get", 2), ("/s/Place", 1)] {
        let policy = RetryPolicy::grpc().idempotent_methods(["s/Get"]).hedge_after(ms(50));
        let server = script([code(Code::Ok).after(secs(1)), code(Code::Ok)]);
        retry(policy, &server).oneshot(call(method)).await.unwrap();
        assert_eq!(server.attempts(), attempts);
    }
}

#[tokio::test(start_paused = true)]
async fn the_delay_is_learnt_and_a_config_can_turn_it_on_or_off() {
    let configured = |policy: RetryPolicy<Http>, text| {
        policy.configure(&toml::from_str::<RetryConfig>(text).unwrap())
    };
    for (policy, expected) in [
        (exact().hedged(), 25..=35),
        (configured(exact(), "hedge = 'adaptive'"), 25..=35),
        (configured(exact(), "hedge = '70ms'"), 70..=70),
        (configured(exact().hedged(), "hedge = 'none'"), 1000..=1000),
    ] {
        for _ in 0..10 {
            answer(policy.clone(), get(), &script([status(200).after(ms(10))])).await;
        }
        let (_, took) = answer(policy, get(), &script([slow(), status(200)])).await;
        assert!(expected.contains(&took), "{took}");
    }
}

#[tokio::test(start_paused = true)]
async fn hedges_that_lose_are_held_to_their_share() {
    for (policy, expected) in [(hedging(), 45..=56), (hedging().max_hedge_share(0.2), 195..=206)] {
        let server = script([slow()]);
        for _ in 0..1000 {
            answer(policy.clone(), get(), &server).await;
        }
        assert!(expected.contains(&(server.attempts() - 1000)), "{}", server.attempts());
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedge_waits_for_readiness_and_stays_away_from_a_paced_destination() {
    let server = script([slow(), status(200)]);
    let limited = retry(hedging(), &ConcurrencyLimit::new(server.clone(), 1));
    assert_eq!(text(limited.oneshot(get()).await.unwrap().into_body()).await, "slow");
    assert_eq!(server.attempts(), 1);

    let policy = hedging().paced().max_retries(0);
    for _ in 0..10 {
        answer(policy.clone(), get(), &statuses([429])).await;
    }
    let server = script([slow(), status(200)]);
    assert_eq!(answer(policy, get(), &server).await.0, "slow");
}

#[tokio::test(start_paused = true)]
async fn the_loser_is_cancelled_and_the_hedge_is_reported() {
    for http2 in [false, true] {
        let (policy, events) = watched(hedging());
        let pipes = Pipes::to(script([slow().after(secs(3600)), status(200).text("fast")]));
        let service = retry(policy, &pipes.client(http2));
        let response = service.clone().oneshot(get()).await.unwrap();
        assert_eq!(report(&response), (2, None));
        assert_eq!(text(response.into_body()).await, "fast");
        sleep(ms(1)).await;
        assert_eq!((pipes.open(), events.take()), (1, vec![(1, Cause::Other, Action::Hedge)]));
    }
}

#[tokio::test]
async fn every_interface_hedges() {
    let stuck = || script([slow().after(secs(3600)), status(200).text("fast")]);
    let policy = || exact().hedge_after(ms(20));

    let client = RetryMiddleware::client(plain(), policy()).build().unwrap();
    let response = client.get(serve(&stuck()).url).send().await.unwrap();
    assert_eq!(response.text().await.unwrap(), "fast");

    let client = reqwest_middleware::ClientBuilder::new(plain().build().unwrap());
    let client = client.with(RetryMiddleware::new(policy())).build();
    let response = client.get(serve(&stuck()).url).send().await.unwrap();
    assert_eq!(response.text().await.unwrap(), "fast");

    let client = plain().build().unwrap();
    let request = client.get(serve(&stuck()).url).build().unwrap();
    let response = retry(policy(), &client).oneshot(request).await.unwrap();
    assert_eq!(response.text().await.unwrap(), "fast");

    let never = |error| -> std::convert::Infallible { panic!("{error}") };
    let handler = tower::util::MapErr::new(stuck(), never);
    let mut router = Router::new().fallback_service(handler).layer(RetryLayer::new(policy()));
    let response = router.call(get()).await.unwrap();
    assert_eq!(text(response.into_body()).await, "fast");
}

#[derive(Clone, Debug)]
struct Race {
    method: &'static str,
    /// Each frame's delay in milliseconds, and its text.
    frames: Vec<(u64, String)>,
    /// Each attempt's delay and status, where 0 is a lost connection.
    replies: Vec<(u64, u16)>,
    has_upstreams: bool,
    cancel_after: Option<u64>,
}

prop_compose! {
    fn race()(
        method in select(&["GET", "QUERY", "QUERY", "PUT", "POST"][..]),
        frames in vec((prop_oneof![Just(0), 0..60_u64], "[a-z]{0,9}"), 0..4),
        replies in vec((0..200_u64, select(&[200, 200, 503, 429, 0][..])), 8),
        has_upstreams in any::<bool>(),
        cancel_after in option::weighted(0.3, 0..400_u64),
    ) -> Race {
        Race { method, frames, replies, has_upstreams, cancel_after }
    }
}

async fn run(race: Race) {
    let reply = |(number, &(delay, code)): (usize, &(u64, u16))| {
        let reply = if code == 0 { reset() } else { status(code) };
        reply.body(move || number.to_string().into()).after(ms(delay))
    };
    let server = script(race.replies.iter().enumerate().map(reply));
    let alive = Arc::new(());
    let token = alive.clone();
    let source = stream::iter(race.frames.clone()).then(move |(delay, text)| {
        let token = token.clone();
        async move {
            sleep(ms(delay)).await;
            drop(token);
            Ok::<_, tower::BoxError>(text)
        }
    });
    let policy = match race.has_upstreams {
        true => hedging().upstreams(["http://a", "http://b"]).unwrap(),
        false => hedging(),
    };
    let request = with(request(race.method, Body::from_stream(source)), alive.clone());
    let call = retry(policy, &server).oneshot(request);
    let outcome = timeout(race.cancel_after.map_or(secs(3600), ms), call).await;
    assert!(outcome.is_ok() || race.cancel_after.is_some(), "the call must end");
    let sent = server.attempts();
    sleep(secs(3600)).await;

    let seen = server.seen.take();
    let whole = race.frames.iter().map(|(_, text)| &**text);
    let whole: String = whole.collect();
    assert!(seen.len() == sent && seen.iter().all(|seen| seen.body == whole));
    let overlaps = |index: usize| seen[index + 1].at < seen[index].at + ms(race.replies[index].0);
    match race.method {
        "POST" => assert!(sent <= 1),
        "PUT" => assert!(!(1..sent).any(|index| overlaps(index - 1)), "a write was hedged"),
        _ => assert!(sent <= 8),
    }
    if let Ok(Ok(response)) = outcome {
        let status = response.status().as_u16();
        let number: usize = text(response.into_body()).await.parse().unwrap();
        assert_eq!(race.replies[number].1, status);
        assert!(status == 200 || race.replies[..sent].iter().all(|(_, code)| *code != 200));
    }
    drop(seen);
    assert_eq!(Arc::strong_count(&alive), 1);
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn no_write_is_hedged_each_body_is_whole_and_nothing_is_left_behind(race in race()) {
        on_a_paused_clock(run(race));
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedge_that_has_not_left_is_no_way_round_a_hint_a_refusal_or_the_limit() {
    let failing = status(503).after(ms(100));
    for (reply, gaps) in [
        (failing.clone().header("retry-after", "2"), &[2200, 2300, 2500][..]),
        (failing.header("x-should-retry", "false"), &[]),
        (error(|| "unknown".into()).after(ms(100)), &[]),
    ] {
        let server = script([reply]);
        let limited = ConcurrencyLimit::new(server.clone(), 1);
        let call = tokio::spawn(retry(hedging(), &limited).oneshot(get()));
        sleep(ms(150)).await;
        let mut other = limited.clone();
        assert!(tower::ServiceExt::<Request<String>>::ready(&mut other).now_or_never().is_some());
        drop(other);
        let _ = call.await.unwrap();
        assert_eq!(server.gaps(), gaps);
    }
}

#[tokio::test(start_paused = true)]
async fn another_upstream_does_not_cancel_a_hint_that_a_hedge_was_given() {
    let policy = hedging().upstreams(["http://a", "http://b", "http://c"]).unwrap();
    let hint = status(503).header("retry-after", "2");
    let server = script([status(503).after(secs(1)), hint, status(200)]);
    assert!(answer(policy, get(), &server).await.1 >= 2050);
}
