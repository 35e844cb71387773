use std::{
    borrow::Cow,
    fmt,
    marker::PhantomData,
    task::{Context, Poll, ready},
};

use super::{
    drain::Drain,
    error::TransportError,
    inspect::{BodyMode, Inspection, Seen, Unread},
    message::{HttpRequest, HttpResponse, SavedOf},
    outbound::{HttpOrGrpc, Outbound},
    rules::Rules,
};
use crate::{
    Protocol, RetryReport, StopReason,
    decide::judgement::{Judgement, Terms},
};

/// The HTTP protocol, for `http::Request` and `reqwest::Request`.
///
/// `M` becomes [`Inspect`](super::Inspect) once a policy reads response bodies.
#[derive(Clone)]
pub struct Http<M = Unread> {
    pub(crate) rules: Rules,
    pub(crate) outbound: Outbound,
    pub(crate) inspection: Inspection,
    pub(super) mode: PhantomData<M>,
}

impl Default for Http {
    fn default() -> Self {
        Self {
            rules: Rules::default(),
            outbound: Outbound::default(),
            inspection: Inspection::default(),
            mode: PhantomData,
        }
    }
}

impl<M, Req, Res, Err> Protocol<Req, Res, Err> for Http<M>
where
    M: BodyMode<Res>,
    Req: HttpRequest,
    Res: HttpResponse,
    Err: TransportError,
{
    type Response = M::Response;
    type Saved = SavedOf<Req>;
    type Reading = M::Reading;
    type Leftover = Drain<<M::Response as HttpResponse>::Body>;

    #[inline]
    fn save(&self, request: &mut Req) -> SavedOf<Req> {
        request.save(&self.outbound.limits)
    }

    fn commit(&self, saved: &mut SavedOf<Req>) -> Result<(), StopReason> {
        saved.commit()
    }

    fn rebuild(&self, saved: &mut SavedOf<Req>, attempt: u32) -> Req {
        Req::rebuild(saved, attempt)
    }

    #[inline]
    fn receive(&self, saved: &SavedOf<Req>, response: Res) -> Result<M::Response, M::Reading> {
        // Only a response that would be kept, to a request that could be repeated, is read whole.
        let could_retry_body =
            |status| !self.rules.retries(status) && self.rules.is_idempotent(&saved.head);
        M::receive(response, |status| self.inspection.plan(status, could_retry_body))
    }

    fn poll_read(
        &self,
        saved: &SavedOf<Req>,
        reading: &mut M::Reading,
        cx: &mut Context<'_>,
    ) -> Poll<(M::Response, Judgement)> {
        let (response, read) = ready!(M::poll_read(reading, cx));
        let judgement = self.rules.judge_response(saved, &response, read.seen());
        Poll::Ready((response, judgement))
    }

    #[inline]
    fn judge(&self, saved: &SavedOf<Req>, outcome: &Result<M::Response, Err>) -> Judgement {
        match outcome {
            Ok(response) => self.rules.judge_response(saved, response, Seen::default()),
            Err(error) => self.rules.judge_error(saved, error),
        }
    }

    fn terms<'a>(&self, saved: &'a SavedOf<Req>) -> Terms<'a> {
        saved.head.terms()
    }

    fn destination<'a>(&self, saved: &'a SavedOf<Req>) -> Cow<'a, str> {
        self.outbound.destination(&saved.head)
    }

    fn discard(response: M::Response) -> Option<Self::Leftover> {
        Drain::new(response.into_body())
    }

    fn attach(response: &mut M::Response, report: RetryReport) {
        response.extensions_mut().insert(report);
    }
}

impl<M> HttpOrGrpc for Http<M> {
    fn outbound(&mut self) -> &mut Outbound {
        &mut self.outbound
    }
}

impl<M> fmt::Debug for Http<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Http").finish_non_exhaustive()
    }
}
