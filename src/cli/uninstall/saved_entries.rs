//! Whether the entries that adopted Secrets get back still work. After a migration they are often revoked.

use std::{collections::HashMap, time::Duration};

use futures::{StreamExt, stream};

use super::{
    inventory::{DeliveredCopy, Inventory},
    listing::MOST_NAMES,
};
use crate::{
    api::Reason,
    cli::common::{Origins, ResourceKind, Spinner, count},
    registry::{Login, ProbeTarget, Prober, RegistryKey, Verdict},
    rules::adoption::displaced_logins,
    source::Inputs,
    util::hash::digest,
};

const AT_ONCE: usize = 8;
const PATIENCE: Duration = Duration::from_secs(10);

/// One log-in for one host, and the Secrets that get it back.
struct SavedLogin<'a> {
    host: RegistryKey,
    login: Login,
    copies: Vec<&'a DeliveredCopy>,
}

/// One warning for the entries that are refused, and one for those that could not be tried.
pub async fn warnings(origins: &Origins, inventory: &Inventory) -> Vec<String> {
    let (_progress, prober) = (Spinner::start("Trying the entries that would be put back"), Prober::new());
    let saved = saved(inventory);
    let checks = saved.iter().map(async |saved| {
        let check = async {
            // The client trusts the certificates that the resource trusts.
            let owner = &saved.copies.first()?.owner;
            let resource = inventory.resource(ResourceKind::RegistryCredential, owner);
            let ca_bundle =
                resource.and_then(|it| it.source_specs(None).iter().find_map(|spec| spec.ca_bundle));
            let client = origins.inputs(&owner.namespace).client(ca_bundle).await.ok()?;
            Some(prober.check(&client, &ProbeTarget::Registry(saved.host.clone()), Some(&saved.login)).await)
        };
        (saved, tokio::time::timeout(PATIENCE, check).await.ok().flatten())
    });
    let (mut dead, mut untried) = (Vec::new(), Vec::new());
    for (saved, verdict) in stream::iter(checks).buffered(AT_ONCE).collect::<Vec<_>>().await {
        let list = match verdict {
            Some(Verdict::Rejected(failure)) if failure.reason == Reason::LoginRefused => &mut dead,
            Some(verdict) if verdict.is_let_in() => continue,
            _ => &mut untried,
        };
        list.extend(saved.copies.iter().map(|copy| format!("{} ({})", copy.key, saved.host)));
    }
    let warning = |mut names: Vec<String>, outcome: &str| {
        names.sort();
        let more = if names.len() > MOST_NAMES { " and more" } else { "" };
        let secrets = count(names.len(), "adopted Secret");
        names.truncate(MOST_NAMES);
        (!names.is_empty()).then(|| {
            format!(
                "{secrets} would get back a log-in that {outcome}: {}{more}. To leave regcred's entries there until \
                 you have stored new ones, use --keep-secrets.",
                names.join(", ")
            )
        })
    };
    warning(dead, "no longer works").into_iter().chain(warning(untried, "could not be tried")).collect()
}

fn saved(inventory: &Inventory) -> Vec<SavedLogin<'_>> {
    let (kept, mut saved) = (inventory.kept_copies(), HashMap::new());
    let is_given_back = |copy: &&DeliveredCopy| copy.facts.adopted && !kept.contains(&copy.key);
    for copy in inventory.copies.iter().filter(is_given_back) {
        for (key, login) in displaced_logins(&copy.content.data) {
            let Ok(host) = RegistryKey::parse(key.host()) else { continue };
            // Anyone can forge the marks, and must not thereby choose whom this machine calls.
            if !inventory.has_entry_for(&copy.owner, &key) {
                continue;
            }
            let identity = digest((&host, &login.username, login.password.expose()));
            let known = saved.entry(identity).or_insert(SavedLogin { host, login, copies: Vec::new() });
            if known.copies.last().is_none_or(|last| last.key != copy.key) {
                known.copies.push(copy);
            }
        }
    }
    saved.into_values().collect()
}
