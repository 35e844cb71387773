use std::{cell::OnceCell, fmt};

use http::{
    Extensions, HeaderMap, Method, Uri,
    uri::{Authority, Parts, PathAndQuery, Scheme},
};

use super::{
    flat::Flat,
    overrides::{AttemptNumber, Overrides},
};
use crate::decide::judgement::Terms;

/// A request without its body, as it was when it reached the layer.
pub struct RequestHead {
    method: Method,
    scheme: Option<Scheme>,
    pub(super) flat: Flat,
    extensions: Extensions,
    /// Parsed only if a classifier or predicate asks for it.
    uri: OnceCell<Box<Uri>>,
}

/// A URI in parts, each empty if absent. Every part survives as text, though not every whole does.
pub(crate) struct Target<'a> {
    pub(crate) scheme: Option<Scheme>,
    pub(crate) authority: &'a str,
    pub(crate) path_and_query: &'a str,
}

impl<'a> From<&'a Uri> for Target<'a> {
    #[inline]
    fn from(uri: &'a Uri) -> Self {
        Self {
            scheme: uri.scheme().cloned(),
            authority: uri.authority().map_or("", Authority::as_str),
            path_and_query: uri.path_and_query().map_or("", PathAndQuery::as_str),
        }
    }
}

impl RequestHead {
    #[inline]
    pub(crate) fn new(
        method: &Method,
        target: Target<'_>,
        headers: &HeaderMap,
        extensions: Extensions,
    ) -> Self {
        let flat = Flat::new(target.authority, target.path_and_query, headers);
        Self {
            method: method.clone(),
            scheme: target.scheme,
            flat,
            extensions,
            uri: OnceCell::new(),
        }
    }

    /// The request's method.
    pub fn method(&self) -> &Method {
        &self.method
    }

    /// The request's URI.
    pub fn uri(&self) -> &Uri {
        self.uri.get_or_init(|| Box::new(self.to_uri()))
    }

    /// The first value of the header `name`, in any letter case.
    pub fn header(&self, name: impl AsRef<str>) -> Option<&[u8]> {
        self.flat.get(name.as_ref())
    }

    /// The request's extensions. Under reqwest-middleware, those that the middleware share.
    pub fn extensions(&self) -> &Extensions {
        &self.extensions
    }

    /// The host and port, without credentials.
    pub(crate) fn host(&self) -> &str {
        let authority = self.flat.authority();
        memchr::memrchr(b'@', authority.as_bytes()).map_or(authority, |at| &authority[at + 1..])
    }

    pub(crate) fn path(&self) -> &str {
        let text = self.flat.path_and_query();
        &text[..memchr::memchr2(b'?', b'#', text.as_bytes()).unwrap_or(text.len())]
    }

    pub(crate) fn overrides(&self) -> Overrides {
        self.extensions.get().copied().unwrap_or_default()
    }

    pub(crate) fn terms(&self) -> Terms<'_> {
        let Overrides { max_retries, deadline, .. } = self.overrides();
        Terms { max_retries, deadline, host: self.host(), path: self.path() }
    }

    pub(crate) fn to_uri(&self) -> Uri {
        let mut parts = Parts::default();
        parts.scheme = self.scheme.clone();
        parts.authority = self.flat.authority().parse().ok();
        parts.path_and_query = self.flat.path_and_query().parse().ok();
        // Only a reqwest URL can fail here, and reqwest then refuses to send it.
        Uri::from_parts(parts).unwrap_or_default()
    }

    pub(crate) fn to_headers(&self) -> HeaderMap {
        self.flat.to_map()
    }

    pub(crate) fn to_extensions(&self, attempt: u32) -> Extensions {
        let mut extensions = self.extensions.clone();
        extensions.insert(AttemptNumber(attempt));
        extensions
    }
}

impl fmt::Debug for RequestHead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestHead")
            .field("method", &self.method)
            .field("host", &self.host())
            .finish_non_exhaustive()
    }
}
