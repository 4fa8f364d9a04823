//! The primary's consent to a failover.

use serde::{Deserialize, Serialize};
use twinlog_replicator::{Hold, Phase, StoreCondition};

use super::hooks;
use crate::daemon::Daemon;
use crate::duty::Ends;
use crate::failure::Failure;

#[derive(Serialize, Deserialize)]
pub(super) struct Consent {
    /// Each group's last entry.
    pub(super) ends: Ends,
    /// It is demoted and sound, so a switchover can do better.
    pub(super) can_hand_over: bool,
    /// Otherwise the application may go on writing there, whatever its daemon does.
    pub(super) can_fence: bool,
}

/// On the primary. Once it has consented, it stays fenced for as long as the backup is at it.
pub(super) fn give(daemon: &Daemon, heir: &str, dry_run: bool) -> Result<Consent, Failure> {
    let mut turn = daemon.try_take_turn()?;
    let role = daemon.role();
    let duty = daemon.duty();
    let worst = duty
        .as_ref()
        .map_or(StoreCondition::Failed, |duty| duty.worst_store());
    let is_working = worst == StoreCondition::Working;
    let phase = match role.phase.clone() {
        Phase::Primary(None) if is_working => {
            return Err(Failure::refused(
                "it is a working primary; `twinlog switchover` moves its role with no loss",
            ));
        }
        Phase::Primary(None) => Phase::Primary(Some(Hold::Unconfirmed)),
        Phase::Promoting { .. } => Phase::Deposed,
        phase => phase,
    };
    let can_hand_over = is_working && phase == Phase::Primary(Some(Hold::Demoted));
    if !dry_run && phase != role.phase {
        let was_serving = role.takes_writes();
        let mut fenced = role.in_phase(phase);
        // If the failover comes to nothing, the application is started here again.
        fenced.starts_after = fenced
            .starts_after
            .or(was_serving.then(|| fenced.node.clone()));
        daemon.record(fenced)?;
        daemon.note("fenced for a failover, because a store has failed".into());
        // The store that has failed is fenced when it comes back.
        let _ = daemon.conform(&mut turn);
        if was_serving {
            hooks::stop_application(daemon, heir);
        }
    }
    let ends = duty
        .iter()
        .flat_map(|duty| duty.primaries())
        .map(|primary| (primary.name().to_owned(), primary.written()));
    Ok(Consent {
        ends: ends.collect(),
        can_hand_over,
        can_fence: worst != StoreCondition::OutOfReach,
    })
}
