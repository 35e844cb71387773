//! When an error proves that a POST never arrived, and when it does not.

use std::{
    future::ready,
    pin::Pin,
    task::{Context, Poll, Waker},
};

use axum::body::Body;
use futures_util::future::join_all;
use http::{Extensions, Request};
use http_body_util::BodyExt;
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
};
use reqwest_middleware::Next;
use tokio::time::sleep;
use tower::{
    BoxError, ServiceBuilder, ServiceExt, service_fn, timeout::Timeout, util::BoxCloneService,
};
use tower_again::{
    Action, RetryMiddleware, RetryPolicy, StopReason,
    http::{Http, ReplayBody},
};
use tower_http::follow_redirect::FollowRedirect;

use crate::{
    reqwest_client::{Outcome, plain, report},
    shop::orders_client::OrdersClient,
    support::*,
};

fn hasty() -> RetryPolicy<Http> {
    quick(exact())
}

#[tokio::test]
async fn a_post_that_was_redirected_to_a_dead_port_runs_once() {
    let closed = Port::new();
    for body in ["", "order"] {
        let script = script([status(303).header("location", closed.url())]);
        let service = retry(hasty(), &FollowRedirect::new(client(false)));
        service.oneshot(serve(&script).request("POST", body.to_owned())).await.unwrap_err();
        assert_eq!(script.attempts(), 1);
    }
}

#[tokio::test]
async fn a_service_that_acts_and_then_forwards_the_request_runs_once() {
    let script = statuses([200]);
    let closed = Port::new();
    let live = serve(&script);
    let two_backends = service_fn(async |request| {
        client(false).request(live.request("POST", String::new())).await?;
        client::<String>(false).request(request).await
    });
    let advice = Shared::new();
    let log = advice.clone();
    let policy = hasty().on_event(move |event| _ = log.push((event.action, event.advice)));
    retry(policy, &two_backends)
        .oneshot(to(&closed.url(), "POST", String::new()))
        .await
        .unwrap_err();
    assert_eq!(script.attempts(), 1);
    let [(action, advice)] = advice.take()[..] else { panic!() };
    assert_eq!(action, Action::GiveUp(StopReason::NotIdempotent));
    assert!(advice.unwrap().contains("one_request_per_attempt()"));
}

#[tokio::test]
async fn a_failure_to_connect_is_proof_from_a_plain_client_or_on_the_users_word() {
    let closed = Port::new();
    macro_rules! attempts {
        ($policy:expr, $service:expr, $request:expr) => {{
            let (policy, events) = watched($policy);
            assert!(retry(policy, &$service).oneshot($request).await.is_err());
            events.len()
        }};
    }
    let post = || to(&closed.url(), "POST", String::new());
    let boxed = BoxCloneService::new(client(false));
    assert_eq!(attempts!(hasty(), client(false), post()), 4);
    assert_eq!(attempts!(hasty(), Timeout::new(client(false), secs(60)), post()), 4);
    assert_eq!(attempts!(hasty(), boxed, post()), 1);
    assert_eq!(attempts!(hasty().redirects_are_off(), boxed, post()), 1);
    assert_eq!(attempts!(hasty().one_request_per_attempt(), boxed, post()), 4);

    let reqwest = plain().build().unwrap();
    let post = || reqwest.post(closed.url()).build().unwrap();
    let boxed = BoxCloneService::new(reqwest.clone());
    assert_eq!(attempts!(hasty(), reqwest, post()), 1);
    assert_eq!(attempts!(hasty().redirects_are_off(), reqwest, post()), 4);
    assert_eq!(attempts!(hasty().redirects_are_off(), boxed, post()), 1);
    assert_eq!(attempts!(hasty().one_request_per_attempt(), boxed, post()), 1);
    assert_eq!(attempts!(hasty().one_request_per_attempt().redirects_are_off(), boxed, post()), 4);

    let channel = tonic::transport::Endpoint::new(closed.url()).unwrap().connect_lazy();
    let intercepted = tonic::service::interceptor::InterceptedService::new(channel, Ok);
    let call = || to("/s/m", "POST", tonic::body::Body::empty());
    assert_eq!(attempts!(quick(RetryPolicy::grpc()), intercepted, call()), 4);
    assert_eq!(
        attempts!(quick(RetryPolicy::grpc()), Timeout::new(intercepted.clone(), secs(60)), call()),
        4
    );
}

