//! grpcio's client and ours call one scripted grpcio server, with the same service config.

use std::{
    io::{BufRead, BufReader, Write},
    process::{ChildStdout, Command, Stdio},
    time::Duration,
};

use futures_util::stream;
use prost::Message;
use serde_json::{Value, json};
use tonic::{Code, IntoStreamingRequest, Request, transport::Channel};
use tower::Layer;
use tower_again::{RetryLayer, grpc::ServiceConfig};

use crate::{Running, shop::orders_client::OrdersClient};

struct Peer {
    process: Running,
    answers: BufReader<ChildStdout>,
    port: u16,
    runs: u32,
}

/// How one call went: its status code, and the attempts that the server saw.
type Trace = (i64, Vec<Value>);

/// A method, its script and the call's timeout in seconds.
type Call = (&'static str, &'static str, Option<f64>);

fn messages(method: &str) -> Vec<String> {
    ["one", "two", "three"]
        .into_iter()
        .take(if method == "Import" { 3 } else { 1 })
        .map(String::from)
        .collect()
}

impl Peer {
    fn start() -> Self {
        let python = std::env::var("GRPCIO_PYTHON").unwrap_or("python3".into());
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/outside/grpcio_peer.py");
        let mut process = Running(
            Command::new(python)
                .arg(script)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        );
        let mut peer = Self {
            answers: BufReader::new(process.0.stdout.take().unwrap()),
            process,
            port: 0,
            runs: 0,
        };
        peer.port = peer.answer();
        peer
    }

    fn answer<T: serde::de::DeserializeOwned>(&mut self) -> T {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        serde_json::from_str(&line).expect("an answer from grpcio")
    }

    fn ask<T: serde::de::DeserializeOwned>(&mut self, order: Value) -> T {
        writeln!(self.process.0.stdin.as_mut().unwrap(), "{order}").unwrap();
        self.answer()
    }

    /// Makes the calls with grpcio's client and then with ours.
    async fn run(&mut self, config: &Value, calls: &[Call]) -> [Vec<Trace>; 2] {
        self.runs += 1;
        let run = self.runs;
        let id = |client: &str, index: usize| format!("{client}-{run}-{index}");
        let orders = calls.iter().enumerate().map(|(index, (method, script, timeout))| {
            let messages: Vec<Vec<u8>> = messages(method).iter().map(Message::encode_to_vec).collect();
            json!({ "call": id("grpcio", index), "path": format!("/shop.Orders/{method}"), "script": script, "timeout": timeout, "messages": messages })
        });
        let theirs: Vec<i64> =
            self.ask(json!({ "run": run, "config": config, "calls": orders.collect::<Value>() }));

        let channel =
            Channel::from_shared(format!("http://127.0.0.1:{}", self.port)).unwrap().connect_lazy();
        let mut client = OrdersClient::new(
            RetryLayer::new(ServiceConfig::from_json(&config.to_string()).unwrap()).layer(channel),
        );
        let mut ours = Vec::new();
        for (index, &(method, script, timeout)) in calls.iter().enumerate() {
            let mut request = Request::new(messages(method));
            request.metadata_mut().insert("call", id("ours", index).parse().unwrap());
            request.metadata_mut().insert("script", script.parse().unwrap());
            timeout
                .into_iter()
                .for_each(|seconds| request.set_timeout(Duration::from_secs_f64(seconds)));
            let outcome = match method {
                "Import" => client.import(request.map(stream::iter).into_streaming_request()).await,
                "Get" => client.get(request.map(|messages| messages.concat())).await,
                _ => client.place(request.map(|messages| messages.concat())).await,
            };
            ours.push(outcome.map_or_else(|status| status.code(), |_| Code::Ok) as i64);
        }
        [("grpcio", theirs), ("ours", ours)].map(|(client, codes)| {
            codes
                .into_iter()
                .enumerate()
                .map(|(index, code)| (code, self.ask(json!({ "seen": id(client, index) }))))
                .collect()
        })
    }
}

fn config(max_attempts: u32) -> Value {
    let retry_policy = json!({
        "maxAttempts": max_attempts, "initialBackoff": "0.05s", "maxBackoff": "0.1s", "backoffMultiplier": 2,
        "retryableStatusCodes": ["UNAVAILABLE", "ABORTED"],
    });
    json!({ "methodConfig": [
        { "name": [{ "service": "shop.Orders" }], "retryPolicy": retry_policy },
        { "name": [{ "service": "shop.Orders", "method": "Place" }] },
    ]})
}

