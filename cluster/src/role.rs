//! A node's role, and what other nodes' reports make of it.
//!
//! A node records its role before it acts on it, and learns of other nodes only from their
//! [`Report`]s. It takes writes only while [`Role::takes_writes`], so these rules alone keep two nodes
//! that can reach each other from both doing so.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use twinlog_journal::{Epoch, Sequence};
use twinlog_problems::Failure;

/// Why a primary takes no writes. It goes on feeding its backups. It is stored: add variants at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FenceReason {
    /// A backup may have taken over. It ends when each has said that it has not.
    Unconfirmed,
    /// At the operator's word.
    Demoted,
}

/// It is stored: add variants at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Backup,
    /// Its state is being turned into a primary's. `is_complete` if its copy is just what its journal says.
    Promoting {
        is_complete: bool,
    },
    Primary(Option<FenceReason>),
    /// It has handed over, and its state is being turned into a backup's.
    Demoting,
    /// It was the primary when another node took over, so it may have changes that exist nowhere else.
    Deposed,
    /// The others take it for the primary, but it has lost what it had as that.
    Stateless,
    /// Its own data is being made the start of a backup. Each group has the last entry that it
    /// shares with the primary, and `folder` is where its own changes go.
    Rejoining {
        folder: String,
        forks: BTreeMap<String, Sequence>,
    },
    /// A backup whose first copy saves what it replaces.
    Resyncing {
        folder: String,
    },
}

/// Whether the application is to be stopped here. It is stored: add variants at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stop {
    /// It is not running.
    Needless,
    /// It may be, so that is owed as soon as another node takes over.
    OnLeaving,
    Owed {
        candidate: String,
    },
}

/// It is stored: add no fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Role {
    pub node: String,
    pub epoch: Epoch,
    pub phase: Phase,
    /// The kernel's id of the boot during which its daemon last ran.
    boot: String,
    /// On a backup, the epoch that the primary has offered it, having handed it every entry.
    pub offered: Option<Epoch>,
    /// It has been down since it was offered an epoch, or began to take over. Another node may have done so meanwhile.
    was_interrupted: bool,
    /// While the application is still to be started here, the node that it last ran on.
    pub starts_after: Option<String>,
    pub stop: Stop,
}

/// A role as format 1 has stored it.
#[derive(Deserialize)]
pub struct RoleV1 {
    node: String,
    epoch: Epoch,
    phase: Phase,
    boot: String,
    offered: Option<Epoch>,
    was_interrupted: bool,
    starts_after: Option<String>,
}

impl From<RoleV1> for Role {
    fn from(old: RoleV1) -> Self {
        let may_run = matches!(
            old.phase,
            Phase::Primary(None | Some(FenceReason::Unconfirmed))
        );
        Self {
            node: old.node,
            epoch: old.epoch,
            phase: old.phase,
            boot: old.boot,
            offered: old.offered,
            was_interrupted: old.was_interrupted,
            starts_after: old.starts_after,
            stop: if may_run {
                Stop::OnLeaving
            } else {
                Stop::Needless
            },
        }
    }
}

/// How far a backup has got with a failover.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intent {
    #[default]
    None,
    /// It is asking whether it may.
    Considering,
    TakingOver,
}

/// What a node tells the others of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub node: String,
    pub epoch: Epoch,
    /// It has nothing of the pair's, so its epoch may be just what `first_primary` says.
    pub is_blank: bool,
    pub intent: Intent,
    /// It is a primary that has been demoted.
    pub is_demoted: bool,
    /// The application can write to it just now.
    pub is_serving: bool,
}

impl Role {
    /// For a node with no state. It joins the pair if any other node belongs to one.
    pub fn first(node: &str, first_primary: &str, boot: &str, reports: &[Report]) -> Self {
        let is_founder = node == first_primary && reports.iter().all(|report| report.is_blank);
        let role = Self {
            node: node.to_owned(),
            epoch: Epoch::first(first_primary),
            phase: if is_founder {
                Phase::Primary(None)
            } else {
                Phase::Backup
            },
            boot: boot.to_owned(),
            offered: None,
            was_interrupted: false,
            starts_after: None,
            stop: if is_founder {
                Stop::OnLeaving
            } else {
                Stop::Needless
            },
        };
        role.after_reports(reports, true, &[])
    }

