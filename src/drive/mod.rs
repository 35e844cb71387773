//! Driving: call, wait, get ready, call again. It knows no protocol and makes no decision.

pub(crate) mod call;
pub(crate) mod future;
pub(crate) mod layer;
pub(crate) mod protocol;
pub(crate) mod service;
pub(crate) mod timer;
