//! The part of a [`Call`] that only pacing, hedging and upstreams use.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use super::{
    call::{Call, Outcome},
    course::{Course, Hedging, Leg},
    history::LONGEST_RECONNECT,
    progress::Phase,
    protocol::{Failure, Judgement, Remedy, Wire},
};
use crate::{
    clock::{self, Instant},
    decide::{
        event::{Action, Cause, Event, StopReason},
        policy::Policy,
        schedule::Hint,
    },
    destination::{
        Traffic,
        pacer::{Lane, Ticket},
        upstreams::{Tour, Upstream},
    },
    replay::Resendable,
};

impl<P: Policy<Protocol: Wire<Req, Res, Err>>, Req, Res, Err> Call<P, Req, Res, Err> {
    /// Sets the call's course. Returns whether its first attempt may leave now. If not, `request` is
    /// dropped and the call rebuilds it.
    #[inline]
    pub(super) fn set_out(&mut self, policy: &P, traffic: &Traffic, request: &mut Req) -> bool {
        self.plan(policy, traffic);
        if !traffic.pacer.is_idle() && !self.passes_the_queue(policy) {
            return false;
        }
        self.aim(policy, request, 1);
        true
    }

    fn passes_the_queue(&mut self, policy: &P) -> bool {
        let Some(lane) = self.lane(policy).filter(|_| self.saved.can_wait()) else { return true };
        let Some(ticket) = lane.pass(self.latest_turn(policy)) else {
            let progress = self.progress(policy);
            progress.phase = Phase::Queued;
            progress.history.attempts = 0;
            return false;
        };
        self.course.get_or_insert_default().ticket = Some(ticket);
        true
    }

    /// Starts a course, if the call is hedged or sent to upstreams.
    #[inline]
    pub(super) fn plan(&mut self, policy: &P, traffic: &Traffic) {
        let protocol = policy.protocol();
        if let Some((hedge, method)) = protocol.hedge(&self.saved)
            && let Some(hedging) = Hedging::begin(hedge, || {
                traffic.hedger.begin(&protocol.destination(&self.saved), method)
            })
        {
            self.course.get_or_insert_default().hedging = Some(hedging);
        }
        if let Some(upstreams) = &traffic.upstreams {
            let can_retry =
                protocol.is_idempotent(&self.saved) && self.terms(policy).most_retries(policy) > 0;
            self.course.get_or_insert_default().tour = Some(Tour::new(upstreams, can_retry));
        }
    }

    /// Notes that attempt `number` leaves, and points it at its upstream.
    #[inline]
    pub(super) fn aim(&mut self, policy: &P, request: &mut Req, number: u32) {
        if let Some(upstream) = self.course.as_mut().and_then(|course| course.depart(number)) {
            policy.protocol().aim(request, &upstream.origin);
        }
    }

    /// Waits in the destination's queue, if it has one.
    pub(super) fn poll_turn(&mut self, policy: &P, cx: &mut Context<'_>) -> Poll<()> {
        if !policy.protocol().is_paced(&self.saved) {
            return Poll::Ready(());
        }
        let latest = self.latest_turn(policy);
        let mut course = self.course.take().unwrap_or_default();
        let turn = course.poll_turn(|| self.lane(policy), latest, cx);
        self.course = Some(course);
        if let Some(wait) = ready!(turn) {
            self.progress(policy).history.note_wait(wait);
            self.announce(policy, Action::Pace(wait), None);
        }
        Poll::Ready(())
    }

