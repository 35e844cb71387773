//! The metadata that bears on retries: the timeout, pushback and `RetryInfo`.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD_INDIFFERENT};
use http::{HeaderMap, HeaderName, HeaderValue};
use prost::Message;
use tonic::Status;
use tonic_types::RpcStatusExt;

use crate::decide::schedule::Hint;

const GRPC_TIMEOUT: &str = "grpc-timeout";
/// A timeout is at most eight digits, then a unit.
const LARGEST: u32 = 99_999_999;
const UNITS: [(char, Duration); 6] = [
    ('n', Duration::from_nanos(1)),
    ('u', Duration::from_micros(1)),
    ('m', Duration::from_millis(1)),
    ('S', Duration::from_secs(1)),
    ('M', Duration::from_secs(60)),
    ('H', Duration::from_secs(3600)),
];

/// Calls have little metadata, so one pass over it is quicker than hashing the name.
#[inline]
pub(super) fn find<'a>(metadata: &'a HeaderMap, name: &str) -> Option<&'a HeaderValue> {
    metadata.keys().find(|key| key.as_str() == name).and_then(|key| metadata.get(key))
}

#[inline]
pub(super) fn timeout(metadata: &HeaderMap) -> Option<Duration> {
    let text = find(metadata, GRPC_TIMEOUT)?.to_str().ok()?;
    let (digits, unit) =
        UNITS.iter().find_map(|&(letter, unit)| Some((text.strip_suffix(letter)?, unit)))?;
    let count: u32 = digits.parse().ok().filter(|_| digits.len() <= 8)?;
    Some(unit * count)
}

/// Rounds up, so that the channel's own timer, which reports CANCELLED, never fires before ours.
pub(super) fn set_timeout(metadata: &mut HeaderMap, timeout: Duration) {
    let in_unit =
        |&(letter, unit): &(char, Duration)| (timeout.as_nanos().div_ceil(unit.as_nanos()), letter);
    let fitting = UNITS.iter().map(in_unit).find(|&(count, _)| count <= LARGEST.into());
    let (count, letter) = fitting.unwrap_or((LARGEST.into(), 'H'));
    let value = HeaderValue::try_from(format!("{count}{letter}")).expect("digits and a letter");
    // This fails only when the map is full, and then the request is better sent as it was.
    let _ = metadata.try_insert(const { HeaderName::from_static(GRPC_TIMEOUT) }, value);
}

/// `Some(None)` is the server's refusal: a pushback that is negative, unreadable or repeated.
pub(super) fn pushback(metadata: &HeaderMap) -> Option<Option<Duration>> {
    let mut values = metadata.get_all("grpc-retry-pushback-ms").into_iter();
    let millis = values.next()?.to_str().ok().and_then(|text| text.parse().ok());
    Some(millis.filter(|_| values.next().is_none()).map(Duration::from_millis))
}

/// Pushback outranks `RetryInfo`.
pub(super) fn hint(metadata: &HeaderMap) -> Option<Hint> {
    pushback(metadata)
        .flatten()
        .map(Hint::Exactly)
        .or_else(|| retry_info(metadata).map(Hint::AtLeast))
}

/// The delay of a `google.rpc.RetryInfo` in the status details.
pub(super) fn retry_info(metadata: &HeaderMap) -> Option<Duration> {
    let details =
        STANDARD_NO_PAD_INDIFFERENT.decode(metadata.get(Status::GRPC_STATUS_DETAILS)?).ok()?;
    let info = tonic_types::Status::decode(&*details).ok()?.get_details_retry_info()?;
    Some(info.retry_delay.unwrap_or_default())
}

pub(super) fn deadline_exceeded() -> Status {
    Status::deadline_exceeded("the call's deadline passed")
}
