//! Before the first copy of a node that rejoins deletes rows, saves them as CSV.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use twinlog_replicator::state_file::Error as StateError;

use crate::Error;
use crate::capture::dump_schema;
use crate::client::{Connection, Target, literal};
use crate::reading;

/// A folder that is made when it is first needed.
pub(super) struct Salvage(pub(super) PathBuf);

impl Salvage {
    /// Saves the rows of one table that fit `condition`, if there are any. They are durable on return.
    /// It must be called within a transaction.
    pub(super) fn rows(
        &self,
        connection: &mut Connection,
        table: &str,
        condition: &str,
    ) -> Result<(), Error> {
        let columns: Vec<(String, String)> = connection.json(&format!(
            "SELECT to_json(ARRAY(SELECT ARRAY[attname::text, quote_ident(attname)] FROM pg_attribute \
             WHERE attrelid = {}::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v' ORDER BY attnum))",
            literal(table)
        ))?;
        let (names, sql_names): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
        let query = format!(
            "SELECT {} FROM twinlog_source WHERE {condition}",
            sql_names.join(", ")
        );
        let mut opened = None;
        reading::each_row(connection, table, &query, |row| {
            let mut lines = Vec::new();
            let (path, file) = match &mut opened {
                Some(opened) => opened,
                None => {
                    lines = csv_line(names.iter().map(|name| Some(name.as_bytes())));
                    opened.insert(self.create(&table.replace('"', ""), "csv")?)
                }
            };
            lines.extend(csv_line(row.iter().map(Option::as_deref)));
            file.write_all(&lines).map_err(failure(path))
        })?;
        opened.map_or(Ok(()), |(path, file)| self.finish(&path, file))
    }

    /// Saves the rows of the tables among `objects`, which is an array in SQL.
    pub(super) fn tables(&self, connection: &mut Connection, objects: &str) -> Result<(), Error> {
        let tables: Vec<String> = connection.json(&format!(
            "SELECT coalesce(json_agg(objid::regclass), '[]') FROM twinlog.objects() WHERE name LIKE 'table %' AND name IN (SELECT unnest({objects}))"
        ))?;
        tables.iter().try_for_each(|table| {
            connection.run("BEGIN")?;
            self.rows(connection, table, "true")?;
            connection.run("ROLLBACK").map(drop)
        })
    }

    pub(super) fn schema(&self, target: &Target, connection: &mut Connection) -> Result<(), Error> {
        let script = dump_schema(target, connection)?;
        let (path, mut file) = self.create("schema", "sql")?;
        file.write_all(&script).map_err(failure(&path))?;
        self.finish(&path, file)
    }

    /// It never replaces what an earlier attempt has saved.
    fn create(&self, name: &str, extension: &str) -> Result<(PathBuf, BufWriter<File>), Error> {
        fs::create_dir_all(&self.0).map_err(failure(&self.0))?;
        let name = name.replace(|c: char| c == '/' || c.is_control(), "_");
        let mut path = self.0.join(format!("{name}.{extension}"));
        for attempt in 2.. {
            if !path.exists() {
                break;
            }
            path = self.0.join(format!("{name}.{attempt}.{extension}"));
        }
        let file = File::create_new(&path).map_err(failure(&path))?;
        Ok((path, BufWriter::new(file)))
    }

    fn finish(&self, path: &Path, file: BufWriter<File>) -> Result<(), Error> {
        let synced = file
            .into_inner()
            .map_err(io::Error::from)
            .and_then(|file| Ok(rustix::fs::syncfs(file)?));
        synced.map_err(failure(path))
    }
}

/// As COPY writes it, and so reads it: NULL is nothing, and an empty text is in quotes.
fn csv_line<'a>(values: impl Iterator<Item = Option<&'a [u8]>>) -> Vec<u8> {
    let field = |value: Option<&[u8]>| match value {
        None => Vec::new(),
        Some(text)
            if text.is_empty()
                || text == b"\\."
                || text.iter().any(|byte| b",\"\r\n".contains(byte)) =>
        {
            let parts: Vec<_> = text.split(|&byte| byte == b'"').collect();
            [&b"\""[..], &parts.join(&b"\"\""[..]), b"\""].concat()
        }
        Some(text) => text.to_vec(),
    };
    let fields: Vec<_> = values.map(field).collect();
    [fields.join(&b','), vec![b'\n']].concat()
}

fn failure(path: &Path) -> impl Fn(io::Error) -> Error {
    |cause| {
        StateError::Io {
            action: "save this node's own data in",
            path: path.to_owned(),
            cause,
        }
        .into()
    }
}
