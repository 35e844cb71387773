//! Reads the start of a body, and puts it back.

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use crate::{
    clock::{self, Instant, Timer},
    replay::{
        body::{Replayable, Storage},
        record::reader::Reader,
    },
};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    pub(crate) bytes: usize,
    pub(crate) time: Duration,
}

/// Reads a body until it ends or a bound is reached.
pub(super) struct Peek<B: Body> {
    body: B,
    original: Original<B>,
    size: SizeHint,
    /// What is left of the bounds' bytes.
    bounds: Bounds,
    /// Set when the body first has to wait.
    until: Option<Instant>,
    timer: Timer,
    /// A body of one frame is never copied. Later frames are joined to it, so that many small ones
    /// take no more memory than their bytes.
    first: Bytes,
    joined: Vec<u8>,
    pub(super) has_failed: bool,
}

enum Original<B: Body> {
    /// The original, of which `body` is a copy.
    Memory(B),
    Stream(fn(Reader<B>) -> B),
}

/// Why reading stopped.
enum End<E> {
    /// The body has more to give, starting with this frame.
    More(Option<Frame<Bytes>>),
    Finished,
    Failed(E),
}

impl<B: Replayable<Data = Bytes>> Peek<B> {
    pub(super) fn new(mut body: B, bounds: Bounds) -> Self {
        let size = body.size_hint();
        let (body, original) = match body.storage() {
            Storage::Memory(copy) => (copy(&mut body), Original::Memory(body)),
            Storage::Stream(wrap) => (body, Original::Stream(wrap)),
            Storage::Single => (B::default(), Original::Memory(body)),
        };
        Self {
            body,
            original,
            size,
            bounds,
            until: None,
            timer: Timer::default(),
            first: Bytes::new(),
            joined: Vec::new(),
            has_failed: false,
        }
    }

    /// Gives a body that yields everything from the first byte on. It also stops once the body has
    /// to wait and what has come `is_enough`.
    pub(super) fn poll(
        &mut self,
        is_enough: impl FnOnce(&[u8]) -> bool,
        cx: &mut Context<'_>,
    ) -> Poll<B> {
        let left = self.bounds.bytes;
        let end = match self.poll_frames(cx) {
            Poll::Ready(end) => end,
            Poll::Pending if self.bounds.bytes < left && is_enough(self.bytes()) => End::More(None),
            Poll::Pending => {
                let time = self.bounds.time;
                let until = *self.until.get_or_insert_with(|| clock::after(Instant::now(), time));
                ready!(self.timer.poll_until(until, cx));
                End::More(None)
            }
        };
        if !self.joined.is_empty() {
            self.first = mem::take(&mut self.joined).into();
        }
        self.has_failed = matches!(end, End::Failed(_));
        Poll::Ready(match &mut self.original {
            Original::Memory(original) => mem::take(original),
            Original::Stream(wrap) => {
                let source = mem::take(&mut self.body);
                let read =
                    (!self.first.is_empty()).then(|| Frame::data(self.first.clone())).into_iter();
                let (next, error, source) = match end {
                    End::More(next) => (next, None, Some(source)),
                    End::Finished => (None, None, None),
                    End::Failed(error) => (None, Some(error), Some(source)),
                };
                wrap(Reader::continuing(self.size, read.chain(next), error, source))
            }
        })
    }

    /// What has been read.
    pub(super) fn bytes(&self) -> &[u8] {
        if self.joined.is_empty() { &self.first } else { &self.joined }
    }

    fn poll_frames(&mut self, cx: &mut Context<'_>) -> Poll<End<B::Error>> {
        while self.bounds.bytes > 0 {
            let mut data = match ready!(Pin::new(&mut self.body).poll_frame(cx))
                .map(|frame| frame.map(Frame::into_data))
            {
                None => return Poll::Ready(End::Finished),
                Some(Err(error)) => return Poll::Ready(End::Failed(error)),
                Some(Ok(Err(trailers))) => return Poll::Ready(End::More(Some(trailers))),
                Some(Ok(Ok(data))) => data,
            };
            let excess = data.split_off(data.len().min(self.bounds.bytes));
            // Counting an empty frame as a byte makes an endless run of them end too.
            self.bounds.bytes -= data.len().max(1);
            self.append(data);
            if !excess.is_empty() {
                return Poll::Ready(End::More(Some(Frame::data(excess))));
            }
        }
        Poll::Ready(End::More(None))
    }

    fn append(&mut self, data: Bytes) {
        if self.first.is_empty() && self.joined.is_empty() {
            self.first = data;
        } else {
            // `Vec` would double its capacity, even past the bound.
            let needed = self.first.len() + data.len();
            if needed > self.joined.capacity() - self.joined.len() {
                self.joined.reserve_exact(needed + self.joined.len().min(self.bounds.bytes));
            }
            self.joined.extend_from_slice(&mem::take(&mut self.first));
            self.joined.extend_from_slice(&data);
        }
    }
}
