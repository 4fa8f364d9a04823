//! `/metrics`, and the rules and the manual that name its metrics.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::net::TcpStream;

use rig::pair::Pair;
use rig::until_true;

const ALPHA: u16 = 8001;
const BETA: u16 = 8002;

/// Each sample by its name and labels, less `twinlog_` and the node's label.
fn scrape(port: u16) -> BTreeMap<String, f64> {
    let mut socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
    write!(socket, "GET /metrics HTTP/1.1\r\nHost: shop\r\n\r\n").unwrap();
    let answer = std::io::read_to_string(socket).unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    assert!(
        head.contains("200 OK") && body.ends_with("# EOF\n"),
        "{answer}"
    );
    let node = if port == ALPHA { "alpha" } else { "beta" };
    let sample = |line: &str| {
        let (series, value) = line.rsplit_once(' ').unwrap();
        let (name, labels) = series.split_once(&format!("{{node=\"{node}\"")).unwrap();
        let labels = labels.trim_end_matches('}').replace('"', "");
        (
            format!("{}{labels}", name.strip_prefix("twinlog_").unwrap()),
            value.parse().unwrap(),
        )
    };
    body.lines()
        .filter(|line| !line.starts_with('#'))
        .map(sample)
        .collect()
}

fn names_in(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words
        .filter_map(|word| word.strip_prefix("twinlog_"))
        .collect()
}

#[test]
fn figures_follow_the_pair_and_those_that_are_not_known_are_absent() {
    let mut pair = Pair::configured("auto_repair = false\nrestore_window = '1h'");
    pair.edit_config("'alpha/state'", "'alpha/state', http = '127.0.0.1:8001'");
    pair.edit_config("'beta/state'", "'beta/state', http = '127.0.0.1:8002'");
    let lag = "lag_seconds,group=shop,backup=beta";
    let entries = "lag_entries,group=shop,backup=beta";
    pair.a.start();
    let alone = scrape(ALPHA);
    let known = [
        "role,role=primary",
        "health,health=degraded",
        "epoch",
        "switch_ready",
    ];
    assert_eq!(known.map(|name| alone[name]), [1.0, 1.0, 1.0, 0.0]);
    for unknown in [
        lag,
        entries,
        "failover_loss_seconds",
        "open_cycles,group=shop,state=open",
    ] {
        assert_eq!(alone.get(unknown), None, "{unknown}");
    }

    pair.b.start();
    pair.a
        .sh("head -c 100000 /dev/urandom >file; echo 1 >other");
    pair.a.wait();
    let alpha = scrape(ALPHA);
    let beta = scrape(BETA);
    assert_eq!(
        [
            alpha[lag],
            alpha[entries],
            alpha["switch_ready"],
            beta["role,role=backup"]
        ],
        [0.0, 0.0, 1.0, 1.0]
    );
    assert!((100_000.0..110_000.0).contains(&alpha["journaled_bytes_total,group=shop"]));
    assert_eq!(
        alpha["journaled_entries_total,group=shop"],
        beta["applied_entries_total,group=shop"]
    );

    assert!(beta["history_bytes,group=shop"] > 0.0);
    assert!(beta["restorable_from_timestamp_seconds,group=shop"] > 1e9);
    assert_eq!(beta.get("last_rehearsal_passed"), None);
    rig::process::Outcome::of(pair.b.command("rehearse").args(["--", "false"])).exits(1);
    assert_eq!(scrape(BETA)["last_rehearsal_passed"], 0.0);

    pair.b.beneath(|tree| {
        rig::process::sh(
            tree,
            "touch -r other ../time; echo 2 >other; touch -r ../time other",
        )
    });
    pair.a.run("audit --all").exits(3);
    pair.a.run("spill file:file").exits(0);
    pair.a.sh("head -c 50000 /dev/urandom >>file");
    let of_files = |name: &str| scrape(BETA)[&format!("{name},group=shop,store=files")];
    until_true("the write is spilled", || {
        of_files("spill_bytes") > 50_000.0
    });
    assert_eq!(of_files("differing_objects"), 1.0);
    assert!(of_files("audit_findings_total") >= 1.0 && of_files("audit_repairs_total") == 0.0);
    assert_eq!(
        scrape(BETA)["inactive_objects,group=shop,store=files,state=spilling"],
        1.0
    );

    pair.b.run("pause").exits(0);
    pair.a.sh("echo 3 >other");
    until_true("the backup lags, and alerts", || {
        let alpha = scrape(ALPHA);
        alpha[lag] > 0.0
            && alpha[entries] > 0.0
            && scrape(BETA).contains_key("alert,code=paused,severity=info,group=shop")
    });

    let all = scrape(BETA);
    let served = BTreeSet::from_iter(all.keys().map(|series| series.split(',').next().unwrap()));
    let in_rules = names_in(include_str!("../../../systemd/prometheus-rules.yml"));
    assert!(
        in_rules.len() > 5 && in_rules.is_subset(&served),
        "{in_rules:?}"
    );
    assert_eq!(
        names_in(include_str!("../../../docs/monitoring.md")),
        served
    );
}
