//! Opening a source from the command line. What it references comes from the manifests of `-f`, or else from the
//! cluster.
//!
//! [`Origins::open`] is the only way from a file to a secret of the cluster, and it asks [`Recipients`].

use std::sync::Arc;

use anyhow::bail;
use async_trait::async_trait;
use k8s_openapi::api::{
    authentication::v1::TokenRequest,
    coordination::v1::Lease,
    core::v1::{Namespace, Secret, ServiceAccount},
};
use kube::{Api, api::ObjectMeta};

use super::{Connection, ManifestObjects, Recipients, describe_api, recipients::Exposure, values};
use crate::{
    api::{
        CaBundleKind, CaBundleRef, Failure, Reason, ResourceKey, SecretSource, SourceId, SourceSpec,
        TokenRef, names,
    },
    cluster::{ApiError, CaBundle, references::parse},
    net::{Client, Net},
    registry::{RegistryKey, docker_config::StoredLogins},
    rules::{
        grants::{Applicant, CachedIssuer, Standing},
        objects::CachedNamespace,
        rights::Rights,
    },
    source::{
        self, Inputs, Issuer, OpenRequest, Opened, Provider, WorkloadIdentity,
        identity::{Account, TokenApi},
    },
    util::{data::Data, token::Token},
};

/// Where references are looked for. A file that holds them all needs no cluster.
pub struct Origins {
    pub manifests: ManifestObjects,
    /// The cluster, or why there is none.
    pub connection: Result<Connection, String>,
    pub net: Net,
    pub recipients: Recipients,
    /// The operator's. They are taken to be wide, unless a command asks what the operator would be able to read.
    pub rights: Rights,
    /// A clean-up goes on without a CA bundle that has been deleted: `--ca-file` may stand in for it.
    pub ignores_missing_bundles: bool,
}

/// A source whose references could be read.
pub struct Opening {
    /// The source, or why [`Recipients`] forbids its use.
    pub opened: Result<Opened, Failure>,
    /// The objects that it took its credentials from, for a report.
    pub used: Vec<String>,
}

impl Origins {
    /// With no manifests yet.
    pub fn new(connection: Result<Connection, String>, operator_namespace: &str, net: Net) -> Self {
        let ((manifests, recipients), rights) = (Default::default(), Rights::wide(operator_namespace));
        Self { manifests, connection, net, recipients, rights, ignores_missing_bundles: false }
    }

    pub fn for_clean_up(connection: &Connection, operator_namespace: &str, net: Net) -> Self {
        Self { ignores_missing_bundles: true, ..Self::new(Ok(connection.clone()), operator_namespace, net) }
    }

    /// Reads the references of a resource in `namespace`.
    pub fn inputs<'a>(&'a self, namespace: &'a str) -> CommandInputs<'a> {
        CommandInputs {
            origins: self,
            namespace,
            is_copying: false,
            used: Vec::new(),
            exposure: Exposure::default(),
        }
    }

    /// Checks the source's fields and reads what it references. Nothing but the cluster is called.
    pub async fn open(&self, spec: &SourceSpec<'_>, request: OpenRequest<'_>) -> Result<Opening, Failure> {
        let source = source::of(spec).ok_or(Failure::new(Reason::InvalidSpec, "its spec cannot be read"))?;
        let resource = &request.id.resource;
        let mut inputs = self.inputs(&resource.namespace);
        inputs.is_copying = spec.source.secret.is_some();
        if self.manifests.resources.iter().any(|(key, _)| key == resource) {
            inputs.exposure.add_source(spec);
        }
        let opened = source.open(request, &mut inputs).await?;
        Ok(Opening { opened: self.recipients.admit(&inputs.exposure).map(|()| opened), used: inputs.used })
    }

    /// Opens a source only to find and revoke its tokens, which needs no grant.
    pub async fn provider(
        &self,
        cluster_id: &str,
        id: &SourceId,
        spec: &SourceSpec<'_>,
    ) -> anyhow::Result<Arc<dyn Provider>> {
        let registries = registry_keys(spec);
        let request =
            OpenRequest { ignores_grants: true, ..OpenRequest::new(cluster_id, id, spec, &registries) };
        match self.open(spec, request).await?.opened? {
            Opened::Provider(provider) => Ok(provider),
            Opened::Logins(_) => bail!("its source mints no tokens"),
        }
    }
}

