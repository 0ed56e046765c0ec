//! A bare Remoting client, for tests that need requests which no real client would make on demand.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, Read, Write},
    net::TcpStream,
    time::Instant,
};

use bytes::{Buf, BufMut};
use serde_json::{Value, json};

use crate::harness::{Broker, DEADLINE};

#[derive(Debug)]
pub struct Socket {
    pub stream: TcpStream,
    pub language: &'static str,
    opaque: i64,
    unclaimed: VecDeque<Frame>,
}

#[derive(Debug)]
pub struct Frame {
    pub header: Value,
    pub body: Vec<u8>,
}

#[derive(Debug)]
pub struct Record {
    pub queue: u32,
    pub offset: u64,
    pub number: u64,
    pub retries: u32,
    pub body: String,
    pub properties: BTreeMap<String, String>,
}

pub fn frame(header: &Value, body: &[u8]) -> Vec<u8> {
    let (header, mut frame) = (header.to_string(), Vec::new());
    frame.put_u32((4 + header.len() + body.len()) as u32);
    frame.put_u32(header.len() as u32);
    [&frame, header.as_bytes(), body].concat()
}

/// `fields`, with those of `more` over them.
pub fn with(mut fields: Value, more: Value) -> Value {
    fields.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    fields
}

/// The wire form of `name=value;name=value`.
pub fn properties(text: &str) -> String {
    text.replace('=', "\u{1}").replace(';', "\u{2}")
}

/// Names queue 0 of a topic, as group `g` reads it.
pub fn queue(topic: &str) -> Value {
    json!({"consumerGroup": "g", "topic": topic, "queueId": "0"})
}

/// A pull that brings its own filter, and is not held.
pub fn pulling(topic: &str, offset: u64) -> Value {
    let own =
        json!({"queueOffset": offset, "maxMsgNums": "32", "sysFlag": "4", "subscription": "*"});
    with(queue(topic), own)
}

impl Socket {
    pub fn to(broker: &Broker) -> Self {
        Self::at(broker.remoting_address())
    }

    pub fn at(address: &str) -> Self {
        Self::try_at(address).unwrap()
    }

    pub fn try_at(address: &str) -> io::Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_read_timeout(Some(DEADLINE))?;
        stream.set_nodelay(true)?;
        Ok(Self { stream, language: "JAVA", opaque: 0, unclaimed: VecDeque::new() })
    }

    /// Writes a request, and returns its opaque.
    pub fn post(&mut self, code: i32, flag: i32, fields: Value, body: &[u8]) -> i64 {
        self.try_post(code, flag, fields, body).unwrap()
    }

    fn try_post(&mut self, code: i32, flag: i32, fields: Value, body: &[u8]) -> io::Result<i64> {
        self.opaque += 1;
        let header = json!({
            "code": code, "flag": flag, "opaque": self.opaque, "version": 433,
            "language": self.language, "extFields": fields,
        });
        self.stream.write_all(&frame(&header, body))?;
        Ok(self.opaque)
    }

    pub fn call(&mut self, code: i32, fields: Value, body: &[u8]) -> Frame {
        self.try_call(code, fields, body).unwrap()
    }

    pub fn try_call(&mut self, code: i32, fields: Value, body: &[u8]) -> io::Result<Frame> {
        let opaque = self.try_post(code, 0, fields, body)?;
        self.try_response(opaque)
    }

    pub fn response(&mut self, opaque: i64) -> Frame {
        self.try_response(opaque).unwrap()
    }

    fn try_response(&mut self, opaque: i64) -> io::Result<Frame> {
        self.claim(|header| header["flag"] == 1 && header["opaque"] == opaque)
    }

    /// The broker's next request with this code.
    pub fn request(&mut self, code: i32) -> Frame {
        self.claim(|header| header["flag"] != 1 && header["code"] == code).unwrap()
    }

    fn claim(&mut self, wanted: impl Fn(&Value) -> bool) -> io::Result<Frame> {
        let (started, timeout) = (Instant::now(), self.stream.read_timeout()?);
        loop {
            if let Some(place) = self.unclaimed.iter().position(|frame| wanted(&frame.header)) {
                return Ok(self.unclaimed.remove(place).unwrap());
            }
            // The broker's own requests may keep any one read from timing out.
            if timeout.is_some_and(|timeout| started.elapsed() > timeout) {
                return Err(io::ErrorKind::TimedOut.into());
            }
            let mut length = [0; 4];
            self.stream.read_exact(&mut length)?;
            let mut bytes = vec![0; u32::from_be_bytes(length) as usize];
            self.stream.read_exact(&mut bytes)?;
            let (header, body) = bytes[4..].split_at((&bytes[..]).get_u32() as usize);
            let header = serde_json::from_slice(header).unwrap();
            self.unclaimed.push_back(Frame { header, body: body.into() });
        }
    }

    /// Waits for the broker to close the connection, and asserts that it sent nothing more.
    pub fn assert_closed(mut self) {
        match self.stream.read(&mut [0]) {
            Ok(bytes) => assert_eq!(bytes, 0, "the broker answered"),
            Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset),
        }
    }

    /// Sends to queue 0, with [`properties`]. Returns the number.
    pub fn send(&mut self, topic: &str, body: &str, properties: &str) -> u64 {
        let properties = self::properties(properties);
        let fields = json!({"a": "p", "b": topic, "d": "1", "e": "0", "i": properties});
        self.call(310, fields, body.as_bytes()).succeeded().number()
    }

    /// The first records from `offset` on, once there are any.
    pub fn await_records(&mut self, topic: &str, offset: u64) -> Vec<Record> {
        let held = json!({"sysFlag": "6", "suspendTimeoutMillis": "25000"});
        self.call(11, with(pulling(topic, offset), held), b"").succeeded().records()
    }

    /// Joins group `g`, with a filter for each topic. One with `=` in it is SQL.
    pub fn heartbeat(&mut self, client: &str, topics: &[(&str, &str)]) -> Frame {
        let subscriptions = topics.iter().map(|(topic, filter)| {
            let kind = if filter.contains('=') { "SQL92" } else { "TAG" };
            json!({"topic": topic, "subString": filter, "expressionType": kind, "subVersion": 100})
        });
        let consumer = json!({
            "groupName": "g", "messageModel": "CLUSTERING",
            "subscriptionDataSet": subscriptions.collect::<Value>(),
        });
        let body = json!({"clientID": client, "consumerDataSet": [consumer]});
        self.call(34, json!({}), body.to_string().as_bytes())
    }

    pub fn members(&mut self) -> Value {
        self.call(38, json!({"consumerGroup": "g"}), b"").json()["consumerIdList"].take()
    }

    pub fn offset(&mut self, topic: &str) -> String {
        self.call(14, queue(topic), b"").succeeded().field("offset").into()
    }

    /// Locks (41) or unlocks (42) queue 0 of topic `t`, and returns whether a lock was granted.
    pub fn lock(&mut self, code: i32, client: &str) -> bool {
        let queues = json!([{"brokerName": "apogee", "queueId": 0, "topic": "t"}]);
        let body = json!({"consumerGroup": "g", "clientId": client, "mqSet": queues});
        let answer = self.call(code, json!({}), body.to_string().as_bytes()).succeeded();
        code == 41 && answer.json()["lockOKMQSet"] == queues
    }
}

