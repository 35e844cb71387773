//! Reads a response's body for the classifier, and then hands the caller the same response.

use std::{
    convert::Infallible,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode, response::Parts};
use http_body::Body;

use super::{
    exchange::{HttpResponse, has_type},
    peek::{Bounds, Peek},
};
use crate::{drive::protocol::Received, protocol::status::StatusSet, replay::body::Replayable};

/// Marks an [`Http`](crate::http::Http) protocol that decides without reading response bodies.
#[derive(Clone, Copy, Debug)]
pub struct Unread;

/// Marks an [`Http`](crate::http::Http) protocol that may read response bodies.
///
/// Only hyper can make a `hyper::body::Incoming`, so under this mode such a body reaches the caller
/// as an `InspectedBody`, with hyper's own errors. Other bodies keep their type.
#[derive(Clone, Copy, Debug)]
pub struct Inspect;

/// Which bodies are read, and how far.
#[derive(Clone)]
pub(crate) struct Inspection {
    pub(super) statuses: StatusSet,
    /// Those of them whose classifier is asked as the bytes arrive.
    pub(super) streams: StatusSet,
    pub(crate) start: Bounds,
    pub(crate) whole: Option<Bounds>,
}

impl Default for Inspection {
    fn default() -> Self {
        Self {
            statuses: StatusSet::default(),
            streams: StatusSet::default(),
            start: Bounds { bytes: 64 << 10, time: Duration::from_secs(1) },
            whole: None,
        }
    }
}

impl Inspection {
    #[inline]
    pub(super) fn plan(
        &self,
        status: StatusCode,
        headers: &HeaderMap,
        could_retry_body: impl FnOnce(StatusCode) -> bool,
    ) -> Option<Plan> {
        let start = self.statuses.contains(status).then_some(self.start);
        let whole = self.whole.filter(|_| could_retry_body(status));
        let bounds = start
            .into_iter()
            .chain(whole)
            .reduce(|a, b| Bounds { bytes: a.bytes.max(b.bytes), time: a.time.max(b.time) })?;
        let is_worth_asking: fn(&[u8]) -> bool = match start {
            Some(_) if self.streams.contains(status) => |_| true,
            Some(_) if has_type(headers, &["text/event-stream"]) => {
                |bytes| bytes.ends_with(b"\n\n") || bytes.ends_with(b"\r\n\r\n")
            }
            _ => |_| false,
        };
        Some(Plan {
            bounds,
            shown: start.map(|start| start.bytes),
            whole: whole.is_some(),
            is_worth_asking,
        })
    }
}

/// How one response is to be read.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    bounds: Bounds,
    shown: Option<usize>,
    whole: bool,
    /// Whether the classifier is asked about these bytes while the body waits for more.
    is_worth_asking: fn(&[u8]) -> bool,
}

impl Plan {
    /// What the classifier is shown of these bytes.
    fn start_of(self, bytes: &[u8]) -> Option<&[u8]> {
        self.shown.map(|limit| &bytes[..limit.min(bytes.len())])
    }
}

/// What reading one response found.
#[derive(Clone, Copy, Default)]
#[expect(missing_debug_implementations, reason = "it holds a body")]
pub struct Seen<'a> {
    pub(super) start: Option<&'a [u8]>,
    pub(super) cut_off: bool,
}

/// The difference between [`Unread`] and [`Inspect`]. Only the latter asks anything of the body type.
pub trait BodyMode<Res> {
    type Response: HttpResponse;
    type Reading;

    fn receive(
        response: Res,
        plan: impl FnOnce(StatusCode, &HeaderMap) -> Option<Plan>,
    ) -> Received<Self::Response, Self::Reading>;
    fn poll_read(
        reading: &mut Self::Reading,
        is_decided: impl Fn(&Parts, &[u8]) -> bool,
        cx: &mut Context<'_>,
    ) -> Poll<Self::Response>;
    fn seen(read: &Self::Reading) -> Seen<'_>;
}

impl<Res: HttpResponse> BodyMode<Res> for Unread {
    type Response = Res;
    type Reading = Infallible;

    #[inline]
    fn receive(
        response: Res,
        _: impl FnOnce(StatusCode, &HeaderMap) -> Option<Plan>,
    ) -> Received<Res, Infallible> {
        Received::Ready(response)
    }

