//! Request bodies that can be sent more than once.

#[cfg(feature = "axum")]
mod axum;
mod entry;
mod kept;
mod limits;
mod reader;
mod recording;
mod reopen;
mod replayable;
pub(crate) mod superseded;
mod tape;
mod waiters;
pub(super) mod wrapper;

pub(crate) use self::{
    kept::Kept,
    limits::Limits,
    reader::Reader,
    replayable::{Replayable, Storage},
};
pub use self::{reopen::Reopen, wrapper::ReplayBody};
