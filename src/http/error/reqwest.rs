use super::fault::{Finding, Link};
use crate::Cause;

transport_errors!(reqwest::Error);

pub(super) fn read(link: &Link) -> Option<Finding> {
    let error = link.downcast_ref::<reqwest::Error>()?;
    if !error.is_request() {
        return Some(Finding::Permanent);
    }
    // reqwest's timeouts have a private type, so they cannot be found further down.
    let timeout = || if error.is_connect() { Cause::Connect } else { Cause::Timeout };
    Some(Finding::MaybeRedirected(error.is_timeout().then(timeout)))
}
