//! The journal's frames. One that is accepted has just the entries that its header numbers.
#![no_main]

use crc32c::crc32c;
use twinlog_journal::Frame;

/// The header's flags, plain length, count, position and time.
const CHOSEN_BYTES: usize = 30;

/// Chance would never get past the checksums.
fn sealed(bytes: &[u8]) -> Option<Vec<u8>> {
    let (chosen, payload) = bytes.split_at_checked(CHOSEN_BYTES)?;
    let (flags, fields) = chosen.split_at(2);
    let [length, checksum] = [payload.len() as u32, crc32c(payload)].map(u32::to_le_bytes);
    let header = [b"TWLF\x01\x00", flags, &length, fields, &checksum].concat();
    Some([&header, &crc32c(&header).to_le_bytes()[..], payload].concat())
}

fn check(bytes: Vec<u8>) -> Option<()> {
    let frame = Frame::parse(bytes.into()).ok()?;
    let entries = frame.unpack().ok()?;
    let numbers = entries
        .decode()
        .ok()?
        .into_iter()
        .map(|(position, _)| position.sequence.0);
    assert!(numbers.eq(frame.first().0..=frame.last().0));
    Some(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes.into());
    sealed(bytes).and_then(check);
});
