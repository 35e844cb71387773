//! Replay of request bodies.

use std::{convert::Infallible, io, iter, sync::Arc};

use axum::body::Body;
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::{Request, Response};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, Empty, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Incoming;
use tokio::{
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};
use tokio_test::{assert_pending, task};
use tower::{
    BoxError, Service, service_fn,
    util::{BoxCloneService, BoxCloneSyncService},
};
use tower_again::{
    StopReason,
    http::{Overrides, Reopen, ReplayBody},
};

use crate::support::*;

/// What the layer counts for each frame beyond its bytes.
const OVERHEAD: usize = 64;

#[tokio::test(start_paused = true)]
async fn every_supported_body_is_sent_twice_the_same() {
    const JSON: &str = r#"{"id":1}"#;
    macro_rules! assert_replayed {
        ($($body:expr => $expected:expr),+ $(,)?) => {$(
            let server = statuses([503, 200]);
            retry(exact(), &server).oneshot(request("PUT", $body)).await.unwrap();
            assert_eq!(server.bodies(), [$expected; 2]);
        )+};
    }
    let full = || Full::new(Bytes::from(JSON));
    assert_replayed!(
        full() => JSON,
        Empty::<Bytes>::new() => "",
        JSON.to_owned() => JSON,
        BodyExt::boxed(full()) => JSON,
        full().boxed_unsync() => JSON,
        Body::from(JSON) => JSON,
        Body::empty() => "",
        tonic::body::Body::new(full()) => JSON,
        reqwest::Body::from(JSON) => JSON,
        reqwest::Body::wrap(full()) => JSON,
        ReplayBody::new(http_body_util::Limited::new(full(), 99)) => JSON,
        ReplayBody::new(Empty::<Bytes>::new()) => "",
    );
}

#[tokio::test(start_paused = true)]
async fn in_memory_bodies_are_shared_at_any_size() {
    let (bytes, server) = (Bytes::from(vec![7; 6 << 20]), statuses([503, 200, 503, 200]));
    retry(exact(), &server).oneshot(request("PUT", Full::new(bytes.clone()))).await.unwrap();
    retry(exact(), &server)
        .oneshot(request("PUT", reqwest::Body::from(bytes.clone())))
        .await
        .unwrap();
    assert_eq!(
        server.seen.map(|seen| (seen.body.as_ptr(), seen.body.len())),
        [(bytes.as_ptr(), bytes.len()); 4]
    );
}

#[tokio::test(start_paused = true)]
async fn trailers_are_replayed_through_nested_layers() {
    let server = statuses([503, 503, 200]);
    let once = || exact().max_retries(1);
    let body = ReplayBody::new(frames([data("a"), data("b"), trailers()]));
    retry(once(), &retry(once(), &server)).oneshot(request("PUT", body)).await.unwrap();
    assert_eq!(server.bodies(), ["ab"; 3]);
    assert_eq!(
        server.seen.map(|seen| seen.trailers.as_ref().unwrap()["checksum"].clone()),
        ["42"; 3]
    );
}

type Turns<B> = mpsc::UnboundedReceiver<(B, oneshot::Sender<u16>)>;

/// A server whose every attempt the test plays by hand.
fn by_hand<B: Send + 'static>()
-> (BoxCloneService<Request<B>, Response<String>, Infallible>, Turns<B>) {
    let (turns, receiver) = mpsc::unbounded_channel();
    let service = service_fn(move |request: Request<B>| {
        let (answer, status) = oneshot::channel();
        assert!(turns.send((request.into_body(), answer)).is_ok());
        status.map(|status| {
            Ok(Response::builder().status(status.unwrap()).body(String::new()).unwrap())
        })
    });
    (BoxCloneService::new(service), receiver)
}

#[tokio::test(start_paused = true)]
async fn an_old_attempt_that_still_holds_the_body_is_woken_with_an_error() {
    let (server, mut turns) = by_hand();
    let (sender, body) = channel();
    let call = tokio::spawn(retry(exact(), &server).call(request("PUT", body)));
    sender.send(data("1")).unwrap();
    let (mut old, answer) = turns.recv().await.unwrap();
    assert_eq!(next_chunk(&mut old).await, "1");
    let mut waiting = task::spawn(old.frame());
    assert_pending!(waiting.poll());
    answer.send(503).unwrap();

    let (new, answer) = turns.recv().await.unwrap();
    assert!(waiting.is_woken());
    sender.send(data("2")).unwrap();
    sender.send(data("3")).unwrap();
    drop(sender);
    assert!(waiting.await.unwrap().is_err());
    assert!(
        old.frame().await.unwrap().is_err()
            && !old.is_end_stream()
            && old.size_hint().exact().is_none()
    );
    // The call has returned, and the last attempt still gets every byte.
    answer.send(200).unwrap();
    call.await.unwrap().unwrap();
    assert_eq!(text(new).await, "123");
}

