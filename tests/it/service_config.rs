use serde_json::{Value, json};
use tonic::Code;
use tower_again::{StopReason, grpc::ServiceConfig, http::Overrides};

use crate::{
    grpc::{call, code, timed},
    support::*,
};

fn retry_policy() -> Value {
    json!({ "maxAttempts": 4, "initialBackoff": "0.1s", "maxBackoff": "1s", "backoffMultiplier": 5, "retryableStatusCodes": ["ABORTED"] })
}

/// One entry for every method, with `changes` made to its retry policy.
pub fn config(changes: Value) -> Value {
    let mut policy = retry_policy();
    policy.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    json!({ "methodConfig": [{ "name": [{}], "retryPolicy": policy }] })
}

pub fn load(config: impl ToString) -> ServiceConfig {
    ServiceConfig::from_json(&config.to_string())
        .unwrap()
        .customize(|policy| policy.random_source(|| 0.5))
}

async fn failing(config: &ServiceConfig, request: http::Request<String>, reply: Reply) -> Script {
    let server = script([reply]);
    let _ = retry(config.clone(), &server).oneshot(request).await;
    server
}

async fn gaps(config: impl ToString) -> Vec<u128> {
    failing(&load(config), call("/s/m"), code(Code::Aborted)).await.gaps()
}

