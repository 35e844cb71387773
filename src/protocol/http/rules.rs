//! Which HTTP outcomes are retried, and for which requests.

use std::{any::TypeId, sync::Arc};

use http::{
    HeaderMap, HeaderName, Method, StatusCode,
    header::{IF_MATCH, IF_NONE_MATCH, IF_UNMODIFIED_SINCE},
    uri::Scheme,
};

use super::{
    exchange::{Exchange, HttpResponse},
    hint,
    inspect::Seen,
};
use crate::{
    decide::{
        budget::Signal,
        classifier::{Classifier, Verdict},
        event::Cause,
        schedule::Hint,
    },
    destination::{Quota, pacer::Limit},
    drive::protocol::{Failure, Judgement, Remedy},
    protocol::{
        fault::{Diagnose, Fault, Stack},
        outbound::{Outbound, barrier},
        routes::is_plain,
        status::StatusSet,
    },
    replay::{Saved, body::Replayable, head::RequestHead},
};

const TRANSIENT: [u16; 12] = [408, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524, 529];
const PRECONDITIONS: [HeaderName; 3] = [IF_MATCH, IF_NONE_MATCH, IF_UNMODIFIED_SINCE];

type Predicate = dyn Fn(&RequestHead) -> bool + Send + Sync;
type HttpClassifier = dyn for<'a> Classifier<Exchange<'a>> + Send + Sync;

#[derive(Clone)]
pub(crate) struct HttpRules {
    pub(crate) statuses: StatusSet,
    pub(crate) any_method_statuses: StatusSet,
    /// Not retried even where they stand for a status that is.
    pub(super) never: StatusSet,
    pub(crate) trusts_keys: bool,
    pub(crate) classifier: Option<Arc<HttpClassifier>>,
    pub(super) idempotent_when: Vec<Arc<Predicate>>,
    pub(super) obeys_hints: bool,
}

impl Default for HttpRules {
    fn default() -> Self {
        Self {
            statuses: StatusSet::new("statuses", TRANSIENT),
            any_method_statuses: StatusSet::default(),
            never: StatusSet::default(),
            trusts_keys: false,
            classifier: None,
            idempotent_when: Vec::new(),
            obeys_hints: true,
        }
    }
}

impl HttpRules {
    #[inline(always)]
    pub(super) fn retries(
        &self,
        outbound: &Outbound,
        head: &RequestHead,
        status: StatusCode,
    ) -> bool {
        let by_policy = self.statuses.contains(status) || self.any_method_statuses.contains(status);
        match &outbound.routes {
            Some(routes) if by_policy || routes.statuses.contains(status) => {
                let statuses = outbound.route(head).and_then(|route| route.statuses.as_ref());
                statuses.unwrap_or(&self.statuses).contains(status)
                    || self.says_unprocessed(outbound, head, status)
            }
            _ => by_policy,
        }
    }

    fn says_unprocessed(
        &self,
        outbound: &Outbound,
        head: &RequestHead,
        status: StatusCode,
    ) -> bool {
        let by_policy = self.any_method_statuses.contains(status);
        match outbound.route(head).and_then(|route| route.any_method_statuses.as_ref()) {
            Some(statuses) => statuses.contains(status) && (by_policy || is_plain(head.path())),
            None => by_policy,
        }
    }

    pub(super) fn is_idempotent(&self, outbound: &Outbound, head: &RequestHead) -> bool {
        outbound.idempotent(head).unwrap_or_else(|| {
            let by_method = match *head.method() {
                Method::GET | Method::HEAD | Method::OPTIONS | Method::TRACE | Method::QUERY => {
                    true
                }
                // A conditional write's retry would fail on what its own first attempt wrote.
                Method::PUT | Method::DELETE => {
                    PRECONDITIONS.iter().all(|name| head.header(name).is_none())
                }
                _ => false,
            };
            by_method
                || self.has_trusted_key(head)
                || self.idempotent_when.iter().any(|predicate| predicate(head))
        })
    }

    fn has_trusted_key(&self, head: &RequestHead) -> bool {
        self.trusts_keys && head.header("idempotency-key").is_some_and(|key| !key.is_empty())
    }

    #[inline]
    pub(super) fn judge_response<B: Replayable, Rest>(
        &self,
        outbound: &Outbound,
        saved: &Saved<B, Rest>,
        response: &impl HttpResponse,
        seen: Seen<'_>,
    ) -> Judgement {
        let status = response.status();
        let headers = response.headers();
        let verdict = self.classify(|| Exchange {
            request: &saved.head,
            outcome: Ok((status, headers)),
            body: seen.start,
        });
        let cause = match verdict {
            Verdict::Standard if self.is_transient(outbound, &saved.head, response) => {
                Cause::Status(status)
            }
            Verdict::Standard if seen.cut_off => Cause::BodyCutOff,
            Verdict::Standard | Verdict::Accept => return Judgement::Answer(Signal::Success),
            _ => Cause::Status(status),
        };
        self.failed_response(outbound, saved, response, verdict, cause)
    }

