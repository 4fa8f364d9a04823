//! Opens objects by id, and keeps a bounded number of them open.

use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use twinlog_journal::ObjectId;

use super::Catalog;
use crate::change::{Name, ROOT};
use crate::disk::{Handle, InodeKey, Stat};

const MOST_CACHED: u64 = 1024;
/// A handle may take three descriptors, and other groups and unlinked files need theirs.
const SHARE_OF_DESCRIPTORS: u64 = 16;

pub(crate) struct Handles {
    root: Arc<Handle>,
    cache: Mutex<LruCache<ObjectId, Arc<Handle>>>,
}

/// The way to an object from its nearest open ancestor. Following it needs no catalog.
pub(crate) struct Route {
    start: Arc<Handle>,
    /// Last step first.
    steps: Vec<(ObjectId, Name, InodeKey)>,
}

/// How many handles one job may keep open.
pub(crate) fn spare_descriptors() -> usize {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    limit
        .map_or(MOST_CACHED, |limit| limit / SHARE_OF_DESCRIPTORS)
        .min(MOST_CACHED) as usize
}

fn stale() -> io::Error {
    io::Error::from_raw_os_error(libc::ESTALE)
}

impl Handles {
    pub(crate) fn new(root: Arc<Handle>) -> Self {
        let capacity = NonZeroUsize::new(spare_descriptors());
        let cache = LruCache::new(capacity.unwrap_or(NonZeroUsize::MIN)).into();
        Self { root, cache }
    }

    pub(crate) fn root(&self) -> &Arc<Handle> {
        &self.root
    }

    /// Fails with `ESTALE` unless the object is where the catalog says.
    pub(crate) fn open(&self, catalog: &Catalog, id: ObjectId) -> io::Result<Arc<Handle>> {
        self.follow(self.route(catalog, id)?)
    }

    pub(crate) fn route(&self, catalog: &Catalog, mut id: ObjectId) -> io::Result<Route> {
        let mut cache = self.cache.lock();
        let mut steps = Vec::new();
        while steps.len() <= catalog.len() {
            let open = match id {
                ROOT => Some(&self.root),
                _ => cache.get(&id),
            };
            if let Some(start) = open.cloned() {
                return Ok(Route { start, steps });
            }
            let object = catalog.get(id).ok_or_else(stale)?;
            let (link, inode) = object.links.first().zip(object.inode).ok_or_else(stale)?;
            steps.push((id, link.name.clone(), inode.key));
            id = link.parent;
        }
        Err(stale())
    }

    pub(crate) fn follow(&self, route: Route) -> io::Result<Arc<Handle>> {
        let mut handle = route.start;
        for (id, name, key) in route.steps.into_iter().rev() {
            let child = handle.child(&name).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => stale(),
                _ => error,
            })?;
            if child.stat()?.key != key {
                return Err(stale());
            }
            handle = self.keep(id, child);
        }
        Ok(handle)
    }

    /// For a copy or an audit, which read each file once. A file is not kept open, so it displaces none
    /// that is in use.
    pub(crate) fn follow_once(&self, mut route: Route) -> io::Result<(Arc<Handle>, Stat)> {
        if route.steps.is_empty() {
            return route.start.stat().map(|stat| (route.start, stat));
        }
        let (id, name, key) = route.steps.remove(0);
        let start = self.follow(route)?;
        let seen = start.stat_child(&name).ok().filter(|seen| seen.key == key);
        if let Some(opened) = seen.and_then(|seen| start.open_seen(&name, &seen)) {
            return Ok(opened);
        }
        let steps = vec![(id, name, key)];
        let handle = self.follow(Route { start, steps })?;
        handle.stat().map(|stat| (handle, stat))
    }

    pub(crate) fn keep(&self, id: ObjectId, handle: impl Into<Arc<Handle>>) -> Arc<Handle> {
        let handle = handle.into();
        let evicted = self.cache.lock().push(id, Arc::clone(&handle));
        drop(evicted);
        handle
    }

    /// An open handle would keep a deleted file's space from being freed.
    pub(crate) fn forget(&self, id: ObjectId) -> Option<Arc<Handle>> {
        self.cache.lock().pop(&id)
    }

    pub(crate) fn forget_all(&self) {
        self.cache.lock().clear();
    }
}
