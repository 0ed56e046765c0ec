//! Works on many accounts at once, and on each account in order.
//!
//! Start `apogee serve`, then `cargo run -p apogee-client --example worker_pool`.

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

    // Handlers run side by side, so each call takes its own clone of what they share.
    let shared = client.clone();
    let handler = move |message: Received| {
        let client = shared.clone();
        async move {
            let line =
                format!("account {} {}", message.order_key().unwrap_or("?"), message.text()?);
            println!("{line}");
            client.send("audit", line).await.map(drop)
        }
    };
    let accounts = client.subscribe("accounts", "projector").limit(12).await?;
    accounts.run(8, handler).until(tokio::signal::ctrl_c()).await
}
