//! What capture knows of the tree. It touches no file of the tree.
//!
//! A survey lists directories by id from a queue, while the application runs. It cannot miss an
//! object that moves meanwhile, because every move observes its object too.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use twinlog_journal::{Appender, Body, Change, Mark, ObjectId, Sequence, StoreKind, Timestamp};

use super::guard::Occupancy;
use crate::catalog::{Catalog, Object};
use crate::change::{FileChange, Link, ROOT};
use crate::disk::{InodeKey, Stat};

const NANOS_PER_SECOND: i64 = 1_000_000_000;
/// File times come from a coarse clock, so a change can be stamped this much too early.
pub(super) const CLOCK_TICK_NANOS: i64 = 20_000_000;

/// Stored with the catalog.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Header {
    last_id: u64,
    /// Every change before this time is reflected in the versions.
    trusted_until: Timestamp,
}

struct Survey {
    /// Its gap mark, which is the new version of whatever it finds changed.
    gap: Sequence,
    began: Timestamp,
    seen: HashSet<ObjectId>,
    unlisted: VecDeque<ObjectId>,
    changed: Vec<ObjectId>,
}

pub(super) struct State {
    pub(super) catalog: Catalog,
    by_inode: HashMap<InodeKey, ObjectId>,
    header: Header,
    survey: Option<Survey>,
    /// The last survey ran while someone could write beneath the mount.
    bypassed: bool,
    /// The numbers of inodes that were mapped beneath the mount. Their ctime proves nothing.
    doubted: HashSet<u64>,
    appender: Arc<Appender>,
    occupancy: Occupancy,
}

impl State {
    pub(super) fn new(
        mut catalog: Catalog,
        header: Header,
        root: &Stat,
        appender: Arc<Appender>,
        occupancy: Occupancy,
    ) -> Self {
        let known = catalog.get(ROOT).and_then(|known| known.inode);
        if known.is_none_or(|inode| inode.key != root.key) {
            catalog.insert(ROOT, Object::found(root, appender.written().next()));
        }
        let mut state = Self {
            by_inode: catalog.by_inode(),
            header: Header {
                last_id: header.last_id.max(ROOT.0),
                ..header
            },
            survey: None,
            bypassed: false,
            doubted: HashSet::new(),
            catalog,
            appender,
            occupancy,
        };
        state.begin_survey();
        state
    }

    pub(super) fn is_surveying(&self) -> bool {
        self.survey.is_some()
    }

    /// Whether every change is in the journal, or reflected in a version behind a gap mark.
    pub(super) fn is_protected(&self) -> bool {
        !self.is_surveying() && !self.bypassed
    }

    pub(super) fn doubt(&mut self, inodes: Vec<u64>) {
        self.doubted.extend(inodes);
    }

    /// To be called whenever the journal may lack a change. It supersedes a survey under way.
    pub(super) fn begin_survey(&mut self) {
        let changed = self.survey.take().map(|survey| survey.changed);
        self.survey = Some(Survey {
            gap: self
                .appender
                .append(Body::Mark(Mark::Gap(StoreKind::Files))),
            began: Timestamp::now(),
            seen: HashSet::new(),
            unlisted: VecDeque::from([ROOT]),
            changed: changed.unwrap_or_default(),
        });
    }

    /// The directory that the survey is to list next. It stays queued until it is `listed`.
    pub(super) fn unlisted(&self) -> Option<(ObjectId, Sequence)> {
        let survey = self.survey.as_ref()?;
        Some((*survey.unlisted.front()?, survey.gap))
    }

    pub(super) fn listed(&mut self, gap: Sequence) {
        if let Some(survey) = self.survey.as_mut().filter(|survey| survey.gap == gap) {
            survey.unlisted.pop_front();
        }
    }

    /// Forgets all that the survey did not find. Returns the objects that it found changed or
    /// gone, or `None` if there are still directories to list.
    pub(super) fn finish_survey(&mut self, bypassed: bool) -> Option<Vec<ObjectId>> {
        let mut survey = self.survey.take_if(|survey| survey.unlisted.is_empty())?;
        let mut gone = self.ids(|id, _| !survey.seen.contains(&id));
        loop {
            gone.iter().for_each(|&id| self.remove(id));
            survey.changed.append(&mut gone);
            let dangles = |link: &Link| self.catalog.get(link.parent).is_none();
            for id in self.ids(|_, object| object.links.iter().any(dangles)) {
                let mut links = self.catalog.get(id).map_or(Vec::new(), |o| o.links.clone());
                links.retain(|link| self.catalog.get(link.parent).is_some());
                if let Some(object) = self.catalog.get_mut_quietly(id) {
                    object.links = links;
                }
            }
            gone = self.ids(|id, _| self.catalog.is_nameless(id));
            if gone.is_empty() {
                break;
            }
        }
        (self.header.trusted_until, self.bypassed) = (survey.began, bypassed);
        self.doubted.retain(|_| bypassed);
        self.note_occupancy();
        Some(survey.changed)
    }

