//! Simulated servers and traffic around the real layer, on a paused clock. Times are in seconds.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use http::{Request, Response};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tokio::{
    runtime::{Builder, Runtime},
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tower::{BoxError, ServiceExt, service_fn};

use super::clients::{Client, Contender};

const ATTEMPT_TIMEOUT: f64 = 0.5;

#[derive(Clone)]
pub enum Server {
    /// Fails a share of attempts, and all of them during `outage`. Attempts take `latency` ± 50%.
    Flaky { share: f64, outage: Range<f64>, latency: f64 },
    /// Lets a share of attempts time out.
    Hanging { share: f64 },
    /// Fails every nth attempt, like one dead backend behind a round-robin balancer.
    OneIn(usize),
    /// Answers 429 with `Retry-After: 1` beyond its rate and burst.
    RateLimited { rate: f64, burst: f64 },
    /// One queue with exponential service times, at half its capacity during `dip`. It goes on
    /// serving attempts that have timed out.
    Fifo { capacity: f64, dip: Range<f64> },
    /// Serves in 1 ms, and rejects in 0.1 ms when it has more than 20 ms of backlog.
    Shedding,
}

#[derive(Clone)]
pub enum Traffic {
    /// Poisson arrivals, each at a random client.
    Open { rate: f64, seconds: f64, clients: usize },
    /// Workers that share one client and take jobs until none are left.
    Closed { jobs: usize, workers: usize },
}

#[derive(Clone, Copy)]
pub struct Span {
    pub end: f64,
    pub ok: bool,
    /// When the call began that this is, or is an attempt of.
    pub call_start: f64,
}

#[derive(Default)]
pub struct Log {
    pub attempts: Vec<Span>,
    pub calls: Vec<Span>,
}

struct World {
    server: Server,
    random: Xoshiro256PlusPlus,
    /// When the queue empties, or when the rate limiter's bucket is full again.
    busy_until: f64,
    log: Log,
}

impl World {
    /// Returns when the attempt ends, and its status unless it times out.
    fn serve(&mut self, now: f64) -> (f64, Option<u16>) {
        let spread = self.random.random_range(0.5..1.5);
        let quick = now + 0.010 * spread;
        let status = |fails| Some(if fails { 503 } else { 200 });
        let begins = self.busy_until.max(now);
        match self.server.clone() {
            Server::Flaky { share, outage, latency } => (
                now + latency * spread,
                status(self.random.random_bool(share) || outage.contains(&now)),
            ),
            Server::Hanging { share } if self.random.random_bool(share) => {
                (now + ATTEMPT_TIMEOUT, None)
            }
            Server::Hanging { .. } => (quick, Some(200)),
            Server::OneIn(n) => (quick, status(self.log.attempts.len().is_multiple_of(n))),
            Server::RateLimited { rate, burst } if begins - now > (burst - 1.0) / rate => {
                (quick, Some(429))
            }
            Server::RateLimited { rate, .. } => {
                self.busy_until = begins + 1.0 / rate;
                (quick, Some(200))
            }
            Server::Fifo { capacity, dip } => {
                self.busy_until = begins
                    + exponential(
                        &mut self.random,
                        if dip.contains(&begins) { capacity / 2.0 } else { capacity },
                    );
                let limit = now + ATTEMPT_TIMEOUT;
                (self.busy_until.min(limit), (self.busy_until <= limit).then_some(200))
            }
            Server::Shedding => {
                let rejects = begins - now > 0.020;
                self.busy_until = begins + if rejects { 0.0001 } else { 0.001 };
                (self.busy_until, status(rejects))
            }
        }
    }
}

#[derive(Clone)]
struct Stage {
    world: Arc<Mutex<World>>,
    epoch: Instant,
}

impl Stage {
    fn now(&self) -> f64 {
        self.epoch.elapsed().as_secs_f64()
    }

    async fn until(&self, time: f64) {
        sleep_until(self.epoch + Duration::from_secs_f64(time)).await;
    }

    async fn attempt(self, request: Request<String>) -> Result<Response<String>, BoxError> {
        let (start, call_start) = (self.now(), *request.extensions().get().unwrap());
        let (end, status) = {
            let mut world = self.world.lock().unwrap();
            let (end, status) = world.serve(start);
            world.log.attempts.push(Span { end, ok: status == Some(200), call_start });
            (end, status)
        };
        self.until(end).await;
        let response =
            Response::builder().status(status.ok_or_else(tower::timeout::error::Elapsed::new)?);
        let response =
            if status == Some(429) { response.header("retry-after", 1) } else { response };
        Ok(response.body(String::new())?)
    }

    async fn call(self, client: Client) {
        let start = self.now();
        let request = Request::get("http://server/").extension(start).body(String::new()).unwrap();
        let ok = client.oneshot(request).await.is_ok_and(|response| response.status().is_success());
        let span = Span { end: self.now(), ok, call_start: start };
        self.world.lock().unwrap().log.calls.push(span);
    }
}

pub fn paused_runtime() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

pub fn run(server: &Server, traffic: &Traffic, contender: Contender, seed: u64) -> Log {
    paused_runtime().block_on(async {
        let random = Xoshiro256PlusPlus::seed_from_u64(seed);
        let world = World { server: server.clone(), random, busy_until: 0.0, log: Log::default() };
        let stage = Stage { world: Arc::new(Mutex::new(world)), epoch: Instant::now() };
        let client = |index: usize| {
            let stage = stage.clone();
            contender.wrap(
                Client::new(service_fn(move |request| stage.clone().attempt(request))),
                seed << 32 | index as u64 | 1 << 31,
            )
        };
        let mut tasks = JoinSet::new();
        match *traffic {
            Traffic::Open { rate, seconds, clients } => {
                let clients: Vec<Client> = (0..clients).map(client).collect();
                let mut arrivals = Xoshiro256PlusPlus::seed_from_u64(!seed);
                let mut time = 0.0;
                while time < seconds {
                    stage.until(time).await;
                    tasks.spawn(
                        stage.clone().call(clients[arrivals.random_range(..clients.len())].clone()),
                    );
                    time += exponential(&mut arrivals, rate);
                }
            }
            Traffic::Closed { jobs, workers } => {
                let (client, queue) = (client(0), Arc::new(Mutex::new(0..jobs)));
                for _ in 0..workers {
                    let (stage, client, queue) = (stage.clone(), client.clone(), queue.clone());
                    tasks.spawn(async move {
                        while queue.lock().unwrap().next().is_some() {
                            stage.clone().call(client.clone()).await;
                        }
                    });
                }
            }
        }
        tasks.join_all().await;
        std::mem::take(&mut stage.world.lock().unwrap().log)
    })
}

fn exponential(random: &mut Xoshiro256PlusPlus, rate: f64) -> f64 {
    -(1.0 - random.random::<f64>()).ln() / rate
}
