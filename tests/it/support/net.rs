//! Real servers and clients on loopback.

use std::net::SocketAddr;

use axum::body::Body;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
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