pub fn registry_keys(spec: &SourceSpec) -> Vec<RegistryKey> {
    spec.registries.iter().filter_map(|key| RegistryKey::parse(key).ok()).collect()
}

/// The command line's [`Inputs`]. It reads with the caller's own rights, and notes what it has read.
pub struct CommandInputs<'a> {
    origins: &'a Origins,
    namespace: &'a str,
    /// The source hands a Secret's log-ins on, each for no other host than its key's.
    is_copying: bool,
    used: Vec<String>,
    exposure: Exposure,
}

impl CommandInputs<'_> {
    fn note(&mut self, object: String, is_in_file: bool) {
        let object = if is_in_file { format!("{object} in the file") } else { object };
        if !self.used.contains(&object) {
            self.used.push(object);
        }
    }

    /// `names_its_hosts` is for a Secret whose owner has said in it where its passwords go.
    fn note_secret(&mut self, key: &ResourceKey, names_its_hosts: bool) {
        let is_in_file = self.origins.manifests.data(CaBundleKind::Secret, key).is_some();
        if !is_in_file && !names_its_hosts {
            self.exposure.add_secret(format!("Secret {key}"));
        }
        self.note(format!("Secret {key}"), is_in_file);
    }

    /// A file's names have not been through the API server, and they go into request paths.
    fn key(&self, kind: &str, name: &str) -> Result<ResourceKey, Failure> {
        let invalid =
            |rule| Failure::new(Reason::InvalidSpec, format!("The {kind}'s name is wrong: {rule}."));
        Ok(ResourceKey::new(self.namespace, &values::object_name(name).map_err(invalid)?))
    }

    fn connection(&self, wanted: &str) -> Result<&Connection, Failure> {
        self.origins.connection.as_ref().map_err(|why| {
            Failure::new(Reason::Unreachable, format!("{wanted} has to come from a cluster, but {why}"))
        })
    }

    async fn read(&self, kind: CaBundleKind, name: &str) -> Result<(ResourceKey, Data), Failure> {
        let key = self.key(&format!("{kind:?}"), name)?;
        match kind {
            CaBundleKind::Secret => self.origins.rights.check_read(&key)?,
            CaBundleKind::ConfigMap => self.origins.rights.check_other("read ConfigMap", &key)?,
        }
        if let Some(data) = self.origins.manifests.data(kind, &key) {
            return Ok((key, data.clone()));
        }
        let (title, namespace) = (format!("{kind:?} {key}"), self.namespace);
        let connection = self.connection(&title)?;
        let of_secret = |found: Option<Secret>| found.map(|mut secret| Data::of_secret(&mut secret));
        let data = match kind {
            CaBundleKind::Secret => connection.within(namespace).get(name).await.map(of_secret),
            CaBundleKind::ConfigMap => {
                connection.within(namespace).get(name).await.map(|found| found.map(Data::of_config_map))
            }
        };
        let data = data.map_err(unread(&title, ""))?.ok_or_else(|| parse::not_found(kind, &key))?;
        Ok((key, data))
    }
}

