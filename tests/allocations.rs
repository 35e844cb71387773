//! Memory, measured with a counting allocator.

use std::{convert::Infallible, future::ready};

use allocation_counter::{AllocationInfo, measure};
use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Empty, StreamBody, combinators::UnsyncBoxBody};
use tower::{Layer, Service, service_fn};
use tower_again::{RetryLayer, RetryPolicy, backoff};

type Get = Request<Empty<Bytes>>;

fn get(uri: &str, headers: usize) -> Get {
    (0..headers)
        .fold(Request::get(uri), |request, index| {
            request.header(format!("x-{index}"), "some value")
        })
        .body(Empty::new())
        .unwrap()
}

/// Answers 503 to any host whose name begins with `down`.
fn answer<B>(
    request: Request<B>,
) -> impl Future<Output = Result<Response<Empty<Bytes>>, Infallible>> {
    let status =
        if request.uri().host().is_some_and(|host| host.starts_with("down")) { 503 } else { 200 };
    ready(Ok(Response::builder().status(status).body(Empty::new()).unwrap()))
}

fn measure_async(work: impl Future<Output = ()>) -> AllocationInfo {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    runtime.block_on(tokio::task::yield_now());
    measure(|| runtime.block_on(work))
}

#[test]
fn a_get_that_succeeds_at_once_allocates_nothing_once_warm() {
    let mut service = RetryLayer::new(RetryPolicy::http()).layer(service_fn(answer));
    for some_other_host_is_down in [false, true] {
        if some_other_host_is_down {
            assert!(measure_async(service.call(get("http://down/", 0)).map(drop)).count_total > 0);
        }
        for uri in ["http://server/path?query", "http://server", "/path?query", "/"] {
            for headers in [0, 8, 100] {
                // A hundred calls in flight, each on a clone of its own, as hyper and axum make them.
                let mut round = || {
                    let (requests, mut calls): (Vec<Get>, _) =
                        ((0..100).map(|_| get(uri, headers)).collect(), Vec::with_capacity(100));
                    measure(|| {
                        calls.extend(requests.into_iter().enumerate().map(|(index, request)| {
                            match index % 2 {
                                0 => service.call(request),
                                _ => service.clone().call(request),
                            }
                        }));
                        assert!(calls.drain(..).all(|call| call.now_or_never().unwrap().is_ok()));
                    })
                };
                round();
                assert_eq!(round().count_total, 0, "{uri} with {headers} headers");
            }
        }
    }
}

#[test]
fn a_bare_operation_that_succeeds_at_once_allocates_nothing() {
    let policy = RetryPolicy::when(|outcome: &Result<u8, ()>| outcome.is_err());
    assert_eq!(
        measure(|| assert_eq!(policy.run(|| ready(Ok(1))).now_or_never(), Some(Ok(1)))).count_total,
        0
    );
}

#[test]
fn the_pool_of_head_buffers_is_bounded() {
    let mut service = RetryLayer::new(RetryPolicy::http()).layer(service_fn(answer));
    let kept = measure(|| drop((0..2000).map(|_| service.call(get("/", 100))).collect::<Vec<_>>()))
        .bytes_current;
    assert!((1 << 19..1_100_000).contains(&kept), "{kept}");
}

#[test]
fn memory_stays_flat_across_a_million_failing_hosts() {
    let mut service =
        RetryLayer::new(RetryPolicy::http().backoff(backoff::NoBackoff).max_retries(1))
            .layer(service_fn(answer));
    let measured = measure_async(async {
        for host in 0..1_000_000 {
            service.call(get(&format!("http://down{host}/"), 0)).await.unwrap();
        }
    });
    assert!(measured.bytes_max < 200_000, "{measured:?}");
}

#[test]
fn a_gibibyte_upload_is_not_copied_and_not_held() {
    type Upload = Request<UnsyncBoxBody<Bytes, Infallible>>;
    let sink = service_fn(async |mut request: Upload| {
        while request.body_mut().frame().await.is_some() {}
        answer(request).await
    });
    let frames = stream::iter((0..16_384).map(|_| Ok(Frame::data(Bytes::from(vec![0; 64 << 10])))));
    let upload = Request::put("/").body(StreamBody::new(frames).boxed_unsync()).unwrap();
    let measured =
        measure_async(RetryLayer::new(RetryPolicy::http()).layer(sink).oneshot(upload).map(drop));
    assert!(
        measured.bytes_total < (1 << 30) + 50_000 && measured.bytes_max < (5 << 20) + 100_000,
        "{measured:?}"
    );
}

#[test]
fn a_waiting_call_holds_little_more_than_its_head() {
    let mut service =
        RetryLayer::new(RetryPolicy::http().without_budget()).layer(service_fn(answer));
    let head = 70_000;
    let mut waiting = None;
    let held = measure_async(async {
        let request = Request::get("http://down/")
            .header("a", "x".repeat(head))
            .header("b", "y")
            .body(Empty::<Bytes>::new())
            .unwrap();
        assert!(waiting.insert(Box::pin(service.call(request))).now_or_never().is_none());
    });
    assert!(held.bytes_current < head as i64 + 1000, "{held:?}");
}
