//! Holds attempts in one queue for each rate-limited destination, and lets them go in turn.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
    time::Duration,
};

use super::{
    pace::Pace,
    quota::{Quota, Window},
    table::{State, Table},
};
use crate::{
    clock::{self, Instant, Timer},
    lock,
};

/// A destination with no refusal, no quota and no queue for this long is forgotten.
const CALM: Duration = Duration::from_secs(30);
/// The refusals in a row after which a server's wait holds the whole destination.
const REFUSALS_BEFORE_HOLD: u32 = 3;
/// Timers are this coarse, so an attempt that is no later keeps the next one's turn where it was.
const TIMER_SLACK: Duration = Duration::from_millis(2);
/// How long an attempt that leaves out of turn keeps refusals from changing the rate.
const BLUR: Duration = Duration::from_secs(1);
/// A turn that is not taken for this long belongs to a future that nobody polls.
const ABANDONED: Duration = Duration::from_millis(100);

/// What one response says of a rate limit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limit {
    pub(crate) is_refusal: bool,
    /// How long a refusal asks the client to wait.
    pub(crate) wait: Option<Duration>,
    pub(crate) quota: Option<Quota>,
}

#[derive(Default)]
pub(crate) struct Pacer {
    lanes: Table<Lane>,
}

impl Pacer {
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.lanes.is_empty()
    }

    pub(crate) fn lane(&self, destination: &str) -> Option<Lane> {
        self.lanes.get(self.lanes.key(destination))
    }

    /// `None` if too many other destinations are limited.
    pub(crate) fn open_lane(&self, destination: &str) -> Option<Lane> {
        self.lanes.get_or_insert(self.lanes.key(destination))
    }
}

/// One destination's queue, and what has been learnt of its limit.
#[derive(Clone)]
pub(crate) struct Lane(Arc<Mutex<Queue>>);

struct Queue {
    pace: Pace,
    window: Option<Window>,
    held_until: Instant,
    /// When refusals stop being absorbed, unless a success comes first.
    gives_up_at: Option<Instant>,
    last_refused: Instant,
    last_quota: Instant,
    is_forgotten: bool,
    /// Attempts sent, how many had been when the rate was last cut, and those not yet answered.
    sent: u64,
    sent_at_cut: u64,
    in_flight: u64,
    last_sent: Instant,
    /// Until then, refusals may be due to attempts that left out of turn for their deadlines.
    blurred_until: Instant,
    /// When the call at the front last got there.
    last_moved: Instant,
    joined: u64,
    waiting: BTreeMap<u64, Waiter>,
}

struct Waiter {
    waker: Waker,
    timer: Timer,
    latest: Option<Instant>,
}

impl Waiter {
    fn new(latest: Option<Instant>) -> Self {
        Self { waker: Waker::noop().clone(), timer: Timer::default(), latest }
    }
}

impl State for Lane {
    fn new(now: Instant) -> Self {
        Self(Arc::new(Mutex::new(Queue {
            pace: Pace::new(),
            window: None,
            held_until: now,
            gives_up_at: None,
            last_refused: now,
            last_quota: now,
            is_forgotten: false,
            sent: 0,
            sent_at_cut: 0,
            in_flight: 0,
            last_sent: now,
            blurred_until: now,
            last_moved: now,
            joined: 0,
            waiting: BTreeMap::new(),
        })))
    }

    fn age(&mut self, now: Instant) {
        let mut queue = lock(&self.0);
        let is_open = queue.waiting.is_empty() && queue.opens_at(now) <= now;
        let is_calm = is_open && now - queue.last_refused.max(queue.last_moved) >= CALM;
        if is_calm {
            queue.pace = Pace::new();
        }
        queue.is_forgotten = is_calm && now - queue.last_quota >= CALM;
    }

    fn is_at_rest(&self) -> bool {
        lock(&self.0).is_forgotten
    }
}

