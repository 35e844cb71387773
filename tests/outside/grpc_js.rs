//! Hedging, resets and transparent retries beside grpc-js.

use serde_json::{Value, json};
use tonic::Code;

use crate::peer::{Peer, summary};

fn grpc_js() -> Peer {
    Peer::start("node", "grpc_js_peer.js")
}

fn config(key: &str, policy: Value) -> Value {
    json!({ "loadBalancingConfig": [], "methodConfig": [{ "name": [{ "service": "shop.Orders" }], key: policy }] })
}

fn hedging(delay: &str) -> Value {
    let policy =
        json!({ "maxAttempts": 3, "hedgingDelay": delay, "nonFatalStatusCodes": ["UNAVAILABLE"] });
    config("hedgingPolicy", policy)
}

fn retrying(code: &str) -> Value {
    let policy = json!({
        "maxAttempts": 3, "initialBackoff": "0.01s", "maxBackoff": "0.1s", "backoffMultiplier": 2,
        "retryableStatusCodes": [code],
    });
    config("retryPolicy", policy)
}

#[tokio::test]
#[ignore = "needs grpc-js"]
async fn both_clients_send_the_same_attempts_and_metadata() {
    // Under `patient`, only a failure brings the next attempt.
    let eager = hedging("0.3s");
    let patient = hedging("600s");
    let neither = config("timeout", "50s".into());
    let [unavailable, internal] = ["UNAVAILABLE", "INTERNAL"].map(retrying);
    let mut peer = grpc_js();
    for (config, script, code, attempts) in [
        (&patient, "OK", Code::Ok, 1),
        (&eager, "OK+stall,OK+stall,OK", Code::Ok, 3),
        (&eager, "OK+slow,OK+stall", Code::Ok, 3),
        (&eager, "OK+stall,OK+stall,INTERNAL", Code::Internal, 3),
        (&eager, "OK+slow,UNAVAILABLE", Code::Ok, 3),
        (&patient, "UNAVAILABLE,UNAVAILABLE,OK", Code::Ok, 3),
        (&patient, "UNAVAILABLE", Code::Unavailable, 3),
        (&patient, "NOT_FOUND,OK", Code::NotFound, 1),
        (&patient, "UNAVAILABLE+50,OK", Code::Ok, 2),
        (&patient, "UNAVAILABLE+-1,OK", Code::Unavailable, 1),
        (&patient, "RST_REFUSED_STREAM,UNAVAILABLE,OK", Code::Ok, 3),
        (&unavailable, "RST_INTERNAL_ERROR,OK", Code::Internal, 1),
        (&unavailable, "RST_CANCEL,OK", Code::Cancelled, 1),
        (&unavailable, "RST_ENHANCE_YOUR_CALM,OK", Code::ResourceExhausted, 1),
        (&unavailable, "RST_INADEQUATE_SECURITY,OK", Code::PermissionDenied, 1),
        (&internal, "RST_INTERNAL_ERROR,OK", Code::Ok, 2),
        (&neither, "RST_REFUSED_STREAM,OK", Code::Ok, 2),
        (&unavailable, "RST_REFUSED_STREAM,UNAVAILABLE", Code::Unavailable, 4),
        (&unavailable, "RST_REFUSED_STREAM", Code::Unavailable, 4),
    ] {
        let [theirs, ours] = peer.run(config, &[("Get", script, None)]).await;
        assert_eq!(summary(&ours), summary(&theirs), "{script}");
        assert_eq!((ours[0].0, ours[0].1.len()), (code as i64, attempts), "{script}");
    }
}

/// `docs/grpc.md` describes these differences.
#[tokio::test]
#[ignore = "needs grpc-js"]
async fn the_known_differences_hold() {
    let mut peer = grpc_js();
    for (config, script, theirs, ours) in [
        (hedging("0.7s"), "OK+stall,OK+slow,UNAVAILABLE+-1", (Code::Unavailable, 3), (Code::Ok, 3)),
        (
            config("timeout", "50s".into()),
            "RST_REFUSED_STREAM",
            (Code::Unavailable, 2),
            (Code::Unavailable, 5),
        ),
    ] {
        let traces = peer.run(&config, &[("Get", script, None)]).await;
        let expected = [theirs, ours].map(|(code, attempts)| (code as i64, attempts));
        assert_eq!(traces.map(|traces| (traces[0].0, traces[0].1.len())), expected, "{script}");
    }
}