    /// A primary that has only lost its daemon carries on. One that was down itself may have been replaced,
    /// and has its application to start.
    #[must_use]
    pub fn restarted(mut self, boot: &str) -> Self {
        if self.phase == Phase::Primary(None) && self.boot != boot {
            self = self.unconfirmed();
        }
        self.was_interrupted |= self.boot != boot
            && (self.offered.is_some() || matches!(self.phase, Phase::Promoting { .. }));
        boot.clone_into(&mut self.boot);
        self
    }

    /// If nobody has taken over after all, the application is started here again.
    fn unconfirmed(mut self) -> Self {
        self.starts_after.get_or_insert_with(|| self.node.clone());
        self.in_phase(Phase::Primary(Some(FenceReason::Unconfirmed)))
    }

    /// For a primary that hears of a takeover which has begun.
    #[must_use]
    pub(crate) fn making_way(self, candidate: &str) -> Self {
        self.unconfirmed().owing_stop(candidate)
    }

    fn owing_stop(mut self, candidate: &str) -> Self {
        if self.stop == Stop::OnLeaving {
            self.stop = Stop::Owed {
                candidate: candidate.into(),
            };
        }
        self
    }

    #[must_use]
    pub(crate) fn with_stop(self, stop: Stop) -> Self {
        Self { stop, ..self }
    }

    /// Whoever knows that the application can write to it adds that.
    pub fn report(&self, is_blank: bool, intent: Intent) -> Report {
        Report {
            node: self.node.clone(),
            epoch: self.epoch.clone(),
            is_blank,
            intent,
            is_demoted: self.is_demoted(),
            is_serving: false,
        }
    }

    /// The answer to whatever needs running groups, while there are none.
    pub fn runs_nothing(&self) -> Failure {
        Failure::failed(format!(
            "{} is neither the primary nor a backup just now; run `twinlog status` there",
            self.node
        ))
    }

    pub fn takes_writes(&self) -> bool {
        self.phase == Phase::Primary(None)
    }

    pub fn is_demoted(&self) -> bool {
        self.phase == Phase::Primary(Some(FenceReason::Demoted))
    }

    pub fn is_backup(&self) -> bool {
        matches!(self.phase, Phase::Backup | Phase::Resyncing { .. })
    }

    /// What becomes of it once it knows of `reports`. `backups` are the nodes that could take over from it.
    #[must_use]
    pub fn after_reports(self, reports: &[Report], is_blank: bool, backups: &[String]) -> Self {
        let is_undecided = is_blank && self.phase == Phase::Backup;
        let newest = reports
            .iter()
            .filter(|report| !report.is_blank)
            .map(|report| &report.epoch)
            .max_by_key(|epoch| epoch.rank());
        if let Some(epoch) = newest.filter(|epoch| {
            epoch.supersedes(&self.epoch) || (is_undecided && !self.epoch.supersedes(epoch))
        }) {
            return self.entering(epoch);
        }
        let intent = |backup: &String| {
            reports
                .iter()
                .find(|report| report.node == *backup)
                .map(|report| report.intent)
        };
        // The primary of an earlier epoch takes writes until it has heard of this one.
        let is_rival = |report: &Report| !report.is_blank && report.epoch.primary == report.node;
        let candidate = backups
            .iter()
            .find(|it| intent(it) == Some(Intent::TakingOver));
        let have_all_answered = backups.iter().all(|it| intent(it) == Some(Intent::None));
        match (&self.phase, candidate) {
            (Phase::Primary(None), Some(candidate)) => self.making_way(candidate),
            (Phase::Primary(Some(FenceReason::Unconfirmed)), _)
                if have_all_answered && !reports.iter().any(is_rival) =>
            {
                self.in_phase(Phase::Primary(None))
            }
            // It gives its takeover up, since the old primary has never stopped, and no node has followed this one.
            (Phase::Primary(Some(FenceReason::Demoted)), _) if have_all_answered => {
                match reports.iter().find(|it| it.is_serving) {
                    Some(old) if reports.iter().all(|it| it.epoch != self.epoch) => {
                        self.entering(&old.epoch)
                    }
                    _ => self,
                }
            }
            _ => self,
        }
    }

