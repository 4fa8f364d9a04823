//! A database as its node changes role. Only the checks and `reserve` may run while one of its groups is open.

use std::path::PathBuf;

use twinlog_journal::Sequence;
use twinlog_replicator::{Error, Outlet, Rules, remove_state};

use crate::capture::{self, Members, standby};
use crate::client::{Connection, Purpose, never};
use crate::installation::left_behind;
use crate::installed::Installed;

use crate::{CaptureSettings, Reservation, Target, fence, mirror};

pub struct Database {
    pub target: Target,
    pub rules: Rules,
    /// Each group's own directory, in the order of `rules`.
    pub state_directories: Vec<PathBuf>,
    /// In the same order.
    pub takes_snapshots: Vec<bool>,
    /// The one that all groups share.
    pub node_directory: PathBuf,
    /// One of the groups has synchronous delivery.
    pub is_synchronous: bool,
}

impl Database {
    fn connect(&self) -> Result<Connection, crate::Error> {
        Connection::open(&self.target, Purpose::Queries, &never())
    }

    fn connect_if_exists(&self) -> Result<Option<Connection>, crate::Error> {
        Connection::open_if_exists(&self.target, &never())
    }

    fn streams(&self) -> bool {
        self.takes_snapshots.contains(&false)
    }

    /// Of an unfenced database that is the same as before.
    pub fn capture_settings(&self) -> CaptureSettings {
        CaptureSettings {
            target: self.target.clone(),
            rules: self.rules.clone(),
            state_directories: self.state_directories.clone(),
            takes_snapshots: self.takes_snapshots.clone(),
            accept_database: false,
            is_fenced: false,
            was_promoted: false,
        }
    }

    pub fn exists(&self) -> Result<bool, Error> {
        Ok(self.connect_if_exists()?.is_some())
    }

    /// Whether the server could be a primary's.
    pub fn require_fit(&self) -> Result<(), Error> {
        if let Some(mut connection) = self.connect_if_exists()?.filter(|_| self.streams()) {
            capture::require_fit(&mut connection, &self.target, self.state_directories.len())?;
            if self.is_synchronous {
                standby::require_free(&mut connection)?;
            }
        }
        Ok(())
    }

    /// A prepared transaction would keep the fence waiting, and could still commit behind it. A subscription
    /// fires no statement triggers, and so passes it.
    pub fn require_fenceable(&self) -> Result<(), Error> {
        let mut connection = self.connect()?;
        if let Some(name) = connection
            .text("SELECT gid FROM pg_prepared_xacts WHERE database = current_database()")?
        {
            return Err(Error::Refused(format!(
                "the prepared transaction {name:?} is open; commit it, or roll it back"
            )));
        }
        let subscriptions = "SELECT subname FROM pg_subscription JOIN pg_database AS d ON d.oid = subdbid \
                             WHERE subenabled AND datname = current_database()";
        match connection.text(subscriptions)? {
            Some(name) => Err(Error::Refused(format!(
                "the subscription {name:?} would go on writing behind the fence; disable it first"
            ))),
            None => Ok(()),
        }
    }

    /// What belongs to this server, and so no takeover brings along.
    pub fn left_behind(&self) -> Result<Vec<String>, Error> {
        Ok(left_behind(&mut self.connect()?)?)
    }

    /// `Busy` if a transaction on the server stays open. `None` if no group needs a slot.
    pub fn reserve(&self) -> Result<Option<Reservation>, Error> {
        if !self.streams() {
            return Ok(None);
        }
        let busy = || {
            Error::Busy(format!(
                "a transaction stays open on the server at {}; end it, as pg_stat_activity shows \
                 it",
                self.target.server()
            ))
        };
        let made = Reservation::make(self.connect()?, self.names())?;
        Ok(Some(made.ok_or_else(busy)?.rehearse(&self.rules)?))
    }

    /// For a node that is neither the primary nor a backup. A database that was never twinlog's is left alone.
    pub fn fence(&self) -> Result<(), Error> {
        if let Some(mut connection) = self.connect_if_exists()?
            && Installed::read(&mut connection)?.is_some()
        {
            mirror::require_unused(&mut connection)?;
            Installed::update(&mut connection)?;
            fence::raise(&mut connection, &|| self.connect())?;
            standby::stand_down(&mut connection)?;
        }
        Ok(())
    }

    /// For a primary whose daemon is gone: lets commits go on without a backup.
    pub fn release(&self) -> Result<(), Error> {
        if let Some(mut connection) = self.connect_if_exists()?
            && Installed::read(&mut connection)?.is_some()
        {
            standby::stand_down(&mut connection)?;
        }
        Ok(())
    }

    pub fn promote(
        &self,
        outlets: &[Outlet],
        reservation: Option<Reservation>,
        is_complete: bool,
    ) -> Result<(), Error> {
        Ok(capture::promote(
            self.capture_settings(),
            outlets,
            reservation,
            is_complete,
        )?)
    }

    /// Capture must have been stopped while fenced. `last` is each group's last entry.
    pub fn demote(&self, last: &[Sequence]) -> Result<(), Error> {
        let mut groups = Vec::new();
        for ((group, directory), &last) in self.names().zip(&self.state_directories).zip(last) {
            groups.push((
                group,
                Some((Members::load(directory)?.tables.into_keys().collect(), last)),
            ));
        }
        Ok(mirror::become_backup(
            &|| self.connect(),
            &self.node_directory,
            &groups,
        )?)
    }

    /// Takes the database as it is for the start of a backup.
    pub fn rejoin(&self) -> Result<(), Error> {
        if self.exists()? {
            mirror::become_backup(
                &|| self.connect(),
                &self.node_directory,
                &self.names().map(|group| (group, None)).collect::<Vec<_>>(),
            )?;
        }
        Ok(())
    }

    pub fn forget_primary(&self) -> Result<(), Error> {
        self.state_directories
            .iter()
            .try_for_each(|directory| remove_state(directory, capture::STATE_FILES))
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.rules.all().map(|(_, selection)| &*selection.group)
    }
}
