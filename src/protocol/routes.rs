//! Rules for some requests only, found by host, method and path.

use std::{borrow::Cow, sync::Arc};

use foldhash::HashMap;
use http::{Method, header::HOST};

use super::status::StatusSet;
use crate::{
    decide::{schedule::Changes, setting::InvalidSetting},
    destination::hedge::Hedge,
    replay::head::RequestHead,
};

/// Which requests a route is for. A part that is absent matches any.
#[derive(Clone, Default)]
pub(crate) struct Matcher {
    /// In lower case, with a port if only that port matches.
    pub(crate) host: Option<String>,
    pub(crate) method: Option<Method>,
    /// Whole segments, without the slashes at either end.
    pub(crate) prefix: String,
}

/// What a route overrides.
#[derive(Clone, Default)]
pub(crate) struct Route {
    pub(crate) max_retries: Option<u32>,
    pub(crate) schedule: Changes,
    pub(crate) statuses: Option<StatusSet>,
    pub(crate) any_method_statuses: Option<StatusSet>,
    #[cfg_attr(not(feature = "tonic"), expect(dead_code, reason = "only gRPC policies apply it"))]
    pub(crate) codes: Option<Vec<i32>>,
    pub(crate) idempotent: Option<bool>,
    pub(crate) paced: Option<bool>,
    pub(crate) hedge: Option<Option<Hedge>>,
    /// Its calls are timed apart from others for hedging, under this name.
    pub(crate) name: String,
}

#[derive(Default)]
pub(crate) struct Routes {
    routes: Vec<Route>,
    any_host: Tree,
    by_host: HashMap<String, Tree>,
    /// Every status that some route retries. Any other needs no match to be judged.
    pub(crate) statuses: StatusSet,
    /// Whether some route paces or hedges, so that every call has to be matched.
    pub(crate) steers: bool,
}

/// A tree of path segments.
#[derive(Default)]
struct Tree {
    /// The first route that ends here for each method, in order.
    routes: Vec<(Option<Method>, u32)>,
    children: HashMap<Box<str>, Tree>,
}

impl Routes {
    #[cfg_attr(not(feature = "serde"), expect(dead_code, reason = "routes come from configs"))]
    pub(crate) fn new(entries: impl IntoIterator<Item = (Matcher, Route)>) -> Arc<Self> {
        let mut all = Self::default();
        for (index, (Matcher { host, method, prefix }, route)) in (0..).zip(entries) {
            let root = host.map_or(&mut all.any_host, |host| all.by_host.entry(host).or_default());
            let tree = prefix
                .split_terminator('/')
                .fold(root, |tree, segment| tree.children.entry(segment.into()).or_default());
            if tree.routes.iter().all(|(earlier, _)| earlier.is_some() && *earlier != method) {
                tree.routes.push((method, index));
            }
            route
                .statuses
                .into_iter()
                .chain(route.any_method_statuses)
                .for_each(|set| all.statuses.add(set));
            all.steers |= route.paced == Some(true) || route.hedge.flatten().is_some();
            all.routes.push(route);
        }
        Arc::new(all)
    }

    /// The first route that matches. `path` gives what the prefixes are compared with.
    #[inline]
    pub(crate) fn find(
        &self,
        head: &RequestHead,
        path: fn(&RequestHead) -> &str,
    ) -> Option<&Route> {
        self.routes.get(head.route(|| self.search(head, path(head))) as usize)
    }

    fn search(&self, head: &RequestHead, path: &str) -> u32 {
        let first = self.any_host.search(head.method(), path);
        if self.by_host.is_empty() {
            return first;
        }
        let in_header = || str::from_utf8(head.header(HOST)?).ok();
        let host = Some(head.host())
            .filter(|host| !host.is_empty())
            .or_else(in_header)
            .unwrap_or_default();
        let host = if host.bytes().any(|byte| byte.is_ascii_uppercase()) {
            Cow::Owned(host.to_ascii_lowercase())
        } else {
            host.into()
        };
        let without_port = host.rsplit_once(':').map(|(name, _)| name);
        let trees =
            [Some(&*host), without_port].into_iter().filter_map(|name| self.by_host.get(name?));
        trees.map(|tree| tree.search(head.method(), path)).fold(first, u32::min)
    }
}

impl Tree {
    fn search(&self, method: &Method, path: &str) -> u32 {
        let mut tree = self;
        let mut first = u32::MAX;
        let mut segments = path.strip_prefix('/').unwrap_or(path).split('/');
        loop {
            let matching = tree
                .routes
                .iter()
                .find(|(only, _)| only.as_ref().is_none_or(|only| only == method));
            first = matching.map_or(first, |(_, index)| first.min(*index));
            let child = (!tree.children.is_empty()).then(|| tree.children.get(segments.next()?));
            let Some(child) = child.flatten() else { return first };
            tree = child;
        }
    }
}

impl Route {
    /// A route can take idempotency from any request, but gives it only where the path is plain.
    pub(crate) fn idempotent(&self, head: &RequestHead) -> Option<bool> {
        self.idempotent.filter(|&idempotent| !idempotent || is_plain(head.path()))
    }
}

/// Whether every server would read the same segments in this path as the routes do.
pub(crate) fn is_plain(path: &str) -> bool {
    let hides_a_letter = |after_percent: &str| {
        let byte = after_percent.get(..2).and_then(|hex| u8::from_str_radix(hex, 16).ok());
        byte.is_none_or(|byte| {
            byte.is_ascii_alphanumeric()
                || byte.is_ascii_control()
                || b"./\\;%-_~?#".contains(&byte)
        })
    };
    !path.contains(['\\', ';'])
        && !path.contains("//")
        && !path.split('/').any(|segment| matches!(segment, "." | ".."))
        && !path.split('%').skip(1).any(hides_a_letter)
}

/// A gRPC method or service, as `shop.Orders/Get` or `shop.Orders`.
#[cfg_attr(
    not(any(feature = "serde", feature = "tonic")),
    expect(dead_code, reason = "for either")
)]
pub(crate) fn grpc_name(setting: &str, name: &str) -> Result<String, InvalidSetting> {
    let bare = name.strip_prefix('/').unwrap_or(name);
    let is_word = |part: &str| {
        !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || "._-".contains(c))
    };
    if bare.splitn(2, '/').all(is_word) {
        return Ok(bare.to_owned());
    }
    let rule = format!("must be like \"shop.Orders\" or \"shop.Orders/Get\", not {name:?}");
    Err(InvalidSetting::new(setting, rule))
}
