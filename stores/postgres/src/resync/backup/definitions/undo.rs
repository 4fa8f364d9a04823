//! Takes back those statements of a dump that only set something on an object. It does no I/O.

use crate::schema::statements::{Backslash, Statement, split};

const RESET_AUTHORIZATION: &str = "RESET SESSION AUTHORIZATION";

/// Two words of an `ALTER`, and what takes their place and that of all that follows.
const OPPOSITES: [(&str, &str, &str); 10] = [
    ("REPLICA", "IDENTITY", "REPLICA IDENTITY DEFAULT"),
    ("FORCE", "ROW", "NO FORCE ROW LEVEL SECURITY"),
    ("ENABLE", "ROW", "DISABLE ROW LEVEL SECURITY"),
    ("CLUSTER", "ON", "SET WITHOUT CLUSTER"),
    ("OWNED", "BY", "OWNED BY NONE"),
    ("SET", "STATISTICS", "SET STATISTICS -1"),
    ("SET", "COMPRESSION", "SET COMPRESSION DEFAULT"),
    ("SET", "DEFAULT", "DROP DEFAULT"),
    ("SET", "NOT", "DROP NOT NULL"),
    (
        "SCHEMA",
        "PUBLIC",
        "SCHEMA public OWNER TO pg_database_owner",
    ),
];

/// The statements that undo these, in their order. `None` if one of them has no opposite.
pub(super) fn undo(statements: &[String]) -> Option<Vec<String>> {
    let mut undone = Vec::new();
    // A right is taken back by whoever has given it.
    let mut authorization = None;
    for text in statements {
        if text.starts_with("SET SESSION AUTHORIZATION ") {
            authorization = Some(text.clone());
        } else if text == RESET_AUTHORIZATION {
            authorization = None;
        } else {
            let opposite = opposite(&split(text, Backslash::Plain)?.pop()?)?;
            undone.extend(
                authorization
                    .as_ref()
                    .map(|_| RESET_AUTHORIZATION.to_owned()),
            );
            undone.extend(Some(opposite).filter(|text| !text.is_empty()));
            undone.extend(authorization.clone());
        }
    }
    undone.reverse();
    Some(undone)
}

/// Empty if there is nothing to undo.
fn opposite(statement: &Statement) -> Option<String> {
    let before = |at: usize| statement.split_before(at).0;
    let between = |from: usize, to: Option<usize>| match to {
        Some(to) => &before(to)[before(from).len()..],
        None => statement.split_before(from).1,
    };
    let pair = |first, second| statement.position_of_pair(first, second);
    match (statement.word(0), statement.word(1)) {
        ("COMMENT", _) if statement.text().starts_with("COMMENT ON SCHEMA public ") => {
            Some("COMMENT ON SCHEMA public IS 'standard public schema'".into())
        }
        ("COMMENT" | "SECURITY", _) => {
            Some(format!("{}IS NULL", before(statement.position("IS")?)))
        }
        ("GRANT" | "REVOKE", _) | ("ALTER", "DEFAULT") => {
            let places = ["GRANT", "REVOKE"].map(|verb| statement.position(verb));
            let verb = places.into_iter().flatten().min()?;
            let is_grant = statement.word(verb) == "GRANT";
            let prefix = before(verb);
            let to = statement.position(if is_grant { "TO" } else { "FROM" })?;
            let rights = between(verb + 1, Some(to));
            let role = between(to + 1, pair("WITH", "GRANT"));
            Some(if is_grant {
                format!("{prefix}REVOKE {rights}FROM {role} CASCADE")
            } else {
                format!("{prefix}GRANT {rights}TO {role}")
            })
        }
        // An index leaves its parent together with its table.
        ("ALTER", "INDEX") if pair("ATTACH", "PARTITION").is_some() => Some(String::new()),
        ("ALTER", _) if let Some(at) = pair("ATTACH", "PARTITION") => {
            let bound = pair("FOR", "VALUES").or(statement.position("DEFAULT"));
            Some(format!("{}DETACH {}", before(at), between(at + 1, bound)))
        }
        ("ALTER", _) => {
            let found = OPPOSITES.iter().find_map(|(first, second, opposite)| {
                Some(format!("{}{opposite}", before(pair(first, second)?)))
            });
            // Every object has an owner, so the primary's statement overrides this one.
            found.or(pair("OWNER", "TO").map(|_| String::new()))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn undone(statements: &[&str]) -> Option<String> {
        let statements: Vec<_> = statements.iter().map(|&text| text.to_owned()).collect();
        Some(undo(&statements)?.join("; "))
    }

    #[test]
    fn a_setting_has_its_opposite_whatever_its_names_and_texts_hold() {
        for (statement, opposite) in [
            (
                "COMMENT ON COLUMN s.\"is\".c IS 'it IS so'",
                "COMMENT ON COLUMN s.\"is\".c IS NULL",
            ),
            (
                "GRANT SELECT(a),UPDATE(\"to\") ON TABLE s.t TO \"with\" WITH GRANT OPTION",
                "REVOKE SELECT(a),UPDATE(\"to\") ON TABLE s.t FROM \"with\"  CASCADE",
            ),
            (
                "ALTER DEFAULT PRIVILEGES FOR ROLE a REVOKE ALL ON FUNCTIONS FROM PUBLIC",
                "ALTER DEFAULT PRIVILEGES FOR ROLE a GRANT ALL ON FUNCTIONS TO PUBLIC",
            ),
            (
                "ALTER TABLE ONLY s.t ATTACH PARTITION s.p FOR VALUES IN ('DEFAULT')",
                "ALTER TABLE ONLY s.t DETACH PARTITION s.p ",
            ),
            (
                "ALTER TABLE ONLY s.t REPLICA IDENTITY USING INDEX i",
                "ALTER TABLE ONLY s.t REPLICA IDENTITY DEFAULT",
            ),
            ("ALTER TABLE s.t OWNER TO app", ""),
        ] {
            assert_eq!(undone(&[statement]).as_deref(), Some(opposite));
        }
        assert_eq!(undone(&["CREATE USER MAPPING FOR a SERVER s"]), None);
    }

    #[test]
    fn a_right_that_was_passed_on_is_taken_back_first_and_by_its_giver() {
        let given = [
            "GRANT USAGE ON TYPE t TO a WITH GRANT OPTION",
            "SET SESSION AUTHORIZATION a",
            "GRANT USAGE ON TYPE t TO b",
            RESET_AUTHORIZATION,
        ];
        let expected = "SET SESSION AUTHORIZATION a; REVOKE USAGE ON TYPE t FROM b CASCADE; \
                        RESET SESSION AUTHORIZATION; REVOKE USAGE ON TYPE t FROM a  CASCADE";
        assert_eq!(undone(&given).as_deref(), Some(expected));
    }
}
