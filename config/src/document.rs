//! A TOML document in which every key and value knows its line and column.

use std::fmt;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// Something wrong at a byte offset.
pub(super) struct Fault {
    offset: usize,
    message: String,
}

/// An error begins with the line and column of the fault.
pub(super) fn read<T>(
    bytes: &[u8],
    interpret: impl FnOnce(&Table<'_>) -> Result<T, Fault>,
) -> Result<T, String> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let parse = || {
        let text = str::from_utf8(bytes).map_err(|error| Fault {
            offset: error.valid_up_to(),
            message: "this is not UTF-8 text; save the file as UTF-8".into(),
        })?;
        let entries = DeTable::parse(text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let before = &text[..text.floor_char_boundary(offset)];
            let line = text[before.rfind('\n').map_or(0, |end| end + 1)..]
                .lines()
                .next();
            let message = format!(
                "this is not valid TOML: {}{}",
                error.message().trim_end(),
                line.and_then(advice).unwrap_or_default()
            );
            Fault { offset, message }
        })?;
        interpret(&Table {
            title: String::new(),
            offset: 0,
            entries: entries.get_ref(),
        })
    };
    parse().map_err(|Fault { offset, message }| {
        let before = String::from_utf8_lossy(&bytes[..offset.min(bytes.len())]);
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        format!("line {line}, column {column}: {message}")
    })
}

/// For what pasting from a page, or an editor, leaves in a line that looks right.
fn advice(line: &str) -> Option<String> {
    let is_lookalike = |c: &char| (c.is_whitespace() && !c.is_ascii()) || "“”‘’".contains(*c);
    if line.trim_start().starts_with("```") {
        Some("; remove this line, which is Markdown".into())
    } else if line.contains('\r') {
        Some("; save the file with LF or CRLF line ends".into())
    } else {
        let lookalike = line.chars().find(is_lookalike)?.escape_unicode();
        Some(format!("; retype the {lookalike} on this line"))
    }
}

pub(super) struct Table<'a> {
    /// Its dotted keys from the top.
    title: String,
    offset: usize,
    entries: &'a DeTable<'a>,
}

/// A value, with the key that it stands under.
#[derive(Clone)]
pub(super) struct Value<'a> {
    pub(super) key: &'a str,
    /// Its dotted keys from the top.
    pub(super) title: String,
    key_offset: usize,
    value: &'a Spanned<DeValue<'a>>,
}

impl<'a> Table<'a> {
    /// In the order of the file.
    pub(super) fn values(&self) -> Vec<Value<'a>> {
        let mut values: Vec<_> = self
            .entries
            .iter()
            .map(|(key, value)| Value {
                key: key.get_ref(),
                title: match &*self.title {
                    "" => key.get_ref().to_string(),
                    title => format!("{title}.{}", key.get_ref()),
                },
                key_offset: key.span().start,
                value,
            })
            .collect();
        values.sort_by_key(|value| value.key_offset);
        values
    }

    pub(super) fn get(&self, key: &str) -> Option<Value<'a>> {
        self.values().into_iter().find(|value| value.key == key)
    }

    pub(super) fn key(&self, name: &'static str) -> Key<'a> {
        Key {
            name,
            value: self.get(name),
            table_title: self.title.clone(),
            table_offset: self.offset,
        }
    }
}

/// A key that a table may have, with its value if the file gives one.
#[derive(Default)]
pub(super) struct Key<'a> {
    pub(super) name: &'static str,
    pub(super) value: Option<Value<'a>>,
    table_title: String,
    table_offset: usize,
}

impl<'a> Key<'a> {
    pub(super) fn read<T>(
        &self,
        read: impl FnOnce(&Value<'a>) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        self.value.as_ref().map(read).transpose()
    }

    /// `example` is a line that would do.
    pub(super) fn require(&self, example: &str) -> Result<&Value<'a>, Fault> {
        let key = self.name;
        let table = match &*self.table_title {
            "" => "the file".to_owned(),
            title => format!("[{title}]"),
        };
        self.value.as_ref().ok_or_else(|| Fault {
            offset: self.table_offset,
            message: format!("{table} lacks `{key}`; add a line such as: {example}"),
        })
    }
}

impl<'a> Value<'a> {
    /// The message is the value's name, followed by `complaint`.
    pub(super) fn fault(&self, complaint: impl fmt::Display) -> Fault {
        Fault {
            offset: self.value.span().start,
            message: format!("`{}` {complaint}", self.title),
        }
    }

    pub(super) fn key_fault(&self, message: String) -> Fault {
        let offset = self.key_offset;
        Fault { offset, message }
    }

    fn mismatch(&self, wanted: &str) -> Fault {
        let found = self.value.get_ref().type_str();
        self.fault(format!("must be {wanted}, but its type is {found}"))
    }

    pub(super) fn as_text(&self) -> Option<&'a str> {
        self.value.get_ref().as_str()
    }

    pub(super) fn as_bool(&self) -> Option<bool> {
        self.value.get_ref().as_bool()
    }

    pub(super) fn as_integer(&self) -> Option<i128> {
        let integer = self.value.get_ref().as_integer()?;
        Some(i128::from_str_radix(integer.as_str(), integer.radix()).unwrap_or(i128::MAX))
    }

    pub(super) fn text(&self) -> Result<&'a str, Fault> {
        self.as_text()
            .ok_or_else(|| self.mismatch("text in quotes"))
    }

    pub(super) fn table(&self) -> Result<Table<'a>, Fault> {
        let entries = self.value.get_ref().as_table();
        let wanted = || self.mismatch(&format!("a table, written [{}]", self.title));
        Ok(Table {
            entries: entries.ok_or_else(wanted)?,
            title: self.title.clone(),
            offset: self.key_offset,
        })
    }

    /// A list, or one text that stands for a list of it.
    pub(super) fn one_or_more(&self) -> Result<Vec<Self>, Fault> {
        match self.as_text() {
            Some(_) => Ok(vec![self.clone()]),
            None => self.list(),
        }
    }

    pub(super) fn list(&self) -> Result<Vec<Self>, Fault> {
        let items = self.value.get_ref().as_array();
        let items = items.ok_or_else(|| self.mismatch("a list in square brackets"))?;
        let item = |value| Self {
            value,
            ..self.clone()
        };
        Ok(items.iter().map(item).collect())
    }
}
