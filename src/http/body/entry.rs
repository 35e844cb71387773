use std::any::Any;

use bytes::{Buf, Bytes};
use http::HeaderMap;
use http_body::Frame;

/// What a frame costs beyond its bytes, so that many tiny ones cannot outgrow the limits.
const FRAME_OVERHEAD: usize = 64;
/// Half of hyper's smallest read buffer.
const SMALL_FRAME: usize = 4 << 10;

/// A recorded frame. It is a third of the size of a `Frame`, and can be copied.
pub(super) enum Entry<D> {
    Data(D),
    Trailers(Box<HeaderMap>),
}

impl<D: Buf + Clone> Entry<D> {
    pub(super) fn of(frame: &Frame<D>) -> Option<Self> {
        let trailers =
            || frame.trailers_ref().map(|trailers| Self::Trailers(Box::new(trailers.clone())));
        frame.data_ref().cloned().map(Self::Data).or_else(trailers)
    }

    pub(super) fn to_frame(&self) -> Frame<D> {
        match self {
            Self::Data(data) => Frame::data(data.clone()),
            Self::Trailers(trailers) => Frame::trailers(HeaderMap::clone(trailers)),
        }
    }

    pub(super) fn cost(&self) -> usize {
        FRAME_OVERHEAD.saturating_add(match self {
            Self::Data(data) => data.remaining(),
            Self::Trailers(trailers) => trailers
                .iter()
                .map(|(name, value)| FRAME_OVERHEAD + name.as_str().len() + value.len())
                .sum(),
        })
    }
}

impl<D: 'static> Entry<D> {
    /// Copies a small frame out of the read buffer that it would keep alive. Otherwise a sender who
    /// trickles single bytes would hold 8 KiB for each, far beyond the limits.
    pub(super) fn detach(&mut self) {
        if let Self::Data(data) = self
            && let Some(bytes) = <dyn Any>::downcast_mut::<Bytes>(data)
            && bytes.len() < SMALL_FRAME
        {
            *bytes = Bytes::copy_from_slice(bytes);
        }
    }
}
