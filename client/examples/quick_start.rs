//! Sends a message, receives it and acks it.
//!
//! Start `apogee serve`, then `cargo run -p apogee-client --example quick_start`.

use apogee_client::Result;

#[tokio::main]
async fn main() -> Result<()> {
    let server = std::env::var("APOGEE_SERVER").unwrap_or("localhost:8081".into());
    let client = apogee_client::connect(server).await?;

    let mut orders = client.subscribe("orders", "billing").limit(1).await?;
    client.send("orders", "order 7 paid").await?;

    while let Some(message) = orders.next().await {
        let message = message?;
        println!("{}", message.text()?);
        message.ack().await?;
    }
    orders.close().await
}