impl Lane {
    /// Lets an attempt go if it need not wait, or if its turn would come after `latest`.
    pub(crate) fn pass(&self, latest: Option<Instant>) -> Option<Ticket> {
        let now = Instant::now();
        let mut queue = lock(&self.0);
        let is_free = queue.waiting.is_empty() && queue.opens_at(now) <= now || queue.unstick(now);
        let ahead = queue.waiting.len() as u64;
        (is_free || latest.is_some_and(|latest| queue.turn(ahead, now) > latest))
            .then(|| self.ticket(&mut queue, is_free.then_some(now), false))
    }

    /// Joins the back of the queue. The call leaves by `latest`, whoever is ahead of it.
    pub(crate) fn join(self, latest: Option<Instant>) -> Place {
        let now = Instant::now();
        let mut queue = lock(&self.0);
        if queue.waiting.is_empty() {
            queue.last_moved = now;
        }
        queue.joined += 1;
        let number = queue.joined;
        queue.waiting.insert(number, Waiter::new(latest));
        drop(queue);
        Place { lane: self, number, latest, since: now }
    }

    /// When a call that joined now would get its turn.
    pub(crate) fn next_turn(&self) -> Instant {
        let mut queue = lock(&self.0);
        let ahead = queue.waiting.len() as u64;
        queue.turn(ahead, Instant::now())
    }

    pub(crate) fn is_spacing(&self) -> bool {
        lock(&self.0).pace.gap().is_some()
    }

    pub(crate) fn is_pacing(&self) -> bool {
        let now = Instant::now();
        let mut queue = lock(&self.0);
        queue.pace.gap().is_some() || !queue.waiting.is_empty() || queue.opens_at(now) > now
    }

    /// Learns from an answer. Returns whether it is a refusal that the queue will absorb.
    pub(crate) fn hear(
        &self,
        ticket: Option<&Ticket>,
        limit: Limit,
        longest_hold: Duration,
    ) -> bool {
        let now = Instant::now();
        let queue = &mut *lock(&self.0);
        let attempt = ticket.map_or(0, |ticket| ticket.attempt);
        match limit.quota {
            Some(Quota { remaining, reset }) => {
                let quota = Quota { remaining, reset: reset.min(longest_hold) };
                let window = queue.window.get_or_insert_with(|| Window::new(now));
                window.hear(quota, attempt, queue.sent, now);
                queue.last_quota = now;
            }
            None => _ = queue.window.take_if(|window| window.is_older_than(attempt)),
        }
        if limit.is_refusal {
            queue.refused(attempt, limit.wait.map(|wait| wait.min(longest_hold)), now);
            queue.gives_up_at.get_or_insert(clock::after(now, longest_hold.saturating_mul(2)));
        } else {
            let is_blurred = now < queue.blurred_until.min(queue.last_refused + BLUR);
            queue
                .pace
                .succeeded(ticket.is_some_and(|ticket| ticket.had_to_wait) && !is_blurred, now);
            queue.gives_up_at = None;
        }
        queue.call_next(now);
        queue.gives_up_at.is_some_and(|at| now < at)
    }

    /// An attempt that leaves in its turn, `at` some time, puts the next turn off.
    fn ticket(&self, queue: &mut Queue, at: Option<Instant>, had_to_wait: bool) -> Ticket {
        match at {
            Some(at) => queue.last_sent = at,
            None => queue.blurred_until = Instant::now() + BLUR,
        }
        queue.sent += 1;
        queue.in_flight += 1;
        Ticket { lane: self.clone(), attempt: queue.sent, had_to_wait }
    }
}

impl Queue {
    fn refused(&mut self, attempt: u64, wait: Option<Duration>, now: Instant) {
        self.last_refused = now;
        if self.pace.refused(attempt > self.sent_at_cut && now >= self.blurred_until) {
            self.sent_at_cut = self.sent;
        }
        if let Some(wait) = wait.filter(|_| self.pace.run() >= REFUSALS_BEFORE_HOLD) {
            self.held_until = self.held_until.max(clock::after(now, wait));
        }
    }

