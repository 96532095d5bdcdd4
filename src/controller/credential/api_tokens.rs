//! The API tokens that a resource's sources mint with.

use kube::Resource;

use super::{Context, overview::Overview};
use crate::{
    api::{ConditionStatus, Reason, RegistryCredential, ResourceKey, SourceSpec, TokenHealth},
    controller::channels::{TokenUse, TokenUser},
    rules::{credential::CachedCredential, rights::Rights, settings::Settings, template::Template},
    source,
};

/// An issuer's token is not among a resource's own. Nor is that of a source whose spec is invalid in any part:
/// a token that is in use is sent to be checked.
pub fn user(cached: &CachedCredential, rights: &Rights) -> Option<TokenUser> {
    let resource = &cached.resource;
    let is_valid = |source: &SourceSpec| {
        Settings::new(source, &resource.spec.verify, cached.targeting.is_tenant()).is_ok()
            && Template::parse(&resource.spec).is_ok()
    };
    let tokens = resource.spec.sources().filter_map(|it| own_token(resource, &it).filter(|_| is_valid(&it)));
    Some(TokenUser::new(resource.object_ref(&()), tokens.filter(|it| it.is_readable(rights))))
}

/// How the worst of its own tokens and stored accounts stands. `None` while one that is not known yet could be worse.
pub fn health(context: &Context, resource: &RegistryCredential, overview: &Overview) -> Option<TokenHealth> {
    let of_sources = overview.sources.iter().filter_map(|source| {
        let used = own_token(resource, &resource.spec.source_named(source.name.as_deref())?)?;
        let health = context.channels.api_tokens.health(&used, source.renewal_failure());
        let expires_at = source.snapshot.current.as_ref().and_then(|current| current.expires_at);
        Some((expires_at, health.map(|health| health.with_pulls_until(expires_at))))
    });
    let mut all: Vec<_> = of_sources.collect();
    // Of sources that share a token, the first to expire says how long pulls go on.
    all.sort_by_key(|(expires_at, _)| (expires_at.is_none(), *expires_at));
    let is_complete = all.iter().all(|(_, health)| health.is_some());
    let accounts = overview.sources.iter().filter_map(|source| Some(source.account.as_ref()?.1.clone()));
    let worst = TokenHealth::worst(all.into_iter().filter_map(|(_, health)| health).chain(accounts));
    worst.filter(|worst| is_complete || worst.status() == ConditionStatus::False)
}

/// Has an issuer's token checked when a source fails with it, so that the issuer's status agrees.
pub fn recheck_issuers(context: &Context, resource: &RegistryCredential, overview: &Overview) {
    let failing = overview.sources.iter().filter_map(|source| {
        source.renewal_failure().filter(|it| {
            matches!(it.reason, Reason::ApiTokenRejected | Reason::Unreachable | Reason::UntrustedCertificate)
        })?;
        let name = source::of(&resource.spec.source_named(source.name.as_deref())?)?.issuer()?;
        let issuer = context.caches.issuers.get(&ResourceKey::new("", name))?;
        TokenUse::of_issuer(&issuer.resource, &context.leader.cluster.namespace)
    });
    failing.for_each(|used| context.channels.api_tokens.request_check(&used));
}

fn own_token(resource: &RegistryCredential, source: &SourceSpec) -> Option<TokenUse> {
    let (token, to) = source::of(source)?.api_token()?;
    Some(TokenUse::new(resource.metadata.namespace.as_deref()?, token, &to.ok()?, source.ca_bundle))
}
