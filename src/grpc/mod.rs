//! gRPC through tonic, after gRFC A6.
//!
//! Start from [`RetryPolicy::grpc`](crate::RetryPolicy::grpc), or from a `ServiceConfig`.

mod body;
pub(crate) mod code;
pub(crate) mod methods;
mod protocol;
mod rules;
mod settings;
mod timeout;

pub use self::protocol::Grpc;
#[cfg(feature = "serde")]
pub use crate::config::grpc::service_config::ServiceConfig;

/// A tonic channel with retries, as in `OrdersClient<RetryChannel>`.
pub type RetryChannel<P = crate::RetryPolicy<Grpc>> = crate::Retry<tonic::transport::Channel, P>;
