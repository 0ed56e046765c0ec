//! Takes messages in batches, as for a bulk insert, and acks each batch at once.
//!
//! Start `apogee serve`, then `cargo run -p apogee-client --example batches`.

use apogee_client::Result;

#[tokio::main]
async fn main() -> Result<()> {
    let server = std::env::var("APOGEE_SERVER").unwrap_or("localhost:8081".into());
    let client = apogee_client::connect(server).await?;

    client.send_batch("readings", (0..1000).map(|n| format!("reading {n}"))).await?;

    let mut readings = client.subscribe("readings", "warehouse").limit(1000).await?;
    while let Some(batch) = readings.next_batch(250).await {
        let batch = batch?;
        let bytes: usize = batch.iter().map(|reading| reading.body().len()).sum();
        println!("inserting {} rows, {bytes} bytes", batch.len());
        batch.ack_confirmed().await?;
    }
    readings.close().await
}
