//! A node's stores and role, for the commands that work without its daemon.

use std::path::Path;

use twinlog_cluster::{Phase, Role};
use twinlog_config::{Database, DatabaseSyntax, GroupConfig, LocalNode};
use twinlog_postgres::{GroupOptions, Installation, Procedures, Target, own_name};
use twinlog_replicator::StoreKind;

pub const DATABASE_SYNTAX: DatabaseSyntax = DatabaseSyntax {
    read: |text| {
        let target: Target = text.parse()?;
        Ok(Database {
            text: text.into(),
            server: target.server(),
            name: target.database(),
            has_password: target.has_password(),
        })
    },
    own_name,
};

/// The groups that name one directory or database.
pub(crate) type Sharers<'a> = Vec<(&'a str, &'a GroupConfig)>;

/// `None` between two roles, when its stores may be either's.
pub(crate) fn is_primary(role: &Role) -> Option<bool> {
    match role.phase {
        Phase::Primary(_) => Some(true),
        _ => role.is_backup().then_some(false),
    }
}

pub(crate) fn databases(local: &LocalNode) -> Vec<(Installation, Sharers<'_>)> {
    let stores = local.stores(StoreKind::Tables).into_iter();
    let databases = stores.filter_map(|groups| {
        let installation = Installation {
            target: groups[0].1.postgres.as_ref()?.text.parse().ok()?,
            groups: groups.iter().map(|(name, _)| name.to_string()).collect(),
            node_directory: local.state_dir.clone(),
        };
        Some((installation, groups))
    });
    databases.collect()
}

pub(crate) fn directories(local: &LocalNode) -> Vec<(&Path, Sharers<'_>)> {
    let stores = local.stores(StoreKind::Files).into_iter();
    stores
        .filter_map(|groups| Some((groups[0].1.path.as_deref()?, groups)))
        .collect()
}

pub(crate) fn group_options(group: &GroupConfig, target: Target) -> GroupOptions {
    let procedures = group.procedures.iter().map(|(table, functions)| {
        let twinlog_config::Procedures {
            insert,
            update,
            delete,
        } = functions.clone();
        (
            table.clone(),
            Procedures {
                insert,
                update,
                delete,
            },
        )
    });
    GroupOptions {
        target,
        procedures: procedures.collect(),
    }
}
