//! Everything that happens to one call between its attempts. Each interface only does the sending.

use std::{
    marker::PhantomData,
    ops::ControlFlow::{self, Break, Continue},
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::time::{Instant, sleep_until};

use super::{protocol::Protocol, timer::Pause};
use crate::decide::{
    budget::Account,
    judgement::Judgement,
    policy::Policy,
    procedure::{Procedure, Step},
    report::StopReason,
};

type Saved<P, Req, Res, Err> = <<P as Policy>::Protocol as Protocol<Req, Res, Err>>::Saved;
pub(crate) type Outcome<P, Req, Res, Err> =
    Result<<<P as Policy>::Protocol as Protocol<Req, Res, Err>>::Response, Err>;
/// `Break` ends the call with this outcome.
type Flow<P, Req, Res, Err> = ControlFlow<Outcome<P, Req, Res, Err>>;
type Between<P, Req, Res, Err> = Interlude<
    <<P as Policy>::Protocol as Protocol<Req, Res, Err>>::Reading,
    Outcome<P, Req, Res, Err>,
    <<P as Policy>::Protocol as Protocol<Req, Res, Err>>::Leftover,
>;

/// `S` and `I` always keep their defaults. Were they associated types in the fields, the compiler
/// could not show that a user's async block is `Send` once a `BoxError` is involved, because it
/// looks them up again after it has forgotten that error's `'static`.
#[expect(missing_debug_implementations, reason = "it holds a request")]
pub struct Call<
    P: Policy,
    Req,
    Res,
    Err,
    S = Saved<P, Req, Res, Err>,
    I = Between<P, Req, Res, Err>,
> {
    saved: S,
    deadline: Option<Instant>,
    /// Both stay empty in a call that succeeds at once.
    procedure: Option<Box<Procedure<P>>>,
    interlude: Option<Box<I>>,
    types: PhantomData<fn(Req, Res, Err)>,
}

#[expect(missing_debug_implementations, reason = "it holds a response")]
pub enum Interlude<Reading, Outcome, Leftover> {
    Reading(Box<Reading>),
    Parked(Pause, Box<Outcome>),
    Waiting(Pause, Option<Leftover>),
    /// The retry goes out as soon as the service is ready.
    Due,
}

impl<P: Policy<Protocol: Protocol<Req, Res, Err>>, Req, Res, Err> Call<P, Req, Res, Err> {
    #[inline]
    pub(crate) fn start(policy: &P, request: &mut Req) -> Self {
        Self {
            deadline: policy.max_elapsed().and_then(|limit| Instant::now().checked_add(limit)),
            saved: policy.protocol().save(request),
            procedure: None,
            interlude: None,
            types: PhantomData,
        }
    }

    /// Takes an attempt's outcome. After `Continue`, poll [`poll_interlude`](Self::poll_interlude).
    #[inline]
    pub(crate) fn settle(
        &mut self,
        policy: &P,
        outcome: Result<Res, Err>,
    ) -> Flow<P, Req, Res, Err> {
        let protocol = policy.protocol();
        let outcome = match outcome.map(|response| protocol.receive(&self.saved, response)) {
            Ok(Ok(response)) => Ok(response),
            Err(error) => Err(error),
            Ok(Err(reading)) => return self.enter(Interlude::Reading(Box::new(reading))),
        };
        let judgement = protocol.judge(&self.saved, &outcome);
        self.conclude(policy, outcome, judgement)
    }

    /// Ends in `Continue` when it is time to [`rebuild`](Self::rebuild) the request and send it.
    pub(crate) fn poll_interlude(
        &mut self,
        policy: &P,
        cx: &mut Context<'_>,
    ) -> Poll<Flow<P, Req, Res, Err>> {
        loop {
            // Going on from a call that has ended would send its request again, unchecked.
            let interlude = self.interlude.as_deref_mut().expect("polled after it had finished");
            let flow = match interlude {
                Interlude::Reading(reading) => {
                    let (response, judgement) =
                        ready!(policy.protocol().poll_read(&self.saved, reading, cx));
                    self.conclude(policy, Ok(response), judgement)
                }
                Interlude::Parked(pause, _) => {
                    ready!(pause.poll(cx));
                    self.unpark(policy)
                }
                Interlude::Waiting(pause, leftover) => {
                    leftover.take_if(|leftover| Pin::new(leftover).poll(cx).is_ready());
                    ready!(pause.poll(cx));
                    *interlude = Interlude::Due;
                    Continue(())
                }
                Interlude::Due => return Poll::Ready(Continue(())),
            };
            if flow.is_break() {
                return Poll::Ready(flow);
            }
        }
    }

    pub(crate) fn rebuild(&mut self, policy: &P) -> Req {
        self.interlude = None;
        let attempt = Self::procedure(&mut self.procedure, policy, &self.saved).note_send();
        policy.protocol().rebuild(&mut self.saved, attempt)
    }

    /// Answers the call if it has passed the protocol's cutoff. Otherwise sets the alarm for it.
    #[inline]
    pub(crate) fn poll_cutoff(
        &mut self,
        policy: &P,
        cx: &mut Context<'_>,
    ) -> Poll<Outcome<P, Req, Res, Err>> {
        let Some(cutoff) = P::Protocol::cutoff(&mut self.saved) else { return Poll::Pending };
        if Instant::now() < cutoff.at {
            ready!(cutoff.alarm.poll(cx, || sleep_until(cutoff.at)));
        }
        let answer = (cutoff.answer)();
        if self.interlude.is_none() {
            Self::procedure(&mut self.procedure, policy, &self.saved).note_cut_off();
        }
        Poll::Ready(self.finish(policy, Ok(answer), Some(StopReason::Deadline)))
    }

    /// Whether the call ends with its first outcome as it is. The outcome is not passed in, because
    /// moving it would cost more than all else here.
    #[inline]
    pub(crate) fn ends_at_once(&self, policy: &P, judgement: &Judgement) -> bool {
        if self.procedure.is_some() || matches!(judgement, Judgement::Transient(_)) {
            return false;
        }
        if let (Some(signal), Some(budget)) = (judgement.signal(), policy.budget())
            && !budget.is_full()
        {
            budget.record(&policy.protocol().destination(&self.saved), 1, signal);
        }
        true
    }

    /// Takes an outcome that did not [end the call at once](Self::ends_at_once).
    #[cold]
    pub(crate) fn recover(
        &mut self,
        policy: &P,
        outcome: Outcome<P, Req, Res, Err>,
        judgement: Judgement,
    ) -> Flow<P, Req, Res, Err> {
        let terms = policy.protocol().terms(&self.saved).ending_by(self.deadline);
        let procedure = Self::procedure(&mut self.procedure, policy, &self.saved);
        if let Judgement::Transient(failure) = judgement {
            let step = procedure.after_failure(policy, &terms, failure);
            return self.follow(policy, step, outcome);
        }
        let signal = judgement.signal().inspect(|&signal| procedure.record(signal));
        Break(self.finish(policy, outcome, signal.is_none().then_some(StopReason::Permanent)))
    }

    #[inline]
    fn conclude(
        &mut self,
        policy: &P,
        outcome: Outcome<P, Req, Res, Err>,
        judgement: Judgement,
    ) -> Flow<P, Req, Res, Err> {
        if self.ends_at_once(policy, &judgement) {
            Break(outcome)
        } else {
            self.recover(policy, outcome, judgement)
        }
    }

    fn unpark(&mut self, policy: &P) -> Flow<P, Req, Res, Err> {
        let Some(Interlude::Parked(_, outcome)) = self.interlude.take().map(|interlude| *interlude)
        else {
            return Continue(());
        };
        let terms = policy.protocol().terms(&self.saved).ending_by(self.deadline);
        let step =
            Self::procedure(&mut self.procedure, policy, &self.saved).after_parking(policy, &terms);
        self.follow(policy, step, *outcome)
    }

    #[cold]
    fn follow(
        &mut self,
        policy: &P,
        step: Step,
        outcome: Outcome<P, Req, Res, Err>,
    ) -> Flow<P, Req, Res, Err> {
        let procedure = Self::procedure(&mut self.procedure, policy, &self.saved);
        match step {
            Step::Stop(reason) => Break(self.finish(policy, outcome, Some(reason))),
            Step::Park(wait) => {
                procedure.note_wait(wait);
                self.enter(Interlude::Parked(Pause::new(wait), Box::new(outcome)))
            }
            // The request is secured before the outcome goes, so there is always one to return.
            Step::Retry(wait) => match policy.protocol().commit(&mut self.saved) {
                Err(reason) => Break(self.finish(policy, outcome, Some(reason))),
                Ok(()) => {
                    procedure.note_wait(wait);
                    procedure.announce_retry(policy, policy.protocol().terms(&self.saved).host);
                    self.enter(Interlude::Waiting(
                        Pause::new(wait),
                        outcome.ok().and_then(P::Protocol::discard),
                    ))
                }
            },
        }
    }

    #[cold]
    pub(crate) fn finish(
        &mut self,
        policy: &P,
        mut outcome: Outcome<P, Req, Res, Err>,
        reason: Option<StopReason>,
    ) -> Outcome<P, Req, Res, Err> {
        self.interlude = None;
        let procedure =
            self.procedure.take().map_or_else(|| Procedure::new(None), |procedure| *procedure);
        let report = procedure.finish(policy, policy.protocol().terms(&self.saved).host, reason);
        if let Ok(response) = &mut outcome {
            P::Protocol::attach(response, report);
        }
        outcome
    }

    fn enter(&mut self, interlude: Between<P, Req, Res, Err>) -> Flow<P, Req, Res, Err> {
        self.interlude = Some(Box::new(interlude));
        Continue(())
    }

    fn procedure<'a>(
        slot: &'a mut Option<Box<Procedure<P>>>,
        policy: &P,
        saved: &Saved<P, Req, Res, Err>,
    ) -> &'a mut Procedure<P> {
        slot.get_or_insert_with(|| {
            let open = |budget| Account::open(budget, policy.protocol().destination(saved).into());
            Box::new(Procedure::new(policy.budget().map(open)))
        })
    }
}
