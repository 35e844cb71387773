//! What one call has been through, and what the policy and the budget make of it.

use std::{mem, time::Duration};

use http::HeaderMap;

use super::protocol::{Advice, Failure, Remedy, Terms};
use crate::{
    clock::{self, Instant},
    decide::{
        backoff::scale,
        budget::{Account, Claim, Grant, Signal},
        event::{Action, Cause, Event, RetryReport, StopReason},
        policy::{Attempt, Decision, Policy},
        schedule::Hint,
    },
    replay::head::RequestHead,
};

/// The least time between two claims of a waiting call, so that a zero backoff does not spin.
pub(super) const SHORTEST_WAIT: Duration = Duration::from_millis(10);
pub(super) const LONGEST_RECONNECT: Duration = Duration::from_secs(1);
const MOST_ABSORBED: u32 = 10;

pub(super) struct History<P: Policy> {
    state: P::State,
    account: Option<Box<Account>>,
    /// The attempts sent, and those of them that were retried for free.
    pub(super) attempts: u32,
    free: u32,
    absorbed: u32,
    has_retried_at_once: bool,
    /// What the retry limit counts. A backoff spent waiting for the budget uses one up too.
    retries_used: u32,
    pub(super) cause: Cause,
    has_hint: bool,
    advice: Option<Advice>,
    first_failed_at: Option<Instant>,
    pub(super) failed_at: Instant,
    pub(super) waited: Duration,
}

impl<P: Policy> History<P> {
    pub(super) fn new(account: Option<Box<Account>>, attempts: u32) -> Self {
        Self {
            state: P::State::default(),
            account,
            attempts,
            free: 0,
            absorbed: 0,
            has_retried_at_once: false,
            retries_used: 0,
            cause: Cause::Other,
            has_hint: false,
            advice: None,
            first_failed_at: None,
            failed_at: Instant::now(),
            waited: Duration::ZERO,
        }
    }

    /// The call has got further, so its next failure is as a first one.
    pub(super) fn start_over(&mut self) {
        let free = self.attempts.saturating_sub(1);
        let waited = self.waited;
        *self = Self { free, waited, ..Self::new(self.account.take(), self.attempts) };
    }

    /// Takes a failed attempt. Returns the wait before its retry and what the budget says of that
    /// retry, or why there is none. `headers` are those of the response that the call holds.
    pub(super) fn after_failure(
        &mut self,
        policy: &P,
        terms: &Terms<'_>,
        failure: Failure,
        headers: Option<&HeaderMap>,
    ) -> Result<(Duration, Grant), StopReason> {
        self.note(failure);
        let is_absorbed = matches!(failure.remedy, Remedy::Absorb | Remedy::Queue);
        if failure.barrier.is_none()
            && let Some(wait) = self.free_retry(policy, terms, failure, headers)?
        {
            self.free = self.free.saturating_add(1);
            self.absorbed += u32::from(is_absorbed);
            return self.within_deadline(terms, wait).map(|wait| (wait, Grant::Retry));
        }
        if !is_absorbed
            && !matches!(failure.barrier, Some(StopReason::NotIdempotent | StopReason::BodyFailed))
        {
            self.record_failure();
        }
        match failure.barrier {
            // A last attempt's body is not recorded, but that is not why the call ends.
            Some(StopReason::BodyTooLarge) if self.is_exhausted(policy, terms) => {
                return Err(StopReason::Attempts);
            }
            Some(reason) => return Err(reason),
            None => {}
        }
        let backoff = self.next_backoff(policy, terms, failure.hint, headers)?;
        let is_prompt = match failure.remedy {
            Remedy::AtOnce => !mem::replace(&mut self.has_retried_at_once, true),
            remedy => remedy == Remedy::Elsewhere,
        };
        let wait = self.within_deadline(terms, if is_prompt { Duration::ZERO } else { backoff })?;
        if is_absorbed {
            return Ok((wait, Grant::Retry));
        }
        match self.ask(Claim { holds_response: headers.is_some(), ..self.claim(self.failed_at) }) {
            Grant::Refuse => Err(StopReason::Budget),
            Grant::Retry => Ok((wait, Grant::Retry)),
            grant => Ok((self.within_deadline(terms, backoff).unwrap_or(wait), grant)),
        }
    }

