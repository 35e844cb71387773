//! Applies A6's rules, less those that widely published configs break. `docs/grpc.md` lists them.

use std::{sync::Arc, time::Duration};

use super::{
    code_set,
    service_config::{Schedule, ServiceConfig},
};
use crate::{
    InvalidSetting, RetryPolicy,
    backoff::Exponential,
    budget::Throttle,
    config::{
        node::{Checked, Node},
        read,
        value::Value,
    },
    grpc::{code::Codes, methods::ByMethod},
    http::hint::seconds,
};

const LARGEST_CONFIG: usize = 4 << 20;
const MOST_ATTEMPTS: u32 = 5;

pub(super) fn service_config(json: &str) -> Checked<ServiceConfig> {
    if json.len() > LARGEST_CONFIG {
        return Err(InvalidSetting::new(
            "config",
            format!("must be at most 4 MiB, not {} bytes", json.len()),
        ));
    }
    let value: Value = serde_json::from_str(json.trim_start_matches('\u{feff}'))
        .map_err(|error| InvalidSetting::new("config", format!("must be JSON: {error}")))?;
    let root = Node::root(&value);
    let mut config = ServiceConfig { base: RetryPolicy::grpc(), schedules: ByMethod::default() };
    let mut timeouts = ByMethod::default();
    let mut has_timeouts = false;

    if let Some(entries) = root.get("methodConfig")? {
        for entry in entries.items()? {
            let timeout = entry.read("timeout", duration)?.filter(|timeout| !timeout.is_zero());
            let (codes, schedule) = retry_policy(&entry)?.unzip();
            has_timeouts |= timeout.is_some();
            let Some(names) = entry.get("name")? else { continue };
            // Every name goes in every table, because the most specific entry is used whole.
            for node in names.items()? {
                let name = name(&node)?;
                config
                    .base
                    .protocol
                    .rules
                    .configured
                    .insert(name.clone(), codes.unwrap_or_default());
                config.schedules.insert(name.clone(), schedule.clone());
                timeouts.insert(name, timeout);
            }
        }
    }
    if has_timeouts {
        config.base.protocol.timeouts = timeouts;
    }
    if let Some(throttling) = root.get("retryThrottling")? {
        let (max, ratio) =
            read::throttle(&throttling.require("maxTokens")?, &throttling.require("tokenRatio")?)?;
        config.base.rules.budget = Some(Arc::new(Throttle::new(max, ratio)));
    }
    Ok(config)
}

fn name(node: &Node<'_>) -> Checked<String> {
    let part = |key| node.get(key)?.map_or(Ok(""), |part| part.text());
    match (part("service")?, part("method")?) {
        (service, "") => Ok(service.to_owned()),
        ("", _) => Err(node.must_be("given a service, since it has a method")),
        (service, method) => Ok(format!("{service}/{method}")),
    }
}

fn retry_policy(entry: &Node<'_>) -> Checked<Option<(Codes, Schedule)>> {
    let Some(policy) = entry.get("retryPolicy")? else { return Ok(None) };
    if let Some(hedging) = entry.get("hedgingPolicy")? {
        return Err(hedging.must_be("absent when there is a retryPolicy"));
    }
    let codes = code_set(&read::codes(&policy.require("retryableStatusCodes")?)?);
    if codes.is_empty() {
        return Ok(None);
    }
    let max_retries = policy.read("maxAttempts", attempts)?.unwrap_or(MOST_ATTEMPTS) - 1;
    let initial = Exponential::new(backoff(&policy.require("initialBackoff")?)?);
    let max_backoff = backoff(&policy.require("maxBackoff")?)?;
    let backoff =
        policy.require("backoffMultiplier")?.number_for(|factor| initial.checked_factor(factor))?;
    Ok(Some((codes, Schedule { max_retries, backoff: Arc::new(backoff), max_backoff })))
}

fn attempts(node: &Node<'_>) -> Checked<u32> {
    let count = node.whole::<u32>().ok().filter(|count| *count >= 2);
    count
        .map(|count| count.min(MOST_ATTEMPTS))
        .ok_or_else(|| node.must_be("a whole number of 2 or more"))
}

fn backoff(node: &Node<'_>) -> Checked<Duration> {
    Some(duration(node)?).filter(|wait| !wait.is_zero()).ok_or_else(|| node.must_be("above 0s"))
}

/// Protobuf's form of a duration, which is not the form of a `RetryConfig`.
fn duration(node: &Node<'_>) -> Checked<Duration> {
    let duration = node.text().ok().and_then(|text| seconds(text.strip_suffix('s')?));
    duration.ok_or_else(|| node.must_be("a string of seconds, not negative, such as \"0.1s\""))
}
