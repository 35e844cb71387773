//! The Tower contract, and life among other layers.

use std::{
    cell::Cell,
    future::{Ready, ready},
    rc::Rc,
    task::{Context, Poll},
    time::Duration,
};

use axum::{Router, body::Body, routing::put};
use http::{Request, Response, StatusCode};
use tokio::time::{Instant, advance, sleep, timeout};
use tokio_test::{assert_pending, assert_ready, task};
use tower::{
    BoxError, Service, ServiceBuilder, ServiceExt, balance::p2c::Balance, discover::ServiceList,
    load::Constant, service_fn, util::BoxCloneService,
};
use tower_again::{
    Action, Attempt, Cause, Classifier, Decision, Policy, RetryLayer, RetryPolicy, RetryReport,
    StopReason, Verdict, backoff,
    http::{Http, Overrides},
    jitter,
};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn the_default_policy_retries_a_get() {
    let server = statuses([503, 503, 200]);
    let response = retry(RetryPolicy::http(), &server).oneshot(get()).await.unwrap();
    assert_eq!(
        (response.status(), report(&response), server.attempts()),
        (StatusCode::OK, (3, None), 3)
    );
}

#[tokio::test(start_paused = true)]
async fn giving_up_returns_the_last_outcome_whole() {
    let server = script([
        status(500),
        status(502),
        status(504),
        status(503).header("x-node", "d").text("busy"),
    ]);
    let response = retry(exact(), &server).oneshot(get()).await.unwrap();
    assert_eq!(server.gaps(), [100, 200, 400]);
    assert_eq!(report(&response), (4, Some(StopReason::Attempts)));
    assert_eq!(response.extensions().get::<RetryReport>().unwrap().waited(), ms(700));
    assert_eq!(response.headers()["x-node"], "d");
    assert_eq!(text(response.into_body()).await, "busy");

    let error = retry(exact(), &script([status(503), reset()])).oneshot(get()).await.unwrap_err();
    assert_eq!(
        error.downcast::<std::io::Error>().unwrap().kind(),
        std::io::ErrorKind::ConnectionReset
    );
}