    /// Is ready when a hedge should be sent.
    pub(super) fn poll_hedge(&mut self, policy: &P, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            let Some(hedging) = self.hedging() else { return Poll::Pending };
            ready!(hedging.poll_due(cx));
            let is_counted = hedging.hedge.follows_a6();
            let (progress, terms) = self.progress_and_terms(policy);
            let is_allowed = terms.allows(Instant::now())
                && progress.history.allows_hedge(policy, &terms, is_counted)
                && !self.lane(policy).is_some_and(|lane| lane.is_pacing());
            let is_sent = is_allowed
                && self.saved.share().is_ok()
                && self.hedging().is_some_and(|hedging| hedging.take());
            if is_sent {
                self.announce(policy, Action::Hedge, None);
                return Poll::Ready(());
            }
            match self.hedging() {
                Some(hedging) if is_allowed => hedging.try_later(),
                Some(hedging) => hedging.next_at = None,
                None => {}
            }
        }
    }

    /// Tells the pacer and the upstream how attempt `number` ended, and lets them amend `judgement`.
    #[inline]
    pub(super) fn land(
        &mut self,
        policy: &P,
        traffic: &Traffic,
        number: u32,
        outcome: &Outcome<P, Req, Res, Err>,
        judgement: &mut Judgement,
    ) {
        let ticket =
            if self.course.is_some() { self.end_leg(policy, number, judgement) } else { None };
        if let Ok(response) = outcome
            && policy.protocol().is_paced(&self.saved)
            && (!traffic.pacer.is_idle()
                || ticket.is_some()
                || P::Protocol::may_show_a_limit(response))
        {
            self.note_limit(policy, traffic, ticket.as_ref(), response, judgement);
        }
    }

    fn end_leg(&mut self, policy: &P, number: u32, judgement: &mut Judgement) -> Option<Ticket> {
        let leg = self.course.as_mut()?.land(number)?;
        self.note_health(policy, &leg, judgement);
        if let Judgement::Transient(failure @ Failure { hint: None, .. }) = judgement
            && self.course.as_ref()?.tour.as_ref().is_some_and(Tour::next_is_untried)
        {
            failure.remedy = Remedy::Elsewhere;
        }
        leg.ticket
    }

    fn note_limit(
        &self,
        policy: &P,
        traffic: &Traffic,
        ticket: Option<&Ticket>,
        response: &<P::Protocol as Wire<Req, Res, Err>>::Output,
        judgement: &mut Judgement,
    ) {
        let limit = policy.protocol().limit(response);
        let lane = match ticket {
            _ if !limit.is_refusal && matches!(judgement, Judgement::Transient(_)) => None,
            Some(ticket) => Some(ticket.lane.clone()),
            None if limit.is_refusal || limit.quota.is_some() => {
                traffic.pacer.open_lane(&policy.protocol().destination(&self.saved))
            }
            None => self.lane(policy),
        };
        if let Some(lane) = lane
            && lane.hear(ticket, limit, self.terms(policy).max_hinted_wait(policy))
            && let Judgement::Transient(failure) = judgement
        {
            failure.remedy = if lane.is_spacing() { Remedy::Queue } else { Remedy::Absorb };
            if self.latest_turn(policy).is_some_and(|latest| {
                clock::after(lane.next_turn(), limit.wait.unwrap_or_default()) > latest
            }) {
                failure.barrier.get_or_insert(StopReason::Deadline);
            }
        }
    }

    fn note_health(&mut self, policy: &P, leg: &Leg, judgement: &Judgement) {
        let Some(course) = self.course.as_deref_mut() else { return };
        let cause = match judgement {
            Judgement::Answer(_) => {
                course.answered(leg);
                if leg.upstream.as_ref().is_some_and(|upstream| upstream.succeeded()) {
                    self.announce(policy, Action::Readmit, None);
                }
                return self.end_tour(policy, leg.upstream.as_ref());
            }
            _ if self.saved.body_has_failed() => return,
            Judgement::Transient(Failure { cause, .. }) if !cause.is_rate_limit() => *cause,
            // Such as a certificate that has expired on this replica alone.
            Judgement::Permanent => Cause::Other,
            Judgement::Transient(_) | Judgement::CutOff => return,
        };
        let is_over = matches!(judgement, Judgement::Permanent) && !course.has_others_in_flight();
        if let (Some(upstream), Some(tour)) = (&leg.upstream, &mut course.tour)
            && tour.failed(upstream, cause)
        {
            self.emit(policy, Event::new(leg.number, cause, Action::Eject), Some(upstream), None);
        }
        if is_over {
            self.end_tour(policy, None);
        }
    }

    pub(super) fn end_tour(&mut self, policy: &P, winner: Option<&Arc<Upstream>>) {
        let Some(tour) = self.course.as_mut().and_then(|course| course.tour.as_mut()) else {
            return;
        };
        for (upstream, cause) in tour.end(winner) {
            let event = Event::new(self.saved.attempts(), cause, Action::Eject);
            self.emit(policy, event, Some(&upstream), None);
        }
    }

    /// Takes a failure of a hedged call. Returns whether the call waits for its other attempts;
    /// if not, `judgement` gains what their failures asked for.
    pub(super) fn waits_for_others(&mut self, policy: &P, judgement: &mut Judgement) -> bool {
        let Some(course @ Course { hedging: Some(_), .. }) = self.course.as_deref_mut() else {
            return false;
        };
        let has_others = course.has_others_in_flight();
        let Some(hedging) = &mut course.hedging else { return false };
        let now = Instant::now();
        let follows_a6 = hedging.hedge.follows_a6();
        let failure = match judgement {
            Judgement::Transient(failure) if failure.barrier != Some(StopReason::NotIdempotent) => {
                failure
            }
            Judgement::Permanent => return has_others && !follows_a6,
            _ => return false,
        };
        let wait = match failure.remedy {
            Remedy::Reconnect if has_others => LONGEST_RECONNECT,
            _ => failure.hint.map_or(Duration::ZERO, Hint::wait),
        };
        if !has_others {
            let left = hedging.not_before.take().map(|at| at - now).filter(|left| *left > wait);
            if let Some(left) = left.filter(|_| failure.remedy != Remedy::Reconnect) {
                failure.hint = Some(Hint::Exactly(left));
                failure.remedy = Remedy::Backoff;
            }
            failure.barrier =
                failure.barrier.or(hedging.is_refused.then_some(StopReason::ServerRefused));
            return false;
        }
        hedging.is_refused |= failure.barrier.is_some();
        hedging.not_before = hedging.not_before.max(Some(clock::after(now, wait)));
        hedging.next_at = hedging.not_before.filter(|_| follows_a6 && !hedging.is_refused);
        self.progress(policy).history.note_lost_attempt(*failure);
        true
    }

    fn hedging(&mut self) -> Option<&mut Hedging> {
        self.course.as_mut()?.hedging.as_mut()
    }

    fn lane(&self, policy: &P) -> Option<Lane> {
        let protocol = policy.protocol();
        let saved = &self.saved;
        let pacer = &protocol.traffic(saved)?.pacer;
        (!pacer.is_idle() && protocol.is_paced(saved))
            .then(|| pacer.lane(&protocol.destination(saved)))?
    }

    /// The last moment to leave a queue. It keeps a tenth of the time for the attempt itself.
    fn latest_turn(&self, policy: &P) -> Option<Instant> {
        let deadline = self.terms(policy).deadline?;
        Some(deadline - (deadline - Instant::now()) / 10)
    }
}
