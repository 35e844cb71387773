//! The one decision procedure behind the Tower service, the reqwest middleware and `run`.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    budget::{Account, Claim, Grant, Signal},
    event::{Action, Cause, Event},
    judgement::{Failure, Terms},
    policy::{Attempt, Decision, Hint, Policy},
    report::{RetryReport, StopReason},
};

/// What the driver does next with a failed call.
pub(crate) enum Step {
    /// Let the outcome go, wait, and send again.
    Retry(Duration),
    /// Keep the outcome, wait, and ask again.
    Park(Duration),
    Stop(StopReason),
}

/// The history of one call, from its first failure on.
pub(crate) struct Procedure<P: Policy> {
    state: P::State,
    account: Option<Account>,
    attempts: u32,
    /// Backoffs begun. It runs ahead of `attempts` when some were spent parked.
    backoffs: u32,
    cause: Cause,
    waited: Duration,
    waited_since_failure: Duration,
}

impl<P: Policy> Procedure<P> {
    pub(crate) fn new(account: Option<Account>) -> Self {
        Self {
            state: P::State::default(),
            account,
            attempts: 1,
            backoffs: 0,
            cause: Cause::Other,
            waited: Duration::ZERO,
            waited_since_failure: Duration::ZERO,
        }
    }

    pub(crate) fn after_failure(
        &mut self,
        policy: &P,
        terms: &Terms<'_>,
        failure: Failure,
    ) -> Step {
        self.cause = failure.cause;
        self.waited_since_failure = Duration::ZERO;
        if !matches!(failure.barrier, Some(StopReason::NotIdempotent | StopReason::BodyFailed)) {
            self.record(if self.cause.is_timeout() { Signal::Timeout } else { Signal::Failure });
        }
        if let Some(reason) = failure.barrier {
            return Step::Stop(reason);
        }
        match self.next_backoff(policy, terms, failure.hint) {
            Decision::Stop(reason) => Step::Stop(reason),
            Decision::RetryAfter(wait) => match self.ask(false) {
                Grant::Retry => Step::Retry(wait),
                Grant::Park => Step::Park(wait),
                Grant::Refuse => Step::Stop(StopReason::Budget),
            },
        }
    }

    pub(crate) fn after_parking(&mut self, policy: &P, terms: &Terms<'_>) -> Step {
        match self.ask(self.is_exhausted(policy, terms)) {
            Grant::Retry => Step::Retry(Duration::ZERO),
            // The server's hint has been waited out, so only the backoff remains.
            Grant::Park => match self.next_backoff(policy, terms, None) {
                Decision::RetryAfter(wait) => Step::Park(wait),
                Decision::Stop(_) => Step::Stop(StopReason::Budget),
            },
            Grant::Refuse => Step::Stop(StopReason::Budget),
        }
    }

    fn next_backoff(&mut self, policy: &P, terms: &Terms<'_>, hint: Option<Hint>) -> Decision {
        if self.is_exhausted(policy, terms) {
            return Decision::Stop(StopReason::Attempts);
        }
        self.backoffs += 1;
        let attempt = self.attempt(terms, hint);
        let time_left =
            terms.deadline.map(|deadline| deadline.checked_duration_since(Instant::now()));
        match policy.decide(&mut self.state, &attempt) {
            Decision::RetryAfter(wait) if time_left.is_some_and(|left| Some(wait) > left) => {
                Decision::Stop(StopReason::Deadline)
            }
            decision => decision,
        }
    }

    fn is_exhausted(&self, policy: &P, terms: &Terms<'_>) -> bool {
        self.backoffs
            >= terms.max_retries.unwrap_or_else(|| policy.max_retries(&self.attempt(terms, None)))
    }

    fn attempt<'a>(&self, terms: &Terms<'a>, hint: Option<Hint>) -> Attempt<'a> {
        Attempt { number: self.attempts, cause: self.cause, hint, path: terms.path }
    }

    fn ask(&mut self, last_chance: bool) -> Grant {
        let claim =
            Claim { attempts: self.attempts, timed_out: self.cause.is_timeout(), last_chance };
        self.account.as_mut().map_or(Grant::Retry, |account| account.ask(claim))
    }

    pub(crate) fn record(&self, signal: Signal) {
        if let Some(account) = &self.account {
            account.record(self.attempts, signal);
        }
    }

    /// The call's deadline has passed in the middle of an attempt.
    pub(crate) fn note_cut_off(&mut self) {
        self.cause = Cause::Timeout;
        // A first attempt with no time left to retry says nothing about what retries do.
        if self.attempts > 1 {
            self.record(Signal::Timeout);
        }
    }

    pub(crate) fn note_wait(&mut self, wait: Duration) {
        self.waited = self.waited.saturating_add(wait);
        self.waited_since_failure = self.waited_since_failure.saturating_add(wait);
    }

    /// Counts a retry that is about to be sent, and returns its attempt number.
    pub(crate) fn note_send(&mut self) -> u32 {
        if let Some(account) = &mut self.account {
            account.spend();
        }
        self.attempts = self.attempts.saturating_add(1);
        self.cause = Cause::Other;
        self.attempts
    }

    pub(crate) fn announce_retry(&self, policy: &P, host: &str) {
        self.announce(policy, host, Action::Retry(self.waited_since_failure));
    }

    /// Ends the call, and announces a giving-up if there is a reason for one.
    pub(crate) fn finish(
        self,
        policy: &P,
        host: &str,
        stop_reason: Option<StopReason>,
    ) -> RetryReport {
        if let Some(reason) = stop_reason {
            self.announce(policy, host, Action::GiveUp(reason));
        }
        RetryReport { attempts: self.attempts, waited: self.waited, stop_reason }
    }

    fn announce(&self, policy: &P, host: &str, action: Action) {
        let event = Event { attempt: self.attempts, cause: self.cause, action, host };
        #[cfg(feature = "tracing")]
        super::trace::emit(&event);
        policy.observe(&event);
    }
}
