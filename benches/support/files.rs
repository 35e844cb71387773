//! A server of one large file, which it makes up as it goes.

use std::convert::Infallible;

use axum::{Router, body::Body, extract::Path, response::Response, routing::get};
use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, StatusCode, header};

const BLOCK: usize = 256 << 10;

/// Serves `size` bytes at `/tagged`, with an `ETag` and ranges, and at any other name with neither.
pub fn router(size: usize) -> Router {
    let block: Bytes = (0..BLOCK).map(|index| (index % 251) as u8).collect();
    let serve = async move |Path(name): Path<String>, request: HeaderMap| {
        let mut head = Response::builder();
        let mut start = 0;
        if name == "tagged" {
            head = head.header(header::ETAG, "\"1\"");
            if let Some(from) = range_start(&request) {
                let range = format!("bytes {from}-{}/{size}", size - 1);
                head =
                    head.status(StatusCode::PARTIAL_CONTENT).header(header::CONTENT_RANGE, range);
                start = from;
            }
        }
        let pieces = (start / BLOCK * BLOCK..size).step_by(BLOCK).map(move |at| {
            Ok::<_, Infallible>(block.slice(start.saturating_sub(at)..BLOCK.min(size - at)))
        });
        let body = Body::from_stream(stream::iter(pieces));
        head.header(header::CONTENT_LENGTH, size - start).body(body).unwrap()
    };
    Router::new().route("/{name}", get(serve))
}

fn range_start(request: &HeaderMap) -> Option<usize> {
    request
        .get(header::RANGE)?
        .to_str()
        .ok()?
        .strip_prefix("bytes=")?
        .strip_suffix('-')?
        .parse()
        .ok()
}
