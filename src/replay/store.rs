//! Where recorded frames are kept, within one call's limit and the limit that calls share.

use std::{
    any::Any,
    collections::BTreeMap,
    mem,
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::{Buf, Bytes};
use http::HeaderMap;
use http_body::Frame;
use smallvec::SmallVec;

use crate::lock;

/// What a frame costs beyond its bytes, so that many tiny ones cannot outgrow the limits.
const FRAME_OVERHEAD: usize = 64;
/// Half of hyper's smallest read buffer.
const SMALL_FRAME: usize = 4 << 10;
/// A record under this share of the pool is never evicted, so it need not be listed.
const UNLISTED_SHARE: usize = 4096;

/// The memory for a policy's streamed request bodies.
#[expect(missing_debug_implementations, reason = "it holds bodies")]
pub struct Pool {
    per_call: usize,
    total: usize,
    held: AtomicUsize,
    /// The shelves that may be evicted, oldest first.
    listed: Mutex<BTreeMap<u64, Arc<dyn Evict>>>,
    shelves_made: AtomicU64,
    sizes_are_hidden: AtomicBool,
}

impl Default for Pool {
    fn default() -> Self {
        // 5 MiB is above gRPC's usual 4 MiB limit on a message.
        Self::new(5 << 20, 64 << 20)
    }
}

impl Pool {
    fn new(per_call: usize, total: usize) -> Self {
        Self {
            per_call,
            total,
            held: AtomicUsize::new(0),
            listed: Mutex::default(),
            shelves_made: AtomicU64::new(0),
            sizes_are_hidden: AtomicBool::new(false),
        }
    }

    /// A policy with new limits starts a count of its own, apart from its earlier clones.
    pub(crate) fn change(self: &mut Arc<Self>, per_call: Option<usize>, total: Option<usize>) {
        if per_call.or(total).is_some() {
            let per_call = per_call.unwrap_or(self.per_call);
            *self = Arc::new(Self::new(per_call, total.unwrap_or(self.total)));
        }
    }

    #[inline]
    pub(super) fn could_hold(&self, bytes: u64) -> bool {
        bytes <= self.per_call.min(self.total) as u64
    }

    /// Takes `bytes` from the pool, evicting the oldest records if it has to.
    #[inline]
    fn reserve(&self, bytes: usize) -> bool {
        let fits = |held: usize| held.checked_add(bytes).filter(|&held| held <= self.total);
        while self.held.fetch_update(Relaxed, Relaxed, fits).is_err() {
            let Some((_, oldest)) = lock(&self.listed).pop_first() else { return false };
            self.held.fetch_sub(oldest.evict(), Relaxed);
        }
        true
    }

    /// hyper asks a body for its size before it polls it. So once a body is polled unasked, some
    /// layer of this stack hides sizes, and a body that was never asked may still have been sent.
    #[inline]
    pub(super) fn note_hidden_size(&self) {
        if !self.sizes_are_hidden() {
            self.sizes_are_hidden.store(true, Relaxed);
        }
    }

    #[inline]
    pub(super) fn sizes_are_hidden(&self) -> bool {
        self.sizes_are_hidden.load(Relaxed)
    }
}

/// A recorded frame. It is a third of the size of a `Frame`, and can be copied.
enum Recorded<D> {
    Data(D),
    Trailers(Box<HeaderMap>),
}

impl<D: Buf + Clone + 'static> Recorded<D> {
    #[inline]
    fn of(frame: &Frame<D>) -> Self {
        match frame.data_ref() {
            Some(data) => Self::Data(data.clone()),
            None => Self::Trailers(Box::new(frame.trailers_ref().cloned().unwrap_or_default())),
        }
    }

    fn to_frame(&self) -> Frame<D> {
        match self {
            Self::Data(data) => Frame::data(data.clone()),
            Self::Trailers(trailers) => Frame::trailers(HeaderMap::clone(trailers)),
        }
    }

    #[inline]
    fn cost(&self) -> usize {
        FRAME_OVERHEAD.saturating_add(match self {
            Self::Data(data) => data.remaining(),
            Self::Trailers(trailers) => trailers
                .iter()
                .map(|(name, value)| FRAME_OVERHEAD + name.as_str().len() + value.len())
                .sum(),
        })
    }

    /// Copies a small frame out of the read buffer that it would keep alive. Otherwise a sender who
    /// trickles single bytes would hold 8 KiB for each, far beyond the limits.
    fn detach(&mut self) {
        if let Self::Data(data) = self
            && let Some(bytes) = <dyn Any>::downcast_mut::<Bytes>(data)
            && bytes.len() < SMALL_FRAME
        {
            *bytes = Bytes::copy_from_slice(bytes);
        }
    }
}

/// The older frames of a large record, with their cost. Another call can take them away.
type Shelf<D> = Mutex<Option<(Vec<Recorded<D>>, usize)>>;

trait Evict: Send + Sync {
    /// Frees the frames and returns their cost.
    fn evict(&self) -> usize;
}

impl<D: Send> Evict for Shelf<D> {
    fn evict(&self) -> usize {
        lock(self).take().map_or(0, |(_, cost)| cost)
    }
}

struct Shelved<D> {
    shelf: Arc<Shelf<D>>,
    /// The same shelf as the pool lists it, and its place in that list.
    listing: (u64, Arc<dyn Evict>),
}

