//! Which gRPC outcomes are retried, and for which methods.

use std::{collections::HashMap, error::Error, sync::Arc, time::Duration};

use http::{HeaderMap, Response};
use tonic::Code;

use super::{
    code::{self, Codes},
    exchange::{Exchange, method_name},
    metadata::{hint, pushback, retry_info},
};
use crate::{
    decide::{
        budget::Signal,
        classifier::{Classifier, Verdict},
        event::Cause,
    },
    destination::hedge::Hedge,
    drive::protocol::{Failure, Judgement, Remedy},
    protocol::{
        fault::{Diagnose, Fault, Trust},
        outbound::{Outbound, barrier},
    },
    replay::{Saved, body::Replayable, head::RequestHead},
};

type GrpcClassifier = dyn for<'a> Classifier<Exchange<'a>> + Send + Sync;

#[derive(Clone, Default)]
pub(crate) struct GrpcRules {
    /// The methods that the user has declared safe to run twice.
    pub(crate) idempotent: ByMethod<()>,
    /// The codes that the user has set for those methods.
    pub(crate) codes: Option<Codes>,
    pub(super) classifier: Option<Arc<GrpcClassifier>>,
    pub(super) configured: ByMethod<MethodConfig>,
    /// False unless some method has one, so that most calls look nothing up.
    pub(super) has_timeouts: bool,
    pub(super) has_hedges: bool,
}

/// What a service config says of a method, less its schedule.
#[derive(Clone, Copy, Default)]
pub(super) struct MethodConfig {
    pub(super) codes: Codes,
    pub(super) timeout: Option<Duration>,
    pub(super) hedging_delay: Option<Duration>,
    pub(super) waits_for_ready: bool,
}

/// What lets one call run twice.
#[derive(Clone, Copy)]
enum Licence {
    Nothing,
    Idempotent,
    /// A service config allows it after these codes.
    Configured(Codes),
}

impl GrpcRules {
    #[inline]
    pub(super) fn timeout(&self, path: &str) -> Option<Duration> {
        self.has_timeouts.then(|| self.configured.get(path)?.timeout).flatten()
    }

    #[inline]
    pub(super) fn judge_response<B: Replayable, Rest, R>(
        &self,
        outbound: &Outbound,
        saved: &Saved<B, Rest>,
        code: Code,
        response: &Response<R>,
    ) -> Judgement {
        let verdict = self.classify(&saved.head, code, Ok(response.headers()));
        match verdict {
            Verdict::Standard | Verdict::Accept if code == Code::Ok => {
                Judgement::Answer(Signal::Success)
            }
            Verdict::Accept => Judgement::Answer(Signal::Rejection),
            _ => self.failed_response(outbound, saved, code, response.headers(), verdict),
        }
    }

    #[cold]
    fn failed_response<B: Replayable, Rest>(
        &self,
        outbound: &Outbound,
        saved: &Saved<B, Rest>,
        code: Code,
        metadata: &HeaderMap,
        verdict: Verdict,
    ) -> Judgement {
        let licence = self.licence(outbound, &saved.head);
        let set = self.set_codes(outbound, &saved.head);
        // A6 counts a refusal as a failure, whatever its code.
        let is_refused = pushback(metadata) == Some(None) && !matches!(licence, Licence::Nothing);
        // OTLP's rule: the server has said that the resource will be back.
        let will_recover =
            code == Code::ResourceExhausted && set.is_none() && retry_info(metadata).is_some();
        let is_transient =
            verdict != Verdict::Standard || will_recover || or_default(set).contains(code);
        let is_allowed = licence.allows(code, is_transient, verdict);
        if is_refused
            && !is_allowed
            && self.hedge(outbound, &saved.head).is_some_and(Hedge::follows_a6)
        {
            return Judgement::Answer(Signal::Failure);
        }
        let may_repeat = is_refused || is_allowed;
        if !may_repeat && !is_transient {
            return Judgement::Answer(Signal::Rejection);
        }
        let hint = verdict.hint().or_else(|| hint(metadata));
        let barrier = barrier(saved, may_repeat, is_refused);
        Judgement::Transient(Failure::new(Cause::GrpcCode(code as u8), hint, barrier))
    }

