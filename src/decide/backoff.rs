//! Schedules: how long to wait before each retry, before jitter and `max_delay` apply.
//!
//! Retries count from 1, and the first wait is always the first argument. So the textbook
//! `2^attempt` counts from 0 here, and `attempt²` from 1. All arithmetic saturates.

use std::time::Duration;

use super::setting::{InvalidSetting, or_panic, require};

/// A schedule. Any `Fn(u32) -> Duration` is one.
pub trait Backoff: Send + Sync + 'static {
    /// The wait before retry number `retry`: 1, 2, 3 ...
    fn wait(&self, retry: u32) -> Duration;
}

impl<F: Fn(u32) -> Duration + Send + Sync + 'static> Backoff for F {
    fn wait(&self, retry: u32) -> Duration {
        self(retry)
    }
}

/// No wait.
#[derive(Clone, Copy, Debug)]
pub struct NoBackoff;

impl Backoff for NoBackoff {
    fn wait(&self, _: u32) -> Duration {
        Duration::ZERO
    }
}

/// The same wait every time.
#[derive(Clone, Copy, Debug)]
pub struct Constant(Duration);

impl Constant {
    /// Waits `wait` before every retry.
    pub const fn new(wait: Duration) -> Self {
        Self(wait)
    }
}

impl Backoff for Constant {
    fn wait(&self, _: u32) -> Duration {
        self.0
    }
}

/// Each wait is the previous one plus a step.
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    first: Duration,
    step: Duration,
}

impl Linear {
    /// Waits `first`, `first + step`, `first + 2 × step` ...
    pub const fn new(first: Duration, step: Duration) -> Self {
        Self { first, step }
    }
}

impl Backoff for Linear {
    fn wait(&self, retry: u32) -> Duration {
        self.first.saturating_add(self.step.saturating_mul(retry.saturating_sub(1)))
    }
}

/// Each wait is the sum of the previous two.
#[derive(Clone, Copy, Debug)]
pub struct Fibonacci {
    first: Duration,
    second: Duration,
}

impl Fibonacci {
    /// Waits `first`, `second`, `first + second` ...
    pub const fn new(first: Duration, second: Duration) -> Self {
        Self { first, second }
    }
}

impl Backoff for Fibonacci {
    fn wait(&self, retry: u32) -> Duration {
        /// Even a sequence that starts 1 ns, 0 ns has reached `Duration::MAX` by this term.
        const SATURATED: u32 = 150;
        let terms = 1..retry.min(SATURATED);
        terms.fold((self.first, self.second), |(a, b), _| (b, a.saturating_add(b))).0
    }
}

/// The wait before retry n is n² × base.
#[derive(Clone, Copy, Debug)]
pub struct Quadratic(Polynomial);

impl Quadratic {
    /// Waits `base`, `4 × base`, `9 × base` ...
    pub const fn new(base: Duration) -> Self {
        Self(Polynomial::new(base, 2))
    }
}

impl Backoff for Quadratic {
    fn wait(&self, retry: u32) -> Duration {
        self.0.wait(retry)
    }
}

/// The wait before retry n is n^degree × base.
#[derive(Clone, Copy, Debug)]
pub struct Polynomial {
    base: Duration,
    degree: u32,
}

impl Polynomial {
    /// Waits `base`, `2^degree × base`, `3^degree × base` ...
    pub const fn new(base: Duration, degree: u32) -> Self {
        Self { base, degree }
    }
}

impl Backoff for Polynomial {
    fn wait(&self, retry: u32) -> Duration {
        scale(self.base, f64::from(retry).powf(self.degree.into()))
    }
}

/// Each wait is the previous one times a factor.
#[derive(Clone, Copy, Debug)]
pub struct Exponential {
    base: Duration,
    factor: f64,
}

impl Exponential {
    /// Waits `base`, `2 × base`, `4 × base` ...
    pub const fn new(base: Duration) -> Self {
        Self { base, factor: 2.0 }
    }

    /// Multiplies by `factor` instead of 2.
    ///
    /// # Panics
    /// Unless `factor` is a finite number above 0.
    #[must_use]
    #[track_caller]
    pub fn factor(self, factor: f64) -> Self {
        or_panic(self.checked_factor(factor))
    }

    pub(crate) fn checked_factor(self, factor: f64) -> Result<Self, InvalidSetting> {
        require("factor", factor, factor.is_finite() && factor > 0.0, "a finite number above 0")?;
        Ok(Self { factor, ..self })
    }
}

impl Backoff for Exponential {
    fn wait(&self, retry: u32) -> Duration {
        scale(self.base, self.factor.powi(retry.saturating_sub(1).try_into().unwrap_or(i32::MAX)))
    }
}

/// `Duration::mul_f64` that saturates instead of panicking.
pub(crate) fn scale(duration: Duration, factor: f64) -> Duration {
    if duration.is_zero() || factor == 1.0 {
        return duration;
    }
    Duration::try_from_secs_f64(duration.as_secs_f64() * factor).unwrap_or(Duration::MAX)
}
