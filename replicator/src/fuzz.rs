//! What must hold of this crate's parsers, whatever the bytes.

use std::io::Cursor;

use crate::resync::segment::{self, Records};
use crate::state_file::encode;
use crate::wire::connection::read_message;

/// A message that is accepted holds no more than was sent, and is sent on as one that reads the same.
pub async fn wire(bytes: &[u8]) {
    let framed = |body: &[u8]| [&(body.len() as u32).to_le_bytes(), body].concat();
    for sent in [bytes, &framed(bytes)] {
        if let Ok(message) = read_message(&mut &*sent).await {
            let body = encode(&message);
            assert!(body.len() <= sent.len());
            let again = read_message(&mut &*framed(&body)).await;
            assert_eq!(again.map(|message| encode(&message)).ok(), Some(body));
        }
    }
}

/// The changes of a segment are no larger than the bytes that they were read from.
pub fn spill(bytes: &[u8]) {
    // Chance would never get past the checksums.
    let headed = [&segment::header(), bytes].concat();
    let mut sealed = segment::header();
    segment::put_body(bytes, &mut sealed).unwrap();
    for segment in [bytes, &headed, &sealed] {
        let Ok(mut records) = Records::new(Cursor::new(segment), 0) else {
            continue;
        };
        let mut decoded = 0;
        while let Ok(Some(change)) = records.next() {
            decoded += encode(&change).len() as u64;
            assert!(decoded < records.offset() && records.offset() <= segment.len() as u64);
        }
    }
}
