//! What a source references: from the manifests of `-f`, or else from the cluster.
//!
//! [`Origins::open`] is the only way from a file to a secret of the cluster, and it asks [`Recipients`].

use std::sync::Arc;

use async_trait::async_trait;

use super::{
    manifests::Objects,
    recipients::{Exposure, Recipients},
};
use crate::{
    api::{CaBundleKind, CaBundleRef, Failure, Reason, ResourceKey, SourceSpec, TokenRef},
    cli::common::{
        access::{self, LiveInputs},
        connection::Connection,
        values,
    },
    cluster::{CaBundle, references::parse},
    net::{Client, Net},
    registry::docker_config::StoredLogins,
    source::{CredentialSource, Grants, Inputs, Issuer, OpenRequest, Opened, WorkloadIdentity},
    util::{data::Data, token::Token},
};

/// Where references are looked for. A file that holds them all needs no cluster.
pub struct Origins {
    pub manifests: Objects,
    /// Or why there is none.
    pub connection: Result<Connection, String>,
    pub operator_namespace: String,
    pub net: Net,
    pub recipients: Recipients,
}

/// A source whose references are in order.
pub struct Opening {
    /// Or why it may not be used.
    pub opened: Result<Opened, Failure>,
    /// What it took its credentials from, for a report.
    pub used: Vec<String>,
}

impl Origins {
    /// Reads what `source`, which is that of `spec`, references. Nothing but the cluster is called.
    pub async fn open(
        &self,
        source: &dyn CredentialSource,
        spec: &SourceSpec<'_>,
        request: OpenRequest<'_>,
    ) -> Result<Opening, Failure> {
        let resource = &request.id.resource;
        let mut inputs = FileInputs::new(self, &resource.namespace);
        inputs.is_copying = spec.source.secret.is_some();
        if self.manifests.resources.iter().any(|(key, _)| key == resource) {
            inputs.exposure.add_source(spec);
        }
        let opened = source.open(request, &mut inputs).await?;
        Ok(Opening { opened: self.recipients.admit(&inputs.exposure).map(|()| opened), used: inputs.used })
    }

    /// An issuer's grants to `namespace`, and a client with its trust roots.
    pub async fn issuer(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<(Arc<dyn Grants>, Result<Client, Failure>), Failure> {
        let issuer = FileInputs::new(self, namespace).issuer(name).await?;
        Ok((issuer.grants, issuer.api.map(|(_, client)| client)))
    }

    pub async fn client(&self, namespace: &str, ca_bundle: Option<&CaBundleRef>) -> Result<Client, Failure> {
        FileInputs::new(self, namespace).client(ca_bundle).await
    }
}

struct FileInputs<'a> {
    origins: &'a Origins,
    namespace: &'a str,
    /// The source hands a Secret's log-ins on, each for no other host than its key's.
    is_copying: bool,
    used: Vec<String>,
    exposure: Exposure,
}

impl<'a> FileInputs<'a> {
    fn new(origins: &'a Origins, namespace: &'a str) -> Self {
        Self { origins, namespace, is_copying: false, used: Vec::new(), exposure: Exposure::default() }
    }

    fn note(&mut self, object: String, is_in_file: bool) {
        let object = if is_in_file { format!("{object} in the file") } else { object };
        if !self.used.contains(&object) {
            self.used.push(object);
        }
    }

    /// A file's names have not been through the API server, and they go into request paths.
    fn key(&self, kind: &str, name: &str) -> Result<ResourceKey, Failure> {
        let invalid =
            |rule| Failure::new(Reason::InvalidSpec, format!("The {kind}'s name is wrong: {rule}."));
        Ok(ResourceKey::new(self.namespace, &values::object_name(name).map_err(invalid)?))
    }

    fn connection(&self, wanted: String) -> Result<&Connection, Failure> {
        self.origins.connection.as_ref().map_err(|why| {
            Failure::new(Reason::Unreachable, format!("{wanted} has to come from a cluster, but {why}"))
        })
    }

    async fn read(&self, kind: CaBundleKind, name: &str) -> Result<(ResourceKey, Data), Failure> {
        let key = self.key(&format!("{kind:?}"), name)?;
        let data = match self.origins.manifests.data(kind, &key) {
            Some(data) => data.clone(),
            None => access::read(self.connection(format!("{kind:?} {key}"))?, kind, &key).await?,
        };
        Ok((key, data))
    }

    /// `names_its_hosts` is for a Secret whose owner has said in it where its passwords go.
    fn note_secret(&mut self, key: &ResourceKey, names_its_hosts: bool) {
        let is_in_file = self.origins.manifests.data(CaBundleKind::Secret, key).is_some();
        if !is_in_file && !names_its_hosts {
            self.exposure.add_secret(format!("Secret {key}"));
        }
        self.note(format!("Secret {key}"), is_in_file);
    }
}

#[async_trait]
impl Inputs for FileInputs<'_> {
    async fn token(&mut self, reference: &TokenRef) -> Result<Token, Failure> {
        let (key, data) = self.read(CaBundleKind::Secret, &reference.name).await?;
        self.note_secret(&key, false);
        parse::token(&key, &data, &reference.key)
    }

    async fn stored_logins(&mut self, secret: &str) -> Result<Arc<StoredLogins>, Failure> {
        let (key, data) = self.read(CaBundleKind::Secret, secret).await?;
        let stored = parse::stored_logins(&key, &data)?;
        self.note_secret(&key, self.is_copying && matches!(stored, StoredLogins::Config(_)));
        Ok(Arc::new(stored))
    }

    async fn identity(&mut self, service_account: &str) -> Result<WorkloadIdentity, Failure> {
        let account = format!("ServiceAccount {}", self.key("ServiceAccount", service_account)?);
        self.note(account.clone(), false);
        self.exposure.add_secret(account.clone());
        let (Origins { operator_namespace, net, .. }, namespace) = (self.origins, self.namespace);
        let connection = self.connection(account)?;
        LiveInputs { connection, namespace, operator_namespace, net }.identity(service_account).await
    }

    async fn issuer(&mut self, name: &str) -> Result<Issuer, Failure> {
        let Origins { manifests, connection, operator_namespace, .. } = self.origins;
        let title = format!("RegistryIssuer {}", self.key("RegistryIssuer", name)?.name);
        let issuer = match manifests.issuers.get(name) {
            Some(issuer) => {
                self.exposure.add_url(&issuer.spec.gitlab.url);
                issuer.clone()
            }
            None => access::read_issuer(self.connection(title.clone())?, name).await?,
        };
        self.note(title, manifests.issuers.contains_key(name));
        let namespace = match (manifests.namespaces.get(self.namespace), connection) {
            (Some(namespace), _) => namespace.clone(),
            (None, Ok(connection)) if self.namespace != operator_namespace => {
                access::read_namespace(connection, self.namespace).await?
            }
            _ => access::bare_namespace(self.namespace),
        };
        // The issuer's references are to the operator's namespace.
        let home = std::mem::replace(&mut self.namespace, operator_namespace);
        let issuer = access::open_issuer(issuer, &namespace, operator_namespace, self).await;
        self.namespace = home;
        Ok(issuer)
    }

    /// A missing bundle stops the operator, so it fails the check too.
    async fn client(&mut self, ca_bundle: Option<&CaBundleRef>) -> Result<Client, Failure> {
        let Some(CaBundleRef { kind, name, key }) = ca_bundle else {
            return CaBundle::default().client(&self.origins.net);
        };
        let (object, data) = self.read(*kind, name).await?;
        parse::ca_bundle(*kind, &object, &data, key)?.client(&self.origins.net)
    }
}
