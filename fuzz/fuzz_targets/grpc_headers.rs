#![no_main]

use tower_again::RetryPolicy;
use tower_again_fuzz::{attempts, headers, unavailable};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let fields = headers(&["grpc-timeout", "grpc-retry-pushback-ms", "grpc-status"], data);
    let mut request = http::Request::default();
    *request.headers_mut() = fields.clone();
    let seen =
        attempts(RetryPolicy::grpc().assume_idempotent(), request, &unavailable(fields.clone()));
    assert!(seen.len() <= 4 && seen.iter().all(|(at, _)| at.as_secs() < 62));
    for timeout in seen.iter().map(|(_, sent)| sent.get("grpc-timeout")) {
        assert!(
            timeout == fields.get("grpc-timeout") || timeout.is_some_and(|ours| ours.len() <= 9)
        );
    }
});
