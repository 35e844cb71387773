//! How the standard budget tells a server that sheds its retries from one that only fails.

use std::sync::Arc;

use tokio::time::{Instant, sleep};
use tower_again::budget::{Budget, Claim, Grant, Signal, StandardBudget};

use crate::support::*;

/// A budget whose bucket is so deep in debt that no sample's successes fill it.
fn indebted() -> StandardBudget {
    let budget = StandardBudget::new();
    run_into_debt(&budget);
    budget
}

fn run_into_debt(budget: &StandardBudget) {
    for _ in 0..10 {
        budget.record("server", 2, Signal::Timeout);
    }
}

/// Ends 50 first attempts, of which this many fail.
fn sample(budget: &StandardBudget, failures: u32) {
    for attempt in 0..50 {
        run_into_debt(budget);
        if attempt < failures {
            let grant = budget.ask("server", Claim::new(1));
            budget.release("server", grant);
        } else {
            budget.record("server", 1, Signal::Success);
        }
    }
}

fn on_trial() -> StandardBudget {
    let budget = indebted();
    for _ in 0..3 {
        assert!(!budget.holds_back("server"));
        sample(&budget, 30);
    }
    assert!(budget.holds_back("server"));
    budget
}

/// An error may always wait for the budget, unless the server has been found to shed.
fn is_found_to_shed(budget: &StandardBudget) -> bool {
    budget.ask("server", Claim::new(2)) == Grant::Refuse
}

#[tokio::test(start_paused = true)]
async fn a_few_failures_an_outage_or_light_traffic_hold_nothing_back() {
    for (failures, pause) in [(19, 0), (46, 0), (30, 300)] {
        let budget = indebted();
        for _ in 0..5 {
            sleep(ms(pause)).await;
            sample(&budget, failures);
            assert!(!budget.holds_back("server"), "{failures} in {pause} ms");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_sheds_only_if_a_short_pause_halves_its_failures() {
    for (failures, pause, sheds) in [(14, 0, true), (15, 0, false), (30, 0, false), (0, 300, false)]
    {
        let budget = on_trial();
        sleep(ms(pause)).await;
        sample(&budget, failures);
        assert!(!budget.holds_back("server"));
        assert_eq!(is_found_to_shed(&budget), sheds, "{failures} in {pause} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn the_finding_ends_after_20_s_or_when_the_failures_return_without_retries() {
    for (failures, pause, sheds) in [(29, 0, true), (30, 0, false), (0, 19, true), (0, 21, false)] {
        let budget = on_trial();
        sample(&budget, 5);
        sample(&budget, failures);
        sleep(secs(pause)).await;
        assert_eq!(is_found_to_shed(&budget), sheds, "{failures} and {pause} s");
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_trial_that_finds_nothing_the_next_is_2_s_away() {
    let budget = on_trial();
    sample(&budget, 30);
    let start = Instant::now();
    for _ in 0..100 {
        sleep(ms(100)).await;
        sample(&budget, 30);
        if budget.holds_back("server") {
            break;
        }
    }
    assert_eq!(start.elapsed(), secs(2));
}

#[tokio::test(start_paused = true)]
async fn a_retry_is_held_back_for_at_most_half_a_second_and_never_past_the_deadline() {
    struct Holding;
    impl Budget for Holding {
        fn record(&self, _: &str, _: u32, _: Signal) {}

        fn ask(&self, _: &str, _: Claim) -> Grant {
            Grant::Retry
        }

        fn holds_back(&self, _: &str) -> bool {
            true
        }
    }
    for (deadline, gap) in [(5000, 600), (250, 250)] {
        let server = statuses([503, 200]);
        let policy = exact().budget(Arc::new(Holding)).max_elapsed(ms(deadline));
        retry(policy, &server).oneshot(get()).await.unwrap();
        assert_eq!(server.gaps(), [gap]);
    }
}
