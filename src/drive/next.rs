//! The part of a [`Call`] that waits, and says when its next attempt leaves.

use std::{mem, task::Context};

use super::{
    call::{Call, Outcome},
    course::Course,
    progress::{Phase, Progress},
    protocol::{Terms, Wire},
};
use crate::{
    clock::Instant,
    decide::{budget::Grant, event::StopReason, policy::Policy},
    replay::Resendable,
};

const FINISHED: &str = "polled after it had finished";

/// What the driver does next.
pub(super) enum Next<O> {
    /// The driver waits until the inner service is ready, and calls it with [`Call::begin_attempt`].
    Send,
    /// The task will be woken.
    Wait,
    Done(O),
}

impl<P: Policy<Protocol: Wire<Req, Res, Err>>, Req, Res, Err> Call<P, Req, Res, Err> {
    /// Says what to do while no outcome is at hand.
    #[inline]
    pub(super) fn next(
        &mut self,
        policy: &P,
        is_in_flight: bool,
        cx: &mut Context<'_>,
    ) -> Next<Outcome<P, Req, Res, Err>> {
        if let Some(cutoff) = P::Protocol::cutoff(&mut self.saved)
            && cutoff.timer.poll_until(cutoff.at, cx).is_ready()
            && let Some(outcome) = self.cut_off(policy)
        {
            return Next::Done(outcome);
        }
        match self.course {
            _ if !is_in_flight => self.next_after_failure(policy, cx),
            Some(_) => self.next_in_flight(policy, cx),
            None => Next::Wait,
        }
    }

    fn next_in_flight(
        &mut self,
        policy: &P,
        cx: &mut Context<'_>,
    ) -> Next<Outcome<P, Req, Res, Err>> {
        let is_due = self.progress.as_deref_mut().is_some_and(|progress| {
            progress.drain(cx);
            matches!(progress.phase, Phase::Due)
        });
        if !is_due && self.poll_hedge(policy, cx).is_pending() {
            return Next::Wait;
        }
        self.progress(policy).phase = Phase::Due;
        Next::Send
    }

    #[cold]
    fn next_after_failure(
        &mut self,
        policy: &P,
        cx: &mut Context<'_>,
    ) -> Next<Outcome<P, Req, Res, Err>> {
        loop {
            let progress = self.progress.as_deref_mut().expect(FINISHED);
            if progress.poll_pause(cx).is_pending() {
                return Next::Wait;
            }
            // Each arm sets the phase that follows.
            let ended = match mem::replace(&mut progress.phase, Phase::Sending) {
                Phase::Securing(outcome, grant) => self.secure_and_let_go(policy, *outcome, grant),
                Phase::Parked(outcome) => self.ask_again(policy, outcome),
                Phase::Backoff if progress.history.is_held_back() => {
                    let (progress, terms) = self.progress_and_terms(policy);
                    let is_put_off = progress.put_off(progress.backoff_ends, &terms);
                    progress.phase = if is_put_off { Phase::Backoff } else { Phase::Queued };
                    None
                }
                // Only a paced call has to wait for its turn.
                Phase::Backoff | Phase::Queued => {
                    progress.phase = Phase::Queued;
                    if self.poll_turn(policy, cx).is_pending() {
                        return Next::Wait;
                    }
                    self.progress(policy).phase = Phase::Due;
                    None
                }
                Phase::Due => {
                    progress.phase = Phase::Due;
                    progress.leftover = None;
                    return Next::Send;
                }
                // Going on from a call that has ended would send its request again, unchecked.
                Phase::Sending | Phase::Done(_) => panic!("{FINISHED}"),
            };
            if let Some(outcome) = ended {
                return Next::Done(outcome);
            }
        }
    }

    fn ask_again(
        &mut self,
        policy: &P,
        outcome: Option<Box<Outcome<P, Req, Res, Err>>>,
    ) -> Option<Outcome<P, Req, Res, Err>> {
        let deadline = self.terms_for_last_send(policy).deadline;
        let (progress, terms) = self.progress_and_terms(policy);
        let terms = Terms { deadline, ..terms };
        let ends = &mut progress.backoff_ends;
        let holds_response = matches!(outcome.as_deref(), Some(Ok(response)) if P::Protocol::headers(response).is_some());
        let grant = progress.history.ask_again(policy, &terms, ends, holds_response);
        if matches!(grant, Grant::Park | Grant::Wait) {
            progress.pause_for_budget(Phase::Parked(outcome), grant);
            return None;
        }
        progress.backoff_ends = Instant::now();
        match outcome {
            Some(outcome) if grant == Grant::Retry => {
                self.secure_and_let_go(policy, *outcome, grant)
            }
            Some(outcome) => {
                progress.history.note_wait(progress.backoff_ends - progress.history.failed_at);
                Some(self.finish(policy, *outcome, Some(StopReason::Budget)))
            }
            // Whatever the budget says, the caller is owed an outcome.
            None => {
                self.start_backoff(policy, None);
                None
            }
        }
    }

    /// The inner service cannot take a hedge, so the call goes on with what it has in flight.
    pub(super) fn forgo_hedges(&mut self, policy: &P) {
        self.progress(policy).phase = Phase::Sending;
        if let Some(course) = &mut self.course {
            course.hedging.iter_mut().for_each(|hedging| hedging.next_at = None);
        }
    }

    /// Follows [`Next::Send`]: counts the attempt, and gives its number and its request.
    pub(super) fn begin_attempt(&mut self, policy: &P) -> (u32, Req) {
        let is_counted_hedge = self.course.as_deref().is_some_and(Course::next_is_a_counted_hedge);
        let (Progress { phase, history, .. }, terms) = self.progress_and_terms(policy);
        let counted = history.counted();
        let is_last = history.is_on_last_attempt(policy, &terms);
        history.note_send(is_counted_hedge);
        *phase = Phase::Sending;
        let number = history.attempts;
        let mut request = policy.protocol().rebuild(&mut self.saved, number, counted);
        self.aim(policy, &mut request, number);
        if is_last && self.course.is_none() {
            self.saved.stop_recording();
        }
        (number, request)
    }
}
