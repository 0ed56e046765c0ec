//! Makes the Rust SDK's calls for the scenarios. `driver.rs` describes the commands.

use std::{
    collections::{HashMap, HashSet},
    io,
    sync::{Mutex, mpsc},
    time::{Duration, UNIX_EPOCH},
};

use rocketmq::{
    Producer, SimpleConsumer,
    conf::{ClientOption, ProducerOption, SimpleConsumerOption},
    error::ClientError,
    model::{
        common::{FilterExpression, FilterType},
        message::{Message, MessageBuilder, MessageView},
        transaction::{Transaction, TransactionChecker, TransactionResolution},
    },
};
use serde_json::{Value, json};

#[derive(Default)]
struct Driver {
    option: ClientOption,
    producer: Option<Producer>,
    heard: Option<mpsc::Receiver<Value>>,
    simple: Option<(SimpleConsumer, String, FilterExpression)>,
    held: HashMap<(Value, Value), MessageView>,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn texts(value: &Value) -> Vec<&str> {
    value.as_array().into_iter().flatten().map(text).collect()
}

fn seconds(value: &Value) -> Duration {
    Duration::from_secs(value.as_u64().unwrap())
}

fn show(message: &MessageView) -> Value {
    json!({
        "id": message.message_id(),
        "topic": message.topic(),
        "body": String::from_utf8_lossy(message.body()),
        "tag": message.tag(),
        "keys": message.keys(),
        "properties": message.properties(),
        "group": message.message_group(),
        "due_ms": message.delivery_timestamp().map(|seconds| seconds * 1000),
        "born_ms": message.born_timestamp() * 1000,
        "born_host": message.born_host(),
        "attempt": message.delivery_attempt(),
        "seen_ms": UNIX_EPOCH.elapsed().unwrap().as_millis(),
    })
}

fn checker(heard: mpsc::Sender<Value>) -> Box<TransactionChecker> {
    let asked = Mutex::new(HashSet::new());
    Box::new(move |id, message| {
        heard.send(show(&message)).unwrap();
        if asked.lock().unwrap().insert(id) {
            TransactionResolution::UNKNOWN
        } else if message.body().starts_with(b"commit") {
            TransactionResolution::COMMIT
        } else {
            TransactionResolution::ROLLBACK
        }
    })
}

fn message(terms: &Value) -> Result<impl Message + use<>, ClientError> {
    let properties = terms["properties"].as_object().into_iter().flatten();
    let mut builder = MessageBuilder::builder()
        .set_topic(text(&terms["topic"]))
        .set_body(text(&terms["body"]).into())
        .set_keys(texts(&terms["keys"]))
        .set_properties(properties.map(|(name, value)| (name, text(value))).collect());
    if let Some(tag) = terms["tag"].as_str() {
        builder = builder.set_tag(tag);
    }
    if let Some(group) = terms["group"].as_str() {
        builder = builder.set_message_group(group);
    }
    if let Some(due_ms) = terms["due_ms"].as_i64() {
        builder = builder.set_delivery_timestamp(due_ms / 1000);
    }
    if terms["transaction"].is_string() {
        builder = builder.enable_transaction();
    }
    builder.build()
}

async fn send(producer: &Producer, terms: &Value) -> Result<Value, ClientError> {
    let Some(end) = terms["transaction"].as_str() else {
        return Ok(json!({"id": producer.send(message(terms)?).await?.message_id()}));
    };
    let transaction = producer.send_transaction_message(message(terms)?).await?;
    let receipt = json!({"id": transaction.message_id()});
    match end {
        "commit" => transaction.commit().await?,
        "rollback" => transaction.rollback().await?,
        _ => {}
    }
    Ok(receipt)
}

impl Driver {
    async fn perform(&mut self, command: &str, terms: &Value) -> Result<Value, ClientError> {
        match command {
            "configure" => {
                self.option = ClientOption::default();
                self.option.set_access_url(text(&terms["endpoint"]));
                if let Some(user) = terms["user"].as_str() {
                    self.option.set_access_key(user);
                    self.option.set_secret_key(text(&terms["secret"]));
                }
            }
            "start_producer" => {
                let (mut own, (hear, heard)) = (ProducerOption::default(), mpsc::channel());
                own.set_topics(texts(&terms["topics"]));
                let new =
                    Producer::new_transaction_producer(own, self.option.clone(), checker(hear));
                self.heard = Some(heard);
                self.producer.insert(new?).start().await?;
            }
            "send" => return send(self.producer.as_ref().unwrap(), terms).await,
            "send_batch" => {
                let messages = terms["messages"].as_array().unwrap().iter().map(message);
                let messages = messages.collect::<Result<_, _>>()?;
                let receipts = self.producer.as_ref().unwrap().batch_send(messages).await?;
                return Ok(receipts.iter().map(|receipt| receipt.message_id()).collect());
            }
            "start_simple" => {
                let (mut own, mut option) = (SimpleConsumerOption::default(), self.option.clone());
                own.set_consumer_group(text(&terms["group"]));
                own.set_topics(texts(&terms["topics"]));
                option.set_long_polling_timeout(seconds(&terms["wait_s"]));
                let mut consumer = SimpleConsumer::new(own, option)?;
                consumer.start().await?;
                let kind = if terms["sql"] == true { FilterType::Sql } else { FilterType::Tag };
                let filter = FilterExpression::new(kind, text(&terms["expression"]));
                self.simple = Some((consumer, text(&terms["topics"][0]).into(), filter));
            }
            "receive" => {
                let (consumer, topic, filter) = self.simple.as_ref().unwrap();
                let count = terms["count"].as_i64().unwrap() as i32;
                let invisible = seconds(&terms["invisible_s"]);
                let messages = consumer.receive_with(topic, filter, count, invisible).await?;
                let shown = messages.iter().map(show).collect();
                let key =
                    |own: &MessageView| (own.message_id().into(), own.delivery_attempt().into());
                self.held.extend(messages.into_iter().map(|own| (key(&own), own)));
                return Ok(shown);
            }
            "ack" => {
                let message = &self.held[&(terms["id"].clone(), terms["attempt"].clone())];
                self.simple.as_ref().unwrap().0.ack(message).await?;
            }
            "next" => return Ok(self.heard.as_ref().unwrap().recv().unwrap()),
            _ => panic!("this SDK has no {command}"),
        }
        Ok(Value::Null)
    }
}

#[tokio::main]
async fn main() {
    let mut driver = Driver::default();
    for line in io::stdin().lines() {
        let (command, terms): (String, Value) = serde_json::from_str(&line.unwrap()).unwrap();
        let answer = driver.perform(&command, &terms).await;
        println!("{}", json!(answer.map_err(|error| error.to_string())));
    }
}
