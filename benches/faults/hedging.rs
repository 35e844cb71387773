//! Slow tails and busy queues: with no hedging, under `tower::hedge`, and hedged.

#[path = "../support/always.rs"]
mod always;

use std::{f64::consts::TAU, ops::Range, time::Duration};

use http::Request;
use rand::{RngExt, SeedableRng};
use tower::{Layer, buffer::Buffer, hedge::Hedge};
use tower_again::{RetryLayer, RetryPolicy};

use super::world::{self, Answer, Client, Log, Random, Serve, Traffic, exponential, page};

#[derive(Clone, Copy)]
pub enum Contender {
    NoHedging,
    TowerHedge,
    Hedged,
}

#[derive(Clone, Copy)]
enum Server {
    /// Lognormal around `median`, which triples at `triples_at`. A share of attempts take 1 s more.
    Tail { median: f64, sigma: f64, stalls: f64, triples_at: f64 },
    /// This share of calls is slow on every attempt.
    SlowRequests(f64),
    /// Queues of 1,000 a second between them, each attempt going to a random one. They go on serving
    /// attempts that are cancelled.
    Queues { count: usize, busy_until: [f64; 8] },
}

fn lognormal(random: &mut Random, median: f64, sigma: f64) -> f64 {
    let normal = (2.0 * exponential(random, 1.0)).sqrt() * (TAU * random.random::<f64>()).cos();
    median * (sigma * normal).exp()
}

impl Serve for Server {
    fn serve(&mut self, now: f64, request: &Request<String>, random: &mut Random) -> Answer {
        let end = match self {
            Self::Tail { median, sigma, stalls, triples_at } => {
                let median = if now < *triples_at { *median } else { *median * 3.0 };
                now + lognormal(random, median, *sigma) + f64::from(random.random_bool(*stalls))
            }
            Self::SlowRequests(share) => {
                let call_start: &f64 = request.extensions().get().unwrap();
                let is_slow = Random::seed_from_u64(call_start.to_bits()).random_bool(*share);
                now + lognormal(random, 0.010, 0.3) + f64::from(is_slow)
            }
            Self::Queues { count, busy_until } => {
                let queue = &mut busy_until[random.random_range(..*count)];
                *queue = queue.max(now) + exponential(random, 1000.0 / *count as f64);
                *queue
            }
        };
        (end, Ok(page(200)))
    }
}

pub struct Scenario {
    pub name: String,
    server: Server,
    traffic: Traffic,
    /// The calls that are scored, by when they start.
    window: Range<f64>,
    /// The most for p99 and p99.9 in ms, and for extra load in percent.
    pub target: [Option<f64>; 3],
    /// Whether the target for p99 is a multiple of what it is with no hedging.
    is_relative: bool,
}

impl Scenario {
    pub fn run(&self, contender: Contender, seed: u64) -> Log {
        let wrap = |server, seed| match contender {
            Contender::NoHedging => server,
            // It is not `Clone`, so it needs a buffer.
            Contender::TowerHedge => Client::new(Buffer::new(
                Hedge::new(server, always::Always, 10, 0.95, Duration::from_secs(10)),
                1024,
            )),
            Contender::Hedged => {
                Client::new(RetryLayer::new(RetryPolicy::http().seed(seed).hedged()).layer(server))
            }
        };
        let mut log = world::run(self.server, &self.traffic, wrap, seed);
        log.calls.retain(|call| self.window.contains(&call.call_start));
        log.attempts.retain(|attempt| self.window.contains(&attempt.call_start));
        log
    }

    /// p99 and p99.9 in ms over the calls of all seeds, and extra load in percent.
    pub fn measure(&self, contender: Contender, seeds: Range<u64>) -> [f64; 3] {
        let mut calls = Vec::new();
        let mut attempts = 0;
        for log in seeds.map(|seed| self.run(contender, seed)) {
            calls.extend(log.calls);
            attempts += log.attempts.len();
        }
        let millis = |share| 1e3 * world::quantile(&calls, share);
        [millis(0.99), millis(0.999), 100.0 * (attempts as f64 / calls.len() as f64 - 1.0)]
    }

    pub fn is_met_by(&self, mut figures: [f64; 3], unhedged: [f64; 3]) -> bool {
        figures[0] /= if self.is_relative { unhedged[0] } else { 1.0 };
        figures
            .iter()
            .zip(self.target)
            .all(|(figure, most)| most.is_none_or(|most| *figure <= most + 1e-6))
    }

    fn aim(
        self,
        p99: impl Into<Option<f64>>,
        p999: impl Into<Option<f64>>,
        load: impl Into<Option<f64>>,
    ) -> Self {
        Self { target: [p99.into(), p999.into(), load.into()], ..self }
    }

    fn at(self, rate: f64, calls: f64) -> Self {
        let window = 20.0..20.0 + calls / rate;
        let traffic = Traffic::Open { rate, seconds: window.end, clients: 1 };
        Self { name: format!("{}, {rate} calls/s", self.name), traffic, window, ..self }
    }
}

