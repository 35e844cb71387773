//! reqwest-middleware against a real nginx.

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    path::PathBuf,
    process::Command,
    time::Duration,
};

use futures_util::future::join_all;
use reqwest::{Method, Response, StatusCode};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use tokio::{
    net::{TcpSocket, TcpStream},
    time::sleep,
};
use tower_again::{RetryMiddleware, RetryPolicy, RetryReport, http::Http};

use crate::Running;

struct Nginx {
    directory: PathBuf,
    address: SocketAddr,
    process: Option<Running>,
    /// Bound but not listening, so it refuses nginx's connections.
    _dead_upstream: TcpSocket,
}

impl Nginx {
    async fn new(name: &str) -> Self {
        let (directory, dead_upstream) =
            (PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name), TcpSocket::new_v4().unwrap());
        dead_upstream.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let (address, dead) = (
            TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap(),
            dead_upstream.local_addr().unwrap(),
        );
        // `return` would answer before `limit_req` runs, so the limited route is proxied.
        let config = format!(
            "daemon off; master_process off; pid nginx.pid; error_log error.log; events {{}}
            http {{
                log_format short '$request_method $uri $status'; access_log access.log short;
                client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
                limit_req_zone $server_port zone=api:1m rate=5r/s; limit_req_status 429;
                server {{
                    listen {address};
                    location /ok {{ return 200; }}
                    location /dead {{ proxy_pass http://{dead}; }}
                    location /limited {{ limit_req zone=api; add_header Retry-After 1 always; proxy_pass http://{address}/ok; }}
                }}
            }}"
        );
        let _ = fs::remove_dir_all(&directory);
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join("nginx.conf"), config).unwrap();
        let mut nginx = Self { directory, address, process: None, _dead_upstream: dead_upstream };
        nginx.start().await;
        nginx
    }

    async fn start(&mut self) {
        let mut command = Command::new("nginx");
        self.process = Some(Running(
            command
                .arg("-p")
                .arg(&self.directory)
                .args(["-e", "error.log", "-c", "nginx.conf"])
                .spawn()
                .unwrap(),
        ));
        for _ in 0..1000 {
            if TcpStream::connect(self.address).await.is_ok() {
                return;
            }
            sleep(Duration::from_millis(10)).await;
        }
        panic!("nginx did not start; see {}", self.directory.display());
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    async fn logged(&self, line: &str) -> usize {
        // nginx logs after it answers. It has one thread, so its next answer shows that it has.
        client(RetryPolicy::http()).head(self.url("/ok")).send().await.unwrap();
        fs::read_to_string(self.directory.join("access.log"))
            .unwrap()
            .lines()
            .filter(|logged| *logged == line)
            .count()
    }
}

fn client(policy: RetryPolicy<Http>) -> ClientWithMiddleware {
    let client =
        reqwest::Client::builder().no_proxy().retry(reqwest::retry::never()).build().unwrap();
    ClientBuilder::new(client).with(RetryMiddleware::new(policy)).build()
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
    let (client, url) = (client(RetryPolicy::http().max_retries(6)), nginx.url("/ok"));
    assert_eq!(attempts(&client.get(&url).send().await.unwrap()), 1);
    nginx.process = None;
    let (response, ()) = tokio::join!(client.get(&url).send(), async {
        sleep(Duration::from_millis(200)).await;
        nginx.start().await;
    });
    let response = response.unwrap();
    assert!(response.status() == 200 && attempts(&response) > 1);
}
