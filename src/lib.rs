//! Retries for Tower, hyper, axum, tonic and reqwest, in one line and safe by default.
//!
//! `tower::retry` is a frame for a policy that you write. This [`RetryLayer`] comes with the policy:
//! it does not send a POST twice, obeys `Retry-After`, replays streamed bodies, and has a
//! [budget] that keeps retries from feeding an outage.
//!
//! ```
//! use hyper_util::{client::legacy::Client, rt::TokioExecutor};
//! use tower_again::{RetryLayer, RetryPolicy};
//!
//! let client = tower::ServiceBuilder::new()
//!     .layer(RetryLayer::new(RetryPolicy::http()))
//!     .service(Client::builder(TokioExecutor::new()).build_http::<String>());
//! ```
//!
//! | To retry | Start from | Feature |
//! |---|---|---|
//! | hyper | [`RetryPolicy::http`] | `hyper` (default) |
//! | axum | [`RetryPolicy::http`] | `axum` |
//! | tonic | `RetryPolicy::grpc` or `grpc::ServiceConfig` | `tonic`, and `serde` for the latter |
//! | reqwest | `RetryMiddleware`, or the layer around a client | `reqwest-middleware`, `reqwest` |
//! | A `Clone` request, or a bare operation | [`RetryPolicy::when`] | |
//!
//! The `serde` feature also adds `RetryConfig`, and `tracing` (default) logs each [`Event`]. The
//! manual is in the crate's `docs` folder.
#![cfg_attr(docsrs, feature(doc_cfg))]

// Lets `couchbase/view.rs` name this crate as a user would.
extern crate self as tower_again;

#[cfg(feature = "serde")]
mod config;
mod couchbase;
mod decide;
#[cfg(all(
    doctest,
    feature = "axum",
    feature = "reqwest-middleware",
    feature = "serde",
    feature = "tonic"
))]
mod doctests;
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
