//! A target as the environment of PostgreSQL's own programs, so that they make the same checks.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;

use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};

use super::tls::TlsFiles;
use super::{Target, keywords};

/// Their values are passed on as they are.
const PASSED_ON: [&str; 10] = [
    "hostaddr",
    "connect_timeout",
    "options",
    "require_auth",
    "channel_binding",
    "requirepeer",
    "sslnegotiation",
    "sslsni",
    "ssl_min_protocol_version",
    "ssl_max_protocol_version",
];

impl Target {
    /// For a program that is given no other `PG…` variables.
    pub(crate) fn environment(&self) -> Vec<(&'static str, String)> {
        let files = TlsFiles::of(self);
        let service_file = self.get("sslpassword").and_then(|passphrase| {
            passphrase_service_file(passphrase)
                .inspect_err(|cause| tracing::warn!("cannot pass sslpassword on: {cause}"))
                .ok()
        });
        let own = [
            // The files are all named below, and libpq must find no others.
            ("HOME", Some("/nonexistent".into())),
            ("PGHOST", Some(self.host().into())),
            ("PGPORT", Some(self.port().to_string())),
            ("PGDATABASE", Some(self.database())),
            ("PGUSER", Some(self.user())),
            ("PGPASSWORD", self.password()),
            ("PGAPPNAME", Some("twinlog".into())),
            // GSSAPI's encryption would take the place of TLS and its checks.
            ("PGGSSENCMODE", Some("disable".into())),
            ("PGSSLMODE", Some(self.ssl_mode().name().into())),
            ("PGSSLROOTCERT", files.roots),
            ("PGSSLCRL", files.crl),
            ("PGSSLCRLDIR", files.crl_directory),
            ("PGSSLCERT", files.certificate),
            ("PGSSLKEY", files.key),
            ("PGSERVICE", service_file.as_ref().map(|_| "twinlog".into())),
            ("PGSERVICEFILE", service_file),
        ];
        let passed_on = PASSED_ON
            .into_iter()
            .filter_map(|name| Some((keywords::find(name)?.variable?, self.get(name)?.to_owned())));
        own.into_iter()
            .filter_map(|(variable, value)| Some((variable, value?)))
            .chain(passed_on)
            .collect()
    }
}

/// `sslpassword` has no variable, and anyone can read a command line. So it goes in a service file
/// that is kept in memory for the life of this process, and that only our own user can open.
fn passphrase_service_file(passphrase: &str) -> io::Result<String> {
    static FILES: Mutex<BTreeMap<String, File>> = Mutex::new(BTreeMap::new());
    let descriptor = match FILES.lock().entry(passphrase.to_owned()) {
        Entry::Occupied(entry) => entry.get().as_raw_fd(),
        Entry::Vacant(entry) => {
            let mut file = File::from(memfd_create("pg_service.conf", MemfdFlags::CLOEXEC)?);
            writeln!(file, "[twinlog]\nsslpassword={passphrase}")?;
            entry.insert(file).as_raw_fd()
        }
    };
    Ok(format!("/proc/{}/fd/{descriptor}", std::process::id()))
}