    /// Asks the budget again for a call that is waiting. If `backoff_ends` has passed and the call
    /// has to wait on, it moves to the end of the next backoff.
    pub(super) fn ask_again(
        &mut self,
        policy: &P,
        terms: &Terms<'_>,
        backoff_ends: &mut Instant,
        holds_response: bool,
    ) -> Grant {
        let now = Instant::now();
        let is_due = now >= *backoff_ends;
        let last_chance = is_due && self.is_exhausted(policy, terms);
        let claim =
            Claim { is_waiting: true, is_due, last_chance, holds_response, ..self.claim(now) };
        let grant = self.ask(claim);
        if !is_due || matches!(grant, Grant::Retry | Grant::Refuse) {
            return grant;
        }
        // The server's hint has been waited out, so only the backoff remains.
        let next = self.next_backoff(policy, terms, None, None).ok();
        match next.map(|wait| clock::after(now, wait.max(SHORTEST_WAIT))) {
            Some(ends) if terms.allows(ends) => {
                *backoff_ends = ends;
                grant
            }
            _ if !last_chance && self.ask(Claim { last_chance: true, ..claim }) == Grant::Retry => {
                Grant::Retry
            }
            _ => Grant::Refuse,
        }
    }

    fn note(&mut self, failure: Failure) {
        self.cause = failure.cause;
        self.advice = failure.advice;
        self.has_hint = failure.hint.is_some();
        self.failed_at = Instant::now();
        self.first_failed_at.get_or_insert(self.failed_at);
    }

    /// The wait before a retry that counts against neither the retry limit nor the budget.
    fn free_retry(
        &mut self,
        policy: &P,
        terms: &Terms<'_>,
        failure: Failure,
        headers: Option<&HeaderMap>,
    ) -> Result<Option<Duration>, StopReason> {
        let asked = failure.hint.map_or(Duration::ZERO, Hint::wait);
        Ok(match failure.remedy {
            _ if terms.most_retries(policy) == 0 => None,
            Remedy::Transparent if !mem::replace(&mut self.has_retried_at_once, true) => {
                Some(Duration::ZERO)
            }
            Remedy::Reconnect => {
                let longest =
                    (self.failing_for(self.failed_at) / 4).clamp(SHORTEST_WAIT, LONGEST_RECONNECT);
                Some(scale(longest, rand::random_range(0.8..1.0)))
            }
            Remedy::Queue
                if self.absorbed < MOST_ABSORBED && asked <= terms.max_hinted_wait(policy) =>
            {
                Some(asked)
            }
            Remedy::Absorb if self.absorbed < MOST_ABSORBED => {
                Some(self.decide(policy, terms, failure.hint, headers)?)
            }
            _ => None,
        })
    }

    fn next_backoff(
        &mut self,
        policy: &P,
        terms: &Terms<'_>,
        hint: Option<Hint>,
        headers: Option<&HeaderMap>,
    ) -> Result<Duration, StopReason> {
        if self.is_exhausted(policy, terms) {
            return Err(StopReason::Attempts);
        }
        self.retries_used += 1;
        self.decide(policy, terms, hint, headers)
    }

    fn decide(
        &mut self,
        policy: &P,
        terms: &Terms<'_>,
        hint: Option<Hint>,
        headers: Option<&HeaderMap>,
    ) -> Result<Duration, StopReason> {
        let attempt = Attempt { hint, headers, ..self.attempt(terms) };
        match policy.decide(&mut self.state, &attempt) {
            Decision::RetryAfter(wait) => Ok(wait),
            Decision::Stop(reason) => Err(reason),
        }
    }

    fn within_deadline(&self, terms: &Terms<'_>, wait: Duration) -> Result<Duration, StopReason> {
        let fits = terms.allows(clock::after(self.failed_at, wait));
        if fits { Ok(wait) } else { Err(StopReason::Deadline) }
    }

