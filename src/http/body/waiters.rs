use std::{
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use smallvec::SmallVec;

/// The readers that wait for one source. Nearly always there is at most one.
#[derive(Clone, Default)]
pub(super) struct Waiters(SmallVec<[Waker; 1]>);

impl Waiters {
    /// Polls the source so that it wakes every reader that waits, not just the last to ask.
    #[inline]
    pub(super) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        source: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        self.0.retain(|waiter| !waiter.will_wake(cx.waker()));
        let poll = if self.0.is_empty() {
            source(cx)
        } else {
            let everyone = Self(self.0.iter().chain([cx.waker()]).cloned().collect());
            source(&mut Context::from_waker(&Arc::new(everyone).into()))
        };
        match poll {
            Poll::Pending => self.0.push(cx.waker().clone()),
            Poll::Ready(_) => self.0.clear(),
        }
        poll
    }

    pub(super) fn wake_all(&self) {
        self.0.iter().for_each(Waker::wake_by_ref);
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.wake_all();
    }
}
