use std::sync::Arc;

use super::{Budget, Claim, Grant, Signal};

/// One call's dealings with a budget. Dropping it gives back whatever the call has not used.
pub(crate) struct Account {
    budget: Arc<dyn Budget>,
    destination: Box<str>,
    held: Grant,
}

impl Account {
    pub(crate) fn open(budget: &Arc<dyn Budget>, destination: Box<str>) -> Self {
        Self { budget: Arc::clone(budget), destination, held: Grant::Refuse }
    }

    pub(crate) fn record(&self, attempt: u32, signal: Signal) {
        self.budget.record(&self.destination, attempt, signal);
    }

    pub(crate) fn ask(&mut self, claim: Claim) -> Grant {
        self.release();
        self.held = self.budget.ask(&self.destination, claim);
        self.held
    }

    pub(crate) fn spend(&mut self) {
        self.held = Grant::Refuse;
    }

    fn release(&mut self) {
        match std::mem::replace(&mut self.held, Grant::Refuse) {
            Grant::Refuse => {}
            grant => self.budget.release(&self.destination, grant),
        }
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.release();
    }
}
