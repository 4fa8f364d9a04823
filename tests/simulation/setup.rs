//! What a seed makes of the configuration and the load.

use std::fmt::Write;
use std::time::Duration;

use fastrand::Rng;

use super::network::port;
use super::{GROUPS, NODES};

/// How long the clients write, and faults may strike.
pub(super) const BUSY_TIME: Duration = Duration::from_secs(15);
const TIGHT_SPILL_LIMIT: &str = "spill_limit = '64KiB'";

pub(super) struct Setup {
    pub(super) machines: usize,
    pub(super) groups: usize,
    pub(super) has_cascade: bool,
    /// Only with one group, since a table could otherwise leave its files' group.
    pub(super) has_files: bool,
    pub(super) is_synchronous: bool,
    pub(super) padding_bytes: usize,
    pub(super) has_huge_transaction: bool,
    pub(super) has_room_to_spill: bool,
    pub(super) config: String,
}

impl Setup {
    pub(super) fn choose(random: &mut Rng) -> Self {
        // A server has room for one synchronous group. With a third node, a failover may miss the one that has a commit.
        let is_synchronous = random.u8(..3) == 0;
        let machines = if is_synchronous {
            2
        } else {
            random.usize(2..=NODES.len())
        };
        let groups = if is_synchronous {
            1
        } else {
            random.usize(1..=GROUPS.len())
        };
        let has_cascade = machines > 2 && random.u8(..3) == 0;
        let has_files = groups == 1 && random.u8(..3) > 0;
        let mut pick = |choices: &[&'static str]| *random.choice(choices).unwrap();

        let mut config = format!("first_primary = '{}'\n", NODES[0]);
        for (machine, name) in NODES[..machines].iter().enumerate() {
            writeln!(
                config,
                "[nodes.{name}]\naddress = '127.0.0.1:{}'\nstate_dir = '{name}/state'",
                port(machine)
            )
            .unwrap();
        }
        if has_cascade {
            writeln!(config, "follows = '{}'", NODES[1]).unwrap();
        }
        for name in &GROUPS[..groups] {
            let lines = [
                "postgres = 'dbname=shop'",
                if has_files { "path = '/srv/shop'" } else { "" },
                "work_log_size = '1MiB'",
                if is_synchronous {
                    "delivery = 'sync'\nsync_timeout = 'never'"
                } else {
                    ""
                },
                pick(&[
                    "workers = 1",
                    "workers = 2",
                    "workers = 3",
                    "commit_mode = 'delayed'",
                ]),
                pick(&["batch_size = 7", "batch_size = 100", "batch_size = 10000"]),
                pick(&["journal_limit = '1MiB'", "journal_limit = '1GiB'"]),
                pick(&[
                    TIGHT_SPILL_LIMIT,
                    "spill_limit = '1GiB'",
                    "spill_limit = '1GiB'",
                ]),
                pick(&["spill_segment_size = '1KiB'", "spill_segment_size = '1MiB'"]),
                pick(&["audit_every = '4s'", "audit_every = '1h'"]),
            ];
            writeln!(config, "[groups.{name}]\n{}", lines.join("\n")).unwrap();
        }
        Self {
            padding_bytes: [0, 0, 100, 100, 4000][random.usize(..5)],
            has_huge_transaction: random.u8(..16) == 0,
            machines,
            groups,
            has_cascade,
            has_files,
            is_synchronous,
            has_room_to_spill: !config.contains(TIGHT_SPILL_LIMIT),
            config,
        }
    }
}
