//! `apogee topic import`.
//!
//! A thread reads and checks lines while this one keeps batches in flight, as in `send --lines`.
//! The broker refuses a batch as a whole, so each message passes the engine's own check here first:
//! a bad line is then named, everything before it is stored, and nothing after it.

mod line;

use std::{
    fs::File,
    io::{self, IsTerminal, Read},
    mem,
    path::PathBuf,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use apogee_broker::engine::{Settings, intake, limits::QUEUES_MAX};
use apogee_client::{
    Message,
    proto::{ErrorCode, PutTopicRequest, Topic, TopicSettings},
};
use apogee_proto::batch;
use apogee_storage::Timestamp;
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::json;
use tokio::{runtime::Handle, sync::mpsc};

use self::line::Line;
use crate::cli::{
    Session,
    lines::{Lines, LinesError},
    output::{self, Format, count},
    send::{self, Chunk},
    session::has_code,
    topic,
};

/// A byte of body takes at most this many in a line: as an escape, and once more in Base64.
const LINE_BYTES_PER_BYTE: usize = 8;
const OTHER_FIELDS_BYTES: usize = 256 << 10;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// If it does not exist, it is created with the queues that the lines name
    name: String,
    /// Without it, standard input
    file: Option<PathBuf>,
    /// Leave out the lines before this one, as after an import that stopped
    #[arg(long, value_name = "N", default_value_t = 1)]
    from_line: u64,
    /// Bodies are in Base64, as `consume --json --base64` prints them
    #[arg(long)]
    base64: bool,
    #[command(flatten)]
    format: Format,
}

impl Args {
    pub async fn run(self, session: &Session) -> Result<()> {
        let input: Box<dyn Read + Send> = match self.file.as_ref().filter(|file| *file != "-") {
            Some(file) => Box::new(
                File::open(file).with_context(|| format!("cannot read {}", file.display()))?,
            ),
            None => {
                if io::stdin().is_terminal() {
                    output::note("type one JSON object a line, then Ctrl-D");
                }
                Box::new(io::stdin())
            }
        };
        let (name, format) = (self.name.clone(), self.format);
        let (sender, chunks) = mpsc::channel(send::READ_AHEAD_BATCHES);
        let mut importer = Importer::new(self, session.clone(), sender);
        thread::spawn(move || {
            let read = importer.read(input);
            importer.hand_over();
            read.err().map(|error| importer.sender.blocking_send(Err(error)))
        });
        let imported = send::send_lines(&session.client, &name, chunks).await?;
        format.report(
            format_args!("imported {} into topic {name}", count(imported, "message")),
            json!({"topic": name, "imported": imported}),
        )
    }
}

/// The topic's queues.
#[derive(Clone, Copy)]
struct Shape {
    queues: u32,
    order_queues: u32,
    is_new: bool,
}

struct Importer {
    args: Args,
    session: Session,
    runtime: Handle,
    settings: Settings,
    /// Known from the first message on.
    shape: Option<Shape>,
    chunk: Chunk,
    chunk_queue: Option<u32>,
    sender: mpsc::Sender<Result<Chunk>>,
}

impl Importer {
    fn new(args: Args, session: Session, sender: mpsc::Sender<Result<Chunk>>) -> Self {
        let message_bytes_max = session.client.description().max_message_bytes as usize;
        Self {
            args,
            session,
            runtime: Handle::current(),
            settings: Settings {
                message_bytes_max,
                delay_max: Duration::MAX,
                ..Settings::default()
            },
            shape: None,
            chunk: Chunk::default(),
            chunk_queue: None,
            sender,
        }
    }

    fn read(&mut self, input: impl Read) -> Result<()> {
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(input);
        let limit_bytes =
            self.settings.message_bytes_max * LINE_BYTES_PER_BYTE + OTHER_FIELDS_BYTES;
        let (mut lines, mut more) = (Lines::new(text, limit_bytes), true);
        while more && !self.sender.is_closed() {
            let mut added = Ok(());
            let read = lines.read(|number, line| {
                if added.is_ok() && number >= self.args.from_line && !line.trim_ascii().is_empty() {
                    added = self.add(number, line).with_context(|| {
                        format!("line {number} is refused (mend it, and go on with --from-line {number})")
                    });
                }
            });
            added?;
            more = read.map_err(|error| match error {
                LinesError::TooLong { number, .. } => anyhow!(
                    "line {number} is longer than any message that this broker takes; write one \
                     JSON object a line, or start the broker with a larger --max-message-size"
                ),
                LinesError::Read(cause) => anyhow!("cannot read the input: {cause}"),
                other => other.into(),
            })?;
            self.hand_over();
        }
        Ok(())
    }

