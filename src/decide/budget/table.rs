//! Keeps a bounded number of buckets, and lets a healthy destination pass without the lock.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicU16, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::Instant;

use super::bucket::Bucket;
use crate::lock;

/// The key of the bucket for requests with no destination, and for destinations past the limit.
pub(super) const SHARED: u64 = 0;
const MAX_BUCKETS: usize = 1024;
const SLOTS: usize = 8 * MAX_BUCKETS;
/// Buckets are paid for the passing of time at most this often.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// The buckets that are not full, by the hash of their destination.
#[derive(Default)]
pub(super) struct Table {
    locked: Mutex<Buckets>,
    len: AtomicUsize,
    /// How many keys fall in each slot. A zero proves that a key has no bucket.
    slots: OnceLock<Box<[AtomicU16]>>,
}

#[derive(Default)]
struct Buckets {
    by_key: HashMap<u64, Bucket>,
    swept_at: Option<Instant>,
}

impl Table {
    pub(super) fn is_empty(&self) -> bool {
        self.len.load(Relaxed) == 0
    }

    /// Adds tokens without reading the clock, and without the lock if the bucket is full.
    pub(super) fn credit(&self, key: u64, tokens: i32) {
        let may_exist = |key| self.slot(key).load(Relaxed) > 0;
        if !self.is_empty() && (may_exist(key) || self.is_crowded() && may_exist(SHARED)) {
            let mut buckets = lock(&self.locked);
            let key = self.resolve(&buckets, key);
            if let Entry::Occupied(mut bucket) = buckets.by_key.entry(key) {
                bucket.get_mut().add(tokens);
                if bucket.get().is_full() {
                    bucket.remove();
                    self.note_removed(key);
                }
            }
        }
    }

    /// Lets `debit` take from the key's bucket, which is created if it was full.
    pub(super) fn debit<T>(&self, key: u64, debit: impl FnOnce(&mut Bucket) -> T) -> T {
        let now = Instant::now();
        let mut buckets = lock(&self.locked);
        if buckets.swept_at.is_none_or(|swept_at| now - swept_at >= SWEEP_INTERVAL) {
            self.sweep(&mut buckets, now);
        }
        let key = self.resolve(&buckets, key);
        let bucket = buckets.by_key.entry(key).or_insert_with(|| {
            self.slot(key).fetch_add(1, Relaxed);
            self.len.fetch_add(1, Relaxed);
            Bucket::full(now)
        });
        debit(bucket)
    }

    /// Pays every bucket what time has earned it, and forgets those that this fills.
    fn sweep(&self, buckets: &mut Buckets, now: Instant) {
        buckets.swept_at = Some(now);
        buckets.by_key.retain(|&key, bucket| {
            bucket.refill(now);
            if bucket.is_full() {
                self.note_removed(key);
            }
            !bucket.is_full()
        });
    }

    fn resolve(&self, buckets: &Buckets, key: u64) -> u64 {
        if self.is_crowded() && !buckets.by_key.contains_key(&key) { SHARED } else { key }
    }

    fn is_crowded(&self) -> bool {
        self.len.load(Relaxed) >= MAX_BUCKETS
    }

    fn note_removed(&self, key: u64) {
        self.slot(key).fetch_sub(1, Relaxed);
        self.len.fetch_sub(1, Relaxed);
    }

    fn slot(&self, key: u64) -> &AtomicU16 {
        let slots = self.slots.get_or_init(|| (0..SLOTS).map(|_| AtomicU16::new(0)).collect());
        &slots[key as usize % SLOTS]
    }
}
