//! Changes to which objects exist, and what they are called.
//!
//! Each holds `names` throughout, and has three parts: all that can refuse it, the call on the disk, and its
//! entries. A failure in the last part cannot be undone, so it puts a gap mark in the journal.

use std::io;
use std::sync::Arc;

use rustix::fs::RenameFlags;
use rustix::io::Errno;
use twinlog_journal::{ObjectId, Scope};

use super::handoff::{LogRecord, RequestId};
use super::regroup::{OldCopy, Plan};
use super::tree::{CapturedTree, Node};
use crate::catalog::membership::Groups;
use crate::change::{ContentChange, Kind, Link, NameChange, Place};
use crate::disk::{Handle, NewNode, Stat};

/// A larger file that is renamed into a group's sight is copied instead, since all other changes
/// wait while one is journaled.
const LARGEST_JOURNALED_BYTES: u64 = 64 << 20;

/// A name, with its directory open.
struct OpenLink<'a> {
    link: &'a Link,
    directory: Arc<Handle>,
}

impl OpenLink<'_> {
    /// The place for an entry, and the directory as the change left it.
    fn after(&self) -> io::Result<(Place, (ObjectId, Stat))> {
        let stat = self.directory.stat()?;
        let place = Place {
            link: self.link.clone(),
            parent_mtime: stat.mtime,
        };
        Ok((place, (self.link.parent, stat)))
    }
}

/// An object that is about to lose a name.
struct OpenObject {
    id: ObjectId,
    handle: Arc<Handle>,
    before: Stat,
}

