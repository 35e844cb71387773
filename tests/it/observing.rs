//! The hook, tracing, and what neither may show.

use std::{io, sync::Mutex};

use http::{Request, StatusCode};
use reqwest_middleware::ClientBuilder;
use tower::Service;
use tower_again::{
    Action, Attempt, Cause, Decision, Policy, RetryMiddleware, StopReason,
    http::{Exchange, Http, ReplayBody},
};
use tracing::Instrument;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn the_hook_hears_each_retry_and_each_giving_up() {
    let (policy, events) = watched(exact().max_retries(2));
    retry(policy.clone(), &statuses([200])).oneshot(get()).await.unwrap();
    retry(policy.clone(), &script([status(503), timed_out(), reset()]))
        .oneshot(get())
        .await
        .unwrap_err();
    retry(policy.clone(), &script([reset(), error(|| "unknown".into())]))
        .oneshot(get())
        .await
        .unwrap_err();
    retry(policy, &script([reset()])).oneshot(post()).await.unwrap_err();
    let expected = [
        (1, Cause::Status(StatusCode::SERVICE_UNAVAILABLE), Action::Retry(ms(100))),
        (2, Cause::Timeout, Action::Retry(ms(200))),
        (3, Cause::ConnectionLost, Action::GiveUp(StopReason::Attempts)),
        (1, Cause::ConnectionLost, Action::Retry(ms(100))),
        (2, Cause::Other, Action::GiveUp(StopReason::Permanent)),
        (1, Cause::ConnectionLost, Action::GiveUp(StopReason::NotIdempotent)),
    ];
    assert_eq!(events.take(), expected);
}

struct Lines(Shared<String>);

impl io::Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.push(String::from_utf8_lossy(line).trim().to_owned());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What this crate logs while `work` runs in the span `name`.
async fn logged(name: &'static str, work: impl Future) -> Vec<String> {
    // One global subscriber, because tracing caches interest across threads.
    static LINES: std::sync::LazyLock<Shared<String>> = std::sync::LazyLock::new(|| {
        let lines = Shared::new();
        tracing_subscriber::fmt()
            .without_time()
            .with_writer(Mutex::new(Lines(lines.clone())))
            .init();
        lines
    });
    let lines = LINES.clone();
    work.instrument(tracing::info_span!("caller", name)).await;
    lines.map(String::clone).into_iter().filter(|line| line.contains(name)).collect()
}

#[tokio::test(start_paused = true)]
async fn tracing_gets_one_event_for_each_in_the_callers_span() {
    let lines = logged("checkout", async {
        retry(exact(), &statuses([200])).oneshot(get()).await.unwrap();
        retry(exact().max_retries(1), &script([status(503), reset()]))
            .oneshot(get())
            .await
            .unwrap_err();
    });
    let expected = [
        r#"INFO caller{name="checkout"}: tower_again: retrying attempt=1 cause=http_503 wait_ms=100.0 host="server" method="GET""#,
        r#"WARN caller{name="checkout"}: tower_again: giving up attempt=2 cause=connection_lost reason=attempts host="server" method="GET" error="connection reset""#,
    ];
    assert_eq!(lines.await, expected);
}

