//! What one status after another shows: rates, and how the lag has moved. It reads no clock.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use serde_json::{Value, json};
use twinlog_daemon::status::{Group, Status};
use twinlog_replicator::BackupStatus;

use super::text::{backup_name, count, figure, page_around, seconds};
use crate::output::page::Align::{Left, Right};
use crate::output::page::{Page, Span};

const SAMPLES: usize = 20;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// The least lag that makes a full bar, so that a healthy pair's line lies flat.
const FULL_SCALE_SECONDS: f64 = 5.0;

/// By group and backup.
#[derive(Default)]
pub(crate) struct Trends(BTreeMap<(String, Option<String>), Trend>);

#[derive(Default)]
struct Trend {
    written: Rate,
    applied: Rate,
    lags: VecDeque<Option<f64>>,
}

#[derive(Default)]
struct Rate {
    last: Option<(Instant, u64)>,
    per_second: Option<u64>,
}

impl Rate {
    /// A counter that is unknown, or has gone back, gives no rate.
    fn note(&mut self, now: Instant, counter: Option<u64>) {
        let last = std::mem::replace(&mut self.last, counter.map(|counter| (now, counter)));
        self.per_second = last.zip(counter).and_then(|((then, before), counter)| {
            Some((counter.checked_sub(before)? as f64 / (now - then).as_secs_f64()).round() as u64)
        });
    }

    fn text(&self) -> String {
        self.per_second.map_or("?".into(), count)
    }
}

impl Trend {
    fn note(&mut self, now: Instant, row: Option<(&Group, Option<&BackupStatus>)>) {
        let written = row.map(|(group, _)| group.last_entry);
        let backup = row.and_then(|(_, backup)| backup);
        let applied = || written?.checked_sub(behind(backup?)?);
        self.written.note(now, written);
        self.applied.note(now, applied());
        if self.lags.len() == SAMPLES {
            self.lags.pop_front();
        }
        self.lags
            .push_back(backup.and_then(|backup| backup.lag_seconds));
    }

    /// The newest is on the right, and one that is unknown is a dot.
    fn sparkline(&self) -> String {
        let known = self.lags.iter().flatten().copied();
        let top = known.fold(FULL_SCALE_SECONDS, f64::max);
        let bar = |lag: f64| BARS[(lag / top * (BARS.len() - 1) as f64).round() as usize];
        self.lags.iter().map(|lag| lag.map_or('·', bar)).collect()
    }
}

fn behind(backup: &BackupStatus) -> Option<u64> {
    Some(backup.unshipped_entries? + backup.unapplied_entries?)
}

fn key(group: &Group, backup: Option<&BackupStatus>) -> (String, Option<String>) {
    (group.name.clone(), backup.map(|backup| backup.node.clone()))
}

impl Trends {
    /// `None` while the daemon does not answer. The other methods take the status that was noted last.
    pub(crate) fn note(&mut self, now: Instant, status: Option<&Status>) {
        let rows = status.into_iter().flat_map(Status::rows);
        let rows: BTreeMap<_, _> = rows.map(|row| (key(row.0, row.1), row)).collect();
        for key in rows.keys() {
            self.0.entry(key.clone()).or_default();
        }
        for (key, trend) in &mut self.0 {
            trend.note(now, rows.get(key).copied());
        }
    }

    pub(crate) fn page(&self, status: &Status) -> Page {
        let rows = status.rows().map(|(group, backup)| {
            let [written, applied, behind, lag] = self.figures(group, backup).map(Span::plain);
            let line = Span::plain(self.0[&key(group, backup)].sparkline());
            let group = Span::plain(&group.name);
            let backup = backup_name(backup);
            [group, backup, written, applied, behind, lag, line]
        });
        let columns = [
            ("GROUP", Left),
            ("BACKUP", Left),
            ("WRITTEN/s", Right),
            ("APPLIED/s", Right),
            ("BEHIND", Right),
            ("LAG", Right),
            ("LAG SO FAR", Left),
        ];
        page_around(status, |page| page.table(columns, rows))
    }

    /// For a log: the headline, and then a line for each backup of each group.
    pub(crate) fn text(&self, status: &Status) -> String {
        let mut text = status.headline();
        for (group, backup) in status.rows() {
            let [written, applied, behind, lag] = self.figures(group, backup);
            text += &format!("\n  {}: {written}/s written", group.name);
            if let Some(BackupStatus { node, .. }) = backup {
                text += &format!("; {node}: {applied}/s applied, {behind} behind, lag {lag}");
            }
        }
        text
    }

    /// The status, with the rates added.
    pub(crate) fn json(&self, status: &Status) -> Value {
        let mut document = json!(status);
        for (index, group) in status.groups.iter().enumerate() {
            let entry = &mut document["groups"][index];
            let trend = &self.0[&key(group, group.backups.first())];
            entry["written_per_second"] = json!(trend.written.per_second);
            for (index, backup) in group.backups.iter().enumerate() {
                entry["backups"][index]["applied_per_second"] =
                    json!(self.0[&key(group, Some(backup))].applied.per_second);
            }
        }
        document
    }

    /// Written and applied each second, entries behind, and the lag.
    fn figures(&self, group: &Group, backup: Option<&BackupStatus>) -> [String; 4] {
        let trend = &self.0[&key(group, backup)];
        [
            trend.written.text(),
            figure(backup, |_| Some(trend.applied.text())),
            figure(backup, |backup| behind(backup).map(count)),
            figure(backup, |backup| backup.lag_seconds.map(seconds)),
        ]
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_rate_needs_two_samples_in_a_row_that_do_not_go_back() {
        let mut rate = Rate::default();
        let start = Instant::now();
        let counters = [Some(10), Some(110), None, Some(500), Some(400), Some(400)];
        let rates = counters.into_iter().zip(0..).map(|(counter, step)| {
            rate.note(start + Duration::from_secs(2) * step, counter);
            rate.per_second
        });
        assert_eq!(
            rates.collect::<Vec<_>>(),
            [None, Some(50), None, None, None, Some(0)]
        );
    }

    #[test]
    fn a_sparkline_is_flat_for_a_small_lag_and_scaled_to_a_large_one() {
        let line = |lags: &[Option<f64>]| {
            Trend {
                lags: lags.iter().copied().collect(),
                ..Trend::default()
            }
            .sparkline()
        };
        assert_eq!(line(&[Some(0.0), Some(0.3)]), "▁▁");
        assert_eq!(line(&[Some(0.3), None, Some(30.0), Some(70.0)]), "▁·▄█");
    }
}
