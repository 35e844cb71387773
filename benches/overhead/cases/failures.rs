//! The failure paths, each at two sizes, to show that cost grows no faster than the work.

use std::{convert::Infallible, future::ready, thread, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response, StatusCode, Uri};
use http_body::Frame;
use http_body_util::{BodyExt, Empty, StreamBody, combinators::UnsyncBoxBody};
use tokio::{
    task::{JoinSet, yield_now},
    time::sleep,
};
use tower::{Service, service_fn};
use tower_again::{Retry, RetryPolicy, backoff::NoBackoff, budget::StandardBudget};

use super::{
    BARE, Case, FLOOR, OURS, calls, paused_runtime,
    plain::{Get, answer, get, headers},
    repeat,
};

pub fn cases() -> Vec<Case> {
    let sized = [
        [100, 1000].map(failing_destinations),
        [100_000, 1_000_000].map(waiting),
        [100_000, 1_000_000].map(queued),
        [5000, 50_000].map(trickle),
    ];
    sized.into_iter().flatten().collect()
}

/// Each thread makes 1,000 calls, to each destination in turn, once their budgets are spent.
fn failing_destinations(count: usize) -> Case {
    let uris: Vec<Uri> =
        (0..count).map(|host| format!("http://h{host}/").parse().unwrap()).collect();
    let down = service_fn(|request: Get| answer(request, StatusCode::SERVICE_UNAVAILABLE));
    // With waits, the paused clock would race, and the table's sweep each second would be all that is timed.
    let service = Retry::new(RetryPolicy::http().backoff(NoBackoff), down);
    let run = move |rounds: u64| {
        let work = || {
            let mut service = service.clone();
            paused_runtime().block_on(async {
                for uri in uris.iter().cycle().take(1000 * rounds as usize) {
                    let Ok(_) = service.call(Request::get(uri).body(Empty::new()).unwrap()).await;
                }
            });
        };
        thread::scope(|scope| {
            scope.spawn(work);
            scope.spawn(work);
        });
    };
    run(20);
    let title = format!("1,000 calls on each of two threads, {count} destinations down");
    Case::new(title, None, vec![(OURS, Box::new(run))])
}

async fn spawn_all<S>(mut service: S, count: usize)
where
    S: Service<Get, Response: Send + 'static, Error = Infallible, Future: Send + 'static>,
{
    let request = get(headers(0));
    let mut calls: JoinSet<_> = (0..count).map(|_| service.call(request())).collect();
    while calls.join_next().await.is_some() {}
}

fn waiting(count: usize) -> Case {
    let down = service_fn(|request: Get| answer(request, StatusCode::SERVICE_UNAVAILABLE));
    let run = repeat(async move || {
        let budget = StandardBudget::new().max_parked(2 * count);
        spawn_all(Retry::new(RetryPolicy::http().budget(std::sync::Arc::new(budget)), down), count)
            .await;
    });
    // Tasks that only sleep through the three backoffs show what the runtime itself makes of so many.
    let floor = repeat(async move || {
        async fn back_off() {
            for millis in [100.0, 200.0, 400.0] {
                sleep(Duration::from_secs_f64(millis * rand::random_range(0.5..1.5) / 1e3)).await;
            }
        }
        let mut tasks: JoinSet<()> = (0..count).map(|_| back_off()).collect();
        while tasks.join_next().await.is_some() {}
    });
    Case::new(format!("{count} calls wait out an outage"), None, vec![(OURS, run), (FLOOR, floor)])
}

fn queued(count: usize) -> Case {
    let limited = service_fn(|request: Get| {
        let mut response = Response::new(Empty::<Bytes>::new());
        if request.uri() == "http://orders.internal:8080/spend" {
            response.headers_mut().insert("ratelimit", "\"all\";r=0;t=10".parse().unwrap());
        }
        ready(Ok(response))
    });
    let run = repeat(async move || {
        let mut service = Retry::new(RetryPolicy::http().paced(), limited);
        let spend = Request::get("http://orders.internal:8080/spend").body(Empty::new()).unwrap();
        let Ok(_) = service.call(spend).await;
        spawn_all(service, count).await;
    });
    Case::new(format!("{count} calls wait for a quota"), None, vec![(OURS, run)])
}

/// An upload whose source has to wait before each frame of one byte.
fn trickle(frames: usize) -> Case {
    type Upload = Request<UnsyncBoxBody<Bytes, Infallible>>;
    let sink = service_fn(async |mut request: Upload| {
        while request.body_mut().frame().await.is_some() {}
        answer((), StatusCode::OK).await
    });
    let request = move || {
        let bytes = stream::iter(0..frames).then(async |_| {
            yield_now().await;
            Ok(Frame::data(Bytes::from_static(b"x")))
        });
        Request::put("/").body(StreamBody::new(bytes).boxed_unsync()).unwrap()
    };
    let ours = Retry::new(RetryPolicy::http(), sink);
    let contenders = vec![(BARE, calls(sink, request)), (OURS, calls(ours, request))];
    Case::new(format!("Upload that trickles {frames} bytes"), None, contenders)
}
