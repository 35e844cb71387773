use std::future::ready;

use serde_json::{Value, json};
use tokio::time::Instant;
use tonic::Code;
use tower_again::{RetryConfig, RetryPolicy, StopReason};

use crate::{
    grpc::{call, code},
    support::*,
};

/// The same config, loaded from TOML, JSON and YAML.
pub fn load_each(config: &Value) -> [Result<RetryConfig, String>; 3] {
    [
        toml::from_str(&toml::to_string(config).unwrap()).map_err(|error| error.to_string()),
        serde_json::from_str(&config.to_string()).map_err(|error| error.to_string()),
        serde_yaml_ng::from_str(&serde_yaml_ng::to_string(config).unwrap())
            .map_err(|error| error.to_string()),
    ]
}

pub fn load(config: Value) -> RetryConfig {
    serde_json::from_value(config).unwrap()
}

async fn gaps(config: &RetryConfig) -> Vec<u128> {
    let server = statuses([503]);
    retry(exact().random_source(|| 0.25).configure(config), &server).oneshot(get()).await.unwrap();
    server.gaps()
}

const FIXED_KEYS: &str = r#"
max_retries = 5
max_delay = "10s"
max_elapsed = "1m"
jitter = "none"
backoff = { kind = "linear", first = "10ms", step = "5ms" }
"#;

#[tokio::test(start_paused = true)]
async fn a_config_as_people_type_it_gives_the_same_policy() {
    for text in [
        FIXED_KEYS.to_owned(),
        format!("\u{feff}{}", FIXED_KEYS.replace('\n', "\r\n")),
        FIXED_KEYS.replace("linear", "Linear").replace("none", " NONE "),
        FIXED_KEYS
            .replace("10ms", " 10 ms ")
            .replace("5ms", "5 MS")
            .replace("1m", "1 minute")
            .replace("10s", "9s 1000ms"),
        FIXED_KEYS
            .replace("10ms", "0.01s")
            .replace("= 5", "= \"5\"")
            .replace("max_retries", "max-retries"),
    ] {
        assert_eq!(gaps(&toml::from_str(&text).unwrap()).await, [10, 15, 20, 25, 30], "{text}");
    }
    let yaml = "max_retries: 2\r\nmax_delay:\r\nbackoff:\r\n  kind: CONSTANT\r\n  wait: 1 sec\r\n";
    assert_eq!(gaps(&serde_yaml_ng::from_str(yaml).unwrap()).await, [1000, 1000]);
    assert_eq!(gaps(&serde_yaml_ng::from_str("# nothing yet").unwrap()).await, [100, 200, 400]);
}

