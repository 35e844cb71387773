//! Where a call stands once it has not succeeded at once, and the pause that it is in.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use super::{
    history::{History, SHORTEST_WAIT},
    protocol::Terms,
};
use crate::{
    clock::{self, Instant, Timer},
    decide::{budget::Grant, event::StopReason, policy::Policy},
};

/// How long a retry may be put off, for a failed attempt that is still sending a body that cannot be
/// taken from it, or for a budget that holds retries back.
const LONGEST_DELAY: Duration = Duration::from_millis(500);

pub(super) struct Progress<P: Policy, O, L> {
    pub(super) phase: Phase<O>,
    pub(super) history: History<P>,
    pub(super) backoff_ends: Instant,
    pause: Pause,
    timer: Timer,
    pub(super) leftover: Option<Box<L>>,
    /// Whether the caller has its response, and the attempts are for the rest of the body.
    pub(super) is_resuming: bool,
}

pub(super) enum Phase<O> {
    /// An attempt is in flight.
    Sending,
    /// The failed attempt is still reading the request's body, so its outcome has to be kept.
    Securing(Box<O>, Grant),
    /// The budget has no retry to spare yet. The call has its outcome, unless it has let it go.
    Parked(Option<Box<O>>),
    /// The retry is granted, and goes out when the pause is over.
    Backoff,
    /// The attempt waits for its turn at a paced destination.
    Queued,
    /// The attempt goes out as soon as the inner service is ready.
    Due,
    /// With the reason, if it gave up.
    Done(Option<StopReason>),
}

#[derive(Clone, Copy)]
enum Pause {
    Until(Instant),
    Yield,
    Over,
}

impl<P: Policy, O, L: Future<Output = ()> + Unpin> Progress<P, O, L> {
    pub(super) fn new(history: History<P>) -> Self {
        let backoff_ends = history.failed_at;
        let timer = Timer::default();
        Self {
            phase: Phase::Sending,
            history,
            backoff_ends,
            pause: Pause::Over,
            timer,
            leftover: None,
            is_resuming: false,
        }
    }

    pub(super) fn pause_for_backoff(&mut self, phase: Phase<O>) {
        let is_zero = self.backoff_ends == self.history.failed_at;
        self.pause = if is_zero { Pause::Yield } else { Pause::Until(self.backoff_ends) };
        self.phase = phase;
    }

    /// After [`Grant::Wait`], a call is at most a quarter of its wait late for a recovery.
    pub(super) fn pause_for_budget(&mut self, phase: Phase<O>, grant: Grant) {
        let now = Instant::now();
        let soon = now + ((now - self.history.failed_at) / 4).max(SHORTEST_WAIT);
        let until =
            if grant == Grant::Wait { soon.min(self.backoff_ends) } else { self.backoff_ends };
        self.phase = phase;
        self.pause = Pause::Until(until);
    }

    /// Pauses for a moment, unless that would pass the deadline or be too long after `since`.
    pub(super) fn put_off(&mut self, since: Instant, terms: &Terms<'_>) -> bool {
        let until = Instant::now() + SHORTEST_WAIT;
        let is_allowed = until <= since + LONGEST_DELAY && terms.allows(until);
        if is_allowed {
            self.pause = Pause::Until(until);
        }
        is_allowed
    }

    pub(super) fn drain(&mut self, cx: &mut Context<'_>) {
        self.leftover.take_if(|leftover| Pin::new(&mut **leftover).poll(cx).is_ready());
    }

    pub(super) fn poll_pause(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.drain(cx);
        match self.pause {
            Pause::Until(at) => ready!(self.timer.poll_until(at, cx)),
            Pause::Yield => {
                self.pause = Pause::Over;
                clock::wake_soon(cx);
                return Poll::Pending;
            }
            Pause::Over => {}
        }
        self.pause = Pause::Over;
        Poll::Ready(())
    }
}
