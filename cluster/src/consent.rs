//! The primary's part in a failover, if it can still answer. Once it has consented, it stays fenced for as
//! long as the backup is at it.

use twinlog_problems::{Failure, StoreCondition};

use crate::machine::{Effects, Event, Machine};
use crate::{Answer, Consent, Effect, Phase, PrimaryEffect, Routine, View};

pub(crate) struct GiveConsent {
    candidate: String,
    dry_run: bool,
    /// Present once the stores have been inspected.
    stores: Option<StoreCondition>,
}

impl Machine for GiveConsent {
    fn handle(&mut self, view: &View, event: Event) -> Effects {
        match (self.stores, event) {
            (None, Event::Done(Answer::Done)) => Ok(vec![
                Effect::TryLock,
                Effect::Primary(PrimaryEffect::InspectStores),
            ]),
            (None, Event::Done(Answer::Stores(stores))) => {
                self.stores = Some(stores);
                let mut effects = self.give_way(view, stores)?;
                effects.push(Effect::Primary(PrimaryEffect::ReadEnds));
                Ok(effects)
            }
            (Some(stores), Event::Done(Answer::Ends(ends))) => {
                let consent = Consent {
                    ends,
                    can_hand_over: stores == StoreCondition::Working && view.role.is_demoted(),
                    can_fence: stores != StoreCondition::OutOfReach,
                };
                Ok(vec![Effect::Finish(Ok(Answer::Consent(consent)))])
            }
            (_, event) => event.give_up(),
        }
    }
}

impl GiveConsent {
    pub(crate) fn new(candidate: String, dry_run: bool) -> Self {
        Self {
            candidate,
            dry_run,
            stores: None,
        }
    }

    fn give_way(&self, view: &View, stores: StoreCondition) -> Effects {
        let role = view.role.clone();
        let fenced = match role.phase {
            Phase::Primary(None) if stores == StoreCondition::Working => {
                return Err(Failure::refused(
                    "it is a working primary; `twinlog switchover` moves its role with no loss",
                ));
            }
            _ if self.dry_run => return Ok(Vec::new()),
            Phase::Primary(None) => role.making_way(&self.candidate),
            Phase::Promoting { .. } => role.in_phase(Phase::Deposed),
            _ => return Ok(Vec::new()),
        };
        Ok(vec![
            Effect::Record(fenced),
            Effect::Note("fenced for a failover, because a store has failed".into()),
            // The store that has failed is fenced when it comes back.
            Effect::Reconcile.attempt(),
            Effect::Call(Routine::MakeWay),
        ])
    }
}
