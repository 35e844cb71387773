//! Reads what a server says about retrying. Whatever is unreadable is ignored.

use std::time::{Duration, SystemTime};

use http::{
    HeaderMap, StatusCode,
    header::{DATE, RETRY_AFTER},
};
use jiff::{SignedDuration, Timestamp};

use crate::destination::Quota;

/// Each quota's header for what remains, and its headers for the reset, of which the first counts.
const QUOTAS: [(&str, &[&str]); 9] = [
    // The IETF's drafts up to 6. Later ones have the single header `RateLimit`.
    ("ratelimit-remaining", &["ratelimit-reset"]),
    // Discord, GitHub and many more.
    ("x-ratelimit-remaining", &["x-ratelimit-reset-after", "x-ratelimit-reset"]),
    // OpenAI.
    ("x-ratelimit-remaining-requests", &["x-ratelimit-reset-requests"]),
    ("x-ratelimit-remaining-tokens", &["x-ratelimit-reset-tokens"]),
    ("x-ratelimit-remaining-project-tokens", &["x-ratelimit-reset-project-tokens"]),
    // Anthropic.
    ("anthropic-ratelimit-requests-remaining", &["anthropic-ratelimit-requests-reset"]),
    ("anthropic-ratelimit-tokens-remaining", &["anthropic-ratelimit-tokens-reset"]),
    ("anthropic-ratelimit-input-tokens-remaining", &["anthropic-ratelimit-input-tokens-reset"]),
    ("anthropic-ratelimit-output-tokens-remaining", &["anthropic-ratelimit-output-tokens-reset"]),
];

/// A reset of this many seconds is a time since 1970, and one of a thousand times more is in ms.
const EPOCH_FROM: Duration = Duration::from_secs(1_000_000_000);

/// What remains of one quota and the time to its reset, as far as each is given.
type Reported = (Option<u64>, Option<Duration>);

pub(super) fn refuses_retry(headers: &HeaderMap) -> bool {
    items(headers, "x-should-retry").any(|item| item.eq_ignore_ascii_case("false"))
}

/// The largest wait in the first kind of header that gives one.
pub(super) fn wait(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let millis = |name| items(headers, name).filter_map(seconds).max().map(|wait| wait / 1000);
    let is_to_blame = |remaining: Option<u64>| {
        remaining.map_or(status == StatusCode::TOO_MANY_REQUESTS, |remaining| remaining == 0)
    };
    millis("retry-after-ms")
        .or_else(|| millis("x-ms-retry-after-ms"))
        .or_else(|| retry_after(headers))
        .or_else(|| {
            quotas(headers)
                .filter(|(remaining, _)| is_to_blame(*remaining))
                .filter_map(|(_, reset)| reset)
                .max()
        })
}

pub(super) fn is_spent(headers: &HeaderMap) -> bool {
    quotas(headers).any(|(remaining, _)| remaining == Some(0))
}

/// The quota with the least left, and of those the last to reset.
pub(super) fn tightest_quota(headers: &HeaderMap) -> Option<Quota> {
    quotas(headers)
        .filter_map(|(remaining, reset)| Some(Quota { remaining: remaining?, reset: reset? }))
        .min_by_key(|quota| (quota.remaining, std::cmp::Reverse(quota.reset)))
}

/// One pass over the names spares most responses twenty lookups.
#[inline]
pub(super) fn has_quota_header(headers: &HeaderMap) -> bool {
    let starts = ["ratelimit", "x-ratelimit", "anthropic-ratelimit"];
    headers.keys().any(|name| starts.iter().any(|start| name.as_str().starts_with(start)))
}

fn quotas(headers: &HeaderMap) -> impl Iterator<Item = Reported> {
    let has_any = has_quota_header(headers);
    let in_pairs = QUOTAS.iter().map(|&(remaining, resets)| {
        let reset = |name: &&'static str| {
            values(headers, name).find_map(|text| reset(text.trim(), headers))
        };
        (items(headers, remaining).find_map(count), resets.iter().find_map(reset))
    });
    has_any.then(|| in_pairs.chain(ietf_quotas(headers))).into_iter().flatten()
}

/// `"burst";r=0;t=2, "daily";r=90;t=3000`, or draft 7's `limit=10, remaining=0, reset=2`.
fn ietf_quotas(headers: &HeaderMap) -> impl Iterator<Item = Reported> {
    let read = |text: &str, [remaining, reset]: [&str; 2]| {
        let mut parts = text.split([';', ',']).filter_map(|part| part.trim().split_once('='));
        let remaining = parts.clone().find(|(key, _)| *key == remaining);
        let reset = parts.find(|(key, _)| *key == reset);
        (remaining.and_then(|(_, text)| count(text)), reset.and_then(|(_, text)| seconds(text)))
    };
    let lists = items(headers, "ratelimit").map(move |item| read(item, ["r", "t"]));
    lists.chain(values(headers, "ratelimit").map(move |value| read(value, ["remaining", "reset"])))
}

/// Some servers write `0.0`.
fn count(text: &str) -> Option<u64> {
    seconds(text).map(|number| number.as_secs())
}

/// Seconds, a time since 1970, a duration such as `6m0s`, or an RFC 3339 time.
fn reset(text: &str, headers: &HeaderMap) -> Option<Duration> {
    let since_1970 = match seconds(text) {
        Some(wait) if wait < EPOCH_FROM => return Some(wait),
        Some(time) => {
            if time < EPOCH_FROM * 1000 {
                time
            } else {
                time / 1000
            }
        }
        None => match text.parse::<SignedDuration>() {
            Ok(wait) => return wait.try_into().ok(),
            Err(_) => text.parse::<Timestamp>().ok()?.as_duration().try_into().ok()?,
        },
    };
    until(SystemTime::UNIX_EPOCH.checked_add(since_1970)?, headers)
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let until_date =
        dates(headers, RETRY_AFTER.as_str()).max().and_then(|date| until(date, headers));
    items(headers, RETRY_AFTER.as_str()).filter_map(seconds).chain(until_date).max()
}

/// The server's own clock, when it is known, cancels any skew in ours.
fn until(time: SystemTime, headers: &HeaderMap) -> Option<Duration> {
    time.duration_since(dates(headers, DATE.as_str()).next().unwrap_or_else(SystemTime::now)).ok()
}

/// A plain decimal, such as `2`, `0.5` or `.5`. One too large for a `Duration` saturates.
pub(crate) fn seconds(text: &str) -> Option<Duration> {
    let is_decimal = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    let number = text.parse().ok().filter(|_| is_decimal)?;
    Some(Duration::try_from_secs_f64(number).unwrap_or(Duration::MAX))
}

fn values<'a>(headers: &'a HeaderMap, name: &'static str) -> impl Iterator<Item = &'a str> {
    headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok())
}

/// A proxy may have joined repeated headers with commas.
fn items<'a>(headers: &'a HeaderMap, name: &'static str) -> impl Iterator<Item = &'a str> {
    values(headers, name).flat_map(|value| value.split(',')).map(str::trim)
}

/// Two of the three date forms contain a comma, so each item is also tried with the next one.
fn dates(headers: &HeaderMap, name: &'static str) -> impl Iterator<Item = SystemTime> {
    let date_at = |rest: &str| {
        let ends = rest.match_indices(',').map(|(at, _)| at).chain([rest.len()]);
        ends.take(2).find_map(|end| httpdate::parse_http_date(rest[..end].trim()).ok())
    };
    values(headers, name)
        .flat_map(|value| std::iter::successors(Some(value), |rest| Some(rest.split_once(',')?.1)))
        .filter_map(date_at)
}
