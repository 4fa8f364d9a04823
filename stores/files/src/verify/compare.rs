//! Compares some objects with the primary's, while both nodes go on changing them.
//!
//! Apply notes what the journal touches from the moment that the backup looks, and the verdict waits until it
//! has read all that the primary may have seen. A block that differs and was partly written meanwhile gets
//! a second round, byte by byte.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use twinlog_journal::ObjectId;
use twinlog_replicator::{Difference, DifferenceKind as Finding, Error, ObjectName};

use super::FileVerifier;
use super::ask::{Ours, Theirs, ask, unreadable};
use crate::apply::FileReplica;
use crate::apply::touches::Touches;
use crate::apply::tree::ReplicaTree;
use crate::bypass::Effort;
use crate::catalog::Object;
use crate::change::{Description, Kind, Link};
use crate::dialogue::Goal;
use crate::disk::SELINUX_LABEL;
use crate::error::is_drift;
use crate::resync::hold_after_span;

const CAPABILITIES: &[u8] = b"security.capability";

#[derive(Default)]
pub(super) struct Comparison {
    pub(super) differences: Vec<Difference>,
    /// The catalog itself is not the primary's, which only a copy of the whole tree repairs.
    pub(super) has_misfit: bool,
}

impl Comparison {
    fn add(&mut self, tree: &ReplicaTree, id: ObjectId, kind: Finding, detail: String) {
        self.add_under(tree.catalog.name(id), id, kind, detail);
    }

    fn add_under(&mut self, name: ObjectName, id: ObjectId, kind: Finding, detail: String) {
        self.differences.push(Difference {
            id,
            name: name.to_string(),
            kind,
            detail,
        });
    }

    /// For a name that is missing, wrong or extra. `id` is the object whose resync repairs that.
    fn add_name(&mut self, tree: &ReplicaTree, id: ObjectId, link: &Link, detail: &str) {
        let name = ObjectName::File(tree.catalog.path_of(link));
        self.add_under(name, id, Finding::Existence, detail.into());
    }

    pub(super) fn run(verifier: &FileVerifier, ids: &[ObjectId]) -> Result<Self, Error> {
        let FileVerifier {
            applier, replica, ..
        } = verifier;
        let ids = ids.to_vec();
        let (mut found, log, mut ours) = applier.hold()?.visit(replica, move |replica| {
            replica.tree.workers.drain()?;
            // So that a change which has just been made is not taken for rot.
            replica.look_for_strays(Effort::Paced)?;
            let _names = replica.tree.shared.names_lock.lock();
            let mut found = Self::default();
            let look = |&id| Some((id, found.look(&replica.tree, id)?));
            let ours: HashMap<_, _> = ids.iter().filter_map(look).collect();
            Ok((found, replica.touch_logs.begin(&ids), ours))
        })?;
        let mut channel = applier.compare()?;
        let is_snapshot = !applier.capture().journals_changes();
        for goal in [Goal::Audit, Goal::CloseAudit] {
            if ours.is_empty() {
                break;
            }
            let (mut theirs, end) = ask(&mut channel, goal, &ours)?;
            let hold = hold_after_span(applier, end)?;
            if log.lock().is_empty() {
                return Err(Error::Busy("apply was interrupted".into()));
            }
            let log = Arc::clone(&log);
            (found, ours) = hold.visit(replica, move |FileReplica { tree, .. }| {
                let log = log.lock();
                // Those that stay need a closer look.
                ours.retain(|&id, ours| {
                    let is_active = tree.carries(id) && !tree.states.diverts(id);
                    let (true, Some(touches)) = (is_active, log.get(&id)) else {
                        return false;
                    };
                    match theirs.remove(&id) {
                        Some(Err(reason)) => found.add(tree, id, Finding::Content, reason),
                        // It has changed since the snapshot, and the next one copies it.
                        None if is_snapshot => {}
                        Some(Ok(theirs)) if is_snapshot && !theirs.is_steady => {}
                        Some(Ok(theirs))
                            if goal == Goal::Audit
                                && touches.is_changed
                                && theirs.differing.first_outside(&touches.bytes).is_some() =>
                        {
                            return true;
                        }
                        Some(Ok(theirs)) => found.judge(tree, id, ours, &theirs, touches),
                        None => found.misfit(tree, id, "the primary does not have it"),
                    }
                    false
                });
                Ok((found, ours))
            })?;
        }
        Ok(found)
    }

    fn misfit(&mut self, tree: &ReplicaTree, id: ObjectId, detail: &str) {
        self.has_misfit = true;
        self.add(tree, id, Finding::Existence, detail.into());
    }

    /// Checks the disk against the catalog. `None` if the primary need not be asked.
    fn look(&mut self, tree: &ReplicaTree, id: ObjectId) -> Option<Ours> {
        let object = tree.catalog.get(id)?;
        if tree.states.diverts(id) {
            return None;
        }
        self.look_on_disk(tree, id, object).unwrap_or_else(|error| {
            self.add(tree, id, Finding::Content, unreadable(&error));
            None
        })
    }

