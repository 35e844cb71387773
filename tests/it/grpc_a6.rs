//! gRFC A6 beyond `retryPolicy`: resets, transparent retries, hedging, readiness and deadlines.

use std::time::Duration;

use axum::body::Body;
use futures_util::{StreamExt, future::join_all, stream};
use h2::Reason;
use http_body::Frame;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tonic::{Code, Status, service::InterceptorLayer, transport::Endpoint};
use tonic_types::{ErrorDetails, StatusExt};
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};
use tower_again::{
    Action, Cause, RetryLayer, RetryPolicy, StopReason, Verdict,
    grpc::{Exchange, ServiceConfig},
};
use tower_http::trace::TraceLayer;

use crate::{
    grpc::{
        attempts, call, channel_to, code, fails_once_then_echoes, idempotent, server, timed, within,
    },
    service_config::{config, load},
    shop::orders_client::OrdersClient,
    support::*,
};

fn retrying(codes: Value) -> Value {
    config(json!({ "retryableStatusCodes": codes, "initialBackoff": "0.001s" }))
}

fn hedging(delay: &str) -> Value {
    let policy =
        json!({ "maxAttempts": 3, "hedgingDelay": delay, "nonFatalStatusCodes": ["UNAVAILABLE"] });
    json!({ "methodConfig": [{ "name": [{}], "hedgingPolicy": policy }] })
}

fn throttled(mut config: Value, max_tokens: u32) -> ServiceConfig {
    config["retryThrottling"] = json!({ "maxTokens": max_tokens, "tokenRatio": 0.1 });
    load(config)
}

#[tokio::test]
async fn a_reset_is_retried_only_under_the_code_that_it_maps_to() {
    for (reason, name) in [
        (Reason::INTERNAL_ERROR, "INTERNAL"),
        (Reason::PROTOCOL_ERROR, "INTERNAL"),
        (Reason::CANCEL, "CANCELLED"),
        (Reason::ENHANCE_YOUR_CALM, "RESOURCE_EXHAUSTED"),
        (Reason::INADEQUATE_SECURITY, "PERMISSION_DENIED"),
    ] {
        for (code, expected) in [("UNAVAILABLE", 1), (name, 2)] {
            let (server, streams) = resetting(reason, 1);
            let channel = retry(load(retrying(json!([code]))), &channel_to(&server.url));
            let outcome = OrdersClient::new(channel).list(String::new()).await;
            assert_eq!((streams.len(), outcome.is_ok()), (expected, expected == 2), "{reason}");
        }
    }
}

#[tokio::test]
async fn each_of_twenty_calls_survives_one_refused_stream_under_a_throttle() {
    let config = throttled(retrying(json!(["UNAVAILABLE"])), 10)
        .customize(|policy| policy.one_request_per_attempt());
    for _ in 0..20 {
        let server = resetting(Reason::REFUSED_STREAM, 1).0;
        let sent = Shared::new();
        let log = sent.clone();
        let channel = channel_to(&server.url).map_request(move |request: http::Request<_>| {
            log.push(request.headers().contains_key("grpc-previous-rpc-attempts"));
            request
        });
        OrdersClient::new(retry(config.clone(), &channel)).list(String::new()).await.unwrap();
        assert_eq!(sent.take(), [false, false]);
    }
    let (server, streams) = resetting(Reason::REFUSED_STREAM, usize::MAX);
    let channel = retry(load(retrying(json!(["UNAVAILABLE"]))), &channel_to(&server.url));
    OrdersClient::new(channel).list(String::new()).await.unwrap_err();
    assert_eq!(streams.len(), 5);
}

/// A channel to an in-memory server that takes connections from `up_at` on.
fn channel_from<S>(up_at: Instant, service: S) -> tonic::transport::Channel
where
    Pipes<S>: tower::Service<
            http::Uri,
            Response = hyper_util::rt::TokioIo<Pipe>,
            Error = std::convert::Infallible,
            Future: Send,
        > + Clone
        + Send
        + 'static,
{
    let pipes = Pipes::to(service);
    let connector = service_fn(move |uri| {
        let pipes = pipes.clone();
        async move {
            if Instant::now() < up_at {
                return Err(std::io::Error::from(std::io::ErrorKind::ConnectionRefused));
            }
            let Ok(pipe) = pipes.oneshot(uri).await;
            Ok(pipe)
        }
    });
    Endpoint::from_static("http://server").connect_with_connector_lazy(connector)
}

