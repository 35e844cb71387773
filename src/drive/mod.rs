//! Driving: send, wait, get ready, send again. It knows no protocol.

pub(crate) mod call;
mod course;
pub(crate) mod driver;
mod failure;
mod history;
mod next;
pub(crate) mod oneshot;
mod progress;
pub(crate) mod protocol;
mod report;
pub(crate) mod service;
mod steer;
