//! The standard budget's rule for one destination. `docs/budget.md` gives the reason for each clause.

use std::time::Duration;

use tokio::time::Instant;

use super::Claim;

const FULL: i32 = 12;
const DEEPEST_DEBT: i32 = -24;
/// Tokens that only a call on its last chance may take.
const RESERVE: i32 = 4;
const REFILL_SECONDS: u64 = 15;

pub(super) const RETRY_COST: i32 = 1;
pub(super) const FIRST_TRY_REWARD: i32 = 1;
pub(super) const RETRY_REWARD: i32 = 2;
pub(super) const RETRY_TIMEOUT_FINE: i32 = 4;
const UNRETRIED_TIMEOUT_FINE: i32 = 2;

pub(super) struct Bucket {
    tokens: i32,
    /// Claims made since the bucket was last full.
    claims: u32,
    refilled_at: Instant,
}

impl Bucket {
    pub(super) fn full(now: Instant) -> Self {
        Self { tokens: FULL, claims: 0, refilled_at: now }
    }

    pub(super) fn is_full(&self) -> bool {
        self.tokens == FULL
    }

    pub(super) fn add(&mut self, tokens: i32) {
        self.tokens = self.tokens.saturating_add(tokens).clamp(DEEPEST_DEBT, FULL);
    }

    pub(super) fn refill(&mut self, now: Instant) {
        let earned = (now - self.refilled_at).as_secs() / REFILL_SECONDS;
        self.refilled_at += Duration::from_secs(earned * REFILL_SECONDS);
        self.add(earned.try_into().unwrap_or(i32::MAX));
    }

    pub(super) fn take(&mut self, claim: Claim) -> bool {
        self.claims = self.claims.saturating_add(1);
        // A call makes one claim for each attempt, so no other call has made any.
        let is_alone = self.claims <= claim.attempts;
        let is_granted = is_alone || self.tokens > if claim.last_chance { 0 } else { RESERVE };
        if is_granted {
            self.add(-RETRY_COST);
        } else if claim.timed_out && claim.last_chance {
            self.add(-UNRETRIED_TIMEOUT_FINE);
        }
        is_granted
    }
}
