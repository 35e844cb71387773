//! The standard budget. `docs/budget.md` gives the reason for each clause of its rule.

use std::{collections::hash_map::Entry, fmt, sync::Mutex, time::Duration};

use foldhash::HashMap;

use super::{
    shedding::Shedding,
    table::{Key, State, Table},
};
use crate::{
    clock::Instant,
    decide::budget::{Budget, Claim, Grant, Signal},
    lock,
};

const FULL: i32 = 10;
const DEEPEST_DEBT: i32 = -24;
const REFILL_SECONDS: u64 = 15;
const RETRY_COST: i32 = 1;
const FIRST_TRY_REWARD: i32 = 1;
const RETRY_REWARD: i32 = 2;
const RETRY_TIMEOUT_FINE: i32 = 4;
const UNRETRIED_TIMEOUT_FINE: i32 = 2;

/// For this long a run of failures may be a blip, so calls give up their responses and wait.
const YOUNG: Duration = Duration::from_millis(600);
/// A waiting call probes once nothing has been heard for this fraction of the run's age.
const PROBE_DIVISOR: u32 = 8;
/// How many calls may stay on to probe once the run is old.
const LATE_PROBES: usize = 4;

/// The default budget: it hides partial failures and blips, and adds almost no load to an outage.
///
/// Each destination has a bucket of 10 tokens. A retry costs one and a success earns one or two, so
/// retries go on for as long as they work. While failures are new, a call that finds no token waits
/// for the destination to recover, and holds no connection meanwhile. Timeouts cost extra, because
/// they signal overload. The [manual](crate::manual::budget) gives the whole rule and its figures.
#[derive(Default)]
pub struct StandardBudget {
    table: Table<Box<Bucket>>,
    lot: Mutex<Lot>,
}

impl StandardBudget {
    /// A budget whose buckets are all full.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets at most this many calls wait for the budget at once. Default: 65,536.
    ///
    /// One destination gets at most half of the places that the others leave.
    #[must_use]
    pub fn max_parked(self, calls: usize) -> Self {
        lock(&self.lot).free = calls;
        self
    }
}

impl Budget for StandardBudget {
    fn record(&self, destination: &str, attempt: u32, signal: Signal) {
        let key = self.table.key(destination);
        let is_retry = attempt > 1;
        match signal {
            Signal::Success | Signal::Rejection => {
                self.table.if_present(key, |bucket| bucket.succeeded(is_retry));
            }
            Signal::Timeout if is_retry => {
                self.table.with(key, Instant::now(), |bucket| bucket.add(-RETRY_TIMEOUT_FINE));
            }
            Signal::Timeout | Signal::Failure => {}
        }
    }

    fn ask(&self, destination: &str, claim: Claim) -> Grant {
        let key = self.table.key(destination);
        let now = Instant::now();
        match self.table.with(key, now, |bucket| bucket.answer(claim, now)) {
            Answer::Retry => Grant::Retry,
            Answer::Wait { places } if lock(&self.lot).enter(key, places) => Grant::Wait,
            Answer::Wait { .. } | Answer::Refuse => Grant::Refuse,
        }
    }

    fn allows_hedge(&self, destination: &str) -> bool {
        self.table
            .if_present(self.table.key(destination), |bucket| bucket.tokens > 0)
            .unwrap_or(true)
    }

    fn holds_back(&self, destination: &str) -> bool {
        let key = self.table.key(destination);
        self.table.if_present(key, |bucket| bucket.shedding.is_on_trial()).unwrap_or(false)
    }

    fn release(&self, destination: &str, grant: Grant) {
        let key = self.table.key(destination);
        match grant {
            Grant::Retry => _ = self.table.if_present(key, |bucket| bucket.add(RETRY_COST)),
            Grant::Wait => lock(&self.lot).leave(key),
            Grant::Park | Grant::Refuse => {}
        }
    }

    fn is_full(&self) -> bool {
        self.table.is_empty()
    }
}

impl fmt::Debug for StandardBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StandardBudget").field("is_full", &self.is_full()).finish_non_exhaustive()
    }
}

enum Answer {
    Retry,
    /// If fewer calls than this are waiting for the destination.
    Wait {
        places: usize,
    },
    Refuse,
}

struct Bucket {
    tokens: i32,
    refilled_at: Instant,
    /// Failed attempts that have asked for a retry since the bucket was last full.
    claims: u32,
    /// When the run of failures began, and when an attempt last failed or left as a probe.
    run_began: Instant,
    last_heard: Instant,
    /// Whether the latest attempt to end was a success.
    is_up: bool,
    shedding: Shedding,
}

