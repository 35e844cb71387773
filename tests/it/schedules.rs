use std::{collections::HashSet, future::ready, time::Duration};

use futures_util::future::join_all;
use tower_again::{
    Action, RetryPolicy, When,
    backoff::*,
    jitter::{self, Jitter, Wait},
};

use crate::support::*;

type Failing = RetryPolicy<When<fn(&Result<(), ()>) -> bool>>;

fn failing() -> Failing {
    Failing::when(Result::is_err).without_budget()
}

/// The waits of `calls` concurrent calls, each through its own clone, that always fail.
async fn waits(policy: Failing, calls: usize) -> Vec<(u32, Duration)> {
    let (policy, events) = watched(policy);
    join_all((0..calls).map(|_| async { policy.clone().run(|| ready(Err(()))).await })).await;
    events
        .take()
        .into_iter()
        .filter_map(
            |(attempt, _, action)| {
                if let Action::Retry(wait) = action { Some((attempt, wait)) } else { None }
            },
        )
        .collect()
}

async fn millis(policy: Failing) -> Vec<u128> {
    waits(policy, 1).await.iter().map(|(_, wait)| wait.as_millis()).collect()
}

fn first_six(schedule: impl Backoff) -> [Duration; 6] {
    [1, 2, 3, 4, 5, 6].map(|retry| schedule.wait(retry))
}

#[test]
fn each_schedule_gives_its_sequence() {
    assert_eq!(first_six(NoBackoff), [ms(0); 6]);
    assert_eq!(first_six(Constant::new(ms(7))), [ms(7); 6]);
    assert_eq!(first_six(Linear::new(ms(10), ms(5))), [10, 15, 20, 25, 30, 35].map(ms));
    assert_eq!(first_six(Fibonacci::new(ms(10), ms(30))), [10, 30, 40, 70, 110, 180].map(ms));
    assert_eq!(first_six(Quadratic::new(ms(10))), [10, 40, 90, 160, 250, 360].map(ms));
    assert_eq!(first_six(Polynomial::new(ms(1), 3)), [1, 8, 27, 64, 125, 216].map(ms));
    assert_eq!(first_six(Exponential::new(ms(50))), [50, 100, 200, 400, 800, 1600].map(ms));
    assert_eq!(first_six(Exponential::new(ms(1)).factor(3.0)), [1, 3, 9, 27, 81, 243].map(ms));
}

#[test]
fn schedules_saturate() {
    let max = Duration::MAX;
    for retry in [1, 33, 64, 100, u32::MAX] {
        let huge: [&dyn Backoff; 5] = [
            &Linear::new(max, max),
            &Fibonacci::new(max, max),
            &Quadratic::new(max),
            &Polynomial::new(max, u32::MAX),
            &Exponential::new(max),
        ];
        assert_eq!(huge.map(|schedule| schedule.wait(retry)), [max; 5]);
        assert_eq!(Exponential::new(ms(0)).wait(retry), ms(0));
        assert_eq!(Fibonacci::new(ms(0), ms(0)).wait(retry), ms(0));
    }
    assert_eq!(Fibonacci::new(Duration::from_nanos(1), ms(0)).wait(u32::MAX), max);
    assert_eq!(Exponential::new(ms(100)).wait(u32::MAX), max);
    assert_eq!(Exponential::new(secs(1)).wait(33), secs(1 << 32));
}

#[tokio::test(start_paused = true)]
async fn fibonacci_stops_at_the_cap() {
    let policy =
        failing().backoff(Fibonacci::new(secs(1), secs(1))).max_delay(secs(4)).max_retries(6);
    assert_eq!(
        millis(policy.clone().jitter(jitter::NoJitter)).await,
        [1000, 1000, 2000, 3000, 4000, 4000]
    );
    assert!(waits(policy, 100).await.iter().all(|(_, wait)| *wait <= secs(4)));
}

