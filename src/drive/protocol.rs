use std::{
    borrow::Cow,
    task::{Context, Poll},
};

use tokio::time::Instant;

use crate::decide::{
    judgement::{Judgement, Terms},
    report::{RetryReport, StopReason},
};

/// Saves and rebuilds one kind of request, and reads its outcomes.
///
/// Name this trait in bounds. Its items are internal, so only this crate implements it.
#[diagnostic::on_unimplemented(
    message = "this policy cannot retry a service that takes `{Req}` and returns `Result<{Res}, {Err}>`",
    note = "`RetryPolicy::http()` needs `http::Request` or `reqwest::Request`; `RetryPolicy::when` needs a `Clone` request"
)]
pub trait Protocol<Req, Res, Err> {
    /// What the caller gets: `Res`, unless a `hyper::body::Incoming` may be inspected.
    type Response;
    #[doc(hidden)]
    type Saved;
    /// A response whose body is being read for the classifier.
    #[doc(hidden)]
    type Reading;
    /// Reads what remains of a discarded response.
    #[doc(hidden)]
    type Leftover: Future<Output = ()> + Unpin;

    #[doc(hidden)]
    fn save(&self, request: &mut Req) -> Self::Saved;

    /// Makes sure that `rebuild` can succeed. The previous attempt loses its request body.
    #[doc(hidden)]
    fn commit(&self, _saved: &mut Self::Saved) -> Result<(), StopReason> {
        Ok(())
    }

    #[doc(hidden)]
    fn rebuild(&self, saved: &mut Self::Saved, attempt: u32) -> Req;

    /// Passes a response on, or holds it back to read its body.
    #[doc(hidden)]
    fn receive(&self, saved: &Self::Saved, response: Res) -> Result<Self::Response, Self::Reading>;

    #[doc(hidden)]
    fn poll_read(
        &self,
        saved: &Self::Saved,
        reading: &mut Self::Reading,
        cx: &mut Context<'_>,
    ) -> Poll<(Self::Response, Judgement)>;

    #[doc(hidden)]
    fn judge(&self, saved: &Self::Saved, outcome: &Result<Self::Response, Err>) -> Judgement;

    #[doc(hidden)]
    fn terms<'a>(&self, _saved: &'a Self::Saved) -> Terms<'a> {
        Terms::default()
    }

    #[doc(hidden)]
    fn destination<'a>(&self, _saved: &'a Self::Saved) -> Cow<'a, str> {
        Cow::Borrowed("")
    }

    #[doc(hidden)]
    fn discard(_response: Self::Response) -> Option<Self::Leftover> {
        None
    }

    #[doc(hidden)]
    fn attach(_response: &mut Self::Response, _report: RetryReport) {}

    /// When the call is cut off, even in the middle of an attempt, and what then answers it.
    #[doc(hidden)]
    fn cutoff(_saved: &mut Self::Saved) -> Option<Cutoff<'_, Self::Response>> {
        None
    }
}

#[derive(Debug)]
pub struct Cutoff<'a, Response> {
    pub at: Instant,
    pub alarm: &'a mut super::timer::Alarm,
    pub answer: fn() -> Response,
}