fn throttled() -> Value {
    let mut config = config(5);
    config["retryThrottling"] = json!({ "maxTokens": 6, "tokenRatio": 1 });
    config
}

fn summary(traces: &[Trace]) -> Vec<(i64, Vec<&Value>)> {
    traces
        .iter()
        .map(|(code, attempts)| (*code, attempts.iter().map(|attempt| &attempt["same"]).collect()))
        .collect()
}

#[tokio::test]
#[ignore = "needs grpcio"]
async fn both_clients_send_the_same_attempts_and_metadata() {
    let (mut peer, plain, throttled) = (Peer::start(), config(4), throttled());
    let get = |script| ("Get", script, None);
    let [down, ok, not_found] = ["UNAVAILABLE", "OK", "NOT_FOUND"].map(get);
    for (config, calls, attempts) in [
        (&plain, &[ok][..], &[1][..]),
        (&plain, &[get("UNAVAILABLE,ABORTED,OK")], &[3]),
        (&plain, &[down], &[4]),
        (&plain, &[not_found], &[1]),
        (&plain, &[get("UNAVAILABLE,INTERNAL,OK")], &[2]),
        (&plain, &[get("UNAVAILABLE+headers,OK")], &[1]),
        (&plain, &[get("UNAVAILABLE+5")], &[4]),
        (&plain, &[get("UNAVAILABLE+-1,OK")], &[1]),
        (&plain, &[get("UNAVAILABLE+soon,OK")], &[1]),
        (&plain, &[get("INTERNAL+10,OK")], &[1]),
        (&plain, &[("Place", "UNAVAILABLE,OK", None)], &[1]),
        (&plain, &[("Import", "UNAVAILABLE,UNAVAILABLE,OK", None)], &[3]),
        (&plain, &[("Get", "UNAVAILABLE,OK+stall", Some(1.0))], &[2]),
        (&config(100), &[down], &[5]),
        (
            &throttled,
            &[down, down, not_found, not_found, not_found, not_found, down],
            &[3, 1, 1, 1, 1, 1, 1],
        ),
    ] {
        let [theirs, ours] = peer.run(config, calls).await;
        assert_eq!(summary(&ours), summary(&theirs), "{calls:?}");
        assert_eq!(
            ours.iter().map(|(_, attempts)| attempts.len()).collect::<Vec<_>>(),
            attempts,
            "{calls:?}"
        );
    }
}

#[tokio::test]
#[ignore = "needs grpcio"]
async fn both_clients_wait_out_pushback_and_shrink_the_deadline() {
    for traces in Peer::start().run(&config(4), &[("Get", "UNAVAILABLE+1000,OK", Some(5.0))]).await
    {
        let [first, second] = [0, 1]
            .map(|index| ["at", "time_left"].map(|key| traces[0].1[index][key].as_f64().unwrap()));
        assert!(
            second[0] - first[0] >= 1.0 && first[1] < 5.1 && second[1] < 4.1,
            "{first:?} {second:?}"
        );
    }
}

/// `docs/grpc.md` describes this difference.
#[tokio::test]
#[ignore = "needs grpcio"]
async fn a_wait_past_the_deadline_is_sat_out_only_by_grpcio() {
    let traces = Peer::start().run(&config(4), &[("Get", "UNAVAILABLE+5000,OK", Some(1.0))]).await;
    assert_eq!(
        traces.map(|traces| (traces[0].0, traces[0].1.len())),
        [(Code::DeadlineExceeded as i64, 1), (Code::Unavailable as i64, 1)]
    );
}

/// `docs/grpc.md` describes this difference.
#[tokio::test]
#[ignore = "needs grpcio"]
async fn successes_with_a_message_refill_only_our_throttle() {
    let [down, ok] = ["UNAVAILABLE", "OK"].map(|script| ("Get", script, None));
    let traces = Peer::start().run(&throttled(), &[down, ok, ok, ok, down]).await;
    assert_eq!(traces.map(|traces| [0, 4].map(|call| traces[call].1.len())), [[3, 1], [3, 3]]);
}
