//! Two daemons, set up as a user would: `alpha` is the primary and `beta` the backup.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use serde_json::Value;

use crate::epilogue::shortened;
use crate::process::{Outcome, Running, binary, command, sh};
use crate::sandbox::Sandbox;
use crate::tree::Tree;
use crate::{patience, until, until_true};

const SIGN_OF_A_COPY: &str = "needs a copy of";
const SIGNS_OF_TROUBLE: [&str; 5] = [
    "apply-failed",
    "backup-changed",
    "object-held",
    "has drifted",
    "found different",
];

pub struct Pair {
    pub a: Node,
    pub b: Node,
    /// Whether `assert_equal` requires each file's holes to be in the same places. It does at first.
    pub compares_holes: bool,
    /// Dropped last, when the daemons are gone.
    pub sandbox: Sandbox,
}

pub struct Node {
    pub name: &'static str,
    /// Holds its tree and its state, and can be given a disk of its own.
    pub home: PathBuf,
    pub tree: PathBuf,
    pub state: PathBuf,
    pub config: PathBuf,
    /// The twinlog that it runs, for its daemon and for commands.
    pub binary: PathBuf,
    /// A command that the daemon is started through.
    pub wrapper: &'static [&'static str],
    log: PathBuf,
    daemon: Option<Running>,
}

impl Pair {
    pub const PRIMARY_ADDRESS: &str = "127.0.0.1:7450";

    /// `settings` are lines for the group. Nothing is started.
    pub fn configured(settings: &str) -> Self {
        let sandbox = Sandbox::enter();
        let config = sandbox.top().join("twinlog.toml");
        let [a, b] = ["alpha", "beta"].map(|name| Node::new(&sandbox, name));
        let text = format!(
            "first_primary = 'alpha'\n\
             nodes.alpha = {{ address = '{}', state_dir = 'alpha/state' }}\n\
             nodes.beta = {{ address = '127.0.0.1:7451', state_dir = 'beta/state' }}\n\
             [groups.shop]\n\
             path = {{ alpha = 'alpha/tree', beta = 'beta/tree' }}\n\
             {settings}\n",
            Self::PRIMARY_ADDRESS
        );
        fs::write(config, text).unwrap();
        a.run("keygen").exits(0);
        Self {
            a,
            b,
            compares_holes: true,
            sandbox,
        }
    }

    /// Adds lines to the configuration. `STORES` stands for the first group's directory or database.
    pub fn add_to_config(&self, lines: &str) {
        let text = fs::read_to_string(&self.a.config).unwrap();
        let is_store = |line: &&str| line.starts_with("path = ") || line.starts_with("postgres = ");
        let stores = text.lines().find(is_store).unwrap();
        fs::write(
            &self.a.config,
            format!("{text}{}\n", lines.replace("STORES", stores)),
        )
        .unwrap();
    }

    #[track_caller]
    pub fn edit_config(&self, old: &str, new: &str) {
        let text = fs::read_to_string(&self.a.config).unwrap();
        assert!(text.contains(old), "{text}");
        fs::write(&self.a.config, text.replace(old, new)).unwrap();
    }

    /// Adds the backup `gamma`, with more keys for its node.
    pub fn add_third(&self, keys: &str) -> Node {
        self.edit_config("[groups.shop]", &format!("nodes.gamma = {{ address = '127.0.0.1:7452', state_dir = 'gamma/state'{keys} }}\n[groups.shop]"));
        let text = fs::read_to_string(&self.a.config).unwrap();
        fs::write(
            &self.a.config,
            text.replace("'beta/tree'", "'beta/tree', gamma = 'gamma/tree'"),
        )
        .unwrap();
        Node::new(&self.sandbox, "gamma")
    }

    /// Returns once the backup has caught up.
    #[track_caller]
    pub fn restart(&mut self) {
        self.a.stop();
        self.b.stop();
        self.start();
    }

    pub fn running() -> Self {
        let mut pair = Self::configured("");
        pair.start();
        pair
    }

    /// Returns once the backup has caught up.
    #[track_caller]
    pub fn start(&mut self) {
        self.a.start();
        self.b.start();
        self.a.wait();
    }

    /// The backup must come to equal both the primary's disk and what the application sees there.
    #[track_caller]
    pub fn assert_equal(&self) -> Tree {
        self.a.wait();
        let backup = Tree::read(&self.b.tree);
        let disk = self.a.beneath(Tree::read);
        if self.compares_holes {
            disk.assert_same(&backup);
        } else {
            disk.without_holes()
                .assert_same(&backup.clone().without_holes());
        }
        let seen = Tree::read(&self.a.tree).without_holes();
        seen.assert_same(&backup.clone().without_holes());
        self.a.run("status").exits(0);
        self.b.run("status").exits(0);
        backup
    }

    /// As `assert_equal`, and the journal alone must have brought that about: a resync, or a
    /// recovery from an error, could hide a fault in capture or apply.
    #[track_caller]
    pub fn assert_equal_by_journal(&self) -> Tree {
        let tree = self.assert_equal();
        self.b.assert_never_mended("files");
        tree
    }
}