    fn entering(self, epoch: &Epoch) -> Self {
        let is_named = epoch.primary == self.node;
        let phase = match self.phase.clone() {
            Phase::Backup if self.offered.as_ref() == Some(epoch) => {
                return Self {
                    was_interrupted: self.was_interrupted,
                    ..self.taking_over(epoch.clone(), true)
                };
            }
            Phase::Primary(_) | Phase::Promoting { .. } | Phase::Deposed => Phase::Deposed,
            _ if is_named => Phase::Stateless,
            Phase::Stateless => Phase::Backup,
            phase => phase,
        };
        Self {
            epoch: epoch.clone(),
            offered: None,
            starts_after: None,
            phase,
            ..self.owing_stop(&epoch.primary)
        }
    }

    /// For a backup that has been handed every entry.
    #[must_use]
    pub fn accepting(self, offer: Epoch) -> Self {
        Self {
            offered: Some(offer),
            was_interrupted: false,
            ..self
        }
    }

    /// Why it takes no writes yet, once its promotion is done.
    pub fn fence_after_promotion(&self) -> Option<FenceReason> {
        self.was_interrupted.then_some(FenceReason::Unconfirmed)
    }

    /// `epoch` names this node. Only a backup has state to convert.
    #[must_use]
    pub fn taking_over(self, epoch: Epoch, is_complete: bool) -> Self {
        Self {
            phase: if self.is_backup() {
                Phase::Promoting { is_complete }
            } else {
                Phase::Primary(None)
            },
            starts_after: Some(self.epoch.primary),
            stop: Stop::OnLeaving,
            offered: None,
            was_interrupted: false,
            epoch,
            ..self
        }
    }

    /// The point of no return in a switchover. The candidate must have been offered `epoch`.
    #[must_use]
    pub fn handing_over(self, epoch: Epoch) -> Self {
        Self {
            epoch,
            phase: Phase::Demoting,
            starts_after: None,
            stop: Stop::Needless,
            ..self
        }
    }

    /// `last_ran_on` is present while the start hook is still to be run here.
    #[must_use]
    pub fn owing_start(self, last_ran_on: Option<String>) -> Self {
        Self {
            starts_after: last_ran_on,
            ..self
        }
    }

    #[must_use]
    pub fn in_phase(self, phase: Phase) -> Self {
        Self { phase, ..self }
    }
}

#[cfg(test)]
mod tests {
    use twinlog_journal::Timestamp;

    use super::*;

    const UNCONFIRMED: Phase = Phase::Primary(Some(FenceReason::Unconfirmed));

    fn report(role: &Role, intent: Intent) -> Report {
        role.report(false, intent)
    }

    fn trio() -> [Role; 3] {
        ["alpha", "beta", "gamma"].map(|node| Role::first(node, "alpha", "boot", &[]))
    }

    fn on_reports(role: &Role, others: &[(&Role, Intent)]) -> Role {
        let reports: Vec<_> = others
            .iter()
            .map(|&(other, intent)| report(other, intent))
            .collect();
        role.clone()
            .after_reports(&reports, false, &["beta".into(), "gamma".into()])
    }

    #[test]
    fn a_node_that_reboots_on_its_way_to_being_the_primary_waits_as_a_primary_would() {
        let [alpha, beta, _] = trio();
        let next = alpha.epoch.next("beta", Timestamp(1));
        let alpha = alpha.handing_over(next.clone());
        let candidate = beta.clone().accepting(next.clone());
        for (boot, reason) in [("boot", None), ("another", Some(FenceReason::Unconfirmed))] {
            assert_eq!(
                beta.clone()
                    .taking_over(next.clone(), true)
                    .restarted(boot)
                    .fence_after_promotion(),
                reason
            );
            assert_eq!(
                on_reports(
                    &candidate.clone().restarted(boot),
                    &[(&alpha, Intent::None)]
                )
                .fence_after_promotion(),
                reason
            );
        }
        assert_eq!(
            candidate
                .restarted("another")
                .taking_over(next, true)
                .fence_after_promotion(),
            None
        );
    }

