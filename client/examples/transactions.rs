//! Delivers a message only if the local transaction that goes with it succeeds.
//!
//! Start `apogee serve`, then `cargo run -p apogee-client --example transactions`.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use apogee_client::{Check, Result, Verdict};

#[tokio::main]
async fn main() -> Result<()> {
    let server = std::env::var("APOGEE_SERVER").unwrap_or("localhost:8081".into());
    let client = apogee_client::connect(server).await?;

    // Stands for a database table, written in the same local transaction as the order.
    let table = Arc::new(Mutex::new(HashSet::new()));

    // The broker asks the checker about a transaction whose decision never arrived. A local
    // transaction that may still be running is `Unknown`; one that cannot succeed is `Rollback`.
    let lookup = table.clone();
    let checker = move |check: Check| {
        let found = lookup.lock().unwrap().contains(&check.transaction);
        async move { if found { Verdict::Commit } else { Verdict::Unknown } }
    };
    let producer = client.transactions("checkout", checker).await?;

    let save_order = async |transaction| {
        table.lock().unwrap().insert(transaction);
        Verdict::Commit
    };
    producer.send("purchases", "order 7 declined", async |_| Verdict::Rollback).await?;
    producer.send("purchases", "order 8 paid", save_order).await?;

    let mut purchases = client.subscribe("purchases", "shipping").await?;
    if let Some(purchase) = purchases.next().await {
        let purchase = purchase?;
        println!("{}", purchase.text()?);
        purchase.ack().await?;
    }
    purchases.close().await
}
