//! Holds messages back for a time, or until a time.
//!
//! Start `apogee serve`, then `cargo run -p apogee-client --example delays`.

use std::time::{Duration, SystemTime};

use apogee_client::{Message, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let server = std::env::var("APOGEE_SERVER").unwrap_or("localhost:8081".into());
    let client = apogee_client::connect(server).await?;

    let soon = SystemTime::now() + Duration::from_millis(600);
    client.send("reminders", Message::new("third").deliver_at(soon)).await?;
    client.send("reminders", Message::new("second").delay(Duration::from_millis(300))).await?;
    client.send("reminders", Message::new("first").ttl(Duration::from_secs(60))).await?;

    let later = Message::new("never").delay(Duration::from_secs(60));
    let sent = client.send("reminders", later).await?;
    client.cancel_timer("reminders", &sent.id()).await?;

    let mut reminders = client.subscribe("reminders", "notifier").limit(3).await?;
    while let Some(reminder) = reminders.next().await {
        let reminder = reminder?;
        println!("{}", reminder.text()?);
        reminder.ack().await?;
    }
    reminders.close().await
}
