//! The database's tables, and the group that each is journaled to, as of one moment.

use serde::Deserialize;
use twinlog_journal::ObjectId;
use twinlog_replicator::{
    GroupIndex, Journaling, Listed, ObjectName, ObjectState, Pattern, Rules, Standing,
};

use crate::Result;
use crate::catalog::own_name;
use crate::client::Connection;

const LARGE_OBJECTS: ObjectId = ObjectId(2613);

#[derive(Deserialize)]
pub(crate) struct FoundTable {
    pub(crate) id: ObjectId,
    name: String,
    partition_of: Vec<String>,
    pub(crate) sql_name: String,
    pub(super) is_publishable: bool,
    pub(super) lacks_identity: bool,
    /// The rules for new tables have been applied to it.
    pub(crate) is_known: bool,
    pub(super) last_group: Option<String>,
    /// It has left that group only for as long as it cannot be published.
    pub(super) is_suspended: bool,
    /// If it was journaled as it was made, the group and the token.
    born: Option<(String, u64)>,
    /// Each by name, with a token.
    publications: Vec<(String, u64)>,
}

impl FoundTable {
    /// It is journaled to a group that has been taken out of the configuration.
    pub(super) fn is_orphan(&self, rules: &Rules) -> bool {
        let Some(group) = &self.last_group else {
            return false;
        };
        let mut publications = self.publications.iter();
        rules.index_of(group).is_none() && publications.any(|(name, _)| *name == own_name(group))
    }

    pub(crate) fn is_excluded(&self, rules: &Rules) -> bool {
        rules.all().any(|(_, group)| group.excludes(&self.name()))
    }

    pub(crate) fn name(&self) -> ObjectName {
        ObjectName::Table {
            name: self.name.clone(),
            partition_of: self.partition_of.clone(),
        }
    }
}

pub(crate) struct Namespace<'a> {
    rules: &'a Rules,
    pub(crate) tables: Vec<FoundTable>,
    /// Each with its table, if it is about one.
    pub(super) defects: Vec<(ObjectId, String)>,
}

impl<'a> Namespace<'a> {
    pub(crate) fn read(rules: &'a Rules, connection: &mut Connection) -> Result<Self> {
        Ok(Self {
            rules,
            tables: connection.json(include_str!("../sql/namespace.sql"))?,
            defects: Self::read_defects(connection)?,
        })
    }

    pub(super) fn read_defects(connection: &mut Connection) -> Result<Vec<(ObjectId, String)>> {
        connection.json(include_str!("../sql/unprotected.sql"))
    }

    /// The groups whose publications have it, each with a token. The first is the one that counts.
    pub(super) fn published(
        &self,
        table: &'a FoundTable,
    ) -> impl Iterator<Item = (GroupIndex, u64)> {
        table.publications.iter().filter_map(|(name, token)| {
            let mut groups = self.rules.all();
            let (group, _) = groups.find(|(_, selection)| own_name(&selection.group) == *name)?;
            Some((group, *token))
        })
    }

    /// For a new table, what it is about to be.
    pub(super) fn journaling(&self, table: &FoundTable) -> Journaling {
        let last_group = table.last_group.as_deref();
        let suspended_in = last_group
            .filter(|_| table.is_suspended)
            .and_then(|name| self.rules.index_of(name));
        let published_in = self.published(table).next().map(|(group, _)| group);
        match (published_in.or(suspended_in), last_group) {
            (Some(group), _) => Journaling::To(group),
            _ if !table.is_known || table.is_suspended || table.is_orphan(self.rules) => self
                .rules
                .for_new(&table.name(), self.rules.default_journal()),
            (None, Some(_)) => Journaling::Ended,
            (None, None) => Journaling::Never,
        }
    }

    /// The tables that a group carries, each with its token.
    pub(crate) fn members(&self, group: GroupIndex) -> impl Iterator<Item = (ObjectId, u64)> {
        self.tables.iter().filter_map(move |table| {
            let (first, token) = self.published(table).next()?;
            (first == group && table.is_publishable && self.rules.get(group).admits(&table.name()))
                .then_some((table.id, token))
        })
    }

    /// The tables whose own statements have started their journaling in a group, each with its first token.
    pub(crate) fn born(&self, group: GroupIndex) -> impl Iterator<Item = (ObjectId, u64)> {
        let name = &self.rules.get(group).group;
        self.tables.iter().filter_map(move |table| {
            let (born_in, token) = table.born.as_ref()?;
            (born_in == name).then_some((table.id, *token))
        })
    }

    fn standing(&self, id: ObjectId, journaling: Journaling, name: &ObjectName) -> Standing {
        let standing = self.rules.standing(journaling, name);
        match self.defects.iter().find(|(about, _)| *about == id) {
            Some((_, defect)) if standing.state != ObjectState::NotJournaled => Standing {
                state: ObjectState::Unprotected,
                reason: Some(format!("it {defect}")),
                ..standing
            },
            _ => standing,
        }
    }

    pub(super) fn listed_as(&self, table: &FoundTable) -> Listed {
        let name = table.name();
        Listed {
            id: table.id,
            name: name.to_string(),
            standing: self.standing(table.id, self.journaling(table), &name),
        }
    }

    pub(crate) fn listed(&self, pattern: Option<&Pattern>) -> Vec<Listed> {
        let fits = |name: &ObjectName| pattern.is_none_or(|pattern| pattern.matches(name));
        let fitting = self.tables.iter().filter(|table| fits(&table.name()));
        let mut listed: Vec<_> = fitting.map(|table| self.listed_as(table)).collect();
        let name = ObjectName::table("pg_catalog.pg_largeobject".into());
        if fits(&name) && self.defects.iter().any(|(id, _)| *id == LARGE_OBJECTS) {
            let standing = self.standing(
                LARGE_OBJECTS,
                Journaling::To(self.rules.owner_group()),
                &name,
            );
            listed.push(Listed {
                id: LARGE_OBJECTS,
                name: name.to_string(),
                standing,
            });
        }
        listed
    }

    /// What is wrong with the server itself.
    pub(super) fn general_defects(&self) -> impl Iterator<Item = String> {
        self.defects
            .iter()
            .filter(|(about, _)| about.0 == 0)
            .map(|(_, defect)| defect.clone())
    }
}
