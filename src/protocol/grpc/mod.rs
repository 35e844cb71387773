//! gRPC, after gRFC A6: what is retried, deadlines and service configs.

pub(crate) mod code;
pub(crate) mod exchange;
mod metadata;
#[cfg(feature = "serde")]
mod parse;
pub(crate) mod protocol;
mod response;
pub(crate) mod rules;
#[cfg(feature = "serde")]
pub(crate) mod service_config;
mod settings;
