//! The least work that a retry layer could do. None of it can retry anything.

use std::{
    cell::RefCell,
    hint::black_box,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use http::{HeaderMap, Request};
use http_body::Body;
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};

/// Copies the target and the headers into a buffer that is used again.
pub fn copy_bytes(target: [&str; 2], headers: &HeaderMap) {
    thread_local!(static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
    BUFFER.with_borrow_mut(|buffer| {
        buffer.clear();
        for part in target {
            buffer.extend_from_slice(part.as_bytes());
        }
        for (name, value) in headers {
            buffer.extend_from_slice(name.as_ref());
            buffer.extend_from_slice(value.as_ref());
        }
        black_box(buffer);
    });
}

pub fn copy_head<B>(request: Request<B>) -> Request<B> {
    let authority = request.uri().authority().map_or("", |authority| authority.as_str());
    let path = request.uri().path_and_query().map_or("", |path| path.as_str());
    copy_bytes([authority, path], request.headers());
    black_box(request.extensions().clone());
    request
}

/// Also keeps the last frame of a streamed body where its call could find it.
pub fn copy_head_and_frame<B>(
    request: Request<B>,
    wrap: fn(UnsyncBoxBody<Bytes, B::Error>) -> B,
) -> Request<B>
where
    B: Body<Data = Bytes> + Send + 'static,
{
    copy_head(request).map(|body| {
        if body.is_end_stream() {
            return body;
        }
        let kept = Arc::new(Mutex::new(None));
        black_box(Arc::clone(&kept));
        let keeping = body.map_frame(move |frame| {
            *kept.lock().unwrap() = frame.data_ref().cloned();
            frame
        });
        wrap(keeping.boxed_unsync())
    })
}
