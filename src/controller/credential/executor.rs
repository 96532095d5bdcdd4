//! Carries out the planner's actions.

use std::sync::Arc;

use super::{Context, KIND, resolver::SpecResolver, state_store::StateStore, verify};
use crate::{
    api::{Failure, Reason, SourceId},
    net::{Caller, Priority},
    registry::{Start, Verdict},
    rotation::{
        CheckKind, RotationAction, RotationOutcome,
        state::{Credential, Time, TokenHandle},
    },
    source::{ListedToken, MintError, MintScope, Minted, Provider, RevokeError, Revoker, TokenLocation},
};

/// Whether the action serves an issuer's withdrawal, which nothing that a tenant does may hold up.
pub fn serves_withdrawal(action: &RotationAction, priority: Priority) -> bool {
    match action {
        RotationAction::Revoke(handle) => priority == Priority::Leak && handle.location.access().is_some(),
        action => matches!(action, RotationAction::Locate(_)),
    }
}

pub struct Executor<'a> {
    pub context: &'a Context,
    pub id: &'a SourceId,
    pub store: &'a mut StateStore,
    pub spec: &'a mut SpecResolver,
}

impl Executor<'_> {
    pub async fn perform(mut self, action: RotationAction, priority: Priority) -> RotationOutcome {
        let namespace = &self.id.resource.namespace;
        // A tenant can fill its own queues with calls that hang, and a withdrawal must not wait behind those.
        let tenant = if serves_withdrawal(&action, priority) {
            format!("{namespace}/issuer").into()
        } else {
            namespace.clone()
        };
        let caller = Caller { tenant, priority };
        // The largest are boxed, so that a look-up which waits for its turn does not hold their memory.
        let perform = async {
            match action {
                RotationAction::Record(state) => {
                    let result = Box::pin(self.store.save(&state)).await;
                    RotationOutcome::Recorded(state, result)
                }
                RotationAction::Resolve { previous } => RotationOutcome::Resolved(
                    async { self.provider()?.resolve(previous.as_ref()).await }.await,
                ),
                RotationAction::Mint(scope) => {
                    let result = self.mint(&scope).await;
                    RotationOutcome::Minted(scope, result)
                }
                RotationAction::Check(credential, check) => Box::pin(self.check(&credential, check)).await,
                RotationAction::Revoke(handle) => {
                    let result = self.revoke(&handle).await;
                    RotationOutcome::Revoked(handle, result)
                }
                RotationAction::Sweep { location, since } => {
                    let found = self.sweep(&location, since, priority).await.map_err(|error| error.failure);
                    RotationOutcome::Swept { location, since, found }
                }
                RotationAction::Locate(location) => {
                    let path = self.locate(&location).await;
                    RotationOutcome::Located(location, path)
                }
                RotationAction::Search => {
                    let cached = self.context.caches.resources.get(&self.id.resource);
                    RotationOutcome::Searched(Box::pin(self.spec.search(cached.as_deref())).await)
                }
            }
        };
        caller.scope(perform).await
    }

    /// The planner asks for nothing that needs one while there is none.
    fn provider(&self) -> Result<&dyn Provider, Failure> {
        let provider = self.spec.resolved.provider.as_deref();
        provider.ok_or_else(|| Failure::new(Reason::Progressing, "The source is not ready."))
    }

    async fn mint(&self, scope: &MintScope) -> Result<Minted, MintError> {
        self.context.leader.require_leadership()?;
        let result = self.provider()?.mint(scope, self.spec.resolved.schedule.lifetime).await;
        let created =
            result.as_ref().map_or_else(|error| (!error.maybe_created).then_some(false), |_| Some(true));
        self.context.leader.cluster.metrics.mint(KIND, created);
        result
    }

    async fn check(&self, credential: &Credential, check: CheckKind) -> RotationOutcome {
        let resolved = &self.spec.resolved;
        let start = if check == CheckKind::NewCandidate { Start::AtKnownRealm } else { Start::AtRegistry };
        let findings = match &resolved.client {
            Ok(client) => {
                verify::check(&self.context.prober, client, credential, &resolved.images, start).await
            }
            Err(failure) => Verdict::Unknown(failure.clone()).into(),
        };
        RotationOutcome::Checked { serial: credential.serial, findings }
    }

    async fn revoke(&mut self, TokenHandle { location, id }: &TokenHandle) -> Result<(), RevokeError> {
        self.context.leader.require_leadership()?;
        let revoke = |revoker: Arc<dyn Revoker>| async move { revoker.revoke(location, id).await };
        let result = self.spec.revokers.call(location, &mut self.spec.inputs, revoke).await;
        self.context.leader.cluster.metrics.revocation(KIND, result.is_ok());
        result.inspect_err(
            |failure| tracing::warn!(token = %id, %location, %failure, "a token could not be revoked yet"),
        )
    }

    async fn locate(&mut self, location: &TokenLocation) -> Option<String> {
        let path = |revoker: Arc<dyn Revoker>| async move { revoker.path(location).await };
        let path = self.spec.revokers.call(location, &mut self.spec.inputs, path).await;
        path.inspect_err(|failure| tracing::warn!(%location, %failure, "its path could not be read")).ok()?
    }

    async fn sweep(
        &mut self,
        location: &TokenLocation,
        since: Time,
        priority: Priority,
    ) -> Result<Vec<ListedToken>, RevokeError> {
        let (listings, name) = (&self.context.listings, &location.token_name(self.id));
        let list = |revoker: Arc<dyn Revoker>| async move {
            match priority {
                // A shared listing may be waiting in the queue as a routine call.
                Priority::Leak => revoker.list(location, Some(name)).await.map(Arc::new),
                _ => listings.get(&*revoker, location, name, since).await,
            }
        };
        let listing = self.spec.revokers.call(location, &mut self.spec.inputs, list).await?;
        Ok(listing.named(name).cloned().collect())
    }
}