#[tokio::test]
async fn a_goaway_is_proof_once_hyper_has_polled_the_body_of_a_stream_that_it_disowns() {
    for took in [false, true] {
        let (server, script) = going_away(took);
        let request = server.request("POST", String::from("order")).map(ReplayBody::new);
        let outcome = retry(hasty(), &client(true)).oneshot(request).await;
        assert_eq!((outcome.is_ok(), script.attempts()), (!took, usize::from(!took)));

        let (server, script) = going_away(took);
        let channel = tonic::transport::Endpoint::new(server.url).unwrap().connect_lazy();
        let _ = OrdersClient::new(retry(RetryPolicy::grpc(), &channel)).place(String::new()).await;
        assert_eq!(script.attempts(), usize::from(!took));

        for body in ["order", ""] {
            let (server, script) = going_away(took);
            let client =
                RetryMiddleware::client(plain().http2_prior_knowledge(), hasty()).build().unwrap();
            let outcome = client.post(server.url).body(body).send().await;
            assert_eq!(
                (outcome.is_ok(), script.bodies()),
                (!took, vec![body.into(); usize::from(!took)])
            );
        }
    }
}

#[tokio::test]
async fn a_goaway_is_no_proof_if_the_body_is_unwatched_or_something_else_may_have_read_it() {
    let (server, script) = going_away(false);
    retry(hasty(), &client(true))
        .oneshot(server.request("POST", String::from("order")))
        .await
        .unwrap_err();
    assert_eq!(script.attempts(), 0);

    let (server, script) = going_away(false);
    let signer = service_fn(async |request: Request<Body>| {
        let (head, body) = request.into_parts();
        client(true).request(Request::from_parts(head, text(body).await)).await
    });
    let service = retry(hasty().one_request_per_attempt(), &signer);
    service.oneshot(server.request("POST", Body::from("order"))).await.unwrap_err();
    assert_eq!(script.attempts(), 0);

    // `map_request` leaves the client's future as it is.
    let (server, script) = going_away(false);
    let read_now = |body: Body| futures_util::FutureExt::now_or_never(text(body)).unwrap();
    let signer = ServiceBuilder::new()
        .map_request(|request: Request<Body>| request.map(read_now))
        .service(client(true));
    retry(hasty(), &signer).oneshot(server.request("POST", Body::from("order"))).await.unwrap_err();
    assert_eq!(script.attempts(), 0);
}

/// What the proofs assume of hyper, watched under a storm of GOAWAYs from a real server.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn hyper_polls_and_sizes_a_body_as_the_proofs_assume() {
    struct Spy(Body, Shared<&'static str>);
    impl http_body::Body for Spy {
        type Data = bytes::Bytes;
        type Error = axum::Error;

        fn poll_frame(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
        ) -> Poll<Option<Result<http_body::Frame<Self::Data>, Self::Error>>> {
            self.1.push("polled");
            Pin::new(&mut self.0).poll_frame(cx)
        }

        fn size_hint(&self) -> http_body::SizeHint {
            self.1.push("sized");
            self.0.size_hint()
        }
    }
    let arrived = Shared::new();
    let ledger = arrived.clone();
    let server = Port::new().accept(move |stream| {
        let ledger = ledger.clone();
        async move {
            let mut connection = h2::server::handshake(stream).await.unwrap();
            let mut left = 20;
            while left > 0
                && let Some(Ok((request, mut respond))) = connection.accept().await
            {
                ledger.push(request.uri().path().to_owned());
                let _ = respond.send_response(http::Response::new(()), true);
                left -= 1;
            }
            connection.graceful_shutdown();
            while let Some(Ok((request, mut respond))) = connection.accept().await {
                ledger.push(request.uri().path().to_owned());
                let _ = respond.send_response(http::Response::new(()), true);
            }
        }
    });
    let client = client(true);
    let workers = (0..16).map(|worker| {
        let client = client.clone();
        let url = server.url.clone();
        tokio::spawn(async move {
            let mut proven = Vec::new();
            for job in 0..200 {
                let touches = Shared::new();
                let body = Spy("order".into(), touches.clone());
                let outcome =
                    client.request(to(&format!("{url}{worker}/{job}"), "POST", body)).await;
                let touches = touches.take();
                let error = format!("{:?}", outcome.as_ref().err());
                assert_ne!(touches.first(), Some(&"polled"), "hyper asks for the size first");
                assert!(outcome.is_err() || !touches.is_empty());
                if touches.is_empty() || error.contains("GoAway") && touches.contains(&"polled") {
                    proven.push(format!("/{worker}/{job}"));
                }
            }
            proven
        })
    });
    let proven: Vec<String> =
        join_all(workers).await.into_iter().flat_map(Result::unwrap).collect();
    let arrived = arrived.take();
    assert!(server.connections.len() > 1 && proven.iter().all(|path| !arrived.contains(path)));
}

