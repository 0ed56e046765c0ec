//! Pulls: one connection's reading, from a request's arrival to its records.
//!
//! A pull with nothing to read is *held*, which costs nothing until its topic changes. Clients ask
//! for a few messages at a time, so a backlog is read ahead in pages and handed out from there.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use apogee_proto::{batch, v1};
use apogee_storage::{QueueId, TopicId};
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::Instant;

use super::{
    codes::outcome,
    connection::UNWRITTEN_BYTES_MAX,
    frame::Command,
    record::Records,
    reply::{BODY_BYTES_MAX, FieldWriter, Refusal, Ticket},
    session::Session,
    shapes,
};
use crate::{
    engine::{
        self,
        access::Need,
        excerpt::Single,
        filter::{Filter, Test},
        ledger::{Bounds, SubscriptionName},
        limits,
        pulling::roster::Interest,
    },
    node::{GroupQueue, QueueState, Watcher},
    transport::Account,
};

const HAS_COMMIT: i32 = 1;
const MAY_WAIT: i32 = 2;
const HAS_FILTER: i32 = 4;

/// Of the pulls on one connection that are not yet answered.
const PULLS_MAX: usize = 65_536;
const READS_MAX: usize = 32;
/// Clients give up on a pull after 30 s.
const HOLD_MAX: Duration = Duration::from_secs(25);
const MESSAGES_MAX: u64 = 4096;
const BYTES_DEFAULT: usize = 256 << 10;
const BYTES_MAX: usize = 4 << 20;
const PAGE_MESSAGES: u64 = 2048;
const PAGE_BYTES: usize = 512 << 10;
const PAGES_MAX: usize = 64;
/// How long a page is kept, and so how long after its expiry a message can still be handed out.
const PAGE_AGE_MAX: Duration = Duration::from_secs(1);

#[derive(Debug)]
struct Pull {
    ticket: Ticket,
    group: String,
    topic: String,
    queue: u32,
    offset: u64,
    messages_max: u64,
    bytes_max: usize,
    held_until: Option<Instant>,
    /// The filter, if the pull brings its own.
    filter: Option<Arc<Filter>>,
    version: i64,
    by_tags: bool,
}

/// Messages that were read from a queue and not yet handed out.
#[derive(Debug)]
struct Page {
    runs: VecDeque<v1::Run>,
    next_offset: u64,
    filter: Arc<Filter>,
    stale_at: Instant,
}

/// A pull with what was read for it.
#[derive(Debug)]
pub struct Read {
    pull: Pull,
    state: QueueState,
    page: engine::Result<Page>,
}

#[derive(Debug)]
pub(super) struct Pulls {
    session: Arc<Session>,
    account: Arc<Account>,
    /// Those whose messages are read, and wait for room to be written.
    loaded: VecDeque<Read>,
    /// Those to be looked at next.
    ready: VecDeque<Pull>,
    /// A topic is listed for as long as it is watched. Each pull has its queue's last known bounds.
    held: BTreeMap<TopicId, Vec<(Pull, Bounds)>>,
    watchers: FuturesUnordered<BoxFuture<'static, (TopicId, Watcher)>>,
    unanswered: usize,
    reads: usize,
    /// Pages are large buffers, which not every connection may keep.
    pages_max: usize,
    /// By the offset of the pull that would get them.
    pages: BTreeMap<(TopicId, QueueId, u64), Page>,
    next_timeout: Option<Instant>,
    unfiltered: Arc<Filter>,
    records: Vec<u8>,
}

impl Pull {
    fn place(&self) -> GroupQueue<'_> {
        GroupQueue { group: &self.group, topic: &self.topic, queue: self.queue }
    }
}

impl Pulls {
    pub fn new(session: Arc<Session>, account: Arc<Account>) -> Self {
        Self {
            session,
            account,
            loaded: VecDeque::new(),
            ready: VecDeque::new(),
            held: BTreeMap::new(),
            watchers: FuturesUnordered::new(),
            unanswered: 0,
            reads: 0,
            pages_max: 0,
            pages: BTreeMap::new(),
            next_timeout: None,
            unfiltered: Arc::default(),
            records: Vec::new(),
        }
    }

