//! A warning about an API token is given once, however many resources use it.

use chrono::{Days, Utc};
use testbed::gitlab::Operation;
use testbed::prelude::*;

use super::{Account, warning_events};
use crate::credential::app::{reports, same};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_warning_is_given_once_and_agrees_with_issued),
        Scenario::shared(an_issuer_speaks_for_all_who_use_it),
        Scenario::shared(of_two_tokens_the_one_at_fault_is_named),
        Scenario::shared(a_namespace_has_only_so_many_tokens_checked),
    ]
}

async fn a_warning_is_given_once_and_agrees_with_issued(w: World) -> Result<()> {
    let account = Account::of_a_tenant(&w, "shop").await?;
    let (token, secret) = (&account.home.api_token, account.secret_key());
    w.gitlab().set_api_token_expiry(token, Some(Utc::now().date_naive() + Days::new(10)));
    let users = [
        account.credential("a", json!({})).await?,
        account.credential("b", json!({})).await?,
        account.runner().await?,
    ];
    let is_told_once = async |reason: &str, events: &[&str]| {
        for resource in &users {
            reports(resource, "ApiTokenFresh", reason, &[&secret]).await?;
        }
        eventually("it is told once", async || {
            let mut told = warning_events(&users).await?;
            told.sort();
            same(told, events)?;
            same(account.warnings(reason).await?, Some(1.0))
        })
        .await
    };
    is_told_once("ExpiringSoon", &["ExpiringSoon"]).await?;
    same(w.gitlab().count(&account.home.path, Operation::GetApiToken), 1)?;
    let status = w.regcred().args(["status", "-n", account.secret.namespace()]).run().await?;
    ensure!(status.matches("ExpiringSoon").count() == 1 && status.contains(&secret), "{status}");

    w.gitlab().revoke_api_token(token);
    for resource in &users[..2] {
        resource.annotate("regcred.dev/rotate", "now").await?;
        resource.wait_for("Issued", "False", "ApiTokenRejected").await?;
        same(resource.condition("ApiTokenFresh").await?.reason, "ApiTokenRejected")?;
    }
    is_told_once("ApiTokenRejected", &["ApiTokenRejected", "ExpiringSoon"]).await
}

async fn an_issuer_speaks_for_all_who_use_it(w: World) -> Result<()> {
    let (account, shop) = (Account::new(&w, OPERATOR_NAMESPACE, "app").await?, w.namespace("shop").await?);
    // The Secret's other user comes first by age and by name.
    let (other, issuer) = (account.credential("a", json!({})).await?, account.issuer(&shop).await?);
    let teams = [account.issued_to(&shop, "a").await?, account.issued_to(&shop, "b").await?];

    // Left to itself, the token's task would ask again in an hour.
    w.gitlab().revoke_api_token(&account.home.api_token);
    for resource in &teams {
        resource.annotate("regcred.dev/rotate", "now").await?;
        reports(resource, "Issued", "ApiTokenRejected", &[&format!("RegistryIssuer {}", issuer.name())])
            .await?;
        ensure!(resource.condition("ApiTokenFresh").await.is_err());
    }
    for (resource, type_) in [(&issuer, "ApiTokenFresh"), (&issuer, "Ready"), (&other, "ApiTokenFresh")] {
        reports(resource, type_, "ApiTokenRejected", &[&account.secret_key()]).await?;
    }
    eventually("the issuer has the Event", async || {
        same(warning_events(std::slice::from_ref(&issuer)).await?, ["ApiTokenRejected"])
    })
    .await?;
    same(warning_events(&[&teams[..], &[other]].concat()).await?, [""; 0])?;

    account.store(&account.project.api_token).await?;
    for (resource, type_) in [(&issuer, "ApiTokenFresh"), (&issuer, "Ready"), (&teams[0], "Issued")] {
        resource.wait_for(type_, "True", "").await?;
    }
    Ok(())
}

async fn of_two_tokens_the_one_at_fault_is_named(w: World) -> Result<()> {
    let (account, blog) = (Account::of_a_tenant(&w, "shop").await?, w.project("blog"));
    let namespace = account.secret.namespace();
    w.secret_with(namespace, "blog", json!({"token": blog.api_token})).await?;
    let other =
        merged(account.gitlab(), json!({"project": blog.path, "apiTokenSecretRef": {"name": "blog"}}));
    let sources = json!([{"name": "shop", "gitlab": account.gitlab()}, {"name": "blog", "gitlab": other}]);
    let resource = account.credential("both", json!({"source": null, "sources": sources})).await?;
    resource.wait_for("ApiTokenFresh", "True", "").await?;

    w.gitlab().revoke_api_token(&blog.api_token);
    resource.annotate("regcred.dev/rotate", "now").await?;
    resource.wait_for("Issued", "False", "ApiTokenRejected").await?;
    let fresh = resource.condition("ApiTokenFresh").await?;
    ensure!(fresh.status == "False" && fresh.message.contains(&format!("{namespace}/blog")), "{fresh:?}");
    same(account.warnings("ApiTokenRejected").await?, None)
}

async fn a_namespace_has_only_so_many_tokens_checked(w: World) -> Result<()> {
    let account = Account::of_a_tenant(&w, "shop").await?;
    // 256 tokens, each under a key that the Secret lacks.
    w.secret_with(account.secret.namespace(), "empty", json!({})).await?;
    for resource in 0..8 {
        let source = |source| {
            let token = json!({"name": "empty", "key": format!("{resource}-{source}")});
            let gitlab = merged(account.gitlab(), json!({"apiTokenSecretRef": token}));
            json!({"name": format!("s{source}"), "gitlab": gitlab})
        };
        let spec = json!({"sources": (0..32).map(source).collect::<Value>()});
        let resource = account.apply("RegistryCredential", &format!("many-{resource}"), spec).await?;
        resource.wait_for("ApiTokenFresh", "Unknown", "SecretInvalid").await?;
    }
    account.runner().await?.wait_for("ApiTokenFresh", "Unknown", "LimitExceeded").await.map(drop)
}
