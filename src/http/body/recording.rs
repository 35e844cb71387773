use std::sync::{Arc, Mutex};

use http_body::Body;

use super::{
    limits::Lease,
    reader::{Progress, Reader},
    tape::Tape,
};
use crate::{StopReason, lock};

/// The call's end of a [`Tape`]. Each attempt gets a [`Reader`].
pub(super) struct Recording<B: Body> {
    tape: Arc<Mutex<Tape<B>>>,
    /// Noting it in advance saves a lock.
    next_reader: Progress,
}

impl<B: Body<Data: Clone> + Unpin + 'static> Recording<B> {
    #[inline]
    pub(super) fn new(source: B, lease: Option<Lease>) -> Self {
        let tape = Tape::new(source.size_hint(), Some(source), lease);
        Self { next_reader: Progress::at_start_of(&tape), tape: Arc::new(Mutex::new(tape)) }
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
        let cut_off = tape.rewind();
        self.next_reader = Progress::at_start_of(&tape);
        drop(tape);
        cut_off.wake_all();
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
            lock(&self.tape).close();
        }
    }
}
