//! The flags of `create` for the sources `harbor`, `quay` and `jfrog`.

use anyhow::{Context, bail};
use serde_json::{Value, json};

use crate::{cli::common::values::object_name, source::ServiceUrl, util::text::trim};

const HARBOR: &str = "Harbor options";
const QUAY: &str = "Quay options";
const JFROG: &str = "JFrog options";
const NOT_FOR_HARBOR: [&str; 5] =
    ["url", "api_token_secret", "dependency_proxy", "runner", "service_account"];
const NOT_FOR_EXPIRING: [&str; 5] = ["url", "api_token_secret", "dependency_proxy", "runner", "lifetime"];

#[derive(clap::Args)]
pub struct VendorArgs {
    /// Pull from this Harbor project
    #[arg(long, group = "owner", value_name = "HOST/PROJECT", conflicts_with_all = NOT_FOR_HARBOR, help_heading = HARBOR)]
    harbor: Option<String>,
    /// Pull from this Quay, such as quay.io
    #[arg(long, group = "owner", value_name = "HOST", conflicts_with_all = NOT_FOR_EXPIRING, help_heading = QUAY)]
    quay: Option<String>,
    /// Pull from this JFrog platform
    #[arg(long, group = "owner", value_name = "HOST", conflicts_with_all = NOT_FOR_EXPIRING, help_heading = JFROG)]
    jfrog: Option<String>,

    /// The Secret with the username and password of an account that may make robots
    #[arg(long, value_name = "SECRET", value_parser = object_name, help_heading = HARBOR)]
    robot_from: Option<String>,
    /// The robot account that trusts --service-account
    #[arg(long, value_name = "ORGANIZATION+NAME", help_heading = QUAY)]
    robot: Option<String>,
    /// The OpenID Connect integration that trusts --service-account
    #[arg(long, value_name = "NAME", help_heading = JFROG)]
    provider_name: Option<String>,
}

impl VendorArgs {
    /// The value of `spec.source`, if one of these registries was given.
    pub fn source(&self, service_account: Option<&str>) -> anyhow::Result<Option<Value>> {
        let vendors = [
            ("harbor", &self.harbor, "robot-from", &self.robot_from),
            ("quay", &self.quay, "robot", &self.robot),
            ("jfrog", &self.jfrog, "provider-name", &self.provider_name),
        ];
        let mut given = None;
        for (kind, address, flag, value) in vendors {
            match (address, value) {
                (Some(address), Some(value)) => given = Some((kind, trim(address), trim(value))),
                (Some(_), None) => bail!("--{kind} needs --{flag}"),
                (None, Some(_)) => bail!("--{flag} goes only with --{kind}"),
                (None, None) => {}
            }
        }
        let Some((kind, address, value)) = given else { return Ok(None) };
        let url = ServiceUrl::parse(address)?;
        let account = || {
            service_account
                .with_context(|| format!("--{kind} needs --service-account, the identity that it trusts"))
        };
        let fields = match kind {
            "harbor" => json!({"url": url, "project": project(address)?, "robotSecretRef": {"name": value}}),
            "quay" => json!({"url": url, "robot": value, "serviceAccountName": account()?}),
            _ => json!({"url": url, "providerName": value, "serviceAccountName": account()?}),
        };
        Ok(Some(json!({kind: fields})))
    }
}

/// The address of a project's page in Harbor has its number and not its name, so it will not do.
fn project(address: &str) -> anyhow::Result<String> {
    let bare = address.split_once("://").map_or(address, |(_, rest)| rest).trim_end_matches('/');
    let project = bare.split_once('/').map(|(_, project)| project).filter(|project| !project.contains('/'));
    project
        .map(str::to_lowercase)
        .context("give --harbor as HOST/PROJECT, the way that its images' names start")
}
