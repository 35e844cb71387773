//! A call that waits for the budget as its deadline nears.

use std::sync::Arc;

use tonic::Code;
use tower_again::budget::{Budget, Claim, Grant, Signal};

use crate::{
    grpc::{code, idempotent, timed},
    support::*,
};

/// Gives this answer to every claim, except that it grants a last chance.
struct UntilLastChance(Grant);

impl Budget for UntilLastChance {
    fn record(&self, _: &str, _: u32, _: Signal) {}

    fn ask(&self, _: &str, claim: Claim) -> Grant {
        if claim.last_chance { Grant::Retry } else { self.0 }
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_next_backoff_would_pass_its_deadline_has_its_last_chance() {
    let server = statuses([503, 200]);
    let policy = exact().budget(Arc::new(UntilLastChance(Grant::Park))).max_elapsed(ms(350));
    retry(policy, &server).oneshot(get()).await.unwrap();
    assert_eq!(server.gaps(), [300]);
}

#[tokio::test(start_paused = true)]
async fn a_grpc_call_waits_only_while_its_last_attempt_could_still_end_in_time() {
    // Attempts take 100 ms, and the first two backoffs end at 200 and 400 ms.
    for (timeout, gaps, status) in
        [("305m", &[][..], "14"), ("450m", &[200], "0"), ("550m", &[400], "0")]
    {
        let server = script([Code::Unavailable, Code::Ok].map(|reply| code(reply).after(ms(100))));
        let policy = idempotent().budget(Arc::new(UntilLastChance(Grant::Wait)));
        let response = retry(policy, &server).oneshot(timed("/s/m", timeout)).await.unwrap();
        assert_eq!(server.gaps(), gaps);
        assert_eq!(response.headers()["grpc-status"], status);
    }
}
