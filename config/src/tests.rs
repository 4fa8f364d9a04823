use twinlog_postgres::{Target, own_name};

use super::*;

const SYNTAX: DatabaseSyntax = DatabaseSyntax {
    read: |text| {
        let target: Target = text.parse()?;
        Ok(Database {
            text: text.into(),
            server: target.server(),
            name: target.database(),
            has_password: target.has_password(),
        })
    },
    own_name,
};

const PAIR: &str = r#"first_primary = "alpha"
[nodes.alpha]
address = "192.0.2.1:7450"
[nodes.beta]
address = "beta.example.com:7450"
[groups.shop]
path = "/srv/shop"
"#;

fn parse(text: &str) -> Result<Config, Failure> {
    Config::parse(Path::new("/etc/pair/twinlog.toml"), text.as_bytes(), SYNTAX)
}

fn with(line: &str) -> String {
    format!("{PAIR}{line}\n")
}

#[test]
fn values_can_differ_by_node_and_relative_paths_start_at_the_file() {
    let text = with("journal_limit = { beta = '2 GiB' }\ncopy_rate = '1MiB/s'");
    let text = text.replace("\"/srv/shop\"", "{ alpha = '/srv/a/', beta = 'b' }");
    let config = parse(&text).unwrap();
    assert_eq!(config.key_file, Path::new("/etc/pair/twinlog.key"));
    let expected = |path: &str, journal_limit_bytes| GroupConfig {
        path: Some(path.into()),
        postgres: None,
        procedures: BTreeMap::new(),
        delayed: false,
        batch_size: group::BATCH_SIZE,
        apply_every: None,
        workers: None,
        history: None,
        work_log_bytes: 64 << 20,
        journal_limit_bytes,
        copy_bytes_per_second: Some(1 << 20),
        selection: Selection {
            group: "shop".into(),
            types: vec![StoreKind::Files, StoreKind::Tables],
            entries: None,
            start_journaling: None,
            exclude: Vec::new(),
            has_backups: true,
        },
        capture: CaptureMode::Journal,
        saved_limit_bytes: 10 << 30,
        spill_limit_bytes: 10 << 30,
        spill_segment_bytes: 64 << 20,
        audit_every: Duration::from_secs(3600),
        auto_repair: true,
        delivery: twinlog_replicator::Delivery::Asynchronous,
    };
    assert_eq!(config.groups["shop"]["alpha"], expected("/srv/a", 10 << 30));
    assert_eq!(
        config.groups["shop"]["beta"],
        expected("/etc/pair/b", 2 << 30)
    );
}

#[test]
fn nodes_agree_whatever_the_spelling_and_disagree_on_any_other_value() {
    let digest = |text: &str| parse(text).unwrap().digest;
    let plain = with("journal_limit = '64MiB'\ncommit_mode = 'delayed'");
    for same in [
        format!("\u{feff}{}", plain.replace('\n', "\r\n")),
        plain
            .replace("64MiB", "64 mib")
            .replace("delayed", "Delayed"),
        plain.replace("'64MiB'", "67_108_864"),
        plain.replace("192.0.2.1", "[2001:db8::1]"),
    ] {
        assert_eq!(digest(&same), digest(&plain), "{same}");
    }
    for (old, new) in [("64", "65"), ("delayed", "immediate"), ("/shop", "/other")] {
        assert_ne!(digest(&plain.replace(old, new)), digest(&plain), "{new}");
    }
}

