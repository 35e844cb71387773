//! Status codes: sets of them, and the one that an outcome comes to.

use h2::Reason;
use http::{HeaderMap, Response, StatusCode};
use tonic::Code;

use super::metadata::find;
use crate::protocol::fault::Fault;

/// One bit for each status code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Codes(u32);

impl Codes {
    pub(super) fn contains(self, code: Code) -> bool {
        self.0 >> code as u32 & 1 == 1
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl FromIterator<Code> for Codes {
    fn from_iter<I: IntoIterator<Item = Code>>(codes: I) -> Self {
        Self(codes.into_iter().fold(0, |bits, code| bits | 1 << code as u32))
    }
}

/// The status that ended the call before any message, or `Ok` if the call has been committed.
///
/// `tonic::Status::from_header_map` is avoided because it can panic on what a server sends.
#[inline]
pub(super) fn of<B>(response: &Response<B>) -> Code {
    if let Some(code) = in_metadata(response.headers()) {
        return code;
    }
    // From gRPC's "HTTP to gRPC Status Code Mapping".
    match response.status().as_u16() {
        200 => Code::Ok,
        400 => Code::Internal,
        401 => Code::Unauthenticated,
        403 => Code::PermissionDenied,
        404 => Code::Unimplemented,
        429 | 502..=504 => Code::Unavailable,
        _ => Code::Unknown,
    }
}

#[inline]
pub(super) fn in_metadata(metadata: &HeaderMap) -> Option<Code> {
    find(metadata, "grpc-status").map(|status| Code::from_bytes(status.as_bytes()))
}

pub(super) fn is_in_trailers<B>(response: &Response<B>) -> bool {
    response.status() == StatusCode::OK && in_metadata(response.headers()).is_none()
}

/// From the "Errors" section of "gRPC over HTTP2".
pub(super) fn of_fault(fault: Fault) -> Code {
    match fault {
        Fault::Reset(reason) => match Reason::from(reason) {
            Reason::CANCEL => Code::Cancelled,
            Reason::ENHANCE_YOUR_CALM => Code::ResourceExhausted,
            Reason::INADEQUATE_SECURITY => Code::PermissionDenied,
            _ => Code::Internal,
        },
        Fault::Timeout => Code::DeadlineExceeded,
        Fault::Permanent => Code::Unknown,
        _ => Code::Unavailable,
    }
}
