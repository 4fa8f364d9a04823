//! Describes a journal's changes to people, with the paths that their objects had at the time.
//!
//! Entries hold only ids and single names. The rest of a path comes from earlier entries, from
//! later ones that take an old name away, or from the stored catalog.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use twinlog_journal::{Body, Mark, ObjectId};
use twinlog_replicator::printable;
use twinlog_replicator::state_file::decode;

use crate::catalog::file::{CAPTURE_CATALOG, REPLICA_CATALOG, peek};
use crate::catalog::membership::Joining;
use crate::change::{ContentChange, FileChange, Kind, Link, NameChange, Place, ROOT, STORE};

pub struct EntryDescription {
    pub operation: &'static str,
    /// From the top of the tree. A rename has two. An object of unknown name is `#ID`.
    pub paths: Vec<PathBuf>,
    pub detail: String,
}

pub struct Describer {
    state_directories: Vec<PathBuf>,
    /// Each object's names at the entry that is described next.
    names: HashMap<ObjectId, Vec<Link>>,
    /// The names that the previewed entries give or take.
    previewed: HashSet<(ObjectId, Link)>,
    /// A rescan may have entered objects in the catalog since it was read.
    outdated: bool,
}

/// One object gains or loses one name.
struct Naming<'a> {
    id: ObjectId,
    link: &'a Link,
    is_gained: bool,
}

fn namings<'a>(id: ObjectId, change: &'a NameChange) -> Vec<Naming<'a>> {
    let gains = |id, place: &'a Place| Naming {
        id,
        link: &place.link,
        is_gained: true,
    };
    let loses = |id, place| Naming {
        is_gained: false,
        ..gains(id, place)
    };
    match change {
        NameChange::Create { place, .. } | NameChange::Link(place) => vec![gains(id, place)],
        NameChange::Unlink(place) => vec![loses(id, place)],
        NameChange::Rename { from, to, .. } | NameChange::Exchange { from, to, .. } => {
            let mut all = vec![loses(id, from), gains(id, to)];
            all.extend(change.other().map(|other| loses(other, to)));
            if let NameChange::Exchange { other, .. } = change {
                all.push(gains(*other, from));
            }
            all
        }
    }
}

fn file_change<'a>(body: &Body<'a>) -> Option<(ObjectId, FileChange<'a>)> {
    match body {
        Body::Change(change) => Some((change.object, FileChange::of(change)?)),
        _ => None,
    }
}

impl Describer {
    /// It is given the directories of all groups that share the tree.
    pub fn new(state_directories: Vec<PathBuf>) -> Self {
        let mut describer = Self {
            state_directories,
            names: HashMap::new(),
            previewed: HashSet::new(),
            outdated: false,
        };
        describer.read_catalog();
        describer
    }

    /// Winds names back to the journal's beginning. To be given all entries before any is described.
    pub fn preview(&mut self, body: &Body<'_>) {
        let Some((id, FileChange::Name(change))) = file_change(body) else {
            return;
        };
        for naming in namings(id, &change) {
            if self.previewed.insert((naming.id, naming.link.clone())) {
                self.set_name(naming.id, naming.link, !naming.is_gained);
            }
        }
    }

    /// `None` unless the entry changes a file. To be given all entries, in order.
    pub fn describe(&mut self, body: &Body<'_>) -> Option<EntryDescription> {
        self.outdated |= matches!(
            body,
            Body::Mark(Mark::Gap(STORE) | Mark::Downtime { store: STORE, .. })
        );
        if let Some(description) = self.describe_membership(body) {
            return Some(description);
        }
        let (id, change) = file_change(body)?;
        let ((operation, detail), paths) = match &change {
            FileChange::Content(change) => (describe_content(change), vec![self.path(id)]),
            FileChange::Name(change) => {
                let links = change.places().map(|place| &place.link);
                let paths = links.map(|link| self.path(link.parent).join(link.name.as_os_str()));
                let paths = paths.collect();
                for naming in namings(id, change) {
                    self.set_name(naming.id, naming.link, naming.is_gained);
                }
                (describe_name(change), paths)
            }
        };
        Some(EntryDescription {
            operation,
            paths,
            detail,
        })
    }

