//! Real servers and clients on loopback.

use std::{
    convert::Infallible,
    future::{Ready, ready},
    io,
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use axum::body::Body;
use http::{Request, Response, Uri};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{
        Client,
        connect::{Connect, Connected, Connection, HttpConnector},
    },
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadBuf},
    net::{TcpListener, TcpSocket, TcpStream},
};
use tower::{BoxError, Service};

use super::Shared;

/// A port that stays ours, and refuses connections until something listens on it.
pub struct Port(TcpSocket);

impl Port {
    pub fn new() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        Self(socket)
    }

    pub fn url(&self) -> String {
        format!("http://{}/", self.0.local_addr().unwrap())
    }

    pub fn accept<F>(self, handle: impl Fn(TcpStream) -> F + Send + 'static) -> Server
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let server = Server { url: self.url(), connections: Shared::new() };
        let (listener, connections): (TcpListener, _) =
            (self.0.listen(1024).unwrap(), server.connections.clone());
        tokio::spawn(async move {
            while let Ok((stream, peer)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                connections.push(peer);
                tokio::spawn(handle(stream));
            }
        });
        server
    }

    pub fn serve<S>(self, service: S) -> Server
    where
        S: Service<
                Request<Incoming>,
                Response = Response<Body>,
                Error: Into<BoxError>,
                Future: Send,
            > + Clone
            + Send
            + 'static,
    {
        self.accept(move |stream| {
            let service = TowerToHyperService::new(service.clone());
            async move {
                auto::Builder::new(TokioExecutor::new())
                    .serve_connection(TokioIo::new(stream), service)
                    .await
                    .is_ok()
            }
        })
    }
}

pub struct Server {
    pub url: String,
    pub connections: Shared<SocketAddr>,
}

impl Server {
    pub fn request<B>(&self, method: &str, body: B) -> Request<B> {
        to(&self.url, method, body)
    }
}

pub fn to<B>(url: &str, method: &str, body: B) -> Request<B> {
    Request::builder().method(method).uri(url).body(body).unwrap()
}

/// Serves HTTP/1 and HTTP/2.
pub fn serve(script: &super::Script) -> Server {
    Port::new().serve(script.clone())
}

/// Reads a request on each connection, writes the next of `replies` and closes. The last repeats.
pub fn raw(replies: &'static [&'static str]) -> Server {
    let turns = Shared::new();
    Port::new().accept(move |mut stream| {
        let reply = replies[turns.push(()).min(replies.len()) - 1];
        async move {
            assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
            stream.write_all(reply.as_bytes()).await.unwrap();
        }
    })
}

pub const RAW_OK: &str =
    "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 10\r\n\r\n0123456789";

pub fn client<B: http_body::Body<Data: Send> + Send>(http2: bool) -> Client<HttpConnector, B> {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    Client::builder(TokioExecutor::new()).http2_only(http2).build(connector)
}

/// An HTTP/2 server that resets the first `count` streams with `reason`, then answers 200.
pub fn resetting(reason: h2::Reason, count: usize) -> (Server, Shared<()>) {
    let streams = Shared::new();
    let counter = streams.clone();
    let server = Port::new().accept(move |stream| {
        let streams = counter.clone();
        async move {
            let mut connection = h2::server::handshake(stream).await.unwrap();
            while let Some(Ok((_, mut respond))) = connection.accept().await {
                if streams.push(()) <= count {
                    respond.send_reset(reason);
                } else {
                    respond
                        .send_response(
                            Response::builder().header("grpc-status", 0).body(()).unwrap(),
                            true,
                        )
                        .unwrap();
                }
            }
        }
    });
    (server, streams)
}

/// hyper's own client and server, joined in memory so that the clock can be paused.
#[derive(Clone)]
pub struct Pipes<S> {
    service: S,
    builder: auto::Builder<TokioExecutor>,
    /// One for each connection. It has a second owner for as long as the connection is open.
    connections: Shared<Arc<()>>,
}

impl<S> Pipes<S> {
    pub fn to(service: S) -> Self {
        Self {
            service,
            builder: auto::Builder::new(TokioExecutor::new()),
            connections: Shared::new(),
        }
    }

    pub fn max_streams(mut self, streams: u32) -> Self {
        self.builder.http2().max_concurrent_streams(streams);
        self
    }

    pub fn opened(&self) -> usize {
        self.connections.len()
    }

    pub fn open(&self) -> usize {
        self.connections.map(Arc::strong_count).iter().filter(|owners| **owners > 1).count()
    }

    pub fn client<B: http_body::Body<Data: Send> + Send>(&self, http2: bool) -> Client<Self, B>
    where
        Self: Connect + Clone,
    {
        Client::builder(TokioExecutor::new()).http2_only(http2).build(self.clone())
    }
}

impl<S> Service<Uri> for Pipes<S>
where
    S: Service<Request<Incoming>, Response = Response<Body>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
{
    type Response = TokioIo<Pipe>;
    type Error = Infallible;
    type Future = Ready<Result<TokioIo<Pipe>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let (near, far) = tokio::io::duplex(64 << 10);
        let is_open = Arc::new(());
        self.connections.push(is_open.clone());
        let builder = self.builder.clone();
        let service = TowerToHyperService::new(self.service.clone());
        tokio::spawn(async move {
            let _ = builder.serve_connection(TokioIo::new(far), service).await;
            drop(is_open);
        });
        ready(Ok(TokioIo::new(Pipe(near))))
    }
}

pub struct Pipe(pub DuplexStream);

impl Connection for Pipe {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl AsyncRead for Pipe {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

/// An HTTP/2 server whose first connection reads a request's body, and then says in a GOAWAY
/// whether it `took` that request. Later connections answer 200.
pub fn going_away(took: bool) -> (Server, super::Script) {
    let script = super::statuses([200]);
    let turns = Shared::new();
    let service = TowerToHyperService::new(script.clone());
    let server = Port::new().accept(move |mut stream| {
        let is_first = turns.push(()) == 1;
        let service = service.clone();
        async move {
            if !is_first {
                let builder = auto::Builder::new(TokioExecutor::new());
                let _ = builder.serve_connection(TokioIo::new(stream), service).await;
                return;
            }
            const SETTINGS: &[u8] = b"\0\0\0\x04\0\0\0\0\0";
            const END_STREAM: u8 = 1;
            stream.write_all(SETTINGS).await.unwrap();
            stream.read_exact(&mut [0; 24]).await.unwrap();
            let mut frame = [0xff; 9];
            // Types 0 and 1 are DATA and HEADERS.
            while frame[3] > 1 || frame[4] & END_STREAM == 0 {
                stream.read_exact(&mut frame).await.unwrap();
                let length = u32::from_be_bytes([0, frame[0], frame[1], frame[2]]);
                stream.read_exact(&mut vec![0; length as usize]).await.unwrap();
            }
            let go_away = [0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, took.into(), 0, 0, 0, 0];
            stream.write_all(&go_away).await.unwrap();
            stream.shutdown().await.unwrap();
            let _ = stream.read_to_end(&mut Vec::new()).await;
        }
    });
    (server, script)
}
