//! `regcred run`

use std::{collections::BTreeSet, net::SocketAddr, path::PathBuf};

use clap::builder::BoolishValueParser;
use url::Url;

use super::{
    block_on,
    common::{access, kubeconfig, values},
};
use crate::{
    net::Policy,
    operator::{self, Options, logging},
    rules::targeting::ProtectedNamespaces,
};

#[derive(clap::Args)]
#[command(
    after_help = "Example, outside the cluster:\n  regcred run --context staging --allowed-hosts 'gitlab.com,*.gitlab.com'"
)]
pub struct Args {
    /// Where state, the Lease and trusted resources are [default: the pod's own, else regcred-system]
    #[arg(short, long, env = "REGCRED_NAMESPACE", value_parser = values::namespace_name)]
    namespace: Option<String>,
    /// Where /healthz, /readyz and /metrics are served
    #[arg(long, env = "REGCRED_HTTP_ADDR", value_name = "IP:PORT", default_value = "127.0.0.1:8080")]
    http_addr: SocketAddr,
    /// Where the webhook that adds pull Secrets to pods is served [default: off]
    #[arg(long, env = "REGCRED_WEBHOOK_ADDR", value_name = "IP:PORT")]
    webhook_addr: Option<SocketAddr>,
    /// The webhook's base URL as the API server reaches it; with this, the operator registers it itself
    #[arg(long, env = "REGCRED_WEBHOOK_URL", value_name = "URL", requires = "webhook_addr")]
    webhook_url: Option<Url>,
    /// Globs of more namespaces that only an exact name reaches, such as the platform's own, between commas
    #[arg(long, env = "REGCRED_PROTECTED_NAMESPACES", value_name = "GLOBS", value_delimiter = ',')]
    #[arg(value_parser = namespace_glob)]
    protected_namespaces: Vec<String>,
    /// Outside its own namespace, use only Secrets of these names, no ConfigMaps and no ServiceAccounts' tokens
    #[arg(long, env = "REGCRED_SECRET_NAMES", value_name = "NAMES", value_delimiter = ',', value_parser = secret_name)]
    secret_names: Vec<String>,
    /// Globs of the hosts that the operator may call, between commas [default: any]
    #[arg(long, env = "REGCRED_ALLOWED_HOSTS", value_name = "GLOBS", value_delimiter = ',')]
    allowed_hosts: Vec<String>,
    /// Allow GitLab and registries without TLS
    #[arg(long, env = "REGCRED_ALLOW_HTTP", value_parser = BoolishValueParser::new())]
    allow_http: bool,
    /// Allow GitLab and registries on this machine's own addresses
    #[arg(long, env = "REGCRED_ALLOW_LOOPBACK", value_parser = BoolishValueParser::new())]
    allow_loopback: bool,
    /// Marks this cluster's tokens in GitLab; a cloned cluster needs its own [default: the UID of kube-system]
    #[arg(long, env = "REGCRED_CLUSTER_ID", value_name = "ID", value_parser = values::cluster_id)]
    cluster_id: Option<String>,
    /// Labels for the objects that the operator makes for itself, between commas
    #[arg(long, env = "REGCRED_LABELS", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
    labels: Vec<Option<(String, String)>>,
    /// Certificates to trust for all resources, besides the system's
    #[arg(long, env = "REGCRED_CA_FILE", value_name = "PEM")]
    ca_file: Option<PathBuf>,
    /// Writes to Secrets and ServiceAccounts in flight
    #[arg(long, env = "REGCRED_CONCURRENCY", value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=256))]
    concurrency: u16,
    /// The form of log lines; RUST_LOG sets their level
    #[arg(long, env = "REGCRED_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: logging::Format,
    /// The kubeconfig file [default: KUBECONFIG, ~/.kube/config, or the pod's ServiceAccount]
    #[arg(long, env = "REGCRED_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context
    #[arg(long, env = "REGCRED_CONTEXT", value_name = "NAME")]
    context: Option<String>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    logging::start(args.log_format)?;
    // A task that dies takes the process with it, so that a standby replica takes over.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    block_on(async { operator::run(args.options().await?).await })
}

