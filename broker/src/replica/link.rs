//! The way to another node, and the proof that a call comes from one.

use std::{fmt, sync::Arc, time::Duration};

use apogee_proto::v1::{self, peer_client::PeerClient};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use parking_lot::Mutex;
use ring::hmac;
use tonic::{
    Request, Status,
    metadata::{AsciiMetadataValue, MetadataMap},
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, ClientTlsConfig, Endpoint},
};

use super::types::Voter;
use crate::engine::members::Member;

const PROOF: &str = "apogee-peer";
const VOTER: &str = "apogee-voter";

/// Bounds what a slow follower holds of the leader's memory.
const WINDOW_BYTES: u32 = 8 << 20;
const FRAME_BYTES: u32 = 1 << 20;
const DIAL_TIMEOUT: Duration = Duration::from_secs(1);
/// A connection that a partition has silenced is given up, so that its healing is noticed soon.
const PING_INTERVAL: Duration = Duration::from_millis(500);
const PING_TIMEOUT: Duration = Duration::from_secs(2);
const INTRODUCTION_TIMEOUT: Duration = Duration::from_secs(1);

/// Makes the way to a peer. It is [`Endpoint::connect_lazy`], except in a simulation.
pub type Connect = fn(&Endpoint) -> Channel;
pub type Client = PeerClient<InterceptedService<Channel, Stamp>>;

/// What the nodes of a set share. It never travels: a proof is good for one callee only.
#[derive(Clone)]
pub struct Secret(hmac::Key);

impl Secret {
    pub fn new(secret: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret))
    }

    fn proof(&self, callee: u64) -> AsciiMetadataValue {
        let proof = BASE64_STANDARD.encode(hmac::sign(&self.0, &callee.to_le_bytes()));
        proof.parse().expect("base64 is ASCII")
    }

    pub fn is_proved(&self, callee: u64, metadata: &MetadataMap) -> bool {
        let proof = metadata.get(PROOF).and_then(|proof| BASE64_STANDARD.decode(proof).ok());
        proof.is_some_and(|proof| hmac::verify(&self.0, &callee.to_le_bytes(), &proof).is_ok())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Secret")
    }
}

/// Whether the caller has a secret at all, right or wrong.
pub fn has_proof(metadata: &MetadataMap) -> bool {
    metadata.contains_key(PROOF)
}

/// The voter that a call is meant for.
pub fn addressee(metadata: &MetadataMap) -> Option<Voter> {
    metadata.get(VOTER)?.to_str().ok()?.parse().ok()
}

#[derive(Clone, Debug)]
pub struct Stamp {
    proof: Option<AsciiMetadataValue>,
    voter: Voter,
}

impl Interceptor for Stamp {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let metadata = request.metadata_mut();
        metadata.insert(VOTER, self.voter.into());
        self.proof.clone().map(|proof| metadata.insert(PROOF, proof));
        Ok(request)
    }
}

#[derive(Clone, Debug)]
pub struct Dialer {
    pub secret: Option<Secret>,
    tls: ClientTlsConfig,
    connect: Connect,
    /// One connection to each address, for calls that are small and brief.
    shared: Arc<Mutex<foldhash::HashMap<String, Channel>>>,
}

impl Dialer {
    pub fn new(secret: Option<Secret>, tls: ClientTlsConfig, connect: Connect) -> Self {
        Self { secret, tls, connect, shared: Arc::default() }
    }

    /// A connection of its own, so that its bulk holds up no vote or heartbeat.
    pub fn dial(&self, voter: Voter, member: &Member) -> Result<Client, Status> {
        Ok(self.client(self.channel(&member.address)?, voter, member.node))
    }

    pub fn reach(&self, voter: Voter, member: &Member) -> Result<Client, Status> {
        let mut shared = self.shared.lock();
        if !shared.contains_key(&member.address) {
            shared.insert(member.address.clone(), self.channel(&member.address)?);
        }
        Ok(self.client(shared[&member.address].clone(), voter, member.node))
    }

    /// Asks whichever store serves at the member's address who it is.
    pub async fn introduce(&self, member: &Member) -> Result<v1::PeerIntroduction, String> {
        let asked = async { self.reach(0, member)?.introduce(v1::PeerEmpty {}).await };
        match tokio::time::timeout(INTRODUCTION_TIMEOUT, asked).await {
            Ok(Ok(answer)) if answer.get_ref().node == member.node => Ok(answer.into_inner()),
            Ok(Ok(answer)) => Err(format!(
                "{member} calls itself node {}; give it the --node that --peers has for its address",
                answer.get_ref().node
            )),
            Ok(Err(status)) => Err(explain(member, &status)),
            Err(_) => {
                Err(format!("{member} does not answer; check that it runs and can be reached"))
            }
        }
    }

    fn client(&self, channel: Channel, voter: Voter, node: u64) -> Client {
        let stamp = Stamp { proof: self.secret.as_ref().map(|secret| secret.proof(node)), voter };
        PeerClient::with_interceptor(channel, stamp).max_decoding_message_size(usize::MAX)
    }

    fn channel(&self, address: &str) -> Result<Channel, Status> {
        let endpoint = match address.starts_with("https://") {
            true => Endpoint::from_shared(address.to_owned())
                .and_then(|endpoint| endpoint.tls_config(self.tls.clone())),
            false => Endpoint::from_shared(format!("http://{address}")),
        };
        let endpoint = endpoint.map_err(|error| Status::from_error(error.into()))?;
        let endpoint = endpoint
            .tcp_nodelay(true)
            .connect_timeout(DIAL_TIMEOUT)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT);
        Ok((self.connect)(&endpoint))
    }
}

/// Why a call to `member` failed, with the remedy.
pub fn explain(member: &Member, status: &Status) -> String {
    let causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    match (causes.last(), status.code()) {
        (Some(cause), _) => {
            format!("{member} cannot be reached ({cause}); check that it runs at that address")
        }
        (None, tonic::Code::Unimplemented) => {
            format!("{member} is a lone broker; start it with --node and --peers")
        }
        (None, _) => format!("{member} refuses: {}", status.message()),
    }
}
