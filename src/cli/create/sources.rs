//! The flags of `create` that say where credentials come from in GitLab and in Secrets.

use anyhow::bail;
use serde_json::{Value, json};

use crate::{
    cli::common::{access, values::object_name},
    gitlab::{BaseUrl, OwnerKind, OwnerRef},
    util::text::{self, free_label},
};

const GITLAB_COM: &str = "https://gitlab.com";
/// The length of a source's name, before any number that makes it unique.
const LONGEST_NAME: usize = 56;

#[derive(clap::Args)]
pub struct SourceArgs {
    /// A project: its path, URL or id. Repeat it, or mix it with --group and --from-secret, for one Secret that
    /// serves them all
    #[arg(long, value_name = "PATH", help_heading = access::HEADING)]
    #[arg(required_unless_present_any = ["group", "from_secret", "owner"])]
    project: Vec<String>,
    /// A group, for all of its projects: its path, URL or id
    #[arg(long, value_name = "PATH", help_heading = access::HEADING)]
    group: Vec<String>,
    /// Ask this RegistryIssuer for the tokens, and store no API token
    #[arg(long, value_name = "NAME", value_parser = object_name, help_heading = access::HEADING)]
    #[arg(conflicts_with_all = ["url", "api_token_secret", "runner", "owner"])]
    issuer: Option<String>,
    /// GitLab's address [default: that of the project's or group's URL, else https://gitlab.com]
    #[arg(long, help_heading = access::HEADING)]
    url: Option<String>,
    /// Use the API token under the key "token" of this Secret, and do not ask for one
    #[arg(long, value_name = "NAME", value_parser = object_name, help_heading = access::HEADING)]
    pub api_token_secret: Option<String>,
    /// Also pull through the group's dependency proxy
    #[arg(long, conflicts_with_all = ["project", "runner"], help_heading = access::HEADING)]
    pub dependency_proxy: bool,
    /// Copy the credential in this Secret. One that holds only a username and password needs its registry
    #[arg(long, value_name = "NAME[=REGISTRY]", value_parser = secret_and_registry, conflicts_with = "runner")]
    #[arg(help_heading = "Copied log-in options")]
    from_secret: Vec<(String, Option<String>)>,
}

impl SourceArgs {
    /// Items of `spec.sources`. Fields that were not given are null.
    pub fn items(&self, name: &str) -> anyhow::Result<Vec<Value>> {
        let for_gitlab = self.issuer.is_some() || self.url.is_some() || self.api_token_secret.is_some();
        if (for_gitlab || self.dependency_proxy) && self.owners().next().is_none() {
            bail!("the options for GitLab need --project or --group");
        }
        let mut items = Vec::new();
        for (kind, path) in self.owners() {
            let gitlab = self.gitlab(name, Some((kind, path)))?;
            let path = gitlab[kind.to_string()].as_str().unwrap_or_default();
            let name = free_name(path, &items);
            items.push(json!({"name": name, "gitlab": gitlab}));
        }
        for (secret, registry) in &self.from_secret {
            let (name, registries) = (free_name(secret, &items), Vec::from_iter(registry));
            items.push(json!({"name": name, "secret": {"name": secret}, "registries": registries}));
        }
        Ok(items)
    }

    /// The `gitlab` section of a runner or an issuer.
    pub fn only_gitlab(&self, name: &str) -> anyhow::Result<Value> {
        if self.owners().count() > 1 {
            bail!("a runner belongs to one project or group; create one for each");
        }
        self.gitlab(name, self.owners().next())
    }

    /// The name of the Secret that holds the API token, if one is stored.
    pub fn token_secret(&self, name: &str) -> String {
        self.api_token_secret.clone().unwrap_or_else(|| format!("{name}-api"))
    }

    fn owners(&self) -> impl Iterator<Item = (OwnerKind, &str)> {
        let projects = self.project.iter().map(|path| (OwnerKind::Project, text::trim(path)));
        projects.chain(self.group.iter().map(|path| (OwnerKind::Group, text::trim(path))))
    }

    /// A wrong guess would send the API token to another GitLab, so an ambiguous path is an error.
    fn base(&self) -> anyhow::Result<BaseUrl> {
        if let Some(url) = &self.url {
            return Ok(BaseUrl::parse(url)?);
        }
        let Some((kind, path)) = self.owners().next() else { bail!("that needs --url, GitLab's address") };
        if let Some(url) = url::Url::parse(path).ok().filter(|url| matches!(url.scheme(), "http" | "https")) {
            return Ok(BaseUrl::parse(&url.origin().ascii_serialization())?);
        }
        let first = path.split_once('/').map_or("", |(first, _)| first);
        let on_gitlab_com = first == "gitlab.com" || first.starts_with("git@gitlab.com:");
        if first.contains(['.', ':']) && !on_gitlab_com {
            bail!("the {kind} seems to start with a host; say which GitLab it is on with --url");
        }
        Ok(BaseUrl::parse(GITLAB_COM)?)
    }

    fn gitlab(&self, name: &str, owner: Option<(OwnerKind, &str)>) -> anyhow::Result<Value> {
        // The path stays as typed: parsing a project's URL takes GitLab's address, which only the issuer has.
        if let (Some(issuer), Some((kind, path))) = (&self.issuer, owner) {
            return Ok(
                json!({"issuer": issuer, kind.to_string(): path, "dependencyProxy": self.dependency_proxy}),
            );
        }
        let base = self.base()?;
        let mut gitlab = json!({
            "url": Some(base.to_string()).filter(|url| url != GITLAB_COM),
            "dependencyProxy": self.dependency_proxy,
            "apiTokenSecretRef": {"name": self.token_secret(name)},
        });
        if let Some((kind, path)) = owner {
            gitlab[kind.to_string()] = json!(OwnerRef::parse(kind, path, &base)?.to_string());
        }
        Ok(gitlab)
    }
}

/// A source's name, from the last part of its `path`, that none of `items` has.
pub fn free_name(path: &str, items: &[Value]) -> String {
    free_label(path.rsplit('/').find(|last| !last.is_empty()).unwrap_or_default(), LONGEST_NAME, |name| {
        items.iter().all(|item| item["name"] != name)
    })
}

fn secret_and_registry(value: &str) -> Result<(String, Option<String>), String> {
    let (name, registry) =
        value.split_once('=').map_or((value, None), |(name, registry)| (name, Some(registry)));
    Ok((object_name(name)?, registry.map(|registry| text::trim(registry).to_owned())))
}