/// One body's frames.
pub(super) struct Store<D> {
    pool: Arc<Pool>,
    shelved: Option<Box<Shelved<D>>>,
    /// The frames after those on the shelf. Most bodies are one frame.
    recent: SmallVec<[Recorded<D>; 1]>,
    recent_cost: usize,
    /// The frames that have been pushed, kept or not, and their cost.
    len: usize,
    cost: usize,
    is_recording: bool,
    /// Whether some frame is gone, or will be as soon as it is not pinned.
    has_gap: bool,
    /// Whether a reader has yet to read some frame that is kept.
    is_pinned: bool,
    is_trickling: bool,
}

impl<D> Store<D> {
    #[inline]
    pub(super) fn new(pool: &Arc<Pool>, is_recording: bool) -> Self {
        Self {
            pool: Arc::clone(pool),
            shelved: None,
            recent: SmallVec::new(),
            recent_cost: 0,
            len: 0,
            cost: 0,
            is_recording,
            has_gap: false,
            is_pinned: false,
            is_trickling: false,
        }
    }

    pub(super) fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_recording(&self) -> bool {
        self.is_recording
    }

    pub(super) fn is_whole(&self) -> bool {
        !self.has_gap && self.shelved.as_ref().is_none_or(|old| lock(&old.shelf).is_some())
    }

    pub(super) fn stop(&mut self) {
        self.is_recording = false;
    }

    /// The source has had to wait, which suggests that its frames come from a socket.
    pub(super) fn expect_a_trickle(&mut self) {
        self.is_trickling = true;
    }

    /// A pinned store cannot be evicted. One that has stopped recording is freed once unpinned.
    #[inline]
    pub(super) fn set_pinned(&mut self, is_pinned: bool) {
        if mem::replace(&mut self.is_pinned, is_pinned) != is_pinned {
            self.update_listing();
        }
        if !is_pinned && !self.is_recording && (self.shelved.is_some() || !self.recent.is_empty()) {
            self.free();
        }
    }

    fn update_listing(&mut self) {
        let Some(old) = &self.shelved else { return };
        let (place, shelf) = &old.listing;
        let mut listed = lock(&self.pool.listed);
        if !self.is_pinned {
            listed.insert(*place, Arc::clone(shelf));
        } else if listed.remove(place).is_none() {
            self.has_gap = true;
            self.is_recording = false;
        }
    }

    /// Gives the pool its bytes back.
    #[inline]
    fn release(&mut self) {
        let mut cost = mem::take(&mut self.recent_cost);
        if let Some(old) = self.shelved.take() {
            let (place, shelf) = old.listing;
            lock(&self.pool.listed).remove(&place);
            cost += shelf.evict();
        }
        if cost > 0 {
            self.pool.held.fetch_sub(cost, Relaxed);
        }
    }

    fn free(&mut self) {
        self.release();
        self.recent = SmallVec::new();
        self.has_gap = self.len > 0;
    }
}

impl<D: Buf + Clone + Send + 'static> Store<D> {
    /// Keeps `frames` until they have been read, and records no more.
    pub(super) fn holding(frames: impl Iterator<Item = Frame<D>>) -> Self {
        static NO_ROOM: LazyLock<Arc<Pool>> = LazyLock::new(|| Arc::new(Pool::new(0, 0)));
        let mut store = Self::new(&NO_ROOM, false);
        store.is_pinned = true;
        frames.for_each(|frame| store.push(&frame, true));
        store
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<Frame<D>> {
        if index >= self.len {
            return None;
        }
        match index.checked_sub(self.len - self.recent.len()) {
            Some(index) => self.recent.get(index).map(Recorded::to_frame),
            None => {
                lock(&self.shelved.as_ref()?.shelf).as_ref()?.0.get(index).map(Recorded::to_frame)
            }
        }
    }

    /// Records a frame if there is room. With `keep`, one that passes a limit is kept while pinned.
    #[inline]
    pub(super) fn push(&mut self, frame: &Frame<D>, keep: bool) {
        self.len += 1;
        if !self.is_recording && !keep {
            self.has_gap = true;
            return;
        }
        let mut entry = Recorded::of(frame);
        if self.is_trickling {
            entry.detach();
        }
        let cost = entry.cost();
        self.cost = self.cost.saturating_add(cost);
        self.recent.push(entry);
        if !(self.is_recording && self.pool.could_hold(self.cost as u64) && self.pool.reserve(cost))
        {
            self.has_gap = true;
            self.is_recording = false;
            return;
        }
        self.recent_cost += cost;
        if self.recent_cost > self.pool.total / UNLISTED_SHARE {
            self.shelve();
        }
    }

    fn shelve(&mut self) {
        let old = self.shelved.get_or_insert_with(|| {
            let shelf: Arc<Shelf<D>> = Arc::new(Mutex::new(Some((Vec::new(), 0))));
            let place = self.pool.shelves_made.fetch_add(1, Relaxed);
            if !self.is_pinned {
                lock(&self.pool.listed).insert(place, shelf.clone());
            }
            Box::new(Shelved { listing: (place, shelf.clone()), shelf })
        });
        match &mut *lock(&old.shelf) {
            Some((entries, cost)) => {
                entries.extend(self.recent.drain(..));
                *cost += mem::take(&mut self.recent_cost);
            }
            None => {
                self.has_gap = true;
                self.is_recording = false;
            }
        }
    }
}

impl<D> Drop for Store<D> {
    #[inline]
    fn drop(&mut self) {
        self.release();
    }
}