    #[inline(always)]
    fn is_transient(
        &self,
        outbound: &Outbound,
        head: &RequestHead,
        response: &impl HttpResponse,
    ) -> bool {
        match response.status() {
            status if self.retries(outbound, head, status) => true,
            status @ (StatusCode::CONFLICT | StatusCode::FORBIDDEN)
                if self.never.contains(status) =>
            {
                false
            }
            // The key's first attempt is still running.
            StatusCode::CONFLICT => head.attempt() > 1 && self.has_trusted_key(head),
            // GitHub's way to say 429.
            StatusCode::FORBIDDEN => {
                self.retries(outbound, head, StatusCode::TOO_MANY_REQUESTS)
                    && self.is_spent(response.headers())
            }
            _ => false,
        }
    }

    fn is_spent(&self, headers: &HeaderMap) -> bool {
        self.obeys_hints && hint::is_spent(headers)
    }

    pub(super) fn limit(&self, status: StatusCode, headers: &HeaderMap) -> Limit {
        let is_refusal = status == StatusCode::TOO_MANY_REQUESTS
            || status == StatusCode::FORBIDDEN && self.is_spent(headers);
        let hints = self.obeys_hints.then_some(headers);
        let wait = hints.filter(|_| is_refusal).and_then(|headers| hint::wait(status, headers));
        // `Retry-After` outranks a reset.
        let quota = hints
            .and_then(hint::tightest_quota)
            .map(|quota| Quota { reset: wait.unwrap_or(quota.reset), ..quota });
        Limit { is_refusal, wait, quota }
    }

    #[cold]
    fn failed_response<B: Replayable, Rest>(
        &self,
        outbound: &Outbound,
        saved: &Saved<B, Rest>,
        response: &impl HttpResponse,
        verdict: Verdict,
        cause: Cause,
    ) -> Judgement {
        let says_unprocessed = verdict == Verdict::RetryAnyMethod
            || self.says_unprocessed(outbound, &saved.head, response.status());
        // After a redirect the status speaks of another request. This one has been processed.
        let is_unprocessed = says_unprocessed
            && (outbound.assurances.redirects_are_off
                || !response.was_redirected(|uri| outbound.may_have_sent(&saved.head, uri)));
        let hints = self.obeys_hints.then(|| response.headers());
        let hint =
            verdict.hint().or_else(|| hint::wait(response.status(), hints?).map(Hint::AtLeast));
        let may_repeat = is_unprocessed || self.is_idempotent(outbound, &saved.head);
        let barrier = barrier(saved, may_repeat, hints.is_some_and(hint::refuses_retry));
        Judgement::Transient(Failure::new(cause, hint, barrier))
    }

    #[cold]
    pub(super) fn judge_error<B: Replayable, Rest>(
        &self,
        outbound: &Outbound,
        saved: &Saved<B, Rest>,
        error: &impl Diagnose,
        future: TypeId,
    ) -> Judgement {
        let head = &saved.head;
        let (mut fault, mut trust) = error.diagnose(future);
        if fault == Fault::Connect && has_foreign_scheme(head) {
            fault = Fault::Permanent;
        }
        // A middleware may pass on the error of a request that it has made after this one.
        if trust.stack == Stack::Middleware && !error.names(|uri| outbound.may_have_sent(head, uri))
        {
            trust.stack = Stack::Unknown;
        }
        let verdict =
            self.classify(|| Exchange { request: head, outcome: Err(error.shown()), body: None });
        if verdict == Verdict::Accept || verdict == Verdict::Standard && fault == Fault::Permanent {
            return Judgement::Permanent;
        }
        let proof = outbound.assurances.proof((fault, trust), saved.body.touch());
        let may_repeat = verdict == Verdict::RetryAnyMethod
            || proof.is_ok()
            || self.is_idempotent(outbound, head);
        let is_turned_away = verdict.hint().is_none() && fault.is_turned_away();
        Judgement::Transient(Failure {
            cause: fault.cause(),
            hint: verdict.hint(),
            remedy: if is_turned_away { Remedy::AtOnce } else { Remedy::Backoff },
            barrier: barrier(saved, may_repeat, false),
            advice: proof.err().flatten().filter(|_| !may_repeat),
        })
    }

    #[inline]
    pub(super) fn classify<'a>(&self, exchange: impl FnOnce() -> Exchange<'a>) -> Verdict {
        self.classifier
            .as_ref()
            .map_or(Verdict::Standard, |classifier| classifier.classify(&exchange()))
    }
}

/// TLS connectors refuse these with errors that have no type of their own. Any other scheme may be
/// one that the user's connector knows, such as `unix`.
fn has_foreign_scheme(head: &RequestHead) -> bool {
    head.scheme()
        .map(Scheme::as_str)
        .is_some_and(|scheme| ["ftp", "file", "ws", "wss"].contains(&scheme))
}
