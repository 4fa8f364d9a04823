//! Rows in the text format of COPY.

/// Appends one row.
pub(crate) fn put_line<'a>(lines: &mut Vec<u8>, values: impl Iterator<Item = Option<&'a [u8]>>) {
    for (place, value) in values.enumerate() {
        if place > 0 {
            lines.push(b'\t');
        }
        put_value(lines, value);
    }
    lines.push(b'\n');
}

fn put_value(line: &mut Vec<u8>, value: Option<&[u8]>) {
    let Some(text) = value else {
        return line.extend(b"\\N");
    };
    if !text.iter().any(|byte| b"\\\n\r\t".contains(byte)) {
        return line.extend_from_slice(text);
    }
    for &byte in text {
        match byte {
            b'\\' => line.extend(b"\\\\"),
            b'\n' => line.extend(b"\\n"),
            b'\r' => line.extend(b"\\r"),
            b'\t' => line.extend(b"\\t"),
            other => line.push(other),
        }
    }
}

/// Each row's values.
pub(crate) fn parse_lines(lines: &[u8]) -> Vec<Vec<Option<Vec<u8>>>> {
    let values = |line: &[u8]| {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        line.split(|&byte| byte == b'\t').map(unescape).collect()
    };
    lines
        .split_inclusive(|&byte| byte == b'\n')
        .map(values)
        .collect()
}

fn unescape(field: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = field.iter().copied();
    let next = || match bytes.next()? {
        b'\\' => bytes.next().map(|letter| match letter {
            b'b' => 8,
            b't' => 9,
            b'n' => 10,
            b'v' => 11,
            b'f' => 12,
            b'r' => 13,
            other => other,
        }),
        plain => Some(plain),
    };
    (field != b"\\N").then(|| std::iter::from_fn(next).collect())
}

/// The options of a COPY whose rows are in `encoding`, or else in the connection's.
pub(crate) fn copy_options(encoding: &Option<String>) -> String {
    let option = |encoding| format!("(ENCODING '{encoding}')");
    encoding.as_ref().map(option).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_row_comes_back(first: Option<Vec<u8>>, others: Vec<Option<Vec<u8>>>) {
            let row = [vec![first], others].concat();
            let mut lines = Vec::new();
            put_line(&mut lines, row.iter().map(Option::as_deref));
            prop_assert_eq!(parse_lines(&lines), [row]);
        }
    }
}
