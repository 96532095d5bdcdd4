//! Which resources and sources the arguments of `rotate` mean.

use anyhow::{bail, ensure};

use crate::{
    api::SourceSpec,
    cli::common::{AnyResource, Connection, ResourceKind, ResourceName, resource, values},
    registry::RegistryKey,
    rules::grants::is_in_gitlab_path,
    source::gitlab,
};

#[derive(clap::Args)]
pub struct ChoiceArgs {
    /// The RegistryCredential
    #[arg(required_unless_present_any = ["all", "issuer"], conflicts_with_all = ["all", "issuer", "all_namespaces"])]
    name: Option<ResourceName>,
    /// Every RegistryCredential in the namespace, or with -A in the cluster
    #[arg(long)]
    pub all: bool,
    /// Only this item of its spec.sources
    #[arg(long, value_name = "NAME", conflicts_with_all = ["all", "issuer"])]
    source: Option<String>,
    /// Every token from this RegistryIssuer, in all namespaces
    #[arg(long, value_name = "NAME", value_parser = values::object_name, conflicts_with_all = ["all", "namespace"])]
    issuer: Option<String>,
    /// With --issuer: only the tokens that can pull from this project or group, or from a part of it
    #[arg(long, requires = "issuer", conflicts_with_all = ["name", "all"])]
    path: Option<String>,
}

impl ChoiceArgs {
    /// At least one resource.
    pub async fn resources(&self, connection: &Connection) -> anyhow::Result<Vec<AnyResource>> {
        let scope = connection.scope().filter(|_| self.issuer.is_none());
        let mut all =
            resource::list_in(connection, scope).await?.ok_or_else(|| resource::not_installed(connection))?;
        if let Some(name) = &self.name {
            if !all.iter().any(|it| name.means(it))
                && let Some(issuer) = resource::issuers(connection).await?.iter().find(|it| name.means(it))
            {
                bail!(
                    "{issuer} has no token to rotate. To rotate the tokens that it has minted, or to replace its API token:\n  {}\n  {}",
                    connection.regcred(&format!("rotate --issuer {}", issuer.name())),
                    connection.regcred(&format!("set-token {}", issuer.arguments()))
                );
            }
            // They are sorted by kind, so of two namesakes the first is the one that can rotate.
            let named = Vec::from_iter(resource::named(&all, name, connection)?.into_iter().take(1).cloned());
            named.iter().try_for_each(|resource| resource.require_source(self.source.as_deref()))?;
            return Ok(named);
        }
        all.retain(|it| {
            it.kind == ResourceKind::RegistryCredential && (self.all || !self.issued(it).is_empty())
        });
        if let Some(issuer) = self.issuer.as_ref().filter(|_| all.is_empty()) {
            let path = self.path.as_ref().map(|path| format!(" for {path}")).unwrap_or_default();
            let status = connection.regcred(&format!("status registryissuer/{issuer}"));
            bail!(
                "no source has a token from RegistryIssuer {issuer}{path}; see which paths are in use with: {status}"
            );
        }
        ensure!(
            !all.is_empty(),
            "there is no RegistryCredential in {}; choose another with -n, or all with -A",
            connection.place()
        );
        Ok(all)
    }

    /// The one item of its `spec.sources` that is meant, or `None` for all. A request cannot name several.
    pub fn source<'a>(&'a self, resource: &'a AnyResource) -> Option<&'a str> {
        match &self.issued(resource)[..] {
            [only] => only.name,
            _ => self.source.as_deref(),
        }
    }

    /// Its sources that `--issuer` and `--path` mean.
    fn issued<'a>(&self, resource: &'a AnyResource) -> Vec<SourceSpec<'a>> {
        let is_meant = |spec: &SourceSpec| {
            let gitlab =
                spec.source.gitlab.as_ref().filter(|it| self.issuer.is_some() && it.issuer == self.issuer)?;
            let Some(wanted) = self.path.as_ref().map(|path| path.trim().trim_matches('/')) else {
                return Some(true);
            };
            // The keys have the present path of a project that was renamed, or that the spec names by its id or URL.
            let keys = resource
                .status
                .source(spec.name)
                .registries
                .into_iter()
                .flat_map(|it| RegistryKey::parse(&it));
            let paths = keys.map(|key| key.path().to_owned()).filter(|path| !path.is_empty());
            let paths = Vec::from_iter(paths.chain(gitlab::path(gitlab)));
            let overlaps = |path: &String| is_in_gitlab_path(path, wanted) || is_in_gitlab_path(wanted, path);
            // A source whose path is unknown is included: after a leak, a token too many costs nothing.
            Some(paths.is_empty() || paths.iter().any(overlaps))
        };
        resource.source_specs(None).into_iter().filter(|spec| is_meant(spec) == Some(true)).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_path_means_every_token_that_may_pull_from_it() {
        let source =
            |name, field: &str, path| json!({"name": name, "gitlab": {"issuer": "company", field: path}});
        let sources = [
            source("cart", "project", json!("teams/shop/cart")),
            source("shop", "group", json!("teams/shop")),
            source("neighbour", "group", json!("teams/shop-2")),
            source("renamed", "project", json!("teams/old")),
            source("unseen", "project", json!(7)),
        ];
        let status = json!({"sources": [
            {"name": "renamed", "ready": true, "reason": "", "message": "", "registries": ["r.test/teams/shop/web"]},
        ]});
        let object = json!({"metadata": {"name": "all"}, "spec": {"sources": sources}, "status": status});
        let resource =
            AnyResource::new(ResourceKind::RegistryCredential, serde_json::from_value(object).unwrap());
        let meant = |issuer: &str, path: &str| {
            let args = ChoiceArgs {
                name: None,
                all: false,
                source: None,
                issuer: Some(issuer.into()),
                path: Some(path.into()),
            };
            Vec::from_iter(args.issued(&resource).iter().filter_map(|spec| spec.name))
        };
        assert_eq!(meant("company", "Teams/Shop/"), ["cart", "shop", "renamed", "unseen"]);
        assert_eq!(meant("company", "teams/shop/cart"), ["cart", "shop", "unseen"]);
        assert!(meant("other", "teams").is_empty());
    }
}