impl CapturedTree {
    fn open_link<'a>(&self, link: &'a Link) -> io::Result<OpenLink<'a>> {
        let directory = self.open_locked(link.parent)?;
        Ok(OpenLink { link, directory })
    }

    fn open_object(&self, at: &OpenLink<'_>) -> io::Result<OpenObject> {
        let Node { id, stat: before } = self.find(&at.directory, at.link)?;
        let handle = self.open_locked(id)?;
        self.check_before_change(id, &handle);
        Ok(OpenObject { id, handle, before })
    }

    /// Carries out a call that takes a name from `victim`, which must outlast a kill right after that.
    fn take_name(
        &self,
        victim: Option<&OpenObject>,
        call: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let is_last = |victim: &&OpenObject| {
            victim.before.links <= 1 || victim.before.kind == Kind::Directory
        };
        let Some((handoff, victim)) = self.handoff.as_ref().zip(victim.filter(is_last)) else {
            return call();
        };
        handoff.hold(victim.id, &victim.handle);
        call().inspect_err(|_| handoff.unlinked.let_go(victim.id))
    }

    pub(super) fn create(&self, link: &Link, node: NewNode<'_>) -> io::Result<Node> {
        let _change = self.begin_change(Scope::Names);
        let _names = self.for_change(self.names.read())?;
        let at = self.open_link(link)?;
        let created = at.directory.create(&link.name, node);
        // The object may exist all the same, if only opening it failed.
        if let Err(error) = &created
            && error.kind() != io::ErrorKind::AlreadyExists
            && at.directory.stat_child(&link.name).is_ok()
        {
            self.state.lock().begin_rescan();
        }
        let handle = created?;
        let stat = self.or_gap(handle.stat())?;
        let description = self.or_gap(handle.describe(&stat))?;
        let (place, parent) = self.or_gap(at.after())?;
        let id = self.state.lock().new_id();
        self.state.lock().enter_new(id, link, &stat);
        let create = NameChange::Create { place, description };
        self.commit_name(id, &create, None, &[(id, stat), parent])?;
        self.handles.keep(id, handle);
        self.remember(id);
        Ok(Node { id, stat })
    }

    /// Nothing is journaled until the file gets a name, if it ever does.
    pub(super) fn create_unnamed(&self, parent: ObjectId, mode: u32) -> io::Result<Node> {
        let _change = self.begin_change(Scope::Names);
        let _names = self.for_change(self.names.read())?;
        let handle = Arc::new(self.open_locked(parent)?.create_unnamed(mode)?);
        let stat = handle.stat()?;
        let id = self.state.lock().new_id();
        self.remember(id);
        self.hold_nameless(id, &handle);
        self.state.lock().log(LogRecord::Given(id, None));
        if let Some(handoff) = &self.handoff {
            handoff.hold(id, &handle);
        }
        Ok(Node { id, stat })
    }

    pub(super) fn link(&self, id: ObjectId, link: &Link) -> io::Result<Node> {
        let _change = self.begin_change(Scope::Names);
        let _names = self.for_change(self.names.write())?;
        let at = self.open_link(link)?;
        let handle = self.open_locked(id)?;
        self.check_before_change(id, &handle);
        self.require_same_group(id, link)?;
        let is_known = self.state.lock().catalog.get(id).is_some();
        let mut plan = Plan::default();
        if is_known {
            plan = self.plan_naming(id, None, link)?;
        } else {
            let key = handle.stat()?.key;
            self.state.lock().log(LogRecord::Given(id, Some(key)));
        }
        at.directory.link(&link.name, &handle)?;
        let stat = self.or_gap(handle.stat())?;
        let (place, parent) = self.or_gap(at.after())?;
        let after = [(id, stat), parent];
        let mut built_at = None;
        if is_known {
            self.state.lock().sight(id, &stat);
            self.expel(&mut plan, OldCopy::Goes);
        } else {
            let carrier = self.state.lock().enter_new(id, link, &stat);
            if let Some(group) = carrier {
                built_at = Some(self.or_gap(self.journal_in_full(group, id, &handle, &place))?);
            }
        }
        self.commit_name(id, &NameChange::Link(place), built_at, &after)?;
        self.or_gap(self.admit(plan))?;
        self.release_nameless(id);
        self.handles.keep(id, handle);
        self.remember(id);
        Ok(Node { id, stat })
    }

    /// `kind` says only whether the caller means a directory.
    pub(super) fn unlink(&self, link: &Link, kind: Kind) -> io::Result<()> {
        // Declared first, so that a large file is freed after the lock is released.
        let victim;
        let _change = self.begin_change(Scope::Names);
        let _names = self.for_change(self.names.write())?;
        let at = self.open_link(link)?;
        victim = self.open_object(&at)?;
        self.state.lock().before_unlink();
        let unlinked = self.take_name(Some(&victim), || at.directory.unlink(&link.name, kind));
        unlinked.inspect_err(|_| self.state.lock().note_occupancy())?;
        let stat = self.or_gap(victim.handle.stat())?;
        let (place, parent) = self.or_gap(at.after())?;
        let after = [(victim.id, stat), parent];
        self.commit_name(victim.id, &NameChange::Unlink(place), None, &after)?;
        self.lost_a_name(&victim, &stat);
        Ok(())
    }

    pub(super) fn rename(
        &self,
        from: &Link,
        to: &Link,
        flags: RenameFlags,
        request: RequestId,
    ) -> io::Result<()> {
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        // As in `unlink`.
        let other;
        let _change = self.begin_change(Scope::Names);
        let _names = self.for_change(self.names.write())?;
        let source = self.open_link(from)?;
        let target = self.open_link(to)?;
        let moved = self.open_object(&source)?;
        other = match self.open_object(&target) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            found => Some(found?),
        };
        let is_exchange = flags.contains(RenameFlags::EXCHANGE);
        let exchanged = if is_exchange { other.as_ref() } else { None };
        if exchanged.is_some() {
            // The kernel may send it again after a restart, and doing it twice would undo it with no error.
            // So the inode that had the first name is logged beforehand.
            let is_done = |record: &LogRecord| match *record {
                LogRecord::Exchange(logged, key) => logged == request && key != moved.before.key,
                _ => false,
            };
            if self.kernel.lock().exchanges.iter().any(is_done) {
                return Ok(());
            }
            let record = LogRecord::Exchange(request, moved.before.key);
            self.state.lock().log(record);
        }
        let mut plan = self.plan_move(moved.id, from, to)?;
        let is_plain_exchange = match exchanged {
            Some(other) => {
                let other_plan = self.plan_move(other.id, to, from)?;
                let known_to = self.known_to(other.id);
                known_to == self.known_to(moved.id)
                    && known_to.iter().count() <= 1
                    && !self.is_changed_by(&plan)
                    && !self.is_changed_by(&other_plan)
            }
            None => false,
        };
        let is_victim = |other: &&OpenObject| exchanged.is_none() && other.id != moved.id;
        let destination = (&*target.directory, &to.name);
        let rename = || (source.directory).rename_exactly(&from.name, destination, flags);
        self.take_name(other.as_ref().filter(is_victim), rename)?;
        if other.as_ref().is_some_and(|other| other.id == moved.id) {
            // Two names of one file: nothing has changed.
            return Ok(());
        }

        let (from, source) = self.or_gap(source.after())?;
        let (to, target) = self.or_gap(target.after())?;
        let mut after = vec![source, target];
        for object in [&moved].into_iter().chain(&other) {
            after.push((object.id, self.or_gap(object.handle.stat())?));
        }
        if let Some(&OpenObject { id: other, .. }) = exchanged {
            if !is_plain_exchange {
                // No entry can say this to each group.
                self.state.lock().begin_rescan();
            }
            let is_between_directories = from.link.parent != to.link.parent;
            let exchange = NameChange::Exchange { from, to, other };
            self.commit_name(moved.id, &exchange, None, &after)?;
            if is_between_directories {
                // The first two are the parents.
                for (id, stat) in &after[2..] {
                    self.journal_time_after_exchange(*id, stat);
                }
            }
            return Ok(());
        }
        self.expel(&mut plan, OldCopy::Goes);
        let built_at = self.or_gap(self.journal_newcomer(&moved, &plan, &to))?;
        let replaced = other.as_ref().map(|other| other.id);
        let rename = NameChange::Rename { from, to, replaced };
        self.commit_name(moved.id, &rename, built_at, &after)?;
        self.or_gap(self.admit(plan))?;
        if let Some((other, (_, stat))) = other.as_ref().zip(after.last()) {
            self.lost_a_name(other, stat);
        }
        Ok(())
    }

    /// XFS gives a directory a new modification time when an exchange changes its parent, and ext4 and
    /// btrfs do not. A backup may be on either kind, so it is told the time even if that has not changed here.
    fn journal_time_after_exchange(&self, id: ObjectId, stat: &Stat) {
        if stat.kind == Kind::Directory {
            let attributes = ContentChange::mode_and_time(stat.mode, stat.mtime);
            self.commit_content(id, attributes, stat);
        }
    }

    /// A directory that two groups know cannot move, since their backups need not do that at once.
    fn plan_move(&self, id: ObjectId, from: &Link, to: &Link) -> io::Result<Plan> {
        self.require_same_group(id, to)?;
        let plan = self.plan_naming(id, Some(from), to)?;
        if (self.known_to(id) & plan.known_to()).iter().count() > 1 {
            return Err(Errno::XDEV.into());
        }
        Ok(plan)
    }

    /// Journals the content of a file that is renamed into a group from a name that none carries. Copied later
    /// instead, it could reach a backup after a table's row that refers to it.
    fn journal_newcomer(
        &self,
        moved: &OpenObject,
        plan: &Plan,
        to: &Place,
    ) -> io::Result<Option<Place>> {
        let (Groups::NONE, Some(group)) = (self.known_to(moved.id), plan.known_to().iter().next())
        else {
            return Ok(None);
        };
        let stat = moved.handle.stat()?;
        if stat.kind == Kind::Directory || stat.links > 1 || stat.size > LARGEST_JOURNALED_BYTES {
            return Ok(None);
        }
        if let Some(object) = self.state.lock().catalog.get_mut(moved.id) {
            object.membership.is_carried = true;
        }
        self.journal_in_full(group, moved.id, &moved.handle, to)
            .map(Some)
    }

    fn lost_a_name(&self, object: &OpenObject, stat: &Stat) {
        if self.state.lock().after_unlink(object.id, stat) {
            self.hold_nameless(object.id, &object.handle);
        }
    }
}
