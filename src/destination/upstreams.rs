//! A list of replicas, the health of each, and one call's way through them.

use std::{
    collections::HashMap,
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{
    Uri,
    uri::{Authority, Scheme},
};
use smallvec::SmallVec;

use crate::{
    clock::Instant,
    decide::{event::Cause, setting::InvalidSetting},
    lock,
    replay::Origin,
};

/// The failures in a row that leave an upstream out. A failure to connect counts as all of them.
const STRIKES: u32 = 5;
const FIRST_PROBE: Duration = Duration::from_secs(1);
const LONGEST_BETWEEN_PROBES: Duration = Duration::from_secs(8);

/// A policy's list of upstreams. Clones share it, so keep one to replace the list while running.
#[derive(Clone)]
pub struct Upstreams(Arc<Mutex<List>>);

struct List {
    upstreams: Vec<Arc<Upstream>>,
    /// Where the next call starts to look.
    turn: usize,
}

pub(crate) struct Upstream {
    pub(crate) origin: Origin,
    strikes: AtomicU32,
    /// When it is next probed, and how long after the last probe that is.
    probe: Mutex<(Instant, Duration)>,
}

impl Upstreams {
    pub(crate) fn new(origins: &[Origin]) -> Self {
        let upstreams = Self(Arc::new(Mutex::new(List { upstreams: Vec::new(), turn: 0 })));
        upstreams.set(origins);
        upstreams
    }

    /// Sends later attempts to `urls`. An upstream that stays in the list keeps its health.
    ///
    /// # Errors
    /// As [`RetryPolicy::upstreams`](crate::RetryPolicy::upstreams). The list then stays as it was.
    pub fn replace(&self, urls: impl IntoIterator<Item: AsRef<str>>) -> Result<(), InvalidSetting> {
        self.set(&parse(urls)?);
        Ok(())
    }

    fn set(&self, origins: &[Origin]) {
        let mut list = lock(&self.0);
        let mut known: HashMap<Origin, Option<Arc<Upstream>>> = list
            .upstreams
            .drain(..)
            .map(|upstream| (upstream.origin.clone(), Some(upstream)))
            .collect();
        // An origin that is named twice finds its entry empty the second time.
        list.upstreams.extend(origins.iter().filter_map(|origin| {
            known.entry(origin.clone()).or_insert_with(|| Some(Upstream::new(origin))).take()
        }));
    }

    /// Returns whether this leaves the upstream out.
    fn strike(&self, upstream: &Upstream, strikes: u32) -> bool {
        let add = |before: u32| Some(before.saturating_add(strikes));
        let before = upstream.strikes.fetch_update(Relaxed, Relaxed, add).unwrap_or(0);
        if before >= STRIKES || before + strikes < STRIKES {
            return false;
        }
        let now = Instant::now();
        *lock(&upstream.probe) = (now + FIRST_PROBE, FIRST_PROBE);
        // If all fail, it may be the requests. Once any works again, the rest should follow at once.
        let list = lock(&self.0);
        if !list.upstreams.iter().any(|upstream| upstream.is_in()) {
            for upstream in &list.upstreams {
                *lock(&upstream.probe) = (now, FIRST_PROBE / 2);
            }
        }
        true
    }

    pub(crate) fn contains(&self, uri: &Uri) -> bool {
        lock(&self.0).upstreams.iter().any(|upstream| upstream.origin.is_that_of(uri))
    }
}

impl fmt::Debug for Upstreams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(lock(&self.0).upstreams.iter().map(|upstream| upstream.name()))
            .finish()
    }
}

pub(crate) fn parse(
    urls: impl IntoIterator<Item: AsRef<str>>,
) -> Result<Vec<Origin>, InvalidSetting> {
    let origin = |index: usize, url: &str| {
        parse_one(url.trim()).ok_or_else(|| {
            let shown = if url.contains('@') {
                "a URL with credentials".into()
            } else {
                format!("{:?}", url.split('?').next().unwrap_or(url))
            };
            let rule =
                format!("must be like \"http://host:8080\", with no path or query, not {shown}");
            InvalidSetting::new(format!("upstreams[{index}]"), rule)
        })
    };
    let origins: Vec<Origin> = urls
        .into_iter()
        .enumerate()
        .map(|(index, url)| origin(index, url.as_ref()))
        .collect::<Result<_, _>>()?;
    if origins.is_empty() {
        return Err(InvalidSetting::new("upstreams", "must have at least one entry"));
    }
    Ok(origins)
}

fn parse_one(url: &str) -> Option<Origin> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme().filter(|scheme| [Scheme::HTTP, Scheme::HTTPS].contains(scheme))?;
    let is_host_and_port = |authority: &&Authority| {
        let rest = authority.as_str().strip_prefix(authority.host());
        !authority.host().is_empty()
            && rest.is_some_and(|rest| rest.is_empty() || authority.port().is_some())
    };
    let authority = uri.authority().filter(is_host_and_port)?;
    (uri.path() == "/" && uri.query().is_none() && !url.contains(['#', '@']))
        .then(|| Origin { scheme: scheme.clone(), authority: authority.clone() })
}

