//! What is known of one connection, and how the broker's own requests reach its client.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicI32, Ordering},
    },
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    task::AbortHandle,
};

use super::{
    Front,
    codes::request,
    frame::{Command, Encoding, ONE_WAY},
    reply::{FieldWriter, Head, Reply},
};
use crate::{
    engine::{
        limits::CLIENT_NAME_BYTES_MAX,
        pulling::roster::{Link, Notice},
    },
    node::Caller,
    transport::Ends,
};

/// No more requests are queued for a client that has this many bytes of them waiting.
const MAIL_BYTES_MAX: usize = 4 << 20;

#[derive(Debug)]
pub(super) struct Session {
    pub front: Arc<Front>,
    pub link: Link,
    pub ends: Ends,
    /// Whoever made the first request that was let in. A connection serves no other user.
    pub caller: OnceLock<Caller>,
    /// The client's address.
    pub peer: String,
    /// The broker's address, as this client is told it in routes.
    pub address: String,
    /// The same, as it is told it in records and message ids.
    pub store_host: SocketAddr,
    /// By producer group, the tasks that pass on questions about its transactions.
    pub checkers: Mutex<BTreeMap<String, AbortHandle>>,
    mail: Mutex<Mail>,
    pub mailed: Notify,
    next_opaque: AtomicI32,
    /// Those who wait for the client's response, by the opaque of their request.
    askers: Mutex<BTreeMap<i32, oneshot::Sender<Reply>>>,
}

/// What other tasks have left for a connection.
#[derive(Debug, Default)]
pub struct Mail {
    pub frames: Vec<u8>,
    /// A group was moved, so held pulls must be looked at again.
    pub moved: bool,
}

/// Every open connection.
#[derive(Debug, Default)]
pub(super) struct Directory {
    /// With the client id that each last gave.
    sessions: BTreeMap<Link, (Arc<Session>, String)>,
    clients: std::collections::BTreeSet<(String, Link)>,
}

impl Front {
    /// The newest connection of a client.
    pub fn client(&self, id: &str) -> Option<Arc<Session>> {
        let directory = self.directory.lock();
        let links = (id.to_owned(), Link(0))..=(id.to_owned(), Link(u64::MAX));
        let (_, link) = directory.clients.range(links).next_back()?;
        Some(directory.sessions[link].0.clone())
    }

    pub fn deliver_notices(&self) {
        let notices = self.gate.take_notices();
        let directory = self.directory.lock();
        for (link, notice) in notices {
            let Some((session, _)) = directory.sessions.get(&link) else { continue };
            match notice {
                Notice::Rebalance(group) => {
                    session.tell(
                        request::MEMBERS_CHANGED,
                        |out| out.text("consumerGroup", &group),
                        &[],
                    );
                }
                Notice::Moved => {
                    session.mail.lock().moved = true;
                    session.mailed.notify_one();
                }
            }
        }
    }
}

impl Session {
    pub fn open(front: Arc<Front>, link: Link, ends: Ends) -> Arc<Self> {
        let (local, advertised) = (ends.local, front.advertised.as_ref());
        let port = advertised.and_then(|own| own.port).unwrap_or(local.port());
        let ip = advertised.and_then(|own| own.ip).unwrap_or(local.ip());
        let session = Arc::new(Self {
            link,
            ends,
            caller: OnceLock::new(),
            peer: ends.peer.to_string(),
            address: advertised.map_or(local.to_string(), |own| own.address(local)),
            store_host: SocketAddr::new(ip, port),
            checkers: Mutex::default(),
            mail: Mutex::default(),
            mailed: Notify::new(),
            next_opaque: AtomicI32::new(0),
            askers: Mutex::default(),
            front,
        });
        session.front.directory.lock().sessions.insert(link, (session.clone(), String::new()));
        session
    }

    pub fn close(&self) {
        {
            let mut directory = self.front.directory.lock();
            if let Some((_, client)) = directory.sessions.remove(&self.link) {
                directory.clients.remove(&(client, self.link));
            }
        }
        std::mem::take(&mut *self.checkers.lock()).values().for_each(AbortHandle::abort);
        self.askers.lock().clear();
        self.front.gate.leave(self.link, None);
        self.front.deliver_notices();
    }

    pub fn caller(&self) -> &Caller {
        self.caller.get().expect("no request is handled before one is let in")
    }

    /// Notes the id under which replies and tools can reach this client, unless another user has it.
    pub fn introduce(&self, client: &str) {
        let Directory { sessions, clients } = &mut *self.front.directory.lock();
        let links = || (client.to_owned(), Link(0))..=(client.to_owned(), Link(u64::MAX));
        let is_foreign =
            |(_, link): &(_, Link)| sessions[link].0.caller().name() != self.caller().name();
        if sessions.get(&self.link).is_some_and(|(_, known)| known != client)
            && !clients.range(links()).next().is_some_and(is_foreign)
            && let Some((_, known)) = sessions.get_mut(&self.link)
            && client.len() <= CLIENT_NAME_BYTES_MAX
        {
            clients.remove(&(std::mem::replace(known, client.into()), self.link));
            clients.insert((client.into(), self.link));
        }
    }

    pub fn has_room(&self) -> bool {
        self.mail.lock().frames.len() < MAIL_BYTES_MAX
    }

    /// Queues a one-way request. False if the client is too far behind with reading.
    pub fn tell(&self, code: i32, fields: impl FnOnce(&mut FieldWriter<'_>), body: &[u8]) -> bool {
        self.post(code, self.next_opaque.fetch_add(1, Ordering::Relaxed), ONE_WAY, fields, body)
    }

    /// Queues a request, and returns where its response will arrive.
    pub fn ask(
        &self,
        code: i32,
        fields: impl FnOnce(&mut FieldWriter<'_>),
    ) -> Option<oneshot::Receiver<Reply>> {
        let opaque = self.next_opaque.fetch_add(1, Ordering::Relaxed);
        let (sender, response) = oneshot::channel();
        let mut askers = self.askers.lock();
        askers.retain(|_, asker| !asker.is_closed());
        askers.insert(opaque, sender);
        self.post(code, opaque, 0, fields, &[]).then_some(response)
    }

    pub fn handle_response(&self, response: &Command<'_>) {
        if let Some(asker) = self.askers.lock().remove(&response.opaque) {
            let (code, remark) =
                (response.code, crate::engine::limits::abridged(&response.remark.0));
            // The asker may have given up.
            let _ = asker.send(Reply { code, remark, ..Reply::body(response.body) });
        }
    }

    pub fn take_mail(&self) -> Mail {
        std::mem::take(&mut self.mail.lock())
    }

    fn post(
        &self,
        code: i32,
        opaque: i32,
        flag: i32,
        fields: impl FnOnce(&mut FieldWriter<'_>),
        body: &[u8],
    ) -> bool {
        let frames = &mut self.mail.lock().frames;
        let has_room = frames.len() < MAIL_BYTES_MAX;
        if has_room {
            Head { encoding: Encoding::Json, code, opaque, flag, remark: "" }
                .write(frames, fields, body);
            self.mailed.notify_one();
        }
        has_room
    }
}
