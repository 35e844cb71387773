//! Failover between replicas.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use axum::body::Body;
use futures_util::future::join_all;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{Instant, sleep},
};
use tower::{BoxError, service_fn, timeout::Timeout, util::BoxCloneSyncService};
use tower_again::{Action, RetryConfig, RetryMiddleware, RetryPolicy, StopReason, http::Http};

use crate::{reqwest_client::plain, support::*};

type Replicas = BoxCloneSyncService<Request<String>, Response<String>, BoxError>;

#[derive(Clone, Copy)]
enum State {
    Up,
    Dead,
    Failing,
    Hanging,
}

fn three() -> RetryPolicy<Http> {
    exact().one_request_per_attempt().upstreams(["http://a", "http://b", "http://c"]).unwrap()
}

/// Replicas whose `state` depends on their name, the path and the time. It logs who is tried.
fn replicas(
    state: impl Fn(&str, &str, Duration) -> State + Send + Sync + 'static,
) -> (Timeout<Replicas>, Shared<String>) {
    let state = Arc::new(state);
    let tried = Shared::new();
    let start = Instant::now();
    let log = tried.clone();
    let service = service_fn(move |request: Request<String>| {
        let name = request.uri().host().unwrap().to_owned();
        let state = state(&name, request.uri().path(), start.elapsed());
        log.push(name);
        async move {
            let refused = io::Error::from(io::ErrorKind::ConnectionRefused);
            sleep(if matches!(state, State::Hanging) { secs(3600) } else { ms(2) }).await;
            let status = match state {
                State::Dead => return Err(tonic::ConnectError(refused.into()).into()),
                State::Failing => 503,
                State::Up | State::Hanging => 200,
            };
            Ok(Response::builder().status(status).body(String::new())?)
        }
    });
    (Timeout::new(BoxCloneSyncService::new(service), secs(1)), tried)
}

/// Starts a call every 10 ms, and counts those that fail.
async fn failures(
    policy: &RetryPolicy<Http>,
    replicas: &Timeout<Replicas>,
    calls: u64,
    request: fn(u64) -> Request<String>,
) -> usize {
    let call = async |index| {
        sleep(ms(10 * index)).await;
        retry(policy.clone(), replicas).oneshot(request(index)).await
    };
    let outcomes = join_all((0..calls).map(call)).await;
    outcomes.iter().filter(|outcome| !outcome.as_ref().is_ok_and(|ok| ok.status() == 200)).count()
}

fn shares(tried: &Shared<String>) -> [usize; 3] {
    let mut counts = HashMap::<String, usize>::new();
    tried.take().into_iter().for_each(|name| *counts.entry(name).or_default() += 1);
    ["a", "b", "c"].map(|name| counts.get(name).copied().unwrap_or(0))
}

