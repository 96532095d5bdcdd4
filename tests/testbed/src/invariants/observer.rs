//! Feeds a [`History`] from watches, and looks out for targets whose token has died.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use chrono::Utc;
use futures::StreamExt;
use kube::Client;
use kube::runtime::watcher::{self, Event};
use tokio::task::JoinSet;

use super::Invariant;
use super::history::{self, Delivery, History, Sighting};
use super::rules::is_ours;
use super::wishes::namespace_of;
use crate::gitlab::GitLab;
use crate::{Cluster, Object, millis, object};

pub(super) const STATE: &str = "regcred.dev/state=true";
const KINDS: [&str; 6] =
    ["RegistryCredential", "RegistryIssuer", "RunnerCredential", "Namespace", "Secret", "Lease"];

type Shared = Arc<Mutex<History>>;

pub(crate) struct Observer {
    history: Shared,
    _tasks: JoinSet<()>,
}

impl Observer {
    pub fn start(cluster: &Cluster, gitlab: GitLab) -> Self {
        let client = cluster.client();
        let (history, mut tasks) = (Shared::default(), JoinSet::new());
        for kind in KINDS {
            let (client, history, mut restores) = (client.clone(), history.clone(), cluster.restores());
            tasks.spawn(async move {
                loop {
                    tokio::select! {
                        () = follow(client.clone(), kind, history.clone()) => return,
                        Ok(()) = restores.changed() => {}
                    }
                }
            });
        }
        let (mut restores, shared) = (cluster.restores(), history.clone());
        tasks.spawn(async move {
            while restores.changed().await.is_ok() {
                shared.lock().unwrap().saw_restore();
            }
        });
        tasks.spawn(look_for_dead_tokens(client, gitlab, history.clone()));
        Self { history, _tasks: tasks }
    }

    pub(super) fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap()
    }
}

async fn follow(client: Client, kind: &'static str, history: Shared) {
    let events = watcher::watcher(object::api(&client, kind, ""), watcher::Config::default());
    let (mut events, mut listed) = (std::pin::pin!(events), BTreeSet::new());
    while let Some(event) = events.next().await {
        let (object, sighting) = match event {
            Ok(Event::Apply(object)) => (object, Sighting::Changed),
            Ok(Event::InitApply(object)) => (object, Sighting::Listed),
            Ok(Event::Delete(object)) => (object, Sighting::Deleted),
            Ok(Event::Init) => {
                listed.clear();
                continue;
            }
            Ok(Event::InitDone) => {
                history.lock().unwrap().timeline.saw_list(kind, &listed, Utc::now());
                continue;
            }
            Err(_) => {
                history.lock().unwrap().timeline.blind.push(Utc::now());
                tokio::time::sleep(millis(500)).await;
                continue;
            }
        };
        let object = serde_json::to_value(object).unwrap_or_default();
        listed.extend((sighting == Sighting::Listed).then(|| history::key(&object)));
        history.lock().unwrap().saw(kind, &object, sighting, Utc::now());
    }
}

async fn look_for_dead_tokens(client: Client, gitlab: GitLab, history: Shared) {
    loop {
        tokio::time::sleep(millis(200)).await;
        let holders: BTreeMap<String, Delivery> = {
            let history = history.lock().unwrap();
            let expected_to_work = |copy: &&Delivery| {
                history.resources.get(&copy.owner).is_some_and(|it| !it.was_suspended && !it.asked_to_revoke)
                    && !history.frozen.contains(namespace_of(&copy.secret))
            };
            let copies = history.copies.values().filter(expected_to_work);
            let holders: BTreeMap<_, _> =
                copies.flat_map(|copy| copy.passwords.iter().map(move |it| (it, copy))).collect();
            holders.into_iter().map(|(password, copy)| (password.clone(), copy.clone())).collect()
        };
        for (password, copy) in holders {
            let token = gitlab.token_by_password(&password);
            let Some(token) = token.filter(|it| is_ours(it) && !it.live && it.revoked_at.is_none()) else {
                continue;
            };
            let Ok(in_use) = still_serves(&client, &copy, &password).await else { continue };
            let mut history = history.lock().unwrap();
            if history.copies.get(&copy.secret).is_some_and(|now| now.version == copy.version) {
                history.copies.remove(&copy.secret);
            }
            if in_use {
                let death = token.deleted_at.or(token.expires_at).unwrap_or_default();
                let detail = format!("{} held token {}, which was dead by {death}", copy.secret, token.id);
                history.breach(Invariant::ValidToken, copy.owner, detail);
            }
        }
    }
}

/// Reads live, after the token was seen dead, so that a watch that lags accuses nobody.
async fn still_serves(client: &Client, copy: &Delivery, password: &str) -> Result<bool> {
    let read = async |kind, key: &str| {
        let (namespace, name) = key.split_once('/').unwrap_or(("", key));
        let object = Object::new(client, kind, namespace, name).try_get().await?;
        anyhow::Ok(object.filter(|object| object["metadata"]["deletionTimestamp"].is_null()))
    };
    let namespace = namespace_of(&copy.secret);
    Ok(read("Secret", &copy.secret)
        .await?
        .is_some_and(|it| history::passwords(&it).iter().any(|it| it == password))
        && read("Namespace", namespace).await?.is_some()
        && read("RegistryCredential", &copy.owner).await?.is_some_and(|resource| {
            let rotate = crate::text(&resource["metadata"]["annotations"]["regcred.dev/rotate"]);
            resource["spec"]["suspend"] != true && !rotate.starts_with("revoke:")
        }))
}
