//! Tells retries that help from retries that cause a server's rejections, by holding them back for
//! a moment. If first attempts then start to succeed, the server is shedding the retries' load.

use std::time::Duration;

use crate::clock::Instant;

/// The first attempts in one sample, and the longest that a sample may take.
const SAMPLE: u32 = 50;
const LONGEST_SAMPLE: Duration = Duration::from_millis(250);
/// The failures in a sample that are worth a trial. More than these are an outage.
const SUSPICIOUS: std::ops::RangeInclusive<u32> = 20..=45;
/// The suspicious samples in a row before a trial. Fewer may be the edge of a blip.
const SAMPLES_BEFORE_TRIAL: u32 = 3;
const BETWEEN_TRIALS: Duration = Duration::from_secs(2);
const VERDICT_LASTS: Duration = Duration::from_secs(20);

pub(super) struct Shedding {
    stage: Stage,
    sample_began: Instant,
    ended: u32,
    failed: u32,
}

#[derive(Clone, Copy)]
enum Stage {
    Watching {
        suspicious: u32,
        not_before: Instant,
    },
    /// Retries are held back. A sample had `before` failures with them.
    Trial {
        before: u32,
    },
    Found {
        before: u32,
        until: Instant,
    },
}

impl Shedding {
    pub(super) fn new(now: Instant) -> Self {
        let stage = Stage::Watching { suspicious: 0, not_before: now };
        Self { stage, sample_began: now, ended: 0, failed: 0 }
    }

    pub(super) fn is_on_trial(&self) -> bool {
        matches!(self.stage, Stage::Trial { .. }) && self.sample_began.elapsed() < LONGEST_SAMPLE
    }

    pub(super) fn is_found(&self) -> bool {
        matches!(self.stage, Stage::Found { .. })
    }

    pub(super) fn age(&mut self, now: Instant) {
        if matches!(self.stage, Stage::Found { until, .. } if now >= until) {
            *self = Self::new(now);
        }
    }

    pub(super) fn first_attempt_ended(&mut self, has_failed: bool) {
        self.ended += 1;
        self.failed += u32::from(has_failed);
        if self.ended < SAMPLE {
            return;
        }
        let now = Instant::now();
        let failed = self.failed;
        let is_brisk = now - self.sample_began <= LONGEST_SAMPLE;
        let stage = match self.stage {
            Stage::Watching { suspicious, not_before }
                if is_brisk && SUSPICIOUS.contains(&failed) =>
            {
                if suspicious + 1 >= SAMPLES_BEFORE_TRIAL && now >= not_before {
                    Stage::Trial { before: failed }
                } else {
                    Stage::Watching { suspicious: suspicious + 1, not_before }
                }
            }
            Stage::Watching { not_before, .. } => Stage::Watching { suspicious: 0, not_before },
            Stage::Trial { before } if is_brisk && failed * 2 < before => {
                Stage::Found { before, until: now + VERDICT_LASTS }
            }
            Stage::Found { before, until } if failed < before && now < until => self.stage,
            Stage::Trial { .. } => {
                Stage::Watching { suspicious: 0, not_before: now + BETWEEN_TRIALS }
            }
            Stage::Found { .. } => Stage::Watching { suspicious: 0, not_before: now },
        };
        *self = Self { stage, sample_began: now, ended: 0, failed: 0 };
    }
}
