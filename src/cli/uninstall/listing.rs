//! What `uninstall` is about to do, for a person to agree to.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};

use super::inventory::Inventory;
use crate::{
    api::{ResourceKey, human_duration},
    cli::common::{FEW, Liveness, Remark, ResourceKind, condense, count, some_of},
    rotation::state::{RotationState, TokenHandle},
};

pub const MOST_NAMES: usize = 8;

#[derive(Default)]
struct Lines(Vec<String>);

impl Lines {
    /// Counts and names the things, if there are any.
    fn add(&mut self, noun: &str, outcome: &str, names: impl IntoIterator<Item = impl ToString>) {
        let names: Vec<String> = names.into_iter().map(|name| name.to_string()).collect();
        if !names.is_empty() {
            self.0.push(format!("{}{outcome}: {}", count(names.len(), noun), some_of(names, MOST_NAMES)));
        }
    }
}

pub fn describe(inventory: &Inventory, server: &str, skip_gitlab: bool, operator: &Liveness) -> String {
    let providers = match skip_gitlab {
        true => "At the providers, unless a running operator removes them, it leaves:",
        false => "From the providers:",
    };
    let sections = [
        (format!("From the cluster at {server}, this removes:"), in_cluster(inventory)),
        (providers.into(), at_providers(inventory)),
        ("It leaves:".into(), left(inventory, operator.now)),
    ];
    let mut text = String::new();
    for (heading, lines) in sections.into_iter().filter(|section| !section.1.is_empty()) {
        text += &format!("{heading}\n  {}\n", lines.join("\n  "));
    }
    if inventory.kept_copies().len() < inventory.copies.len() {
        text += "Running pods go on, but new ones will not be able to pull with those Secrets.\n";
    }
    let rights = operator.rights();
    let uncovered = inventory.copies.iter().filter(|copy| !rights.covers_secret(&copy.key)).count();
    if uncovered > 0 {
        let secrets = count(uncovered, "Secret");
        text += &format!(
            "The operator's narrow rights do not cover {secrets}, so this command uses yours for those.\n"
        );
    }
    text
}

fn in_cluster(inventory: &Inventory) -> Vec<String> {
    let mut lines = Lines::default();
    for kind in ResourceKind::NAMESPACED {
        let resources = inventory.resources.iter().filter(|resource| resource.kind == kind);
        lines.add(&kind.to_string(), "", resources.map(|resource| resource.key()));
    }
    lines.add("RegistryIssuer", "", inventory.issuers.iter().map(|issuer| issuer.name()));
    let kept = inventory.kept_copies();
    let going = || inventory.copies.iter().filter(|copy| !kept.contains(&copy.key));
    lines.add("pull Secret", "", going().filter(|copy| !copy.facts.adopted).map(|copy| &copy.key));
    let adopted = going().filter(|copy| copy.facts.adopted).map(|copy| &copy.key);
    lines.add("adoption", ", by giving the adopted Secret its own entries back", adopted);
    lines.add("runner Secret", "", runner_secrets(inventory, false));
    let accounts = inventory.accounts.iter().filter(|(key, account)| {
        account.added.iter().any(|name| !kept.contains(&ResourceKey::new(&key.namespace, name)))
    });
    lines.add("reference", " in the imagePullSecrets of ServiceAccounts", accounts.map(|(key, _)| key));
    lines.add("annotation", " that lists a namespace's grants", &inventory.told_of_grants);
    let states = (!inventory.records.is_empty()).then(|| count(inventory.records.len(), "state Secret"));
    let own = inventory.own.iter().map(|(api, name)| format!("{} {name}", api.kind));
    let own: Vec<String> = states.into_iter().chain(own).collect();
    lines.0.extend((!own.is_empty()).then(|| format!("the operator's own objects: {}", own.join(", "))));
    lines.0
}

fn at_providers(inventory: &Inventory) -> Vec<String> {
    let mut lines = Lines::default();
    let mut tokens = BTreeMap::<&str, Vec<String>>::new();
    for owner in inventory.records.keys() {
        let spared = inventory.spared_users(&owner.resource);
        for TokenHandle { location, id } in
            inventory.state(owner).into_iter().flat_map(RotationState::handles)
        {
            if !spared.contains(&location.username(id)) {
                let sign = if id.number().is_some() { "#" } else { "" };
                tokens.entry(location.token_noun()).or_default().push(format!("{sign}{id} in {location}"));
            }
        }
    }
    tokens.into_iter().for_each(|(noun, tokens)| lines.add(noun, "", tokens));
    lines.add("runner", "", runners(inventory, false));
    let unrecorded: Vec<_> = super::revoke::unrecorded(inventory).map(|(resource, _)| resource).collect();
    lines.0.extend((!unrecorded.is_empty()).then(|| format!("the tokens of {}", some_of(unrecorded, FEW))));
    lines.0
}

fn left(inventory: &Inventory, now: DateTime<Utc>) -> Vec<String> {
    let mut lines = Lines::default();
    lines.add("pull Secret", ", no longer renewed", inventory.kept_copies());
    let registries =
        inventory.resources.iter().filter(|resource| resource.kind == ResourceKind::RegistryCredential);
    let kept = registries.filter(|resource| inventory.retains(resource.kind, &resource.key()));
    let expiries = kept
        .filter_map(|one| Some(format!("{} in {}", one.key(), human_duration(one.status.expires_at? - now))));
    lines.add("token", ", with whose expiry those Secrets stop working", expiries);
    lines.add("token", " that cannot be revoked, to expire", irrevocable(inventory, now));
    lines.add("runner", "", runners(inventory, true));
    lines.add("runner Secret", "", runner_secrets(inventory, true));
    let mut remarks = Vec::new();
    for (owner, record) in &inventory.records {
        let remark = |kind: String, text| Remark { kind, subject: owner.to_string(), text };
        if let Err(fault) = &record.state {
            let text = format!("any tokens that only the state of {owner} tells of, since {fault}");
            remarks.push(remark(fault.to_string(), text));
        }
        remarks.extend(record.other_clusters.iter().map(|cluster| {
            let text = format!("the tokens that cluster {cluster} made for {owner}; if that is this one, give it in --cluster-id");
            remark(cluster.to_string(), text)
        }));
    }
    lines.0.extend(condense(remarks));
    lines.0
}

/// The current token of each expiring source, with the life that it has left.
fn irrevocable(inventory: &Inventory, now: DateTime<Utc>) -> impl Iterator<Item = String> {
    let going = inventory
        .records
        .keys()
        .filter(|id| !inventory.retains(ResourceKind::RegistryCredential, &id.resource));
    going.filter_map(move |id| {
        let token = inventory.state(id)?.current.as_ref().filter(|it| it.handle.is_none())?;
        let expiry = token.expires_at.filter(|expiry| *expiry > now)?;
        Some(format!("{id} in {}", human_duration(expiry - now)))
    })
}

fn runners(inventory: &Inventory, retained: bool) -> impl Iterator<Item = String> {
    let records = inventory.runner_secrets(retained).filter_map(|secret| secret.record.as_ref());
    records.map(|record| format!("#{} in {}", record.id, record.scope))
}

fn runner_secrets(inventory: &Inventory, retained: bool) -> impl Iterator<Item = String> {
    inventory.runner_secrets(retained).map(|secret| secret.key.to_string())
}
