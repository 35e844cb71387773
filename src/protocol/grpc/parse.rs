//! Applies A6's rules, less those that widely published configs break. `docs/grpc.md` lists them.

use std::{sync::Arc, time::Duration};

use tonic::Code;

use super::{
    code::Codes,
    rules::{ByMethod, MethodConfig},
    service_config::{Retries, ServiceConfig},
};
use crate::{
    decide::{
        backoff::Exponential,
        setting::{InvalidSetting, above_zero},
        standard::RetryPolicy,
        trace,
    },
    destination::throttle::Throttle,
    document::{
        node::{Checked, Node},
        value::Value,
    },
    protocol::http::hint::seconds,
};

const LARGEST_CONFIG: usize = 4 << 20;
const MOST_ATTEMPTS: u32 = 5;

/// Keys that change a call's outcome, but belong to the client that encodes its messages.
const NOT_APPLIED: [(&str, &str); 2] = [
    ("maxRequestMessageBytes", "set max_encoding_message_size on the generated client"),
    ("maxResponseMessageBytes", "set max_decoding_message_size on the generated client"),
];

impl ServiceConfig {
    /// Reads a config of at most 4 MiB.
    ///
    /// # Errors
    /// If it is invalid. The error gives the JSON path and the rule that is broken.
    pub fn from_json(json: &str) -> Result<Self, InvalidSetting> {
        service_config(json)
    }
}

fn service_config(json: &str) -> Checked<ServiceConfig> {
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
    let rules = &mut config.base.protocol.rules;

    if let Some(entries) = root.get("methodConfig")? {
        for entry in entries.items()? {
            let hedging = entry.get("hedgingPolicy")?;
            let (codes, retries) = match (entry.get("retryPolicy")?, hedging) {
                (Some(_), Some(hedging)) => {
                    return Err(hedging.must_be("absent when there is a retryPolicy"));
                }
                (Some(policy), None) => retry_policy(&policy)?,
                (None, Some(policy)) => Some(hedging_policy(&policy)?),
                (None, None) => None,
            }
            .unzip();
            let hedging_delay =
                |policy: Node<'_>| Ok(policy.read("hedgingDelay", duration)?.unwrap_or_default());
            let method = MethodConfig {
                codes: codes.unwrap_or_default(),
                timeout: entry.read("timeout", duration)?.filter(|timeout| !timeout.is_zero()),
                hedging_delay: hedging.map(hedging_delay).transpose()?,
                waits_for_ready: entry.read("waitForReady", |node| node.flag())?.unwrap_or(false),
            };
            for (key, advice) in NOT_APPLIED {
                if entry.get(key)?.is_some() {
                    trace::not_applied(key, advice);
                }
            }
            rules.has_timeouts |= method.timeout.is_some();
            rules.has_hedges |= method.hedging_delay.is_some();
            let Some(names) = entry.get("name")? else { continue };
            // Every name goes in both tables, because the most specific entry is used whole.
            for node in names.items()? {
                let name = name(&node)?;
                rules.configured.insert(name.clone(), method);
                config.schedules.insert(name, retries.clone());
            }
        }
    }
    if let Some(throttling) = root.get("retryThrottling")? {
        let max = throttling.require("maxTokens")?;
        let ratio = throttling.require("tokenRatio")?;
        let throttle =
            Throttle::new(max.number_for(Throttle::check)?, ratio.number_for(Throttle::check)?);
        config.base.settings.budget = Some(Arc::new(throttle));
    }
    Ok(config)
}

fn code_set(node: &Node<'_>) -> Checked<Codes> {
    Ok(node.grpc_codes()?.into_iter().map(Code::from_i32).collect())
}

fn name(node: &Node<'_>) -> Checked<String> {
    let part = |key| node.get(key)?.map_or(Ok(""), |part| part.text());
    match (part("service")?, part("method")?) {
        (service, "") => Ok(service.to_owned()),
        ("", _) => Err(node.must_be("given a service, since it has a method")),
        (service, method) => Ok(format!("{service}/{method}")),
    }
}

fn retry_policy(policy: &Node<'_>) -> Checked<Option<(Codes, Retries)>> {
    let codes = code_set(&policy.require("retryableStatusCodes")?)?;
    if codes.is_empty() {
        return Ok(None);
    }
    let max_retries = max_retries(policy)?;
    let initial = Exponential::new(backoff(&policy.require("initialBackoff")?)?);
    let max_backoff = backoff(&policy.require("maxBackoff")?)?;
    let backoff =
        policy.require("backoffMultiplier")?.number_for(|factor| initial.checked_factor(factor))?;
    Ok(Some((codes, Retries { max_retries, backoff: Arc::new(backoff), max_backoff })))
}

/// Once no attempt is in flight, the next hedge is a retry with no backoff.
fn hedging_policy(policy: &Node<'_>) -> Checked<(Codes, Retries)> {
    let max_retries = max_retries(policy)?;
    let max_backoff = Duration::ZERO;
    let retries =
        Retries { max_retries, backoff: Arc::new(Exponential::new(max_backoff)), max_backoff };
    Ok((policy.read("nonFatalStatusCodes", code_set)?.unwrap_or_default(), retries))
}

fn max_retries(policy: &Node<'_>) -> Checked<u32> {
    Ok(policy.read("maxAttempts", attempts)?.unwrap_or(MOST_ATTEMPTS) - 1)
}

fn attempts(node: &Node<'_>) -> Checked<u32> {
    let count = node.whole::<u32>().ok().filter(|count| *count >= 2);
    count
        .map(|count| count.min(MOST_ATTEMPTS))
        .ok_or_else(|| node.must_be("a whole number of 2 or more"))
}

fn backoff(node: &Node<'_>) -> Checked<Duration> {
    node.blame(above_zero("", duration(node)?))
}

/// Protobuf's form of a duration, which is not the form of a `RetryConfig`.
fn duration(node: &Node<'_>) -> Checked<Duration> {
    let duration = node.text().ok().and_then(|text| seconds(text.strip_suffix('s')?));
    duration.ok_or_else(|| node.must_be("a string of seconds, not negative, such as \"0.1s\""))
}
