//! The bodies of std and http-body-util, and the wrapper for every other.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame, SizeHint};
use http_body_util::{
    Empty, Full,
    combinators::{BoxBody, UnsyncBoxBody},
};
use tower::BoxError;

use super::error::superseded_as;
use crate::{
    protocol::http::inspect::peekable_as_it_is,
    replay::{
        body::{Replayable, Storage},
        record::reader::Reader,
    },
};

peekable_as_it_is!(
    [] Full<Bytes>,
    [] Empty<Bytes>,
    [] String,
    [E: Send + 'static] BoxBody<Bytes, E>,
    [E: Send + 'static] UnsyncBoxBody<Bytes, E>,
    [B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin + 'static] ReplayBody<B>,
);

impl<B: Body + Clone> Storage<B> {
    const CLONED: Self = Self::Memory(|body| body.clone());
}

impl<D: Buf + Clone + Send + Unpin + 'static> Replayable for Full<D> {
    #[inline]
    fn storage(&self) -> Storage<Self> {
        Storage::CLONED
    }
}

impl<D: Buf + Clone + Send + 'static> Replayable for Empty<D> {
    #[inline]
    fn storage(&self) -> Storage<Self> {
        Storage::CLONED
    }
}

impl Replayable for String {
    #[inline]
    fn storage(&self) -> Storage<Self> {
        Storage::CLONED
    }
}

impl<D: Buf + Clone + Send + 'static, E: Send + 'static> Replayable for BoxBody<D, E> {
    #[inline]
    fn storage(&self) -> Storage<Self> {
        Storage::opaque(self, |reader| Self::new(reader.cut_off_with(superseded_as::<E>)))
    }

    fn can_be_cut_off() -> bool {
        superseded_as::<E>().is_some()
    }
}

impl<D: Buf + Clone + Send + 'static, E: Send + 'static> Replayable for UnsyncBoxBody<D, E> {
    #[inline]
    fn storage(&self) -> Storage<Self> {
        Storage::opaque(self, |reader| Self::new(reader.cut_off_with(superseded_as::<E>)))
    }

    fn can_be_cut_off() -> bool {
        superseded_as::<E>().is_some()
    }
}

/// Lets the layer replay a body of any type, such as `hyper::body::Incoming`.
///
/// Write `request.map(ReplayBody::new)`. Put a body that is not `Unpin` in `Box::pin` first.
/// `Full`, `Empty`, `String`, the boxed bodies and those of axum, tonic and reqwest need no wrapper.
pub struct ReplayBody<B: Body<Data: Clone + Send, Error: Into<BoxError>> + Unpin + 'static>(
    Wrapped<B, Reader<Self, BoxError>>,
);

impl<B: Body<Data: Clone + Send, Error: Into<BoxError>> + Unpin + 'static> ReplayBody<B> {
    /// Wraps `body` without reading it or allocating.
    pub fn new(body: B) -> Self {
        Self(Wrapped::Source(body))
    }
}

wrapper!(
    [B: Body<Data: Clone + Send, Error: Into<BoxError>> + Unpin + 'static] ReplayBody[B],
    B::Data,
    BoxError
);

/// What a wrapper holds: a body of a type that the layer cannot make, or a reader of its record.
pub(super) enum Wrapped<B, R> {
    Empty,
    Source(B),
    Replay(R),
}

/// Makes a struct around a [`Wrapped`] a body that can be replayed, with this data and error type.
macro_rules! wrapper {
    ([$($bounds:tt)*] $name:ident[$($source:ty)?], $data:ty, $error:ty) => {
        impl<$($bounds)*> Body for $name<$($source)?> {
            type Data = $data;
            type Error = $error;

            fn poll_frame(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
            ) -> Poll<Option<Result<Frame<$data>, $error>>> {
                match &mut self.get_mut().0 {
                    Wrapped::Empty => Poll::Ready(None),
                    Wrapped::Source(body) => Pin::new(body).poll_frame(cx).map_err(Into::into),
                    Wrapped::Replay(reader) => Pin::new(reader).poll_frame(cx),
                }
            }

            fn is_end_stream(&self) -> bool {
                match &self.0 {
                    Wrapped::Empty => true,
                    Wrapped::Source(body) => body.is_end_stream(),
                    Wrapped::Replay(reader) => reader.is_end_stream(),
                }
            }

            fn size_hint(&self) -> SizeHint {
                match &self.0 {
                    Wrapped::Empty => SizeHint::with_exact(0),
                    Wrapped::Source(body) => body.size_hint(),
                    Wrapped::Replay(reader) => reader.size_hint(),
                }
            }
        }

        impl<$($bounds)*> Replayable for $name<$($source)?> {
            #[inline]
            fn storage(&self) -> Storage<Self> {
                Storage::opaque(self, |reader| {
                    Self(Wrapped::Replay(reader.cut_off_with(superseded_as::<$error>)))
                })
            }
        }

        impl<$($bounds)*> Default for $name<$($source)?> {
            fn default() -> Self {
                Self(Wrapped::Empty)
            }
        }

        impl<$($bounds)*> fmt::Debug for $name<$($source)?> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}

pub(super) use wrapper;

/// Teaches the layer a body type that can copy itself, for an inner service that takes no other.
///
/// Wrap each body on the way in, and unwrap it with [`into_inner`](Self::into_inner) inside the
/// layer. The [manual](crate::manual::stacks#kube-rs) does that for kube-rs. The type has to be
/// `From<Bytes>`, so that an empty one can be made.
pub struct CopyBody<B> {
    body: B,
    copy: fn(&B) -> Option<B>,
}

impl<B> CopyBody<B> {
    /// `copy` gives another body with the same bytes. If it gives none, the request is sent once.
    /// For one body it has to give the same answer each time.
    pub fn new(body: B, copy: fn(&B) -> Option<B>) -> Self {
        Self { body, copy }
    }

    /// The body, or one attempt's copy of it.
    pub fn into_inner(self) -> B {
        self.body
    }
}

impl<B: From<Bytes>> Default for CopyBody<B> {
    fn default() -> Self {
        Self::new(Bytes::new().into(), |_| None)
    }
}

impl<B: Body + Unpin> Body for CopyBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<B: Body<Data: Clone + Send> + From<Bytes> + Unpin + 'static> Replayable for CopyBody<B> {
    fn storage(&self) -> Storage<Self> {
        match (self.copy)(&self.body) {
            Some(_) => Storage::Memory(|own| {
                let body = (own.copy)(&own.body).expect("a body that was copied once can be again");
                Self::new(body, own.copy)
            }),
            None => Storage::Single,
        }
    }
}

impl<B> fmt::Debug for CopyBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CopyBody").finish_non_exhaustive()
    }
}
