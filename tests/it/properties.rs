//! Seeded property tests.

use std::{
    convert::Infallible,
    io,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use axum::body::Body;
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, Uri, Version, uri};
use http_body::Body as _;
use http_body_util::{BodyExt, StreamBody};
use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};
use tokio::time::{Instant, sleep, timeout};
use tower::{BoxError, Service};
use tower_again::{Action, RetryPolicy, RetryReport, backoff};

use crate::support::*;

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(2027), failure_persistence: None, ..Config::default() }
}

pub fn on_a_paused_clock(test: impl Future<Output = ()>) {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(test);
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Ok,
    Unavailable,
    /// The 429 that the policy takes as the server's word that it did nothing.
    Declined,
    Reset,
    Timeout,
    ConnectError,
}

/// What the server does with one attempt.
#[derive(Clone, Debug)]
struct Turn {
    not_ready_for: u8,
    never_ready: bool,
    frames_before_answer: usize,
    /// If it keeps the body, how many milliseconds it takes over each later frame.
    reads_on: Option<u64>,
    outcome: Outcome,
}

#[derive(Clone, Debug)]
struct Plan {
    idempotent: bool,
    /// Each frame's delay in milliseconds, and its bytes.
    frames: Vec<(u64, Vec<u8>)>,
    has_trailers: bool,
    /// Whether the body's error type is one that the layer can make.
    can_be_cut_off: bool,
    body_limit: usize,
    turns: Vec<Turn>,
    max_retries: u32,
    max_elapsed: Option<u64>,
    /// Failing calls that draw on the budget first.
    earlier_calls: usize,
    cancel_after: Option<u64>,
}

fn turn() -> impl Strategy<Value = Turn> {
    use Outcome::*;
    let outcome = select(
        &[Ok, Unavailable, Declined, Declined, Reset, Timeout, ConnectError, ConnectError][..],
    );
    (
        0..3_u8,
        prop::bool::weighted(0.05),
        prop_oneof![Just(0), 0..8_usize],
        option::of(0..150_u64),
        outcome,
    )
        .prop_map(|(not_ready_for, never_ready, frames_before_answer, reads_on, outcome)| {
            Turn { not_ready_for, never_ready, frames_before_answer, reads_on, outcome }
        })
}

prop_compose! {
    fn plan()(
        idempotent in any::<bool>(),
        frames in vec((prop_oneof![Just(0), 0..200_u64], vec(any::<u8>(), 0..40)), 0..6),
        has_trailers in any::<bool>(),
        can_be_cut_off in any::<bool>(),
        body_limit in prop_oneof![0..400_usize, Just(1000)],
        turns in vec(turn(), 7),
        max_retries in 0..6_u32,
        max_elapsed in option::weighted(0.3, 0..1500_u64),
        earlier_calls in prop_oneof![Just(0), 0..14_usize],
        cancel_after in option::weighted(0.3, 0..1000_u64),
    ) -> Plan {
        Plan { idempotent, frames, has_trailers, can_be_cut_off, body_limit, turns, max_retries, max_elapsed, earlier_calls, cancel_after }
    }
}

/// What one attempt got.
#[derive(Default)]
struct Received {
    bytes: Vec<u8>,
    got_trailers: bool,
    was_polled: bool,
    ended_cleanly: bool,
    was_cut_off: bool,
    fell_silent: bool,
}

async fn read_frame(body: &mut Body, received: &Mutex<Received>) -> bool {
    // A server gives up on a body that has fallen silent.
    let Ok(frame) = timeout(secs(60), body.frame()).await else {
        received.lock().unwrap().fell_silent = true;
        return false;
    };
    let mut received = received.lock().unwrap();
    received.was_polled = true;
    match frame {
        Some(Ok(frame)) => {
            received.got_trailers |= frame.is_trailers();
            received.bytes.extend(frame.into_data().unwrap_or_default());
            received.ended_cleanly = body.is_end_stream();
        }
        Some(Err(_)) => received.was_cut_off = true,
        None => received.ended_cleanly = true,
    }
    !received.ended_cleanly && !received.was_cut_off
}

struct Player {
    turns: Arc<[Turn]>,
    attempts: Shared<Arc<Mutex<Received>>>,
    polls: u8,
    is_ready: bool,
}

impl Clone for Player {
    fn clone(&self) -> Self {
        Self {
            turns: self.turns.clone(),
            attempts: self.attempts.clone(),
            polls: 0,
            is_ready: false,
        }
    }
}