#[tokio::test(start_paused = true)]
async fn with_one_of_three_down_no_call_fails_and_it_gets_few_attempts() {
    let mixed = |index: u64| if index.is_multiple_of(2) { get() } else { post() };
    let gets = |_| get();
    for (down, request, most) in [
        (State::Dead, mixed as fn(u64) -> _, 19),
        (State::Failing, gets, 19),
        (State::Hanging, gets, 60),
    ] {
        let (replicas, tried) =
            replicas(move |name, _, _| if name == "b" { down } else { State::Up });
        assert_eq!(failures(&three(), &replicas, 2000, request).await, 0);
        let [a, b, c] = shares(&tried);
        assert!(b <= most && a.abs_diff(c) < 60, "{a} {b} {c}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_rolling_restart_loses_no_call_and_each_replica_is_taken_back() {
    let (replicas, tried) = replicas(|name, _, now| match (name, now.as_secs()) {
        ("a", 1..3) | ("b", 3..5) | ("c", 5..7) => State::Dead,
        _ => State::Up,
    });
    let changes = Shared::new();
    let log = changes.clone();
    let policy = three().on_event(move |event| {
        if matches!(event.action, Action::Eject | Action::Readmit) {
            log.push(format!("{} {:?}", event.host, event.action));
        }
    });
    assert_eq!(failures(&policy, &replicas, 2000, |_| get()).await, 0);
    let mut changes = changes.take();
    changes.sort();
    assert_eq!(changes, ["a Eject", "a Readmit", "b Eject", "b Readmit", "c Eject", "c Readmit"]);
    tried.take();
    failures(&policy, &replicas, 30, |_| get()).await;
    assert_eq!(shares(&tried), [10; 3]);
}

#[tokio::test(start_paused = true)]
async fn one_failing_route_ejects_nobody() {
    let (replicas, _) =
        replicas(|_, path, _| if path == "/bad" { State::Failing } else { State::Up });
    let (policy, events) = watched(three());
    let request = |index| to(if index % 2 == 0 { "/bad" } else { "/good" }, "GET", String::new());
    assert_eq!(failures(&policy, &replicas, 1000, request).await, 500);
    assert!(!events.map(|(.., action)| *action).contains(&Action::Eject));
}

#[tokio::test(start_paused = true)]
async fn if_all_are_failing_all_are_tried() {
    let (replicas, tried) =
        replicas(|name, _, now| if name == "c" && now > secs(5) { State::Up } else { State::Dead });
    let policy = three().without_budget();
    assert_eq!(failures(&policy, &replicas, 400, |_| get()).await, 400);
    assert!(shares(&tried).iter().all(|attempts| *attempts >= 400));
    sleep(secs(1)).await;
    assert_eq!(failures(&policy, &replicas, 100, |_| get()).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_retry_goes_elsewhere_at_once_unless_asked_to_wait_or_all_were_tried() {
    let hosts = |server: &Script| server.seen.map(|seen| seen.head.uri.to_string());
    let server = statuses([503]);
    retry(three(), &server).oneshot(to("/p?q", "GET", String::new())).await.unwrap();
    assert_eq!(hosts(&server), ["http://a/p?q", "http://b/p?q", "http://c/p?q", "http://a/p?q"]);
    assert_eq!(server.gaps(), [0, 0, 400]);

    let server = script([status(503).header("retry-after", "1"), status(200)]);
    retry(three(), &server).oneshot(get()).await.unwrap();
    assert_eq!(server.gaps(), [1100]);

    let response = retry(three(), &statuses([503])).oneshot(post()).await.unwrap();
    assert_eq!(report(&response), (1, Some(StopReason::NotIdempotent)));

    let server = script([status(200).after(secs(1)), status(200)]);
    retry(three().hedge_after(ms(5)), &server).oneshot(get()).await.unwrap();
    assert_eq!(hosts(&server), ["http://a/path", "http://b/path"]);
}

#[tokio::test]
async fn hyper_and_reqwest_move_a_streamed_post_on_from_a_dead_upstream() {
    for keeps_host in [false, true] {
        let dead = Port::new();
        let script = statuses([200]);
        let live = serve(&script).url;
        let policy = || {
            let policy = exact().upstreams([dead.url(), live.clone()]).unwrap();
            if keeps_host { policy.keep_host() } else { policy }
        };
        let request = Request::post("/orders?new").header("host", "shop.example");
        let request = request.body(chunks(["or", "der"])).unwrap();
        let response = retry(policy(), &client(false)).oneshot(request).await.unwrap();
        assert_eq!(report(&response), (2, None));

        let client = RetryMiddleware::client(plain(), policy()).build().unwrap();
        client.post("http://shop.example/orders?new").body("order").send().await.unwrap();

        let host = if keeps_host { "shop.example" } else { &live[7..live.len() - 1] };
        assert_eq!(script.header("host"), vec![Some(host.to_owned()); 2]);
        assert_eq!(script.seen.map(|seen| seen.head.uri.to_string()), ["/orders?new"; 2]);
        assert_eq!(script.bodies(), ["order"; 2]);
    }
}

#[tokio::test]
async fn an_upgrade_passes_through() {
    let echo = Port::new().accept(async |stream| {
        let switch = hyper::service::service_fn(async |request: Request<Incoming>| {
            tokio::spawn(async {
                let mut io = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
                let byte = io.read_u8().await.unwrap();
                io.write_u8(byte + 1).await.unwrap();
            });
            Response::builder().status(101).header("upgrade", "websocket").body(Body::empty())
        });
        let server = hyper::server::conn::http1::Builder::new();
        server.serve_connection(TokioIo::new(stream), switch).with_upgrades().await
    });
    let dead = Port::new();
    let policy = exact().upstreams([dead.url(), echo.url]).unwrap().hedged().resume_downloads();
    let request = Request::get("/").header("connection", "upgrade").header("upgrade", "websocket");
    let request = request.body(Body::empty()).unwrap();
    let response = retry(policy, &client(false)).oneshot(request).await.unwrap();
    let mut io = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
    io.write_u8(41).await.unwrap();
    assert_eq!(io.read_u8().await.unwrap(), 42);
}

#[tokio::test(start_paused = true)]
async fn the_list_can_be_replaced_and_a_config_replaces_only_one_set_in_code() {
    let first_host = async |policy: RetryPolicy<Http>| {
        let server = statuses([200]);
        retry(policy, &server).oneshot(get()).await.unwrap();
        server.seen.take()[0].head.uri.host().unwrap().to_owned()
    };
    let policy = three();
    policy.upstream_list().unwrap().replace(["https://d:8443/"]).unwrap();
    policy.upstream_list().unwrap().replace(["e"]).unwrap_err();
    assert_eq!(first_host(policy).await, "d");

    let config: RetryConfig = toml::from_str("upstreams = [' HTTP://f ']").unwrap();
    assert_eq!(first_host(three().configure(&config)).await, "f");
    assert_eq!(first_host(exact().configure(&config)).await, "server");
}

#[test]
fn a_bad_list_is_an_error_that_names_the_entry() {
    let error = |urls: &[&str]| exact().upstreams(urls).unwrap_err().to_string();
    assert_eq!(error(&[]), "invalid upstreams: must have at least one entry");
    for bad in [
        "b:80",
        "",
        "ftp://b",
        "http://b/v1",
        "http://b:port",
        "http://b?secret",
        "http://u:secret@b",
    ] {
        let error = error(&["http://a", bad]);
        assert!(error.starts_with("invalid upstreams[1]: must be like"), "{error}");
        assert!(!error.contains("secret"), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn dead_upstreams_take_neither_every_retry_nor_a_call_that_has_none() {
    let policy = three().upstreams(["http://a", "http://b", "http://c", "http://d"]).unwrap();
    let (replicas, tried) = replicas(|name, path, _| match (name, path) {
        ("a", "/bad") => State::Failing,
        ("a", _) => State::Up,
        _ => State::Dead,
    });
    assert_eq!(failures(&policy, &replicas, 10, |_| get()).await, 0);
    tried.take();
    failures(&policy, &replicas, 1, |_| to("/bad", "GET", String::new())).await;
    assert_eq!(
        tried.take().iter().map(|name| name == "a").collect::<Vec<_>>(),
        [true, false, true, false]
    );

    let once = |_| with(get(), tower_again::http::Overrides::never_retry());
    assert_eq!(failures(&policy, &replicas, 500, once).await, 0);
}
