//! Writes a base of a backup's tree, beside apply.

use std::io::{self, BufReader, BufWriter, Write};
use std::sync::Arc;

use twinlog_replicator::{
    BaseDraft, BaseScope, BaseSpan, BaseWriter, Error, INDEX, Pattern, ReplicaAccess, StoreApplier,
};

use super::copy::copy_content;
use super::index::{Record, records};
use crate::apply::FileReplica;
use crate::apply::tree::ReplicaTree;
use crate::catalog::handles::spare_descriptors;
use crate::change::Kind;
use crate::disk::{Handle, Stat};
use crate::error::Context;

/// Bounds the records that wait for a batch of objects to be opened.
const MOST_WAITING: usize = 8192;
/// From this size on the disk is set to work at once, so that apply's next sync does not wait for it all.
const WRITE_BACK_FROM_BYTES: u64 = 1 << 20;

pub(crate) struct FileBases {
    pub(crate) applier: StoreApplier,
    pub(crate) replica: ReplicaAccess<FileReplica>,
}

/// The catalog, as records that say nothing more yet. Encoded, it takes a third of the memory.
fn list(tree: &ReplicaTree) -> Vec<u8> {
    let mut listing = Vec::new();
    for id in tree.catalog.ids() {
        if let Some(object) = tree.catalog.get(id).cloned() {
            let record = Record {
                id,
                object,
                description: None,
                has_part: false,
            };
            record.write(&mut listing).expect("memory takes any write");
        }
    }
    listing
}

/// `None` for an object that has gone since the listing, or is not wanted.
fn open(
    tree: &ReplicaTree,
    record: &Record,
    patterns: &[Pattern],
) -> io::Result<Option<(Arc<Handle>, Stat)>> {
    let is_wanted = patterns.is_empty()
        || record.object.is_directory()
        || tree
            .catalog
            .names(record.id)
            .any(|name| Pattern::any_wants(patterns, &name));
    if !is_wanted || !tree.is_on_disk(record.id) {
        return Ok(None);
    }
    tree.handles
        .follow_once(tree.handles.route(&tree.catalog, record.id)?)
        .map(Some)
}

impl FileBases {
    /// Reads the objects that have no description yet.
    fn complete(
        &self,
        batch: Vec<Record>,
        draft: &mut BaseDraft<'_>,
        scope: &BaseScope<'_>,
    ) -> Result<Vec<Record>, Error> {
        draft.account(0)?;
        if batch.iter().all(|record| record.description.is_some()) {
            return Ok(batch);
        }
        let patterns = scope.patterns.to_vec();
        let opened = self
            .applier
            .hold_for_base()?
            .visit(&self.replica, move |replica| {
                let with_handle = |record: Record| {
                    let opened = record
                        .description
                        .is_none()
                        .then(|| open(&replica.tree, &record, &patterns));
                    let opened = opened
                        .unwrap_or(Ok(None))
                        .with_path("open", || replica.tree.path(record.id));
                    (record, opened)
                };
                Ok(batch.into_iter().map(with_handle).collect::<Vec<_>>())
            })?;
        let mut batch = Vec::new();
        for (mut record, opened) in opened {
            // Someone else has changed it, which a repair mends.
            if let Some((handle, stat)) = opened.map_err(|error| Error::Busy(error.to_string()))? {
                let path = || handle.path().unwrap_or_default();
                record.description = Some(handle.describe(&stat).with_path("read", path)?);
                record.has_part = stat.kind == Kind::File && stat.size > 0;
                if record.has_part {
                    let part = draft.create(record.id.0)?;
                    copy_content(&handle, &part, |bytes| draft.account(bytes))?
                        .with_path("copy", path)?;
                    draft.seal(record.id.0, &part)?;
                    if stat.size >= WRITE_BACK_FROM_BYTES {
                        crate::disk::begin_writeback(&part);
                    }
                }
            }
            batch.push(record);
        }
        Ok(batch)
    }
}

impl BaseWriter for FileBases {
    fn write(&self, draft: &mut BaseDraft<'_>, scope: &BaseScope<'_>) -> Result<BaseSpan, Error> {
        let previous = draft
            .previous()
            .and_then(|parts| parts.read(INDEX, || draft.account(0)).ok());
        let previous = previous
            .into_iter()
            .flat_map(|index| records(BufReader::new(index)).map_while(Result::ok));
        let mut previous = previous.peekable();

        let disturbances = self.applier.states().disturbances();
        let (hold, replay_after) = self.applier.pin(scope)?;
        let listing = hold.visit(&self.replica, |replica| Ok(list(&replica.tree)))?;
        drop(hold);

        let path = draft.directory().to_owned();
        let file = draft.create(INDEX)?;
        let mut index = BufWriter::new(&file);
        let mut listed = records(&listing[..]).map_while(Result::ok).peekable();
        while listed.peek().is_some() {
            let mut batch = Vec::new();
            let mut to_read = 0;
            while to_read < spare_descriptors().max(1)
                && batch.len() < MOST_WAITING
                && let Some(record) = listed.next()
            {
                while previous.next_if(|old| old.id < record.id).is_some() {}
                // The same version and change time prove that nothing has touched it since before the last base.
                let old =
                    previous.next_if(|old| old.id == record.id && old.object == record.object);
                let old = old.filter(|old| {
                    old.description.is_some() && (!old.has_part || draft.share(old.id.0))
                });
                to_read += usize::from(old.is_none());
                batch.push(old.unwrap_or(record));
            }
            for record in self.complete(batch, draft, scope)? {
                record.write(&mut index).context("write", &path)?;
            }
        }
        index.flush().context("write", &path)?;
        draft.seal(INDEX, &file)?;

        let (_, exact_from) = self.applier.pin(scope)?;
        if self.applier.states().disturbances() != disturbances {
            return Err(Error::Busy(
                "some files have been resynced meanwhile".into(),
            ));
        }
        Ok(BaseSpan {
            replay_after,
            exact_from,
            is_partial: false,
        })
    }
}
