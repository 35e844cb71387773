//! The kinds of request body, and how each is kept.

use std::{mem, sync::Arc};

use http_body::Body;

use super::{
    head::RequestHead,
    record::{Obstacle, Touch, reader::Reader, recording::Recording},
    reopen::Reopen,
    store::Pool,
};

/// A body type of which the layer can make another value with the same bytes.
///
/// When a method call fails to resolve, the compiler shows the trait's name and none of its notes.
#[diagnostic::on_unimplemented(
    message = "tower-again cannot send a request body of type `{Self}` again",
    note = "wrap it: `request.map(tower_again::http::ReplayBody::new)`",
    note = "for the body of axum, tonic or reqwest, turn on tower-again's feature of that name"
)]
pub trait WrapInReplayBodyOrEnableItsFeature:
    Body<Data: Clone + Send> + Default + Unpin + 'static
{
    fn storage(&self) -> Storage<Self>;

    /// Whether a [`Reader`] of this type has an error to end with when a retry takes over.
    fn can_be_cut_off() -> bool {
        true
    }
}

pub(crate) use WrapInReplayBodyOrEnableItsFeature as Replayable;

#[derive(Debug)]
pub enum Storage<B: Body> {
    /// The bytes are all there, and this copies the body.
    Memory(fn(&mut B) -> B),
    /// The bytes have to be recorded, and this gives their reader the body's type.
    Stream(fn(Reader<B>) -> B),
    /// It can be neither copied nor recorded.
    Single,
}

impl<B: Body + Default> Storage<B> {
    /// For a type that does not show what it holds. Only an empty one needs no recording.
    #[inline]
    pub(crate) fn opaque(body: &B, wrap: fn(Reader<B>) -> B) -> Self {
        if body.is_end_stream() { Self::Memory(|_| B::default()) } else { Self::Stream(wrap) }
    }
}

/// A request body, from which each attempt gets its own.
pub(crate) enum Kept<B: Replayable> {
    Memory(B, fn(&mut B) -> B),
    Stream(Recording<B>, fn(Reader<B>) -> B),
    Single(B),
}

impl<B: Replayable> Kept<B> {
    #[inline(always)]
    pub(crate) fn new(
        body: B,
        head: &RequestHead,
        pool: &Arc<Pool>,
        may_resend: impl FnOnce(&RequestHead) -> bool,
    ) -> Self {
        match body.storage() {
            Storage::Memory(copy) => Self::Memory(body, copy),
            Storage::Single => Self::Single(body),
            Storage::Stream(wrap) => {
                let records = may_resend(head) && head.extensions().get::<Reopen<B>>().is_none();
                Self::Stream(Recording::new(body, pool, records), wrap)
            }
        }
    }

    /// The body for the next attempt.
    #[inline(always)]
    pub(crate) fn open(&mut self) -> B {
        match self {
            Self::Memory(body, copy) => copy(body),
            Self::Stream(recording, wrap) => wrap(recording.reader()),
            Self::Single(body) => mem::take(body),
        }
    }

    /// What has been done to the latest attempt's body.
    pub(crate) fn touch(&self) -> Touch {
        self.recording().map_or(Touch::Unknown, Recording::touch)
    }

    pub(crate) fn obstacle(&self, head: &RequestHead) -> Option<Obstacle> {
        if let Self::Single(_) = self {
            return Some(Obstacle::TooLarge);
        }
        let can_reopen = head.extensions().get::<Reopen<B>>().is_some();
        let obstacle = self.recording()?.obstacle();
        obstacle.filter(|&obstacle| obstacle == Obstacle::Failed || !can_reopen)
    }

    /// Makes sure that the next [`open`](Self::open) gives the whole body.
    pub(super) fn secure(&mut self, head: &RequestHead) -> Result<(), Obstacle> {
        let Self::Stream(recording, _) = self else { return Ok(()) };
        let Some(reopen) = head.extensions().get::<Reopen<B>>() else {
            return recording.rewind(B::can_be_cut_off());
        };
        let body = reopen.again().ok_or(Obstacle::Failed)?;
        let pool = recording.abandon();
        *self = Self::new(body, head, &pool, |_| false);
        Ok(())
    }

    fn recording(&self) -> Option<&Recording<B>> {
        if let Self::Stream(recording, _) = self { Some(recording) } else { None }
    }
}
