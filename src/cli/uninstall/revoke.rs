//! Taking away what is at the providers. Only tokens and runners that carry this cluster's id are touched.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Context, bail};
use futures::{StreamExt, stream};

use super::{
    inventory::{Inventory, OwnerKey},
    release::has_our_finalizer,
};
use crate::{
    api::{Failure, Reason, ResourceKey, SourceId, runner::RunnerCredential},
    cli::common::{
        AnyResource, Connection, Origins, REVOCATIONS_AT_ONCE, Remark, ResourceKind, Spinner, error,
        revoke_by_name,
    },
    gitlab::{Destination, GitLab, runner_record::IssuedToken, runner_removal::RunnerRemoval},
    rotation::state::RotationState,
    rules::runner_secret::RunnerSecret,
    source::{self, Inputs, Provider, Retry, RevokeError, Revoker, Revokers, SourceKind},
};

pub struct Cleaner<'a> {
    pub connection: &'a Connection,
    pub origins: &'a Origins,
    pub inventory: &'a Inventory,
    pub cluster_id: &'a str,
    pub id_was_given: bool,
}

/// Something that may be left at a provider.
pub struct Unrevoked {
    pub owner: OwnerKey,
    message: String,
    reason: Option<Reason>,
    /// False once the API token is gone or dead, as when its namespace was deleted.
    pub worth_retrying: bool,
}

impl Unrevoked {
    fn new(kind: ResourceKind, key: &ResourceKey, what: String, error: anyhow::Error) -> Self {
        let (failure, refusal) = (error.downcast_ref::<Failure>(), error.downcast_ref::<RevokeError>());
        let is_hopeless = failure
            .is_some_and(|it| matches!(it.reason, Reason::SecretNotFound | Reason::ApiTokenRejected))
            || refusal.is_some_and(|it| matches!(it.retry, Retry::WithNewToken | Retry::Never));
        Self {
            owner: (kind, key.clone()),
            message: format!("{what} may be left: {}", error::describe(&error)),
            reason: failure.or(refusal.map(|it| &it.failure)).map(|failure| failure.reason),
            worth_retrying: !is_hopeless,
        }
    }

    pub fn remark(&self) -> Remark {
        let kind = format!("{:?}", (self.reason, self.worth_retrying));
        Remark { kind, subject: self.owner.1.to_string(), text: self.message.clone() }
    }
}

/// The sources that had tokens and whose state is lost, as when the operator's namespace was deleted.
pub fn unrecorded(inventory: &Inventory) -> impl Iterator<Item = (&AnyResource, SourceId)> {
    let minted = |it: &&AnyResource| it.status.expires_at.is_some() && !inventory.retains(it.kind, &it.key());
    let sources = inventory.resources.iter().filter(minted).flat_map(|resource| {
        let is_revocable = |spec: &_| source::of(spec).is_some_and(|it| it.kind() == SourceKind::Revocable);
        let specs = resource.source_specs(None).into_iter().filter(is_revocable);
        specs.map(move |spec| (resource, SourceId::new(&resource.key(), spec.name)))
    });
    sources.filter(|(_, id)| inventory.state(id).is_none())
}

/// The runners to delete, each with its token if a Secret still has it. Only a resource that still has our finalizer is
/// given: any other was removed by force, and its Secrets are all that is left of it.
fn runners(
    inventory: &Inventory,
) -> impl Iterator<Item = (ResourceKey, Option<&AnyResource>, Option<IssuedToken>)> {
    let kind = ResourceKind::RunnerCredential;
    let resources = inventory.resources.iter().filter(move |it| it.kind == kind && has_our_finalizer(it));
    let of_resources = resources.filter(move |it| !inventory.retains(kind, &it.key())).map(|resource| {
        let secrets = inventory.runner_secrets.iter().filter(|secret| secret.owner == resource.key());
        let newest = secrets.filter_map(RunnerSecret::token).max_by_key(|issued| issued.record.issued_at);
        (resource.key(), Some(resource), newest)
    });
    let is_orphan =
        move |it: &&RunnerSecret| !inventory.resource(kind, &it.owner).is_some_and(has_our_finalizer);
    of_resources.chain(
        inventory.runner_secrets(false).filter(is_orphan).map(|it| (it.owner.clone(), None, it.token())),
    )
}

