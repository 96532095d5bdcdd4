//! Reading the Secrets and ServiceAccounts that pods depend on. Any of it may be forbidden.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration,
    core::v1::{self as core, Node, Secret, ServiceAccount},
};
use kube::{ResourceExt, api::ListParams};

use super::{CONCURRENCY, installation::Installation, report::gap};
use crate::{
    api::{RegistryCredential, ResourceKey, names, runner::RunnerCredential},
    cli::common::{
        connection::{Connection, list},
        liveness::OperatorArgs,
        progress::Progress,
        values::object_name,
    },
    diagnosis::{Facts, Known, Lookup, Namespace, ObservedSecret, Obstacle, Subject, Symptom},
    registry::Image,
    rules::labels::opts_out,
};

/// Each costs a search of all the cluster's Secrets.
const MAX_NAMESAKES: usize = 32;

/// Objects that are about to be applied, and so go before the cluster's.
#[derive(Clone, Copy)]
pub struct Overlay<'a> {
    pub secrets: &'a BTreeMap<ResourceKey, ObservedSecret>,
    pub accounts: &'a BTreeMap<ResourceKey, ServiceAccount>,
    pub namespaces: &'a BTreeMap<String, core::Namespace>,
    /// The namespaces that are to get a RunnerCredential.
    pub with_runners: &'a BTreeSet<String>,
}

/// The facts, and what could not be read for them.
pub async fn facts(
    connection: &Connection,
    operator: &OperatorArgs,
    subjects: Vec<Subject>,
    overlay: Option<Overlay<'_>>,
    progress: &Progress,
) -> (Facts, Vec<String>) {
    let mut by_namespace: BTreeMap<String, Vec<Subject>> = BTreeMap::new();
    for subject in subjects {
        by_namespace.entry(subject.workload.namespace.clone()).or_default().push(subject);
    }
    let (mut facts, mut gaps) = (Facts::default(), Vec::new());
    if by_namespace.is_empty() {
        return (facts, gaps);
    }
    let (reader, total) = (&Reader::new(connection, operator, overlay).await, by_namespace.len());
    facts.has_hidden_resources = reader.has_hidden_resources;
    let mut namespaces = stream::iter(by_namespace)
        .map(|(name, mut subjects)| async move {
            let mut gaps = Vec::new();
            (reader.namespace(&name, &mut subjects, &mut gaps).await, name, subjects, gaps)
        })
        .buffered(CONCURRENCY);
    let mut missing = BTreeSet::new();
    while let Some((namespace, name, subjects, more_gaps)) = namespaces.next().await {
        progress.set(format!("Reading Secrets (namespace {} of {total})", facts.namespaces.len() + 1));
        let named = subjects.iter().flat_map(|subject| &subject.pull_secrets);
        missing.extend(named.filter(|name| matches!(namespace.secret(name), Lookup::Absent)).cloned());
        // A copy elsewhere shows whether targeting this namespace would help.
        let coverage = subjects.iter().flat_map(|it| &it.containers).filter_map(|it| it.coverage.as_ref());
        let elsewhere = coverage
            .filter(|it| it.whole_registry && matches!(it.obstacle, Some(Obstacle::NotTargeted { .. })));
        missing.extend(elsewhere.map(|it| it.secret.clone()));
        facts.namespaces.insert(name, namespace);
        facts.subjects.extend(subjects);
        gaps.extend(more_gaps);
    }
    // The budget of failed log-ins goes to the pods that are stuck now.
    facts.subjects.sort_by_key(|subject| !subject.fails_to_pull());

    for name in missing.into_iter().filter(|name| object_name(name).is_ok()).take(MAX_NAMESAKES) {
        let namesakes = ListParams::default().fields(&format!("metadata.name={name}"));
        match list(&connection.all::<Secret>(), &namesakes).await {
            Ok(secrets) => {
                let found = secrets.iter().map(|secret| {
                    (secret.namespace().unwrap_or_default(), reader.installation.digest(secret))
                });
                facts.namesakes.insert(name, found.collect());
            }
            Err(error) => gaps.push(gap(&format!("Secrets named {name} in other namespaces"), &error)),
        }
    }
    read_node_images(connection, &mut facts, &mut gaps).await;
    (facts, gaps)
}

async fn read_node_images(connection: &Connection, facts: &mut Facts, gaps: &mut Vec<String>) {
    let is_refused = |subject: &&Subject| {
        subject.containers.iter().flat_map(|it| &it.failure).any(|it| it.symptom == Symptom::NeverPulled)
    };
    let nodes = facts.subjects.iter().filter(is_refused).filter_map(|it| object_name(it.node.as_ref()?).ok());
    for name in nodes.collect::<BTreeSet<_>>() {
        match connection.all::<Node>().get_opt(&name).await {
            Ok(node) => {
                let images = node.and_then(|node| node.status?.images).into_iter().flatten();
                let names = images.flat_map(|image| image.names).flatten();
                facts.node_images.insert(name, names.filter_map(|name| Image::parse(&name).ok()).collect());
            }
            Err(error) => gaps.push(gap("The nodes' lists of images", &error)),
        }
    }
}

struct Reader<'a> {
    connection: &'a Connection,
    overlay: Option<Overlay<'a>>,
    installation: Installation,
    is_installed: bool,
    has_hidden_resources: bool,
}

