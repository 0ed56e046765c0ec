//! Sequences changes to users. None leaves the broker without an admin, unless `root` makes it.

use apogee_proto::v1;

use super::Sequencer;
use crate::engine::{
    Error, Result,
    access::{self, ROOT},
    limits::abridged,
    record::{Change, UserSpec},
};

const USERS_MAX: usize = 10_000;
const NAME_BYTES_MAX: usize = 64;

impl Sequencer {
    /// `by` names who asks, here and below.
    pub fn create_user(&mut self, request: v1::PutUserRequest, by: &str) -> Result<v1::User> {
        let name = &request.name;
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.@".contains(&byte);
        if !(1..=NAME_BYTES_MAX).contains(&name.len()) || !name.bytes().all(allowed) || name == ROOT
        {
            return Err(Error::InvalidArgument(format!(
                "{:?} cannot name a user; use 1 to {NAME_BYTES_MAX} letters, digits, '_', '-', '.' \
                 and '@', and leave {ROOT:?} to --root-secret-file",
                abridged(name)
            )));
        }
        if self.ahead.users().contains_key(name) {
            return Err(Error::AlreadyExists { kind: "user", name: name.clone() });
        }
        if self.ahead.users().len() >= USERS_MAX {
            let remedy = "remove some with `apogee user rm`";
            return Err(Error::LimitReached { what: "users", limit: USERS_MAX, remedy });
        }
        self.put_user(UserSpec { name: name.clone(), ..Default::default() }, request, by)
    }

    pub fn update_user(&mut self, request: v1::PutUserRequest, by: &str) -> Result<v1::User> {
        self.put_user(self.user_named(&request.name)?.clone(), request, by)
    }

    pub fn delete_user(&mut self, name: &str, by: &str) -> Result<()> {
        self.user_named(name)?;
        self.check_other_admin(name, by)?;
        self.control([Change::UserDeleted(name.into())]);
        Ok(())
    }

    fn put_user(
        &mut self,
        mut spec: UserSpec,
        request: v1::PutUserRequest,
        by: &str,
    ) -> Result<v1::User> {
        if let Some(secret) = request.secret.filter(|secret| *secret != spec.secret) {
            (spec.secret, spec.secret_set_at_ms) = (secret, self.time.0);
        }
        spec.rights = request.rights.unwrap_or(spec.rights);
        access::check_secret(&spec.secret)?;
        access::check_rights(&spec.rights)?;
        if !spec.rights.admin {
            self.check_other_admin(&spec.name, by)?;
        }
        let shown = spec.show();
        self.control([Change::User(spec)]);
        Ok(shown)
    }

    fn user_named(&self, name: &str) -> Result<&UserSpec> {
        self.ahead
            .users()
            .get(name)
            .map(|user| &**user)
            .ok_or_else(|| Error::NoUser(abridged(name)))
    }

    fn check_other_admin(&self, name: &str, by: &str) -> Result<()> {
        let mut users = self.ahead.users().values();
        if by == ROOT || users.any(|user| user.rights.admin && user.name != name) {
            return Ok(());
        }
        Err(Error::InvalidArgument(
            "that would leave the broker with no admin; make one first, with `apogee user add NAME \
             --admin`"
                .into(),
        ))
    }
}

impl UserSpec {
    /// All but the secret.
    pub fn show(&self) -> v1::User {
        let (name, rights) = (self.name.clone(), Some(self.rights.clone()));
        v1::User { name, rights, secret_set_at_ms: self.secret_set_at_ms }
    }
}
