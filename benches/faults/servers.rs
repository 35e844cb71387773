//! The failing servers that budgets are measured against.

use std::{io, ops::Range};

use http::Request;
use rand::RngExt;
use tower::timeout::error::Elapsed;

use super::world::{Answer, Random, Serve, exponential, page};

const ATTEMPT_TIMEOUT: f64 = 0.5;

#[derive(Clone)]
pub enum Server {
    /// Fails a share of attempts, and all of them during `outage`. Attempts take `latency` ± 50%.
    Flaky { share: f64, outage: Range<f64>, latency: f64 },
    /// Resets every connection during `outage`.
    Restarting { outage: Range<f64> },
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

pub struct Running {
    server: Server,
    served: usize,
    /// When the queue empties, or when the rate limiter's bucket is full again.
    busy_until: f64,
}

impl Server {
    pub fn start(&self) -> Running {
        Running { server: self.clone(), served: 0, busy_until: 0.0 }
    }
}

impl Serve for Running {
    fn serve(&mut self, now: f64, _: &Request<String>, random: &mut Random) -> Answer {
        let spread = random.random_range(0.5..1.5);
        let quick = now + 0.010 * spread;
        let begins = self.busy_until.max(now);
        let status = |fails| Ok(page(if fails { 503 } else { 200 }));
        let timeout = || (now + ATTEMPT_TIMEOUT, Err(Elapsed::new().into()));
        self.served += 1;
        match self.server.clone() {
            Server::Flaky { share, outage, latency } => {
                (now + latency * spread, status(random.random_bool(share) || outage.contains(&now)))
            }
            Server::Restarting { outage } if outage.contains(&now) => {
                (quick, Err(io::Error::from(io::ErrorKind::ConnectionReset).into()))
            }
            Server::Hanging { share } if random.random_bool(share) => timeout(),
            Server::Restarting { .. } | Server::Hanging { .. } => (quick, status(false)),
            Server::OneIn(n) => (quick, status(self.served % n == 1)),
            Server::RateLimited { rate, burst } if begins - now > (burst - 1.0) / rate => {
                let mut response = page(429);
                response.headers_mut().insert("retry-after", 1.into());
                (quick, Ok(response))
            }
            Server::RateLimited { rate, .. } => {
                self.busy_until = begins + 1.0 / rate;
                (quick, status(false))
            }
            Server::Fifo { capacity, dip } => {
                let capacity = if dip.contains(&begins) { capacity / 2.0 } else { capacity };
                self.busy_until = begins + exponential(random, capacity);
                let is_in_time = self.busy_until <= now + ATTEMPT_TIMEOUT;
                if is_in_time { (self.busy_until, status(false)) } else { timeout() }
            }
            Server::Shedding => {
                let rejects = begins - now > 0.020;
                self.busy_until = begins + if rejects { 0.0001 } else { 0.001 };
                (self.busy_until, status(rejects))
            }
        }
    }
}
