//! Before the first copy of a node that rejoins deletes rows, saves them as CSV.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use twinlog_replicator::state_file::Error as StateError;

use crate::Error;
use crate::capture::dump_schema;
use crate::client::{Connection, Target};

/// A folder that is made when it is first needed.
pub(super) struct Salvage(pub(super) PathBuf);

impl Salvage {
    /// Saves the rows of one table that fit `condition`, if there are any. They are durable on return.
    pub(super) fn rows(
        &self,
        connection: &mut Connection,
        table: &str,
        condition: &str,
    ) -> Result<(), Error> {
        let rows = format!("SELECT * FROM ONLY {table} WHERE {condition}");
        if connection
            .text(&format!("SELECT 1 FROM ({rows}) AS rows LIMIT 1"))?
            .is_none()
        {
            return Ok(());
        }
        let (path, mut file) = self.create(&table.replace('"', ""), "csv")?;
        let copy = format!("COPY ({rows}) TO STDOUT (FORMAT csv, HEADER)");
        connection.copy_out(&copy, |line| file.write_all(line).map_err(failure(&path)))?;
        self.finish(&path, file)
    }

    /// Saves the rows of the tables among `objects`, which is an array in SQL.
    pub(super) fn tables(&self, connection: &mut Connection, objects: &str) -> Result<(), Error> {
        let tables: Vec<String> = connection.json(&format!(
            "SELECT coalesce(json_agg(objid::regclass), '[]') FROM twinlog.objects() WHERE name LIKE 'table %' AND name IN (SELECT unnest({objects}))"
        ))?;
        tables
            .iter()
            .try_for_each(|table| self.rows(connection, table, "true"))
    }

    pub(super) fn schema(&self, target: &Target, connection: &mut Connection) -> Result<(), Error> {
        let script = dump_schema(target, connection)?;
        let (path, mut file) = self.create("schema", "sql")?;
        file.write_all(script.as_bytes()).map_err(failure(&path))?;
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
