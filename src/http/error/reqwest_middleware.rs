use reqwest_middleware::Error;

use super::fault::{Finding, Link};

transport_errors!(Error);

pub(super) fn read(link: &Link) -> Option<Finding> {
    // An inner middleware may fail in a request of its own, after ours was processed.
    matches!(link.downcast_ref()?, Error::Middleware(_)).then_some(Finding::Unproven)
}

/// Both variants are transparent: their `source` skips the error that they hold.
pub(super) fn inside(link: &Link) -> Option<&Link> {
    Some(match link.downcast_ref()? {
        Error::Reqwest(error) => error,
        Error::Middleware(error) => error.as_ref(),
    })
}
