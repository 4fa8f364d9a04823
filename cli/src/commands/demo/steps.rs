//! What the demo does, step by step. Every line that it prints is something that it has checked.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use tokio::process::Command;
use tokio::time::sleep;
use twinlog_daemon::Client;
use twinlog_problems::{Context, Failure};

use super::compare::{Compared, compare};
use super::pair::Pair;
use super::servers::Servers;
use super::tables::{self, SAMPLE_ROWS};
use super::{damage, since};
use crate::commands::journal::show;
use crate::commands::status::text;
use crate::output::{Output, size};

const SAMPLE_FILES: usize = 500;
const FILES_WHILE_DOWN: usize = 200;
const ARRIVAL_POLL: Duration = Duration::from_millis(1);
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(60);

/// A change in a folder of the primary, and the sign that it has reached the backup's.
struct Step {
    shown: &'static str,
    make: fn(&Path) -> io::Result<()>,
    has_arrived: fn(&Path) -> bool,
}

const STEPS: [Step; 6] = [
    Step {
        shown: "mkdir orders",
        make: |at| fs::create_dir(at.join("orders")),
        has_arrived: |at| at.join("orders").is_dir(),
    },
    Step {
        shown: "echo '2 lamps' >orders/draft",
        make: |at| fs::write(at.join("orders/draft"), "2 lamps\n"),
        has_arrived: |at| fs::read(at.join("orders/draft")).is_ok_and(|text| text == b"2 lamps\n"),
    },
    Step {
        shown: "mv orders/draft orders/1001",
        make: |at| fs::rename(at.join("orders/draft"), at.join("orders/1001")),
        has_arrived: |at| at.join("orders/1001").exists(),
    },
    Step {
        shown: "chmod 600 orders/1001",
        make: |at| fs::set_permissions(at.join("orders/1001"), PermissionsExt::from_mode(0o600)),
        has_arrived: |at| {
            let file = fs::metadata(at.join("orders/1001"));
            file.is_ok_and(|file| file.permissions().mode() & 0o777 == 0o600)
        },
    },
    Step {
        shown: "ln -s 1001 orders/latest",
        make: |at| symlink("1001", at.join("orders/latest")),
        has_arrived: |at| at.join("orders/latest").is_symlink(),
    },
    Step {
        shown: "rm orders/latest",
        make: |at| fs::remove_file(at.join("orders/latest")),
        has_arrived: |at| !at.join("orders/latest").is_symlink(),
    },
];

