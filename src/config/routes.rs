//! Reads the `routes` of a config.

use http::{Method, uri::Authority};

use super::read;
use crate::{
    decide::schedule::Changes,
    document::node::{Checked, Node},
    protocol::routes::{Matcher, Route, is_plain},
};

const MOST_SEGMENTS: usize = 64;

const KEYS: [&str; 15] = [
    "host",
    "method",
    "path_prefix",
    "grpc_method",
    "max_retries",
    "backoff",
    "jitter",
    "max_delay",
    "max_hinted_wait",
    "statuses",
    "retry_any_method_on",
    "codes",
    "idempotent",
    "paced",
    "hedge",
];

/// A route, and what it matches under each protocol that it is for.
#[derive(Clone)]
pub(super) struct Entry {
    pub(super) http: Option<Matcher>,
    #[cfg_attr(not(feature = "tonic"), expect(dead_code, reason = "only gRPC policies apply it"))]
    pub(super) grpc: Option<Matcher>,
    pub(super) route: Route,
}

pub(super) fn routes(node: &Node<'_>) -> Checked<Vec<Entry>> {
    node.items()?.enumerate().map(|(index, item)| entry(&item, index)).collect()
}

fn entry(node: &Node<'_>, index: usize) -> Checked<Entry> {
    node.allow_only(&KEYS)?;
    let host = node.read("host", host)?;
    let method = node.read("method", method)?;
    let prefix = node.read("path_prefix", prefix)?;
    let name = node.read("grpc_method", read::grpc_name)?;
    let is_for_http = host.is_some() || method.is_some() || prefix.is_some();
    if is_for_http && name.is_some() {
        return Err(
            node.must_be("matched by grpc_method alone, or by host, method and path_prefix")
        );
    }
    let route = Route {
        max_retries: node.read("max_retries", |node| node.whole())?,
        schedule: schedule(node)?,
        statuses: node.read("statuses", read::statuses)?,
        any_method_statuses: node.read("retry_any_method_on", read::statuses)?,
        codes: node.read("codes", |node| node.grpc_codes())?,
        idempotent: node.read("idempotent", |node| node.flag())?,
        paced: node.read("paced", |node| node.flag())?,
        hedge: node.read("hedge", read::hedge)?,
        name: index.to_string(),
    };
    Ok(Entry {
        http: name.is_none().then(|| Matcher { host, method, prefix: prefix.unwrap_or_default() }),
        grpc: (!is_for_http)
            .then(|| Matcher { prefix: name.unwrap_or_default(), ..Matcher::default() }),
        route,
    })
}

/// The keys of a schedule, which a route shares with the whole config.
pub(super) fn schedule(node: &Node<'_>) -> Checked<Changes> {
    Ok(Changes {
        max_delay: node.read("max_delay", read::duration)?,
        max_hinted_wait: node.read("max_hinted_wait", read::duration)?,
        backoff: node.read("backoff", read::backoff)?,
        jitter: node.read("jitter", read::jitter)?,
    })
}

fn host(node: &Node<'_>) -> Checked<String> {
    let host = node.text()?.to_ascii_lowercase();
    let is_valid = host
        .parse::<Authority>()
        .is_ok_and(|parsed| parsed.port().is_some() || parsed.host() == host);
    (is_valid && !host.contains(['@', '*'])).then_some(host).ok_or_else(|| {
        node.must_be(
            "a host such as \"api.example.com\" or \"orders:8080\", with no scheme or wildcard",
        )
    })
}

fn method(node: &Node<'_>) -> Checked<Method> {
    let name =
        node.text().ok().filter(|name| name.chars().all(|c| c.is_ascii_alphabetic() || c == '-'));
    name.and_then(|name| name.to_ascii_uppercase().parse().ok())
        .ok_or_else(|| node.must_be("one HTTP method, such as \"POST\""))
}

fn prefix(node: &Node<'_>) -> Checked<String> {
    let path = node.text()?;
    let is_valid = path.starts_with('/')
        && is_plain(path)
        && !path.contains(['?', '#', '*', '{', ' '])
        && path.split('/').count() <= MOST_SEGMENTS;
    is_valid.then(|| path.trim_matches('/').to_owned()).ok_or_else(|| {
        node.must_be(
            "a plain path such as \"/v1/search\", with no wildcard or query, of under 64 segments",
        )
    })
}
