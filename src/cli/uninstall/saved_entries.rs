//! Whether the entries that adopted Secrets get back still work. After a migration they are often revoked.

use std::{collections::HashMap, time::Duration};

use futures::{StreamExt, stream};

use super::{
    inventory::{Copy, Inventory},
    listing::MOST_NAMES,
};
use crate::{
    api::{Reason, ResourceKey},
    cli::common::{
        access,
        connection::Connection,
        output::count,
        progress::Progress,
        resource::{Kind, Resource},
    },
    net::{Client, Net},
    registry::{Login, ProbeTarget, Prober, RegistryKey, Verdict},
    rules::adoption::displaced_logins,
    util::hash::digest,
};

const AT_ONCE: usize = 8;
const PATIENCE: Duration = Duration::from_secs(10);

/// One log-in for one host, and the Secrets that get it back.
struct Saved<'a> {
    host: RegistryKey,
    login: Login,
    copies: Vec<&'a Copy>,
}

/// One warning for the entries that are refused, and one for those that could not be tried.
pub async fn warnings(connection: &Connection, inventory: &Inventory, net: &Net) -> Vec<String> {
    let (_progress, prober) = (Progress::start("Trying the entries that would be put back"), Prober::new());
    let saved = saved(inventory);
    let checks = saved.iter().map(async |saved| {
        let check = async {
            let client = client(connection, inventory, &saved.copies.first()?.owner, net).await?;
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
    let warning = |mut names: Vec<String>, fate: &str| {
        names.sort();
        let more = if names.len() > MOST_NAMES { " and more" } else { "" };
        let secrets = count(names.len(), "adopted Secret");
        names.truncate(MOST_NAMES);
        (!names.is_empty()).then(|| {
            format!(
                "{secrets} would get back a log-in that {fate}: {}{more}. To leave regcred's entries there until \
                 you have stored new ones, use --keep-secrets.",
                names.join(", ")
            )
        })
    };
    warning(dead, "no longer works").into_iter().chain(warning(untried, "could not be tried")).collect()
}

fn saved(inventory: &Inventory) -> Vec<Saved<'_>> {
    let (kept, mut saved) = (inventory.kept_copies(), HashMap::new());
    let is_given_back = |copy: &&Copy| copy.facts.adopted && !kept.contains(&copy.key);
    for copy in inventory.copies.iter().filter(is_given_back) {
        for (key, login) in displaced_logins(&copy.content.data) {
            let Ok(host) = RegistryKey::parse(key.host()) else { continue };
            // Anyone can forge the marks, and must not thereby choose whom this machine calls.
            if !inventory.has_entry_for(&copy.owner, &key) {
                continue;
            }
            let identity = digest((&host, &login.username, login.password.expose()));
            let known = saved.entry(identity).or_insert(Saved { host, login, copies: Vec::new() });
            if known.copies.last().is_none_or(|last| last.key != copy.key) {
                known.copies.push(copy);
            }
        }
    }
    saved.into_values().collect()
}

/// It trusts what the resource trusts.
async fn client(
    connection: &Connection,
    inventory: &Inventory,
    owner: &ResourceKey,
    net: &Net,
) -> Option<Client> {
    let sources = inventory.resource(Kind::RegistryCredential, owner).map(Resource::source_specs);
    let reference = sources.into_iter().flatten().find_map(|source| source.ca_bundle);
    let bundle = access::stored_ca_bundle(connection, &owner.namespace, reference).await;
    bundle.unwrap_or_default().client(net).ok()
}
