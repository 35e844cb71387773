//! 100 clients update one versioned row at once. A write fails if the row changed after its read.

use std::{
    cell::{Cell, RefCell},
    ops::Range,
    time::Duration,
};

use futures_util::future::join_all;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tokio::time::{Instant, sleep};
use tower_again::{
    RetryPolicy, When, backoff,
    jitter::{self, Jitter},
};

use super::world::paused_runtime;

const CLIENTS: usize = 100;

struct Conflict;
type Policy = RetryPolicy<When<fn(&Result<(), Conflict>) -> bool>>;

fn policy(jitter: impl Jitter) -> Policy {
    Policy::when(Result::is_err)
        .backoff(backoff::Exponential::new(Duration::from_millis(10)))
        .jitter(jitter)
        .max_delay(Duration::from_secs(2))
        .max_retries(u32::MAX)
        .without_budget()
}

pub fn print_table(seeds: Range<u64>) {
    println!("\n| Jitter | Writes | Time to finish |\n|---|--:|--:|");
    for (name, policy) in [
        ("none, and no backoff", policy(jitter::NoJitter).backoff(backoff::NoBackoff)),
        ("none", policy(jitter::NoJitter)),
        ("full", policy(jitter::Full)),
        ("equal", policy(jitter::Equal)),
        ("decorrelated", policy(jitter::Decorrelated)),
        ("proportional ± 50%", policy(jitter::Proportional::default())),
    ] {
        let runs: Vec<(u32, Duration)> = seeds
            .clone()
            .map(|seed| paused_runtime().block_on(race(policy.clone().seed(seed), !seed)))
            .collect();
        let writes = runs.iter().map(|run| run.0).sum::<u32>() / runs.len() as u32;
        let time = runs.iter().map(|run| run.1).sum::<Duration>() / runs.len() as u32;
        println!("| {name} | {writes} | {:.1} s |", time.as_secs_f64());
    }
}

async fn race(policy: Policy, seed: u64) -> (u32, Duration) {
    let version = Cell::new(0);
    let writes = Cell::new(0);
    let start = Instant::now();
    let random = RefCell::new(Xoshiro256PlusPlus::seed_from_u64(seed));
    let hop = || sleep(Duration::from_millis(random.borrow_mut().random_range(8..=12)));
    let update = || async {
        hop().await;
        let read = version.get();
        hop().await;
        hop().await;
        writes.set(writes.get() + 1);
        let outcome = if version.get() == read { Ok(()) } else { Err(Conflict) };
        version.set(version.get() + usize::from(outcome.is_ok()));
        hop().await;
        outcome
    };
    join_all((0..CLIENTS).map(|_| policy.run(update))).await;
    assert_eq!(version.get(), CLIENTS);
    (writes.get(), start.elapsed())
}
