//! Lets urgent messages overtake those that wait.
//!
//! Start `apogee serve`, then `cargo run -p apogee-client --example priorities`.

use apogee_client::{Message, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let server = std::env::var("APOGEE_SERVER").unwrap_or("localhost:8081".into());
    let client = apogee_client::connect(server).await?;

    client.send("mail", "newsletter").await?;
    client.send("mail", Message::new("invoice").priority(3)).await?;
    client.send("mail", Message::new("password reset").priority(9)).await?;

    // Nothing overtakes what a consumer has already fetched, so a slow one should fetch little.
    let mut mail = client.subscribe("mail", "mailer").prefetch(1).limit(3).await?;
    while let Some(letter) = mail.next().await {
        let letter = letter?;
        println!("{}: {}", letter.priority().unwrap_or(0), letter.text()?);
        letter.ack().await?;
    }
    mail.close().await
}
