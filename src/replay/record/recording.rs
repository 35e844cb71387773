use std::sync::{Arc, atomic::Ordering::Relaxed};

use http_body::Body;

use super::{Obstacle, Record, Touch, reader::Reader};
use crate::{
    lock,
    replay::store::{Pool, Store},
};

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
    pub(crate) fn new(source: B, pool: &Arc<Pool>, records: bool) -> Self {
        let size = source.size_hint();
        let store = Store::new(pool, records && pool.could_hold(size.lower()));
        let record = Arc::new(Record::new(size, Some(source), store));
        Self { record, latest: 0, owners: 0, on_handover: Touch::Untouched }
    }

    #[inline]
    pub(crate) fn reader(&mut self) -> Reader<B> {
        self.latest = self.latest.saturating_add(1);
        let mut is_complete = false;
        if self.latest > 1 {
            let mut tape = lock(&self.record.tape);
            tape.latest = self.latest;
            tape.cursor = 0;
            is_complete = tape.is_at_end(0);
        }
        let reader = Reader::new(Arc::clone(&self.record), self.latest, is_complete);
        self.owners = self.count_owners();
        reader
    }

    /// A client reads a body only after `call` has returned. A layer in front of it may not wait.
    #[inline]
    pub(crate) fn handed_over(&mut self) {
        self.on_handover = if self.record.polled.load(Relaxed) == self.latest {
            Touch::PolledEarly
        } else if self.count_owners() < self.owners {
            Touch::Unknown
        } else {
            Touch::Untouched
        };
    }

    pub(crate) fn touch(&self) -> Touch {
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

    pub(crate) fn obstacle(&self) -> Option<Obstacle> {
        // A source that panicked may have lost a frame.
        if self.record.tape.is_poisoned() {
            return Some(Obstacle::Failed);
        }
        lock(&self.record.tape).obstacle()
    }

    /// Pins the record for a retry, and cuts earlier readers off. One lock covers both steps, so
    /// none of them can push the record over its limit in between.
    pub(crate) fn rewind(&self, can_cut_off: bool) -> Result<(), Obstacle> {
        self.obstacle().map_or(Ok(()), Err)?;
        let mut tape = lock(&self.record.tape);
        // A reader that cannot be cut off has to be given everything, or its stream stays open.
        let must_share = self.count_owners() > 1 && !can_cut_off;
        if must_share && !tape.read_ahead() {
            return Err(tape.obstacle().unwrap_or(Obstacle::InUse));
        }
        tape.pin()?;
        tape.is_shared = must_share;
        tape.cursor = 0;
        tape.cut_off();
        Ok(())
    }

    /// Pins the record for a hedge. Two readers never wait for one source, so it has to have ended.
    pub(crate) fn share(&self) -> Result<(), Obstacle> {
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
    pub(crate) fn abandon(&self) -> Arc<Pool> {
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
    pub(crate) fn stop(&self) {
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
