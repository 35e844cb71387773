//! A response body that fetches the rest of itself when it breaks or stalls.

use std::{
    any::TypeId,
    error::Error,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{Method, Uri, header::UPGRADE};
use http_body::{Body, Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use tower::BoxError;
use tower_service::Service;

use super::{
    download::{Download, Mismatch},
    exchange::HttpResponse,
    inspect::BodyMode,
    protocol::{Http, Resume},
};
use crate::{
    clock::{self, Instant, Timer},
    decide::{
        event::{Cause, StopReason},
        standard::RetryPolicy,
    },
    drive::driver::{Driver, DriverOf},
    protocol::{
        fault::{Diagnose, Fault, Stack, Trust},
        outbound::Outbound,
    },
    replay::{HttpRequest, SavedOf},
};

/// The frames that one poll may pass over before it lets other tasks run.
const FRAMES_A_POLL: usize = 64;

pub(crate) type ResumingPolicy<M> = RetryPolicy<Http<M, Resume>>;
pub(crate) type ResumingBody = UnsyncBoxBody<Bytes, BoxError>;
type Item = Option<Result<Frame<Bytes>, BoxError>>;
type Fetch<Res, Err> = Pin<Box<dyn Future<Output = Result<Res, FetchError<Err>>> + Send>>;
type Refetch<M, Req, Res, Err> =
    DriverOf<ResumingPolicy<M>, Req, Res, FetchError<Err>, Fetch<Res, Err>>;

/// A response whose body can be swapped for one that resumes.
#[diagnostic::on_unimplemented(
    message = "tower-again cannot resume the body of a `{Self}`",
    note = "its body has to yield `Bytes`, with an error that converts to `BoxError`"
)]
pub trait Resumable: HttpResponse<Body: Body<Data = Bytes, Error: Into<BoxError>>> {
    type Resumed;

    fn pass(self) -> Self::Resumed;
    fn wrap(self, wrap: impl FnOnce(Self::Body) -> ResumingBody) -> Self::Resumed;

    /// Where it came from, if a redirect may have chosen that.
    fn uri(&self) -> Option<Uri> {
        None
    }
}

/// An `ETag` tells versions of one resource apart, but not two resources. The upstreams count as one
/// origin, and the query is left out, because a signed URL has a new one each time.
fn place(outbound: &Outbound, response: &impl Resumable) -> Option<String> {
    let uri = response.uri()?;
    if outbound.traffic.upstreams.as_ref().is_some_and(|upstreams| upstreams.contains(&uri)) {
        return Some(uri.path().to_owned());
    }
    Some(format!("{}://{}{}", uri.scheme()?, uri.authority()?, uri.path()))
}

/// What a call that has ended leaves to its response's body.
pub(crate) struct EndedCall<'a, M, Req: HttpRequest> {
    pub(crate) policy: &'a Arc<ResumingPolicy<M>>,
    pub(crate) saved: &'a mut SavedOf<Req>,
    pub(crate) deadline: Option<Instant>,
}

/// Makes the response's body resume through `service`, if it is a download.
#[inline]
pub(crate) fn resume<M, Req, S>(
    EndedCall { policy, saved, deadline }: EndedCall<'_, M, Req>,
    response: M::Response,
    service: impl FnOnce() -> S,
) -> <M::Response as Resumable>::Resumed
where
    M: BodyMode<S::Response, Response: Resumable>,
    Req: HttpRequest,
    S: Service<Req, Response: HttpResponse, Error: Diagnose, Future: Send + 'static>,
    Resuming<M, Req, S>: Send + 'static,
{
    let http = &policy.protocol;
    let head = &saved.head;
    let is_download = http.downloads.resumes
        && head.method() == Method::GET
        && Download::is_likely(response.headers())
        && head.header(UPGRADE).is_none()
        && http.rules.is_idempotent(&http.outbound, head);
    let download = is_download.then(|| {
        Download::new(response.status(), response.headers(), place(&http.outbound, &response))
    });
    let Some((download, saved)) =
        download.flatten().and_then(|download| Some((download, saved.take_if_bodiless()?)))
    else {
        return response.pass();
    };
    response.wrap(|body| {
        ResumingBody::new(Resuming {
            stage: Stage::Reading(Box::pin(body)),
            download,
            policy: Arc::clone(policy),
            service: service(),
            driver: Driver::ended(saved, deadline),
            broke: None,
            silent_since: None,
            timer: Timer::default(),
        })
    })
}

