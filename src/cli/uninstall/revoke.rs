//! Taking away what is at the providers. Only tokens and runners that carry this cluster's id are touched.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Context, bail};
use futures::{StreamExt, stream};

use super::{
    inventory::{Inventory, Owner},
    release::has_our_finalizer,
};
use crate::{
    api::{Failure, Reason, SourceId, runner::RunnerCredential},
    cli::common::{
        access::LiveInputs,
        connection::Connection,
        error::{self, has_code},
        progress::Progress,
        repeats::Remark,
        resource::{Kind, Resource},
    },
    gitlab::{Destination, GitLab, runner_removal::RunnerRemoval},
    net::Net,
    registry::RegistryKey,
    rotation::state::RotationState,
    rules::runner_secret::RunnerSecret,
    source::{
        self, Inputs, OpenRequest, Opened, Provider, Retry, RevokeError, Revoker, Revokers, SourceKind,
        TokenLocation,
    },
};

const AT_ONCE: usize = 4;

pub struct Cleaner<'a> {
    pub connection: &'a Connection,
    pub net: Net,
    pub cluster_id: &'a str,
    pub operator_namespace: &'a str,
    pub id_was_given: bool,
}

/// Something that may be left at a provider.
pub struct Miss {
    pub owner: Owner,
    message: String,
    reason: Option<Reason>,
    /// False once the API token is gone or dead, as when its namespace was deleted.
    pub worth_retrying: bool,
}

impl Miss {
    fn new(owner: Owner, what: String, error: &anyhow::Error) -> Self {
        let lost =
            |failure: &Failure| matches!(failure.reason, Reason::SecretNotFound | Reason::ApiTokenRejected);
        let is_dead = |error: &RevokeError| matches!(error.retry, Retry::WithNewToken | Retry::Never);
        let hopeless = error.downcast_ref().is_some_and(lost)
            || error.downcast_ref().is_some_and(is_dead)
            || error.downcast_ref().is_some_and(|e| has_code(e, 404));
        Self {
            owner,
            message: format!("{what} may be left: {}", error::describe(error)),
            reason: (error.downcast_ref::<Failure>())
                .or(error.downcast_ref().map(|it: &RevokeError| &it.failure))
                .map(|failure| failure.reason),
            worth_retrying: !hopeless,
        }
    }

    pub fn remark(&self) -> Remark {
        let kind = format!("{:?}", (self.reason, self.worth_retrying));
        Remark { kind, subject: self.owner.1.to_string(), text: self.message.clone() }
    }
}

/// The sources that had tokens and whose state is lost, as when the operator's namespace was deleted.
pub fn unrecorded(inventory: &Inventory) -> impl Iterator<Item = (&Resource, SourceId)> {
    let minted = |it: &&Resource| it.status.expires_at.is_some() && !inventory.retains(it.kind, &it.key());
    let sources = inventory.resources.iter().filter(minted).flat_map(|resource| {
        let is_revocable = |spec: &_| source::of(spec).is_some_and(|it| it.kind() == SourceKind::Revocable);
        let specs = resource.source_specs().into_iter().filter(is_revocable);
        specs.map(move |spec| (resource, SourceId::new(&resource.key(), spec.name)))
    });
    sources.filter(|(_, id)| inventory.state(id).is_none())
}

