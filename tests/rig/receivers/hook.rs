//! An alert command that notes what it is given.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use crate::pair::{Node, Pair};
use crate::until;

pub struct Hook {
    directory: PathBuf,
}

impl Hook {
    /// Ends the configuration with an `[alerts]` table, to which more keys can be added.
    pub fn add(pair: &Pair) -> Self {
        let directory = pair.sandbox.directory("hook");
        pair.add_to_config(&format!(
            "[alerts]\ncommand = ['sh', '-c', 'cd {}; ! [ -e first ] || . ./first; \
             [ -e \"$TWINLOG_CONFIG\" ] && cat >>$TWINLOG_NODE']",
            directory.display()
        ));
        Self { directory }
    }

    /// A script that it runs before it reads.
    pub fn set_first(&self, script: &str) {
        fs::write(self.directory.join("first"), script).unwrap();
    }

    pub fn alerts(&self, node: &Node) -> Vec<Value> {
        let text = fs::read_to_string(self.directory.join(node.name)).unwrap_or_default();
        let whole = text
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'));
        whole
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// Each alert so far, as `CODE STATE`.
    pub fn story(&self, node: &Node) -> Vec<String> {
        self.alerts(node).iter().map(summary).collect()
    }

    /// Returns the first alert that is `CODE STATE`.
    #[track_caller]
    pub fn until(&self, node: &Node, wanted: &str) -> Value {
        until(&format!("{} alerts {wanted}", node.name), || {
            self.alerts(node)
                .into_iter()
                .find(|alert| summary(alert) == wanted)
        })
    }
}

fn summary(alert: &Value) -> String {
    ["code", "state"]
        .map(|key| alert[key].as_str().unwrap())
        .join(" ")
}
