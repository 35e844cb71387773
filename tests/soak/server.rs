//! One port that speaks HTTP/1, HTTP/2 and gRPC, and fails in every way that it can.

use std::{
    collections::BTreeMap,
    fmt,
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU8, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::body::Body;
use futures_util::{Stream, StreamExt};
use http::{Method, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::{
    net::{TcpSocket, TcpStream},
    sync::Notify,
    task::JoinSet,
    time::sleep,
};
use tonic::{Status, Streaming};
use tower::{BoxError, service_fn};

const UPTIME: Duration = Duration::from_millis(1000);
const DOWNTIME: Duration = Duration::from_millis(20);

/// The pieces of call `id`'s body: up to 5, of up to 12 KB each, all different.
pub fn content(id: usize) -> Vec<String> {
    (0..=id % 5)
        .map(|piece| format!("{id:08}/{piece};").repeat(1 + (id * 31 + piece * 517) % 1100))
        .collect()
}

pub struct Ledger {
    /// How often each call that is not idempotent has reached a handler.
    runs: Vec<AtomicU8>,
    tally: Mutex<BTreeMap<&'static str, usize>>,
}

const DUPLICATED: &str = "DUPLICATED";
const CORRUPTED: &str = "CORRUPTED";

impl Ledger {
    pub fn new(calls: usize) -> Self {
        Self {
            runs: (0..calls).map(|_| AtomicU8::new(0)).collect(),
            tally: Mutex::new([(DUPLICATED, 0), (CORRUPTED, 0)].into()),
        }
    }

    fn note(&self, event: &'static str) {
        *self.tally.lock().unwrap().entry(event).or_default() += 1;
    }

    pub fn assert_clean(&self) {
        let tally = self.tally.lock().unwrap();
        assert_eq!((tally[DUPLICATED], tally[CORRUPTED]), (0, 0));
    }

    /// Reads up to `limit` pieces. They must be a prefix of `expected`, and all of it at a clean end.
    async fn read<E>(
        &self,
        pieces: impl Stream<Item = Result<impl AsRef<[u8]>, E>>,
        limit: usize,
        expected: &str,
    ) -> bool {
        let (mut pieces, mut rest) = (pin!(pieces), Some(expected.as_bytes()));
        for _ in 0..limit {
            match pieces.next().await {
                Some(Ok(piece)) => rest = rest.and_then(|rest| rest.strip_prefix(piece.as_ref())),
                Some(Err(_)) => break,
                None if rest.is_some_and(<[u8]>::is_empty) => return true,
                None => rest = None,
            }
            if rest.is_none() {
                self.note(CORRUPTED);
                break;
            }
        }
        false
    }
}

impl fmt::Display for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?}", self.tally.lock().unwrap())
    }
}

#[derive(Default)]
struct Connection {
    go_away: Notify,
    hang_up: Notify,
}

async fn handle(
    request: Request<Incoming>,
    ledger: Arc<Ledger>,
    connection: Arc<Connection>,
) -> Result<Response<Body>, BoxError> {
    let (id, path): (usize, _) = (request.headers()["id"].to_str()?.parse()?, request.uri().path());
    let is_grpc = path.starts_with("/shop");
    let must_run_once =
        if is_grpc { path.ends_with("Place") } else { request.method() == Method::POST };
    if must_run_once && ledger.runs[id].fetch_add(1, Relaxed) > 0 {
        ledger.note(DUPLICATED);
    }
    let expected = if path == "/empty" { String::new() } else { content(id).concat() };
    let fault = match rand::random_range(0..1000) {
        0..40 => "503",
        40..80 => "early answer",
        80..110 => "reset",
        110..115 => "stall",
        115..120 => "GOAWAY",
        120..122 => "hang-up",
        _ => "no fault",
    };
    ledger.note(fault);
    match fault {
        "stall" => sleep(Duration::from_secs(1)).await,
        "GOAWAY" => connection.go_away.notify_one(),
        "hang-up" => connection.hang_up.notify_one(),
        _ => {}
    }
    let limit = if matches!(fault, "early answer" | "reset") {
        rand::random_range(0..2)
    } else {
        usize::MAX
    };
    let answer = move |is_whole: bool| (is_whole && fault != "503").then(|| id.to_string());
    let response = if is_grpc {
        // tonic would show a cancelled stream as a clean end, with or without retries.
        let request = request.map(|body| body.map_err(|error| Status::aborted(error.to_string())));
        let method = service_fn(|request: tonic::Request<Streaming<String>>| async {
            answer(ledger.read(request.into_inner(), limit, &expected).await)
                .map(Into::into)
                .ok_or(Status::unavailable(""))
        });
        tonic::server::Grpc::new(tonic_prost::ProstCodec::<String, String>::default())
            .client_streaming(method, request)
            .await
            .map(Body::new)
    } else {
        let answer =
            answer(ledger.read(request.into_body().into_data_stream(), limit, &expected).await);
        Response::builder()
            .status(if answer.is_some() { 200 } else { 503 })
            .body(answer.unwrap_or("try later".into()).into())?
    };
    if fault == "reset" { Err(fault.into()) } else { Ok(response) }
}

async fn serve(stream: TcpStream, ledger: Arc<Ledger>) {
    let (builder, signals) =
        (auto::Builder::new(TokioExecutor::new()), Arc::<Connection>::default());
    let service =
        hyper::service::service_fn(|request| handle(request, ledger.clone(), signals.clone()));
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    loop {
        tokio::select! {
            _ = &mut connection => return,
            () = signals.hang_up.notified() => return,
            () = signals.go_away.notified() => connection.as_mut().graceful_shutdown(),
        }
    }
}

fn bind(address: SocketAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseport(true).unwrap();
    socket.bind(address).unwrap();
    socket
}

pub struct Server {
    restarts: Arc<AtomicBool>,
    /// Keeps the port ours while nothing listens on it.
    _reservation: TcpSocket,
}

impl Server {
    pub fn stop_restarting(&self) {
        self.restarts.store(false, Relaxed);
    }
}

/// Returns the server's URL. It runs as one task, plus one for each connection and HTTP/2 stream.
pub fn start(ledger: Arc<Ledger>) -> (String, Server) {
    let server =
        Server { restarts: Arc::new(true.into()), _reservation: bind(([127, 0, 0, 1], 0).into()) };
    let (address, restarts) = (server._reservation.local_addr().unwrap(), server.restarts.clone());
    tokio::spawn(async move {
        loop {
            let (listener, mut connections, mut uptime) =
                (bind(address).listen(1024).unwrap(), JoinSet::new(), pin!(sleep(UPTIME)));
            loop {
                tokio::select! {
                    Ok((stream, _)) = listener.accept() => {
                        stream.set_nodelay(true).unwrap();
                        connections.spawn(serve(stream, ledger.clone()));
                    }
                    Some(_) = connections.join_next() => {}
                    () = &mut uptime, if !uptime.is_elapsed() || restarts.load(Relaxed) => if restarts.load(Relaxed) { break },
                }
            }
            drop((listener, connections));
            ledger.note("restart");
            sleep(DOWNTIME).await;
        }
    });
    (format!("http://{address}"), server)
}
