use hyper::body::Incoming;

use super::response::IntoPeekable;
use crate::http::{ReplayBody, body::wrapper::Errors};

/// Keeps a body's own error type. A response's reader is never cut off, so it needs no other.
#[derive(Debug)]
pub struct Unchanged;

impl<Source> Errors<Source> for Unchanged {
    type Error = Source;

    fn convert(error: Source) -> Source {
        error
    }
}

/// The body of a hyper response that has passed an inspecting policy. Its errors are hyper's own.
pub type InspectedBody = ReplayBody<Incoming, Unchanged>;

impl IntoPeekable for Incoming {
    type Peekable = InspectedBody;

    #[inline]
    fn into_peekable(self) -> InspectedBody {
        ReplayBody::with_error_type(self)
    }
}
