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
//! | reqwest | `RetryMiddleware::client`, or the layer around a client | `reqwest-middleware`, `reqwest` |
//! | A `Clone` request, or a bare operation | [`RetryPolicy::when`] | |
//!
//! One more method does each of these jobs, and they combine freely:
//!
//! | To | Add |
//! |---|---|
//! | [Drain a rate-limited batch](manual::pacing) | `.paced()` |
//! | [Download over a bad link](manual::downloads) | `.resume_downloads()` |
//! | [Front several replicas](manual::gateway) | `.upstreams(urls)?` |
//! | [Cut the slow tail](manual::hedging) | `.hedged()` |
//!
//! The `serde` feature also adds `RetryConfig`, and `tracing` (default) logs each [`Event`]. The
//! [manual] has the rest.
#![cfg_attr(docsrs, feature(doc_cfg))]

// Lets `couchbase/view.rs` name this crate as a user would.
extern crate self as tower_again;

mod clock;
#[cfg(feature = "serde")]
mod config;
mod couchbase;
mod decide;
mod destination;
#[cfg(feature = "serde")]
mod document;
mod drive;
mod library;
// Its snippets need every feature.
#[cfg(any(
    all(doc, not(doctest)),
    all(
        doctest,
        feature = "axum",
        feature = "reqwest-middleware",
        feature = "serde",
        feature = "tonic"
    )
))]
pub mod manual;
mod protocol;
mod replay;

use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(feature = "serde")]
pub use self::config::RetryConfig;
#[cfg(feature = "reqwest-middleware")]
pub use self::library::reqwest::{client::RetryClientBuilder, middleware::RetryMiddleware};
pub use self::{
    decide::{
        backoff,
        classifier::{Classifier, Verdict},
        event::{Action, Cause, Event, RetryReport, StopReason},
        jitter,
        policy::{Attempt, Decision, Policy},
        schedule::Hint,
        setting::InvalidSetting,
        standard::RetryPolicy,
    },
    drive::{
        oneshot::Oneshot,
        protocol::{EndsWithTheResponse, Protocol},
        service::{Retry, RetryFuture, RetryLayer},
    },
    protocol::when::When,
};

/// Budgets: limits on retries across calls, so that retries cannot feed an outage.
///
/// Every [`RetryPolicy`] starts with its own [`StandardBudget`](budget::StandardBudget).
pub mod budget {
    pub use crate::{
        decide::budget::{Budget, Claim, Grant, Signal},
        destination::{budget::StandardBudget, throttle::Throttle},
    };
}

/// gRPC through tonic, after gRFC A6.
///
/// Start from [`RetryPolicy::grpc`], or from a `ServiceConfig`.
#[cfg(feature = "tonic")]
pub mod grpc {
    #[cfg(feature = "serde")]
    pub use crate::protocol::grpc::service_config::ServiceConfig;
    pub use crate::{
        library::tonic::RetryChannel,
        protocol::grpc::{exchange::Exchange, protocol::Grpc},
    };
}

/// HTTP: what is retried, and how a request is sent again.
///
/// Start from [`RetryPolicy::http`].
pub mod http {
    #[cfg(feature = "hyper")]
    pub use crate::library::hyper::InspectedBody;
    pub use crate::{
        destination::upstreams::Upstreams,
        library::{
            body::{CopyBody, ReplayBody},
            error::TransportError,
        },
        protocol::{
            http::{
                exchange::Exchange,
                inspect::{Inspect, Unread},
                protocol::{Http, NoResume, Resume},
                resume_service::ResumedBody,
            },
            outbound::Overrides,
            status::IntoStatus,
        },
        replay::{
            head::{AttemptNumber, RequestHead},
            reopen::Reopen,
        },
    };
}

/// One call's panic must not spread to every other call that shares the mutex.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
