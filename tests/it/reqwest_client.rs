//! `RetryMiddleware`, and `RetryLayer` around a `reqwest::Client`.

use std::convert::Infallible;

use futures_util::{future::BoxFuture, stream};
use http::{Extensions, Method};
use reqwest::{Client, Request, Response, multipart, redirect};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Next};
use tower_again::{
    Action, Cause, RetryMiddleware, RetryPolicy, RetryReport, StopReason, Verdict,
    http::{AttemptNumber, Exchange, Http, Overrides, Reopen},
};

use crate::{
    inspect::{HALF, slow_down},
    support::*,
};

pub type Outcome<'a> = BoxFuture<'a, reqwest_middleware::Result<Response>>;

pub fn plain() -> reqwest::ClientBuilder {
    Client::builder().no_proxy().retry(reqwest::retry::never())
}

fn builder(policy: RetryPolicy<Http>) -> ClientBuilder {
    ClientBuilder::new(plain().build().unwrap()).with(RetryMiddleware::new(quick(policy)))
}

fn retrying(policy: RetryPolicy<Http>) -> ClientWithMiddleware {
    builder(policy).build()
}

pub fn report(response: &Response) -> Option<(u32, Option<StopReason>)> {
    response
        .extensions()
        .get::<RetryReport>()
        .map(|report| (report.attempts(), report.stop_reason()))
}

fn streamed() -> reqwest::Body {
    reqwest::Body::wrap_stream(stream::iter(["or", "der"].map(Ok::<_, Infallible>)))
}

#[tokio::test]
async fn byte_and_streamed_bodies_are_replayed_through_both_interfaces() {
    for body in [|| "order".into(), streamed] {
        let script = statuses([503, 200, 503, 200]);
        let url = serve(&script).url;
        let request = || Client::new().put(&url).header("x-id", "7").body(body()).build().unwrap();
        assert_eq!(report(&retrying(exact()).execute(request()).await.unwrap()), Some((2, None)));
        assert_eq!(
            report(
                &retry(quick(exact()), &plain().build().unwrap()).oneshot(request()).await.unwrap()
            ),
            Some((2, None))
        );
        assert_eq!(script.bodies(), ["order"; 4]);
        assert_eq!(script.header("x-id"), vec![Some("7".to_owned()); 4]);
    }
}

#[tokio::test]
async fn a_multipart_upload_is_sent_once_to_a_healthy_server_and_replayed_to_a_flaky_one() {
    let script = statuses([200, 503, 200]);
    let url = serve(&script).url;
    let form = || {
        multipart::Form::new()
            .text("name", "value")
            .part("file", multipart::Part::stream(streamed()))
    };
    let response = retrying(exact()).post(&url).multipart(form()).send().await.unwrap();
    assert_eq!((response.status().as_u16(), script.attempts()), (200, 1));
    retrying(exact()).put(&url).multipart(form()).send().await.unwrap();
    let bodies = script.bodies();
    assert!(
        bodies[1] == bodies[2]
            && bodies[2].len() == bodies[0].len()
            && bodies[2].ends_with(b"--\r\n")
    );
}

#[tokio::test]
async fn inner_middleware_see_the_same_request_on_each_attempt() {
    fn check<'a>(request: Request, extensions: &'a mut Extensions, next: Next<'a>) -> Outcome<'a> {
        assert_eq!(
            request.body().map(reqwest::Body::as_bytes),
            (request.method() == Method::PUT).then_some(Some(&b"order"[..]))
        );
        assert_eq!((request.timeout(), request.url().fragment()), (Some(&secs(30)), Some("part")));
        assert!(request.headers()["authorization"].is_sensitive());
        next.run(request, extensions)
    }
    let client = builder(exact()).with(check).build();
    let url = serve(&statuses([503, 200, 503, 200])).url + "#part";
    for request in [client.put(&url).body("order"), client.get(&url)] {
        assert_eq!(
            report(&request.bearer_auth("token").timeout(secs(30)).send().await.unwrap()),
            Some((2, None))
        );
    }
}

#[tokio::test]
async fn middleware_inside_and_outside_share_their_extensions() {
    #[derive(Clone)]
    struct Ticket;
    fn outer<'a>(request: Request, extensions: &'a mut Extensions, next: Next<'a>) -> Outcome<'a> {
        Box::pin(async move {
            extensions.insert(Ticket);
            let outcome = next.run(request, extensions).await;
            assert_eq!(extensions.get::<Vec<u32>>().unwrap(), &[1, 2, 3]);
            assert!(
                extensions.get::<AttemptNumber>().is_none() && extensions.get::<Ticket>().is_none()
            );
            outcome
        })
    }
    fn inner<'a>(request: Request, extensions: &'a mut Extensions, next: Next<'a>) -> Outcome<'a> {
        assert!(extensions.remove::<Ticket>().is_some());
        let attempt = extensions.get().map_or(1, |AttemptNumber(number)| *number);
        extensions.get_or_insert_default::<Vec<u32>>().push(attempt);
        next.run(request, extensions)
    }
    let client = ClientBuilder::new(plain().build().unwrap())
        .with(outer)
        .with(RetryMiddleware::new(quick(exact())))
        .with(inner)
        .build();
    assert_eq!(
        client.get(serve(&statuses([503, 503, 200])).url).send().await.unwrap().status(),
        200
    );
}

