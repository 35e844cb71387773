#![no_main]

use tower_again::RetryPolicy;
use tower_again_fuzz::{attempts, headers, unavailable};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let names = ["retry-after", "date", "retry-after-ms", "x-ms-retry-after-ms", "x-should-retry"];
    let seen =
        attempts(RetryPolicy::http(), Default::default(), &unavailable(headers(&names, data)));
    assert!(seen.len() <= 4 && seen.iter().all(|(at, _)| at.as_secs() < 62));
});