#[tokio::test(start_paused = true)]
async fn an_old_attempt_ends_in_an_error_of_its_own_type() {
    async fn old_attempt<B>(body: B) -> Option<bool>
    where
        B: http_body::Body + Unpin + Send + 'static,
        tower_again::http::Http: tower_again::Protocol<Request<B>, Response<String>, Infallible>,
    {
        let (server, mut turns) = by_hand();
        let mut call = task::spawn(retry(exact(), &server).call(request("PUT", body)));
        let (mut old, answer) = turns.recv().await.unwrap();
        answer.send(503).unwrap();
        assert!(call.poll().is_pending());
        old.frame().now_or_never().map(|frame| frame.unwrap().is_err())
    }
    let full = || Full::new(Bytes::from("order"));
    assert_eq!(old_attempt(BodyExt::boxed(full().map_err(BoxError::from))).await, Some(true));
    assert_eq!(old_attempt(full().map_err(io::Error::other).boxed_unsync()).await, Some(true));
    assert_eq!(old_attempt(tonic::body::Body::new(full())).await, Some(true));
    assert_eq!(old_attempt(reqwest::Body::wrap(full())).await, Some(true));
    assert_eq!(old_attempt(full().map_err(axum::Error::new).boxed_unsync()).await, Some(true));
    let as_status = |never: Infallible| -> tonic::Status { match never {} };
    assert_eq!(old_attempt(full().map_err(as_status).boxed_unsync()).await, Some(true));
    let as_hypers = |never: Infallible| -> hyper::Error { match never {} };
    assert_eq!(old_attempt(full().map_err(as_hypers).boxed()).await, Some(true));
}

type Answering = BoxCloneSyncService<Request<Incoming>, Response<Body>, http::Error>;

/// Answers 503 to its first `failures` requests before it reads them, and logs how each body ends.
fn answering_early(failures: usize) -> (Answering, Shared<Option<Bytes>>) {
    let turns = Shared::new();
    let bodies = Shared::new();
    let log = bodies.clone();
    let service = service_fn(move |request: Request<Incoming>| {
        let log = log.clone();
        let status = if turns.push(()) <= failures { 503 } else { 200 };
        tokio::spawn(async move {
            log.push(request.into_body().collect().await.ok().map(|body| body.to_bytes()))
        });
        std::future::ready(Response::builder().status(status).body(Body::empty()))
    });
    (BoxCloneSyncService::new(service), bodies)
}

fn slowly<E: Send + 'static>(chunks: Vec<Bytes>, gap: u64) -> UnsyncBoxBody<Bytes, E> {
    let frames = stream::iter(chunks).then(move |chunk| async move {
        sleep(ms(gap)).await;
        Ok(Frame::data(chunk))
    });
    BodyExt::boxed_unsync(StreamBody::new(frames))
}

/// `Infallible` has no error to end the old attempt with, and the retry needs that stream's place.
#[tokio::test(start_paused = true)]
async fn an_old_attempt_that_cannot_fail_is_sent_whole_before_any_retry() {
    for (gap, expected) in [(50, (2, None)), (5000, (1, Some(StopReason::BodyInUse)))] {
        let (service, received) = answering_early(1);
        let client = Pipes::to(service).max_streams(1).client(true);
        let body = slowly::<Infallible>(["a", "b", "c"].map(Bytes::from).into(), gap);
        let response = retry(quick(exact()), &client).oneshot(request("PUT", body)).await.unwrap();
        assert_eq!(report(&response), expected);
        sleep(secs(60)).await;
        assert_eq!(received.take(), vec![Some("abc".into()); expected.0 as usize]);
    }
}

