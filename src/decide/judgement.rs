//! What a protocol tells the decision procedure.

use tokio::time::Instant;

use super::{budget::Signal, event::Cause, policy::Hint, report::StopReason};

/// A protocol's reading of one outcome.
#[derive(Clone, Copy, Debug)]
pub enum Judgement {
    Success,
    /// A working server said no, as with gRPC's NOT_FOUND.
    Rejection,
    /// An error that no retry would mend.
    Permanent,
    Transient(Failure),
}

impl Judgement {
    /// What an answer tells the budget. The procedure speaks for a transient failure.
    #[inline]
    pub(crate) fn signal(&self) -> Option<Signal> {
        match self {
            Self::Success => Some(Signal::Success),
            Self::Rejection => Some(Signal::Rejection),
            Self::Permanent | Self::Transient(_) => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Failure {
    pub cause: Cause,
    pub hint: Option<Hint>,
    /// Why this request must not be sent again, whatever the policy says.
    pub barrier: Option<StopReason>,
}

/// What the request itself brings to a decision.
#[derive(Clone, Copy, Default)]
#[expect(missing_debug_implementations, reason = "a path may hold a secret")]
pub struct Terms<'a> {
    pub max_retries: Option<u32>,
    pub deadline: Option<Instant>,
    pub host: &'a str,
    pub path: &'a str,
}

impl Terms<'_> {
    /// Keeps the earlier of the two deadlines.
    pub(crate) fn ending_by(self, deadline: Option<Instant>) -> Self {
        Self { deadline: self.deadline.into_iter().chain(deadline).min(), ..self }
    }
}