impl<B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static> Service<Request<B>>
    for Player
{
    type Response = Response<String>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<String>, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        let turn = &self.turns[self.attempts.len()];
        if self.polls < turn.not_ready_for {
            self.polls += 1;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.is_ready = !turn.never_ready;
        Poll::Ready(self.is_ready.then_some(()).ok_or("closed".into()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        assert!(self.is_ready);
        self.polls = 0;
        self.is_ready = false;
        let received = Arc::<Mutex<Received>>::default();
        let mut body = Body::new(request.into_body());
        let number = self.attempts.push(received.clone());
        let turn = self.turns[number - 1].clone();
        Box::pin(async move {
            let mut has_more = true;
            for _ in 0..turn.frames_before_answer {
                has_more = has_more && read_frame(&mut body, &received).await;
            }
            if let Some(pace) =
                turn.reads_on.filter(|_| has_more && turn.outcome != Outcome::ConnectError)
            {
                tokio::spawn(async move {
                    sleep(ms(pace)).await;
                    while read_frame(&mut body, &received).await {
                        sleep(ms(pace)).await;
                    }
                });
            }
            let status = match turn.outcome {
                Outcome::Ok => 200,
                Outcome::Unavailable => 503,
                Outcome::Declined => 429,
                Outcome::Reset => {
                    return Err(io::Error::from(io::ErrorKind::ConnectionReset).into());
                }
                Outcome::Timeout => return Err(tower::timeout::error::Elapsed::new().into()),
                Outcome::ConnectError => {
                    return Err(tonic::ConnectError(
                        io::Error::from(io::ErrorKind::ConnectionRefused).into(),
                    )
                    .into());
                }
            };
            Ok(Response::builder().status(status).body(number.to_string())?)
        })
    }
}

async fn play(plan: Plan) {
    let base = RetryPolicy::http().seed(1).max_delay(ms(300)).max_total_body_bytes(plan.body_limit);
    for _ in 0..plan.earlier_calls {
        retry(base.clone().backoff(backoff::NoBackoff).max_retries(1), &statuses([503]))
            .oneshot(get())
            .await
            .unwrap();
    }
    let start = Instant::now();
    let waits = Shared::new();
    let log = waits.clone();
    let policy = base
        .clone()
        .one_request_per_attempt()
        .retry_any_method_on([429])
        .max_retries(plan.max_retries)
        .on_event(move |event| {
            if let Action::Retry(wait) = event.action {
                log.push((start.elapsed(), wait));
            }
        });
    let policy = plan.max_elapsed.into_iter().map(ms).fold(policy, RetryPolicy::max_elapsed);

    // Every frame, the source and the extensions hold a clone of this.
    let alive = Arc::new(());
    struct Owner(Vec<u8>, #[expect(dead_code)] Arc<()>);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    let token = alive.clone();
    let source = stream::iter(plan.frames.clone()).then(move |(delay, bytes)| {
        let frame = data(Bytes::from_owner(Owner(bytes, token.clone())));
        async move {
            sleep(ms(delay)).await;
            frame
        }
    });
    let body =
        Body::new(StreamBody::new(source.chain(stream::iter(plan.has_trailers.then(trailers)))));
    let request = with(request(if plan.idempotent { "PUT" } else { "POST" }, body), alive.clone());

    let player = Player {
        turns: plan.turns.clone().into(),
        attempts: Shared::new(),
        polls: 0,
        is_ready: false,
    };
    let call = match plan.can_be_cut_off {
        true => retry(policy, &player).oneshot(request).boxed_local(),
        false => {
            let infallible =
                |body: Body| body.map_err(|_| -> Infallible { unreachable!() }).boxed_unsync();
            retry(policy, &player).oneshot(request.map(infallible)).boxed_local()
        }
    };
    let outcome = timeout(plan.cancel_after.map_or(secs(3600), ms), call).await;
    assert!(outcome.is_ok() || plan.cancel_after.is_some(), "the call must end");
    let sent = player.attempts.len();
    sleep(secs(3600)).await;

    assert!(player.attempts.len() == sent && sent <= plan.max_retries as usize + 1);
    let could_park = plan.earlier_calls > 0 || !plan.can_be_cut_off;
    for (decided_at, wait) in waits.take() {
        assert!(plan.max_elapsed.is_none_or(|limit| decided_at <= ms(limit + 1)));
        // A call that had to keep its outcome announces its retry late, with all that it waited.
        if !could_park {
            assert!(
                wait <= ms(300)
                    && plan.max_elapsed.is_none_or(|limit| decided_at + wait <= ms(limit))
            );
        }
    }
    let original: Vec<u8> = plan.frames.iter().flat_map(|(_, bytes)| bytes.clone()).collect();
    for (index, (received, turn)) in player.attempts.take().iter().zip(&plan.turns).enumerate() {
        let received = received.lock().unwrap();
        let is_last = index + 1 == sent;
        let unprocessed = turn.outcome == Outcome::Declined
            || turn.outcome == Outcome::ConnectError && !received.was_polled;
        assert!(is_last || turn.outcome != Outcome::Ok && (plan.idempotent || unprocessed));
        assert!(!received.fell_silent, "every attempt ends");
        assert!(original.starts_with(&received.bytes));
        assert!(
            !received.ended_cleanly
                || received.bytes == original && received.got_trailers == plan.has_trailers
        );
        assert!(
            !(is_last
                && (received.was_cut_off || received.fell_silent)
                && matches!(outcome, Ok(Ok(_)))),
            "a returned response keeps its request body"
        );
    }
    if let Ok(Ok(response)) = outcome {
        assert_eq!(*response.body(), sent.to_string());
        assert_eq!(response.extensions().get().map_or(1, RetryReport::attempts) as usize, sent);
    }

    assert_eq!(
        (Arc::strong_count(&alive), tokio::runtime::Handle::current().metrics().num_alive_tasks()),
        (1, 0)
    );
    if let Some(room) = plan.body_limit.checked_sub(64) {
        let fills_the_limit = crate::support::request("PUT", frames([data(vec![0; room])]));
        assert_eq!(
            report(&retry(base, &statuses([503, 200])).oneshot(fills_the_limit).await.unwrap()),
            (2, None)
        );
    }
}

fn any_uri() -> impl Strategy<Value = Uri> {
    let text = "(https?://|ws://|://)?([a-z]{1,3}:[a-z]@)?([A-Za-z.]{1,6}|\\[::1\\])?(:[0-9]{1,4})?(/[a-zé%/{}\"]{0,9})?(\\?[a-z=&]{0,5})?(#f)?|\\*";
    let assembled = "[/?*#][a-z?]{0,3}"
        .prop_filter_map("valid", |path| Some(Uri::from(path.parse::<uri::PathAndQuery>().ok()?)));
    prop_oneof![4 => text.prop_filter_map("valid", |text| text.parse().ok()), 1 => assembled]
}

fn any_headers() -> impl Strategy<Value = HeaderMap> {
    let name = prop_oneof!["accept|cookie|x-a", "[!-~]{1,3}", "[a-z]{60,70}"]
        .prop_filter_map("valid", |name| {
            HeaderName::from_lowercase(name.as_bytes()).or(name.parse()).ok()
        });
    let value = vec(prop_oneof![32..127_u8, 128..=255_u8, Just(b'\t')], 0..300);
    vec((name, value, any::<bool>()), 0..20).prop_map(|fields| {
        let field = |(name, value, sensitive): (_, Vec<u8>, _)| {
            let mut value = HeaderValue::from_bytes(&value).unwrap();
            value.set_sensitive(sensitive);
            (name, value)
        };
        fields.into_iter().map(field).collect::<HeaderMap>()
    })
}

async fn assert_head_survives(request: Request<String>) {
    let describe = |head: &http::request::Parts| {
        let fields: Vec<_> = head
            .headers
            .iter()
            .map(|(name, value)| (name.clone(), value.clone(), value.is_sensitive()))
            .collect();
        (
            head.method.clone(),
            format!("{:?}", (head.uri.scheme(), head.uri.authority(), head.uri.path_and_query())),
            head.version,
            fields,
            head.extensions.get::<u64>().copied(),
        )
    };
    let server = statuses([503]);
    let original = describe(&request.clone().into_parts().0);
    retry(exact().assume_idempotent().max_retries(2), &server).oneshot(request).await.unwrap();
    assert_eq!(server.seen.map(|seen| describe(&seen.head)), vec![original; 3]);
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn any_call_is_safe_whole_bounded_and_leaves_nothing_behind(plan in plan()) {
        on_a_paused_clock(play(plan));
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn any_head_survives(
        method in "GET|POST|[A-Za-z]{1,20}",
        uri in any_uri(),
        version in select(&[Version::HTTP_10, Version::HTTP_11, Version::HTTP_2, Version::HTTP_3][..]),
        headers in any_headers(),
        extension in any::<u64>(),
    ) {
        let method: Method = method.parse().unwrap();
        let mut request = Request::builder().method(method).uri(uri).version(version).extension(extension).body(String::new()).unwrap();
        *request.headers_mut() = headers;
        on_a_paused_clock(assert_head_survives(request));
    }
}

#[tokio::test(start_paused = true)]
async fn the_largest_heads_survive() {
    let mut full = get();
    let value = HeaderValue::from_static("v");
    while full.headers_mut().try_append("repeated", value.clone()).is_ok()
        && full.headers().len() < 40_000
    {}
    while let Ok(name) = HeaderName::try_from(format!("x-{}", full.headers().keys_len()))
        && full.headers_mut().try_insert(name, value.clone()).is_ok()
    {}
    assert_head_survives(full).await;

    let long = Request::get(format!("/{}", "p".repeat(65_533)))
        .header("n".repeat(65_535), "v".repeat(1 << 20));
    assert_head_survives(long.body(String::new()).unwrap()).await;
}
