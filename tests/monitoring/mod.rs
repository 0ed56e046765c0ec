//! The HTTP port and the log: the JSON API, metrics, health checks and the console in a browser.

mod api;
mod browser;
mod logs;
mod metrics;
mod unacked;

use std::{
    io::{Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
};

use serde_json::Value;

use crate::harness::{Broker, DEADLINE};

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub head: String,
    pub body: String,
}

/// Sends one request, such as `GET /`. It names the address as its host unless `headers` do.
pub fn request(address: &str, line: &str, headers: &[&str], body: &str) -> Answer {
    let mut text = format!("{line} HTTP/1.1\r\nconnection: close\r\n");
    if !headers.iter().any(|header| header.starts_with("host:")) {
        text += &format!("host: {address}\r\n");
    }
    text.extend(headers.iter().flat_map(|header| [header, "\r\n"]));
    text += &format!("content-length: {}\r\n\r\n{body}", body.len());
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    // The broker may answer, and close, before it has read a request that it refuses.
    socket.write_all(text.as_bytes()).ok();
    let mut answer = Vec::new();
    socket.read_to_end(&mut answer).ok();
    let (head, body) = str::from_utf8(&answer).unwrap().split_once("\r\n\r\n").expect("an answer");
    Answer { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
}

impl Answer {
    /// Asserts its status, and that its body has `words`.
    #[track_caller]
    pub fn is(self, status: u16, words: &str) -> Self {
        assert!(self.status == status && self.body.contains(words), "{words:?} in {self:?}");
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

const JSON: &str = "content-type: application/json";

impl Broker {
    pub fn get(&self, path: &str) -> Answer {
        request(self.http_address(), &format!("GET {path}"), &[], "")
    }

    pub fn post(&self, method: &str, body: impl ToString) -> Answer {
        request(self.http_address(), &format!("POST /api/{method}"), &[JSON], &body.to_string())
    }
}

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}