#[tokio::test]
async fn a_first_try_success_carries_no_report() {
    for code in [200, 404] {
        let response = retry(exact(), &statuses([code])).oneshot(get()).await.unwrap();
        assert!(response.extensions().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn each_call_counts_its_own_retries() {
    let server = statuses([503]);
    let mut service = retry(exact().max_retries(2), &server);
    for _ in 0..2 {
        assert_eq!(report(&(&mut service).oneshot(get()).await.unwrap()).0, 3);
    }
    assert_eq!(server.attempts(), 6);
}

/// Needs two polls to get ready for each call, and fails to once `readies` runs out.
struct Strict {
    polls: u8,
    readies: Rc<Cell<u32>>,
    clones: Rc<Cell<u32>>,
}

impl Clone for Strict {
    fn clone(&self) -> Self {
        self.clones.set(self.clones.get() + 1);
        Self { polls: 0, readies: self.readies.clone(), clones: self.clones.clone() }
    }
}

impl Service<u32> for Strict {
    type Response = u32;
    type Error = &'static str;
    type Future = Ready<Result<u32, &'static str>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), &'static str>> {
        self.polls += 1;
        if self.polls < 2 {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(
            self.readies.get().checked_sub(1).map(|left| self.readies.set(left)).ok_or("closed"),
        )
    }

    fn call(&mut self, request: u32) -> Self::Future {
        assert_eq!(std::mem::take(&mut self.polls), 2, "called before it was ready");
        ready(if request == 0 { Ok(0) } else { Err("busy") })
    }
}

fn strict(readies: u32) -> Strict {
    Strict { polls: 0, readies: Rc::new(Cell::new(readies)), clones: Rc::default() }
}

type IsErr<T, E> = fn(&Result<T, E>) -> bool;

fn on_error<T, E>() -> RetryPolicy<tower_again::When<IsErr<T, E>>> {
    RetryPolicy::when(Result::is_err as _).jitter(jitter::NoJitter)
}

#[tokio::test(start_paused = true)]
async fn every_attempt_of_a_non_send_service_follows_a_ready_on_that_instance() {
    let inner = strict(10);
    let mut service = retry(on_error(), &inner);
    inner.clones.set(0);
    assert_eq!((&mut service).oneshot(0).await, Ok(0));
    assert_eq!(inner.clones.get(), 0);
    assert_eq!(service.oneshot(1).await, Err("busy"));
    assert_eq!((inner.readies.get(), inner.clones.get()), (5, 1));
}

#[tokio::test(start_paused = true)]
async fn a_readiness_error_ends_the_call() {
    let (policy, events) = watched(on_error());
    assert_eq!(retry(policy, &strict(2)).oneshot(1).await, Err("closed"));
    assert_eq!(
        events.take().last(),
        Some(&(2, Cause::Other, Action::GiveUp(StopReason::Permanent)))
    );
}

#[tokio::test(start_paused = true)]
async fn dropping_the_future_stops_everything() {
    let server = statuses([503]);
    timeout(ms(150), retry(exact(), &server).oneshot(get())).await.unwrap_err();
    sleep(secs(60)).await;
    assert_eq!(server.attempts(), 2);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_sent_before_the_wait_is_over() {
    let server = statuses([503, 200]);
    let mut call = task::spawn(retry(exact(), &server).oneshot(get()));
    assert_pending!(call.poll());
    advance(ms(99)).await;
    assert_pending!(call.poll());
    assert_eq!(server.attempts(), 1);
    advance(ms(1)).await;
    assert!(call.is_woken());
    assert_eq!(assert_ready!(call.poll()).unwrap().status(), 200);
}

#[test]
fn a_zero_wait_sets_no_timer_but_lets_other_tasks_run() {
    let without_timers = tokio::runtime::Builder::new_current_thread().build().unwrap();
    without_timers.block_on(async {
        let other = tokio::spawn(async {});
        let policy = on_error().backoff(backoff::NoBackoff);
        assert_eq!(policy.run(|| ready(other.is_finished().then_some(()).ok_or(()))).await, Ok(()));
    });
}

#[tokio::test(start_paused = true)]
async fn no_wait_starts_that_would_pass_max_elapsed() {
    let policy = exact().backoff(backoff::Constant::new(ms(500))).max_elapsed(secs(1));
    for (attempt_takes, attempts, returns_at) in [(800, 1, 800), (500, 2, 1500), (5000, 1, 5000)] {
        let start = Instant::now();
        let response = retry(policy.clone(), &script([status(503).after(ms(attempt_takes))]))
            .oneshot(get())
            .await
            .unwrap();
        assert_eq!(
            (report(&response), start.elapsed()),
            ((attempts, Some(StopReason::Deadline)), ms(returns_at))
        );
    }
    let response = retry(exact().max_elapsed(Duration::MAX), &statuses([503, 200]))
        .oneshot(get())
        .await
        .unwrap();
    assert_eq!(response.status(), 200);
}

#[tokio::test(start_paused = true)]
async fn the_earlier_of_the_two_deadlines_holds() {
    for (max_elapsed, deadline) in [(150, 9000), (9000, 150)] {
        let request = with(get(), Overrides::new().deadline(Instant::now() + ms(deadline)));
        let response = retry(exact().max_elapsed(ms(max_elapsed)), &statuses([503]))
            .oneshot(request)
            .await
            .unwrap();
        assert_eq!(report(&response), (2, Some(StopReason::Deadline)));
    }
}

#[tokio::test(start_paused = true)]
async fn an_inner_timeout_limits_an_attempt_and_drops_it() {
    let attempts = Shared::new();
    let slow_once = service_fn(|_: Request<String>| {
        let (alive, dropped) = tokio::sync::oneshot::channel::<()>();
        let attempt = attempts.push(alive);
        async move {
            sleep(if attempt == 1 { secs(60) } else { ms(1) }).await;
            drop(dropped);
            Ok::<_, BoxError>(Response::new(String::new()))
        }
    });
    let mut call = task::spawn(
        ServiceBuilder::new()
            .layer(RetryLayer::new(exact()))
            .timeout(ms(30))
            .service(slow_once)
            .oneshot(get()),
    );
    assert_pending!(call.poll());
    advance(ms(30)).await;
    assert_pending!(call.poll());
    assert_eq!(attempts.map(|alive| alive.is_closed()), [true]);
    assert_eq!(report(&call.await.unwrap()), (2, None));
}

#[tokio::test(start_paused = true)]
async fn an_outer_timeout_limits_the_call() {
    let server = statuses([503]);
    let service = ServiceBuilder::new()
        .timeout(ms(250))
        .layer(RetryLayer::new(exact()))
        .service(server.clone());
    assert!(service.oneshot(get()).await.unwrap_err().is::<tower::timeout::error::Elapsed>());
    assert_eq!(server.attempts(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_reserves_no_inner_capacity() {
    let server = statuses([503, 200]);
    let service = ServiceBuilder::new()
        .layer(RetryLayer::new(exact()))
        .buffer(1)
        .concurrency_limit(1)
        .service(server.clone());
    let waiting = tokio::spawn(service.clone().oneshot(get()));
    sleep(ms(10)).await;
    assert_eq!(timeout(ms(1), service.oneshot(get())).await.unwrap().unwrap().status(), 200);
    assert_eq!(report(&waiting.await.unwrap().unwrap()), (2, None));
}

#[tokio::test(start_paused = true)]
async fn retries_above_a_balancer_find_the_live_backend() {
    let dead = script([reset()]);
    let live = statuses([200]);
    let balancer = Balance::new(ServiceList::new::<Request<String>>(
        [&dead, &live].map(|backend| Constant::new(backend.clone(), 0)),
    ));
    let service = ServiceBuilder::new()
        .layer(RetryLayer::new(exact().max_retries(40)))
        .buffer(8)
        .service(balancer);
    for _ in 0..50 {
        assert_eq!(service.clone().oneshot(get()).await.unwrap().status(), 200);
    }
    assert!(dead.attempts() > 0);
}

#[tokio::test(start_paused = true)]
async fn an_axum_router_takes_the_layer_as_it_is() {
    let bodies = Shared::new();
    let seen = bodies.clone();
    let handler = async move |body: String| {
        if seen.push(body) < 3 { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }
    };
    let router =
        Router::new().route("/{id}", put(handler)).layer(RetryLayer::new(RetryPolicy::http()));
    assert_eq!(router.oneshot(request("PUT", chunks(["a", "b"]))).await.unwrap().status(), 200);
    assert_eq!(bodies.take(), ["ab"; 3]);
}

#[tokio::test]
async fn axum_still_recognises_a_body_that_is_too_long() {
    let router =
        Router::new().route("/path", put(async |_: String| ())).layer(RetryLayer::new(exact()));
    let body = Body::new(http_body_util::Limited::new(chunks(["too long"]), 3));
    assert_eq!(
        router.oneshot(request("PUT", body)).await.unwrap().status(),
        StatusCode::PAYLOAD_TOO_LARGE
    );
}

#[tokio::test(start_paused = true)]
async fn an_operation_that_fails_with_a_box_error_can_be_spawned() {
    let server = script([reset(), status(200)]);
    let call = tokio::spawn(async move {
        let policy = RetryPolicy::when(|outcome: &Result<_, BoxError>| outcome.is_err());
        policy.run(|| async { server.clone().oneshot(get()).await }).await
    });
    assert_eq!(call.await.unwrap().unwrap().status(), 200);
}

/// A `BoxError` in a type's parameters is where async blocks are apt to lose `Send`.
#[tokio::test]
async fn calls_through_boxed_services_can_be_spawned() {
    let boxed: BoxCloneService<Request<String>, Response<Body>, BoxError> =
        BoxCloneService::new(statuses([503, 200]));
    let mut service = retry(exact(), &boxed);
    let call = tokio::spawn(async move { service.ready().await?.call(get()).await });
    assert_eq!(call.await.unwrap().unwrap().status(), 200);

    let service = retry(exact(), &statuses([503, 200]));
    let body = tower_again::http::ReplayBody::new(String::from("order"));
    let call = tokio::spawn(async move { service.oneshot(request("PUT", body)).await });
    assert_eq!(call.await.unwrap().unwrap().status(), 200);

    let server = serve(&statuses([200]));
    let mut service = retry(exact().inspect_body([200]), &client(false));
    let body = http_body_util::BodyExt::boxed(http_body_util::BodyExt::map_err(
        String::new(),
        BoxError::from,
    ));
    let call = tokio::spawn(async move { service.call(server.request("PUT", body)).await });
    assert_eq!(call.await.unwrap().unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_classifier_of_the_users_own_type_can_ask_for_a_wait() {
    struct SlowDown;
    impl Classifier<Result<(), u64>> for SlowDown {
        fn classify(&self, outcome: &Result<(), u64>) -> Verdict {
            outcome.map_or_else(|seconds| Verdict::RetryAfter(secs(seconds)), |()| Verdict::Accept)
        }
    }
    let start = Instant::now();
    let mut outcomes = [Err(2), Ok(())].into_iter();
    let policy = RetryPolicy::new(SlowDown).jitter(jitter::NoJitter);
    tokio::spawn(async move { policy.run(|| ready(outcomes.next().unwrap())).await })
        .await
        .unwrap()
        .unwrap();
    assert_eq!(start.elapsed(), ms(2100));
}

#[tokio::test(start_paused = true)]
async fn a_policy_of_the_users_own_is_never_asked_about_an_unsafe_retry() {
    struct ByStatus(Http);
    impl Policy for ByStatus {
        type Protocol = Http;
        type State = ();

        fn protocol(&self) -> &Http {
            &self.0
        }

        fn max_retries(&self, _: &Attempt<'_>) -> u32 {
            2
        }

        fn decide(&self, (): &mut (), attempt: &Attempt<'_>) -> Decision {
            assert_eq!(attempt.path, "/path");
            let Cause::Status(status) = attempt.cause else { unreachable!() };
            Decision::RetryAfter(ms(u64::from(status.as_u16()) * u64::from(attempt.number)))
        }
    }
    let server = statuses([500, 503]);
    let mut service = retry(ByStatus(Http::default()), &server);
    assert_eq!(
        report(&(&mut service).oneshot(get()).await.unwrap()),
        (3, Some(StopReason::Attempts))
    );
    assert_eq!(server.gaps(), [500, 1006]);
    assert_eq!(
        report(&service.oneshot(post()).await.unwrap()),
        (1, Some(StopReason::NotIdempotent))
    );
}

#[tokio::test]
async fn polling_a_finished_call_panics_instead_of_sending_it_again() {
    let server = statuses([200]);
    let mut call = Box::pin(retry(exact(), &server).call(post()));
    call.as_mut().await.unwrap();
    assert_eq!(panic_message(|| _ = task::spawn(call).poll()), "polled after it had finished");
    assert_eq!(server.attempts(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_change_to_the_inner_service_reaches_the_retries() {
    let old = statuses([503]);
    let new = statuses([503, 200]);
    let mut service = tower_again::Retry::new(exact(), old.clone());
    *service.get_mut() = new;
    assert_eq!(service.clone().oneshot(get()).await.unwrap().status(), 200);
    assert_eq!((old.attempts(), service.get_ref().attempts()), (0, 2));
    assert_eq!(service.into_inner().attempts(), 2);
}

#[tokio::test(start_paused = true)]
async fn choosing_the_wait_keeps_the_deadline_and_the_hook() {
    let policy = exact().max_elapsed(ms(450)).choose_wait(|attempt, standard| {
        assert_eq!(attempt.request.unwrap().method(), "GET");
        let is_eager = attempt.headers.is_some_and(|headers| headers.contains_key("x-eager"));
        if is_eager { ms(1) } else { standard }
    });
    let (policy, events) = watched(policy);
    let server = script([status(503).header("x-eager", "1"), reset(), status(503)]);
    let response = retry(policy, &server).oneshot(get()).await.unwrap();
    assert_eq!((server.gaps(), report(&response)), (vec![1, 200], (3, Some(StopReason::Deadline))));
    assert_eq!(events.len(), 3);
}

#[test]
fn a_policy_can_be_tested_on_a_made_up_attempt() {
    let mut attempt = Attempt::new(1, Cause::Timeout);
    attempt.hint = Some(tower_again::Hint::AtLeast(secs(1)));
    assert_eq!(exact().decide(&mut Default::default(), &attempt), Decision::RetryAfter(ms(1100)));
}

#[tokio::test(start_paused = true)]
async fn oneshot_on_a_boxed_service_can_be_spawned() {
    let boxed = tower::util::BoxCloneService::new(statuses([503, 200]));
    let service = retry(exact(), &boxed);
    let status = tokio::spawn(async move { service.oneshot(get()).await.unwrap().status() });
    assert_eq!(status.await.unwrap(), 200);
}
