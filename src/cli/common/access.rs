//! Calling GitLab and registries from the user's machine, with what the cluster stores for that.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use async_trait::async_trait;
use k8s_openapi::api::{
    authentication::v1::TokenRequest,
    coordination::v1::Lease,
    core::v1::{ConfigMap, Namespace, Secret, ServiceAccount},
};
use kube::{
    Api, ResourceExt,
    api::{ObjectMeta, PostParams},
};

use super::{
    connection::Connection,
    error::{describe_kube, has_code},
    resource::Kind,
};
use crate::{
    api::{CaBundleKind, CaBundleRef, Failure, Reason, ResourceKey, TokenRef, issuer::RegistryIssuer, names},
    cluster::{CaBundle, references::parse},
    net::{Client, Net, Policy},
    registry::docker_config::StoredLogins,
    rules::{
        grants::{Applicant, CachedIssuer},
        objects::CachedNamespace,
    },
    source::{
        Inputs, Issuer, WorkloadIdentity,
        identity::{Account, TokenApi},
    },
    util::{data::Data, token::Token},
};

pub const HEADING: &str = "GitLab options";

#[derive(clap::Args, Clone, Debug)]
pub struct AccessArgs {
    /// Certificates to trust when calling GitLab, in PEM
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    ca_file: Option<PathBuf>,
    /// Let the API token go to an http:// address
    #[arg(long, help_heading = HEADING)]
    allow_http: bool,
}

impl AccessArgs {
    pub fn ca_bundle(&self) -> anyhow::Result<Option<Vec<u8>>> {
        read_ca_file(self.ca_file.as_deref())
    }

    pub fn net(&self) -> anyhow::Result<Net> {
        self.net_trusting(self.ca_bundle()?)
    }

    /// For a caller that has read the bundle already: a pipe can be read only once.
    pub fn net_trusting(&self, extra_roots: Option<Vec<u8>>) -> anyhow::Result<Net> {
        local_net(self.allow_http, extra_roots)
    }
}

pub fn read_ca_file(path: Option<&Path>) -> anyhow::Result<Option<Vec<u8>>> {
    let Some(path) = path else { return Ok(None) };
    std::fs::read(path).map(Some).with_context(|| format!("cannot read --ca-file {}", path.display()))
}

/// On a person's own machine, loopback is a tunnel or a port-forward.
pub fn local_net(allow_http: bool, extra_roots: Option<Vec<u8>>) -> anyhow::Result<Net> {
    let policy = Policy { allow_http, allow_loopback: true, extra_roots, ..Policy::default() };
    Net::new(policy, |_| {}).context("cannot use --ca-file")
}

pub async fn stored_token(connection: &Connection, namespace: &str, at: &TokenRef) -> Result<Token, Failure> {
    let secret = ResourceKey::new(namespace, &at.name);
    parse::token(&secret, &read(connection, CaBundleKind::Secret, &secret).await?, &at.key)
}

pub async fn stored_ca_bundle(
    connection: &Connection,
    namespace: &str,
    at: Option<&CaBundleRef>,
) -> Result<CaBundle, Failure> {
    let Some(CaBundleRef { kind, name, key }) = at else { return Ok(CaBundle::default()) };
    let object = ResourceKey::new(namespace, name);
    parse::ca_bundle(*kind, &object, &read(connection, *kind, &object).await?, key)
}

/// The command line's [`Inputs`].
pub struct LiveInputs<'a> {
    pub connection: &'a Connection,
    pub namespace: &'a str,
    /// Where an issuer's references point.
    pub operator_namespace: &'a str,
    pub net: &'a Net,
}

#[async_trait]
impl Inputs for LiveInputs<'_> {
    async fn token(&mut self, reference: &TokenRef) -> Result<Token, Failure> {
        stored_token(self.connection, self.namespace, reference).await
    }

    async fn stored_logins(&mut self, secret: &str) -> Result<Arc<StoredLogins>, Failure> {
        let secret = ResourceKey::new(self.namespace, secret);
        parse::stored_logins(&secret, &read(self.connection, CaBundleKind::Secret, &secret).await?)
            .map(Arc::new)
    }

    async fn identity(&mut self, service_account: &str) -> Result<WorkloadIdentity, Failure> {
        let account =
            allowed_account(self.connection, &ResourceKey::new(self.namespace, service_account)).await?;
        Ok(WorkloadIdentity::new(account, Arc::new(CallersTokenApi(self.connection.client.clone()))))
    }

    async fn issuer(&mut self, name: &str) -> Result<Issuer, Failure> {
        let (issuer, namespace) = (
            read_issuer(self.connection, name).await?,
            read_namespace(self.connection, self.namespace).await?,
        );
        let mut own = Self { namespace: self.operator_namespace, ..*self };
        Ok(open_issuer(issuer, &namespace, self.operator_namespace, &mut own).await)
    }

    /// A bundle that has gone is no reason to give up: `--ca-file` may stand in for it.
    async fn client(&mut self, ca_bundle: Option<&CaBundleRef>) -> Result<Client, Failure> {
        stored_ca_bundle(self.connection, self.namespace, ca_bundle)
            .await
            .unwrap_or_default()
            .client(self.net)
    }
}

