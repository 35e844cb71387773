//! A generated tonic client, a real channel and a real server.

use std::{convert::Infallible, sync::Arc};

use axum::body::Body;
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use hyper::body::Incoming;
use tokio::time::{Instant, sleep};
use tonic::{
    Code, Request, Response, Status, Streaming,
    transport::{Channel, Endpoint},
};
use tower::{Service, service_fn};
use tower_again::{
    Action, Cause, RetryPolicy, RetryReport, StopReason,
    budget::Throttle,
    grpc::{Grpc, RetryChannel},
    http::Overrides,
    jitter,
};

use crate::{shop::orders_client::OrdersClient, support::*};

type Replies = BoxStream<'static, Result<String, Status>>;

/// Serves every method with `handle`, which gets the attempt's number and its messages.
pub fn server<F>(
    handle: impl Fn(usize, Streaming<String>) -> F + Clone + Send + 'static,
) -> (
    impl Service<
        http::Request<Incoming>,
        Response = http::Response<Body>,
        Error = Infallible,
        Future: Send,
    > + Clone
    + Send,
    Shared<()>,
)
where
    F: Future<Output = Result<Replies, Status>> + Send + 'static,
{
    let attempts = Shared::new();
    let count = attempts.clone();
    let service = service_fn(move |request| {
        let handle = handle.clone();
        let attempt = count.push(());
        let method = service_fn(move |request: Request<Streaming<String>>| {
            let replies = handle(attempt, request.into_inner());
            async { replies.await.map(Response::new) }
        });
        async {
            Ok(tonic::server::Grpc::new(tonic_prost::ProstCodec::default())
                .streaming(method, request)
                .await
                .map(Body::new))
        }
    });
    (service, attempts)
}

pub async fn fails_once_then_echoes(
    attempt: usize,
    messages: Streaming<String>,
) -> Result<Replies, Status> {
    if attempt % 2 == 1 { Err(Status::unavailable("later")) } else { Ok(messages.boxed()) }
}

pub fn channel_to(url: &str) -> Channel {
    Endpoint::new(url.to_owned()).unwrap().connect_lazy()
}

fn orders(policy: RetryPolicy<Grpc>, url: &str) -> OrdersClient<RetryChannel> {
    OrdersClient::new(retry(quick(policy), &channel_to(url)))
}

fn words<const N: usize>(words: [&str; N]) -> impl futures_util::Stream<Item = String> + use<N> {
    stream::iter(words.map(String::from))
}

#[tokio::test]
async fn all_four_kinds_of_call_are_retried() {
    let (service, attempts) = server(fails_once_then_echoes);
    let mut client = orders(
        RetryPolicy::grpc().idempotent_methods(["shop.Orders"]),
        &Port::new().serve(service).url,
    );
    let all = async |replies: Response<Streaming<String>>| {
        replies.into_inner().try_collect::<Vec<_>>().await.unwrap()
    };

    let reply = client.get("a".to_owned()).await.unwrap();
    assert_eq!(
        (reply.get_ref().as_str(), reply.extensions().get().map(RetryReport::attempts)),
        ("a", Some(2))
    );
    assert_eq!(all(client.list("b".to_owned()).await.unwrap()).await, ["b"]);
    assert_eq!(client.import(words(["c"])).await.unwrap().into_inner(), "c");

    // Each message is sent only after the reply to the one before.
    let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    let mut replies =
        client.chat(stream::poll_fn(move |cx| receiver.poll_recv(cx))).await.unwrap().into_inner();
    for word in ["d", "e"] {
        sender.send(word.to_owned()).unwrap();
        assert_eq!(replies.message().await.unwrap().unwrap(), word);
    }
    assert_eq!(attempts.len(), 8);
}

#[tokio::test]
async fn a_method_that_is_not_declared_never_runs_twice() {
    let (service, attempts) = server(async |_, _| Err(Status::unavailable("later")));
    let mut client = orders(
        RetryPolicy::grpc().idempotent_methods(["/shop.Orders/Get", "shop.Catalog"]),
        &Port::new().serve(service).url,
    );
    assert_eq!(client.place(String::new()).await.unwrap_err().message(), "later");
    assert_eq!(attempts.len(), 1);
    assert_eq!(client.get(String::new()).await.unwrap_err().code(), Code::Unavailable);
    assert_eq!(attempts.len(), 5);
}

#[tokio::test]
async fn headers_commit_the_call() {
    let (service, attempts) =
        server(async |_, _| Ok(stream::iter([Err(Status::unavailable("in trailers"))]).boxed()));
    let error = orders(RetryPolicy::grpc().assume_idempotent(), &Port::new().serve(service).url)
        .get(String::new())
        .await
        .unwrap_err();
    assert_eq!((error.code(), attempts.len()), (Code::Unavailable, 1));
}