#[tokio::test(start_paused = true)]
async fn a_fresh_connection_that_closed_before_the_request_was_written_is_proof() {
    let script = statuses([200]);
    let pipes = Pipes::to(script.clone());
    let turns = Shared::new();
    let connector = service_fn(move |uri| {
        let pipes = pipes.clone();
        let is_first = turns.push(()) == 1;
        Box::pin(async move {
            if is_first {
                return Ok(TokioIo::new(Pipe(tokio::io::duplex(1).0)));
            }
            pipes.oneshot(uri).await
        })
    });
    let client = Client::builder(TokioExecutor::new()).build(connector);
    assert_eq!(retry(exact(), &client).oneshot(post()).await.unwrap().status(), 200);
    assert_eq!(script.bodies(), ["order"]);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_request_is_proof_only_if_its_body_was_never_asked_for_its_size() {
    /// hyper's error for a request whose connection has gone.
    async fn cancelled() -> hyper::Error {
        let (near, _far) = tokio::io::duplex(64);
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(near)).await.unwrap();
        drop(connection);
        sender.send_request(Request::new(String::new())).await.unwrap_err()
    }
    assert!(cancelled().await.is_canceled());
    // Behind an unknown stack, the body tells nothing.
    let dropping =
        service_fn(async |_: Request<Body>| Err::<http::Response<String>, _>(cancelled().await));
    let (policy, events) = watched(exact().one_request_per_attempt());
    retry(policy, &dropping).oneshot(request("POST", Body::from("order"))).await.unwrap_err();
    assert_eq!(events.len(), 1);

    // tonic's channel, on a connection that is closed as soon as it is made.
    for hides_sizes in [false, true] {
        let script = script([crate::grpc::code(tonic::Code::Ok)]);
        let pipes = Pipes::to(script.clone());
        let turns = Shared::new();
        let connector = service_fn(move |uri| {
            let pipes = pipes.clone();
            let is_doomed = turns.push(()) == 1;
            async move {
                if !is_doomed {
                    return pipes.oneshot(uri).await;
                }
                let (near, far) = tokio::io::duplex(4096);
                tokio::spawn(async { drop(far) });
                Ok(TokioIo::new(Pipe(near)))
            }
        });
        let endpoint = tonic::transport::Endpoint::from_static("http://server");
        let policy = RetryPolicy::grpc();
        let polls = service_fn(|mut request: Request<Body>| {
            if !hides_sizes {
                http_body::Body::size_hint(request.body());
            }
            let _ = Pin::new(&mut request.body_mut().frame())
                .poll(&mut Context::from_waker(Waker::noop()));
            ready(Ok::<_, BoxError>(http::Response::new(String::new())))
        });
        retry(policy.clone(), &polls).oneshot(request("POST", Body::from("x"))).await.unwrap();
        let mut orders =
            OrdersClient::new(retry(policy, &endpoint.connect_with_connector_lazy(connector)));
        let outcome = orders.list(String::new()).await;
        assert_eq!(script.attempts(), usize::from(!hides_sizes), "{outcome:?}");
    }
}

#[tokio::test]
async fn the_built_client_retries_a_post_after_a_refused_stream_or_connection() {
    let (server, streams) = resetting(h2::Reason::REFUSED_STREAM, 1);
    let client = RetryMiddleware::client(plain().http2_prior_knowledge(), hasty()).build().unwrap();
    let response = client.post(server.url).body("order").send().await.unwrap();
    assert_eq!((report(&response), streams.len()), (Some((2, None)), 2));

    fn sign<'a>(
        mut request: reqwest::Request,
        extensions: &'a mut Extensions,
        next: Next<'a>,
    ) -> Outcome<'a> {
        let length = request.body().unwrap().as_bytes().unwrap().len();
        request.headers_mut().insert("signature", length.into());
        next.run(request, extensions)
    }
    let port = Port::new();
    let script = statuses([200]);
    let (policy, events) = watched(hasty().max_retries(u32::MAX));
    let client =
        RetryMiddleware::client(plain(), policy).max_redirects(10).with(sign).build().unwrap();
    let call = tokio::spawn(client.post(port.url()).body("order").send());
    while events.len() < 2 {
        sleep(ms(1)).await;
    }
    port.serve(script.clone());
    assert_eq!(call.await.unwrap().unwrap().status(), 200);
    assert_eq!(script.bodies(), ["order"]);
    assert_eq!(
        [script.header("signature"), script.header("content-length")],
        [[Some("5".to_owned())], [Some("5".to_owned())]]
    );
}

#[tokio::test]
async fn the_built_client_never_resends_a_post_that_a_middleware_has_had_answered() {
    fn twice<'a>(
        request: reqwest::Request,
        extensions: &'a mut Extensions,
        next: Next<'a>,
    ) -> Outcome<'a> {
        Box::pin(async move {
            let mut again = request.try_clone().unwrap();
            let closed = Port::new();
            *again.url_mut() = closed.url().parse().unwrap();
            next.clone().run(request, extensions).await?;
            next.run(again, extensions).await
        })
    }
    let script = statuses([200]);
    let client = RetryMiddleware::client(plain(), hasty()).with(twice).build().unwrap();
    assert!(client.post(serve(&script).url).body("order").send().await.unwrap_err().is_connect());
    assert_eq!(script.attempts(), 1);
}
