//! The one loop. It sends what a [`Call`] tells it to, through any service.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::{
    call::{Call, Outcome, SavedBy},
    next::Next,
    protocol::{Judgement, Received, Wire},
};
use crate::{
    clock::{self, Instant},
    decide::{
        event::{Action, Cause, StopReason},
        policy::Policy,
    },
    destination::Traffic,
    replay::Resendable,
};

pub(crate) type DriverOf<P, Req, Res, Err, F> =
    Driver<F, Reading<P, Req, Res, Err>, Call<P, Req, Res, Err>>;
type Reading<P, Req, Res, Err> = <<P as Policy>::Protocol as Wire<Req, Res, Err>>::Reading;
type Hedges<F, R> = Vec<Pin<Box<Flight<F, R>>>>;

pin_project! {
    /// A call, and its attempts in flight.
    #[project = Projection]
    #[allow(missing_debug_implementations, reason = "it holds a request")]
    pub struct Driver<F, R, C> {
        #[pin]
        flight: Flight<F, R>,
        // Attempts that left while `flight` was taken.
        hedges: Hedges<F, R>,
        call: C,
    }
}

impl<P, Req, Res, Err, F> DriverOf<P, Req, Res, Err, F>
where
    P: Policy<Protocol: Wire<Req, Res, Err>>,
    F: Future<Output = Result<Res, Err>>,
{
    /// Starts a call on a service that is ready. If the first attempt has to wait for its turn, the
    /// service goes to `release` instead.
    #[inline]
    pub(crate) fn start<S: Service<Req, Future = F>>(
        policy: &P,
        mut request: Req,
        service: &mut S,
        release: impl FnOnce(&mut S),
    ) -> Self {
        let deadline = policy.max_elapsed().map(|limit| clock::after(Instant::now(), limit));
        let saved = policy.protocol().save(&mut request, policy.most_retries());
        let call = Call::new(saved, deadline);
        match policy.protocol().traffic(&call.saved) {
            None => Self::send_first(call, request, service),
            Some(traffic) => Self::steer_first(policy, traffic, call, request, service, release),
        }
    }

    /// Out of line, so that a call that is not steered can stay in registers.
    #[inline(never)]
    fn steer_first<S: Service<Req, Future = F>>(
        policy: &P,
        traffic: &Traffic,
        mut call: Call<P, Req, Res, Err>,
        mut request: Req,
        service: &mut S,
        release: impl FnOnce(&mut S),
    ) -> Self {
        if call.set_out(policy, traffic, &mut request) {
            return Self::send_first(call, request, service);
        }
        release(service);
        Self { flight: Flight::new(0, None), hedges: Vec::new(), call }
    }

    #[inline(always)]
    fn send_first<S: Service<Req, Future = F>>(
        call: Call<P, Req, Res, Err>,
        request: Req,
        service: &mut S,
    ) -> Self {
        let mut driver = Self { flight: Flight::new(1, None), hedges: Vec::new(), call };
        driver.flight.sending = Some(service.call(request));
        driver.call.saved.handed_over();
        driver
    }

    /// The request, and when `max_elapsed` runs out.
    pub(crate) fn saved(self: Pin<&mut Self>) -> (&mut SavedBy<P, Req, Res, Err>, Option<Instant>) {
        let call = self.project().call;
        (&mut call.saved, call.deadline)
    }

    /// A call that has had its response. It can be [reopened](Self::reopen) for the body.
    pub(crate) fn ended(saved: SavedBy<P, Req, Res, Err>, deadline: Option<Instant>) -> Self {
        Self { flight: Flight::new(0, None), hedges: Vec::new(), call: Call::new(saved, deadline) }
    }

    /// The last response's body has failed. Returns whether to poll for another response.
    pub(crate) fn reopen(&mut self, policy: &P, cause: Cause, starts_over: bool) -> bool {
        self.call.reopen(policy, cause, starts_over)
    }

    pub(crate) fn give_up(&mut self, policy: &P, cause: Cause, reason: StopReason) {
        self.call.progress(policy).history.cause = cause;
        self.call.announce(policy, Action::GiveUp(reason), None);
    }

    pub(crate) fn has_given_up(&self) -> bool {
        self.call.has_given_up()
    }

    /// The loop: it gives the call each outcome, asks it what is next, and does that.
    ///
    /// `release` gets the service whenever it may have reserved capacity for a hedge that is off.
    #[inline]
    pub(crate) fn poll<S: Service<Req, Response = Res, Error = Err, Future = F>>(
        mut self: Pin<&mut Self>,
        policy: &P,
        service: &mut S,
        release: impl Fn(&mut S),
        cx: &mut Context<'_>,
    ) -> Poll<Outcome<P, Req, Res, Err>> {
        let outcome = loop {
            let Projection { mut flight, hedges, call } = self.as_mut().project();
            if let Poll::Ready(outcome) = flight.as_mut().poll(policy.protocol(), &call.saved, cx) {
                let judgement = flight.as_mut().judge(policy.protocol(), &call.saved, &outcome);
                if let Some(outcome) = call.hear(policy, flight.number, outcome, judgement) {
                    hedges.clear();
                    return Poll::Ready(outcome);
                }
            }
            if !hedges.is_empty()
                && let Some(outcome) = Self::poll_hedges(hedges, call, policy, cx)
            {
                break outcome;
            }
            let is_in_flight = flight.is_under_way() || !hedges.is_empty();
            match call.next(policy, is_in_flight, cx) {
                Next::Wait => {
                    if call.course.is_some() {
                        release(service);
                    }
                    return Poll::Pending;
                }
                Next::Send => match ready!(service.poll_ready(cx)) {
                    Ok(()) => self.as_mut().send_again(policy, service),
                    Err(_) if is_in_flight => call.forgo_hedges(policy),
                    Err(error) => {
                        break call.finish(policy, Err(error), Some(StopReason::Permanent));
                    }
                },
                Next::Done(outcome) => break outcome,
            }
        };
        let mut this = self.project();
        this.flight.set(Flight::new(0, None));
        this.hedges.clear();
        Poll::Ready(outcome)
    }

    /// Sends a retry or a hedge, on a service that is ready.
    #[cold]
    fn send_again<S: Service<Req, Future = F>>(self: Pin<&mut Self>, policy: &P, service: &mut S) {
        let Projection { mut flight, hedges, call } = self.project();
        let (number, request) = call.begin_attempt(policy);
        let attempt = Flight::new(number, Some(service.call(request)));
        call.saved.handed_over();
        if flight.is_under_way() {
            hedges.push(Box::pin(attempt));
        } else {
            flight.set(attempt);
        }
    }

    /// Gives the call the outcome of each hedge that has one, until it ends with one of them.
    #[cold]
    fn poll_hedges(
        hedges: &mut Hedges<F, Reading<P, Req, Res, Err>>,
        call: &mut Call<P, Req, Res, Err>,
        policy: &P,
        cx: &mut Context<'_>,
    ) -> Option<Outcome<P, Req, Res, Err>> {
        let ended = hedges.iter_mut().find_map(|hedge| {
            let Poll::Ready(outcome) = hedge.as_mut().poll(policy.protocol(), &call.saved, cx)
            else {
                return None;
            };
            let judgement = hedge.as_mut().judge(policy.protocol(), &call.saved, &outcome);
            call.hear(policy, hedge.number, outcome, judgement)
        });
        hedges.retain(|hedge| hedge.is_under_way());
        ended
    }
}

