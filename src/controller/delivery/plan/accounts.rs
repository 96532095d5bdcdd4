//! The part of a plan that is about ServiceAccounts.

use std::collections::BTreeSet;

use tokio::task::coop::consume_budget;

use super::PlanBuilder;
use crate::{
    api::{Failure, Reason},
    controller::{
        channels::ObjectProblem,
        delivery::change::{Change, Operation, Purpose},
    },
    rules::{
        account_edit::{AccountEdit, DesiredAccount, Leftover},
        objects::CachedAccount,
    },
};

impl<'a> PlanBuilder<'a, '_> {
    /// Plans one edit for each ServiceAccount whose lists are not as the resources ask. Returns the names of the
    /// Secrets that some edit disowns.
    pub(super) async fn plan_accounts(&mut self) -> BTreeSet<String> {
        let served = self.claims.values().copied().filter(|index| self.plan.outcomes[*index].has_copy);
        let served: Vec<usize> = served.filter(|index| !self.view.specs[*index].0.is_suspended()).collect();
        let mut disowned = BTreeSet::new();
        for (name, account) in &self.view.accounts {
            let desired = self.desired_account(name, account, &served).await;
            let leftover = |secret: &str| self.leftovers.get(secret).copied().unwrap_or(Leftover::Remove);
            let specs_of = |secrets: &mut dyn Iterator<Item = &str>| {
                Vec::from_iter(BTreeSet::from_iter(secrets.filter_map(|it| self.owners.get(it)).copied()))
            };
            let (specs, operation) = match AccountEdit::new(account, &desired, leftover) {
                Some(edit) => {
                    disowned.extend(edit.disowned().map(str::to_owned));
                    let specs = specs_of(&mut edit.names());
                    (specs, Operation::EditAccount(edit, account.clone()))
                }
                None if account.blocks_applies => (Vec::new(), Operation::DisclaimAccount),
                None => continue,
            };
            self.plan.changes.push(Change { name: name.clone(), specs, operation });
        }
        disowned
    }

    /// What the `served` specs ask of one account. Where a tool keeps taking their entry out, they go without it, but
    /// only if the webhook gives pods the Secret anyway.
    async fn desired_account<'b>(
        &mut self,
        name: &str,
        account: &'b CachedAccount,
        served: &[usize],
    ) -> DesiredAccount<'b>
    where
        'a: 'b,
    {
        let is_contested = account.contested_by.is_some()
            || self.state.retries.is_account_contested(name, account, self.now);
        let may_give_way =
            is_contested && self.view.around.has_webhook && !account.enforces_mountable_secrets;
        let (mut desired, specs) = (DesiredAccount::default(), self.view.specs);
        consume_budget().await;
        for (index, credential) in served.iter().filter_map(|it| Some((*it, specs[*it].0.credential()?))) {
            consume_budget().await;
            let (target, secret) = (&credential.resource.spec.target, credential.resource.secret_name());
            let lists = &target.service_accounts;
            if !(lists.patch || lists.mountable) || !credential.targeting.selects_account(name, account) {
                continue;
            }
            desired.mountable.extend(lists.mountable.then_some(secret));
            if lists.patch && may_give_way && target.pods.inject && !account.lists(secret) {
                let rival = account.contested_by.as_deref().or(account.other_manager.as_deref());
                let rival = *desired.contested_by.insert(rival.unwrap_or("unknown"));
                let problem =
                    contest(format!("ServiceAccount {}/{name}", self.view.namespace), secret, rival);
                self.plan.outcomes[index].problem.get_or_insert((problem, Purpose::CleanUp));
            } else if lists.patch {
                desired.pull_secrets.push(secret);
            }
        }
        desired
    }
}

fn contest(object: String, secret: &str, rival: &str) -> ObjectProblem {
    let message = format!(
        "The field manager {rival} kept taking {secret} out of {object}, so regcred leaves it out, and the webhook adds \
         it to new pods. To end this, list {secret} under imagePullSecrets in the ServiceAccount's own manifest."
    );
    ObjectProblem { object, failure: Failure::new(Reason::Contested, message) }
}