    fn look_on_disk(
        &mut self,
        tree: &ReplicaTree,
        id: ObjectId,
        object: &Object,
    ) -> io::Result<Option<Ours>> {
        let before = self.differences.len();
        let mut opened = None;
        for link in &object.links {
            let directory = tree.handle(link.parent);
            let detail = match directory.and_then(|it| Ok((it.stat_child(&link.name)?, it))) {
                Ok((stat, directory)) if tree.catalog.has_inode(id, stat.key) => {
                    opened = opened.or_else(|| directory.open_seen(&link.name, &stat));
                    continue;
                }
                Ok(_) if object.links.len() > 1 => "it is no longer a hard link to the same file",
                Ok(_) => "it has been replaced on the backup",
                Err(error) if is_drift(&error) => "it is missing on the backup",
                Err(error) => return Err(error),
            };
            self.add_name(tree, id, link, detail);
        }
        if self.differences.len() > before {
            return Ok(None);
        }
        let handles = &tree.handles;
        let (handle, stat) = match opened {
            Some(opened) => opened,
            None => handles.follow_once(handles.route(&tree.catalog, id)?)?,
        };
        if object.is_directory() {
            for link in handle.links(id)? {
                if tree.is_extraneous(handle.stat_child(&link.name)?.key, &link) {
                    self.add_name(tree, id, &link, "it did not come from the primary");
                }
            }
        } else if stat.links as usize > object.links.len() {
            let detail = "it has an extra hard link on the backup";
            self.add(tree, id, Finding::Existence, detail.into());
            return Ok(None);
        }
        if !object.membership.is_carried {
            return Ok(None);
        }
        Ok(Some(Ours {
            version: object.version,
            description: handle.describe(&stat)?,
            has_extraneous: self.differences.len() > before,
            handle,
            stat,
        }))
    }

    /// Reports the first way in which the two differ that the journal does not explain.
    fn judge(
        &mut self,
        tree: &mut ReplicaTree,
        id: ObjectId,
        ours: &Ours,
        theirs: &Theirs,
        touches: &Touches,
    ) {
        let before = self.differences.len();
        let size = ours.stat.size;
        let is_unknown = |&child: &ObjectId| tree.catalog.get(child).is_none();
        if ours.description.target != theirs.description.target {
            self.add(tree, id, Finding::Content, "its target differs".into());
        } else if ours.stat.kind == Kind::File && !touches.explains_sizes(size, theirs.size) {
            let theirs = theirs.size;
            let detail = format!("it has {theirs} bytes on the primary, and {size} on the backup");
            self.add(tree, id, Finding::Content, detail);
        } else if let Some(offset) = theirs.differing.first_outside(&touches.bytes) {
            // With no sign of a change on either node, nobody can tell which copy has rotted.
            let has_reason = tree.suspects.contains(&id)
                || tree.states.is_flagged(id)
                || tree.was_changed_by_others(id)
                || (!touches.is_changed
                    && (!theirs.is_steady || ours.stat.mtime != theirs.description.mtime));
            if has_reason {
                tree.suspects.insert(id);
            } else {
                tree.disputed.insert(id);
            }
            let detail = format!("its bytes differ, at or after offset {offset}");
            self.add(tree, id, Finding::Content, detail);
        } else if let Some(which) = differing_attribute(ours, &theirs.description, touches) {
            let detail = format!("its {which} differs");
            self.add(tree, id, Finding::Attributes, detail);
        } else if !touches.is_changed && theirs.children.iter().any(is_unknown) {
            let detail = "it holds objects that the backup has not heard of";
            self.misfit(tree, id, detail);
        }
        if self.differences.len() > before || ours.has_extraneous {
            return;
        }
        tree.clear_suspicion(id);
        if tree.looks_changed(id, &ours.stat) {
            // The next checkpoint notes its ctime, which has proved harmless.
            tree.catalog.unsaved().insert(id);
        }
    }
}

fn differing_attribute(
    ours: &Ours,
    theirs: &Description,
    touches: &Touches,
) -> Option<&'static str> {
    let has_own_mtime = !touches.is_changed && !ours.has_extraneous;
    let ours = &ours.description;
    let xattrs = |description: &Description| {
        let mut xattrs = description.xattrs.clone();
        xattrs.retain(|(name, _)| crate::disk::is_portable_xattr(name));
        // A write drops capabilities, and no entry says so.
        xattrs.retain(|(name, _)| {
            **name != SELINUX_LABEL && !(touches.is_changed && **name == CAPABILITIES)
        });
        xattrs.sort();
        xattrs
    };
    let is_still = !touches.has_new_attributes;
    if (ours.kind, ours.device) != (theirs.kind, theirs.device) {
        Some("type")
    } else if is_still && ours.owner != theirs.owner {
        Some("owner")
    } else if is_still && ours.mode != theirs.mode {
        Some("mode")
    } else if is_still && xattrs(ours) != xattrs(theirs) {
        Some("set of extended attributes")
    } else if has_own_mtime && ours.mtime != theirs.mtime {
        Some("modification time")
    } else {
        None
    }
}
