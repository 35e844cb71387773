//! `cargo bench --all-features --bench gateway`
//!
//! Runs `examples/proxy.rs` beside nginx and HAProxy, which have to be installed. Each gets fresh
//! replicas and the same load, on loopback.

#[expect(dead_code, reason = "it has a `main` of its own")]
#[path = "../examples/proxy.rs"]
mod example;
#[path = "support/programs.rs"]
mod programs;

use std::{fs, net::SocketAddr, process::Command};

use example::{replicas, serve::serve};
use programs::Running;
use tower::BoxError;

const ROUNDS: usize = 3;

/// Passive health checks, pooled connections, and a move to the next upstream on any failure.
async fn nginx(address: SocketAddr, replicas: [SocketAddr; 3]) -> Running {
    let servers = replicas.map(|replica| format!("server {replica};")).concat();
    let http = format!(
        "access_log off;
        upstream replicas {{ {servers} keepalive 32; }}
        server {{
            listen {address};
            location / {{
                proxy_pass http://replicas; proxy_http_version 1.1; proxy_set_header Connection '';
                proxy_next_upstream error timeout http_502 http_503 http_504;
                proxy_connect_timeout 5s; proxy_read_timeout 5s;
            }}
        }}"
    );
    programs::nginx(&programs::empty_directory("gateway-nginx"), address, &http).await
}

/// Active health checks, pooled connections, and each retry sent to another server.
async fn haproxy(address: SocketAddr, replicas: [SocketAddr; 3]) -> Result<Running, BoxError> {
    let servers = replicas.map(|replica| format!("server s{} {replica} check\n", replica.port()));
    let config = format!(
        "global\n quiet
        defaults\n mode http\n timeout connect 5s\n timeout client 30s\n timeout server 5s
        listen gateway\n bind {address}\n balance roundrobin\n http-reuse safe
        retries 3\n retry-on all-retryable-errors\n option redispatch 1\n{}",
        servers.concat()
    );
    let file = programs::empty_directory("gateway-haproxy").join("haproxy.cfg");
    fs::write(&file, config)?;
    Ok(programs::listening(Command::new("haproxy").args(["-q", "-db", "-f"]).arg(file), address)
        .await)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    println!("| Gateway | Failed of 2,000 | Median | p99 | p99.9 |\n|---|--:|--:|--:|--:|");
    for name in ["tower-again", "nginx", "HAProxy"].repeat(ROUNDS) {
        let (replicas, _dead) = replicas::start().await?;
        let address = programs::free_address();
        let urls = replicas.map(|replica| format!("http://{replica}"));
        let (address, _running) = match name {
            "nginx" => (address, Some(nginx(address, replicas).await)),
            "HAProxy" => (address, Some(haproxy(address, replicas).await?)),
            _ => (serve(example::gateway(&urls)?).await?, None),
        };
        let (failed, times) = replicas::load(address).await?;
        let [median, p99, p999] =
            [500, 990, 999].map(|rank| times[times.len() * rank / 1000].as_millis());
        println!("| {name} | {failed} | {median} ms | {p99} ms | {p999} ms |");
    }
    Ok(())
}
