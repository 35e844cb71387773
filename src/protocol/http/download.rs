//! What it takes to continue a download: which version it is of, and how far it has come.
//!
//! The caller gets exactly the bytes of one version, or an error. Nothing here does I/O.

use std::time::Duration;

use bytes::{Buf, Bytes};
use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode,
    header::{
        CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, DATE, ETAG, IF_RANGE, LAST_MODIFIED,
        RANGE, TRANSFER_ENCODING,
    },
};
use twox_hash::XxHash3_128;

use super::exchange::has_type;

const STREAMS: [&str; 3] =
    ["text/event-stream", "multipart/byteranges", "multipart/x-mixed-replace"];
/// RFC 9110 calls `Last-Modified` strong once `Date` is later by more than two clocks could differ.
const CLOCK_SKEW: Duration = Duration::from_secs(60);
/// Bytes may be read again up to this many times those delivered, and this many more.
const REREAD_FACTOR: u64 = 16;
const REREAD_ALLOWANCE: u64 = 64 << 20;

/// Why a response cannot continue a download.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mismatch {
    /// It is of another version, or of none.
    Changed,
    /// Its range cannot be trusted, but the whole body might be.
    BadRange,
}

/// Bytes `start..end` of a representation.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Part {
    start: u64,
    end: u64,
    total: Option<u64>,
}

/// What a response's head says of its body.
#[derive(PartialEq)]
struct ResponseHead {
    status: StatusCode,
    /// Where it came from, less the query, if the client follows redirects.
    place: Option<String>,
    etag: Option<HeaderValue>,
    last_modified: Option<HeaderValue>,
    encoding: Vec<HeaderValue>,
    range: Option<Part>,
    length: Option<u64>,
    /// With no length, only chunks tell an HTTP/1 body's end from a break.
    is_chunked: bool,
}

enum Proof {
    /// The head of any part shows its version, by this strong validator.
    Validator { value: HeaderValue, part: Part, asks_for_range: bool },
    /// The hash of what has been delivered, and of what has been read again.
    Hash { delivered: Box<XxHash3_128>, again: Option<Box<XxHash3_128>> },
}

pub(super) struct Download {
    first: ResponseHead,
    proof: Proof,
    delivered: u64,
    /// The bytes at the start of the current response that come before the next one to deliver.
    to_skip: u64,
    reread: u64,
}

impl Download {
    /// A body with neither a length nor a validator may be a live stream.
    #[inline]
    pub(super) fn is_likely(headers: &HeaderMap) -> bool {
        headers.contains_key(CONTENT_LENGTH)
            || headers.contains_key(ETAG)
            || headers.contains_key(LAST_MODIFIED)
    }

    /// `None` for a response that cannot be continued, or that may be a live stream.
    pub(super) fn new(
        status: StatusCode,
        headers: &HeaderMap,
        place: Option<String>,
    ) -> Option<Self> {
        if has_type(headers, &STREAMS) {
            return None;
        }
        let first = ResponseHead::new(status, headers, place);
        let strong = match &first.etag {
            Some(etag) => etag.as_bytes().starts_with(b"\"").then_some(etag),
            None => first.last_modified.as_ref().filter(|_| is_old_enough(headers)),
        };
        let proof = match (strong, first.part()) {
            _ if status != StatusCode::OK && first.range.is_none() || first.length == Some(0) => {
                return None;
            }
            (Some(value), Some(part)) => {
                Proof::Validator { value: value.clone(), part, asks_for_range: true }
            }
            (None, _) if first.etag.is_none() && first.length.is_none() => return None,
            _ => Proof::Hash { delivered: Box::default(), again: None },
        };
        Some(Self { first, proof, delivered: 0, to_skip: 0, reread: 0 })
    }

    pub(super) fn delivered(&self) -> u64 {
        self.delivered
    }

    /// The bytes still to deliver, if that is known.
    pub(super) fn left(&self) -> Option<u64> {
        self.first.length.map(|length| length - self.delivered)
    }

    /// Whether the caller has had everything, if the current response ends here.
    pub(super) fn could_end(&self) -> bool {
        self.left().map_or(self.to_skip == 0, |left| left == 0)
    }

    pub(super) fn would_reread_too_much(&self) -> bool {
        self.reread.saturating_add(self.to_skip)
            > self.delivered.saturating_mul(REREAD_FACTOR).saturating_add(REREAD_ALLOWANCE)
    }

    /// Turns the headers of the original request into those that ask for the rest.
    pub(super) fn ask_for_rest(&self, headers: &mut HeaderMap) {
        let Proof::Validator { value, part, asks_for_range } = &self.proof else { return };
        headers.remove(RANGE);
        headers.remove(IF_RANGE);
        let last =
            if part.total == Some(part.end) { String::new() } else { (part.end - 1).to_string() };
        let range = HeaderValue::try_from(format!("bytes={}-{last}", part.start + self.delivered));
        if let Some(range) = range.ok().filter(|_| *asks_for_range) {
            // A map that is full gets the whole body again.
            let _ = headers
                .try_insert(RANGE, range)
                .and_then(|_| headers.try_insert(IF_RANGE, value.clone()));
        }
    }

