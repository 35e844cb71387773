//! Holds the standard budget to the targets of `cargo bench --bench faults`, on one seed.

#![expect(dead_code, reason = "only the benchmark runs the other policies and scenarios")]

#[path = "../benches/faults/clients.rs"]
mod clients;
#[path = "../benches/faults/scenarios.rs"]
mod scenarios;
#[path = "../benches/faults/world.rs"]
mod world;

#[test]
fn the_standard_budget_meets_every_target() {
    std::thread::scope(|scope| {
        for scenario in scenarios::tuned() {
            let Some(target) = scenario.target else { continue };
            scope.spawn(move || {
                let score = scenario.measure(clients::Contender::TowerAgain, 0..1);
                assert!(score <= target, "{}: {score} is above {target}", scenario.name);
            });
        }
    });
}
