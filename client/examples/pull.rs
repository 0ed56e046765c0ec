//! Reads by queue and offset, first one page and then as a group that commits.
//!
//! Start `apogee serve`, then `cargo run -p apogee-client --example pull`.

use apogee_client::Result;

#[tokio::main]
async fn main() -> Result<()> {
    let server = std::env::var("APOGEE_SERVER").unwrap_or("localhost:8081".into());
    let client = apogee_client::connect(server).await?;

    client.send_batch("ledger", ["debit 5", "credit 5"]).await?;

    let page = client.pull("ledger", 0, 0).max_messages(1).await?;
    println!("the first entry is {:?}, of {}", page.messages[0].text()?, page.end_offset);

    let mut audit = client.puller("ledger", "audit").await?;
    for entry in audit.poll().await? {
        println!("{}: {}", entry.offset(), entry.text()?);
    }
    audit.commit().await
}
