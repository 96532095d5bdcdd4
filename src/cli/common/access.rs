//! `--ca-file` and `--allow-http`: calling GitLab and registries from the user's machine.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use k8s_openapi::{ByteString, api::core::v1::ConfigMap};
use kube::api::ObjectMeta;

use crate::{
    net::{Net, Policy},
    util::text,
};

pub const HEADING: &str = "GitLab options";

#[derive(clap::Args, Clone, Debug)]
pub struct AccessArgs {
    /// Certificates to trust when calling GitLab, in PEM
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    pub ca_file: Option<PathBuf>,
    /// Let the API token go to an http:// address
    #[arg(long, help_heading = HEADING)]
    pub allow_http: bool,
}

impl AccessArgs {
    pub fn net(&self) -> anyhow::Result<Net> {
        local_net(self.allow_http, read_ca_file(self.ca_file.as_deref())?)
    }
}

/// Call it only once: the file may be a pipe.
pub fn read_ca_file(path: Option<&Path>) -> anyhow::Result<Option<Vec<u8>>> {
    let Some(path) = path else { return Ok(None) };
    std::fs::read(path).map(Some).with_context(|| format!("cannot read --ca-file {}", path.display()))
}

/// On a person's own machine, loopback is a tunnel or a port-forward.
pub fn local_net(allow_http: bool, extra_roots: Option<Vec<u8>>) -> anyhow::Result<Net> {
    let policy = Policy { allow_http, allow_loopback: true, extra_roots, ..Policy::default() };
    Net::new(policy, |_| {}).context("cannot use --ca-file")
}

/// The ConfigMap that hands the certificates of `--ca-file` on to the operator.
pub fn ca_config_map(bundle: Vec<u8>, metadata: ObjectMeta) -> anyhow::Result<ConfigMap> {
    let (key, map) = ("ca.crt".to_owned(), ConfigMap { metadata, ..Default::default() });
    Ok(match text::decode(&bundle) {
        Some(pem) if pem.contains("PRIVATE KEY-----") => {
            bail!(
                "--ca-file holds a private key, which must not go into a ConfigMap; give the certificate alone"
            )
        }
        Some(pem) => ConfigMap { data: Some([(key, pem)].into()), ..map },
        None => ConfigMap { binary_data: Some([(key, ByteString(bundle))].into()), ..map },
    })
}
