//! Carries each connection between two machines, at the pace of their link.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;

use super::NODES;

const PACKET_BYTES: usize = 64 << 10;

/// From one machine to another.
#[derive(Clone, Copy, Default)]
pub(super) struct Link {
    /// While there is any, nothing arrives, and neither end is told.
    pub(super) cuts: u32,
    /// For each packet, one after another.
    pub(super) delay: Duration,
    /// A change ends every connection that was dialled this way.
    pub(super) resets: u32,
}

#[derive(Clone, Default)]
pub(super) struct Network(Arc<[[watch::Sender<Link>; NODES.len()]; NODES.len()]>);

pub(super) fn port(machine: usize) -> usize {
    7450 + machine
}

async fn carry(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut link: watch::Receiver<Link>,
) -> std::io::Result<()> {
    let mut packet = Vec::with_capacity(PACKET_BYTES);
    loop {
        packet.clear();
        let read = from.read_buf(&mut packet).await;
        let delay = link.borrow().delay;
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        drop(link.wait_for(|link| link.cuts == 0).await);
        if read? == 0 {
            return to.shutdown().await;
        }
        to.write_all(&packet).await?;
    }
}

impl Network {
    pub(super) fn start() -> Self {
        std::fs::create_dir("net").unwrap();
        let network = Self::default();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        for (from, to) in
            (0..NODES.len()).flat_map(|from| (0..NODES.len()).map(move |to| (from, to)))
        {
            let _within = runtime.enter();
            let network = network.clone();
            let listener = UnixListener::bind(format!("net/{from}-{}", port(to))).unwrap();
            runtime.spawn(async move {
                while let Ok((caller, _)) = listener.accept().await {
                    tokio::spawn(network.clone().connect(caller, from, to));
                }
            });
        }
        std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
        network
    }

    pub(super) fn change(&self, from: usize, to: usize, change: impl FnOnce(&mut Link)) {
        self.0[from][to].send_modify(change);
    }

    async fn connect(self, mut caller: UnixStream, from: usize, to: usize) -> std::io::Result<()> {
        let mut there = self.0[from][to].subscribe();
        let back = self.0[to][from].subscribe();
        drop(there.wait_for(|link| link.cuts == 0).await);
        let mut called = UnixStream::connect(format!("net/{}", port(to))).await?;
        let resets = there.borrow().resets;
        let (from_caller, to_caller) = caller.split();
        let (from_called, to_called) = called.split();
        let out = carry(from_caller, to_called, there.clone());
        let home = carry(from_called, to_caller, back);
        tokio::select! {
            _ = async { tokio::join!(out, home) } => {}
            _ = there.wait_for(|link| link.resets != resets) => {}
        }
        Ok(())
    }
}