#[tokio::test(start_paused = true)]
async fn every_schedule_jitter_and_time_limit_loads_from_each_format() {
    for (config, expected) in [
        (json!({}), &[100, 200, 400][..]),
        (json!({ "backoff": "none" }), &[0, 0, 0]),
        (json!({ "backoff": { "kind": "constant", "wait": "7ms" } }), &[7, 7, 7]),
        (
            json!({ "backoff": { "kind": "fibonacci", "first": "2ms", "second": "5ms" } }),
            &[2, 5, 7],
        ),
        (json!({ "backoff": { "kind": "quadratic", "base": "2ms" } }), &[2, 8, 18]),
        (json!({ "backoff": { "kind": "polynomial", "base": "1ms", "degree": 3 } }), &[1, 8, 27]),
        (json!({ "backoff": { "kind": "exponential", "base": "3ms" } }), &[3, 6, 12]),
        (json!({ "backoff": { "kind": "exponential", "base": "4ms", "factor": 1.5 } }), &[4, 6, 9]),
        (json!({ "jitter": "full" }), &[25, 50, 100]),
        (
            json!({ "jitter": { "kind": "equal" }, "max_retries": 2, "max_delay": "160ms" }),
            &[63, 100],
        ),
        (json!({ "jitter": "decorrelated", "max_retries": 1 }), &[150]),
        (json!({ "jitter": "proportional" }), &[75, 150, 300]),
        (json!({ "jitter": { "kind": "proportional", "ratio": 0.2 } }), &[90, 180, 360]),
        (json!({ "max_elapsed": "350ms" }), &[100, 200]),
        (json!({ "max_retries": 0 }), &[]),
        (json!({ "statuses": [500] }), &[]),
        (json!({ "statuses": [429, "500 - 599"] }), &[100, 200, 400]),
    ] {
        for loaded in load_each(&config) {
            assert_eq!(gaps(&loaded.unwrap()).await, expected, "{config}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn every_budget_loads_and_each_policy_gets_its_own() {
    for (budget, attempts, waited) in [
        (json!("none"), 40, 7000),
        (json!("standard"), 21, 2800),
        (json!({ "kind": "standard", "max_parked": 0 }), 20, 2200),
        (json!({ "kind": "throttle", "max_tokens": 10, "token_ratio": 0.1 }), 13, 700),
    ] {
        let config = load(json!({ "budget": budget }));
        for _ in 0..2 {
            let policy = exact().without_budget().configure(&config);
            let server = statuses([503]);
            let start = Instant::now();
            for _ in 0..10 {
                retry(policy.clone(), &server).oneshot(get()).await.unwrap();
            }
            assert_eq!((server.attempts(), start.elapsed()), (attempts, ms(waited)), "{budget}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_other_keys_reach_their_protocols() {
    let stop = async |config, request, reply| {
        let policy = exact().read_whole_body(100, secs(1)).configure(&load(config));
        retry(policy, &script([reply]))
            .oneshot(request)
            .await
            .unwrap()
            .extensions()
            .get()
            .and_then(tower_again::RetryReport::stop_reason)
    };
    let upload = |method| request(method, chunks(["order"]));
    let cut_off = status(200).body(|| frames([data("half"), Err("lost".into())]));
    assert_eq!(
        stop(json!({ "retry_any_method_on": [429] }), upload("POST"), status(429)).await,
        Some(StopReason::Attempts)
    );
    assert_eq!(
        stop(json!({ "max_body_bytes": 9 }), upload("PUT"), status(503)).await,
        Some(StopReason::BodyTooLarge)
    );
    assert_eq!(
        stop(json!({ "max_total_body_bytes": 9 }), upload("PUT"), status(503)).await,
        Some(StopReason::BodyTooLarge)
    );
    assert_eq!(
        stop(
            json!({ "max_hinted_wait": "1s" }),
            upload("PUT"),
            status(503).header("retry-after", "2")
        )
        .await,
        Some(StopReason::HintTooLong)
    );
    assert_eq!(stop(json!({}), upload("PUT"), cut_off.clone()).await, Some(StopReason::Attempts));
    assert_eq!(stop(json!({ "max_whole_body_bytes": 2 }), upload("PUT"), cut_off).await, None);

    let stalls = status(200).body(|| {
        let (sender, body) = channel();
        sender.send(data("abc")).unwrap();
        tokio::spawn(async move { sender.closed().await });
        body
    });
    let (inspecting, shown) = crate::inspect::slow_down();
    let start = Instant::now();
    retry(
        inspecting.clone().configure(&load(json!({ "max_inspect_bytes": 2 }))),
        &script([stalls.clone()]),
    )
    .oneshot(get())
    .await
    .unwrap();
    retry(
        inspecting.configure(&load(json!({ "max_inspect_time": "3s" }))),
        &script([stalls.clone()]),
    )
    .oneshot(get())
    .await
    .unwrap();
    let whole = exact()
        .read_whole_body(100, secs(1))
        .configure(&load(json!({ "max_whole_body_time": "4s" })));
    retry(whole, &script([stalls])).oneshot(get()).await.unwrap();
    assert_eq!(
        (shown.take(), start.elapsed()),
        (vec![Some("ab".into()), Some("abc".into())], secs(7))
    );

    let config = load(json!({ "codes": ["resource_exhausted"], "max_retries": 1 }));
    let policy = RetryPolicy::grpc().assume_idempotent().configure(&config);
    assert_eq!(
        report(
            &retry(policy, &script([code(Code::ResourceExhausted)]))
                .oneshot(call("/s/m"))
                .await
                .unwrap()
        )
        .0,
        2
    );
    let attempts = Shared::new();
    let policy =
        RetryPolicy::when(|outcome: &Result<(), usize>| outcome.is_err()).configure(&config);
    assert_eq!(policy.run(|| ready(Err(attempts.push(())))).await, Err(2));
}

#[test]
fn an_error_names_the_key_and_the_fix_in_each_format() {
    for (config, expected) in [
        (json!({ "max_retrys": 5 }), "max_retrys: must be one of the keys max_retries, max_delay,"),
        (json!({ "bad\nkey": 5 }), "bad\\nkey: must be one of the keys"),
        (json!({ "max_retries": -1 }), "max_retries: must be a whole number, not negative"),
        (json!({ "max_retries": 1.5 }), "max_retries: must be a whole number"),
        (
            json!({ "max_retries": 5_000_000_000_u64 }),
            "max_retries: must be at most 4294967295, not 5000000000",
        ),
        (json!({ "max_delay": 10 }), "max_delay: must be a duration with a unit"),
        (json!({ "max_delay": "10" }), "max_delay: must be a duration with a unit"),
        (json!({ "max_elapsed": "-1s" }), "max_elapsed: must be a duration with a unit"),
        (json!({ "max_elapsed": "1 0s" }), "max_elapsed: must be a duration with a unit"),
        (json!({ "max_elapsed": "1,000ms" }), "max_elapsed: must be a duration with a unit"),
        (json!({ "jitter": "some" }), r#"jitter: must be one of "none", "full","#),
        (
            json!({ "jitter": { "kind": "proportional", "ratio": 50 } }),
            "jitter.ratio: must be from 0 to 1, not 50",
        ),
        (json!({ "backoff": "linear" }), "backoff: must be a table with the keys kind and first"),
        (json!({ "backoff": { "base": "1s" } }), "backoff.kind: must be present"),
        (
            json!({ "backoff": { "kind": "linear", "first": "1s" } }),
            "backoff.step: must be present",
        ),
        (
            json!({ "backoff": { "kind": "linear", "base": "1s" } }),
            "backoff.base: must be one of the keys kind, first, step",
        ),
        (
            json!({ "backoff": { "kind": "constant", "wait": 100 } }),
            "backoff.wait: must be a duration with a unit",
        ),
        (
            json!({ "backoff": { "kind": "exponential", "base": "1s", "factor": -2 } }),
            "backoff.factor: must be a finite number above 0",
        ),
        (json!({ "budget": false }), r#"budget: must be one of "none", "standard", "throttle""#),
        (
            json!({ "budget": { "kind": "throttle", "max_tokens": 0, "token_ratio": 1 } }),
            "budget.max_tokens: must be from",
        ),
        (json!({ "statuses": [503, 5030] }), "statuses[1]: must be a status from 100 to 999"),
        (json!({ "statuses": ["599-500"] }), "statuses[0]: must be a status from 100 to 999"),
        (json!({ "max_body_bytes": "5MB" }), "max_body_bytes: must be a whole number"),
    ] {
        for loaded in load_each(&config) {
            let error = loaded.unwrap_err();
            assert!(error.contains(&format!("invalid {expected}")), "{error}");
        }
    }
    let not_a_number =
        toml::from_str::<RetryConfig>("jitter = { kind = \"proportional\", ratio = nan }")
            .unwrap_err();
    assert!(
        not_a_number.to_string().contains("invalid jitter.ratio: must be from 0 to 1"),
        "{not_a_number}"
    );
    let twice = serde_json::from_str::<RetryConfig>(r#"{ "max_retries": 1, "max_retries": 9 }"#)
        .unwrap_err();
    assert!(twice.to_string().contains("invalid max_retries: must be given only once"), "{twice}");
}

/// The files in `configs-v1` are frozen: users have stored configs like them.
#[tokio::test(start_paused = true)]
async fn configs_of_format_1_keep_their_meaning() {
    let toml = toml::from_str(include_str!("configs-v1/every-key.toml")).unwrap();
    assert_eq!(gaps(&toml).await, [10, 15, 20, 25, 25]);
    let json = serde_json::from_str(include_str!("configs-v1/throttled.json")).unwrap();
    assert_eq!(gaps(&json).await, [500, 1500, 4500]);
    let yaml = serde_yaml_ng::from_str(include_str!("configs-v1/as-typed.yaml")).unwrap();
    assert_eq!(gaps(&yaml).await, [20_000, 20_000, 40_000]);
}
