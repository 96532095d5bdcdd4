//! From a resource, and the objects that it references, to what the planner is to aim for.

use std::sync::Arc;

use async_trait::async_trait;
use tokio_util::task::AbortOnDropHandle;

use super::{Context, account, issuers::IssuerAccess, request};
use crate::{
    api::{CaBundleRef, DeletionPolicy, Failure, Reason, SecretSource, SourceId, SourceSpec, TokenRef},
    cluster::References,
    net::{Client, Net},
    registry::{Image, docker_config::StoredLogins},
    rotation::{DesiredSource, ReadySource, RotationSchedule},
    rules::settings::{DEFAULT_SCHEDULE, Settings, schedule_of_removed},
    rules::{credential::CachedCredential, template::Template},
    source::{
        self, CredentialSource, Inputs, Issuer, OpenRequest, Opened, Provider, Revokers, SourceKind,
        TokenLocation, WorkloadIdentity,
    },
    util::{hash::digest, token::Token},
};

const ASKED_PER_MINUTE: usize = 30;
const ASKED_PER_MINUTE_BY_A_TENANT: usize = 6;

/// What a spec comes to once its references are read.
pub struct ResolvedSource {
    source: Result<ReadySource, Failure>,
    pub provider: Option<Arc<dyn Provider>>,
    pub schedule: RotationSchedule,
    /// For asking the registry.
    pub client: Result<Client, Failure>,
    pub images: Vec<Image>,
}

pub struct SpecResolver {
    context: Arc<Context>,
    id: SourceId,
    /// See [`account::watch`].
    account_watch: Option<AbortOnDropHandle<()>>,
    pub inputs: CachedInputs,
    pub revokers: Revokers,
    pub resolved: ResolvedSource,
    /// The [`source::key`] of the spec that `resolved` was made from.
    source_key: String,
    /// Digests of the spec and of the references that `resolved` was made from.
    made_from: Option<(u64, u64)>,
}

/// The operator's [`Inputs`].
pub struct CachedInputs {
    pub references: References,
    pub issuers: IssuerAccess,
    pub net: Net,
}

impl SpecResolver {
    /// The source's worker is queued whenever something changes that was read for it.
    pub fn new(context: &Arc<Context>, id: SourceId) -> Self {
        let (queue, queued, namespace) = (context.workers.clone(), id.clone(), &id.resource.namespace);
        let wake = move || queue.push(queued.clone());
        let inputs = CachedInputs {
            references: References::new(context.leader.clone(), namespace.clone(), wake.clone()),
            issuers: IssuerAccess::new(context.clone(), id.resource.clone(), wake),
            net: context.net.clone(),
        };
        let unread = Failure::new(Reason::Progressing, "The spec has not been read yet.");
        let resolved = ResolvedSource {
            source: Err(unread.clone()),
            provider: None,
            schedule: DEFAULT_SCHEDULE,
            client: Err(unread),
            images: Vec::new(),
        };
        Self {
            context: context.clone(),
            account_watch: None,
            id,
            source_key: String::new(),
            inputs,
            revokers: Revokers::default(),
            resolved,
            made_from: None,
        }
    }

    /// This is asked before every action, so it reads again only what has changed. A source that the spec no
    /// longer has keeps its entry until it `may_leave`.
    pub async fn desired(&mut self, cached: &CachedCredential, may_leave: bool) -> DesiredSource {
        let (resource, spec) = (&cached.resource, &cached.resource.spec);
        let own = spec.source_named(self.id.name.as_deref());
        let sets_lifetime = own.as_ref().is_some_and(|source| source.rotation.lifetime.is_some());
        let (source_key, kind, source) = match own {
            Some(source) => {
                self.refresh(cached, &source).await;
                let kind = source::of(&source).map_or(SourceKind::Copied, CredentialSource::kind);
                (self.source_key.clone(), kind, self.resolved.source.clone())
            }
            // A removed source is shown to the planner as one that yields no log-ins, so that its last token is
            // replaced by nothing, and retired with the usual overlap.
            None if may_leave => (
                String::new(),
                SourceKind::Copied,
                Ok(ReadySource { logins: Some(Arc::default()), revision: 0 }),
            ),
            None => {
                (String::new(), SourceKind::Copied, Err(Failure::new(Reason::Progressing, "It was removed.")))
            }
        };
        let mut schedule =
            self.made_from.map_or_else(|| schedule_of_removed(&spec.rotation), |_| self.resolved.schedule);
        if let Some(provider) = &self.resolved.provider {
            let mut demand = schedule.demand(provider.longest_lifetime().is_some());
            if spec.suspend || source.is_err() {
                demand.rotation = 0.0;
            }
            schedule.slowdown = provider.slowdown(demand);
        }
        let is_tenant = cached.targeting.is_tenant();
        DesiredSource {
            source_key,
            kind,
            source,
            schedule,
            sets_lifetime,
            rotate: request::addressed_to(resource, self.id.name.as_deref()).map(str::to_owned),
            asked_per_minute: if is_tenant { ASKED_PER_MINUTE_BY_A_TENANT } else { ASKED_PER_MINUTE },
            verify: spec.verify.enabled,
            suspended: spec.suspend,
            retain: spec.deletion_policy == DeletionPolicy::Retain,
            ending: resource.metadata.deletion_timestamp.is_some(),
            generation: resource.metadata.generation,
        }
    }