impl<'a> Reader<'a> {
    async fn new(connection: &'a Connection, operator: &OperatorArgs, overlay: Option<Overlay<'a>>) -> Self {
        // Anyone may ask this, whereas a list is forbidden whether or not its kind exists.
        let is_installed = connection.client.list_api_group_resources("regcred.dev/v1").await.is_ok();
        let liveness = if is_installed { operator.liveness(connection).await.ok() } else { None };
        let everything = ListParams::default();
        let all = list(&connection.all::<RegistryCredential>(), &everything).await;
        let has_hidden_resources = is_installed && all.is_err();
        let mut resources = all.unwrap_or_default();
        if has_hidden_resources {
            let operators = liveness.as_ref().map_or(operator.namespace(), |it| &it.namespace);
            for namespace in BTreeSet::from([&*connection.namespace, operators]) {
                resources.extend(list(&connection.within(namespace), &everything).await.unwrap_or_default());
            }
        }
        let webhooks = connection.all::<MutatingWebhookConfiguration>();
        let webhook = !matches!(webhooks.get_metadata_opt(names::WEBHOOK_CONFIGURATION).await, Ok(None));
        let installation = Installation::new(resources, webhook, liveness.as_ref());
        Self { connection, overlay, installation, is_installed, has_hidden_resources }
    }

    async fn has_runner(&self, namespace: &str) -> bool {
        let (runners, one) =
            (self.connection.within::<RunnerCredential>(namespace), ListParams::default().limit(1));
        self.overlay.is_some_and(|it| it.with_runners.contains(namespace))
            || (self.is_installed
                && runners.list_metadata(&one).await.is_ok_and(|found| !found.items.is_empty()))
    }

    async fn namespace(&self, name: &str, subjects: &mut [Subject], gaps: &mut Vec<String>) -> Namespace {
        let mut accounts: Known<ServiceAccount> = Known::new();
        for account in subjects.iter().map(|subject| &subject.service_account).collect::<BTreeSet<_>>() {
            if let Some(planned) =
                self.overlay.and_then(|it| it.accounts.get(&ResourceKey::new(name, account)))
            {
                accounts.insert(account.clone(), Some(planned.clone()));
                continue;
            }
            match self.connection.within(name).get_opt(account).await {
                Ok(found) => drop(accounts.insert(account.clone(), found)),
                Err(error) => gaps.push(gap(&format!("ServiceAccounts in namespace {name}"), &error)),
            }
        }
        let mut object = core::Namespace::default();
        if self.is_installed {
            match self.connection.all().get_opt(name).await {
                Ok(found) => object = found.unwrap_or_default(),
                Err(error) => gaps.push(gap(&format!("The labels of namespace {name}"), &error)),
            }
        }
        if let Some(planned) = self.overlay.and_then(|it| it.namespaces.get(name)) {
            object.labels_mut().extend(planned.labels().clone());
            object.annotations_mut().extend(planned.annotations().clone());
        }
        let pull_secrets = |account: &ServiceAccount| {
            account.image_pull_secrets.iter().flatten().map(|secret| secret.name.clone()).collect()
        };
        let mut namespace = Namespace {
            accounts: accounts
                .iter()
                .map(|(name, found)| (name.clone(), found.as_ref().map(pull_secrets)))
                .collect(),
            secrets: Known::new(),
            opts_out: opts_out(object.labels()),
            accepts_from: object.annotations().get(names::ACCEPT_FROM).cloned(),
            accepts_any_from: object.annotations().get(names::ACCEPT_ANY_FROM).cloned(),
            has_runner: self.has_runner(name).await,
        };

        let api = self.connection.within::<Secret>(name);
        let of_type = ListParams::default().fields(&format!("type={}", names::PULL_SECRET_TYPE));
        let listed = list(&api, &of_type).await.unwrap_or_default();
        namespace
            .secrets
            .extend(listed.iter().map(|secret| (secret.name_any(), Some(self.installation.digest(secret)))));
        let planned = self.overlay.iter().flat_map(|it| it.secrets.range(ResourceKey::new(name, "")..));
        for (key, secret) in planned.take_while(|(key, _)| *key.namespace == *name) {
            // regcred puts its entries back into a Secret that it keeps.
            let present = namespace.secrets.entry(key.name.to_string()).or_default();
            present.take_if(|present| present.owner.is_none());
            present.get_or_insert_with(|| secret.clone());
        }
        let wanted = subjects.iter().flat_map(|subject| {
            let from_account = namespace.pull_secrets_of(&subject.service_account);
            subject.pull_secrets.iter().chain(from_account).chain(subject.needed_secrets())
        });
        for secret in
            wanted.filter(|name| !namespace.secrets.contains_key(*name)).cloned().collect::<BTreeSet<_>>()
        {
            // A pod may name anything here, and the name would go into a URL.
            let found = if object_name(&secret).is_ok() { api.get_opt(&secret).await } else { Ok(None) };
            if let Ok(found) = found {
                namespace.secrets.insert(secret, found.map(|secret| self.installation.digest(&secret)));
            }
        }

        for subject in subjects.iter_mut().filter(|subject| subject.pod.is_none()) {
            match accounts.get(&subject.service_account) {
                Some(account) => self.installation.admit(subject, account.as_ref(), &namespace),
                // Its pods may well get a Secret that we cannot know of.
                None => subject.look_ahead = subject.names_own_secrets,
            }
        }
        for subject in subjects {
            let account = accounts.get(&subject.service_account).and_then(Option::as_ref);
            self.installation.cover(subject, account, &object, &namespace);
        }
        namespace
    }
}
