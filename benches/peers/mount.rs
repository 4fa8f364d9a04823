//! What the mount costs the application.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use rig::noise;
use rig::pair::Pair;
use rig::process::sh;

use crate::files::{FILES, pack, unpack};
use crate::table::{Target, compare, medians, time};

const COMMITS: usize = 4000;
const READS: usize = 400_000;
const PAGES: u64 = 16_384;

type Work = fn(&Pair, &Path) -> Duration;

fn commit(pair: &Pair, tree: &Path) -> Duration {
    let script = pair.sandbox.top().join("commits.sql");
    let inserts = "INSERT INTO items VALUES (randomblob(100));\n".repeat(COMMITS);
    fs::write(&script, format!("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE items (value);\n{inserts}")).unwrap();
    let took = time(|| {
        drop(sh(
            tree,
            &format!("sqlite3 -bail items.db <{}", script.display()),
        ))
    });
    assert_eq!(
        sh(tree, "sqlite3 items.db 'SELECT count(*) FROM items'").trim(),
        COMMITS.to_string()
    );
    took
}

fn untar(pair: &Pair, tree: &Path) -> Duration {
    time(|| unpack(pair, tree))
}

fn read(_: &Pair, tree: &Path) -> Duration {
    let content = noise(PAGES as usize * 4096);
    let mut page = [0; 4096];
    fs::write(tree.join("pages"), &content).unwrap();
    assert!(fs::read(tree.join("pages")).unwrap() == content);
    let file = File::open(tree.join("pages")).unwrap();
    time(|| {
        (0..READS).for_each(|_| {
            file.read_exact_at(&mut page, fastrand::u64(..PAGES) * 4096)
                .unwrap()
        })
    })
}

/// A backup has a machine of its own, so it is stopped meanwhile. All is journaled, and it catches up afterwards.
pub(crate) fn against_the_bare_directory() {
    let mut pair = Pair::running();
    pack(&pair, FILES);
    let works: [(&str, Work, f64); 3] = [
        ("4,000 SQLite commits in WAL mode", commit, 0.55),
        ("An untar of 20,000 files", untar, 0.25),
        ("400,000 warm reads of 4 KiB", read, 0.9),
    ];
    for (name, work, least) in works {
        pair.b.stop();
        let [ours, bare] = medians(|| {
            let folder = fastrand::u64(..).to_string();
            ["alpha/tree", "bare"]
                .map(|top| work(&pair, &pair.sandbox.directory(&format!("{top}/{folder}"))))
        });
        compare(
            &format!("{name}, for the application"),
            ours,
            "The bare directory",
            bare,
            Target::Speed(least),
        );
        pair.b.start();
        pair.a.wait();
    }
    pair.assert_equal_by_journal();
}
