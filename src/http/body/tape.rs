//! A stream, and a record of what has been read from it.

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http_body::{Body, Frame, SizeHint};
use smallvec::SmallVec;

use super::{entry::Entry, limits::Lease, waiters::Waiters};

type Next<B> = Poll<Option<Result<Frame<<B as Body>::Data>, <B as Body>::Error>>>;

pub(super) struct Tape<B: Body> {
    /// `None` once it has ended.
    source: Option<B>,
    /// The source's hint from before any of it was read. A later one may not add up with the record.
    pub(super) size: SizeHint,
    waiters: Waiters,
    /// Set once the source has had to wait, which suggests that its frames come from a socket.
    is_trickling: bool,
    detach: fn(&mut Entry<B::Data>),
    /// Most bodies are one frame.
    record: SmallVec<[Entry<B::Data>; 1]>,
    /// An error that was taken from the source before the current reader's turn.
    error: Option<B::Error>,
    lease: Option<Lease>,
    is_recording: bool,
    has_stragglers: bool,
    /// The next entry for the current reader.
    cursor: usize,
    pub(super) current_reader: u32,
    /// Whether the current reader has been polled.
    pub(super) was_read: bool,
    /// Whether some frame will be gone once the current reader has had it.
    pub(super) has_gap: bool,
    pub(super) has_failed: bool,
}

impl<B: Body> Tape<B> {
    /// No further attempt will be made, so the record is kept only for those under way.
    pub(super) fn close(&mut self) {
        self.is_recording &= self.has_stragglers;
        self.free_if_spent();
    }

    fn free_if_spent(&mut self) {
        if !self.is_recording && self.cursor == self.record.len() {
            (self.record, self.cursor, self.lease) = (SmallVec::new(), 0, None);
        }
    }
}

impl<B: Body<Data: Clone> + Unpin + 'static> Tape<B> {
    /// Records `source` for as long as `lease` lasts.
    pub(super) fn new(size: SizeHint, source: Option<B>, lease: Option<Lease>) -> Self {
        Self {
            source,
            size,
            waiters: Waiters::default(),
            is_trickling: false,
            detach: Entry::detach,
            record: SmallVec::new(),
            error: None,
            is_recording: lease.is_some(),
            lease,
            has_stragglers: false,
            cursor: 0,
            current_reader: 0,
            was_read: false,
            has_gap: false,
            has_failed: false,
        }
    }

    /// Yields `read`, then `error`, then the rest of `source`.
    pub(super) fn resume(
        size: SizeHint,
        read: impl Iterator<Item = Frame<B::Data>>,
        error: Option<B::Error>,
        source: Option<B>,
    ) -> Self {
        Self {
            record: read.filter_map(|frame| Entry::of(&frame)).collect(),
            error,
            ..Self::new(size, source, None)
        }
    }
}

impl<B: Body<Data: Clone> + Unpin> Tape<B> {
    /// Starts over for a new reader, and returns the earlier ones that must be woken to notice.
    pub(super) fn rewind(&mut self) -> Waiters {
        self.current_reader = self.current_reader.wrapping_add(1);
        (self.cursor, self.was_read) = (0, false);
        mem::take(&mut self.waiters)
    }

    /// The current reader's next frame.
    pub(super) fn poll_next(&mut self, cx: &mut Context<'_>) -> Next<B> {
        self.was_read = true;
        let next = match self.record.get(self.cursor) {
            Some(entry) => Some(Ok(entry.to_frame())),
            None => match self.error.take() {
                Some(error) => Some(Err(error)),
                None => ready!(self.poll_source(cx)),
            },
        };
        self.cursor = self.record.len().min(self.cursor + 1);
        self.free_if_spent();
        Poll::Ready(next)
    }

    /// The frame at `index`, for an earlier reader that has no error to end with.
    ///
    /// It gets the rest of the body too, or else its stream would stay open and idle. Only if the
    /// record or the source fails does it fall silent, which still beats a clean early end.
    pub(super) fn poll_straggler(
        &mut self,
        index: usize,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Frame<B::Data>>> {
        self.has_stragglers = true;
        if !self.is_recording || self.has_failed {
            return Poll::Pending;
        }
        if let Some(entry) = self.record.get(index) {
            return Poll::Ready(Some(entry.to_frame()));
        }
        ready!(self.poll_source(cx)).transpose().map_or_else(
            |error| {
                self.error = Some(error);
                Poll::Pending
            },
            Poll::Ready,
        )
    }

    fn poll_source(&mut self, cx: &mut Context<'_>) -> Next<B> {
        let Some(source) = &mut self.source else { return Poll::Ready(None) };
        let next = self.waiters.poll(cx, |cx| Pin::new(source).poll_frame(cx));
        match &next {
            Poll::Pending => self.is_trickling = true,
            Poll::Ready(Some(Ok(frame))) => self.record(frame),
            Poll::Ready(Some(Err(_))) => self.has_failed = true,
            Poll::Ready(None) => self.source = None,
        }
        next
    }

    /// The frame that passes a limit is kept too, in case a straggler has read it first.
    fn record(&mut self, frame: &Frame<B::Data>) {
        if self.is_recording
            && let (Some(mut entry), Some(lease)) = (Entry::of(frame), &mut self.lease)
        {
            if self.is_trickling {
                (self.detach)(&mut entry);
            }
            self.is_recording = lease.grow(entry.cost());
            self.record.push(entry);
        }
        self.has_gap |= !self.is_recording;
    }

    pub(super) fn is_end_stream(&self) -> bool {
        self.cursor == self.record.len()
            && self.error.is_none()
            && !self.has_failed
            && self.source.as_ref().is_none_or(B::is_end_stream)
    }
}