impl Upstream {
    fn new(origin: &Origin) -> Arc<Self> {
        let probe = Mutex::new((Instant::now(), FIRST_PROBE));
        Arc::new(Self { origin: origin.clone(), strikes: AtomicU32::new(0), probe })
    }

    pub(crate) fn name(&self) -> &str {
        self.origin.authority.as_str()
    }

    fn is_in(&self) -> bool {
        self.strikes.load(Relaxed) < STRIKES
    }

    /// Takes the probe that is due, if one is. A call that could not be retried goes only if no
    /// other has come for a long time.
    fn take_probe(&self, can_retry: bool) -> bool {
        let now = Instant::now();
        let (at, gap) = &mut *lock(&self.probe);
        let is_due = now >= if can_retry { *at } else { *at + LONGEST_BETWEEN_PROBES };
        if is_due {
            *gap = (*gap * 2).min(LONGEST_BETWEEN_PROBES);
            *at = now + *gap;
        }
        is_due
    }

    /// Returns whether this takes it back.
    pub(crate) fn succeeded(&self) -> bool {
        self.strikes.load(Relaxed) > 0 && self.strikes.swap(0, Relaxed) >= STRIKES
    }
}

/// One call's way through the list.
pub(crate) struct Tour {
    upstreams: Upstreams,
    can_retry: bool,
    attempts: usize,
    last_was_out: bool,
    /// Each upstream tried, and how it failed if that has not been held against it yet.
    tried: SmallVec<[(Arc<Upstream>, Option<Cause>); 2]>,
}

impl Tour {
    pub(crate) fn new(upstreams: &Upstreams, can_retry: bool) -> Self {
        Self {
            upstreams: upstreams.clone(),
            can_retry,
            attempts: 0,
            last_was_out: false,
            tried: SmallVec::new(),
        }
    }

    /// Chooses in turn among the best there are.
    pub(crate) fn next(&mut self, is_hedge: bool) -> Arc<Upstream> {
        let mut list = lock(&self.upstreams.0);
        let len = list.upstreams.len();
        let mut best = (u8::MAX, 0);
        for index in (0..len).map(|step| (list.turn + self.attempts.saturating_sub(1) + step) % len)
        {
            let upstream = &list.upstreams[index];
            let is_probe =
                !upstream.is_in() && self.tried.is_empty() && upstream.take_probe(self.can_retry);
            let rank = if is_probe { 0 } else { self.rank(upstream, is_hedge) };
            if rank < best.0 {
                best = (rank, index);
            }
            if rank == 0 {
                break;
            }
        }
        // If retries took turns too, a failing route could fall in step with one upstream.
        if self.tried.is_empty() {
            list.turn = best.1 + 1;
        }
        let upstream = Arc::clone(&list.upstreams[best.1]);
        self.attempts += 1;
        self.last_was_out = !upstream.is_in();
        if !self.has_tried(&upstream) {
            self.tried.push((Arc::clone(&upstream), None));
        }
        upstream
    }

    /// Untried comes before tried, and then in before out. Health comes first for a hedge, whose call
    /// has not failed, and after an upstream that was out, so that dead ones cannot take every retry.
    fn rank(&self, upstream: &Arc<Upstream>, is_hedge: bool) -> u8 {
        let is_out = u8::from(!upstream.is_in());
        let is_tried = u8::from(self.has_tried(upstream));
        if is_hedge || self.last_was_out { 2 * is_out + is_tried } else { 2 * is_tried + is_out }
    }

    pub(crate) fn next_is_untried(&self) -> bool {
        let list = lock(&self.upstreams.0);
        let best = list.upstreams.iter().min_by_key(|upstream| self.rank(upstream, false));
        best.is_some_and(|upstream| !self.has_tried(upstream))
    }

    fn has_tried(&self, upstream: &Arc<Upstream>) -> bool {
        self.tried.iter().any(|(tried, _)| Arc::ptr_eq(tried, upstream))
    }

    /// Notes a failure, which may yet prove to be the request's own fault. Returns whether it leaves
    /// the upstream out at once, as a failure to connect does.
    pub(crate) fn failed(&mut self, upstream: &Arc<Upstream>, cause: Cause) -> bool {
        if cause == Cause::Connect {
            return self.upstreams.strike(upstream, STRIKES);
        }
        let entries = self.tried.iter_mut().filter(|(tried, _)| Arc::ptr_eq(tried, upstream));
        entries.for_each(|(_, failure)| *failure = Some(cause));
        false
    }

    /// The call has ended, with an answer from `winner` if it has one. Its failures now count,
    /// unless it failed on several upstreams and worked on none. Returns those that this leaves out.
    pub(crate) fn end(&mut self, winner: Option<&Arc<Upstream>>) -> Vec<(Arc<Upstream>, Cause)> {
        let failures = self.tried.iter_mut().filter_map(|(upstream, failure)| {
            failure.take().map(|cause| (Arc::clone(upstream), cause))
        });
        let mut failures: Vec<(Arc<Upstream>, Cause)> = failures.collect();
        match winner {
            Some(winner) => failures.retain(|(upstream, _)| !Arc::ptr_eq(upstream, winner)),
            None if failures.len() > 1 => failures.clear(),
            None => {}
        }
        failures.retain(|(upstream, _)| self.upstreams.strike(upstream, 1));
        failures
    }
}
