//! A program on a real pseudo-terminal, which util-linux's `script` provides.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use tempfile::NamedTempFile;

use crate::process::{Running, command};
use crate::until;

pub struct Terminal {
    script: Running,
    shown: NamedTempFile,
    /// How much of that `expect` has passed.
    seen: usize,
}

impl Terminal {
    /// It has 24 lines of 80 columns.
    pub fn start(program: &Command) -> Self {
        let quoted = |word: &std::ffi::OsStr| {
            format!(" '{}'", word.to_str().unwrap().replace('\'', r"'\''"))
        };
        let words = [program.get_program()]
            .into_iter()
            .chain(program.get_args());
        let line = format!(
            "stty rows 24 cols 80; exec{}",
            String::from_iter(words.map(quoted))
        );
        let mut script = command("script");
        let shown = NamedTempFile::new().unwrap();
        script
            .args(["-qefc", &line, "/dev/null"])
            .env("TERM", "xterm");
        script.envs(
            program
                .get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        );
        script
            .stdin(Stdio::piped())
            .stdout(shown.reopen().unwrap())
            .stderr(Stdio::inherit());
        Self {
            script: Running::start(&mut script),
            shown,
            seen: 0,
        }
    }

    fn shown(&self) -> Vec<u8> {
        fs::read(self.shown.path()).unwrap()
    }

    /// Waits for `text` to be shown after whatever was expected last.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> &mut Self {
        self.seen += text.len()
            + until(
                &format!("the terminal shows {text:?} (it needs `script`, from bsdutils)"),
                || {
                    self.shown()[self.seen..]
                        .windows(text.len())
                        .position(|window| window == text.as_bytes())
                },
            );
        self
    }

    pub fn press(&mut self, keys: &str) -> &mut Self {
        self.script
            .0
            .stdin
            .as_ref()
            .unwrap()
            .write_all(keys.as_bytes())
            .unwrap();
        self
    }

    /// Returns all that was shown.
    #[track_caller]
    pub fn exits(&mut self, code: i32) -> String {
        let status = until("the program on the terminal ends", || self.script.exited());
        assert_eq!(status.code(), Some(code));
        String::from_utf8(self.shown()).unwrap()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let shown = self.shown();
            let end = String::from_utf8_lossy(&shown[shown.len().saturating_sub(1500)..]);
            println!(
                "---- the end of the terminal\n{}",
                end.replace('\x1b', "^[")
            );
        }
    }
}
