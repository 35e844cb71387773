//! HTTP: what is retried, and how a request is sent again.
//!
//! Start from [`RetryPolicy::http`](crate::RetryPolicy::http).

pub(crate) mod body;
pub(crate) mod drain;
pub(crate) mod error;
mod exchange;
mod flat;
pub(crate) mod head;
pub(crate) mod hint;
pub(crate) mod inspect;
pub(crate) mod message;
pub(crate) mod outbound;
mod overrides;
mod protocol;
mod rules;
mod settings;
pub(crate) mod status;

#[cfg(feature = "hyper")]
pub use self::inspect::hyper::InspectedBody;
pub use self::{
    body::{Reopen, ReplayBody},
    error::TransportError,
    exchange::Exchange,
    head::RequestHead,
    inspect::{Inspect, Unread},
    overrides::{AttemptNumber, Overrides},
    protocol::Http,
    status::IntoStatus,
};