    fn poll_read(
        reading: &mut Infallible,
        _: impl Fn(&Parts, &[u8]) -> bool,
        _: &mut Context<'_>,
    ) -> Poll<Res> {
        match *reading {}
    }

    fn seen(read: &Infallible) -> Seen<'_> {
        match *read {}
    }
}

#[expect(missing_debug_implementations, reason = "it holds headers and a body")]
pub struct Reading<B: Body> {
    parts: Option<Parts>,
    peek: Peek<B>,
    plan: Plan,
}

impl<Res: Inspectable> BodyMode<Res> for Inspect {
    type Response = Res::Output;
    type Reading = Reading<Res::Peekable>;

    #[inline]
    fn receive(
        response: Res,
        plan: impl FnOnce(StatusCode, &HeaderMap) -> Option<Plan>,
    ) -> Received<Res::Output, Reading<Res::Peekable>> {
        let Some(plan) = plan(response.status(), response.headers()) else {
            return Received::Ready(response.pass());
        };
        let (parts, body) = response.split();
        Received::Reading(Reading { parts: Some(parts), peek: Peek::new(body, plan.bounds), plan })
    }

    fn poll_read(
        Reading { parts, peek, plan }: &mut Reading<Res::Peekable>,
        is_decided: impl Fn(&Parts, &[u8]) -> bool,
        cx: &mut Context<'_>,
    ) -> Poll<Res::Output> {
        let is_enough = |bytes: &[u8]| {
            let start = plan.start_of(bytes).unwrap_or_default();
            (plan.is_worth_asking)(start)
                && parts.as_ref().is_some_and(|parts| is_decided(parts, start))
        };
        let body = ready!(peek.poll(is_enough, cx));
        Poll::Ready(Res::join(parts.take().expect("a response is read once"), body))
    }

    fn seen(Reading { peek, plan, .. }: &Reading<Res::Peekable>) -> Seen<'_> {
        Seen { start: plan.start_of(peek.bytes()), cut_off: plan.whole && peek.has_failed }
    }
}

/// A response that can be taken apart and put together again.
pub trait Inspectable: HttpResponse {
    type Output: HttpResponse;
    type Peekable: Replayable<Data = Bytes>;

    /// Hands the response on unread.
    fn pass(self) -> Self::Output;
    fn split(self) -> (Parts, Self::Peekable);
    fn join(parts: Parts, body: Self::Peekable) -> Self::Output;
}

impl<B: IntoPeekable> Inspectable for Response<B> {
    type Output = Response<B::Peekable>;
    type Peekable = B::Peekable;

    #[inline]
    fn pass(self) -> Self::Output {
        self.map(B::into_peekable)
    }

    fn split(self) -> (Parts, B::Peekable) {
        self.pass().into_parts()
    }

    fn join(parts: Parts, body: B::Peekable) -> Self::Output {
        Response::from_parts(parts, body)
    }
}

/// A response body in front of which the bytes that were read can be put back.
///
/// When a method call fails to resolve, the compiler shows the trait's name and none of its notes.
#[diagnostic::on_unimplemented(
    message = "tower-again cannot inspect a response body of type `{Self}`",
    note = "box it inside the retry layer: `.map_response(|response: Response<_>| response.map(BodyExt::boxed_unsync))`",
    note = "for the body of hyper, axum, tonic or reqwest, turn on tower-again's feature of that name"
)]
pub trait BoxTheResponseBodyOrEnableItsFeature: Body {
    type Peekable: Replayable<Data = Bytes>;

    fn into_peekable(self) -> Self::Peekable;
}

pub(crate) use BoxTheResponseBodyOrEnableItsFeature as IntoPeekable;

/// One implementation for every replayable body would make the compiler blame the request's.
macro_rules! peekable_as_it_is {
    ($([$($generics:tt)*] $body:ty),+ $(,)?) => {$(
        impl<$($generics)*> $crate::protocol::http::inspect::IntoPeekable for $body {
            type Peekable = Self;

            #[inline]
            fn into_peekable(self) -> Self {
                self
            }
        }
    )+};
}

pub(crate) use peekable_as_it_is;