#[test]
fn a_mistake_is_refused_with_its_place_and_its_fix() {
    let changed = |old, new| PAIR.replace(old, new);
    let mistakes = [
        (format!("```toml\n{PAIR}```"), "1, column 8", "Markdown"),
        (PAIR.replace('\n', "\r"), "1, column 25", "LF or CRLF"),
        (
            with("workers =\u{a0}2"),
            "8, column 10",
            "retype the \\u{a0}",
        ),
        (
            with("postgres = 'shop'"),
            "8, column 12",
            "not a connection string",
        ),
        (with("apply_every = 'often'"), "8, column 15", "such as 90s"),
        (with("batch_size = 0"), "8, column 14", "from 1 to"),
        (
            with("procedures.'a.b' = { insert = 'f' }"),
            "8, column 1",
            "needs `postgres`",
        ),
        (
            with("postgres = 'dbname=a'\nprocedures.'a.b' = { insrt = 'f' }"),
            "9, column 22",
            "`insert`?",
        ),
        (
            with("postgres = 'dbname=a'\nprocedures.b = { insert = 'f' }"),
            "9, column 12",
            "SCHEMA.NAME",
        ),
        (
            with("[groups.b]\npath = { alpha = '/srv/shop', beta = '/b' }"),
            "8, column 9",
            "but not on beta",
        ),
        (
            with("[groups.b]\npath = '/srv/shop'\ncapture = 'snapshot'"),
            "8, column 9",
            "the same `capture`",
        ),
        (with("select = 'entries'"), "8, column 10", "entries = ["),
        (
            with("entries = ['file:a']"),
            "8, column 11",
            "without select",
        ),
        (
            with("exclude = ['file:a', 'tmp']"),
            "8, column 22",
            "write file:PATH",
        ),
        (
            with("exclude = 'file:a'"),
            "8, column 11",
            "square brackets",
        ),
        (
            with("start_journaling = ['table:a.b']"),
            "8, column 21",
            "no `postgres`",
        ),
        (
            with("types = ['files']"),
            "8, column 10",
            "did you mean `file`?",
        ),
        (
            with("auto_repair = 'often'"),
            "8, column 15",
            "true or false",
        ),
        (
            changed("[groups", "follows = 'beta'\n[groups"),
            "6, column 11",
            "the node itself",
        ),
        (
            with("jornal_limit = 1"),
            "8, column 1",
            "did you mean `journal_limit`?",
        ),
        (with("key_file = 'k'"), "8, column 1", "put it at the top"),
        (
            with("sync_timeout = 'nver'"),
            "8, column 16",
            "write a duration",
        ),
        (
            with("delivery = 'sync'\ncapture = 'snapshot'"),
            "9, column 11",
            "remove one of them",
        ),
        (
            with("[hooks]\nstop = 'systemctl stop shop'"),
            "9, column 8",
            "a program and its arguments",
        ),
        (
            with("[hooks]\nfence = []"),
            "9, column 9",
            "a program and its arguments",
        ),
        (
            with("[hooks]\nstrat = ['true']"),
            "9, column 1",
            "did you mean `start`?",
        ),
        (
            with("journal_limit = '1 parsec'"),
            "8, column 17",
            "such as \"64MiB\"",
        ),
        (with("journal_limit = -5"), "8, column 17", "at least"),
        (
            with("journal_limit = '9999999PiB'"),
            "8, column 17",
            "too large",
        ),
        (with("work_log_size = '1KiB'"), "8, column 17", "at least"),
        (with("workers = 0"), "8, column 11", "from 1 to 256"),
        (
            with("workers = 2\ncommit_mode = 'delayed'"),
            "8, column 11",
            "must be 1",
        ),
        (
            with("commit_mode = 'delyed'"),
            "8, column 15",
            "did you mean `delayed`?",
        ),
        (
            with("nodes = ['alpha', 'bta']"),
            "8, column 19",
            "did you mean `beta`?",
        ),
        (
            with("workers = { gamma = 1 }"),
            "8, column 21",
            "alpha, beta",
        ),
        (
            with("[groups.b]\npath = '/srv/shop/b'"),
            "9, column 8",
            "overlaps",
        ),
        (
            with("[groups.'../b']\npath = '/b'"),
            "8, column 9",
            "cannot be a name",
        ),
        (with("workers = two"), "8, column 11", "not valid TOML"),
        (
            changed("/srv/shop", "/var"),
            "7, column 8",
            "holds the state_dir",
        ),
        (
            changed("\"/srv/shop\"", "{ alpha = '/a' }"),
            "7, column 8",
            "lacks beta",
        ),
        (
            changed("path = \"/srv/shop\"", ""),
            "6, column 9",
            "lacks `path`",
        ),
        (
            changed("192.0.2.1:7450", "192.0.2.1"),
            "3, column 11",
            "a host and a port",
        ),
        (
            changed("192.0.2.1", "192.0.2.300"),
            "3, column 11",
            "a host and a port",
        ),
        (
            changed("beta.example.com", "192.0.2.1"),
            "5, column 11",
            "that of alpha",
        ),
        (
            changed("= \"alpha\"", "= \"Alpha\""),
            "1, column 17",
            "did you mean `alpha`?",
        ),
    ];
    for (text, place, fix) in mistakes {
        assert_refused(&text, place, fix);
    }
}

/// Returns the message.
#[track_caller]
fn assert_refused(text: &str, place: &str, fix: &str) -> String {
    let message = parse(text).err().expect(text).message;
    let found = message.contains(&format!("line {place}:")) && message.contains(fix);
    assert!(found, "expected line {place} and {fix:?} in: {message}");
    message
}

