//! A response whose headers have arrived: its deadline still runs, and its status is yet to come.

use std::{
    collections::VecDeque,
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body as _, Frame};
use tonic::{Code, Status, body::Body};

use super::{
    code::{self, Codes},
    metadata,
};
use crate::{
    clock::{Instant, Timer},
    decide::budget::{Budget, Signal},
};

/// The most that is taken to have arrived in time. It is above hyper's largest flow-control window.
const MOST_ARRIVED: usize = 32 << 20;
const FRAME_OVERHEAD: usize = 64;

type Item = Result<Frame<Bytes>, Status>;

/// Where the status in the trailers is counted.
pub(super) struct Ledger {
    pub(super) budget: Arc<dyn Budget>,
    pub(super) destination: Box<str>,
    pub(super) attempt: u32,
    pub(super) failures: Codes,
}

pub(super) struct Messages {
    body: Body,
    deadline: Option<(Instant, Timer)>,
    /// What had arrived when the deadline was found to have passed.
    arrived: VecDeque<Item>,
    ledger: Option<Ledger>,
}

impl Messages {
    pub(super) fn new(
        body: Body,
        deadline: Option<(Instant, Timer)>,
        ledger: Option<Ledger>,
    ) -> Self {
        Self { body, deadline, arrived: VecDeque::new(), ledger }
    }

    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Option<Item>> {
        if let Some((at, timer)) = &mut self.deadline {
            if Instant::now() < *at {
                if let Poll::Ready(item) = Pin::new(&mut self.body).poll_frame(cx) {
                    return Poll::Ready(item);
                }
                ready!(timer.poll_until(*at, cx));
            }
            self.cut_off(cx);
        }
        match self.arrived.pop_front() {
            Some(item) => Poll::Ready(Some(item)),
            None => Pin::new(&mut self.body).poll_frame(cx),
        }
    }

    /// Takes what has arrived, so that a slow reader loses none of it, and cancels the stream.
    fn cut_off(&mut self, cx: &mut Context<'_>) {
        let mut body = mem::take(&mut self.body);
        let mut size = 0;
        self.deadline = None;
        while size < MOST_ARRIVED
            && let Poll::Ready(item) = Pin::new(&mut body).poll_frame(cx)
        {
            let data =
                item.as_ref().and_then(|item| item.as_ref().ok()?.data_ref().map(Bytes::len));
            self.arrived.extend(item);
            let Some(len) = data else { return };
            size += len + FRAME_OVERHEAD;
        }
        self.arrived.push_back(Err(metadata::deadline_exceeded()));
    }

    fn count(&mut self, item: &Item) {
        let (code, is_refusal) = match item.as_ref().map(Frame::trailers_ref) {
            Ok(None) => return,
            Ok(Some(trailers)) => (
                code::in_metadata(trailers).unwrap_or(Code::Unknown),
                metadata::pushback(trailers) == Some(None),
            ),
            Err(status) => (status.code(), false),
        };
        let Some(Ledger { budget, destination, attempt, failures }) = self.ledger.take() else {
            return;
        };
        let signal = match code {
            Code::Ok => Signal::Success,
            _ if failures.contains(code) || is_refusal => Signal::Failure,
            _ => Signal::Rejection,
        };
        budget.record(&destination, attempt, signal);
    }
}

impl http_body::Body for Messages {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Item>> {
        let item = ready!(self.poll_item(cx));
        if let Some(item) = &item {
            self.count(item);
        }
        Poll::Ready(item)
    }

    fn is_end_stream(&self) -> bool {
        self.arrived.is_empty() && self.body.is_end_stream()
    }
}
