use http_body_util::BodyExt;
use tonic::{Status, body::Body};

use crate::http::body::{Replayable, Storage, superseded::superseded};

impl Replayable for Body {
    #[inline]
    fn storage(&self) -> Storage<Self> {
        Storage::opaque(self, |reader| {
            // Not CANCELLED, which tonic's server takes for the clean end of a request stream.
            let reader = reader.cut_off_with(|| Some(Status::aborted(superseded().to_string())));
            Self::new(reader.boxed_unsync())
        })
    }
}
