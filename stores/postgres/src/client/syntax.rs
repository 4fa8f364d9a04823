//! The two forms of a connection string: a URL, and `key=value` pairs.

use percent_encoding::percent_decode_str;

pub(super) const FORM: &str =
    "write it like \"postgresql:///shop?host=/run/postgresql&user=postgres\"";

/// Each keyword with its value, in the order given. An error goes on from the setting's name.
pub(super) fn pairs(text: &str) -> Result<Vec<(String, String)>, String> {
    let text = text.trim();
    let schemes = ["postgresql://", "postgres://"];
    let pairs = match schemes.iter().find_map(|scheme| text.strip_prefix(scheme)) {
        Some(rest) if has_stray_at(rest) => {
            return Err(
                "has an @ after its host; in a name or a password, write / as %2F, ? as %3F \
                 and @ as %40"
                    .into(),
            );
        }
        Some(rest) => url_pairs(rest),
        None => keyword_pairs(text),
    };
    pairs.ok_or_else(|| format!("is not a connection string; {FORM}"))
}

/// A bare `/` in a password would make the rest of it the database's name, which messages show.
fn has_stray_at(url: &str) -> bool {
    let before_query = url.split('?').next().unwrap_or(url);
    before_query
        .split_once('/')
        .is_some_and(|(_, path)| path.contains('@'))
}

fn url_pairs(url: &str) -> Option<Vec<(String, String)>> {
    let (url, query) = url.split_once('?').unwrap_or((url, ""));
    let (authority, database) = url.split_once('/').unwrap_or((url, ""));
    let (login, server) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (host, port) = match server.strip_prefix('[') {
        Some(rest) => rest
            .split_once(']')
            .map(|(host, port)| (host, port.trim_start_matches(':')))?,
        None => server.split_once(':').unwrap_or((server, "")),
    };
    let mut pairs = vec![
        ("user", user),
        ("password", password),
        ("host", host),
        ("port", port),
        ("dbname", database),
    ];
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        pairs.push(match parameter.split_once('=')? {
            // JDBC's spelling, which libpq takes in a URL.
            ("ssl", "true") => ("sslmode", "require"),
            other => other,
        });
    }
    let decode = |text| Some(percent_decode_str(text).decode_utf8().ok()?.into_owned());
    pairs
        .into_iter()
        .map(|(key, value)| decode(key).zip(decode(value)))
        .collect()
}

fn keyword_pairs(mut text: &str) -> Option<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    while !text.is_empty() {
        let (key, rest) = text.split_once('=')?;
        let key = key.trim();
        let rest = rest.trim_start();
        let is_quoted = rest.starts_with('\'');
        let mut characters = rest[usize::from(is_quoted)..].chars();
        let mut value = String::new();
        loop {
            match characters.next() {
                Some('\\') => value.push(characters.next()?),
                Some('\'') if is_quoted => break,
                Some(character) if is_quoted || !character.is_whitespace() => value.push(character),
                None if is_quoted => return None,
                _ => break,
            }
        }
        // Anything else may be part of a password, and must not be quoted in a message.
        if !key.chars().all(|c| c.is_ascii_lowercase() || c == '_') {
            return None;
        }
        pairs.push((key.to_owned(), value));
        text = characters.as_str().trim_start();
    }
    Some(pairs)
}
