//! When and where one call's attempts go: its turn in a queue, its hedges and its upstreams.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use smallvec::SmallVec;

use crate::{
    clock::{self, Instant, Timer},
    decide::event::Cause,
    destination::{
        hedge::{Hedge, Tail},
        pacer::{Lane, Place, Ticket},
        upstreams::{Tour, Upstream},
    },
};

/// Made only for a call that is paced, hedged or sent to upstreams.
#[derive(Default)]
pub(super) struct Course {
    pub(super) tour: Option<Tour>,
    pub(super) hedging: Option<Hedging>,
    place: Option<Place>,
    /// For the attempt that leaves next.
    pub(super) ticket: Option<Ticket>,
    legs: SmallVec<[Leg; 1]>,
    /// Where the attempt that events now speak of went.
    pub(super) upstream: Option<Arc<Upstream>>,
}

/// An attempt in flight.
pub(super) struct Leg {
    pub(super) number: u32,
    is_hedge: bool,
    pub(super) upstream: Option<Arc<Upstream>>,
    pub(super) ticket: Option<Ticket>,
}

pub(super) struct Hedging {
    pub(super) hedge: Hedge,
    /// `None` for [`Hedge::Every`], which learns nothing.
    tail: Option<Tail>,
    /// When the latest attempt that was no hedge left, and how many hedges have followed it.
    began: Option<Instant>,
    sent: u32,
    pub(super) next_at: Option<Instant>,
    timer: Timer,
    /// What the failures of attempts that were not the last to end have asked for.
    pub(super) not_before: Option<Instant>,
    pub(super) is_refused: bool,
}

impl Course {
    /// Waits for the call's turn, and returns how long that took.
    pub(super) fn poll_turn(
        &mut self,
        lane: impl FnOnce() -> Option<Lane>,
        latest: Option<Instant>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Duration>> {
        if self.place.is_none()
            && let Some(lane) = lane()
        {
            self.ticket = lane.pass(latest);
            self.place = self.ticket.is_none().then(|| lane.join(latest));
        }
        if let Some(place) = &self.place {
            self.ticket = Some(ready!(place.poll(cx)));
        }
        Poll::Ready(self.place.take().map(|place| place.since.elapsed()))
    }

    /// Notes that attempt `number` leaves, and chooses its upstream.
    pub(super) fn depart(&mut self, number: u32) -> Option<&Upstream> {
        let is_hedge = !self.legs.is_empty();
        if let Some(hedging) = &mut self.hedging {
            hedging.depart(is_hedge);
        }
        self.upstream = self.tour.as_mut().map(|tour| tour.next(is_hedge));
        self.legs.push(Leg {
            number,
            is_hedge,
            upstream: self.upstream.clone(),
            ticket: self.ticket.take(),
        });
        self.upstream.as_deref()
    }

    pub(super) fn land(&mut self, number: u32) -> Option<Leg> {
        let leg = self.legs.remove(self.legs.iter().position(|leg| leg.number == number)?);
        self.upstream.clone_from(&leg.upstream);
        Some(leg)
    }

    pub(super) fn has_others_in_flight(&self) -> bool {
        !self.legs.is_empty()
    }

    /// Whether an attempt that left now would be a hedge that counts as a retry, as under gRFC A6.
    pub(super) fn next_is_a_counted_hedge(&self) -> bool {
        self.hedging.as_ref().is_some_and(|hedging| hedging.hedge.follows_a6())
            && self.has_others_in_flight()
    }

    /// `winner` has brought the answer. An upstream that it overtook has failed.
    pub(super) fn answered(&mut self, winner: &Leg) {
        if let Some(Hedging { hedge, tail: Some(tail), began: Some(began), sent, .. }) =
            &self.hedging
        {
            tail.end(*hedge, *began, (*sent > 0).then_some(winner.is_hedge));
        }
        if let Some(Leg { number, upstream: Some(overtaken), .. }) = self.legs.first()
            && *number < winner.number
            && let Some(tour) = &mut self.tour
        {
            tour.failed(overtaken, Cause::Timeout);
        }
    }
}

impl Hedging {
    /// The most hedges of one attempt, outside a service config.
    const MOST: u32 = 2;

    /// `None` if the hedge has to be learnt, and there is no `tail` to learn it in.
    #[inline]
    pub(super) fn begin(hedge: Hedge, tail: impl FnOnce() -> Option<Tail>) -> Option<Self> {
        Some(Self {
            hedge,
            tail: if hedge.follows_a6() { None } else { Some(tail()?) },
            began: None,
            sent: 0,
            next_at: None,
            timer: Timer::default(),
            not_before: None,
            is_refused: false,
        })
    }

    fn depart(&mut self, is_hedge: bool) {
        if is_hedge {
            self.sent += 1;
            return self.try_later();
        }
        let now = Instant::now();
        self.began = Some(now);
        self.sent = 0;
        let delay = match self.hedge {
            Hedge::After(delay) | Hedge::Every(delay) => Some(delay),
            Hedge::Adaptive => self.tail.as_ref().and_then(Tail::delay),
        };
        self.next_at = delay.map(|delay| clock::after(now, delay));
    }

    pub(super) fn poll_due(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match self.next_at {
            Some(at) if Some(at) <= self.began => Poll::Ready(()),
            Some(at) => self.timer.poll_until(at, cx),
            None => Poll::Pending,
        }
    }

    /// Pays for the hedge that is due, if it can.
    pub(super) fn take(&self) -> bool {
        self.tail.as_ref().is_none_or(|tail| tail.take(self.hedge, self.sent))
    }

    /// Sets the time of the next hedge, whether or not the last one was sent.
    pub(super) fn try_later(&mut self) {
        let now = Instant::now();
        let age = (now - self.began.unwrap_or(now)).max(Duration::from_millis(1));
        self.next_at = match self.hedge {
            Hedge::Every(delay) if self.sent > 0 => Some(clock::after(now, delay)),
            Hedge::After(_) if self.sent > 0 => None,
            _ => (self.sent < Self::MOST).then(|| clock::after(now, age)),
        };
    }
}
