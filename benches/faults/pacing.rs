//! Batches against rate limits: unpaced, under AWS's limiter, and paced.

use std::{collections::HashMap, ops::Range, time::Duration};

use http::Request;
use rand::RngExt;
use tower::{Layer, ServiceExt};
use tower_again::{RetryLayer, RetryPolicy};

use super::{
    aws,
    world::{self, Answer, Client, Log, Random, Serve, Span, Traffic, page},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    Unpaced,
    Aws,
    Paced,
}

#[derive(Clone, Copy)]
enum Limit {
    /// A token bucket, at half its rate between these two times.
    Bucket {
        rate: f64,
        burst: f64,
        halved: [f64; 2],
    },
    /// This many in each window, and whether every answer reports the quota.
    Window {
        size: usize,
        seconds: f64,
        reports: bool,
    },
    InFlight(usize),
    Unlimited,
}

#[derive(Clone)]
struct Api {
    limit: Limit,
    /// The share of attempts that get a 429 whatever the rate.
    strays: f64,
    latency: f64,
    has_header: bool,
    tokens: Option<(f64, f64)>,
    windows: HashMap<u64, usize>,
    running: Vec<f64>,
}

impl Serve for Api {
    fn serve(&mut self, now: f64, request: &Request<String>, random: &mut Random) -> Answer {
        let end = now + self.latency * random.random_range(0.5..1.5);
        let mut wait = 1.0;
        let mut quota = None;
        let is_admitted = match self.limit {
            _ if request.headers().contains_key("unlimited") => true,
            _ if random.random_bool(self.strays) => false,
            Limit::Unlimited => true,
            Limit::Bucket { rate, burst, halved: [from, to] } => {
                let rate = if (from..to).contains(&now) { rate / 2.0 } else { rate };
                let (tokens, at) = self.tokens.unwrap_or((burst, now));
                let tokens = (tokens + (now - at) * rate).min(burst);
                let is_admitted = tokens >= 1.0 - 1e-9;
                self.tokens = Some((tokens - f64::from(is_admitted), now));
                wait = (1.0 - tokens) / rate;
                is_admitted
            }
            Limit::Window { size, seconds, reports } => {
                let used = self.windows.entry((now / seconds) as u64).or_default();
                *used += 1;
                wait = seconds - now % seconds;
                quota = reports.then(|| size.saturating_sub(*used));
                *used <= size
            }
            Limit::InFlight(most) => {
                self.running.retain(|&ends| ends > now);
                let is_admitted = self.running.len() < most;
                self.running.extend(is_admitted.then_some(end));
                is_admitted
            }
        };
        let mut response = page(if is_admitted { 200 } else { 429 });
        let seconds = (wait.ceil() as u64).max(1).into();
        if let Some(remaining) = quota {
            response.headers_mut().insert("x-ratelimit-remaining", remaining.into());
            response.headers_mut().insert("x-ratelimit-reset", Clone::clone(&seconds));
        }
        if !is_admitted && self.has_header {
            response.headers_mut().insert("retry-after", seconds);
        }
        (if is_admitted { end } else { end.min(now + 0.015) }, Ok(response))
    }
}

#[derive(Clone)]
pub struct Scenario {
    pub name: String,
    api: Api,
    traffic: Traffic,
    /// The least time that the batch could take. `None` measures against the unpaced client.
    ideal: Option<f64>,
    /// The most attempts rejected, in percent, and the most time over the ideal.
    pub target: Option<[f64; 2]>,
}

impl Scenario {
    pub fn run(&self, contender: Contender, seed: u64) -> Log {
        world::run(
            self.api.clone(),
            &self.traffic,
            |server, seed| wrap(contender, RetryPolicy::http().seed(seed), server),
            seed,
        )
    }

    /// Failed jobs and rejected attempts in percent, and time over the ideal.
    pub fn measure(&self, contender: Contender, seeds: Range<u64>) -> [f64; 3] {
        let time = |log: &Log| log.calls.iter().map(|call| call.end).fold(0.0, f64::max);
        world::mean(seeds, |seed| {
            let log = self.run(contender, seed);
            let ideal = self.ideal.unwrap_or_else(|| time(&self.run(Contender::Unpaced, seed)));
            [world::failed(&log.calls), world::failed(&log.attempts), time(&log) / ideal]
        })
    }

    pub fn is_met_by(&self, [failed, rejected, time]: [f64; 3]) -> bool {
        self.target
            .is_none_or(|[most, longest]| failed < 0.05 && rejected <= most && time <= longest)
    }

    fn aim(self, rejected: f64, time: f64) -> Self {
        Self { target: Some([rejected, time]), ..self }
    }