#[tokio::test]
async fn a_client_stream_is_replayed_in_order_from_wherever_it_failed() {
    let (service, attempts) = server(async |attempt, messages: Streaming<String>| {
        let read: Vec<String> =
            messages.take(if attempt < 3 { attempt } else { usize::MAX }).try_collect().await?;
        if attempt < 3 {
            Err(Status::unavailable("later"))
        } else {
            Ok(words([&read.concat()]).map(Ok).boxed())
        }
    });
    let mut client =
        orders(RetryPolicy::grpc().assume_idempotent(), &Port::new().serve(service).url);
    let count = attempts.clone();
    let paced = words(["1", "2", "3"]).enumerate().then(move |(index, word)| {
        let count = count.clone();
        async move {
            while count.len() <= index {
                sleep(ms(1)).await;
            }
            word
        }
    });
    assert_eq!(
        (client.import(paced).await.unwrap().into_inner().as_str(), attempts.len()),
        ("123", 3)
    );
}

#[tokio::test]
async fn any_method_is_retried_while_it_provably_never_arrived() {
    let port = Port::new();
    let (service, attempts) = server(async |_, messages: Streaming<String>| Ok(messages.boxed()));
    let (policy, events) = watched(RetryPolicy::grpc().max_retries(1000));
    let mut client = orders(policy, &port.url());
    let call = tokio::spawn(async move { client.place("order".to_owned()).await });
    while events.len() < 2 {
        sleep(ms(1)).await;
    }
    port.serve(service);
    assert_eq!((call.await.unwrap().unwrap().into_inner().as_str(), attempts.len()), ("order", 1));

    let (server, streams) = resetting(h2::Reason::REFUSED_STREAM, 2);
    orders(RetryPolicy::grpc(), &server.url).list(String::new()).await.unwrap();
    assert_eq!(streams.len(), 3);
}

#[tokio::test]
async fn a_server_that_restarts_mid_call_gets_only_idempotent_calls_again() {
    for (policy, expected) in [
        (RetryPolicy::grpc(), 1),
        (RetryPolicy::grpc().assume_idempotent(), 2),
        (RetryPolicy::grpc().assume_idempotent().codes([Code::Aborted]), 1),
    ] {
        let turns = Shared::new();
        let server = Port::new().accept(move |stream| {
            let is_first = turns.push(()) == 1;
            async move {
                let mut connection = h2::server::handshake(stream).await.unwrap();
                while let Some(Ok((_, mut respond))) = connection.accept().await
                    && !is_first
                {
                    respond
                        .send_response(
                            http::Response::builder().header("grpc-status", 0).body(()).unwrap(),
                            true,
                        )
                        .unwrap();
                }
            }
        });
        let outcome = orders(policy, &server.url).list(String::new()).await;
        assert_eq!((server.connections.len(), outcome.is_ok()), (expected, expected == 2));
    }
}

pub fn within(timeout: std::time::Duration) -> Request<String> {
    let mut request = Request::new(String::new());
    request.set_timeout(timeout);
    request
}

#[tokio::test]
async fn the_deadline_cuts_off_a_slow_server_and_a_connect_that_hangs() {
    let (service, attempts) = server(async |_, _| std::future::pending().await);
    let url = Port::new().serve(service).url;
    let hanging = service_fn(async |_| {
        std::future::pending::<std::io::Result<hyper_util::rt::TokioIo<tokio::net::TcpStream>>>()
            .await
    });
    for channel in
        [channel_to(&url), Endpoint::new(url.clone()).unwrap().connect_with_connector_lazy(hanging)]
    {
        let mut client =
            OrdersClient::new(retry(RetryPolicy::grpc().assume_idempotent(), &channel));
        assert_eq!(client.get(within(ms(200))).await.unwrap_err().code(), Code::DeadlineExceeded);
    }
    assert_eq!(attempts.len(), 1);
}

#[tokio::test]
async fn the_channels_own_timeout_limits_one_attempt() {
    for (policy, last) in [
        (RetryPolicy::grpc(), (1, StopReason::NotIdempotent)),
        (RetryPolicy::grpc().assume_idempotent(), (2, StopReason::Attempts)),
    ] {
        let url = Port::new().serve(server(async |_, _| std::future::pending().await).0).url;
        let (policy, events) = watched(quick(policy).max_retries(1));
        let channel = Endpoint::new(url).unwrap().timeout(ms(30)).connect_lazy();
        OrdersClient::new(retry(policy, &channel)).get(String::new()).await.unwrap_err();
        assert_eq!(events.take().last(), Some(&(last.0, Cause::Timeout, Action::GiveUp(last.1))));
    }
}

// The rest is wire detail, which a script on a paused clock shows exactly.

pub fn code(code: Code) -> Reply {
    status(200).header("grpc-status", (code as i32).to_string())
}

