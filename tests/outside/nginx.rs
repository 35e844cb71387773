//! Real clients against a real nginx.

use std::{
    collections::HashSet, fs, net::SocketAddr, path::PathBuf, sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream};
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use reqwest::{Method, Response, StatusCode};
use reqwest_middleware::ClientWithMiddleware;
use tokio::{net::TcpSocket, time::sleep};
use tonic::transport::Channel;
use tower::{ServiceBuilder, ServiceExt};
use tower_again::{Retry, RetryLayer, RetryMiddleware, RetryPolicy, RetryReport, http::Http};
use tower_http::decompression::DecompressionLayer;
use twox_hash::XxHash3_128;

use crate::{
    link,
    programs::{self, Running},
    shop::orders_client::OrdersClient,
};

struct Nginx {
    directory: PathBuf,
    address: SocketAddr,
    http2_address: SocketAddr,
    process: Option<Running>,
    /// Bound but not listening, so it refuses nginx's connections.
    dead_upstream: TcpSocket,
}

impl Nginx {
    async fn new(name: &str) -> Self {
        let mut nginx = Self {
            directory: programs::empty_directory(name),
            address: programs::free_address(),
            http2_address: programs::free_address(),
            process: None,
            dead_upstream: TcpSocket::new_v4().unwrap(),
        };
        nginx.dead_upstream.bind(([127, 0, 0, 1], 0).into()).unwrap();
        nginx.start().await;
        nginx
    }

