//! The rules by which one spec may follow another. A change of spec rewrites no data, so the new spec must be able to
//! read every row that was stored under the old one.

use super::{ColumnSpec, TableSpec};
use crate::{Error, ErrorCode, Result, fold_case};

fn refuse<T>(fault: impl Into<String>) -> Result<T> {
    Err(Error::new(ErrorCode::IncompatibleSchema, fault.into()))
}

impl TableSpec {
    /// The spec as a table keeps it: without `renamedFrom` and `dropColumns`, which describe a change.
    #[must_use]
    pub fn settled(&self) -> Self {
        let columns = self.columns.iter().map(|column| ColumnSpec { renamed_from: None, ..column.clone() });
        Self { columns: columns.collect(), drop_columns: Vec::new(), ..self.clone() }
    }

    /// Checks that `new` can read every row written under this spec, with no rewrite.
    pub fn check_evolves_to(&self, new: &Self) -> Result<()> {
        self.origins(new).map(drop)
    }

    /// For each column of `new`, its position in this spec, or `None` if it is added. Fails unless `new` may follow
    /// this spec.
    pub fn origins(&self, new: &Self) -> Result<Vec<Option<usize>>> {
        if self.encryption.is_some() != new.encryption.is_some() {
            return refuse("whether a table is encrypted never changes; copy the rows to a new table");
        }
        let origins = self.match_columns(new)?;
        let kept_key = Vec::from_iter(new.key_and_version().into_iter().map(|position| origins[position]));
        if kept_key != Vec::from_iter(self.key_and_version().into_iter().map(Some))
            || self.primary_key.len() != new.primary_key.len()
        {
            return refuse("primaryKey and versionColumn never change; copy the rows to a new table");
        }
        let mut later = origins.iter().zip(&new.columns);
        for (position, old) in self.columns.iter().enumerate() {
            let is_dropped = new.drop_columns.iter().any(|name| fold_case(name) == fold_case(&old.name));
            if is_dropped && !origins.contains(&Some(position)) {
                continue;
            }
            let Some((_, kept)) = later.find(|(origin, _)| **origin == Some(position)) else {
                return refuse(format!(
                    "column {:?} cannot be removed, renamed or moved this way; keep it in the spec, or name it in \
                     dropColumns or renamedFrom",
                    old.name
                ));
            };
            old.check_evolves_to(kept)?;
        }
        let is_unfilled = |added: &ColumnSpec| !added.nullable && added.default.is_none();
        match new.columns.iter().zip(&origins).find(|(column, origin)| origin.is_none() && is_unfilled(column)) {
            Some((added, _)) => refuse(format!("the new column {:?} must be nullable or have a default", added.name)),
            None => Ok(origins),
        }
    }

    /// A column is renamed only if its new name is free: unknown so far, or given up by another renaming. So a spec
    /// that still has `renamedFrom` changes nothing the second time.
    fn match_columns(&self, new: &Self) -> Result<Vec<Option<usize>>> {
        let named = |column: &ColumnSpec| self.columns.iter().position(|old| old.name == column.name);
        let source = |column: &ColumnSpec| self.position(column.renamed_from.as_ref()?);
        let mut renamed = vec![None; new.columns.len()];
        while let Some(next) = (0..renamed.len()).find(|at| {
            let column = &new.columns[*at];
            let is_free = || named(column).is_none_or(|holder| renamed.contains(&Some(holder)));
            renamed[*at].is_none() && source(column).is_some() && is_free()
        }) {
            let column = &new.columns[next];
            if renamed.contains(&source(column)) {
                return refuse(format!("column {:?} is renamed from a name that another one takes too", column.name));
            }
            renamed[next] = source(column);
        }
        for column in new.columns.iter().filter(|column| source(column).is_some() && source(column) != named(column)) {
            if new.columns.iter().any(|other| source(other) == named(column) && named(other) == source(column)) {
                let rule = "one change cannot swap names, or add a column under a name that it frees; make two";
                return refuse(format!("column {:?} cannot be renamed: {rule}", column.name));
            }
        }
        let kept = |column| named(column).filter(|holder| !renamed.contains(&Some(*holder)));
        Ok(new.columns.iter().zip(&renamed).map(|(column, renamed)| renamed.or_else(|| kept(column))).collect())
    }
}

impl ColumnSpec {
    fn check_evolves_to(&self, new: &Self) -> Result<()> {
        let (name, from, to) = (&self.name, &self.column_type, &new.column_type);
        if !from.widens_to(to) {
            return refuse(format!("column {name:?} cannot change from {from} to {to}; a type can only widen"));
        }
        if self.nullable && !new.nullable {
            return refuse(format!("column {name:?} may hold NULL already, so it must stay nullable"));
        }
        Ok(())
    }
}
