//! Follows redirects outside the retries, so that each hop is a call of its own.

use std::{error, fmt, mem, sync::Mutex};

use http::{
    Extensions, HeaderName, HeaderValue,
    header::{AUTHORIZATION, COOKIE, LOCATION, PROXY_AUTHORIZATION, WWW_AUTHENTICATE},
};
use reqwest::{Body, Client, Request, Response, Url};
use reqwest_middleware::{Error, Middleware, Next, Result};
use tower::{ServiceExt, service_fn};
use tower_http::follow_redirect::{
    FollowRedirect,
    policy::{Action, Attempt, Policy},
};

use super::{
    message::{as_uri, copy, share},
    middleware::Loan,
};

/// What reqwest keeps from other origins.
const CREDENTIALS: [HeaderName; 5] = [
    AUTHORIZATION,
    COOKIE,
    HeaderName::from_static("cookie2"),
    PROXY_AUTHORIZATION,
    WWW_AUTHENTICATE,
];

/// An extension: a redirect has taken this call to another origin.
#[derive(Clone, Copy)]
struct LeftOrigin;

pub(super) struct Redirects {
    pub(super) max: usize,
}

#[async_trait::async_trait]
impl Middleware for Redirects {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        // reqwest has an error of its own for a URL that is no URI.
        let Some(uri) = as_uri(request.url()) else {
            return next.run(request, extensions).await;
        };
        let mut body = request.body_mut().take().unwrap_or_default();
        let bytes = body.as_bytes().is_some().then(|| share(&mut body));
        let mut first = http::Request::new(body);
        *first.method_mut() = request.method().clone();
        *first.uri_mut() = uri;
        *first.headers_mut() = mem::take(request.headers_mut());

        let shared = Mutex::new(extensions);
        let skeleton = &request;
        let hop = service_fn(|hop| send(next.clone(), Loan::take(&shared), skeleton, hop));
        let bytes = Mutex::new(bytes);
        let policy = Hops { left: self.max, is_redirected: false, bytes: &bytes };
        let last = FollowRedirect::with_policy(hop, policy).oneshot(first).await;
        crate::lock(&shared).remove::<LeftOrigin>();
        Ok(last?.into_body())
    }
}

/// Returns the response inside a head that has what tower-http reads.
async fn send(
    next: Next<'_>,
    mut loan: Loan<'_, '_>,
    skeleton: &Request,
    hop: http::Request<Body>,
) -> Result<http::Response<Response>> {
    let (head, body) = hop.into_parts();
    let mut request = copy(skeleton);
    if head.extensions.get::<Redirected>().is_some() {
        *request.url_mut() = Url::parse(&head.uri.to_string()).map_err(Error::middleware)?;
        if request.url().origin() != skeleton.url().origin() {
            loan.extensions.insert(LeftOrigin);
        }
    }
    *request.method_mut() = head.method;
    *request.headers_mut() = head.headers;
    *request.body_mut() = Some(body).filter(|body| body.as_bytes() != Some(&[]));
    if loan.extensions.get::<LeftOrigin>().is_some() {
        remove_credentials(&mut request);
    }
    let mut carrier = http::Response::new(next.run(request, &mut loan.extensions).await?);
    *carrier.status_mut() = carrier.body().status();
    if let Some(location) = carrier.body().headers().get(LOCATION).cloned() {
        carrier.headers_mut().insert(LOCATION, location);
    }
    Ok(carrier)
}

fn remove_credentials(request: &mut Request) {
    let marked = request.headers().iter().filter(|(_, value)| value.is_sensitive());
    let marked: Vec<HeaderName> = marked.map(|(name, _)| name.clone()).collect();
    for name in CREDENTIALS.into_iter().chain(marked) {
        request.headers_mut().remove(name);
    }
}

#[derive(Clone, Copy)]
struct Redirected;

#[derive(Clone, Copy)]
struct Hops<'a> {
    left: usize,
    is_redirected: bool,
    /// A copy of the body, unless it is a stream.
    bytes: &'a Mutex<Option<Body>>,
}

impl Policy<Body, Error> for Hops<'_> {
    fn redirect(&mut self, _: &Attempt<'_>) -> Result<Action> {
        self.left = self.left.checked_sub(1).ok_or_else(|| Error::middleware(TooManyRedirects))?;
        self.is_redirected = true;
        Ok(Action::Follow)
    }

    fn on_request(&mut self, request: &mut http::Request<Body>) {
        if self.is_redirected {
            request.extensions_mut().insert(Redirected);
        }
    }

    fn clone_body(&self, _: &Body) -> Option<Body> {
        crate::lock(self.bytes).as_mut().map(share)
    }
}

#[derive(Debug)]
struct TooManyRedirects;

impl fmt::Display for TooManyRedirects {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("too many redirects")
    }
}

impl error::Error for TooManyRedirects {}

/// Keeps the credentials that inner middleware or the client itself would add from other origins.
pub(super) struct KeepCredentialsHome {
    /// The credentials among the client's default headers. It adds them to any request that lacks
    /// them, so the only way to keep one back is to send it empty.
    defaults: Vec<HeaderName>,
}

impl KeepCredentialsHome {
    pub(super) fn new(client: &Client) -> Self {
        // Only `Debug` shows a client's default headers. Should it stop, all are kept back.
        let shown = format!("{client:?}");
        let may_add = |name: &HeaderName| {
            !shown.contains("default_headers") || shown.contains(&format!("{name:?}"))
        };
        Self { defaults: CREDENTIALS.into_iter().filter(may_add).collect() }
    }
}

#[async_trait::async_trait]
impl Middleware for KeepCredentialsHome {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        if extensions.get::<LeftOrigin>().is_some() {
            remove_credentials(&mut request);
            for name in &self.defaults {
                request.headers_mut().insert(name, HeaderValue::from_static(""));
            }
        }
        next.run(request, extensions).await
    }
}
