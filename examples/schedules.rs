//! `cargo run --example schedules [-- DIRECTORY]`
//!
//! Prints the seven schedules. Draws them, and the spread of each kind of jitter, as
//! `schedules.svg` and `jitter.svg` in DIRECTORY, or else in the temporary directory.

use std::{
    error::Error,
    path::{Path, PathBuf},
    time::Duration,
};

use plotters::prelude::*;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tower_again::{
    backoff::{self, Backoff},
    jitter::{self, Jitter, Wait},
};

const BASE: Duration = Duration::from_millis(100);
const RETRIES: u32 = 8;
/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLORS: [RGBColor; 7] = [
    RGBColor(0, 0, 0),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
];

fn main() -> Result<(), Box<dyn Error>> {
    let schedules: [(&str, &dyn Backoff); 7] = [
        ("none", &backoff::NoBackoff),
        ("constant", &backoff::Constant::new(BASE)),
        ("linear", &backoff::Linear::new(BASE, BASE)),
        ("Fibonacci", &backoff::Fibonacci::new(BASE, BASE)),
        ("quadratic", &backoff::Quadratic::new(BASE)),
        ("polynomial, degree 3", &backoff::Polynomial::new(BASE, 3)),
        ("exponential", &backoff::Exponential::new(BASE)),
    ];
    println!(
        "{:22}{}",
        "ms before retry",
        (1..=RETRIES).map(|retry| format!("{retry:7}")).collect::<String>()
    );
    for (name, schedule) in schedules {
        println!(
            "{name:22}{}",
            (1..=RETRIES)
                .map(|retry| format!("{:7}", schedule.wait(retry).as_millis()))
                .collect::<String>()
        );
    }
    let directory = std::env::args_os().nth(1).map_or_else(std::env::temp_dir, PathBuf::from);
    draw_schedules(&schedules, &directory.join("schedules.svg"))?;
    draw_jitter(&directory.join("jitter.svg"))?;
    println!("\ndrew schedules.svg and jitter.svg in {}", directory.display());
    Ok(())
}

fn draw_schedules(schedules: &[(&str, &dyn Backoff)], path: &Path) -> Result<(), Box<dyn Error>> {
    const MAX_DELAY: Duration = Duration::from_secs(10);
    let canvas = SVGBackend::new(path, (720, 420)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption("Schedules from 100 ms, with max_delay 10 s", ("sans-serif", 20))
        .margin(14)
        .x_label_area_size(36)
        .y_label_area_size(46)
        .build_cartesian_2d(1..RETRIES, -0.3..10.3)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .x_desc("retry")
        .y_desc("wait, seconds")
        .draw()?;
    for (&(name, schedule), color) in schedules.iter().zip(COLORS) {
        let points =
            (1..=RETRIES).map(|retry| (retry, schedule.wait(retry).min(MAX_DELAY).as_secs_f64()));
        let style = color.stroke_width(2);
        chart
            .draw_series(LineSeries::new(points, style))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .background_style(WHITE)
        .draw()?;
    Ok(canvas.present()?)
}

fn draw_jitter(path: &Path) -> Result<(), Box<dyn Error>> {
    const MAX_DELAY: Duration = Duration::from_secs(2);
    let kinds: [(&str, &dyn Jitter); 5] = [
        ("none", &jitter::NoJitter),
        ("full", &jitter::Full),
        ("equal", &jitter::Equal),
        ("decorrelated", &jitter::Decorrelated),
        ("proportional ± 50%", &jitter::Proportional::default()),
    ];
    let schedule = backoff::Exponential::new(BASE);
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    let canvas = SVGBackend::new(path, (1000, 320)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let panels = canvas
        .titled("30 calls, exponential from 100 ms, with max_delay 2 s", ("sans-serif", 20))?
        .split_evenly((1, kinds.len()));
    for (panel, (name, jitter)) in panels.iter().zip(kinds) {
        let mut chart = ChartBuilder::on(panel)
            .caption(name, ("sans-serif", 16))
            .margin(8)
            .x_label_area_size(34)
            .y_label_area_size(40)
            .build_cartesian_2d(0..RETRIES, 0.0..2.05)?;
        chart
            .configure_mesh()
            .disable_mesh()
            .y_labels(5)
            .x_desc("retry")
            .y_desc("wait, seconds")
            .draw()?;
        for _ in 0..30 {
            let waits = (1..RETRIES).scan(BASE, |previous, retry| {
                let wait = Wait {
                    scheduled: schedule.wait(retry).min(MAX_DELAY),
                    first: BASE,
                    previous: *previous,
                    max_delay: MAX_DELAY,
                };
                *previous = jitter.apply(wait, random.random());
                Some(Circle::new((retry, previous.as_secs_f64()), 3, COLORS[6].mix(0.3).filled()))
            });
            chart.draw_series(waits)?;
        }
    }
    Ok(canvas.present()?)
}
