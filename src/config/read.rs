//! Reads each kind of value in a config.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use jiff::SignedDuration;

use crate::{
    backoff::{self, Backoff},
    budget::{Budget, StandardBudget, Throttle},
    decide::setting::above_zero,
    destination::{hedge::Hedge, upstreams},
    document::node::{Checked, Node, same_name},
    jitter::{self, Jitter},
    protocol::{routes, status::StatusSet},
    replay::Origin,
};

/// Makes a fresh budget for each policy that is configured.
pub(super) type BudgetKind = Arc<dyn Fn() -> Option<Arc<dyn Budget>> + Send + Sync>;

pub(super) fn duration(node: &Node<'_>) -> Checked<Duration> {
    // jiff takes a comma for a decimal point, which would read "1,000ms" as 1 ms.
    let text = node.text().ok().filter(|text| !text.contains(','));
    let signed = text.and_then(|text| text.to_lowercase().parse::<SignedDuration>().ok());
    signed
        .and_then(|signed| signed.try_into().ok())
        .ok_or_else(|| node.must_be("a duration with a unit from ns to h and no sign or comma, such as \"250ms\", \"10s\" or \"1m 30s\""))
}

/// Reads `"name"` or `{ kind = "name", ... }`. Each kind comes with the keys that it takes.
fn kind<'k>(node: &Node<'_>, kinds: &[(&'k str, &[&str])]) -> Checked<&'k str> {
    let named = if node.is_table() { node.require("kind")? } else { *node };
    let Some(&(kind, keys)) =
        kinds.iter().find(|(kind, _)| named.text().is_ok_and(|name| same_name(name, kind)))
    else {
        let names: Vec<String> = kinds.iter().map(|(kind, _)| format!("{kind:?}")).collect();
        return Err(named.must_be(&format!("one of {}", names.join(", "))));
    };
    if node.is_table() {
        node.allow_only(&[&["kind"], keys].concat())?;
    }
    Ok(kind)
}

/// A key that a bare name may leave out.
fn optional<T>(
    node: &Node<'_>,
    key: &str,
    read: impl FnOnce(&Node<'_>) -> Checked<T>,
) -> Checked<Option<T>> {
    if node.is_table() { node.read(key, read) } else { Ok(None) }
}

fn required<'a>(node: &'a Node<'a>, key: &'a str) -> Checked<Node<'a>> {
    if node.is_table() {
        node.require(key)
    } else {
        Err(node.must_be(&format!("a table with the keys kind and {key}")))
    }
}

pub(super) fn backoff(node: &Node<'_>) -> Checked<Arc<dyn Backoff>> {
    let kinds: [(_, &[_]); 7] = [
        ("none", &[]),
        ("constant", &["wait"]),
        ("linear", &["first", "step"]),
        ("fibonacci", &["first", "second"]),
        ("quadratic", &["base"]),
        ("polynomial", &["base", "degree"]),
        ("exponential", &["base", "factor"]),
    ];
    let time = |key| duration(&required(node, key)?);
    Ok(match kind(node, &kinds)? {
        "none" => Arc::new(backoff::NoBackoff),
        "constant" => Arc::new(backoff::Constant::new(time("wait")?)),
        "linear" => Arc::new(backoff::Linear::new(time("first")?, time("step")?)),
        "fibonacci" => Arc::new(backoff::Fibonacci::new(time("first")?, time("second")?)),
        "quadratic" => Arc::new(backoff::Quadratic::new(time("base")?)),
        "polynomial" => {
            Arc::new(backoff::Polynomial::new(time("base")?, node.require("degree")?.whole()?))
        }
        _ => {
            let doubling = backoff::Exponential::new(time("base")?);
            Arc::new(
                node.read("factor", |factor| {
                    factor.number_for(|factor| doubling.checked_factor(factor))
                })?
                .unwrap_or(doubling),
            )
        }
    })
}

pub(super) fn jitter(node: &Node<'_>) -> Checked<Arc<dyn Jitter>> {
    let kinds: [(_, &[_]); 5] = [
        ("none", &[]),
        ("full", &[]),
        ("equal", &[]),
        ("decorrelated", &[]),
        ("proportional", &["ratio"]),
    ];
    Ok(match kind(node, &kinds)? {
        "none" => Arc::new(jitter::NoJitter),
        "full" => Arc::new(jitter::Full),
        "equal" => Arc::new(jitter::Equal),
        "decorrelated" => Arc::new(jitter::Decorrelated),
        _ => Arc::new(
            optional(node, "ratio", |ratio| ratio.number_for(jitter::Proportional::checked))?
                .unwrap_or_default(),
        ),
    })
}

pub(super) fn budget(node: &Node<'_>) -> Checked<BudgetKind> {
    let kinds: [(_, &[_]); 3] = [
        ("none", &[]),
        ("standard", &["max_parked"]),
        ("throttle", &["max_tokens", "token_ratio"]),
    ];
    Ok(match kind(node, &kinds)? {
        "none" => Arc::new(|| None),
        "standard" => {
            let max_parked = optional(node, "max_parked", |node| node.whole())?;
            Arc::new(move || {
                Some(Arc::new(
                    max_parked.into_iter().fold(StandardBudget::new(), StandardBudget::max_parked),
                ))
            })
        }
        _ => {
            let max = required(node, "max_tokens")?.number_for(Throttle::check)?;
            let ratio = node.require("token_ratio")?.number_for(Throttle::check)?;
            Arc::new(move || Some(Arc::new(Throttle::new(max, ratio))))
        }
    })
}

pub(super) fn statuses(node: &Node<'_>) -> Checked<StatusSet> {
    let mut set = StatusSet::default();
    for item in node.items()? {
        let range = status_range(&item).and_then(|range| StatusSet::checked("", range).ok());
        set.add(range.ok_or_else(|| {
            item.must_be("a status from 100 to 999, or a range such as \"500-599\"")
        })?);
    }
    Ok(set)
}

fn status_range(node: &Node<'_>) -> Option<RangeInclusive<u16>> {
    if let Ok(status) = node.whole() {
        return Some(status..=status);
    }
    let (low, high) = node.text().ok()?.split_once('-')?;
    Some(low.trim().parse().ok()?..=high.trim().parse().ok()?).filter(|range| !range.is_empty())
}

pub(super) fn grpc_name(node: &Node<'_>) -> Checked<String> {
    node.blame(routes::grpc_name("", node.text()?))
}

pub(super) fn hedge(node: &Node<'_>) -> Checked<Option<Hedge>> {
    let is_named = |name| node.text().is_ok_and(|text| same_name(text, name));
    match node.flag() {
        Ok(is_on) => Ok(is_on.then_some(Hedge::Adaptive)),
        Err(_) if is_named("adaptive") => Ok(Some(Hedge::Adaptive)),
        Err(_) if is_named("none") => Ok(None),
        Err(_) => duration(node).map(|delay| Some(Hedge::After(delay))).map_err(|_| {
            node.must_be("\"adaptive\", \"none\", or a duration with a unit, such as \"50ms\"")
        }),
    }
}

pub(super) fn stall_timeout(node: &Node<'_>) -> Checked<Duration> {
    node.blame(above_zero("", duration(node)?))
}

pub(super) fn upstreams(node: &Node<'_>) -> Checked<Vec<Origin>> {
    upstreams::parse(node.items()?.map(|item| item.text()).collect::<Checked<Vec<_>>>()?)
}
