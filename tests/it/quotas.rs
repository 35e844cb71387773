//! The reset headers that real APIs send when they refuse a request.

use tower_again::{RetryPolicy, StopReason, http::Http};

use crate::support::*;

/// Second 1,800,000,000 since 1970, or 2027-01-15T08:00:00Z.
const DATE: &str = "Fri, 15 Jan 2027 08:00:00 GMT";

fn refusal(code: u16, headers: &[(&'static str, &str)]) -> Reply {
    let dated = status(code).header("date", DATE);
    headers.iter().fold(dated, |reply, (name, value)| reply.header(name, value))
}

async fn gaps(policy: RetryPolicy<Http>, method: &str, first: Reply) -> Vec<u128> {
    let server = script([first, status(200)]);
    retry(policy, &server).oneshot(request(method, String::new())).await.unwrap();
    server.gaps()
}

#[tokio::test(start_paused = true)]
async fn each_providers_reset_is_a_hint() {
    for (headers, wait) in [
        (&[("ratelimit", r#""burst";r=0;t=3, "daily";r=90;t=50"#)][..], 3000),
        (&[("ratelimit", "limit=10, remaining=0, reset=3")], 3000),
        (&[("ratelimit-reset", "3")], 3000),
        (&[("x-ratelimit-reset", "3")], 3000),
        (&[("x-ratelimit-reset", "1800000003")], 3000),
        (&[("x-ratelimit-reset", "1800000003500")], 3500),
        (&[("x-ratelimit-reset", "1800000009"), ("x-ratelimit-reset-after", "1.25")], 1250),
        (&[("x-ratelimit-reset-requests", "2s")], 2000),
        (&[("x-ratelimit-reset-tokens", "0m6.5s"), ("x-ratelimit-reset-requests", "20ms")], 6500),
        (&[("anthropic-ratelimit-tokens-reset", "2027-01-15T08:00:04Z")], 4000),
        (&[("anthropic-ratelimit-requests-reset", "2027-01-15T09:00:04+01:00")], 4000),
    ] {
        assert_eq!(gaps(exact(), "GET", refusal(429, headers)).await, [wait + 100], "{headers:?}");
        assert_eq!(gaps(exact().ignore_hints(), "GET", refusal(429, headers)).await, [100]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reset_counts_only_for_a_quota_that_is_spent() {
    let tokens = [("x-ratelimit-remaining-tokens", "900"), ("x-ratelimit-reset-tokens", "50s")];
    let requests = [("x-ratelimit-remaining-requests", "0"), ("x-ratelimit-reset-requests", "2s")];
    for (code, headers, wait) in [
        (429, &tokens[..], 100),
        (429, &[tokens, requests].concat(), 2100),
        (503, &requests, 2100),
        (503, &requests[1..], 100),
        (429, &[requests[0], requests[1], ("retry-after", "1")], 1100),
    ] {
        assert_eq!(gaps(exact(), "GET", refusal(code, headers)).await, [wait], "{headers:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_or_past_reset_is_ignored_and_a_far_one_ends_the_call() {
    for reset in ["", "soon", "-3", "-3s", "NaN", "1e9", "1799999999", "2027-13-45T00:00:00Z"] {
        let reply = refusal(429, &[("x-ratelimit-reset", reset)]);
        assert_eq!(gaps(exact(), "GET", reply).await, [100], "{reset}");
    }
    let server = script([refusal(429, &[("x-ratelimit-reset-tokens", "6m0s")])]);
    let response = retry(exact(), &server).oneshot(get()).await.unwrap();
    assert_eq!(report(&response), (1, Some(StopReason::HintTooLong)));
}

#[tokio::test(start_paused = true)]
async fn a_403_with_nothing_remaining_is_like_a_429() {
    let with_remaining = |remaining| {
        refusal(403, &[("x-ratelimit-remaining", remaining), ("x-ratelimit-reset", "1800000003")])
    };
    for (policy, method, remaining, expected) in [
        (exact(), "GET", "0", &[3100][..]),
        (exact(), "GET", "7", &[]),
        (exact().ignore_hints(), "GET", "0", &[]),
        (exact().never_retry_on([429]), "GET", "0", &[]),
        (exact().never_retry_on([403]), "GET", "0", &[]),
        (exact().retry_any_method_on([429]), "POST", "0", &[]),
        (exact().retry_any_method_on([403]), "POST", "0", &[3100]),
    ] {
        assert_eq!(gaps(policy, method, with_remaining(remaining)).await, expected);
    }
}