    async fn start(&mut self) {
        let Self { address, http2_address, .. } = &*self;
        let dead = self.dead_upstream.local_addr().unwrap();
        // `return` would answer before `limit_req` runs, so the limited routes are proxied.
        let http = format!(
            "log_format short '$request_method $uri $status$http_id'; access_log access.log short;
            limit_req_zone $server_port zone=api:1m rate=5r/s; limit_req_status 429;
            limit_req_zone $server_port zone=batch:1m rate=20r/s;
            server {{
                listen {address};
                location /ok {{ return 200; }}
                location /dead {{ proxy_pass http://{dead}; }}
                location /limited {{ limit_req zone=api; add_header Retry-After 1 always; proxy_pass http://{address}/ok; }}
                location /batch {{ limit_req zone=batch burst=20 nodelay; proxy_pass http://{address}/ok; }}
                location /hinted {{ limit_req zone=batch burst=20 nodelay; add_header Retry-After 1 always; proxy_pass http://{address}/ok; }}
                location /file {{ root .; gzip on; gzip_types *; }}
            }}
            server {{
                listen {http2_address} http2;
                location / {{ add_header grpc-status 0; return 200; }}
            }}"
        );
        self.process = Some(programs::nginx(&self.directory, self.address, &http).await);
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    async fn log(&self) -> String {
        // nginx logs after it answers. It has one thread, so its next answer shows that it has.
        client(RetryPolicy::http()).head(self.url("/ok")).send().await.unwrap();
        fs::read_to_string(self.directory.join("access.log")).unwrap()
    }

    async fn logged(&self, line: &str) -> usize {
        self.log().await.lines().filter(|logged| logged.strip_suffix('-') == Some(line)).count()
    }
}

fn builder() -> reqwest::ClientBuilder {
    reqwest::Client::builder().no_proxy()
}

fn client(policy: RetryPolicy<Http>) -> ClientWithMiddleware {
    RetryMiddleware::client(builder(), policy).build().unwrap()
}

fn attempts(response: &Response) -> usize {
    response.extensions().get().map_or(1, RetryReport::attempts) as usize
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_502_from_a_dead_upstream_is_retried_for_a_get_and_not_for_a_post() {
    let nginx = Nginx::new("nginx-dead").await;
    for (method, expected) in [(Method::GET, 4), (Method::POST, 1)] {
        let response = client(RetryPolicy::http())
            .request(method.clone(), nginx.url("/dead"))
            .send()
            .await
            .unwrap();
        assert_eq!(
            (attempts(&response), nginx.logged(&format!("{method} /dead 502")).await),
            (expected, expected)
        );
        assert!(response.text().await.unwrap().contains("502 Bad Gateway"));
    }
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn posts_that_limit_req_turns_away_each_get_through_once() {
    let nginx = Nginx::new("nginx-limited").await;
    let client = client(RetryPolicy::http().retry_any_method_on([StatusCode::TOO_MANY_REQUESTS]));
    let responses =
        join_all((0..4).map(|_| async {
            client.post(nginx.url("/limited")).body("order").send().await.unwrap()
        }))
        .await;
    assert!(responses.iter().all(|response| response.status() == 200));
    let retries = responses.iter().map(attempts).sum::<usize>() - 4;
    assert!(retries > 0);
    assert_eq!(
        (nginx.logged("POST /ok 200").await, nginx.logged("POST /limited 429").await),
        (4, retries)
    );
    let waited = |response: &Response| {
        response.extensions().get().map_or(Duration::ZERO, RetryReport::waited)
    };
    assert!(responses.iter().map(waited).sum::<Duration>() > Duration::from_secs(retries as u64));
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_restart_between_calls_is_hidden() {
    let mut nginx = Nginx::new("nginx-restart").await;
    let client = client(RetryPolicy::http().max_retries(6));
    let url = nginx.url("/ok");
    assert_eq!(attempts(&client.get(&url).send().await.unwrap()), 1);
    nginx.process = None;
    let (response, ()) = tokio::join!(client.get(&url).send(), async {
        sleep(Duration::from_millis(200)).await;
        nginx.start().await;
    });
    let response = response.unwrap();
    assert!(response.status() == 200 && attempts(&response) > 1);
}

/// Makes 10,000 calls, 50 at a time. nginx sends a GOAWAY after each 1,000.
async fn survives_goaways(nginx: &Nginx, succeeds: impl AsyncFn(usize) -> bool) {
    let outcomes: Vec<bool> =
        stream::iter(0..10_000).map(|id| succeeds(id)).buffer_unordered(50).collect().await;
    let lost = outcomes.iter().filter(|succeeded| !**succeeded).count();
    let log = nginx.log().await;
    let posts: Vec<&str> = log.lines().filter(|line| line.starts_with("POST")).collect();
    println!("{lost} of 10,000 lost");
    assert!(lost <= 10 && posts.len() >= 10_000 - lost, "{lost} lost");
    assert_eq!(posts.iter().collect::<HashSet<_>>().len(), posts.len(), "a POST ran twice");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs nginx"]
async fn posts_over_http2_are_neither_lost_nor_repeated() {
    let nginx = Nginx::new("nginx-posts").await;
    let builder = builder().http2_prior_knowledge();
    let client = RetryMiddleware::client(builder, RetryPolicy::http()).build().unwrap();
    let url = format!("http://{}/orders", nginx.http2_address);
    let post = async |id| client.post(&url).header("id", id).body("order").send().await.is_ok();
    survives_goaways(&nginx, post).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs nginx"]
async fn grpc_calls_are_neither_lost_nor_repeated() {
    let nginx = Nginx::new("nginx-grpc").await;
    let channel = Channel::from_shared(format!("http://{}", nginx.http2_address)).unwrap();
    let client = OrdersClient::new(Retry::new(RetryPolicy::grpc(), channel.connect_lazy()));
    let call = async |id: usize| {
        let mut request = tonic::Request::new("order".to_owned());
        request.metadata_mut().insert("id", id.into());
        client.clone().list(request).await.is_ok()
    };
    survives_goaways(&nginx, call).await;
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_paced_batch_has_no_failure_and_few_rejections() {
    let batch = async |path: &str| {
        let nginx = Nginx::new(&format!("nginx-{}", &path[1..])).await;
        let client = client(RetryPolicy::http().paced().retry_any_method_on([429]));
        let jobs = stream::iter(0..500).map(|_| client.post(nginx.url(path)).body("job").send());
        assert!(jobs.buffer_unordered(50).all(async |sent| sent.unwrap().status() == 200).await);
        let rejected = nginx.logged(&format!("POST {path} 429")).await;
        println!("{path}: {rejected} of {} attempts rejected", 500 + rejected);
        assert_eq!(nginx.logged("POST /ok 200").await, 500);
        assert!((1..=(500 + rejected) / 10).contains(&rejected), "{rejected} rejected");
    };
    tokio::join!(batch("/batch"), batch("/hinted"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs nginx"]
async fn a_large_file_comes_whole_through_a_link_that_cuts_it() {
    let nginx = Nginx::new("nginx-file").await;
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    let mut block = vec![0_u8; 1_000_003];
    random.fill(&mut block[..]);
    let file = block.repeat(100);
    fs::write(nginx.directory.join("file"), &file).unwrap();
    let (link, carried) = link::cutting(nginx.address, 15_000_000).await;
    let policy = RetryPolicy::http().resume_downloads();
    let client = RetryMiddleware::client(builder(), policy.clone()).build().unwrap();
    let bytes = client.get(format!("http://{link}/file")).send().await.unwrap().bytes().await;
    assert_eq!(XxHash3_128::oneshot(&bytes.unwrap()), XxHash3_128::oneshot(&file));
    assert!((90_000_000..105_000_000).contains(&carried.load(Relaxed)), "{carried:?}");

    // Gzipped on the fly, it has a weak `ETag` and no length, so each resume starts from byte 0.
    let links =
        join_all([20, 60, 200].map(|mb| link::cutting(nginx.address, mb * 1_000_000))).await;
    let turn = std::sync::Arc::new(std::sync::Mutex::new(links.into_iter()));
    let client = ServiceBuilder::new()
        .layer(DecompressionLayer::new())
        .layer(RetryLayer::new(policy))
        .map_request({
            let turn = turn.clone();
            move |mut request: http::Request<String>| {
                let (link, _) = turn.lock().unwrap().next().unwrap();
                *request.uri_mut() = format!("http://{link}/file").parse().unwrap();
                request
            }
        })
        .map_response(|response: http::Response<_>| {
            assert_eq!(response.headers()["content-encoding"], "gzip");
            response
        })
        .service(Client::builder(TokioExecutor::new()).build_http());
    let body = client.oneshot(http::Request::default()).await.unwrap().collect().await.unwrap();
    assert_eq!(XxHash3_128::oneshot(&body.to_bytes()), XxHash3_128::oneshot(&file));
    assert_eq!(turn.lock().unwrap().len(), 0);
}
