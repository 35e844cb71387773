use axum_core::{Error, body::Body};
use http_body_util::BodyExt;

use super::{Replayable, Storage, superseded::superseded};

impl Replayable for Body {
    #[inline]
    fn storage(&self) -> Storage<Self> {
        // axum takes its own box as it is. Any other body gets its errors wrapped once more, which
        // hides a `LengthLimitError` from the extractors that look for one.
        Storage::opaque(self, |reader| {
            Self::new(reader.cut_off_with(|| Some(Error::new(superseded()))).boxed_unsync())
        })
    }
}
