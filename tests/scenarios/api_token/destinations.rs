//! An API token goes only where a valid spec points it, and an id only to the GitLab that gave it.

use testbed::gitlab::{Operation, Role};
use testbed::prelude::*;

use super::{Account, SELF_ROTATE};
use crate::credential::app::{A_WHILE, same};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(an_invalid_spec_sends_its_token_nowhere),
        Scenario::shared(an_id_does_not_follow_an_issuer_to_another_gitlab),
    ]
}

async fn an_invalid_spec_sends_its_token_nowhere(w: World) -> Result<()> {
    let (account, other) =
        (Account::of_a_tenant(&w, "shop").await?, crate::contract::start(&w, "", None).await?);
    account.secret.annotate(SELF_ROTATE, "72h").await?;
    let at_other = merged(account.gitlab(), json!({"url": other.url()}));
    let astray = merged(at_other.clone(), json!({"project": "https://gitlab.invalid/team/app"}));
    let too_often = json!({"source": {"gitlab": at_other}, "rotation": {"interval": "5s"}});
    let resources = [
        account.apply("RegistryCredential", "astray", json!({"source": {"gitlab": astray}})).await?,
        account.apply("RegistryCredential", "often", too_often).await?,
        account.apply("RunnerCredential", "runner", json!({"gitlab": astray})).await?,
    ];
    for resource in &resources {
        resource.wait_for("Issued", "False", "InvalidSpec").await?;
    }
    throughout(A_WHILE, "nothing is sent", async || same(other.requests("").len(), 0)).await?;
    for resource in &resources {
        resource.delete().await?;
        resource.gone().await?;
    }
    same(other.requests("").len(), 0)
}

async fn an_id_does_not_follow_an_issuer_to_another_gitlab(w: World) -> Result<()> {
    let (account, shop) = (Account::new(&w, OPERATOR_NAMESPACE, "app").await?, w.namespace("shop").await?);
    let (issuer, resource) = (account.issuer(&shop).await?, account.issued_to(&shop, "app").await?);

    // It lacks the project, and has given its id to another that the grant covers.
    let (other, group) =
        (crate::contract::start(&w, "", Some("registry.test")).await?, &account.project.group);
    for number in 0..w.gitlab().project(&account.project.path) {
        other.project(&format!("{group}/other-{number}"));
    }
    let (secret, token) = (w.name("other-api"), other.api_token(group, Role::Owner, &["api"]));
    w.secret_with(OPERATOR_NAMESPACE, &secret, json!({"token": token})).await?;
    resource.patch(json!({"spec": {"sources": [resource.get().await?["spec"]["sources"][0]]}})).await?;
    issuer
        .patch(json!({"spec": {"gitlab": {"url": other.url(), "apiTokenSecretRef": {"name": secret}}}}))
        .await?;
    issuer.ready().await?;

    resource.annotate("regcred.dev/rotate", "now").await?;
    resource.wait_for("Issued", "False", "NotFound").await?;
    same(other.count("", Operation::CreateDeployToken), 0)
}