    fn is_exhausted(&self, policy: &P, terms: &Terms<'_>) -> bool {
        self.retries_used
            >= terms.max_retries.unwrap_or_else(|| policy.max_retries(&self.attempt(terms)))
    }

    /// Whether no failure of the next attempt could be retried.
    pub(super) fn is_on_last_attempt(&self, policy: &P, terms: &Terms<'_>) -> bool {
        self.retries_used >= terms.most_retries(policy)
    }

    /// The attempts sent that were not retried for free.
    pub(super) fn counted(&self) -> u32 {
        self.attempts.saturating_sub(self.free)
    }

    fn attempt<'a>(&self, terms: &Terms<'a>) -> Attempt<'a> {
        let path = terms.head.map_or("", RequestHead::path);
        Attempt {
            path,
            request: terms.head,
            schedule: terms.schedule,
            ..Attempt::new(self.counted(), self.cause)
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.first_failed_at.is_some()
    }

    fn failing_for(&self, now: Instant) -> Duration {
        self.first_failed_at.map_or(Duration::ZERO, |first| now - first)
    }

    fn claim(&self, now: Instant) -> Claim {
        let timed_out = self.cause.is_timeout();
        let failing_for = self.failing_for(now);
        Claim {
            timed_out,
            rate_limited: self.cause.is_rate_limit(),
            has_hint: self.has_hint,
            failing_for,
            ..Claim::new(self.counted())
        }
    }

    fn ask(&mut self, claim: Claim) -> Grant {
        self.account.as_mut().map_or(Grant::Retry, |account| account.ask(claim))
    }

    pub(super) fn is_held_back(&self) -> bool {
        self.account.as_deref().is_some_and(Account::is_held_back)
    }

    pub(super) fn record(&self, signal: Signal) {
        if let Some(account) = &self.account {
            account.record(self.counted(), signal);
        }
    }

    fn record_failure(&self) {
        self.record(if self.cause.is_timeout() { Signal::Timeout } else { Signal::Failure });
    }

    /// `is_counted` says that hedges count as retries, as under gRFC A6.
    pub(super) fn allows_hedge(&self, policy: &P, terms: &Terms<'_>, is_counted: bool) -> bool {
        let is_left = !is_counted || !self.is_exhausted(policy, terms);
        is_left && self.account.as_deref().is_none_or(Account::allows_hedge)
    }

    /// One attempt of a hedged call has failed, and the call goes on with the others.
    pub(super) fn note_lost_attempt(&mut self, failure: Failure) {
        self.cause = failure.cause;
        if failure.remedy == Remedy::Reconnect
            || failure.remedy == Remedy::Transparent
                && !mem::replace(&mut self.has_retried_at_once, true)
        {
            self.free = self.free.saturating_add(1);
            self.retries_used = self.retries_used.saturating_sub(1);
        } else {
            self.record_failure();
        }
    }

    /// The call's deadline has passed in the middle of an attempt.
    pub(super) fn note_cut_off(&mut self) {
        self.cause = Cause::Timeout;
        // A first attempt with no time left to retry says nothing about what retries do.
        if self.counted() > 1 {
            self.record(Signal::Timeout);
        }
    }

    pub(super) fn note_wait(&mut self, wait: Duration) {
        self.waited = self.waited.saturating_add(wait);
    }

    pub(super) fn note_send(&mut self, is_counted_hedge: bool) {
        self.retries_used += u32::from(is_counted_hedge);
        if let Some(account) = &mut self.account {
            account.spend();
        }
        self.attempts = self.attempts.saturating_add(1);
        self.cause = Cause::Other;
        self.advice = None;
    }

    /// An event with what the history knows of it.
    pub(super) fn event<'a>(&self, action: Action) -> Event<'a> {
        Event {
            advice: self.advice.map(Advice::as_str),
            ..Event::new(self.attempts, self.cause, action)
        }
    }

    /// Gives back what the call holds of the budget.
    pub(super) fn close(&mut self, stop_reason: Option<StopReason>) -> RetryReport {
        if let Some(account) = &mut self.account {
            account.release();
        }
        RetryReport { attempts: self.attempts, waited: self.waited, stop_reason }
    }
}
