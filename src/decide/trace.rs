use super::event::{Action, Event};

pub(super) fn emit(event: &Event<'_>) {
    let Event { attempt, cause, action, host } = *event;
    match action {
        Action::Retry(wait) => {
            let wait_ms = wait.as_secs_f64() * 1e3;
            tracing::info!(target: "tower_again", attempt, %cause, wait_ms, host, "retrying");
        }
        Action::GiveUp(reason) => {
            tracing::warn!(target: "tower_again", attempt, %cause, %reason, host, "giving up");
        }
    }
}
