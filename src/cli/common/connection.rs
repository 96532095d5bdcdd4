//! Reaching the cluster the way kubectl does.

use std::{fmt::Debug, path::PathBuf, time::Duration};

use anyhow::bail;
use chrono::{DateTime, TimeDelta, Utc};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Client, client::ClientBuilder};
use tokio::sync::OnceCell;
use tower::{BoxError, timeout::TimeoutLayer, util::MapErrLayer};

use super::{Object, ObjectApi, error::unanswered, invocation, kubeconfig, shell, values};
use crate::{cluster::ApiError, net::ClockOffset};

pub const HEADING: &str = "Cluster options";
/// Calls in flight, where a command makes many.
pub const CONCURRENCY: usize = 16;

/// Which cluster.
#[derive(clap::Args, Clone, Debug)]
pub struct ClusterArgs {
    /// The kubeconfig file [default: $KUBECONFIG, else ~/.kube/config]
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context [default: the current one]
    #[arg(long, value_name = "NAME", help_heading = HEADING)]
    context: Option<String>,
    /// How long to wait for each answer of the API server
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = values::duration)]
    #[arg(help_heading = HEADING)]
    request_timeout: Duration,
}

/// Which cluster, and one namespace in it.
#[derive(clap::Args, Clone, Debug)]
pub struct NamespaceArgs {
    /// The namespace [default: the context's]
    #[arg(short, long, value_parser = values::namespace_name, help_heading = HEADING)]
    pub namespace: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

/// Which cluster, and one namespace or all.
#[derive(clap::Args, Clone, Debug)]
pub struct ScopeArgs {
    /// Every namespace
    #[arg(short = 'A', long, help_heading = HEADING)]
    all_namespaces: bool,
    #[command(flatten)]
    pub one: NamespaceArgs,
}

#[derive(Clone)]
pub struct Connection {
    /// Each of its calls has the deadline of `--request-timeout`.
    pub client: Client,
    /// The one asked for, else the context's.
    pub namespace: String,
    pub all_namespaces: bool,
    /// The API server's address.
    pub server: String,
    /// `--kubeconfig` and `--context`, if they were given, each after a space.
    pub flags: String,
    clock_offset: OnceCell<TimeDelta>,
}

impl ClusterArgs {
    pub async fn connect(&self) -> anyhow::Result<Connection> {
        let mut config = kubeconfig::load(self.kubeconfig.as_deref(), self.context.as_deref()).await?;
        let deadline = self.request_timeout;
        // The timeout layer waits only for the headers. This timeout covers a body that stalls.
        config.read_timeout = Some(deadline * 2);
        let namespace = config.default_namespace.clone();
        let server = config.cluster_url.to_string().trim_end_matches('/').to_owned();
        // In lower case, since `ApiError` takes a long word with capitals, such as the host of EKS, for a token.
        let mut named = server.to_lowercase();
        if let Some(proxy) = config.proxy_url.as_ref().and_then(|proxy| proxy.host()) {
            named += &format!(", through the proxy {proxy} of HTTPS_PROXY or the kubeconfig's proxy-url");
        }
        let client = ClientBuilder::try_from(config)
            .map_err(kubeconfig::unusable)?
            .with_layer(&TimeoutLayer::new(deadline))
            .with_layer(&MapErrLayer::new(move |cause: BoxError| unanswered(&named, deadline, &*cause)))
            .build();
        Ok(Connection {
            client,
            namespace,
            all_namespaces: false,
            server,
            flags: self.flags(),
            clock_offset: OnceCell::new(),
        })
    }

    fn flags(&self) -> String {
        let kubeconfig = self.kubeconfig.as_ref().map(|path| path.to_string_lossy());
        [("kubeconfig", kubeconfig.as_deref()), ("context", self.context.as_deref())]
            .into_iter()
            .filter_map(|(flag, value)| Some(format!(" --{flag} {}", shell::quote(value?))))
            .collect()
    }
}

impl NamespaceArgs {
    pub async fn connect(&self) -> anyhow::Result<Connection> {
        let connection = self.cluster.connect().await?;
        Ok(Connection { namespace: self.namespace.clone().unwrap_or(connection.namespace), ..connection })
    }
}

impl ScopeArgs {
    pub async fn connect(&self) -> anyhow::Result<Connection> {
        Ok(Connection { all_namespaces: self.all_namespaces, ..self.one.connect().await? })
    }
}

impl Connection {
    /// The namespace that `-n` means, or `None` for `-A`.
    pub fn scope(&self) -> Option<&str> {
        (!self.all_namespaces).then_some(&self.namespace)
    }

    pub fn scoped<K: Object>(&self) -> ObjectApi<K> {
        ObjectApi::of::<K>(self, self.scope())
    }

    pub fn within<K: Object>(&self, namespace: &str) -> ObjectApi<K> {
        ObjectApi::of::<K>(self, Some(namespace))
    }

    pub fn all<K: Object>(&self) -> ObjectApi<K> {
        ObjectApi::of::<K>(self, None)
    }

    /// Whether the cluster has regcred's CRDs. Anyone may ask this, whereas a list may be forbidden either way.
    pub async fn has_crds(&self) -> bool {
        self.client.list_api_group_resources("regcred.dev/v1").await.is_ok()
    }

    /// For a command that has found nothing: a misspelt namespace must not pass for a healthy one.
    pub async fn require_namespace(&self) -> anyhow::Result<()> {
        if let Some(name) = self.scope()
            && matches!(self.all::<Namespace>().get(name).await, Ok(None))
        {
            bail!("there is no namespace {name}; choose one with -n, or all with -A");
        }
        Ok(())
    }

    /// What `-n` or `-A` means, for messages.
    pub fn place(&self) -> String {
        self.scope().map_or("any namespace".to_owned(), |name| format!("namespace {name}"))
    }

    /// The API server's time, which a laptop's wrong clock does not disturb.
    pub async fn now(&self) -> anyhow::Result<DateTime<Utc>> {
        let measure = async || {
            let request = http::Request::get("/version").body(kube::client::Body::empty())?;
            let sent = Utc::now();
            let response = self.client.send(request).await.map_err(ApiError::from)?;
            let date = response.headers().get(http::header::DATE).and_then(|date| date.to_str().ok());
            let offset = date.and_then(|date| ClockOffset::measure(date, sent, Utc::now()).ok()?);
            // The header counts whole seconds, so a small offset is only its rounding.
            let offset = offset.map(TimeDelta::from).filter(|offset| offset.abs() > TimeDelta::seconds(2));
            anyhow::Ok(offset.unwrap_or_default())
        };
        Ok(Utc::now() + *self.clock_offset.get_or_try_init(measure).await?)
    }

    /// The start of a kubectl command that reaches this same cluster when it is pasted.
    pub fn kubectl(&self) -> String {
        format!("kubectl{}", self.flags)
    }

    pub fn helm(&self) -> String {
        format!("helm{}", self.flags.replace(" --context ", " --kube-context "))
    }

    /// One of our own commands, to paste. `words` are quoted already.
    pub fn regcred(&self, words: &str) -> String {
        format!("{} {words}{}", invocation::program(), self.flags)
    }
}
