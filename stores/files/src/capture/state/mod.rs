//! What capture knows of the tree. It touches no file of the tree.
//!
//! The tree is *protected* while every change is either in the journal or reflected in a version behind a gap
//! mark. Any sign of an unseen change ends that, until a rescan which began later has finished.
//!
//! A rescan lists directories by id from a queue, while the application runs. It cannot miss an
//! object that moves meanwhile, because every move observes its object too.

mod clean_stop;
mod groups;
mod header;
mod occupancy;
mod unexplained;

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use twinlog_journal::{Appender, Body, Change, Mark, ObjectId, Sequence, Timestamp};
use twinlog_replicator::state_file::encode;
use twinlog_replicator::{
    CaptureContext, CaptureMode, GroupIndex, Journaling, ObjectName, Problems, Rules,
};

pub(crate) use self::clean_stop::CLEAN_STOP;
pub(super) use self::clean_stop::CleanStop;
pub(super) use self::header::CLOCK_TICK_NANOS;
pub(crate) use self::header::CaptureHeader;
pub(crate) use self::occupancy::OCCUPIED;
pub(super) use self::occupancy::Occupancy;
use self::unexplained::Findings;
use super::handoff::{LogRecord, NodeIdLog};
use crate::bypass::TreeInodes;
use crate::catalog::membership::Membership;
use crate::catalog::{Catalog, DenseMap, Object};
use crate::change::{FileChange, Kind, Link, ROOT, STORE};
use crate::disk::{InodeKey, Stat, is_root_user};

/// The groups that share the tree.
pub(crate) struct Journals {
    /// In the order of `rules`.
    pub(super) contexts: Vec<CaptureContext>,
    pub(crate) rules: Rules,
    pub(crate) mode: CaptureMode,
}

impl Journals {
    pub(crate) fn of(&self, group: GroupIndex) -> &Appender {
        &self.contexts[group.get()].appender
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Appender> {
        self.contexts.iter().map(|context| &*context.appender)
    }

    /// Where problems of the whole tree are reported.
    pub(super) fn problems(&self) -> &Problems {
        &self.contexts[self.rules.owner_group().get()].problems
    }
}

struct Rescan {
    /// Its gap mark in each journal, which is the new version of whatever it finds changed.
    gaps: Vec<Sequence>,
    began: Timestamp,
    seen: HashSet<ObjectId>,
    unlisted: VecDeque<ObjectId>,
    changed: Vec<ObjectId>,
    /// What was doubted when it began.
    doubted: HashSet<u64>,
}

pub(crate) struct State {
    pub(crate) catalog: Catalog,
    by_inode: DenseMap<InodeKey, ObjectId>,
    header: CaptureHeader,
    rescan: Option<Rescan>,
    /// Since the last rescan began, something has gone around the mount, or has been able to.
    bypassed: bool,
    /// The numbers of inodes that it may have changed. Their ctime proves nothing.
    doubted: HashSet<u64>,
    /// Something may have gone around the mount with no event, and only a ctime would show that.
    pub(super) may_have_missed: bool,
    pub(crate) findings: Findings,
    pub(super) journals: Arc<Journals>,
    occupancy: Occupancy,
    id_log: Option<Arc<NodeIdLog>>,
    /// Ids that the last daemon gave out, and did not get to store.
    inherited: HashMap<InodeKey, ObjectId>,
    /// There may be new journaling errors.
    pub(super) needs_review: bool,
    /// When a clean stop began, from then until the next daemon has started.
    down_since: Option<Timestamp>,
    /// The last checkpoint has begun, so no command may change what is journaled.
    pub(super) is_closed: bool,
}

impl State {
    pub(super) fn new(
        mut catalog: Catalog,
        mut header: CaptureHeader,
        root: &Stat,
        journals: Arc<Journals>,
        occupancy: Occupancy,
        id_log: Option<Arc<NodeIdLog>>,
    ) -> Self {
        let rules = &journals.rules;
        header.renumber_groups(&mut catalog, rules);
        if !catalog.has_inode(ROOT, root.key) {
            let mut object = Object::found(root, Sequence::NONE);
            object.membership.journaling = match catalog.get(ROOT) {
                Some(known) => known.membership.journaling,
                None => rules.for_new(&catalog.name(ROOT), rules.default_journal()),
            };
            catalog.insert(ROOT, object);
        }
        header.last_id = header.last_id.max(ROOT.0);
        Self {
            by_inode: catalog.by_inode(),
            rescan: None,
            bypassed: false,
            doubted: HashSet::new(),
            may_have_missed: false,
            findings: Findings::new(&catalog, &journals),
            needs_review: true,
            down_since: None,
            is_closed: false,
            inherited: HashMap::new(),
            id_log,
            header,
            catalog,
            journals,
            occupancy,
        }
    }

