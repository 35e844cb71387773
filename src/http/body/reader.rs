use std::{
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use bytes::Buf;
use http_body::{Body, Frame, SizeHint};

use super::tape::Tape;
use crate::lock;

/// One attempt's end of a [`Tape`], with errors of type `E`.
#[expect(missing_debug_implementations, reason = "it holds a body")]
pub struct Reader<B: Body, E = <B as Body>::Error> {
    tape: Arc<Mutex<Tape<B>>>,
    progress: Progress,
    cut_off: fn() -> Option<E>,
}

#[derive(Clone, Copy)]
pub(super) struct Progress {
    id: u32,
    frames: usize,
    bytes: u64,
    /// A reader that has had every frame may end cleanly even after it is cut off.
    is_complete: bool,
}

impl Progress {
    pub(super) fn at_start_of<B: Body<Data: Clone> + Unpin>(tape: &Tape<B>) -> Self {
        Self { id: tape.current_reader, frames: 0, bytes: 0, is_complete: tape.is_end_stream() }
    }
}

impl<B: Body<Data: Clone> + Unpin + 'static> Reader<B> {
    pub(super) fn new(progress: Progress, tape: Arc<Mutex<Tape<B>>>) -> Self {
        Self { tape, progress, cut_off: || None }
    }

    /// Yields `read`, then `error`, then the rest of `source`. `size` covers all of them.
    pub(crate) fn resume(
        size: SizeHint,
        read: impl Iterator<Item = Frame<B::Data>>,
        error: Option<B::Error>,
        source: Option<B>,
    ) -> Self {
        let tape = Tape::resume(size, read, error, source);
        Self::new(Progress::at_start_of(&tape), Arc::new(Mutex::new(tape)))
    }

    /// Sets the error that ends this reader once a later attempt has taken over.
    pub(crate) fn cut_off_with<E>(self, cut_off: fn() -> Option<E>) -> Reader<B, E> {
        Reader { tape: self.tape, progress: self.progress, cut_off }
    }
}

impl<B: Body<Data: Clone, Error: Into<E>> + Unpin, E> Body for Reader<B, E> {
    type Data = B::Data;
    type Error = E;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, E>>> {
        let Self { tape, progress, cut_off } = self.get_mut();
        let mut tape = lock(tape);
        let next = if progress.id == tape.current_reader {
            let next = ready!(tape.poll_next(cx));
            progress.is_complete = tape.is_end_stream();
            next.map(|frame| frame.map_err(Into::into))
        } else if progress.is_complete {
            None
        } else if let Some(error) = cut_off() {
            // A clean end would pass half a body off as a whole one.
            Some(Err(error))
        } else {
            ready!(tape.poll_straggler(progress.frames, cx)).map(Ok)
        };
        if let Some(Ok(frame)) = &next {
            progress.frames += 1;
            progress.bytes += frame.data_ref().map_or(0, Buf::remaining) as u64;
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.progress.is_complete
    }

    fn size_hint(&self) -> SizeHint {
        let (size, mut left) = (&lock(&self.tape).size, SizeHint::new());
        left.set_lower(size.lower().saturating_sub(self.progress.bytes));
        if let Some(upper) = size.upper() {
            left.set_upper(upper.saturating_sub(self.progress.bytes));
        }
        left
    }
}
