//! gRPC through tonic, after gRFC A6.
//!
//! Start from [`RetryPolicy::grpc`](crate::RetryPolicy::grpc), or from a `ServiceConfig`.

mod body;
pub(crate) mod code;
mod methods;
mod protocol;
mod rules;
#[cfg(feature = "serde")]
mod service_config;
mod settings;
mod timeout;

pub use self::protocol::Grpc;
#[cfg(feature = "serde")]
pub use self::service_config::ServiceConfig;

/// A tonic channel with retries, as in `OrdersClient<RetryChannel>`.
pub type RetryChannel<P = crate::RetryPolicy<Grpc>> = crate::Retry<tonic::transport::Channel, P>;
