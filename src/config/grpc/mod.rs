//! gRPC settings from a file.

mod parse;
pub(crate) mod service_config;

use tonic::Code;

use super::{RetryConfig, set};
use crate::{RetryPolicy, grpc::Grpc};

impl RetryPolicy<Grpc> {
    /// Applies the keys that `config` has, less those for HTTP responses.
    pub fn configure(mut self, config: &RetryConfig) -> Self {
        let codes =
            config.codes.as_ref().map(|codes| codes.iter().copied().map(Code::from_i32).collect());
        set(&mut self.protocol.rules.codes, codes);
        self.protocol.outbound.limits.change(config.max_body_bytes, config.max_total_body_bytes);
        config.apply(self)
    }
}
