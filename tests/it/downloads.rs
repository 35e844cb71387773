//! Resumed downloads: exactly the bytes of one version, or an error.

use std::{convert::Infallible, io, sync::Arc};

use axum::{Router, body::Body, error_handling::HandleErrorLayer};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Request, Response, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use proptest::{collection::vec, option, prelude::*, sample::select};
use tokio::time::{Instant, sleep, timeout};
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn, util::BoxCloneSyncService};
use tower_again::{
    Action, Cause, RetryConfig, RetryLayer, RetryMiddleware, RetryPolicy, StopReason,
    http::{AttemptNumber, Http, Resume, Unread},
};

use crate::{
    properties::{on_a_paused_clock, seeded},
    reqwest_client::plain,
    support::*,
};

/// What a server's responses say of their version and length.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    StrongTag,
    OldDate,
    /// A `Last-Modified` of this very second, which stays the same when the file changes.
    FreshDate,
    /// It stays the same too.
    WeakTag,
    LengthOnly,
    TagOnly,
}

/// What a server makes of `Range` and `If-Range`.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Ranges {
    Honest,
    Ignored,
    IgnoresIfRange,
    StartsEarly,
    StartsLate,
    WrongTotal,
    Encoded,
    Unsatisfiable,
    Unavailable,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Break {
    Error,
    Stall,
    CleanEnd,
}

#[derive(Clone, Copy, Debug)]
struct Turn {
    version: u8,
    ranges: Ranges,
    /// After how many bytes the body breaks, and how.
    cut: Option<(usize, Break)>,
}

const WHOLE: Turn = Turn { version: 0, ranges: Ranges::Honest, cut: None };

fn cut(after: usize) -> Turn {
    Turn { cut: Some((after, Break::Error)), ..WHOLE }
}

/// Versions differ in every byte.
fn file(version: u8, size: usize) -> Bytes {
    (0..size).map(|index| ((index % 251) as u8).wrapping_add(version)).collect()
}

fn respond(kind: Kind, file: &Bytes, turn: Turn, request: &HeaderMap) -> Response<Body> {
    let tag = format!("\"{}\"", turn.version);
    let date = format!("Fri, 15 Jan 2027 07:00:0{} GMT", turn.version);
    let (name, validator) = match kind {
        Kind::StrongTag | Kind::TagOnly => ("etag", &*tag),
        Kind::OldDate => ("last-modified", &*date),
        Kind::FreshDate => ("last-modified", "Fri, 15 Jan 2027 08:00:00 GMT"),
        Kind::WeakTag => ("etag", "W/\"0\""),
        Kind::LengthOnly => ("server", "plain"),
    };
    let mut head = Response::builder().header(name, validator);
    head = head.header("date", "Fri, 15 Jan 2027 08:00:00 GMT");
    let is_current = request.get("if-range").is_none_or(|asked| asked == validator);
    let range =
        request.get("range").filter(|_| is_current || turn.ranges == Ranges::IgnoresIfRange);
    let mut part = 0..file.len();
    if let Some(range) = range.filter(|_| turn.ranges != Ranges::Ignored) {
        let (first, last) = range.to_str().unwrap()[6..].split_once('-').unwrap();
        part = first.parse().unwrap()..last.parse().map_or(file.len(), |last: usize| last + 1);
        match turn.ranges {
            Ranges::StartsEarly => part.start /= 2,
            Ranges::StartsLate => part.start = (part.start + 1).min(part.end - 1),
            Ranges::Encoded => head = head.header("content-encoding", "gzip"),
            _ => {}
        }
        let total = file.len() + usize::from(turn.ranges == Ranges::WrongTotal);
        let range = format!("bytes {}-{}/{total}", part.start, part.end - 1);
        head = head.status(206).header("content-range", range);
    }
    match turn.ranges {
        Ranges::Unsatisfiable => return head.status(416).body("no".into()).unwrap(),
        Ranges::Unavailable => return Response::builder().status(503).body("no".into()).unwrap(),
        _ if kind != Kind::TagOnly => head = head.header("content-length", part.len()),
        _ => {}
    }
    let mut bytes = file.slice(part);
    if turn.ranges == Ranges::Encoded && range.is_some() {
        bytes = vec![0xff; bytes.len()].into();
    }
    let cut = turn.cut.filter(|(after, _)| *after < bytes.len());
    bytes.truncate(cut.map_or(usize::MAX, |(after, _)| after));
    let step = (file.len() / 20).max(1);
    let frames = std::iter::from_fn(move || {
        (!bytes.is_empty()).then(|| data(bytes.split_to(step.min(bytes.len()))))
    });
    let end = stream::once(async move {
        // A real server has to send what it has before the break.
        sleep(ms(5)).await;
        match cut.map(|(_, how)| how) {
            None => Some(trailers()),
            Some(Break::CleanEnd) if kind != Kind::TagOnly => None,
            Some(Break::Stall) => std::future::pending().await,
            Some(_) => Some(Err(io::Error::other(format!("cut of {cut:?}")).into())),
        }
    });
    let frames = stream::iter(frames).chain(end.filter_map(std::future::ready));
    head.body(Body::new(StreamBody::new(frames))).unwrap()
}

