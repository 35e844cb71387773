//! Retries as reqwest-middleware.

use std::{
    any::TypeId,
    future::poll_fn,
    mem,
    pin::{Pin, pin},
    sync::{Arc, Mutex},
};

use http::{Extensions, HeaderMap, Uri};
use reqwest::{Body, Request, Response};
use reqwest_middleware::{Error, Middleware, Next};
use tower::service_fn;

use super::{
    message::{Direct, Skeleton, as_uri, rebuild, save},
    watch::Delivery,
};
use crate::{
    clock::Instant,
    decide::policy::Policy,
    drive::{driver::Driver, protocol::EndsWithTheResponse},
    library::{
        Library, Link,
        error::{describe, diagnose, transport_errors},
    },
    lock,
    protocol::{
        fault::{Diagnose, Fault, Stack, Trust},
        http::{inspect::BodyMode, protocol::Http},
    },
    replay::{
        HttpRequest, Origin, Saved,
        head::{AttemptNumber, RequestHead},
        store::Pool,
    },
};

/// What `#[async_trait]` makes of `Middleware::handle`.
pub(super) type Handling<'a> = Pin<Box<dyn Future<Output = Result<Response, Error>> + Send + 'a>>;

transport_errors!(Error);

pub(in crate::library) const LIBRARY: Library = Library {
    // Both variants are transparent.
    unwrap: |link| match link.downcast_ref()? {
        Error::Reqwest(error) => Some(error),
        Error::Middleware(error) => Some(error.as_ref()),
    },
    // An inner middleware may fail in a request of its own, after ours was processed.
    is_foreign: |link| matches!(link.downcast_ref(), Some(Error::Middleware(_))),
    ..Library::NOTHING
};

/// A [`Middleware`] that adds retries to a client. Middleware added after it run for each attempt.
///
/// Prefer [`RetryMiddleware::client`], which sets the whole client up. Otherwise build the client
/// with `.retry(reqwest::retry::never())`. By default reqwest itself sends a request again after an
/// HTTP/2 GOAWAY, which can run a POST twice inside one attempt.
#[derive(Clone, Debug)]
pub struct RetryMiddleware<P> {
    pub(super) policy: P,
    /// Whether a [`Watch`](super::watch::Watch) stands next to the client.
    pub(super) is_watched: bool,
}

impl<P> RetryMiddleware<P> {
    /// `policy` is any policy over [`Http`](crate::http::Http) that does not resume downloads:
    ///
    /// ```compile_fail,E0277
    /// # use tower_again::{RetryMiddleware, RetryPolicy};
    /// let retries = RetryMiddleware::new(RetryPolicy::http().resume_downloads());
    /// reqwest_middleware::ClientBuilder::new(reqwest::Client::new()).with(retries);
    /// ```
    pub fn new(policy: P) -> Self {
        Self { policy, is_watched: false }
    }
}

#[doc(hidden)]
impl<P, M, R> Middleware for RetryMiddleware<P>
where
    P: Policy<Protocol = Http<M, R>, State: Send> + Send + Sync + 'static,
    M: BodyMode<Response, Response = Response, Reading: Send> + 'static,
    Http<M, R>: EndsWithTheResponse + 'static,
{
    fn handle<'this, 'ext, 'next, 'call>(
        &'this self,
        request: Request,
        extensions: &'ext mut Extensions,
        next: Next<'next>,
    ) -> Handling<'call>
    where
        'this: 'call,
        'ext: 'call,
        'next: 'call,
    {
        call(&self.policy, request, extensions, next, self.is_watched, |response, _, _| response)
    }
}

/// A whole call. `finish` gets its response, its request and when `max_elapsed` runs out.
pub(super) fn call<'a, P, M, R>(
    policy: &'a P,
    request: Request,
    extensions: &'a mut Extensions,
    next: Next<'a>,
    is_watched: bool,
    finish: impl FnOnce(Response, &mut Saved<Body, Skeleton>, Option<Instant>) -> Response + Send + 'a,
) -> Handling<'a>
where
    P: Policy<Protocol = Http<M, R>, State: Send> + Sync,
    M: BodyMode<Response, Response = Response, Reading: Send>,
{
    let mut request = Some(request);
    Box::pin(async move {
        let outgoing = Outgoing(Slot::First(&mut request), extensions.clone());
        let shared = Mutex::new(extensions);
        let is_classified = policy.protocol().rules.classifier.is_some();
        let mut service =
            service_fn(|outgoing| send(&next, &shared, outgoing, is_watched, is_classified));
        let mut driver = pin!(Driver::start(policy, outgoing, &mut service, |_| ()));
        let outcome = poll_fn(|cx| driver.as_mut().poll(policy, &mut service, |_| (), cx)).await;
        let (saved, deadline) = driver.saved();
        outcome.map(|response| finish(response, saved, deadline)).map_err(|failed| failed.error)
    })
}

