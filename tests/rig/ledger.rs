//! An application that writes wherever it is let, and notes all that was acknowledged.
//!
//! Each of its orders is a file, which is synced, and then a row that names the file. It cancels some of them
//! later, by deleting the row and then the file.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::postgres::{Client, Databases, Server};
use crate::process::Running;
use crate::until_true;

/// The trigger and the key show whether anything fires twice.
pub const SCHEMA: &str = "CREATE TABLE orders (id serial PRIMARY KEY, name text UNIQUE);
    CREATE TABLE lines (order_id int REFERENCES orders ON DELETE CASCADE);
    CREATE FUNCTION add_line() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO lines VALUES (new.id); RETURN NULL; END';
    CREATE TRIGGER add_line AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION add_line()";
pub const PATHS: &str = "path = { alpha = 'alpha/tree', beta = 'beta/tree' }";

/// At full speed it would starve the other tests.
const BETWEEN_ORDERS: Duration = Duration::from_millis(4);

/// A clerk cancels its oldest order at each so many that it takes.
const CANCEL_EVERY: usize = 3;

#[derive(Default)]
pub struct Ledger {
    tried: BTreeSet<String>,
    /// Each with when it was acknowledged, here and below.
    pub files: BTreeMap<String, Instant>,
    /// Each also with the value that the sequence gave it.
    pub rows: BTreeMap<String, (u64, Instant)>,
    deleted_rows: BTreeMap<String, Instant>,
    deleted_files: BTreeMap<String, Instant>,
    /// Orders whose rows may lack their files.
    unsettled: BTreeSet<String>,
    /// The rows that were acknowledged, even if they were deleted later.
    taken: usize,
    /// Each acknowledged write, by its node, its start and its end.
    writes: Vec<(usize, Instant, Instant)>,
}

pub struct Shop {
    ledger: Arc<Mutex<Ledger>>,
    is_closing: Arc<AtomicBool>,
    clerks: Vec<JoinHandle<()>>,
}

struct Clerk {
    node: usize,
    tree: PathBuf,
    client: Client,
    session: Option<(Running, BufReader<ChildStdout>)>,
    /// Those with a file and a row, oldest first.
    orders: VecDeque<String>,
    ledger: Arc<Mutex<Ledger>>,
}

fn content(name: &str) -> String {
    format!("{name}\n").repeat(300)
}

/// A running pair whose one group has a directory and a database.
pub fn pair(settings: &str) -> Databases {
    Databases::running(&format!("{PATHS}\n{settings}"), SCHEMA)
}

impl Shop {
    /// On both nodes at once.
    pub fn open(pair: &Databases) -> Self {
        Self::open_on(&[(&pair.a.tree, &pair.primary), (&pair.b.tree, &pair.backup)])
    }

    pub fn open_on(nodes: &[(&Path, &Server)]) -> Self {
        let ledger = Arc::<Mutex<Ledger>>::default();
        let is_closing = Arc::<AtomicBool>::default();
        let start = |(node, (tree, server)): (usize, &(&Path, &Server))| {
            let mut clerk = Clerk {
                node,
                tree: tree.into(),
                client: server.client(),
                session: None,
                orders: VecDeque::new(),
                ledger: Arc::clone(&ledger),
            };
            let is_closing = Arc::clone(&is_closing);
            let prefix = fastrand::u32(..);
            std::thread::spawn(move || {
                for number in (0..).take_while(|_| !is_closing.load(Ordering::Relaxed)) {
                    clerk.order(format!("{prefix}-{number}"));
                    if number % CANCEL_EVERY == CANCEL_EVERY - 1 {
                        clerk.cancel();
                    }
                    std::thread::sleep(BETWEEN_ORDERS);
                }
            })
        };
        Self {
            clerks: nodes
                .iter()
                .enumerate()
                .flat_map(|node| [node; 2])
                .map(start)
                .collect(),
            ledger,
            is_closing,
        }
    }

