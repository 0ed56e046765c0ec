//! Retries a message, gives it up as a dead letter, and reads the dead letter.
//!
//! Start `apogee serve`, then `cargo run -p apogee-client --example retries`.

use std::time::Duration;

use apogee_client::{Result, Start};

#[tokio::main]
async fn main() -> Result<()> {
    let server = std::env::var("APOGEE_SERVER").unwrap_or("localhost:8081".into());
    let client = apogee_client::connect(server).await?;

    let mut dead_letters = client.read("%DLQ%mailer").start(Start::Latest).await?;
    client.send("emails", "to: nobody").await?;

    let mut emails = client.subscribe("emails", "mailer").limit(3).await?;
    while let Some(email) = emails.next().await {
        let email = email?;
        println!("attempt {} failed", email.attempt());
        if email.attempt() < 3 {
            email.nack_after(Duration::from_millis(100)).await?;
        } else {
            email.reject().await?;
        }
    }
    emails.close().await?;

    if let Some(letter) = dead_letters.next().await {
        println!("dead letter: {}", letter?.text()?);
    }
    Ok(())
}
