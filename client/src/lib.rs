//! The Rust SDK for the Apogee message broker.
//!
//! ```no_run
//! # async fn run() -> apogee_client::Result<()> {
//! let client = apogee_client::connect("localhost:8081").await?;
//! let mut orders = client.subscribe("orders", "billing").await?;
//! client.send("orders", "order 7 paid").await?;
//!
//! while let Some(message) = orders.next().await {
//!     let message = message?;
//!     println!("{}", message.text()?);
//!     message.ack().await?;
//! }
//! # Ok(())
//! # }
//! ```
//!
//! | To | Call |
//! |---|---|
//! | Send and wait until it is durable | [`Client::send`], [`Client::send_batch`] |
//! | Send without waiting | [`Client::submit`], [`Client::submit_batch`], [`Client::send_one_way`] |
//! | Share messages within a group | [`Client::subscribe`], [`Subscription::run`] |
//! | Follow a topic without a group | [`Client::read`] |
//! | Read by queue and offset | [`Client::pull`], [`Client::puller`] |
//! | Tie a send to a local transaction | [`Client::transactions`] |
//! | Manage topics and groups | [`Client::admin`] |
//! | Sign in, and use TLS | [`ClientBuilder::credentials`], [`ClientBuilder::tls_ca`] |
//!
//! The client reconnects by itself and follows a replica set's leader, and a send that it repeats is
//! stored once. It runs on either flavour of Tokio runtime, with I/O and time enabled.

#![warn(missing_docs)]

mod channel;
mod client;
mod connection;
mod error;
mod guide;
mod message;
mod options;
mod pull;
mod reader;
mod received;
mod search;
mod security;
mod send;
mod subscription;
mod transaction;

pub use apogee_proto::{
    MessageView, v1 as proto,
    v1::{Codec, ErrorCode, Order},
};

pub use crate::{
    channel::Channel,
    client::{Admin, Client, ClientBuilder, connect},
    error::{Error, Result},
    message::{Batch, IntoBatch, Message},
    options::{Filter, Start},
    pull::{Page, PullBuilder, Puller, PullerBuilder},
    reader::{ReadBuilder, Reader},
    received::Received,
    send::{Pending, PendingBatch, Sent, SentBatch},
    subscription::{Delivery, DeliveryBatch, SubscribeBuilder, Subscription, WorkerPool},
    transaction::{Check, Transaction, TransactionProducer, Verdict},
};
