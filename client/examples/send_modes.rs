//! The four ways to send.
//!
//! Start `apogee serve`, then `cargo run -p apogee-client --example send_modes`.

use apogee_client::{Message, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let server = std::env::var("APOGEE_SERVER").unwrap_or("localhost:8081".into());
    let client = apogee_client::connect(server).await?;

    // Confirmed: returns once the message is durable.
    let sent = client.send("events", Message::new("signed up").id("event-1").tag("user")).await?;
    println!("{} is in queue {} at offset {:?}", sent.id(), sent.queue, sent.offset);

    // Asynchronous: keep sending, and collect the answers later.
    let mut pending = Vec::new();
    for n in 0..1000 {
        pending.push(client.submit("events", format!("click {n}")).await?);
    }
    for answer in pending {
        answer.await?;
    }
    println!("1000 clicks are stored");

    // A batch: all of it is stored, or none.
    let batch = client.send_batch("events", ["debit", "credit"]).await?;
    println!("a batch of {} is stored", batch.len());

    // One way: only a flush tells of a failure.
    client.send_one_way("events", "heartbeat").await?;
    client.flush().await
}
