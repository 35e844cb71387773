//! Deciding: an outcome goes in, a wait or a reason to stop comes out. No I/O and no sleeping.

pub mod backoff;
pub mod budget;
pub(crate) mod classifier;
pub(crate) mod event;
pub(crate) mod invalid;
pub mod jitter;
pub(crate) mod judgement;
pub(crate) mod pace;
pub(crate) mod policy;
pub(crate) mod procedure;
pub(crate) mod report;
pub(crate) mod standard;
#[cfg(feature = "tracing")]
mod trace;
