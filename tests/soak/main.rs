//! A soak on loopback: mixed calls against a server that misbehaves and keeps a ledger.
//!
//! `SOAK_CALLS=200000 cargo test --release --all-features --test soak -- --nocapture` is the full
//! run. It reads `/proc`, so it needs Linux.

#![cfg(target_os = "linux")]

mod server;
#[path = "../../examples/support/shop.rs"]
mod shop;

use std::{
    convert::Infallible,
    fs,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use axum::body::Body;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::Request;
use http_body_util::BodyExt;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use server::{Ledger, content};
use shop::orders_client::OrdersClient;
use tokio::{
    task::{JoinSet, yield_now},
    time::timeout,
};
use tonic::transport::Channel;
use tower::{BoxError, Layer, Service, ServiceExt, timeout::Timeout};
use tower_again::{
    Action, Retry, RetryLayer, RetryPolicy, backoff, grpc::RetryChannel, http::Http,
};

const IN_FLIGHT: u64 = 256;
const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(400);
/// Far more than four attempts and their waits can take.
const HANG: Duration = Duration::from_secs(30);
const LONGEST_RUN: Duration = Duration::from_secs(900);

static PANICS: AtomicUsize = AtomicUsize::new(0);
static RETRIES: AtomicUsize = AtomicUsize::new(0);

type HttpClient = Retry<Timeout<Client<HttpConnector, Body>>, RetryPolicy<Http>>;

#[derive(Clone)]
struct Clients {
    url: String,
    http: [HttpClient; 2],
    grpc: OrdersClient<RetryChannel>,
}

fn tuned<C>(policy: RetryPolicy<C>) -> RetryLayer<RetryPolicy<C>> {
    let count = |event: &tower_again::Event| {
        _ = RETRIES.fetch_add(matches!(event.action, Action::Retry(_)).into(), Relaxed)
    };
    RetryLayer::new(
        policy.backoff(backoff::Exponential::new(Duration::from_millis(10))).on_event(count),
    )
}

fn pieces(id: usize) -> impl futures_util::Stream<Item = String> + Send {
    stream::iter(content(id)).then(async |piece| (yield_now().await, piece).1)
}

impl Clients {
    fn new(url: String) -> Self {
        let http = [false, true].map(|http2| {
            let mut connector = HttpConnector::new();
            connector.set_nodelay(true);
            let client = Client::builder(TokioExecutor::new()).http2_only(http2).build(connector);
            tuned(RetryPolicy::http()).layer(Timeout::new(client, ATTEMPT_TIMEOUT))
        });
        let channel =
            Channel::from_shared(url.clone()).unwrap().timeout(ATTEMPT_TIMEOUT).connect_lazy();
        let policy =
            RetryPolicy::grpc().idempotent_methods(["shop.Orders/Get", "shop.Orders/Import"]);
        Self { http, grpc: OrdersClient::new(tuned(policy).layer(channel)), url }
    }

    /// Returns the answer, which should be the call's id.
    async fn call(&mut self, id: usize, kind: usize) -> Result<String, BoxError> {
        fn tagged<T>(id: usize, message: T) -> tonic::Request<T> {
            let mut request = tonic::Request::new(message);
            request.metadata_mut().insert("id", id.into());
            request
        }
        let (method, body) = match kind / 2 {
            0 => ("GET", Body::empty()),
            1 => ("POST", Body::empty()),
            2 | 3 => (["PUT", "POST"][kind / 2 - 2], Body::from(content(id).concat())),
            4 | 5 => (
                ["PUT", "POST"][kind / 2 - 4],
                Body::from_stream(pieces(id).map(Ok::<_, Infallible>)),
            ),
            6 => return Ok(self.grpc.get(tagged(id, content(id).concat())).await?.into_inner()),
            7 => return Ok(self.grpc.place(tagged(id, content(id).concat())).await?.into_inner()),
            _ => return Ok(self.grpc.import(tagged(id, pieces(id))).await?.into_inner()),
        };
        let path = if kind / 2 < 2 { "empty" } else { "full" };
        let request = Request::builder()
            .method(method)
            .uri(format!("{}/{path}", self.url))
            .header("id", id)
            .body(body)?;
        let response = self.http[kind % 2].ready().await?.call(request).await?;
        let (status, answer): (_, Bytes) =
            (response.status(), response.into_body().collect().await?.to_bytes());
        if status.is_success() {
            Ok(String::from_utf8(answer.into())?)
        } else {
            Err(status.as_str().into())
        }
    }
}

/// Resident KiB and open file descriptors.
fn footprint() -> [usize; 2] {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let resident = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB")?.parse().ok());
    [resident.unwrap(), fs::read_dir("/proc/self/fd").unwrap().count()]
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_is_duplicated_corrupted_hung_or_leaked() {
    // A panic in a connection's task would otherwise pass unseen.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| (PANICS.fetch_add(1, Relaxed), report(panic)).1));

    let calls = std::env::var("SOAK_CALLS").map_or(10_000, |calls| calls.parse().unwrap());
    let (ledger, start) = (Arc::new(Ledger::new(calls)), Instant::now());
    let (url, server) = server::start(ledger.clone());
    let (clients, next) = (Clients::new(url), Arc::new(AtomicUsize::new(0)));
    let idle = footprint();

    let mut workers = JoinSet::new();
    for seed in 0..IN_FLIGHT {
        let (mut clients, next, mut random) =
            (clients.clone(), next.clone(), Xoshiro256PlusPlus::seed_from_u64(seed));
        workers.spawn(async move {
            let [mut succeeded, mut failed, mut cancelled] = [0; 3];
            while let id = next.fetch_add(1, Relaxed)
                && id < calls
            {
                let cancels = random.random_ratio(1, 20);
                let patience = if cancels {
                    Duration::from_micros(random.random_range(0..30_000))
                } else {
                    HANG
                };
                match timeout(patience, clients.call(id, random.random_range(0..18))).await {
                    Ok(Ok(answer)) => (assert_eq!(answer, id.to_string()), succeeded += 1).1,
                    Ok(Err(_)) => failed += 1,
                    Err(_) => (assert!(cancels, "call {id} hung"), cancelled += 1).1,
                }
            }
            [succeeded, failed, cancelled]
        });
    }

    let mut peaks = [[0; 2]; 4];
    while let Some(peak) = peaks.get_mut(next.load(Relaxed) * 4 / calls) {
        assert!(start.elapsed() < LONGEST_RUN);
        let now = footprint();
        *peak = [0, 1].map(|index| peak[index].max(now[index]));
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let [succeeded, failed, cancelled] = workers
        .join_all()
        .await
        .into_iter()
        .fold([0; 3], |sum, counts| [0, 1, 2].map(|index| sum[index] + counts[index]));
    println!(
        "{calls} calls in {:.0?}: {succeeded} succeeded, {failed} failed, {cancelled} cancelled, {RETRIES:?} retries",
        start.elapsed()
    );
    println!("{ledger}\npeak [resident KiB, descriptors] by quarter: {peaks:?}");

    // With the server still up, dropping the clients must close every connection and end every task.
    drop(clients);
    server.stop_restarting();
    let settled = timeout(HANG, async {
        while tokio::runtime::Handle::current().metrics().num_alive_tasks() > 1
            || footprint()[1] > idle[1] + 1
        {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    });
    assert!(settled.await.is_ok(), "tasks or descriptors leaked");

    ledger.assert_clean();
    assert_eq!(PANICS.load(Relaxed), 0);
    assert!(succeeded > calls / 2 && cancelled > 0 && RETRIES.load(Relaxed) > calls / 50);
    assert!(
        peaks[3][0] < peaks[1][0] * 3 / 2
            && peaks.iter().all(|peak| peak[1] < 4 * IN_FLIGHT as usize),
        "{peaks:?}"
    );
}
