//! Retries, pushback and throttling beside grpcio.

use serde_json::{Value, json};
use tonic::Code;

use crate::peer::{Peer, summary};

fn grpcio() -> Peer {
    Peer::start(&std::env::var("GRPCIO_PYTHON").unwrap_or("python3".into()), "grpcio_peer.py")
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

#[tokio::test]
#[ignore = "needs grpcio"]
async fn both_clients_send_the_same_attempts_and_metadata() {
    let mut peer = grpcio();
    let plain = config(4);
    let throttled = throttled();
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
    for traces in grpcio().run(&config(4), &[("Get", "UNAVAILABLE+1000,OK", Some(5.0))]).await {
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
    let traces = grpcio().run(&config(4), &[("Get", "UNAVAILABLE+5000,OK", Some(1.0))]).await;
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
    let traces = grpcio().run(&throttled(), &[down, ok, ok, ok, down]).await;
    assert_eq!(traces.map(|traces| [0, 4].map(|call| traces[call].1.len())), [[3, 1], [3, 3]]);
}
