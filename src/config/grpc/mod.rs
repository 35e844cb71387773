//! gRPC settings from a file.

mod parse;
pub(crate) mod service_config;

use tonic::Code;

use super::{RetryConfig, set};
use crate::{
    RetryPolicy,
    grpc::{Grpc, code::Codes},
};

impl RetryPolicy<Grpc> {
    /// Applies the keys that `config` has, less those for HTTP responses.
    pub fn configure(mut self, config: &RetryConfig) -> Self {
        set(&mut self.protocol.rules.codes, config.codes.as_deref().map(code_set));
        self.protocol.outbound.limits.change(config.max_body_bytes, config.max_total_body_bytes);
        config.apply(self)
    }
}

fn code_set(numbers: &[i32]) -> Codes {
    numbers.iter().copied().map(Code::from_i32).collect()
}