    /// Returns once that many more rows have been acknowledged.
    #[track_caller]
    pub fn until_more(&self, rows: usize) {
        let count = || self.ledger.lock().unwrap().taken;
        let wanted = count() + rows;
        until_true("orders are taken", || count() >= wanted);
    }

    /// As the ledger's, for a node that does not change meanwhile.
    #[track_caller]
    pub fn assert_sound(&self, tree: &Path, server: &Server) {
        self.ledger.lock().unwrap().assert_sound(tree, server);
    }

    pub fn close(mut self) -> Ledger {
        self.is_closing.store(true, Ordering::Relaxed);
        self.clerks
            .drain(..)
            .for_each(|clerk| clerk.join().unwrap());
        std::mem::take(&mut self.ledger.lock().unwrap())
    }
}

impl Drop for Shop {
    fn drop(&mut self) {
        self.is_closing.store(true, Ordering::Relaxed);
    }
}

impl Clerk {
    fn order(&mut self, name: String) {
        self.ledger.lock().unwrap().tried.insert(name.clone());
        let began = Instant::now();
        let write = || {
            let mut file = File::create_new(self.tree.join(&name))?;
            file.write_all(content(&name).as_bytes())?;
            file.sync_all()
        };
        let is_filed = write().is_ok();
        let mut ledger = self.ledger.lock().unwrap();
        if is_filed {
            ledger.files.insert(name.clone(), Instant::now());
            ledger.writes.push((self.node, began, Instant::now()));
        }
        drop(ledger);

        // The database is tried all the same, with a row that names no file.
        let name = if is_filed { name } else { format!("!{name}") };
        let began = Instant::now();
        match self.run(&format!(
            "INSERT INTO orders (name) VALUES ('{name}') RETURNING id"
        )) {
            Some(id) => {
                self.orders.extend(is_filed.then(|| name.clone()));
                let mut ledger = self.ledger.lock().unwrap();
                ledger.taken += 1;
                ledger.rows.insert(name, (id, Instant::now()));
                ledger.writes.push((self.node, began, Instant::now()));
            }
            None => std::thread::sleep(BETWEEN_ORDERS * 2),
        }
    }

    fn cancel(&mut self) {
        let Some(name) = self.orders.pop_front() else {
            return;
        };
        // A deletion that seems to fail may have taken effect.
        self.ledger.lock().unwrap().rows.remove(&name);
        if self
            .run(&format!(
                "DELETE FROM orders WHERE name = '{name}' RETURNING id"
            ))
            .is_none()
        {
            return;
        }
        let mut ledger = self.ledger.lock().unwrap();
        ledger.deleted_rows.insert(name.clone(), Instant::now());
        ledger.files.remove(&name);
        drop(ledger);
        let unlink = || {
            fs::remove_file(self.tree.join(&name))?;
            File::open(&self.tree)?.sync_all()
        };
        if unlink().is_ok() {
            self.ledger
                .lock()
                .unwrap()
                .deleted_files
                .insert(name, Instant::now());
        }
    }

    /// The number that the statement returns, if it succeeds.
    fn run(&mut self, statement: &str) -> Option<u64> {
        self.ask(statement).unwrap_or_else(|_| {
            self.session = None;
            std::thread::sleep(BETWEEN_ORDERS * 3);
            None
        })
    }

    fn ask(&mut self, statement: &str) -> io::Result<Option<u64>> {
        let (psql, answers) = self.session.get_or_insert_with(|| {
            let mut psql = self.client.program("psql");
            let mut psql = Running::start(
                psql.arg("-XqAt")
                    .stdin(Stdio::piped())
                    .stdout(Stdio::piped())
                    .stderr(Stdio::null()),
            );
            let answers = BufReader::new(psql.0.stdout.take().unwrap());
            (psql, answers)
        });
        let statement = format!("{statement};\n\\echo :ERROR\n");
        psql.0
            .stdin
            .as_ref()
            .unwrap()
            .write_all(statement.as_bytes())?;
        let mut id = None;
        loop {
            match answers
                .lines()
                .next()
                .ok_or(io::ErrorKind::UnexpectedEof)??
                .as_str()
            {
                "false" => return Ok(id),
                "true" => return Ok(None),
                line => id = line.parse().ok(),
            }
        }
    }
}

