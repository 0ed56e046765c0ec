//! Copies doomed messages to their group's dead letters, as far as the disk has room.

use std::{sync::Arc, time::Duration};

use apogee_storage::{Store, StoreError};

use super::Dispatch;
use crate::engine::{Result, dispatcher::Burial};

const BURIAL_BYTES: usize = 4 << 20;
const PAUSE_FOR_ROOM: Duration = Duration::from_millis(200);

impl Dispatch {
    pub(super) fn lacks_room_for(&self, burial: &Burial) -> bool {
        self.log.room_for_copies() == 0 && !burial.wanted().is_empty()
    }

    /// Waits apart from the dispatcher's task, since delivering the rest is what makes room.
    pub(super) async fn bury_later(self: Arc<Self>, burial: Burial) {
        let _turn = self.burial_turn.lock().await;
        while self.lacks_room_for(&burial) && self.state.lock().closed.is_none() {
            tokio::time::sleep(PAUSE_FOR_ROOM).await;
        }
        if let Err(error) = self.bury(burial).await {
            self.close(error);
        }
    }

    pub(in crate::node) async fn bury(self: &Arc<Self>, mut burial: Burial) -> Result<()> {
        let (this, bytes_max) = (self.clone(), BURIAL_BYTES.min(self.log.room_for_copies()));
        let job = move |store: &Store| {
            let stored = match store.read(this.topic, burial.queue, &burial.wanted(), bytes_max) {
                // With nothing read, all go back, and those that were dropped are finished.
                Err(StoreError::UnknownOffset { offset, .. })
                    if this.is_dropped(&burial, offset) =>
                {
                    this.refresh()?;
                    Vec::new()
                }
                stored => stored?,
            };
            Ok((burial.letters(&stored, this.name()), burial))
        };
        let (letters, burial) = self.log.read_cold(job).await?;
        let logged = self.with_state(|state, now| {
            let wanted = state.dispatcher.buried(burial, now);
            self.propose(state, if wanted { letters } else { Vec::new() }, now)
        });
        self.log.applied(logged?).await
    }

    fn is_dropped(&self, burial: &Burial, offset: u64) -> bool {
        self.log.ledger().topic(self.topic).is_none_or(|it| offset < it.bounds(burial.queue).low)
    }
}
