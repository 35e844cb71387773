//! The cases that the `overhead` benchmark times and the `memory` benchmark weighs.

mod failures;
mod features;
mod floor;
mod frameworks;
pub mod peers;
pub mod plain;
mod scale;

use std::{fmt::Debug, hint::black_box};

use tokio::runtime::{Builder, Runtime};
use tower::{Service, ServiceExt};

pub const BARE: &str = "bare";
pub const FLOOR: &str = "floor";
pub const OURS: &str = "tower-again";

/// Makes this many calls.
pub type Run = Box<dyn FnMut(u64)>;

pub struct Case {
    pub title: String,
    /// The most that tower-again should add, as a share of what the fastest peer adds.
    pub target: Option<f64>,
    pub contenders: Vec<(&'static str, Run)>,
}

impl Case {
    fn new(
        title: impl Into<String>,
        target: Option<f64>,
        contenders: Vec<(&'static str, Run)>,
    ) -> Self {
        Self { title: title.into(), target, contenders }
    }
}

pub fn all() -> Vec<Case> {
    let groups = [plain::cases, frameworks::cases, features::cases, scale::cases, failures::cases];
    groups.into_iter().flat_map(|cases| cases()).collect()
}

pub fn paused_runtime() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

fn repeat<T>(call: impl AsyncFnMut() -> T + 'static) -> Run {
    repeat_on(paused_runtime(), call)
}

fn repeat_on<T>(runtime: Runtime, mut call: impl AsyncFnMut() -> T + 'static) -> Run {
    Box::new(move |calls| {
        runtime.block_on(async {
            for _ in 0..calls {
                black_box(&call().await);
            }
        });
    })
}

fn calls<Req, S>(mut service: S, request: impl Fn() -> Req + 'static) -> Run
where
    S: Service<Req, Error: Debug> + 'static,
{
    repeat(async move || service.ready().await.unwrap().call(black_box(request())).await.unwrap())
}
