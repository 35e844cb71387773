//! Simulated servers and traffic around the real layer, on a paused clock. Times are in seconds.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use http::{Request, Response};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tokio::{
    runtime::{Builder, Runtime},
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tower::{BoxError, ServiceExt, service_fn, util::BoxCloneService};

pub type Client = BoxCloneService<Request<String>, Response<String>, BoxError>;

pub type Random = Xoshiro256PlusPlus;

/// When an attempt ends, and how.
pub type Answer = (f64, Result<Response<String>, BoxError>);

pub trait Serve: Send + 'static {
    fn serve(&mut self, now: f64, request: &Request<String>, random: &mut Random) -> Answer;
}

/// Any status but 200 comes with an error page.
pub fn page(status: u16) -> Response<String> {
    let body = if status == 200 { "" } else { "<html><body>Try again later</body></html>" };
    Response::builder().status(status).body(body.into()).unwrap()
}

#[derive(Clone)]
pub enum Traffic {
    /// Poisson arrivals, each at a random client.
    Open { rate: f64, seconds: f64, clients: usize },
    /// Workers that share the clients evenly, and take jobs until none are left.
    Closed { jobs: usize, workers: usize, clients: usize },
}

#[derive(Clone, Copy)]
pub struct Span {
    pub start: f64,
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

/// The percentage of `spans` that failed.
pub fn failed(spans: &[Span]) -> f64 {
    100.0 * spans.iter().filter(|span| !span.ok).count() as f64 / spans.len() as f64
}

/// The time within which `share` of `spans` ended.
pub fn quantile(spans: &[Span], share: f64) -> f64 {
    let mut times: Vec<f64> = spans.iter().map(|span| span.end - span.start).collect();
    times.sort_by(f64::total_cmp);
    times[((times.len() - 1) as f64 * share) as usize]
}

/// Measures each of `items` on a thread of its own.
pub fn in_parallel<T: Send, R: Send, const N: usize>(
    items: [T; N],
    measure: impl Fn(T) -> R + Sync,
) -> [R; N] {
    thread::scope(|scope| {
        items.map(|item| scope.spawn(|| measure(item))).map(|run| run.join().unwrap())
    })
}

/// The mean of each figure over `seeds`.
pub fn mean<const N: usize>(seeds: Range<u64>, measure: impl Fn(u64) -> [f64; N]) -> [f64; N] {
    let runs: Vec<[f64; N]> = seeds.map(measure).collect();
    std::array::from_fn(|index| runs.iter().map(|run| run[index]).sum::<f64>() / runs.len() as f64)
}

struct World {
    server: Box<dyn Serve>,
    random: Random,
    log: Log,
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
        let start = self.now();
        let call_start = *request.extensions().get().unwrap();
        let (end, outcome) = {
            let World { server, random, log } = &mut *self.world.lock().unwrap();
            let (end, outcome) = server.serve(start, &request, random);
            let ok = outcome.as_ref().is_ok_and(|response| response.status() == 200);
            log.attempts.push(Span { start, end, ok, call_start });
            (end, outcome)
        };
        self.until(end).await;
        outcome
    }

    async fn call(self, client: Client) {
        let start = self.now();
        let request = Request::get("http://server/").extension(start).body(String::new()).unwrap();
        let ok = client.oneshot(request).await.is_ok_and(|response| response.status().is_success());
        let span = Span { start, end: self.now(), ok, call_start: start };
        self.world.lock().unwrap().log.calls.push(span);
    }
}

pub fn paused_runtime() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

/// `wrap` puts a policy, with the given seed, around one client's way to the server.
pub fn run(
    server: impl Serve,
    traffic: &Traffic,
    wrap: impl Fn(Client, u64) -> Client,
    seed: u64,
) -> Log {
    paused_runtime().block_on(async {
        let random = Xoshiro256PlusPlus::seed_from_u64(seed);
        let world = World { server: Box::new(server), random, log: Log::default() };
        let stage = Stage { world: Arc::new(Mutex::new(world)), epoch: Instant::now() };
        let client = |index: usize| {
            let stage = stage.clone();
            wrap(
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
            Traffic::Closed { jobs, workers, clients } => {
                let clients: Vec<Client> = (0..clients).map(client).collect();
                let queue = Arc::new(Mutex::new(0..jobs));
                for client in clients.iter().cycle().take(workers) {
                    let stage = stage.clone();
                    let client = client.clone();
                    let queue = queue.clone();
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

pub fn exponential(random: &mut Random, rate: f64) -> f64 {
    -(1.0 - random.random::<f64>()).ln() / rate
}
