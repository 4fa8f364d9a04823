//! Builds SQL text. Whatever a user has named or written goes through [`literal`].

use std::fmt::Display;

use serde::Serialize;

use super::literal;
use crate::Result;
use crate::error::protocol;

pub(crate) fn joined(parts: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    let parts: Vec<_> = parts.into_iter().map(|part| part.to_string()).collect();
    parts.join(separator)
}

pub(crate) fn text_array(texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let literals = texts.into_iter().map(|text| literal(text.as_ref()));
    format!("ARRAY[{}]::text[]", joined(literals, ", "))
}

pub(crate) fn json_literal(value: &impl Serialize) -> Result<String> {
    Ok(literal(&serde_json::to_string(value).map_err(protocol)?))
}

/// A constant such as `'{1,2}'`, of whatever array type its place calls for.
pub(crate) fn number_array(numbers: impl IntoIterator<Item = impl Display>) -> String {
    format!("'{{{}}}'", joined(numbers, ","))
}

/// Puts `values`, which are SQL already, in place of `$1` to `$9` in the text of a `.sql` file.
///
/// A value is never searched for placeholders itself. Comment lines are left out, since a line break in a
/// value would end one.
pub(crate) fn bind(template: &str, values: &[&dyn Display]) -> String {
    let code = template
        .lines()
        .filter(|line| !line.trim_start().starts_with("--"));
    let code = joined(code, "\n");
    let mut parts = code.split('$');
    let mut sql = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        sql += &match part.as_bytes() {
            [digit @ b'1'..=b'9', ..] => {
                format!("{}{}", values[usize::from(digit - b'1')], &part[1..])
            }
            _ => format!("${part}"),
        };
    }
    sql
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_value_is_neither_searched_nor_put_in_a_comment() {
        let sql = bind("-- Of $1.\nSELECT $1, $2, '%1$s'", &[&"'$2\n'", &7]);
        assert_eq!(sql, "SELECT '$2\n', 7, '%1$s'");
    }
}