#[tokio::test(start_paused = true)]
async fn every_attempt_of_an_oversized_upload_ends_whatever_its_error_type() {
    async fn upload<E: Into<BoxError> + Send + 'static>() {
        let (service, received) = answering_early(usize::MAX);
        let service =
            retry(exact().without_budget(), &Pipes::to(service).max_streams(8).client(true));
        let mut attempts = 0;
        for _ in 0..10 {
            let body = slowly::<E>(vec![Bytes::from_static(&[0; 256 << 10]); 24], 10);
            let call = timeout(secs(60), service.clone().oneshot(request("PUT", body)));
            attempts += report(&call.await.unwrap().unwrap()).0 as usize;
        }
        sleep(secs(60)).await;
        assert_eq!(received.len(), attempts);
        assert!(received.take().into_iter().flatten().all(|body| body.len() == 6 << 20));
    }
    upload::<Infallible>().await;
    upload::<axum::Error>().await;
    upload::<tonic::Status>().await;
}

#[tokio::test(start_paused = true)]
async fn uploads_that_are_cancelled_in_their_backoff_give_their_memory_back() {
    let policy = exact().without_budget();
    let (service, _) = answering_early(usize::MAX);
    let service = retry(policy.clone(), &Pipes::to(service).client(true));
    for _ in 0..40 {
        let body = slowly::<Infallible>(vec![Bytes::from_static(&[0; 256 << 10]); 24], 4);
        timeout(ms(50), service.clone().oneshot(request("PUT", body))).await.unwrap_err();
    }
    let call = retry(policy, &statuses([503, 200])).oneshot(request("PUT", stream_of(512 << 10)));
    assert_eq!(report(&call.await.unwrap()), (2, None));
}

