//! Runs the recipes of `docs/stacks.md` against servers that fail once.

#![cfg(test)]

use std::sync::{Arc, Mutex};

use axum::{Router, extract::Request, response::Response};
use http_body_util::BodyExt;
use tokio::net::TcpListener;

type Bodies = Arc<Mutex<Vec<String>>>;

/// Gives `failure` to each odd request and `success` to each even one, and logs their bodies.
async fn flaky(failure: fn() -> Response, success: fn() -> Response) -> (http::Uri, Bodies) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let bodies = Bodies::default();
    let (url, log) = (format!("http://{}", listener.local_addr().unwrap()), bodies.clone());
    let router = Router::new().fallback(async move |request: Request| {
        let body = request.collect().await.unwrap().to_bytes();
        let mut log = log.lock().unwrap();
        log.push(String::from_utf8(body.into()).unwrap());
        if log.len() % 2 == 1 { failure() } else { success() }
    });
    tokio::spawn(axum::serve(listener, router).into_future());
    (url.parse().unwrap(), bodies)
}

mod kube_rs {
    use axum::response::IntoResponse;
    use k8s_openapi::api::core::v1::ConfigMap;

    include!(concat!(env!("OUT_DIR"), "/0.rs"));

    #[tokio::test]
    async fn a_get_and_a_create_are_sent_again_whole() {
        let map =
            || r#"{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"a"}}"#.into_response();
        let (url, bodies) =
            crate::flaky(|| http::StatusCode::TOO_MANY_REQUESTS.into_response(), map).await;
        let client = kube_client(kube::Config::new(url)).unwrap();
        let maps = kube::Api::<ConfigMap>::default_namespaced(client);
        let map = maps.get("a").await.unwrap();
        maps.create(&Default::default(), &map).await.unwrap();
        let sent = serde_json::to_string(&map).unwrap();
        assert_eq!(*bodies.lock().unwrap(), ["", "", &sent, &sent]);
    }
}

mod octocrab_client {
    use axum::response::IntoResponse;
    use serde_json::{Value, json};

    include!(concat!(env!("OUT_DIR"), "/1.rs"));

    #[tokio::test]
    async fn a_spent_quota_is_waited_out_and_a_post_is_sent_once() {
        let spent = || {
            let quota = [("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "1")];
            (http::StatusCode::FORBIDDEN, quota, r#"{"message":"limit"}"#).into_response()
        };
        let (url, bodies) = crate::flaky(spent, || "7".into_response()).await;
        let github = github(hyper_util::client::legacy::connect::HttpConnector::new(), url);
        assert_eq!(github.put::<Value, _, _>("/star", Some(&json!([1]))).await.unwrap(), 7);
        github.post::<_, Value>("/issues", Some(&json!([2]))).await.unwrap_err();
        assert_eq!(*bodies.lock().unwrap(), ["[1]", "[1]", "[2]"]);
    }
}

mod decompression {
    use std::io::Read;

    use axum::response::IntoResponse;

    include!(concat!(env!("OUT_DIR"), "/2.rs"));

    fn gzipped(text: &str) -> axum::response::Response {
        let mut bytes = Vec::new();
        let mut encoder = flate2::read::GzEncoder::new(text.as_bytes(), Default::default());
        encoder.read_to_end(&mut bytes).unwrap();
        ([("content-encoding", "gzip"), ("etag", "\"1\"")], bytes).into_response()
    }

    #[tokio::test]
    async fn the_classifier_sees_the_plain_text() {
        let (url, bodies) = crate::flaky(|| gzipped("SlowDown"), || gzipped("done")).await;
        let call = tokio::spawn(fetch(Request::get(url).body(String::new()).unwrap()));
        assert_eq!(call.await.unwrap().unwrap(), b"done");
        assert_eq!(bodies.lock().unwrap().len(), 2);
    }

    #[tokio::test]
    async fn a_policy_that_only_resumes_needs_no_box() {
        let (url, _) =
            crate::flaky(|| http::StatusCode::BAD_GATEWAY.into_response(), || gzipped("done"))
                .await;
        let client = tower::ServiceBuilder::new()
            .layer(RetryLayer::new(RetryPolicy::http().resume_downloads()))
            .layer(TraceLayer::new_for_http())
            .layer(DecompressionLayer::new())
            .service(Client::builder(TokioExecutor::new()).build_http());
        let response =
            client.oneshot(Request::get(url).body(String::new()).unwrap()).await.unwrap();
        assert_eq!(response.collect().await.unwrap().to_bytes(), "done");
    }
}
