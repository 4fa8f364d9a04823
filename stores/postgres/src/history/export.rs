//! Dumps a finished clone, for `pg_restore`.

use std::fs::File;
use std::sync::Arc;

use twinlog_replicator::Monitor;

use super::scratch::ScratchDatabase;
use crate::client::{Connection, Interrupt, Purpose};
use crate::error::StoreResult;
use crate::schema::dump::write_archive;

impl ScratchDatabase {
    /// The archive has it under the database name `name`.
    pub fn dump(&self, name: &str, file: File, monitor: &Monitor) -> StoreResult<()> {
        monitor.report("dumping the database", 0, 0);
        let cancel = monitor.cancel.clone();
        let interrupt: Interrupt = Arc::new(move || cancel.is_stopping());
        let mut connection = Connection::open(self.target(), Purpose::Queries, &interrupt)?;
        Ok(write_archive(self.target(), &mut connection, name, file)?)
    }
}
