//! Chooses messages by tag, by tag pattern and by SQL.
//!
//! Start `apogee serve`, then `cargo run -p apogee-client --example filters`.

use apogee_client::{Filter, Message, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let server = std::env::var("APOGEE_SERVER").unwrap_or("localhost:8081".into());
    let client = apogee_client::connect(server).await?;

    let sales = [
        Message::new("a refund").tag("refund"),
        Message::new("a small sale").tag("sale.eu.paid").property("qty", "1"),
        Message::new("a large sale").tag("sale.us.paid").property("qty", "50"),
    ];
    client.send_batch("sales", sales).await?;

    for (group, filter) in [
        ("refunds", Filter::tags("refund || chargeback")),
        ("europe", Filter::tag_pattern("sale.eu.#")),
        ("wholesale", Filter::sql("qty > 10")),
    ] {
        let mut sales = client.subscribe("sales", group).filter(filter).await?;
        if let Some(sale) = sales.next().await {
            let sale = sale?;
            println!("{group} got {}", sale.text()?);
            sale.ack().await?;
        }
    }
    client.close().await;
    Ok(())
}
