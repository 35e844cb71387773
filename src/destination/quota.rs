//! Counts attempts against the quota that a destination's answers report.

use std::time::Duration;

use crate::clock::{self, Instant};

/// What one answer says of a quota.
#[derive(Clone, Copy, Debug)]
pub struct Quota {
    pub(crate) remaining: u64,
    pub(crate) reset: Duration,
}

/// The quota until its next reset.
pub(super) struct Window {
    remaining: u64,
    resets_at: Instant,
    /// How many attempts had left when `remaining` was learnt. Only later ones know better.
    known_at: u64,
    /// How many had left when the quota was last refilled, and the latest to be answered.
    refilled_at: u64,
    latest_heard: u64,
    /// The most that a whole window has been seen to allow, and the longest to last.
    capacity: u64,
    length: Duration,
}

impl Window {
    pub(super) fn new(now: Instant) -> Self {
        let length = Duration::from_secs(1);
        Self {
            remaining: u64::MAX,
            resets_at: now,
            known_at: 0,
            refilled_at: 0,
            latest_heard: 0,
            capacity: 1,
            length,
        }
    }

    pub(super) fn is_older_than(&self, attempt: u64) -> bool {
        attempt > self.known_at
    }

    /// Takes the answer to the `attempt`th of the `sent` so far. Answers come in any order.
    pub(super) fn hear(&mut self, quota: Quota, attempt: u64, sent: u64, now: Instant) {
        self.capacity = self.capacity.max(quota.remaining.saturating_add(1));
        self.length = self.length.max(quota.reset);
        self.latest_heard = self.latest_heard.max(attempt);
        let is_of_an_old_window =
            attempt <= self.refilled_at && self.latest_heard > self.refilled_at;
        if !is_of_an_old_window
            && (quota.remaining <= self.remaining || self.is_older_than(attempt))
        {
            self.remaining = quota.remaining;
            self.known_at = sent;
            self.resets_at = clock::after(now, quota.reset);
        }
    }

    /// When another attempt fits beside those in flight, if not now.
    pub(super) fn blocks_until(
        &mut self,
        in_flight: u64,
        sent: u64,
        now: Instant,
    ) -> Option<Instant> {
        if now >= self.resets_at {
            self.remaining = self.capacity.saturating_add(in_flight);
            self.refilled_at = sent;
            self.resets_at = clock::after(now, self.length);
        }
        (self.remaining <= in_flight).then_some(self.resets_at)
    }

    /// How long this many attempts take, in whole windows.
    pub(super) fn time_for(&self, attempts: u64) -> Duration {
        self.length.saturating_mul((attempts / self.capacity).try_into().unwrap_or(u32::MAX))
    }
}