    fn with(mut self, note: &str, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        Self { name: format!("{}, {note}", self.name), ..self }
    }

    fn without_header(self) -> Self {
        self.with("no header", |scenario| scenario.api.has_header = false)
    }

    fn shared_by(self, count: usize) -> Self {
        self.with(&format!("{count} clients"), |scenario| {
            if let Traffic::Closed { clients, .. } = &mut scenario.traffic {
                *clients = count;
            }
        })
    }
}

fn wrap(
    contender: Contender,
    policy: RetryPolicy<tower_again::http::Http>,
    server: Client,
) -> Client {
    match contender {
        Contender::Unpaced => Client::new(RetryLayer::new(policy).layer(server)),
        Contender::Aws => {
            Client::new(RetryLayer::new(policy.without_budget()).layer(aws::limit(server)))
        }
        Contender::Paced => Client::new(RetryLayer::new(policy.paced()).layer(server)),
    }
}

fn batch(name: String, limit: Limit, jobs: usize, workers: usize, ideal: Option<f64>) -> Scenario {
    let api = Api {
        limit,
        strays: 0.0,
        latency: 0.010,
        has_header: true,
        tokens: None,
        windows: HashMap::new(),
        running: Vec::new(),
    };
    Scenario {
        name,
        api,
        traffic: Traffic::Closed { jobs, workers, clients: 1 },
        ideal,
        target: None,
    }
}

fn bucket(rate: f64, burst: f64, workers: usize, jobs: usize) -> Scenario {
    let count = if jobs == 2000 { String::new() } else { format!(", {jobs} jobs") };
    let name = format!("{rate}/s, burst {burst}, {workers} workers{count}");
    batch(
        name,
        Limit::Bucket { rate, burst, halved: [0.0; 2] },
        jobs,
        workers,
        Some((jobs as f64 - burst) / rate),
    )
}

fn window(size: usize, seconds: f64, workers: usize, reports: bool) -> Scenario {
    let name = format!(
        "{size} in each {seconds} s, {workers} workers{}",
        if reports { ", quota headers" } else { "" }
    );
    let ideal = (2000_usize.div_ceil(size) - 1) as f64 * seconds;
    batch(name, Limit::Window { size, seconds, reports }, 2000, workers, Some(ideal))
}

fn in_flight(most: usize, latency: f64) -> Scenario {
    let ideal = 2000.0 * latency / most as f64;
    let scenario = batch(format!("{most} in flight"), Limit::InFlight(most), 2000, 50, Some(ideal));
    scenario
        .with(&format!("{} ms calls", latency * 1e3), |scenario| scenario.api.latency = latency)
        .without_header()
}

fn strays(percent: f64) -> Scenario {
    let scenario = batch(format!("{percent}% stray 429s"), Limit::Unlimited, 20_000, 50, None);
    scenario.with("20000 jobs: time over unpaced", |scenario| scenario.api.strays = percent / 100.0)
}

pub fn halving() -> Scenario {
    bucket(100.0, 20.0, 50, 6000).with("50/s from second 20 to 40", |scenario| {
        scenario.api.limit = Limit::Bucket { rate: 100.0, burst: 20.0, halved: [20.0, 40.0] };
        scenario.ideal = Some(69.8);
    })
}

pub fn tuned() -> Vec<Scenario> {
    let base = || bucket(100.0, 20.0, 50, 2000);
    vec![
        base().aim(5.0, 1.1),
        base().without_header().aim(5.0, 1.1),
        bucket(5.0, 5.0, 50, 2000).aim(5.0, 1.1),
        bucket(100.0, 20.0, 500, 2000).aim(22.0, 1.2),
        window(60, 60.0, 50, false).aim(10.0, 1.05),
        window(60, 60.0, 50, true).aim(3.0, 1.05),
        halving().aim(2.0, 1.1),
        base().shared_by(10).aim(10.0, 1.25),
        in_flight(10, 0.1).aim(4.0, 1.5),
        strays(1.0).aim(100.0, 1.02),
        strays(5.0).aim(100.0, 1.02),
        strays(40.0).aim(100.0, 3.0),
        bucket(20.0, 1.0, 50, 500),
        bucket(1000.0, 100.0, 200, 20_000),
        bucket(0.5, 3.0, 20, 500),
        window(100, 1.0, 64, false),
        window(250, 10.0, 30, false).without_header(),
        strays(65.0),
    ]
}

