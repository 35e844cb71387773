//! What HTTP and gRPC policies have in common.

use std::{borrow::Cow, sync::Arc};

use http::{Extensions, Uri};

use super::{
    fault::Assurances,
    routes::{Route, Routes},
};
use crate::{
    clock::Instant,
    decide::event::StopReason,
    destination::{Traffic, hedge::Hedge},
    drive::protocol::Terms,
    replay::{HttpRequest, Saved, SavedOf, body::Replayable, head::RequestHead, store::Pool},
};

type BudgetKey = dyn Fn(&RequestHead) -> String + Send + Sync;

#[derive(Clone)]
pub(crate) struct Outbound {
    pub(crate) pool: Arc<Pool>,
    pub(crate) assurances: Assurances,
    pub(crate) traffic: Traffic,
    pub(crate) keeps_host: bool,
    pub(crate) budget_key: Option<Arc<BudgetKey>>,
    pub(crate) routes: Option<Arc<Routes>>,
    /// The part of a request's path that routes are matched with.
    routed_path: fn(&RequestHead) -> &str,
}

impl Outbound {
    pub(crate) fn new(routed_path: fn(&RequestHead) -> &str) -> Self {
        Self {
            pool: Arc::default(),
            assurances: Assurances::default(),
            traffic: Traffic::default(),
            keeps_host: false,
            budget_key: None,
            routes: None,
            routed_path,
        }
    }

    #[inline]
    pub(crate) fn save<R: HttpRequest>(&self, request: &mut R, most_retries: u32) -> SavedOf<R> {
        request.save(&self.pool, |head| {
            self.terms(head).max_retries.unwrap_or(most_retries) > 0 || self.hedge(head).is_some()
        })
    }

    #[inline]
    pub(crate) fn route(&self, head: &RequestHead) -> Option<&Route> {
        self.routes.as_ref()?.find(head, self.routed_path)
    }

    #[inline]
    pub(crate) fn terms<'a>(&'a self, head: &'a RequestHead) -> Terms<'a> {
        let Overrides { max_retries, deadline, .. } = Overrides::of(head.extensions());
        let route = self.route(head);
        let max_retries = max_retries.or_else(|| route?.max_retries);
        Terms {
            max_retries,
            deadline,
            head: Some(head),
            schedule: route.map(|route| &route.schedule),
        }
    }

    /// What the request or its route says, if either does.
    pub(crate) fn idempotent(&self, head: &RequestHead) -> Option<bool> {
        Overrides::of(head.extensions()).idempotent.or_else(|| self.route(head)?.idempotent(head))
    }

    #[inline]
    pub(crate) fn traffic(&self, head: &RequestHead) -> Option<&Traffic> {
        let by_route = |routes: &Arc<Routes>| {
            routes.steers && (self.is_paced(head) || self.hedge(head).is_some())
        };
        (self.traffic.is_on() || self.routes.as_ref().is_some_and(by_route))
            .then_some(&self.traffic)
    }

    #[inline]
    pub(crate) fn is_paced(&self, head: &RequestHead) -> bool {
        self.route(head).and_then(|route| route.paced).unwrap_or(self.traffic.is_paced)
    }

    /// How the request is hedged if it is a read. One that is marked to be sent once is not.
    #[inline]
    pub(crate) fn hedge(&self, head: &RequestHead) -> Option<Hedge> {
        let hedge = self.route(head).and_then(|route| route.hedge).unwrap_or(self.traffic.hedge)?;
        (Overrides::of(head.extensions()).max_retries != Some(0)).then_some(hedge)
    }

    pub(crate) fn destination<'a>(&self, head: &'a RequestHead) -> Cow<'a, str> {
        match &self.budget_key {
            Some(key) => key(head).into(),
            // At a gateway, the caller writes the host.
            None if self.traffic.upstreams.is_some() => "".into(),
            None => head.host().into(),
        }
    }

    /// Whether an attempt of this request could have been sent to `uri`.
    pub(crate) fn may_have_sent(&self, head: &RequestHead, uri: &Uri) -> bool {
        match &self.traffic.upstreams {
            Some(upstreams) => {
                upstreams.contains(uri) && uri.path_and_query() == head.uri().path_and_query()
            }
            None => uri == head.uri(),
        }
    }
}

/// Why the request must not be sent again. `may_repeat` says that doing so has no second effect.
pub(crate) fn barrier<B: Replayable, Rest>(
    saved: &Saved<B, Rest>,
    may_repeat: bool,
    server_refuses: bool,
) -> Option<StopReason> {
    if !may_repeat {
        return Some(StopReason::NotIdempotent);
    }
    let obstacle = saved.body.obstacle(&saved.head);
    obstacle.map(StopReason::from).or(server_refuses.then_some(StopReason::ServerRefused))
}