#[expect(missing_debug_implementations, reason = "it holds a request")]
pub struct Resuming<M, Req, S>
where
    M: BodyMode<S::Response>,
    Req: HttpRequest,
    S: Service<Req, Response: HttpResponse, Error: Diagnose>,
{
    stage: Stage<<M::Response as HttpResponse>::Body>,
    download: Download,
    policy: Arc<ResumingPolicy<M>>,
    service: S,
    driver: Refetch<M, Req, S::Response, S::Error>,
    /// The first error since the download last got further, and how far that was.
    broke: Option<(BoxError, u64)>,
    /// When the caller began to wait for bytes.
    silent_since: Option<Instant>,
    timer: Timer,
}

enum Stage<B> {
    Reading(Pin<Box<B>>),
    Fetching,
    /// The error is yet to be returned.
    Failing,
    Failed,
    Ended,
}

/// Nothing in it is pinned.
impl<M, Req, S> Unpin for Resuming<M, Req, S>
where
    M: BodyMode<S::Response>,
    Req: HttpRequest,
    S: Service<Req, Response: HttpResponse, Error: Diagnose>,
{
}

impl<M, Req, S> Resuming<M, Req, S>
where
    M: BodyMode<S::Response, Response: Resumable>,
    Req: HttpRequest,
    S: Service<Req, Response: HttpResponse, Error: Diagnose, Future: Send + 'static>,
{
    /// Takes one step, which may give the caller something.
    fn poll_step(&mut self, cx: &mut Context<'_>) -> Poll<Option<Item>> {
        let next = match &mut self.stage {
            Stage::Reading(body) => body.as_mut().poll_frame(cx).map_err(Into::into),
            Stage::Fetching => return self.poll_fetch(cx).map(|()| None),
            Stage::Failing | Stage::Failed => {
                self.stage = Stage::Failed;
                // Whoever reads on after the error must not see a clean end.
                let error = self.broke.take().map_or_else(cut_short, |(error, _)| error);
                return Poll::Ready(Some(Some(Err(error))));
            }
            Stage::Ended => return Poll::Ready(Some(None)),
        };
        match next {
            Poll::Pending => ready!(self.poll_stall(cx)),
            Poll::Ready(Some(Ok(frame))) if frame.is_data() => {
                return Poll::Ready(self.take(frame.into_data().unwrap_or_default()));
            }
            Poll::Ready(Some(Err(error))) => self.recover(error, Cause::BodyCutOff),
            Poll::Ready(end) if self.download.could_end() => {
                self.stage = Stage::Ended;
                return Poll::Ready(Some(end));
            }
            Poll::Ready(_) => self.recover(cut_short(), Cause::BodyCutOff),
        }
        Poll::Ready(None)
    }

    fn take(&mut self, bytes: Bytes) -> Option<Item> {
        if bytes.is_empty() {
            return None;
        }
        self.silent_since = None;
        if self.download.left() == Some(0) {
            // The server has sent more than the range that was asked for.
            self.stage = Stage::Ended;
            return None;
        }
        match self.download.take(bytes) {
            Ok(bytes) => (!bytes.is_empty()).then(|| Some(Ok(Frame::data(bytes)))),
            Err(_) => {
                self.give_up(StopReason::ResourceChanged);
                None
            }
        }
    }

    /// Is ready once it has dealt with a stall.
    fn poll_stall(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let since = *self.silent_since.get_or_insert_with(Instant::now);
        ready!(
            self.timer
                .poll_until(clock::after(since, self.policy.protocol.downloads.stall_timeout), cx)
        );
        self.recover(stalled().into(), Cause::Timeout);
        Poll::Ready(())
    }

    fn recover(&mut self, error: BoxError, cause: Cause) {
        if self.download.left() == Some(0) {
            self.stage = Stage::Ended;
            return;
        }
        let delivered = self.download.delivered();
        let has_advanced = self.broke.as_ref().is_none_or(|(_, at)| *at < delivered);
        if has_advanced {
            self.broke = Some((error, delivered));
        }
        let goes_on = self.driver.reopen(&self.policy, cause, has_advanced);
        self.stage = if goes_on { Stage::Fetching } else { Stage::Failing };
        self.silent_since = None;
    }

    fn give_up(&mut self, reason: StopReason) {
        self.driver.give_up(&self.policy, Cause::BodyCutOff, reason);
        self.stage = Stage::Failing;
    }

    fn poll_fetch(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let stall_timeout = self.policy.protocol.downloads.stall_timeout;
        let mut asking =
            Asking { service: &mut self.service, download: &self.download, stall_timeout };
        let outcome =
            ready!(Pin::new(&mut self.driver).poll(&*self.policy, &mut asking, |_| (), cx));
        let Some(response) = outcome.ok().filter(|_| !self.driver.has_given_up()) else {
            self.stage = Stage::Failing;
            return Poll::Ready(());
        };
        let place = place(&self.policy.protocol.outbound, &response);
        match self.download.continue_with(response.status(), response.headers(), place) {
            Ok(()) if self.download.would_reread_too_much() => {
                self.give_up(StopReason::RereadLimit)
            }
            Ok(()) => self.stage = Stage::Reading(Box::pin(response.into_body())),
            Err(Mismatch::BadRange) => self.recover(cut_short(), Cause::Status(response.status())),
            Err(Mismatch::Changed) => self.give_up(StopReason::ResourceChanged),
        }
        Poll::Ready(())
    }
}

