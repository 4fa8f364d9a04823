//! Says again why a test failed, after the daemons' logs: a report that keeps only the end of the
//! output then has the cause.

use std::cell::RefCell;
use std::sync::Once;

thread_local! {
    static FIRST_PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Prints when it is dropped by a panic of its own thread.
pub(crate) struct Epilogue(());

impl Epilogue {
    pub(crate) fn new() -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let usual = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                FIRST_PANIC.with_borrow_mut(|first| {
                    first.get_or_insert_with(|| panic.to_string());
                });
                usual(panic);
            }));
        });
        Self(())
    }
}

impl Drop for Epilogue {
    fn drop(&mut self) {
        if let Some(panic) = FIRST_PANIC.take().filter(|_| std::thread::panicking()) {
            println!("---- the test {}", shortened(&panic, 2000));
        }
    }
}

/// Keeps both ends of a text that has more than `most` characters.
pub(crate) fn shortened(text: &str, most: usize) -> String {
    let all = Vec::from_iter(text.chars());
    if all.len() <= most {
        return text.to_owned();
    }
    let head = &all[..most / 2];
    let tail = &all[all.len() - most / 2..];
    format!("{} … {}", String::from_iter(head), String::from_iter(tail))
}