/// Declares the settings once, for each protocol by name, so that the docs show no helper trait.
macro_rules! outbound_settings {
    () => {
        /// Limits the bytes recorded of one streamed request body. Default: 5 MiB.
        ///
        /// A larger body is still sent whole, once. See [`Reopen`](crate::http::Reopen) to retry it.
        pub fn max_body_bytes(mut self, bytes: usize) -> Self {
            self.protocol.outbound.pool.change(Some(bytes), None);
            self
        }

        /// Limits the bytes recorded of all streamed request bodies at once. Default: 64 MiB.
        ///
        /// At the limit, the oldest record that no retry is waiting for gives way.
        pub fn max_total_body_bytes(mut self, bytes: usize) -> Self {
            self.protocol.outbound.pool.change(None, Some(bytes));
            self
        }

        /// Chooses a request's destination, for the budget and whatever else calls share.
        /// Default: the URI's host and port, if it has them.
        pub fn budget_key(
            mut self,
            key: impl Fn(&$crate::replay::head::RequestHead) -> String + Send + Sync + 'static,
        ) -> Self {
            self.protocol.outbound.budget_key = Some(std::sync::Arc::new(key));
            self
        }

        /// Learns each destination's rate limit from its answers, and spaces attempts to fit it.
        ///
        /// Calls then wait their turn in order of arrival, first attempts included. A refusal that
        /// the pacer absorbs takes nothing from the budget, and up to ten of them a call do not count
        /// against `max_retries`. It makes no request retryable that was not. If the limit belongs
        /// to a tenant, give each its own [`budget_key`](Self::budget_key).
        pub fn paced(mut self) -> Self {
            self.protocol.outbound.traffic.is_paced = true;
            self
        }

        /// Sends a second attempt of a read that is slower than its destination usually is, and
        /// takes the first good answer. It learns the delay, and stops while hedges do not win.
        pub fn hedged(mut self) -> Self {
            self.protocol.outbound.traffic.hedge =
                Some($crate::destination::hedge::Hedge::Adaptive);
            self
        }

        /// Like [`hedged`](Self::hedged), with one hedge after a fixed `delay`.
        pub fn hedge_after(mut self, delay: std::time::Duration) -> Self {
            self.protocol.outbound.traffic.hedge =
                Some($crate::destination::hedge::Hedge::After(delay));
            self
        }

        /// Limits hedges to this share of calls. Default: 0.05. Under
        /// [`hedge_after`](Self::hedge_after), only those that lose count.
        ///
        /// # Panics
        /// Unless `share` is from 0 to 1.
        #[track_caller]
        pub fn max_hedge_share(mut self, share: f64) -> Self {
            use $crate::{decide::setting::or_panic, destination::hedge::Hedger};
            self.protocol.outbound.traffic.hedger =
                Hedger::new(or_panic(Hedger::check(share))).into();
            self
        }

        /// Declares that the inner service makes at most one request for each that it gets.
        ///
        /// Then its failure to connect proves that a request was not processed, so a POST is
        /// retried. The layer knows that of hyper-util's client and tonic's channel, also behind a
        /// timeout or an interceptor, but cannot see through a buffer or a box. Do not declare it
        /// of a stack that follows redirects or calls a second backend.
        pub fn one_request_per_attempt(mut self) -> Self {
            self.protocol.outbound.assurances.one_request_per_attempt = true;
            self
        }
    };
}

pub(crate) use outbound_settings;

/// A request extension that changes the policy for that request alone.
///
/// ```
/// use tower_again::http::Overrides;
///
/// let request = http::Request::post("http://localhost/search")
///     .extension(Overrides::new().idempotent(true).max_retries(1))
///     .body(String::from("q=tower"));
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Overrides {
    pub(crate) idempotent: Option<bool>,
    pub(crate) max_retries: Option<u32>,
    pub(crate) deadline: Option<Instant>,
}

impl Overrides {
    #[inline]
    pub(crate) fn of(extensions: &Extensions) -> Self {
        extensions.get().copied().unwrap_or_default()
    }

    /// Changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sends the request once, whatever happens.
    pub fn never_retry() -> Self {
        Self::new().max_retries(0)
    }

    /// Says whether the request is safe to process twice, whatever its method.
    pub fn idempotent(self, idempotent: bool) -> Self {
        Self { idempotent: Some(idempotent), ..self }
    }

    /// Replaces the policy's `max_retries`.
    pub fn max_retries(self, retries: u32) -> Self {
        Self { max_retries: Some(retries), ..self }
    }

    /// Starts no wait that would end after `deadline`. The policy's `max_elapsed` still applies.
    pub fn deadline(self, deadline: impl Into<Instant>) -> Self {
        Self { deadline: Some(deadline.into()), ..self }
    }
}