type Origin<B> = BoxCloneSyncService<Request<B>, Response<Body>, Infallible>;

/// The last turn repeats. The log has each request's headers.
fn origin<B: 'static>(kind: Kind, size: usize, turns: &[Turn]) -> (Origin<B>, Shared<HeaderMap>) {
    let (turns, requests): (Arc<[Turn]>, _) = (turns.into(), Shared::new());
    let log = requests.clone();
    let first = file(0, size);
    let service = service_fn(move |request: Request<B>| {
        let turn = turns[log.push(request.headers().clone()).min(turns.len()) - 1];
        let file = if turn.version == 0 { first.clone() } else { file(turn.version, size) };
        std::future::ready(Ok(respond(kind, &file, turn, request.headers())))
    });
    (BoxCloneSyncService::new(service), requests)
}

fn ranges(requests: &Shared<HeaderMap>) -> Vec<String> {
    requests.map(|headers| headers.get("range").map_or("", |range| range.to_str().unwrap()).into())
}

fn resuming() -> RetryPolicy<Http<Unread, Resume>> {
    exact().resume_downloads()
}

/// The bytes that the caller gets, and the error that ends them.
async fn read(
    mut body: impl http_body::Body<Data = Bytes, Error = BoxError> + Unpin,
) -> (Vec<u8>, Option<String>) {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        match frame {
            Ok(frame) => bytes.extend(frame.into_data().unwrap_or_default()),
            Err(error) => return (bytes, Some(error.to_string())),
        }
    }
    (bytes, None)
}

async fn download(
    policy: RetryPolicy<Http<Unread, Resume>>,
    origin: &Origin<String>,
) -> (Vec<u8>, Option<String>) {
    read(retry(policy, origin).oneshot(get()).await.unwrap().into_body()).await
}

#[tokio::test]
async fn a_cut_file_arrives_whole_in_two_requests_through_every_interface() {
    const SIZE: usize = 12 << 20;
    let policy = || quick(resuming());
    let start = || {
        let (origin, requests) = origin(Kind::StrongTag, SIZE, &[cut(10 << 20), WHOLE]);
        (Port::new().serve(origin).url, requests)
    };
    let expected = file(0, SIZE);
    let check = |bytes: Bytes, requests: Shared<HeaderMap>| {
        assert!(bytes == expected);
        assert_eq!(requests.map(|headers| headers.contains_key("if-range")), [false, true]);
    };
    for http2 in [false, true] {
        let (url, requests) = start();
        let response = retry(policy(), &client(http2)).oneshot(to(&url, "GET", String::new()));
        check(response.await.unwrap().collect().await.unwrap().to_bytes(), requests);
    }

    let (url, requests) = start();
    let client_of_reqwest = plain().build().unwrap();
    let request = client_of_reqwest.get(&url).build().unwrap();
    let response = retry(policy(), &client_of_reqwest).oneshot(request).await.unwrap();
    check(response.bytes().await.unwrap(), requests);

    let (url, requests) = start();
    let middleware = RetryMiddleware::client(plain(), policy()).build().unwrap();
    let response = middleware.get(&url).send().await.unwrap();
    assert_eq!((response.url().as_str(), response.content_length()), (&*url, Some(SIZE as u64)));
    assert!(response.remote_addr().is_some());
    check(response.bytes().await.unwrap(), requests);

    let (url, requests) = start();
    let gateway = ServiceBuilder::new()
        .layer(HandleErrorLayer::new(async |_| StatusCode::BAD_GATEWAY))
        .layer(RetryLayer::new(policy().upstreams([url]).unwrap()))
        .service(client::<Body>(false));
    let proxy = Port::new().serve(Router::new().fallback_service(gateway));
    check(client_of_reqwest.get(proxy.url).send().await.unwrap().bytes().await.unwrap(), requests);
}

