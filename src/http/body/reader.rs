//! The two ends of a [`Tape`]: the call holds the recording, and each attempt gets a reader.

use std::{
    any::Any,
    io,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use http_body::{Body, Frame, SizeHint};
use tower::BoxError;

use super::{limits::Lease, tape::Tape};
use crate::{StopReason, lock};

pub(super) struct Recording<B: Body> {
    tape: Arc<Mutex<Tape<B>>>,
    next_reader: Start,
}

/// Where a reader stands before its first frame. Noting it in advance saves a lock.
#[derive(Clone, Copy)]
struct Start {
    id: u32,
    is_complete: bool,
}

impl Start {
    fn of<B: Body<Data: Clone> + Unpin>(tape: &Tape<B>) -> Self {
        Self { id: tape.current_reader, is_complete: tape.is_end_stream() }
    }
}

impl<B: Body<Data: Clone> + Unpin> Recording<B> {
    #[inline]
    pub(super) fn new(source: B, lease: Option<Lease>) -> Self {
        let tape = Tape::new(Some(source), lease);
        Self { next_reader: Start::of(&tape), tape: Arc::new(Mutex::new(tape)) }
    }

    #[inline]
    pub(super) fn reader(&self) -> Reader<B> {
        Reader::new(self.next_reader, Arc::clone(&self.tape))
    }

    pub(super) fn was_read(&self) -> bool {
        lock(&self.tape).was_read
    }

    /// Why the body cannot be sent again. `can_reopen` makes up for an incomplete record.
    pub(super) fn obstacle(&self, can_reopen: bool) -> Option<StopReason> {
        self.obstacle_in(&lock(&self.tape), can_reopen)
    }

    /// Cuts the current reader off, unless there is an obstacle. One lock covers both steps, so
    /// that reader cannot push the record over its limit in between.
    pub(super) fn rewind(&mut self, can_reopen: bool) -> Result<(), StopReason> {
        let mut tape = lock(&self.tape);
        self.obstacle_in(&tape, can_reopen).map_or(Ok(()), Err)?;
        let waker = tape.rewind();
        self.next_reader = Start::of(&tape);
        drop(tape);
        if let Some(waker) = waker {
            waker.wake();
        }
        Ok(())
    }

    fn obstacle_in(&self, tape: &Tape<B>, can_reopen: bool) -> Option<StopReason> {
        // A source that panicked may have lost a frame.
        if tape.has_failed || self.tape.is_poisoned() {
            return Some(StopReason::BodyFailed);
        }
        (tape.has_gap && !can_reopen).then_some(StopReason::BodyTooLarge)
    }
}

impl<B: Body> Drop for Recording<B> {
    fn drop(&mut self) {
        // The last attempt may go on sending long after the call has returned.
        if Arc::strong_count(&self.tape) > 1 {
            lock(&self.tape).stop_recording();
        }
    }
}

/// One attempt's view of a recorded body, with errors of type `E`.
#[expect(missing_debug_implementations, reason = "it holds a body")]
pub struct Reader<B: Body, E = <B as Body>::Error> {
    /// `None` once a later attempt has taken over.
    tape: Option<Arc<Mutex<Tape<B>>>>,
    id: u32,
    /// A reader that has had every frame may end cleanly even after it is cut off.
    is_complete: bool,
    cut_off: fn() -> Option<E>,
}

impl<B: Body<Data: Clone> + Unpin> Reader<B> {
    fn new(Start { id, is_complete }: Start, tape: Arc<Mutex<Tape<B>>>) -> Self {
        Self { tape: Some(tape), id, is_complete, cut_off: || None }
    }

    /// Yields `read`, then `error`, then the rest of `source`.
    pub(crate) fn resume(
        read: impl Iterator<Item = Frame<B::Data>>,
        error: Option<B::Error>,
        source: Option<B>,
    ) -> Self {
        let tape = Tape::resume(read, error, source);
        Self::new(Start::of(&tape), Arc::new(Mutex::new(tape)))
    }

    /// Sets the error that ends this reader once a later attempt has taken over.
    pub(crate) fn cut_off_with<E>(self, cut_off: fn() -> Option<E>) -> Reader<B, E> {
        Reader { tape: self.tape, id: self.id, is_complete: self.is_complete, cut_off }
    }
}

impl<B: Body<Data: Clone, Error: Into<E>> + Unpin, E> Body for Reader<B, E> {
    type Data = B::Data;
    type Error = E;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, E>>> {
        let this = self.get_mut();
        if let Some(mut tape) =
            this.tape.as_deref().map(lock).filter(|tape| tape.current_reader == this.id)
        {
            let next = ready!(tape.poll_next(cx));
            this.is_complete = !tape.has_failed && tape.is_end_stream();
            return Poll::Ready(next.map(|frame| frame.map_err(Into::into)));
        }
        this.tape = None;
        if this.is_complete {
            return Poll::Ready(None);
        }
        // A clean end would pass half a body off as a whole one. Where no `E` can be made, the body
        // falls silent instead, until its connection closes.
        (this.cut_off)().map_or(Poll::Pending, |error| Poll::Ready(Some(Err(error))))
    }

    fn is_end_stream(&self) -> bool {
        self.is_complete
    }

    fn size_hint(&self) -> SizeHint {
        let tape = self.tape.as_deref().map(lock).filter(|tape| tape.current_reader == self.id);
        tape.map_or_else(SizeHint::new, |tape| tape.size_hint())
    }
}

/// The error for a reader that has been cut off.
pub(crate) fn superseded() -> io::Error {
    io::Error::other("a retry has taken over this request body")
}

/// That error as an `E`, if `E` is a type that can hold it.
pub(crate) fn superseded_as<E: 'static>() -> Option<E> {
    let mut error = None;
    let slot: &mut dyn Any = &mut error;
    if let Some(slot) = slot.downcast_mut::<Option<BoxError>>() {
        *slot = Some(superseded().into());
    } else if let Some(slot) = slot.downcast_mut::<Option<io::Error>>() {
        *slot = Some(superseded());
    }
    error
}
