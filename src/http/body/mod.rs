//! Request bodies that can be sent more than once.

#[cfg(feature = "axum")]
mod axum;
mod kept;
mod limits;
pub(crate) mod reader;
mod reopen;
mod replayable;
mod tape;
pub(super) mod wrapper;

pub(crate) use self::{
    kept::Kept,
    limits::Limits,
    reader::Reader,
    replayable::{Replayable, Storage},
};
pub use self::{reopen::Reopen, wrapper::ReplayBody};
