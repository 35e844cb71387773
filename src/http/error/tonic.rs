use super::{
    fault::{Finding, Link},
    hyper::read_connect,
};
use crate::Cause;

transport_errors!(tonic::transport::Error, tonic::Status);

pub(super) fn read(link: &Link) -> Option<Finding> {
    if link.is::<tonic::ConnectError>() {
        Some(read_connect(link))
    } else if link.is::<tonic::TimeoutExpired>() {
        Some(Finding::Transient(Cause::Timeout))
    } else {
        // A channel never fails with a `Status`, so this one may come from some other call.
        link.is::<tonic::Status>().then_some(Finding::Unproven)
    }
}
