//! Which HTTP outcomes are retried, and for which requests.

use std::sync::Arc;

use http::{Method, StatusCode};

use super::{
    body::Replayable,
    error::{Fault, TransportError},
    exchange::Exchange,
    head::RequestHead,
    hint,
    inspect::Seen,
    message::{HttpResponse, Saved},
    status::StatusSet,
};
use crate::{
    Cause, Classifier, Hint, Verdict,
    decide::judgement::{Failure, Judgement},
};

type Predicate = dyn Fn(&RequestHead) -> bool + Send + Sync;
type HttpClassifier = dyn for<'a> Classifier<Exchange<'a>> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Rules {
    pub(crate) statuses: StatusSet,
    pub(crate) any_method_statuses: StatusSet,
    pub(super) classifier: Option<Arc<HttpClassifier>>,
    pub(super) idempotent_when: Vec<Arc<Predicate>>,
    pub(super) obeys_hints: bool,
    pub(super) redirects_are_off: bool,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            statuses: StatusSet::new("statuses", [408, 429, 500, 502, 503, 504]),
            any_method_statuses: StatusSet::default(),
            classifier: None,
            idempotent_when: Vec::new(),
            obeys_hints: true,
            redirects_are_off: false,
        }
    }
}

impl Rules {
    pub(super) fn retries(&self, status: StatusCode) -> bool {
        self.statuses.contains(status) || self.any_method_statuses.contains(status)
    }

    pub(super) fn is_idempotent(&self, head: &RequestHead) -> bool {
        head.overrides().idempotent.unwrap_or_else(|| {
            let method = head.method();
            matches!(
                *method,
                Method::GET
                    | Method::HEAD
                    | Method::OPTIONS
                    | Method::TRACE
                    | Method::PUT
                    | Method::DELETE
                    | Method::QUERY
            ) || self.idempotent_when.iter().any(|predicate| predicate(head))
        })
    }

    #[inline]
    pub(super) fn judge_response<B: Replayable, Rest>(
        &self,
        saved: &Saved<B, Rest>,
        response: &impl HttpResponse,
        seen: Seen<'_>,
    ) -> Judgement {
        let (status, headers) = (response.status(), response.headers());
        let exchange =
            || Exchange { request: &saved.head, outcome: Ok((status, headers)), body: seen.start };
        let (verdict, cause) = match self.classify(exchange) {
            Verdict::Standard if self.any_method_statuses.contains(status) => {
                (Verdict::RetryAnyMethod, Cause::Status(status))
            }
            Verdict::Standard if self.statuses.contains(status) => {
                (Verdict::Retry, Cause::Status(status))
            }
            Verdict::Standard if seen.cut_off => (Verdict::Retry, Cause::BodyCutOff),
            Verdict::Standard | Verdict::Accept => return Judgement::Success,
            verdict => (verdict, Cause::Status(status)),
        };
        self.failed_response(saved, response, verdict, cause)
    }

    #[cold]
    fn failed_response<B: Replayable, Rest>(
        &self,
        saved: &Saved<B, Rest>,
        response: &impl HttpResponse,
        verdict: Verdict,
        cause: Cause,
    ) -> Judgement {
        // After a redirect the status speaks of another request. This one has been processed.
        let unprocessed = verdict == Verdict::RetryAnyMethod
            && (self.redirects_are_off || !response.was_redirected(&saved.head));
        let hints = self.obeys_hints.then(|| response.headers());
        let safe = unprocessed || self.is_idempotent(&saved.head);
        Judgement::Transient(Failure {
            cause,
            hint: verdict.hint().or_else(|| hints.and_then(hint::wait).map(Hint::AtLeast)),
            barrier: saved.barrier(safe, hints.is_some_and(hint::refuses_retry)),
        })
    }

    #[cold]
    pub(super) fn judge_error<B: Replayable, Rest>(
        &self,
        saved: &Saved<B, Rest>,
        error: &impl TransportError,
    ) -> Judgement {
        let fault = Fault::of(error.as_error(), self.redirects_are_off);
        let verdict = self.classify(|| Exchange {
            request: &saved.head,
            outcome: Err(error.as_error()),
            body: None,
        });
        if verdict == Verdict::Accept || verdict == Verdict::Standard && fault.is_none() {
            return Judgement::Permanent;
        }
        let unprocessed = verdict == Verdict::RetryAnyMethod
            || fault.is_some_and(|fault| saved.is_unprocessed(fault));
        Judgement::Transient(Failure {
            cause: fault.map_or(Cause::Other, |fault| fault.cause),
            hint: verdict.hint(),
            barrier: saved.barrier(unprocessed || self.is_idempotent(&saved.head), false),
        })
    }

    #[inline]
    fn classify<'a>(&self, exchange: impl FnOnce() -> Exchange<'a>) -> Verdict {
        self.classifier
            .as_ref()
            .map_or(Verdict::Standard, |classifier| classifier.classify(&exchange()))
    }
}