pub fn call(method: &str) -> http::Request<String> {
    to(method, "POST", String::new())
}

pub fn idempotent() -> RetryPolicy<Grpc> {
    RetryPolicy::grpc().assume_idempotent().jitter(jitter::NoJitter)
}

pub async fn attempts(
    policy: RetryPolicy<Grpc>,
    request: http::Request<String>,
    first: Reply,
) -> usize {
    let server = script([first, code(Code::Ok)]);
    let _ = retry(policy, &server).oneshot(request).await;
    server.attempts()
}

#[tokio::test(start_paused = true)]
async fn the_code_comes_from_grpc_status_or_else_the_http_status() {
    for (http, mapped) in [
        (429, Code::Unavailable),
        (502, Code::Unavailable),
        (503, Code::Unavailable),
        (504, Code::Unavailable),
        (400, Code::Internal),
        (401, Code::Unauthenticated),
        (403, Code::PermissionDenied),
        (404, Code::Unimplemented),
        (500, Code::Unknown),
    ] {
        assert_eq!(attempts(idempotent().codes([mapped]), call("/s/m"), status(http)).await, 2);
        assert_eq!(
            attempts(idempotent(), call("/s/m"), status(http)).await,
            1 + usize::from(mapped == Code::Unavailable)
        );
    }
    assert_eq!(
        attempts(idempotent(), call("/s/m"), status(503).header("grpc-status", "5")).await,
        1
    );
    assert_eq!(
        attempts(idempotent(), call("/s/m"), status(200).header("grpc-status", b"\xff")).await,
        1
    );
    assert_eq!(
        attempts(
            idempotent(),
            call("/s/m"),
            code(Code::Unavailable).header("grpc-status-details-bin", "!not base64!")
        )
        .await,
        2
    );
    assert_eq!(
        attempts(
            idempotent().codes([Code::Aborted, Code::Aborted]),
            call("/s/m"),
            code(Code::Aborted)
        )
        .await,
        2
    );
}

