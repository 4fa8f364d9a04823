//! The keys that say which objects a group has.

use twinlog_replicator::{Pattern, Selection, StoreKind};

use super::OnNode;
use crate::document::{Fault, Key, Value};

impl<'v> OnNode<'_, 'v> {
    pub(super) fn selection(&mut self, group: &str, has_backups: bool) -> Result<Selection, Fault> {
        let keys = self.keys;
        let by_entries = self.keyword(&keys.select, &["journal", "entries"])? == Some("entries");
        match (self.get(&keys.select)?, self.get(&keys.entries)?) {
            (Some(select), None) if by_entries => {
                return Err(select.fault(
                    "needs a line such as: entries = [\"file:orders\", \"table:public.*\"]",
                ));
            }
            (_, Some(entries)) if !by_entries => {
                return Err(entries.fault(
                    "has no effect without select = \"entries\"; add that, or remove this",
                ));
            }
            _ => {}
        }
        let types = self.types()?;
        let usable = |item: &Value<'_>, pattern: &Pattern| {
            let key = match pattern.store() {
                StoreKind::Files => &keys.path,
                StoreKind::Tables => &keys.postgres,
            };
            if key.value.is_none() {
                let key = key.name;
                return Err(item.fault(format!(
                    "has {pattern}, but the group has no `{key}`; add that, or remove this"
                )));
            }
            if by_entries && !types.contains(&pattern.store()) {
                Err(item.fault(format!(
                    "has {pattern}, which `types` rules out; remove one of the two"
                )))
            } else {
                Ok(())
            }
        };
        Ok(Selection {
            group: group.to_owned(),
            entries: self.patterns(&keys.entries, usable)?,
            start_journaling: self.patterns(&keys.start_journaling, usable)?,
            exclude: self
                .patterns(&keys.exclude, |_, _| Ok(()))?
                .unwrap_or_default(),
            types,
            has_backups,
        })
    }

    fn types(&mut self) -> Result<Vec<StoreKind>, Fault> {
        let mut types = vec![("file", StoreKind::Files), ("table", StoreKind::Tables)];
        if let Some(value) = self.get(&self.keys.types)? {
            let given = value
                .list()?
                .iter()
                .map(|item| item.keyword(&["file", "table"]))
                .collect::<Result<Vec<_>, _>>()?;
            if given.is_empty() {
                return Err(value.fault(
                    "is empty; list \"file\", \"table\" or both, or remove it to mean both",
                ));
            }
            types.retain(|(name, _)| given.contains(name));
            self.given
                .extend(types.iter().map(|(name, _)| format!("types={name}")));
        }
        Ok(types.into_iter().map(|(_, kind)| kind).collect())
    }

    fn patterns(
        &mut self,
        key: &Key<'v>,
        check: impl Fn(&Value<'_>, &Pattern) -> Result<(), Fault>,
    ) -> Result<Option<Vec<Pattern>>, Fault> {
        let Some(value) = self.get(key)? else {
            return Ok(None);
        };
        let key = key.name;
        let mut patterns = Vec::new();
        for item in value.list()? {
            let text = item.text()?;
            let pattern = text
                .parse()
                .map_err(|form| item.fault(format!("has {text:?}, which is no pattern; {form}")))?;
            check(&item, &pattern)?;
            self.given.push(format!("{key}={pattern}"));
            patterns.push(pattern);
        }
        // An empty list differs from none.
        self.given.push(key.to_owned());
        Ok(Some(patterns))
    }
}
