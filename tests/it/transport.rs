//! Faults on real sockets, so that the errors are hyper's and h2's own.

use std::{collections::HashSet, convert::Infallible, io};

use axum::body::Body;
use futures_util::future::join_all;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::sleep,
};
use tower::{BoxError, ServiceBuilder, service_fn};
use tower_again::{Action, Cause, RetryLayer, RetryPolicy, StopReason, http::ReplayBody};

use crate::support::*;

#[tokio::test]
async fn a_request_that_was_read_is_retried_only_if_idempotent() {
    const BAD_GATEWAY: &str =
        "HTTP/1.1 502 Bad Gateway\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
    for replies in [&["", RAW_OK], &["HTTP/1.1 200 O", RAW_OK], &[BAD_GATEWAY, RAW_OK]] {
        for (method, attempts) in [("POST", 1), ("GET", 2)] {
            let server = raw(replies);
            let outcome = retry(quick(exact()), &client(false))
                .oneshot(server.request(method, String::new()))
                .await;
            assert_eq!(outcome.is_ok_and(|response| response.status() == 200), attempts == 2);
            assert_eq!(server.connections.len(), attempts);
        }
    }
}

#[tokio::test]
async fn a_reset_or_a_timeout_is_retried_only_if_idempotent() {
    for (hangs, cause) in [(false, Cause::ConnectionLost), (true, Cause::Timeout)] {
        for http2 in [false, true] {
            for (method, last) in
                [("POST", (1, StopReason::NotIdempotent)), ("GET", (2, StopReason::Attempts))]
            {
                let server = Port::new().accept(move |mut stream| async move {
                    assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
                    sleep(if hangs { secs(60) } else { ms(20) }).await;
                    stream.set_zero_linger().unwrap();
                });
                let (policy, events) = watched(quick(exact()).max_retries(1));
                let limit = if hangs { ms(50) } else { secs(30) };
                let service = ServiceBuilder::new()
                    .layer(RetryLayer::new(policy))
                    .timeout(limit)
                    .service(client(http2));
                service.oneshot(server.request(method, String::new())).await.unwrap_err();
                assert_eq!(
                    events.take().last(),
                    Some(&(last.0, cause, Action::GiveUp(last.1))),
                    "{method} {http2}"
                );
            }
        }
    }
}

#[tokio::test]
async fn a_streamed_post_is_retried_until_it_can_connect() {
    for http2 in [false, true] {
        let port = Port::new();
        let script = statuses([200]);
        let (policy, events) = watched(quick(exact()).max_retries(1000));
        let call = tokio::spawn(retry(policy, &client(http2)).oneshot(to(
            &port.url(),
            "POST",
            chunks(["a", "b"]),
        )));
        while events.len() < 2 {
            sleep(ms(1)).await;
        }
        port.serve(script.clone());
        assert_eq!(call.await.unwrap().unwrap().status(), 200);
        assert_eq!(script.bodies(), ["ab"]);
        assert!(events.take().iter().all(|event| event.1 == Cause::Connect));
    }
}

#[tokio::test]
async fn http2_calls_that_share_a_failed_connect_are_all_retried() {
    let port = Port::new();
    let (policy, events) = watched(quick(exact()).without_budget().max_retries(1));
    let service = retry(policy, &client(true));
    join_all((0..20).map(|_| service.clone().oneshot(to(&port.url(), "POST", String::new()))))
        .await;
    assert_eq!(
        events
            .take()
            .iter()
            .filter(|event| **event == (2, Cause::Connect, Action::GiveUp(StopReason::Attempts)))
            .count(),
        20
    );
}