    /// Has the rescan give each object the id that the kernel knows it by.
    pub(super) fn inherit(&mut self, records: &[LogRecord]) {
        for record in records {
            if let LogRecord::Given(id, key) = *record {
                self.header.last_id = self.header.last_id.max(id.0);
                self.inherited.extend(key.map(|key| (key, id)));
            }
        }
        // A file system that reuses inode numbers can do so within one tick of its clock.
        let outdated = |(key, id): (&InodeKey, &ObjectId)| self.id_of(*key).filter(|it| it != id);
        let outdated: Vec<_> = self.inherited.iter().filter_map(outdated).collect();
        for stored in outdated {
            self.remove(stored);
        }
    }

    pub(crate) fn is_rescanning(&self) -> bool {
        self.rescan.is_some()
    }

    /// Whether every change is in the journal, or reflected in a version behind a gap mark.
    pub(super) fn is_protected(&self) -> bool {
        !self.is_rescanning() && !self.bypassed && self.journals.mode.journals_changes()
    }

    /// Whether an object that looks like this has been at `version` ever since it got that.
    pub(crate) fn is_steady(&self, id: ObjectId, stat: &Stat, version: Sequence) -> bool {
        let Some(object) = self.catalog.get(id).filter(|it| it.version == version) else {
            return false;
        };
        match self.journals.mode {
            CaptureMode::Journal => self.is_protected(),
            CaptureMode::Snapshot { .. } => {
                object.inode == Some(stat.into()) && !self.is_doubted(stat)
            }
        }
    }

    fn is_doubted(&self, stat: &Stat) -> bool {
        let number = &stat.key.number;
        self.header.doubts(stat.ctime)
            || self.doubted.contains(number)
            || (self.rescan.iter()).any(|rescan| rescan.doubted.contains(number))
    }

    /// Has the next rescan count these as changed, whatever their ctimes say.
    pub(super) fn doubt(&mut self, inodes: impl IntoIterator<Item = InodeKey>) {
        self.doubted
            .extend(inodes.into_iter().map(|key| key.number));
    }

    /// The tree is not protected until a rescan that begins later has ended.
    pub(super) fn distrust(&mut self) {
        self.bypassed = true;
    }

    /// Doubts what the daemon has changed since `time`, which may have hidden an unseen change.
    pub(super) fn doubt_changed_since(&mut self, time: Timestamp) {
        let inodes = self.catalog.iter().filter_map(|(_, object)| object.inode);
        for inode in inodes.filter(|inode| inode.ctime >= time) {
            self.doubted.insert(inode.key.number);
            self.bypassed = true;
        }
    }

    pub(super) fn id_of(&self, key: InodeKey) -> Option<ObjectId> {
        self.by_inode.get(&key).copied()
    }

    /// Whether an object's ctime is not the one that the daemon's last change gave it.
    pub(super) fn looks_changed(&self, id: ObjectId, stat: &Stat) -> bool {
        // A daemon that is not root changes the mode of such an object in order to read it.
        let needed = match stat.kind {
            Kind::Directory => 0o500,
            _ => 0o400,
        };
        let is_lent = stat.mode & needed != needed && !is_root_user();
        let known = self.catalog.get(id);
        !is_lent && known.is_some_and(|object| object.inode != Some(stat.into()))
    }

    /// To be called whenever the journal may lack a change. It supersedes a rescan under way.
    pub(crate) fn begin_rescan(&mut self) {
        match self.journals.mode {
            CaptureMode::Journal => self.begin_rescan_at(match self.down_since {
                Some(since) => Mark::Downtime {
                    store: STORE,
                    since,
                },
                None => Mark::Gap(STORE),
            }),
            // Each copy begins its own.
            CaptureMode::Snapshot { .. } => {}
        }
    }