    /// Takes a pull, and its commit: applied when the pull wakes, that would undo later ones.
    pub fn begin(&mut self, command: &Command<'_>, now: Instant) -> Result<(), Refusal> {
        if self.unanswered >= PULLS_MAX {
            let remark = format!("a connection may have {PULLS_MAX} pulls waiting; open another");
            return Err(Refusal::new(outcome::FAILED, remark));
        }
        let (group, topic) = (command.text("consumerGroup")?, command.text("topic")?);
        limits::check_group_name("group", group)?;
        limits::check_topic_name(topic)?;
        let flags: i32 = command.optional("sysFlag")?.unwrap_or(0);
        let positive =
            |name| Ok::<_, Refusal>(command.optional::<i64>(name)?.filter(|&own| own > 0));
        let hold_ms = positive("suspendTimeoutMillis")?.filter(|_| flags & MAY_WAIT != 0);
        let kind = command.get("expressionType");
        let filter = || shapes::filter(kind, command.get("subscription").unwrap_or_default());
        let pull = Pull {
            ticket: Ticket::of(command),
            group: group.into(),
            topic: topic.into(),
            queue: command.required("queueId")?,
            // One below zero wraps around, and so is told where the queue lies.
            offset: command.required::<i64>("queueOffset")?.cast_unsigned(),
            messages_max: (positive("maxMsgNums")?.unwrap_or(1) as u64).min(MESSAGES_MAX),
            bytes_max: positive("maxMsgBytes")?
                .map_or(BYTES_DEFAULT, |own| BYTES_MAX.min(own as usize)),
            held_until: hold_ms.map(|ms| now + Duration::from_millis(ms as u64).min(HOLD_MAX)),
            filter: (flags & HAS_FILTER != 0).then(filter).transpose()?.map(Arc::new),
            version: command.optional("subVersion")?.unwrap_or(0),
            by_tags: shapes::is_tags(kind),
        };
        if flags & HAS_COMMIT != 0
            && let Ok(offset) = command.required::<i64>("commitOffset")?.try_into()
        {
            self.session.caller().note_offset(self.session.link, pull.place(), offset)?;
        }
        self.unanswered += 1;
        self.ready.push_back(pull);
        Ok(())
    }

    /// Whether only the memory of all connections could keep it from advancing.
    pub fn has_work(&self, out: &[u8]) -> bool {
        let may_read = !self.ready.is_empty() && self.reads < READS_MAX;
        (may_read || !self.loaded.is_empty()) && out.len() < UNWRITTEN_BYTES_MAX
    }

    pub fn can_advance(&self, out: &[u8]) -> bool {
        self.has_work(out) && self.account.has_room(true)
    }

    /// Reads ahead only if `bytes` would hold a page, and frees a buffer that has outgrown them.
    pub fn keep_at_most(&mut self, bytes: usize) {
        self.pages_max = if bytes >= PAGE_BYTES { PAGES_MAX } else { 0 };
        if self.records.capacity() > bytes {
            self.records = Vec::new();
        }
    }

    fn has_room_for_page(&self, pages_coming: usize) -> bool {
        self.pages.len() + pages_coming < self.pages_max && self.account.may_read_ahead()
    }

    /// Answers or holds pulls, until one needs a read. Pass the result of that to [`Self::finish`].
    pub fn advance(&mut self, out: &mut Vec<u8>) -> Option<impl Future<Output = Read> + use<>> {
        while self.can_advance(out) {
            if let Some(Read { pull, state, page }) = self.loaded.pop_front() {
                self.reads -= 1;
                match page {
                    Ok(page) => self.hand_out(&pull, state, page, out),
                    Err(error) => self.refuse(&pull, &error.into(), out),
                }
                continue;
            }
            let pull = self.ready.pop_front()?;
            let (state, filter) = match self.admit(&pull, out) {
                Ok(Some(admitted)) => admitted,
                Ok(None) => continue,
                Err(refusal) => {
                    self.refuse(&pull, &refusal, out);
                    continue;
                }
            };
            if pull.offset == state.bounds.end {
                self.hold(pull, state, out);
                continue;
            }
            let page = self.pages.remove(&(state.topic, state.queue, pull.offset));
            if let Some(page) = page.filter(|page| page.filter == filter) {
                self.hand_out(&pull, state, page, out);
                continue;
            }
            let (messages_max, bytes_max) = match self.has_room_for_page(self.reads) {
                true => (pull.messages_max.max(PAGE_MESSAGES), pull.bytes_max.max(PAGE_BYTES)),
                false => (pull.messages_max, pull.bytes_max),
            };
            self.reads += 1;
            let caller = self.session.caller().clone();
            return Some(async move {
                let read = caller.read_queue(state, pull.offset, &filter, messages_max, bytes_max);
                let page = read.await.map(|(runs, next_offset)| {
                    let stale_at = Instant::now() + PAGE_AGE_MAX;
                    Page { runs: runs.into(), next_offset, filter, stale_at }
                });
                Read { pull, state, page }
            });
        }
        None
    }

