//! The part of a [`Call`] that takes a failed attempt, and sets up the wait for the next one.

use super::{
    call::{Call, Outcome},
    history::SHORTEST_WAIT,
    progress::Phase,
    protocol::{Failure, Terms, Wire},
};
use crate::{
    clock,
    decide::{
        budget::Grant,
        event::{Action, Cause, StopReason},
        policy::Policy,
    },
    replay::{Obstacle, Resendable},
};

impl<P: Policy<Protocol: Wire<Req, Res, Err>>, Req, Res, Err> Call<P, Req, Res, Err> {
    /// Takes a transient failure, and gives its outcome back if the call ends with it. If not, it
    /// sets the phase that [`next`](Self::next) goes on from.
    pub(super) fn fail(
        &mut self,
        policy: &P,
        outcome: Outcome<P, Req, Res, Err>,
        failure: Failure,
    ) -> Option<Outcome<P, Req, Res, Err>> {
        let headers = outcome.as_ref().ok().and_then(P::Protocol::headers);
        let (progress, terms) = self.progress_and_terms(policy);
        let (wait, grant) = match progress.history.after_failure(policy, &terms, failure, headers) {
            Ok(retry) => retry,
            Err(reason) => return Some(self.finish(policy, outcome, Some(reason))),
        };
        let backoff_ends = clock::after(progress.history.failed_at, wait);
        progress.backoff_ends = backoff_ends;
        let holds_response = headers.is_some();
        match grant {
            Grant::Wait
                if holds_response && !self.terms_for_last_send(policy).allows(backoff_ends) =>
            {
                Some(self.finish(policy, outcome, Some(StopReason::Budget)))
            }
            Grant::Wait if holds_response => self.secure_and_let_go(policy, outcome, grant),
            Grant::Retry => self.secure_and_let_go(policy, outcome, grant),
            _ => {
                self.progress(policy).pause_for_backoff(Phase::Parked(Some(Box::new(outcome))));
                None
            }
        }
    }

    /// Takes the failure of a returned response's body. Returns whether the call goes on.
    pub(super) fn reopen(&mut self, policy: &P, cause: Cause, starts_over: bool) -> bool {
        self.course = None;
        if let Some(traffic) = policy.protocol().traffic(&self.saved) {
            self.plan(policy, traffic);
        }
        let (progress, terms) = self.progress_and_terms(policy);
        progress.is_resuming = true;
        if starts_over {
            progress.history.start_over();
        }
        match progress.history.after_failure(policy, &terms, Failure::new(cause, None, None), None)
        {
            Ok((wait, grant)) => {
                progress.backoff_ends = clock::after(progress.history.failed_at, wait);
                self.start_backoff_or_park(policy, grant, None);
                true
            }
            Err(reason) => {
                self.announce(policy, Action::GiveUp(reason), None);
                false
            }
        }
    }

    /// Drops the outcome, once the request is sure to be sent again. So there is always an outcome
    /// to return.
    pub(super) fn secure_and_let_go(
        &mut self,
        policy: &P,
        outcome: Outcome<P, Req, Res, Err>,
        grant: Grant,
    ) -> Option<Outcome<P, Req, Res, Err>> {
        let secured = self.saved.secure_body();
        let (progress, terms) = self.progress_and_terms(policy);
        if let Err(obstacle) = secured {
            if obstacle != Obstacle::InUse || !progress.put_off(progress.history.failed_at, &terms)
            {
                return Some(self.finish(policy, outcome, Some(obstacle.into())));
            }
            progress.phase = Phase::Securing(Box::new(outcome), grant);
            return None;
        }
        self.start_backoff_or_park(policy, grant, Some(&outcome));
        self.discard(policy, outcome);
        None
    }

    /// Drops an outcome. What is left of a response is read while the call goes on.
    pub(super) fn discard(&mut self, policy: &P, outcome: Outcome<P, Req, Res, Err>) {
        self.progress(policy).leftover = outcome.ok().and_then(P::Protocol::discard).map(Box::new);
    }

    fn start_backoff_or_park(
        &mut self,
        policy: &P,
        grant: Grant,
        outcome: Option<&Outcome<P, Req, Res, Err>>,
    ) {
        if grant == Grant::Retry {
            self.start_backoff(policy, outcome);
        } else {
            self.progress(policy).pause_for_backoff(Phase::Parked(None));
        }
    }

    /// Where a deadline cuts attempts off, the last one needs as long as the failed one took.
    pub(super) fn terms_for_last_send<'a>(&'a mut self, policy: &'a P) -> Terms<'a> {
        let failed_at = self.progress(policy).history.failed_at;
        let latest = P::Protocol::cutoff(&mut self.saved)
            .and_then(|cutoff| cutoff.at.checked_sub(failed_at - cutoff.sent_at + SHORTEST_WAIT));
        self.progress_and_terms(policy).1.ending_by(latest)
    }

    pub(super) fn start_backoff(
        &mut self,
        policy: &P,
        outcome: Option<&Outcome<P, Req, Res, Err>>,
    ) {
        let progress = self.progress(policy);
        let wait = progress.backoff_ends - progress.history.failed_at;
        progress.history.note_wait(wait);
        progress.pause_for_backoff(Phase::Backoff);
        let action = if progress.is_resuming { Action::Resume(wait) } else { Action::Retry(wait) };
        self.announce(policy, action, outcome);
    }
}