#[tokio::test(start_paused = true)]
async fn wait_for_ready_waits_for_the_server_until_the_deadline() {
    for (waits, up_after, expected, took) in [
        (true, 2, Code::Ok, 2000..2600),
        (true, 9, Code::Unavailable, 4000..5001),
        (false, 2, Code::Unavailable, 0..1000),
    ] {
        let config =
            json!({ "methodConfig": [{ "name": [{}], "waitForReady": waits, "timeout": "5s" }] });
        let start = Instant::now();
        let (echo, _) = server(async |_, messages| Ok(messages.boxed()));
        let channel = retry(load(config), &channel_from(start + secs(up_after), echo));
        let outcome = OrdersClient::new(channel).place(String::new()).await;
        assert_eq!(outcome.map_or_else(|status| status.code(), |_| Code::Ok), expected);
        assert!(took.contains(&start.elapsed().as_millis()), "{:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedging_policy_follows_a6() {
    let [ok, down, fatal] = [Code::Ok, Code::Unavailable, Code::Internal].map(code);
    let slow = ok.clone().after(secs(1));
    let pushback = |millis| down.clone().header("grpc-retry-pushback-ms", millis);
    for (delay, replies, gaps, status, took) in [
        ("0.05s", vec![slow.clone(), ok.clone()], &[50][..], "0", 50),
        ("0.05s", vec![slow.clone()], &[50, 50], "0", 1000),
        ("0s", vec![slow.clone()], &[0, 0], "0", 1000),
        ("0.05s", vec![down.clone()], &[0, 0], "14", 0),
        ("0.05s", vec![slow.clone(), down.clone(), ok.clone()], &[50, 0], "0", 50),
        ("0.05s", vec![slow.clone(), down.clone()], &[50, 0], "0", 1000),
        ("0.05s", vec![slow.clone(), fatal.clone()], &[50], "13", 50),
        (
            "0.05s",
            vec![slow.clone(), fatal.header("grpc-retry-pushback-ms", "-1")],
            &[50],
            "13",
            50,
        ),
        ("0.05s", vec![slow.clone(), pushback("200"), ok.clone()], &[50, 200], "0", 250),
        ("0.05s", vec![slow.clone(), pushback("-1")], &[50], "0", 1000),
    ] {
        let server = script(replies);
        let start = Instant::now();
        let response = retry(load(hedging(delay)), &server).oneshot(call("/s/m")).await.unwrap();
        assert_eq!((&*server.gaps(), start.elapsed()), (gaps, ms(took)));
        assert_eq!(response.headers()["grpc-status"], status);
        let previous = [None, Some("1".into()), Some("2".into())];
        assert_eq!(server.header("grpc-previous-rpc-attempts"), previous[..=gaps.len()]);
    }

    let config = throttled(hedging("0.05s"), 4);
    retry(config.clone(), &script([down])).oneshot(call("/s/m")).await.unwrap();
    let server = script([slow]);
    retry(config, &server).oneshot(call("/s/m")).await.unwrap();
    assert_eq!(server.attempts(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_deadline_still_runs_after_the_headers() {
    let (service, _) = server(async |_, _| {
        Ok(stream::iter([Ok("first".to_owned())]).chain(stream::pending()).boxed())
    });
    let start = Instant::now();
    let mut client = OrdersClient::new(retry(RetryPolicy::grpc(), &channel_from(start, service)));
    let mut replies = client.list(within(ms(300))).await.unwrap().into_inner();
    assert_eq!(replies.message().await.unwrap().unwrap(), "first");
    assert_eq!(replies.message().await.unwrap_err().code(), Code::DeadlineExceeded);
    assert_eq!(start.elapsed(), ms(300));
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_arrived_in_time_is_kept_however_late_it_is_read() {
    let (service, _) = server(async |_, messages| Ok(messages.boxed()));
    let channel = channel_from(Instant::now(), service);
    let mut client = OrdersClient::new(retry(RetryPolicy::grpc(), &channel));
    let mut replies = client.list(within(ms(300))).await.unwrap().into_inner();
    sleep(secs(1)).await;
    assert_eq!(replies.message().await.unwrap().unwrap(), "");
    assert_eq!(replies.message().await.unwrap(), None);

    let server = script([code(Code::Ok).after(ms(10))]);
    let mut call = Box::pin(retry(idempotent(), &server).oneshot(timed("/s/m", "300m")));
    assert!(futures_util::poll!(&mut call).is_pending());
    sleep(secs(1)).await;
    assert_eq!(call.await.unwrap().headers()["grpc-status"], "0");
}

#[tokio::test(start_paused = true)]
async fn the_throttle_counts_a_status_in_trailers() {
    for (in_trailers, expected) in [(Code::Unavailable, 1), (Code::NotFound, 2), (Code::Ok, 2)] {
        let config = throttled(retrying(json!(["UNAVAILABLE"])), 10);
        let late = status(200).body(move || -> Body {
            let trailers = [(Status::GRPC_STATUS, (in_trailers as i32).into())];
            frames([Ok(Frame::trailers(trailers.into_iter().collect()))])
        });
        for _ in 0..5 {
            let response = retry(config.clone(), &script([late.clone()])).oneshot(call("/s/m"));
            text(response.await.unwrap().into_body()).await;
        }
        let server = script([code(Code::Unavailable), code(Code::Ok)]);
        retry(config, &server).oneshot(call("/s/m")).await.unwrap();
        assert_eq!(server.attempts(), expected);
    }
}

fn with_retry_info(status: Code, delay: Duration) -> Reply {
    let details = ErrorDetails::with_retry_info(Some(delay));
    let response = Status::with_error_details(status, "", details).into_http::<Body>();
    code(status).header("grpc-status-details-bin", &response.headers()["grpc-status-details-bin"])
}

#[tokio::test(start_paused = true)]
async fn retry_info_is_a_hint_that_widens_only_the_default_codes() {
    let [down, exhausted] =
        [Code::Unavailable, Code::ResourceExhausted].map(|code| with_retry_info(code, secs(2)));
    let malformed = code(Code::ResourceExhausted).header("grpc-status-details-bin", "CAgSAP8");
    for (policy, first, gaps) in [
        (idempotent(), down.clone(), &[2100][..]),
        (idempotent(), down.header("grpc-retry-pushback-ms", "5"), &[5]),
        (idempotent(), exhausted.clone(), &[2100]),
        (idempotent(), code(Code::ResourceExhausted), &[]),
        (idempotent(), malformed, &[]),
        (idempotent(), with_retry_info(Code::Internal, secs(2)), &[]),
        (idempotent(), with_retry_info(Code::Unavailable, secs(1 << 38)), &[]),
        (idempotent().codes([Code::Unavailable]), exhausted.clone(), &[]),
        (RetryPolicy::grpc(), exhausted.clone(), &[]),
    ] {
        let server = script([first, code(Code::Ok)]);
        retry(policy, &server).oneshot(call("/s/m")).await.unwrap();
        assert_eq!(server.gaps(), gaps);
    }
    let server = script([exhausted]);
    retry(load(retrying(json!(["UNAVAILABLE"]))), &server).oneshot(call("/s/m")).await.unwrap();
    assert_eq!(server.attempts(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_classifier_sees_the_method_the_code_and_the_metadata() {
    let busy = |call: &Exchange| {
        (call.method(), call.code()) == ("s/Get", Code::Aborted)
            && call.metadata().is_some_and(|metadata| metadata.contains_key("busy"))
    };
    let aborted = code(Code::Aborted).header("busy", "yes");
    for (policy, method, first, expected) in [
        (idempotent(), "/s/Get", aborted.clone(), 2),
        (idempotent(), "/s/List", aborted.clone(), 1),
        (idempotent(), "/s/Get", code(Code::Aborted), 1),
        (RetryPolicy::grpc(), "/s/Get", aborted, 1),
    ] {
        assert_eq!(attempts(policy.classify(busy), call(method), first).await, expected);
    }
}

#[tokio::test]
async fn an_interceptor_and_a_trace_layer_fit_inside_with_no_adapter() {
    let (service, _) = server(fails_once_then_echoes);
    let signed = Shared::new();
    let log = signed.clone();
    let channel = ServiceBuilder::new()
        .layer(RetryLayer::new(quick(idempotent())))
        .layer(TraceLayer::new_for_grpc())
        .layer(InterceptorLayer::new(move |request| {
            log.push(());
            Ok(request)
        }))
        .service(channel_to(&Port::new().serve(service).url));
    let call = tokio::spawn(async { OrdersClient::new(channel).get("a".to_owned()).await });
    assert_eq!((call.await.unwrap().unwrap().into_inner(), signed.len()), ("a".into(), 2));
}

#[tokio::test(start_paused = true)]
async fn a_batch_with_a_short_deadline_survives_a_blip() {
    let start = Instant::now();
    let blip = service_fn(async |_| {
        sleep(ms(10)).await;
        let code = if start.elapsed() < ms(200) { Code::Unavailable } else { Code::Ok };
        Ok::<_, BoxError>(Status::new(code, "").into_http::<Body>())
    });
    let service = retry(RetryPolicy::grpc().assume_idempotent().seed(1), &blip);
    let responses =
        join_all((0..100).map(|_| service.clone().oneshot(timed("/s/m", "500m")))).await;
    let reasons = responses.iter().filter_map(|response| report(response.as_ref().unwrap()).1);
    let reasons: Vec<StopReason> = reasons.collect();
    assert!(reasons.len() <= 7, "{reasons:?}");
}

#[tokio::test(start_paused = true)]
async fn hedges_that_wait_for_a_connection_spend_no_attempt_and_no_token() {
    let mut config = hedging("0s");
    config["methodConfig"][0]["waitForReady"] = true.into();
    let config = throttled(config, 4).customize(|policy| policy.one_request_per_attempt());
    let refused = || tonic::ConnectError(std::io::Error::other("down").into()).into();
    let mut replies = vec![error(refused).after(ms(1)); 9];
    replies.extend([code(Code::Unavailable), code(Code::Ok)]);
    let response = retry(config, &script(replies)).oneshot(call("/s/m")).await.unwrap();
    assert_eq!(response.headers()["grpc-status"], "0");
}

#[tokio::test(start_paused = true)]
async fn a_classifier_can_accept_a_failure_and_an_unknown_error_is_permanent() {
    let accepting = || idempotent().classify(|_: &Exchange| Verdict::Accept);
    for (policy, first, expected) in [
        (accepting(), code(Code::Unavailable), 1),
        (accepting(), reset(), 1),
        (idempotent(), reset(), 2),
        (idempotent().codes([Code::Unknown]), error(|| "unknown".into()), 1),
    ] {
        assert_eq!(attempts(policy, call("/s/m"), first).await, expected);
    }
}

#[tokio::test]
async fn a_reset_is_reported_by_its_code_and_only_if_it_is_transient() {
    let internal = Cause::GrpcCode(Code::Internal as u8);
    for (policy, expected) in [
        (idempotent(), None),
        (idempotent().codes([Code::Internal]), Some(Action::Retry(ms(5)))),
        (
            RetryPolicy::grpc().codes([Code::Internal]),
            Some(Action::GiveUp(StopReason::NotIdempotent)),
        ),
    ] {
        let (policy, events) = watched(quick(policy));
        let channel = channel_to(&resetting(Reason::INTERNAL_ERROR, 1).0.url);
        let _ = OrdersClient::new(retry(policy, &channel)).list(String::new()).await;
        assert_eq!(events.take().pop(), expected.map(|action| (1, internal, action)));
    }
}

#[tokio::test(start_paused = true)]
async fn an_entry_with_no_policy_leaves_a_declared_method_idempotent() {
    let config = load(json!({ "methodConfig": [{ "name": [{}], "timeout": "5s" }] }));
    let server = script([code(Code::Unavailable), code(Code::Ok)]);
    let config = config.customize(|policy| policy.assume_idempotent());
    retry(config, &server).oneshot(call("/s/m")).await.unwrap();
    assert_eq!(server.attempts(), 2);
}