    #[cold]
    pub(super) fn judge_error<B: Replayable, Rest>(
        &self,
        outbound: &Outbound,
        saved: &Saved<B, Rest>,
        error: &impl Diagnose,
        (fault, trust): (Fault, Trust),
    ) -> Judgement {
        let head = &saved.head;
        let code = code::of_fault(fault);
        let verdict = self.classify(head, code, Err(error.shown()));
        if verdict == Verdict::Accept || verdict == Verdict::Standard && fault == Fault::Permanent {
            return Judgement::Permanent;
        }
        // The call's own deadline cuts it off first, so a timeout was a limit on one attempt.
        let is_transient = verdict != Verdict::Standard
            || fault == Fault::Timeout
            || or_default(self.set_codes(outbound, head)).contains(code);
        let proof = outbound.assurances.proof((fault, trust), saved.body.touch());
        let may_repeat =
            proof.is_ok() || self.licence(outbound, head).allows(code, is_transient, verdict);
        let cause = match fault {
            Fault::Reset(_) if !may_repeat && !is_transient => return Judgement::Permanent,
            Fault::Reset(_) => Cause::GrpcCode(code as u8),
            _ => fault.cause(),
        };
        let waits_for_ready =
            || self.configured.get(head.path()).is_some_and(|config| config.waits_for_ready);
        let remedy = match fault {
            _ if proof.is_err() || verdict.hint().is_some() => Remedy::Backoff,
            Fault::Connect if waits_for_ready() => Remedy::Reconnect,
            Fault::Connect => Remedy::Backoff,
            _ => Remedy::Transparent,
        };
        let barrier = barrier(saved, may_repeat, false);
        let advice = proof.err().flatten().filter(|_| !may_repeat);
        Judgement::Transient(Failure { cause, hint: verdict.hint(), remedy, barrier, advice })
    }

    /// A service config's hedging policy, or else the policy's own for a method that is declared idempotent.
    pub(super) fn hedge(&self, outbound: &Outbound, head: &RequestHead) -> Option<Hedge> {
        match self.licence(outbound, head) {
            Licence::Nothing => None,
            Licence::Idempotent => outbound.hedge(head),
            Licence::Configured(_) => {
                self.configured.get(head.path())?.hedging_delay.map(Hedge::Every)
            }
        }
    }

    /// The codes after which this call would be retried.
    pub(super) fn retried_codes(&self, outbound: &Outbound, head: &RequestHead) -> Codes {
        match self.licence(outbound, head) {
            Licence::Nothing => Codes::default(),
            Licence::Idempotent => or_default(self.set_codes(outbound, head)),
            Licence::Configured(codes) => codes,
        }
    }

    /// The codes that the call's route or the user has set for idempotent methods.
    fn set_codes(&self, outbound: &Outbound, head: &RequestHead) -> Option<Codes> {
        let by_route = outbound.route(head).and_then(|route| route.codes.as_ref());
        by_route.map(|codes| codes.iter().copied().map(Code::from_i32).collect()).or(self.codes)
    }

    fn licence(&self, outbound: &Outbound, head: &RequestHead) -> Licence {
        let path = head.path();
        let marked = outbound.idempotent(head);
        match self.configured.get(path) {
            _ if marked == Some(false) => Licence::Nothing,
            Some(config) if !config.codes.is_empty() || config.hedging_delay.is_some() => {
                Licence::Configured(config.codes)
            }
            _ if marked.is_some() || self.idempotent.get(path).is_some() => Licence::Idempotent,
            _ => Licence::Nothing,
        }
    }

    #[inline]
    fn classify<'a>(
        &self,
        request: &'a RequestHead,
        code: Code,
        outcome: Result<&'a HeaderMap, &'a (dyn Error + 'static)>,
    ) -> Verdict {
        let exchange = Exchange { request, code, outcome };
        self.classifier
            .as_ref()
            .map_or(Verdict::Standard, |classifier| classifier.classify(&exchange))
    }
}

fn or_default(codes: Option<Codes>) -> Codes {
    codes.unwrap_or_else(|| Codes::from_iter([Code::Unavailable]))
}

impl Licence {
    fn allows(self, code: Code, is_transient: bool, verdict: Verdict) -> bool {
        verdict == Verdict::RetryAnyMethod
            || match self {
                Self::Nothing => false,
                Self::Idempotent => is_transient,
                Self::Configured(codes) => codes.contains(code),
            }
    }
}

/// Values by method (`shop.Orders/Get`), by service (`shop.Orders`) and for all (the empty name).
#[derive(Clone)]
pub(crate) struct ByMethod<T>(HashMap<String, T>);

impl<T> Default for ByMethod<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> ByMethod<T> {
    /// Of duplicate names, the first wins.
    pub(crate) fn insert(&mut self, name: String, value: T) {
        self.0.entry(name).or_insert(value);
    }

    /// The value with the most specific name for a request's path.
    #[inline]
    pub(crate) fn get(&self, path: &str) -> Option<&T> {
        if self.0.is_empty() {
            return None;
        }
        let name = method_name(path);
        let by_service = || self.0.get(name.split_once('/')?.0);
        self.0.get(name).or_else(by_service).or_else(|| self.0.get(""))
    }
}