    pub fn finish(&mut self, read: Read) {
        self.loaded.push_back(read);
    }

    /// The queue and the filter of a pull, unless it has been told to go elsewhere.
    fn admit(
        &mut self,
        pull: &Pull,
        out: &mut Vec<u8>,
    ) -> Result<Option<(QueueState, Arc<Filter>)>, Refusal> {
        let terms = self.session.caller().pull_terms(self.session.link, pull.place())?;
        let bounds = terms.state.bounds;
        let asked = if pull.offset.cast_signed() < 0 { 0 } else { pull.offset };
        let offset = terms.moved_to.unwrap_or(asked).clamp(bounds.low, bounds.end);
        if offset != pull.offset {
            self.answer(pull, outcome::OFFSET_MOVED, offset, bounds, out);
            return Ok(None);
        }
        Ok(Some((terms.state, self.filter(pull, terms.interest)?)))
    }

    /// An outdated filter would skip messages for good. As clients check tags themselves, reading
    /// with none is safe for those known to filter by tag. The others must send a heartbeat first.
    fn filter(&self, pull: &Pull, interest: Option<Interest>) -> Result<Arc<Filter>, Refusal> {
        let has_read_by_tags = || {
            let name = SubscriptionName { group: &pull.group, topic: &pull.topic, member: "" };
            self.session.caller().look(Need::Entry, |ledger| {
                let filter = ledger.find_subscription(name).map(|own| Filter::new(own.filter()));
                matches!(filter, Some(Ok(filter)) if !matches!(filter.test(), Test::Message(_)))
            }) == Ok(true)
        };
        let remark = "the broker does not know this consumer's filter until its next heartbeat";
        match (&pull.filter, interest) {
            (Some(own), _) => Ok(own.clone()),
            (None, Some(interest)) if pull.version <= interest.version => Ok(interest.filter),
            // Go's client says "by tags" and version 0, whatever its filter.
            (None, _) if pull.by_tags && (pull.version != 0 || has_read_by_tags()) => {
                Ok(self.unfiltered.clone())
            }
            (None, Some(_)) => Err(Refusal::new(outcome::STALE_SUBSCRIPTION, remark)),
            (None, None) => Err(Refusal::new(outcome::NO_SUBSCRIPTION, remark)),
        }
    }

    fn hold(&mut self, pull: Pull, state: QueueState, out: &mut Vec<u8>) {
        let Some(until) = pull.held_until else {
            return self.answer(&pull, outcome::NOTHING_NEW, pull.offset, state.bounds, out);
        };
        self.time_out_by(until);
        let watched = self.held.contains_key(&state.topic);
        self.held.entry(state.topic).or_default().push((pull, state.bounds));
        if !watched {
            self.wake(state.topic, self.session.caller().watch_topic(state));
        }
    }

    /// Waits until a topic with held pulls changes. Safe to cancel.
    pub async fn woken(&mut self) {
        match self.watchers.next().await {
            Some((topic, watcher)) => self.wake(topic, watcher),
            None => std::future::pending().await,
        }
    }

