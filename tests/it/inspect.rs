//! Deciding from the response body.

use std::{iter, time::Duration};

use axum::{Router, body::Body, routing};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Response, StatusCode};
use http_body::Body as _;
use http_body_util::{BodyExt, Full, StreamBody};
use tokio::time::{Instant, sleep};
use tower::{BoxError, ServiceExt, service_fn};
use tower_again::{
    Action, Cause, RetryLayer, RetryPolicy, StopReason,
    http::{Exchange, Http, Inspect, InspectedBody},
};

use crate::support::*;

/// Retries a 200 that says to slow down, and logs the bodies that it is shown.
pub fn slow_down() -> (RetryPolicy<Http<Inspect>>, Shared<Option<Vec<u8>>>) {
    let shown = Shared::new();
    let log = shown.clone();
    let policy = exact().inspect_body([200]).classify(move |exchange: &Exchange| {
        log.push(exchange.body().map(Vec::from));
        exchange.body_contains("slow down")
    });
    (policy, shown)
}

fn whole() -> RetryPolicy<Http<Inspect>> {
    quick(exact()).read_whole_body(1 << 20, secs(30))
}

#[tokio::test]
async fn a_200_that_says_to_slow_down_is_retried_over_hyper() {
    for http2 in [false, true] {
        let script =
            script([status(200).body(|| chunks(["slow ", "down"])), status(200).text("the rows")]);
        let request = serve(&script).request("GET", String::new());
        let response: Response<InspectedBody> =
            retry(quick(slow_down().0), &client(http2)).oneshot(request).await.unwrap();
        assert_eq!((report(&response), response.body().size_hint().exact()), ((2, None), Some(8)));
        assert_eq!(text(response.into_body()).await, "the rows");
    }
}

#[tokio::test(start_paused = true)]
async fn an_axum_router_can_inspect_its_own_responses() {
    let turns = Shared::new();
    let handler = async move || if turns.push(()) == 1 { "slow down" } else { "the rows" };
    let router =
        Router::new().route("/path", routing::get(handler)).layer(RetryLayer::new(slow_down().0));
    assert_eq!(text(router.oneshot(get()).await.unwrap().into_body()).await, "the rows");
}

#[tokio::test(start_paused = true)]
async fn an_in_memory_response_keeps_its_type_and_the_last_one_comes_whole() {
    let server =
        service_fn(async |_| Ok::<_, BoxError>(Response::new(Full::new(Bytes::from("slow down")))));
    let response: Response<Full<Bytes>> =
        retry(slow_down().0, &server).oneshot(get()).await.unwrap();
    assert_eq!(report(&response), (4, Some(StopReason::Attempts)));
    assert_eq!(text(response.into_body()).await, "slow down");
}

#[tokio::test]
async fn trailers_reach_the_caller() {
    let server = serve(&script([status(200).body(|| frames([data("12345"), trailers()]))]));
    let response = retry(slow_down().0, &client(true))
        .oneshot(server.request("GET", String::new()))
        .await
        .unwrap();
    let body = response.into_body().collect().await.unwrap();
    assert_eq!(body.trailers().unwrap()["checksum"], "42");
    assert_eq!(body.to_bytes(), "12345");
}

pub const HALF: &str = "HTTP/1.1 200 OK\r\ncontent-length: 10\r\n\r\nabcde";