impl Node {
    pub fn new(sandbox: &Sandbox, name: &'static str) -> Self {
        Self {
            home: sandbox.directory(name),
            tree: sandbox.directory(&format!("{name}/tree")),
            state: sandbox.directory(&format!("{name}/state")),
            config: sandbox.top().join("twinlog.toml"),
            log: sandbox.top().join(format!("{name}.log")),
            binary: binary(),
            wrapper: &[],
            daemon: None,
            name,
        }
    }

    /// `arguments` are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut twinlog = command("env");
        twinlog
            .args(self.wrapper)
            .arg(&self.binary)
            .args(arguments.split(' '));
        twinlog
            .args(["--node", self.name, "--config"])
            .arg(&self.config);
        twinlog
    }

    pub fn run(&self, arguments: &str) -> Outcome {
        Outcome::of(&mut self.command(arguments))
    }

    /// Runs a script in the tree.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        sh(&self.tree, script)
    }

    /// Starts the daemon, and does not wait for it.
    pub fn launch(&mut self, arguments: &str) {
        let log = File::options().create(true).append(true).open(&self.log);
        let mut run = self.command(arguments);
        self.daemon = Some(Running::start(
            run.stdout(Stdio::null()).stderr(log.unwrap()),
        ));
    }

    /// Returns once its mount is in place.
    #[track_caller]
    pub fn start(&mut self) {
        self.launch("run");
        self.until_up();
    }

    #[track_caller]
    pub fn until_up(&mut self) {
        until_true("the daemon answers", || {
            assert_eq!(self.daemon().exited(), None, "{} has exited", self.name);
            self.run("status").code != Some(4)
        });
    }

    /// Tries to start a daemon, which must give up.
    #[track_caller]
    pub fn failed_start(&self) -> Outcome {
        let mut run = self.command("run");
        let mut daemon = Running::start(run.stdout(Stdio::null()).stderr(Stdio::piped()));
        let stderr = daemon.0.stderr.take().unwrap();
        Outcome {
            code: daemon.finish(),
            stdout: String::new(),
            stderr: std::io::read_to_string(stderr).unwrap(),
        }
    }

    pub fn daemon(&mut self) -> &mut Running {
        self.daemon.as_mut().unwrap()
    }

    /// The most memory that the daemon has held.
    pub fn peak_bytes(&mut self) -> u64 {
        self.memory("VmHWM:")
    }

    pub fn resident_bytes(&mut self) -> u64 {
        self.memory("VmRSS:")
    }

    fn memory(&mut self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.daemon().0.id())).unwrap();
        let (_, rest) = status.split_once(field).unwrap();
        rest.split_whitespace()
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap()
            << 10
    }

    /// All that the daemon has written so far, to files and elsewhere.
    pub fn written_bytes(&mut self) -> u64 {
        let io = fs::read_to_string(format!("/proc/{}/io", self.daemon().0.id())).unwrap();
        let count = io.lines().find_map(|line| line.strip_prefix("wchar: "));
        count.unwrap().parse().unwrap()
    }

    /// Of all the daemon's threads so far.
    pub fn processor_time(&mut self) -> Duration {
        let clock = clock_getcpuclockid(Pid::from_raw(self.daemon().0.id().cast_signed()));
        clock.unwrap().now().unwrap().into()
    }

    #[track_caller]
    pub fn stop(&mut self) {
        self.daemon().signal(Signal::SIGTERM);
        assert_eq!(self.daemon.take().unwrap().finish(), Some(0));
    }

    #[track_caller]
    pub fn kill(&mut self) {
        assert_eq!(
            self.daemon().exited(),
            None,
            "{} had died by itself",
            self.name
        );
        self.daemon = None;
    }

    /// Kills the daemon, if there is one.
    pub fn abandon(&mut self) {
        self.daemon = None;
    }

    #[track_caller]
    pub fn wait(&self) {
        self.run(&format!("wait --timeout {}", patience().as_secs()))
            .exits(0);
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.run("status --json").json()
    }

    #[track_caller]
    pub fn until_role(&self, role: &str) {
        until_true(&format!("{} is {role}", self.name), || {
            self.status()["role"] == role
        });
    }

    /// Returns the problem's message.
    #[track_caller]
    pub fn until_problem(&self, code: &str, saying: &str) -> String {
        until(&format!("{} reports {code}: {saying}", self.name), || {
            let status = self.status();
            let problems = status["problems"].as_array()?.iter();
            let mut messages = problems
                .filter(|p| p["code"] == code)
                .filter_map(|p| p["message"].as_str());
            messages
                .find(|message| message.contains(saying))
                .map(String::from)
        })
    }

    /// Returns once `status` gives a reason against a switch that says so.
    #[track_caller]
    pub fn until_blocker(&self, saying: &str) {
        until_true(&format!("a switch is blocked by {saying:?}"), || {
            let status = self.status();
            status["switch_ready"] == false
                && status["switch_blockers"].to_string().contains(saying)
        });
    }

    #[track_caller]
    pub fn until_ready(&self) {
        until_true("a switch is possible", || {
            self.status()["switch_ready"] == true
        });
    }

    /// `status` says that a failover would keep all that was written before this time.
    #[track_caller]
    pub fn safe_until(&self) -> Option<Instant> {
        let asked = Instant::now();
        let seconds = self.status()["failover_loss_seconds"].as_f64()?;
        asked.checked_sub(Duration::from_secs_f64(seconds))
    }

    /// Returns once `status` says that a failover would keep all that has been written so far.
    #[track_caller]
    pub fn until_safe(&self) {
        let now = Instant::now();
        until_true("all is safe", || self.safe_until() >= Some(now));
    }

    /// One figure of the first backup in `status`.
    #[track_caller]
    pub fn figure(&self, name: &str) -> Value {
        self.status()["groups"][0]["backups"][0][name].take()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    #[track_caller]
    pub fn until_logged(&self, text: &str) {
        until_true(&format!("{} logs {text:?}", self.name), || {
            self.log().contains(text)
        });
    }

    /// It has made no copy but the first, and has met no error.
    #[track_caller]
    pub fn assert_never_mended(&self, store: &str) {
        let log = self.log();
        assert_eq!(
            log.matches(&format!("syncing: {} needs a copy of {store}", self.name))
                .count(),
            1
        );
        for sign in SIGNS_OF_TROUBLE {
            assert_eq!(log.lines().find(|line| line.contains(sign)), None);
        }
    }

    /// How many copies of a whole store it has needed.
    pub fn copies(&self) -> usize {
        self.log().matches(SIGN_OF_A_COPY).count()
    }

    /// The lines of its log that tell of a copy, an error or a repair.
    pub fn mendings(&self) -> Vec<String> {
        let is_mending = |line: &&str| {
            line.contains(SIGN_OF_A_COPY) || SIGNS_OF_TROUBLE.iter().any(|sign| line.contains(sign))
        };
        self.log()
            .lines()
            .filter(is_mending)
            .map(String::from)
            .collect()
    }

    /// The entry in `objects --json`, or null.
    #[track_caller]
    pub fn object(&self, name: &str) -> Value {
        let all = self.run(&format!("objects {name} --json")).exits(0).json();
        let found = all
            .as_array()
            .unwrap()
            .iter()
            .find(|listed| listed["object"] == name);
        found.cloned().unwrap_or_default()
    }

    /// As `GROUP STATE`.
    #[track_caller]
    pub fn standing(&self, name: &str) -> String {
        let object = self.object(name);
        ["group", "state"]
            .map(|key| object[key].as_str().unwrap_or("-"))
            .join(" ")
    }

    #[track_caller]
    pub fn until_state(&self, name: &str, state: &str) {
        until_true(&format!("{name} is {state}"), || {
            self.object(name)["state"] == state
        });
    }

    /// The findings of an audit, each as `OBJECT KIND`, sorted.
    #[track_caller]
    pub fn audit(&self, arguments: &str, code: i32) -> Vec<String> {
        let report = self
            .run(&format!("audit {arguments} --json"))
            .exits(code)
            .json();
        let line = |finding: &Value| {
            assert_eq!(finding["repaired"], code == 0, "{finding}");
            ["object", "kind"]
                .map(|key| finding[key].as_str().unwrap())
                .join(" ")
        };
        let mut lines = Vec::from_iter(report["findings"].as_array().unwrap().iter().map(line));
        lines.sort();
        lines
    }

    /// The segment files of all its spill queues.
    pub fn spill_segments(&self) -> Vec<PathBuf> {
        let found = sh(
            &self.state,
            "find groups -name '*.spill' -ignore_readdir_race 2>/dev/null | sort || true",
        );
        found.lines().map(|line| self.state.join(line)).collect()
    }

    /// The journal's files, oldest first.
    pub fn segments(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.state.join("groups/shop/journal")).unwrap();
        let mut files = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
        files.retain(|file| file.extension().is_some_and(|kind| kind == "journal"));
        files.sort();
        files
    }

    /// Runs a script in the real directory, past any fence.
    #[track_caller]
    pub fn tamper(&self, script: &str) {
        self.beneath(|tree| sh(tree, script));
    }

    /// Reaches the real directory, behind the daemon's back.
    pub fn beneath<T>(&self, work: impl FnOnce(&Path) -> T) -> T {
        let view = self.home.with_extension("view");
        fs::create_dir_all(&view).unwrap();
        mount_bind(&self.home, &view).unwrap();
        let result = work(&view.join("tree"));
        unmount(&view, UnmountFlags::DETACH).unwrap();
        result
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let last = Vec::from_iter(log.lines().rev().take(40).map(|line| shortened(line, 500)));
            let last = Vec::from_iter(last.into_iter().rev()).join("\n");
            println!("---- the end of {}'s log\n{last}", self.name);
        }
    }
}
