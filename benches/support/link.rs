//! A bad link: a TCP proxy that cuts each connection after a number of bytes.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use tokio::{
    io::{AsyncReadExt, copy},
    net::{TcpListener, TcpStream},
};

/// Returns the link's address, and a count of the bytes that have come down it.
pub async fn cutting(server: SocketAddr, after: u64) -> (SocketAddr, Arc<AtomicU64>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let carried = Arc::<AtomicU64>::default();
    let count = carried.clone();
    tokio::spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            tokio::spawn(carry(near, server, after, count.clone()));
        }
    });
    (address, carried)
}

async fn carry(near: TcpStream, server: SocketAddr, limit: u64, count: Arc<AtomicU64>) {
    let (far_in, mut far_out) = TcpStream::connect(server).await.unwrap().into_split();
    let (mut near_in, mut near_out) = near.into_split();
    let mut far_in = far_in.take(limit);
    tokio::select! {
        _ = copy(&mut near_in, &mut far_out) => {}
        _ = copy(&mut far_in, &mut near_out) => {}
    }
    count.fetch_add(limit - far_in.limit(), Relaxed);
}
