//! HTTP: what is retried, and how a response is read.

mod download;
mod drain;
pub(crate) mod exchange;
pub(crate) mod hint;
pub(crate) mod inspect;
mod peek;
pub(crate) mod protocol;
pub(crate) mod resume;
pub(crate) mod resume_service;
mod rules;
mod settings;
