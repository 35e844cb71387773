//! Settings from a file.

#[cfg(feature = "tonic")]
mod grpc;
mod read;
mod routes;

use std::{fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Deserializer, de::Error};

use self::{read::BudgetKind, routes::Entry};
use crate::{
    RetryPolicy, When,
    decide::schedule::Changes,
    destination::{
        hedge::{Hedge, Hedger},
        upstreams::Upstreams,
    },
    document::{
        node::{Checked, Node},
        value::Value,
    },
    http::Http,
    protocol::{
        outbound::Outbound,
        routes::{Matcher, Routes},
        status::StatusSet,
    },
    replay::Origin,
};

/// Retry settings, deserialized from TOML, JSON, YAML or any other self-describing format.
///
/// Every key is optional, and `configure` applies those that are present. An unknown key or an
/// impossible value is an error at load. The [manual](crate::manual::configuration) lists the keys.
#[derive(Clone, Default)]
pub struct RetryConfig {
    max_retries: Option<u32>,
    schedule: Changes,
    max_elapsed: Option<Duration>,
    budget: Option<BudgetKind>,
    statuses: Option<StatusSet>,
    retry_any_method_on: Option<StatusSet>,
    trust_idempotency_key: Option<bool>,
    // Both are checked in every build, so that a file that loads in one program loads in all.
    #[cfg_attr(not(feature = "tonic"), expect(dead_code, reason = "only gRPC policies apply it"))]
    codes: Option<Vec<i32>>,
    #[cfg_attr(not(feature = "tonic"), expect(dead_code, reason = "only gRPC policies apply it"))]
    idempotent_methods: Option<Vec<String>>,
    max_body_bytes: Option<usize>,
    max_total_body_bytes: Option<usize>,
    max_inspect_bytes: Option<usize>,
    max_inspect_time: Option<Duration>,
    max_whole_body_bytes: Option<usize>,
    max_whole_body_time: Option<Duration>,
    paced: Option<bool>,
    hedge: Option<Option<Hedge>>,
    max_hedge_share: Option<f64>,
    upstreams: Option<Vec<Origin>>,
    resume_downloads: Option<bool>,
    stall_timeout: Option<Duration>,
    routes: Option<Vec<Entry>>,
}

impl RetryConfig {
    fn read(root: &Node<'_>) -> Checked<Self> {
        /// Names each field once, as the key to allow and the key to read.
        macro_rules! fields {
            ($first:ident: $read_first:expr, $($key:ident: $read:expr),+ $(,)?) => {{
                root.allow_only(&[
                    stringify!($first), "max_delay", "max_hinted_wait", "backoff", "jitter", $(stringify!($key)),+
                ])?;
                Ok(Self {
                    $first: root.read(stringify!($first), $read_first)?,
                    schedule: routes::schedule(root)?,
                    $($key: root.read(stringify!($key), $read)?),+
                })
            }};
        }
        fields! {
            max_retries: |node| node.whole(),
            max_elapsed: read::duration,
            budget: read::budget,
            statuses: read::statuses,
            retry_any_method_on: read::statuses,
            trust_idempotency_key: |node| node.flag(),
            codes: |node| node.grpc_codes(),
            idempotent_methods: |node| node.items()?.map(|item| read::grpc_name(&item)).collect(),
            max_body_bytes: |node| node.whole(),
            max_total_body_bytes: |node| node.whole(),
            max_inspect_bytes: |node| node.whole(),
            max_inspect_time: read::duration,
            max_whole_body_bytes: |node| node.whole(),
            max_whole_body_time: read::duration,
            paced: |node| node.flag(),
            hedge: read::hedge,
            max_hedge_share: |node| node.number_for(Hedger::check),
            upstreams: read::upstreams,
            resume_downloads: |node| node.flag(),
            stall_timeout: read::stall_timeout,
            routes: routes::routes,
        }
    }

    /// Applies the keys that every protocol has.
    fn apply<C>(&self, mut policy: RetryPolicy<C>) -> RetryPolicy<C> {
        let settings = &mut policy.settings;
        set(&mut settings.max_retries, self.max_retries);
        set(&mut settings.max_elapsed, self.max_elapsed.map(Some));
        set(&mut settings.budget, self.budget.as_ref().map(|build| build()));
        settings.schedule = self.schedule.made_to(&settings.schedule);
        policy
    }

    /// Applies the keys that HTTP and gRPC share. `matcher` picks the routes for one of them.
    fn apply_outbound(&self, outbound: &mut Outbound, matcher: fn(&Entry) -> Option<Matcher>) {
        outbound.pool.change(self.max_body_bytes, self.max_total_body_bytes);
        set(&mut outbound.traffic.is_paced, self.paced);
        set(&mut outbound.traffic.hedge, self.hedge);
        set(
            &mut outbound.traffic.hedger,
            self.max_hedge_share.map(|share| Arc::new(Hedger::new(share))),
        );
        if let Some(entries) = &self.routes {
            let routes =
                entries.iter().filter_map(|entry| Some((matcher(entry)?, entry.route.clone())));
            outbound.routes = Some(Routes::new(routes));
        }
    }
}

fn set<T>(setting: &mut T, configured: Option<T>) {
    if let Some(value) = configured {
        *setting = value;
    }
}

impl<K> RetryPolicy<When<K>> {
    /// Applies the keys that `config` has, less those for HTTP and gRPC.
    pub fn configure(self, config: &RetryConfig) -> Self {
        config.apply(self)
    }
}

impl<M, R> RetryPolicy<Http<M, R>> {
    /// Applies the keys that `config` has, less those for gRPC.
    pub fn configure(mut self, config: &RetryConfig) -> Self {
        let Http { rules, outbound, inspection, downloads, .. } = &mut self.protocol;
        set(&mut rules.statuses, config.statuses);
        set(&mut rules.any_method_statuses, config.retry_any_method_on);
        set(&mut rules.trusts_keys, config.trust_idempotency_key);
        set(&mut inspection.start.bytes, config.max_inspect_bytes);
        set(&mut inspection.start.time, config.max_inspect_time);
        if let Some(whole) = &mut inspection.whole {
            set(&mut whole.bytes, config.max_whole_body_bytes);
            set(&mut whole.time, config.max_whole_body_time);
        }
        set(&mut downloads.resumes, config.resume_downloads);
        set(&mut downloads.stall_timeout, config.stall_timeout);
        // One file may serve several policies, and must not send another client's credentials here.
        if let Some(upstreams) = &mut outbound.traffic.upstreams {
            set(upstreams, config.upstreams.as_deref().map(Upstreams::new));
        }
        config.apply_outbound(outbound, |entry| entry.http.clone());
        config.apply(self)
    }
}

impl<'de> Deserialize<'de> for RetryConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Checking a tree of values gives the same errors, with the same key paths, in every format.
        match Value::deserialize(deserializer)? {
            // An empty YAML file, or an empty section of one.
            Value::Null => Ok(Self::default()),
            value => Self::read(&Node::root(&value)).map_err(D::Error::custom),
        }
    }
}

impl fmt::Debug for RetryConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RetryConfig")
            .field("max_retries", &self.max_retries)
            .field("max_delay", &self.schedule.max_delay)
            .field("max_elapsed", &self.max_elapsed)
            .finish_non_exhaustive()
    }
}
