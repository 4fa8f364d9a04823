//! Reduces a run of changes to one table to its net effect, in which each row is written at most once.
//!
//! Each row is followed from the key that it has on the backup, through any changes of that key, to its last
//! state. A table with no key is a multiset, in which a row is known by all its cells. It does no I/O.

use foldhash::{HashMap, HashMapExt};
use smallvec::SmallVec;

use crate::catalog::Table;
use crate::change::{Cell, Cells, TableChange, fill_in};

pub(crate) type RowKey<'a> = SmallVec<[Cell<'a>; 1]>;

/// A row that is on the backup, and what it is to become.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Revision<'a> {
    pub(crate) key: RowKey<'a>,
    pub(crate) cells: Cells<'a>,
}

/// Done in this order, no step can break a constraint that the changes themselves kept.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Plan<'a> {
    pub(super) deleted: Vec<RowKey<'a>>,
    /// Of a table with no key: full rows, each with how many of it go.
    pub(super) removed: Vec<(RowKey<'a>, u64)>,
    /// Their keys stay.
    pub(super) updated: Vec<Revision<'a>>,
    pub(super) moved: Vec<Revision<'a>>,
    pub(super) inserted: Vec<Cells<'a>>,
}

/// One row, followed through its changes.
struct RowChain<'a> {
    /// Absent if it is born in this run.
    origin: Option<RowKey<'a>>,
    /// Absent once it is deleted.
    cells: Option<Cells<'a>>,
}

pub(crate) struct Net<'a> {
    table: &'a Table,
    rows: Vec<RowChain<'a>>,
    /// By its key now, or with no key by all its cells.
    live: HashMap<RowKey<'a>, SmallVec<[usize; 2]>>,
    is_keyless: bool,
}

pub(super) fn key_of<'a>(table: &Table, cells: &[Cell<'a>]) -> RowKey<'a> {
    table
        .key()
        .filter_map(|(index, _)| cells.get(index).copied())
        .collect()
}

impl<'a> Net<'a> {
    pub(crate) fn new(table: &'a Table) -> Self {
        Self {
            is_keyless: table.key().next().is_none(),
            rows: Vec::new(),
            live: HashMap::new(),
            table,
        }
    }

    fn identity(&self, cells: &[Cell<'a>]) -> RowKey<'a> {
        if self.is_keyless {
            cells.into()
        } else {
            key_of(self.table, cells)
        }
    }

    /// Takes the row out of those that are live.
    fn find(&mut self, old: &[Cell<'a>]) -> usize {
        let identity = self.identity(old);
        match self.live.get_mut(&identity).and_then(SmallVec::pop) {
            Some(index) => index,
            None => self.begin_chain(Some(identity)),
        }
    }

    fn begin_chain(&mut self, origin: Option<RowKey<'a>>) -> usize {
        self.rows.push(RowChain {
            origin,
            cells: None,
        });
        self.rows.len() - 1
    }

    fn set(&mut self, index: usize, cells: Cells<'a>) {
        self.live
            .entry(self.identity(&cells))
            .or_default()
            .push(index);
        self.rows[index].cells = Some(cells);
    }

    /// `None` if the change does not have the table's shape.
    pub(crate) fn add(&mut self, change: TableChange<'a>) -> Option<()> {
        let fits = |cells: &Cells<'_>| cells.len() == self.table.columns.len();
        match change {
            TableChange::Insert(new) if fits(&new) => {
                let index = self.begin_chain(None);
                self.set(index, new);
            }
            TableChange::Update { old, mut new }
                if fits(&new) && old.as_ref().map_or(!self.is_keyless, fits) =>
            {
                let index = self.find(old.as_ref().unwrap_or(&new));
                for earlier in old.iter().chain(&self.rows[index].cells) {
                    fill_in(&mut new, earlier);
                }
                self.set(index, new);
            }
            TableChange::Delete(old) if fits(&old) => {
                let index = self.find(&old);
                self.rows[index].cells = None;
            }
            _ => return None,
        }
        Some(())
    }

    pub(crate) fn plan(self) -> Plan<'a> {
        let mut plan = Plan::default();
        let mut removed = HashMap::<_, u64>::new();
        // UPDATE cannot set such a column, and cannot do without any.
        let mut settable = self.table.settable().peekable();
        let can_update =
            settable.peek().is_some() && settable.all(|(_, column)| !column.is_always_identity);
        for RowChain { origin, cells } in self.rows {
            match (origin, cells) {
                (None, cells) => plan.inserted.extend(cells),
                (Some(row), cells) if self.is_keyless => {
                    *removed.entry(row).or_default() += 1;
                    plan.inserted.extend(cells);
                }
                (Some(key), None) => plan.deleted.push(key),
                (Some(key), Some(cells)) => {
                    if can_update && key == key_of(self.table, &cells) {
                        plan.updated.push(Revision { key, cells })
                    } else {
                        plan.moved.push(Revision { key, cells })
                    }
                }
            }
        }
        plan.removed = removed.into_iter().collect();
        plan
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::apply::rehearsal::table;

    /// A character for each cell.
    fn row(text: &str) -> Cells<'_> {
        let cell = |byte| {
            if byte == b"?" {
                Cell::Unchanged
            } else {
                Cell::Text(byte)
            }
        };
        text.as_bytes().chunks(1).map(cell).collect()
    }

    /// `+new`, `-old`, `=new` or `old>new`.
    fn plan<'a>(table: &'a Table, changes: &'a str) -> Plan<'a> {
        let mut net = Net::new(table);
        for change in changes.split(' ') {
            let change = match change.split_at(1) {
                ("+", new) => TableChange::Insert(row(new)),
                ("-", old) => TableChange::Delete(row(old)),
                ("=", new) => TableChange::Update {
                    old: None,
                    new: row(new),
                },
                _ => TableChange::Update {
                    old: Some(row(&change[..2])),
                    new: row(&change[3..]),
                },
            };
            net.add(change).unwrap();
        }
        net.plan()
    }

    #[test]
    fn each_row_is_followed_through_key_changes_and_untouched_values() {
        let table = table(Some("="));
        let revision = |key, cells| Revision {
            key: row(key).into(),
            cells: row(cells),
        };
        let expected = Plan {
            deleted: vec![row("4").into()],
            updated: vec![revision("3", "3y")],
            moved: vec![revision("1", "2?"), revision("2", "1?")],
            inserted: vec![row("4n")],
            ..Plan::default()
        };
        let changes = "1?>9? 2?>1? 9?>2? =3x =3y =3? =4x -4? +4n +5a -5?";
        assert_eq!(plan(&table, changes), expected);
    }

    #[test]
    fn with_no_key_equal_rows_are_counted() {
        let table = table(None);
        let expected = Plan {
            removed: vec![(row("ab").into(), 2)],
            inserted: vec![row("cb"), row("zz")],
            ..Plan::default()
        };
        assert_eq!(plan(&table, "ab>c? -ab +zz +zz -zz"), expected);
    }
}