#[tokio::test(start_paused = true)]
async fn only_a_strong_validator_with_a_length_asks_for_a_range() {
    for (kind, range) in [
        (Kind::StrongTag, "bytes=60-"),
        (Kind::OldDate, "bytes=60-"),
        (Kind::FreshDate, ""),
        (Kind::WeakTag, ""),
        (Kind::LengthOnly, ""),
        (Kind::TagOnly, ""),
    ] {
        let (same, requests) = origin(kind, 100, &[cut(60), WHOLE]);
        assert_eq!(download(resuming(), &same).await, (file(0, 100).into(), None));
        assert_eq!(ranges(&requests), ["", range]);

        let (changed, _) = origin(kind, 100, &[cut(60), Turn { version: 1, ..WHOLE }]);
        let (policy, events) = watched(resuming());
        let (bytes, error) = download(policy, &changed).await;
        assert_eq!(
            (bytes, error.unwrap()),
            (file(0, 60).into(), "cut of Some((60, Error))".into())
        );
        assert_eq!(events.take().pop().unwrap().2, Action::GiveUp(StopReason::ResourceChanged));
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_mishandles_ranges_still_gives_the_file() {
    use Ranges::*;
    for ranges in [Ignored, StartsEarly, StartsLate, WrongTotal, Encoded] {
        let (origin, _) = origin(Kind::StrongTag, 100, &[cut(60), Turn { ranges, ..WHOLE }]);
        assert_eq!(download(resuming(), &origin).await, (file(0, 100).into(), None), "{ranges:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn progress_restarts_the_count_and_a_download_that_gets_nowhere_ends() {
    let (policy, events) = watched(resuming());
    let (drops, requests) = origin(Kind::StrongTag, 1000, &[cut(10)]);
    assert_eq!(download(policy, &drops).await, (file(0, 1000).into(), None));
    assert_eq!(requests.len(), 100);
    assert_eq!(
        events.map(|event| (event.1, event.2)),
        [(Cause::BodyCutOff, Action::Resume(ms(100))); 99]
    );

    let unavailable = Turn { ranges: Ranges::Unavailable, ..WHOLE };
    for (kind, next) in
        [(Kind::StrongTag, cut(0)), (Kind::StrongTag, unavailable), (Kind::WeakTag, cut(50))]
    {
        let (stuck, requests) = origin(kind, 100, &[cut(60), next]);
        let (bytes, error) = download(resuming(), &stuck).await;
        assert_eq!((bytes.len(), error.unwrap()), (60, "cut of Some((60, Error))".into()));
        assert_eq!(requests.len(), 4);
    }
}

#[tokio::test(start_paused = true)]
async fn what_is_read_again_is_bounded() {
    let turns: Vec<Turn> = (0..1000).map(|extra| cut((4 << 20) + extra)).collect();
    let (policy, events) = watched(resuming());
    let (origin, requests) = origin(Kind::WeakTag, 5 << 20, &turns);
    assert!(download(policy, &origin).await.1.is_some());
    assert_eq!(events.take().pop().unwrap().2, Action::GiveUp(StopReason::RereadLimit));
    assert_eq!(requests.len(), 34);
}

#[tokio::test(start_paused = true)]
async fn a_server_that_ignores_a_far_range_is_not_read_up_to_it() {
    let broken = |code| {
        status(code).header("etag", "\"1\"").body(|| frames([data("ab"), Err("lost".into())]))
    };
    let part = broken(206).header("content-length", "10");
    let server = script([
        part.header("content-range", "bytes 99999999990-99999999999/100000000000"),
        broken(200).header("content-length", "100000000000"),
    ]);
    let (policy, events) = watched(resuming());
    let response = retry(policy, &server).oneshot(get()).await.unwrap();
    assert_eq!(read(response.into_body()).await, ("ab".into(), Some("lost".into())));
    assert_eq!(events.take()[1].2, Action::GiveUp(StopReason::RereadLimit));
}

#[tokio::test(start_paused = true)]
async fn a_stall_is_a_break_and_a_slow_consumer_is_not() {
    let config: RetryConfig = toml::from_str("stall_timeout = '2s'").unwrap();
    let stalls = Turn { cut: Some((60, Break::Stall)), ..WHOLE };
    for (policy, seconds) in [
        (resuming(), 30),
        (resuming().stall_timeout(secs(5)), 5),
        (resuming().configure(&config), 2),
    ] {
        let (origin, _) = origin(Kind::StrongTag, 100, &[stalls, WHOLE]);
        let start = Instant::now();
        assert_eq!(download(policy, &origin).await, (file(0, 100).into(), None));
        assert_eq!(start.elapsed().as_secs(), seconds);
    }
    let (origin, requests) = origin(Kind::StrongTag, 100, &[WHOLE]);
    let mut body = retry(resuming(), &origin).oneshot(get()).await.unwrap().into_body();
    while body.frame().await.is_some() {
        sleep(secs(100)).await;
    }
    assert_eq!(requests.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_request_with_its_own_range_resumes_within_it_and_keeps_its_trailers() {
    let (origin, requests) = origin(Kind::StrongTag, 100, &[cut(20), WHOLE]);
    let signed = origin.map_request(|mut request: Request<String>| {
        let is_retry = request.extensions().get::<AttemptNumber>().is_some();
        request.headers_mut().append("signature", u16::from(is_retry).into());
        request
    });
    let request = Request::get("/").header("range", "bytes=10-79").body(String::new()).unwrap();
    let response = retry(resuming(), &signed).oneshot(request).await.unwrap();
    let body = response.collect().await.unwrap();
    assert_eq!(body.trailers().unwrap()["checksum"], "42");
    assert_eq!(body.to_bytes(), file(0, 100)[10..80]);
    assert_eq!(ranges(&requests), ["bytes=10-79", "bytes=30-79"]);
    assert_eq!(requests.map(|headers| headers["signature"].clone()), ["0", "1"]);
}

#[tokio::test(start_paused = true)]
async fn what_may_be_a_live_stream_or_is_no_download_is_passed_through() {
    let broken = |code| status(code).body(|| frames([data("half"), Err("lost".into())]));
    let tagged = |code| broken(code).header("etag", "\"1\"").header("content-length", "8");
    let off: RetryConfig = toml::from_str("resume_downloads = false").unwrap();
    for (policy, method, reply) in [
        (resuming(), "GET", broken(200)),
        (resuming(), "GET", tagged(200).header("content-type", "Text/Event-Stream; charset=utf-8")),
        (resuming(), "GET", tagged(206).header("content-type", "multipart/byteranges; boundary=x")),
        (resuming(), "GET", tagged(404)),
        (resuming(), "PUT", tagged(200)),
        (resuming().configure(&off), "GET", tagged(200)),
    ] {
        let server = script([reply]);
        let response =
            retry(policy, &server).oneshot(request(method, String::new())).await.unwrap();
        assert_eq!(read(response.into_body()).await, ("half".into(), Some("lost".into())));
        assert_eq!(server.attempts(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn dropping_the_body_stops_everything() {
    let (origin, requests) = origin(Kind::StrongTag, 100, &[cut(60), WHOLE]);
    timeout(ms(50), download(resuming(), &origin)).await.unwrap_err();
    sleep(secs(60)).await;
    let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    assert_eq!((requests.len(), tasks), (1, 0));
}

#[tokio::test]
async fn reqwest_gets_the_rest_from_another_upstream() {
    let (origin, requests) = origin(Kind::StrongTag, 100, &[cut(60), WHOLE]);
    let replicas = [Port::new().serve(origin.clone()).url, Port::new().serve(origin).url];
    let client = RetryMiddleware::client(plain(), resuming().upstreams(replicas).unwrap());
    let response = client.build().unwrap().get("http://files.example/").send().await.unwrap();
    assert_eq!(response.bytes().await.unwrap(), file(0, 100));
    assert_eq!(ranges(&requests), ["", "bytes=60-"]);
    let hosts = requests.map(|headers| headers["host"].clone());
    assert_ne!(hosts[0], hosts[1]);
}

fn first_half(etag: &str) -> Reply {
    let head = status(200).header("etag", etag).header("content-length", "8");
    head.body(|| frames([data("half"), Err("lost".into())]))
}

/// How a download ends after these replies, and its events.
async fn ending(replies: Vec<Reply>) -> (String, Vec<Action>) {
    let actions = Shared::new();
    let log = actions.clone();
    let policy = resuming().on_event(move |event| _ = log.push(event.action));
    let response = retry(policy, &script(replies)).oneshot(get()).await.unwrap();
    let (bytes, error) = read(response.into_body()).await;
    (String::from_utf8(bytes).unwrap() + &error.unwrap_or_default(), actions.take())
}

#[tokio::test(start_paused = true)]
async fn a_head_that_does_not_fit_is_never_joined_on() {
    let whole = |etag| status(200).header("etag", etag).header("content-length", "8");
    let part = |etag, range| {
        let head = status(206).header("etag", etag).header("content-range", range);
        head.header("content-length", "4").text("time")
    };
    let resume = Action::Resume(ms(100));
    let changed = Action::GiveUp(StopReason::ResourceChanged);
    for (etag, later, text, actions) in [
        ("\"1\"", part("\"1\"", "bytes 4-7/8"), "halftime", &[resume][..]),
        ("\"1\"", part("\"2\"", "bytes 4-7/8"), "halflost", &[resume, changed]),
        ("\"1\"", status(404), "halflost", &[resume, changed]),
        (
            "\"1\"",
            part("\"1\"", "bytes 9-4/8"),
            "halflost",
            &[resume, Action::Resume(ms(200)), changed],
        ),
        // The bytes that have been delivered are the same.
        ("W/\"1\"", whole("W/\"2\"").text("halfway!"), "halflost", &[resume, changed]),
    ] {
        assert_eq!(ending(vec![first_half(etag), later]).await, (text.into(), actions.into()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_resume_obeys_hints_and_gives_up_once() {
    let busy = status(503).header("retry-after", "2");
    let (text, actions) = ending(vec![first_half("\"1\""), busy]).await;
    let resumes = [100, 2200, 2400].map(|millis| Action::Resume(ms(millis)));
    assert_eq!(text, "halflost");
    assert_eq!(actions, [&resumes[..], &[Action::GiveUp(StopReason::Attempts)]].concat());
}

#[tokio::test(start_paused = true)]
async fn after_progress_the_policy_sees_a_first_failure_again() {
    let numbers = Shared::new();
    let log = numbers.clone();
    let policy = resuming().choose_wait(move |attempt, wait| {
        log.push(attempt.number);
        wait
    });
    let (origin, _) = origin(Kind::StrongTag, 100, &[cut(10), cut(0), cut(10), WHOLE]);
    download(policy, &origin).await;
    assert_eq!(numbers.take(), [1, 2, 1]);
}

#[test]
fn a_stall_timeout_of_zero_is_a_mistake() {
    let message = panic_message(|| _ = resuming().stall_timeout(secs(0)));
    assert_eq!(message, "invalid stall_timeout: must be above 0s");
}

fn turn() -> impl Strategy<Value = Turn> {
    use Ranges::*;
    let lies = [
        Ignored,
        IgnoresIfRange,
        StartsEarly,
        StartsLate,
        WrongTotal,
        Encoded,
        Unsatisfiable,
        Unavailable,
    ];
    let how = select(&[Break::Error, Break::Stall, Break::CleanEnd][..]);
    (
        prop_oneof![6 => Just(0), 1 => 0..3_u8],
        prop_oneof![Just(Honest), select(lies.to_vec())],
        option::weighted(0.7, (0..100_usize, how)),
    )
        .prop_map(|(version, ranges, cut)| Turn { version, ranges, cut })
}

proptest! {
    #![proptest_config(seeded(4000))]

    #[test]
    fn the_caller_gets_one_version_or_an_error(
        kind in select(&[Kind::StrongTag, Kind::StrongTag, Kind::OldDate, Kind::FreshDate, Kind::WeakTag, Kind::LengthOnly, Kind::TagOnly][..]),
        first in 1..100_usize,
        later in vec(turn(), 1..8),
        own_range in option::weighted(0.3, (0..50_usize, 50..100_usize)),
    ) {
        on_a_paused_clock(async {
            let (origin, _) = origin(kind, 100, &[&[cut(first)], &*later].concat());
            let mut request = get();
            let mut expected = file(0, 100);
            if let Some((first, last)) = own_range {
                request.headers_mut().insert("range", format!("bytes={first}-{last}").parse().unwrap());
                expected = expected.slice(first..=last);
            }
            let response = retry(resuming(), &origin).oneshot(request).await.unwrap();
            let (bytes, error) = timeout(secs(86_400), read(response.into_body())).await.unwrap();
            assert!(expected.starts_with(&bytes) && (error.is_some() || bytes == expected));
            let is_mendable = |turn: &Turn| turn.version == 0 && turn.ranges == Ranges::Honest && turn.cut.is_none();
            assert!(error.is_none() || !is_mendable(&later[0]));
        });
    }
}
