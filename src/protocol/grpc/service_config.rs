//! A gRPC service config as a policy.

use std::{fmt, sync::Arc, time::Duration};

use super::{protocol::Grpc, rules::ByMethod};
use crate::decide::{
    backoff::{Exponential, scale},
    budget::Budget,
    event::Event,
    jitter::Proportional,
    policy::{Attempt, Decision, Policy},
    schedule::{Position, Schedule},
    standard::RetryPolicy,
};

/// A6 spreads each wait by this share, after `maxBackoff` has been applied.
const JITTER: f64 = 0.2;

/// A [`Policy`] read from a gRPC service config: `retryPolicy`, `hedgingPolicy`, `timeout`,
/// `waitForReady` and `retryThrottling`.
///
/// Naming a method in a `retryPolicy` declares it safe to retry on that policy's codes. Any other
/// method is retried only when it never arrived, as [`RetryPolicy::grpc`] would retry it.
#[derive(Clone)]
#[must_use]
pub struct ServiceConfig {
    pub(super) base: RetryPolicy<Grpc>,
    pub(super) schedules: ByMethod<Option<Retries>>,
}

#[derive(Clone)]
pub(super) struct Retries {
    pub(super) max_retries: u32,
    pub(super) backoff: Arc<Exponential>,
    pub(super) max_backoff: Duration,
}

impl ServiceConfig {
    /// Changes what a service config does not cover, such as the hook, the seed or the body limits.
    ///
    /// ```
    /// # let config = tower_again::grpc::ServiceConfig::from_json("{}").unwrap();
    /// let config = config.customize(|policy| policy.on_event(|event| println!("{event:?}")));
    /// ```
    pub fn customize(self, change: impl FnOnce(RetryPolicy<Grpc>) -> RetryPolicy<Grpc>) -> Self {
        Self { base: change(self.base), ..self }
    }

    fn schedule(&self, attempt: &Attempt<'_>) -> Option<&Retries> {
        self.schedules.get(attempt.path)?.as_ref()
    }
}

impl Policy for ServiceConfig {
    type Protocol = Grpc;
    #[doc(hidden)]
    type State = Position;

    fn protocol(&self) -> &Grpc {
        self.base.protocol()
    }

    fn max_retries(&self, attempt: &Attempt<'_>) -> u32 {
        self.schedule(attempt)
            .map_or(self.base.settings.max_retries, |schedule| schedule.max_retries)
    }

    fn decide(&self, position: &mut Position, attempt: &Attempt<'_>) -> Decision {
        let Some(schedule) = self.schedule(attempt) else {
            return self.base.decide(position, attempt);
        };
        let own = Schedule {
            backoff: schedule.backoff.clone(),
            jitter: Arc::new(Proportional::new(JITTER)),
            max_delay: scale(schedule.max_backoff, 1.0 + JITTER),
            ..self.base.settings.schedule.clone()
        };
        self.base.settings.decide(&own, position, attempt)
    }

    fn max_elapsed(&self) -> Option<Duration> {
        self.base.settings.max_elapsed
    }

    fn max_hinted_wait(&self) -> Duration {
        self.base.settings.schedule.max_hinted_wait
    }

    fn budget(&self) -> Option<&Arc<dyn Budget>> {
        self.base.settings.budget.as_ref()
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
