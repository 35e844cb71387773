//! A stream, and a record of what has been read from it.

use std::{
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use bytes::Buf;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use smallvec::SmallVec;

use super::limits::Lease;

/// What a frame costs beyond its bytes, so that many tiny ones cannot outgrow the limits.
const FRAME_OVERHEAD: usize = 64;

pub(super) type Next<B> = Poll<Option<Result<Frame<<B as Body>::Data>, <B as Body>::Error>>>;

pub(super) struct Tape<B: Body> {
    /// `None` once it has ended.
    source: Option<B>,
    /// Most bodies are one frame.
    record: SmallVec<[Entry<B::Data>; 1]>,
    /// An error that was taken from the source before its turn.
    error: Option<B::Error>,
    /// The next entry for the current reader. No other reader gets any.
    cursor: usize,
    lease: Option<Lease>,
    is_recording: bool,
    /// Wakes the current reader, if it waits for the source.
    waker: Option<Waker>,
    pub(super) current_reader: u32,
    /// Whether the current reader has been polled.
    pub(super) was_read: bool,
    /// Whether a frame went by unrecorded.
    pub(super) has_gap: bool,
    pub(super) has_failed: bool,
}

enum Entry<D> {
    Data(D),
    Trailers(Box<HeaderMap>),
}

impl<B: Body> Tape<B> {
    /// Frees the record as soon as the current reader is past it.
    pub(super) fn stop_recording(&mut self) {
        self.is_recording = false;
        if self.cursor == self.record.len() {
            (self.record, self.cursor, self.lease) = (SmallVec::new(), 0, None);
        }
    }
}

impl<B: Body<Data: Clone> + Unpin> Tape<B> {
    /// Records `source` for as long as `lease` lasts.
    pub(super) fn new(source: Option<B>, lease: Option<Lease>) -> Self {
        Self {
            source,
            record: SmallVec::new(),
            error: None,
            cursor: 0,
            is_recording: lease.is_some(),
            lease,
            waker: None,
            current_reader: 0,
            was_read: false,
            has_gap: false,
            has_failed: false,
        }
    }

    /// Yields `read`, then `error`, then the rest of `source`.
    pub(super) fn resume(
        read: impl Iterator<Item = Frame<B::Data>>,
        error: Option<B::Error>,
        source: Option<B>,
    ) -> Self {
        Self {
            record: read.filter_map(|frame| Entry::of(&frame)).collect(),
            error,
            ..Self::new(source, None)
        }
    }

    /// Starts over for a new reader, and returns the waker of the one that is cut off.
    pub(super) fn rewind(&mut self) -> Option<Waker> {
        self.current_reader = self.current_reader.wrapping_add(1);
        (self.cursor, self.was_read) = (0, false);
        self.waker.take()
    }

    pub(super) fn poll_next(&mut self, cx: &mut Context<'_>) -> Next<B> {
        self.was_read = true;
        if let Some(frame) = self.record.get(self.cursor).map(Entry::to_frame) {
            self.cursor += 1;
            if !self.is_recording {
                self.stop_recording();
            }
            return Poll::Ready(Some(Ok(frame)));
        }
        let next = ready!(self.poll_source(cx));
        match &next {
            Some(Ok(frame)) => self.record(frame),
            Some(Err(_)) => self.has_failed = true,
            None => self.source = None,
        }
        Poll::Ready(next)
    }

    fn poll_source(&mut self, cx: &mut Context<'_>) -> Next<B> {
        if let Some(error) = self.error.take() {
            return Poll::Ready(Some(Err(error)));
        }
        let Some(source) = &mut self.source else { return Poll::Ready(None) };
        let next = Pin::new(source).poll_frame(cx);
        if next.is_pending() {
            self.waker = Some(cx.waker().clone());
        }
        next
    }

    fn record(&mut self, frame: &Frame<B::Data>) {
        if self.is_recording
            && let (Some(entry), Some(lease)) = (Entry::of(frame), &mut self.lease)
            && lease.grow(entry.cost())
        {
            self.record.push(entry);
            self.cursor += 1;
        } else {
            self.has_gap = true;
            self.stop_recording();
        }
    }

    pub(super) fn is_end_stream(&self) -> bool {
        self.cursor == self.record.len()
            && self.error.is_none()
            && self.source.as_ref().is_none_or(B::is_end_stream)
    }

    pub(super) fn size_hint(&self) -> SizeHint {
        let recorded = self.record[self.cursor..].iter().map(|entry| entry.data_len() as u64).sum();
        let rest = self.source.as_ref().map_or(SizeHint::with_exact(0), B::size_hint);
        let mut hint = SizeHint::new();
        hint.set_lower(rest.lower().saturating_add(recorded));
        if let Some(upper) = rest.upper().and_then(|upper| upper.checked_add(recorded)) {
            hint.set_upper(upper);
        }
        hint
    }
}

impl<D: Buf + Clone> Entry<D> {
    fn of(frame: &Frame<D>) -> Option<Self> {
        let trailers =
            || frame.trailers_ref().map(|trailers| Self::Trailers(Box::new(trailers.clone())));
        frame.data_ref().cloned().map(Self::Data).or_else(trailers)
    }

    fn to_frame(&self) -> Frame<D> {
        match self {
            Self::Data(data) => Frame::data(data.clone()),
            Self::Trailers(trailers) => Frame::trailers(HeaderMap::clone(trailers)),
        }
    }

    fn data_len(&self) -> usize {
        if let Self::Data(data) = self { data.remaining() } else { 0 }
    }

    fn cost(&self) -> usize {
        FRAME_OVERHEAD.saturating_add(match self {
            Self::Data(data) => data.remaining(),
            Self::Trailers(trailers) => trailers
                .iter()
                .map(|(name, value)| FRAME_OVERHEAD + name.as_str().len() + value.len())
                .sum(),
        })
    }
}
