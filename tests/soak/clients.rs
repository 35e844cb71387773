//! The stacks under test, and the kinds of call that are made through them.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use axum::body::Body;
use futures_util::{Stream, StreamExt, stream};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::{task::yield_now, time::Instant};
use tonic::transport::Channel;
use tower::{
    BoxError, Service, ServiceExt, service_fn, timeout::Timeout, util::BoxCloneSyncService,
};
use tower_again::{
    Action, Event, Retry, RetryPolicy, backoff,
    grpc::RetryChannel,
    http::{Http, Overrides},
};
use tower_http::follow_redirect::FollowRedirect;

use crate::{
    server::{content, file},
    shop::orders_client::OrdersClient,
};

const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(400);
const DEADLINE: Duration = Duration::from_millis(100);

pub const KINDS: usize = 26;

/// How often the layer has retried, resumed, hedged, paced and ejected.
pub static ACTIONS: [AtomicUsize; 5] = [const { AtomicUsize::new(0) }; 5];

/// The default, each pair of features, and all four.
pub const MIXES: [&str; 8] = [
    "",
    "paced hedged",
    "paced upstreams",
    "paced resuming",
    "hedged upstreams",
    "hedged resuming",
    "upstreams resuming",
    "paced hedged upstreams resuming",
];

type Stack = BoxCloneSyncService<Request<Body>, Response<Body>, BoxError>;

#[derive(Clone)]
pub struct Clients {
    url: String,
    /// HTTP/1 and HTTP/2.
    plain: [Stack; 2],
    /// These two make a second request, to a dead port, after the first has been processed.
    redirected: Stack,
    two_backends: Stack,
    /// Its bodies have no error to be cut off with, and most are past the limit.
    infallible: Stack,
    grpc: OrdersClient<RetryChannel>,
}

fn tuned<C>(policy: RetryPolicy<C>) -> RetryPolicy<C> {
    let count = |event: &Event| {
        let index = match event.action {
            Action::Retry(_) => 0,
            Action::Resume(_) => 1,
            Action::Hedge => 2,
            Action::Pace(_) => 3,
            Action::Eject => 4,
            _ => return,
        };
        ACTIONS[index].fetch_add(1, Relaxed);
    };
    policy.backoff(backoff::Exponential::new(Duration::from_millis(10))).on_event(count)
}

fn client<B: http_body::Body<Data: Send> + Send>(http2: bool) -> Timeout<Client<HttpConnector, B>> {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let client = Client::builder(TokioExecutor::new()).http2_only(http2).build(connector);
    Timeout::new(client, ATTEMPT_TIMEOUT)
}

fn boxed<S, B>(service: S) -> Stack
where
    S: Service<Request<Body>, Response = Response<B>, Error = BoxError, Future: Send>,
    S: Clone + Send + Sync + 'static,
    B: http_body::Body<Data = bytes::Bytes, Error: Into<BoxError>> + Send + 'static,
{
    Stack::new(service.map_response(|response| response.map(Body::new)))
}

fn two_backends(dead: &str) -> Stack {
    let client = client(false);
    let dead = dead.parse::<http::Uri>().unwrap();
    boxed(service_fn(move |mut request: Request<Body>| {
        let first = Request::post(request.uri()).header("id", &request.headers()["id"]);
        let first = client.clone().call(first.body(Body::empty()).unwrap());
        *request.uri_mut() = dead.clone();
        let mut client = client.clone();
        async move {
            first.await?;
            client.call(request).await
        }
    }))
}

fn pieces(id: usize) -> impl Stream<Item = String> + Send {
    stream::iter(content(id)).then(async |piece| {
        yield_now().await;
        piece
    })
}

