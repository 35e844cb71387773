use bytes::Bytes;
use http::{Response, response::Parts};
use http_body::Body;

use crate::http::{body::Replayable, message::HttpResponse};

/// A response that can be taken apart and put together again.
pub trait Inspectable: HttpResponse {
    type Output: HttpResponse;
    type Peekable: Replayable<Data = Bytes>;

    /// Hands the response on unread.
    fn pass(self) -> Self::Output;
    fn split(self) -> (Parts, Self::Peekable);
    fn join(parts: Parts, body: Self::Peekable) -> Self::Output;
}

impl<B: IntoPeekable> Inspectable for Response<B> {
    type Output = Response<B::Peekable>;
    type Peekable = B::Peekable;

    #[inline]
    fn pass(self) -> Self::Output {
        self.map(B::into_peekable)
    }

    fn split(self) -> (Parts, B::Peekable) {
        self.pass().into_parts()
    }

    fn join(parts: Parts, body: B::Peekable) -> Self::Output {
        Response::from_parts(parts, body)
    }
}

/// A response body in front of which the bytes that were read can be put back.
#[diagnostic::on_unimplemented(
    message = "tower-again cannot inspect a response body of type `{Self}`",
    note = "wrap it inside the retry layer: `.map_response(|response: Response<_>| response.map(ReplayBody::new))`",
    note = "for the body of hyper, axum, tonic or reqwest, turn on tower-again's feature of that name"
)]
pub trait IntoPeekable: Body {
    type Peekable: Replayable<Data = Bytes>;

    fn into_peekable(self) -> Self::Peekable;
}

#[diagnostic::do_not_recommend]
impl<B: Replayable<Data = Bytes>> IntoPeekable for B {
    type Peekable = B;

    #[inline]
    fn into_peekable(self) -> B {
        self
    }
}