    /// When the next attempt may leave.
    fn opens_at(&mut self, now: Instant) -> Instant {
        let spaced = self.last_sent + self.pace.gap().unwrap_or_default();
        let in_flight = self.in_flight;
        let sent = self.sent;
        let refilled =
            self.window.as_mut().and_then(|window| window.blocks_until(in_flight, sent, now));
        let at = spaced.max(self.held_until).max(refilled.unwrap_or(spaced));
        self.gives_up_at.map_or(at, |gives_up_at| at.min(gives_up_at))
    }

    /// An estimate of when the call behind `ahead` others gets its turn.
    fn turn(&mut self, ahead: u64, now: Instant) -> Instant {
        let by_rate = self.pace.gap().unwrap_or_default().mul_f64(ahead as f64);
        let by_quota = self.window.as_ref().map_or(Duration::ZERO, |window| window.time_for(ahead));
        clock::after(self.opens_at(now).max(now), by_rate.max(by_quota))
    }

    /// Passes over the call at the front if nobody polls it. It gets its place back when somebody does.
    fn unstick(&mut self, now: Instant) -> bool {
        let is_stuck = now - self.opens_at(now).max(self.last_moved) > ABANDONED;
        let Some(first) = self.waiting.first_entry().filter(|_| is_stuck) else { return false };
        first.remove().waker.wake();
        self.last_moved = now;
        self.call_next(now);
        true
    }

    /// Sees to it that the call at the front wakes when its turn comes, and not before.
    fn call_next(&mut self, now: Instant) {
        let opens_at = self.opens_at(now);
        if let Some(first) = self.waiting.values_mut().next() {
            match first.latest.map_or(opens_at, |latest| latest.min(opens_at)) {
                at if at <= now => first.waker.wake_by_ref(),
                at => first.timer.move_to(at),
            }
        }
    }

    fn leave(&mut self, number: u64, now: Instant) {
        let was_first = self.waiting.keys().next() == Some(&number);
        self.waiting.remove(&number);
        if was_first {
            self.last_moved = now;
            self.call_next(now);
        }
    }
}

/// A call's place in a queue. Dropping it gives the turn to the next call.
pub(crate) struct Place {
    lane: Lane,
    number: u64,
    latest: Option<Instant>,
    pub(crate) since: Instant,
}

impl Place {
    pub(crate) fn poll(&self, cx: &mut Context<'_>) -> Poll<Ticket> {
        let now = Instant::now();
        let queue = &mut *lock(&self.lane.0);
        queue.waiting.entry(self.number).or_insert_with(|| Waiter::new(self.latest));
        let first = queue.waiting.keys().next().map_or(self.number, |first| *first);
        let opens_at = queue.opens_at(now);
        if first == self.number && opens_at <= now || queue.unstick(now) {
            let at = if now - opens_at <= TIMER_SLACK { opens_at } else { now };
            return Poll::Ready(self.lane.ticket(queue, Some(at), true));
        }
        // The call in front moves this timer when it leaves. It fires as set only if that call is
        // never polled again, or if the queue has slowed to less than half its pace.
        let ahead = (self.number - first).min(queue.waiting.len() as u64);
        let turn = queue.turn(ahead, now);
        let alarm = if ahead == 0 { turn } else { clock::after(turn, turn - now + 10 * ABANDONED) };
        let Some(waiter) = queue.waiting.get_mut(&self.number) else { return Poll::Pending };
        if waiter.latest.is_some_and(|latest| latest < turn || latest <= now) {
            return Poll::Ready(self.lane.ticket(queue, None, false));
        }
        waiter.waker.clone_from(cx.waker());
        let alarm = waiter.latest.map_or(alarm, |latest| latest.min(alarm));
        if waiter.timer.poll_until(alarm, cx).is_ready() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        lock(&self.lane.0).leave(self.number, Instant::now());
    }
}

/// An attempt in flight to a destination that has a lane.
pub(crate) struct Ticket {
    pub(crate) lane: Lane,
    attempt: u64,
    had_to_wait: bool,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut queue = lock(&self.lane.0);
        queue.in_flight -= 1;
        if queue.window.is_some() {
            queue.call_next(Instant::now());
        }
    }
}