pub(super) async fn run(
    pair: &mut Pair,
    servers: Result<&Servers, &Failure>,
    own_tree: Option<&Path>,
    output: Output,
) -> Result<Compared, Failure> {
    let primary = pair.primary.tree.clone();
    let backup = pair.backup.tree.clone();
    let scratch = pair.scratch.path().display();
    output.narrate(format!("A pair on loopback, in {scratch}"))?;
    match own_tree {
        Some(tree) => {
            let shown = tree.display();
            output.narrate(format!("\n1. The primary, alpha, gets a copy of {shown}"))?;
            copy_tree(tree, &primary).await?;
        }
        None => {
            output.narrate(format!("\n1. The primary, alpha, has {SAMPLE_FILES} files"))?;
            write_files(&primary.join("products"), SAMPLE_FILES)?;
        }
    }
    match servers {
        Ok(servers) => {
            tables::fill(servers).await?;
            output.narrate(format!(
                "   It also has a PostgreSQL table of {SAMPLE_ROWS} rows"
            ))?;
        }
        Err(reason) => output.narrate(format!("   Tables are left out: {}", reason.message))?,
    }
    let began = Instant::now();
    let writable = fs::File::open(&backup).context("open", &backup)?;
    if let Some(reason) = pair.start().await? {
        output.narrate(format!(
            "   This user cannot mount FUSE, so the pair uses capture = \"snapshot\": no change is\n   \
             journaled, and each step below takes a snapshot. The daemon said:\n   {reason}"
        ))?;
    }
    pair.catch_up().await?;
    output.narrate(format!(
        "   Both daemons started, and beta had its first copy after {}",
        since(began)
    ))?;

    output.narrate("\n2. Changes on alpha arrive on beta")?;
    let folder = make_own_folder(&primary)?;
    let here = primary.join(&folder);
    let there = backup.join(&folder);
    for step in STEPS {
        let shown = step.shown;
        let began = Instant::now();
        (step.make)(&here).context("change", &here)?;
        if pair.takes_snapshots {
            pair.catch_up().await?;
        }
        while !(step.has_arrived)(&there) {
            if began.elapsed() > ARRIVAL_TIMEOUT {
                let status = text::plain(&Client(&pair.primary.local).status().await?);
                let message = format!("`{shown}` did not arrive\n{status}");
                return Err(Failure::failed(message));
            }
            sleep(ARRIVAL_POLL).await;
        }
        output.narrate(format!("   {shown:<42} seen after {}", since(began)))?;
    }
    if let Ok(servers) = servers {
        tables::change(pair, servers, output).await?;
    }
    if output == Output::Text && !pair.takes_snapshots {
        let object = format!("file:{folder}/orders");
        output.narrate(format!("\n$ twinlog journal show {object}"))?;
        let args = show::Args::of_object(object.parse().ok());
        show::run(&args, &pair.primary.local, output)?;
    }

    output.narrate(format!(
        "\n3. beta's daemon gets kill -9, and alpha takes {FILES_WHILE_DOWN} more files"
    ))?;
    pair.backup.kill().await?;
    write_files(&here.join("invoices"), FILES_WHILE_DOWN)?;
    let began = Instant::now();
    pair.backup.start().await?;
    pair.catch_up().await?;
    let took = since(began);
    output.narrate(format!("   Restarted, beta had caught up after {took}"))?;
    let status = Client(&pair.primary.local).status().await?;
    output.narrate(format!("\n$ twinlog status\n{}", text::plain(&status)))?;

    output.narrate("\n4. beta is damaged behind its daemon's back")?;
    let file = format!("{folder}/orders/1001");
    damage::show(pair, &writable, &file, servers.ok(), output).await?;

    drop(writable);

    let mut step = 5;
    if !pair.takes_snapshots {
        output.narrate(format!(
            "\n{step}. Someone makes a mistake, and it is undone"
        ))?;
        super::undo::show(pair, &format!("{folder}/invoices"), servers.ok(), output).await?;
        step += 1;
    }

    output.narrate(format!("\n{step}. Both sides are read and compared"))?;
    let compared = tokio::task::spawn_blocking(move || compare(&primary, &backup)).await;
    let mut compared = compared.context("compare the trees in", pair.scratch.path())??;
    output.narrate(format!(
        "   Equal: {} objects and {}, with their owners, modes, times, links and xattrs",
        compared.objects,
        size(compared.bytes)
    ))?;
    if let Ok(servers) = servers {
        let rows = compared.rows.insert(tables::compare(servers).await?);
        output.narrate(format!("   Equal: {rows} rows"))?;
    }
    output.narrate(format!("\n{}. Production moves to beta", step + 1))?;
    super::switch::show(pair, &format!("{folder}/orders/1002"), servers.ok(), output).await?;
    Ok(compared)
}

fn write_files(directory: &Path, count: usize) -> Result<(), Failure> {
    fs::create_dir(directory).context("create", directory)?;
    (1..=count).try_for_each(|number| {
        let file = directory.join(format!("{number}.txt"));
        fs::write(&file, format!("item {number}\n").repeat(number)).context("write", &file)
    })
}

/// A new folder, whatever names the user's tree has.
fn make_own_folder(tree: &Path) -> Result<String, Failure> {
    let mut name = "shop".to_owned();
    while fs::symlink_metadata(tree.join(&name)).is_ok() {
        name += "-demo";
    }
    fs::create_dir(tree.join(&name)).context("write in", tree)?;
    Ok(name)
}

pub(super) async fn copy_tree(from: &Path, to: &Path) -> Result<(), Failure> {
    let source = fs::canonicalize(from).ok().filter(|path| path.is_dir());
    let shown = from.display();
    let source = source.ok_or(Failure::usage(format!(
        "{shown} is not a directory; correct --path"
    )))?;
    if fs::canonicalize(to).is_ok_and(|to| to.starts_with(&source)) {
        return Err(Failure::usage(format!(
            "{shown} holds the demo's scratch folder; set TMPDIR to a directory outside it"
        )));
    }
    let mut copy = Command::new("cp");
    copy.args(["-a", "--"]).arg(source.join(".")).arg(to);
    let copied = copy.kill_on_drop(true).output().await;
    let copied = copied.context("run cp on", from)?;
    if !copied.status.success() {
        let complaints = String::from_utf8_lossy(&copied.stderr);
        return Err(Failure::failed(format!(
            "cannot copy {shown}: {}. It must be readable, and fit twice in TMPDIR",
            complaints.lines().next().unwrap_or("cp was stopped")
        )));
    }
    fs::set_permissions(to, PermissionsExt::from_mode(0o755)).context("open", to)
}
