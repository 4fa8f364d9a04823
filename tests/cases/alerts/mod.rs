//! Alerts and metrics, judged by the programs that take them.

mod codes;
mod journald;
mod lasting;
mod mail;
mod metrics;

use rig::pair::{Node, Pair};
use rig::receivers::Hook;
use serde_json::Value;

/// A running pair. `group` and `alerts` are more keys for those tables.
fn hooked(group: &str, alerts: &str) -> (Pair, Hook) {
    let mut pair = Pair::configured(group);
    let hook = Hook::add(&pair);
    pair.add_to_config(alerts);
    pair.start();
    (pair, hook)
}

#[track_caller]
fn listed(node: &Node) -> Value {
    node.run("alerts --json").exits(0).json()
}

#[track_caller]
fn assert_says(text: &Value, part: &str) {
    assert!(
        text.as_str().unwrap().contains(part),
        "expected {part:?} in {text}"
    );
}

/// `paused` is the cheapest alert to raise and clear at will.
#[track_caller]
fn pause_and_resume(node: &Node) {
    let count = || {
        listed(node)["recent"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|alert| alert["code"] == "paused")
            .count()
    };
    let before = count();
    node.run("pause").exits(0);
    node.run("resume").exits(0);
    rig::until_true("the pause has alerted", || count() == before + 2);
}
