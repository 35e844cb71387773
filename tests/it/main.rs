//! The integration tests, in one binary so that they link once.

mod bodies;
mod budget;
mod config;
mod couchbase;
mod downloads;
mod grpc;
mod grpc_a6;
mod health;
mod hedge_limits;
mod hedging;
mod http_rules;
mod inspect;
mod last_chance;
mod observing;
mod pacing;
mod proof;
mod properties;
mod queue;
mod quotas;
mod redirects;
mod reqwest_client;
mod routes;
mod schedules;
mod service;
mod service_config;
mod shedding;
#[path = "../../examples/support/shop.rs"]
mod shop;
mod support;
mod tls;
mod transport;
mod upstreams;
mod waiting;
