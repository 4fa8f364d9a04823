//! Which files are replicated, and by which group. `tables/namespace.rs` has the same for tables.

use rig::mix::{CONTENT, Mix, RENAMES};
use rig::pair::Pair;
use rig::seeded;
use rig::tree::Tree;

use super::crashes::crash_and_restart;

/// A pair whose tree has `d/file` and `other`, with a second group on the same directory.
fn with_second_group(settings: &str) -> Pair {
    let mut pair = Pair::configured("");
    pair.add_to_config(&format!("[groups.second]\nSTORES\n{settings}"));
    pair.a.sh("mkdir d; echo 1 | tee d/file >other");
    pair.start();
    pair
}

/// Changes `d/file` and `other`, and returns what the backup then has in them.
fn after_writing(pair: &Pair, text: &str) -> String {
    pair.a.sh(&format!("echo {text} | tee d/file >other"));
    pair.a.wait();
    pair.b.sh("echo $(cat d/file other)")
}

#[test]
fn what_is_there_at_the_start_or_is_created_is_eligible_and_what_is_deleted_leaves() {
    let mut pair = Pair::configured("");
    pair.a.sh("mkdir d; echo 1 >d/old");
    pair.start();
    pair.a.sh("mkdir d/e; echo 2 >d/e/new");
    pair.assert_equal_by_journal();
    for node in [&pair.a, &pair.b] {
        assert_eq!(node.standing("file:d/old"), "shop active");
        assert_eq!(node.standing("file:d/e/new"), "shop active");
    }
    pair.a.sh("rm -r d/e");
    assert_eq!(pair.assert_equal_by_journal().objects(), 3);
    assert_eq!(
        pair.b
            .run("objects --json")
            .json()
            .as_array()
            .unwrap()
            .len(),
        3
    );
}

#[test]
fn an_ended_file_stays_on_the_backup_and_is_copied_when_it_is_started_again() {
    let mut pair = Pair::configured("");
    pair.a.sh("mkdir d; echo 1 | tee d/file >other");
    pair.start();
    pair.b
        .run("journal end file:d --dry-run")
        .exits(0)
        .says("would be ended for 2");
    assert_eq!(after_writing(&pair, "2"), "2 2\n");
    for _ in 0..2 {
        pair.b.run("journal end file:d").exits(0);
    }
    pair.a.run("journal show file:d/file").says(" end ");
    pair.a.sh("touch d/new");
    assert_eq!(after_writing(&pair, "3"), "2 3\n");
    pair.a.kill();
    pair.b.kill();
    pair.start();
    assert_eq!(after_writing(&pair, "4"), "2 4\n");
    assert_eq!(pair.a.standing("file:d/new"), "shop not-journaled");
    assert_eq!(pair.a.audit("--all --repair", 0), [""; 0]);
    assert_eq!(pair.b.sh("ls d; cat d/file"), "file\n2\n");
    pair.a.run("status").exits(0);

    pair.a.run("journal start file:d").exits(0);
    assert_eq!(after_writing(&pair, "5"), "5 5\n");
    pair.assert_equal();
    pair.a.run("journal show file:d/file").says(" start ");
    pair.a
        .run("journal start file:nowhere")
        .exits(2)
        .says("no object matches");
}

#[test]
fn a_file_that_moves_to_a_journal_with_no_backup_is_no_longer_replicated() {
    let pair = with_second_group("nodes = ['alpha']");
    pair.a
        .run("journal move file:d/file")
        .exits(2)
        .says("shop, second");
    pair.a
        .run("journal start file:d/file --group second")
        .exits(2)
        .says("journal move");
    pair.a
        .run("journal move file:d/file --group second")
        .exits(0);
    assert_eq!(after_writing(&pair, "2"), "1 2\n");
    assert_eq!(pair.b.standing("file:d/file"), "second not-journaled");
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    pair.a.run("status").exits(0);
}

#[test]
fn a_file_that_moves_to_an_entry_group_is_replicated_only_if_an_entry_matches() {
    let pair = with_second_group("select = 'entries'\nentries = ['file:d/f*']");
    for object in ["file:d/file", "file:other"] {
        pair.a
            .run(&format!("journal move {object} --group second"))
            .exits(0);
    }
    assert_eq!(after_writing(&pair, "2"), "2 1\n");
    assert_eq!(pair.a.standing("file:d/file"), "second active");
    assert_eq!(pair.a.standing("file:other"), "second not-journaled");

    pair.a.run("journal end file:d/file").exits(0);
    pair.a.until_problem("journaling-error", "file:d/file");
    assert_eq!(pair.a.standing("file:d/file"), "second journaling-error");
    assert_eq!(after_writing(&pair, "3"), "2 1\n");
    assert_eq!(pair.a.audit("--all", 3), ["file:d/file journaling"]);
    assert_eq!(pair.a.audit("--repair", 0), ["file:d/file journaling"]);
    assert_eq!(pair.b.sh("cat d/file"), "3\n");
    pair.a.run("status").exits(0);
}