    /// Readies the pulls whose queue has changed, and goes on watching if the topic had any.
    fn wake(&mut self, id: TopicId, mut watcher: Watcher) {
        let held = self.held.get_mut(&id).expect("a watched topic is listed");
        if held.is_empty() {
            self.held.remove(&id);
            return;
        }
        // If the user is gone, so is this connection in a moment.
        let _ = self.session.caller().look(Need::Entry, |ledger| {
            let topic = ledger.topic(id);
            let changed = held.extract_if(.., |(pull, bounds)| {
                topic.is_none_or(|topic| topic.bounds(QueueId(pull.queue)) != *bounds)
            });
            self.ready.extend(changed.map(|(pull, _)| pull));
        });
        let changed = async move {
            watcher.changed().await;
            (id, watcher)
        };
        self.watchers.push(changed.boxed());
    }

    pub fn wake_all(&mut self) {
        let held = self.held.values_mut().flat_map(|held| held.drain(..));
        self.ready.extend(held.map(|(pull, _)| pull));
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        self.next_timeout
    }

    pub fn handle_timeouts(&mut self, now: Instant) {
        for held in self.held.values_mut() {
            let ended = held.extract_if(.., |(pull, _)| pull.held_until <= Some(now));
            self.ready.extend(ended.map(|(pull, _)| Pull { held_until: None, ..pull }));
        }
        self.pages.retain(|_, page| now < page.stale_at);
        if self.pages.is_empty() {
            self.records = Vec::new();
        }
        let holds = self.held.values().flatten().filter_map(|(pull, _)| pull.held_until);
        self.next_timeout = holds.chain(self.pages.values().map(|page| page.stale_at)).min();
    }

    fn time_out_by(&mut self, due: Instant) {
        self.next_timeout = Some(self.next_timeout.map_or(due, |next| next.min(due)));
    }

    /// Answers a pull from the front of `page`, and keeps the rest for the next.
    fn hand_out(&mut self, pull: &Pull, state: QueueState, mut page: Page, out: &mut Vec<u8>) {
        let mut records = Records::new(&pull.topic, self.session.store_host);
        let (body, mut count) = (&mut self.records, 0);
        body.clear();
        while count < pull.messages_max
            && let Some(run) = page.runs.front_mut()
        {
            let frame = batch::frames(&run.batch).flatten().next().expect("a run has messages");
            let (before, taken) = (body.len(), frame.span.end);
            if count > 0 && before + frame.message.len() > pull.bytes_max {
                break;
            }
            let (offset, number, encoded) = (run.offset, run.number, frame.message);
            match records.put(body, Single { run, offset, number, encoded }, &[]) {
                Ok(()) if body.len() <= BODY_BYTES_MAX => count += 1,
                Err(refusal) if count == 0 => {
                    tracing::warn!(group = pull.group, "a pull cannot go on: {}", refusal.remark);
                    return self.refuse(pull, &refusal, out);
                }
                _ => {
                    body.truncate(before);
                    break;
                }
            }
            bytes::Buf::advance(&mut run.batch, taken);
            (run.offset, run.number, run.count) = (offset + 1, number + 1, run.count - 1);
            page.runs.pop_front_if(|run| run.count == 0);
        }
        self.session.front.traffic.pulled.add(count as usize);
        let next_offset = page.runs.front().map_or(page.next_offset, |run| run.offset);
        let code = if count == 0 { outcome::PULL_AGAIN } else { outcome::SUCCESS };
        self.answer(pull, code, next_offset, state.bounds, out);
        if !page.runs.is_empty() && self.has_room_for_page(0) {
            self.time_out_by(page.stale_at);
            self.pages.insert((state.topic, state.queue, next_offset), page);
        }
    }

    fn answer(&mut self, pull: &Pull, code: i32, next: u64, bounds: Bounds, out: &mut Vec<u8>) {
        self.unanswered -= 1;
        let fields = |out: &mut FieldWriter<'_>| {
            out.number("nextBeginOffset", next);
            out.number("minOffset", bounds.low);
            out.number("maxOffset", bounds.end);
            out.number("suggestWhichBrokerId", 0);
        };
        let body = if code == outcome::SUCCESS { &self.records[..] } else { &[] };
        pull.ticket.write(out, code, "", fields, body);
    }

    fn refuse(&mut self, pull: &Pull, refusal: &Refusal, out: &mut Vec<u8>) {
        self.unanswered -= 1;
        pull.ticket.refuse(out, refusal);
    }
}