impl Frame {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        self.ended(0, &[])
    }

    /// Asserts its code, and that its remark holds all of `words`.
    #[track_caller]
    pub fn ended(self, code: i32, words: &[&str]) -> Self {
        assert_eq!(self.header["code"], code, "{}", self.header);
        let remark = self.header["remark"].as_str().unwrap_or_default();
        assert!(words.iter().all(|word| remark.contains(word)), "{words:?} in {remark}");
        self
    }

    #[track_caller]
    pub fn field(&self, name: &str) -> &str {
        self.header["extFields"][name].as_str().unwrap_or_else(|| panic!("{}", self.header))
    }

    /// That of the message whose send this answers.
    pub fn number(&self) -> u64 {
        u64::from_str_radix(&self.field("msgId")[16..], 16).unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("{}", self.header))
    }

    pub fn records(&self) -> Vec<Record> {
        let (mut rest, mut records) = (&self.body[..], Vec::new());
        let text = |rest: &mut &[u8], length_bytes| {
            let bytes = rest.get_uint(length_bytes) as usize;
            String::from_utf8(rest.copy_to_bytes(bytes).into()).unwrap()
        };
        while !rest.is_empty() {
            let mut head = rest.split_off(..84).unwrap();
            let (queue, offset) = ((&head[12..]).get_u32(), (&head[20..]).get_u64());
            let (number, retries) = ((&head[28..]).get_u64(), (&head[72..]).get_u32());
            let (body, _topic, properties) =
                (text(&mut rest, 4), text(&mut rest, 1), text(&mut rest, 2));
            head.advance(4);
            let checksum = crc32fast::hash(body.as_bytes()) & 0x7FFF_FFFF;
            assert_eq!((head.get_u32(), head.get_u32()), (0xDAA3_20A7, checksum));
            let pairs = properties.split('\u{2}').filter_map(|pair| pair.split_once('\u{1}'));
            let properties = pairs.map(|(name, value)| (name.into(), value.into())).collect();
            records.push(Record { queue, offset, number, retries, body, properties });
        }
        records
    }

    pub fn bodies(&self) -> Vec<String> {
        self.records().into_iter().map(|record| record.body).collect()
    }
}
