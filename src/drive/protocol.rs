//! What the driver needs of a protocol, and what a protocol tells it about an outcome.

use std::{
    any::TypeId,
    borrow::Cow,
    error::Error,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::HeaderMap;

use crate::{
    clock::{Instant, Timer},
    decide::{
        budget::{Budget, Signal},
        event::{Cause, RetryReport, StopReason},
        policy::Policy,
        schedule::{Changes, Hint},
    },
    destination::{Traffic, hedge::Hedge, pacer::Limit},
    replay::{Origin, Resendable, head::RequestHead},
};

/// Saves and rebuilds one kind of request, and reads its outcomes.
///
/// Name this trait in bounds. [`Http`](crate::http::Http), `Grpc` and [`When`](crate::When) implement
/// it, and nothing outside this crate can.
#[diagnostic::on_unimplemented(
    message = "this policy cannot retry a service that takes `{Req}` and returns `Result<{Res}, {Err}>`",
    note = "`RetryPolicy::http()` needs `http::Request` or `reqwest::Request`; `RetryPolicy::when` needs a `Clone` request"
)]
pub trait Protocol<Req, Res, Err>: Sealed<Req, Res, Err, Self::Response> {
    /// What the caller gets: `Res`, unless the protocol has to wrap its body.
    type Response;
}

#[doc(hidden)]
impl<C: Wire<Req, Res, Err> + EndsWithTheResponse, Req, Res, Err> Protocol<Req, Res, Err> for C {
    type Response = C::Output;
}

pub trait Sealed<Req, Res, Err, Response>:
    Wire<Req, Res, Err, Output = Response> + EndsWithTheResponse
{
}

impl<C: Wire<Req, Res, Err> + EndsWithTheResponse, Req, Res, Err> Sealed<Req, Res, Err, C::Output>
    for C
{
}

/// A protocol whose responses do not need the inner service once they have been returned. That is
/// every one that does not resume downloads.
#[diagnostic::on_unimplemented(
    message = "a policy that resumes downloads cannot be used here",
    note = "a download has to keep its client, which a middleware only borrows: build the client with `RetryMiddleware::client(builder, policy)`",
    note = "in a `RetryLayer`, use the `RetryPolicy` itself, and not a `Policy` of your own around it"
)]
pub trait EndsWithTheResponse {}

/// The working part of a [`Protocol`].
#[diagnostic::on_unimplemented(
    message = "this policy cannot retry a service that takes `{Req}` and returns `Result<{Res}, {Err}>`",
    note = "`RetryPolicy::http()` needs `http::Request` or `reqwest::Request`; `RetryPolicy::when` needs a `Clone` request"
)]
pub trait Wire<Req, Res, Err> {
    type Output;
    type Saved: Resendable;
    /// A response whose body is being read for the classifier.
    type Reading;
    /// Reads what remains of a discarded response.
    type Leftover: Future<Output = ()> + Unpin;

    /// `most_retries` is the policy's limit, which the request may override.
    fn save(&self, request: &mut Req, most_retries: u32) -> Self::Saved;

    /// The request for attempt `number`. Of the attempts before it, `counted` were the policy's.
    fn rebuild(&self, saved: &mut Self::Saved, number: u32, counted: u32) -> Req;

    fn receive(&self, saved: &Self::Saved, response: Res) -> Received<Self::Output, Self::Reading>;

    fn poll_read(
        &self,
        saved: &Self::Saved,
        reading: &mut Self::Reading,
        cx: &mut Context<'_>,
    ) -> Poll<Self::Output>;

    /// `read` is what held the response back, if anything did. `future` is the type of the inner
    /// service's future, which tells what kind of stack it is.
    fn judge(
        &self,
        saved: &Self::Saved,
        outcome: &Result<Self::Output, Err>,
        read: Option<&Self::Reading>,
        future: fn() -> TypeId,
    ) -> Judgement;

    fn terms<'a>(&'a self, _saved: &'a Self::Saved) -> Terms<'a> {
        Terms::default()
    }

