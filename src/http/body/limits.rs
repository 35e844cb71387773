use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// How much of streamed request bodies a policy may hold.
#[derive(Debug)]
pub struct Limits {
    per_call: usize,
    total: usize,
    held: AtomicUsize,
}

impl Default for Limits {
    fn default() -> Self {
        // 5 MiB is above gRPC's usual 4 MiB limit on a message.
        Self { per_call: 5 << 20, total: 64 << 20, held: AtomicUsize::new(0) }
    }
}

impl Limits {
    /// A policy with new limits starts a count of its own, apart from its earlier clones.
    pub(crate) fn change(self: &mut Arc<Self>, per_call: Option<usize>, total: Option<usize>) {
        if per_call.or(total).is_some() {
            let (per_call, total) =
                (per_call.unwrap_or(self.per_call), total.unwrap_or(self.total));
            *self = Arc::new(Self { per_call, total, held: AtomicUsize::new(0) });
        }
    }
}

/// One call's share of the limits, given back on drop.
pub(super) struct Lease {
    limits: Arc<Limits>,
    bytes: usize,
}

impl Lease {
    /// Returns `None` for a body that is known to pass the limit.
    pub(super) fn new(limits: &Arc<Limits>, at_least: u64) -> Option<Self> {
        (at_least <= limits.per_call as u64).then(|| Self { limits: Arc::clone(limits), bytes: 0 })
    }

    pub(super) fn grow(&mut self, bytes: usize) -> bool {
        let Limits { per_call, total, held } = &*self.limits;
        let fits = bytes <= per_call - self.bytes
            && held
                .fetch_update(Relaxed, Relaxed, |held| {
                    held.checked_add(bytes).filter(|held| held <= total)
                })
                .is_ok();
        if fits {
            self.bytes += bytes;
        }
        fits
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.limits.held.fetch_sub(self.bytes, Relaxed);
    }
}
