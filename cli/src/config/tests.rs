use super::*;

const PAIR: &str = r#"first_primary = "alpha"
[nodes.alpha]
address = "192.0.2.1:7450"
[nodes.beta]
address = "beta.example.com:7450"
[groups.shop]
path = "/srv/shop"
"#;

fn parse(text: &str) -> Result<Config, Failure> {
    Config::parse(Path::new("/etc/pair/twinlog.toml"), text.as_bytes())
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
        refresh_every: None,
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
        (with("delivery = 'sync'"), "8, column 12", "write \"async\""),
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
        let message = parse(&text).err().expect(&text).message;
        let found = message.contains(&format!("line {place}:")) && message.contains(fix);
        assert!(found, "expected line {place} and {fix:?} in: {message}");
    }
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
