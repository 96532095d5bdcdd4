//! What regcred does where it is installed: which Secrets it keeps, and which it gives a new pod. Pure.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::{
    known_resource::{KnownResource, KnownSource},
    remedy,
};
use crate::{
    api::{RegistryCredential, ResourceKey, human_duration, names},
    cli::common::{Liveness, OperatorState},
    diagnosis::{Coverage, ObservedNamespace, ObservedSecret, Obstacle, SecretOwner, Subject},
    registry::{Image, ImageSet},
    rules::{
        consent::Accepts, grants::Entitlement, injection::NewPod, labels::opts_out, objects::CachedNamespace,
        rights::Rights, secret::CachedSecret, targeting::Reach,
    },
    source,
};

pub struct Installation {
    /// Those that could be read; none where the operator is not installed.
    resources: BTreeMap<ResourceKey, KnownResource>,
    /// False only if the operator's webhook is known not to be registered, or not to answer.
    webhook: bool,
    rights: Rights,
    down: Option<Obstacle>,
}

impl Installation {
    /// Without `operator`, it is taken to run in its usual namespace.
    pub fn new(resources: Vec<RegistryCredential>, webhook: bool, operator: Option<&Liveness>) -> Self {
        let rights = operator.map_or_else(|| Rights::wide(names::DEFAULT_NAMESPACE), Liveness::rights);
        let operator_namespace = &rights.operator_namespace;
        let resources = resources
            .into_iter()
            .filter(|it| it.metadata.deletion_timestamp.is_none() && it.spec.target.secret.is_for_pods());
        let resources: BTreeMap<_, _> =
            resources.map(|it| (ResourceKey::of(&it), KnownResource::new(it, operator_namespace))).collect();
        let evidence = operator.and_then(|operator| match (operator.state, operator.last_seen) {
            (OperatorState::Running, _) => None,
            (OperatorState::Down, Some(seen)) => Some(format!("It last renewed its Lease {} ago.", human_duration(operator.now - seen))),
            (OperatorState::Down, None) => Some("It has never taken its Lease.".to_owned()),
            (OperatorState::Unknown, _) => (resources.iter().find(|(_, it)| it.is_overdue(operator.now)))
                .map(|(key, _)| format!("The next token of RegistryCredential {key} is overdue, and its status does not say why.")),
        });
        let down = evidence
            .map(|evidence| Obstacle::OperatorDown { namespace: operator_namespace.to_string(), evidence });
        Self { resources, webhook: webhook && down.is_none(), rights, down }
    }

    /// Notes at each container which resource is meant for its image, and how else regcred could serve it.
    pub fn cover(&self, subject: &mut Subject, namespace: &ObservedNamespace, entitlements: &[Entitlement]) {
        let (home, account) = (&subject.workload.namespace, namespace.account(&subject.service_account));
        // The opt-out is kept apart, to tell a resource that only it keeps out from one that does not target here.
        let mut labelled = CachedNamespace::new(&namespace.object, &Default::default());
        let is_ignored = std::mem::take(&mut labelled.opts_out);
        let mut consenting = namespace.object.clone();
        consenting.annotations_mut().insert(Accepts::AnySecret.annotation().to_owned(), "*".to_owned());
        let consenting =
            CachedNamespace { opts_out: false, ..CachedNamespace::new(&consenting, &Default::default()) };
        let of_resource = |image: &Image, key: &ResourceKey, resource: &KnownResource| {
            let (credential, spec) = (&resource.credential, &resource.credential.resource.spec);
            let is_idle = self.down.is_some() || spec.suspend;
            let unread = || resource.unread_source().filter(|_| is_idle).map(|source| (source, true));
            let (source, whole_registry) = resource.source_for(image).or_else(unread)?;
            let secret = credential.resource.secret_name();
            let is_named = subject.pull_secrets.iter().any(|name| name == secret);
            let of_namespace = resource.namespace_obstacle(
                home,
                &labelled,
                namespace.contents_for(key),
                is_ignored,
                &consenting,
            );
            let obstacle = of_namespace.or_else(|| match self.stoppage(resource, source, home) {
                stoppage if is_named => stoppage,
                _ if account.opts_out => Some(Obstacle::AccountIgnored),
                _ if !credential.targeting.selects_account(&subject.service_account, &account) => {
                    Some(Obstacle::AccountNotSelected)
                }
                stoppage => stoppage.or(opts_out(&subject.labels).then_some(Obstacle::PodIgnored)),
            });
            let is_outside =
                credential.targeting.reach(home, &labelled, namespace.contents_for(key)) == Reach::Outside;
            // A resource that was made for another team's grant cannot be widened.
            if is_outside && credential.delivered_by().is_some() {
                return None;
            }
            // A tenant's log-in for a whole registry says nothing about another tenant's pods.
            let is_unrelated = is_outside && whole_registry && credential.targeting.is_tenant() && !is_named;
            let on_demand = credential.is_on_demand();
            let rank =
                (is_outside, !on_demand || obstacle.is_some(), !is_named, whole_registry, obstacle.is_none());
            let (resource, secret) = (key.clone(), secret.to_owned());
            let how_to_grant = source.how_to_grant.clone();
            let coverage = Coverage { resource, secret, whole_registry, on_demand, how_to_grant, obstacle };
            (!is_unrelated).then_some((rank, coverage))
        };
        let of_image = |image: &str| {
            let Ok(image) = Image::parse(image) else { return (None, None) };
            let all = self.resources.iter().filter_map(|(key, resource)| of_resource(&image, key, resource));
            let serving = self.resources.iter().filter(|(key, it)| {
                it.credential.targeting.reach(home, &labelled, namespace.contents_for(key)) == Reach::Target
            });
            let remedy =
                remedy::find(&image, home, entitlements, serving, &self.rights).filter(|_| !is_ignored);
            (all.min_by_key(|(rank, _)| *rank).map(|(_, coverage)| coverage), remedy)
        };
        let found: Vec<_> = subject.containers.iter().map(|container| of_image(&container.image)).collect();
        subject
            .containers
            .iter_mut()
            .zip(found)
            .for_each(|(container, found)| (container.coverage, container.remedy) = found);
    }

