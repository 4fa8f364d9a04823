//! The lines of the control socket, and the patterns within them. All else there is read by derived code.
#![no_main]

#[path = "../../daemon/src/control/line.rs"]
mod line;

use twinlog_replicator::Pattern;

async fn check(bytes: &[u8]) {
    let mut rest = bytes;
    while line::receive::<serde_json::Value>(&mut rest).await.is_ok() {
        assert_eq!(bytes[bytes.len() - rest.len() - 1], b'\n');
    }
    for store in ["file", "table"] {
        let text = format!("{store}:{}", String::from_utf8_lossy(bytes));
        let mut sent = Vec::new();
        line::send(&mut sent, &text).await.unwrap();
        if let Ok(pattern) = line::receive::<Pattern>(&mut &*sent).await {
            assert_eq!(pattern.to_string().parse(), Ok(pattern));
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    runtime.unwrap().block_on(check(bytes));
});