#[tokio::test(start_paused = true)]
async fn each_jitter_spans_its_range() {
    async fn range(jitter: impl Jitter + Copy) -> [Vec<u128>; 2] {
        let policy = |random: f64| failing().jitter(jitter).random_source(move || random);
        [millis(policy(0.0)).await, millis(policy(1.0)).await]
    }
    assert_eq!(range(jitter::NoJitter).await, [[100, 200, 400], [100, 200, 400]]);
    assert_eq!(range(jitter::Full).await, [[0, 0, 0], [100, 200, 400]]);
    assert_eq!(range(jitter::Equal).await, [[50, 100, 200], [100, 200, 400]]);
    assert_eq!(range(jitter::Decorrelated).await, [[100, 100, 100], [300, 900, 2700]]);
    assert_eq!(range(jitter::Proportional::new(0.2)).await, [[80, 160, 320], [120, 240, 480]]);
    assert_eq!(millis(failing().random_source(|| 0.0)).await, [50, 100, 200]);
    assert_eq!(millis(failing().random_source(|| 1.0)).await, [150, 300, 600]);
}

#[tokio::test(start_paused = true)]
async fn waits_stay_spread_at_the_cap() {
    for base in [secs(1), Duration::MAX] {
        let policy =
            failing().backoff(Exponential::new(base)).max_delay(secs(1)).max_retries(40).seed(1);
        let jittered = [
            policy.clone(),
            policy.clone().jitter(jitter::Full),
            policy.clone().jitter(jitter::Equal),
            policy.jitter(jitter::Decorrelated),
        ];
        for policy in jittered {
            let waits: Vec<Duration> =
                waits(policy, 10).await.into_iter().map(|(_, wait)| wait).collect();
            assert!(waits.iter().all(|wait| *wait <= secs(1)));
            assert!(waits.iter().filter(|wait| **wait > ms(990)).count() < 20);
        }
    }
    let highest = failing().backoff(Constant::new(secs(9))).max_delay(secs(3)).max_retries(1);
    assert_eq!(millis(highest.clone().random_source(|| 0.5)).await, [2000]);
    assert_eq!(millis(highest.jitter(jitter::Decorrelated).random_source(|| 0.0)).await, [1500]);
}

#[tokio::test(start_paused = true)]
async fn concurrent_calls_through_clones_draw_different_waits() {
    for policy in [failing(), failing().seed(7)] {
        let distinct: HashSet<_> = waits(policy.max_retries(1), 1000).await.into_iter().collect();
        assert!(distinct.len() > 990);
    }
}

#[tokio::test(start_paused = true)]
async fn a_seed_makes_a_run_repeatable() {
    assert_eq!(waits(failing().seed(1), 1).await, waits(failing().seed(1), 1).await);
    assert_ne!(waits(failing().seed(1), 1).await, waits(failing().seed(2), 1).await);
}

#[tokio::test(start_paused = true)]
async fn closures_serve_as_schedule_and_jitter_and_cannot_pass_the_cap() {
    let policy = failing()
        .backoff(|retry: u32| secs(retry.into()))
        .jitter(|wait: Wait, _| wait.scheduled * 4);
    assert_eq!(millis(policy).await, [4000, 8000, 10_000]);
    assert_eq!(millis(failing().random_source(|| f64::NAN)).await, [50, 100, 200]);
    assert_eq!(millis(failing().random_source(|| 9.0)).await, [150, 300, 600]);
}

#[test]
fn nonsense_in_code_panics_with_the_name_of_the_setting() {
    for bad in [f64::NAN, -0.1, f64::INFINITY] {
        assert!(
            panic_message(|| _ = jitter::Proportional::new(bad))
                .starts_with("invalid ratio: must be from 0 to 1")
        );
        assert!(
            panic_message(|| _ = Exponential::new(ms(1)).factor(bad)).starts_with("invalid factor")
        );
        assert!(
            panic_message(|| _ = tower_again::budget::Throttle::new(10.0, bad))
                .starts_with("invalid token_ratio")
        );
    }
    assert!(
        panic_message(|| _ = Exponential::new(ms(1)).factor(0.0)).starts_with("invalid factor")
    );
    assert_eq!(
        panic_message(|| _ = exact().retry_on([5030])),
        "invalid retry_on: must be from 100 to 999, not 5030"
    );
    for name in ["", "shop.Orders/", "a/b/c", "shop.Orders/*"] {
        assert!(
            panic_message(|| _ = RetryPolicy::grpc().idempotent_methods([name]))
                .starts_with("invalid idempotent_methods")
        );
    }
}