    fn add(&mut self, number: u64, text: &[u8]) -> Result<()> {
        let line = Line::parse(text, self.args.base64)?;
        let mut encoded = Vec::with_capacity(batch::pushed_len(&line.message));
        batch::push(&mut encoded, &line.message);
        let encoded_bytes = encoded.len();
        let terms = intake::Terms {
            settings: &self.settings,
            now: Timestamp(0),
            order_queues: 1,
            queue: None,
            independent: false,
            transactional: false,
        };
        intake::check(encoded.into(), terms)?;

        let queue = self.choose_queue(&line)?;
        if queue != self.chunk_queue
            || !self.chunk.has_room(encoded_bytes, self.session.client.description())
        {
            self.hand_over();
        }
        self.chunk_queue = queue;
        self.chunk.note(number, line.message.body.len());
        self.chunk.batch.push(queue.into_iter().fold(line.message.into(), Message::queue));
        Ok(())
    }

    /// A message keeps its queue, unless later sends with its order key might go to another.
    fn choose_queue(&mut self, line: &Line) -> Result<Option<u32>> {
        let mut shape = self.shape.map_or_else(|| self.find(line.order_queues), Ok)?;
        let is_rehashed =
            !line.message.order_key.is_empty() && line.order_queues != Some(shape.order_queues);
        let queue = line.queue.filter(|_| !is_rehashed);
        let needed = queue.unwrap_or(0).saturating_add(1).max(shape.order_queues);
        if needed > shape.queues {
            let name = &self.args.name;
            ensure!(
                needed <= QUEUES_MAX,
                "it needs {needed} queues, and a topic may have {QUEUES_MAX}"
            );
            ensure!(
                shape.is_new,
                "it is for queue {}, and topic {name} has {}; add more with \
                 `apogee topic edit {name} --queues {needed}`",
                needed - 1,
                count(shape.queues.into(), "queue")
            );
            self.grow(shape.order_queues, needed)?;
            shape.queues = needed;
        }
        self.shape = Some(shape);
        Ok(queue)
    }

    /// A new topic of one queue is left to the first send, so that a refused import makes none.
    fn find(&self, order_queues: Option<u32>) -> Result<Shape> {
        match self.runtime.block_on(topic::get(&self.session, &self.args.name)) {
            Ok(Topic { settings, order_queues, .. }) => Ok(Shape {
                queues: settings.unwrap_or_default().queues(),
                order_queues,
                is_new: false,
            }),
            Err(error) if has_code(&error, ErrorCode::NotFound) => Ok(Shape {
                queues: 1,
                order_queues: order_queues.unwrap_or(1).max(1),
                is_new: true,
            }),
            Err(error) => Err(error),
        }
    }

    /// Order keys hash over the queues that a topic is created with, so that takes two steps.
    fn grow(&self, order_queues: u32, queues: u32) -> Result<()> {
        let with = |queues| PutTopicRequest {
            name: self.args.name.clone(),
            settings: Some(TopicSettings { queues: Some(queues), ..Default::default() }),
        };
        let (session, mut admin) = (&self.session, self.session.client.admin());
        self.runtime.block_on(async {
            match session.call(admin.create_topic(with(order_queues))).await {
                Err(error) if !has_code(&error, ErrorCode::AlreadyExists) => Err(error),
                Ok(_) if queues == order_queues => Ok(()),
                _ => session.call(admin.update_topic(with(queues))).await.map(drop),
            }
        })
    }

    fn hand_over(&mut self) {
        if !self.chunk.batch.is_empty() {
            self.sender.blocking_send(Ok(mem::take(&mut self.chunk))).ok();
        }
    }
}