/// Boxed, because half of a hash table's slots may be empty.
impl State for Box<Bucket> {
    fn new(now: Instant) -> Self {
        Box::new(Bucket {
            tokens: FULL,
            refilled_at: now,
            claims: 0,
            run_began: now,
            last_heard: now,
            is_up: false,
            shedding: Shedding::new(now),
        })
    }

    fn age(&mut self, now: Instant) {
        let earned = (now - self.refilled_at).as_secs() / REFILL_SECONDS;
        self.refilled_at += Duration::from_secs(earned * REFILL_SECONDS);
        self.shedding.age(now);
        self.add(earned.try_into().unwrap_or(i32::MAX));
    }

    fn is_at_rest(&self) -> bool {
        self.tokens == FULL && !self.shedding.is_found()
    }
}

impl Bucket {
    fn add(&mut self, tokens: i32) {
        self.tokens = self.tokens.saturating_add(tokens).clamp(DEEPEST_DEBT, FULL);
    }

    fn succeeded(&mut self, is_retry: bool) {
        self.is_up = true;
        if !is_retry {
            self.shedding.first_attempt_ended(false);
        }
        self.add(if is_retry { RETRY_REWARD } else { FIRST_TRY_REWARD });
    }

    fn failed(&mut self, claim: Claim, now: Instant) {
        if claim.attempts == 1 && !claim.timed_out {
            self.shedding.first_attempt_ended(true);
        }
        // A rare success does not end a run, or a destination that fails 99% would always be young.
        // But a rate limit lets the same few through however many ask.
        if self.is_up && (claim.rate_limited || now - self.last_heard > YOUNG) {
            self.run_began = now;
        }
        self.is_up = false;
        self.last_heard = now;
        self.claims = self.claims.saturating_add(1);
    }

    fn answer(&mut self, claim: Claim, now: Instant) -> Answer {
        if !claim.is_waiting {
            self.failed(claim, now);
            if self.shedding.is_found() {
                return Answer::Refuse;
            }
        }
        // A call makes one claim for each attempt, so no other call has made any.
        let is_alone = self.claims <= claim.attempts && !claim.is_waiting;
        if self.tokens > 0 || is_alone {
            self.add(-RETRY_COST);
            return Answer::Retry;
        }
        if claim.timed_out {
            self.add(if claim.last_chance { -UNRETRIED_TIMEOUT_FINE } else { 0 });
            let is_refused = claim.last_chance || claim.holds_response;
            return if is_refused { Answer::Refuse } else { Answer::Wait { places: usize::MAX } };
        }
        let age = now - self.run_began;
        // A rate limit that names its end is no outage, however long it has lasted.
        let may_wait =
            age.saturating_sub(claim.failing_for) <= YOUNG || claim.rate_limited && claim.has_hint;
        let is_probe = claim.is_due && now - self.last_heard >= age / PROBE_DIVISOR;
        if is_probe {
            self.last_heard = now;
        }
        match claim {
            _ if is_probe || self.is_up => Answer::Retry,
            Claim { last_chance: true, .. } if may_wait => Answer::Retry,
            Claim { last_chance: true, .. } => Answer::Refuse,
            // Letting a response go commits the call to one more attempt.
            _ if may_wait || !claim.holds_response => Answer::Wait { places: usize::MAX },
            Claim { attempts: 2.., .. } => Answer::Wait { places: LATE_PROBES },
            _ => Answer::Refuse,
        }
    }
}

/// Counts waiting calls.
struct Lot {
    free: usize,
    by_key: HashMap<Key, usize>,
}

impl Default for Lot {
    fn default() -> Self {
        Self { free: 65_536, by_key: HashMap::default() }
    }
}

impl Lot {
    /// Admits a call while its destination holds fewer places than `limit`, and fewer than remain.
    fn enter(&mut self, key: Key, limit: usize) -> bool {
        let admitted = self.by_key.get(&key).copied().unwrap_or(0) < self.free.min(limit);
        if admitted {
            *self.by_key.entry(key).or_default() += 1;
            self.free -= 1;
        }
        admitted
    }

    fn leave(&mut self, key: Key) {
        if let Entry::Occupied(mut waiting) = self.by_key.entry(key) {
            self.free += 1;
            *waiting.get_mut() -= 1;
            if *waiting.get() == 0 {
                waiting.remove();
            }
        }
    }
}
