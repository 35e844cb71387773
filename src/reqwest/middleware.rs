use std::{
    future::poll_fn,
    mem,
    ops::ControlFlow::{Break, Continue},
    sync::Arc,
};

use http::Extensions;
use reqwest::{Body, Request, Response};
use reqwest_middleware::{Error, Middleware, Next};

use super::request::{Skeleton, rebuild, save};
use crate::{
    Policy,
    drive::call::Call,
    http::{
        AttemptNumber, Http,
        body::Limits,
        inspect::BodyMode,
        message::{HttpRequest, Saved},
    },
};

/// Adds retries to a reqwest-middleware client. Middleware added after it run for each attempt.
///
/// Build the client with `.retry(reqwest::retry::never())`. By default reqwest itself sends a
/// request again after an HTTP/2 GOAWAY, which can run a POST twice inside one attempt.
#[derive(Clone, Debug)]
pub struct RetryMiddleware<P> {
    policy: P,
}

impl<P> RetryMiddleware<P> {
    /// `policy` is any policy over [`Http`].
    pub fn new(policy: P) -> Self {
        Self { policy }
    }
}

/// A request with a copy of the extensions that travel beside it.
struct Outgoing(Request, Extensions);

impl HttpRequest for Outgoing {
    type Body = Body;
    type Rest = Skeleton;

    fn save(&mut self, limits: &Arc<Limits>) -> Saved<Body, Skeleton> {
        save(&mut self.0, mem::take(&mut self.1), limits)
    }

    fn rebuild(saved: &mut Saved<Body, Skeleton>, attempt: u32) -> Self {
        Self(rebuild(saved), saved.head.to_extensions(attempt))
    }
}

#[async_trait::async_trait]
impl<P, M> Middleware for RetryMiddleware<P>
where
    P: Policy<Protocol = Http<M>, State: Send> + Send + Sync + 'static,
    M: BodyMode<Response, Response = Response, Reading: Send> + 'static,
{
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        let mut outgoing = Outgoing(request, extensions.clone());
        let mut call = Call::<P, Outgoing, Response, Error>::start(&self.policy, &mut outgoing);
        let mut outcome = next.clone().run(outgoing.0, extensions).await;
        loop {
            if let Break(outcome) = call.settle(&self.policy, outcome) {
                return outcome;
            }
            let Outgoing(request, original) =
                match poll_fn(|cx| call.poll_interlude(&self.policy, cx)).await {
                    Break(outcome) => return outcome,
                    Continue(()) => call.rebuild(&self.policy),
                };
            // What inner middleware left in the extensions stays, and what they took is put back.
            let mut left = mem::replace(extensions, original);
            left.remove::<AttemptNumber>();
            extensions.extend(left);
            outcome = next.clone().run(request, extensions).await;
            extensions.remove::<AttemptNumber>();
        }
    }
}