    fn describe_membership(&mut self, body: &Body<'_>) -> Option<EntryDescription> {
        let (id, operation, detail) = match *body {
            Body::End {
                store: STORE,
                object,
            } => (object, "end", ""),
            Body::Start {
                store: STORE,
                object,
                detail,
            } => {
                let joining: Joining = decode(detail)?;
                self.names.insert(object, joining.links);
                match (joining.is_carried, joining.description) {
                    (true, _) => (object, "start", ""),
                    (false, Some(_)) => (object, "scaffold", "it holds objects that are journaled"),
                    (false, None) => (object, "end", "it still holds objects that are journaled"),
                }
            }
            _ => return None,
        };
        Some(EntryDescription {
            operation,
            paths: vec![self.path(id)],
            detail: detail.into(),
        })
    }

    fn set_name(&mut self, id: ObjectId, link: &Link, has_it: bool) {
        let links = self.names.entry(id).or_default();
        links.retain(|known| known != link);
        if has_it {
            links.push(link.clone());
        } else if links.is_empty() {
            self.names.remove(&id);
        }
    }

    fn read_catalog(&mut self) {
        let files = self.state_directories.iter().flat_map(|directory| {
            [CAPTURE_CATALOG, REPLICA_CATALOG].map(|name| directory.join(name))
        });
        for catalog in files.filter_map(|file| peek(&file)) {
            for (id, object) in catalog.iter() {
                self.names
                    .entry(id)
                    .or_insert_with(|| object.links.to_vec());
            }
        }
    }

    fn path(&mut self, id: ObjectId) -> PathBuf {
        let mut steps = Vec::new();
        let mut at = id;
        // Names from both sides of a gap could form a circle.
        let mut passed = HashSet::new();
        while at != ROOT && passed.insert(at) {
            if !self.names.contains_key(&at) && std::mem::take(&mut self.outdated) {
                self.read_catalog();
            }
            let Some(link) = self.names.get(&at).and_then(|links| links.last()) else {
                break;
            };
            steps.push(link.name.as_os_str().to_owned());
            at = link.parent;
        }
        if at != ROOT {
            steps.push(format!("#{at}").into());
        }
        steps.into_iter().rev().collect()
    }
}

fn describe_name(change: &NameChange) -> (&'static str, String) {
    match change {
        NameChange::Create { description, .. } => {
            let mode = description.mode;
            let target = printable(&description.target);
            let detail = match description.kind {
                Kind::Symlink => format!("symlink to {target}"),
                Kind::File => format!("file, mode {mode:04o}"),
                Kind::Directory => format!("directory, mode {mode:04o}"),
                _ => format!("special file, mode {mode:04o}"),
            };
            ("create", detail)
        }
        NameChange::Link(_) => ("link", String::new()),
        NameChange::Unlink(_) => ("unlink", String::new()),
        NameChange::Rename { .. } => ("rename", String::new()),
        NameChange::Exchange { .. } => ("exchange", String::new()),
    }
}

fn describe_content(change: &ContentChange<'_>) -> (&'static str, String) {
    match *change {
        ContentChange::Write { offset, data, .. } => {
            ("write", format!("{} bytes at {offset}", data.len()))
        }
        ContentChange::Truncate { size, .. } => ("truncate", format!("to {size} bytes")),
        ContentChange::Allocate {
            flags,
            offset,
            length,
            ..
        } => {
            let detail = format!("{length} bytes at {offset}, flags {flags:#x}");
            ("allocate", detail)
        }
        ContentChange::Attributes { owner, mode, .. } => {
            let owner = owner.map(|owner| format!(", owner {}:{}", owner.uid, owner.gid));
            let owner = owner.unwrap_or_default();
            ("attributes", format!("mode {mode:04o}{owner}"))
        }
        ContentChange::Xattr { name, value, .. } => match value {
            Some(_) => ("set-xattr", printable(name)),
            None => ("remove-xattr", printable(name)),
        },
    }
}
