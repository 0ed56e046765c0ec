//! Gives every consumer every message, with or without progress kept in the broker.
//!
//! Start `apogee serve`, then `cargo run -p apogee-client --example broadcast`.

use apogee_client::{Result, Start};

#[tokio::main]
async fn main() -> Result<()> {
    let server = std::env::var("APOGEE_SERVER").unwrap_or("localhost:8081".into());
    let client = apogee_client::connect(server).await?;

    // A reader gets what is sent while it lives, and leaves nothing behind.
    let mut dashboard = client.read("prices").start(Start::Latest).await?;
    client.send("prices", "tea costs 3").await?;
    if let Some(price) = dashboard.next().await {
        println!("the dashboard saw {}", price?.text()?);
    }

    // A named member also gets what was sent while it was away.
    for node in ["node-1", "node-2"] {
        let mut prices = client.subscribe("prices", "caches").member(node).await?;
        if let Some(price) = prices.next().await {
            let price = price?;
            println!("{node} saw {}", price.text()?);
            price.ack().await?;
        }
        prices.close().await?;
    }
    Ok(())
}
