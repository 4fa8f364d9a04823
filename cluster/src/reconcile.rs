//! What a node does about its role unasked. A start, a switch and a recovery from a crash within a switch
//! all come through here.

use crate::{Effect, FenceReason, Phase, PrimaryEffect, Report, Role, RoleEffect, Routine, View};

/// Makes what the node does match the role that it has recorded. After a failure the node takes no writes
/// that it should not, and this is tried again.
pub fn reconcile(view: &View) -> Vec<Effect> {
    let mut role = view.role.clone();
    let mut effects = Vec::new();
    if view.is_in_doubt {
        effects.push(Effect::Record(role.clone()));
    }
    // A phase that is on the way to another is finished first.
    let conversion = match role.phase.clone() {
        Phase::Promoting { is_complete } => {
            let reason = view.fence_on_promotion.or(role.fence_after_promotion());
            Some((RoleEffect::Promote { is_complete }, Phase::Primary(reason)))
        }
        Phase::Demoting => Some((RoleEffect::Demote, Phase::Backup)),
        Phase::Rejoining { folder, forks } => {
            let next = Phase::Resyncing {
                folder: folder.clone(),
            };
            Some((RoleEffect::Rejoin { folder, forks }, next))
        }
        _ => None,
    };
    let is_converted = conversion.is_some();
    if let Some((convert, phase)) = conversion {
        role.phase = phase;
        effects.extend([RoleEffect::End, convert].map(Effect::Role));
        effects.push(Effect::Record(role.clone()));
        effects.push(Effect::Role(RoleEffect::ForgetOtherRole));
    }
    if matches!(role.phase, Phase::Deposed | Phase::Stateless) {
        effects.extend([RoleEffect::End, RoleEffect::FenceStores].map(Effect::Role));
        return effects;
    }
    let is_current =
        (view.running.as_ref()).is_some_and(|it| it.epoch == role.epoch && !it.is_sealed);
    if is_converted || !is_current {
        effects.push(Effect::Role(RoleEffect::End));
        if !is_converted && view.runs_as_backup() {
            effects.push(Effect::Role(RoleEffect::ForgetRenumbered));
        }
        effects.push(Effect::Role(RoleEffect::Begin {
            // After a promotion no store takes writes until all can.
            is_fenced: !role.takes_writes() || is_converted,
            rejoin_folder: match &role.phase {
                Phase::Resyncing { folder } => Some(folder.clone()),
                _ => None,
            },
        }));
    }
    effects.push(Effect::Primary(if role.takes_writes() {
        PrimaryEffect::Unfence
    } else {
        PrimaryEffect::Fence
    }));
    effects
}

/// Records what follows from other nodes' reports. It is empty if nothing does.
pub fn on_reports(view: &View, reports: &[Report]) -> Vec<Effect> {
    let new = view.role_after(reports);
    if new == view.role {
        return Vec::new();
    }
    let primary = new.epoch.primary.clone();
    let epoch = new.epoch.number.0;
    let news = match new.phase {
        Phase::Primary(None) => "every backup has answered, so the fence is lifted".into(),
        Phase::Primary(Some(_)) => "fenced, because a backup is taking over".into(),
        Phase::Deposed if view.role.epoch.supersedes(&new.epoch) => {
            format!("the takeover is given up, because {primary} has never stopped")
        }
        Phase::Deposed => format!("fenced, because {primary} has taken over, in epoch {epoch}"),
        _ => format!("the primary of epoch {epoch} is {primary}"),
    };
    let mut effects = Vec::new();
    if view.role.takes_writes() {
        // These come first, since the disk may refuse the record. A failure to fence comes again.
        effects.push(Effect::Primary(PrimaryEffect::Fence).attempt());
        effects.push(Effect::Assume(new.clone()));
    }
    let owes_stop = new.stop != view.role.stop;
    effects.extend([Effect::Record(new), Effect::Note(news)]);
    if owes_stop {
        effects.push(Effect::Call(Routine::MakeWay));
    }
    effects
}

/// Records that a rejoin's first copy is in place, if it is.
pub fn conclude_rejoin(view: &View) -> Vec<Effect> {
    match (&view.role.phase, &view.running) {
        (Phase::Resyncing { folder }, Some(running)) if running.is_consistent => vec![
            Effect::Record(view.role.clone().in_phase(Phase::Backup)),
            Effect::Note(format!(
                "{} has rejoined, and its own changes are in {}",
                view.name(),
                view.saved_in(folder)
            )),
        ],
        _ => Vec::new(),
    }
}

/// Why the node takes no writes though it is no backup, and what to do.
pub fn fence_message(role: &Role) -> Option<String> {
    let node = &role.node;
    let primary = &role.epoch.primary;
    Some(match role.phase {
        Phase::Primary(Some(FenceReason::Unconfirmed)) => format!(
            "{node} takes no writes until every backup has said that it has not taken over. If \
             one is gone for good, or is known not to have, run `twinlog failover --force` here"
        ),
        Phase::Primary(Some(FenceReason::Demoted)) => format!(
            "{node} was demoted, and takes no writes; run `twinlog failover` on the node that is \
             to take them"
        ),
        Phase::Deposed => format!(
            "{primary} has taken over, so {node} takes no writes; `twinlog rejoin` saves its own \
             changes, and makes it a backup"
        ),
        Phase::Stateless => format!(
            "{node} has lost the state that it had as the primary, and takes no writes; run \
             `twinlog failover` on a backup, or `twinlog failover --force --accept-incomplete` \
             here if its data is the right one"
        ),
        _ => return None,
    })
}
