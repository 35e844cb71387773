//! An attempt as a classifier sees it.

use std::{error::Error, fmt};

use http::HeaderMap;
use tonic::Code;

use crate::replay::head::RequestHead;

/// One attempt of a gRPC call, as a [`Classifier`](crate::Classifier) sees it.
#[derive(Clone, Copy)]
pub struct Exchange<'a> {
    pub(super) request: &'a RequestHead,
    pub(super) code: Code,
    pub(super) outcome: Result<&'a HeaderMap, &'a (dyn Error + 'static)>,
}

impl<'a> Exchange<'a> {
    /// The method's full name, such as `shop.Orders/Get`.
    pub fn method(&self) -> &'a str {
        method_name(self.request.path())
    }

    /// The status. It is `Ok` once response headers have arrived, and the nearest code for a
    /// transport error.
    pub fn code(&self) -> Code {
        self.code
    }

    /// The metadata that came with the status, or `None` after a transport error.
    pub fn metadata(&self) -> Option<&'a HeaderMap> {
        self.outcome.ok()
    }

    /// The transport error that the attempt ended in.
    pub fn error(&self) -> Option<&'a (dyn Error + 'static)> {
        self.outcome.err()
    }

    /// The request's URI, metadata and extensions.
    pub fn request(&self) -> &'a RequestHead {
        self.request
    }
}

impl fmt::Debug for Exchange<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exchange")
            .field("method", &self.method())
            .field("code", &self.code)
            .finish_non_exhaustive()
    }
}

/// `package.Service/Method`. A client with an origin puts a path of its own in front.
pub(super) fn method_name(path: &str) -> &str {
    path.rmatch_indices('/').nth(1).map_or("", |(slash, _)| &path[slash + 1..])
}
