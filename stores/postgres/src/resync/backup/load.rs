//! Fills a table that is empty, within a transaction.

use crate::apply::owner;
use crate::catalog::Table;
use crate::client::{Connection, literal};
use crate::error::Result;

/// From this size on, building an index after the rows is quicker than keeping it up as they come.
const INDEX_LATER_FROM_PAGES: i64 = 128;

/// Is given whole lines, in the text format of COPY.
pub(crate) type TakeLines<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

/// The statement that lets a materialized view be read, with the rows that it has. For a table there is none.
pub(crate) fn populate(table: &Table) -> String {
    if !table.is_view {
        return String::new();
    }
    format!(
        "UPDATE pg_class SET relispopulated = true WHERE oid = {}::regclass AND NOT relispopulated;",
        literal(&table.sql_name)
    )
}

/// It evaluates indexes' expressions, as the table's owner. If those fail, that costs only statistics.
fn analyze(table: &Table) -> String {
    let statement = literal(&format!("ANALYZE {}", table.sql_name));
    let name = literal(&table.sql_name);
    format!("SELECT twinlog.try({statement}) WHERE twinlog.is_safe_as_owner({name});")
}

/// Says whether it has any rows now.
pub(crate) fn load(
    connection: &mut Connection,
    table: &Table,
    feed: impl FnOnce(TakeLines<'_>) -> Result<()>,
) -> Result<bool> {
    let fields = table.copied();
    let name = literal(&table.sql_name);
    let set_ready = |is_ready| {
        format!(
            "UPDATE pg_index SET indisready = {is_ready} WHERE indrelid = {name}::regclass AND indisvalid;"
        )
    };
    // A build would run a user's code as the table's owner, who may be a superuser.
    let indexes_later = table.pages >= INDEX_LATER_FROM_PAGES && !table.runs_user_code;
    if indexes_later {
        connection.run(&set_ready(false))?;
    }
    let mut rows = 0;
    feed(&mut |lines| owner::load(connection, table, &fields, lines).map(|more| rows += more))?;
    if indexes_later {
        connection.run(&format!(
            "{} SELECT twinlog.run_each(ARRAY(SELECT 'REINDEX INDEX ' || indexrelid::regclass \
                 FROM pg_index WHERE indrelid = {name}::regclass AND indisvalid))",
            set_ready(true)
        ))?;
    }
    // Apply's plans rely on statistics.
    if rows > 0 {
        connection.run(&analyze(table))?;
    }
    Ok(rows > 0)
}