/// 200 calls a second, scored once `tower::hedge` has had two periods to warm up.
fn steady(name: impl Into<String>, server: Server) -> Scenario {
    let traffic = Traffic::Open { rate: 200.0, seconds: 120.0, clients: 1 };
    Scenario {
        name: name.into(),
        server,
        traffic,
        window: 20.0..120.0,
        target: [None; 3],
        is_relative: false,
    }
}

fn tail(median: f64, sigma: f64, stalls: f64) -> Server {
    Server::Tail { median, sigma, stalls, triples_at: f64::INFINITY }
}

pub fn stalls(percent: f64) -> Scenario {
    steady(format!("{percent}% stall"), tail(0.010, 0.3, percent / 100.0))
}

fn queues(count: usize, percent: f64, clients: usize) -> Scenario {
    let plural =
        |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let name = format!("{} at {percent}%, {}", plural(count, "queue"), plural(clients, "client"));
    let traffic = Traffic::Open { rate: percent * 10.0, seconds: 60.0, clients };
    Scenario {
        traffic,
        window: 0.0..60.0,
        ..steady(name, Server::Queues { count, busy_until: [0.0; 8] })
    }
}

pub fn tuned() -> Vec<Scenario> {
    let cold = Scenario {
        name: "3% stall, first 100 calls at 20/s".into(),
        traffic: Traffic::Open { rate: 20.0, seconds: 5.0, clients: 1 },
        window: 0.0..5.0,
        ..stalls(3.0)
    };
    let triples = Server::Tail { median: 0.030, sigma: 0.3, stalls: 0.01, triples_at: 110.0 };
    let shifted = Scenario {
        window: 110.0..120.0,
        ..steady("10 s after a 30 ms median triples, 1% stall", triples)
    };
    let relative = |scenario| Scenario { is_relative: true, ..scenario };
    vec![
        stalls(1.0).aim(None, 42.0, 2.0),
        stalls(3.0).aim(40.0, 70.0, 5.0),
        stalls(3.0).at(2.0, 20_000.0).aim(40.0, 70.0, 5.0),
        cold.aim(50.0, None, 5.0),
        steady("Lognormal, sigma 1", tail(0.010, 1.0, 0.0)).aim(None, 110.0, 5.0),
        shifted.aim(None, 450.0, 3.0),
        steady("No tail", tail(0.010, 0.3, 0.0)).aim(None, None, 0.2),
        steady("3% of requests are slow every time", Server::SlowRequests(0.03))
            .aim(None, None, 0.2),
        relative(queues(1, 90.0, 1).aim(1.05, None, None)),
        relative(queues(1, 105.0, 1).aim(1.05, None, None)),
        queues(1, 90.0, 100).aim(86.0, None, None),
        queues(1, 90.0, 1000).aim(400.0, None, None),
    ]
}

fn without_targets() -> Vec<Scenario> {
    vec![
        stalls(0.3),
        stalls(2.0).at(2000.0, 20_000.0),
        stalls(8.0),
        steady("2% stall, 200 ms median", tail(0.200, 0.3, 0.02)),
        steady("2% stall, sigma 0.6", tail(0.010, 0.6, 0.02)),
        steady("Lognormal, sigma 1.5", tail(0.010, 1.5, 0.0)),
        steady("20% of requests are slow every time", Server::SlowRequests(0.2)),
        queues(1, 70.0, 10),
        queues(1, 95.0, 30),
        queues(4, 50.0, 1),
        queues(8, 90.0, 1),
        queues(8, 85.0, 200),
        queues(2, 80.0, 5),
        queues(1, 85.0, 3000),
    ]
}

pub fn print_tables(seeds: Range<u64>) {
    for (title, scenarios) in [("Tuned on", tuned()), ("With no target", without_targets())] {
        println!(
            "\n| {title} | None | `tower::hedge`, p95 | `hedged()` | Target |\n|---|--:|--:|--:|--:|"
        );
        for scenario in &scenarios {
            // A short run needs many seeds to have a tail.
            let seeds = if scenario.window.end <= 5.0 { 0..200 } else { seeds.clone() };
            let all = [Contender::NoHedging, Contender::TowerHedge, Contender::Hedged];
            let figures =
                world::in_parallel(all, |contender| scenario.measure(contender, seeds.clone()));
            let cells =
                figures.map(|[p99, p999, load]| format!("{p99:.0} / {p999:.0}, {load:.1}%"));
            let labels =
                [("p99 ", if scenario.is_relative { "×" } else { "" }), ("p99.9 ", ""), ("", "%")];
            let parts = scenario.target.iter().zip(labels);
            let parts = parts
                .filter_map(|(most, (before, after))| Some(format!("{before}{}{after}", (*most)?)));
            let missed = if scenario.is_met_by(figures[2], figures[0]) { "" } else { " (missed)" };
            println!(
                "| {} | {} | {}{missed} |",
                scenario.name,
                cells.join(" | "),
                parts.collect::<Vec<_>>().join(", ")
            );
        }
    }
}
