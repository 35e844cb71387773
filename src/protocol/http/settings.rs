//! The builder methods that only HTTP policies have.

use std::{marker::PhantomData, sync::Arc, time::Duration};

use super::{
    exchange::Exchange,
    inspect::Inspect,
    peek::Bounds,
    protocol::{Http, Resume},
};
use crate::{
    decide::{
        classifier::{Classifier, Verdict},
        setting::{InvalidSetting, above_zero, or_panic},
        standard::RetryPolicy,
    },
    destination::{
        budget::StandardBudget,
        upstreams::{self, Upstreams},
    },
    protocol::{
        outbound::outbound_settings,
        status::{IntoStatus, StatusSet},
    },
    replay::head::RequestHead,
};

impl RetryPolicy<Http> {
    /// Retries HTTP requests that are safe to send again.
    ///
    /// An idempotent request (GET, HEAD, OPTIONS, TRACE, PUT, DELETE, QUERY) is retried after a
    /// lost connection, a timeout, or a 408, 429, 500, 502, 503, 504, 520 to 524 or 529. Any other
    /// request, and a conditional write, is retried only when it provably never reached the server.
    pub fn http() -> Self {
        Self::with_budget(Http::default(), StandardBudget::new())
    }
}

impl<M, R> RetryPolicy<Http<M, R>> {
    outbound_settings!();

    /// Retries exactly these statuses, and any given to [`retry_any_method_on`](Self::retry_any_method_on).
    #[track_caller]
    pub fn statuses(mut self, statuses: impl IntoIterator<Item: IntoStatus>) -> Self {
        self.protocol.rules.statuses = StatusSet::new("statuses", statuses);
        self
    }

    /// Retries these statuses too, for idempotent requests.
    #[track_caller]
    pub fn retry_on(mut self, statuses: impl IntoIterator<Item: IntoStatus>) -> Self {
        self.protocol.rules.statuses.add(StatusSet::new("retry_on", statuses));
        self
    }

    /// Stops retrying these statuses.
    #[track_caller]
    pub fn never_retry_on(mut self, statuses: impl IntoIterator<Item: IntoStatus>) -> Self {
        let statuses = StatusSet::new("never_retry_on", statuses);
        self.protocol.rules.never.add(statuses);
        self.protocol.rules.statuses.remove(statuses);
        self.protocol.rules.any_method_statuses.remove(statuses);
        self
    }

    /// Retries these statuses for every method, POST included.
    ///
    /// This is your word that the server sends them only when it has not acted on the request.
    /// It covers any layer inside this one, such as one that follows redirects.
    #[track_caller]
    pub fn retry_any_method_on(mut self, statuses: impl IntoIterator<Item: IntoStatus>) -> Self {
        self.protocol
            .rules
            .any_method_statuses
            .add(StatusSet::new("retry_any_method_on", statuses));
        self
    }

    /// Asks `classifier` about each outcome before the standard rules, in place of any earlier one.
    ///
    /// A `false` leaves the outcome to those rules. [`retry_only_if`](Self::retry_only_if) does not.
    ///
    /// ```
    /// use tower_again::{RetryPolicy, Verdict, http::Exchange};
    ///
    /// let policy = RetryPolicy::http().classify(|exchange: &Exchange| {
    ///     match exchange.request().uri().path() {
    ///         "/health" => Verdict::Accept,
    ///         _ => Verdict::Standard,
    ///     }
    /// });
    /// ```
    pub fn classify(
        mut self,
        classifier: impl for<'a> Classifier<Exchange<'a>> + Send + Sync + 'static,
    ) -> Self {
        self.protocol.rules.classifier = Some(Arc::new(classifier));
        self
    }

    /// Retries exactly the outcomes for which `should_retry` holds, if the request is safe to send
    /// again. It takes the place of any [`classify`](Self::classify).
    ///
    /// ```
    /// use tower_again::RetryPolicy;
    ///
    /// let policy = RetryPolicy::http()
    ///     .retry_only_if(|exchange| exchange.status().is_some_and(|status| status == 503));
    /// ```
    pub fn retry_only_if(
        self,
        should_retry: impl Fn(&Exchange<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.classify(
            move |exchange: &Exchange<'_>| {
                if should_retry(exchange) { Verdict::Retry } else { Verdict::Accept }
            },
        )
    }

    /// Also counts a request as idempotent when `predicate` holds for it.
    pub fn idempotent_when(
        mut self,
        predicate: impl Fn(&RequestHead) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.protocol.rules.idempotent_when.push(Arc::new(predicate));
        self
    }

    /// Counts every request as idempotent, POST included.
    pub fn assume_idempotent(self) -> Self {
        self.idempotent_when(|_| true)
    }

    /// Counts a request with an `Idempotency-Key` header as idempotent.
    ///
    /// Off by default: at a gateway the caller writes that header, and the upstream may ignore it.
    /// A 409 that answers a retry of such a request is retried, since its first attempt still runs.
    pub fn trust_idempotency_key(mut self) -> Self {
        self.protocol.rules.trusts_keys = true;
        self
    }

