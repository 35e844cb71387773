use std::{
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{
    backoff::Backoff,
    budget::Budget,
    event::Event,
    jitter::{Jitter, RandomSource},
    policy::{Attempt, Decision, Policy},
    schedule::{Position, Schedule},
};
use crate::lock;

type Hook = dyn Fn(&Event<'_>) + Send + Sync;
type ChooseWait = dyn Fn(&Attempt<'_>, Duration) -> Duration + Send + Sync;

/// The standard [`Policy`]. `C` says what is retried: HTTP, gRPC, or what a closure picks out.
///
/// By default it makes 3 retries, after 100, 200 and 400 ms ± 50%, under a
/// [`StandardBudget`](crate::budget::StandardBudget).
/// Clones share the budget, the random source and the memory limit for request bodies.
#[derive(Clone)]
#[must_use]
pub struct RetryPolicy<C> {
    pub(crate) protocol: C,
    pub(crate) settings: Settings,
}

/// The settings that every protocol shares.
#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) schedule: Schedule,
    pub(crate) max_retries: u32,
    pub(crate) max_elapsed: Option<Duration>,
    pub(crate) budget: Option<Arc<dyn Budget>>,
    hook: Option<Arc<Hook>>,
    choose_wait: Option<Arc<ChooseWait>>,
}

impl Settings {
    pub(crate) fn decide(
        &self,
        schedule: &Schedule,
        position: &mut Position,
        attempt: &Attempt<'_>,
    ) -> Decision {
        let by_route = attempt.schedule.map(|changes| changes.made_to(schedule));
        match by_route.as_ref().unwrap_or(schedule).next(position, attempt.hint) {
            Ok(wait) => Decision::RetryAfter(
                self.choose_wait.as_ref().map_or(wait, |choose| choose(attempt, wait)),
            ),
            Err(reason) => Decision::Stop(reason),
        }
    }
}

impl<C> RetryPolicy<C> {
    pub(crate) fn with_budget(protocol: C, budget: impl Budget) -> Self {
        let settings = Settings {
            schedule: Schedule::default(),
            max_retries: 3,
            max_elapsed: None,
            budget: Some(Arc::new(budget)),
            hook: None,
            choose_wait: None,
        };
        Self { protocol, settings }
    }

    /// Sets the [schedule](crate::backoff). Default: exponential from 100 ms.
    pub fn backoff(mut self, backoff: impl Backoff) -> Self {
        self.settings.schedule.backoff = Arc::new(backoff);
        self
    }

    /// Sets the [jitter](crate::jitter). Default: ± 50%.
    pub fn jitter(mut self, jitter: impl Jitter) -> Self {
        self.settings.schedule.jitter = Arc::new(jitter);
        self
    }

    /// Sets where jitter gets its numbers. Default: the thread's generator.
    pub fn random_source(mut self, source: impl RandomSource) -> Self {
        self.settings.schedule.random = Arc::new(source);
        self
    }

    /// Makes the backoffs repeatable. Calls and clones draw in turn from one sequence.
    pub fn seed(self, seed: u64) -> Self {
        let generator = Mutex::new(Xoshiro256PlusPlus::seed_from_u64(seed));
        self.random_source(move || lock(&generator).random::<f64>())
    }

    /// Allows this many retries, so one more attempt. Default: 3.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.settings.max_retries = retries;
        self
    }

    /// Limits each backoff, jitter included. A server's hint comes on top. Default: 10 s.
    pub fn max_delay(mut self, delay: Duration) -> Self {
        self.settings.schedule.max_delay = delay;
        self
    }

    /// Starts no wait that would end more than `elapsed` after the call began. Default: no limit.
    ///
    /// It does not cut off an attempt. A timeout layer does that.
    pub fn max_elapsed(mut self, elapsed: Duration) -> Self {
        self.settings.max_elapsed = Some(elapsed);
        self
    }

    /// Limits the sum of the waits that a server asks of one call. Default: 60 s.
    ///
    /// A response whose hint would pass the limit is returned at once. Waits in a pacer's queue are
    /// limited one by one.
    pub fn max_hinted_wait(mut self, total: Duration) -> Self {
        self.settings.schedule.max_hinted_wait = total;
        self
    }

    /// Lets `choose` set each wait, given the failed attempt and the wait that the policy would
    /// take. The retry limit, the deadline, the budget and the hook all still apply. A retry that
    /// has no backoff, such as one to another upstream or one in a pacer's queue, gets none.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_again::{Cause, RetryPolicy};
    ///
    /// let policy = RetryPolicy::http().choose_wait(|attempt, standard| match attempt.cause {
    ///     Cause::ConnectionLost if attempt.number == 1 => Duration::ZERO,
    ///     _ => standard,
    /// });
    /// ```
    pub fn choose_wait(
        mut self,
        choose: impl Fn(&Attempt<'_>, Duration) -> Duration + Send + Sync + 'static,
    ) -> Self {
        self.settings.choose_wait = Some(Arc::new(choose));
        self
    }

    /// Replaces the [budget](crate::budget). Give several policies one `Arc` to share it.
    pub fn budget(mut self, budget: Arc<dyn Budget>) -> Self {
        self.settings.budget = Some(budget);
        self
    }

    /// Removes the budget, so that an outage multiplies the load by `max_retries + 1`.
    pub fn without_budget(mut self) -> Self {
        self.settings.budget = None;
        self
    }

    /// Calls `hook` on each [`Event`], in place of any earlier hook.
    pub fn on_event(mut self, hook: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
        self.settings.hook = Some(Arc::new(hook));
        self
    }
}

impl<C> Policy for RetryPolicy<C> {
    type Protocol = C;
    #[doc(hidden)]
    type State = Position;

    fn protocol(&self) -> &C {
        &self.protocol
    }

    fn max_retries(&self, _: &Attempt<'_>) -> u32 {
        self.settings.max_retries
    }

    fn most_retries(&self) -> u32 {
        self.settings.max_retries
    }

    fn decide(&self, position: &mut Position, attempt: &Attempt<'_>) -> Decision {
        self.settings.decide(&self.settings.schedule, position, attempt)
    }

    fn max_elapsed(&self) -> Option<Duration> {
        self.settings.max_elapsed
    }

    fn max_hinted_wait(&self) -> Duration {
        self.settings.schedule.max_hinted_wait
    }

    fn budget(&self) -> Option<&Arc<dyn Budget>> {
        self.settings.budget.as_ref()
    }

    fn observe(&self, event: &Event<'_>) {
        if let Some(hook) = &self.settings.hook {
            hook(event);
        }
    }
}

impl<C> fmt::Debug for RetryPolicy<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RetryPolicy")
            .field("max_retries", &self.settings.max_retries)
            .field("max_delay", &self.settings.schedule.max_delay)
            .field("max_elapsed", &self.settings.max_elapsed)
            .field("budget", &self.settings.budget.is_some())
            .finish_non_exhaustive()
    }
}