#[tokio::test]
async fn overrides_and_reopening_work_through_with_extension() {
    let client = retrying(exact().max_body_bytes(0));
    let url = serve(&statuses([503])).url;
    let (body, reopen) = Reopen::open(|| Ok(streamed())).unwrap();
    for (request, expected) in [
        (client.post(&url), (1, StopReason::NotIdempotent)),
        (
            client.post(&url).with_extension(Overrides::new().idempotent(true).max_retries(1)),
            (2, StopReason::Attempts),
        ),
        (client.get(&url).with_extension(Overrides::never_retry()), (1, StopReason::Attempts)),
        (client.put(&url).body(streamed()), (1, StopReason::BodyTooLarge)),
        (client.put(&url).body(body).with_extension(reopen), (4, StopReason::Attempts)),
    ] {
        assert_eq!(report(&request.send().await.unwrap()), Some((expected.0, Some(expected.1))));
    }
}

#[tokio::test]
async fn errors_are_classified_and_come_back_unchanged() {
    let slow = serve(&script([status(200).after(secs(60))]));
    let closed = Port::new();
    let (policy, events) = watched(exact().max_retries(1));
    let client = retrying(policy);
    let last = |cause| Some((2, cause, Action::GiveUp(StopReason::Attempts)));

    assert!(client.get(&slow.url).timeout(ms(30)).send().await.unwrap_err().is_timeout());
    assert_eq!(events.take().pop(), last(Cause::Timeout));
    assert!(client.get(closed.url()).send().await.unwrap_err().is_connect());
    assert_eq!(events.take().pop(), last(Cause::Connect));
    assert!(client.get(raw(&[""]).url).send().await.unwrap_err().is_request());
    assert_eq!(events.take().pop(), last(Cause::ConnectionLost));
    assert!(client.get("ftp://127.0.0.1/").send().await.unwrap_err().is_builder());
    assert!(
        client
            .get(serve(&script([status(302).header("location", "/")])).url)
            .send()
            .await
            .unwrap_err()
            .is_redirect()
    );
    assert_eq!(events.take(), []);
}

#[tokio::test]
async fn a_post_that_was_redirected_is_never_sent_again() {
    let closed = Port::new();
    let limited = serve(&statuses([429]));
    for target in [closed.url(), limited.url] {
        let script = script([status(303).header("location", &target)]);
        let url = serve(&script).url;
        let policy = exact().retry_any_method_on([429]);
        let _ = retrying(policy.clone()).post(&url).body("order").send().await;
        let request = Client::new().post(&url).body("order").build().unwrap();
        let _ = retry(quick(policy), &plain().build().unwrap()).oneshot(request).await;
        assert_eq!(script.attempts(), 2, "once through each interface");
    }
}

#[tokio::test]
async fn an_opted_in_status_from_the_requests_own_url_is_retried() {
    let url = serve(&statuses([429, 200])).url + "a b?q=1#fragment";
    let response =
        retrying(exact().retry_any_method_on([429])).post(url).body("order").send().await.unwrap();
    assert_eq!(report(&response), Some((2, None)));
}

#[tokio::test]
async fn a_failure_to_connect_is_proof_only_when_redirects_are_off() {
    let closed = Port::new();
    let hanging = tower::layer::layer_fn(|connector| {
        tower::util::MapFuture::new(connector, |_| {
            std::future::pending::<Result<_, tower::BoxError>>()
        })
    });
    for client in [plain(), plain().connector_layer(hanging).connect_timeout(ms(10))] {
        let client = client.redirect(redirect::Policy::none()).build().unwrap();
        for (policy, last) in [
            (exact(), (1, StopReason::NotIdempotent)),
            (exact().redirects_are_off(), (4, StopReason::Attempts)),
        ] {
            let (policy, events) = watched(quick(policy));
            ClientBuilder::new(client.clone())
                .with(RetryMiddleware::new(policy))
                .build()
                .post(closed.url())
                .send()
                .await
                .unwrap_err();
            assert_eq!(events.take().pop(), Some((last.0, Cause::Connect, Action::GiveUp(last.1))));
        }
    }
}

