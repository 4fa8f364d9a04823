//! All that a state machine can have its node do. An effect gives [`Answer::Done`] unless it says otherwise.

use twinlog_journal::Epoch;
use twinlog_problems::Failure;

use crate::{Answer, Ends, Intent, Request, Role, Routine};

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Waits for the right to change the node's role, and keeps it until the machine ends.
    Lock,
    /// The same, but it gives up soon. It is for a request of another node, which has its own lock meanwhile.
    TryLock,
    Unlock,
    /// Fails if the daemon is stopping.
    RequireRunning,
    /// Durable on return.
    Record(Role),
    /// Takes the role up in memory, so that it holds even if it cannot be recorded.
    Assume(Role),
    /// Makes what the node does match its role: see [`reconcile`](crate::reconcile).
    Reconcile,
    /// Shows this in the node's report, until the machine ends.
    Declare(Intent),
    /// Exchanges reports with all other nodes. It gives `Reports`.
    Poll,
    /// Has the node do that soon, once the machine has ended.
    PollSoon,
    /// It gives that node's answer.
    Ask(String, Request),
    /// As `Ask`, but only `AwaitAnswer` waits.
    AskInBackground(String, Request),
    AwaitAnswer,
    RunHook(Hook),
    /// Raises `hook-failed`, which has the next unasked try wait, or clears it.
    ShowHookFailure(Option<String>),
    /// Has systemd stop what is bound to the primary, and waits for that. `Reconcile` starts it again.
    StopUnits,
    /// Tells the operator of a step as it begins, and notes it.
    Announce(String),
    /// For `twinlog history`, and the log.
    Note(String),
    /// For the log alone.
    Warn(String),
    /// Fails if a store could not be captured on this node.
    RequireFit,
    /// Fails if `twinlog check` would find that the application could not move here.
    RequireNoFaults,
    /// Asks the primary for its history. It gives `Fork`.
    FindFork,
    Role(RoleEffect),
    Primary(PrimaryEffect),
    Backup(BackupEffect),

    // This crate performs the rest itself.
    /// Its failure stops nothing.
    Attempt(Box<Effect>),
    Call(Routine),
    /// Ends the machine.
    Finish(Result<Answer, Failure>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookKind {
    Stop,
    Start,
    Fence,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hook {
    pub kind: HookKind,
    pub old_primary: String,
    pub new_primary: String,
}

/// The steps from one role to the next. Each can be cut short and done again.
#[derive(Clone, Debug, PartialEq)]
pub enum RoleEffect {
    /// Stops the running groups, and leaves their stores fenced, as far as those can be reached.
    End,
    Promote {
        is_complete: bool,
    },
    Demote,
    /// Saves the entries past `forks` in `folder`, and takes the stores as they are for the start of a backup.
    Rejoin {
        folder: String,
        forks: Ends,
    },
    /// Removes what only the other role has use for. Nothing depends on that.
    ForgetOtherRole,
    /// A new primary may know the objects by other ids.
    ForgetRenumbered,
    /// For a node that runs no group.
    FenceStores,
    Begin {
        is_fenced: bool,
        rejoin_folder: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum PrimaryEffect {
    /// Once this has returned, no write is under way, and none succeeds. It does nothing on a backup.
    Fence,
    Unfence,
    /// It gives `Stores`.
    InspectStores,
    /// It gives `Ends`, with each group's last entry so far.
    ReadEnds,
    /// Fails if the primary has something that its backups have not.
    RequireProtected,
    /// As `RequireProtected`, but first gives the stores a moment to find that the cause is gone. It also
    /// fails if a store cannot be fenced. It gives `LeftBehind`.
    CheckStores,
    /// Journals every change so far, and sends the candidate [`Request::CatchUp`].
    CatchUp(String),
    /// Ends capture for good, and sends that epoch's primary [`Request::Offer`].
    Offer(Epoch),
    /// Gives the backups some time to apply everything.
    AwaitBackups,
}

#[derive(Clone, Debug, PartialEq)]
pub enum BackupEffect {
    /// Fails unless it follows the primary of that epoch, and is [`Ready`](crate::Readiness) or soon becomes so.
    AwaitReady(Epoch),
    /// Has the stores flag whatever someone else has changed in them.
    VerifyUntouched,
    /// Has the stores' definitions compared with the primary's.
    VerifyDefinitions,
    /// Waits for those comparisons and their repairs. It waits less while production is fenced.
    AwaitVerified { is_fenced: bool },
    /// From here on it ends whoever keeps twinlog waiting in a store, until the node takes writes or the machine ends.
    ClearWay,
    /// Does the slow part of a promotion ahead of time.
    Reserve,
    /// Applies every entry up to `ends`, as it arrives from the primary.
    Drain { ends: Ends, is_fenced: bool },
    /// Fails if a store has no copy at all, and waits for those that have only just started.
    RequireCopies,
    /// It gives `Incomplete`.
    FindIncomplete,
    /// Gives the primary's last entries some time to arrive.
    AwaitEntries(Ends),
    /// Takes nothing more from the primary, or does so again. Either restores a pause that `ApplyAll` has overruled.
    SetCutOff(bool),
    /// Fetches what other backups have beyond this one, and applies all that there is. It gives `Incomplete`.
    ApplyAll {
        others: Vec<String>,
        accept_incomplete: bool,
    },
    /// Waits until a rejoin's copy is in place. It takes the lock for itself.
    AwaitRejoin,
}

impl Effect {
    pub(crate) const DONE: Self = Self::Finish(Ok(Answer::Done));

    pub(crate) fn attempt(self) -> Self {
        Self::Attempt(Box::new(self))
    }

    pub(crate) fn hook(kind: HookKind, old_primary: &str, new_primary: &str) -> Self {
        Self::RunHook(Hook {
            kind,
            old_primary: old_primary.into(),
            new_primary: new_primary.into(),
        })
    }
}
