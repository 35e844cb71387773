//! The Tower interface: the layer, its service and that service's future.

use std::{
    fmt,
    marker::PhantomData,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use super::{
    call::Outcome,
    driver::{Driver, DriverOf},
    protocol::{EndsWithTheResponse, Wire},
};
use crate::{decide::policy::Policy, lock};

/// Adds retries to any Tower service that is `Clone`.
///
/// Unlike `tower::retry::RetryLayer`, it comes with policies, and it can retry requests that
/// cannot be cloned. The error type stays the inner service's own.
#[derive(Debug)]
pub struct RetryLayer<P> {
    policy: Arc<P>,
}

impl<P> RetryLayer<P> {
    /// Every service that this layer makes shares `policy`, and so its budget.
    pub fn new(policy: P) -> Self {
        Self { policy: Arc::new(policy) }
    }
}

impl<P> Clone for RetryLayer<P> {
    fn clone(&self) -> Self {
        Self { policy: Arc::clone(&self.policy) }
    }
}

impl<S: Clone, P> Layer<S> for RetryLayer<P> {
    type Service = Retry<S, P>;

    fn layer(&self, inner: S) -> Retry<S, P> {
        Retry { shared: Shared::new(&inner, Arc::clone(&self.policy)), inner, calls_until_own: 0 }
    }
}

/// The service that [`RetryLayer`] makes.
///
/// First attempts go to the inner service, and retries to a clone of it. That clone is taken when
/// this service is made, and again after [`get_mut`](Self::get_mut). So whatever else the inner
/// service learns as it runs has to be shared with its clones.
///
/// It is a `Service<Req>` if `S` is one and is `Clone`, and the policy's protocol is a
/// [`Protocol`](crate::Protocol) for it. Its future is a `RetryFuture<S, P, Req>`, and dropping that
/// stops the attempt or the wait.
pub struct Retry<S, P> {
    inner: S,
    shared: Arc<Shared<S, P>>,
    /// Threads that count references on one `Arc` slow each other down, so a clone that proves
    /// long-lived, by getting a second call, takes a `Shared` of its own. Zero once it has one.
    calls_until_own: u8,
}

pub struct Shared<S, P> {
    pub(crate) policy: Arc<P>,
    /// Cloned on a call's first retry, so that a success clones nothing. It is never polled, so it
    /// reserves no capacity. The mutex spares `S` a `Sync` bound.
    template: Mutex<S>,
}

impl<S: Clone, P> Shared<S, P> {
    fn new(service: &S, policy: Arc<P>) -> Arc<Self> {
        Arc::new(Self { policy, template: Mutex::new(service.clone()) })
    }

    fn clone_service(&self) -> S {
        lock(&self.template).clone()
    }
}

impl<S: Clone, P> Retry<S, P> {
    /// Wraps `inner`, as `RetryLayer::new(policy).layer(inner)` does.
    pub fn new(policy: P, inner: S) -> Self {
        RetryLayer::new(policy).layer(inner)
    }

    /// Starts a call. The `Service` implementations differ only in their bounds.
    #[inline]
    pub(crate) fn start<Req>(&mut self, request: Req) -> RetryFuture<S, P, Req>
    where
        S: Service<Req>,
        P: Policy<Protocol: Wire<Req, S::Response, S::Error>>,
    {
        if self.calls_until_own > 0 {
            self.count_call();
        }
        // A clone is not ready, so this gives up the capacity that was reserved for a call that waits.
        let release = |inner: &mut S| *inner = inner.clone();
        RetryFuture {
            spare: Spare::new(Arc::clone(&self.shared)),
            driver: Driver::start(&*self.shared.policy, request, &mut self.inner, release),
            request: PhantomData,
        }
    }

    #[inline]
    pub(crate) fn poll_inner_ready<Req>(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), S::Error>>
    where
        S: Service<Req>,
    {
        self.inner.poll_ready(cx)
    }

    fn count_call(&mut self) {
        self.calls_until_own -= 1;
        if self.calls_until_own == 0 {
            self.shared = Shared::new(&self.inner, Arc::clone(&self.shared.policy));
        }
    }
}

impl<S, P> Retry<S, P> {
    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The inner service. Changes to it reach later calls, their retries included.
    pub fn get_mut(&mut self) -> &mut S {
        self.calls_until_own = 1;
        &mut self.inner
    }

    /// Unwraps the inner service.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

/// Just `S`, but the compiler sees that only once it has inferred `Req`.
///
/// Without the delay, an unsupported body or error gives a bare "no method named `call`". With it,
/// the error names the type and the trait that it lacks.
type Late<S, Req> = <Req as Known<S>>::Then;

pub trait Known<S> {
    type Then;
}

impl<S, Req> Known<S> for Req {
    type Then = S;
}

#[doc(hidden)]
impl<S, P, Req> Service<Req> for Retry<S, P>
where
    S: Service<Req> + Clone,
    P: Policy<Protocol: EndsWithTheResponse>,
    P::Protocol:
        Wire<Req, <Late<S, Req> as Service<Req>>::Response, <Late<S, Req> as Service<Req>>::Error>,
{
    type Response = <P::Protocol as Wire<Req, S::Response, S::Error>>::Output;
    type Error = S::Error;
    type Future = RetryFuture<S, P, Req>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.poll_inner_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        self.start(request)
    }
}

impl<S: Clone, P> Clone for Retry<S, P> {
    fn clone(&self) -> Self {
        // A change that is waiting for its call has to reach the clone's retries too.
        let calls_until_own = if self.calls_until_own == 1 { 1 } else { 2 };
        Self { inner: self.inner.clone(), shared: Arc::clone(&self.shared), calls_until_own }
    }
}

impl<S, P: fmt::Debug> fmt::Debug for Retry<S, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A client's own `Debug` may print its default headers.
        f.debug_struct("Retry").field("policy", &self.shared.policy).finish_non_exhaustive()
    }
}

