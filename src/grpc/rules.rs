//! Which gRPC outcomes are retried, and for which methods.

use std::time::Duration;

use http::HeaderMap;
use tonic::Code;

use super::{code::Codes, methods::ByMethod};
use crate::{
    Cause, Hint,
    decide::judgement::{Failure, Judgement},
    http::{RequestHead, TransportError, body::Replayable, error::Fault, message::Saved},
};

#[derive(Clone)]
pub(crate) struct Rules {
    /// The methods that the user has declared safe to run twice.
    pub(super) idempotent: ByMethod<()>,
    /// The codes that those methods are retried on.
    pub(crate) codes: Codes,
    /// The codes that a service config gives each method.
    pub(crate) configured: ByMethod<Codes>,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            idempotent: ByMethod::default(),
            codes: Codes::from_iter([Code::Unavailable]),
            configured: ByMethod::default(),
        }
    }
}

impl Rules {
    #[cold]
    pub(super) fn judge_status<B: Replayable, Rest>(
        &self,
        saved: &Saved<B, Rest>,
        code: Code,
        headers: &HeaderMap,
    ) -> Judgement {
        let (codes, _) = self.codes_for(&saved.head);
        let pushback = pushback(headers);
        // A6 counts a refusal as a failure, whatever its code.
        let refused = pushback == Some(None) && !codes.is_empty();
        let safe = refused || codes.contains(code);
        if !safe && !self.codes.contains(code) {
            return Judgement::Rejection;
        }
        Judgement::Transient(Failure {
            cause: Cause::GrpcCode(code as u8),
            hint: pushback.flatten().map(Hint::Exactly),
            barrier: saved.barrier(safe, refused),
        })
    }

    #[cold]
    pub(super) fn judge_error<B: Replayable, Rest>(
        &self,
        saved: &Saved<B, Rest>,
        error: &impl TransportError,
    ) -> Judgement {
        let Some(fault) = Fault::of(error.as_error(), false) else { return Judgement::Permanent };
        let (codes, is_idempotent) = self.codes_for(&saved.head);
        let is_declared = match fault.cause {
            // The call's own deadline cuts it off first, so this was a limit on one attempt.
            Cause::Timeout => is_idempotent || codes.contains(Code::DeadlineExceeded),
            _ => codes.contains(Code::Unavailable),
        };
        let barrier = saved.barrier(is_declared || saved.is_unprocessed(fault), false);
        Judgement::Transient(Failure { cause: fault.cause, hint: None, barrier })
    }

    /// The codes that this call is retried on, and whether it is idempotent outright.
    fn codes_for(&self, head: &RequestHead) -> (Codes, bool) {
        let path = head.path();
        let marked = head.overrides().idempotent;
        match self.configured.get(path) {
            Some(&codes) if !codes.is_empty() && marked != Some(false) => (codes, false),
            _ if marked.unwrap_or_else(|| self.idempotent.get(path).is_some()) => {
                (self.codes, true)
            }
            _ => (Codes::default(), false),
        }
    }
}

/// `Some(None)` is the server's refusal: a pushback that is negative, unreadable or repeated.
fn pushback(headers: &HeaderMap) -> Option<Option<Duration>> {
    let mut values = headers.get_all("grpc-retry-pushback-ms").into_iter();
    let millis = values.next()?.to_str().ok().and_then(|text| text.parse().ok());
    Some(millis.filter(|_| values.next().is_none()).map(Duration::from_millis))
}
