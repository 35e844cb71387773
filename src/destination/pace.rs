//! Learns the rate that a destination takes. `docs/pacing.md` gives the reason for each clause.

use std::{mem, time::Duration};

use crate::clock::Instant;

/// Rates are in attempts a second.
const FIRST_RATE: f64 = 20.0;
const SLOWEST: f64 = 0.1;

/// What a success adds until the first cut: a share of the rate, and at most this much.
const SEARCH: (f64, f64) = (0.05, 5.0);
/// After it, that share grows by `GROWTH` with each success since the cut, up to these limits.
const GROWTH: f64 = 0.00002;
const FASTEST_GROWTH: (f64, f64) = (0.012, 1.5);

/// A cut aims this far under what got through, and leaves at least these shares of the rate after
/// one refusal and after several.
const MARGIN: f64 = 0.97;
const DEEPEST_CUT: (f64, f64) = (0.85, 0.5);

/// Before pacing starts, this share of refusals counts as stray.
const FIRST_STRAY_SHARE: f64 = 0.2;
/// Refusals count once they are ahead of the stray share by this many times that share.
const SLACK: f64 = 17.5;
/// What each success leaves of the stray share, so that a real limit is noticed again.
const STRAY_DECAY: f64 = 0.9995;

pub(super) struct Pace {
    /// `None` until refusals have shown that there is a limit.
    rate: Option<f64>,
    is_searching: bool,
    /// The refusals in a row that have counted, and the successes since the run before.
    run: u32,
    cycle: Option<Span>,
    stray_share: f64,
    /// The refusals beyond that share.
    excess: f64,
    descent: Option<Descent>,
}

/// The successes since some time.
#[derive(Clone, Copy)]
struct Span {
    began: Instant,
    successes: f64,
}

impl Span {
    fn new(began: Instant) -> Self {
        Self { began, successes: 0.0 }
    }

    fn rate(self, now: Instant) -> f64 {
        self.successes / (now - self.began).as_secs_f64()
    }
}

/// The answers since the rate began to fall, until it is back.
struct Descent {
    from: f64,
    span: Span,
    refusals: f64,
    cuts: u32,
    /// The most successes a second that it has seen.
    best: f64,
}

impl Descent {
    /// Counts a cut. Returns the share of refusals if slowing down has shown itself to be no cure.
    fn strays(&mut self, rate: f64, now: Instant) -> Option<f64> {
        self.cuts = self.cuts.saturating_add(1);
        if self.span.successes >= 8.0 {
            self.best = self.best.max(self.span.rate(now).min(self.from));
        }
        let share = self.refusals / (self.refusals + self.span.successes);
        // A limit would take half of what it has taken, and a dozen cuts would have got under it.
        (rate < self.best / 2.0 || self.cuts >= 12 && share > 0.55).then_some(share)
    }
}

impl Pace {
    pub(super) fn new() -> Self {
        Self {
            rate: None,
            is_searching: true,
            run: 0,
            cycle: None,
            stray_share: FIRST_STRAY_SHARE,
            excess: 0.0,
            descent: None,
        }
    }

    /// The time between two attempts. It doubles with each refusal of a run after the first.
    pub(super) fn gap(&self) -> Option<Duration> {
        let stretch = 2_f64.powf(self.run.saturating_sub(1).into());
        self.rate.map(|rate| Duration::from_secs_f64(1.0 / (rate / stretch).max(SLOWEST)))
    }

    pub(super) fn run(&self) -> u32 {
        self.run
    }

    /// `had_to_wait` says that a higher rate would have helped this attempt.
    pub(super) fn succeeded(&mut self, had_to_wait: bool, now: Instant) {
        self.excess = (self.excess - self.stray_share).max(0.0);
        let Some(rate) = self.rate else { return };
        self.stray_share *= STRAY_DECAY;
        let mut rate = if self.run > 0 { self.cut(rate, now) } else { rate };
        let cycle = self.cycle.get_or_insert(Span::new(now));
        cycle.successes += 1.0;
        if had_to_wait {
            let growing = ((GROWTH * cycle.successes).min(FASTEST_GROWTH.0), FASTEST_GROWTH.1);
            let (share, most) = if self.is_searching { SEARCH } else { growing };
            rate += (rate * share).min(most);
        }
        self.rate = Some(rate);
        self.descent.take_if(|descent| rate >= descent.from);
        if let Some(descent) = &mut self.descent {
            descent.span.successes += 1.0;
        }
    }

    /// A success has ended a run of refusals, and with it a cycle. Returns the new rate.
    fn cut(&mut self, rate: f64, now: Instant) -> f64 {
        let deepest = if mem::take(&mut self.run) == 1 { DEEPEST_CUT.0 } else { DEEPEST_CUT.1 };
        let Some(cycle) = self.cycle.take() else { return rate };
        let descent = self.descent.get_or_insert(Descent {
            from: rate,
            span: Span::new(now),
            refusals: 0.0,
            cuts: 0,
            best: 0.0,
        });
        let from = descent.from;
        let strays = descent.strays(rate, now);
        self.is_searching = strays.is_some();
        if let Some(share) = strays {
            self.stray_share = (share * 1.5).min(share.midpoint(1.0));
            self.descent = None;
            return from;
        }
        (cycle.rate(now).min(rate) * MARGIN).max(rate * deepest).max(SLOWEST)
    }

    /// `is_current` says that the attempt left after the last refusal that counted. Returns whether
    /// this one counts.
    pub(super) fn refused(&mut self, is_current: bool) -> bool {
        if let Some(descent) = &mut self.descent {
            descent.refusals += 1.0;
        }
        if self.rate.is_some() && !is_current {
            return false;
        }
        let excess = self.excess + 1.0 - self.stray_share;
        let slack = self.stray_share * SLACK;
        self.excess = excess.min(slack);
        if excess > slack && self.rate.is_none() {
            self.rate = Some(FIRST_RATE);
            self.stray_share = 0.0;
            self.excess = 0.0;
        } else if excess > slack {
            self.run = self.run.saturating_add(1);
        }
        excess > slack
    }
}