impl Clients {
    /// `mix` names the features that are on. With none at all, there is no layer.
    pub fn new(url: &str, dead: &str, mix: Option<&str>) -> Self {
        let has = |feature| mix.is_some_and(|mix| mix.contains(feature));
        let mut http: RetryPolicy<Http> = tuned(RetryPolicy::http().stall_timeout(ATTEMPT_TIMEOUT));
        let mut grpc = tuned(RetryPolicy::grpc())
            .idempotent_methods(["shop.Orders/Get", "shop.Orders/Import"])
            .max_retries(if mix.is_some() { 3 } else { 0 });
        if has("paced") {
            http = http.paced();
            grpc = grpc.paced();
        }
        if has("hedged") {
            http = http.hedged();
            grpc = grpc.hedge_after(DEADLINE / 2);
        }
        if has("upstreams") {
            http = http.upstreams([dead, url]).unwrap();
        }
        macro_rules! wrap {
            ($policy:expr, $inner:expr) => {
                match mix {
                    None => boxed($inner),
                    _ if has("resuming") => boxed(Retry::new($policy.resume_downloads(), $inner)),
                    _ => boxed(Retry::new($policy, $inner)),
                }
            };
        }
        let to_infallible = |request: Request<Body>| {
            request.map(|body| body.map_err(|_| -> Infallible { unreachable!() }).boxed_unsync())
        };
        let infallible = match mix {
            None => boxed(client(true).map_request(to_infallible)),
            Some(_) => boxed(
                Retry::new(http.clone().max_body_bytes(8000), client(true))
                    .map_request(to_infallible),
            ),
        };
        let channel = Channel::from_shared(url.to_owned()).unwrap().timeout(ATTEMPT_TIMEOUT);
        Self {
            url: url.to_owned(),
            plain: [false, true].map(|http2| wrap!(http.clone(), client(http2))),
            redirected: wrap!(http.clone(), FollowRedirect::new(client(false))),
            two_backends: wrap!(http.clone(), two_backends(dead)),
            infallible,
            grpc: OrdersClient::new(Retry::new(grpc, channel.connect_lazy())),
        }
    }

    /// A GET that the server never fails, on the HTTP/2 connection that failing calls use too.
    pub async fn healthy(&self) -> Result<(), BoxError> {
        let request = Request::get(format!("{}/healthy", self.url)).body(Body::empty())?;
        self.plain[1].clone().oneshot(request).await?.collect().await?;
        Ok(())
    }

    /// Makes a call, and panics if a good answer is not the right one.
    pub async fn call(&mut self, id: usize, kind: usize) -> Result<(), BoxError> {
        let whole = || Body::from(content(id).concat());
        let streamed = || Body::from_stream(pieces(id).map(Ok::<_, Infallible>));
        let plain = &self.plain[kind % 2];
        let (stack, method, path, body) = match kind / 2 {
            0 => (plain, "GET", "empty", Body::empty()),
            1 => (plain, "POST", "empty", Body::empty()),
            2 => (plain, "PUT", "full", whole()),
            3 => (plain, "POST", "full", whole()),
            4 => (plain, "PUT", "full", streamed()),
            5 => (plain, "POST", "full", streamed()),
            6 => (plain, "QUERY", "full", streamed()),
            7 => (plain, "GET", "file", Body::empty()),
            8 if kind.is_multiple_of(2) => (&self.redirected, "POST", "moved", Body::empty()),
            8 => (&self.two_backends, "POST", "empty", Body::empty()),
            9 => (&self.infallible, "PUT", "full", streamed()),
            _ => return self.call_grpc(id, kind / 2 - 10).await,
        };
        let mut request = Request::builder().method(method).uri(format!("{}/{path}", self.url));
        if id.is_multiple_of(7) {
            request = request.extension(Overrides::new().deadline(Instant::now() + DEADLINE));
        }
        let response = stack.clone().oneshot(request.header("id", id).body(body)?).await?;
        let status = response.status();
        let answer = response.collect().await?.to_bytes();
        if !status.is_success() {
            return Err(status.as_str().into());
        }
        let is_version = |version| answer == file(id, version);
        let is_right =
            if path == "file" { (0..2).any(is_version) } else { answer == id.to_string() };
        assert!(is_right, "call {id} got a wrong answer");
        Ok(())
    }

    async fn call_grpc(&mut self, id: usize, method: usize) -> Result<(), BoxError> {
        fn tagged<T>(id: usize, message: T) -> tonic::Request<T> {
            let mut request = tonic::Request::new(message);
            request.metadata_mut().insert("id", id.into());
            if id.is_multiple_of(7) {
                request.set_timeout(DEADLINE);
            }
            request
        }
        let answer = match method {
            0 => self.grpc.get(tagged(id, content(id).concat())).await?,
            1 => self.grpc.place(tagged(id, content(id).concat())).await?,
            _ => self.grpc.import(tagged(id, pieces(id))).await?,
        };
        assert_eq!(answer.into_inner(), id.to_string());
        Ok(())
    }
}
