//! A streamed body, the record of what has been read from it, and its readers.
//!
//! Each reader has its own cursor. Only the latest one ever waits for the source, so no waker is
//! shared: an earlier reader has either been cut off, or reads a record that is complete.

pub(crate) mod reader;
pub(super) mod recording;

use std::{
    pin::Pin,
    sync::{Mutex, atomic::AtomicU32},
    task::{Context, Poll, Waker},
};

use http_body::{Body, Frame, SizeHint};

use super::store::Store;

type Polled<D, E> = Poll<Option<Result<Frame<D>, E>>>;

/// Why a body cannot be sent again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    TooLarge,
    Failed,
    /// An attempt is still reading it, and its type has no error to end that attempt with.
    InUse,
}

/// What has been done to one attempt's body. It tells how far the client got with the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Touch {
    /// The body cannot be watched, or something in front of the client has had it.
    Unknown,
    Untouched,
    /// Its size was asked for.
    Sized,
    Polled,
    /// It was polled, perhaps by something in front of the client.
    PolledEarly,
}

struct Record<B: Body> {
    /// The source's hint from before any of it was read. A later one may not add up with the record.
    size: SizeHint,
    /// The latest reader that was asked for its size, and the latest that was polled.
    sized: AtomicU32,
    polled: AtomicU32,
    tape: Mutex<Tape<B>>,
}

struct Tape<B: Body> {
    /// `None` once it has ended.
    source: Option<B>,
    store: Store<B::Data>,
    /// An error that was taken from the source ahead of the latest reader.
    error: Option<B::Error>,
    has_failed: bool,
    /// The latest reader's number, its cursor, and its waker while it waits for the source.
    latest: u32,
    cursor: usize,
    waker: Option<Waker>,
    /// Readers below this number are cut off, if they can be.
    first_wanted: u32,
    /// Whether an earlier reader may still need the record.
    is_shared: bool,
}

impl<B: Body> Record<B> {
    #[inline]
    fn new(size: SizeHint, source: Option<B>, store: Store<B::Data>) -> Self {
        let tape = Tape {
            source,
            store,
            error: None,
            has_failed: false,
            latest: 1,
            cursor: 0,
            waker: None,
            first_wanted: 0,
            is_shared: false,
        };
        Self { size, sized: AtomicU32::new(0), polled: AtomicU32::new(0), tape: Mutex::new(tape) }
    }
}

impl<B: Body> Tape<B> {
    /// Tells the store whether any reader is behind, after every change to a cursor.
    #[inline]
    fn update_pin(&mut self) {
        self.store.set_pinned(self.is_shared || self.cursor < self.store.len());
    }

    fn stop(&mut self) {
        self.store.stop();
        self.update_pin();
    }

    fn is_at_end(&self, cursor: usize) -> bool {
        cursor == self.store.len() && self.source.is_none() && self.error.is_none()
    }

    /// Cuts every reader off, and wakes the one that waits so that it notices.
    fn cut_off(&mut self) {
        self.first_wanted = self.latest.saturating_add(1);
        self.wake();
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

impl<B: Body<Data: Clone + Send> + Unpin + 'static> Tape<B> {
    /// The frame at `cursor`. With `keep`, it is stored even if the store has stopped recording.
    #[inline]
    fn poll_source(&mut self, keep: bool, cx: &mut Context<'_>) -> Polled<B::Data, B::Error> {
        if let Some(error) = self.error.take() {
            return Poll::Ready(Some(Err(error)));
        }
        let Some(source) = &mut self.source else { return Poll::Ready(None) };
        let next = Pin::new(&mut *source).poll_frame(cx);
        match &next {
            Poll::Pending => self.store.expect_a_trickle(),
            Poll::Ready(Some(Ok(frame))) => {
                self.store.push(frame, keep);
                self.source.take_if(|source| source.is_end_stream());
            }
            Poll::Ready(Some(Err(_))) => self.has_failed = true,
            Poll::Ready(None) => self.source = None,
        }
        next
    }

    /// Records whatever the source has ready, ahead of the latest reader. Says if that was all.
    fn read_ahead(&mut self) -> bool {
        self.store.set_pinned(true);
        let mut cx = Context::from_waker(Waker::noop());
        while self.source.is_some() && !self.has_failed && self.store.is_recording() {
            match self.poll_source(true, &mut cx) {
                Poll::Pending => break,
                Poll::Ready(Some(Err(error))) => self.error = Some(error),
                Poll::Ready(_) => {}
            }
        }
        self.update_pin();
        // The source has forgotten that reader's waker, so the reader has to ask again.
        self.wake();
        self.source.is_none()
    }

    /// Pins the record for one more reader.
    fn pin(&mut self) -> Result<(), Obstacle> {
        self.store.set_pinned(true);
        let obstacle = self.obstacle();
        if obstacle.is_some() {
            self.update_pin();
        }
        obstacle.map_or(Ok(()), Err)
    }

    fn obstacle(&self) -> Option<Obstacle> {
        if self.has_failed {
            return Some(Obstacle::Failed);
        }
        (!self.store.is_whole()).then_some(Obstacle::TooLarge)
    }
}
