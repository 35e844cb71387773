//! Timers, boxed so that a call that never waits does not carry one.

use std::{
    pin::{Pin, pin},
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    task::yield_now,
    time::{Sleep, sleep},
};

/// The wait between two attempts.
#[derive(Debug)]
pub enum Pause {
    /// A timer would round a zero wait up to 1 ms.
    Yield,
    Sleep(Pin<Box<Sleep>>),
    Over,
}

impl Pause {
    pub(crate) fn new(wait: Duration) -> Self {
        if wait.is_zero() { Self::Yield } else { Self::Sleep(Box::pin(sleep(wait))) }
    }

    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match self {
            Self::Yield => {
                *self = Self::Over;
                // Its first poll asks the runtime to wake the task after other work and I/O.
                pin!(yield_now()).poll(cx)
            }
            Self::Sleep(sleep) => sleep.as_mut().poll(cx),
            Self::Over => Poll::Ready(()),
        }
    }
}

/// A time limit that is set only once something has to wait.
#[derive(Debug, Default)]
pub struct Alarm(Option<Pin<Box<Sleep>>>);

impl Alarm {
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>, set: impl FnOnce() -> Sleep) -> Poll<()> {
        self.0.get_or_insert_with(|| Box::pin(set())).as_mut().poll(cx)
    }
}
