//! Turns a schedule, its jitter and a server's hints into one wait.

use std::{sync::Arc, time::Duration};

use super::{
    backoff::{Backoff, Exponential},
    event::StopReason,
    jitter::{Jitter, Proportional, RandomSource, Wait},
};

pub(super) const MAX_HINTED_WAIT: Duration = Duration::from_secs(60);

/// A wait that a server asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hint {
    /// `Retry-After` and its kin. The standard policy adds its backoff.
    AtLeast(Duration),
    /// gRPC pushback. The standard policy adds nothing and restarts its schedule.
    Exactly(Duration),
}

impl Hint {
    pub(crate) fn wait(self) -> Duration {
        let (Self::AtLeast(wait) | Self::Exactly(wait)) = self;
        wait
    }
}

#[derive(Clone)]
pub(crate) struct Schedule {
    pub(crate) backoff: Arc<dyn Backoff>,
    pub(crate) jitter: Arc<dyn Jitter>,
    pub(crate) random: Arc<dyn RandomSource>,
    pub(crate) max_delay: Duration,
    pub(crate) max_hinted_wait: Duration,
}

impl Default for Schedule {
    fn default() -> Self {
        Self {
            backoff: Arc::new(Exponential::new(Duration::from_millis(100))),
            jitter: Arc::new(Proportional::default()),
            random: Arc::new(rand::random::<f64>),
            max_delay: Duration::from_secs(10),
            max_hinted_wait: MAX_HINTED_WAIT,
        }
    }
}

/// What a config or one of its routes changes in a schedule.
#[derive(Clone, Default)]
#[expect(missing_debug_implementations, reason = "it holds closures")]
pub struct Changes {
    pub(crate) backoff: Option<Arc<dyn Backoff>>,
    pub(crate) jitter: Option<Arc<dyn Jitter>>,
    pub(crate) max_delay: Option<Duration>,
    pub(crate) max_hinted_wait: Option<Duration>,
}

impl Changes {
    pub(crate) fn made_to(&self, schedule: &Schedule) -> Schedule {
        Schedule {
            backoff: Arc::clone(self.backoff.as_ref().unwrap_or(&schedule.backoff)),
            jitter: Arc::clone(self.jitter.as_ref().unwrap_or(&schedule.jitter)),
            random: Arc::clone(&schedule.random),
            max_delay: self.max_delay.unwrap_or(schedule.max_delay),
            max_hinted_wait: self.max_hinted_wait.unwrap_or(schedule.max_hinted_wait),
        }
    }
}

/// How far one call has come along the schedule of a [`RetryPolicy`](crate::RetryPolicy).
#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    step: u32,
    previous: Option<Duration>,
    hinted: Duration,
}

impl Schedule {
    pub(crate) fn next(
        &self,
        position: &mut Position,
        hint: Option<Hint>,
    ) -> Result<Duration, StopReason> {
        let asked = hint.map_or(Duration::ZERO, Hint::wait);
        let hinted = position.hinted.saturating_add(asked);
        if hinted > self.max_hinted_wait {
            return Err(StopReason::HintTooLong);
        }
        if let Some(Hint::Exactly(_)) = hint {
            *position = Position { hinted, ..Position::default() };
            return Ok(asked);
        }
        let step = position.step.saturating_add(1);
        let backoff = self.jittered(step, position.previous);
        *position = Position { step, previous: Some(backoff), hinted };
        Ok(asked.saturating_add(backoff))
    }

    fn jittered(&self, step: u32, previous: Option<Duration>) -> Duration {
        let first = self.backoff.wait(1);
        let wait = Wait {
            scheduled: self.backoff.wait(step).min(self.max_delay),
            first,
            previous: previous.unwrap_or(first),
            max_delay: self.max_delay,
        };
        // Unlike `clamp`, `max` turns NaN into 0.
        let random = f64::max(self.random.draw(), 0.0).min(1.0);
        self.jitter.apply(wait, random).min(self.max_delay)
    }
}
