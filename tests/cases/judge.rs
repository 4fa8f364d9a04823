//! The comparison that all other tests rest on can fail, in each thing that it covers.

use rig::process::sh;
use rig::sandbox::Sandbox;
use rig::tree::Tree;

#[test]
fn the_comparison_sees_every_kind_of_difference() {
    let sandbox = Sandbox::enter();
    let build = |name: &str, change: &str, afterwards: &str| {
        let top = sandbox.directory(name);
        let script = format!(
            "echo one >f; ln f g; ln -s f s; truncate -s 1M sparse; mkfifo p; mknod n c 1 3
             {change}
             touch -h -d @5 . *
             {afterwards}"
        );
        sh(&top, &script);
        Tree::read(&top)
    };
    let original = build("original", "", "");
    original.assert_same(&build("same", "", ""));
    let changes = [
        "echo two >f",
        "touch extra",
        "rm p",
        "rm p; mkdir -m 644 p",
        "chmod g+s f",
        "chown 1 f",
        "chgrp -h 1 s",
        "ln -sf g s",
        "rm g; cp f g",
        "rm n; mknod n c 1 5",
        "setfacl -m u:7:r f",
        "head -c 1M /dev/zero >sparse",
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let changed = build(&index.to_string(), change, "");
        assert!(!original.differences(&changed).is_empty(), "{change}");
    }
    let later = build("later", "", "touch -d @5.000000001 .");
    assert_eq!(original.differences(&later).len(), 1);
}
