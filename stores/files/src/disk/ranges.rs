//! Sets of a file's offsets, each as ranges that are in order and do not overlap.

use std::ops::Range;

/// Appends a range, or extends the last one if they meet.
pub(crate) fn push_range(ranges: &mut Vec<Range<u64>>, next: Range<u64>) {
    match ranges.last_mut() {
        Some(last) if last.end == next.start => last.end = next.end,
        _ => ranges.push(next),
    }
}

pub(crate) fn total_bytes(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

/// The parts of `within` that the set has.
pub(crate) fn overlaps(
    ranges: &[Range<u64>],
    within: Range<u64>,
) -> impl Iterator<Item = Range<u64>> {
    let first = ranges.partition_point(|range| range.end <= within.start);
    let cut = move |range: &Range<u64>| range.start.max(within.start)..range.end.min(within.end);
    ranges[first..]
        .iter()
        .map(cut)
        .take_while(|part| !part.is_empty())
}

/// The parts of `within` that the set lacks.
pub(crate) fn gaps(ranges: &[Range<u64>], within: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let Range { mut start, end } = within;
    let parts = overlaps(ranges, within).chain(std::iter::once(end..end));
    let before = parts.map(move |part| std::mem::replace(&mut start, part.end)..part.start);
    before.filter(|gap| !gap.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlaps_and_gaps_share_out_every_offset_of_a_range() {
        let set = [2..4, 4..5, 7..9];
        for start in 0..11 {
            for end in start..11 {
                let (has, lacks): (Vec<_>, Vec<_>) =
                    (start..end).partition(|at| set.iter().any(|range| range.contains(at)));
                assert!(overlaps(&set, start..end).flatten().eq(has));
                assert!(gaps(&set, start..end).flatten().eq(lacks));
            }
        }
    }
}
