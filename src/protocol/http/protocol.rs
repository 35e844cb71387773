use std::{
    any::TypeId,
    borrow::Cow,
    error::Error,
    fmt,
    marker::PhantomData,
    task::{Context, Poll},
    time::Duration,
};

use http::{HeaderMap, Method, header::UPGRADE, response::Parts};

use super::{
    drain::Drain,
    exchange::{Exchange, HttpResponse},
    hint,
    inspect::{BodyMode, Inspection, Unread},
    rules::HttpRules,
};
use crate::{
    decide::{classifier::Verdict, event::RetryReport},
    destination::{Traffic, hedge::Hedge, pacer::Limit},
    drive::protocol::{EndsWithTheResponse, Judgement, Received, Terms, Wire},
    protocol::{fault::Diagnose, outbound::Outbound},
    replay::{HttpRequest, Origin, SavedOf, head::RequestHead},
};

/// The HTTP protocol, for `http::Request` and `reqwest::Request`.
///
/// `M` becomes [`Inspect`](crate::http::Inspect) once a policy reads response bodies, and `R`
/// becomes [`Resume`] once it resumes downloads.
#[derive(Clone)]
pub struct Http<M = Unread, R = NoResume> {
    pub(crate) rules: HttpRules,
    pub(crate) outbound: Outbound,
    pub(crate) inspection: Inspection,
    pub(crate) downloads: Downloads,
    pub(super) mode: PhantomData<(M, R)>,
}

/// Marks an [`Http`] protocol that is done with a call once its response has been returned.
#[derive(Clone, Copy, Debug)]
pub struct NoResume;

/// Marks an [`Http`] protocol that resumes downloads.
///
/// The body of an `http::Response` then reaches the caller as a
/// [`ResumedBody`](crate::http::ResumedBody). A `reqwest::Response` keeps its type.
#[derive(Clone, Copy, Debug)]
pub struct Resume;

#[derive(Clone, Copy)]
pub(crate) struct Downloads {
    /// A config can turn it off.
    pub(crate) resumes: bool,
    pub(crate) stall_timeout: Duration,
}

impl Default for Http {
    fn default() -> Self {
        Self {
            rules: HttpRules::default(),
            outbound: Outbound::new(RequestHead::path),
            inspection: Inspection::default(),
            downloads: Downloads { resumes: true, stall_timeout: Duration::from_secs(30) },
            mode: PhantomData,
        }
    }
}

impl<M> EndsWithTheResponse for Http<M> {}

impl<M, R, Req, Res, Err> Wire<Req, Res, Err> for Http<M, R>
where
    M: BodyMode<Res>,
    Req: HttpRequest,
    Res: HttpResponse,
    Err: Diagnose,
{
    type Output = M::Response;
    type Saved = SavedOf<Req>;
    type Reading = M::Reading;
    type Leftover = Drain<<M::Response as HttpResponse>::Body>;

    #[inline]
    fn save(&self, request: &mut Req, most_retries: u32) -> SavedOf<Req> {
        self.outbound.save(request, most_retries)
    }

    fn rebuild(&self, saved: &mut SavedOf<Req>, number: u32, _: u32) -> Req {
        saved.head.note_attempt(number);
        Req::rebuild(saved)
    }

    #[inline]
    fn receive(&self, saved: &SavedOf<Req>, response: Res) -> Received<M::Response, M::Reading> {
        // Only a response that would be kept, to a request that could be repeated, is read whole.
        let could_retry_body = |status| {
            !self.rules.retries(&self.outbound, &saved.head, status)
                && self.rules.is_idempotent(&self.outbound, &saved.head)
        };
        M::receive(response, |status, headers| {
            self.inspection.plan(status, headers, could_retry_body)
        })
    }

    fn poll_read(
        &self,
        saved: &SavedOf<Req>,
        reading: &mut M::Reading,
        cx: &mut Context<'_>,
    ) -> Poll<M::Response> {
        let is_decided = |parts: &Parts, start: &[u8]| {
            let outcome = Ok((parts.status, &parts.headers));
            self.rules.classify(|| Exchange { request: &saved.head, outcome, body: Some(start) })
                != Verdict::Standard
        };
        M::poll_read(reading, is_decided, cx)
    }

    #[inline]
    fn judge(
        &self,
        saved: &SavedOf<Req>,
        outcome: &Result<M::Response, Err>,
        read: Option<&M::Reading>,
        future: fn() -> TypeId,
    ) -> Judgement {
        match outcome {
            Ok(response) => {
                let seen = read.map(M::seen).unwrap_or_default();
                self.rules.judge_response(&self.outbound, saved, response, seen)
            }
            Err(error) => self.rules.judge_error(&self.outbound, saved, error, future()),
        }
    }

    fn terms<'a>(&'a self, saved: &'a SavedOf<Req>) -> Terms<'a> {
        self.outbound.terms(&saved.head)
    }

    fn destination<'a>(&self, saved: &'a SavedOf<Req>) -> Cow<'a, str> {
        self.outbound.destination(&saved.head)
    }

    #[inline]
    fn traffic(&self, saved: &SavedOf<Req>) -> Option<&Traffic> {
        self.outbound.traffic(&saved.head)
    }

    #[inline]
    fn is_paced(&self, saved: &SavedOf<Req>) -> bool {
        self.outbound.is_paced(&saved.head)
    }

    #[inline]
    fn hedge<'a>(&'a self, saved: &'a SavedOf<Req>) -> Option<(Hedge, &'a str)> {
        let head = &saved.head;
        let hedge = self.outbound.hedge(head)?;
        let name = self.outbound.route(head).map_or("", |route| &route.name);
        // A write that lost could land after the caller's next one.
        let is_read =
            matches!(*head.method(), Method::GET | Method::HEAD | Method::OPTIONS | Method::QUERY);
        (is_read
            && head.header(UPGRADE).is_none()
            && self.rules.is_idempotent(&self.outbound, head))
        .then_some((hedge, name))
    }

    fn is_idempotent(&self, saved: &SavedOf<Req>) -> bool {
        self.rules.is_idempotent(&self.outbound, &saved.head)
    }

    fn aim(&self, request: &mut Req, upstream: &Origin) {
        request.aim(upstream, self.outbound.keeps_host);
    }

    #[inline]
    fn may_show_a_limit(response: &M::Response) -> bool {
        response.status().is_client_error() || hint::has_quota_header(response.headers())
    }

    fn limit(&self, response: &M::Response) -> Limit {
        self.rules.limit(response.status(), response.headers())
    }

    fn headers(response: &M::Response) -> Option<&HeaderMap> {
        Some(response.headers())
    }

    fn method(saved: &SavedOf<Req>) -> &str {
        saved.head.method().as_str()
    }

    fn explain(
        outcome: &Result<M::Response, Err>,
    ) -> (Option<&(dyn Error + 'static)>, Option<String>) {
        let error = outcome.as_ref().err();
        (error.map(Err::shown), error.and_then(Err::describe))
    }

    fn discard(response: M::Response) -> Option<Self::Leftover> {
        Drain::new(response.into_body())
    }

    fn attach(response: &mut M::Response, report: RetryReport) {
        response.extensions_mut().insert(report);
    }
}

impl<M, R> fmt::Debug for Http<M, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Http").finish_non_exhaustive()
    }
}
