use bytes::Buf;
use http_body::Body;
use http_body_util::{
    Empty, Full,
    combinators::{BoxBody, UnsyncBoxBody},
};

use super::{reader::Reader, superseded::superseded_as};

/// A body type of which the layer can make another value with the same bytes.
///
/// When a method call fails to resolve, the compiler shows the trait's name and none of its notes.
#[diagnostic::on_unimplemented(
    message = "tower-again cannot send a request body of type `{Self}` again",
    note = "wrap it: `request.map(tower_again::http::ReplayBody::new)`",
    note = "for the body of axum, tonic or reqwest, turn on tower-again's feature of that name"
)]
pub trait WrapInReplayBodyOrEnableItsFeature:
    Body<Data: Clone> + Default + Unpin + 'static
{
    fn storage(&self) -> Storage<Self>;
}

pub(crate) use WrapInReplayBodyOrEnableItsFeature as Replayable;

#[derive(Debug)]
pub enum Storage<B: Body> {
    /// The bytes are all there, and this copies the body.
    Memory(fn(&mut B) -> B),
    /// The bytes have to be recorded, and this gives their reader the body's type.
    Stream(fn(Reader<B>) -> B),
}

impl<B: Body + Default> Storage<B> {
    /// For a type that does not show what it holds. Only an empty one needs no recording.
    #[inline]
    pub(crate) fn opaque(body: &B, wrap: fn(Reader<B>) -> B) -> Self {
        if body.is_end_stream() { Self::Memory(|_| B::default()) } else { Self::Stream(wrap) }
    }
}

impl<B: Body + Clone> Storage<B> {
    const CLONED: Self = Self::Memory(|body| body.clone());
}

impl<D: Buf + Clone + Unpin + 'static> Replayable for Full<D> {
    #[inline]
    fn storage(&self) -> Storage<Self> {
        Storage::CLONED
    }
}

impl<D: Buf + Clone + 'static> Replayable for Empty<D> {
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
}

impl<D: Buf + Clone + Send + 'static, E: Send + 'static> Replayable for UnsyncBoxBody<D, E> {
    #[inline]
    fn storage(&self) -> Storage<Self> {
        Storage::opaque(self, |reader| Self::new(reader.cut_off_with(superseded_as::<E>)))
    }
}
