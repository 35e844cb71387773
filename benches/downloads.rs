//! `cargo bench --all-features --bench downloads`
//!
//! Fetches 1 GiB over loopback with a bare hyper client and with `resume_downloads`, in turns.

#[path = "support/files.rs"]
mod files;
#[path = "support/link.rs"]
mod link;
#[path = "../examples/support/serve.rs"]
mod serve;

use std::{fmt::Debug, sync::atomic::Ordering::Relaxed, time::Instant};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::runtime::{Builder, Runtime};
use tower::{BoxError, Service, ServiceExt};
use tower_again::{Retry, RetryPolicy};

const SIZE: usize = 1 << 30;
const ROUNDS: usize = 15;

/// Seconds taken, and the peak of the heap on this thread, which runs the client.
type Cost = (f64, u64);

fn fetch<S, B>(runtime: &Runtime, client: S, url: &str) -> Cost
where
    S: Service<Request<String>, Response = Response<B>, Error: Debug>,
    B: Body<Data = Bytes, Error: Debug> + Unpin,
{
    let start = Instant::now();
    let request = Request::get(url).body(String::new()).unwrap();
    let heap = allocation_counter::measure(|| {
        runtime.block_on(async {
            let mut body = client.oneshot(request).await.unwrap().into_body();
            let mut size = 0;
            while let Some(frame) = body.frame().await {
                size += frame.unwrap().data_ref().map_or(0, Bytes::len);
            }
            assert_eq!(size, SIZE);
        });
    });
    (start.elapsed().as_secs_f64(), heap.bytes_max)
}

fn main() -> Result<(), BoxError> {
    let server = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let address = server.block_on(serve::serve(files::router(SIZE)))?;
    let bare = || Client::builder(TokioExecutor::new()).build_http();
    let ours = || Retry::new(RetryPolicy::http().resume_downloads(), bare());

    println!("| 1 GiB | Bare | Speed over bare (quartiles) | Target | Peak heap added |");
    println!("|---|--:|--:|--:|--:|");
    for (name, path, target) in [("With a validator", "tagged", 0.97), ("With none", "plain", 0.8)]
    {
        let url = format!("http://{address}/{path}");
        let round = |_| (fetch(&runtime, bare(), &url), fetch(&runtime, ours(), &url));
        let (plain, resumed): (Vec<Cost>, Vec<Cost>) = (0..ROUNDS).map(round).unzip();
        let mut ratios: Vec<f64> = plain.iter().zip(&resumed).map(|(a, b)| a.0 / b.0).collect();
        ratios.sort_by(f64::total_cmp);
        let [low, median, high] = [1, 2, 3].map(|quarter| ratios[ROUNDS * quarter / 4]);
        let peak = |runs: &[Cost]| runs.iter().map(|run| run.1 as i64).max().unwrap_or(0);
        let speed = ROUNDS as f64 / plain.iter().map(|run| run.0).sum::<f64>();
        let added = (peak(&resumed) - peak(&plain)) / 1024;
        println!(
            "| {name} | {speed:.1} GiB/s | {median:.2} ({low:.2} to {high:.2}) | ≥ {target} | {added} KiB |"
        );
    }

    let (link, carried) = server.block_on(link::cutting(address, 30_000_000));
    fetch(&runtime, ours(), &format!("http://{link}/tagged"));
    // Closing the last connection adds its bytes to the count.
    drop(runtime);
    std::thread::sleep(std::time::Duration::from_millis(200));
    let share = carried.load(Relaxed) as f64 / SIZE as f64;
    println!("\nWith a drop every 30 MB, {share:.4} times the file crossed the link. Target: 1.05");
    Ok(())
}
