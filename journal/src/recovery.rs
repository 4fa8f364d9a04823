//! Finds what a journal holds after any kind of stop, and cuts off what cannot be read.
//!
//! | The last segment ends with      | Durable mark   | Verdict                     |
//! |---------------------------------|----------------|-----------------------------|
//! | A whole frame                   | At or before   | Kept, and synced            |
//! | A bad frame or header           | Before it      | A torn tail: cut            |
//! | A bad frame or header, or early | Past that      | Damage: reported, then cut  |
//!
//! Earlier segments were synced before the next was begun. Readers check them as they go.

use std::fs::{self, File};
use std::path::Path;

use crate::error::Context;
use crate::log::Segment;
use crate::marks::Marks;
use crate::read_ahead::ReadAhead;
use crate::segment::{self, Scanner};
use crate::{Damage, Error, Fault, ReadMethod, Sequence};

pub(crate) struct Recovered {
    pub(crate) segments: Vec<Segment>,
    pub(crate) marks: Marks,
    /// False if the marks were lost, so that higher entries may once have been durable.
    pub(crate) high_water_known: bool,
    pub(crate) damage: Option<Damage>,
}

pub(crate) fn recover(directory: &Path, method: ReadMethod) -> Result<Recovered, Error> {
    let (stored, mut damage) = match Marks::load(directory) {
        Ok(marks) => (marks, None),
        Err(Error::Damaged(damage)) => (None, Some(damage)),
        Err(error) => return Err(error),
    };
    let mut marks = stored.unwrap_or_default();
    let mut segments = read_headers(directory)?;

    let mut first_bad = None;
    while let Some(segment) = segments.last_mut() {
        let stopped = cut_after_good_frames(directory, segment, method)?;
        first_bad = Some(first_bad.map_or(stopped.clone(), |later: Damage| {
            let clean_end = stopped.fault == Fault::Truncated;
            if clean_end { later } else { stopped }
        }));
        if segment.last >= segment.first {
            break;
        }
        let path = segment::path(directory, segment.first);
        fs::remove_file(&path).context("remove", &path)?;
        segments.pop();
    }

    let last = segments.last().map_or(Sequence::NONE, |last| last.last);
    let last = last.max(marks.removed);
    if last < marks.durable {
        damage = Some(first_bad.unwrap_or_else(|| missing(directory, last.next())));
    }
    marks.durable = last;
    marks.high_water = marks.high_water.max(last);
    Ok(Recovered {
        segments,
        marks,
        high_water_known: stored.is_some(),
        damage,
    })
}

pub(crate) fn missing(directory: &Path, first: Sequence) -> Damage {
    Damage {
        file: segment::path(directory, first),
        offset: 0,
        fault: Fault::Missing,
        first_lost: first,
    }
}

/// Each segment's last entry comes from the header of the one after it.
pub(crate) fn read_headers(directory: &Path) -> Result<Vec<Segment>, Error> {
    let mut segments: Vec<Segment> = Vec::new();
    for first in segment::list(directory)? {
        let header = match Scanner::open(directory, first) {
            Ok(scanner) => Some(scanner.header()),
            Err(Error::Damaged(_)) => None,
            Err(error) => return Err(error),
        };
        if let Some(before) = segments.last_mut() {
            before.last = header.map_or(first.previous(), |header| header.previous);
        }
        let path = segment::path(directory, first);
        segments.push(Segment {
            first,
            last: first,
            bytes: fs::metadata(&path).context("read", &path)?.len(),
            times: header
                .map(|header| (first, header.time))
                .into_iter()
                .collect::<Vec<_>>(),
        });
    }
    Ok(segments)
}

/// Returns where and why the good frames end.
fn cut_after_good_frames(
    directory: &Path,
    segment: &mut Segment,
    method: ReadMethod,
) -> Result<Damage, Error> {
    let stopped = end_of_good_frames(directory, segment.first, segment.bytes, method)?;
    truncate(&stopped.file, stopped.offset)?;
    segment.last = stopped.first_lost.previous();
    segment.bytes = stopped.offset;
    Ok(stopped)
}

pub(crate) fn end_of_good_frames(
    directory: &Path,
    first: Sequence,
    bytes: u64,
    method: ReadMethod,
) -> Result<Damage, Error> {
    let mut io = ReadAhead::new(method);
    let scanned = Scanner::open(directory, first).and_then(|mut scanner| {
        while scanner.next(bytes, &mut io)?.is_some() {}
        Ok(scanner.damage(Fault::Truncated))
    });
    match scanned {
        Ok(stopped) | Err(Error::Damaged(stopped)) => Ok(stopped),
        Err(error) => Err(error),
    }
}

/// Also syncs what is kept: a killed writer may have left it in the page cache only.
pub(crate) fn truncate(path: &Path, bytes: u64) -> Result<(), Error> {
    let file = File::options().write(true).open(path);
    let file = file.context("open", path)?;
    file.set_len(bytes).context("truncate", path)?;
    file.sync_data().context("sync", path)
}
