use std::{
    borrow::Cow,
    convert::Infallible,
    fmt,
    future::Ready,
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response, Version};
use tokio::time::Instant;
use tonic::{Code, Status};

use super::{
    code,
    methods::ByMethod,
    rules::Rules,
    timeout::{self, GRPC_TIMEOUT},
};
use crate::{
    Protocol, RetryReport, StopReason,
    decide::judgement::{Judgement, Terms},
    drive::{protocol::Cutoff, timer::Alarm},
    http::{
        TransportError,
        body::Replayable,
        message::{HttpRequest, Saved},
        outbound::{HttpOrGrpc, Outbound},
    },
};

/// The gRPC protocol, for a tonic channel.
#[derive(Clone, Default)]
pub struct Grpc {
    pub(crate) rules: Rules,
    /// Empty unless some method has a timeout, so that most calls look nothing up.
    pub(crate) timeouts: ByMethod<Option<Duration>>,
    pub(crate) outbound: Outbound,
}

#[expect(missing_debug_implementations, reason = "it holds headers and a body")]
pub struct SavedCall<B: Replayable> {
    request: Saved<B, Version>,
    deadline: Option<Instant>,
    alarm: Alarm,
}

impl<B, R, Err> Protocol<Request<B>, Response<R>, Err> for Grpc
where
    B: Replayable,
    R: Default,
    Err: TransportError,
{
    type Response = Response<R>;
    type Saved = SavedCall<B>;
    type Reading = Infallible;
    type Leftover = Ready<()>;

    #[inline]
    fn save(&self, request: &mut Request<B>) -> SavedCall<B> {
        let mut limit = request.headers().get(GRPC_TIMEOUT).and_then(timeout::parse);
        if let Some(&Some(configured)) = self.timeouts.get(request.uri().path())
            && limit.is_none_or(|asked| configured < asked)
        {
            limit = Some(configured);
            let _ = request.headers_mut().try_insert(GRPC_TIMEOUT, timeout::format(configured));
        }
        SavedCall {
            deadline: limit.and_then(|limit| Instant::now().checked_add(limit)),
            request: request.save(&self.outbound.limits),
            alarm: Alarm::default(),
        }
    }

    fn commit(&self, saved: &mut SavedCall<B>) -> Result<(), StopReason> {
        saved.request.commit()
    }

    fn rebuild(&self, saved: &mut SavedCall<B>, attempt: u32) -> Request<B> {
        let mut request = Request::rebuild(&mut saved.request, attempt);
        // These fail only when the map is full, and then the request is better sent as it was.
        let _ =
            request.headers_mut().try_insert("grpc-previous-rpc-attempts", (attempt - 1).into());
        if let Some(deadline) = saved.deadline {
            let _ = request
                .headers_mut()
                .try_insert(GRPC_TIMEOUT, timeout::format(deadline - Instant::now()));
        }
        request
    }

    #[inline]
    fn receive(&self, _: &SavedCall<B>, response: Response<R>) -> Result<Response<R>, Infallible> {
        Ok(response)
    }

    fn poll_read(
        &self,
        _: &SavedCall<B>,
        reading: &mut Infallible,
        _: &mut Context<'_>,
    ) -> Poll<(Response<R>, Judgement)> {
        match *reading {}
    }

    #[inline]
    fn judge(&self, saved: &SavedCall<B>, outcome: &Result<Response<R>, Err>) -> Judgement {
        match outcome {
            Ok(response) => match code::of(response) {
                Code::Ok => Judgement::Success,
                code => self.rules.judge_status(&saved.request, code, response.headers()),
            },
            Err(error) => self.rules.judge_error(&saved.request, error),
        }
    }

    fn terms<'a>(&self, saved: &'a SavedCall<B>) -> Terms<'a> {
        saved.request.head.terms().ending_by(saved.deadline)
    }

    fn destination<'a>(&self, saved: &'a SavedCall<B>) -> Cow<'a, str> {
        self.outbound.destination(&saved.request.head)
    }

    fn attach(response: &mut Response<R>, report: RetryReport) {
        response.extensions_mut().insert(report);
    }

    #[inline]
    fn cutoff(saved: &mut SavedCall<B>) -> Option<Cutoff<'_, Response<R>>> {
        // Nobody else can make the channel's error type, so the deadline comes as a response.
        let answer = || Status::deadline_exceeded("the call's deadline passed").into_http();
        Some(Cutoff { at: saved.deadline?, alarm: &mut saved.alarm, answer })
    }
}

impl HttpOrGrpc for Grpc {
    fn outbound(&mut self) -> &mut Outbound {
        &mut self.outbound
    }
}

impl fmt::Debug for Grpc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grpc").finish_non_exhaustive()
    }
}
