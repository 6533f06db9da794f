//! Records what manages a table's spec from outside, such as a Kubernetes resource.

use std::collections::BTreeMap;

use eddyline_api::{Result, fold_case};

use crate::Catalog;
use crate::database::values;
use crate::views::lock_names;

impl Catalog {
    /// Each managed table's name in lower case, with its manager.
    pub async fn managers(&self) -> Result<BTreeMap<String, String>> {
        let rows = self.database.rows("SELECT * FROM managers", values![]).await?;
        rows.iter().map(|row| Ok((row.get("folded_name")?, row.get("manager")?))).collect()
    }

    /// Replaces the whole list. Writes nothing if it is unchanged.
    pub async fn set_managers(&self, managers: &BTreeMap<String, String>) -> Result<()> {
        let managers = BTreeMap::from_iter(managers.iter().map(|(name, manager)| (fold_case(name), manager.clone())));
        if self.managers().await? == managers {
            return Ok(());
        }
        let mut transaction = self.database.write().await?;
        lock_names(&mut transaction).await?;
        transaction.execute("DELETE FROM managers", values![]).await?;
        for (name, manager) in managers {
            transaction.execute("INSERT INTO managers VALUES ($1, $2)", values![name, manager]).await?;
        }
        transaction.commit().await
    }
}
