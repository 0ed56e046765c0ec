//! Connections between nodes. They carry the real HTTP/2, late, and not at all across a cut.

use std::{io, time::Duration};

use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncReadExt as _, AsyncWrite, AsyncWriteExt as _, DuplexStream},
    sync::watch,
    time::sleep,
};
use tokio_util::sync::CancellationToken;
use tonic::transport::{Channel, Endpoint, Uri};

use crate::{
    scheduler::{self, dice},
    world::world,
};

const BUFFER_BYTES: usize = 64 << 10;

#[derive(Debug, Default)]
pub struct Network {
    /// The pairs of hosts, from and to, between which nothing passes.
    cuts: watch::Sender<Vec<(usize, usize)>>,
    /// Cancelled to break every connection.
    epoch: parking_lot::Mutex<CancellationToken>,
}

pub fn address(host: usize) -> String {
    format!("127.0.0.{host}:8081")
}

/// What a simulated replica has in place of [`Endpoint::connect_lazy`].
pub fn connect(endpoint: &Endpoint) -> Channel {
    endpoint.connect_with_connector_lazy(tower::service_fn(async |uri: Uri| {
        let is_meant = |&host: &usize| uri.authority().is_some_and(|it| *it == address(host));
        let to = (1..).find(is_meant).expect("some host has that address");
        world().network.dial(scheduler::host(), to).await.map(TokioIo::new)
    }))
}

impl Network {
    pub fn cut(&self, pairs: Vec<(usize, usize)>) {
        self.cuts.send_replace(pairs);
    }

    pub fn break_connections(&self) {
        let epoch = std::mem::take(&mut *self.epoch.lock());
        epoch.cancel();
    }

    async fn await_way(&self, from: usize, to: usize) {
        _ = self.cuts.subscribe().wait_for(|cuts| !cuts.contains(&(from, to))).await;
    }

    async fn dial(&'static self, from: usize, to: usize) -> io::Result<DuplexStream> {
        self.await_way(from, to).await;
        self.await_way(to, from).await;
        let callee = world().host(to).serving().ok_or(io::ErrorKind::ConnectionRefused)?;
        let ends = [world().host(from).gone(), callee.gone.clone(), self.epoch.lock().clone()];
        let [(near, near_wire), (far, far_wire)] =
            [(); 2].map(|()| tokio::io::duplex(BUFFER_BYTES));
        callee.accept(far);
        world().runtime.spawn(async move {
            let [(near_out, near_in), (far_out, far_in)] = [near_wire, far_wire].map(tokio::io::split);
            tokio::select! {
                _ = self.carry(from, to, near_out, far_in) => {}
                _ = self.carry(to, from, far_out, near_in) => {}
                _ = futures_util::future::select_all(ends.map(|end| Box::pin(end.cancelled_owned()))) => {}
            }
        });
        Ok(near)
    }

    async fn carry(
        &self,
        from: usize,
        to: usize,
        mut source: impl AsyncRead + Unpin,
        mut sink: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let mut packet = Vec::with_capacity(2048);
        loop {
            packet.clear();
            let length = source.read_buf(&mut packet).await?;
            if dice().f64() < world().plan.late_packet_chance {
                sleep(Duration::from_millis(dice().u64(..8).pow(2))).await;
            }
            self.await_way(from, to).await;
            if length == 0 {
                return Ok(());
            }
            sink.write_all(&packet).await?;
            packet.reserve(length.min(BUFFER_BYTES));
        }
    }
}
