//! A soak on loopback: mixed calls against a server that misbehaves and keeps a ledger.
//!
//! `SOAK_CALLS=200000 cargo test --all-features --test soak -- --nocapture` is the full
//! run. It reads `/proc`, so it needs Linux.

#![cfg(target_os = "linux")]

mod clients;
mod server;
#[path = "../../examples/support/shop.rs"]
mod shop;

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use clients::{ACTIONS, Clients, KINDS, MIXES};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use server::Ledger;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

const IN_FLIGHT: usize = 128;
/// Far more than a call's attempts and waits can take, on any machine.
const HANG: Duration = Duration::from_secs(300);
/// A shorter run is still warming up when it ends, and may not meet every fault.
const LONG_RUN: usize = 100_000;

static PANICS: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Succeeded,
    Failed,
    Cancelled,
}

#[derive(Clone, Copy, Debug, Default)]
struct Footprint {
    resident_kib: usize,
    descriptors: usize,
}

impl Footprint {
    fn now() -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        Self {
            resident_kib: resident.trim().trim_end_matches(" kB").parse().unwrap(),
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
        }
    }

    fn raise_to(&mut self, other: Self) {
        self.resident_kib = self.resident_kib.max(other.resident_kib);
        self.descriptors = self.descriptors.max(other.descriptors);
    }
}

async fn work(
    mut clients: Clients,
    seed: u64,
    next: Arc<AtomicUsize>,
    calls: usize,
) -> Vec<Outcome> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut outcomes = Vec::new();
    while let id = next.fetch_add(1, Relaxed)
        && id < calls
    {
        let cancels = random.random_ratio(1, 20);
        let patience =
            if cancels { Duration::from_micros(random.random_range(0..30_000)) } else { HANG };
        outcomes.push(
            match timeout(patience, clients.call(id, random.random_range(0..KINDS))).await {
                Ok(Ok(())) => Outcome::Succeeded,
                Ok(Err(_)) => Outcome::Failed,
                Err(_) if cancels => Outcome::Cancelled,
                Err(_) => panic!("call {id} hung"),
            },
        );
    }
    outcomes
}

/// The times of a stream of healthy calls, in order.
async fn watch_health(clients: Clients, next: Arc<AtomicUsize>, calls: usize) -> Vec<Duration> {
    let mut times = Vec::new();
    while times.is_empty() || next.load(Relaxed) < calls {
        let start = Instant::now();
        if clients.healthy().await.is_ok() {
            times.push(start.elapsed());
        }
        sleep(Duration::from_millis(2)).await;
    }
    times.sort();
    times
}

/// Spreads the workers over `mixes`. Returns the peak footprint in each quarter of the run.
async fn soak(name: &str, mixes: &[Option<&str>], calls: usize) -> [Footprint; 4] {
    let ledger = Arc::new(Ledger::new(calls));
    let start = Instant::now();
    let idle = Footprint::now();
    let server = server::start(ledger.clone());
    let next = Arc::new(AtomicUsize::new(0));
    let clients: Vec<Clients> =
        mixes.iter().map(|mix| Clients::new(&server.url, &server.dead_url, *mix)).collect();
    let health = tokio::spawn(watch_health(clients[0].clone(), next.clone(), calls));
    let workers = (0..).zip(clients.into_iter().cycle().take(IN_FLIGHT));
    let workers: JoinSet<Vec<Outcome>> =
        workers.map(|(seed, clients)| work(clients, seed, next.clone(), calls)).collect();

    let mut peaks = [Footprint::default(); 4];
    while let Some(peak) = peaks.get_mut(next.load(Relaxed) * 4 / calls) {
        assert_eq!(PANICS.load(Relaxed), 0);
        peak.raise_to(Footprint::now());
        sleep(Duration::from_millis(10)).await;
    }
    let outcomes = workers.join_all().await.concat();
    server.stop_restarting();
    let healthy = timeout(HANG, health).await.unwrap().unwrap();
    let [succeeded, failed, cancelled] = [Outcome::Succeeded, Outcome::Failed, Outcome::Cancelled]
        .map(|wanted| outcomes.iter().filter(|outcome| **outcome == wanted).count());
    println!("\n{name}: {calls} calls in {:.0?}", start.elapsed());
    println!("{succeeded} succeeded, {failed} failed, {cancelled} cancelled\n{ledger}\n{peaks:?}");
    let [median, p99] = [50, 99].map(|rank| healthy[healthy.len() * rank / 100]);
    println!("healthy calls: median {median:.1?}, p99 {p99:.1?}");

    // With the server still up, dropping the clients must close every connection and end every task.
    let settled = timeout(HANG, async {
        while tokio::runtime::Handle::current().metrics().num_alive_tasks() > 1
            || Footprint::now().descriptors > idle.descriptors + server::DESCRIPTORS
        {
            sleep(Duration::from_millis(10)).await;
        }
    });
    assert!(settled.await.is_ok(), "tasks or descriptors leaked");
    server.stop().await;
    ledger.assert_clean();
    assert!(succeeded > 0 && PANICS.load(Relaxed) == 0);
    peaks
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_is_duplicated_corrupted_hung_or_leaked() {
    // A panic in a connection's task would otherwise pass unseen.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        PANICS.fetch_add(1, Relaxed);
        report(panic);
    }));
    let calls = std::env::var("SOAK_CALLS").map_or(4000, |calls| calls.parse().unwrap());
    let off = soak("No layer", &[None], calls / 2).await;
    let default = soak("The default policy", &[Some("")], calls / 2).await;
    let mixed = soak("Features in pairs and all together", &MIXES.map(Some), calls).await;
    println!("retried, resumed, hedged, paced, ejected: {ACTIONS:?}");
    assert!(ACTIONS[0].load(Relaxed) > 0);

    if calls >= LONG_RUN {
        let most = |peaks: [Footprint; 4]| peaks.iter().map(|peak| peak.descriptors).max().unwrap();
        assert!(most(default) <= most(off) + IN_FLIGHT);
        assert!(mixed[3].resident_kib < mixed[1].resident_kib * 3 / 2);
        assert!(ACTIONS.iter().all(|count| count.load(Relaxed) > 0));
    }
}
