//! One port that speaks HTTP/1, HTTP/2 and gRPC, and fails in every way that it can.

use std::{
    collections::BTreeMap,
    fmt,
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::body::Body;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::{HeaderMap, Method, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::{
    net::{TcpSocket, TcpStream},
    sync::Notify,
    task::{JoinHandle, JoinSet},
    time::sleep,
};
use tonic::{Status, Streaming};
use tower::{BoxError, service_fn};

/// The listener, and the sockets that keep its port and the dead one.
pub const DESCRIPTORS: usize = 3;
const ERROR_PAGE: usize = 64 << 10;
const UPTIME: Duration = Duration::from_millis(1000);
const DOWNTIME: Duration = Duration::from_millis(20);

/// The pieces of call `id`'s body: up to 5, of up to 12 KB each, all different.
pub fn content(id: usize) -> Vec<String> {
    (0..=id % 5)
        .map(|piece| format!("{id:08}/{piece};").repeat(1 + (id * 31 + piece * 517) % 1100))
        .collect()
}

/// Either version of the file that call `id` downloads. They differ only near the start.
pub fn file(id: usize, version: usize) -> String {
    format!("{version}{}", content(id).concat().repeat(4))
}

/// Serves a file that may change, break or stall at any time. Half have no validator.
fn download(id: usize, request: &HeaderMap, ledger: &Ledger) -> http::Result<Response<Body>> {
    let version = usize::from(rand::random_ratio(1, 10));
    let mut head = Response::builder();
    let mut bytes = Bytes::from(file(id, version));
    let tag = format!("\"{version}\"");
    if id.is_multiple_of(2) {
        head = head.header("etag", &tag);
    }
    if request.get("if-range").is_some_and(|asked| *asked == tag) {
        let range = request["range"].to_str().unwrap();
        let start: usize = range.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap();
        let range = format!("bytes {start}-{}/{}", bytes.len() - 1, bytes.len());
        head = head.status(206).header("content-range", range);
        bytes = bytes.slice(start..);
    }
    head = head.header("content-length", bytes.len());
    if rand::random_ratio(2, 3) {
        return head.body(bytes.into());
    }
    ledger.note("broken download");
    bytes.truncate(rand::random_range(0..bytes.len()));
    let silence = Duration::from_millis(if rand::random_ratio(1, 20) { 600 } else { 1 });
    let end = stream::once(sleep(silence)).map(|()| Err(BoxError::from("cut")));
    head.body(Body::from_stream(stream::iter([Ok(bytes)]).chain(end)))
}

pub struct Ledger {
    /// How often each call that is not idempotent has reached a handler.
    runs: Vec<AtomicU8>,
    arrivals: AtomicUsize,
    tally: Mutex<BTreeMap<&'static str, usize>>,
}

const DUPLICATED: &str = "DUPLICATED";
const CORRUPTED: &str = "CORRUPTED";

impl Ledger {
    pub fn new(calls: usize) -> Self {
        Self {
            runs: (0..calls).map(|_| AtomicU8::new(0)).collect(),
            arrivals: AtomicUsize::new(0),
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
        let mut pieces = pin!(pieces);
        let mut rest = Some(expected.as_bytes());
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
    dead_url: String,
    go_away: Notify,
    hang_up: Notify,
}

async fn handle(
    request: Request<Incoming>,
    ledger: Arc<Ledger>,
    connection: Arc<Connection>,
) -> Result<Response<Body>, BoxError> {
    if request.uri().path() == "/healthy" {
        return Ok(Response::new("fine".into()));
    }
    let (id, path): (usize, _) = (request.headers()["id"].to_str()?.parse()?, request.uri().path());
    let is_grpc = path.starts_with("/shop");
    let must_run_once =
        if is_grpc { path.ends_with("Place") } else { request.method() == Method::POST };
    if must_run_once && ledger.runs[id].fetch_add(1, Relaxed) > 0 {
        ledger.note(DUPLICATED);
    }
    match path {
        "/file" => return Ok(download(id, request.headers(), &ledger)?),
        "/moved" => {
            let head = Response::builder().status(303).header("location", &connection.dead_url);
            return Ok(head.body(Body::empty())?);
        }
        // Now and then a rate limit sets in for a few hundred attempts.
        _ if ledger.arrivals.fetch_add(1, Relaxed) % 10_000 < 200 && rand::random_ratio(2, 3) => {
            ledger.note("429");
            return Ok(Response::builder().status(429).body("slow down".into())?);
        }
        _ => {}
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
            .body(answer.unwrap_or_else(|| "x".repeat(ERROR_PAGE)).into())?
    };
    if fault == "reset" { Err(fault.into()) } else { Ok(response) }
}

async fn serve(stream: TcpStream, ledger: Arc<Ledger>, dead_url: String) {
    let builder = auto::Builder::new(TokioExecutor::new());
    let signals = Arc::new(Connection { dead_url, ..Connection::default() });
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
    pub url: String,
    /// A port that refuses every connection.
    pub dead_url: String,
    restarts: Arc<AtomicBool>,
    task: JoinHandle<()>,
    /// They keep both ports ours while nothing listens on them.
    _reservations: [TcpSocket; 2],
}

impl Server {
    pub fn stop_restarting(&self) {
        self.restarts.store(false, Relaxed);
    }

    pub async fn stop(self) {
        self.task.abort();
        assert!(self.task.await.is_err_and(|error| error.is_cancelled()));
    }
}

/// It runs as one task, plus one for each connection and HTTP/2 stream.
pub fn start(ledger: Arc<Ledger>) -> Server {
    let reservations = [(); 2].map(|()| bind(([127, 0, 0, 1], 0).into()));
    let addresses = reservations.each_ref().map(|socket| socket.local_addr().unwrap());
    let [url, dead_url] = addresses.map(|address| format!("http://{address}"));
    let restarts = Arc::new(AtomicBool::new(true));
    let task = tokio::spawn(run(addresses[0], ledger, dead_url.clone(), restarts.clone()));
    Server { url, dead_url, restarts, task, _reservations: reservations }
}

async fn run(address: SocketAddr, ledger: Arc<Ledger>, dead: String, restarts: Arc<AtomicBool>) {
    loop {
        let listener = bind(address).listen(1024).unwrap();
        let mut connections = JoinSet::new();
        let mut uptime = pin!(sleep(UPTIME));
        while !(uptime.is_elapsed() && restarts.load(Relaxed)) {
            tokio::select! {
                Ok((stream, _)) = listener.accept() => {
                    stream.set_nodelay(true).unwrap();
                    connections.spawn(serve(stream, ledger.clone(), dead.clone()));
                }
                Some(_) = connections.join_next() => {}
                () = &mut uptime, if !uptime.is_elapsed() => {}
            }
        }
        drop((listener, connections));
        ledger.note("restart");
        sleep(DOWNTIME).await;
    }
}
