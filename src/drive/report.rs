//! The part of a [`Call`] that tells of it: events while it runs, and a report when it finishes.

use super::{
    call::{Call, Outcome},
    progress::{Phase, Progress},
    protocol::Wire,
};
use crate::{
    decide::{
        event::{Action, Event, StopReason},
        policy::Policy,
        trace,
    },
    destination::upstreams::Upstream,
    replay::head::RequestHead,
};

impl<P: Policy<Protocol: Wire<Req, Res, Err>>, Req, Res, Err> Call<P, Req, Res, Err> {
    pub(super) fn announce(
        &mut self,
        policy: &P,
        action: Action,
        outcome: Option<&Outcome<P, Req, Res, Err>>,
    ) {
        let event = self.progress(policy).history.event(action);
        let upstream = self.course.as_ref().and_then(|course| course.upstream.as_deref());
        self.emit(policy, event, upstream, outcome);
    }

    pub(super) fn emit(
        &self,
        policy: &P,
        event: Event<'_>,
        upstream: Option<&Upstream>,
        outcome: Option<&Outcome<P, Req, Res, Err>>,
    ) {
        let request = self.terms(policy).head;
        let (error, description) = outcome.map(P::Protocol::explain).unwrap_or_default();
        let host =
            upstream.map_or_else(|| request.map_or("", RequestHead::host_for_logs), Upstream::name);
        let method = P::Protocol::method(&self.saved);
        let event =
            Event { host, method, request, error, description: description.as_deref(), ..event };
        trace::emit(&event);
        policy.observe(&event);
    }

    pub(super) fn cut_off(&mut self, policy: &P) -> Option<Outcome<P, Req, Res, Err>> {
        let answer = (P::Protocol::cutoff(&mut self.saved)?.answer)();
        let progress = self.progress(policy);
        if matches!(progress.phase, Phase::Sending) {
            progress.history.note_cut_off();
        }
        Some(self.finish(policy, Ok(answer), Some(StopReason::Deadline)))
    }

    #[cold]
    pub(super) fn finish(
        &mut self,
        policy: &P,
        mut outcome: Outcome<P, Req, Res, Err>,
        reason: Option<StopReason>,
    ) -> Outcome<P, Req, Res, Err> {
        let Progress { history, is_resuming, .. } = self.progress(policy);
        let is_first = history.attempts <= 1;
        let has_failed = history.has_failed();
        // A first attempt's permanent error is none of the layer's business.
        let reason =
            reason.filter(|&reason| reason != StopReason::Permanent || !is_first || has_failed);
        let recovery = (has_failed && !*is_resuming).then_some(Action::Recover(history.waited));
        if let Some(action) = reason.map(Action::GiveUp).or(recovery) {
            self.announce(policy, action, Some(&outcome));
        }
        self.end_tour(policy, None);
        self.course = None;
        let progress = self.progress(policy);
        progress.phase = Phase::Done(reason);
        progress.leftover = None;
        let report = progress.history.close(reason);
        if let Ok(response) = &mut outcome
            && (!is_first || reason.is_some())
        {
            P::Protocol::attach(response, report);
        }
        outcome
    }

    pub(super) fn has_given_up(&self) -> bool {
        self.progress
            .as_ref()
            .is_some_and(|progress| matches!(progress.phase, Phase::Done(Some(_))))
    }
}