/// An empty one is only a stray comma.
fn secret_name(text: &str) -> Result<String, String> {
    if text.trim().is_empty() { Ok(String::new()) } else { values::object_name(text.trim()) }
}

/// Refuses a glob that can match no name, which would protect nothing, unnoticed. An empty one is only a stray comma.
fn namespace_glob(text: &str) -> Result<String, &'static str> {
    let glob = text.trim();
    glob.chars()
        .all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '*' | '?'))
        .then(|| glob.to_owned())
        .ok_or("a glob of namespaces has lower-case letters, digits, '-', '*' and '?', as in gke-*,gmp-*")
}

/// Refuses what the API server would, since no state could be written with it. An empty one is only a stray comma.
fn label(text: &str) -> Result<Option<(String, String)>, &'static str> {
    let is_name = |name: &str| {
        let is_edge = |c: char| c.is_ascii_alphanumeric();
        name.len() <= 63
            && name.starts_with(is_edge)
            && name.ends_with(is_edge)
            && name.chars().all(|c| is_edge(c) || "-_.".contains(c))
    };
    if text.trim().is_empty() {
        return Ok(None);
    }
    let (key, value) = text
        .split_once('=')
        .map(|(key, value)| (key.trim(), value.trim()))
        .ok_or("give KEY=VALUE, as in team=platform")?;
    let is_key = match key.split_once('/') {
        Some(("regcred.dev", _)) => return Err("labels under regcred.dev are the operator's own"),
        Some((prefix, name)) => values::object_name(prefix).is_ok_and(|it| it == prefix) && is_name(name),
        None => is_name(key),
    };
    let rule = "a label's name and value have up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";
    (is_key && (value.is_empty() || is_name(value)))
        .then(|| Some((key.to_owned(), value.to_owned())))
        .ok_or(rule)
}

impl Args {
    async fn options(self) -> anyhow::Result<Options> {
        let hosts =
            self.allowed_hosts.iter().map(|glob| glob.trim().to_owned()).filter(|glob| !glob.is_empty());
        Ok(Options {
            kube: kubeconfig::load(self.kubeconfig.as_deref(), self.context.as_deref()).await?,
            namespace: self.namespace,
            cluster_id: self.cluster_id,
            http_addr: self.http_addr,
            webhook_addr: self.webhook_addr,
            webhook_url: self.webhook_url,
            policy: Policy {
                allowed_hosts: hosts.collect(),
                allow_http: self.allow_http,
                allow_loopback: self.allow_loopback,
                extra_roots: access::read_ca_file(self.ca_file.as_deref())?,
                ..Policy::default()
            },
            protected: ProtectedNamespaces { globs: self.protected_namespaces },
            labels: self.labels.into_iter().flatten().collect(),
            secret_names: BTreeSet::from_iter(self.secret_names)
                .into_iter()
                .filter(|it| !it.is_empty())
                .collect(),
            concurrency: self.concurrency.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_that_can_match_no_namespace_is_refused() {
        assert_eq!([" gke-*\n", ""].map(|text| namespace_glob(text).unwrap()), ["gke-*", ""]);
        for text in ["GKE-*", "gke-.*", "gke-* gmp-*", "'gke-*'", "{gke,gmp}-*", "gke\u{2011}*"] {
            assert!(namespace_glob(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_label_is_taken_as_typed_or_refused_before_the_api_server_would() {
        assert_eq!(label(" example.com/team = a_b "), Ok(Some(("example.com/team".into(), "a_b".into()))));
        assert_eq!([label("empty="), label(" ")], [Ok(Some(("empty".into(), String::new()))), Ok(None)]);
        for text in
            ["team", "=a", "team=a b", "team=-a", "Example.com/team=a", "a/b/c=d", "regcred.dev/managed=true"]
        {
            assert!(label(text).is_err(), "{text}");
        }
    }
}
