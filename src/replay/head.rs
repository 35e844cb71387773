use std::{
    cell::{OnceCell, RefCell},
    fmt,
};

use http::{
    Extensions, HeaderMap, Method, Request, Uri, Version,
    uri::{Authority, Parts, PathAndQuery, Scheme},
};

use super::flat::Flat;

/// A request extension that tells inner layers which attempt they see: 2, 3, 4 ...
///
/// The first attempt carries none, because adding it would allocate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttemptNumber(pub u32);

/// A request without its body, as it was when it reached the layer.
#[derive(Clone)]
pub struct RequestHead(
    /// A box keeps a call's future small, and so cheap to move. `None` once its call is over.
    Option<Box<Head>>,
);

#[derive(Clone, Default)]
struct Head {
    method: Method,
    version: Version,
    /// The number of the latest attempt.
    attempt: u32,
    scheme: Option<Scheme>,
    flat: Flat,
    extensions: Extensions,
    /// Parsed only if a classifier or predicate asks for it.
    uri: OnceCell<Box<Uri>>,
    /// The index of its route, once that has been looked for.
    route: OnceCell<u32>,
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
    #[inline(always)]
    pub(crate) fn new(
        method: &Method,
        version: Version,
        target: Target<'_>,
        headers: &HeaderMap,
        extensions: Extensions,
    ) -> Self {
        // The spares are gone while their thread shuts down.
        let spare = SPARES.try_with(|spares| spares.borrow_mut().take());
        let mut head = spare.ok().flatten().unwrap_or_default();
        head.flat.fill(target.authority, target.path_and_query, headers);
        if head.method != *method {
            head.method = method.clone();
        }
        head.scheme = target.scheme;
        head.version = version;
        head.attempt = 1;
        head.extensions = extensions;
        Self(Some(head))
    }

    #[inline]
    fn get(&self) -> &Head {
        self.0.as_deref().expect("a head is whole until its call is over")
    }

    fn get_mut(&mut self) -> &mut Head {
        self.0.get_or_insert_default()
    }

    /// The request's method.
    pub fn method(&self) -> &Method {
        &self.get().method
    }

    /// The request's URI.
    pub fn uri(&self) -> &Uri {
        self.get().uri.get_or_init(|| Box::new(self.to_uri()))
    }

    /// The first value of the header `name`, in any letter case.
    pub fn header(&self, name: impl AsRef<str>) -> Option<&[u8]> {
        self.get().flat.get(name.as_ref())
    }

    /// The request's extensions. Under reqwest-middleware, those that the middleware share.
    pub fn extensions(&self) -> &Extensions {
        &self.get().extensions
    }

    /// The host and port, without credentials.
    pub(crate) fn host(&self) -> &str {
        let authority = self.get().flat.authority();
        memchr::memrchr(b'@', authority.as_bytes()).map_or(authority, |at| &authority[at + 1..])
    }

    pub(crate) fn path(&self) -> &str {
        let text = self.get().flat.path_and_query();
        &text[..memchr::memchr2(b'?', b'#', text.as_bytes()).unwrap_or(text.len())]
    }

    /// [`host`](Self::host), unless it may be part of a password: in `http://user:pass/word@host`,
    /// the authority ends at the slash. A dotted name with no port cannot be.
    pub(crate) fn host_for_logs(&self) -> &str {
        let host = self.host();
        let name = host.trim_end_matches(|c: char| c.is_ascii_digit());
        let is_doubtful = match memchr::memchr(b':', name.as_bytes()) {
            Some(at) if at + 1 < name.len() && !host.starts_with('[') => true,
            None if host.contains('.') => false,
            _ => memchr::memchr(b'@', self.get().flat.path_and_query().as_bytes()).is_some(),
        };
        if is_doubtful { "" } else { host }
    }

    pub(crate) fn scheme(&self) -> Option<&Scheme> {
        self.get().scheme.as_ref()
    }

    #[inline]
    pub(crate) fn route(&self, find: impl FnOnce() -> u32) -> u32 {
        *self.get().route.get_or_init(find)
    }

    pub(crate) fn attempt(&self) -> u32 {
        self.get().attempt
    }

    pub(crate) fn note_attempt(&mut self, number: u32) {
        self.get_mut().attempt = number;
    }

    pub(crate) fn to_request<B>(&self, body: B) -> Request<B> {
        let mut request = Request::new(body);
        *request.method_mut() = self.get().method.clone();
        *request.uri_mut() = self.to_uri();
        *request.version_mut() = self.get().version;
        *request.headers_mut() = self.to_headers();
        *request.extensions_mut() = self.to_extensions();
        request
    }

    pub(super) fn take(&mut self) -> Self {
        Self(self.0.take())
    }

    pub(super) fn shrink(&mut self) {
        self.get_mut().flat.shrink();
    }

    fn to_uri(&self) -> Uri {
        let mut parts = Parts::default();
        parts.scheme = self.get().scheme.clone();
        parts.authority = self.get().flat.authority().parse().ok();
        parts.path_and_query = self.get().flat.path_and_query().parse().ok();
        // Only a reqwest URL can fail here, and reqwest then refuses to send it.
        Uri::from_parts(parts).unwrap_or_default()
    }

    pub(crate) fn to_headers(&self) -> HeaderMap {
        self.get().flat.to_map()
    }

    pub(crate) fn to_extensions(&self) -> Extensions {
        let mut extensions = self.get().extensions.clone();
        if self.get().attempt > 1 {
            extensions.insert(AttemptNumber(self.get().attempt));
        }
        extensions
    }
}

impl<B> From<&Request<B>> for RequestHead {
    #[inline]
    fn from(request: &Request<B>) -> Self {
        let extensions = request.extensions().clone();
        Self::new(
            request.method(),
            request.version(),
            request.uri().into(),
            request.headers(),
            extensions,
        )
    }
}

impl fmt::Debug for RequestHead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestHead")
            .field("method", self.method())
            .field("host", &self.host_for_logs())
            .finish_non_exhaustive()
    }
}

impl Drop for RequestHead {
    #[inline]
    fn drop(&mut self) {
        let Some(mut head) = self.0.take() else { return };
        // An extension's own `Drop` may come back to the spares, so it runs first.
        (head.extensions, head.uri, head.route) = Default::default();
        let _ = SPARES.try_with(|spares| spares.borrow_mut().give(head));
    }
}

/// What a thread keeps for reuse, so that saving a head allocates nothing.
struct Spares {
    #[expect(clippy::vec_box, reason = "the boxes are what is reused")]
    heads: Vec<Box<Head>>,
    bytes: usize,
}

thread_local! {
    static SPARES: RefCell<Spares> = const { RefCell::new(Spares { heads: Vec::new(), bytes: 0 }) };
}

impl Spares {
    /// Enough for a thousand ordinary requests in flight.
    const MOST_BYTES: usize = 1 << 20;
    const LARGEST: usize = 64 << 10;

    #[inline]
    fn size(head: &Head) -> usize {
        size_of::<Head>() + head.flat.capacity()
    }

    #[inline]
    fn take(&mut self) -> Option<Box<Head>> {
        self.heads.pop().inspect(|head| self.bytes -= Self::size(head))
    }

    #[inline]
    fn give(&mut self, head: Box<Head>) {
        let size = Self::size(&head);
        if size <= Self::LARGEST && self.bytes + size <= Self::MOST_BYTES {
            self.bytes += size;
            self.heads.push(head);
        }
    }
}
