//! A reqwest client that is set up for retries, from the redirects down to the last middleware.

use std::{fmt, sync::Arc};

use http::Extensions;
use reqwest::{ClientBuilder, Request, Response, redirect, retry};
use reqwest_middleware::{ClientWithMiddleware, Middleware, Next};
use tower::service_fn;

use super::{
    middleware::{Handling, Outgoing, RetryMiddleware, call},
    redirect::{KeepCredentialsHome, Redirects},
    watch::Watch,
};
use crate::{
    decide::policy::Policy,
    drive::protocol::EndsWithTheResponse,
    protocol::http::{
        inspect::BodyMode,
        resume::{EndedCall, ResumingPolicy, resume},
    },
};

/// Builds the client of [`RetryMiddleware::client`].
#[must_use]
pub struct RetryClientBuilder<P> {
    builder: ClientBuilder,
    policy: P,
    max_redirects: usize,
    inner: Vec<Arc<dyn Middleware>>,
}

impl<P> RetryMiddleware<P> {
    /// Turns `builder` into a client with retries.
    ///
    /// It turns reqwest's own retries and redirects off, and watches how far each request gets. So
    /// a POST is retried after a refused connection, a refused stream or a GOAWAY that it did not
    /// survive, and never once it has been answered.
    ///
    /// ```
    /// # fn main() -> reqwest::Result<()> {
    /// use tower_again::{RetryMiddleware, RetryPolicy};
    ///
    /// let client = RetryMiddleware::client(reqwest::Client::builder(), RetryPolicy::http())
    ///     .max_redirects(10)
    ///     .build()?;
    /// # Ok(()) }
    /// ```
    pub fn client(builder: ClientBuilder, policy: P) -> RetryClientBuilder<P> {
        RetryClientBuilder { builder, policy, max_redirects: 0, inner: Vec::new() }
    }
}

impl<P> RetryClientBuilder<P> {
    /// Follows up to this many redirects, and fails on one more. Each hop has its own retries.
    ///
    /// Default: a redirect is returned as it is, because a builder's own policy cannot be read.
    pub fn max_redirects(self, max_redirects: usize) -> Self {
        Self { max_redirects, ..self }
    }

    /// Adds middleware that runs for each attempt, such as one that signs requests.
    pub fn with(mut self, middleware: impl Middleware) -> Self {
        self.inner.push(Arc::new(middleware));
        self
    }

    /// Builds the stack. `retries` is given the client with all that runs for each attempt.
    fn assemble<T: Middleware>(
        self,
        retries: impl FnOnce(P, ClientWithMiddleware) -> T,
    ) -> reqwest::Result<ClientWithMiddleware> {
        let Self { builder, policy, max_redirects, mut inner } = self;
        let client = builder.retry(retry::never()).redirect(redirect::Policy::none()).build()?;
        let mut stack: Vec<Arc<dyn Middleware>> = Vec::new();
        if max_redirects > 0 {
            stack.push(Arc::new(Redirects { max: max_redirects }));
            inner.push(Arc::new(KeepCredentialsHome::new(&client)));
        }
        inner.push(Arc::new(Watch));
        stack.push(Arc::new(retries(
            policy,
            ClientWithMiddleware::new(client.clone(), inner.clone()),
        )));
        stack.extend(inner);
        Ok(ClientWithMiddleware::new(client, stack))
    }
}

impl<P: Policy<Protocol: EndsWithTheResponse>> RetryClientBuilder<P> {
    /// Builds the client.
    ///
    /// # Errors
    /// If reqwest cannot build its own.
    pub fn build(self) -> reqwest::Result<ClientWithMiddleware>
    where
        RetryMiddleware<P>: Middleware,
    {
        self.assemble(|policy, _| RetryMiddleware { policy, is_watched: true })
    }
}

#[doc(hidden)]
impl<M> RetryClientBuilder<ResumingPolicy<M>>
where
    M: BodyMode<Response, Response = Response, Reading: Send> + Send + Sync + 'static,
{
    pub fn build(self) -> reqwest::Result<ClientWithMiddleware> {
        self.assemble(|policy, inner| ResumingMiddleware {
            policy: Arc::new(policy),
            inner: Arc::new(inner),
        })
    }
}

/// Retries, with a way to the client that a response's body can keep.
struct ResumingMiddleware<M> {
    policy: Arc<ResumingPolicy<M>>,
    inner: Arc<ClientWithMiddleware>,
}

#[async_trait::async_trait]
impl<M> Middleware for ResumingMiddleware<M>
where
    M: BodyMode<Response, Response = Response, Reading: Send> + Send + Sync + 'static,
{
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let policy = &self.policy;
        let inner = Arc::clone(&self.inner);
        let service = service_fn(move |Outgoing(request, mut extensions)| -> Handling<'static> {
            let inner = Arc::clone(&inner);
            Box::pin(
                async move { inner.execute_with_extensions(request.take(), &mut extensions).await },
            )
        });
        call(&**policy, request, extensions, next, true, |response, saved, deadline| {
            resume(EndedCall::<M, Outgoing<'static>> { policy, saved, deadline }, response, || {
                service
            })
        })
        .await
    }
}

impl<P: fmt::Debug> fmt::Debug for RetryClientBuilder<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // reqwest's builder prints its default headers.
        f.debug_struct("RetryClientBuilder")
            .field("policy", &self.policy)
            .field("max_redirects", &self.max_redirects)
            .finish_non_exhaustive()
    }
}
