//! The protocol for requests that are `Clone`, and for bare async operations.

use std::{
    any::TypeId,
    convert::Infallible,
    fmt,
    future::{Ready, poll_fn},
    pin::pin,
    task::{Context, Poll},
};

use tower::service_fn;

use crate::{
    decide::{
        budget::Signal,
        classifier::{Classifier, Verdict},
        event::Cause,
        standard::RetryPolicy,
    },
    destination::budget::StandardBudget,
    drive::{
        driver::Driver,
        protocol::{EndsWithTheResponse, Failure, Judgement, Received, Wire},
    },
    replay::Resendable,
};

/// Retries a `Clone` request, or a bare operation, when classifier `K` says so.
#[derive(Clone)]
pub struct When<K>(K);

impl<K> RetryPolicy<When<K>> {
    /// Retries the outcomes for which `should_retry` returns true.
    ///
    /// That answer is also your word that the operation is safe to repeat. To write the policy's
    /// type in a struct field, pass a `fn` pointer.
    pub fn when<T, E>(should_retry: K) -> Self
    where
        K: Fn(&Result<T, E>) -> bool,
    {
        Self::new(should_retry)
    }

    /// Like [`when`](Self::when), for any [`Classifier`] of the operation's `Result`.
    pub fn new(classifier: K) -> Self {
        Self::with_budget(When(classifier), StandardBudget::new())
    }

    /// Runs `operation` until its outcome needs no retry or the policy gives up.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use tower_again::RetryPolicy;
    ///
    /// let mut outcomes = [Err("busy"), Ok(7)].into_iter();
    /// let policy = RetryPolicy::when(|outcome| *outcome == Err("busy"));
    /// assert_eq!(policy.run(|| std::future::ready(outcomes.next().unwrap())).await, Ok(7));
    /// # }
    /// ```
    pub async fn run<T, E, F>(&self, mut operation: impl FnMut() -> F) -> Result<T, E>
    where
        K: Classifier<Result<T, E>>,
        F: IntoFuture<Output = Result<T, E>>,
    {
        let mut service = service_fn(|()| operation().into_future());
        let mut driver = pin!(Driver::start(self, (), &mut service, |_| ()));
        poll_fn(|cx| driver.as_mut().poll(self, &mut service, |_| (), cx)).await
    }
}

#[expect(missing_debug_implementations, reason = "it holds a request")]
pub struct Cloned<Req>(Req);

impl<Req> Resendable for Cloned<Req> {}

impl<K> EndsWithTheResponse for When<K> {}

impl<K: Classifier<Result<Res, Err>>, Req: Clone, Res, Err> Wire<Req, Res, Err> for When<K> {
    type Output = Res;
    type Saved = Cloned<Req>;
    type Reading = Infallible;
    type Leftover = Ready<()>;

    #[inline]
    fn save(&self, request: &mut Req, _: u32) -> Cloned<Req> {
        Cloned(request.clone())
    }

    fn rebuild(&self, saved: &mut Cloned<Req>, _: u32, _: u32) -> Req {
        saved.0.clone()
    }

    #[inline]
    fn receive(&self, _: &Cloned<Req>, response: Res) -> Received<Res, Infallible> {
        Received::Ready(response)
    }

    fn poll_read(
        &self,
        _: &Cloned<Req>,
        reading: &mut Infallible,
        _: &mut Context<'_>,
    ) -> Poll<Res> {
        match *reading {}
    }

    #[inline]
    fn judge(
        &self,
        _: &Cloned<Req>,
        outcome: &Result<Res, Err>,
        _: Option<&Infallible>,
        _: fn() -> TypeId,
    ) -> Judgement {
        match self.0.classify(outcome) {
            Verdict::Standard | Verdict::Accept if outcome.is_err() => Judgement::Permanent,
            Verdict::Standard | Verdict::Accept => Judgement::Answer(Signal::Success),
            verdict => Judgement::Transient(Failure::new(Cause::Other, verdict.hint(), None)),
        }
    }
}

impl<K> fmt::Debug for When<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("When").finish_non_exhaustive()
    }
}
