//! `cargo bench --all-features --bench memory`
//!
//! Counts the allocations of the `overhead` cases. A counting allocator slows whoever allocates
//! most, so it stays out of that benchmark.

#[expect(dead_code, reason = "only the timings have targets")]
#[path = "overhead/cases/mod.rs"]
mod cases;

use std::time::Duration;

use allocation_counter::measure;
use cases::{
    BARE, paused_runtime, peers,
    plain::{Get, answer, get, headers},
};
use http::StatusCode;
use tower::{Layer, Service, ServiceExt, retry::budget::TpsBudget, service_fn};
use tower_again::{RetryLayer, RetryPolicy};

const WAITING: u32 = 100_000;

fn main() {
    println!("| Case | Allocations (peak bytes) added by one warm call |\n|---|---|");
    // The counter sees only this thread, and waiting calls are weighed below.
    let is_weighed = |title: &str| !title.contains("threads") && !title.contains("calls wait");
    for mut case in cases::all().into_iter().filter(|case| is_weighed(&case.title)) {
        let counts: Vec<(&str, i64, i64)> = (case.contenders.iter_mut())
            .map(|(name, run)| {
                run(2);
                let counted = measure(|| run(1));
                (*name, counted.count_total as i64, counted.bytes_max as i64)
            })
            .collect();
        let (_, bare_count, bare_bytes) =
            counts.iter().copied().find(|(name, ..)| *name == BARE).unwrap_or_default();
        let added = counts.iter().filter(|(name, ..)| *name != BARE);
        let cells: Vec<String> = added
            .map(|(name, count, bytes)| {
                format!("{name} {} ({})", count - bare_count, bytes - bare_bytes)
            })
            .collect();
        println!("| {} | {} |", case.title, cells.join(", "));
    }

    // Neither side may refuse a retry, or its calls would not all be waiting.
    let down = service_fn(|request: Get| answer(request, StatusCode::SERVICE_UNAVAILABLE));
    println!(
        "\n| {WAITING} spawned GETs, all waiting | Heap per call | Size of the future |\n|---|--:|--:|"
    );
    let ours =
        waiting("tower-again", RetryLayer::new(RetryPolicy::http().without_budget()).layer(down));
    let tower = waiting(
        "tower-budgeted",
        peers::tower_budgeted(down, TpsBudget::new(Duration::from_secs(10), WAITING, 0.2)),
    );
    println!("\nRatio {:.2}, target ≤ 0.6", ours / tower);
}

fn waiting<S>(name: &str, mut service: S) -> f64
where
    S: Service<Get, Response: Send + 'static, Error: Send + 'static, Future: Send + 'static>,
{
    let runtime = paused_runtime();
    let request = get(headers(8));
    let counted = measure(|| {
        runtime.block_on(async {
            for _ in 0..WAITING {
                let Ok(ready) = service.ready().await else { unreachable!() };
                tokio::spawn(ready.call(request()));
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        });
    });
    assert_eq!(runtime.metrics().num_alive_tasks(), WAITING as usize);
    let bytes = counted.bytes_current as f64 / f64::from(WAITING);
    println!("| {name} | {bytes:.0} B | {} B |", size_of::<S::Future>());
    bytes
}
