//! Small and large inputs, to show that cost grows no faster than the job.

use std::{cell::Cell, convert::Infallible, hint::black_box, iter, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, Request, Response, StatusCode, Uri};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Empty, StreamBody, combinators::UnsyncBoxBody};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_again::{RetryLayer, RetryPolicy, http::Exchange};

use super::{
    BARE, Case, OURS, calls, paused_runtime,
    plain::{Get, answer, get},
};

type Stream = UnsyncBoxBody<Bytes, Infallible>;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

pub fn cases() -> Vec<Case> {
    let uploads =
        [(KIB, 256), (MIB, 256), (MIB, 64 * KIB), (GIB, 256), (GIB, 64 * KIB)].map(upload);
    let inspections = [(KIB, KIB), (64 * KIB, 256), (64 * MIB, 64 * KIB)].map(inspect);
    let destinations = [(10, 2), (10_000, 500), (10_000, 2000)].map(destinations);
    uploads
        .into_iter()
        .chain(inspections)
        .chain([uninspected(), whole_body()])
        .chain(destinations)
        .collect()
}

fn size(bytes: usize) -> String {
    let (unit, name) = [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "B")]
        .into_iter()
        .find(|(unit, _)| bytes >= *unit)
        .unwrap();
    format!("{} {name}", bytes / unit)
}

/// Makes streams of unknown length whose frames all share one buffer.
fn streams(total: usize, frame: usize) -> impl Fn() -> Stream + Clone {
    let data = Bytes::from(vec![b'x'; frame]);
    move || {
        StreamBody::new(stream::iter(
            iter::repeat_n(data.clone(), total / frame).map(|data| Ok(Frame::data(data))),
        ))
        .boxed_unsync()
    }
}

async fn read(mut body: impl Body + Unpin) {
    while let Some(frame) = body.frame().await {
        black_box(&frame);
    }
}

fn upload((total, frame): (usize, usize)) -> Case {
    let sink = service_fn(async |request: Request<Stream>| {
        read(request.into_body()).await;
        answer((), StatusCode::OK).await
    });
    let body = streams(total, frame);
    let request = move || Request::put("/").body(body()).unwrap();
    let ours = RetryLayer::new(RetryPolicy::http()).layer(sink);
    let title = format!("Upload {} in {} frames", size(total), size(frame));
    Case::new(title, None, vec![(BARE, calls(sink, request.clone())), (OURS, calls(ours, request))])
}

fn download(
    title: String,
    policy: RetryPolicy<tower_again::http::Http<tower_again::http::Inspect>>,
    total: usize,
    frame: usize,
) -> Case {
    let body = streams(total, frame);
    let source =
        service_fn(move |_: Get| std::future::ready(Ok::<_, Infallible>(Response::new(body()))));
    let read_all = async |response: Response<Stream>| {
        read(response.into_body()).await;
        Ok::<(), Infallible>(())
    };
    let ours = RetryLayer::new(policy).layer(source.clone());
    let request = get(HeaderMap::new);
    Case::new(
        title,
        None,
        vec![
            (BARE, calls(source.and_then(read_all), request.clone())),
            (OURS, calls(ours.and_then(read_all), request)),
        ],
    )
}

fn inspect((total, frame): (usize, usize)) -> Case {
    let policy = RetryPolicy::http()
        .inspect_body([200])
        .classify(|exchange: &Exchange| exchange.body_contains("SlowDown"));
    download(format!("Inspect {} in {} frames", size(total), size(frame)), policy, total, frame)
}

fn uninspected() -> Case {
    download(
        "Inspecting policy, other status".into(),
        RetryPolicy::http().inspect_body([404]),
        KIB,
        KIB,
    )
}

fn whole_body() -> Case {
    let policy = RetryPolicy::http().read_whole_body(16 * MIB, Duration::from_secs(10));
    download("Read whole 8 MiB in 64 KiB frames".into(), policy, 8 * MIB, 64 * KIB)
}

/// Times calls to the healthy destinations, after the others have drawn on the budget.
fn destinations((count, failing): (usize, usize)) -> Case {
    let uri = |index| {
        format!("http://host-{index}.internal/{}", if index < failing { "down" } else { "" })
            .parse::<Uri>()
            .unwrap()
    };
    let request = |uri: &Uri| Request::get(uri).body(Empty::new()).unwrap();
    let server = service_fn(|request: Get| {
        let status = if request.uri().path() == "/down" {
            StatusCode::SERVICE_UNAVAILABLE
        } else {
            StatusCode::OK
        };
        answer(request, status)
    });
    let mut ours = RetryLayer::new(RetryPolicy::http()).layer(server);
    paused_runtime().block_on(async {
        futures_util::future::join_all((0..failing).map(|index| ours.call(request(&uri(index)))))
            .await;
    });
    let (healthy, next): (Vec<Uri>, Cell<usize>) =
        ((failing..count).map(uri).collect(), Cell::new(0));
    let in_turn = move || request(&healthy[next.replace((next.get() + 1) % healthy.len())]);
    let title = format!("GET, {count} destinations, {failing} of them failing");
    Case::new(
        title,
        None,
        vec![(BARE, calls(server, in_turn.clone())), (OURS, calls(ours, in_turn))],
    )
}