    /// Why a target gets no fresh credential from that source. A failure that would outlast the operator's return, or
    /// the end of a suspension, comes first.
    fn stoppage(&self, resource: &KnownResource, source: &KnownSource, namespace: &str) -> Option<Obstacle> {
        let idle =
            self.down.clone().or(resource.credential.resource.spec.suspend.then_some(Obstacle::Suspended));
        match resource.failure(source, namespace) {
            Some((reason, message)) if reason.is_terminal() || idle.is_none() => {
                Some(Obstacle::Fails(reason, message))
            }
            _ => idle,
        }
    }

    pub fn observe(&self, secret: &Secret) -> ObservedSecret {
        let marks = Secret { metadata: secret.metadata.clone(), ..Secret::default() };
        let owner = CachedSecret::from(marks).owner.map(|resource| {
            let rotates =
                self.resources.get(&resource).is_none_or(|it| source::mints(&it.credential.resource.spec));
            SecretOwner { resource, rotates }
        });
        ObservedSecret::new(secret, owner)
    }

    /// Adds the pull Secrets that admission would give a new pod: the ServiceAccount's, then regcred's.
    pub fn admit(&self, subject: &mut Subject, namespace: &ObservedNamespace) {
        if !subject.names_own_secrets {
            subject.pull_secrets = namespace.pull_secrets_of(&subject.service_account).cloned().collect();
        }
        if !self.webhook || opts_out(&subject.labels) || subject.is_operator() {
            return;
        }
        let pod = NewPod {
            operator_namespace: &self.rights.operator_namespace,
            namespace: &subject.workload.namespace,
            account_name: &subject.service_account,
            account: &namespace.account(&subject.service_account),
            images: &ImageSet::parse(subject.containers.iter().map(|container| &*container.image)),
        };
        for (name, secret) in namespace.existing_secrets() {
            let Some(owner) = &secret.owner else { continue };
            // A resource that cannot be read is taken to have the defaults.
            let injects = match self.resources.get(&owner.resource).map(|it| &it.credential) {
                Some(credential) => {
                    credential.resource.secret_name() == name && pod.gets_secret_of(credential)
                }
                None => pod.may_get(name),
            };
            if injects && !subject.pull_secrets.iter().any(|named| named == name) {
                subject.pull_secrets.push(name.to_owned());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::diagnosis::Workload;

    const IMAGE: &str = "reg.test/team/app:1";

    /// The pull Secrets of a new pod, beside a RegistryCredential's Secret and a RunnerCredential's.
    fn admitted(namespace: &str, image: &str, account_metadata: Value) -> Vec<String> {
        let resource = json!({
            "metadata": {"namespace": namespace, "name": "pull"},
            "spec": {"source": {}},
            "status": {"registries": ["reg.test/team"]},
        });
        let installation = Installation::new(vec![from_value(resource).unwrap()], true, None);
        let secrets = [("pull", None), ("runner", Some("RunnerCredential"))].map(|(name, kind)| {
            let mut annotations = BTreeMap::from([(names::OWNER, format!("{namespace}/{name}"))]);
            annotations.extend(kind.map(|kind| (names::OWNER_KIND, kind.to_owned())));
            let secret =
                json!({"metadata": {"labels": {names::MANAGED: "true"}, "annotations": annotations}});
            (name.to_owned(), Some(installation.observe(&from_value(secret).unwrap())))
        });
        let template = json!({"spec": {"containers": [{"name": "main", "image": image}]}});
        let workload = Workload { namespace: namespace.into(), ..Workload::default() };
        let mut subject = Subject::of_template(workload, &from_value(template).unwrap());
        let account = from_value(json!({"metadata": account_metadata})).unwrap();
        let accounts = [("default".to_owned(), Some(account))].into();
        installation.admit(
            &mut subject,
            &ObservedNamespace { secrets: secrets.into(), accounts, ..ObservedNamespace::default() },
        );
        subject.pull_secrets
    }

    #[test]
    fn a_runners_secret_is_not_taken_for_a_pull_secret() {
        assert_eq!(admitted("shop", IMAGE, json!({})), ["pull"]);
    }

    #[test]
    fn no_secret_is_counted_on_that_the_webhook_would_withhold() {
        for (namespace, image, account) in [
            ("shop", "other.test/app:1", json!({})),
            ("shop", IMAGE, json!({"annotations": {"kubernetes.io/enforce-mountable-secrets": "true"}})),
            ("shop", IMAGE, json!({"labels": {names::IGNORE: "true"}})),
            ("kube-system", IMAGE, json!({})),
            (names::DEFAULT_NAMESPACE, IMAGE, json!({})),
        ] {
            assert!(admitted(namespace, image, account.clone()).is_empty(), "{namespace} {image} {account}");
        }
    }
}
