use std::{
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{
    backoff::Backoff,
    budget::{Budget, StandardBudget},
    event::Event,
    jitter::{Jitter, RandomSource},
    pace::{Pace, Position},
    policy::{Attempt, Decision, Policy},
};
use crate::lock;

type Hook = dyn Fn(&Event<'_>) + Send + Sync;

/// The standard [`Policy`]. `C` says what is retried: HTTP, gRPC, or what a closure picks out.
///
/// By default it makes 3 retries, after 100, 200 and 400 ms ± 50%, under a [`StandardBudget`].
/// Clones share the budget, the random source and the memory limit for request bodies.
#[derive(Clone)]
#[must_use]
pub struct RetryPolicy<C> {
    pub(crate) protocol: C,
    pub(crate) rules: Rules,
}

/// The settings that every protocol shares.
#[derive(Clone)]
pub(crate) struct Rules {
    pub(crate) pace: Pace,
    pub(crate) max_retries: u32,
    pub(crate) max_elapsed: Option<Duration>,
    pub(crate) budget: Option<Arc<dyn Budget>>,
    hook: Option<Arc<Hook>>,
}

impl<C> RetryPolicy<C> {
    pub(crate) fn with_protocol(protocol: C) -> Self {
        let rules = Rules {
            pace: Pace::default(),
            max_retries: 3,
            max_elapsed: None,
            budget: Some(Arc::new(StandardBudget::new())),
            hook: None,
        };
        Self { protocol, rules }
    }

    /// Sets the [schedule](crate::backoff). Default: exponential from 100 ms.
    pub fn backoff(mut self, backoff: impl Backoff) -> Self {
        self.rules.pace.backoff = Arc::new(backoff);
        self
    }

    /// Sets the [jitter](crate::jitter). Default: ± 50%.
    pub fn jitter(mut self, jitter: impl Jitter) -> Self {
        self.rules.pace.jitter = Arc::new(jitter);
        self
    }

    /// Sets where jitter gets its numbers. Default: the thread's generator.
    pub fn random_source(mut self, source: impl RandomSource) -> Self {
        self.rules.pace.random = Arc::new(source);
        self
    }

    /// Makes the jitter repeatable. Calls and clones draw in turn from one sequence.
    pub fn seed(self, seed: u64) -> Self {
        let generator = Mutex::new(Xoshiro256PlusPlus::seed_from_u64(seed));
        self.random_source(move || lock(&generator).random::<f64>())
    }

    /// Allows this many retries, so one more attempt. Default: 3.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.rules.max_retries = retries;
        self
    }

    /// Limits each backoff, jitter included. A server's hint comes on top. Default: 10 s.
    pub fn max_delay(mut self, delay: Duration) -> Self {
        self.rules.pace.max_delay = delay;
        self
    }

    /// Starts no wait that would end more than `elapsed` after the call began. Default: no limit.
    ///
    /// It does not cut off an attempt. A timeout layer does that.
    pub fn max_elapsed(mut self, elapsed: Duration) -> Self {
        self.rules.max_elapsed = Some(elapsed);
        self
    }

    /// Limits the sum of the waits that a server asks of one call. Default: 60 s.
    ///
    /// A response whose hint would pass the limit is returned at once.
    pub fn max_hinted_wait(mut self, total: Duration) -> Self {
        self.rules.pace.max_hinted_wait = total;
        self
    }

    /// Replaces the [budget](crate::budget). Give several policies one `Arc` to share it.
    pub fn budget(mut self, budget: Arc<dyn Budget>) -> Self {
        self.rules.budget = Some(budget);
        self
    }

    /// Removes the budget, so that an outage multiplies the load by `max_retries + 1`.
    pub fn without_budget(mut self) -> Self {
        self.rules.budget = None;
        self
    }

    /// Calls `hook` on each retry and each giving-up, in place of any earlier hook.
    pub fn on_event(mut self, hook: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
        self.rules.hook = Some(Arc::new(hook));
        self
    }
}

impl<C> Policy for RetryPolicy<C> {
    type Protocol = C;
    type State = Position;

    fn protocol(&self) -> &C {
        &self.protocol
    }

    fn max_retries(&self, _: &Attempt<'_>) -> u32 {
        self.rules.max_retries
    }

    fn decide(&self, position: &mut Position, attempt: &Attempt<'_>) -> Decision {
        self.rules.pace.next(position, attempt.hint)
    }

    fn max_elapsed(&self) -> Option<Duration> {
        self.rules.max_elapsed
    }

    fn budget(&self) -> Option<&Arc<dyn Budget>> {
        self.rules.budget.as_ref()
    }

    fn observe(&self, event: &Event<'_>) {
        if let Some(hook) = &self.rules.hook {
            hook(event);
        }
    }
}

impl<C> fmt::Debug for RetryPolicy<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RetryPolicy")
            .field("max_retries", &self.rules.max_retries)
            .field("max_delay", &self.rules.pace.max_delay)
            .field("max_elapsed", &self.rules.max_elapsed)
            .field("budget", &self.rules.budget.is_some())
            .finish_non_exhaustive()
    }
}