impl Cleaner<'_> {
    pub async fn clear(&self, progress: &Spinner) -> Vec<Unrevoked> {
        let inventory = self.inventory;
        let leftover = |id: &SourceId, error| {
            let what = format!("the tokens of {id}");
            Unrevoked::new(ResourceKind::RegistryCredential, &id.resource, what, error)
        };
        let recorded = stream::iter(inventory.records.keys()).map(async |id| {
            progress.set(format!("Revoking the tokens of {id}"));
            Some(leftover(id, self.clear_recorded(id, inventory.state(id)?).await.err()?))
        });
        let lost = stream::iter(unrecorded(inventory)).then(async |(resource, id)| {
            Some(leftover(&id, self.clear_unrecorded(resource, &id).await.err()?))
        });
        let runners = stream::iter(runners(inventory)).map(async |(key, resource, issued)| {
            progress.set(format!("Deleting the runner of {key}"));
            let error = self.clear_runner(&key, resource, issued).await.err()?;
            Some(Unrevoked::new(ResourceKind::RunnerCredential, &key, format!("the runner of {key}"), error))
        });
        let all =
            recorded.buffered(REVOCATIONS_AT_ONCE).chain(lost).chain(runners.buffered(REVOCATIONS_AT_ONCE));
        all.filter_map(async |leftover| leftover).collect().await
    }

    async fn clear_recorded(&self, id: &SourceId, state: &RotationState) -> anyhow::Result<()> {
        let (key, mut revokers) = (&id.resource, Revokers::default());
        if let Some(resource) = self.inventory.resource(ResourceKind::RegistryCredential, key) {
            revokers.set_current(self.provider(resource, id).await.ok().and_then(|it| it.revoker()));
        }
        let (spared, mut seen, mut result) = (&self.inventory.spared_users(key), BTreeSet::new(), Ok(()));
        for location in state.all_locations().filter(|location| seen.insert(location.place())) {
            let sweep = |revoker: Arc<dyn Revoker>| async move {
                revoke_by_name(&*revoker, location, id, spared).await.map(drop)
            };
            let swept = revokers.call(location, &mut self.origins.inputs(&key.namespace), sweep).await;
            result = result.and(swept.with_context(|| format!("{} in {location}", location.token_name(id))));
        }
        result
    }

    /// Finds the tokens by their name. The default cluster id in that name proves nothing, since a cloned cluster has
    /// its original's, so one of the tokens must also be in a Secret here.
    async fn clear_unrecorded(&self, resource: &AnyResource, id: &SourceId) -> anyhow::Result<()> {
        let provider = self.provider(resource, id).await?;
        let scope = provider.resolve(None).await?;
        let Some((revoker, location)) = provider.revoker().zip(scope.location) else { return Ok(()) };
        let name = location.token_name(id);
        let listing = revoker.list(&location, Some(&name)).await?;
        let found: BTreeSet<String> =
            listing.named(&name).map(|token| location.username(&token.id)).collect();
        let (cluster, delivered) = (self.cluster_id, self.inventory.delivered_users(&id.resource));
        if !self.id_was_given && !found.is_empty() && found.is_disjoint(&delivered) {
            bail!("nothing here shows that they are this cluster's; if they are, add --cluster-id {cluster}");
        }
        Ok(revoke_by_name(&*revoker, &location, id, &BTreeSet::new()).await.map(drop)?)
    }

    async fn provider(&self, resource: &AnyResource, id: &SourceId) -> anyhow::Result<Arc<dyn Provider>> {
        let spec = resource.source_specs(None).into_iter().find(|spec| spec.name == id.name.as_deref());
        self.origins.provider(self.cluster_id, id, &spec.context("its spec cannot be read")?).await
    }

    async fn clear_runner(
        &self,
        key: &ResourceKey,
        resource: Option<&AnyResource>,
        issued: Option<IssuedToken>,
    ) -> anyhow::Result<()> {
        let mut inputs = self.origins.inputs(&key.namespace);
        let (mut http, mut api, mut whole) = (inputs.client(None).await?, None, None);
        if resource.is_some() {
            // Read again for its status, which lists every place where it has had a runner.
            let found = self.connection.within::<RunnerCredential>(&key.namespace).get(&key.name).await;
            let failure = Failure::new(Reason::NotFound, "its RunnerCredential is gone");
            let found = found.context("cannot read where it is")?;
            let found = found.ok_or(RevokeError { failure, retry: Retry::Never })?;
            let spec = &whole.insert(found).spec;
            http = inputs.client(spec.ca_bundle_ref.as_ref()).await?;
            // Without an API token, the runner's own token still removes it.
            let token = inputs.token(&spec.gitlab.api_token_secret_ref).await.ok();
            let destination = Destination::of_runner(&spec.gitlab).ok();
            api =
                destination.zip(token).map(|(to, token)| GitLab::new(http.clone(), to.base().clone(), token));
        }
        let (cluster, api, issued) = (self.cluster_id, api.as_ref(), issued.as_ref());
        let removal = RunnerRemoval { cluster, resource: key, http: &http, api, issued };
        Ok(removal.clear_all(whole.as_ref()).await?)
    }
}