pub async fn read_issuer(connection: &Connection, name: &str) -> Result<RegistryIssuer, Failure> {
    let issuer = Kind::RegistryIssuer.api(connection, None).get_opt(name).await;
    let issuer = issuer.map_err(|error| unread_for_issuer(&format!("RegistryIssuer {name}"), &error))?;
    issuer.and_then(|it| it.try_parse().ok()).ok_or_else(|| Issuer::not_found(name))
}

/// One that does not exist has no labels.
pub async fn read_namespace(connection: &Connection, name: &str) -> Result<Namespace, Failure> {
    let namespace = connection.all::<Namespace>().get_opt(name).await;
    let namespace = namespace.map_err(|error| unread_for_issuer(&format!("namespace {name}"), &error))?;
    Ok(namespace.unwrap_or_else(|| bare_namespace(name)))
}

pub fn bare_namespace(name: &str) -> Namespace {
    Namespace {
        metadata: ObjectMeta {
            name: Some(name.to_owned()),
            labels: Some([("kubernetes.io/metadata.name".to_owned(), name.to_owned())].into()),
            ..Default::default()
        },
        ..Default::default()
    }
}

fn unread_for_issuer(what: &str, error: &kube::Error) -> Failure {
    let message = format!(
        "cannot read {what}: {}; using an issuer from here takes an administrator's rights",
        describe_kube(error)
    );
    Failure::new(Reason::Unreachable, message)
}

/// The issuer as `namespace` may use it. `own` reads from the operator's namespace.
pub async fn open_issuer(
    issuer: RegistryIssuer,
    namespace: &Namespace,
    operator_namespace: &str,
    own: &mut dyn Inputs,
) -> Issuer {
    let (spec, name) = (&issuer.spec, namespace.name_any());
    let token = own.token(&spec.gitlab.api_token_secret_ref).await;
    let client = own.client(spec.ca_bundle_ref.as_ref()).await;
    Issuer {
        url: spec.gitlab.url.clone(),
        revision: 0,
        api: token.and_then(|token| Ok((token, client?))),
        grants: Arc::new(Applicant {
            issuer: CachedIssuer::new(issuer).into(),
            namespace: CachedNamespace::new(namespace, &Default::default()).into(),
            is_operators: name == operator_namespace,
            name: name.into(),
        }),
    }
}

/// Applies the operator's rule, so that a command's answer is the operator's too.
pub async fn allowed_account(connection: &Connection, key: &ResourceKey) -> Result<Account, Failure> {
    let account = connection.within::<ServiceAccount>(&key.namespace).get_opt(&key.name).await;
    let account = account.map_err(|error| {
        Failure::new(
            Reason::Unreachable,
            format!("cannot read ServiceAccount {key}: {}", describe_kube(&error)),
        )
    })?;
    let lease = connection.within::<Lease>(&key.namespace).get_opt(names::LEASE).await;
    Account::allow(key, account.map(Data::of_account).as_ref(), matches!(lease, Ok(Some(_))))
}

/// Asks with the caller's own rights.
struct CallersTokenApi(kube::Client);

#[async_trait]
impl TokenApi for CallersTokenApi {
    async fn create_token(
        &self,
        account: &ResourceKey,
        request: &TokenRequest,
    ) -> Result<TokenRequest, Failure> {
        let accounts = Api::<ServiceAccount>::namespaced(self.0.clone(), &account.namespace);
        accounts.create_token_request(&account.name, &PostParams::default(), request).await.map_err(|error| {
            let reason = if has_code(&error, 403) { Reason::Forbidden } else { Reason::Unreachable };
            Failure::new(
                reason,
                format!("cannot get a token of ServiceAccount {account}: {}", describe_kube(&error)),
            )
        })
    }
}

pub async fn read(
    connection: &Connection,
    kind: CaBundleKind,
    object: &ResourceKey,
) -> Result<Data, Failure> {
    let ResourceKey { namespace, name } = object;
    let data = match kind {
        CaBundleKind::Secret => {
            let secret = connection.within::<Secret>(namespace).get_opt(name).await;
            secret.map(|found| found.map(|mut secret| Data::of_secret(&mut secret)))
        }
        CaBundleKind::ConfigMap => connection
            .within::<ConfigMap>(namespace)
            .get_opt(name)
            .await
            .map(|found| found.map(Data::of_config_map)),
    };
    let unread = |error| {
        Failure::new(Reason::Unreachable, format!("cannot read {kind:?} {object}: {}", describe_kube(&error)))
    };
    data.map_err(unread)?.ok_or_else(|| parse::not_found(kind, object))
}

pub fn secret_value(secret: Secret, key: &str) -> Option<Vec<u8>> {
    Some(secret.data?.remove(key)?.0)
}
