//! `cargo run --features tonic --example grpc`
//!
//! A generated tonic client retries the method that is declared idempotent, and not the other.

#[path = "support/serve.rs"]
mod serve;
#[path = "support/shop.rs"]
mod shop;

use std::sync::atomic::{AtomicU32, Ordering};

use axum::{Router, extract::Request, routing::post};
use shop::orders_client::OrdersClient;
use tonic::{Code, Status, transport::Channel};
use tonic_prost::ProstCodec;
use tower::{BoxError, Layer, service_fn};
use tower_again::{RetryLayer, RetryPolicy, grpc::RetryChannel};

struct Shop {
    orders: OrdersClient<RetryChannel>,
}

/// Answers only every third call.
async fn flaky(request: tonic::Request<String>) -> Result<tonic::Response<String>, Status> {
    static CALLS: AtomicU32 = AtomicU32::new(1);
    match CALLS.fetch_add(1, Ordering::Relaxed) % 3 {
        0 => Ok(format!("{}: 2 books", request.get_ref()).into()),
        _ => Err(Status::unavailable("restarting")),
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let unary = async |request: Request| {
        tonic::server::Grpc::new(ProstCodec::default()).unary(service_fn(flaky), request).await
    };
    let address = serve::serve(Router::new().route("/shop.Orders/{method}", post(unary))).await?;

    let channel = Channel::from_shared(format!("http://{address}"))?.connect_lazy();
    let policy = RetryPolicy::grpc().idempotent_methods(["shop.Orders/Get"]).on_event(|event| {
        println!("  attempt {}: {}, {:?}", event.attempt, event.cause, event.action);
    });
    let mut shop = Shop { orders: OrdersClient::new(RetryLayer::new(policy).layer(channel)) };

    println!("Get");
    println!("  {}", shop.orders.get("order 7".to_owned()).await?.into_inner());

    println!("Place");
    let refused = shop.orders.place("order 8".to_owned()).await.err();
    assert_eq!(refused.map(|status| status.code()), Some(Code::Unavailable));
    Ok(())
}
