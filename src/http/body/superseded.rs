//! The error that ends an attempt's request body once a retry has taken it over.

use std::{any::Any, io};

use tower::BoxError;

pub(crate) fn superseded() -> io::Error {
    io::Error::other("a retry has taken over this request body")
}

/// That error as an `E`, if one can be made.
pub(crate) fn superseded_as<E: 'static>() -> Option<E> {
    fn fill<T: 'static>(slot: &mut dyn Any, make: fn() -> Option<T>) {
        if let Some(slot) = slot.downcast_mut() {
            *slot = make();
        }
    }
    let mut error = None;
    fill::<BoxError>(&mut error, || Some(superseded().into()));
    fill::<io::Error>(&mut error, || Some(superseded()));
    #[cfg(feature = "hyper")]
    fill(&mut error, hyper_error);
    error
}

/// `hyper::Error` has no constructor, but asking for an upgrade that was never offered gives one.
#[cfg(feature = "hyper")]
fn hyper_error() -> Option<hyper::Error> {
    use std::task::{Context, Poll, Waker};
    let upgrade = std::pin::pin!(hyper::upgrade::on(http::Request::new(())));
    let Poll::Ready(refused) = upgrade.poll(&mut Context::from_waker(Waker::noop())) else {
        return None;
    };
    refused.err()
}
