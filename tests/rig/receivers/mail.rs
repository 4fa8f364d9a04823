//! An SMTP server within the test's own network.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use crate::process::{Running, command, sh, tool};
use crate::sandbox::Sandbox;
use crate::{until, until_true};

/// Writes `ca.pem`, and the certificate that it gives the server for `localhost` and 192.0.2.1.
pub fn make_certificate(sandbox: &Sandbox) {
    sh(
        sandbox.top(),
        "new='openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'
         $new -subj /CN=authority -keyout ca.key -out ca.pem
         $new -subj /CN=mail -keyout mail.key -out mail.pem -CA ca.pem -CAkey ca.key \
             -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost,IP:192.0.2.1",
    );
}

pub struct MailServer {
    directory: PathBuf,
    _process: Running,
}

impl MailServer {
    /// `ports` are as `mail_server.py` describes them.
    pub fn start(sandbox: &Sandbox, ports: &[&str]) -> Self {
        let python = tool("../smtp/bin/python");
        assert!(
            python.exists(),
            "this test needs aiosmtpd; run it with tests/run"
        );
        let directory = sandbox.top().to_owned();
        let mut server = command(python);
        server
            .args(["-c", include_str!("mail_server.py")])
            .args(ports)
            .current_dir(&directory);
        let _process = Running::start(&mut server);
        until_true("the mail server listens", || {
            directory.join("mails").exists()
        });
        Self {
            directory,
            _process,
        }
    }

    /// As Python's own parser reads them.
    pub fn mails(&self) -> Vec<Value> {
        self.records("mails")
    }

    /// Each user who has tried to log in, and whether under TLS.
    pub fn logins(&self) -> Vec<Value> {
        self.records("logins")
    }

    /// Returns the first mail whose body holds `text`.
    #[track_caller]
    pub fn until(&self, text: &str) -> Value {
        until(&format!("a mail says {text:?}"), || {
            self.mails()
                .into_iter()
                .find(|mail| mail["body"].as_str().unwrap().contains(text))
        })
    }

    fn records(&self, file: &str) -> Vec<Value> {
        let text = fs::read_to_string(self.directory.join(file)).unwrap_or_default();
        let whole = text
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'));
        whole
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }
}
