//! The same fault is retried whichever TLS backend, proxy or resolver reports it.

use std::{fmt::Debug, sync::Arc};

use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{
        Client,
        connect::{Connect, HttpConnector, proxy::Tunnel},
    },
    rt::TokioExecutor,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsAcceptor, rustls};
use tower::{BoxError, service_fn};
use tower_again::Cause;

use crate::support::*;

struct Identity(rcgen::CertifiedKey<rcgen::KeyPair>);

#[allow(deprecated, reason = "ring builds faster than aws-lc")]
fn ring() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

impl Identity {
    fn new() -> Self {
        Self(rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap())
    }

    fn acceptor(&self) -> TlsAcceptor {
        let key = rustls::pki_types::PrivatePkcs8KeyDer::from(self.0.signing_key.serialize_der());
        let builder = rustls::ServerConfig::builder_with_provider(ring())
            .with_safe_default_protocol_versions();
        let config = builder
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![self.0.cert.der().clone()], key.into());
        TlsAcceptor::from(Arc::new(config.unwrap()))
    }

    fn rustls(&self) -> impl Connect + Clone + use<> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(self.0.cert.der().clone()).unwrap();
        let builder = rustls::ClientConfig::builder_with_provider(ring())
            .with_safe_default_protocol_versions();
        let config = builder.unwrap().with_root_certificates(roots).with_no_client_auth();
        hyper_rustls::HttpsConnectorBuilder::new()
            .with_tls_config(config)
            .https_only()
            .enable_http1()
            .build()
    }

    fn native_tls(&self) -> impl Connect + Clone + use<> {
        let root = native_tls::Certificate::from_der(self.0.cert.der()).unwrap();
        let tls = native_tls::TlsConnector::builder().add_root_certificate(root).build().unwrap();
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        hyper_tls::HttpsConnector::from((tcp, tls.into()))
    }
}

async fn answer(mut stream: impl AsyncRead + AsyncWrite + Unpin) {
    assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
    stream.write_all(RAW_OK.as_bytes()).await.unwrap();
    let _ = stream.shutdown().await;
}

/// Makes one call, and returns its outcome and the causes of its events.
async fn call(
    connector: impl Connect + Clone + Send + Sync + 'static,
    request: Request<String>,
) -> (Result<Response<Incoming>, impl Debug>, Vec<Cause>) {
    let (policy, events) = watched(quick(exact()));
    let client = Client::builder(TokioExecutor::new()).build(connector);
    (retry(policy, &client).oneshot(request).await, events.map(|event| event.1))
}

fn secure(server: &Server, method: &str) -> Request<String> {
    to(&server.url.replace("http", "https"), method, String::new())
}

#[derive(Clone, Copy, Debug)]
enum Mishap {
    ClosesInHandshake,
    AlertInHandshake,
    BadRecordAfterRequest,
}

fn failing_once(identity: &Identity, mishap: Mishap) -> Server {
    let acceptor = identity.acceptor();
    let turns = Shared::new();
    Port::new().accept(move |mut stream| {
        let acceptor = acceptor.clone();
        let is_first = turns.push(()) == 1;
        async move {
            match mishap {
                _ if !is_first => answer(acceptor.accept(stream).await.unwrap()).await,
                Mishap::ClosesInHandshake => {
                    assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0)
                }
                Mishap::AlertInHandshake => {
                    assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
                    const INTERNAL_ERROR: &[u8] = b"\x15\x03\x03\0\x02\x02\x50";
                    stream.write_all(INTERNAL_ERROR).await.unwrap();
                }
                Mishap::BadRecordAfterRequest => {
                    let mut tls = acceptor.accept(stream).await.unwrap();
                    assert!(tls.read(&mut [0; 4096]).await.unwrap() > 0);
                    // A record that fails its check makes the server send `bad_record_mac`.
                    let (tcp, session) = tls.get_mut();
                    let garbled = [&b"\x17\x03\x03\0\x20"[..], &[7; 32]].concat();
                    session.read_tls(&mut &garbled[..]).unwrap();
                    session.process_new_packets().unwrap_err();
                    let mut alert = Vec::new();
                    session.write_tls(&mut alert).unwrap();
                    tcp.write_all(&alert).await.unwrap();
                    let _ = tcp.read_to_end(&mut Vec::new()).await;
                }
            }
        }
    })
}

