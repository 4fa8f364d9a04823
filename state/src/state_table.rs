//! Large state: numbered values in a redb file, which is made at the first write.

use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use redb::{
    Builder, ConcurrencyMode, Database, ReadableDatabase, ReadableTable, TableDefinition,
    TableError, TableHandle,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::state_file::{Error, decode, encode};

/// Its name is the format version.
const ROWS: TableDefinition<u64, &[u8]> = TableDefinition::new("1");
/// Most of what is stored is read once, or in order, so redb needs little of its own.
const CACHE_BYTES: usize = 4 << 20;

pub type Failure = Box<dyn std::error::Error>;

pub struct StateTable<T> {
    path: PathBuf,
    /// Closed after a failure, because redb refuses all work until it is reopened.
    database: Mutex<Option<Database>>,
    values: PhantomData<fn(T) -> T>,
}

impl<T: Serialize + DeserializeOwned> StateTable<T> {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            database: Mutex::new(None),
            values: PhantomData,
        }
    }

    /// In the order of their numbers.
    pub fn load(&self) -> Result<Vec<(u64, T)>, Error> {
        self.select(|_, _| true)
    }

    pub fn select(&self, is_wanted: impl Fn(u64, &T) -> bool) -> Result<Vec<(u64, T)>, Error> {
        if matches!(self.path.try_exists(), Ok(false)) {
            return Ok(Vec::new());
        }
        self.with(|database| {
            let transaction = database.begin_read()?;
            match transaction.list_tables()?.next() {
                None => return Ok(Vec::new()),
                Some(table) if table.name() == ROWS.name() => {}
                Some(_) => {
                    return Err("a later release wrote it; upgrade twinlog on this node".into());
                }
            }
            let table = transaction.open_table(ROWS)?;
            let rows = table.iter()?.map(|row| {
                let (number, value) = row?;
                Ok((number.value(), decode(value.value()).ok_or(DAMAGED)?))
            });
            rows.filter(|row| {
                !row.as_ref()
                    .is_ok_and(|(number, value)| !is_wanted(*number, value))
            })
            .collect()
        })
    }

    /// One for each number.
    pub fn get(&self, numbers: impl Iterator<Item = u64>) -> Result<Vec<Option<T>>, Error> {
        if matches!(self.path.try_exists(), Ok(false)) {
            return Ok(numbers.map(|_| None).collect());
        }
        self.with(|database| {
            let table = match database.begin_read()?.open_table(ROWS) {
                Err(TableError::TableDoesNotExist(_)) => {
                    return Ok(numbers.map(|_| None).collect());
                }
                table => table?,
            };
            numbers
                .map(|number| {
                    Ok(table
                        .get(number)?
                        .map(|row| decode(row.value()).ok_or(DAMAGED))
                        .transpose()?)
                })
                .collect()
        })
    }

    /// All rows or none, and durable on return. A row with no value is deleted.
    pub fn store<'a>(
        &self,
        rows: impl IntoIterator<Item = (u64, Option<&'a T>)>,
    ) -> Result<(), Error>
    where
        T: 'a,
    {
        let mut rows = rows.into_iter().peekable();
        if rows.peek().is_none() {
            return Ok(());
        }
        self.with(|database| {
            let transaction = database.begin_write()?;
            let mut table = transaction.open_table(ROWS)?;
            for (number, value) in rows {
                match value {
                    Some(value) => table.insert(number, &*encode(value))?,
                    None => table.remove(number)?,
                };
            }
            drop(table);
            Ok(transaction.commit()?)
        })
    }

    fn with<R>(&self, work: impl FnOnce(&Database) -> Result<R, Failure>) -> Result<R, Error> {
        with_database(&mut self.database.lock(), &self.path, work)
    }
}

pub const DAMAGED: &str = "it is damaged; see \"Starting a node afresh\" in docs/operating.md";

/// Opens the database if `slot` is empty, and leaves it empty after a failure.
pub fn with_database<R>(
    slot: &mut Option<Database>,
    path: &Path,
    work: impl FnOnce(&Database) -> Result<R, Failure>,
) -> Result<R, Error> {
    let done = slot
        .take()
        .map_or_else(|| open(path), Ok)
        .and_then(|database| {
            let value = work(&database)?;
            *slot = Some(database);
            Ok(value)
        });
    done.map_err(|cause| Error::Database {
        path: path.to_owned(),
        cause: cause.to_string(),
    })
}

pub fn builder() -> Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES);
    builder.set_concurrency_mode(ConcurrencyMode::SingleWriter);
    builder
}

/// A new database gets its name only once it is whole, so a crash cannot leave half of one.
fn open(path: &Path) -> Result<Database, Failure> {
    let builder = builder();
    if !path.try_exists()? {
        let draft = path.with_extension("new");
        std::fs::write(&draft, [])?;
        drop(builder.create(&draft)?);
        std::fs::rename(&draft, path)?;
        std::fs::File::open(path.with_file_name("."))?.sync_all()?;
    }
    Ok(builder.open(path)?)
}
