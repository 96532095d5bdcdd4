//! Several sources in one Secret, and teams that serve themselves through a RegistryIssuer.

mod budget;
mod delivering_grants;
mod grants;
mod lost_state;
mod merging;
mod teams;
mod withdrawal;

use testbed::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    [
        merging::scenarios(),
        budget::scenarios(),
        grants::scenarios(),
        delivering_grants::scenarios(),
        withdrawal::scenarios(),
        lost_state::scenarios(),
        teams::scenarios(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// The name of each scenario's RegistryCredential and pull Secret, outside the operator's namespace.
const NAME: &str = "registries";

fn manifest(namespace: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({"namespace": namespace, "name": name});
    json!({"apiVersion": "regcred.dev/v1", "kind": "RegistryCredential", "metadata": metadata, "spec": spec})
}

/// An issuer that grants each namespace the group that its label `team` names.
struct Company {
    issuer: Object,
    api_token: String,
    grants: Value,
}

impl Company {
    async fn new(w: &World) -> Result<Self> {
        let (name, Project { api_token, group, .. }) = (w.name("company"), w.project("platform/base"));
        w.secret_with(OPERATOR_NAMESPACE, &name, json!({"token": api_token})).await?;
        let grants = json!([{
            "namespaces": {"selector": {"matchExpressions": [{"key": "team", "operator": "Exists"}]}},
            "paths": [format!("{group}/$(label:team)"), format!("{group}/platform")],
        }]);
        let company = Self { issuer: w.object("RegistryIssuer", "", &name), api_token, grants };
        company.apply(w).await?;
        Ok(company)
    }

    async fn apply(&self, w: &World) -> Result<()> {
        let name = self.issuer.name();
        let gitlab = json!({"url": w.gitlab().url(), "apiTokenSecretRef": {"name": name}});
        let spec = json!({"gitlab": gitlab, "grants": self.grants});
        let issuer = json!({"apiVersion": "regcred.dev/v1", "kind": "RegistryIssuer", "metadata": {"name": name}, "spec": spec});
        w.apply(issuer).await?.ready().await
    }

    async fn team(&self, w: &World, team: &str) -> Result<String> {
        w.namespace_with(team, json!({"labels": {"team": team}})).await
    }

    fn source(&self, name: &str, project: impl Into<Value>) -> Value {
        json!({"name": name, "gitlab": {"issuer": self.issuer.name(), "project": project.into()}})
    }
}

/// Waits until status says this of the source, for the present spec, and returns its message.
async fn source_says(resource: &Object, name: &str, reason: &str) -> Result<String> {
    eventually(&format!("source {name} is {reason}"), async || {
        let object = resource.get().await?;
        ensure!(object["status"]["observedGeneration"] == object["metadata"]["generation"]);
        let source = items(&object["status"]["sources"]).iter().find(|source| source["name"] == name);
        let source = source.context("status lacks it")?;
        ensure!(source["reason"] == reason, "{source}");
        Ok(text(&source["message"]).to_owned())
    })
    .await
}

/// Waits until the pull Secret has exactly these keys.
async fn has_keys(w: &World, namespace: &str, secret: &str, keys: &[&str]) -> Result<()> {
    let mut expected = keys.to_vec();
    expected.sort_unstable();
    eventually(&format!("the Secret's keys are {expected:?}"), async || {
        let found: Vec<String> = w.logins(namespace, secret).await?.into_keys().collect();
        ensure!(found == expected, "they are {found:?}");
        Ok(())
    })
    .await
}

async fn has_live_tokens(w: &World, project: &Project, count: usize) -> Result<()> {
    within(secs(30), &format!("{} has {count} live tokens", project.path), async || {
        let live = w.gitlab().live_tokens(&project.path);
        ensure!(live.len() == count, "it has {:?}", live.iter().map(|it| &it.name).collect::<Vec<_>>());
        Ok(())
    })
    .await
}
