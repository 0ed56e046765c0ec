//! Writes messages to standard output, one a line and a whole batch in one call.
//!
//! A pipe or a file gets exact bytes. A terminal gets control characters as escapes.

use std::{
    fs::File,
    future::pending,
    io::{self, IsTerminal, Write},
    mem,
    os::fd::AsFd,
    sync::Arc,
};

use anyhow::Result;
use apogee_client::Received;
use base64::{Engine, prelude::BASE64_STANDARD};
use tokio::{io::Interest, net::unix::pipe};

use super::{
    output::{escape, write_error},
    record::{BodyForm, Envelope, Record},
};

#[derive(Debug)]
pub struct Printer {
    json: bool,
    form: BodyForm,
    is_terminal: bool,
    /// Standard output without its line buffer and its lock.
    output: Arc<File>,
    /// Absent for a file, which cannot be watched and has no reader to lose.
    watched: Option<pipe::Sender>,
    buffer: Vec<u8>,
}

impl Printer {
    pub fn new(json: bool, form: BodyForm) -> Result<Self> {
        let output = File::from(io::stdout().as_fd().try_clone_to_owned().map_err(write_error)?);
        // The checked constructor would make the pipe non-blocking, for other processes too.
        let watched = output.try_clone().and_then(pipe::Sender::from_file_unchecked).ok();
        Ok(Self {
            json,
            form,
            is_terminal: output.is_terminal(),
            output: Arc::new(output),
            watched,
            buffer: Vec::new(),
        })
    }

    pub fn is_terminal(&self) -> bool {
        self.is_terminal
    }

    /// Returns when the output is a pipe that nobody reads any more.
    pub async fn closed(&self) {
        match &self.watched {
            Some(output) if output.ready(Interest::ERROR).await.is_ok() => {}
            _ => pending().await,
        }
    }

    /// Returns the number of bytes once the system has all of them.
    pub async fn print(&mut self, messages: &[Received]) -> Result<usize> {
        let (mut buffer, output) = (mem::take(&mut self.buffer), self.output.clone());
        buffer.clear();
        messages.iter().try_for_each(|message| self.add_line(&mut buffer, message))?;
        let write = move || (&*output).write_all(&buffer).map(|()| buffer);
        self.buffer = tokio::task::spawn_blocking(write).await?.map_err(write_error)?;
        Ok(self.buffer.len())
    }

    fn add_line(&self, buffer: &mut Vec<u8>, message: &Received) -> Result<()> {
        let start = buffer.len();
        if self.json {
            let envelope = Envelope {
                id: &message.id(),
                topic: message.topic(),
                queue: message.queue(),
                offset: Some(message.offset()),
                stored_at_ms: message.stored_at_ms(),
                attempt: Some(message.attempt()).filter(|&attempt| attempt > 0),
            };
            serde_json::to_writer(
                &mut *buffer,
                &Record::new(envelope, &message.view(), self.form),
            )?;
        } else if self.form == BodyForm::Base64 {
            buffer.resize(start + message.body().len().div_ceil(3) * 4, 0);
            BASE64_STANDARD.encode_slice(message.body(), &mut buffer[start..])?;
        } else {
            buffer.extend_from_slice(message.body());
        }
        if self.is_terminal {
            let raw = buffer.split_off(start);
            buffer.extend_from_slice(escape(raw).as_bytes());
        }
        buffer.push(b'\n');
        Ok(())
    }
}