#[tokio::test]
async fn an_inner_middlewares_own_connect_error_is_transient_but_no_proof() {
    fn audit<'a>(request: Request, extensions: &'a mut Extensions, next: Next<'a>) -> Outcome<'a> {
        Box::pin(async move {
            next.run(request, extensions).await?;
            let closed = Port::new();
            plain()
                .build()?
                .get(closed.url())
                .send()
                .await
                .map_err(reqwest_middleware::Error::middleware)
        })
    }
    for (method, attempts) in [(Method::POST, 1), (Method::GET, 4)] {
        let script = statuses([200]);
        builder(exact().redirects_are_off())
            .with(audit)
            .build()
            .request(method, serve(&script).url)
            .send()
            .await
            .unwrap_err();
        assert_eq!(script.attempts(), attempts);
    }
}

#[tokio::test]
async fn an_inspected_response_keeps_its_url_address_length_and_bytes() {
    let server = serve(&script([status(200).text("slow down"), status(200).text("the rows")]));
    let client = ClientBuilder::new(plain().build().unwrap())
        .with(RetryMiddleware::new(quick(slow_down().0)))
        .build();
    let response = client.get(format!("{}rows?page=2", server.url)).send().await.unwrap();
    assert_eq!(response.url().as_str(), format!("{}rows?page=2", server.url));
    assert_eq!(format!("http://{}/", response.remote_addr().unwrap()), server.url);
    assert_eq!((report(&response), response.content_length()), (Some((2, None)), Some(8)));
    assert_eq!(response.text().await.unwrap(), "the rows");
}

#[tokio::test]
async fn an_inspected_response_keeps_its_errors() {
    let stalls = serve(&script([status(200)
        .body(|| axum::body::Body::from_stream(stream::pending::<Result<String, Infallible>>()))]));
    let client = ClientBuilder::new(plain().build().unwrap())
        .with(RetryMiddleware::new(slow_down().0))
        .build();
    assert!(
        client
            .get(&stalls.url)
            .timeout(ms(300))
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap_err()
            .is_timeout()
    );
    assert!(
        client.get(raw(&[HALF]).url).send().await.unwrap().text().await.unwrap_err().is_decode()
    );

    let policy = quick(exact()).read_whole_body(1024, secs(30));
    let request = Request::new(Method::GET, raw(&[HALF, RAW_OK]).url.parse().unwrap());
    assert_eq!(
        retry(policy, &plain().build().unwrap())
            .oneshot(request)
            .await
            .unwrap()
            .text()
            .await
            .unwrap(),
        "0123456789"
    );
}

#[tokio::test]
async fn a_discarded_response_does_not_keep_its_connection_for_the_wait() {
    let (sender, body) = channel();
    let body = std::sync::Mutex::new(Some(body));
    sender.send(data("page")).unwrap();
    let server = serve(&script([
        status(503).body(move || body.lock().unwrap().take().unwrap()),
        status(200),
    ]));
    let (policy, events) = watched(exact().backoff(|_| secs(5)));
    let client =
        ClientBuilder::new(plain().build().unwrap()).with(RetryMiddleware::new(policy)).build();
    tokio::spawn(client.get(&server.url).send());
    sender.closed().await;
    assert_eq!(events.len(), 1, "a page that never ends is dropped during the wait");
}

#[tokio::test]
async fn an_error_of_another_url_is_no_proof_even_if_a_middleware_passes_it_on_as_it_is() {
    fn audit<'a>(request: Request, extensions: &'a mut Extensions, next: Next<'a>) -> Outcome<'a> {
        Box::pin(async move {
            next.run(request, extensions).await?;
            let closed = Port::new();
            Ok(plain().build()?.get(closed.url()).send().await?)
        })
    }
    let script = statuses([200]);
    let client = builder(exact().redirects_are_off()).with(audit).build();
    client.post(serve(&script).url).body("order").send().await.unwrap_err();
    assert_eq!(script.attempts(), 1);
}

#[tokio::test]
async fn a_classifiers_word_holds_for_a_200_whose_url_a_middleware_has_signed() {
    fn sign<'a>(
        mut request: Request,
        extensions: &'a mut Extensions,
        next: Next<'a>,
    ) -> Outcome<'a> {
        request.url_mut().set_query(Some("signature=1"));
        next.run(request, extensions)
    }
    let policy = quick(exact()).classify(|_: &Exchange| Verdict::RetryAnyMethod);
    let client = RetryMiddleware::client(plain(), policy).with(sign).build().unwrap();
    let response = client.post(serve(&statuses([200])).url).send().await.unwrap();
    assert_eq!(report(&response), Some((4, Some(StopReason::Attempts))));
}

#[tokio::test]
async fn an_upstreams_own_status_counts_for_any_method_but_not_one_after_a_redirect() {
    let elsewhere = serve(&statuses([429])).url;
    for (reply, attempts) in [(status(429), 4), (status(307).header("location", &elsewhere), 1)] {
        let upstream = script([reply]);
        let policy = exact().retry_any_method_on([429]).upstreams([serve(&upstream).url]).unwrap();
        retrying(policy).post("http://shop.example/").send().await.unwrap();
        assert_eq!(upstream.attempts(), attempts);
    }
}
