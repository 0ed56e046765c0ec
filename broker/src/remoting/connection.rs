//! One task for each connection: it reads many frames at once and writes many answers at once.
//!
//! Every request begins in the order of arrival. One that has to wait does so aside: a send in a
//! line of confirmations, a pull among the held ones, and any other in a task. While a client does
//! not take its answers, or has too many requests waiting, nothing more is read from it.

use std::{
    future::poll_fn,
    io,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::{Buf, BytesMut};
use futures_util::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use tokio::{
    io::{AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::OwnedSemaphorePermit,
    task::{JoinSet, coop::unconstrained},
    time::Instant,
};

use super::{
    Front,
    codes::request,
    frame::{self, Command, Malformed, RESPONSE},
    pull::{self, Pulls},
    reply::{Answer, Refusal, Ticket},
    send::Sends,
    session::Session,
    signature,
};
use crate::{
    engine::pulling::roster::{Link, SILENCE_MAX},
    transport::{Account, Reservation, Slot, Stalled, Stream},
};

const READ_BYTES_MIN: usize = 4 << 10;
/// What a connection reads at once and keeps in each buffer; and the same for a wide one. A larger
/// frame first waits for room among the requests of all connections.
const NARROW_BYTES: usize = 8 << 10;
const WIDE_BYTES: usize = 512 << 10;
/// With this many bytes unwritten, no more answers are made.
pub const UNWRITTEN_BYTES_MAX: usize = 1 << 20;
/// What a connection may hold each way before a request of it is let in, if the broker has users.
const STRANGER_BYTES_MAX: usize = 16 << 10;
/// Of the larger first requests of all such connections together.
pub const STRANGERS_BYTES_MAX: usize = 128 << 20;
const TASKS_MAX: usize = 256;
/// Of the requests that those tasks hold.
const TASK_BYTES_MAX: usize = 16 << 20;
/// A connection that has been quiet for this long gives its buffers back.
const QUIET: Duration = Duration::from_secs(10);

/// Why the broker ends a connection.
#[derive(Debug, thiserror::Error)]
enum End {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("it ended in the middle of a frame")]
    CutShort,
    #[error("for {} s it has not finished a frame or not read its answers", SILENCE_MAX.as_secs())]
    Stalled,
    #[error("the client would mistake a refusal for an answer: {0}")]
    HungUp(String),
    #[error("its requests come from two users; give each client its own instance name")]
    TwoUsers,
    #[error("it has not signed in, and such connections hold too much; try again")]
    Strangers,
    #[error(transparent)]
    CutOff(#[from] Stalled),
    #[error(transparent)]
    Socket(#[from] io::Error),
}

/// What a task leaves for its connection.
enum Done {
    Answered { ticket: Ticket, answer: Answer, request_bytes: usize },
    Read(pull::Read),
}

/// How many bytes have crossed the socket, and which way.
enum Moved {
    Out(usize),
    In(usize),
}

struct Connection {
    session: Arc<Session>,
    account: Arc<Account>,
    wide: Option<Slot>,
    /// For the frame that is being read, if it is large.
    reservation: Option<Reservation>,
    reserving: Option<BoxFuture<'static, Reservation>>,
    out: Vec<u8>,
    /// How much of `out` the account knows of.
    charged_bytes: usize,
    sends: Sends,
    pulls: Pulls,
    tasks: JoinSet<Done>,
    task_bytes: usize,
    heard: Instant,
    /// Its share of [`STRANGERS_BYTES_MAX`].
    first_request: Option<OwnedSemaphorePermit>,
    /// Resolves when its user loses a right. The client then connects anew, and joins what it may.
    narrowed: BoxFuture<'static, ()>,
}

pub(super) async fn serve(front: Arc<Front>, link: Link, mut stream: Stream) {
    let (peer, account) = (stream.ends().peer, stream.account().clone());
    let session = Session::open(front, link, stream.ends());
    let mut connection = Connection {
        sends: Sends::new(session.clone()),
        pulls: Pulls::new(session.clone(), account.clone()),
        session,
        account: account.clone(),
        wide: None,
        reservation: None,
        reserving: None,
        charged_bytes: 0,
        out: Vec::new(),
        tasks: JoinSet::new(),
        task_bytes: 0,
        heard: Instant::now(),
        first_request: None,
        narrowed: std::future::pending().boxed(),
    };
    let ended = tokio::select! {
        biased;
        ended = connection.run(&mut stream) => ended,
        stalled = account.cut_off() => Err(stalled.into()),
    };
    // A one-way request takes effect even though its client has gone.
    connection.tasks.detach_all();
    connection.session.close();
    match ended {
        Ok(()) | Err(End::Socket(_)) => {}
        Err(reason) => tracing::warn!(%peer, "closed a Remoting connection: {reason}"),
    }
}

/// Writes some of `out` or reads into `input`, whichever the socket is first ready for.
fn poll_move(
    context: &mut Context<'_>,
    stream: &mut Stream,
    out: &[u8],
    input: Option<&mut BytesMut>,
) -> Poll<io::Result<Moved>> {
    if out.is_empty() {
        // A flush that has to wait is polled again, and holds up no read meanwhile.
        let _ = Pin::new(&mut *stream).poll_flush(context)?;
    } else if let Poll::Ready(bytes) = Pin::new(&mut *stream).poll_write(context, out)? {
        return Poll::Ready(Ok(Moved::Out(bytes)));
    }
    input
        .map_or(Poll::Pending, |input| pin!(stream.read_buf(input)).poll(context).map_ok(Moved::In))
}

impl Connection {
    async fn run(&mut self, stream: &mut Stream) -> Result<(), End> {
        let (session, account) = (self.session.clone(), self.account.clone());
        let mut stopping = pin!(session.front.gate.stopping());
        let mut alarm = pin!(tokio::time::sleep(QUIET));
        let (mut input, mut read_bytes) = (BytesMut::new(), READ_BYTES_MIN);
        let mut open = true;
        loop {
            let starved = self.take_frames(&mut input).await?;
            if session.caller.get().is_none() && session.front.gate.has_users() {
                self.bound_stranger(&input)?;
            }
            self.sends.confirm(&mut self.out);
            while let Some(read) = self.pulls.advance(&mut self.out) {
                self.start(read.map(Done::Read).boxed())?;
            }
            self.charge();
            if !self.out.is_empty()
                && let Some(written) = unconstrained(stream.write(&self.out)).now_or_never()
            {
                self.drop_written(written?);
                if !starved && self.takes_requests() || self.pulls.can_advance(&self.out) {
                    tokio::task::consume_budget().await;
                    continue;
                }
            }
            if !starved && self.takes_requests() {
                continue;
            }
            if !open && self.sends.is_empty() && self.tasks.is_empty() {
                let rest = tokio::time::timeout(QUIET, async {
                    stream.write_all(&self.out).await?;
                    stream.shutdown().await
                });
                return Ok(rest.await.map_err(|_| End::Stalled)??);
            }
            if let Some(due) = self.pulls.next_timeout().filter(|&due| due < alarm.deadline()) {
                alarm.as_mut().reset(due);
            }
            let has_room = self.out.len() < UNWRITTEN_BYTES_MAX;
            let reads = open && starved && self.make_room(&mut input, read_bytes)?;
            let awaits_room = self.pulls.has_work(&self.out);
            let moved = poll_fn(|context| {
                poll_move(context, stream, &self.out, reads.then_some(&mut input))
            });
            tokio::select! {
                biased;
                () = self.sends.confirmed(), if !self.sends.is_empty() => {}
                Some(done) = self.tasks.join_next(), if has_room => {
                    self.finish(done.expect("a request's task does not panic"))?;
                }
                () = self.pulls.woken() => {}
                () = account.room(true), if awaits_room => {}
                Some(reservation) = OptionFuture::from(self.reserving.as_mut()) => {
                    (self.reservation, self.reserving) = (Some(reservation), None);
                }
                () = session.mailed.notified(), if has_room => {
                    let mail = session.take_mail();
                    self.out.extend(mail.frames);
                    if mail.moved {
                        self.pulls.wake_all();
                    }
                }
                () = &mut alarm => {
                    let now = Instant::now();
                    if now >= self.heard + SILENCE_MAX {
                        let idle = input.is_empty() && self.out.is_empty();
                        return if idle { Ok(()) } else { Err(End::Stalled) };
                    }
                    if now >= self.heard + QUIET && input.is_empty() {
                        (input, read_bytes) = (BytesMut::new(), READ_BYTES_MIN);
                        self.out.shrink_to_fit();
                        self.wide = None;
                        self.pulls.keep_at_most(0);
                    }
                    self.pulls.handle_timeouts(now);
                    alarm.as_mut().reset(now + QUIET);
                }
                _ = &mut stopping, if open => open = false,
                () = &mut self.narrowed, if open => open = false,
                moved = moved => match moved? {
                    Moved::Out(bytes) => self.drop_written(bytes),
                    Moved::In(0) if input.is_empty() => open = false,
                    Moved::In(0) => return Err(End::CutShort),
                    Moved::In(bytes) => {
                        read_bytes = read_bytes.max(bytes * 2).min(self.allowance(bytes * 2) / 2);
                        if let Some(reservation) = &mut self.reservation {
                            let is_whole = frame::frame_bytes(&input)? <= Some(input.len());
                            reservation.note_arrived(bytes, is_whole);
                        }
                    }
                },
            }
        }
    }

    /// How much a buffer may hold. The connection becomes wide if it needs to, and can.
    fn allowance(&mut self, wanted_bytes: usize) -> usize {
        if wanted_bytes >= NARROW_BYTES && self.wide.is_none() {
            self.wide = self.account.widen();
        }
        if self.wide.is_some() { WIDE_BYTES } else { NARROW_BYTES }
    }

    /// Readies `input` for a read. False while the frame that it begins must wait for room.
    fn make_room(&mut self, input: &mut BytesMut, read_bytes: usize) -> Result<bool, End> {
        let bytes = frame::frame_bytes(input)?.unwrap_or(0);
        if bytes <= self.allowance(bytes) || self.first_request.is_some() {
            input.reserve(read_bytes);
            return Ok(true);
        }
        if self.reservation.is_none() && self.reserving.is_none() {
            self.reservation = self.account.try_reserve(bytes);
            if self.reservation.is_none() {
                self.reserving = Some(self.account.clone().reserve(bytes).boxed());
            }
        }
        input.reserve(if self.reservation.is_some() { bytes - input.len() } else { 0 });
        Ok(self.reservation.is_some())
    }

    fn charge(&mut self) {
        if self.out.len() > self.charged_bytes {
            self.account.note_unsent(self.out.len() - self.charged_bytes);
            self.charged_bytes = self.out.len();
            let kept_bytes = self.allowance(self.out.len()) * 2;
            self.pulls.keep_at_most(kept_bytes);
        }
    }

    fn drop_written(&mut self, bytes: usize) {
        self.out.drain(..bytes);
        self.charged_bytes -= bytes;
        self.account.note_sent(bytes);
        let kept_bytes = self.allowance(self.out.capacity()) * 2;
        if self.out.capacity() > kept_bytes.max(self.out.len() * 2) {
            self.out.shrink_to_fit();
        }
    }

    /// A signature covers the body, so a stranger's frame must be read before it can be refused.
    fn bound_stranger(&mut self, input: &[u8]) -> Result<(), End> {
        let bytes = frame::frame_bytes(input)?.unwrap_or(0);
        if bytes > STRANGER_BYTES_MAX && self.first_request.is_none() {
            let share = self.session.front.strangers.clone().try_acquire_many_owned(bytes as u32);
            self.first_request = Some(share.map_err(|_| End::Strangers)?);
        }
        if self.out.len() > STRANGER_BYTES_MAX { Err(End::Strangers) } else { Ok(()) }
    }

    fn takes_requests(&self) -> bool {
        self.out.len() < UNWRITTEN_BYTES_MAX
            && (self.out.is_empty() || self.account.has_room(false))
            && self.tasks.len() < TASKS_MAX
            && self.task_bytes < TASK_BYTES_MAX
            && self.sends.has_room()
    }

    /// Begins the requests that have arrived, as far as there is room. True if none is left.
    async fn take_frames(&mut self, input: &mut BytesMut) -> Result<bool, End> {
        let mut first = true;
        while let Some(bytes) = frame::frame_bytes(input)?.filter(|&bytes| bytes <= input.len()) {
            if !self.takes_requests() {
                return Ok(false);
            }
            if std::mem::take(&mut first) {
                self.heard = Instant::now();
            }
            self.handle(&input[..bytes]).await?;
            input.advance(bytes);
            self.reserving = None;
            if self.first_request.take().is_some() | self.reservation.take().is_some() {
                *input = BytesMut::from(&input[..]);
            }
        }
        Ok(true)
    }

    async fn handle(&mut self, frame: &[u8]) -> Result<(), End> {
        let command = Command::parse(frame)?;
        let ticket = Ticket::of(&command);
        if command.flag & RESPONSE != 0 {
            self.session.handle_response(&command);
            return Ok(());
        }
        let Session { front, ends, caller: first, .. } = &*self.session;
        // Hanging up sends a client to its next name server, or makes it dial the broker anew.
        let is_route =
            matches!(command.code, request::ROUTE | request::CLUSTER | request::GET_VALUE);
        if let Err(error) =
            if is_route { front.gate.leader().map(drop) } else { front.gate.check_leads() }
        {
            let answer =
                Err(Refusal::from(error).hanging_up(is_route || command.mistakes_refusals()));
            return self.finish(Done::Answered { ticket, answer, request_bytes: 0 });
        }
        match (signature::sign_in(&front.gate, *ends, &command), first.get()) {
            (Ok(caller), Some(first)) if caller.name() == first.name() => {}
            (Ok(_), Some(_)) => return Err(End::TwoUsers),
            (Ok(caller), None) => self.narrowed = first.get_or_init(|| caller).narrowed().boxed(),
            (Err(error), _) => {
                let answer = Err(Refusal::from(error).hanging_up(command.mistakes_refusals()));
                return self.finish(Done::Answered { ticket, answer, request_bytes: 0 });
            }
        }
        let begun = match command.code {
            request::SEND | request::SEND_SHORT | request::SEND_BATCH => {
                self.sends.begin(&command, &mut self.out).await
            }
            request::PULL | request::LITE_PULL => self.pulls.begin(&command, self.heard),
            _ => {
                let (session, frame) = (self.session.clone(), frame.to_vec());
                self.task_bytes += frame.len();
                return self.start(Box::pin(async move {
                    let command = Command::parse(&frame).expect("it was parsed before");
                    let answer = super::answer(&session, &command).await;
                    Done::Answered { ticket, answer, request_bytes: frame.len() }
                }));
            }
        };
        if let Err(refusal) = begun {
            ticket.refuse(&mut self.out, &refusal);
        }
        Ok(())
    }

    /// Runs `work` up to its first wait, and the rest of it in a task.
    fn start(&mut self, mut work: Pin<Box<dyn Future<Output = Done> + Send>>) -> Result<(), End> {
        match unconstrained(work.as_mut()).now_or_never() {
            Some(done) => self.finish(done),
            None => {
                self.tasks.spawn(work);
                Ok(())
            }
        }
    }

    fn finish(&mut self, done: Done) -> Result<(), End> {
        match done {
            Done::Read(read) => self.pulls.finish(read),
            Done::Answered { ticket, answer, request_bytes } => {
                self.task_bytes -= request_bytes;
                match answer {
                    Ok(reply) => ticket.reply(&mut self.out, &reply),
                    Err(refusal) if refusal.hangs_up => return Err(End::HungUp(refusal.remark)),
                    Err(refusal) => ticket.refuse(&mut self.out, &refusal),
                }
            }
        }
        Ok(())
    }
}
