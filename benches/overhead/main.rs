//! `cargo bench --all-features --bench overhead [-- FILTER]`
//!
//! Times each case bare, through tower-again and through its peers. Then prints what each adds, as
//! in `docs/performance.md`.

mod cases;

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use cases::{BARE, Case, OURS};
use criterion::{Criterion, SamplingMode};

/// Taking turns spreads a noisy spell over all contenders. Each one's best median is kept.
const ROUNDS: usize = 3;

fn main() {
    let directory = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("overhead");
    // Only this run's figures may be compared.
    let _ = fs::remove_dir_all(&directory);
    let mut criterion = Criterion::default()
        .output_directory(&directory)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400))
        .sample_size(20)
        .nresamples(2000)
        .configure_from_args();
    let mut cases = cases::all();
    for case in &mut cases {
        let mut group = criterion.benchmark_group(&case.id);
        group.sampling_mode(SamplingMode::Flat);
        for round in 0..ROUNDS {
            for (name, run) in &mut case.contenders {
                group.bench_function(format!("{name}-{round}"), |bencher| {
                    bencher.iter_custom(|calls| {
                        let start = Instant::now();
                        run(calls);
                        start.elapsed()
                    });
                });
            }
        }
    }
    println!(
        "\n| Case | Bare | tower-again adds | Peers add | Ratio | Target | Ratio to the fastest peer |"
    );
    println!("|---|--:|--:|---|--:|--:|--:|");
    for row in cases.iter().filter_map(|case| row(case, &directory)) {
        println!("{row}");
    }
}

fn row(case: &Case, directory: &Path) -> Option<String> {
    let nanos = |name: &str| {
        (0..ROUNDS)
            .filter_map(|round| median(&directory.join(&case.id).join(format!("{name}-{round}"))))
            .reduce(f64::min)
    };
    // A case with no bare contender compares whole times.
    let bare = nanos(BARE);
    let added = |name| Some(nanos(name)? - bare.unwrap_or(0.0));
    let ours = added(OURS)?;
    let peers: Vec<(&str, f64)> = case
        .contenders
        .iter()
        .filter(|(name, _)| ![BARE, OURS].contains(name))
        .filter_map(|(name, _)| Some((*name, added(name)?)))
        .collect();
    let ratio =
        |peer: Option<f64>| peer.map_or(String::new(), |peer| format!("{:.2}", ours / peer));
    Some(format!(
        "| {} | {} | {} | {} | {} | {} | {} |",
        case.title,
        bare.map_or(String::new(), time),
        time(ours),
        peers
            .iter()
            .map(|(name, nanos)| format!("{name} {}", time(*nanos)))
            .collect::<Vec<_>>()
            .join(", "),
        ratio(peers.first().map(|peer| peer.1)),
        case.target.map_or(String::new(), |target| format!("≤ {target}")),
        ratio(peers.iter().map(|peer| peer.1).reduce(f64::min)),
    ))
}

fn median(benchmark: &Path) -> Option<f64> {
    let estimates: serde_json::Value =
        serde_json::from_slice(&fs::read(benchmark.join("new/estimates.json")).ok()?).ok()?;
    estimates["median"]["point_estimate"].as_f64()
}

fn time(nanos: f64) -> String {
    match nanos.abs() {
        ..1e4 => format!("{nanos:.0} ns"),
        ..1e6 => format!("{:.1} µs", nanos / 1e3),
        _ => format!("{:.1} ms", nanos / 1e6),
    }
}
