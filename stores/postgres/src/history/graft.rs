//! Makes one clone of those of the groups that share a database.

use std::fs::File;
use std::path::Path;

use twinlog_journal::ObjectId;
use twinlog_replicator::state_file::io_error;
use twinlog_replicator::{Pattern, require_room};

use super::rebuild::{DatabaseClone, by_name, explain};
use crate::apply::relations::set_sequences;
use crate::bases::index::SavedTable;
use crate::bases::rows::{load_rows, write_rows};
use crate::capture::sequences::read_states;
use crate::catalog::Catalog;
use crate::client::text_array;
use crate::error::{Error, Result, StoreResult};

impl DatabaseClone {
    /// Takes the tables of another group on the same database from that group's clone. `spool` is a file for the way.
    pub fn graft(&mut self, other: Self, spool: &Path) -> StoreResult<()> {
        self.try_graft(other, spool).map_err(explain)
    }

    fn try_graft(&mut self, mut other: Self, spool: &Path) -> Result<()> {
        let here = by_name(Catalog::read(&mut self.connection)?);
        let mut theirs = Catalog::read(&mut other.connection)?;
        theirs.tables.retain(|_, table| {
            other.members.contains(&table.sql_name) && !self.members.contains(&table.sql_name)
        });
        let failed = |cause| io_error("write", spool, cause);
        for table in theirs
            .tables
            .values()
            .filter(|table| Pattern::any_wants(&self.patterns, &table.object_name()))
        {
            let lacking = || {
                Error::Refused(format!(
                    "a migration of {} was under way at that instant; try another",
                    table.object_name()
                ))
            };
            let own = here.get(&table.sql_name).ok_or_else(lacking)?;
            other.connection.run("BEGIN")?;
            let is_populated = write_rows(
                &mut other.connection,
                table,
                &File::create(spool).map_err(failed)?,
                |bytes| Ok(require_room(spool, bytes)?),
            )?;
            other.connection.run("ROLLBACK")?;
            let saved = SavedTable {
                table: table.clone(),
                is_populated,
            };
            load_rows(
                &mut self.backup.connect()?,
                own,
                &saved,
                File::open(spool).map_err(failed)?,
                |bytes| self.account(bytes),
            )?;
        }
        // A sequence goes with its table's group.
        let names = text_array(theirs.tables.values().map(|table| &table.sql_name));
        let owned: Vec<ObjectId> = other.connection.list(&format!(
            "SELECT objid::bigint FROM pg_depend JOIN pg_sequence ON seqrelid = objid WHERE classid = 'pg_class'::regclass AND refobjid = ANY ({names}::regclass[])"
        ))?;
        let states = read_states(&mut other.connection)?;
        for id in owned {
            self.connection.run(&set_sequences(
                &theirs,
                states.get(&id).map(|&state| (id, state)),
            ))?;
        }
        self.members.append(&mut other.members);
        self.recomputed.append(&mut other.recomputed);
        Ok(())
    }
}
