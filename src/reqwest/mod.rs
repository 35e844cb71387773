//! Teaches the HTTP protocol reqwest's request, response and body.

#[cfg(feature = "reqwest-middleware")]
pub(crate) mod middleware;
mod request;
mod response;
