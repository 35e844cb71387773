//! Reads transport errors. It matches on types, never on message text.

macro_rules! transport_errors {
    ($($error:ty),+) => {$(
        impl $crate::http::TransportError for $error {
            fn as_error(&self) -> &(dyn std::error::Error + 'static) {
                self
            }
        }
    )+};
}

mod fault;
#[cfg(feature = "hyper")]
mod hyper;
#[cfg(feature = "reqwest")]
mod reqwest;
#[cfg(feature = "reqwest-middleware")]
mod reqwest_middleware;
#[cfg(feature = "tonic")]
mod tonic;

use std::{convert::Infallible, error::Error, io};

pub(crate) use self::fault::Fault;

/// An error type whose chain of sources the layer can search for a transport fault.
///
/// `BoxError` does not implement `Error`, so no one implementation can cover every error type. For
/// a type of your own, return `self`:
///
/// ```
/// # #[derive(Debug)] struct ApiError;
/// # impl std::error::Error for ApiError {}
/// # impl std::fmt::Display for ApiError {
/// #     fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result { f.write_str("api") }
/// # }
/// impl tower_again::http::TransportError for ApiError {
///     fn as_error(&self) -> &(dyn std::error::Error + 'static) {
///         self
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "tower-again cannot tell whether an error of type `{Self}` is transient",
    note = "box it inside the retry layer with `.map_err(tower::BoxError::from)`, or implement `tower_again::http::TransportError` for it",
    note = "for the errors of hyper, tonic, reqwest or reqwest-middleware, turn on tower-again's feature of that name"
)]
pub trait TransportError {
    /// The start of the chain.
    fn as_error(&self) -> &(dyn Error + 'static);
}

impl TransportError for tower::BoxError {
    fn as_error(&self) -> &(dyn Error + 'static) {
        &**self
    }
}

transport_errors!(
    Infallible,
    io::Error,
    tokio::time::error::Elapsed,
    tower::timeout::error::Elapsed
);
