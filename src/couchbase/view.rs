//! `tests/it/couchbase.rs` compiles this file outside the crate, so it can use only public items.

use std::time::Duration;

use tower_again::{
    InvalidSetting, RetryPolicy, Verdict, backoff,
    http::{Exchange, Http, Inspect},
    jitter,
};

pub(super) fn policy(view_retry_count: u8) -> Result<RetryPolicy<Http<Inspect>>, InvalidSetting> {
    let retries = match view_retry_count {
        0 => 0,
        count @ 1..=10 => u32::from(count) + 1,
        count => {
            return Err(InvalidSetting::new(
                "view_retry_count",
                format!("must be from 0 to 10, not {count}"),
            ));
        }
    };
    Ok(RetryPolicy::http()
        .assume_idempotent()
        .statuses((300..=304).chain([307, 404, 408, 409, 412, 416, 417]).chain(500..=504))
        .inspect_body([404, 500])
        .classify(accept_missing_views)
        .max_retries(retries)
        .backoff(backoff::Exponential::new(Duration::from_millis(1)))
        .jitter(jitter::NoJitter)
        .ignore_hints()
        .without_budget())
}

/// A view that does not exist is missing from every node. Other errors may pass with a rebalance.
fn accept_missing_views(exchange: &Exchange<'_>) -> Verdict {
    let says = |text| exchange.body_contains(text);
    let is_missing = match exchange.status().map(u16::from) {
        Some(404) => says("deleted") || says("not_found") && says("missing"),
        Some(500) => says("error") && says("{not_found, missing_named_view}"),
        _ => false,
    };
    if is_missing { Verdict::Accept } else { Verdict::Standard }
}
