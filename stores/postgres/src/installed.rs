//! The schema `twinlog`: how it is made, and what it says of its node.

use serde::Deserialize;

use crate::Error;
use crate::catalog::own_name;
use crate::client::{Connection, literal};

const FORMAT_VERSION: u32 = 1;

/// The row of `twinlog.node`.
#[derive(Deserialize)]
pub(crate) struct Installed {
    format: u32,
    pub(crate) role: String,
    pub(crate) token: Option<String>,
    pub(crate) schema_digest: Option<String>,
}

impl Installed {
    pub(crate) fn read(connection: &mut Connection) -> Result<Option<Self>, Error> {
        let (is_foreign, has_table): (bool, bool) = connection.json(
            "SELECT json_build_array(EXISTS (SELECT FROM pg_namespace JOIN pg_roles AS r ON r.oid = nspowner \
             WHERE nspname = 'twinlog' AND NOT rolsuper), to_regclass('twinlog.node') IS NOT NULL)",
        )?;
        if is_foreign {
            let advice =
                "a schema named twinlog belongs to a role that is not a superuser; rename it";
            return Err(Error::Unsuitable(advice.into()));
        }
        if !has_table {
            return Ok(None);
        }
        let found: Option<Self> =
            connection.json("SELECT jsonb_build_object('format', format, 'role', role, 'token', token, 'schema_digest', schema_digest) FROM twinlog.node AS n")?;
        match found {
            Some(Self { format, .. }) if format != FORMAT_VERSION => {
                Err(Error::Unsuitable(format!(
                    "the twinlog schema has format version {format}, and this release reads \
                     version {FORMAT_VERSION}; upgrade twinlog on this node"
                )))
            }
            found => Ok(found),
        }
    }

    /// Whether a table in the schema `twinlog` is twinlog's own.
    pub(crate) fn makes_table(name: &str) -> bool {
        include_str!("sql/install.sql").contains(&format!("TABLE IF NOT EXISTS twinlog.{name} ("))
            || name == "ddl"
    }

    /// The statements that make twinlog's own objects, as one transaction.
    pub(crate) fn script(role: &str, group: &str, token: &str) -> String {
        let [role, prefix, group, token] = [role, &own_name(group), group, token].map(literal);
        format!(
            "{}INSERT INTO twinlog.node (format, role, token) VALUES ({FORMAT_VERSION}, {role}, {token}) ON CONFLICT DO NOTHING; \
             INSERT INTO twinlog.groups (name, publication) VALUES ({group}, {prefix}) ON CONFLICT DO NOTHING;",
            concat!(
                include_str!("sql/install.sql"),
                include_str!("sql/sequences.sql"),
                include_str!("sql/roles.sql"),
                include_str!("sql/ddl.sql"),
                include_str!("sql/run_as.sql"),
                include_str!("sql/rights.sql")
            )
        )
    }
}
