//! The integration tests, in one binary so that they link once.

mod bodies;
mod http_rules;
mod schedules;
mod service;
mod support;
mod transport;
