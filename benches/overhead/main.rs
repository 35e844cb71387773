//! `cargo bench --all-features --bench overhead [-- FILTER]`
//!
//! Times each case bare, through tower-again and through its peers. The contenders take short turns,
//! so that a noisy spell falls on all of them, and each round gives one ratio.

mod cases;

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use cases::{BARE, Case, FLOOR, OURS, Run};

const TURN: Duration = Duration::from_millis(4);
/// A case gets as many rounds as start within this time.
const TIME: Duration = Duration::from_secs(2);
const MOST_ROUNDS: usize = 200;

fn main() {
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    println!(
        "| Case | Bare | Floor | tower-again adds | Fastest peer adds | Ratio (quartiles) | Target |"
    );
    println!("|---|--:|--:|--:|---|--:|--:|");
    for mut case in cases::all() {
        if filter
            .as_ref()
            .is_none_or(|filter| filter.split('|').any(|part| case.title.contains(part)))
        {
            let times = measure(&mut case);
            println!("{}", row(&case, &times));
        }
    }
}

/// For each contender, the nanoseconds that a call took in each round.
fn measure(case: &mut Case) -> Vec<Vec<f64>> {
    let calls: Vec<u64> = case.contenders.iter_mut().map(|(_, run)| calls_in_a_turn(run)).collect();
    let (start, mut times) = (Instant::now(), vec![Vec::new(); calls.len()]);
    for round in (0..MOST_ROUNDS).take_while(|_| start.elapsed() < TIME) {
        for index in (0..calls.len()).map(|place| (place + round) % calls.len()) {
            let run = &mut case.contenders[index].1;
            let took = deeper(round, &mut || time(run, calls[index]));
            times[index].push(took.as_secs_f64() * 1e9 / calls[index] as f64);
        }
    }
    times
}

/// A value that straddles two pages of the stack is slow to move, so each round runs at its own depth.
#[inline(never)]
fn deeper(frames: usize, work: &mut dyn FnMut() -> Duration) -> Duration {
    let padding = black_box([0_u8; 128]);
    let took = if frames == 0 { work() } else { deeper(frames - 1, work) };
    black_box(&padding);
    took
}

fn calls_in_a_turn(run: &mut Run) -> u64 {
    // The first call also warms the contender up.
    if time(run, 1) >= TIME / 10 {
        return 1;
    }
    (0..).map(|power| 1 << power).find(|calls| time(run, *calls) >= TURN).unwrap_or(1)
}

fn time(run: &mut Run, calls: u64) -> Duration {
    let start = Instant::now();
    run(calls);
    start.elapsed()
}

fn row(case: &Case, times: &[Vec<f64>]) -> String {
    let named = || case.contenders.iter().map(|(name, _)| *name).zip(times);
    let of = |wanted| named().find(|(name, _)| *name == wanted).map(|(_, times)| times);
    // A case with no bare contender compares whole times.
    let added = |times: &Vec<f64>| -> Vec<f64> {
        let bare = |round: usize| of(BARE).map_or(0.0, |bare| bare[round]);
        times.iter().enumerate().map(|(round, time)| time - bare(round)).collect()
    };
    let ours = of(OURS).map(added).unwrap_or_default();
    let peers = named().filter(|(name, _)| ![BARE, FLOOR, OURS].contains(name));
    let fastest = peers
        .map(|(name, times)| (name, added(times)))
        .min_by(|a, b| median(&a.1).total_cmp(&median(&b.1)));
    let (peer, ratio) = fastest.map_or_else(Default::default, |(name, theirs)| {
        let ratios: Vec<f64> =
            ours.iter().zip(&theirs).map(|(ours, theirs)| ours / theirs).collect();
        let [low, middle, high] = quartiles(&ratios);
        let bold = if case.target.is_some_and(|target| middle > target) { "**" } else { "" };
        let ratio = format!("{bold}{middle:.2}{bold} ({low:.2} to {high:.2})");
        (format!("{name} {}", show(median(&theirs))), ratio)
    });
    let bare = of(BARE).map(|bare| show(median(bare))).unwrap_or_default();
    let floor = of(FLOOR).map(|floor| show(median(&added(floor)))).unwrap_or_default();
    let target = case.target.map(|target| target.to_string()).unwrap_or_default();
    format!(
        "| {} | {bare} | {floor} | {} | {peer} | {ratio} | {target} |",
        case.title,
        show(median(&ours))
    )
}

fn quartiles(values: &[f64]) -> [f64; 3] {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| sorted[sorted.len() * quarter / 4])
}

fn median(values: &[f64]) -> f64 {
    quartiles(values)[1]
}

fn show(nanos: f64) -> String {
    match nanos.abs() {
        ..1e4 => format!("{nanos:.0} ns"),
        ..1e6 => format!("{:.1} µs", nanos / 1e3),
        _ => format!("{:.1} ms", nanos / 1e6),
    }
}
