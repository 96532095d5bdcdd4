//! The requests about one Secret.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::api::Patch;

use super::{WriteOutcome, Writer};
use crate::{
    api::{ResourceKey, names},
    cluster::{ApiError, Raw, if_unchanged},
    controller::delivery::{
        change::{Change, Operation},
        on_demand::recorded_bundle,
        secret::DesiredSecret,
        state::{Comparison, LiveRead, LiveSecret},
    },
    rules::{
        adoption::foreign_entry,
        managed_fields::{DATA, blocks_applies},
        objects::CachedNamespace,
        retention::Parting,
        secret::{CachedSecret, SecretContent, has_managed_label},
        secret_patch::{Release, SecretJson, release_secret},
    },
};

const KIND: &str = "secret";

impl Writer<'_> {
    pub(super) async fn read_secret(&mut self, key: &ResourceKey) -> Result<WriteOutcome, ApiError> {
        let (queue, namespace) = (self.context.queue.clone(), self.namespace.clone());
        let watch = &self.context.leader.secret_watch;
        let subscription = watch.subscription(key.clone(), move || queue.push(namespace.clone()));
        let cached = self.context.caches.secrets.get(key);
        let secret = self.get(&key.name).await?;
        let found = self
            .remember(key, cached, secret, None)
            .map_or(LiveSecret::Nothing, |it| LiveSecret::Secret(it.into()));
        self.state.live_reads.insert(key.name.clone(), LiveRead { subscription, found });
        Ok(WriteOutcome::OnlyRead)
    }

    pub(super) async fn create_secret(
        &mut self,
        key: &ResourceKey,
        desired: &DesiredSecret<'_>,
    ) -> Result<WriteOutcome, ApiError> {
        let secret = self.count(KIND, self.create(key, desired.create(key), false).await)?;
        self.remember(key, None, Some(secret), Some(desired));
        Ok(self.announce(key))
    }

    /// Deletes the old Secret only after a dry run has shown that the new one would be accepted, were its name free.
    pub(super) async fn recreate_secret(
        &mut self,
        key: &ResourceKey,
        desired: &DesiredSecret<'_>,
        copy: &CachedSecret,
    ) -> Result<WriteOutcome, ApiError> {
        match self.create(key, desired.create(key), true).await {
            Err(error) if !error.is_conflict() => return Err(error),
            _ => self.carry_out(key, copy, Release::Delete).await?,
        };
        self.create_secret(key, desired).await
    }

    async fn create(&self, key: &ResourceKey, body: SecretJson, dry_run: bool) -> Result<Secret, ApiError> {
        let leader = &self.context.leader;
        leader.cluster.create_secret(&leader.client, key, body, dry_run).await
    }

    pub(super) async fn update_secret(
        &mut self,
        key: &ResourceKey,
        desired: &DesiredSecret<'_>,
        copy: &CachedSecret,
    ) -> Result<WriteOutcome, ApiError> {
        if desired.may_be_older_than(copy) {
            let read = recorded_bundle(&self.context.leader.cluster, desired.owner, desired.credential);
            let recorded = self.context.leader.limiters.reads.run(&desired.owner.namespace, read).await?;
            let mut logins = recorded.iter().flat_map(|recorded| &recorded.logins);
            if logins.any(|(registry, login)| desired.bundle.logins.get(registry) != Some(login)) {
                return Ok(WriteOutcome::Outdated);
            }
        }
        let body = if desired.depends_on_content_of(copy) {
            desired.update(key, copy, &self.content_of(key, copy).await?)
        } else {
            desired.update(key, copy, &SecretContent::default())
        };
        self.patch_secret(key, body, Some(desired)).await
    }

    pub(super) async fn release_secret(
        &mut self,
        key: &ResourceKey,
        copy: &CachedSecret,
        parting: Parting,
    ) -> Result<WriteOutcome, ApiError> {
        self.state.comparisons.remove(&key.name);
        let needs_content = copy.shared || parting.stays();
        let content =
            if needs_content { self.content_of(key, copy).await? } else { SecretContent::default() };
        self.carry_out(key, copy, release_secret(copy, &content, parting)).await
    }

    async fn carry_out(
        &mut self,
        key: &ResourceKey,
        copy: &CachedSecret,
        release: Release,
    ) -> Result<WriteOutcome, ApiError> {
        if let Release::Patch(body) = release {
            return self.patch_secret(key, body, None).await;
        }
        let params = if_unchanged(Some(copy.version.to_string()));
        let cached = self.context.caches.secrets.get(key);
        self.count(KIND, self.api::<Secret>().delete(&key.name, &params).await)?;
        self.remember(key, cached, None, None);
        Ok(self.announce(key))
    }

    pub(super) async fn patch_secret(
        &mut self,
        key: &ResourceKey,
        body: SecretJson,
        desired: Option<&DesiredSecret<'_>>,
    ) -> Result<WriteOutcome, ApiError> {
        let cached = self.context.caches.secrets.get(key);
        let mut secret: Secret = self.count(KIND, self.patch(&key.name, Patch::Merge(body)).await)?;
        let is_given_back = cached.as_ref().is_some_and(|cached| cached.adopted);
        if (is_given_back || desired.is_some_and(DesiredSecret::adopts))
            && blocks_applies(&secret.metadata, DATA)
        {
            // If this fails, the next plan asks for it again.
            secret = self.disclaim(&secret, names::OWNER, None).await.unwrap_or(secret);
        }
        self.remember(key, cached, Some(secret), desired);
        Ok(self.announce(key))
    }

    pub(super) async fn disclaim_secret(&mut self, key: &ResourceKey) -> Result<WriteOutcome, ApiError> {
        let cached = self.context.caches.secrets.get(key);
        let secret = match self.get::<Secret>(&key.name).await? {
            Some(live) => Some(self.disclaim(&live, names::OWNER, None).await?),
            None => None,
        };
        self.remember(key, cached, secret, None);
        Ok(WriteOutcome::Written)
    }

    /// Reads the Secret's content. Fails with a conflict if it has changed since the plan was made.
    pub(super) async fn content_of(
        &self,
        key: &ResourceKey,
        copy: &CachedSecret,
    ) -> Result<SecretContent, ApiError> {
        let (live, content) = CachedSecret::with_content(self.api::<Secret>().get(&key.name).await?.parse()?);
        let changed =
            || ApiError { code: Some(409), message: "it keeps changing".to_owned(), ..ApiError::default() };
        (live.version == copy.version).then_some(content).ok_or_else(changed)
    }

    /// Notes whether a Secret that the credential is merged into holds it already.
    pub(super) fn compare(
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

    /// Tells the readers of this Secret that it has changed. Another resource may use the copy as its source, and the
    /// cache does not announce our own writes.
    fn announce(&self, key: &ResourceKey) -> WriteOutcome {
        tracing::debug!(secret = %key, "wrote");
        self.context.leader.secret_watch.changed(key);
        WriteOutcome::Written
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
            (self.context.caches.secrets.part_for(key), reply.as_ref().is_some_and(has_managed_label));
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

    /// Reads again whatever a failed request shows to be out of date, and returns the error as it should be reported.
    pub(super) async fn refresh_after_failure(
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
        // The namespace is being deleted, or the Secret has gone. Both count as a lost race, which status does not
        // show.
        let is_stale = error.is_not_found() || error.has_cause("NamespaceTerminating");
        // Admission refuses a create, for a quota say, before the API server looks whether the name is taken.
        let may_exist = creating && !self.state.live_reads.contains_key(&key.name);
        if creating && is_stale {
            let _ = self.read_namespace().await;
        } else if error.is_conflict() || is_stale || may_exist || !error.is_refusal() {
            let _ = self.read_secret(key).await;
        }
        if is_stale { ApiError { code: Some(409), ..error } } else { error }
    }

    async fn read_namespace(&self) -> Result<(), ApiError> {
        let (cache, key) = (&self.context.caches.namespaces, ResourceKey::new("", self.namespace));
        let known = cache.get(&key);
        let api = Raw::api::<Namespace>(self.context.leader.client.clone(), None);
        match (api.get_opt(self.namespace).await?, known) {
            (Some(live), _) => {
                let cached = CachedNamespace::new(&live.parse()?, &self.context.caches.protected);
                cache.assume_and_notify(key, live.version(), cached)
            }
            (None, Some(known)) => cache.forget(&key, &known),
            (None, None) => {}
        }
        Ok(())
    }
}
