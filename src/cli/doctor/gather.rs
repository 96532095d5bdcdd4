//! Reading the Secrets and ServiceAccounts that pods depend on. Any of it may be forbidden.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::{StreamExt, stream};
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration,
    core::v1::{Namespace, Node, Secret, ServiceAccount},
};
use kube::ResourceExt;

use super::{CONCURRENCY, installation::Installation, report::gap};
use crate::{
    api::{ResourceKey, names, runner::RunnerCredential},
    cli::common::{
        Connection, OperatorArgs, ResourceKind, Spinner, bare_namespace, everything, grants, resource,
        values::object_name, with_fields,
    },
    cluster::ApiError,
    diagnosis::{ObservedCluster, ObservedNamespace, ObservedSecret, Obstacle, Subject, Symptom},
    registry::Image,
    rules::{grants::CachedIssuer, objects::CachedNamespace},
};

/// The most names of missing Secrets to look for in other namespaces. Each costs a search of all the cluster's Secrets.
const MAX_NAMESAKES: usize = 32;

/// Objects that `doctor -f` is about to see applied, and that therefore replace the cluster's.
#[derive(Default)]
pub struct Overlay {
    pub secrets: BTreeMap<ResourceKey, ObservedSecret>,
    pub accounts: BTreeMap<ResourceKey, ServiceAccount>,
    pub namespaces: BTreeMap<String, Namespace>,
    /// The namespaces that are to get a RunnerCredential.
    pub with_runners: BTreeSet<String>,
    pub issuers: BTreeMap<String, Arc<CachedIssuer>>,
    /// There are resources, which select namespaces by label even if regcred is yet to be installed.
    pub has_resources: bool,
}

/// The facts, and what could not be read for them.
pub async fn facts(
    connection: &Connection,
    operator: &OperatorArgs,
    subjects: Vec<Subject>,
    overlay: &Overlay,
    progress: &Spinner,
) -> (ObservedCluster, Vec<String>) {
    let mut by_namespace: BTreeMap<String, Vec<Subject>> = BTreeMap::new();
    for subject in subjects {
        by_namespace.entry(subject.workload.namespace.clone()).or_default().push(subject);
    }
    let mut facts = ObservedCluster::default();
    if by_namespace.is_empty() {
        return (facts, Vec::new());
    }
    let (reader, total) = (&ClusterReader::new(connection, operator, overlay).await, by_namespace.len());
    facts.has_hidden_resources = reader.has_hidden_resources;
    let mut namespaces =
        stream::iter(by_namespace)
            .map(|(name, mut subjects)| async move {
                (reader.namespace(&name, &mut subjects).await, name, subjects)
            })
            .buffered(CONCURRENCY);
    let mut missing = BTreeSet::new();
    while let Some((namespace, name, subjects)) = namespaces.next().await {
        progress.set(format!("Reading Secrets (namespace {} of {total})", facts.namespaces.len() + 1));
        let named = subjects.iter().flat_map(|subject| &subject.pull_secrets);
        missing.extend(named.filter(|name| namespace.lacks(name)).cloned());
        // A copy elsewhere shows whether targeting this namespace would help.
        let coverage = subjects.iter().flat_map(|it| &it.containers).filter_map(|it| it.coverage.as_ref());
        let elsewhere = coverage
            .filter(|it| it.whole_registry && matches!(it.obstacle, Some(Obstacle::NotTargeted { .. })));
        missing.extend(elsewhere.map(|it| it.secret.clone()));
        facts.namespaces.insert(name, namespace);
        facts.subjects.extend(subjects);
    }
    // Pods that are stuck now go first, since only a few log-ins may fail.
    facts.subjects.sort_by_key(|subject| !subject.fails_to_pull());

    for name in missing.into_iter().filter(|name| object_name(name).is_ok()).take(MAX_NAMESAKES) {
        let observe = |it: &Secret| (it.namespace().unwrap_or_default(), reader.installation.observe(it));
        let listed = connection.all().list(with_fields(&format!("metadata.name={name}"))).await;
        let secrets = reader.or_gap(listed, &format!("Secrets named {name} in other namespaces"));
        facts.namesakes.extend(secrets.map(|secrets| (name, secrets.iter().map(observe).collect())));
    }
    reader.read_node_images(&mut facts).await;
    (facts, reader.gaps.take())
}

