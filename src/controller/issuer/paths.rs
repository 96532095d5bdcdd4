//! Finds out whether each path of an issuer's delivering grants is a project or a group.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::{
    api::{Failure, Reason},
    cluster::{LeaderClient, References},
    controller::channels::ObjectProblem,
    gitlab::{BaseUrl, GitLab, OwnerKind},
    net::{Caller, Net, Priority},
    rules::{
        credential::CachedCredential,
        grants::{CachedIssuer, delivery::paths_of},
    },
    util::backoff::doubling,
};

const LOOK_UPS_AT_ONCE: usize = 8;
/// The look-ups of one reconcile get this long. The rest wait for the next, so that it can write what is known.
const LONGEST_ROUND: Duration = Duration::from_secs(20);
const FIRST_RETRY: Duration = Duration::from_secs(2);
/// A tenant's label can name a path that never comes to exist, and each try costs two calls.
const LONGEST_RETRY: Duration = Duration::from_secs(600);

pub struct PathKinds {
    /// In the operator's namespace.
    references: References,
    tenant: Arc<str>,
    /// The issuer's spec and references that the failures were with.
    revision: (u64, u64),
    paths: BTreeMap<String, PathState>,
}

struct PathState {
    kind: Result<OwnerKind, Failure>,
    /// When to look it up, if that is needed, and how often that has been done.
    retry: Option<(Instant, u32)>,
}

impl PathKinds {
    pub fn new(leader: &Arc<LeaderClient>) -> Self {
        let tenant = leader.cluster.namespace.clone();
        let references = References::new(leader.clone(), tenant.clone(), || ());
        Self { references, tenant, revision: (0, 0), paths: BTreeMap::new() }
    }

    pub fn kind_of(&self, path: &str) -> Option<OwnerKind> {
        self.paths.get(path)?.kind.clone().ok()
    }

    pub fn problems(&self) -> impl Iterator<Item = ObjectProblem> {
        self.paths.iter().filter_map(|(path, state)| {
            Some(ObjectProblem { object: format!("Path {path}"), failure: state.kind.clone().err()? })
        })
    }

    /// Looks up those of the `wanted` paths that are due. What an `existing` resource says of a path is taken from
    /// there, so a restart costs no call and an outage removes no source.
    pub async fn look_up(
        &mut self,
        issuer: &CachedIssuer,
        wanted: &BTreeSet<&str>,
        existing: &[Arc<CachedCredential>],
        net: &Net,
    ) {
        let (now, revision) = (Instant::now(), (issuer.revision(), self.references.revision()));
        self.paths.retain(|path, _| wanted.contains(&**path));
        for CachedCredential { resource, .. } in existing.iter().map(Arc::as_ref) {
            for (source, path, kind) in paths_of(resource).filter(|(_, path, _)| wanted.contains(&**path)) {
                let state = self.paths.entry(path).or_insert(PathState { kind: Ok(kind), retry: None });
                // A group may have taken a deleted project's path, or the other way round.
                let mut sources = resource.status.iter().flat_map(|status| &status.sources);
                if sources.any(|it| Some(&*it.name) == source && it.reason == Reason::NotFound.to_string()) {
                    state.retry.get_or_insert((now + LONGEST_RETRY / 10, u32::MAX));
                }
            }
        }
        for path in wanted {
            let kind =
                || Err(Failure::new(Reason::Progressing, format!("{path} is being looked up in GitLab.")));
            self.paths
                .entry((*path).to_owned())
                .or_insert_with(|| PathState { kind: kind(), retry: Some((now, 0)) });
        }
        let has_changed = std::mem::replace(&mut self.revision, revision) != revision;
        let is_due = |state: &PathState| state.retry.is_some_and(|(at, _)| at <= now || has_changed);
        let due: Vec<String> =
            self.paths.iter().filter(|(_, it)| is_due(it)).map(|(path, _)| path.clone()).collect();
        if due.is_empty() {
            return;
        }

        let gitlab = &self.gitlab(issuer, net).await;
        let look_ups = due.into_iter().map(|path| async move {
            let kind = async { gitlab.as_ref().map_err(Failure::clone)?.kind_of(&path).await }.await;
            (path, kind)
        });
        let round =
            stream::iter(look_ups).buffer_unordered(LOOK_UPS_AT_ONCE).take_until(sleep(LONGEST_ROUND));
        let caller = Caller { tenant: self.tenant.clone(), priority: Priority::Needed };
        for (path, kind) in caller.scope(round.collect::<Vec<_>>()).await {
            let Some(state) = self.paths.get_mut(&path) else { continue };
            let tries = state.retry.map_or(0, |(_, tries)| tries);
            let retry_at = Instant::now() + doubling(FIRST_RETRY, tries, LONGEST_RETRY);
            state.retry = kind.is_err().then_some((retry_at, tries.saturating_add(1)));
            if kind.is_ok() || state.kind.is_err() {
                state.kind = kind;
            }
        }
    }

    async fn gitlab(&mut self, issuer: &CachedIssuer, net: &Net) -> Result<GitLab, Failure> {
        let spec = &issuer.resource.spec;
        let token = self.references.token(&spec.gitlab.api_token_secret_ref).await?;
        let client = self.references.ca_bundle(spec.ca_bundle_ref.as_ref()).await?.client(net)?;
        Ok(GitLab::new(client, BaseUrl::parse(&spec.gitlab.url)?, token))
    }
}