#[tokio::test]
async fn a_refused_stream_is_proof_and_any_other_reset_is_not() {
    use h2::Reason;
    for (reason, resets, method, attempts) in [
        (Reason::REFUSED_STREAM, 1, "POST", 2),
        (Reason::REFUSED_STREAM, usize::MAX, "POST", 4),
        (Reason::INTERNAL_ERROR, 1, "POST", 1),
        (Reason::CANCEL, 1, "POST", 1),
        (Reason::INTERNAL_ERROR, 1, "PUT", 2),
    ] {
        let (server, streams) = resetting(reason, resets);
        let outcome = retry(quick(exact()), &client(true))
            .oneshot(server.request(method, chunks(["order"])))
            .await;
        assert_eq!(
            (streams.len(), outcome.is_ok()),
            (attempts, attempts > resets),
            "{reason} {method}"
        );
    }
}

#[tokio::test]
async fn a_goaway_is_no_proof_even_if_it_says_refused_stream() {
    for (method, attempts) in [("POST", 1), ("GET", 4)] {
        // An empty SETTINGS frame, then a GOAWAY with last stream 0 and the code REFUSED_STREAM.
        const FRAMES: &[u8] = b"\0\0\0\x04\0\0\0\0\0\0\0\x08\x07\0\0\0\0\0\0\0\0\0\0\0\0\x07";
        let server = Port::new().accept(|mut stream| async move {
            sleep(ms(30)).await;
            stream.write_all(FRAMES).await.unwrap();
            stream.read_to_end(&mut Vec::new()).await.is_ok()
        });
        let error = retry(quick(exact()), &client(true))
            .oneshot(server.request(method, String::new()))
            .await
            .unwrap_err();
        assert!(format!("{error:?}").contains("REFUSED_STREAM, Remote"), "{error:?}");
        assert_eq!(server.connections.len(), attempts);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_post_runs_twice_while_an_http2_server_shuts_down_gracefully() {
    let ran = Shared::new();
    let ledger = ran.clone();
    let server = Port::new().accept(move |stream| {
        let ledger = ledger.clone();
        let handler = service_fn(move |request: Request<Incoming>| {
            ledger.push(request.uri().path().to_owned());
            async { Ok::<_, Infallible>(Response::new(Body::empty())) }
        });
        async move {
            let builder = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            let mut connection = std::pin::pin!(
                builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(handler))
            );
            if tokio::time::timeout(ms(5), &mut connection).await.is_err() {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        }
    });
    let service = retry(quick(exact()).without_budget(), &client(true));
    let workers = (0..32).map(|worker| {
        let service = service.clone();
        let url = server.url.clone();
        tokio::spawn(async move {
            for job in 0..150 {
                let _ = service
                    .clone()
                    .oneshot(to(&format!("{url}{worker}/{job}"), "POST", String::new()))
                    .await;
            }
        })
    });
    assert!(join_all(workers).await.iter().all(Result::is_ok));
    let ran = ran.take();
    assert!(server.connections.len() > 1 && ran.len() > 100);
    assert_eq!(ran.iter().collect::<HashSet<_>>().len(), ran.len());
}

#[tokio::test]
async fn a_bad_url_or_a_garbled_response_is_permanent() {
    let garbled = raw(&["this is not HTTP\r\n\r\n"]);
    for url in ["/relative", "ftp://127.0.0.1/", &garbled.url] {
        let (policy, events) = watched(quick(exact()));
        retry(policy, &client(false)).oneshot(to(url, "GET", String::new())).await.unwrap_err();
        assert_eq!(events.take(), [], "{url}");
    }
}

#[tokio::test]
async fn a_body_that_fails_with_another_connections_connect_error_proves_nothing() {
    let closed = Port::new();
    for http2 in [false, true] {
        for method in ["POST", "PUT"] {
            let handled = Shared::new();
            let count = handled.clone();
            let server = Port::new().serve(service_fn(move |request: Request<Incoming>| {
                count.push(());
                async { request.into_body().collect().await.map(|_| Response::new(Body::empty())) }
            }));
            let (sender, body) = channel();
            let (policy, events) = watched(quick(exact()));
            let call =
                tokio::spawn(retry(policy, &client(http2)).oneshot(server.request(method, body)));
            sender.send(data("start")).unwrap();
            while handled.len() == 0 {
                sleep(ms(1)).await;
            }
            let foreign =
                client(false).request(to(&closed.url(), "GET", String::new())).await.unwrap_err();
            sender.send(Err(foreign.into())).unwrap();
            call.await.unwrap().unwrap_err();
            assert_eq!((handled.len(), events.take()), (1, vec![]));
        }
    }
}

#[tokio::test]
async fn a_connect_error_proves_nothing_once_the_body_has_been_read() {
    let url = &Port::new();
    let reads_then_connects = service_fn(async |request: Request<Body>| {
        text(request.into_body()).await;
        client(false).request(to(&url.url(), "GET", String::new())).await
    });
    let (policy, events) = watched(quick(exact()));
    retry(policy.one_request_per_attempt(), &reads_then_connects)
        .oneshot(request("POST", chunks(["order"])))
        .await
        .unwrap_err();
    assert_eq!(events.take(), [(1, Cause::Connect, Action::GiveUp(StopReason::NotIdempotent))]);
}

#[tokio::test]
async fn a_gateway_replays_an_incoming_body_after_an_early_answer() {
    for http2 in [false, true] {
        let attempts = Shared::new();
        let received = Shared::new();
        let turns = attempts.clone();
        let bodies = received.clone();
        let upstream = Port::new().serve(service_fn(move |request: Request<Incoming>| {
            let turns = turns.clone();
            let bodies = bodies.clone();
            let mut body = request.into_body();
            async move {
                let first = next_chunk(&mut body).await;
                let is_first_attempt = turns.push(()) == 1;
                tokio::spawn(async move {
                    bodies.push(
                        body.collect().await.map(|rest| [first, rest.to_bytes()].concat()).ok(),
                    )
                });
                Ok::<_, BoxError>(
                    Response::builder()
                        .status(if is_first_attempt { 503 } else { 200 })
                        .body(Body::empty())?,
                )
            }
        }));
        let forward = move |request: Request<Incoming>| {
            to(&upstream.url, "PUT", ReplayBody::new(request.into_body()))
        };
        let gateway = Port::new().serve(
            ServiceBuilder::new()
                .map_request(forward)
                .map_response(|response: Response<Incoming>| response.map(Body::new))
                .layer(RetryLayer::new(quick(RetryPolicy::http())))
                .service(client(http2)),
        );
        let (sender, body) = channel();
        let call = tokio::spawn(client(true).request(gateway.request("PUT", body)));
        sender.send(data("one ")).unwrap();
        assert_eq!(call.await.unwrap().unwrap().status(), 200);
        sender.send(data("two ")).unwrap();
        sender.send(data("three")).unwrap();
        drop(sender);
        while received.len() < 2 {
            sleep(ms(1)).await;
        }
        let mut received = received.take();
        received.sort();
        assert_eq!(
            received,
            [None, Some(b"one two three".to_vec())],
            "the first attempt must end in an error"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn any_io_error_on_an_open_connection_is_a_lost_connection() {
    for kind in [io::ErrorKind::TimedOut, io::ErrorKind::InvalidData, io::ErrorKind::Other] {
        let failing = service_fn(async |request: Request<String>| {
            let socket = tokio_test::io::Builder::new()
                .write(b"GET / HTTP/1.1\r\n\r\n")
                .read_error(kind.into())
                .build();
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
            tokio::join!(sender.send_request(request), connection).0
        });
        let (policy, events) = watched(exact().max_retries(0));
        retry(policy, &failing).oneshot(Request::default()).await.unwrap_err();
        assert_eq!(events.map(|event| event.1), [Cause::ConnectionLost]);
    }
}

#[tokio::test]
async fn only_the_first_refused_stream_is_retried_at_once() {
    let (server, _) = resetting(h2::Reason::REFUSED_STREAM, 2);
    let (policy, events) = watched(quick(exact()));
    retry(policy, &client(true)).oneshot(server.request("GET", String::new())).await.unwrap();
    let cause = Cause::RefusedStream;
    assert_eq!(events.take(), [(1, cause, Action::Retry(ms(0))), (2, cause, Action::Retry(ms(5)))]);
}