fn untuned() -> Vec<Scenario> {
    vec![
        bucket(3000.0, 500.0, 300, 40_000),
        bucket(30.0, 60.0, 8, 2000),
        bucket(2.0, 1.0, 10, 500).without_header(),
        bucket(10.0, 10.0, 1, 500),
        bucket(40.0, 10.0, 100, 2000).with("2 s calls", |scenario| scenario.api.latency = 2.0),
        bucket(200.0, 20.0, 60, 6000).shared_by(3),
        bucket(50.0, 10.0, 40, 2000).with("3% strays", |scenario| scenario.api.strays = 0.03),
        window(40, 5.0, 20, false),
        window(20, 60.0, 10, false),
        window(100, 15.0, 300, true),
        window(200, 30.0, 40, true).shared_by(4),
        in_flight(4, 0.5),
        strays(15.0),
        strays(50.0),
    ]
}

/// The median and longest time of unlimited tenants' calls, beside one that is limited.
pub fn other_tenants(contender: Contender, seed: u64) -> [f64; 2] {
    let is_limited = |start: f64| ((start * 1e3).round() as u64).is_multiple_of(2);
    let by_tenant = |server, seed| {
        let policy = RetryPolicy::http()
            .seed(seed)
            .budget_key(|head| head.header("unlimited").is_some().to_string());
        Client::new(wrap(contender, policy, server).map_request(
            move |mut request: Request<String>| {
                if !is_limited(*request.extensions().get().unwrap()) {
                    request.headers_mut().insert("unlimited", 1.into());
                }
                request
            },
        ))
    };
    let traffic = Traffic::Open { rate: 400.0, seconds: 10.0, clients: 1 };
    let mut calls = world::run(bucket(100.0, 20.0, 0, 0).api, &traffic, by_tenant, seed).calls;
    calls.retain(|call| !is_limited(call.start));
    [0.5, 1.0].map(|share| 1e3 * world::quantile(&calls, share))
}

/// Failed calls in percent, attempts a call, and attempts sent past the deadline.
pub fn open_load(contender: Contender, seed: u64) -> [f64; 3] {
    let limited = |server, seed| {
        wrap(contender, RetryPolicy::http().seed(seed).max_elapsed(Duration::from_secs(5)), server)
    };
    let traffic = Traffic::Open { rate: 200.0, seconds: 60.0, clients: 1 };
    let log = world::run(bucket(100.0, 20.0, 0, 0).api, &traffic, limited, seed);
    let is_late = |attempt: &&Span| attempt.start - attempt.call_start > 5.001;
    let late = log.attempts.iter().filter(is_late).count();
    [world::failed(&log.calls), log.attempts.len() as f64 / log.calls.len() as f64, late as f64]
}

pub fn print_tables(seeds: Range<u64>) {
    const ALL: [Contender; 3] = [Contender::Unpaced, Contender::Aws, Contender::Paced];
    let row = |name: &str, cells: [String; 3], target: &str| {
        println!("| {name} | {} | {target} |", cells.join(" | "))
    };
    for (title, scenarios) in [("Tuned on", tuned()), ("Not tuned on", untuned())] {
        println!(
            "\n| {title} | Unpaced | AWS adaptive | `paced()` | Target |\n|---|--:|--:|--:|--:|"
        );
        for scenario in &scenarios {
            let figures =
                world::in_parallel(ALL, |contender| scenario.measure(contender, seeds.clone()));
            let missed = if scenario.is_met_by(figures[2]) { "" } else { " (missed)" };
            let target = scenario.target.map_or(String::new(), |target| match target {
                [100.0, time] => format!("{time:.2}{missed}"),
                [rejected, time] => format!("0 / {rejected} / {time:.2}{missed}"),
            });
            row(
                &scenario.name,
                figures.map(|[failed, rejected, time]| {
                    format!("{failed:.1} / {rejected:.1} / {time:.2}")
                }),
                &target,
            );
        }
    }
    println!(
        "\n| Open load | Unpaced | AWS adaptive | `paced()` | Target |\n|---|--:|--:|--:|--:|"
    );
    let tenants =
        ALL.map(|contender| world::mean(seeds.clone(), |seed| other_tenants(contender, seed)));
    row(
        "One tenant limited: the others' median / longest call, in ms",
        tenants.map(|[median, longest]| format!("{median:.0} / {longest:.0}")),
        "10 / 15",
    );
    let open = ALL.map(|contender| world::mean(seeds.clone(), |seed| open_load(contender, seed)));
    let cell =
        |[failed, attempts, late]: [f64; 3]| format!("{failed:.1} / {attempts:.2} / {late:.0}");
    row(
        "Twice the limit, `max_elapsed` 5 s: failed % / attempts a call / late",
        open.map(cell),
        "55 / 1.1 / 0",
    );
}
