//! Protocols: each saves and rebuilds its kind of request, and reads its outcomes.

pub(crate) mod fault;
#[cfg(feature = "tonic")]
pub(crate) mod grpc;
pub(crate) mod http;
pub(crate) mod outbound;
pub(crate) mod routes;
pub(crate) mod status;
pub(crate) mod when;
