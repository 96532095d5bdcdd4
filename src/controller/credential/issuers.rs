//! One source's view of the RegistryIssuers.

use std::{sync::Arc, time::Duration};

use super::Context;
use crate::{
    api::{Failure, Reason, ResourceKey},
    cluster::References,
    net::Client,
    rules::grants::{Applicant, Standing, delivery::paths_of},
    source::{GrantQuery, GrantedAccess, Grants, Issuer},
    util::hash::digest,
};

/// Only sources that name an issuer wait for the list, so a missing CRD or right stops no other.
const LISTING_TAKES: Duration = Duration::from_secs(10);

pub struct IssuerAccess {
    context: Arc<Context>,
    resource: ResourceKey,
    /// In the operator's namespace.
    references: References,
}

impl IssuerAccess {
    pub fn new(
        context: Arc<Context>,
        resource: ResourceKey,
        on_change: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        let references =
            References::new(context.leader.clone(), context.leader.cluster.namespace.clone(), on_change);
        Self { context, resource, references }
    }

    /// While this stays the same, [`Self::open`] would give what it gave.
    pub fn revision(&self, name: &str) -> u64 {
        digest((self.applicant(name).map(|it| it.revision()).ok(), self.references.revision()))
    }

    pub async fn open(&mut self, name: &str) -> Result<Issuer, Failure> {
        if tokio::time::timeout(LISTING_TAKES, self.context.caches.issuers.filled()).await.is_err() {
            let message = "The operator cannot list RegistryIssuers. Install their CRD and its rights, which come \
                           with its manifests.";
            return Err(Failure::new(Reason::IssuerNotFound, message));
        }
        let applicant = self.applicant(name)?;
        let spec = &applicant.issuer.resource.spec;
        let token = self.references.token(&spec.gitlab.api_token_secret_ref).await;
        let bundle = self.references.ca_bundle(spec.ca_bundle_ref.as_ref()).await;
        let revision = digest((applicant.revision(), bundle.as_ref().ok()));
        let api = token.and_then(|token| Ok((token, bundle?.client(&self.context.net)?)));
        Ok(Issuer { url: spec.gitlab.url.clone(), revision, api, grants: Arc::new(applicant) })
    }

    /// With the issuer's trust roots.
    pub async fn client(&mut self, name: &str) -> Option<Client> {
        let issuer = self.applicant(name).ok()?.issuer;
        let bundle = self.references.ca_bundle(issuer.resource.spec.ca_bundle_ref.as_ref()).await;
        bundle.ok()?.client(&self.context.net).ok()
    }

    /// Why a token that was granted no longer is. An issuer that is missing withdraws nothing.
    pub fn denial(&self, access: &GrantedAccess) -> Option<Failure> {
        let query = GrantQuery { path: Some(&access.path), scopes: &access.scopes, lifetime: None };
        self.applicant(&access.issuer).ok()?.check(&query).err()
    }

    fn applicant(&self, name: &str) -> Result<Applicant, Failure> {
        applicant(&self.context, &self.resource, name)
    }
}

pub fn applicant(context: &Context, resource: &ResourceKey, issuer: &str) -> Result<Applicant, Failure> {
    let namespace = &resource.namespace;
    let standing = match context.caches.resources.get(resource).filter(|it| it.delivered_by().is_some()) {
        Some(it) => Standing::Delivery(paths_of(&it.resource).map(|(_, path, _)| path).collect()),
        None => Standing::of(namespace, &context.leader.cluster.namespace),
    };
    let unseen = || Failure::new(Reason::Progressing, "The resource's namespace has not been seen yet.");
    Ok(Applicant {
        issuer: context
            .caches
            .issuers
            .get(&ResourceKey::new("", issuer))
            .ok_or_else(|| Issuer::not_found(issuer))?,
        name: namespace.clone(),
        namespace: context.caches.namespace(namespace).ok_or_else(unseen)?,
        standing,
    })
}