/// The future of [`Retry`].
#[doc(hidden)]
pub type RetryFuture<S, P, Req> = Retrying<
    S,
    P,
    Req,
    DriverOf<
        P,
        Req,
        <S as Service<Req>>::Response,
        <S as Service<Req>>::Error,
        <S as Service<Req>>::Future,
    >,
>;

pin_project! {
    // `Call` says why the driver's type is a parameter.
    pub struct Retrying<S, P, Req, D> {
        #[pin]
        driver: D,
        spare: Spare<S, P>,
        request: PhantomData<fn(Req)>,
    }
}

impl<S, P, Req> Future for RetryFuture<S, P, Req>
where
    S: Service<Req> + Clone,
    P: Policy<Protocol: Wire<Req, S::Response, S::Error>>,
{
    type Output = Outcome<P, Req, S::Response, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let mut sender = this.spare.sender();
        let release = |sender: &mut Sender<'_, S, P>| *sender.clone = None;
        this.driver.poll(&*sender.shared.policy, &mut sender, release, cx)
    }
}

impl<S, P, Req, D> Retrying<S, P, Req, D> {
    pub(crate) fn parts(self: Pin<&mut Self>) -> (&Arc<Shared<S, P>>, Pin<&mut D>) {
        let this = self.project();
        (&this.spare.shared, this.driver)
    }
}

impl<S, P, Req, D> fmt::Debug for Retrying<S, P, Req, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RetryFuture").finish_non_exhaustive()
    }
}

/// The inner service for one call's retries, cloned when the call first needs it.
#[expect(missing_debug_implementations, reason = "a client may print its default headers")]
pub struct Spare<S, P> {
    shared: Arc<Shared<S, P>>,
    clone: Option<Box<S>>,
}

impl<S, P> Spare<S, P> {
    #[inline]
    pub(crate) fn new(shared: Arc<Shared<S, P>>) -> Self {
        Self { shared, clone: None }
    }

    #[inline]
    fn sender(&mut self) -> Sender<'_, S, P> {
        Sender { shared: &self.shared, clone: &mut self.clone }
    }
}

impl<S: Service<Req> + Clone, P, Req> Service<Req> for Spare<S, P> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.sender().poll_ready(cx)
    }

    fn call(&mut self, request: Req) -> S::Future {
        self.sender().call(request)
    }
}

/// A [`Spare`] that leaves the policy free to be borrowed beside it.
struct Sender<'a, S, P> {
    shared: &'a Shared<S, P>,
    clone: &'a mut Option<Box<S>>,
}

impl<S: Clone, P> Sender<'_, S, P> {
    fn get(&mut self) -> &mut S {
        self.clone.get_or_insert_with(|| Box::new(self.shared.clone_service()))
    }
}

impl<S: Service<Req> + Clone, P, Req> Service<Req> for Sender<'_, S, P> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.get().poll_ready(cx)
    }

    fn call(&mut self, request: Req) -> S::Future {
        self.get().call(request)
    }
}