struct ClusterReader<'a> {
    connection: &'a Connection,
    overlay: &'a Overlay,
    installation: Installation,
    is_installed: bool,
    has_hidden_resources: bool,
    /// `None` if the caller may not list them.
    issuers: Option<Vec<Arc<CachedIssuer>>>,
    /// The namespaces to which RunnerCredentials in the operator's send their Secret.
    with_runners: BTreeSet<String>,
    /// What could not be read.
    gaps: RefCell<Vec<String>>,
}

impl<'a> ClusterReader<'a> {
    async fn new(connection: &'a Connection, operator: &OperatorArgs, overlay: &'a Overlay) -> Self {
        let is_installed = connection.has_crds().await;
        let liveness = if is_installed { operator.liveness(connection).await.ok() } else { None };
        let operator_namespace = liveness.as_ref().map_or(operator.namespace(), |it| &it.namespace);
        let (resources, are_all) = resource::visible_credentials(connection, operator_namespace).await;
        let webhooks = connection.all::<MutatingWebhookConfiguration>();
        let webhook = !matches!(webhooks.get(names::WEBHOOK_CONFIGURATION).await, Ok(None));
        let installation = Installation::new(resources, webhook, liveness.as_ref());
        let (has_hidden_resources, gaps) = (is_installed && !are_all, RefCell::default());
        let mut issuers =
            if is_installed { grants::issuers(connection).await.ok() } else { Some(Vec::new()) };
        if let Some(issuers) = &mut issuers {
            issuers.retain(|issuer| !overlay.issuers.contains_key(&issuer.resource.name_any()));
            issuers.extend(overlay.issuers.values().cloned());
        }
        let mut with_runners = overlay.with_runners.clone();
        if is_installed {
            let runners = connection.within::<RunnerCredential>(operator_namespace).list(everything()).await;
            with_runners.extend(runners.into_iter().flatten().filter_map(|it| it.spec.secret_namespace));
        }
        Self {
            connection,
            overlay,
            installation,
            is_installed,
            has_hidden_resources,
            issuers,
            with_runners,
            gaps,
        }
    }

    /// Notes a failure to read these `objects`.
    fn or_gap<T>(&self, read: Result<T, ApiError>, objects: &str) -> Option<T> {
        read.map_err(|error| self.gaps.borrow_mut().push(gap(objects, &error))).ok()
    }

    async fn read_node_images(&self, facts: &mut ObservedCluster) {
        let is_refused = |subject: &&Subject| {
            subject.containers.iter().flat_map(|it| &it.failure).any(|it| it.symptom == Symptom::NeverPulled)
        };
        let nodes =
            facts.subjects.iter().filter(is_refused).filter_map(|it| object_name(it.node.as_ref()?).ok());
        for name in nodes.collect::<BTreeSet<_>>() {
            let node = self.connection.all::<Node>().get(&name).await;
            let Some(node) = self.or_gap(node, "The nodes' lists of images") else { continue };
            let images = node.and_then(|node| node.status?.images).into_iter().flatten();
            let names = images.flat_map(|image| image.names).flatten();
            facts.node_images.insert(name, names.filter_map(|name| Image::parse(&name).ok()).collect());
        }
    }

