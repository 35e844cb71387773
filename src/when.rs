//! The protocol for requests that are `Clone`, and for bare async operations.

use std::{
    convert::Infallible,
    fmt,
    future::{Ready, poll_fn},
    ops::ControlFlow::Break,
    task::{Context, Poll},
};

use crate::{
    Cause, Classifier, RetryPolicy, Verdict,
    decide::judgement::{Failure, Judgement},
    drive::{call::Call, protocol::Protocol},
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
        Self::with_protocol(When(classifier))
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
        let mut call = Call::<Self, (), T, E>::start(self, &mut ());
        loop {
            let outcome = operation().await;
            let judgement = self.protocol.judge(&(), &outcome);
            if call.ends_at_once(self, &judgement) {
                return outcome;
            }
            if let Break(outcome) = call.recover(self, outcome, judgement) {
                return outcome;
            }
            if let Break(outcome) = poll_fn(|cx| call.poll_interlude(self, cx)).await {
                return outcome;
            }
            call.rebuild(self);
        }
    }
}

impl<K: Classifier<Result<Res, Err>>, Req: Clone, Res, Err> Protocol<Req, Res, Err> for When<K> {
    type Response = Res;
    type Saved = Req;
    type Reading = Infallible;
    type Leftover = Ready<()>;

    #[inline]
    fn save(&self, request: &mut Req) -> Req {
        request.clone()
    }

    fn rebuild(&self, saved: &mut Req, _: u32) -> Req {
        saved.clone()
    }

    #[inline]
    fn receive(&self, _: &Req, response: Res) -> Result<Res, Infallible> {
        Ok(response)
    }

    fn poll_read(
        &self,
        _: &Req,
        reading: &mut Infallible,
        _: &mut Context<'_>,
    ) -> Poll<(Res, Judgement)> {
        match *reading {}
    }

    #[inline]
    fn judge(&self, _: &Req, outcome: &Result<Res, Err>) -> Judgement {
        match self.0.classify(outcome) {
            Verdict::Standard | Verdict::Accept => Judgement::Success,
            verdict => Judgement::Transient(Failure {
                cause: Cause::Other,
                hint: verdict.hint(),
                barrier: None,
            }),
        }
    }
}

impl<K> fmt::Debug for When<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("When").finish_non_exhaustive()
    }
}
