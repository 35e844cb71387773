use std::{
    collections::{HashMap, hash_map::Entry},
    fmt,
    hash::{BuildHasher, RandomState},
    sync::Mutex,
};

use super::{
    Budget, Claim, Grant, Signal,
    bucket::{FIRST_TRY_REWARD, RETRY_COST, RETRY_REWARD, RETRY_TIMEOUT_FINE},
    table::{SHARED, Table},
};
use crate::lock;

/// The default budget: it hides partial failures, and adds almost no load to an outage.
///
/// Each destination has a bucket of 12 tokens. A retry costs one and a success earns one or two, so
/// retries go on for as long as they work. A call that finds no token is parked: it keeps its
/// response, waits out its backoff and asks again. Timeouts cost extra, because they signal
/// overload. `docs/budget.md` gives the whole rule and its figures.
#[derive(Default)]
pub struct StandardBudget {
    table: Table,
    lot: Mutex<Lot>,
    /// Only hashes are kept, so a long destination costs no more than a short one.
    hasher: RandomState,
}

impl StandardBudget {
    /// A budget whose buckets are all full.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets at most this many calls be parked at once. Default: 2,048.
    ///
    /// A parked call holds its response, and may hold a connection. One destination gets at most
    /// half of the places that the others leave.
    #[must_use]
    pub fn max_parked(self, calls: usize) -> Self {
        lock(&self.lot).free = calls;
        self
    }

    fn key(&self, destination: &str) -> u64 {
        if destination.is_empty() { SHARED } else { self.hasher.hash_one(destination) }
    }
}

impl Budget for StandardBudget {
    fn record(&self, destination: &str, attempt: u32, signal: Signal) {
        match (signal, attempt > 1) {
            (Signal::Success | Signal::Rejection, is_retry) => {
                self.table.credit(
                    self.key(destination),
                    if is_retry { RETRY_REWARD } else { FIRST_TRY_REWARD },
                );
            }
            (Signal::Timeout, true) => {
                self.table.debit(self.key(destination), |bucket| bucket.add(-RETRY_TIMEOUT_FINE))
            }
            (Signal::Timeout | Signal::Failure, _) => {}
        }
    }

    fn ask(&self, destination: &str, claim: Claim) -> Grant {
        let key = self.key(destination);
        if self.table.debit(key, |bucket| bucket.take(claim)) {
            Grant::Retry
        } else if !claim.last_chance && lock(&self.lot).enter(key) {
            Grant::Park
        } else {
            Grant::Refuse
        }
    }

    fn release(&self, destination: &str, grant: Grant) {
        match grant {
            Grant::Retry => self.table.credit(self.key(destination), RETRY_COST),
            Grant::Park => lock(&self.lot).leave(self.key(destination)),
            Grant::Refuse => {}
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

/// Counts parked calls.
struct Lot {
    free: usize,
    by_key: HashMap<u64, usize>,
}

impl Default for Lot {
    fn default() -> Self {
        Self { free: 2048, by_key: HashMap::new() }
    }
}

impl Lot {
    /// Admits a call while its destination holds fewer places than remain, so none can hold all.
    fn enter(&mut self, key: u64) -> bool {
        let admitted = self.by_key.get(&key).copied().unwrap_or(0) < self.free;
        if admitted {
            *self.by_key.entry(key).or_default() += 1;
            self.free -= 1;
        }
        admitted
    }

    fn leave(&mut self, key: u64) {
        if let Entry::Occupied(mut parked) = self.by_key.entry(key) {
            self.free += 1;
            *parked.get_mut() -= 1;
            if *parked.get() == 0 {
                parked.remove();
            }
        }
    }
}