#[tokio::test]
async fn a_tls_mishap_is_retried_through_either_backend() {
    let identity = Identity::new();
    for (mishap, method, cause, recovers) in [
        (Mishap::ClosesInHandshake, "POST", Cause::Connect, true),
        (Mishap::AlertInHandshake, "POST", Cause::Connect, true),
        (Mishap::BadRecordAfterRequest, "GET", Cause::ConnectionLost, true),
        (Mishap::BadRecordAfterRequest, "POST", Cause::ConnectionLost, false),
    ] {
        let request = || secure(&failing_once(&identity, mishap), method);
        let (outcome, causes) = call(identity.rustls(), request()).await;
        assert_eq!((outcome.is_ok(), causes), (recovers, vec![cause]), "{mishap:?} {outcome:?}");
        let (outcome, causes) = call(identity.native_tls(), request()).await;
        assert_eq!((outcome.is_ok(), causes), (recovers, vec![cause]), "{mishap:?} {outcome:?}");
    }
}

#[tokio::test]
async fn a_certificate_that_rustls_rejects_is_tried_once() {
    let acceptor = Identity::new().acceptor();
    let server = Port::new().accept(move |stream| acceptor.accept(stream));
    let (outcome, causes) = call(Identity::new().rustls(), secure(&server, "GET")).await;
    assert!(format!("{outcome:?}").contains("InvalidCertificate"));
    assert_eq!((server.connections.len(), causes), (1, vec![]));
}

#[tokio::test]
async fn a_scheme_that_a_tls_connector_refuses_is_tried_once() {
    let (outcome, causes) =
        call(Identity::new().rustls(), to("ftp://127.0.0.1/", "GET", String::new())).await;
    assert!(outcome.is_err() && causes.is_empty());
}

#[tokio::test]
async fn a_connect_proxy_that_answers_502_once_is_tried_again() {
    let origin = Port::new().accept(answer);
    let turns = Shared::new();
    let proxy = Port::new().accept(move |mut stream| {
        let is_first = turns.push(()) == 1;
        async move {
            let mut head = [0; 4096];
            let length = stream.read(&mut head).await.unwrap();
            if is_first {
                return stream.write_all(b"HTTP/1.1 502 Bad Gateway\r\n\r\n").await.unwrap();
            }
            let target = str::from_utf8(&head[..length]).unwrap().split(' ').nth(1).unwrap();
            let mut upstream = TcpStream::connect(target).await.unwrap();
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            let _ = tokio::io::copy_bidirectional(&mut stream, &mut upstream).await;
        }
    });
    let tunnel = Tunnel::new(proxy.url.parse().unwrap(), HttpConnector::new());
    let (outcome, causes) = call(tunnel, origin.request("POST", String::new())).await;
    assert_eq!((outcome.unwrap().status().as_u16(), causes), (200, vec![Cause::Connect]));
}

#[tokio::test]
async fn a_resolver_that_fails_once_with_its_own_error_is_asked_again() {
    let origin = Port::new().accept(answer);
    let turns = Shared::new();
    let resolver = service_fn(move |_| {
        let addresses = [std::net::SocketAddr::from(([127, 0, 0, 1], 0))].into_iter();
        std::future::ready(if turns.push(()) == 1 {
            Err(BoxError::from(std::fmt::Error))
        } else {
            Ok(addresses)
        })
    });
    let request = to(&origin.url.replace("127.0.0.1", "origin.test"), "GET", String::new());
    let (outcome, causes) = call(HttpConnector::new_with_resolver(resolver), request).await;
    assert_eq!((outcome.unwrap().status().as_u16(), causes), (200, vec![Cause::Connect]));
}
