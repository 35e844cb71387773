//! Request extensions: one that a caller gives the layer, and one that the layer gives inner layers.

use tokio::time::Instant;

/// A request extension that changes the policy for that request alone.
///
/// ```
/// use tower_again::http::Overrides;
///
/// let request = http::Request::post("http://localhost/search")
///     .extension(Overrides::new().idempotent(true).max_retries(1))
///     .body(String::from("q=tower"));
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Overrides {
    pub(crate) idempotent: Option<bool>,
    pub(crate) max_retries: Option<u32>,
    pub(crate) deadline: Option<Instant>,
}

impl Overrides {
    /// Changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sends the request once, whatever happens.
    pub fn never_retry() -> Self {
        Self::new().max_retries(0)
    }

    /// Says whether the request is safe to process twice, whatever its method.
    pub fn idempotent(self, idempotent: bool) -> Self {
        Self { idempotent: Some(idempotent), ..self }
    }

    /// Replaces the policy's `max_retries`.
    pub fn max_retries(self, retries: u32) -> Self {
        Self { max_retries: Some(retries), ..self }
    }

    /// Starts no wait that would end after `deadline`. The policy's `max_elapsed` still applies.
    pub fn deadline(self, deadline: impl Into<Instant>) -> Self {
        Self { deadline: Some(deadline.into()), ..self }
    }
}

/// A request extension that tells inner layers which attempt they see: 2, 3, 4 ...
///
/// The first attempt carries none, because adding it would allocate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttemptNumber(pub u32);