#[tokio::test(start_paused = true)]
async fn methods_are_matched_by_whole_name_and_a_request_can_override_that() {
    let policy = || RetryPolicy::grpc().idempotent_methods(["shop.Orders/Get", "shop.Catalog"]);
    for (request, expected) in [
        (call("/shop.Orders/Get"), 2),
        (call("/gateway/shop.Orders/Get"), 2),
        (call("/shop.Catalog/Any"), 2),
        (call("/shop.Orders/GetAndDelete"), 1),
        (call("/shop.Catalog2/Any"), 1),
        (call("/"), 1),
        (with(call("/shop.Orders/Place"), Overrides::new().idempotent(true)), 2),
        (with(call("/shop.Orders/Get"), Overrides::new().idempotent(false)), 1),
    ] {
        assert_eq!(attempts(policy(), request, code(Code::Unavailable)).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn pushback_is_the_exact_wait_and_restarts_the_schedule() {
    let fail = code(Code::Unavailable);
    let pushback = |millis| code(Code::Unavailable).header("grpc-retry-pushback-ms", millis);
    let server = script([
        fail.clone(),
        fail.clone(),
        pushback("25000"),
        fail,
        pushback("0"),
        code(Code::Ok),
    ]);
    retry(idempotent().max_retries(5), &server).oneshot(call("/s/m")).await.unwrap();
    assert_eq!(server.gaps(), [100, 200, 25_000, 100, 0]);
    let previous = server.header("grpc-previous-rpc-attempts");
    assert_eq!(
        previous.iter().map(|value| value.as_deref().unwrap_or("none")).collect::<Vec<_>>(),
        ["none", "1", "2", "3", "4", "5"]
    );

    for (reply, expected) in [
        (pushback("-1"), (1, StopReason::ServerRefused)),
        (pushback("soon"), (1, StopReason::ServerRefused)),
        (pushback(""), (1, StopReason::ServerRefused)),
        (pushback("5").header("grpc-retry-pushback-ms", "5"), (1, StopReason::ServerRefused)),
        (
            code(Code::Internal).header("grpc-retry-pushback-ms", "-1"),
            (1, StopReason::ServerRefused),
        ),
        (pushback("25000"), (3, StopReason::HintTooLong)),
    ] {
        let response = retry(idempotent(), &script([reply])).oneshot(call("/s/m")).await.unwrap();
        assert_eq!(report(&response), (expected.0, Some(expected.1)));
    }
    assert_eq!(
        attempts(
            idempotent(),
            call("/s/m"),
            code(Code::Internal).header("grpc-retry-pushback-ms", "5")
        )
        .await,
        1
    );
    assert_eq!(attempts(RetryPolicy::grpc(), call("/s/m"), pushback("5")).await, 1);
}

pub fn timed(method: &str, timeout: &str) -> http::Request<String> {
    http::Request::post(method).header("grpc-timeout", timeout).body(String::new()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn each_retry_is_told_what_is_left_of_the_deadline() {
    for (timeout, left) in [
        ("150000u", "50000000n"),
        ("500m", "400000u"),
        ("2S", "1900000u"),
        ("10M", "599900m"),
        ("99999999S", "99999999S"),
        ("99999999H", "99999999H"),
        ("soon", "soon"),
        ("123456789n", "123456789n"),
    ] {
        let server = script([code(Code::Unavailable), code(Code::Ok)]);
        retry(idempotent(), &server).oneshot(timed("/s/m", timeout)).await.unwrap();
        assert_eq!(
            server.header("grpc-timeout"),
            [timeout, left].map(|value| Some(value.to_owned()))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_deadline_covers_the_whole_call() {
    for (second, grpc_status, elapsed) in
        [(code(Code::Ok).after(secs(9)), "4", 250), (code(Code::Unavailable), "14", 100)]
    {
        let start = Instant::now();
        let response = retry(idempotent(), &script([code(Code::Unavailable), second]))
            .oneshot(timed("/s/m", "250m"))
            .await
            .unwrap();
        assert_eq!(
            (report(&response), start.elapsed()),
            ((2, Some(StopReason::Deadline)), ms(elapsed))
        );
        assert_eq!(response.headers()["grpc-status"], grpc_status);
    }
}

#[tokio::test(start_paused = true)]
async fn a_firm_no_refills_the_standard_budget_but_not_the_throttle() {
    for (policy, expected) in
        [(idempotent(), 2), (idempotent().budget(Arc::new(Throttle::new(10.0, 1.0))), 1)]
    {
        for reply in [Code::Unavailable, Code::NotFound].map(code) {
            for _ in 0..12 {
                retry(policy.clone(), &script([reply.clone()]))
                    .oneshot(call("/s/m"))
                    .await
                    .unwrap();
            }
        }
        assert_eq!(attempts(policy, call("/s/m"), code(Code::Unavailable)).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn the_body_limits_and_the_budget_key_apply() {
    for policy in [idempotent().max_body_bytes(10), idempotent().max_total_body_bytes(10)] {
        let response = retry(policy, &script([code(Code::Unavailable)]))
            .oneshot(to("/s/m", "POST", chunks(["message"])))
            .await
            .unwrap();
        assert_eq!(report(&response), (1, Some(StopReason::BodyTooLarge)));
    }
    let mut service = retry(
        idempotent().budget_key(|head| head.uri().path().to_owned()),
        &script([code(Code::Unavailable)]),
    );
    for method in 0..10 {
        assert_eq!(report(&service.call(call(&format!("/s/m{method}"))).await.unwrap()).0, 4);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_runs_into_the_deadline_is_fined_as_a_timeout() {
    let (policy, events) = watched(idempotent());
    let hangs = code(Code::Ok).after(secs(9));
    for _ in 0..10 {
        retry(policy.clone(), &script([hangs.clone()])).oneshot(timed("/s/m", "1S")).await.unwrap();
    }
    assert_eq!(events.take(), [(1, Cause::Timeout, Action::GiveUp(StopReason::Deadline)); 10]);
    let mut attempts = Vec::new();
    for _ in 0..4 {
        let server = script([code(Code::Unavailable), hangs.clone()]);
        attempts.push(
            report(&retry(policy.clone(), &server).oneshot(timed("/s/m", "1S")).await.unwrap()).0,
        );
    }
    assert_eq!(attempts, [2, 2, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn an_old_attempts_stream_does_not_look_complete_to_a_tonic_server() {
    let streams = Shared::new();
    let server = service_fn(|request: http::Request<tonic::body::Body>| {
        let decoder =
            tonic::codec::Codec::decoder(&mut tonic_prost::ProstCodec::<String, String>::default());
        streams.push(Streaming::new_request(decoder, request.into_body(), None, None));
        std::future::ready(Ok::<_, Infallible>(Status::unavailable("").into_http::<Body>()))
    });
    let (_sender, body) = channel();
    retry(idempotent().max_retries(1), &server)
        .oneshot(to("/s/m", "POST", tonic::body::Body::new(body)))
        .await
        .unwrap();
    streams.take()[0].message().await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn a_first_attempt_that_runs_into_the_deadline_leaves_the_throttle_alone() {
    let policy = idempotent().budget(Arc::new(Throttle::new(4.0, 1.0)));
    retry(policy.clone(), &script([code(Code::Ok).after(secs(9))]))
        .oneshot(timed("/s/m", "1S"))
        .await
        .unwrap();
    assert_eq!(attempts(policy, call("/s/m"), code(Code::Unavailable)).await, 2);
}