#[tokio::test(start_paused = true)]
async fn waits_follow_a6_with_jitter_after_the_cap() {
    for (random, expected) in
        [(0.0, [80, 400, 800]), (0.5, [100, 500, 1000]), (1.0, [120, 600, 1200])]
    {
        let config =
            load(config(json!({}))).customize(|policy| policy.random_source(move || random));
        assert_eq!(failing(&config, call("/s/m"), code(Code::Aborted)).await.gaps(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_listed_codes_are_retried() {
    for (codes, reply, expected) in [
        (json!(["ABORTED"]), code(Code::Unavailable), 1),
        (json!(["ABORTED"]), reset(), 1),
        (json!(["UNAVAILABLE"]), reset(), 4),
        (json!(["UNAVAILABLE"]), timed_out(), 1),
        (json!(["DEADLINE_EXCEEDED"]), timed_out(), 4),
    ] {
        let config = load(config(json!({ "retryableStatusCodes": codes })));
        assert_eq!(failing(&config, call("/s/m"), reply).await.attempts(), expected);
    }
    let vetoed = with(call("/s/m"), Overrides::new().idempotent(false));
    assert_eq!(failing(&load(config(json!({}))), vetoed, code(Code::Aborted)).await.attempts(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_most_specific_name_wins_and_is_used_whole() {
    let mut two_attempts = retry_policy();
    two_attempts["maxAttempts"] = 2.into();
    let config = load(json!({ "loadBalancingPolicy": "round_robin", "methodConfig": [
        { "name": [{ "service": "" }], "timeout": "30s", "retryPolicy": two_attempts },
        { "name": [{ "service": "shop.Orders" }], "timeout": "20s", "retryPolicy": retry_policy(), "waitForReady": true },
        { "name": [{ "service": "shop.Orders", "method": "Place" }], "timeout": "0s" },
        { "name": [{ "service": "shop.Orders", "method": "Hedge" }], "hedgingPolicy": { "maxAttempts": 3 } },
        { "name": [{ "service": "shop.Orders", "method": "Place" }], "timeout": "1s", "retryPolicy": retry_policy() },
        { "timeout": "1s" },
    ]}));
    for (request, attempts, timeout) in [
        (call("/other/Get"), 2, Some("30000000u")),
        (call("/shop.Orders/Get"), 4, Some("20000000u")),
        (call("/shop.Orders/Place"), 1, None),
        (call("/shop.Orders/Hedge"), 1, None),
        (timed("/other/Get", "5S"), 2, Some("5S")),
        (timed("/other/Get", "30S"), 2, Some("30S")),
        (timed("/other/Get", "1M"), 2, Some("30000000u")),
    ] {
        let server = failing(&config, request, code(Code::Aborted)).await;
        assert_eq!(
            (server.attempts(), server.header("grpc-timeout")[0].as_deref()),
            (attempts, timeout)
        );
    }
    let response = retry(config, &script([code(Code::Ok).after(secs(31))]))
        .oneshot(call("/other/Get"))
        .await
        .unwrap();
    assert_eq!(report(&response), (1, Some(StopReason::Deadline)));
}

#[tokio::test]
async fn a_method_with_no_retry_policy_is_retried_only_when_it_never_arrived() {
    let events = Events::new();
    let closed = Port::new();
    let sink = events.clone();
    let config = load("{}").customize(|policy| {
        quick(policy)
            .on_event(move |event| _ = sink.push((event.attempt, event.cause, event.action)))
    });
    let channel = tonic::transport::Endpoint::new(closed.url()).unwrap().connect_lazy();
    crate::shop::orders_client::OrdersClient::new(retry(config, &channel))
        .place(String::new())
        .await
        .unwrap_err();
    assert_eq!(events.len(), 4);
}

#[tokio::test(start_paused = true)]
async fn throttling_replaces_the_standard_budget() {
    let mut json = config(json!({}));
    let standard = load(&json);
    json["retryThrottling"] = json!({ "maxTokens": 6, "tokenRatio": 1.001 });
    for (config, expected) in [(standard, [4, 4, 4]), (load(&json), [3, 1, 2])] {
        let mut attempts = Vec::new();
        for successes in [0, 0, 2] {
            for _ in 0..successes {
                failing(&config, call("/s/m"), code(Code::Ok)).await;
            }
            attempts.push(failing(&config, call("/s/m"), code(Code::Aborted)).await.attempts());
        }
        assert_eq!(attempts, expected);
    }
    let limited = load(config(json!({}))).customize(|policy| policy.max_elapsed(ms(150)));
    assert_eq!(failing(&limited, call("/s/m"), code(Code::Aborted)).await.attempts(), 2);
}

#[tokio::test(start_paused = true)]
async fn configs_load_as_people_publish_and_type_them() {
    assert_eq!(gaps(config(json!({ "maxAttempts": null }))).await.len(), 4);
    assert_eq!(gaps(config(json!({ "maxAttempts": 100 }))).await.len(), 4);
    assert_eq!(
        gaps(config(json!({ "retryableStatusCodes": [], "maxAttempts": 0 }))).await.len(),
        0
    );
    let clean = serde_json::to_string_pretty(&config(json!({}))).unwrap();
    for variant in [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace("maxAttempts", "MaxAttempts").replace("initialBackoff", "initial_backoff"),
        clean.replace("0.1s", ".1s"),
        clean.replace("ABORTED", "Aborted"),
        clean.replace("\"ABORTED\"", "10"),
        clean.replace('4', "\"4\""),
    ] {
        assert_eq!(gaps(&variant).await, [100, 500, 1000], "{variant}");
    }
}

#[test]
fn an_invalid_config_names_the_path_and_the_rule() {
    let error = |json: String| ServiceConfig::from_json(&json).unwrap_err().to_string();
    for (changes, expected) in [
        (json!({ "maxAttempts": 1 }), "maxAttempts: must be a whole number of 2 or more"),
        (json!({ "maxAttempts": 2.5 }), "maxAttempts: must be a whole number of 2 or more"),
        (json!({ "MaxAttempts": 2 }), "maxAttempts: must be given only once"),
        (json!({ "initialBackoff": "0s" }), "initialBackoff: must be above 0s"),
        (json!({ "initialBackoff": null }), "initialBackoff: must be present"),
        (json!({ "maxBackoff": "100ms" }), "maxBackoff: must be a string of seconds"),
        (json!({ "maxBackoff": "-1s" }), "maxBackoff: must be a string of seconds"),
        (json!({ "backoffMultiplier": 0 }), "backoffMultiplier: must be a finite number above 0"),
        (
            json!({ "backoffMultiplier": "NaN" }),
            "backoffMultiplier: must be a finite number above 0",
        ),
        (json!({ "retryableStatusCodes": null }), "retryableStatusCodes: must be present"),
        (json!({ "retryableStatusCodes": "ABORTED" }), "retryableStatusCodes: must be a list"),
        (
            json!({ "retryableStatusCodes": [14, "BUSY"] }),
            "retryableStatusCodes[1]: must be a gRPC status code",
        ),
        (
            json!({ "retryableStatusCodes": [17] }),
            "retryableStatusCodes[0]: must be a gRPC status code",
        ),
    ] {
        let error = error(config(changes).to_string());
        assert!(
            error.starts_with(&format!("invalid methodConfig[0].retryPolicy.{expected}")),
            "{error}"
        );
    }
    for (json, expected) in [
        (json!([]).to_string(), "config: must be a table"),
        ("{\n// comment\n}".into(), "config: must be JSON: key must be a string at line 2"),
        ("[".repeat(100_000), "config: must be JSON"),
        (" ".repeat((4 << 20) + 1), "config: must be at most 4 MiB"),
        (
            json!({ "methodConfig": [{ "name": [{ "method": "Get" }] }] }).to_string(),
            "methodConfig[0].name[0]: must be given a service",
        ),
        (
            json!({ "methodConfig": [{}, { "timeout": 5 }] }).to_string(),
            "methodConfig[1].timeout: must be a string of seconds",
        ),
        (
            json!({ "methodConfig": [{ "retryPolicy": {}, "hedgingPolicy": {} }] }).to_string(),
            "methodConfig[0].hedgingPolicy: must be absent",
        ),
        (
            json!({ "retryThrottling": { "maxTokens": 1001, "tokenRatio": 1 } }).to_string(),
            "retryThrottling.maxTokens: must be from",
        ),
        (
            json!({ "retryThrottling": { "maxTokens": 10, "tokenRatio": 0 } }).to_string(),
            "retryThrottling.tokenRatio: must be from",
        ),
    ] {
        let error = error(json);
        assert!(error.starts_with(&format!("invalid {expected}")), "{error}");
    }
    assert!(ServiceConfig::from_json(&format!("{{}}{}", " ".repeat((4 << 20) - 2))).is_ok());
    assert_eq!(
        ServiceConfig::from_json(r#"{"methodConfig":1}"#).unwrap_err().setting(),
        "methodConfig"
    );
}

#[tokio::test]
async fn a_connection_that_stops_answering_pings_is_unavailable() {
    let server = Port::new().accept(async |stream| (tokio::time::sleep(secs(60)).await, stream));
    let endpoint = tonic::transport::Endpoint::new(server.url).unwrap();
    let channel =
        endpoint.http2_keep_alive_interval(ms(10)).keep_alive_timeout(ms(10)).connect_lazy();
    let config = load(config(json!({ "maxAttempts": 2, "retryableStatusCodes": ["UNAVAILABLE"] })));
    crate::shop::orders_client::OrdersClient::new(retry(config, &channel))
        .get(String::new())
        .await
        .unwrap_err();
    assert_eq!(server.connections.len(), 2);
}
