use std::{future::poll_fn, mem, ops::ControlFlow::Break, pin::Pin, sync::Arc};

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

impl<P, M> Middleware for RetryMiddleware<P>
where
    P: Policy<Protocol = Http<M>, State: Send> + Send + Sync + 'static,
    M: BodyMode<Response, Response = Response, Reading: Send> + 'static,
{
    // What `#[async_trait]` expands to. Its future would hold the request three times over.
    fn handle<'this, 'ext, 'next, 'call>(
        &'this self,
        request: Request,
        extensions: &'ext mut Extensions,
        next: Next<'next>,
    ) -> Pin<Box<dyn Future<Output = Result<Response, Error>> + Send + 'call>>
    where
        'this: 'call,
        'ext: 'call,
        'next: 'call,
    {
        let (policy, mut outgoing) = (&self.policy, Outgoing(request, extensions.clone()));
        let mut call = Call::<P, Outgoing, Response, Error>::start(policy, &mut outgoing);
        let mut request = outgoing.0;
        Box::pin(async move {
            let mut is_retry = false;
            loop {
                let outcome = next.clone().run(request, extensions).await;
                if mem::replace(&mut is_retry, true) {
                    extensions.remove::<AttemptNumber>();
                }
                if let Break(outcome) = call.settle(policy, outcome) {
                    return outcome;
                }
                if let Break(outcome) = poll_fn(|cx| call.poll_interlude(policy, cx)).await {
                    return outcome;
                }
                let original;
                Outgoing(request, original) = call.rebuild(policy);
                // What inner middleware left in the extensions stays, and what they took is put back.
                let mut left = mem::replace(extensions, original);
                left.remove::<AttemptNumber>();
                extensions.extend(left);
            }
        })
    }
}
