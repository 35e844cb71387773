//! Deadlines in the pacer's queue, and what holds that queue or lets it go.

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower::Service;
use tower_again::{
    RetryConfig, RetryPolicy, StopReason,
    http::{Http, Overrides},
};

use crate::{
    pacing::{held, leaving},
    support::*,
};

/// The seconds that one more call waits before it is sent.
async fn wait_of_next(policy: &RetryPolicy<Http>) -> u64 {
    let start = Instant::now();
    retry(policy.clone(), &statuses([200])).oneshot(get()).await.unwrap();
    start.elapsed().as_secs()
}

#[tokio::test(start_paused = true)]
async fn only_a_refusal_says_when_a_quota_returns() {
    let spent =
        |code| status(code).header("ratelimit", "\"all\";r=0;t=10").header("retry-after", "3");
    for (code, seconds) in [(429, 3), (403, 3), (200, 10), (503, 0)] {
        let policy = exact().paced().max_retries(0);
        retry(policy.clone(), &script([spent(code)])).oneshot(get()).await.unwrap();
        assert_eq!(wait_of_next(&policy).await, seconds, "{code}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_403_that_is_not_for_a_quota_starts_no_pacing() {
    let service = retry(exact().paced(), &statuses([403]));
    let start = Instant::now();
    for _ in 0..100 {
        service.clone().oneshot(get()).await.unwrap();
    }
    assert_eq!(start.elapsed(), ms(0));
}

#[tokio::test(start_paused = true)]
async fn only_a_run_of_refusals_holds_every_call_for_the_servers_wait() {
    let server = script([status(429).header("retry-after", "7")]);
    let service = retry(exact().paced().max_retries(0), &server);
    for _ in 0..9 {
        service.clone().oneshot(get()).await.unwrap();
    }
    assert_eq!(server.gaps(), [0, 0, 0, 0, 50, 50, 100, 7000]);
}

#[tokio::test(start_paused = true)]
async fn a_later_answer_outranks_what_was_known_of_a_quota() {
    for later in [leaving(100), status(200)] {
        let server = script([leaving(1), later, status(200).after(secs(1))]);
        let mut service = retry(exact().paced(), &server);
        service.call(get()).await.unwrap();
        service.call(get()).await.unwrap();
        join_all((0..20).map(|_| service.call(get()))).await;
        assert_eq!(server.gaps(), [0; 21]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_was_overtaken_does_not_give_quota_back() {
    let server = script([leaving(9), leaving(8).after(secs(1)), leaving(0)]);
    let policy = exact().paced();
    let mut service = retry(policy.clone(), &server);
    service.call(get()).await.unwrap();
    join_all([service.call(get()), service.call(get())]).await;
    assert_eq!(wait_of_next(&policy).await, 9);
}

#[tokio::test(start_paused = true)]
async fn a_call_is_sent_at_once_if_those_ahead_would_take_its_time() {
    // One call fits in each window of 10 s, and a tenth of the deadline is kept for the attempt.
    for (deadline, seconds) in [(32, 0), (34, 30)] {
        let mut service = retry(held(exact()).await, &script([leaving(0)]));
        let start = Instant::now();
        tokio::spawn(service.call(get()));
        tokio::spawn(service.call(get()));
        sleep(ms(1)).await;
        let hurried = with(get(), Overrides::new().deadline(start + secs(deadline)));
        service.call(hurried).await.unwrap();
        assert_eq!(start.elapsed().as_secs(), seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_leaves_in_time_when_the_hold_grows_longer() {
    let longer = status(200).header("ratelimit", "\"all\";r=0;t=50").after(secs(1));
    let mut service = retry(exact().paced(), &script([longer, leaving(0), status(200)]));
    let start = Instant::now();
    tokio::spawn(service.call(get()));
    sleep(ms(1)).await;
    service.call(get()).await.unwrap();
    service.call(with(get(), Overrides::new().deadline(start + secs(20)))).await.unwrap();
    assert_eq!(start.elapsed().as_secs(), 18);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_returned_if_its_retry_could_not_leave_in_time() {
    let refusal = status(429).header("ratelimit", "\"all\";r=0;t=4");
    for (deadline, expected) in [(4200, (1, Some(StopReason::Deadline))), (20_000, (2, None))] {
        let policy = exact().paced().max_elapsed(ms(deadline));
        let server = script([refusal.clone(), status(200)]);
        assert_eq!(report(&retry(policy, &server).oneshot(get()).await.unwrap()), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_that_is_not_paced_passes_a_held_destination() {
    let config: RetryConfig =
        toml::from_str("routes = [{ path_prefix = '/health', paced = false }]").unwrap();
    let service = retry(held(exact().configure(&config)).await, &statuses([200]));
    let start = Instant::now();
    service.oneshot(to("http://server/health", "GET", String::new())).await.unwrap();
    assert_eq!(start.elapsed(), ms(0));
}

#[tokio::test(start_paused = true)]
async fn a_destination_past_the_limit_is_paced_once_others_are_forgotten() {
    for (pause, seconds) in [(25, 0), (35, 10)] {
        let policy = exact().paced();
        let service = retry(policy.clone(), &script([leaving(100)]));
        for host in 0..1024 {
            let request = to(&format!("http://host-{host}/"), "GET", String::new());
            service.clone().oneshot(request).await.unwrap();
        }
        sleep(secs(pause)).await;
        assert_eq!(wait_of_next(&held(policy).await).await, seconds);
    }
}
