//! Replay: keeps a request's head and body, so that every attempt gets the same request.

pub(crate) mod body;
mod flat;
pub(crate) mod head;
pub(crate) mod record;
pub(crate) mod reopen;
pub(crate) mod store;

use std::{mem, sync::Arc};

use http::{
    HeaderMap, HeaderValue, Method, Request, Uri, Version,
    header::HOST,
    uri::{Authority, PathAndQuery, Scheme},
};

pub(crate) use self::record::Obstacle;
use self::{
    body::{Kept, Replayable},
    head::RequestHead,
    store::Pool,
};

/// A request, kept so that it can be sent again.
#[expect(missing_debug_implementations, reason = "it holds headers and a body")]
pub struct Saved<B: Replayable, Rest> {
    pub(crate) head: RequestHead,
    pub(crate) body: Kept<B>,
    pub(crate) rest: Rest,
}

pub(crate) type SavedOf<R> = Saved<<R as HttpRequest>::Body, <R as HttpRequest>::Rest>;

impl<B: Replayable, Rest: Clone> Saved<B, Rest> {
    /// Takes it from a call that has ended, if there is no body to share.
    pub(crate) fn take_if_bodiless(&mut self) -> Option<Self> {
        let Kept::Memory(body, copy) = &self.body else { return None };
        let body = body.is_end_stream().then(|| Kept::Memory(B::default(), *copy))?;
        Some(Self { head: self.head.take(), body, rest: self.rest.clone() })
    }
}

/// What a call does with a request that it has saved. One that is simply cloned needs none of it.
pub trait Resendable {
    /// The number of the latest attempt.
    fn attempts(&self) -> u32 {
        1
    }

    /// Whether a first attempt that is dropped unsent can be rebuilt.
    fn can_wait(&self) -> bool {
        true
    }

    /// Whether the body's own source has failed, which is no server's fault.
    fn body_has_failed(&self) -> bool {
        false
    }

    /// Notes that the inner service has taken an attempt's request.
    fn handed_over(&mut self) {}

    /// Makes sure that the next attempt gets the whole body, and takes it from earlier ones.
    fn secure_body(&mut self) -> Result<(), Obstacle> {
        Ok(())
    }

    /// Makes sure that the next attempt gets the whole body, and leaves it to earlier ones too.
    fn share(&mut self) -> Result<(), Obstacle> {
        Ok(())
    }

    /// No attempt will follow those that are under way.
    fn stop_recording(&self) {}
}

impl<B: Replayable, Rest> Resendable for Saved<B, Rest> {
    fn attempts(&self) -> u32 {
        self.head.attempt()
    }

    fn can_wait(&self) -> bool {
        !matches!(self.body, Kept::Single(_))
    }

    fn body_has_failed(&self) -> bool {
        self.body.obstacle(&self.head) == Some(Obstacle::Failed)
    }

    #[inline]
    fn handed_over(&mut self) {
        if let Kept::Stream(recording, _) = &mut self.body {
            recording.handed_over();
        }
    }

    fn secure_body(&mut self) -> Result<(), Obstacle> {
        // In an outage, a great many calls wait at once.
        self.head.shrink();
        self.body.secure(&self.head)
    }

    fn share(&mut self) -> Result<(), Obstacle> {
        match &self.body {
            Kept::Stream(recording, _) => recording.share(),
            Kept::Memory(..) => Ok(()),
            Kept::Single(_) => Err(Obstacle::TooLarge),
        }
    }

    fn stop_recording(&self) {
        if let Kept::Stream(recording, _) = &self.body {
            recording.stop();
        }
    }
}

#[diagnostic::on_unimplemented(
    message = "tower-again cannot send a `{Self}` again",
    note = "an HTTP policy takes `http::Request` or, with tower-again's `reqwest` feature, `reqwest::Request`",
    note = "for any other request that is `Clone`, use `RetryPolicy::when`"
)]
pub trait HttpRequest: Sized {
    type Body: Replayable;
    /// Whatever else it takes to rebuild the request.
    type Rest: Clone;

    /// A streamed body is recorded in `pool`, if `may_resend` holds for the request.
    fn save(
        &mut self,
        pool: &Arc<Pool>,
        may_resend: impl FnOnce(&RequestHead) -> bool,
    ) -> SavedOf<Self>;

    fn rebuild(saved: &mut SavedOf<Self>) -> Self;

    /// Sends it to `origin`. With `keeps_host`, its `Host` still names where it was going.
    fn aim(&mut self, origin: &Origin, keeps_host: bool);

    fn headers_mut(&mut self) -> &mut HeaderMap;
}

/// Where a request is sent.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    pub(crate) scheme: Scheme,
    pub(crate) authority: Authority,
}

impl Origin {
    pub(crate) fn is_that_of(&self, uri: &Uri) -> bool {
        uri.scheme() == Some(&self.scheme) && uri.authority() == Some(&self.authority)
    }

    /// Clients write a missing `Host` from the URI, and some HTTP/2 servers refuse a needless one.
    pub(crate) fn set_host(&self, headers: &mut HeaderMap, kept: Option<&str>) {
        let host = match kept {
            Some(own) if !headers.contains_key(HOST) => {
                own.rsplit('@').next().filter(|host| !host.is_empty())
            }
            None if headers.contains_key(HOST) => Some(self.authority.as_str()),
            _ => None,
        };
        if let Some(host) = host.and_then(|host| HeaderValue::from_str(host).ok()) {
            let _ = headers.try_insert(HOST, host);
        }
    }
}

impl<B: Replayable> HttpRequest for Request<B> {
    type Body = B;
    type Rest = ();

    #[inline(always)]
    fn save(
        &mut self,
        pool: &Arc<Pool>,
        may_resend: impl FnOnce(&RequestHead) -> bool,
    ) -> SavedOf<Self> {
        let head = RequestHead::from(&*self);
        let mut body = Kept::new(mem::take(self.body_mut()), &head, pool, may_resend);
        *self.body_mut() = body.open();
        Saved { head, body, rest: () }
    }

    fn rebuild(saved: &mut SavedOf<Self>) -> Self {
        saved.head.to_request(saved.body.open())
    }

    fn aim(&mut self, origin: &Origin, keeps_host: bool) {
        let mut parts = mem::take(self.uri_mut()).into_parts();
        let own = parts.authority.replace(origin.authority.clone());
        parts.scheme = Some(origin.scheme.clone());
        parts.path_and_query.get_or_insert(PathAndQuery::from_static("/"));
        *self.uri_mut() = Uri::from_parts(parts).unwrap_or_default();
        origin.set_host(
            self.headers_mut(),
            keeps_host.then(|| own.as_ref().map_or("", Authority::as_str)),
        );
        // How a request came to a gateway says nothing of the upstream, and hyper sends a request of
        // this version over either protocol.
        if self.method() != Method::CONNECT {
            *self.version_mut() = Version::HTTP_11;
        }
    }

    fn headers_mut(&mut self) -> &mut HeaderMap {
        self.headers_mut()
    }
}
