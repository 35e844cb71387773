use std::{
    pin::Pin,
    sync::{
        Arc, PoisonError,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use bytes::Buf;
use http_body::{Body, Frame, SizeHint};

use super::{Polled, Record};
use crate::{lock, replay::store::Store};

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
    pub(super) fn new(record: Arc<Record<B>>, number: u32, is_complete: bool) -> Self {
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
        let tape = record.tape.get_mut().unwrap_or_else(PoisonError::into_inner);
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
        let size = &self.record.size;
        let mut left = SizeHint::new();
        left.set_lower(size.lower().saturating_sub(self.bytes));
        if let Some(upper) = size.upper() {
            left.set_upper(upper.saturating_sub(self.bytes));
        }
        left
    }
}