#[tokio::test]
async fn no_event_or_debug_output_shows_a_secret() {
    struct Printing(Http, Shared<String>);
    impl Policy for Printing {
        type Protocol = Http;
        type State = ();

        fn protocol(&self) -> &Http {
            &self.0
        }

        fn max_retries(&self, attempt: &Attempt<'_>) -> u32 {
            self.1.push(format!("{attempt:?}"));
            0
        }

        fn decide(&self, (): &mut (), _: &Attempt<'_>) -> Decision {
            unreachable!()
        }
    }
    let printed = Shared::new();
    let closed = Port::new();
    let url = closed.url().replace("//", "//user:secret@") + "secret?key=secret";
    let by_hook = printed.clone();
    let by_classifier = printed.clone();
    let policy = quick(exact())
        .budget_key(|head| String::from_utf8_lossy(head.header("x-key").unwrap()).into())
        .on_event(move |event| _ = by_hook.push(format!("{event:?}")))
        .classify(move |exchange: &Exchange| by_classifier.push(format!("{exchange:?}")) == 0)
        .inspect_body([503]);
    let request = || {
        Request::put(&url)
            .header("x-key", "secret")
            .body(ReplayBody::new(String::from("secret")))
            .unwrap()
    };
    let lines = logged("private", async {
        let server = script([status(503).header("set-cookie", "secret").text("secret")]);
        let call = retry(policy.clone(), &server).call(request());
        printed.push(format!("{call:?} {:?}", request().body()));
        call.await.unwrap();
        retry(Printing(Http::default(), printed.clone()), &server).call(request()).await.unwrap();

        let headers = [("x-key".parse().unwrap(), "secret".parse().unwrap())].into_iter().collect();
        let client =
            reqwest::Client::builder().no_proxy().default_headers(headers).build().unwrap();
        printed.push(format!(
            "{:?} {:?}",
            retry(policy.clone(), &client),
            RetryMiddleware::new(policy.clone())
        ));
        let client = ClientBuilder::new(client).with(RetryMiddleware::new(policy)).build();
        let error = client.get(&url).header("x-key", "secret").send().await.unwrap_err();
        assert!(error.to_string().contains("secret"), "the error itself does print its URL");
    })
    .await;
    assert!(lines.len() > 8 && printed.len() > 16);
    for output in lines.into_iter().chain(printed.take()) {
        assert!(!output.contains("secret"), "{output}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_hook_sees_the_request_and_the_error_and_hears_of_a_recovery() {
    let seen = Shared::new();
    let log = seen.clone();
    let policy = exact().on_event(move |event| {
        let error = event.error.map(|error| error.is::<io::Error>());
        log.push((
            event.request.unwrap().uri().path().to_owned(),
            error,
            event.attempt,
            event.action,
        ));
    });
    retry(policy, &script([reset(), status(503), status(200)])).oneshot(get()).await.unwrap();
    let expected = [
        ("/path".to_owned(), Some(true), 1, Action::Retry(ms(100))),
        ("/path".to_owned(), None, 2, Action::Retry(ms(200))),
        ("/path".to_owned(), None, 3, Action::Recover(ms(300))),
    ];
    assert_eq!(seen.take(), expected);
}

#[tokio::test(start_paused = true)]
async fn a_log_names_the_grpc_method_and_never_takes_a_password_for_a_host() {
    let lines = logged("naming", async {
        let server = script([crate::grpc::code(tonic::Code::Unavailable), status(200)]);
        let call = crate::grpc::call("/shop.Orders/Get");
        retry(crate::grpc::idempotent(), &server).oneshot(call).await.unwrap();
        for url in ["http://u:SECRET/x@h/", "http://u:12345/x@h/", "http://SECRET?x@h/"] {
            retry(exact(), &statuses([503])).oneshot(to(url, "POST", String::new())).await.unwrap();
        }
    });
    let expected = [
        r#"retrying attempt=1 cause=grpc_14 wait_ms=100.0 method="shop.Orders/Get" error="Unavailable""#,
        r#"recovered attempt=2 waited_ms=100.0 method="shop.Orders/Get""#,
        r#"giving up attempt=1 cause=http_503 reason=not_idempotent method="POST""#,
    ];
    let lines = lines.await;
    let messages: Vec<&str> =
        lines.iter().map(|line| line.split_once("tower_again: ").unwrap().1).collect();
    assert_eq!(messages, [0, 1, 2, 2, 2].map(|index| expected[index]));
}

#[tokio::test]
async fn a_service_configs_limit_on_messages_is_not_ignored_in_silence() {
    let json = r#"{ "methodConfig": [{ "name": [{}], "maxRequestMessageBytes": 1024 }] }"#;
    let lines =
        logged("loading", async { tower_again::grpc::ServiceConfig::from_json(json).unwrap() });
    assert!(lines.await.concat().contains("set max_encoding_message_size"));
}

#[tokio::test(start_paused = true)]
async fn a_permanent_error_is_an_event_only_after_a_retry_or_a_hedge() {
    let unknown = error(|| "unknown".into());
    let (policy, events) = watched(crate::pacing::held(exact()).await);
    retry(policy, &script([unknown.clone()])).oneshot(get()).await.unwrap_err();
    assert_eq!(events.map(|(.., action)| *action), [Action::Pace(secs(10))]);

    let (policy, events) = watched(exact().hedge_after(ms(5)));
    retry(policy, &script([unknown.after(secs(1))])).oneshot(get()).await.unwrap_err();
    let expected = [Action::Hedge, Action::GiveUp(StopReason::Permanent)];
    assert_eq!(events.map(|(.., action)| *action), expected);
}