    /// Goes on with this response, if its head shows that it can.
    pub(super) fn continue_with(
        &mut self,
        status: StatusCode,
        headers: &HeaderMap,
        place: Option<String>,
    ) -> Result<(), Mismatch> {
        let first = &self.first;
        let head = ResponseHead::new(status, headers, place);
        match &mut self.proof {
            Proof::Hash { again, .. } if head == *first => {
                *again = Some(Box::default());
                self.to_skip = self.delivered;
                Ok(())
            }
            Proof::Hash { .. } => Err(Mismatch::Changed),
            Proof::Validator { value, part, asks_for_range } => {
                let validator = if first.etag.is_some() { &head.etag } else { &head.last_modified };
                let is_same = validator.as_ref() == Some(value)
                    && head.etag == first.etag
                    && head.place == first.place;
                let next = part.start + self.delivered;
                let fits = |got: &Part| {
                    (got.total == part.total || part.total.is_none())
                        && (got.start..got.end).contains(&next)
                };
                if let Some(got) =
                    head.part().filter(fits).filter(|_| is_same && head.encoding == first.encoding)
                {
                    self.to_skip = next - got.start;
                    return Ok(());
                }
                let is_about_range = matches!(
                    status,
                    StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE
                );
                let has_other_validator =
                    validator.as_ref().is_some_and(|validator| validator != value);
                let may_ask_again =
                    std::mem::take(asks_for_range) && is_about_range && !has_other_validator;
                Err(if may_ask_again { Mismatch::BadRange } else { Mismatch::Changed })
            }
        }
    }

    /// Takes the next bytes of the current response, and returns those that are new to the caller.
    #[inline]
    pub(super) fn take(&mut self, mut bytes: Bytes) -> Result<Bytes, Mismatch> {
        if self.to_skip > 0 {
            let skipped = at_most(bytes.len(), self.to_skip);
            self.skip(&bytes[..skipped])?;
            bytes.advance(skipped);
        }
        bytes.truncate(at_most(bytes.len(), self.left().unwrap_or(u64::MAX)));
        if let Proof::Hash { delivered, .. } = &mut self.proof {
            delivered.write(&bytes);
        }
        self.delivered += bytes.len() as u64;
        Ok(bytes)
    }

    fn skip(&mut self, bytes: &[u8]) -> Result<(), Mismatch> {
        self.to_skip -= bytes.len() as u64;
        self.reread = self.reread.saturating_add(bytes.len() as u64);
        if let Proof::Hash { delivered, again: Some(again) } = &mut self.proof {
            again.write(bytes);
            if self.to_skip == 0 && again.finish_128() != delivered.finish_128() {
                return Err(Mismatch::Changed);
            }
        }
        Ok(())
    }
}

fn at_most(len: usize, limit: u64) -> usize {
    len.min(limit.try_into().unwrap_or(usize::MAX))
}

impl ResponseHead {
    fn new(status: StatusCode, headers: &HeaderMap, place: Option<String>) -> Self {
        let is_chunked = headers.contains_key(TRANSFER_ENCODING);
        let range = text(headers, CONTENT_RANGE).filter(|_| status == StatusCode::PARTIAL_CONTENT);
        let encodings = headers.get_all(CONTENT_ENCODING).iter();
        Self {
            status,
            place,
            etag: headers.get(ETAG).cloned(),
            last_modified: headers.get(LAST_MODIFIED).cloned(),
            encoding: encodings.filter(|name| *name != "identity").cloned().collect(),
            range: range.and_then(content_range),
            length: text(headers, CONTENT_LENGTH).filter(|_| !is_chunked).and_then(number),
            is_chunked,
        }
    }

    /// Which bytes the body has, if the status, the range and the length agree on that.
    fn part(&self) -> Option<Part> {
        let length = self.length?;
        match self.status {
            StatusCode::OK => Some(Part { start: 0, end: length, total: Some(length) }),
            _ => self.range.filter(|part| part.end - part.start == length),
        }
    }
}

/// `bytes 10-19/100`, where the total may be `*`.
fn content_range(text: &str) -> Option<Part> {
    let (_, range) = text.split_once(' ').filter(|(unit, _)| unit.eq_ignore_ascii_case("bytes"))?;
    let ((first, last), total) =
        range.split_once('/').and_then(|(span, total)| Some((span.split_once('-')?, total)))?;
    let start = number(first)?;
    let end = number(last)?.checked_add(1)?;
    let total = if total == "*" { None } else { Some(number(total)?) };
    (start < end && total.is_none_or(|total| end <= total)).then_some(Part { start, end, total })
}

fn is_old_enough(headers: &HeaderMap) -> bool {
    let time = |name| httpdate::parse_http_date(text(headers, name)?).ok();
    let age =
        time(DATE).zip(time(LAST_MODIFIED)).and_then(|(now, then)| now.duration_since(then).ok());
    age.is_some_and(|age| age >= CLOCK_SKEW)
}

fn number(text: &str) -> Option<u64> {
    text.parse().ok()
}

fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}
