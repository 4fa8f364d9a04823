//! What a real journald is given, and a journald that is stuck.

use rig::pair::Pair;
use rig::receivers::{Hook, Journald};

use super::{assert_says, pause_and_resume};

/// Standard error as systemd sets it up.
const AS_A_UNIT: &[&str] = &[
    "systemd-cat",
    "--identifier=stderr",
    "sh",
    "-c",
    "JOURNAL_STREAM=$(stat -Lc %d:%i /proc/self/fd/2) exec \"$0\" \"$@\"",
];

/// The backup runs as a unit, and the primary does not.
fn pair_with_journald() -> (Journald, Hook, Pair) {
    let mut pair = Pair::configured("");
    let hook = Hook::add(&pair);
    let journald = Journald::start(&pair.sandbox);
    pair.a.start();
    pair.b.wrapper = AS_A_UNIT;
    pair.b.launch("run");
    pair.b.wrapper = &[];
    pair.a.wait();
    (journald, hook, pair)
}

#[test]
fn alerts_have_their_fields_and_a_units_log_is_native_and_repeats_none() {
    let (journald, _, pair) = pair_with_journald();
    pause_and_resume(&pair.b);
    journald.until(&["TWINLOG_STATE=cleared"]);
    let manual = include_str!("../../../docs/alerts.md");
    let entries = journald.entries(&["TWINLOG_NODE=beta"]);
    let saying = |text| {
        Vec::from_iter(
            entries
                .iter()
                .filter(|entry| entry["MESSAGE"].as_str().unwrap().contains(text)),
        )
    };
    let [raised, cleared] = saying("paused")[..] else {
        panic!("{entries:#?}")
    };
    for (entry, state) in [(raised, "raised"), (cleared, "cleared")] {
        let fields = [
            "SYSLOG_IDENTIFIER",
            "PRIORITY",
            "TWINLOG_CODE",
            "TWINLOG_GROUP",
            "TWINLOG_STATE",
        ];
        assert_eq!(
            fields.map(|name| &entry[name]),
            ["twinlog", "5", "paused", "shop", state]
        );
        assert!(manual.contains(&format!(
            "| `paused` | `{}` |",
            entry["MESSAGE_ID"].as_str().unwrap()
        )));
    }
    assert_eq!(
        saying("listens")[0]["MESSAGE"],
        "beta listens on 127.0.0.1:7451"
    );
    assert_eq!(
        [
            &saying("listens")[0]["PRIORITY"],
            &saying("needs a copy")[0]["PRIORITY"]
        ],
        ["6", "4"]
    );
    assert_eq!(journald.entries(&["-tstderr"]).len(), 0);

    pair.a.run("alerts test").exits(0);
    assert_says(
        &journald.until(&["TWINLOG_NODE=alpha"])["MESSAGE"],
        "info: test (on alpha)",
    );
}

#[test]
fn a_stuck_journald_holds_up_nothing_and_gets_its_alerts_later() {
    let (journald, hook, mut pair) = pair_with_journald();
    journald.freeze();
    pause_and_resume(&pair.b);
    hook.until(&pair.b, "paused cleared");
    pair.a.stop();
    pair.b.until_problem("peer-lost", "");
    pair.a.start();
    pair.a.sh("echo 1 >file");
    pair.assert_equal();
    rig::until_true("status shows it", || {
        pair.b.run("status").stdout.contains("journald-failed")
    });

    journald.thaw();
    journald.until(&["TWINLOG_CODE=paused", "TWINLOG_STATE=cleared"]);
    journald.until(&["--grep=lines of this log are lost"]);
}