    fn ids(&self, wanted: impl Fn(ObjectId, &Object) -> bool) -> Vec<ObjectId> {
        let found = self
            .catalog
            .iter()
            .filter(|&(id, object)| wanted(id, object));
        found.map(|(id, _)| id).collect()
    }

    pub(super) fn new_id(&mut self) -> ObjectId {
        self.header.last_id += 1;
        ObjectId(self.header.last_id)
    }

    /// The id of the object that was just found under a name. A surprise begins a survey.
    pub(super) fn observe(&mut self, link: &Link, stat: &Stat) -> ObjectId {
        let same_kind = |id: &ObjectId| self.catalog.get(*id).is_some_and(|o| o.kind == stat.kind);
        let known = self.by_inode.get(&stat.key).copied().filter(same_kind);
        if !self.is_surveying() {
            let named = |id: &ObjectId| {
                self.catalog
                    .get(*id)
                    .is_some_and(|o| o.links.contains(link))
            };
            match known.filter(named) {
                Some(id) => return id,
                None => self.begin_survey(),
            }
        }
        let id = known.unwrap_or_else(|| {
            let id = self.new_id();
            let version = self
                .survey
                .as_ref()
                .map_or(Sequence::NONE, |survey| survey.gap);
            self.catalog.insert(id, Object::found(stat, version));
            self.by_inode.insert(stat.key, id);
            id
        });
        self.sight(id, stat);
        if let Some(object) = self.catalog.get_mut_quietly(id)
            && !object.links.contains(link)
        {
            if object.is_directory() {
                object.links.clear();
            }
            object.links.push(link.clone());
        }
        id
    }

    /// At a survey's first sight of an object, its stored names are dropped and its ctime judged.
    pub(super) fn sight(&mut self, id: ObjectId, stat: &Stat) {
        let Some((survey, object)) = self.survey.as_mut().zip(self.catalog.get_mut_quietly(id))
        else {
            return;
        };
        if !survey.seen.insert(id) {
            return;
        }
        object.links.clear();
        if object.is_directory() && id != ROOT {
            survey.unlisted.push_back(id);
        }
        let whole_seconds = stat.ctime.0 % NANOS_PER_SECOND == 0;
        let tick = if whole_seconds {
            NANOS_PER_SECOND
        } else {
            CLOCK_TICK_NANOS
        };
        let recent = stat.ctime.0.saturating_add(tick) >= self.header.trusted_until.0;
        if recent || self.doubted.contains(&stat.key.number) || object.inode != Some(stat.into()) {
            (object.mtime, object.inode) = (stat.mtime, Some(stat.into()));
            object.version = object.version.max(survey.gap);
            survey.changed.push(id);
            self.catalog.unsaved().insert(id);
        }
    }

    /// Journals a change that has taken effect. `after` is how it left each object that it touched.
    pub(super) fn commit(
        &mut self,
        object: ObjectId,
        change: &FileChange<'_>,
        payload: &[u8],
        after: &[(ObjectId, Stat)],
    ) {
        let sequence = self.appender.append(Body::Change(Change {
            store: StoreKind::Files,
            scope: change.scope(),
            cycle: None,
            object,
            payload,
        }));
        self.catalog.record(sequence, object, change);
        for (id, stat) in after {
            let Some(known) = self.catalog.get_mut(*id) else {
                continue;
            };
            if known.inode.replace(stat.into()).is_none() {
                self.by_inode.insert(stat.key, *id);
                self.occupancy.set(true);
                if let Some(survey) = &mut self.survey {
                    survey.seen.insert(*id);
                }
            }
        }
    }

    /// To be called before a name is removed, so that a crash never finds the tree empty
    /// while it is recorded as occupied.
    pub(super) fn before_unlink(&mut self) {
        if self.catalog.len() <= 2 || self.is_surveying() {
            self.occupancy.set(false);
        }
    }

    pub(super) fn note_occupancy(&mut self) {
        self.occupancy.set(self.catalog.len() > 1);
    }

    /// Whether the object has no name left. It is then forgotten, unless a survey may yet find
    /// another of its hard links.
    pub(super) fn after_unlink(&mut self, id: ObjectId, stat: &Stat) -> bool {
        let nameless = self.catalog.is_nameless(id);
        if nameless && (stat.links == 0 || !self.is_surveying()) {
            self.remove(id);
        }
        if !self.is_surveying() {
            self.note_occupancy();
        }
        nameless
    }

    fn remove(&mut self, id: ObjectId) {
        let inode = self.catalog.remove(id).and_then(|object| object.inode);
        if let Some(inode) = inode.filter(|inode| self.by_inode.get(&inode.key) == Some(&id)) {
            self.by_inode.remove(&inode.key);
        }
    }

    /// The header for a checkpoint that begins now.
    pub(super) fn header(&mut self) -> Header {
        if self.is_protected() {
            self.header.trusted_until = Timestamp::now();
        }
        self.header
    }
}