pin_project! {
    /// One attempt: its future, and then its response while the classifier reads the body.
    struct Flight<F, R> {
        #[pin]
        sending: Option<F>,
        reading: Option<Box<R>>,
        number: u32,
    }
}

impl<F, R> Flight<F, R> {
    #[inline]
    fn new(number: u32, sending: Option<F>) -> Self {
        Self { sending, reading: None, number }
    }

    #[inline]
    fn is_under_way(&self) -> bool {
        self.sending.is_some() || self.reading.is_some()
    }

    /// Stays pending, with no wakeup, if no attempt is under way.
    #[inline(always)]
    fn poll<W, Req, Res, Err>(
        self: Pin<&mut Self>,
        protocol: &W,
        saved: &W::Saved,
        cx: &mut Context<'_>,
    ) -> Poll<Result<W::Output, Err>>
    where
        W: Wire<Req, Res, Err, Reading = R>,
        F: Future<Output = Result<Res, Err>>,
    {
        let mut this = self.project();
        if let Some(sending) = this.sending.as_mut().as_pin_mut() {
            let outcome = ready!(sending.poll(cx));
            // A finished future may still hold inner capacity, such as a concurrency permit.
            this.sending.set(None);
            match protocol.receive(saved, outcome?) {
                Received::Ready(response) => return Poll::Ready(Ok(response)),
                Received::Reading(reading) => *this.reading = Some(Box::new(reading)),
            }
        }
        let Some(reading) = this.reading else { return Poll::Pending };
        protocol.poll_read(saved, reading, cx).map(Ok)
    }

    /// Asks the protocol about the outcome that [`poll`](Self::poll) has given.
    #[inline(always)]
    fn judge<W: Wire<Req, Res, Err, Reading = R>, Req, Res, Err>(
        self: Pin<&mut Self>,
        protocol: &W,
        saved: &W::Saved,
        outcome: &Result<W::Output, Err>,
    ) -> Judgement {
        let read = self.project().reading.take();
        protocol.judge(saved, outcome, read.as_deref(), typeid::of::<F>)
    }
}
