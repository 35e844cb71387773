//! The client rate limiter of the AWS SDKs' adaptive mode, after the rule in aws-smithy-runtime.
//!
//! Where that code would do worse, this does not follow it: a retry costs one token and not five, and a
//! waiting attempt gains from a rise in the rate.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::{Instant, sleep};
use tower::{ServiceExt, service_fn};

use super::world::Client;

const BETA: f64 = 0.7;
const SCALE: f64 = 0.4;
const SMOOTHING: f64 = 0.8;

#[derive(Default)]
struct Limiter {
    is_on: bool,
    rate: f64,
    tokens: f64,
    filled_at: f64,
    /// Answers a second, measured over half seconds.
    measured: f64,
    answers: f64,
    measured_at: f64,
    /// The rate and the time of the last throttle.
    peak: f64,
    throttled_at: f64,
}

impl Limiter {
    fn fill(&mut self, now: f64) {
        self.tokens = (self.tokens + (now - self.filled_at) * self.rate).min(self.rate.max(1.0));
        self.filled_at = now;
    }

    fn take(&mut self, now: f64) -> bool {
        self.fill(now);
        let is_taken = !self.is_on || self.tokens >= 1.0;
        self.tokens -= f64::from(self.is_on && is_taken);
        is_taken
    }

    fn hear(&mut self, now: f64, is_throttled: bool) {
        self.answers += 1.0;
        let half_second = (now * 2.0).floor() / 2.0;
        if half_second > self.measured_at {
            let latest = std::mem::take(&mut self.answers) / (half_second - self.measured_at);
            self.measured += SMOOTHING * (latest - self.measured);
            self.measured_at = half_second;
        }
        let wanted = if is_throttled {
            self.peak = if self.is_on { self.measured.min(self.rate) } else { self.measured };
            self.throttled_at = now;
            self.is_on = true;
            self.peak * BETA
        } else {
            let to_peak = (self.peak * (1.0 - BETA) / SCALE).cbrt();
            self.peak + SCALE * (now - self.throttled_at - to_peak).powi(3)
        };
        self.fill(now);
        self.rate = wanted.min(2.0 * self.measured).max(0.5);
    }
}

/// Limits the attempts that go to `server`.
pub fn limit(server: Client) -> Client {
    let limiter = Arc::new(Mutex::new(Limiter::default()));
    let epoch = Instant::now();
    let queue = Arc::new(tokio::sync::Mutex::new(()));
    Client::new(service_fn(move |request| {
        let server = server.clone();
        let limiter = limiter.clone();
        let queue = queue.clone();
        async move {
            let turn = queue.lock().await;
            while !limiter.lock().unwrap().take(epoch.elapsed().as_secs_f64()) {
                let rate = limiter.lock().unwrap().rate;
                sleep(Duration::from_secs_f64((0.25 / rate).min(0.1))).await;
            }
            drop(turn);
            let response = server.oneshot(request).await?;
            limiter.lock().unwrap().hear(epoch.elapsed().as_secs_f64(), response.status() == 429);
            Ok(response)
        }
    }))
}