impl Ledger {
    /// Afterwards it no longer tells which node took a write.
    pub fn add(&mut self, other: Self) {
        self.tried.extend(other.tried);
        self.files.extend(other.files);
        self.rows.extend(other.rows);
        self.unsettled.extend(other.unsettled);
        self.deleted_rows.extend(other.deleted_rows);
        self.deleted_files.extend(other.deleted_files);
    }

    /// Forgets what was acknowledged from then on, which a failover was said to put at risk.
    pub fn excuse_from(&mut self, time: Instant) {
        self.rows.retain(|_, (_, at)| *at < time);
        for names in [
            &mut self.files,
            &mut self.deleted_rows,
            &mut self.deleted_files,
        ] {
            names.retain(|_, at| *at < time);
        }
    }

    /// After a takeover by a copy that was not whole, only the orders that are vouched for must have their files.
    pub fn excuse_disorder(&mut self) {
        let others = self.tried.iter().filter(|it| !self.rows.contains_key(*it));
        self.unsettled.extend(others.cloned());
    }

    /// How often the node that takes writes must have changed. Two that do so at once add to that.
    pub fn changes_of_node(&self) -> usize {
        let mut writes = self.writes.clone();
        writes.sort_by_key(|&(.., ended)| ended);
        // A write takes effect somewhere between its start and its end.
        writes.dedup_by(|(node, began, _), (last_node, _, last_ended)| {
            node == last_node || began < last_ended
        });
        writes.len() - 1
    }

    /// For each change of node, the time during which no row or file was acknowledged.
    pub fn gaps(&self) -> Vec<Duration> {
        let mut ends = Vec::from_iter(self.writes.iter().map(|&(node, _, ended)| (ended, node)));
        ends.sort();
        ends.windows(2)
            .filter(|pair| pair[0].1 != pair[1].1)
            .map(|pair| pair[1].0 - pair[0].0)
            .collect()
    }

    /// Nothing is invented, every order is whole, and every row has its file. Returns the rows.
    #[track_caller]
    pub fn assert_sound(&self, tree: &Path, server: &Server) -> BTreeMap<String, u64> {
        let rows = server.sql("SELECT name, id FROM orders");
        let rows = BTreeMap::from_iter(
            rows.lines()
                .map(|row| row.split_once('|').unwrap())
                .map(|(name, id)| (name.to_owned(), id.parse().unwrap())),
        );
        for name in rows.keys() {
            assert!(
                self.tried.contains(name.trim_start_matches('!')),
                "{name} is invented"
            );
            if !name.starts_with('!') && !self.unsettled.contains(name) {
                assert_eq!(
                    fs::read_to_string(tree.join(name)).ok(),
                    Some(content(name)),
                    "the file of {name}"
                );
            }
        }
        for entry in fs::read_dir(tree).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            assert!(self.tried.contains(&name), "{name} is invented");
        }
        let broken = "SELECT count(*) FROM orders FULL JOIN (SELECT order_id, count(*) AS n FROM lines GROUP BY 1) AS l ON id = order_id WHERE id IS NULL OR n IS DISTINCT FROM 1";
        assert_eq!(server.sql(broken), "0");
        rows
    }

    /// As `assert_sound`, nothing that was acknowledged is lost, and no sequence value was given twice.
    #[track_caller]
    pub fn assert_kept(&self, tree: &Path, server: &Server) {
        let rows = self.assert_sound(tree, server);
        for (name, (id, _)) in &self.rows {
            assert_eq!(rows.get(name), Some(id), "the row {name}");
        }
        for name in self.deleted_rows.keys() {
            assert_eq!(rows.get(name), None, "the deleted row {name}");
        }
        for name in self.deleted_files.keys() {
            assert!(!tree.join(name).exists(), "the deleted file {name}");
        }
        for name in self.files.keys() {
            assert_eq!(
                fs::read_to_string(tree.join(name)).ok(),
                Some(content(name)),
                "the file {name}"
            );
        }
    }
}