#[tokio::test]
async fn an_error_reaches_the_caller_after_the_bytes_before_it() {
    let server = raw(&[HALF]);
    let mut body = retry(slow_down().0, &client(false))
        .oneshot(server.request("GET", String::new()))
        .await
        .unwrap()
        .into_body();
    assert_eq!(next_chunk(&mut body).await, "abcde");
    assert!(!body.is_end_stream());
    let _: hyper::Error = body.frame().await.unwrap().unwrap_err();
    assert_eq!(server.connections.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_huge_body_is_read_only_up_to_the_limit_and_then_handed_on() {
    for frame in [1, 1000, 1 << 20] {
        let content: Bytes = (0..200_000).map(|index: usize| (index % 251) as u8).collect();
        let pulled = Shared::new();
        let source = content.clone();
        let count = pulled.clone();
        let server = script([status(200).body(move || {
            let (count, pieces): (_, Vec<_>) = (
                count.clone(),
                source.chunks(frame).map(|piece| data(source.slice_ref(piece))).collect(),
            );
            frames(pieces.into_iter().inspect(move |_| _ = count.push(())))
        })]);
        let (policy, shown) = slow_down();
        let response = retry(policy, &server).oneshot(get()).await.unwrap();
        assert_eq!(pulled.len(), 65_536_usize.div_ceil(frame));
        assert!(shown.take() == [Some(content[..65_536].to_vec())]);
        assert!(response.into_body().collect().await.unwrap().to_bytes() == content);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stalled_or_trickling_body_costs_only_the_time_limit() {
    let trickle = |gap: Duration| {
        move || {
            Body::new(StreamBody::new(stream::iter(["a", "b", "c"]).then(move |text| async move {
                sleep(gap).await;
                data(text)
            })))
        }
    };
    for (gap, limit, start) in
        [(secs(3600), None, ""), (ms(400), None, "ab"), (ms(400), Some(ms(500)), "a")]
    {
        let (policy, shown) = slow_down();
        let began = Instant::now();
        let policy =
            limit.into_iter().fold(policy, |policy, limit| policy.inspect_limits(100, limit));
        let response =
            retry(policy, &script([status(200).body(trickle(gap))])).oneshot(get()).await.unwrap();
        assert_eq!(
            (began.elapsed(), shown.take()),
            (limit.unwrap_or(secs(1)), vec![Some(start.into())])
        );
        assert_eq!(text(response.into_body()).await, "abc");
    }
}

#[tokio::test(start_paused = true)]
async fn an_endless_run_of_empty_frames_does_not_hang_the_call() {
    let server = script([status(200).body(|| frames(iter::repeat_with(|| data(""))))]);
    assert_eq!(retry(slow_down().0, &server).oneshot(get()).await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn other_responses_are_not_touched() {
    let untouchable = || frames(iter::repeat_with(|| panic!("polled")));
    let (policy, shown) = slow_down();
    retry(policy, &script([status(201).body(untouchable)])).oneshot(get()).await.unwrap();
    assert_eq!(shown.take(), [None]);
    retry(whole(), &script([status(200).body(untouchable)])).oneshot(post()).await.unwrap();
    retry(whole().max_retries(0), &script([status(503).body(untouchable)]))
        .oneshot(get())
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_body_never_makes_a_post_safe_to_retry() {
    let response = retry(slow_down().0, &script([status(200).text("slow down")]))
        .oneshot(post())
        .await
        .unwrap();
    assert_eq!(report(&response), (1, Some(StopReason::NotIdempotent)));
}

#[tokio::test]
async fn a_connection_lost_mid_body_is_retried_and_attempts_are_never_joined() {
    let server = raw(&[HALF, RAW_OK]);
    let (policy, events) = watched(whole());
    let response =
        retry(policy, &client(false)).oneshot(server.request("GET", String::new())).await.unwrap();
    assert_eq!(text(response.into_body()).await, "0123456789");
    assert_eq!(events.take(), [(1, Cause::BodyCutOff, Action::Retry(ms(5)))]);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_is_always_cut_off_comes_with_its_error() {
    let server = script([status(200).body(|| frames([data("half"), Err("lost".into())]))]);
    let response = retry(whole(), &server).oneshot(get()).await.unwrap();
    assert_eq!(
        (response.status(), report(&response)),
        (StatusCode::OK, (4, Some(StopReason::Attempts)))
    );
    let mut body = response.into_body();
    assert_eq!(next_chunk(&mut body).await, "half");
    assert_eq!(body.frame().await.unwrap().unwrap_err().to_string(), "lost");
}

#[tokio::test(start_paused = true)]
async fn the_two_options_keep_their_own_limits() {
    let server = script([status(200).body(|| frames([data("0123456789"), Err("lost".into())]))]);
    for (max_bytes, attempts) in [(9, 1), (11, 2)] {
        let (policy, shown) = slow_down();
        retry(
            policy.max_retries(1).inspect_limits(4, secs(1)).read_whole_body(max_bytes, secs(1)),
            &server,
        )
        .oneshot(get())
        .await
        .unwrap();
        assert_eq!(shown.take(), vec![Some(b"0123".to_vec()); attempts]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_failed_does_not_declare_what_was_read_as_its_length() {
    let limited = || Body::new(http_body_util::Limited::new(chunks(["aaaa", "bbbb"]), 6));
    let response =
        retry(slow_down().0, &script([status(200).body(limited)])).oneshot(get()).await.unwrap();
    assert_eq!(response.body().size_hint().exact(), None);
}

/// Server-sent events, of which the first comes in two pieces by 53 ms and the next much later.
fn events(first: &'static str) -> Reply {
    use futures_util::{StreamExt, stream};
    status(200).body(move || {
        let pieces = [(50, &first[..9]), (3, &first[9..]), (5000, "data: more\n\n")];
        axum::body::Body::from_stream(stream::iter(pieces).then(async |(delay, piece)| {
            tokio::time::sleep(ms(delay)).await;
            Ok::<_, tower::BoxError>(piece)
        }))
    })
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_handed_on_as_soon_as_the_classifier_has_decided() {
    use tower_again::Verdict;
    let first_event = |exchange: &Exchange| match exchange.body_contains("\n\n") {
        true if exchange.body_contains("event: error") => Verdict::Retry,
        true => Verdict::Accept,
        false => Verdict::Standard,
    };
    let server = script([events("event: error\n\n"), events("data: hello\n\n")]);
    let policy = exact().inspect_stream([200]);
    let start = tokio::time::Instant::now();
    let response = retry(policy.classify(first_event), &server).oneshot(get()).await.unwrap();
    assert_eq!(start.elapsed(), ms(53 + 100 + 53));
    assert_eq!(text(response.into_body()).await, "data: hello\n\ndata: more\n\n");

    let typed = |first| events(first).header("content-type", "text/event-stream");
    let server = script([typed("event: error\n\n"), typed("data: hello\n\n")]);
    let policy = exact().inspect_body([200]);
    let start = tokio::time::Instant::now();
    retry(policy.classify(first_event), &server).oneshot(get()).await.unwrap();
    assert_eq!(start.elapsed(), ms(53 + 100 + 53));
}
