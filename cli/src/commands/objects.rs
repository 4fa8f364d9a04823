//! `twinlog objects`

use std::collections::HashMap;

use serde::Serialize;
use twinlog_daemon::protocol::{Known, Work};
use twinlog_journal::ObjectId;
use twinlog_problems::{Exit, Failure};
use twinlog_replicator::{ObjectState, Pattern, StoreKind};

use super::nodes::{Answers, Nodes, Scope};
use crate::global::Global;
use crate::output::{Output, local_time, table, warn};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Only these, such as file:uploads, 'file:**/*.png' or 'table:public.*'
    pattern: Option<Pattern>,
    #[command(flatten)]
    scope: Scope,
}

/// Its JSON fields are a promise to users' programs.
#[derive(Serialize)]
struct Object<'a> {
    object: String,
    group: Option<String>,
    /// Where backups differ, that of the one which is worst off.
    state: ObjectState,
    reason: Option<String>,
    last_audit: Option<String>,
    last_audit_differed: Option<bool>,
    backups: Vec<OnBackup<'a>>,
    #[serde(skip)]
    audited: Option<(jiff::Timestamp, bool)>,
}

#[derive(Serialize)]
struct OnBackup<'a> {
    node: &'a str,
    /// Unknown if the backup has not answered.
    state: Option<ObjectState>,
}

type Key<'a> = (&'a str, Option<&'a str>, StoreKind, ObjectId);

pub(super) async fn run(args: &Args, global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let work = Work::List(args.pattern.clone());
    let nodes = Nodes::find(&local, &args.scope).await?;
    let on_primary = nodes.ask_primary::<Known>(work.clone()).await;
    let answers = nodes.ask_backups::<Known>(&work).await;
    let all = match on_primary {
        Ok(all) => all,
        Err(failure) if answers.items.is_empty() => return Err(failure),
        Err(failure) => {
            let reason = failure.message;
            warn(&format!("{reason}. Only what the backups have is listed"));
            as_backups_know(&answers)
        }
    };
    for failure in &answers.failures {
        warn(&format!("{}. Its own states are left out", failure.message));
    }
    let mut index = HashMap::new();
    for (node, known) in &answers.items {
        let key = (*node, known.group.as_deref(), known.store, known.id);
        index.insert(key, known);
    }
    let objects: Vec<_> = all
        .into_iter()
        .map(|known| merge(known, &nodes, &index, &answers))
        .collect();
    // There may be millions, so no table is made for JSON.
    let text = match global.output() {
        Output::Text => text(&objects),
        Output::Json => String::new(),
    };
    global.output().conclude(Exit::Fine, &objects, &text)
}

/// The list of objects as the backups have it, for when the primary does not answer.
fn as_backups_know(answers: &Answers<'_, Known>) -> Vec<Known> {
    let mut all = Vec::new();
    for (_, known) in answers.items.iter().filter(|(_, it)| it.name.is_some()) {
        all.push(Known {
            state: ObjectState::Active,
            reason: None,
            ..known.clone()
        });
    }
    all.sort_by(|a, b| (&a.name, &a.group).cmp(&(&b.name, &b.group)));
    all.dedup_by(|a, b| (&a.name, &a.group) == (&b.name, &b.group));
    all
}

/// Adds each backup's view of an object to the primary's.
fn merge<'a>(
    known: Known,
    nodes: &Nodes<'a>,
    index: &HashMap<Key<'_>, &Known>,
    answers: &Answers<'_, Known>,
) -> Object<'a> {
    let mut state = known.state;
    let mut reason = known.reason;
    let mut audits = Vec::new();
    let mut backups = Vec::new();
    let group = known.group.as_deref();
    let carriers = match group {
        Some(group) if known.state == ObjectState::Active => nodes.backups_of(group).collect(),
        _ => Vec::new(),
    };
    for node in carriers {
        let there = match index.get(&(node, group, known.store, known.id)) {
            Some(there) => {
                audits.extend(there.last_audit);
                Some((there.state, there.reason.clone()))
            }
            None if answers.failed_nodes.contains(&node) => None,
            None => Some((
                ObjectState::Syncing,
                Some(format!("it has yet to reach {node}")),
            )),
        };
        backups.push(OnBackup {
            node,
            state: there.as_ref().map(|(state, _)| *state),
        });
        if let Some(worse) = there.filter(|(there, _)| *there > state) {
            (state, reason) = worse;
        }
    }
    // An audit that found a difference outranks a later one that found none.
    audits.sort_by_key(|&(time, differed)| (differed, time));
    let audited = audits
        .pop()
        .map(|(time, differed)| (time.instant(), differed));
    Object {
        object: known.name.unwrap_or_default(),
        last_audit: audited.map(|(time, _)| time.to_string()),
        last_audit_differed: audited.map(|(_, differed)| differed),
        group: known.group,
        state,
        reason,
        backups,
        audited,
    }
}

fn text(objects: &[Object<'_>]) -> String {
    if objects.is_empty() {
        return "no object matches".into();
    }
    let row = |object: &Object<'_>| {
        let audit = match object.audited {
            Some((time, true)) => format!("{} (differed)", local_time(time)),
            Some((time, false)) => local_time(time),
            None if object.backups.iter().any(|backup| backup.state.is_none()) => "?".into(),
            None => "never".into(),
        };
        let group = object.group.as_deref().unwrap_or("-");
        let reason = object.reason.as_deref().unwrap_or_default();
        [&object.object, group, object.state.name(), &audit, reason].map(String::from)
    };
    let header = ["OBJECT", "GROUP", "STATE", "LAST AUDIT", ""];
    table(header, objects.iter().map(row))
}
