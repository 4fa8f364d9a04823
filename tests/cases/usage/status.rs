//! `status` for people, and `status --watch`.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use nix::sys::signal::Signal;
use serde_json::Value;

use super::assert_fits;
use rig::pair::Pair;
use rig::process::Running;
use rig::terminal::Terminal;

#[test]
fn status_fits_80_columns_gives_next_commands_and_has_colour_only_on_a_terminal() {
    let mut pair = Pair::running();
    let healthy = pair
        .b
        .run("status")
        .exits(0)
        .says("alpha primary up")
        .says("beta backup this node")
        .stdout;
    assert!(healthy.starts_with("ok: beta is a backup of alpha, epoch 1\nready to switch\n"));
    assert!(
        Terminal::start(&pair.a.command("status"))
            .exits(0)
            .contains("\x1b[32mok:")
    );
    assert!(
        !Terminal::start(pair.a.command("status").env("NO_COLOR", "1"))
            .exits(0)
            .contains('\x1b')
    );

    pair.b.stop();
    pair.edit_config("[groups.shop]", "[groups.shop]\nworkers = 3");
    pair.b.start();
    pair.a.until_problem("config-mismatch", "beta");
    let troubled = pair
        .a
        .run("status")
        .exits(3)
        .says("config-mismatch (shop on alpha)")
        .says("next: `twinlog check` on beta")
        .stdout;
    pair.b.stop();
    pair.a.until_problem("peer-lost", "beta");
    let alone = pair
        .a
        .run("status")
        .exits(3)
        .says("beta backup down")
        .says("run `twinlog status` there")
        .stdout;
    for text in [healthy, troubled, alone] {
        assert_fits(&text);
        assert!(!text.contains('\x1b'));
    }
}

#[test]
fn a_name_cannot_drive_the_terminal_through_any_command() {
    let pair = Pair::running();
    pair.a
        .sh(r"echo x >$'odd\e]0;title\a\e[2J\xc2\x9b\xe2\x80\xae\nok: forged'");
    pair.a.wait();
    pair.a.run("spill file:odd*").exits(0);
    pair.a.until_problem("object-spilled", "odd");
    for (command, code) in [
        ("status", 3),
        ("objects", 0),
        ("journal show", 0),
        ("resync file:odd* --dry-run", 0),
    ] {
        for arguments in [command.to_owned(), format!("{command} --json")] {
            let shown =
                Terminal::start(pair.a.command(&arguments).env("NO_COLOR", "1")).exits(code);
            assert!(shown.contains("title"), "{arguments}: {shown}");
            let is_harmful = |c: char| (c.is_control() && !"\r\n".contains(c)) || c == '\u{202e}';
            assert!(
                !shown.contains(is_harmful) && !shown.contains("\nok: forged"),
                "{arguments}: {shown:?}"
            );
        }
    }
}

#[test]
fn a_watch_shows_the_lag_outlasts_a_restart_and_gives_the_screen_back() {
    let mut pair = Pair::running();
    let mut terminal = Terminal::start(&pair.a.command("status --watch --every 0.1"));
    terminal
        .expect("\x1b[?1049h")
        .expect("WRITTEN/s")
        .expect("▁▁");
    pair.a.stop();
    terminal.expect("unreachable:");
    pair.a.start();
    terminal
        .expect("alpha is the primary")
        .expect("·")
        .expect("▁");
    let shown = terminal.press("\x03").exits(0);
    assert!(shown.ends_with("\x1b[?7h\x1b[?25h\x1b[?1049l"));
}

#[test]
fn a_watch_that_is_piped_prints_lines_or_documents_with_rates() {
    let mut pair = Pair::configured("");
    pair.a
        .run("status --watch --every 0")
        .exits(2)
        .says("at least 100ms");
    let watch = |arguments| {
        let mut watch = Running::start(pair.a.command(arguments).stdout(Stdio::piped()));
        let lines = BufReader::new(watch.0.stdout.take().unwrap())
            .lines()
            .map(Result::unwrap);
        (watch, lines.take(rig::patience().as_secs() as usize * 10))
    };
    let (text, mut lines) = watch("status --watch --every 0.1");
    let (json, documents) = watch("status --watch --every 0.1 --json");
    let mut documents = documents.map(|line| serde_json::from_str::<Value>(&line).unwrap());
    assert_eq!(documents.next().unwrap()["exit_code"], 4);
    assert!(
        lines
            .next()
            .unwrap()
            .contains("unreachable: the daemon of alpha is not running")
    );

    pair.start();
    assert!(documents.any(|status| status["groups"][0]["backups"][0]["applied_per_second"] == 0));
    let mut is_ever_positive = |pointer| {
        documents.any(|status| {
            pair.a.sh("echo x >>file");
            status.pointer(pointer).unwrap().as_u64() > Some(0)
        })
    };
    assert!(is_ever_positive("/groups/0/written_per_second"));
    assert!(is_ever_positive("/groups/0/backups/0/applied_per_second"));
    assert!(lines.any(|line| line.starts_with("  shop: ") && line.contains("/s written; beta: ")));

    json.signal(Signal::SIGTERM);
    drop(lines);
    assert_eq!([json.finish(), text.finish()], [Some(0); 2]);
}
