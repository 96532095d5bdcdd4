//! A token that is lost is reported, and never sent to the route again.

use testbed::gitlab::{Fault, Role};
use testbed::prelude::*;

use super::{Account, warning_events};
use crate::credential::app::{A_WHILE, reports, same};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_lost_reply_is_reported_at_once_and_never_repeated),
        Scenario::shared(an_issuers_loss_is_told_on_the_issuer),
        Scenario::shared(a_revert_loses_nothing),
    ]
}

async fn a_lost_reply_is_reported_at_once_and_never_repeated(w: World) -> Result<()> {
    let account = Account::of_a_tenant(&w, "shop").await?;
    let users = [account.credential("app", json!({})).await?, account.runner().await?];
    let lost = account.break_rotation(Fault::LoseReply);
    account.reach_day(17).await?;

    let (secret, status) = (account.secret_key(), users[0].status().await?);
    let pulls = format!("pulls begin to fail at {}", text(&status["expiresAt"]));
    reports(&users[0], "ApiTokenFresh", "ApiTokenLost", &[&secret, &pulls, "set-token"]).await?;
    reports(&users[1], "ApiTokenFresh", "ApiTokenLost", &[&secret]).await?;
    same(account.warnings("ApiTokenLost").await?, Some(1.0))?;
    drop(lost);
    account.reach_day(19).await?;
    users[0].annotate("regcred.dev/rotate", "now").await?;
    users[0].wait_for("Issued", "False", "ApiTokenRejected").await?;
    throughout(A_WHILE, "the call is not repeated", async || {
        same(account.rotate_calls(), 1)?;
        same(users[0].condition("ApiTokenFresh").await?.reason, "ApiTokenLost")
    })
    .await?;
    same(warning_events(&users).await?, ["ApiTokenLost"])?;

    // A person's token has a year to live, which is more than was asked for.
    let next = w.gitlab().api_token(&account.project.path, Role::Maintainer, &["api"]);
    account.store(&next).await?;
    eventually("the new token is rotated too", async || {
        same(Some(&account.stored().await?), w.gitlab().api_token_family(&next).get(1))
    })
    .await?;
    for type_ in ["ApiTokenFresh", "Issued"] {
        users[0].wait_for(type_, "True", "").await?;
    }
    same(account.warnings("ApiTokenLost").await?, None)
}

async fn an_issuers_loss_is_told_on_the_issuer(w: World) -> Result<()> {
    let (account, shop) = (Account::new(&w, OPERATOR_NAMESPACE, "app").await?, w.namespace("shop").await?);
    let (issuer, resource) = (account.issuer(&shop).await?, account.issued_to(&shop, "app").await?);
    let _lost = account.break_rotation(Fault::LoseReply);
    account.reach_day(17).await?;

    let pulls = format!("pulls begin to fail at {}", text(&resource.status().await?["expiresAt"]));
    reports(&issuer, "ApiTokenFresh", "ApiTokenLost", &[&account.secret_key(), &pulls]).await?;
    issuer.wait_for("Ready", "False", "ApiTokenRejected").await?;
    same(account.warnings("ApiTokenLost").await?, Some(1.0))?;
    eventually("the issuer has the Event", async || {
        same(warning_events(std::slice::from_ref(&issuer)).await?, ["ApiTokenLost"])
    })
    .await?;
    resource.ready().await?;
    same((warning_events(&[resource]).await?.len(), account.rotate_calls()), (0, 1))
}

async fn a_revert_loses_nothing(w: World) -> Result<()> {
    let account = Account::of_a_tenant(&w, "shop").await?;
    let resource = account.credential("app", json!({})).await?;
    account.reach_day(17).await?;
    account.has_rotated(1).await?;
    account.reach_day(34).await?;
    let (first, latest) = (&account.home.api_token, account.has_rotated(2).await?);
    let mints_with_the_latest = async |request: &str| {
        let before = w.gitlab().minted(&account.project.path).len();
        resource.annotate("regcred.dev/rotate", request).await?;
        eventually("a token is minted", async || {
            let minted = w.gitlab().minted(&account.project.path);
            same(minted.get(before).and_then(|token| token.created_by.as_ref()), Some(&latest))
        })
        .await?;
        resource.wait_for("Issued", "True", "").await
    };

    // As an applied manifest leaves it. Nothing is written back, and a command reads it as the operator does.
    account.store(first).await?;
    mints_with_the_latest("after-apply").await?;
    let check = w.regcred().args(["check", resource.name(), "-n", account.secret.namespace()]);
    let check = check.flag("ca-file", w.ca_file()).output().await?;
    ensure!(check.code == 0, "{}{}", check.stdout, check.stderr);
    same(&account.stored().await?, first)?;

    // As `kubectl replace` or a restore leaves it, with nothing of regcred's.
    let (data, annotations) = (
        json!({"regcred.latest": null, "regcred.replaced": null, "regcred.origin": null}),
        json!({"regcred.dev/self-rotation-state": null}),
    );
    account.secret.patch(json!({"metadata": {"annotations": annotations}, "data": data})).await?;
    account.has_rotated(2).await?;
    mints_with_the_latest("after-replace").await?;
    resource.wait_for("ApiTokenFresh", "True", "").await?;
    eventually("the replacement is told of", async || {
        same(warning_events(std::slice::from_ref(&resource)).await?, ["ApiTokenRestored"])
    })
    .await?;
    same(account.rotate_calls(), 2)
}
