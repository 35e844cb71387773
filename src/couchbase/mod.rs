//! The view retry of Couchbase's .NET client 1.3.4.

mod view;

use crate::{
    InvalidSetting, RetryPolicy,
    http::{Http, Inspect},
};

impl RetryPolicy<Http<Inspect>> {
    /// Retries Couchbase view queries as Couchbase's .NET client 1.3.4 does.
    ///
    /// A count of 0 means no retries. Any other count N gives N + 1 retries, after 1, 2, 4 ... 2^N
    /// ms, with no jitter, budget or hints. That client's default is 2. Views are reads, so any
    /// method is retried, after a transient transport error or these statuses:
    ///
    /// | Status | Retried |
    /// |---|---|
    /// | 300-304, 307, 408, 409, 412, 416, 417, 501-504 | always |
    /// | 404 | unless the body contains `deleted`, or both `not_found` and `missing` |
    /// | 500 | unless the body contains both `error` and `{not_found, missing_named_view}` |
    ///
    /// # Errors
    /// If `view_retry_count` is above 10.
    pub fn couchbase_view(view_retry_count: u8) -> Result<Self, InvalidSetting> {
        view::policy(view_retry_count)
    }
}
