use http_body_util::BodyExt;
use tonic::{Status, body::Body};

use crate::http::body::{Replayable, Storage, reader::superseded};

impl Replayable for Body {
    #[inline]
    fn storage(&self) -> Storage<Self> {
        Storage::opaque(self, |reader| {
            let reader = reader.cut_off_with(|| Some(Status::cancelled(superseded().to_string())));
            Self::new(reader.boxed_unsync())
        })
    }
}
