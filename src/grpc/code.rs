use http::Response;
use tonic::Code;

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
    if let Some(status) = response.headers().get(tonic::Status::GRPC_STATUS) {
        return Code::from_bytes(status.as_bytes());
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