    /// Also notes in each subject what regcred would do for it.
    async fn namespace(&self, name: &str, subjects: &mut [Subject]) -> ObservedNamespace {
        let mut namespace =
            ObservedNamespace { object: bare_namespace(name), ..ObservedNamespace::default() };
        self.read_accounts(name, subjects, &mut namespace).await;
        self.read_labels(name, &mut namespace).await;
        self.read_secrets(name, subjects, &mut namespace).await;
        let runners = ResourceKind::RunnerCredential.api(self.connection, Some(name));
        namespace.has_runner = self.with_runners.contains(name)
            || self.is_installed && runners.list(everything()).await.is_ok_and(|found| !found.is_empty());
        let labelled = CachedNamespace::new(&namespace.object, &Default::default()).into();
        let entitlements = match &self.issuers {
            Some(issuers) => issuers.iter().flat_map(|issuer| issuer.entitlements(name, &labelled)).collect(),
            None => grants::published(self.connection, name).await,
        };
        for subject in subjects {
            match namespace.accounts.contains_key(&subject.service_account) {
                _ if subject.pod.is_some() => {}
                true => self.installation.admit(subject, &namespace),
                // The ServiceAccount could not be read, so its pods may get a Secret that we cannot know of.
                false => subject.look_ahead = subject.names_own_secrets,
            }
            self.installation.cover(subject, &namespace, &entitlements);
        }
        namespace
    }

    async fn read_accounts(&self, name: &str, subjects: &[Subject], into: &mut ObservedNamespace) {
        for account in BTreeSet::from_iter(subjects.iter().map(|subject| &subject.service_account)) {
            let found = match self.overlay.accounts.get(&ResourceKey::new(name, account)) {
                Some(planned) => Ok(Some(planned.clone())),
                None => self.connection.within(name).get(account).await,
            };
            let found = self.or_gap(found, &format!("ServiceAccounts in namespace {name}"));
            into.accounts.extend(found.map(|found| (account.clone(), found)));
        }
    }

    async fn read_labels(&self, name: &str, into: &mut ObservedNamespace) {
        if self.is_installed || self.overlay.has_resources {
            match self
                .or_gap(self.connection.all().get(name).await, &format!("The labels of namespace {name}"))
            {
                Some(Some(found)) => into.object = found,
                found => into.is_new = found.is_some(),
            }
        }
        into.object.metadata.managed_fields = None;
        if let Some(planned) = self.overlay.namespaces.get(name) {
            into.object.labels_mut().extend(planned.labels().clone());
            into.object.annotations_mut().extend(planned.annotations().clone());
            into.is_new = true;
        }
    }

    /// All pull Secrets, and any other that a subject names.
    async fn read_secrets(&self, name: &str, subjects: &[Subject], into: &mut ObservedNamespace) {
        let api = self.connection.within::<Secret>(name);
        let observe = |secret: Secret| self.installation.observe(&secret);
        let listed = api.list(with_fields(&format!("type={}", names::PULL_SECRET_TYPE))).await;
        let is_listed = listed.is_ok();
        into.secrets
            .extend(listed.into_iter().flatten().map(|secret| (secret.name_any(), Some(observe(secret)))));
        let planned = self.overlay.secrets.range(ResourceKey::new(name, "")..);
        for (key, secret) in planned.take_while(|(key, _)| *key.namespace == *name) {
            // A Secret that regcred keeps is not replaced, since regcred would put its entries back.
            let present = into.secrets.entry(key.name.to_string()).or_default();
            into.new_secrets.extend((is_listed && present.is_none()).then(|| key.name.to_string()));
            present.take_if(|present| present.owner.is_none());
            present.get_or_insert_with(|| secret.clone());
        }
        let wanted = subjects.iter().flat_map(|subject| {
            let from_account = into.pull_secrets_of(&subject.service_account);
            subject.pull_secrets.iter().chain(from_account).chain(subject.needed_secrets())
        });
        for secret in BTreeSet::from_iter(wanted.filter(|name| into.hides(name)).cloned()) {
            // A pod may name anything here, and the name would go into a URL.
            let found = if object_name(&secret).is_ok() { api.get(&secret).await } else { Ok(None) };
            into.secrets.extend(found.map(|found| (secret, found.map(observe))));
        }
    }
}