    #[test]
    fn a_rebooted_primary_waits_until_the_primary_of_an_earlier_term_has_heard_of_it() {
        let [alpha, beta, gamma] = trio();
        let rival = beta.taking_over(alpha.epoch.next("beta", Timestamp(1)), true);
        let alpha = Role {
            epoch: alpha.epoch.next("alpha", Timestamp(2)),
            ..alpha
        }
        .restarted("another");
        assert_eq!(
            on_reports(&alpha, &[(&rival, Intent::None), (&gamma, Intent::None)]).phase,
            UNCONFIRMED
        );
        let deposed = on_reports(&rival, &[(&alpha, Intent::None)]);
        assert!(
            on_reports(&alpha, &[(&deposed, Intent::None), (&gamma, Intent::None)]).takes_writes()
        );
    }

    #[test]
    fn a_rebooted_primary_waits_until_every_backup_has_said_that_it_is_not_taking_over() {
        let [alpha, beta, gamma] = trio();
        assert!(alpha.clone().restarted("boot").takes_writes());
        let alpha = alpha.restarted("another").restarted("another");
        assert_eq!(
            on_reports(&alpha, &[(&beta, Intent::None)]).phase,
            UNCONFIRMED
        );
        assert_eq!(
            on_reports(
                &alpha,
                &[(&beta, Intent::None), (&gamma, Intent::Considering)]
            )
            .phase,
            UNCONFIRMED
        );
        assert!(
            on_reports(&alpha, &[(&beta, Intent::None), (&gamma, Intent::None)]).takes_writes()
        );
    }

    #[test]
    fn a_primary_gives_way_to_a_takeover_but_not_to_a_question() {
        let [alpha, beta, gamma] = trio();
        assert!(on_reports(&alpha, &[(&beta, Intent::Considering)]).takes_writes());
        assert_eq!(
            on_reports(&alpha, &[(&beta, Intent::TakingOver)]).phase,
            UNCONFIRMED
        );
        let beta = beta.taking_over(alpha.epoch.next("beta", Timestamp(7)), true);
        let gamma = on_reports(&gamma, &[(&beta, Intent::None)]);
        assert_eq!((&gamma.phase, &gamma.epoch), (&Phase::Backup, &beta.epoch));
        assert_eq!(
            on_reports(&alpha, &[(&gamma, Intent::None)]).phase,
            Phase::Deposed
        );
    }

    #[test]
    fn of_two_takeovers_in_one_epoch_the_later_stands() {
        let [alpha, beta, gamma] = trio();
        let beta = beta
            .taking_over(alpha.epoch.next("beta", Timestamp(7)), true)
            .in_phase(Phase::Primary(None));
        let gamma = gamma
            .taking_over(alpha.epoch.next("gamma", Timestamp(3)), true)
            .in_phase(Phase::Primary(None));
        assert!(on_reports(&beta, &[(&gamma, Intent::None)]).takes_writes());
        assert_eq!(
            on_reports(&gamma, &[(&beta, Intent::None)]).phase,
            Phase::Deposed
        );
    }

    #[test]
    fn only_the_backup_that_took_the_offer_takes_up_a_handover() {
        let [alpha, beta, _] = trio();
        let epoch = alpha.epoch.next("beta", Timestamp(7));
        let candidate = Role {
            offered: Some(epoch.clone()),
            ..beta.clone()
        };
        assert_eq!(
            on_reports(&candidate, &[(&alpha, Intent::None)]).phase,
            Phase::Backup
        );
        let alpha = alpha.handing_over(epoch);
        assert_eq!(
            on_reports(&candidate, &[(&alpha, Intent::None)]).phase,
            Phase::Promoting { is_complete: true }
        );
        assert_eq!(
            on_reports(&beta, &[(&alpha, Intent::None)]).phase,
            Phase::Stateless
        );
    }

    #[test]
    fn a_node_with_no_state_founds_a_pair_only_if_there_is_none() {
        let [alpha, beta, _] = trio();
        let first = |report| Role::first("alpha", "alpha", "boot", &[report]);
        assert!(
            first(Report {
                is_blank: true,
                ..report(&beta, Intent::None)
            })
            .takes_writes()
        );
        let replacement = first(report(&beta, Intent::None));
        assert_eq!(replacement.phase, Phase::Stateless);
        let beta = beta.taking_over(alpha.epoch.next("beta", Timestamp(7)), true);
        for joined in [
            first(report(&beta, Intent::None)),
            on_reports(&replacement, &[(&beta, Intent::None)]),
        ] {
            assert_eq!((joined.phase, &joined.epoch), (Phase::Backup, &beta.epoch));
        }
    }
}
