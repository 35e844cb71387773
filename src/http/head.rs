use std::{borrow::Cow, cell::OnceCell, fmt};

use http::{Extensions, HeaderMap, Method, Uri};

use super::{
    flat::Flat,
    overrides::{AttemptNumber, Overrides},
};
use crate::decide::judgement::Terms;

pub(crate) type BudgetKey = dyn Fn(&RequestHead) -> String + Send + Sync;

/// A request without its body, as it was when it reached the layer.
pub struct RequestHead {
    method: Method,
    /// Left empty when `flat` holds the URI as text, until somebody asks for it.
    uri: OnceCell<Uri>,
    flat: Flat,
    extensions: Extensions,
}

impl RequestHead {
    #[inline]
    pub(crate) fn new(
        method: &Method,
        uri: &Uri,
        headers: &HeaderMap,
        extensions: Extensions,
    ) -> Self {
        /// `http` parses no longer URI, though it lets one be assembled.
        const LONGEST_URI: usize = 65_534;
        // The first clone of a bare path allocates. Other forms do not all survive as text.
        let path =
            uri.path_and_query().filter(|_| uri.authority().is_none()).map(|path| path.as_str());
        match path.filter(|path| path.starts_with('/') && (2..=LONGEST_URI).contains(&path.len())) {
            Some(path) => Self::with_text(method, path, headers, extensions),
            None => Self {
                uri: OnceCell::from(uri.clone()),
                ..Self::with_text(method, "", headers, extensions)
            },
        }
    }

    #[inline]
    pub(crate) fn with_text(
        method: &Method,
        uri: &str,
        headers: &HeaderMap,
        extensions: Extensions,
    ) -> Self {
        Self {
            method: method.clone(),
            uri: OnceCell::new(),
            flat: Flat::new(uri, headers),
            extensions,
        }
    }

    /// The request's method.
    pub fn method(&self) -> &Method {
        &self.method
    }

    /// The request's URI.
    pub fn uri(&self) -> &Uri {
        // Only a reqwest URL can fail to parse, and reqwest then refuses to send it.
        self.uri.get_or_init(|| Uri::try_from(self.flat.text()).unwrap_or_default())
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
        let authority = self.uri().authority().map_or("", |authority| authority.as_str());
        authority.rsplit_once('@').map_or(authority, |(_, host)| host)
    }

    pub(crate) fn destination(&self, key: Option<&BudgetKey>) -> Cow<'_, str> {
        key.map_or_else(|| self.host().into(), |key| key(self).into())
    }

    pub(crate) fn overrides(&self) -> Overrides {
        self.extensions.get().copied().unwrap_or_default()
    }

    pub(crate) fn terms(&self) -> Terms<'_> {
        let Overrides { max_retries, deadline, .. } = self.overrides();
        Terms { max_retries, deadline, host: self.host(), path: self.uri().path() }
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