#[tokio::test(start_paused = true)]
async fn an_old_attempt_that_reads_on_cannot_hold_up_or_rob_the_new_one() {
    #[derive(Debug)]
    struct Opaque;
    for last in [data("2"), Err("disk".into())] {
        let (server, mut turns) = by_hand();
        let (sender, body) = channel();
        let body = body.map_err(|_| Opaque).boxed_unsync();
        let call = tokio::spawn(retry(exact(), &server).call(request("PUT", body)));
        let (mut old, answer) = turns.recv().await.unwrap();
        let mut waiting = task::spawn(old.frame());
        assert_pending!(waiting.poll());
        answer.send(503).unwrap();
        let fails = last.is_err();
        sleep(ms(1)).await;
        assert_pending!(waiting.poll());
        sender.send(data("1")).unwrap();
        sender.send(last).unwrap();
        drop(sender);
        assert!(waiting.is_woken());
        drop(waiting);
        if fails {
            assert_eq!(report(&call.await.unwrap().unwrap()), (1, Some(StopReason::BodyFailed)));
            assert_eq!(next_chunk(&mut old).await, "1");
            assert!(!old.is_end_stream() && old.frame().await.unwrap().is_err());
        } else {
            let (new, _answer) = turns.recv().await.unwrap();
            assert_eq!([text(new).await, text(old).await], ["12"; 2]);
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn attempts_on_other_threads_each_get_every_frame_of_a_channel() {
    for _ in 0..300 {
        let (server, mut turns) = by_hand();
        let (sender, body) = channel();
        let body = body.map_err(|_| -> Infallible { unreachable!() }).boxed_unsync();
        let policy = exact().backoff(tower_again::backoff::NoBackoff);
        let call = tokio::spawn(retry(policy, &server).call(request("PUT", body)));
        let (old, answer) = turns.recv().await.unwrap();
        let old = tokio::spawn(text(old));
        answer.send(503).unwrap();
        for digit in ["1", "2", "3"] {
            sender.send(data(digit)).unwrap();
        }
        drop(sender);
        tokio::select! {
            Some((new, _answer)) = turns.recv() => assert_eq!(text(new).await, "123"),
            ended = call => assert_eq!(report(&ended.unwrap().unwrap()).1, Some(StopReason::BodyInUse)),
        }
        assert_eq!(old.await.unwrap(), "123");
    }
}

#[tokio::test(start_paused = true)]
async fn a_half_read_source_does_not_change_the_length_that_a_retry_declares() {
    let (server, mut turns) = by_hand();
    // After 4 bytes this says that exactly 0 are left, and then fails.
    let limited = Body::new(http_body_util::Limited::new(chunks(["aaaa", "bbbb"]), 4));
    tokio::spawn(retry(exact(), &server).call(request("PUT", limited)));
    let (mut old, answer) = turns.recv().await.unwrap();
    next_chunk(&mut old).await;
    answer.send(503).unwrap();
    let (new, _answer) = turns.recv().await.unwrap();
    assert_eq!((new.size_hint().lower(), new.size_hint().upper()), (0, Some(4)));
    new.collect().await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn small_frames_that_trickle_in_do_not_keep_their_read_buffers_alive() {
    let (server, mut turns) = by_hand();
    let (sender, body) = channel();
    tokio::spawn(retry(exact(), &server).call(request("PUT", body)));
    let (mut body, _answer) = turns.recv().await.unwrap();
    assert!(body.frame().now_or_never().is_none());
    for (len, owners) in [(1, 1), (4095, 1), (4096, 2)] {
        let buffer: Arc<[u8]> = Arc::new([0; 8192]);
        sender.send(data(Bytes::from_owner(buffer.clone()).slice(..len))).unwrap();
        assert_eq!(next_chunk(&mut body).await.as_ptr(), buffer.as_ptr());
        assert_eq!(Arc::strong_count(&buffer), owners);
    }
}

#[tokio::test(start_paused = true)]
async fn the_body_keeps_its_length_and_end_on_a_retry() {
    let (server, mut turns) = by_hand();
    tokio::spawn(retry(exact(), &server).call(request("PUT", Body::from("order"))));
    let mut finished = Vec::new();
    for status in [503, 200] {
        let (mut body, answer) = turns.recv().await.unwrap();
        assert_eq!((body.size_hint().exact(), body.is_end_stream()), (Some(5), false));
        next_chunk(&mut body).await;
        assert_eq!((body.size_hint().exact(), body.is_end_stream()), (Some(0), true));
        answer.send(status).unwrap();
        finished.push(body);
    }
    assert!(finished[0].frame().await.is_none(), "an attempt that had every byte may end cleanly");
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_not_polled_before_the_inner_service_reads_it() {
    let untouchable = Body::new(StreamBody::new(stream::poll_fn(
        |_| -> std::task::Poll<Option<Result<Frame<Bytes>, BoxError>>> { panic!("polled") },
    )));
    let refuses = service_fn(async |_: Request<Body>| {
        Response::builder().status(503).body(String::new()).map_err(BoxError::from)
    });
    assert_eq!(
        report(&retry(exact(), &refuses).oneshot(request("PUT", untouchable)).await.unwrap()),
        (4, Some(StopReason::Attempts))
    );
}

fn stream_of(size: usize) -> Body {
    frames([data(vec![1; size / 2]), data(vec![2; size - size / 2])])
}

#[tokio::test(start_paused = true)]
async fn a_stream_under_the_limit_is_replayed_and_one_over_it_is_sent_whole_once() {
    for (policy, limit) in [
        (exact(), 5 << 20),
        (exact().max_body_bytes(1000), 1000),
        (exact().max_total_body_bytes(1000), 1000),
    ] {
        let fits = limit - 2 * OVERHEAD;
        for (size, expected) in
            [(fits, (2, None)), (fits + 1, (1, Some(StopReason::BodyTooLarge))), (fits, (2, None))]
        {
            let server = statuses([503, 200]);
            let response = retry(policy.clone(), &server)
                .oneshot(request("PUT", stream_of(size)))
                .await
                .unwrap();
            assert_eq!(report(&response), expected);
            assert!(server.bodies().iter().all(|body| body.len() == size));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn empty_frames_and_trailers_count_towards_the_limit() {
    let big_trailers = Frame::trailers(
        [("x".parse().unwrap(), "y".repeat(900).parse().unwrap())].into_iter().collect(),
    );
    for body in [frames(iter::repeat_with(|| data("")).take(100)), frames([Ok(big_trailers)])] {
        let response = retry(exact().max_body_bytes(1000), &statuses([503]))
            .oneshot(request("PUT", body))
            .await
            .unwrap();
        assert_eq!(report(&response), (1, Some(StopReason::BodyTooLarge)));
    }
}

#[tokio::test(start_paused = true)]
async fn at_the_total_limit_the_oldest_record_gives_way_to_a_newcomer() {
    let policy = exact();
    let mut calls = Vec::new();
    let piece = Bytes::from(vec![7; 100 << 10]);
    for _ in 0..14 {
        let server = script([status(503).after(secs(60)), status(200)]);
        let body = frames(iter::repeat_n(piece.clone(), 50).map(data));
        calls.push(tokio::spawn(retry(policy.clone(), &server).oneshot(request("PUT", body))));
        sleep(ms(1)).await;
    }
    let newcomer = retry(policy, &statuses([503, 200])).oneshot(request("PUT", stream_of(1 << 20)));
    assert_eq!(report(&newcomer.await.unwrap()), (2, None));
    for (index, call) in calls.into_iter().enumerate() {
        let expected = if index < 2 { (1, Some(StopReason::BodyTooLarge)) } else { (2, None) };
        assert_eq!(report(&call.await.unwrap().unwrap()), expected, "{index}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_record_that_a_retry_is_waiting_for_is_never_evicted() {
    let policy = exact().max_total_body_bytes(1000);
    let server = statuses([503, 200]);
    let waiting =
        tokio::spawn(retry(policy.clone(), &server).oneshot(request("PUT", stream_of(600))));
    sleep(ms(1)).await;
    let call =
        || retry(policy.clone(), &statuses([503, 200])).oneshot(request("PUT", stream_of(600)));
    assert_eq!(report(&call().await.unwrap()), (1, Some(StopReason::BodyTooLarge)));
    assert_eq!(report(&waiting.await.unwrap().unwrap()), (2, None));
    assert_eq!(server.bodies()[0], server.bodies()[1]);
    assert_eq!(report(&call().await.unwrap()), (2, None));
}

#[tokio::test(start_paused = true)]
async fn nothing_is_recorded_for_an_attempt_that_cannot_be_retried() {
    for (policy, overrides, failures) in [
        (exact(), Overrides::never_retry(), 0),
        (exact().max_retries(0), Overrides::new(), 0),
        (exact().max_retries(1), Overrides::new(), 1),
    ] {
        let (server, mut turns) = by_hand();
        let (sender, body) = channel();
        let call = tokio::spawn(retry(policy, &server).call(with(request("PUT", body), overrides)));
        for _ in 0..failures {
            turns.recv().await.unwrap().1.send(503).unwrap();
        }
        let (mut body, answer) = turns.recv().await.unwrap();
        let payload: Arc<[u8]> = Arc::new([0; 600]);
        sender.send(data(Bytes::from_owner(payload.clone()))).unwrap();
        next_chunk(&mut body).await;
        assert_eq!(Arc::strong_count(&payload), 1);
        answer.send(503).unwrap();
        assert_eq!(
            report(&call.await.unwrap().unwrap()),
            (failures + 1, Some(StopReason::Attempts))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_record_is_freed_when_it_overflows_or_the_call_returns() {
    for overflows in [true, false] {
        let (server, mut turns) = by_hand();
        let (sender, body) = channel();
        let call =
            tokio::spawn(retry(exact().max_body_bytes(1000), &server).call(request("PUT", body)));
        let (mut body, answer) = turns.recv().await.unwrap();
        let payload: Arc<[u8]> = Arc::new([0; 600]);
        sender.send(data(Bytes::from_owner(payload.clone()))).unwrap();
        next_chunk(&mut body).await;
        assert_eq!(Arc::strong_count(&payload), 2);
        if overflows {
            sender.send(data(vec![0; 600])).unwrap();
            next_chunk(&mut body).await;
        } else {
            answer.send(200).unwrap();
            call.await.unwrap().unwrap();
        }
        assert_eq!(Arc::strong_count(&payload), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_is_too_large_is_retried_while_none_of_it_has_been_read() {
    let (server, mut turns) = by_hand();
    let call = tokio::spawn(
        retry(exact().max_body_bytes(3), &server).call(request("PUT", Body::from("order"))),
    );
    turns.recv().await.unwrap().1.send(503).unwrap();
    let (body, answer) = turns.recv().await.unwrap();
    assert_eq!(text(body).await, "order");
    answer.send(503).unwrap();
    assert_eq!(report(&call.await.unwrap().unwrap()), (2, Some(StopReason::BodyTooLarge)));
}

#[tokio::test(start_paused = true)]
async fn a_body_that_failed_or_panicked_is_not_sent_again() {
    let sloppy = service_fn(async |request: Request<Body>| {
        let _ = std::panic::AssertUnwindSafe(request.into_body().collect()).catch_unwind().await;
        Response::builder().status(500).body(String::new()).map_err(BoxError::from)
    });
    for body in
        [frames([data("a"), Err("disk".into())]), frames([0].into_iter().map(|_| panic!("source")))]
    {
        assert_eq!(
            report(&retry(exact(), &sloppy).oneshot(request("PUT", body)).await.unwrap()),
            (1, Some(StopReason::BodyFailed))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_reopened_file_is_opened_for_each_attempt_and_never_recorded() {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("upload.bin");
    let content: Vec<u8> = (0..10 << 20).map(|index: usize| (index % 251) as u8).collect();
    std::fs::write(&path, &content).unwrap();
    let opened = Shared::new();
    let server = statuses([503, 200]);
    let count = opened.clone();
    let (body, reopen) = Reopen::open(move || {
        count.push(());
        Ok(reqwest::Body::from(tokio::fs::File::from_std(std::fs::File::open(&path)?)))
    })
    .unwrap();
    let response = retry(exact().max_total_body_bytes(0), &server)
        .oneshot(with(request("PUT", body), reopen))
        .await
        .unwrap();
    assert_eq!((report(&response), opened.len()), ((2, None), 2));
    assert!(server.bodies().iter().all(|body| *body == content));
}

#[tokio::test(start_paused = true)]
async fn a_body_that_cannot_be_reopened_the_same_returns_the_response_in_hand() {
    for second in [|| Err(io::ErrorKind::NotFound.into()), || Ok(Body::from("longer now"))] {
        let opened = Shared::new();
        let (body, reopen) =
            Reopen::open(
                move || if opened.push(()) == 1 { Ok(Body::from("short")) } else { second() },
            )
            .unwrap();
        let response = retry(exact(), &script([status(503).text("busy")]))
            .oneshot(with(request("PUT", body), reopen))
            .await
            .unwrap();
        assert_eq!(report(&response), (1, Some(StopReason::BodyFailed)));
        assert_eq!(text(response.into_body()).await, "busy");
    }
}

#[tokio::test(start_paused = true)]
async fn a_discarded_response_cannot_hold_the_call_up() {
    let read = Shared::new();
    let count = read.clone();
    let endless = move || {
        let count = count.clone();
        frames(iter::repeat_with(move || data(vec![0; 1024])).inspect(move |_| _ = count.push(())))
    };
    let stalled = || Body::from_stream(stream::pending::<Result<Bytes, BoxError>>());
    let empty_frames = || frames(iter::repeat_with(|| data("")));
    let server = script([
        status(503).body(endless),
        status(503).body(stalled),
        status(503).body(empty_frames),
        status(200),
    ]);
    retry(exact(), &server).oneshot(get()).await.unwrap();
    assert_eq!((server.gaps(), read.len()), (vec![100, 200, 400], 257));
}

#[tokio::test(start_paused = true)]
async fn trailers_cost_their_bytes_and_the_overhead_of_each_field() {
    let cost = 2 * OVERHEAD + "checksum42".len();
    for (limit, attempts) in [(cost, 2), (cost - 1, 1)] {
        let call = retry(exact().max_body_bytes(limit), &statuses([503, 200]))
            .oneshot(request("PUT", frames([trailers()])));
        assert_eq!(report(&call.await.unwrap()).0, attempts);
    }
}

#[tokio::test]
async fn a_wrapped_empty_body_is_still_sent_as_no_body() {
    let (server, mut turns) = by_hand();
    tokio::spawn(
        retry(quick(exact()), &server).call(request("DELETE", ReplayBody::new(String::new()))),
    );
    for status in [503, 200] {
        let (body, answer) = turns.recv().await.unwrap();
        assert!(body.is_end_stream() && body.size_hint().exact() == Some(0));
        answer.send(status).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_reopened_body_ends_the_old_attempts_in_an_error() {
    let bodies = Shared::new();
    let server = service_fn(async |request: Request<Body>| {
        let status = if bodies.push(request.into_body()) == 1 { 503 } else { 200 };
        Response::builder().status(status).body(String::new()).map_err(BoxError::from)
    });
    let (body, reopen) = Reopen::open(|| Ok(chunks(["or", "der"]))).unwrap();
    retry(exact(), &server).oneshot(with(request("PUT", body), reopen)).await.unwrap();
    let [old, new] = <[Body; 2]>::try_from(bodies.take()).unwrap();
    old.collect().await.unwrap_err();
    assert_eq!(text(new).await, "order");
}
