//! Learns when a second attempt is worth sending. `docs/hedging.md` gives the reason for each clause.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use smallvec::SmallVec;

use super::table::{State, Table};
use crate::{
    clock::Instant,
    decide::setting::{InvalidSetting, require},
    lock,
};

const FIRST_CALLS: usize = 5;
const SHORTEST_DELAY: Duration = Duration::from_millis(1);
/// The delay is this many medians at first, and stays within these bounds.
const FIRST_MULTIPLE: f64 = 3.0;
const MULTIPLES: (f64, f64) = (2.0, 64.0);
/// What changes the multiple: a call, a hedge that wins, each loss of a run, and a low bucket.
const DRIFT: f64 = 0.99992;
const WIN: f64 = 0.95;
const LOSS: f64 = 0.025;
const LOW_BUCKET: f64 = 1.04;
const LONGEST_RUN: u32 = 8;
const MOST_TOKENS: f64 = 10.0;
/// Until a hedge has won, a destination has one token. The first win adds this, and a loss takes it.
const STAKE: f64 = 4.0;
const FORGOTTEN_AFTER: Duration = Duration::from_secs(600);

/// When a call is hedged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hedge {
    Adaptive,
    After(Duration),
    /// gRFC A6: each time this long passes, and after each failure, for as many attempts as the
    /// policy allows. Only the budget holds it back.
    #[cfg_attr(
        not(all(feature = "tonic", feature = "serde")),
        allow(dead_code, reason = "for service configs")
    )]
    Every(Duration),
}

impl Hedge {
    /// Whether its hedges count as retries, and a failure brings the next one.
    pub(crate) fn follows_a6(self) -> bool {
        matches!(self, Self::Every(_))
    }
}

pub(crate) struct Hedger {
    tails: Table<Tail>,
    /// The tokens that a call earns. A hedge costs 1.
    share: f64,
}

impl Default for Hedger {
    fn default() -> Self {
        Self::new(0.05)
    }
}

impl Hedger {
    pub(crate) fn new(share: f64) -> Self {
        Self { tails: Table::default(), share }
    }

    pub(crate) fn check(share: f64) -> Result<f64, InvalidSetting> {
        require("max_hedge_share", share, (0.0..=1.0).contains(&share), "from 0 to 1")
            .map(|()| share)
    }

    /// Counts a call. `None` if too many other destinations are being hedged.
    pub(crate) fn begin(&self, destination: &str, method: &str) -> Option<Tail> {
        let tail = self.tails.get_or_insert(self.tails.key_within(destination, method))?;
        lock(&tail.0).earn(self.share);
        Some(tail)
    }
}

/// What has been learnt of one destination's slow calls.
#[derive(Clone)]
pub(crate) struct Tail(Arc<Mutex<Latency>>);

struct Latency {
    first_calls: SmallVec<[Duration; FIRST_CALLS]>,
    /// In seconds.
    median: Option<f64>,
    /// The delay is this many medians.
    multiple: f64,
    tokens: f64,
    has_won: bool,
    losses_in_a_row: u32,
    last_loss: Instant,
    last_call: Instant,
    is_forgotten: bool,
}

impl State for Tail {
    fn new(now: Instant) -> Self {
        Self(Arc::new(Mutex::new(Latency {
            first_calls: SmallVec::new(),
            median: None,
            multiple: FIRST_MULTIPLE,
            tokens: 1.0,
            has_won: false,
            losses_in_a_row: 0,
            last_loss: now,
            last_call: now,
            is_forgotten: false,
        })))
    }

    fn age(&mut self, now: Instant) {
        let mut latency = lock(&self.0);
        latency.is_forgotten = now - latency.last_call >= FORGOTTEN_AFTER;
    }

    fn is_at_rest(&self) -> bool {
        lock(&self.0).is_forgotten
    }
}

impl Tail {
    /// How long an attempt runs before it is hedged. `None` until the first calls have ended.
    pub(crate) fn delay(&self) -> Option<Duration> {
        let latency = lock(&self.0);
        let delay = Duration::from_nanos((latency.median? * latency.multiple * 1e9) as u64);
        Some(delay.max(SHORTEST_DELAY))
    }

    /// Pays for a hedge of a call that has had `earlier` ones, if it can.
    pub(crate) fn take(&self, hedge: Hedge, earlier: u32) -> bool {
        let mut latency = lock(&self.0);
        let is_worth_it = earlier == 0 || latency.has_won && latency.losses_in_a_row == 0;
        // A fixed delay is the user's word that hedges win, so it has the stake from the start.
        let credit = if hedge == Hedge::Adaptive { 0.0 } else { STAKE };
        if !is_worth_it || latency.tokens + credit < 1.0 {
            return false;
        }
        latency.tokens -= 1.0;
        if latency.tokens < MOST_TOKENS / 2.0 {
            latency.stretch(LOW_BUCKET);
        }
        true
    }

    /// Takes the time of an answer, and for a call that was hedged, whether a hedge gave it.
    pub(crate) fn end(&self, hedge: Hedge, began: Instant, hedge_won: Option<bool>) {
        let now = Instant::now();
        let mut latency = lock(&self.0);
        latency.last_call = now;
        latency.note_time(now - began);
        match (hedge_won, hedge) {
            (Some(true), Hedge::After(_)) => latency.tokens += 1.0,
            (Some(true), Hedge::Adaptive) => latency.win(),
            // Calls that were slow together are one piece of evidence.
            (Some(false), Hedge::Adaptive) if began >= latency.last_loss => latency.lose(now),
            _ => {}
        }
    }
}

impl Latency {
    fn earn(&mut self, share: f64) {
        let is_hopeless = self.losses_in_a_row >= if self.has_won { LONGEST_RUN } else { 2 };
        self.tokens =
            (self.tokens + if is_hopeless { share / 6.0 } else { share }).min(MOST_TOKENS);
        self.stretch(DRIFT);
    }

    fn note_time(&mut self, time: Duration) {
        if let Some(median) = &mut self.median {
            *median *= if time.as_secs_f64() > *median { 1.01 } else { 1.0 / 1.01 };
            *median = median.max(1e-6);
            return;
        }
        self.first_calls.push(time);
        if self.first_calls.len() == FIRST_CALLS {
            self.first_calls.sort_unstable();
            self.median = Some(self.first_calls[FIRST_CALLS / 2].as_secs_f64());
        }
    }

    fn win(&mut self) {
        self.tokens += if self.has_won { 0.0 } else { STAKE };
        self.has_won = true;
        self.losses_in_a_row = 0;
        self.stretch(WIN);
    }

    fn lose(&mut self, now: Instant) {
        self.tokens = (self.tokens - if self.has_won { 0.0 } else { STAKE }).max(-MOST_TOKENS);
        self.last_loss = now;
        self.losses_in_a_row = (self.losses_in_a_row + 1).min(LONGEST_RUN);
        self.stretch(1.0 + LOSS * f64::from(self.losses_in_a_row));
    }

    fn stretch(&mut self, factor: f64) {
        self.multiple = (self.multiple * factor).clamp(MULTIPLES.0, MULTIPLES.1);
    }
}
