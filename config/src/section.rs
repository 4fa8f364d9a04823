//! The keys that a table of the file may have.
//!
//! Each section is declared once, beside its reader, as a struct with a field for each key. So the
//! compiler finds both a key that is accepted and never read, and one that is read and not accepted.

use crate::document::Table;

pub(crate) trait Section<'a>: Default {
    /// Where its keys belong, for the message about one that is misplaced.
    const PLACE: &'static str;
    /// In the order in which a message lists them.
    const KEYS: &'static [&'static str];

    /// Ignores any other key of the table.
    fn of(table: &Table<'a>) -> Self;
}

/// Declares a [`Section`]. Its default has no value for any key, as when the table is absent.
macro_rules! section {
    ($name:ident, $place:literal: $($key:ident),+) => {
        #[derive(Default)]
        pub(crate) struct $name<'a> {
            $(pub(crate) $key: $crate::document::Key<'a>),+
        }

        impl<'a> $crate::section::Section<'a> for $name<'a> {
            const PLACE: &'static str = $place;
            const KEYS: &'static [&'static str] = &[$(stringify!($key)),+];

            fn of(table: &$crate::document::Table<'a>) -> Self {
                Self { $($key: table.key(stringify!($key))),+ }
            }
        }
    };
}

pub(crate) use section;