impl Cleaner<'_> {
    pub async fn clear(&self, inventory: &Inventory, progress: &Progress) -> Vec<Miss> {
        let miss = |id: &SourceId, error| {
            Miss::new((Kind::RegistryCredential, id.resource.clone()), format!("the tokens of {id}"), &error)
        };
        let recorded = stream::iter(inventory.records.keys()).map(async |id| {
            progress.set(format!("Revoking the tokens of {id}"));
            Some(miss(id, self.clear_recorded(inventory, id, inventory.state(id)?).await.err()?))
        });
        let lost = stream::iter(unrecorded(inventory)).then(async |(resource, id)| {
            Some(miss(&id, self.clear_unrecorded(inventory, resource, &id).await.err()?))
        });
        let runners = inventory.resources.iter().filter(|resource| resource.kind == Kind::RunnerCredential);
        let runners =
            runners.filter(|one| has_our_finalizer(one) && !inventory.retains(one.kind, &one.key()));
        let runners = stream::iter(runners).map(async |resource| {
            progress.set(format!("Deleting the runner of {}", resource.key()));
            let error = self.clear_runner(inventory, resource).await.err()?;
            Some(Miss::new(
                (resource.kind, resource.key()),
                format!("the runner of {}", resource.key()),
                &error,
            ))
        });
        let secrets = inventory.runner_secrets.iter().filter(|secret| {
            let (kind, key) = (Kind::RunnerCredential, &secret.owner);
            !inventory.resource(kind, key).is_some_and(has_our_finalizer) && !inventory.retains(kind, key)
        });
        let orphans = stream::iter(secrets).then(async |secret| {
            let error = self.clear_orphan(secret).await.err()?;
            let key = secret.owner.clone();
            Some(Miss::new((Kind::RunnerCredential, key.clone()), format!("the runner of {key}"), &error))
        });
        let all = recorded.buffered(AT_ONCE).chain(lost).chain(runners.buffered(AT_ONCE)).chain(orphans);
        all.filter_map(async |miss| miss).collect().await
    }

    async fn clear_recorded(
        &self,
        inventory: &Inventory,
        id: &SourceId,
        state: &RotationState,
    ) -> anyhow::Result<()> {
        let (key, mut revokers) = (&id.resource, Revokers::default());
        if let Some(resource) = inventory.resource(Kind::RegistryCredential, key) {
            revokers
                .set_current(self.provider(resource, id).await.ok().and_then(|provider| provider.revoker()));
        }
        let (spared, mut seen, mut result) = (&inventory.spared_users(key), BTreeSet::new(), Ok(()));
        for location in state.all_locations().filter(|location| seen.insert(location.place())) {
            let sweep =
                |revoker: Arc<dyn Revoker>| async move { sweep(&*revoker, location, id, spared).await };
            let swept = revokers.call(location, &mut self.inputs(&key.namespace), sweep).await;
            result = result.and(swept.with_context(|| format!("{} in {location}", location.token_name(id))));
        }
        result
    }

    /// The default id proves nothing by itself, since a cloned cluster has its original's.
    async fn clear_unrecorded(
        &self,
        inventory: &Inventory,
        resource: &Resource,
        id: &SourceId,
    ) -> anyhow::Result<()> {
        let provider = self.provider(resource, id).await?;
        let scope = provider.resolve(None).await?;
        let Some((revoker, location)) = provider.revoker().zip(scope.location) else { return Ok(()) };
        let name = location.token_name(id);
        let listing = revoker.list(&location, Some(&name)).await?;
        let found: BTreeSet<String> =
            listing.named(&name).map(|token| location.username(&token.id)).collect();
        if !self.id_was_given
            && !found.is_empty()
            && found.is_disjoint(&inventory.delivered_users(&id.resource))
        {
            bail!(
                "nothing here shows that they are this cluster's; if they are, add --cluster-id {}",
                self.cluster_id
            );
        }
        Ok(sweep(&*revoker, &location, id, &BTreeSet::new()).await?)
    }

    async fn provider(&self, resource: &Resource, id: &SourceId) -> anyhow::Result<Arc<dyn Provider>> {
        let spec = resource.source_specs().into_iter().find(|spec| spec.name == id.name.as_deref());
        let (source, spec) =
            spec.as_ref().and_then(source::of).zip(spec).context("its spec cannot be read")?;
        let registries: Vec<_> =
            spec.registries.iter().filter_map(|key| RegistryKey::parse(key).ok()).collect();
        let request =
            OpenRequest { ignores_grants: true, ..OpenRequest::new(self.cluster_id, id, &spec, &registries) };
        match source.open(request, &mut self.inputs(resource.namespace())).await? {
            Opened::Provider(provider) => Ok(provider),
            Opened::Logins(_) => bail!("its source mints no tokens"),
        }
    }

    async fn clear_runner(&self, inventory: &Inventory, resource: &Resource) -> anyhow::Result<()> {
        let api = self.connection.within::<RunnerCredential>(resource.namespace());
        let whole = api.get(resource.name()).await.context("cannot read where it is")?;
        let (spec, mut inputs) = (&whole.spec, self.inputs(resource.namespace()));
        let http = inputs.client(spec.ca_bundle_ref.as_ref()).await?;
        // Without an API token, the runner's own token still removes it.
        let token = inputs.token(&spec.gitlab.api_token_secret_ref).await.ok();
        let gitlab = Destination::of_runner(&spec.gitlab)
            .ok()
            .zip(token)
            .map(|(to, token)| GitLab::new(http.clone(), to.base().clone(), token));
        let key = resource.key();
        let secrets = inventory.runner_secrets.iter().filter(|secret| secret.owner == key);
        let issued = secrets.filter_map(RunnerSecret::token).max_by_key(|issued| issued.record.issued_at);
        let removal = RunnerRemoval {
            cluster: self.cluster_id,
            resource: &key,
            http: &http,
            api: gitlab.as_ref(),
            issued: issued.as_ref(),
        };
        Ok(removal.clear_all(Some(&whole)).await?)
    }

    /// For a Secret whose resource was removed by force.
    async fn clear_orphan(&self, secret: &RunnerSecret) -> anyhow::Result<()> {
        let (http, issued) = (&self.net.client(None)?, secret.token());
        let removal = RunnerRemoval {
            cluster: self.cluster_id,
            resource: &secret.owner,
            http,
            api: None,
            issued: issued.as_ref(),
        };
        Ok(removal.clear_all(None).await?)
    }

    fn inputs<'a>(&'a self, namespace: &'a str) -> LiveInputs<'a> {
        LiveInputs {
            connection: self.connection,
            namespace,
            operator_namespace: self.operator_namespace,
            net: &self.net,
        }
    }
}

/// Revokes by name, which also finds a token whose minting was never recorded. `spared` holds user names.
async fn sweep(
    revoker: &dyn Revoker,
    location: &TokenLocation,
    id: &SourceId,
    spared: &BTreeSet<String>,
) -> Result<(), RevokeError> {
    let name = location.token_name(id);
    for token in revoker.list(location, Some(&name)).await?.named(&name) {
        if !spared.contains(&location.username(&token.id)) {
            revoker.revoke(location, &token.id).await?;
        }
    }
    Ok(())
}
