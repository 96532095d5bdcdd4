//! Keeps the certificate Secret and the registration right. Every replica does, leader or not: each
//! write is under a resourceVersion, and all of them want the same.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use chrono::Utc;
use futures::{StreamExt, future::ready, stream};
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration as Configuration, core::v1::Secret,
};
use kube::{Api, ResourceExt, api::ObjectMeta, runtime::watcher};
use rustls::ServerConfig;
use serde_json::json;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use url::Url;

use super::{
    certificate::{CertificatePlan, Certificates, RenewalContext, ServingCertificate},
    registration::{self, DesiredWebhook},
    server::CurrentTls,
};
use crate::{
    api::names::{WEBHOOK_CONFIGURATION, WEBHOOK_SECRET},
    cluster::{self, ApiError, Cluster, LeaderClient},
    util::{backoff::doubling, data::Data, recent_writes::RecentWrites},
};

/// More writes than this in a minute mean that something keeps undoing them.
const WRITES_A_MINUTE: usize = 20;
const MINUTE: Duration = Duration::from_secs(60);

pub struct CertificateController {
    cluster: Arc<Cluster>,
    /// Where this replica is to register itself. Without it, the chart has done so.
    endpoint: Option<Url>,
    has_registered: bool,
    serving: Option<ServingCertificate>,
    tls: watch::Sender<Option<Arc<ServerConfig>>>,
    /// The version of the Secret whose bundle is registered, and since when.
    trusted: Option<(Option<String>, Instant)>,
    writes: RecentWrites,
    failures: u32,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("the Secret {WEBHOOK_SECRET} cannot be kept: {0}")]
    Secret(ApiError),
    #[error("the MutatingWebhookConfiguration {WEBHOOK_CONFIGURATION} cannot be kept: {0}")]
    Registration(ApiError),
    #[error(
        "no MutatingWebhookConfiguration {WEBHOOK_CONFIGURATION} has the webhook {}; install the chart, or \
         give --webhook-url",
        registration::WEBHOOK
    )]
    Unregistered,
    #[error("no certificate can be made: {0}")]
    Certificate(#[from] rcgen::Error),
}

impl CertificateController {
    pub fn new(cluster: Arc<Cluster>, endpoint: Option<Url>) -> Self {
        let writes = RecentWrites::new(WRITES_A_MINUTE, MINUTE);
        Self {
            cluster,
            endpoint,
            has_registered: false,
            serving: None,
            tls: watch::Sender::new(None),
            trusted: None,
            writes,
            failures: 0,
        }
    }

    pub fn tls(&self) -> CurrentTls {
        self.tls.subscribe()
    }

    pub async fn run(mut self, settled: impl FnOnce()) {
        let mut settled = Some(settled);
        let named = |name| watcher::Config::default().fields(&format!("metadata.name={name}"));
        let secret =
            cluster::watch::<Secret>(&self.cluster, Some(&self.cluster.namespace), named(WEBHOOK_SECRET));
        let configuration =
            cluster::watch::<Configuration>(&self.cluster, None, named(WEBHOOK_CONFIGURATION));
        // The watches only say when to look. Deciding from one that lags would undo another replica's work.
        let changes = stream::select(secret, configuration).filter(|event| ready(event.is_ok()));
        let mut changes = pin!(changes.ready_chunks(64));
        loop {
            let wait = self.attempt().await;
            if let Some(settled) = settled.take_if(|_| self.trusted.is_some() || self.failures > 2) {
                settled();
            }
            let _ = timeout(wait, changes.next()).await;
        }
    }

    /// Takes a step, and returns how long the next can wait.
    async fn attempt(&mut self) -> Duration {
        if self.writes.is_contested(Instant::now()) {
            tracing::warn!(
                "something keeps undoing the webhook's caBundle; tell your GitOps tool to ignore it"
            );
            sleep(MINUTE / 4).await;
        }
        match self.step().await {
            Ok(wait) => {
                self.failures = 0;
                wait
            }
            // Another replica was first.
            Err(Error::Secret(error) | Error::Registration(error)) if error.is_conflict() => Duration::ZERO,
            Err(error) => {
                tracing::warn!(%error, "new pods may not get their pull Secrets");
                self.failures = self.failures.saturating_add(1);
                doubling(Duration::from_millis(125), self.failures, MINUTE)
            }
        }
    }

