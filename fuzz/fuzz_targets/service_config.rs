#![no_main]

use tower_again::grpc::ServiceConfig;
use tower_again_fuzz::{attempts, unavailable};

libfuzzer_sys::fuzz_target!(|json: &str| {
    if let Ok(config) = ServiceConfig::from_json(json) {
        let request = http::Request::post("/s/m").body(String::new()).unwrap();
        assert!(attempts(config, request, &unavailable(Default::default())).len() <= 5);
    }
});