    pub(super) fn begin_rescan_at(&mut self, mark: Mark) {
        let append = |context: &CaptureContext| context.order.append_removal(Body::Mark(mark));
        let mut rescan = Rescan {
            gaps: self.journals.contexts.iter().map(append).collect(),
            began: Timestamp::now(),
            seen: HashSet::new(),
            unlisted: VecDeque::from([ROOT]),
            changed: Vec::new(),
            doubted: std::mem::take(&mut self.doubted),
        };
        if let Some(superseded) = self.rescan.take() {
            rescan.changed = superseded.changed;
            rescan.doubted.extend(superseded.doubted);
        }
        self.bypassed = false;
        self.rescan = Some(rescan);
    }

    /// For a sign of a change that went unseen. A rescan that is under way will find that by itself.
    pub(super) fn ensure_rescan(&mut self) {
        if !self.is_rescanning() {
            self.begin_rescan();
        }
    }

    /// The directory that the rescan is to list next. It stays queued until it is `listed`.
    pub(super) fn unlisted(&self) -> Option<(ObjectId, Sequence)> {
        let rescan = self.rescan.as_ref()?;
        Some((*rescan.unlisted.front()?, rescan.gaps[0]))
    }

    pub(super) fn listed(&mut self, gap: Sequence) {
        if let Some(rescan) = self.rescan.as_mut().filter(|rescan| rescan.gaps[0] == gap) {
            rescan.unlisted.pop_front();
        }
    }

    /// Forgets all that the rescan did not find. Returns the objects that it found changed or
    /// gone, or `None` if there are still directories to list.
    pub(super) fn finish_rescan(&mut self) -> Option<Vec<ObjectId>> {
        let mut rescan = self.rescan.take_if(|rescan| rescan.unlisted.is_empty())?;
        let mut gone = self.catalog.ids_where(|id, _| !rescan.seen.contains(&id));
        // Removing a directory can leave what it held with no name, and so on down.
        loop {
            gone.iter().for_each(|&id| self.remove(id));
            rescan.changed.append(&mut gone);
            let dangles = |link: &Link| self.catalog.get(link.parent).is_none();
            let is_orphaned = |_, object: &Object| object.links.iter().any(dangles);
            for id in self.catalog.ids_where(is_orphaned) {
                self.catalog.drop_dangling_links(id);
            }
            gone = self.catalog.ids_where(|id, _| self.catalog.is_nameless(id));
            if gone.is_empty() {
                break;
            }
        }
        self.findings.note(&rescan.gaps, &rescan.changed);
        self.header.trusted_until = rescan.began;
        self.inherited = HashMap::new();
        self.regroup_all();
        Some(rescan.changed)
    }

    /// Enters a new object. If it is carried, the caller gives it its version.
    pub(super) fn enter(&mut self, id: ObjectId, link: &Link, stat: &Stat) -> Option<GroupIndex> {
        let rules = &self.journals.rules;
        let mut path = PathBuf::new();
        if rules.reads_names() {
            path = self.catalog.path_of(link);
        }
        let name = ObjectName::File(path);
        let journaling = rules.for_new(&name, self.catalog.membership(link.parent).journaling);
        let carrier = rules.carrier(journaling, &name);
        self.needs_review |= journaling == Journaling::Never && rules.has_entry_groups();
        let mut object = Object::found(stat, Sequence::NONE);
        object.membership = Membership::on_primary(journaling, carrier);
        object.links.push(link.clone());
        self.catalog.insert(id, object);
        self.by_inode.insert(stat.key, id);
        self.log(LogRecord::Given(id, Some(stat.key)));
        self.occupancy.set(true);
        carrier
    }

    /// As `enter`, for an object that the application has just made. A rescan need not find it.
    pub(super) fn enter_new(
        &mut self,
        id: ObjectId,
        link: &Link,
        stat: &Stat,
    ) -> Option<GroupIndex> {
        if let Some(rescan) = &mut self.rescan {
            rescan.seen.insert(id);
        }
        self.enter(id, link, stat)
    }

    pub(super) fn log(&self, record: LogRecord) {
        if let Some(id_log) = &self.id_log {
            id_log.add(record);
        }
    }

    pub(super) fn new_id(&mut self) -> ObjectId {
        self.header.last_id += 1;
        ObjectId(self.header.last_id)
    }

