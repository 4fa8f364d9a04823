//! The prompts of `init`, and the commands that a package runs as it is built.

use std::fs;

use super::names_in;
use rig::pair::Node;
use rig::process::{Outcome, binary, command, sh};
use rig::sandbox::Sandbox;
use rig::terminal::Terminal;

#[test]
fn init_asks_on_a_terminal_for_what_flags_left_out_until_the_answers_are_valid() {
    let sandbox = Sandbox::enter();
    let node = Node::new(&sandbox, "alpha");
    node.run("init --path /srv")
        .exits(2)
        .says("give --primary NAME=ADDRESS, and --backup NAME=ADDRESS, or run this on a terminal");
    Terminal::start(&node.command("init"))
        .expect("Host name of the primary")
        .press("\x04")
        .expect("nothing was written")
        .exits(2);
    assert!(!node.config.exists());

    let mut terminal = Terminal::start(&node.command("init"));
    for (question, answer) in [
        ("Host name of the primary", "a b"),
        ("cannot be a name", "alpha"),
        ("reach alpha", "192.0.2.1"),
        ("Host name of the backup", "alpha"),
        ("name another node", "beta"),
        ("reach beta", "192.0.2"),
        ("is not a host and a port", "192.0.2.2:7451"),
        ("Directory", ""),
        ("Database", ""),
        ("nothing to replicate", "srv"),
        ("give the full path", "/srv/a=b"),
        ("Database", "postgresql://host"),
        ("names no database", "shop"),
        ("How far back", "soon"),
        ("How far back", ""),
    ] {
        terminal.expect(question).press(&format!("{answer}\n"));
    }
    terminal.expect("twinlog check").exits(0);
    let asked = fs::read_to_string(&node.config).unwrap();
    Terminal::start(&node.command("init"))
        .expect("already exists")
        .exits(5);

    fs::remove_file(&node.config).unwrap();
    let flags = "init --primary alpha=192.0.2.1 --path /srv/a=b --postgres postgresql:///shop?host=/run/postgresql&user=postgres";
    let shown = Terminal::start(&node.command(flags))
        .expect("the backup")
        .press("beta\n")
        .expect("reach beta")
        .press("192.0.2.2:7451\n")
        .expect("How far back")
        .press("\n")
        .exits(0);
    assert!(
        !shown.contains("Directory") && !shown.contains("the primary"),
        "{shown}"
    );
    assert_eq!(fs::read_to_string(&node.config).unwrap(), asked);
    // It succeeds only if the file is what it would write.
    node.run(&format!("{flags} --backup beta=192.0.2.2:7451"))
        .exits(0);
    fs::remove_file(&node.config).unwrap();
    node.run(&format!(
        "{flags} --backup beta=192.0.2.2 --restore-window 24h"
    ))
    .exits(0);
    assert!(
        fs::read_to_string(&node.config)
            .unwrap()
            .ends_with("\nrestore_window = \"24h\"\n")
    );
}

#[test]
fn completions_and_manual_pages_cover_every_command_and_need_no_configuration() {
    let sandbox = Sandbox::enter();
    let twinlog = |arguments: &str| {
        let mut twinlog = command(binary());
        Outcome::of(
            twinlog
                .args(arguments.split(' '))
                .env("TWINLOG_CONFIG", "absent")
                .current_dir(sandbox.top()),
        )
    };
    fs::write(
        sandbox.top().join("completions"),
        twinlog("completions bash").exits(0).stdout,
    )
    .unwrap();
    let complete = "set +u; . ./completions; COMP_WORDS=(twinlog unin); COMP_CWORD=1; _twinlog twinlog unin twinlog; echo ${COMPREPLY[@]}";
    assert_eq!(sh(sandbox.top(), complete), "uninstall\n");
    for shell in ["zsh", "fish"] {
        twinlog(&format!("completions {shell}"))
            .exits(0)
            .says("accept-incomplete");
    }
    twinlog("completions csh").exits(2).says("bash");

    twinlog("man new/man1").exits(0);
    let pages = names_in(&sandbox.top().join("new/man1"));
    let help = twinlog("--help").exits(0).stdout;
    let listed = help
        .split_once("Commands:\n")
        .unwrap()
        .1
        .lines()
        .map_while(|line| line.split_whitespace().next());
    for name in listed
        .filter(|name| *name != "help")
        .chain(["journal-show"])
    {
        assert!(
            pages.contains(&format!("twinlog-{name}.1")),
            "{name}: {pages:?}"
        );
    }
    sh(
        sandbox.top(),
        "grep -q 'Exit codes' new/man1/twinlog.1; grep -q 'dry.-run' new/man1/twinlog-uninstall.1",
    );
    twinlog("man completions/within")
        .exits(1)
        .says("cannot create");
}