    /// Where the spec has its tokens minted, even if that is not granted: tokens from before a withdrawal
    /// have to be found there. The provider is dropped here, so nothing can be minted with it.
    pub async fn search(&mut self, cached: Option<&CachedCredential>) -> Result<TokenLocation, Failure> {
        let unknown = || Failure::new(Reason::NotFound, "The spec no longer says where they are.");
        let resource = &cached.ok_or_else(unknown)?.resource;
        let spec = resource.spec.source_named(self.id.name.as_deref()).ok_or_else(unknown)?;
        let Settings { source, registries, .. } = Settings::new(&spec, &resource.spec.verify, false)?;
        let request = OpenRequest::new(&self.context.cluster_id, &self.id, &spec, &registries);
        match source.open(OpenRequest { ignores_grants: true, ..request }, &mut self.inputs).await? {
            Opened::Provider(provider) => provider.resolve(None).await?.location.ok_or_else(unknown),
            Opened::Logins(_) => Err(unknown()),
        }
    }

    async fn refresh(&mut self, cached: &CachedCredential, source: &SourceSpec<'_>) {
        let metadata = &cached.resource.metadata;
        let issuer = source::of(source)
            .and_then(CredentialSource::issuer)
            .map(|name| self.inputs.issuers.revision(name));
        let spec_digest = digest((&metadata.uid, metadata.generation));
        let made_from = (spec_digest, digest((self.inputs.references.revision(), issuer)));
        let before = self.made_from.replace(made_from);
        if before == Some(made_from) {
            return;
        }
        let resolved = Box::pin(self.resolve(cached, source)).await;
        // The provider in use knows how far its server's clock is from ours, and a new one would not.
        if before.is_none_or(|(spec, _)| spec != spec_digest) || resolved.source != self.resolved.source {
            self.revokers.set_current(resolved.provider.as_ref().and_then(|provider| provider.revoker()));
            let account =
                source::of(source).and_then(CredentialSource::account_secret).zip(resolved.provider.clone());
            self.context.report(&self.id, |report| report.account = None);
            self.account_watch = account.map(|(secret, provider)| {
                account::watch(self.context.clone(), self.id.clone(), secret, provider)
            });
            (self.resolved, self.source_key) = (resolved, source::key(source));
        } else {
            self.resolved.client = resolved.client;
        }
    }

    async fn resolve(&mut self, cached: &CachedCredential, spec: &SourceSpec<'_>) -> ResolvedSource {
        let bundle = self.inputs.references.ca_bundle(spec.ca_bundle).await;
        let mut client = bundle.clone().and_then(|bundle| bundle.client(&self.inputs.net));
        if let Some(issuer) =
            source::of(spec).and_then(CredentialSource::issuer).filter(|_| spec.ca_bundle.is_none())
        {
            client = self.inputs.issuers.client(issuer).await.map_or(client, Ok);
        }
        let is_tenant = cached.targeting.is_tenant();
        // Nothing is minted for a Secret that cannot be written, so the token in its copies lasts until it expires.
        let permitted = self
            .context
            .leader
            .cluster
            .rights
            .check_delivery(cached.resource.secret_name(), &cached.targeting);
        let settings = permitted.and_then(|()| Settings::new(spec, &cached.resource.spec.verify, is_tenant));
        let (Settings { source, registries, images, mut schedule }, template) =
            match settings.and_then(|settings| Ok((settings, Template::parse(&cached.resource.spec)?))) {
                Ok(checked) => checked,
                // The last good schedule stays, for the overlap of the tokens that are out.
                Err(failure) => {
                    let (schedule, images) = (self.resolved.schedule, self.resolved.images.clone());
                    return ResolvedSource { source: Err(failure), provider: None, schedule, client, images };
                }
            };
        let request = OpenRequest::new(&self.context.cluster_id, &self.id, spec, &registries);
        let state =
            |logins, revision: u64| Ok(ReadySource { logins, revision: digest((bundle.ok(), revision)) });
        let (source, provider) = match source.open(request, &mut self.inputs).await {
            Ok(Opened::Logins(logins)) => {
                (template.check(spec.name, &logins).and_then(|()| state(Some(Arc::new(logins)), 0)), None)
            }
            Ok(Opened::Provider(provider)) => {
                let granted = Settings::schedule(spec, is_tenant, provider.longest_lifetime());
                schedule = granted.clone().unwrap_or(schedule);
                (granted.and_then(|_| state(None, provider.revision())), Some(provider))
            }
            Err(failure) => (Err(failure), None),
        };
        ResolvedSource { source, provider, schedule, client, images }
    }
}

/// For a resource that is not served, because it is gone or cannot be read.
pub fn unserved(why: Failure) -> DesiredSource {
    DesiredSource {
        generation: None,
        source_key: String::new(),
        kind: SourceKind::Copied,
        source: Err(why),
        schedule: DEFAULT_SCHEDULE,
        sets_lifetime: false,
        rotate: None,
        asked_per_minute: 0,
        verify: false,
        suspended: false,
        retain: false,
        ending: false,
    }
}

#[async_trait]
impl Inputs for CachedInputs {
    async fn token(&mut self, reference: &TokenRef) -> Result<Token, Failure> {
        self.references.token(reference).await
    }

    async fn stored_logins(&mut self, secret: &SecretSource) -> Result<Arc<StoredLogins>, Failure> {
        self.references.stored_logins(secret).await
    }

    async fn identity(&mut self, service_account: &str) -> Result<WorkloadIdentity, Failure> {
        self.references.identity(service_account).await
    }

    async fn issuer(&mut self, name: &str) -> Result<Issuer, Failure> {
        self.issuers.open(name).await
    }

    async fn client(&mut self, ca_bundle: Option<&CaBundleRef>) -> Result<Client, Failure> {
        self.references.ca_bundle(ca_bundle).await?.client(&self.net)
    }
}
