//! Compares some objects with the primary's, while both nodes go on changing them.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use twinlog_journal::ObjectId;
use twinlog_replicator::{Difference, DifferenceKind as Finding, Error, ObjectName};

use super::FileVerifier;
use super::ask::{Ours, Theirs, ask};
use crate::apply::Mirror;
use crate::apply::touches::Touches;
use crate::apply::tree::Tree;
use crate::bypass::Effort;
use crate::change::{Description, Kind, Link};
use crate::dialogue::Goal;
use crate::disk::{Handle, SELINUX_LABEL};
use crate::resync::hold_after_span;

const CAPABILITIES: &[u8] = b"security.capability";

#[derive(Default)]
pub(super) struct Comparison {
    pub(super) differences: Vec<Difference>,
    /// The catalog itself is not the primary's, which only a copy of the whole tree mends.
    pub(super) has_misfit: bool,
}

impl Comparison {
    fn add(&mut self, tree: &Tree, id: ObjectId, kind: Finding, detail: String) {
        self.differences.push(Difference {
            id,
            name: tree.catalog.name(id).to_string(),
            kind,
            detail,
        });
    }

    pub(super) fn run(verifier: &FileVerifier, ids: &[ObjectId]) -> Result<Self, Error> {
        let FileVerifier {
            applier, mirror, ..
        } = verifier;
        let ids = ids.to_vec();
        let (mut found, watch, mut ours) = applier.hold()?.visit(mirror, move |mirror| {
            mirror.tree.workers.drain()?;
            // So that a change which has just been made is not taken for rot.
            mirror.look_for_strays(Effort::Paced)?;
            let _names = mirror.tree.site.turn.lock();
            let mut found = Self::default();
            let looks = ids
                .iter()
                .filter_map(|&id| Some((id, found.look(&mirror.tree, id)?)));
            let ours: HashMap<_, _> = looks.collect();
            Ok((found, mirror.watches.begin(&ids), ours))
        })?;
        let mut channel = applier.compare()?;
        let is_snapshot = !applier.capture().journals_changes();
        for goal in [Goal::Audit, Goal::CloseAudit] {
            if ours.is_empty() {
                break;
            }
            let (mut theirs, end) = ask(&mut channel, goal, &ours)?;
            let hold = hold_after_span(applier, end)?;
            if watch.lock().is_empty() {
                return Err(Error::Busy("apply was interrupted".into()));
            }
            let watch = Arc::clone(&watch);
            (found, ours) = hold.visit(mirror, move |Mirror { tree, .. }| {
                let watch = watch.lock();
                // Those that stay need a closer look.
                ours.retain(|&id, ours| {
                    let is_active = tree.carries(id) && !tree.states.diverts(id);
                    let Some(touches) = watch.get(&id).filter(|_| is_active) else {
                        return false;
                    };
                    match theirs.remove(&id) {
                        Some(Err(reason)) => found.add(tree, id, Finding::Content, reason),
                        // It has changed since the snapshot, and the next one copies it.
                        None
                        | Some(Ok(Theirs {
                            is_steady: false, ..
                        })) if is_snapshot => {}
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

    fn misfit(&mut self, tree: &Tree, id: ObjectId, detail: &str) {
        self.has_misfit = true;
        self.add(tree, id, Finding::Existence, detail.into());
    }

    /// Checks the disk against the catalog. `None` if the primary need not be asked.
    fn look(&mut self, tree: &Tree, id: ObjectId) -> Option<Ours> {
        let object = tree.catalog.get(id).filter(|_| !tree.states.diverts(id))?;
        let mut look = || {
            let before = self.differences.len();
            let mut opened = None;
            for link in &object.links {
                let directory = tree.handle(link.parent);
                let detail = match directory
                    .and_then(|directory| Ok((directory.stat_child(&link.name)?, directory)))
                {
                    Ok((stat, directory))
                        if object.inode.is_some_and(|inode| inode.key == stat.key) =>
                    {
                        opened = opened.or_else(|| directory.open_seen(&link.name, &stat));
                        continue;
                    }
                    Ok(_) if object.links.len() > 1 => {
                        "it is no longer a hard link to the same file"
                    }
                    Ok(_) => "it has been replaced on the backup",
                    Err(error) if crate::error::is_drift(&error) => "it is missing on the backup",
                    Err(error) => return Err(error),
                };
                let name = ObjectName::File(tree.catalog.path_of(link)).to_string();
                self.differences.push(Difference {
                    id,
                    name,
                    kind: Finding::Existence,
                    detail: detail.into(),
                });
            }
            if self.differences.len() > before {
                return Ok(None);
            }
            let (handle, stat) = match opened {
                Some(opened) => opened,
                None => tree
                    .handles
                    .follow_once(tree.handles.route(&tree.catalog, id)?)?,
            };
            if object.is_directory() {
                self.look_for_strangers(tree, id, &handle)?;
            } else if stat.links as usize > object.links.len() {
                self.add(
                    tree,
                    id,
                    Finding::Existence,
                    "it has an extra hard link on the backup".into(),
                );
            }
            let has_strangers = self.differences.len() > before;
            let is_compared =
                object.membership.is_carried && (object.is_directory() || !has_strangers);
            let description = is_compared.then(|| handle.describe(&stat)).transpose()?;
            Ok(description.map(|description| Ours {
                version: object.version,
                handle,
                stat,
                description,
                has_strangers,
            }))
        };
        look().unwrap_or_else(|error: io::Error| {
            self.add(
                tree,
                id,
                Finding::Content,
                format!("it cannot be read on the backup ({error})"),
            );
            None
        })
    }

    fn look_for_strangers(
        &mut self,
        tree: &Tree,
        id: ObjectId,
        directory: &Handle,
    ) -> io::Result<()> {
        for link in directory
            .names()?
            .into_iter()
            .map(|name| Link { parent: id, name })
        {
            if tree.is_stranger(directory.stat_child(&link.name)?.key, &link) {
                let name = ObjectName::File(tree.catalog.path_of(&link)).to_string();
                self.differences.push(Difference {
                    id,
                    name,
                    kind: Finding::Existence,
                    detail: "it did not come from the primary".into(),
                });
            }
        }
        Ok(())
    }

    fn judge(
        &mut self,
        tree: &mut Tree,
        id: ObjectId,
        ours: &Ours,
        theirs: &Theirs,
        touches: &Touches,
    ) {
        let before = self.differences.len();
        let size = ours.stat.size;
        if ours.description.target != theirs.description.target {
            self.add(tree, id, Finding::Content, "its target differs".into());
        } else if ours.stat.kind == Kind::File && !touches.explains_sizes(size, theirs.size) {
            self.add(
                tree,
                id,
                Finding::Content,
                format!(
                    "it has {} bytes on the primary, and {size} on the backup",
                    theirs.size
                ),
            );
        } else if let Some(offset) = theirs.differing.first_outside(&touches.bytes) {
            let has_reason = tree.suspects.contains(&id)
                || tree.states.is_flagged(id)
                || (!tree.catalog.is_unsaved(id)
                    && tree
                        .stat(id)
                        .is_ok_and(|stat| tree.looks_changed(id, &stat)))
                || (!touches.is_changed
                    && (!theirs.is_steady || ours.stat.mtime != theirs.description.mtime));
            if has_reason {
                tree.suspects.insert(id);
            } else {
                tree.disputed.insert(id);
            }
            self.add(
                tree,
                id,
                Finding::Content,
                format!("its bytes differ, at or after offset {offset}"),
            );
        } else if let Some(which) = differing_attribute(ours, &theirs.description, touches) {
            self.add(
                tree,
                id,
                Finding::Attributes,
                format!("its {which} differs"),
            );
        } else if !touches.is_changed
            && theirs
                .children
                .iter()
                .any(|&child| tree.catalog.get(child).is_none())
        {
            self.misfit(
                tree,
                id,
                "it holds objects that the backup has not heard of",
            );
        }
        if self.differences.len() > before || ours.has_strangers {
            return;
        }
        tree.acquit(id);
        if tree.looks_changed(id, &ours.stat) {
            // The next checkpoint notes its ctime, which has proved harmless.
            tree.catalog.unsaved().insert(id);
        }
    }
}

fn differing_attribute(
    Ours {
        description: ours,
        has_strangers,
        ..
    }: &Ours,
    theirs: &Description,
    touches: &Touches,
) -> Option<&'static str> {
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
    let each = [
        (
            "type",
            (ours.kind, ours.device) != (theirs.kind, theirs.device),
        ),
        ("owner", is_still && ours.owner != theirs.owner),
        ("mode", is_still && ours.mode != theirs.mode),
        (
            "set of extended attributes",
            is_still && xattrs(ours) != xattrs(theirs),
        ),
        (
            "modification time",
            !touches.is_changed && !has_strangers && ours.mtime != theirs.mtime,
        ),
    ];
    each.into_iter()
        .find_map(|(which, differs)| differs.then_some(which))
}
