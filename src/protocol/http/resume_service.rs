//! The Tower interface of a policy that resumes downloads.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::Response;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower::BoxError;
use tower_service::Service;

use super::{
    exchange::HttpResponse,
    inspect::BodyMode,
    resume::{EndedCall, Resumable, Resuming, ResumingBody, ResumingPolicy, resume},
};
use crate::{
    drive::service::{Retry, RetryFuture, Spare},
    protocol::fault::Diagnose,
    replay::HttpRequest,
};

/// As for any other policy, except that the inner service has to be `Send`, since a response's body
/// may outlive its call and need it.
#[doc(hidden)]
impl<S, M, Req> Service<Req> for Retry<S, ResumingPolicy<M>>
where
    S: Service<Req, Response: HttpResponse, Error: Diagnose, Future: Send + 'static> + Clone,
    M: BodyMode<S::Response, Response: Resumable>,
    Req: HttpRequest,
    Resuming<M, Req, Spare<S, ResumingPolicy<M>>>: Send + 'static,
{
    type Response = <M::Response as Resumable>::Resumed;
    type Error = S::Error;
    type Future = Downloading<RetryFuture<S, ResumingPolicy<M>, Req>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.poll_inner_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        Downloading { call: self.start(request) }
    }
}

pin_project! {
    #[derive(Debug)]
    pub struct Downloading<F> {
        #[pin]
        call: F,
    }
}

impl<S, M, Req> Future for Downloading<RetryFuture<S, ResumingPolicy<M>, Req>>
where
    S: Service<Req, Response: HttpResponse, Error: Diagnose, Future: Send + 'static> + Clone,
    M: BodyMode<S::Response, Response: Resumable>,
    Req: HttpRequest,
    Resuming<M, Req, Spare<S, ResumingPolicy<M>>>: Send + 'static,
{
    type Output = Result<<M::Response as Resumable>::Resumed, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut call = self.project().call;
        let response = ready!(call.as_mut().poll(cx))?;
        let (shared, driver) = call.parts();
        let (saved, deadline) = driver.saved();
        let origin = EndedCall::<M, Req> { policy: &shared.policy, saved, deadline };
        Poll::Ready(Ok(resume(origin, response, || Spare::new(Arc::clone(shared)))))
    }
}

pin_project! {
    /// The body of a response that has passed a policy that resumes downloads.
    ///
    /// Its errors are the inner body's own in a box, or an `io::Error` for a stall or an early end.
    pub struct ResumedBody<B: Body> {
        #[pin]
        kind: Kind<B>,
    }
}

pin_project! {
    #[project = Projected]
    enum Kind<B: Body> {
        // With an `Into<BoxError>` bound in its place, a task that reads the body could not be spawned.
        Passed { #[pin] body: B, box_error: fn(B::Error) -> BoxError },
        Resuming { body: ResumingBody },
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Resumable for Response<B> {
    type Resumed = Response<ResumedBody<B>>;

    #[inline]
    fn pass(self) -> Self::Resumed {
        self.map(|body| ResumedBody { kind: Kind::Passed { body, box_error: Into::into } })
    }

    fn wrap(self, wrap: impl FnOnce(B) -> ResumingBody) -> Self::Resumed {
        self.map(|body| ResumedBody { kind: Kind::Resuming { body: wrap(body) } })
    }
}

impl<B: Body<Data = Bytes>> Body for ResumedBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match self.project().kind.project() {
            Projected::Passed { body, box_error } => body.poll_frame(cx).map_err(*box_error),
            Projected::Resuming { body } => Pin::new(body).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Passed { body, .. } => body.is_end_stream(),
            Kind::Resuming { body } => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Passed { body, .. } => body.size_hint(),
            Kind::Resuming { body } => body.size_hint(),
        }
    }
}

impl<B: Body> fmt::Debug for ResumedBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResumedBody").finish_non_exhaustive()
    }
}
