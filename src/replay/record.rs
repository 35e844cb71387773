//! A streamed body, the record of what has been read from it, and its readers.
//!
//! Each reader has its own cursor. Only the latest one ever waits for the source, so no waker is
//! shared: an earlier reader has either been cut off, or reads a record that is complete.

use std::{
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker, ready},
};

use bytes::Buf;
use http_body::{Body, Frame, SizeHint};

use super::store::{Pool, Store};
use crate::lock;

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

/// The call's end of a record. Each attempt gets a [`Reader`].
pub(crate) struct Recording<B: Body> {
    record: Arc<Record<B>>,
    /// The number of the latest reader.
    latest: u32,
    /// The owners of `record` when that reader was made.
    owners: u32,
    /// What had been done to it when the inner service's `call` returned.
    on_handover: Touch,
}

impl<B: Body<Data: Clone + Send> + Unpin + 'static> Recording<B> {
    #[inline]
    pub(super) fn new(source: B, pool: &Arc<Pool>, records: bool) -> Self {
        let size = source.size_hint();
        let store = Store::new(pool, records && pool.could_hold(size.lower()));
        let record = Arc::new(Record::new(size, Some(source), store));
        Self { record, latest: 0, owners: 0, on_handover: Touch::Untouched }
    }

    #[inline]
    pub(super) fn reader(&mut self) -> Reader<B> {
        self.latest = self.latest.saturating_add(1);
        let mut is_complete = false;
        if self.latest > 1 {
            let mut tape = lock(&self.record.tape);
            (tape.latest, tape.cursor) = (self.latest, 0);
            is_complete = tape.is_at_end(0);
        }
        let reader = Reader::new(Arc::clone(&self.record), self.latest, is_complete);
        self.owners = self.count_owners();
        reader
    }

    /// A client reads a body only after `call` has returned. A layer in front of it may not wait.
    #[inline]
    pub(super) fn handed_over(&mut self) {
        self.on_handover = if self.record.polled.load(Relaxed) == self.latest {
            Touch::PolledEarly
        } else if self.count_owners() < self.owners {
            Touch::Unknown
        } else {
            Touch::Untouched
        };
    }

    pub(super) fn touch(&self) -> Touch {
        if self.on_handover != Touch::Untouched {
            self.on_handover
        } else if self.record.polled.load(Relaxed) == self.latest {
            Touch::Polled
        } else if self.record.sized.load(Relaxed) == self.latest {
            Touch::Sized
        } else if lock(&self.record.tape).store.pool().sizes_are_hidden() {
            Touch::Unknown
        } else {
            Touch::Untouched
        }
    }

    pub(super) fn obstacle(&self) -> Option<Obstacle> {
        // A source that panicked may have lost a frame.
        if self.record.tape.is_poisoned() {
            return Some(Obstacle::Failed);
        }
        lock(&self.record.tape).obstacle()
    }

    /// Pins the record for a retry, and cuts earlier readers off. One lock covers both steps, so
    /// none of them can push the record over its limit in between.
    pub(super) fn rewind(&self, can_cut_off: bool) -> Result<(), Obstacle> {
        self.obstacle().map_or(Ok(()), Err)?;
        let mut tape = lock(&self.record.tape);
        // A reader that cannot be cut off has to be given everything, or its stream stays open.
        let must_share = self.count_owners() > 1 && !can_cut_off;
        if must_share && !tape.read_ahead() {
            return Err(tape.obstacle().unwrap_or(Obstacle::InUse));
        }
        tape.pin()?;
        (tape.is_shared, tape.cursor) = (must_share, 0);
        tape.cut_off();
        Ok(())
    }

    /// Pins the record for a hedge. Two readers never wait for one source, so it has to have ended.
    pub(super) fn share(&self) -> Result<(), Obstacle> {
        self.obstacle().map_or(Ok(()), Err)?;
        let mut tape = lock(&self.record.tape);
        if !tape.read_ahead() {
            return Err(tape.obstacle().unwrap_or(Obstacle::InUse));
        }
        tape.pin()?;
        tape.is_shared = true;
        Ok(())
    }

    /// Cuts its readers off, for a body that has been opened afresh.
    pub(super) fn abandon(&self) -> Arc<Pool> {
        let mut tape = lock(&self.record.tape);
        tape.cut_off();
        Arc::clone(tape.store.pool())
    }

    #[inline]
    fn count_owners(&self) -> u32 {
        Arc::strong_count(&self.record).try_into().unwrap_or(u32::MAX)
    }
}

