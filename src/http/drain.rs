use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Buf;
use http_body::Body;

const LIMIT: usize = 256 << 10;

/// Reads a discarded response to its end, so that its HTTP/1 connection can carry the retry.
#[expect(missing_debug_implementations, reason = "it holds a body")]
pub struct Drain<B> {
    body: Pin<Box<B>>,
    read: usize,
}

impl<B: Body> Drain<B> {
    pub(crate) fn new(body: B) -> Option<Self> {
        let is_worth_reading = !body.is_end_stream() && body.size_hint().lower() <= LIMIT as u64;
        is_worth_reading.then(|| Self { body: Box::pin(body), read: 0 })
    }
}

impl<B: Body> Future for Drain<B> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        while self.read <= LIMIT
            && let Some(Ok(frame)) = ready!(self.body.as_mut().poll_frame(cx))
        {
            // Counting an empty frame as a byte makes an endless run of them end too.
            self.read = self.read.saturating_add(frame.data_ref().map_or(0, Buf::remaining).max(1));
        }
        Poll::Ready(())
    }
}
