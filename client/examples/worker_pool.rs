//! Works on many accounts at once, and on each account in order.
//!
//! Start `apogee serve`, then `cargo run -p apogee-client --example worker_pool`.

use std::time::Duration;

use apogee_client::{Message, Received, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let server = std::env::var("APOGEE_SERVER").unwrap_or("localhost:8081".into());
    let client = apogee_client::connect(server).await?;

    for step in ["opened", "funded", "closed"] {
        for account in ["a", "b", "c", "d"] {
            client.send("accounts", Message::new(step).order_key(account)).await?;
        }
    }

    let handler = async |message: Received| -> Result<()> {
        tokio::time::sleep(Duration::from_millis(10)).await;
        println!("account {} {}", message.order_key().unwrap_or("?"), message.text()?);
        Ok(())
    };
    let accounts = client.subscribe("accounts", "projector").limit(12).await?;
    accounts.run(8, handler).until(tokio::signal::ctrl_c()).await
}