impl<B: Body> Recording<B> {
    pub(super) fn stop(&self) {
        lock(&self.record.tape).stop();
    }
}

impl<B: Body> Drop for Recording<B> {
    #[inline]
    fn drop(&mut self) {
        // The last attempt may go on sending long after the call has returned.
        if Arc::strong_count(&self.record) > 1 {
            self.stop();
        }
    }
}

/// One attempt's end of a record, with errors of type `E`.
#[expect(missing_debug_implementations, reason = "it holds a body")]
pub struct Reader<B: Body, E = <B as Body>::Error> {
    record: Arc<Record<B>>,
    number: u32,
    cursor: usize,
    bytes: u64,
    /// A reader that has had every frame may end cleanly even after it is cut off.
    is_complete: bool,
    cut_off: fn() -> Option<E>,
}

impl<B: Body<Data: Clone + Send> + Unpin + 'static> Reader<B> {
    #[inline]
    fn new(record: Arc<Record<B>>, number: u32, is_complete: bool) -> Self {
        Self { record, number, cursor: 0, bytes: 0, is_complete, cut_off: || None }
    }

    /// Yields `read`, then `error`, then the rest of `source`. `size` covers all of them.
    pub(crate) fn continuing(
        size: SizeHint,
        read: impl Iterator<Item = Frame<B::Data>>,
        error: Option<B::Error>,
        mut source: Option<B>,
    ) -> Self {
        source.take_if(|source| error.is_none() && source.is_end_stream());
        let mut record = Record::new(size, source, Store::holding(read));
        let tape = record.tape.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner);
        tape.error = error;
        let is_complete = tape.is_at_end(0);
        // No client will ask a response for its size first.
        record.sized = AtomicU32::new(1);
        Self::new(Arc::new(record), 1, is_complete)
    }

    /// Sets the error that ends this reader once a later attempt has taken over.
    pub(crate) fn cut_off_with<E>(self, cut_off: fn() -> Option<E>) -> Reader<B, E> {
        let Self { record, number, cursor, bytes, is_complete, cut_off: _ } = self;
        Reader { record, number, cursor, bytes, is_complete, cut_off }
    }
}

impl<B: Body<Data: Clone + Send, Error: Into<E>> + Unpin + 'static, E> Body for Reader<B, E> {
    type Data = B::Data;
    type Error = E;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<B::Data, E> {
        let Self { record, number, cursor, bytes, is_complete, cut_off } = self.get_mut();
        if *is_complete {
            return Poll::Ready(None);
        }
        let mut tape = lock(&record.tape);
        // The lock orders these stores, so an old reader cannot undo a newer one's.
        if record.polled.load(Relaxed) < *number {
            record.polled.store(*number, Relaxed);
            if record.sized.load(Relaxed) < *number {
                tape.store.pool().note_hidden_size();
            }
        }
        if *number < tape.first_wanted
            && let Some(error) = cut_off()
        {
            // A clean end would pass half a body off as a whole one.
            return Poll::Ready(Some(Err(error)));
        }
        let next = match tape.store.get(*cursor) {
            Some(frame) => Some(Ok(frame)),
            None => {
                let next = tape.poll_source(false, cx);
                tape.waker = next.is_pending().then(|| cx.waker().clone());
                ready!(next)
            }
        };
        if let Some(Ok(frame)) = &next {
            *cursor += 1;
            *bytes += frame.data_ref().map_or(0, Buf::remaining) as u64;
        }
        if *number == tape.latest {
            tape.cursor = *cursor;
            tape.update_pin();
        }
        *is_complete = !tape.has_failed && tape.is_at_end(*cursor);
        Poll::Ready(next.map(|frame| frame.map_err(Into::into)))
    }

    fn is_end_stream(&self) -> bool {
        self.is_complete
    }

    fn size_hint(&self) -> SizeHint {
        if self.record.sized.load(Relaxed) < self.number {
            self.record.sized.fetch_max(self.number, Relaxed);
        }
        let (size, mut left) = (&self.record.size, SizeHint::new());
        left.set_lower(size.lower().saturating_sub(self.bytes));
        if let Some(upper) = size.upper() {
            left.set_upper(upper.saturating_sub(self.bytes));
        }
        left
    }
}