fn email(lines: &str) -> Email {
    let config = parse(&with(&format!("[alerts.email]\n{lines}")));
    config.unwrap().alerts.email.unwrap()
}

#[test]
fn mail_settings_are_read_in_their_usual_spellings() {
    let both = email("to = ['root@localhost', 'Ops <ops@example.org>']");
    assert_eq!((both.to.len(), &both.smtp), (2, &None));
    assert_eq!(email("to = ['root', ' Ops <ops@example.org>']"), both);
    assert_eq!(email("to = 'root@localhost, Ops <ops@example.org>'"), both);
    assert_eq!(email("to = 'root'\nevents = 'Warning'").events, both.events);

    for (url, expected) in [
        ("smtp://192.0.2.1", ("192.0.2.1", 25, Tls::WhereOffered)),
        (
            "SMTPS://Mail.example.org/",
            ("mail.example.org", 465, Tls::FromTheStart),
        ),
        (
            "smtp://[2001:db8::1]:587",
            ("2001:db8::1", 587, Tls::WhereOffered),
        ),
    ] {
        let server = email(&format!("to = 'root'\nsmtp = '{url}'")).smtp.unwrap();
        assert_eq!((&*server.host, server.port, server.tls), expected);
    }
}

#[test]
fn a_mistake_in_mail_settings_is_refused_and_no_password_is_quoted() {
    for (lines, place, fix) in [
        (
            "from = 'ops at example.org'",
            "10, column 8",
            "write an address",
        ),
        (
            "from = \"a@example.org\\r\\nBcc: b@example.org\"",
            "10, column 8",
            "write an address",
        ),
        (
            "from = ['a@example.org', 'b@example.org']",
            "10, column 8",
            "give one",
        ),
        (
            "events = ['lag', 'deadlok']",
            "10, column 18",
            "`deadlock`?",
        ),
        ("events = 'warnings'", "10, column 10", "`warning`?"),
        ("events = []", "10, column 10", "nothing would be mailed"),
        ("lag = '1m'", "10, column 1", "put it under [alerts]"),
        (
            "smtp = 'mail.example.org:25'",
            "10, column 8",
            "smtp://mail",
        ),
        (
            "smtp = 'smtp://me:secret@example.org'",
            "10, column 8",
            "`password_file`",
        ),
        ("smtp = 'smtp://me:secret'", "10, column 8", "smtp://mail"),
        ("password = 'secret'", "10, column 1", "`password_file`?"),
        ("user = 'me'", "10, column 8", "needs a server"),
        (
            "smtp = 'smtp://a'\nuser = 'me'",
            "8, column 9",
            "lacks `password_file`",
        ),
        (
            "smtp = 'smtps://a'\nstarttls = 'never'",
            "11, column 12",
            "remove it",
        ),
    ] {
        let text = with(&format!("[alerts.email]\nto = 'root'\n{lines}"));
        assert!(!assert_refused(&text, place, fix).contains("secret"));
    }
    assert_refused(&with("[alerts.email]"), "8, column 9", "lacks `to`");
    assert_refused(
        &with("[alerts]\nto = 'root'"),
        "9, column 1",
        "under [alerts.email]",
    );
}

#[test]
fn the_lag_that_alerts_allows_for_intervals() {
    let limit = |lines| parse(&with(lines)).unwrap().lag_limit("shop").as_secs();
    assert_eq!(limit(""), 60);
    assert_eq!(
        limit("apply_every = { beta = '1h' }\n[alerts]\nlag = 5"),
        3605
    );
    assert_eq!(limit("capture = 'snapshot'\nrefresh_every = '2m'"), 180);
}

#[test]
fn a_node_is_fed_by_the_one_it_follows_only_if_that_leads_to_the_primary() {
    let more = "follows = 'gamma'\n[nodes.gamma]\naddress = 'c:1'\nfollows = 'beta'\n[groups";
    let config = parse(&PAIR.replace("[groups", more)).unwrap();
    assert_eq!(config.feeder("shop", "gamma", "alpha"), None);
    assert_eq!(config.feeder("shop", "gamma", "beta"), None);
    let config = parse(&PAIR.replace("[groups", &more.replace("'gamma'", "'alpha'"))).unwrap();
    assert_eq!(config.feeder("shop", "gamma", "alpha"), Some("beta"));
    assert_eq!(config.feeder("shop", "beta", "alpha"), None);
}
