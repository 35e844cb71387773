//! `cargo run --example couchbase`
//!
//! Queries a cluster of three view servers while one node leaves and rejoins. No query fails.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use axum::{Router, extract::Path, routing::get};
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::{net::TcpListener, sync::oneshot, task::JoinHandle, time::sleep};
use tower::{BoxError, Service, ServiceExt};
use tower_again::{Retry, RetryPolicy, RetryReport};

const ROWS: &str = r#"{"total_rows":1,"rows":[{"key":"pale ale"}]}"#;

/// Whether node 0 is up but has no index to serve.
static REBALANCING: AtomicBool = AtomicBool::new(false);

struct Node {
    address: SocketAddr,
    stop: oneshot::Sender<()>,
    server: JoinHandle<std::io::Result<()>>,
}

impl Node {
    async fn start(index: usize, address: SocketAddr) -> Result<Self, BoxError> {
        let query = async move |Path(view): Path<String>| match view.as_str() {
            "by_name" if index == 0 && REBALANCING.load(Relaxed) => {
                (StatusCode::NOT_FOUND, r#"{"error":"not_found","reason":"no vbuckets"}"#)
            }
            "by_name" => (StatusCode::OK, ROWS),
            _ => (StatusCode::NOT_FOUND, r#"{"error":"not_found","reason":"missing"}"#),
        };
        let listener = TcpListener::bind(address).await?;
        let (stop, stopped) = oneshot::channel();
        let address = listener.local_addr()?;
        let server = axum::serve(
            listener,
            Router::new().route("/beer/_design/all/_view/{view}", get(query)),
        );
        Ok(Self {
            address,
            stop,
            server: tokio::spawn(
                server.with_graceful_shutdown(async { _ = stopped.await }).into_future(),
            ),
        })
    }

    async fn leave(self) -> Result<SocketAddr, BoxError> {
        drop(self.stop);
        self.server.await??;
        Ok(self.address)
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let any_port = SocketAddr::from(([127, 0, 0, 1], 0));
    let leaver = Node::start(0, any_port).await?;
    let second = Node::start(1, any_port).await?;
    let third = Node::start(2, any_port).await?;

    // Each retry goes to a node that the query has not tried.
    let nodes = [&leaver, &second, &third].map(|node| format!("http://{}", node.address));
    let policy = RetryPolicy::couchbase_view(2)?.upstreams(nodes)?;
    let mut cluster = Retry::new(policy, Client::builder(TokioExecutor::new()).build_http());

    let churn = tokio::spawn(async {
        let step = async |news| {
            sleep(Duration::from_millis(200)).await;
            println!("node 0 {news}");
        };
        step("hands its data over").await;
        REBALANCING.store(true, Relaxed);
        step("leaves").await;
        let address = leaver.leave().await?;
        step("rejoins").await;
        let rejoined = Node::start(0, address).await?;
        step("has its data back").await;
        REBALANCING.store(false, Relaxed);
        Ok::<Node, BoxError>(rejoined)
    });

    let view = |name| Request::get(format!("/beer/_design/all/_view/{name}")).body(String::new());
    let mut queries = 0;
    let mut retried = 0;
    while !churn.is_finished() {
        let response = cluster.ready().await?.call(view("by_name")?).await?;
        queries += 1;
        retried += u32::from(response.extensions().get::<RetryReport>().is_some());
        assert_eq!(response.into_body().collect().await?.to_bytes(), ROWS);
        sleep(Duration::from_millis(2)).await;
    }
    let _rejoined = churn.await??;
    println!("{queries} queries, {retried} of them retried, none failed");

    let missing = cluster.oneshot(view("by_colour")?).await?;
    assert!(retried > 0 && missing.extensions().get::<RetryReport>().is_none());
    println!("a view that does not exist: {}, not retried", missing.status());
    Ok(())
}
