//! The `routes` of a config, and the keys that declare idempotency.

use http::Request;
use serde_json::json;
use tokio::time::Instant;
use tonic::Code;
use tower_again::{RetryConfig, RetryPolicy, http::Overrides};

use crate::{
    config::{load, load_each},
    grpc::{call, code},
    support::*,
};

async fn gaps(config: &RetryConfig, request: Request<String>, reply: Reply) -> Vec<u128> {
    let server = script([reply]);
    retry(exact().configure(config), &server).oneshot(request).await.unwrap();
    server.gaps()
}

async fn retries(config: &RetryConfig, method: &str, url: &str) -> usize {
    gaps(config, to(url, method, String::new()), status(503)).await.len()
}

#[tokio::test(start_paused = true)]
async fn the_first_match_wins_and_a_prefix_matches_whole_segments() {
    let config = json!({ "max_retries": 9, "routes": [
        { "host": "API.example", "method": "get", "path_prefix": "/v1/", "max_retries": 1 },
        { "host": "api.example:8080", "max_retries": 2 },
        { "path_prefix": "/v1", "max_retries": 3 },
        { "path_prefix": "/v1/search", "max_retries": 4 },
        { "method": "PUT", "max_retries": 5 },
        { "grpc_method": "v2", "max_retries": 6 },
    ]});
    for loaded in load_each(&config) {
        let config = loaded.unwrap();
        for (method, url, expected) in [
            ("GET", "http://api.example/v1", 1),
            ("GET", "http://Api.Example:8080/v1/search?q", 1),
            ("PUT", "http://api.example:8080/v1", 2),
            ("PUT", "http://api.example/v1/search", 3),
            ("PUT", "http://api.example/v10", 5),
            ("GET", "http://api.example/v2/v1", 9),
            ("GET", "http://api.example.evil/v2", 9),
        ] {
            assert_eq!(retries(&config, method, url).await, expected, "{method} {url}");
        }
        let at_a_gateway = Request::get("/v1").header("host", "api.example").body(String::new());
        assert_eq!(gaps(&config, at_a_gateway.unwrap(), status(503)).await.len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_is_matched_before_an_upstream_is_chosen_and_a_request_outranks_it() {
    let config = load(json!({ "routes": [{ "host": "server", "max_retries": 1 }] }));
    let policy = exact().upstreams(["http://a"]).unwrap().configure(&config);
    for (request, expected) in [(get(), 2), (with(get(), Overrides::new().max_retries(2)), 3)] {
        let response = retry(policy.clone(), &statuses([503])).oneshot(request).await.unwrap();
        assert_eq!(report(&response).0, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_path_that_a_server_might_read_differently_gains_no_idempotency() {
    for key in [json!({ "idempotent": true }), json!({ "retry_any_method_on": [503] })] {
        let mut route = key;
        route["path_prefix"] = "/search".into();
        let config = load(json!({ "routes": [route] }));
        for path in ["/search", "/search/", "/search/caf%C3%A9%20au%20lait?q=../x"] {
            assert_eq!(retries(&config, "POST", path).await, 3, "{path}");
        }
        for rest in [
            "/../orders",
            "/./x",
            "/%2e%2E/orders",
            "/..%2Forders",
            "/..\\orders",
            "/..;/orders",
            "/%252e",
            "//x",
            "/%5c",
            "/%0a",
            "ed",
        ] {
            assert_eq!(retries(&config, "POST", &format!("/search{rest}")).await, 0, "{rest}");
        }
    }
    let config = load(json!({ "routes": [{ "path_prefix": "/pay", "idempotent": false }] }));
    assert_eq!(retries(&config, "GET", "/pay/./now").await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_route_overrides_the_schedule_the_statuses_hedging_and_pacing() {
    let config = load(json!({ "max_retries": 2, "routes": [
        { "path_prefix": "/own", "statuses": [404], "backoff": { "kind": "constant", "wait": "7ms" } },
        { "path_prefix": "/hedged", "hedge": "5ms" },
        { "path_prefix": "/paced", "paced": true },
    ]}));
    let slow = status(200).after(secs(1));
    for (path, reply, expected) in [
        ("/own", status(404), &[7, 7][..]),
        ("/own", status(503), &[]),
        ("/other", status(404), &[]),
        ("/other", status(503), &[100, 200]),
        ("/hedged", slow.clone(), &[5]),
        ("/other", slow, &[]),
    ] {
        assert_eq!(gaps(&config, to(path, "GET", String::new()), reply).await, expected, "{path}");
    }
    let spent = script([status(200).header("ratelimit", "\"all\";r=0;t=3")]);
    let service = retry(exact().configure(&config), &spent);
    let start = Instant::now();
    for (path, at) in [("/paced", 0), ("/other", 0), ("/paced", 3)] {
        service.clone().oneshot(to(path, "GET", String::new())).await.unwrap();
        assert_eq!(start.elapsed().as_secs(), at);
    }
}

#[tokio::test(start_paused = true)]
async fn grpc_methods_and_idempotency_keys_can_be_declared() {
    let config = load(json!({
        "trust_idempotency_key": true,
        "idempotent_methods": ["shop.Catalog"],
        "routes": [
            { "path_prefix": "/shop.Orders", "idempotent": true },
            { "grpc_method": "shop.Orders/Get", "idempotent": true, "codes": ["ABORTED"], "max_retries": 1 },
        ],
    }));
    for (method, failure, expected) in [
        ("/shop.Catalog/Any", Code::Unavailable, 4),
        ("/shop.Orders/Get", Code::Aborted, 2),
        ("/shop.Orders/Get", Code::Unavailable, 1),
        ("/shop.Orders/Place", Code::Unavailable, 1),
    ] {
        let server = script([code(failure)]);
        retry(RetryPolicy::grpc().configure(&config), &server).oneshot(call(method)).await.unwrap();
        assert_eq!(server.attempts(), expected, "{method}");
    }
    let keyed = Request::post("/").header("idempotency-key", "1").body(String::new()).unwrap();
    assert_eq!(gaps(&config, keyed, status(503)).await.len(), 3);
}

#[test]
fn an_error_names_the_route_and_its_key() {
    for (route, expected) in [
        (json!({ "path": "/a" }), ".path: must be one of the keys host, method, path_prefix"),
        (json!({ "path_prefix": "search" }), ".path_prefix: must be a plain path"),
        (json!({ "path_prefix": "/a/*" }), ".path_prefix: must be a plain path"),
        (json!({ "path_prefix": "/a/../b" }), ".path_prefix: must be a plain path"),
        (json!({ "host": "https://a" }), ".host: must be a host"),
        (json!({ "host": "*.example" }), ".host: must be a host"),
        (json!({ "method": "GET, PUT" }), ".method: must be one HTTP method"),
        (json!({ "grpc_method": "a/b/c" }), ".grpc_method: must be"),
        (json!({ "grpc_method": "a", "host": "b" }), ": must be matched by grpc_method alone"),
        (json!({ "hedge": 50 }), ".hedge: must be"),
        (json!({ "idempotent": "maybe" }), ".idempotent: must be"),
    ] {
        for loaded in load_each(&json!({ "routes": [{}, route] })) {
            let error = loaded.unwrap_err();
            assert!(error.contains(&format!("invalid routes[1]{expected}")), "{error}");
        }
    }
}