    fn destination<'a>(&self, _saved: &'a Self::Saved) -> Cow<'a, str> {
        Cow::Borrowed("")
    }

    /// `None` unless the call may be paced, hedged or sent to upstreams.
    fn traffic(&self, _saved: &Self::Saved) -> Option<&Traffic> {
        None
    }

    fn is_paced(&self, _saved: &Self::Saved) -> bool {
        false
    }

    /// How this request is hedged, if it is, and the part of its destination that it is timed with.
    fn hedge<'a>(&'a self, _saved: &'a Self::Saved) -> Option<(Hedge, &'a str)> {
        None
    }

    fn is_idempotent(&self, _saved: &Self::Saved) -> bool {
        true
    }

    fn aim(&self, _request: &mut Req, _upstream: &Origin) {}

    /// A quick check. If it is false, [`limit`](Self::limit) would find nothing.
    fn may_show_a_limit(_response: &Self::Output) -> bool {
        true
    }

    fn limit(&self, _response: &Self::Output) -> Limit {
        Limit::default()
    }

    /// `None` for a response that is not HTTP, and so is not known to hold a connection.
    fn headers(_response: &Self::Output) -> Option<&HeaderMap> {
        None
    }

    /// The HTTP or gRPC method, for events.
    fn method(_saved: &Self::Saved) -> &str {
        ""
    }

    /// For events: the outcome's error, and a description of the outcome that holds no secret.
    fn explain(
        _outcome: &Result<Self::Output, Err>,
    ) -> (Option<&(dyn Error + 'static)>, Option<String>) {
        (None, None)
    }

    fn discard(_response: Self::Output) -> Option<Self::Leftover> {
        None
    }

    fn attach(_response: &mut Self::Output, _report: RetryReport) {}

    /// Lets the protocol watch the body of the response that ends the call. Returns whether that
    /// body will tell the budget how attempt `number` ended.
    fn watch(
        &self,
        _saved: &mut Self::Saved,
        _response: &mut Self::Output,
        _budget: Option<&Arc<dyn Budget>>,
        _number: u32,
    ) -> bool {
        false
    }

    /// When the call is cut off, even in the middle of an attempt, and what then answers it.
    fn cutoff(_saved: &mut Self::Saved) -> Option<Cutoff<'_, Self::Output>> {
        None
    }
}

/// A response that is passed on, or one that is held back to read its body.
#[derive(Debug)]
pub enum Received<O, R> {
    Ready(O),
    Reading(R),
}

/// A protocol's reading of one outcome.
#[derive(Clone, Copy, Debug)]
pub enum Judgement {
    /// A working server has given its last word. The budget is told the signal.
    Answer(Signal),
    /// An error that no retry would mend.
    Permanent,
    /// The outcome only says that the call's [`Cutoff`] has passed.
    CutOff,
    Transient(Failure),
}

/// An outcome that a retry might mend.
#[derive(Clone, Copy, Debug)]
pub struct Failure {
    pub cause: Cause,
    pub hint: Option<Hint>,
    pub remedy: Remedy,
    /// Why this request must not be sent again, whatever the policy says.
    pub barrier: Option<StopReason>,
    /// The setting that would lift the barrier.
    pub advice: Option<Advice>,
}

impl Failure {
    pub(crate) fn new(cause: Cause, hint: Option<Hint>, barrier: Option<StopReason>) -> Self {
        Self { cause, hint, remedy: Remedy::Backoff, barrier, advice: None }
    }
}

/// The user's word that would make an error proof that its request never arrived.
#[derive(Clone, Copy, Debug)]
pub enum Advice {
    RedirectsAreOff,
    OneRequestPerAttempt,
}

impl Advice {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::RedirectsAreOff => {
                "reqwest may have followed a redirect; use RetryMiddleware::client, or turn redirects off and call redirects_are_off()"
            }
            Self::OneRequestPerAttempt => {
                "the inner service may have made several requests; if it makes one, call one_request_per_attempt()"
            }
        }
    }
}

/// What kind of retry a [`Failure`] calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "tonic"), allow(dead_code, reason = "only gRPC has some"))]
pub enum Remedy {
    Backoff,
    /// A working server has turned this connection or stream away, so a first retry need not wait.
    AtOnce,
    /// Like `AtOnce`, and that retry costs no attempt and no token.
    Transparent,
    /// The call waits for a connection, however many tries that takes.
    Reconnect,
    /// An upstream is left that this call has not tried, so the retry need not wait.
    Elsewhere,
    /// A pacer has taken the refusal, so its retry needs no token, and the first ten are free.
    Absorb,
    /// Like `Absorb`, and the pacer's queue takes the place of the backoff.
    Queue,
}

/// What the request itself brings to a decision.
#[derive(Clone, Copy, Default)]
#[expect(missing_debug_implementations, reason = "it holds closures")]
pub struct Terms<'a> {
    pub max_retries: Option<u32>,
    pub deadline: Option<Instant>,
    pub head: Option<&'a RequestHead>,
    pub schedule: Option<&'a Changes>,
}

impl Terms<'_> {
    /// Keeps the earlier of the two deadlines.
    #[inline]
    pub(crate) fn ending_by(self, deadline: Option<Instant>) -> Self {
        let Some(at) = deadline else { return self };
        Self { deadline: Some(self.deadline.map_or(at, |own| own.min(at))), ..self }
    }

    pub(crate) fn most_retries(&self, policy: &impl Policy) -> u32 {
        self.max_retries.unwrap_or_else(|| policy.most_retries())
    }

    pub(crate) fn max_hinted_wait(&self, policy: &impl Policy) -> Duration {
        let by_route = self.schedule.and_then(|changes| changes.max_hinted_wait);
        by_route.unwrap_or_else(|| policy.max_hinted_wait())
    }

    pub(crate) fn allows(&self, wait_ends: Instant) -> bool {
        self.deadline.is_none_or(|deadline| wait_ends <= deadline)
    }
}

#[derive(Debug)]
pub struct Cutoff<'a, Response> {
    pub at: Instant,
    /// When the latest attempt was sent.
    pub sent_at: Instant,
    pub timer: &'a mut Timer,
    pub answer: fn() -> Response,
}