impl<M, Req, S> Body for Resuming<M, Req, S>
where
    M: BodyMode<S::Response, Response: Resumable>,
    Req: HttpRequest,
    S: Service<Req, Response: HttpResponse, Error: Diagnose, Future: Send + 'static>,
{
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Item> {
        for _ in 0..FRAMES_A_POLL {
            if let Some(item) = ready!(self.poll_step(cx)) {
                return Poll::Ready(item);
            }
        }
        // An endless run of empty frames is a stall too.
        if matches!(self.stage, Stage::Reading(_)) {
            let _ = self.poll_stall(cx);
        }
        clock::wake_soon(cx);
        Poll::Pending
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.stage, Stage::Ended)
    }

    fn size_hint(&self) -> SizeHint {
        self.download.left().map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

/// The inner service, asked for the rest of a download. Its answer may stall too.
struct Asking<'a, S> {
    service: &'a mut S,
    download: &'a Download,
    stall_timeout: Duration,
}

impl<Req: HttpRequest, S: Service<Req, Future: Send + 'static>> Service<Req> for Asking<'_, S> {
    type Response = S::Response;
    type Error = FetchError<S::Error>;
    type Future = Fetch<S::Response, S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.service.poll_ready(cx).map_err(FetchError::Inner)
    }

    fn call(&mut self, mut request: Req) -> Self::Future {
        self.download.ask_for_rest(request.headers_mut());
        let attempt = clock::timeout(self.stall_timeout, self.service.call(request));
        Box::pin(async {
            attempt.await.map_err(|_| FetchError::Stalled(stalled()))?.map_err(FetchError::Inner)
        })
    }
}

#[derive(Debug)]
pub enum FetchError<E> {
    Inner(E),
    Stalled(io::Error),
}

impl<E: Diagnose> Diagnose for FetchError<E> {
    fn shown(&self) -> &(dyn Error + 'static) {
        match self {
            Self::Inner(error) => error.shown(),
            Self::Stalled(error) => error,
        }
    }

    fn describe(&self) -> Option<String> {
        match self {
            Self::Inner(error) => error.describe(),
            Self::Stalled(error) => Some(error.to_string()),
        }
    }

    fn diagnose(&self, future: TypeId) -> (Fault, Trust) {
        match self {
            Self::Inner(error) => error.diagnose(future),
            Self::Stalled(_) => {
                (Fault::Timeout, Trust { stack: Stack::Unknown, may_have_redirected: false })
            }
        }
    }
}

fn stalled() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "the download stalled")
}

fn cut_short() -> BoxError {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the download ended early").into()
}