#[test]
fn a_moved_file_is_held_until_its_old_group_has_applied_the_end() {
    let mut pair = with_second_group("");
    pair.a.sh("touch fleeting");
    pair.a.wait();
    pair.b.run("pause --group shop").exits(0);
    pair.a.sh("echo 2 >>d/file");
    pair.a.run("journal move file:d --group second").exits(0);
    pair.a.sh("echo 3 >>d/file");

    pair.a.until_state("file:d/file", "held-retry");
    pair.b.kill();
    pair.b.start();
    pair.a.until_problem("held-retry", "group shop");
    pair.a
        .run("journal move file:fleeting --group second")
        .exits(0);
    pair.a.sh("rm fleeting");
    pair.a.run("wait --group second --timeout 0.5").exits(3);
    assert_eq!(pair.b.sh("cat d/file"), "1\n");
    pair.b.run("resume").exits(0);
    pair.assert_equal();
    assert_eq!(pair.a.standing("file:d/file"), "second active");

    for across in [std::fs::rename, std::fs::hard_link] {
        let error = across(pair.a.tree.join("other"), pair.a.tree.join("d/other")).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::CrossesDevices);
    }
    pair.a.sh("mv other d/");
    pair.assert_equal();
    assert_eq!(pair.a.standing("file:d/other"), "second active");
}

#[test]
fn start_journaling_starts_new_files_and_a_deploy_but_never_decides_eligibility() {
    let mut pair = Pair::configured("start_journaling = ['file:kept', 'file:**/*.png']");
    pair.a
        .sh("mkdir kept loose; echo 1 | tee kept/a loose/a >loose/a.png");
    pair.start();
    pair.a
        .sh("echo 2 | tee kept/b loose/b >loose/b.png; echo 3 >draft; mv draft c.png");
    let on_backup = |pair: &Pair| {
        pair.a.wait();
        pair.b.sh("echo $(find . -type f -printf '%P\\n' | sort)")
    };
    assert_eq!(
        on_backup(&pair),
        "c.png kept/a kept/b loose/a.png loose/b.png\n"
    );
    pair.a.run("journal start file:loose/a").exits(0);
    pair.a.run("journal end file:kept/a").exits(0);
    pair.a.sh("echo 4 | tee kept/a >loose/a");
    pair.a.wait();
    assert_eq!(pair.b.sh("cat kept/a loose/a"), "1\n4\n");
    assert_eq!(pair.b.run("deploy --json").exits(0).json()["changed"], 1);
    pair.a.wait();
    assert_eq!(pair.b.sh("cat kept/a"), "4\n");
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);
}

#[test]
fn what_is_excluded_never_reaches_the_journal_and_follows_its_name() {
    let mut pair = Pair::configured("exclude = ['file:cache', 'file:**/*.tmp']");
    pair.a.sh("mkdir cache; echo secret >cache/old");
    pair.start();
    pair.a.sh(
        "echo secret | tee cache/new >a.tmp; echo 1 >b.tmp; mv b.tmp b; echo 2 >c; mv c cache/
        mkdir cache/d; echo 3 >cache/d/e; mv cache/d d",
    );
    pair.a.wait();
    assert_eq!(pair.b.sh("ls; cat b d/e"), "b\nd\n1\n3\n");
    assert!(!pair.a.run("journal show").exits(0).stdout.contains("a.tmp"));
    assert_eq!(pair.a.standing("file:a.tmp"), "shop not-journaled");
    pair.a
        .run("journal start file:a.tmp")
        .exits(2)
        .says("`exclude`");
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    pair.a.run("status").exits(0);

    pair.edit_config("exclude =", "#");
    pair.restart();
    pair.assert_equal();
}

#[test]
fn two_groups_on_one_directory_converge_amid_changes_moves_and_kills() {
    for with_moves in [false, true] {
        let mut pair = with_second_group("start_journaling = ['file:b', 'file:*/c']");
        let mut rng = seeded();
        let mix = Mix::start(&pair.a.tree, &[RENAMES, CONTENT], &mut rng);
        for round in 0..8 {
            mix.advance(150);
            let name = rng.char('a'..='f');
            let group = ["shop", "second"][rng.usize(..2)];
            if with_moves {
                let moved = pair
                    .a
                    .run(&format!("journal move file:{name} --group {group}"));
                assert!(matches!(moved.code, Some(0 | 2)), "{moved:?}");
            }
            match round % 4 {
                0 => crash_and_restart(&mut pair.b, &mut rng),
                2 => crash_and_restart(&mut pair.a, &mut rng),
                _ => {}
            }
        }
        mix.finish();
        pair.a.wait();
        // Where the groups have used one name at different times, an audit has to tidy up.
        let findings = pair.a.audit("--all --repair", 0);
        assert!(
            !findings.iter().any(|finding| finding.ends_with(" content")),
            "{findings:?}"
        );
        let ours = Tree::read(&pair.a.tree).without_holes();
        let theirs = Tree::read(&pair.b.tree).without_holes();
        // What loses its name in the middle of its move may leave its old copy behind.
        ours.assert_same(&if with_moves {
            theirs.only_names_of(&ours)
        } else {
            theirs
        });
    }
}

#[test]
fn when_a_group_is_removed_the_other_keeps_its_files_and_no_copy_is_lost() {
    for keeps_state in [true, false] {
        let mut pair = Pair::configured("start_journaling = ['file:d']");
        pair.add_to_config("[groups.second]\nSTORES\nstart_journaling = ['file:other']");
        pair.a.sh("mkdir d; touch other d/{1..30}");
        pair.start();
        pair.a.run("journal move file:d/2 --group second").exits(0);
        pair.a.sh("touch new");
        pair.a.wait();
        pair.a.stop();
        pair.b.stop();
        let text = std::fs::read_to_string(&pair.a.config).unwrap();
        pair.edit_config(
            &text[text.find("[groups.shop]").unwrap()..text.find("[groups.second]").unwrap()],
            "",
        );
        if !keeps_state {
            rig::process::sh(&pair.a.state, "rm -r groups/shop");
        }
        pair.start();
        assert_eq!(pair.b.sh("ls d | grep -cvx 2"), "29\n");
        assert_eq!(pair.a.standing("file:d/2") == "second active", keeps_state);
    }
}
