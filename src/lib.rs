//! DOC
#![cfg_attr(docsrs, feature(doc_cfg))]

// Lets `couchbase/view.rs` name this crate as a user would.
extern crate self as tower_again;

#[cfg(feature = "serde")]
mod config;
mod couchbase;
mod decide;
mod drive;
#[cfg(feature = "tonic")]
pub mod grpc;
pub mod http;
#[cfg(feature = "reqwest")]
mod reqwest;
mod when;

use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(feature = "serde")]
pub use self::config::RetryConfig;
#[cfg(feature = "reqwest-middleware")]
pub use self::reqwest::middleware::RetryMiddleware;
pub use self::{
    decide::{
        backoff, budget,
        classifier::{Classifier, Verdict},
        event::{Action, Cause, Event},
        invalid::InvalidSetting,
        jitter,
        policy::{Attempt, Decision, Hint, Policy},
        report::{RetryReport, StopReason},
        standard::RetryPolicy,
    },
    drive::{future::RetryFuture, layer::RetryLayer, protocol::Protocol, service::Retry},
    when::When,
};

/// One call's panic must not spread to every other call that shares the mutex.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
