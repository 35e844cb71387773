#![no_main]

use tower_again::{RetryConfig, RetryPolicy};
use tower_again_fuzz::{attempts, unavailable};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let loaded: [Option<RetryConfig>; 3] = [
        toml::from_str(text).ok(),
        serde_json::from_str(text).ok(),
        serde_yaml_ng::from_str(text).ok(),
    ];
    for config in loaded.iter().flatten() {
        let policy = RetryPolicy::http().configure(config).max_retries(6);
        assert!(attempts(policy, Default::default(), &unavailable(Default::default())).len() <= 7);
    }
});