    async fn step(&mut self) -> Result<Duration, Error> {
        let trusted = self.trusted.take();
        // The Secret is read second, so that its bundle is never older than the registration that it is compared with.
        let configuration =
            self.configurations().get_opt(WEBHOOK_CONFIGURATION).await.map_err(ApiError::from);
        let mut secret =
            self.secrets().get_opt(WEBHOOK_SECRET).await.map_err(|error| Error::Secret(error.into()))?;
        let keyring =
            secret.as_mut().map(Data::of_secret).as_ref().map(Certificates::read).unwrap_or_default();
        let version = secret.as_ref().and_then(ResourceExt::resource_version);

        let webhook = configuration.as_ref().ok().and_then(Option::as_ref).and_then(registration::webhook);
        // Of replicas with different URLs, the last to start keeps its own, so that they do not fight.
        let registered_url = webhook.and_then(|webhook| webhook.client_config.url.as_deref()?.parse().ok());
        let url =
            self.endpoint.clone().map(|own| registered_url.filter(|_| self.has_registered).unwrap_or(own));
        let host = url.as_ref().map_or(webhook.and_then(registration::host), registration::host_of);
        if let (Some(current), None) = (&keyring.current, &host) {
            self.serve(current);
            return Err(configuration.map_or_else(Error::Registration, |_| Error::Unregistered));
        }
        let host = host.unwrap_or_else(|| format!("regcred-webhook.{}.svc", self.cluster.namespace));
        if let Some(current) = keyring.current.as_ref().filter(|current| current.is_valid(&host, Utc::now()))
        {
            self.serve(current);
        }

        let bundle = keyring.bundle();
        let is_trusted = webhook.is_some_and(|webhook| registration::bundle(webhook) == bundle.as_bytes());
        let unchanged = trusted.filter(|(known, _)| *known == version);
        let since = is_trusted.then(|| unchanged.map_or_else(Instant::now, |(_, since)| since));
        let situation = RenewalContext {
            host: &host,
            now: Utc::now(),
            serving: self.serving.as_ref(),
            trusted_for: since.map(|since| since.elapsed()),
        };
        let wait = match keyring.plan(&situation)? {
            CertificatePlan::Wait(wait) => wait,
            CertificatePlan::Store { keyring, change } => {
                self.store(secret, &keyring).await.map_err(|error| Error::Secret(error.into()))?;
                tracing::info!(host, "the webhook's certificate was {change}");
                return Ok(Duration::ZERO);
            }
        };

        let wanted = DesiredWebhook::new(url.as_ref(), bundle, &self.cluster.namespace, webhook);
        if webhook.is_some_and(|webhook| wanted.is_met_by(webhook)) {
            self.has_registered = true;
            self.trusted = since.map(|since| (version, since));
            return Ok(wait);
        }
        self.register(configuration.map_err(Error::Registration)?, wanted).await?;
        self.has_registered = true;
        tracing::info!(host, "the webhook's registration was updated");
        Ok(Duration::ZERO)
    }

    fn serve(&mut self, identity: &ServingCertificate) {
        if self.serving.as_ref().is_none_or(|served| served.certificate != identity.certificate) {
            self.tls.send_replace(Some(identity.tls.clone()));
            self.serving = Some(identity.clone());
        }
    }

    async fn store(&mut self, found: Option<Secret>, keyring: &Certificates) -> kube::Result<Secret> {
        self.writes.record(Instant::now());
        let (api, params, data) = (self.secrets(), LeaderClient::post_params(), Some(keyring.data()));
        match found {
            Some(mut secret) => {
                self.cluster.label(&mut secret.metadata);
                api.replace(WEBHOOK_SECRET, &params, &Secret { data, ..secret }).await
            }
            None => {
                let type_ = Some("kubernetes.io/tls".to_owned());
                let secret =
                    Secret { metadata: self.metadata(WEBHOOK_SECRET), type_, data, ..Secret::default() };
                api.create(&params, &secret).await
            }
        }
    }

    async fn register(&mut self, found: Option<Configuration>, wanted: DesiredWebhook) -> Result<(), Error> {
        self.writes.record(Instant::now());
        let api = self.configurations();
        let written = match (found, wanted) {
            (Some(found), wanted) => {
                api.patch(WEBHOOK_CONFIGURATION, &LeaderClient::patch_params(), &wanted.patch(&found)).await
            }
            (None, DesiredWebhook::Whole(webhook)) => {
                let webhooks = serde_json::from_value(json!([webhook])).ok();
                let configuration =
                    Configuration { metadata: self.metadata(WEBHOOK_CONFIGURATION), webhooks };
                api.create(&LeaderClient::post_params(), &configuration).await
            }
            (None, DesiredWebhook::Bundle(_)) => return Err(Error::Unregistered),
        };
        written.map(drop).map_err(|error| Error::Registration(error.into()))
    }

    fn secrets(&self) -> Api<Secret> {
        Api::namespaced(self.cluster.client.clone(), &self.cluster.namespace)
    }

    fn configurations(&self) -> Api<Configuration> {
        Api::all(self.cluster.client.clone())
    }

    fn metadata(&self, name: &str) -> ObjectMeta {
        let labels = Some([("app.kubernetes.io/name".to_owned(), "regcred".to_owned())].into());
        let mut metadata = ObjectMeta { name: Some(name.to_owned()), labels, ..ObjectMeta::default() };
        self.cluster.label(&mut metadata);
        metadata
    }
}
