//! A catalog on disk. Its rows and its header change together or not at all.

use std::path::{Path, PathBuf};

use redb::backends::InMemoryBackend;
use redb::{
    Database, ReadTransaction, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition,
    TableError,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use twinlog_journal::ObjectId;
use twinlog_replicator::state_file::{decode, encode};
use twinlog_replicator::state_table::{DAMAGED, Failure, builder, with_database};

use super::{Catalog, DenseMap, Rows};
use crate::Error;

pub(crate) const CAPTURE_CATALOG: &str = "capture.redb";
pub(crate) const REPLICA_CATALOG: &str = "mirror.redb";

const FORMAT_VERSION: u16 = 1;
/// One row, whose key is the format version.
const HEADER: TableDefinition<u16, &[u8]> = TableDefinition::new("header");
const OBJECTS: TableDefinition<u64, &[u8]> = TableDefinition::new("objects");

pub(crate) struct CatalogFile {
    path: PathBuf,
    /// Closed after a failure, because redb refuses all work until it is reopened.
    database: Option<Database>,
}

impl CatalogFile {
    pub(crate) fn new(path: PathBuf) -> Self {
        let database = None;
        Self { path, database }
    }

    /// `None` if nothing was ever stored.
    pub(crate) fn load<H: DeserializeOwned>(&mut self) -> Result<Option<(H, Catalog)>, Error> {
        self.with(|database| {
            let transaction = database.begin_read()?;
            let Some(header) = read_header(&transaction)? else {
                return Ok(None);
            };
            let header = decode(&header).ok_or(DAMAGED)?;
            Ok(Some((header, read_rows(&transaction)?)))
        })
    }

    /// Durable on return.
    pub(crate) fn store<H: Serialize>(&mut self, header: &H, rows: &Rows) -> Result<(), Error> {
        self.with(|database| {
            let transaction = database.begin_write()?;
            transaction
                .open_table(HEADER)?
                .insert(FORMAT_VERSION, &*encode(header))?;
            let mut objects = transaction.open_table(OBJECTS)?;
            for (id, object) in rows.iter() {
                match object {
                    [] => objects.remove(id.0)?,
                    _ => objects.insert(id.0, object)?,
                };
            }
            drop(objects);
            Ok(transaction.commit()?)
        })
    }

    /// Lets another open the file.
    pub(crate) fn close(&mut self) {
        self.database = None;
    }

    /// Changes the stored header alone.
    pub(crate) fn update<H: Serialize + DeserializeOwned>(
        &mut self,
        change: impl FnOnce(&mut H),
    ) -> Result<(), Error> {
        let mut header = self.with(|database| {
            let stored = read_header(&database.begin_read()?)?.ok_or(DAMAGED)?;
            Ok(decode(&stored).ok_or(DAMAGED)?)
        })?;
        change(&mut header);
        self.store(&header, &Rows::default())
    }

    fn with<T>(&mut self, work: impl FnOnce(&Database) -> Result<T, Failure>) -> Result<T, Error> {
        Ok(with_database(&mut self.database, &self.path, work)?)
    }
}

/// Reads a catalog that a daemon may be writing. It changes nothing.
pub(crate) fn peek(path: &Path) -> Option<Catalog> {
    let found = match builder().open_read_only(path) {
        Ok(database) => read_rows(&database.begin_read().ok()?),
        // A killed daemon leaves it in need of a repair, which is made on a copy.
        Err(_) => {
            let copy = InMemoryBackend::new();
            let bytes = std::fs::read(path).ok()?;
            copy.set_len(bytes.len() as u64).ok()?;
            copy.write(0, &bytes).ok()?;
            let database = Database::builder().create_with_backend(copy).ok()?;
            read_rows(&database.begin_read().ok()?)
        }
    };
    found.ok()
}

fn read_header(transaction: &ReadTransaction) -> Result<Option<Vec<u8>>, Failure> {
    let header = match transaction.open_table(HEADER) {
        Err(TableError::TableDoesNotExist(_)) => return Ok(None),
        other => other?,
    };
    let (version, header) = header.last()?.ok_or(DAMAGED)?;
    if version.value() != FORMAT_VERSION {
        return Err("a later release wrote it; upgrade twinlog on this node".into());
    }
    Ok(Some(header.value().to_vec()))
}

fn read_rows(transaction: &ReadTransaction) -> Result<Catalog, Failure> {
    let objects = transaction.open_table(OBJECTS)?;
    let rows = objects.iter()?.map(|row| {
        let (id, object) = row?;
        Ok((ObjectId(id.value()), decode(object.value()).ok_or(DAMAGED)?))
    });
    rows.collect::<Result<DenseMap<_, _>, _>>()
        .map(Catalog::from)
}
