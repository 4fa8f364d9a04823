//! Reports damage to a journal until replication has got past it.

use parking_lot::Mutex;
use twinlog_journal::Sequence;

use crate::{Alarm, Code, Problems};

pub(crate) struct DamageAlarm {
    alarm: Alarm,
    mended_by: Mutex<Option<Sequence>>,
}

impl DamageAlarm {
    pub(crate) fn new(problems: &Problems) -> Self {
        Self {
            alarm: problems.alarm(Code::JournalDamaged),
            mended_by: Mutex::default(),
        }
    }

    /// The damage is mended once the entry `mended_by` is applied.
    pub(crate) fn raise(&self, mended_by: Sequence, message: String) {
        *self.mended_by.lock() = Some(mended_by);
        self.alarm
            .raise(format!("{message}; check this node's disk"));
    }

    pub(crate) fn note_applied(&self, applied: Sequence) {
        if self
            .mended_by
            .lock()
            .take_if(|last| applied >= *last)
            .is_some()
        {
            self.alarm.mark_mended();
        }
    }
}
