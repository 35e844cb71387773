//! What the fuzz targets share. They reach each parser through the public interface.

use std::{cell::RefCell, convert::Infallible, future::ready, time::Duration};

use http::{HeaderMap, HeaderValue, Request, Response};
use tokio::time::Instant;
use tower::{Layer, service_fn};
use tower_again::{Policy, Protocol, RetryLayer};

/// One header for each line. A line's first byte picks its name.
pub fn headers(names: &[&'static str], data: &[u8]) -> HeaderMap {
    let lines = data.split(|&byte| byte == b'\n').filter_map(<[u8]>::split_first);
    let field = |(pick, value): (&u8, &[u8])| {
        Some((
            names[usize::from(*pick) % names.len()].parse().ok()?,
            HeaderValue::from_bytes(value).ok()?,
        ))
    };
    lines.filter_map(field).collect()
}

pub fn on_a_paused_clock<T>(work: impl Future<Output = T>) -> T {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().start_paused(true).build().unwrap().block_on(work)
}

/// Calls a server that always gives the same answer. Returns each attempt's time and headers.
pub fn attempts<P>(
    policy: P,
    request: Request<String>,
    answer: &Response<String>,
) -> Vec<(Duration, HeaderMap)>
where
    P: Policy<Protocol: Protocol<Request<String>, Response<String>, Infallible>>,
{
    on_a_paused_clock(async {
        let start = Instant::now();
        let seen = RefCell::new(Vec::new());
        let server = service_fn(|request: Request<String>| {
            seen.borrow_mut().push((start.elapsed(), request.into_parts().0.headers));
            ready(Ok::<_, Infallible>(answer.clone()))
        });
        // A config may ask for waits of centuries, which even a paused clock is slow to pass.
        let _ = tokio::time::timeout(
            Duration::from_secs(86_400),
            RetryLayer::new(policy).layer(server).oneshot(request),
        )
        .await;
        seen.take()
    })
}

pub fn unavailable(headers: HeaderMap) -> Response<String> {
    let mut response = Response::builder().status(503).body(String::new()).unwrap();
    *response.headers_mut() = headers;
    response
}
