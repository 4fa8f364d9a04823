//! The part of the backup that a switchover makes the primary. It only answers the primary's requests.

use twinlog_journal::Epoch;
use twinlog_problems::Failure;

use crate::machine::{Effects, Event, Machine};
use crate::{
    Answer, BackupEffect, Effect, Ends, FenceReason, Incomplete, Phase, Report, Routine, View,
    on_reports,
};

/// The first four are the requests that it begins with.
pub(crate) enum Candidate {
    Prepare {
        epoch: Epoch,
        dry_run: bool,
    },
    CatchUp {
        ends: Ends,
        is_fenced: bool,
    },
    Offered {
        ends: Ends,
        next: Epoch,
    },
    Finish(Report),
    Draining(Epoch),
    Accepting(Epoch),
    Hearing(Report),
    Promoting,
    /// It has been down since the offer, so it asks whether another node has taken over meanwhile.
    Confirming,
    Ending,
}

impl Machine for Candidate {
    fn handle(&mut self, view: &View, event: Event) -> Effects {
        use BackupEffect::*;
        let (state, effects) = match (std::mem::replace(self, Self::Ending), event) {
            (_, Event::Failed(effect, failure))
                if matches!(*effect, Effect::RequireFit | Effect::RequireNoFaults) =>
            {
                return Err(Failure::refused(failure.message));
            }
            (_, Event::Failed(_, failure)) => return Err(failure),
            (Self::Prepare { epoch, dry_run }, _) => {
                let mut checks = vec![AwaitReady(epoch.clone()), VerifyUntouched];
                let mut rest = vec![Effect::TryLock, Effect::RequireFit];
                if dry_run {
                    rest.push(Effect::RequireNoFaults);
                } else {
                    checks.insert(0, ClearWay);
                    checks.extend([
                        VerifyDefinitions,
                        AwaitVerified { is_fenced: false },
                        AwaitReady(epoch),
                    ]);
                    rest.push(Effect::Backup(Reserve));
                }
                (
                    Self::Ending,
                    checks.into_iter().map(Effect::Backup).chain(rest).collect(),
                )
            }
            (Self::CatchUp { ends, is_fenced }, _) => {
                let mut effects = vec![ClearWay, Drain { ends, is_fenced }];
                // What the last entries call for needs a primary that still captures, so it is not left for the offer.
                if is_fenced {
                    effects.extend([VerifyUntouched, AwaitVerified { is_fenced }]);
                }
                (
                    Self::Ending,
                    effects.into_iter().map(Effect::Backup).collect(),
                )
            }
            (Self::Offered { ends, next }, _) => {
                let effects = [
                    ClearWay,
                    Drain {
                        ends,
                        is_fenced: true,
                    },
                    FindIncomplete,
                ];
                (Self::Draining(next), effects.map(Effect::Backup).into())
            }
            (Self::Draining(next), Event::Done(Answer::Incomplete(found))) => {
                if !found.is_empty() {
                    return Err(Failure::refused(format!(
                        "it is not whole: {}",
                        Incomplete::list(&found)
                    )));
                }
                (Self::Accepting(next), vec![Effect::TryLock])
            }
            (Self::Accepting(next), _) => (
                Self::Ending,
                vec![Effect::Record(view.role.clone().accepting(next))],
            ),
            (Self::Finish(report), _) => (Self::Hearing(report), vec![Effect::Lock]),
            (Self::Hearing(report), _) => {
                let mut effects = Vec::new();
                if report.epoch.supersedes(&view.role.epoch) {
                    effects.push(Effect::Backup(ClearWay));
                    effects.extend(on_reports(view, &[report]));
                }
                effects.push(Effect::Reconcile);
                (Self::Promoting, effects)
            }
            (Self::Promoting, _)
                if view.role.phase == Phase::Primary(Some(FenceReason::Unconfirmed)) =>
            {
                (
                    Self::Confirming,
                    vec![Effect::Call(Routine::Refresh), Effect::Reconcile],
                )
            }
            (Self::Promoting | Self::Confirming, _) => {
                if !view.role.takes_writes() {
                    return Err(Failure::failed("it is fenced; run `twinlog status` there"));
                }
                (Self::Ending, vec![Effect::Call(Routine::StartApplication)])
            }
            (Self::Ending, _) => (Self::Ending, vec![Effect::DONE]),
            (Self::Draining(_), event) => return event.give_up(),
        };
        *self = state;
        Ok(effects)
    }
}