    /// The id of the object that was just found under a name. A surprise begins a rescan.
    pub(super) fn observe(&mut self, link: &Link, stat: &Stat) -> ObjectId {
        let known = self.id_of(stat.key);
        let known = known.filter(|&id| self.catalog.kind(id) == Some(stat.kind));
        if !self.is_rescanning() {
            match known {
                Some(id) if self.catalog.links(id).contains(link) => return id,
                _ => self.begin_rescan(),
            }
        }
        let id = known.unwrap_or_else(|| {
            let inherited = self.inherited.remove(&stat.key);
            let id = inherited.unwrap_or_else(|| self.new_id());
            self.enter(id, link, stat);
            // So that it counts as changed.
            self.catalog.set_inode(id, None);
            id
        });
        // A demotion takes the stored names as they are. A new name does not always move the ctime.
        if self.catalog.links(id) != std::slice::from_ref(link) {
            self.catalog.unsaved().insert(id);
        }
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

    /// At a rescan's first sight of an object, its stored names are dropped and its ctime judged.
    pub(super) fn sight(&mut self, id: ObjectId, stat: &Stat) {
        let is_doubted = self.is_doubted(stat);
        let Some((rescan, object)) = self.rescan.as_mut().zip(self.catalog.get_mut_quietly(id))
        else {
            return;
        };
        if !rescan.seen.insert(id) {
            return;
        }
        object.links.clear();
        if object.is_directory() && id != ROOT {
            rescan.unlisted.push_back(id);
        }
        if is_doubted || object.inode != Some(stat.into()) {
            object.mtime = stat.mtime;
            object.inode = Some(stat.into());
            if let Some(group) = object.membership.carrier() {
                object.version = object.version.max(rescan.gaps[group.get()]);
            }
            rescan.changed.push(id);
            self.catalog.unsaved().insert(id);
        }
    }

    /// Puts a change that has taken effect into one group's journal.
    pub(super) fn journal(&mut self, group: GroupIndex, object: ObjectId, change: &FileChange<'_>) {
        self.journal_encoded(group, object, change, &encode(change));
    }

    pub(super) fn journal_encoded(
        &mut self,
        group: GroupIndex,
        object: ObjectId,
        change: &FileChange<'_>,
        payload: &[u8],
    ) {
        let body = Body::Change(Change {
            store: STORE,
            scope: change.scope(),
            cycle: None,
            object,
            payload,
        });
        let sequence = if change.takes_a_name() {
            self.journals.contexts[group.get()]
                .order
                .append_removal(body)
        } else {
            self.journals.of(group).append(body)
        };
        let carries = |membership: Membership| membership.carrier() == Some(group);
        (self.catalog).advance_versions(sequence, object, change, carries);
    }

    /// `after` is how a change has left each object that it touched.
    pub(super) fn note_inodes(&mut self, after: &[(ObjectId, Stat)]) {
        for (id, stat) in after {
            let Some(object) = self.catalog.get_mut(*id) else {
                continue;
            };
            object.inode = Some(stat.into());
            if !object.membership.is_carried {
                // No entry keeps it current.
                object.mtime = stat.mtime;
            }
        }
    }

    /// To be called before a name is removed, so that a crash never finds the tree empty
    /// while it is recorded as occupied.
    pub(super) fn before_unlink(&mut self) {
        if self.catalog.len() <= 2 || self.is_rescanning() {
            self.occupancy.set(false);
        }
    }

    pub(super) fn note_occupancy(&mut self) {
        self.occupancy.set(self.catalog.len() > 1);
    }

    /// Whether the object has no name left. It is then forgotten, unless a rescan may yet find
    /// another of its hard links.
    pub(super) fn after_unlink(&mut self, id: ObjectId, stat: &Stat) -> bool {
        let nameless = self.catalog.is_nameless(id);
        if nameless && (stat.links == 0 || !self.is_rescanning()) {
            self.remove(id);
        }
        if !self.is_rescanning() {
            self.note_occupancy();
        }
        nameless
    }

    fn remove(&mut self, id: ObjectId) {
        let inode = self.catalog.remove(id).and_then(|object| object.inode);
        if let Some(inode) = inode.filter(|inode| self.by_inode.get(&inode.key) == Some(&id)) {
            self.by_inode.swap_remove(&inode.key);
        }
    }

    /// The header for a checkpoint that begins now.
    pub(super) fn header(&mut self) -> CaptureHeader {
        if self.is_protected() {
            self.header.trusted_until = Timestamp::now();
        }
        self.header.clone()
    }
}

impl TreeInodes for Mutex<State> {
    fn contains(&self, key: InodeKey) -> bool {
        self.lock().by_inode.contains_key(&key)
    }

    fn with_number(&self, number: u64) -> Vec<InodeKey> {
        let state = self.lock();
        let keys = state.by_inode.keys().filter(|key| key.number == number);
        keys.copied().collect()
    }
}
