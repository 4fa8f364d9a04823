//! This node's figures, for Prometheus. One that is not known is left out, and never given as 0.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use serde_json::json;
use twinlog_alerts::Overview;
use twinlog_auditor::Auditor;
use twinlog_replicator::{BackupStatus, CycleState, Group, ObjectState};

use crate::Daemon;
use crate::status::Status;

/// The classic format, which more programs read than OpenMetrics.
pub(crate) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Blocks.
pub(crate) fn scrape(daemon: &Daemon) -> Result<String, fmt::Error> {
    let mut scrape = Scrape::default();
    scrape.node(&Status::of(daemon));
    scrape.alerts(&daemon.alerts.overview());
    if let Some(active) = daemon.active() {
        active.groups.iter().for_each(|group| scrape.group(group));
        active
            .auditors
            .iter()
            .for_each(|auditor| scrape.store(auditor));
    }
    let node = [("node".into(), daemon.local.name.clone().into())];
    let mut registry = Registry::with_prefix_and_labels("twinlog", node.into_iter());
    let mut text = String::new();
    registry.register_collector(Box::new(scrape));
    text::encode(&mut text, &registry).map(|()| text)
}

type Labels<'a> = &'a [(&'static str, &'a str)];

#[derive(Debug)]
struct Family {
    kind: MetricType,
    help: &'static str,
    samples: Vec<(Vec<(&'static str, String)>, f64)>,
}

/// Each family by its name.
#[derive(Debug, Default)]
struct Scrape(BTreeMap<&'static str, Family>);

/// Adds samples that have the same labels.
struct Row<'a>(&'a mut Scrape, Labels<'a>);

impl Row<'_> {
    fn add(
        &mut self,
        kind: MetricType,
        name: &'static str,
        help: &'static str,
        value: f64,
    ) -> &mut Self {
        let labels = self.1.iter().map(|&(key, value)| (key, value.to_owned()));
        let family = self.0.0.entry(name).or_insert(Family {
            kind,
            help,
            samples: Vec::new(),
        });
        family.samples.push((labels.collect(), value));
        self
    }

    fn gauge(&mut self, name: &'static str, help: &'static str, value: impl Figure) -> &mut Self {
        match value.known() {
            Some(value) => self.add(MetricType::Gauge, name, help, value),
            None => self,
        }
    }

    fn counter(&mut self, name: &'static str, help: &'static str, value: u64) -> &mut Self {
        self.add(MetricType::Counter, name, help, value as f64)
    }
}

trait Figure {
    fn known(self) -> Option<f64>;
}

impl Figure for f64 {
    fn known(self) -> Option<f64> {
        Some(self)
    }
}

impl Figure for u64 {
    fn known(self) -> Option<f64> {
        Some(self as f64)
    }
}

impl Figure for bool {
    fn known(self) -> Option<f64> {
        Some(self.into())
    }
}

impl<T: Figure> Figure for Option<T> {
    fn known(self) -> Option<f64> {
        self?.known()
    }
}

impl Scrape {
    /// By the names that `status --json` promises, so that the two cannot disagree.
    fn node(&mut self, status: &Status) {
        let rehearsal = status.last_rehearsal;
        Row(self, &[])
            .gauge(
                "last_rehearsal_timestamp_seconds",
                "When the last rehearsal on this node ended.",
                rehearsal.map(|it| it.time.as_duration().as_secs_f64()),
            )
            .gauge(
                "last_rehearsal_passed",
                "1 if it has passed.",
                rehearsal.map(|it| it.passed),
            );
        let status = json!(status);
        for health in ["ok", "degraded", "failed"] {
            Row(self, &[("health", health)]).gauge(
                "health",
                "1 for the verdict of twinlog status.",
                status["health"] == health,
            );
        }
        for role in ["primary", "backup", "fenced", "diverged"] {
            Row(self, &[("role", role)]).gauge(
                "role",
                "1 for this node's role.",
                status["role"] == role,
            );
        }
        Row(self, &[("version", env!("CARGO_PKG_VERSION"))]).gauge(
            "build_info",
            "The release that runs.",
            true,
        );
        Row(self, &[])
            .gauge(
                "epoch",
                "It rises whenever the primary changes.",
                status["epoch"].as_u64(),
            )
            .gauge(
                "takes_writes",
                "1 where the application can write.",
                status["takes_writes"].as_bool(),
            )
            .gauge(
                "switch_ready",
                "1 if nothing speaks against a switchover.",
                status["switch_ready"].as_bool(),
            )
            .gauge(
                "failover_loss_seconds",
                "How far back the changes reach that a failover would lose.",
                status["failover_loss_seconds"].as_f64(),
            );
    }

    fn alerts(&mut self, overview: &Overview) {
        Row(self, &[]).gauge(
            "alerts_active",
            "How many alerts this node has raised and not cleared.",
            overview.active.len() as u64,
        );
        let mut shown = std::collections::BTreeSet::new();
        for alert in overview.active.iter().filter(|alert| {
            shown.insert((&alert.topic.code, &alert.topic.group, &alert.topic.peer))
        }) {
            let mut labels = vec![
                ("code", &*alert.topic.code),
                ("severity", alert.severity.name()),
            ];
            labels.extend(alert.topic.group.as_deref().map(|group| ("group", group)));
            labels.extend(alert.topic.peer.as_deref().map(|peer| ("peer", peer)));
            Row(self, &labels).gauge("alert", "1 for each active alert.", true);
        }
        for outbox in &overview.outboxes {
            Row(self, &[("channel", outbox.channel.name())])
                .gauge(
                    "alerts_unsent",
                    "Alerts that wait for a channel.",
                    outbox.unsent as u64,
                )
                .gauge(
                    "alert_channel_failing",
                    "1 if a channel's last attempt has failed.",
                    outbox.failure.is_some(),
                );
        }
    }

    fn group(&mut self, group: &Group) {
        let status = group.status();
        let intake = group.intake();
        let label = ("group", group.name());
        Row(self, &[label])
            .gauge(
                "journal_bytes",
                "The size of the journal.",
                status.journal_bytes,
            )
            .counter(
                "journaled_entries_total",
                "Entries that were captured or received.",
                intake.entries,
            )
            .counter(
                "journaled_bytes_total",
                "The same in bytes, as stored and shipped.",
                intake.bytes,
            );
        if let Some(history) = &status.history {
            Row(self, &[label])
                .gauge(
                    "restorable_from_timestamp_seconds",
                    "The earliest instant that this node can clone.",
                    history.restorable_from.map(|time| time.0 as f64 / 1e9),
                )
                .gauge("history_bytes", "The size of the history.", history.bytes);
        }
        if let Group::Backup(backup) = group {
            Row(self, &[label]).counter(
                "applied_entries_total",
                "The number of the last entry that is applied.",
                backup.applied().0,
            );
        }
        // A primary knows of open cycles only from its backups.
        if matches!(group, Group::Backup(_)) || status.backups.iter().any(|backup| backup.connected)
        {
            for (state, name) in [
                (CycleState::Open, "open"),
                (CycleState::Deadlocked, "deadlocked"),
            ] {
                let cycles = status
                    .open_cycles
                    .iter()
                    .filter(|cycle| cycle.state == state);
                Row(self, &[label, ("state", name)]).gauge(
                    "open_cycles",
                    "Transactions whose outcome has not been read.",
                    cycles.count() as u64,
                );
            }
        }
        status
            .backups
            .iter()
            .for_each(|backup| self.backup(group.name(), backup));
    }

    fn backup(&mut self, group: &str, backup: &BackupStatus) {
        let both = backup.unshipped_entries.zip(backup.unapplied_entries);
        Row(self, &[("group", group), ("backup", &backup.node)])
            .gauge(
                "backup_connected",
                "1 while the backup is being fed.",
                backup.connected,
            )
            .gauge(
                "lag_seconds",
                "The age of the oldest entry that is not applied.",
                backup.lag_seconds,
            )
            .gauge(
                "lag_entries",
                "Entries that are written, and not applied.",
                both.map(|(unshipped, unapplied)| unshipped + unapplied),
            )
            .gauge(
                "unshipped_entries",
                "Entries that are not on the backup's disk.",
                backup.unshipped_entries,
            )
            .gauge(
                "unapplied_entries",
                "Entries that are on the backup's disk, and not applied.",
                backup.unapplied_entries,
            );
    }

    fn store(&mut self, auditor: &Auditor) {
        use ObjectState::{CatchingUp, Held, HeldRetry, Spilling, Syncing};
        let applier = auditor.applier();
        let counters = auditor.counters();
        let group = ("group", applier.group());
        let store = ("store", applier.kind().objects());
        let census = applier.states().census();
        for state in [Spilling, Syncing, CatchingUp, Held, HeldRetry] {
            let count = census.objects.get(&state).copied().unwrap_or(0);
            Row(self, &[group, store, ("state", state.name())]).gauge(
                "inactive_objects",
                "Objects in each state other than active.",
                count,
            );
        }
        Row(self, &[group, store])
            .gauge(
                "spill_bytes",
                "The size of the spill queues.",
                census.queued_bytes,
            )
            .counter(
                "resynced_bytes_total",
                "What copies of single objects have brought.",
                applier.states().copied_bytes(),
            )
            .counter("audits_total", "Audits that have ended.", counters.audits)
            .counter(
                "audited_objects_total",
                "Objects that were compared.",
                counters.audited,
            )
            .counter(
                "audit_findings_total",
                "Differences that were found.",
                counters.findings,
            )
            .counter(
                "audit_repairs_total",
                "Differences that were repaired.",
                counters.repaired,
            )
            .gauge(
                "differing_objects",
                "Objects that were found to differ, and await a repair.",
                auditor.differing_objects() as u64,
            )
            .gauge(
                "audit_interval_start_timestamp_seconds",
                "When the last scheduled audit ended, or else when the schedule began.",
                auditor.last_scheduled().map(|time| time.0 as f64 / 1e9),
            );
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for (
            name,
            Family {
                kind,
                help,
                samples,
            },
        ) in &self.0
        {
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (labels, value) in samples {
                // A counter too: in that format its name has `_total` already, and gets no second one.
                family.encode_family(labels)?.encode_gauge(value)?;
            }
        }
        Ok(())
    }
}
