//! The requests about one Secret.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, Patch, PostParams, Preconditions},
    core::Request,
};

use super::{Done, Writer};
use crate::{
    api::{ResourceKey, names},
    cluster::{ApiError, LeaderClient, call},
    controller::delivery::{
        change::{Change, Operation},
        on_demand::Recorded,
        secret::DesiredSecret,
        state::{Comparison, Found, LiveRead},
    },
    rules::{
        adoption::foreign_entry,
        objects::CachedNamespace,
        retention::Parting,
        secret::{CachedSecret, SecretContent, has_managed_label},
        secret_patch::{Release, SecretJson, reclaim_secret, release_secret, strip_secret},
    },
};

const KIND: &str = "secret";

pub async fn post_secret(
    client: &Client,
    namespace: &str,
    body: SecretJson,
    params: PostParams,
) -> kube::Result<Secret> {
    let body = serde_json::to_vec(&body).map_err(kube::Error::SerdeError)?;
    let request = Request::new(Secret::url_path(&(), Some(namespace))).create(&params, body);
    client.request(request.map_err(kube::Error::BuildRequest)?).await
}

impl Writer<'_> {
    pub(super) async fn read_secret(&mut self, key: &ResourceKey) -> Result<Done, ApiError> {
        let (wake, namespace) = (self.shared.wake.clone(), self.namespace.clone());
        let watch = &self.shared.leader.secret_watch;
        let subscription = watch.subscription(key.clone(), move || _ = wake.send(namespace.clone()));
        let cached = self.shared.caches.secrets.get(key);
        let secret = call(self.api::<Secret>().get_opt(&key.name)).await?;
        let found =
            self.remember(key, cached, secret, None).map_or(Found::Nothing, |it| Found::Secret(it.into()));
        self.state.live_reads.insert(key.name.clone(), LiveRead { subscription, found });
        Ok(Done::OnlyRead)
    }

    pub(super) async fn compare_secret(
        &mut self,
        key: &ResourceKey,
        desired: &DesiredSecret<'_>,
        copy: &CachedSecret,
    ) -> Result<Done, ApiError> {
        let content = self.content_of(key, copy).await?;
        self.compare(key, desired, copy, &content);
        Ok(Done::OnlyRead)
    }

    pub(super) async fn create_secret(
        &mut self,
        key: &ResourceKey,
        desired: &DesiredSecret<'_>,
    ) -> Result<Done, ApiError> {
        let secret =
            self.write(KIND, self.post(desired.create(&key.name), LeaderClient::post_params())).await?;
        self.remember(key, None, Some(secret), Some(desired));
        Ok(self.announce(key))
    }

    /// The old Secret goes only if a dry run shows that nothing but its name is in the new one's way.
    pub(super) async fn recreate_secret(
        &mut self,
        key: &ResourceKey,
        desired: &DesiredSecret<'_>,
        copy: &CachedSecret,
    ) -> Result<Done, ApiError> {
        let dry_run = PostParams { dry_run: true, ..LeaderClient::post_params() };
        match call(self.post(desired.create(&key.name), dry_run)).await {
            Err(error) if !error.is_conflict() => return Err(error),
            _ => self.carry_out(key, copy, Release::Delete).await?,
        };
        self.create_secret(key, desired).await
    }

    async fn post(&self, body: SecretJson, params: PostParams) -> kube::Result<Secret> {
        post_secret(&self.shared.leader.cluster.client, self.namespace, body, params).await
    }

    pub(super) async fn update_secret(
        &mut self,
        key: &ResourceKey,
        desired: &DesiredSecret<'_>,
        copy: &CachedSecret,
    ) -> Result<Done, ApiError> {
        if desired.may_be_older_than(copy) {
            let read = Recorded::read(&self.shared.leader.cluster, desired.owner, desired.credential);
            let recorded = self.shared.leader.limiters.reads.run(&desired.owner.namespace, read).await?;
            if recorded.is_ahead_of(desired.bundle) {
                return Ok(Done::Outdated);
            }
        }
        let body = if desired.depends_on_content_of(copy) {
            desired.update(copy, &self.content_of(key, copy).await?)
        } else {
            desired.update(copy, &SecretContent::default())
        };
        self.patch_secret(key, body, Some(desired)).await
    }

    pub(super) async fn release_secret(
        &mut self,
        key: &ResourceKey,
        copy: &CachedSecret,
        parting: Parting,
    ) -> Result<Done, ApiError> {
        self.state.comparisons.remove(&key.name);
        if copy.shared || parting.stays() {
            let release = release_secret(copy, &self.content_of(key, copy).await?, parting);
            self.carry_out(key, copy, release).await
        } else {
            self.carry_out(key, copy, release_secret(copy, &SecretContent::default(), parting)).await
        }
    }

    pub(super) async fn strip_secret(
        &mut self,
        key: &ResourceKey,
        copy: &CachedSecret,
    ) -> Result<Done, ApiError> {
        let body = strip_secret(copy, &self.content_of(key, copy).await?);
        self.patch_secret(key, body, None).await
    }

    pub(super) async fn reclaim_secret(
        &mut self,
        key: &ResourceKey,
        copy: &CachedSecret,
    ) -> Result<Done, ApiError> {
        self.patch_secret(key, reclaim_secret(copy), None).await
    }

    async fn carry_out(
        &mut self,
        key: &ResourceKey,
        copy: &CachedSecret,
        release: Release,
    ) -> Result<Done, ApiError> {
        if let Release::Patch(body) = release {
            return self.patch_secret(key, body, None).await;
        }
        let preconditions = Preconditions { resource_version: Some(copy.version.to_string()), uid: None };
        let params = DeleteParams::default().preconditions(preconditions);
        let cached = self.shared.caches.secrets.get(key);
        self.write(KIND, self.api::<Secret>().delete(&key.name, &params)).await?;
        self.remember(key, cached, None, None);
        Ok(self.announce(key))
    }

    async fn patch_secret(
        &mut self,
        key: &ResourceKey,
        body: SecretJson,
        desired: Option<&DesiredSecret<'_>>,
    ) -> Result<Done, ApiError> {
        let (api, patch, cached) =
            (self.api::<Secret>(), Patch::Merge(body), self.shared.caches.secrets.get(key));
        let mut secret =
            self.write(KIND, api.patch(&key.name, &LeaderClient::patch_params(), &patch)).await?;
        if cached.as_ref().is_some_and(|cached| cached.adopted)
            || secret.annotations().contains_key(names::ADOPTED)
        {
            secret = self.disclaim(secret).await;
        }
        self.remember(key, cached, Some(secret), desired);
        Ok(self.announce(key))
    }

    /// A conflict, if the Secret is no longer the version that was planned for.
    async fn content_of(&self, key: &ResourceKey, copy: &CachedSecret) -> Result<SecretContent, ApiError> {
        let (live, content) = CachedSecret::with_content(call(self.api::<Secret>().get(&key.name)).await?);
        let changed =
            || ApiError { code: Some(409), message: "it keeps changing".to_owned(), ..ApiError::default() };
        (live.version == copy.version).then_some(content).ok_or_else(changed)
    }

    fn compare(
        &mut self,
        key: &ResourceKey,
        desired: &DesiredSecret,
        copy: &CachedSecret,
        content: &SecretContent,
    ) {
        let holds = desired.is_merged_into(copy, &content.data).then_some(desired.bundle.digest);
        let foreign_entry = foreign_entry(&content.data, &desired.bundle.logins);
        let withheld = desired.withheld_from(copy, &content.data);
        let (version, trust) = (copy.version.clone(), desired.bundle.trust_digest());
        self.state
            .comparisons
            .insert(key.name.clone(), Comparison { version, trust, holds, foreign_entry, withheld });
    }

    /// The cache does not announce our own writes, and another resource may have this copy for its source.
    fn announce(&self, key: &ResourceKey) -> Done {
        tracing::debug!(secret = %key, "wrote");
        self.shared.leader.secret_watch.changed(key);
        Done::Written
    }

    /// Takes in a reply. `cached` is what the cache held before the request, and `written` what that wrote.
    fn remember(
        &mut self,
        key: &ResourceKey,
        cached: Option<Arc<CachedSecret>>,
        reply: Option<Secret>,
        written: Option<&DesiredSecret>,
    ) -> Option<CachedSecret> {
        self.state.live_reads.remove(&key.name);
        let (cache, is_watched) =
            (&self.shared.caches.secrets, reply.as_ref().is_some_and(has_managed_label));
        if !is_watched {
            cached.iter().for_each(|cached| cache.forget(key, cached));
        }
        let (secret, content) = CachedSecret::with_content(reply?);
        if is_watched {
            cache.assume(key.clone(), Some(&secret.version), secret.clone());
        }
        if let Some(desired) = written.filter(|desired| desired.merges()) {
            self.compare(key, desired, &secret, &content);
        }
        Some(secret)
    }

    /// Learns what a failed request shows to be out of date.
    pub(super) async fn look_again(
        &mut self,
        key: &ResourceKey,
        change: &Change<'_>,
        mut error: ApiError,
    ) -> ApiError {
        if let Operation::Create(desired) | Operation::Update(desired, _) | Operation::Recreate(desired, _) =
            &change.operation
        {
            error.hide(desired.bundle.passwords());
        }
        let creating = matches!(change.operation, Operation::Create(_));
        // The namespace is going, or the Secret is not as the cache has it: neither is a failure to report.
        let overtaken = error.is_not_found() || error.message.contains("because it is being terminated");
        if creating && overtaken {
            let _ = self.read_namespace().await;
        } else if error.is_conflict() || overtaken || !error.is_refusal() {
            let _ = self.read_secret(key).await;
        }
        if overtaken { ApiError { code: Some(409), ..error } } else { error }
    }

    async fn read_namespace(&self) -> Result<(), ApiError> {
        let (cache, key) = (&self.shared.caches.namespaces, ResourceKey::new("", self.namespace));
        let known = cache.get(&key);
        let api = Api::<Namespace>::all(self.shared.leader.cluster.client.clone());
        match (call(api.get_opt(self.namespace)).await?, known) {
            (Some(live), _) => {
                let cached = CachedNamespace::new(&live, &self.shared.caches.protected);
                cache.assume_and_notify(key, live.metadata.resource_version.as_deref(), cached)
            }
            (None, Some(known)) => cache.forget(&key, &known),
            (None, None) => {}
        }
        Ok(())
    }
}
