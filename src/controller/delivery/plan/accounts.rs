//! The part of a plan that is about ServiceAccounts.

use std::collections::BTreeSet;

use tokio::task::coop::consume_budget;

use super::PlanBuilder;
use crate::{
    controller::delivery::change::{Change, Operation},
    rules::account_edit::{AccountEdit, Leftover},
};

impl<'a> PlanBuilder<'a, '_> {
    /// Plans one edit for each ServiceAccount whose list is not as the resources ask. Returns the names of the
    /// Secrets that some edit disowns.
    pub(super) async fn plan_accounts(&mut self) -> BTreeSet<String> {
        let served = self.claims.values().filter(|index| self.plan.outcomes[**index].has_copy);
        let patching: Vec<_> = (served.filter_map(|index| self.view.specs[*index].0.credential()))
            .filter(|it| it.resource.spec.target.service_accounts.patch && !it.resource.spec.suspend)
            .collect();
        let leftover = |secret: &str| self.leftovers.get(secret).copied().unwrap_or(Leftover::Remove);
        let mut disowned = BTreeSet::new();
        for (name, account) in &self.view.accounts {
            let mut wanted = Vec::new();
            for credential in &patching {
                consume_budget().await;
                if credential.targeting.selects_account(name, account) {
                    wanted.push(credential.resource.secret_name());
                }
            }
            consume_budget().await;
            let Some(edit) = AccountEdit::new(account, &wanted, leftover) else { continue };
            disowned.extend(edit.disown.iter().map(str::to_owned));
            let specs: BTreeSet<_> = edit.names().filter_map(|it| self.owners.get(it)).copied().collect();
            let operation = Operation::EditAccount(edit, account.clone());
            self.plan.changes.push(Change { name: name.clone(), specs: Vec::from_iter(specs), operation });
        }
        disowned
    }
}
