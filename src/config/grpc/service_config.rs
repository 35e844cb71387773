//! A gRPC service config as a policy.

use std::{fmt, sync::Arc, time::Duration};

use super::parse;
use crate::{
    Attempt, Decision, Event, InvalidSetting, Policy, RetryPolicy,
    backoff::{Exponential, scale},
    budget::Budget,
    decide::pace::{Pace, Position},
    grpc::{Grpc, methods::ByMethod},
    jitter::Proportional,
};

/// A6 spreads each wait by this share, after `maxBackoff` has been applied.
const JITTER: f64 = 0.2;

/// A [`Policy`] read from a gRPC service config: `retryPolicy`, `timeout` and `retryThrottling`.
///
/// Naming a method in a `retryPolicy` declares it safe to retry on that policy's codes. Any other
/// method is retried only when it never arrived, as [`RetryPolicy::grpc`] would retry it.
#[derive(Clone)]
#[must_use]
pub struct ServiceConfig {
    pub(super) base: RetryPolicy<Grpc>,
    pub(super) schedules: ByMethod<Option<Schedule>>,
}

#[derive(Clone)]
pub(super) struct Schedule {
    pub(super) max_retries: u32,
    pub(super) backoff: Arc<Exponential>,
    pub(super) max_backoff: Duration,
}

impl ServiceConfig {
    /// Reads a config of at most 4 MiB.
    ///
    /// # Errors
    /// If it is invalid. The error gives the JSON path and the rule that is broken.
    pub fn from_json(json: &str) -> Result<Self, InvalidSetting> {
        parse::service_config(json)
    }

    /// Changes what a service config does not cover, such as the hook, the seed or the body limits.
    ///
    /// ```
    /// # let config = tower_again::grpc::ServiceConfig::from_json("{}").unwrap();
    /// let config = config.customize(|policy| policy.on_event(|event| println!("{event:?}")));
    /// ```
    pub fn customize(self, change: impl FnOnce(RetryPolicy<Grpc>) -> RetryPolicy<Grpc>) -> Self {
        Self { base: change(self.base), ..self }
    }

    fn schedule(&self, attempt: &Attempt<'_>) -> Option<&Schedule> {
        self.schedules.get(attempt.path)?.as_ref()
    }
}

impl Policy for ServiceConfig {
    type Protocol = Grpc;
    type State = Position;

    fn protocol(&self) -> &Grpc {
        self.base.protocol()
    }

    fn max_retries(&self, attempt: &Attempt<'_>) -> u32 {
        self.schedule(attempt).map_or(self.base.rules.max_retries, |schedule| schedule.max_retries)
    }

    fn decide(&self, position: &mut Position, attempt: &Attempt<'_>) -> Decision {
        let Some(schedule) = self.schedule(attempt) else {
            return self.base.decide(position, attempt);
        };
        let pace = Pace {
            backoff: schedule.backoff.clone(),
            jitter: Arc::new(Proportional::new(JITTER)),
            max_delay: scale(schedule.max_backoff, 1.0 + JITTER),
            ..self.base.rules.pace.clone()
        };
        pace.next(position, attempt.hint)
    }

    fn max_elapsed(&self) -> Option<Duration> {
        self.base.rules.max_elapsed
    }

    fn budget(&self) -> Option<&Arc<dyn Budget>> {
        self.base.rules.budget.as_ref()
    }

    fn observe(&self, event: &Event<'_>) {
        self.base.observe(event);
    }
}

impl fmt::Debug for ServiceConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServiceConfig").finish_non_exhaustive()
    }
}