#[async_trait]
impl Inputs for CommandInputs<'_> {
    async fn token(&mut self, reference: &TokenRef) -> Result<Token, Failure> {
        let (key, data) = self.read(CaBundleKind::Secret, &reference.name).await?;
        self.note_secret(&key, false);
        parse::token(&key, &data, &reference.key)
    }

    async fn stored_logins(&mut self, secret: &SecretSource) -> Result<Arc<StoredLogins>, Failure> {
        let (key, data) = self.read(CaBundleKind::Secret, &secret.name).await?;
        let stored = parse::stored_logins(&key, &data, secret.login_keys())?;
        self.note_secret(&key, self.is_copying && matches!(stored, StoredLogins::Config(_)));
        Ok(Arc::new(stored))
    }

    async fn identity(&mut self, name: &str) -> Result<WorkloadIdentity, Failure> {
        let key = self.key("ServiceAccount", name)?;
        self.origins.rights.check_other("use the identity of ServiceAccount", &key)?;
        let title = format!("ServiceAccount {key}");
        self.note(title.clone(), false);
        self.exposure.add_secret(title.clone());
        let connection = self.connection(&title)?;
        let account = connection.within(self.namespace).get(name).await.map_err(unread(&title, ""))?;
        let has_lease =
            matches!(connection.within::<Lease>(self.namespace).get(names::LEASE).await, Ok(Some(_)));
        let account = Account::allow(&key, account.map(Data::of_account).as_ref(), has_lease)?;
        Ok(WorkloadIdentity::new(account, Arc::new(CallersTokenApi(connection.client.clone()))))
    }

    async fn issuer(&mut self, name: &str) -> Result<Issuer, Failure> {
        let Origins { manifests, connection, rights, .. } = self.origins;
        let (home, operator_namespace) = (self.namespace, &*rights.operator_namespace);
        let title = format!("RegistryIssuer {}", self.key("RegistryIssuer", name)?.name);
        let issuer = match manifests.issuers.get(name) {
            Some(issuer) => {
                self.exposure.add_url(&issuer.spec.gitlab.url);
                issuer.clone()
            }
            None => {
                let found = self.connection(&title)?.all().get(name).await;
                found.map_err(unread(&title, FOR_ADMINISTRATORS))?.ok_or_else(|| Issuer::not_found(name))?
            }
        };
        self.note(title, manifests.issuers.contains_key(name));
        let namespace = match (manifests.namespaces.get(home), connection) {
            (None, Ok(connection)) if home != operator_namespace => connection
                .all()
                .get(home)
                .await
                .map_err(unread(&format!("namespace {home}"), FOR_ADMINISTRATORS))?,
            (in_file, _) => in_file.cloned(),
        };
        let namespace = namespace.unwrap_or_else(|| bare_namespace(home));

        // The issuer's references are to the operator's namespace.
        self.namespace = operator_namespace;
        let token = self.token(&issuer.spec.gitlab.api_token_secret_ref).await;
        let client = self.client(issuer.spec.ca_bundle_ref.as_ref()).await;
        self.namespace = home;
        Ok(Issuer {
            url: issuer.spec.gitlab.url.clone(),
            revision: 0,
            api: token.and_then(|token| Ok((token, client?))),
            grants: Arc::new(Applicant {
                issuer: CachedIssuer::new(issuer).into(),
                namespace: CachedNamespace::new(&namespace, &Default::default()).into(),
                standing: Standing::of(home, operator_namespace),
                name: home.into(),
            }),
        })
    }

    async fn client(&mut self, ca_bundle: Option<&CaBundleRef>) -> Result<Client, Failure> {
        let Origins { net, ignores_missing_bundles, .. } = self.origins;
        let Some(CaBundleRef { kind, name, key }) = ca_bundle else { return CaBundle::default().client(net) };
        let read = self.read(*kind, name).await;
        match read.and_then(|(object, data)| parse::ca_bundle(*kind, &object, &data, key)) {
            Err(_) if *ignores_missing_bundles => CaBundle::default().client(net),
            bundle => bundle?.client(net),
        }
    }
}

const FOR_ADMINISTRATORS: &str = "; using an issuer from here takes an administrator's rights";

fn unread(object: &str, advice: &str) -> impl FnOnce(ApiError) -> Failure {
    move |error| {
        Failure::new(Reason::Unreachable, format!("cannot read {object}: {}{advice}", describe_api(&error)))
    }
}

/// A namespace as the API server would create it from its name alone.
pub fn bare_namespace(name: &str) -> Namespace {
    let labels = Some([("kubernetes.io/metadata.name".to_owned(), name.to_owned())].into());
    let metadata = ObjectMeta { name: Some(name.to_owned()), labels, ..Default::default() };
    Namespace { metadata, ..Default::default() }
}

/// Asks for a ServiceAccount's token with the caller's own rights.
struct CallersTokenApi(kube::Client);

#[async_trait]
impl TokenApi for CallersTokenApi {
    async fn create_token(
        &self,
        account: &ResourceKey,
        request: &TokenRequest,
    ) -> Result<TokenRequest, Failure> {
        let accounts = Api::<ServiceAccount>::namespaced(self.0.clone(), &account.namespace);
        accounts.create_token_request(&account.name, &Default::default(), request).await.map_err(|error| {
            let error = ApiError::from(error);
            let reason = if error.code == Some(403) { Reason::Forbidden } else { Reason::Unreachable };
            let message = format!("cannot get a token of ServiceAccount {account}: {}", describe_api(&error));
            Failure::new(reason, message)
        })
    }
}
