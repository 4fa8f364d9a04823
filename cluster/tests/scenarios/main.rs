//! Switchovers, failovers and rejoins, as scripts. In each `.txt` file beside this one, a line that begins
//! with `>` is a command, and what follows it is what the nodes must do. Lines with `#` are comments.
//!
//! `TWINLOG_TEST_REWRITE=1` writes what they do now into the scripts, for `git diff` to show.

mod model;

use std::path::Path;

use twinlog_cluster::{Answer, HookKind, Request};
use twinlog_problems::StoreCondition;

use self::model::{Cluster, describe};

fn execute(cluster: &mut Cluster, command: &str) {
    let words: Vec<_> = command.split(' ').collect();
    match words[..] {
        ["nodes", ref names @ ..] => {
            *cluster = Cluster::default();
            cluster.hooks = vec![HookKind::Stop, HookKind::Start];
            cluster.start(names);
        }
        ["add", "the", "fence", "hook"] => cluster.hooks.push(HookKind::Fence),
        ["wait"] => cluster.settle(),
        ["status"] => {
            for (name, node) in &cluster.nodes {
                let state = match (node.is_up, node.takes_writes) {
                    (false, _) => "is off",
                    (true, true) => "takes writes",
                    (true, false) => "takes no writes",
                };
                cluster
                    .log
                    .push(format!("{name} {state}: {}", describe(&node.role)));
            }
        }
        [node, "loses", "power"] => cluster.power_off(node),
        [node, "boots"] => cluster.boot(node),
        [node, "is", "cut", "off"] => cluster.node(node).is_cut_off = true,
        [node, "is", "reconnected"] => cluster.node(node).is_cut_off = false,
        [node, "holds", "an", "object"] => cluster.node(node).is_incomplete = true,
        [node, "loses", "a", "store"] => cluster.node(node).stores = StoreCondition::Failed,
        [node, "cannot", "reach", "a", "store"] => {
            cluster.node(node).stores = StoreCondition::OutOfReach
        }
        [node, "fails", "when", "it", ref line @ ..] => {
            cluster.node(node).fails_at = Some(line.join(" "))
        }
        [node, "twinlog", verb, ref flags @ ..] => {
            let dry_run = flags.contains(&"--dry-run");
            let request = match verb {
                "switchover" => Request::Switchover {
                    to: flags
                        .iter()
                        .find_map(|flag| flag.strip_prefix("--to="))
                        .map(String::from),
                    epoch: cluster.node(node).role.epoch.number,
                    dry_run,
                },
                "failover" => Request::Failover {
                    force: flags.contains(&"--force"),
                    accept_incomplete: flags.contains(&"--accept-incomplete"),
                    dry_run,
                },
                "demote" => Request::Demote { dry_run },
                "rejoin" => Request::Rejoin { dry_run },
                _ => panic!("no such verb: {command}"),
            };
            let said = match cluster.request(node, request) {
                Ok(Answer::Outcome(outcome)) if dry_run => {
                    format!("would: {}", outcome.steps.join("; "))
                }
                Ok(Answer::Outcome(outcome)) => format!("ok: {}", outcome.summary),
                Ok(other) => panic!("{command} has answered {other:?}"),
                Err(failure) => format!("{:?}: {}", failure.exit, failure.message),
            };
            cluster.log.push(said);
        }
        _ => panic!("no such command: {command}"),
    }
}

fn play(name: &str) {
    let file = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/scenarios")
        .join(name);
    let script = std::fs::read_to_string(&file).unwrap();
    let mut cluster = Cluster::default();
    let mut played = String::new();
    for line in script.lines().filter(|line| !line.starts_with(' ')) {
        played += &format!("{line}\n");
        if let Some(command) = line.strip_prefix("> ") {
            execute(&mut cluster, command);
            played.extend(cluster.log.drain(..).map(|line| format!("  {line}\n")));
        }
    }
    if std::env::var_os("TWINLOG_TEST_REWRITE").is_some() {
        std::fs::write(&file, &played).unwrap();
    }
    let mut lines = played.lines().zip(script.lines()).zip(1..);
    assert_eq!(
        lines.find(|((now, expected), _)| now != expected),
        None,
        "in {name}"
    );
    assert_eq!(played, script);
}

#[test]
fn switchovers() {
    play("switchover.txt");
}

#[test]
fn failovers() {
    play("failover.txt");
}

#[test]
fn rejoins() {
    play("rejoin.txt");
}

/// Cuts one node's power before each effect of `command` in turn, and gives each cluster to `check` once all
/// nodes are back.
fn cut_power_at_every_effect(setup: &[&str], command: &str, check: impl Fn(&mut Cluster)) {
    for victim in ["alpha", "beta", "gamma"] {
        for effect in 1.. {
            let mut cluster = Cluster::default();
            setup
                .iter()
                .for_each(|command| execute(&mut cluster, command));
            cluster.power_cut = Some((cluster.effects + effect, victim.into()));
            execute(&mut cluster, command);
            if cluster.power_cut.is_some() {
                assert!(
                    effect > 20,
                    "the command has hardly begun: {:?}",
                    cluster.log
                );
                break;
            }
            for name in [victim, "alpha"] {
                if !cluster.node(name).is_up {
                    cluster.boot(name);
                }
            }
            cluster.settle();
            check(&mut cluster);
        }
    }
}

/// The one node that takes writes. All must agree on it, and the application must run nowhere else.
fn only_primary(cluster: &Cluster) -> &str {
    let story = cluster.log.join("\n");
    let writer = cluster.nodes.iter().find(|(_, node)| node.takes_writes);
    let (primary, _) = writer.unwrap_or_else(|| panic!("no node takes writes:\n{story}"));
    for (name, node) in &cluster.nodes {
        assert_eq!(node.role.epoch.primary, *primary, "{story}");
        assert_eq!(node.role.starts_after, None, "{story}");
        assert!(!node.runs_application || name == primary, "{story}");
    }
    primary
}

#[test]
fn a_power_cut_at_any_point_of_a_switchover_leaves_one_primary_and_two_backups() {
    cut_power_at_every_effect(
        &["nodes alpha beta gamma"],
        "alpha twinlog switchover --to=beta",
        |cluster| {
            only_primary(cluster);
            let backups = cluster.nodes.values().filter(|node| node.role.is_backup());
            assert_eq!(backups.count(), 2, "{:?}", cluster.log);
        },
    );
}

#[test]
fn a_power_cut_at_any_point_of_a_failover_leaves_one_primary() {
    let setup = [
        "nodes alpha beta gamma",
        "add the fence hook",
        "alpha is cut off",
    ];
    cut_power_at_every_effect(&setup, "beta twinlog failover", |cluster| {
        cluster.node("alpha").is_cut_off = false;
        cluster.settle();
        only_primary(cluster);
    });
}