/// One attempt, through the middleware that follow.
#[inline]
fn send<'a>(
    next: &Next<'a>,
    shared: &'a Mutex<&mut Extensions>,
    Outgoing(request, original): Outgoing<'a>,
    is_watched: bool,
    is_classified: bool,
) -> impl Future<Output = Result<Response, Box<AttemptError>>> + Send {
    let next = next.clone();
    let mut loan = Loan::take(shared);
    if !original.is_empty() {
        loan.is_numbered = original.get::<AttemptNumber>().is_some();
        // What inner middleware left in the extensions stays, and what they took is put back.
        let left = mem::replace(&mut loan.extensions, original);
        loan.extensions.extend(left);
    }
    async move {
        let outcome = next.run(request.take(), &mut loan.extensions).await;
        if !is_watched {
            return outcome
                .map_err(|error| Box::new(AttemptError { error, stack: Stack::Middleware }));
        }
        let stack = match loan.extensions.remove() {
            Some(Delivery::Unprocessed) => Stack::Watched,
            Some(Delivery::MayBeProcessed) | None => Stack::Foreign,
        };
        let mut response = outcome.map_err(|error| Box::new(AttemptError { error, stack }))?;
        Direct::mark(&mut response, is_classified);
        Ok(response)
    }
}

/// The extensions that a call's middleware share, lent to one request. They go back on drop.
pub(super) struct Loan<'a, 'ext> {
    pub(super) extensions: Extensions,
    is_numbered: bool,
    shared: &'a Mutex<&'ext mut Extensions>,
}

impl<'a, 'ext> Loan<'a, 'ext> {
    #[inline]
    pub(super) fn take(shared: &'a Mutex<&'ext mut Extensions>) -> Self {
        Self { extensions: mem::take(&mut **lock(shared)), is_numbered: false, shared }
    }
}

impl Drop for Loan<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        if self.is_numbered {
            self.extensions.remove::<AttemptNumber>();
        }
        if !self.extensions.is_empty() {
            // What another attempt has already returned stays: that attempt ended first.
            let shared = &mut **lock(self.shared);
            let returned = mem::replace(shared, mem::take(&mut self.extensions));
            shared.extend(returned);
        }
    }
}

/// A request, with a copy of the extensions that travelled beside it when the call began. The first
/// attempt needs none, since it gets those extensions themselves.
pub(super) struct Outgoing<'a>(pub(super) Slot<'a>, pub(super) Extensions);

/// Where a request lies until it is sent. It is too large to pass from hand to hand.
pub(super) enum Slot<'a> {
    First(&'a mut Option<Request>),
    Rebuilt(Box<Request>),
}

impl Slot<'_> {
    #[inline]
    fn get(&mut self) -> &mut Request {
        match self {
            Self::First(request) => request.as_mut().expect("a request is sent once"),
            Self::Rebuilt(request) => request,
        }
    }

    #[inline]
    pub(super) fn take(self) -> Request {
        match self {
            Self::First(request) => request.take().expect("a request is sent once"),
            Self::Rebuilt(request) => *request,
        }
    }
}

impl HttpRequest for Outgoing<'_> {
    type Body = Body;
    type Rest = Skeleton;

    #[inline]
    fn save(
        &mut self,
        pool: &Arc<Pool>,
        may_resend: impl FnOnce(&RequestHead) -> bool,
    ) -> Saved<Body, Skeleton> {
        save(self.0.get(), mem::take(&mut self.1), pool, may_resend)
    }

    fn rebuild(saved: &mut Saved<Body, Skeleton>) -> Self {
        Self(Slot::Rebuilt(Box::new(rebuild(saved))), saved.head.to_extensions())
    }

    fn aim(&mut self, origin: &Origin, keeps_host: bool) {
        self.0.get().aim(origin, keeps_host);
    }

    fn headers_mut(&mut self) -> &mut HeaderMap {
        self.0.get().headers_mut()
    }
}

/// An attempt's error, and what is known of the stack that it came through. In a box, it
/// leaves a response cheap to move.
#[derive(Debug)]
struct AttemptError {
    error: Error,
    stack: Stack,
}

impl Diagnose for Box<AttemptError> {
    fn shown(&self) -> &Link {
        &self.error
    }

    fn describe(&self) -> Option<String> {
        describe(&self.error)
    }

    fn diagnose(&self, _: TypeId) -> (Fault, Trust) {
        diagnose(&self.error, self.stack)
    }

    fn names(&self, is_own: impl FnOnce(&Uri) -> bool) -> bool {
        self.error.url().and_then(as_uri).is_some_and(|uri| is_own(&uri))
    }
}
