use std::{
    any::TypeId,
    borrow::Cow,
    convert::Infallible,
    error::Error,
    fmt,
    future::Ready,
    mem,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use tonic::{Code, Status, body::Body};
use tower::BoxError;

use super::{
    code,
    exchange::method_name,
    metadata,
    response::{Ledger, Messages},
    rules::GrpcRules,
};
use crate::{
    clock::{self, Instant, Timer},
    decide::{
        budget::Budget,
        event::{Cause, RetryReport},
        schedule::Hint,
    },
    destination::{Traffic, hedge::Hedge, pacer::Limit},
    drive::protocol::{Cutoff, EndsWithTheResponse, Judgement, Received, Terms, Wire},
    protocol::{fault::Diagnose, outbound::Outbound},
    replay::{Saved, body::Replayable},
};

/// The gRPC protocol, for a tonic channel.
#[derive(Clone)]
pub struct Grpc {
    pub(crate) rules: GrpcRules,
    pub(crate) outbound: Outbound,
}

impl Default for Grpc {
    fn default() -> Self {
        Self {
            rules: GrpcRules::default(),
            outbound: Outbound::new(|head| method_name(head.path())),
        }
    }
}

#[derive(Debug)]
pub struct Deadline {
    at: Instant,
    /// When the latest attempt was sent.
    sent_at: Instant,
    timer: Timer,
}

type SavedCall<B> = Saved<B, Option<Deadline>>;

impl EndsWithTheResponse for Grpc {}

impl<B, R, Err> Wire<Request<B>, Response<R>, Err> for Grpc
where
    B: Replayable,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    Err: Diagnose,
{
    type Output = Response<Body>;
    type Saved = SavedCall<B>;
    type Reading = Infallible;
    type Leftover = Ready<()>;

    #[inline]
    fn save(&self, request: &mut Request<B>, most_retries: u32) -> SavedCall<B> {
        let mut limit = metadata::timeout(request.headers());
        if let Some(configured) = self.rules.timeout(request.uri().path())
            && limit.is_none_or(|asked| configured < asked)
        {
            limit = Some(configured);
            metadata::set_timeout(request.headers_mut(), configured);
        }
        let rest = limit.map(|limit| {
            let sent_at = Instant::now();
            Deadline { at: clock::after(sent_at, limit), sent_at, timer: Timer::default() }
        });
        let Saved { head, body, rest: () } = self.outbound.save(request, most_retries);
        Saved { head, body, rest }
    }

    fn rebuild(&self, saved: &mut SavedCall<B>, number: u32, counted: u32) -> Request<B> {
        saved.head.note_attempt(number);
        let mut request = saved.head.to_request(saved.body.open());
        if counted > 0 {
            // A request whose map is full is better sent as it was.
            let _ = request.headers_mut().try_insert("grpc-previous-rpc-attempts", counted.into());
        }
        if let Some(deadline) = &mut saved.rest {
            deadline.sent_at = Instant::now();
            metadata::set_timeout(request.headers_mut(), deadline.at - deadline.sent_at);
        }
        request
    }

    #[inline]
    fn receive(
        &self,
        _: &SavedCall<B>,
        response: Response<R>,
    ) -> Received<Response<Body>, Infallible> {
        Received::Ready(response.map(Body::new))
    }

    fn poll_read(
        &self,
        _: &SavedCall<B>,
        reading: &mut Infallible,
        _: &mut Context<'_>,
    ) -> Poll<Response<Body>> {
        match *reading {}
    }

    #[inline]
    fn judge(
        &self,
        saved: &SavedCall<B>,
        outcome: &Result<Response<Body>, Err>,
        _: Option<&Infallible>,
        future: fn() -> TypeId,
    ) -> Judgement {
        // tonic's client and its server each run a timer of their own, and both say CANCELLED.
        let is_late = || saved.rest.as_ref().is_some_and(|deadline| Instant::now() >= deadline.at);
        match outcome {
            Ok(response) => match code::of(response) {
                Code::Cancelled if is_late() => Judgement::CutOff,
                code => self.rules.judge_response(&self.outbound, saved, code, response),
            },
            Err(error) => match error.diagnose(future()) {
                (fault, _) if fault.cause() == Cause::Timeout && is_late() => Judgement::CutOff,
                diagnosis => self.rules.judge_error(&self.outbound, saved, error, diagnosis),
            },
        }
    }

    fn terms<'a>(&'a self, saved: &'a SavedCall<B>) -> Terms<'a> {
        self.outbound.terms(&saved.head).ending_by(saved.rest.as_ref().map(|deadline| deadline.at))
    }

    fn destination<'a>(&self, saved: &'a SavedCall<B>) -> Cow<'a, str> {
        self.outbound.destination(&saved.head)
    }

    #[inline]
    fn traffic(&self, saved: &SavedCall<B>) -> Option<&Traffic> {
        if self.rules.has_hedges {
            Some(&self.outbound.traffic)
        } else {
            self.outbound.traffic(&saved.head)
        }
    }

    fn is_paced(&self, saved: &SavedCall<B>) -> bool {
        self.outbound.is_paced(&saved.head)
    }

    fn hedge<'a>(&'a self, saved: &'a SavedCall<B>) -> Option<(Hedge, &'a str)> {
        Some((self.rules.hedge(&self.outbound, &saved.head)?, saved.head.path()))
    }

    fn limit(&self, response: &Response<Body>) -> Limit {
        let is_refusal = code::of(response) == Code::ResourceExhausted || response.status() == 429;
        let wait = is_refusal.then(|| metadata::hint(response.headers())).flatten();
        Limit { is_refusal, wait: wait.map(Hint::wait), quota: None }
    }

    fn headers(response: &Response<Body>) -> Option<&HeaderMap> {
        Some(response.headers())
    }

    fn method(saved: &SavedCall<B>) -> &str {
        method_name(saved.head.path())
    }

    fn explain(
        outcome: &Result<Response<Body>, Err>,
    ) -> (Option<&(dyn Error + 'static)>, Option<String>) {
        match outcome {
            Ok(response) => (
                None,
                Some(code::of(response))
                    .filter(|&code| code != Code::Ok)
                    .map(|code| format!("{code:?}")),
            ),
            Err(error) => (Some(error.shown()), error.describe()),
        }
    }

    fn attach(response: &mut Response<Body>, report: RetryReport) {
        response.extensions_mut().insert(report);
    }

    #[inline]
    fn watch(
        &self,
        saved: &mut SavedCall<B>,
        response: &mut Response<Body>,
        budget: Option<&Arc<dyn Budget>>,
        number: u32,
    ) -> bool {
        let budget = budget.filter(|budget| budget.counts_trailers());
        if saved.rest.is_none() && budget.is_none() || !code::is_in_trailers(response) {
            return false;
        }
        let ledger = budget.map(|budget| Ledger {
            budget: Arc::clone(budget),
            destination: self.outbound.destination(&saved.head).into(),
            attempt: number,
            failures: self.rules.retried_codes(&self.outbound, &saved.head),
        });
        let deadline = saved.rest.take().map(|deadline| (deadline.at, deadline.timer));
        let body = mem::take(response.body_mut());
        *response.body_mut() = Body::new(Messages::new(body, deadline, ledger));
        budget.is_some()
    }

    #[inline]
    fn cutoff(saved: &mut SavedCall<B>) -> Option<Cutoff<'_, Response<Body>>> {
        let Deadline { at, sent_at, timer } = saved.rest.as_mut()?;
        // Nobody else can make the channel's error type, so the deadline comes as a response.
        let answer = || Status::into_http(metadata::deadline_exceeded());
        Some(Cutoff { at: *at, sent_at: *sent_at, timer, answer })
    }
}

impl fmt::Debug for Grpc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grpc").finish_non_exhaustive()
    }
}
