use std::sync::Arc;

use http::Extensions;

use super::{
    limits::{Lease, Limits},
    reader::Reader,
    recording::Recording,
    reopen::Reopen,
    replayable::{Replayable, Storage},
};
use crate::StopReason;

/// A request body, from which each attempt gets its own.
pub(crate) struct Kept<B: Replayable>(Inner<B>);

enum Inner<B: Replayable> {
    Memory(B, fn(&mut B) -> B),
    Stream(Recording<B>, fn(Reader<B>) -> B),
}

impl<B: Replayable> Kept<B> {
    #[inline]
    pub(crate) fn new(body: B, extensions: &Extensions, limits: &Arc<Limits>) -> Self {
        Self::leasing(body, |body| match extensions.get::<Reopen<B>>() {
            Some(_) => None,
            None => Lease::new(limits, body.size_hint().lower()),
        })
    }

    #[inline]
    fn leasing(body: B, lease: impl FnOnce(&B) -> Option<Lease>) -> Self {
        Self(match body.storage() {
            Storage::Memory(copy) => Inner::Memory(body, copy),
            Storage::Stream(wrap) => {
                let lease = lease(&body);
                Inner::Stream(Recording::new(body, lease), wrap)
            }
        })
    }

    #[inline]
    pub(crate) fn open(&mut self) -> B {
        match &mut self.0 {
            Inner::Memory(body, copy) => copy(body),
            Inner::Stream(recording, wrap) => wrap(recording.reader()),
        }
    }

    /// Whether the latest attempt has polled a streamed body.
    pub(crate) fn was_read(&self) -> bool {
        self.recording().is_some_and(Recording::was_read)
    }

    pub(crate) fn obstacle(&self, extensions: &Extensions) -> Option<StopReason> {
        self.recording()?.obstacle(extensions.get::<Reopen<B>>().is_some())
    }

    /// Makes sure that the next [`open`](Self::open) gives the whole body.
    pub(crate) fn commit(&mut self, extensions: &Extensions) -> Result<(), StopReason> {
        let Inner::Stream(recording, _) = &mut self.0 else { return Ok(()) };
        let reopened = extensions
            .get::<Reopen<B>>()
            .map(|reopen| reopen.again().ok_or(StopReason::BodyFailed))
            .transpose()?;
        recording.rewind(reopened.is_some())?;
        if let Some(body) = reopened {
            *self = Self::leasing(body, |_| None);
        }
        Ok(())
    }

    fn recording(&self) -> Option<&Recording<B>> {
        if let Inner::Stream(recording, _) = &self.0 { Some(recording) } else { None }
    }
}
