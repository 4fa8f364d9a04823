//! The schema `twinlog`: how it is made, and what it says of its node.

use serde::Deserialize;

use crate::catalog::{Catalog, own_name};
use crate::client::{Connection, literal};
use crate::fence::FENCE;
use crate::{Error, Result};

const FORMAT_VERSION: u32 = 2;
/// The advisory lock of whoever makes or migrates the schema.
const INSTALLING_LOCK: i64 = 0x7477_696e_6c6f_6721;

/// Running it again changes nothing.
const OBJECTS: &str = concat!(
    "SET LOCAL check_function_bodies = off;",
    include_str!("sql/notes.sql"),
    include_str!("sql/backup_tables.sql"),
    include_str!("sql/fence_functions.sql"),
    include_str!("sql/tables.sql"),
    include_str!("sql/objects.sql"),
    include_str!("sql/sequences.sql"),
    include_str!("sql/roles.sql"),
    include_str!("sql/follow_roles.sql"),
    include_str!("sql/messages.sql"),
    include_str!("sql/ddl.sql"),
    include_str!("sql/event_triggers.sql"),
    include_str!("sql/run_as.sql"),
    include_str!("sql/reading.sql"),
    include_str!("sql/writing.sql"),
    include_str!("sql/restore.sql"),
    include_str!("sql/removing.sql"),
    include_str!("sql/rights.sql"),
    include_str!("sql/hide.sql"),
);

/// The row of `twinlog.node`.
#[derive(Deserialize)]
pub(crate) struct Installed {
    format: u32,
    pub(crate) role: String,
    pub(crate) token: Option<String>,
    /// A backup's first copy has begun.
    pub(crate) has_copy: bool,
}

impl Installed {
    /// It changes nothing, so the schema may be of an earlier format.
    pub(crate) fn read(connection: &mut Connection) -> Result<Option<Self>> {
        let (is_foreign, has_table): (bool, bool) = connection.json(
            "SELECT json_build_array(EXISTS (SELECT FROM pg_namespace JOIN pg_roles AS r ON r.oid = nspowner \
             WHERE nspname = 'twinlog' AND NOT rolsuper), to_regclass('twinlog.node') IS NOT NULL)",
        )?;
        if is_foreign {
            let advice =
                "a schema named twinlog belongs to a role that is not a superuser; rename it";
            return Err(Error::Unsuitable(advice.into()));
        }
        if !has_table {
            return Ok(None);
        }
        let found: Option<Self> = connection.json(
            "SELECT jsonb_build_object('format', format, 'role', role, 'token', token, 'has_copy', schema_digest IS NOT NULL) \
             FROM twinlog.node",
        )?;
        if let Some(Self { format, .. }) = found
            && format > FORMAT_VERSION
        {
            return Err(Error::Unsuitable(format!(
                "the twinlog schema has format version {format}, and this release reads \
                 versions up to {FORMAT_VERSION}; upgrade twinlog on this node"
            )));
        }
        Ok(found)
    }

    /// Whether a table in the schema `twinlog` is twinlog's own. Only format 1 has any there.
    pub(crate) fn has_table(&self, name: &str) -> bool {
        let tables = [
            "altered", "applied", "ddl", "drained", "groups", "known", "node", "own",
        ];
        self.format == 1 && tables.contains(&name)
    }

    /// Makes twinlog's objects, or makes them this release's, in one transaction. If they are that
    /// already, it locks none of them.
    pub(crate) fn update(connection: &mut Connection) -> Result<()> {
        connection.run(&format!(
            "BEGIN; SELECT pg_advisory_xact_lock({INSTALLING_LOCK})"
        ))?;
        let found = Self::read(connection)?;
        let digest = format!("'\"{}\"'", blake3::hash(OBJECTS.as_bytes()));
        let is_current = format!("SELECT 1 WHERE twinlog.noted('installed', '') = {digest}");
        match found {
            Some(found) if found.format == 1 => found.migrate(connection)?,
            Some(_) if connection.exists(&is_current)? => {}
            _ => connection.run(OBJECTS)?,
        }
        connection.run(&format!(
            "SELECT twinlog.note('installed', '', {digest}); COMMIT"
        ))
    }

    fn migrate(&self, connection: &mut Connection) -> Result<()> {
        connection.run(include_str!("sql/set_aside_1.sql"))?;
        connection.run(OBJECTS)?;
        connection.run(include_str!("sql/carry_over_1.sql"))?;
        if connection.exists("SELECT 1 FROM pg_event_trigger WHERE evtname = 'twinlog_fence'")? {
            connection.run(&format!("{FENCE} SELECT twinlog.fence_tables(NULL, NULL)"))?;
        }
        let groups: Vec<String> = connection
            .list("SELECT name FROM information_schema.twinlog_groups WHERE catalog IS NOT NULL")?;
        let here = Catalog::read(connection)?;
        for group in groups {
            let (mut catalog, members) = Catalog::stored(connection, &group)?;
            catalog.migrate_from_format_1(&here);
            connection.run(&catalog.store(&group, &members)?)?;
        }
        tracing::info!("the schema twinlog is migrated to format version {FORMAT_VERSION}");
        Ok(())
    }

    /// As `update`, and records the group. It leaves the role as it is.
    pub(crate) fn add_group(connection: &mut Connection, group: &str) -> Result<()> {
        Self::update(connection)?;
        let publication = literal(&own_name(group));
        connection.run(&format!(
            "SELECT twinlog.note('group', {}, to_jsonb({publication}::text))",
            literal(group)
        ))
    }

    /// The statements that make the database a backup's, once all its groups are added.
    pub(crate) fn as_backup(token: &str) -> String {
        format!(
            "SELECT twinlog.set_logged(true), twinlog.watch_ddl(false); \
             INSERT INTO information_schema.twinlog_node (role, token) VALUES ('backup', {}) \
             ON CONFLICT (is_only_row) DO UPDATE SET (role, token) = (excluded.role, excluded.token); \
             INSERT INTO information_schema.twinlog_groups SELECT name FROM twinlog.groups ON CONFLICT DO NOTHING;",
            literal(token)
        )
    }
}
