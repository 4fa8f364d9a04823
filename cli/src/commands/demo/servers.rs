//! Two throwaway PostgreSQL servers, each with only a socket in a private folder.

use std::fs::{self, File};
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::unistd::{Uid, User};
use tempfile::TempDir;
use tokio::process::{Child, Command};
use twinlog_problems::{Context, Failure};

use super::{child, scratch_folder};

const OLDEST_VERSION: u32 = 15;
const START_POLL: Duration = Duration::from_millis(20);

pub(super) struct Servers {
    pub(super) primary: Server,
    pub(super) backup: Server,
}

pub(super) struct Server {
    programs: PathBuf,
    /// PostgreSQL refuses to run as root.
    owner: Option<User>,
    home: TempDir,
    process: Option<Child>,
}

/// The newest in a usual place, or else whatever is in `PATH`.
fn find_programs() -> Option<PathBuf> {
    let usual = |major| {
        [
            format!("/usr/lib/postgresql/{major}/bin"),
            format!("/usr/pgsql-{major}/bin"),
        ]
    };
    let usual = (OLDEST_VERSION..100)
        .rev()
        .flat_map(usual)
        .map(PathBuf::from);
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_complete = |folder: &PathBuf| {
        ["initdb", "postgres", "psql", "pg_dump"]
            .iter()
            .all(|name| folder.join(name).exists())
    };
    usual.chain(std::env::split_paths(&path)).find(is_complete)
}

impl Servers {
    /// The failure says why the demo must do without tables.
    pub(super) async fn start() -> Result<Self, Failure> {
        let programs = find_programs().ok_or_else(|| {
            Failure::failed(
                "PostgreSQL's server programs, 15 or later, are not installed. \
                 `apt install postgresql` or `dnf install postgresql-server` gets them",
            )
        })?;
        let mut servers = Self {
            primary: Server::new(&programs)?,
            backup: Server::new(&programs)?,
        };
        let (primary, backup) = tokio::join!(servers.primary.start(), servers.backup.start());
        match primary.and(backup) {
            Ok(()) => Ok(servers),
            Err(failure) => servers.remove().await.and(Err(failure)),
        }
    }

    pub(super) async fn remove(self) -> Result<(), Failure> {
        let (primary, backup) = tokio::join!(self.primary.remove(), self.backup.remove());
        primary.and(backup)
    }
}

impl Server {
    fn new(programs: &Path) -> Result<Self, Failure> {
        let named = |name| User::from_name(name).ok().flatten();
        let owner = if Uid::effective().is_root() {
            named("postgres").or_else(|| named("nobody"))
        } else {
            None
        };
        let home = scratch_folder()?;
        chown(&home, owner.as_ref().map(|user| user.uid.as_raw()), None)
            .context("hand over", home.path())?;
        Ok(Self {
            programs: programs.to_owned(),
            owner,
            home,
            process: None,
        })
    }

    pub(super) fn connection_string(&self) -> String {
        self.connection_to("postgres")
    }

    pub(super) fn connection_to(&self, database: &str) -> String {
        let home = self.home.path().to_string_lossy();
        let host = home.replace('\\', "\\\\").replace('\'', "\\'");
        format!("host='{host}' port=5432 dbname={database} user=postgres")
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.programs.join(program));
        command.current_dir(&self.home).env_clear().process_group(0);
        if let Some(user) = &self.owner {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        command
    }

    async fn run(&self, program: &str, arguments: &[&str]) -> Result<String, Failure> {
        let output = self.command(program).args(arguments).output().await;
        let output = output.context("run", &self.programs.join(program))?;
        let text = |bytes| String::from_utf8_lossy(bytes).trim_end().to_owned();
        if output.status.success() {
            Ok(text(&output.stdout))
        } else {
            Err(Failure::failed(text(&output.stderr)))
        }
    }

    pub(super) async fn sql(&self, sql: &str) -> Result<String, Failure> {
        let database = self.connection_string();
        let arguments = ["-XqAt", "-d", &database, "-c", sql];
        self.run("psql", &arguments).await
    }

    /// Takes all that a database of another server has.
    pub(super) async fn restore(&self, other: &Self, database: &str) -> Result<(), Failure> {
        let dump = self
            .home
            .path()
            .join("dump.sql")
            .to_string_lossy()
            .into_owned();
        self.run(
            "pg_dump",
            &["-d", &other.connection_to(database), "-f", &dump],
        )
        .await?;
        let arguments = [
            "-Xq1",
            "-vON_ERROR_STOP=1",
            "-d",
            &self.connection_string(),
            "-f",
            &dump,
        ];
        self.run("psql", &arguments).await.map(drop)
    }

    async fn start(&mut self) -> Result<(), Failure> {
        let arguments = [
            "-Ddata",
            "-Upostgres",
            "-Atrust",
            "-EUTF8",
            "--no-locale",
            "--no-sync",
        ];
        self.run("initdb", &arguments).await?;
        let mut postgres = self.command("postgres");
        let log = self.home.path().join("log");
        postgres
            .args(["-Ddata", "-h", "", "-cwal_level=logical", "-k"])
            .arg(self.home.path());
        postgres.stderr(File::create(&log).context("create", &log)?);
        let spawned = child::spawn(&mut postgres, Signal::SIGQUIT);
        self.process = Some(spawned.context("start PostgreSQL in", self.home.path())?);
        while self.sql("SELECT").await.is_err() {
            if let Some(process) = &mut self.process
                && !matches!(process.try_wait(), Ok(None))
            {
                let log = fs::read_to_string(&log).unwrap_or_default();
                let message = format!("PostgreSQL does not start:\n{}", log.trim_end());
                return Err(Failure::failed(message));
            }
            tokio::time::sleep(START_POLL).await;
        }
        Ok(())
    }

    async fn remove(mut self) -> Result<(), Failure> {
        let home = self.home.path().to_owned();
        if let Some(process) = &mut self.process {
            child::stop(process, Signal::SIGQUIT)
                .await
                .context("stop PostgreSQL in", &home)?;
        }
        self.home.close().context("remove", &home)
    }
}