    /// Declares that the reqwest client was built with `redirect::Policy::none()`.
    ///
    /// reqwest follows redirects inside one attempt, so by default none of its errors proves that
    /// a POST went unprocessed. With redirects off, a failure to connect does.
    /// `RetryMiddleware::client` needs no such word.
    pub fn redirects_are_off(mut self) -> Self {
        self.protocol.outbound.assurances.redirects_are_off = true;
        self
    }

    /// Sends every request to one of `urls`, and each retry or hedge to another.
    ///
    /// The layer sets each attempt's scheme, authority and `Host`. Calls are spread over the healthy
    /// upstreams in turn. One that keeps failing is left out, probed now and then, and taken back.
    ///
    /// # Errors
    /// If the list is empty, or an entry is not like `http://host:8080` or `https://host`.
    pub fn upstreams(
        mut self,
        urls: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self, InvalidSetting> {
        self.protocol.outbound.traffic.upstreams = Some(Upstreams::new(&upstreams::parse(urls)?));
        Ok(self)
    }

    /// The list that [`upstreams`](Self::upstreams) set, to replace it while running.
    pub fn upstream_list(&self) -> Option<Upstreams> {
        self.protocol.outbound.traffic.upstreams.clone()
    }

    /// Leaves the caller's host in the `Host` header of requests that go to upstreams.
    pub fn keep_host(mut self) -> Self {
        self.protocol.outbound.keeps_host = true;
        self
    }

    /// Ignores `Retry-After`, its millisecond forms, quota headers and `x-should-retry`.
    pub fn ignore_hints(mut self) -> Self {
        self.protocol.rules.obeys_hints = false;
        self
    }

    /// Shows the classifier the start of the body of responses with these statuses.
    ///
    /// The caller still gets the same bytes, trailers and errors. A `text/event-stream` is shown
    /// event by event, as [`inspect_stream`](Self::inspect_stream) describes.
    ///
    /// ```
    /// use tower_again::{RetryPolicy, http::Exchange};
    ///
    /// let policy = RetryPolicy::http()
    ///     .inspect_body([200])
    ///     .classify(|exchange: &Exchange| exchange.body_contains("SlowDown"));
    /// ```
    #[track_caller]
    pub fn inspect_body(
        mut self,
        statuses: impl IntoIterator<Item: IntoStatus>,
    ) -> RetryPolicy<Http<Inspect, R>> {
        self.protocol.inspection.statuses.add(StatusSet::new("inspect_body", statuses));
        self.with_mode()
    }

    /// Like [`inspect_body`](Self::inspect_body), but the classifier is asked again each time more
    /// bytes have arrived. The response is handed on, or retried, as soon as it answers anything
    /// but [`Verdict::Standard`].
    #[track_caller]
    pub fn inspect_stream(
        mut self,
        statuses: impl IntoIterator<Item: IntoStatus>,
    ) -> RetryPolicy<Http<Inspect, R>> {
        let statuses = StatusSet::new("inspect_stream", statuses);
        self.protocol.inspection.statuses.add(statuses);
        self.protocol.inspection.streams.add(statuses);
        self.with_mode()
    }

    /// Limits how much of a body [`inspect_body`](Self::inspect_body) reads, and for how long.
    /// Default: 64 KiB and 1 s.
    pub fn inspect_limits(mut self, bytes: usize, time: Duration) -> Self {
        self.protocol.inspection.start = Bounds { bytes, time };
        self
    }

    /// Reads each response to an idempotent request within the attempt, and retries if its body
    /// ends in an error. A body that passes either limit is handed on as it is.
    pub fn read_whole_body(
        mut self,
        max_bytes: usize,
        max_time: Duration,
    ) -> RetryPolicy<Http<Inspect, R>> {
        self.protocol.inspection.whole = Some(Bounds { bytes: max_bytes, time: max_time });
        self.with_mode()
    }

    /// Fetches the rest of a GET's body when it breaks or stalls, so that the caller reads one
    /// unbroken stream: exactly the bytes of one version of the resource, or an error.
    ///
    /// Each resume is a retry like any other, and the count starts over whenever the download gets
    /// further. With reqwest-middleware, build the client with `RetryMiddleware::client`.
    pub fn resume_downloads(self) -> RetryPolicy<Http<M, Resume>> {
        self.with_mode()
    }

    /// Sets how long a download may be silent, while the caller waits for bytes, before
    /// [`resume_downloads`](Self::resume_downloads) takes it for broken. Default: 30 s.
    ///
    /// # Panics
    /// If `timeout` is zero.
    #[track_caller]
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.protocol.downloads.stall_timeout = or_panic(above_zero("stall_timeout", timeout));
        self
    }

    fn with_mode<M2, R2>(self) -> RetryPolicy<Http<M2, R2>> {
        let Http { rules, outbound, inspection, downloads, mode: _ } = self.protocol;
        let protocol = Http { rules, outbound, inspection, downloads, mode: PhantomData };
        RetryPolicy { protocol, settings: self.settings }
    }
}
