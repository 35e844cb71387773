//! One call as a state machine. It hears of outcomes here, and says "send", "wait" or "done" in `next.rs`.

use std::marker::PhantomData;

use super::{
    course::Course,
    history::History,
    progress::{Phase, Progress},
    protocol::{Judgement, Terms, Wire},
};
use crate::{
    clock::Instant,
    decide::{
        budget::{Account, Signal},
        event::StopReason,
        policy::Policy,
    },
    replay::Resendable,
};

pub(super) type SavedBy<P, Req, Res, Err> = <<P as Policy>::Protocol as Wire<Req, Res, Err>>::Saved;
type Leftover<P, Req, Res, Err> = <<P as Policy>::Protocol as Wire<Req, Res, Err>>::Leftover;
pub(crate) type Outcome<P, Req, Res, Err> =
    Result<<<P as Policy>::Protocol as Wire<Req, Res, Err>>::Output, Err>;

type ProgressOf<P, Req, Res, Err> =
    Progress<P, Outcome<P, Req, Res, Err>, Leftover<P, Req, Res, Err>>;

/// `S`, `O` and `L` always keep their defaults. Were they associated types in the fields, the
/// compiler could not show that a user's async block is `Send` once a `BoxError` is involved,
/// because it looks them up again after it has forgotten that error's `'static`.
#[expect(missing_debug_implementations, reason = "it holds a request")]
pub struct Call<
    P: Policy,
    Req,
    Res,
    Err,
    S = SavedBy<P, Req, Res, Err>,
    O = Outcome<P, Req, Res, Err>,
    L = Leftover<P, Req, Res, Err>,
> {
    pub(super) saved: S,
    /// When `max_elapsed` runs out.
    pub(super) deadline: Option<Instant>,
    /// Empty in a call that succeeds at once.
    pub(super) progress: Option<Box<Progress<P, O, L>>>,
    pub(super) course: Option<Box<Course>>,
    types: PhantomData<fn(Req, Res, Err)>,
}

impl<P: Policy<Protocol: Wire<Req, Res, Err>>, Req, Res, Err> Call<P, Req, Res, Err> {
    #[inline]
    pub(super) fn new(saved: SavedBy<P, Req, Res, Err>, deadline: Option<Instant>) -> Self {
        Self { saved, deadline, progress: None, course: None, types: PhantomData }
    }

    /// Takes the outcome of attempt `number`, and gives it back if the call ends with it.
    #[inline(always)]
    pub(super) fn hear(
        &mut self,
        policy: &P,
        number: u32,
        mut outcome: Outcome<P, Req, Res, Err>,
        mut judgement: Judgement,
    ) -> Option<Outcome<P, Req, Res, Err>> {
        if let Some(traffic) = policy.protocol().traffic(&self.saved) {
            self.land(policy, traffic, number, &outcome, &mut judgement);
        }
        match judgement {
            Judgement::Answer(signal) if self.progress.is_none() => {
                self.accept(policy, &mut outcome, signal, 1);
                Some(outcome)
            }
            Judgement::Permanent if self.progress.is_none() => Some(outcome),
            _ => self.hear_in_full(policy, outcome, judgement),
        }
    }

    /// For a call that has not ended with its first outcome.
    #[cold]
    fn hear_in_full(
        &mut self,
        policy: &P,
        mut outcome: Outcome<P, Req, Res, Err>,
        mut judgement: Judgement,
    ) -> Option<Outcome<P, Req, Res, Err>> {
        // A hedge that is due but has not left is off: this outcome may rule it out.
        self.progress(policy).phase = Phase::Sending;
        if self.waits_for_others(policy, &mut judgement) {
            self.discard(policy, outcome);
            return None;
        }
        match judgement {
            Judgement::Answer(signal) => {
                let number = self.progress(policy).history.counted();
                self.accept(policy, &mut outcome, signal, number);
                Some(self.finish(policy, outcome, None))
            }
            Judgement::Permanent => Some(self.finish(policy, outcome, Some(StopReason::Permanent))),
            Judgement::CutOff => self.cut_off(policy).or(Some(outcome)),
            Judgement::Transient(failure) => self.fail(policy, outcome, failure),
        }
    }

    /// Tells the budget of an answer.
    #[inline]
    fn accept(
        &mut self,
        policy: &P,
        outcome: &mut Outcome<P, Req, Res, Err>,
        signal: Signal,
        number: u32,
    ) {
        let protocol = policy.protocol();
        let budget = policy.budget();
        if let Ok(response) = outcome
            && protocol.watch(&mut self.saved, response, budget, number)
        {
            return;
        }
        if let Some(budget) = budget.filter(|budget| number > 1 || !budget.is_full()) {
            budget.record(&protocol.destination(&self.saved), number, signal);
        }
    }

    /// The call's progress, which is made on first use.
    #[inline]
    pub(super) fn progress(&mut self, policy: &P) -> &mut ProgressOf<P, Req, Res, Err> {
        self.progress.get_or_insert_with(|| Self::begin_progress(policy, &self.saved))
    }

    /// [`progress`](Self::progress) and [`terms`](Self::terms), borrowed together.
    pub(super) fn progress_and_terms<'a>(
        &'a mut self,
        policy: &'a P,
    ) -> (&'a mut ProgressOf<P, Req, Res, Err>, Terms<'a>) {
        let progress =
            self.progress.get_or_insert_with(|| Self::begin_progress(policy, &self.saved));
        (progress, policy.protocol().terms(&self.saved).ending_by(self.deadline))
    }

    #[cold]
    fn begin_progress(
        policy: &P,
        saved: &SavedBy<P, Req, Res, Err>,
    ) -> Box<ProgressOf<P, Req, Res, Err>> {
        let open = |budget| Account::open(budget, policy.protocol().destination(saved).into());
        Box::new(Progress::new(History::new(
            policy.budget().map(open).map(Box::new),
            saved.attempts(),
        )))
    }

    /// The request's own limits, and the policy's deadline.
    pub(super) fn terms<'a>(&'a self, policy: &'a P) -> Terms<'a> {
        policy.protocol().terms(&self.saved).ending_by(self.deadline)
    }
}
