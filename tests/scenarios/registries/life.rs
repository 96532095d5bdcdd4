//! An expiring token through a restart, an outage, a leak, the end of its identity and that of regcred.

use chrono::{DateTime, TimeDelta, Utc};
use testbed::prelude::*;
use testbed::vendors::Aws;

use super::providers::Providers;
use super::{credential, example, fails, token_requests, works};
use crate::credential::app::mentions;

const LIFE: Duration = secs(12 * 3600);

pub fn scenarios() -> Vec<Scenario> {
    vec![Scenario::own(an_expiring_token_lasts_through_trouble).as_root()]
}

async fn an_expiring_token_lasts_through_trouble(w: World) -> Result<()> {
    let providers = Providers::start(&w, LIFE).await?;
    let aws = &providers.clouds.aws;
    let (operator, shop) = (w.start_operator().await?, w.namespace("shop").await?);
    aws.trust(Aws::ROLE, &w.identity(&shop, "ecr-puller", json!({})).await?);
    let resource = credential(&w, &shop, "ecr", json!({"source": example("ecr", json!({}))?})).await?;
    works(&resource).await?;
    let (first, status) = (w.login(&shop, "ecr").await?, resource.status().await?);
    is_recorded_and_reported(&w, &first, &status).await?;

    operator.kill().await;
    w.object("Lease", OPERATOR_NAMESPACE, "regcred").delete().await?;
    w.object("Secret", &shop, "ecr").delete().await?;
    let operator = w.start_operator().await?;
    let restored = eventually("the successor delivers", async || w.login(&shop, "ecr").await).await?;
    ensure!(restored == first && aws.ecr.calls().len() == 1, "the restart cost a new token");

    aws.ecr.fail_with(Some((400, r#"{"__type":"ThrottlingException","message":"Rate exceeded"}"#)));
    resource.annotate("regcred.dev/rotate", "now").await?;
    fails(&resource, "RateLimited", &[Aws::ECR, "Rate exceeded"]).await?;
    aws.sts.fail_with(Some((503, "")));
    fails(&resource, "Unreachable", &[Aws::STS, "503"]).await?;
    resource.ready().await?;
    ensure!(w.login(&shop, "ecr").await? == first);
    aws.ecr.fail_with(None);
    aws.sts.fail_with(None);
    resource.wait_for("Issued", "True", "").await?;
    ensure!(aws.sts.calls().len() < 12, "it did not back off: {} calls", aws.sts.calls().len());

    revocation_says_what_it_cannot_do(&w, &resource, &first, &status).await?;
    let refusal = operator.proxy().inject(|request| request.subresource == "token", Fault::Refuse(403));
    resource.annotate("regcred.dev/rotate", "again").await?;
    fails(&resource, "IdentityNotAllowed", &["identity.enabled"]).await?;
    drop(refusal);
    resource.delete().await?;
    resource.gone().await?;
    ensure!(states(&w).await?.is_empty() && !w.object("Secret", &shop, "ecr").exists().await?);

    the_operators_own_is_refused(&w, &operator).await?;
    let every = providers.trust(&w, &shop, LIFE).await?;
    let sources = every.each_ref().map(|it| merged(it.source.clone(), json!({"name": it.kind})));
    works(&credential(&w, &shop, "all", json!({"sources": sources})).await?).await?;
    ensure!(w.logins(&shop, "all").await?.len() == every.len());
    consent_ends_though_the_watch_is_silent(&w, &operator, aws).await?;
    uninstall_removes_what_it_can(&w, &operator, &providers, &shop).await
}

async fn uninstall_removes_what_it_can(
    w: &World,
    operator: &Operator,
    providers: &Providers,
    shop: &str,
) -> Result<()> {
    super::harbor::crash(w, operator).await?;
    let said = w.regcred().args(["uninstall", "--yes", "--ca-file"]).arg(w.ca_file()).run().await?;
    mentions(&said, &["1 robot account: robot$", "6 tokens that cannot be revoked", "Done."])?;
    // Google's token dies with the ServiceAccount's, within the hour.
    mentions(&said, &[&format!("{shop}/all/google in 5")])?;
    for kind in ["ecr", "acr", "quay", "jfrog"] {
        mentions(&said, &[&format!("{shop}/all/{kind} in 11h")])?;
    }
    ensure!(providers.harbor.children().is_empty() && states(w).await?.is_empty());
    ensure!(!w.object("Secret", shop, "all").exists().await?);
    Ok(())
}

async fn states(w: &World) -> Result<Vec<Value>> {
    w.list("Secret", OPERATOR_NAMESPACE, "regcred.dev/state=true").await
}

async fn is_recorded_and_reported(w: &World, login: &Login, status: &Value) -> Result<()> {
    let secret = states(w).await?.pop().context("there is no state")?;
    let state = w.secret_value(OPERATOR_NAMESPACE, text(&secret["metadata"]["name"]), "state").await?;
    ensure!(serde_json::from_str::<Value>(&state)?["version"] == 2 && state.contains(&login.password));

    let time = |field: &str| text(&status[field]).parse::<DateTime<Utc>>();
    let minutes_to =
        |field| anyhow::Ok((time(field)? - time("issuedAt")? + TimeDelta::seconds(30)).num_minutes());
    // A rotation may come up to a tenth early, which spreads those of many resources.
    ensure!(
        minutes_to("expiresAt")? == 720 && (324..=360).contains(&minutes_to("nextRotationAt")?),
        "{status}"
    );
    ensure!(status["registries"] == json!([Aws::REGISTRY]), "{status}");
    Ok(())
}

async fn revocation_says_what_it_cannot_do(
    w: &World,
    resource: &Object,
    first: &Login,
    first_status: &Value,
) -> Result<()> {
    let shop = resource.namespace();
    let (leaked, expiry) = eventually("the second token is out", async || {
        let (login, status) = (w.login(shop, "ecr").await?, resource.status().await?);
        ensure!(login != *first && status["lastHandledRotate"] == "now");
        // The request counts as handled since it first failed, and status follows the copy.
        ensure!(status["expiresAt"] != first_status["expiresAt"]);
        Ok((login, text(&status["expiresAt"]).to_owned()))
    })
    .await?;
    let said = w.regcred().args(["rotate", "ecr", "-n", shop, "--revoke"]).run().await?;
    ensure!(
        said.contains(&format!("cannot be revoked, and work until {expiry}")) && said.contains("IAM"),
        "{said}"
    );
    ensure!(w.login(shop, "ecr").await? != leaked, "the leaked token is still delivered");
    let status = w.regcred().args(["status", "ecr", "-n", shop]).run().await?;
    ensure!(status.contains(Aws::REGISTRY), "{status}");
    Ok(())
}

async fn the_operators_own_is_refused(w: &World, operator: &Operator) -> Result<()> {
    w.identity(OPERATOR_NAMESPACE, "regcred", json!({})).await?;
    let source = example("ecr", json!({"serviceAccountName": "regcred"}))?;
    let resource = credential(w, OPERATOR_NAMESPACE, "own", json!({"source": source})).await?;
    fails(&resource, "IdentityNotAllowed", &["the operator's own"]).await?;
    ensure!(token_requests(operator, OPERATOR_NAMESPACE) == 0);
    Ok(())
}

async fn consent_ends_though_the_watch_is_silent(w: &World, operator: &Operator, aws: &Aws) -> Result<()> {
    aws.trust(Aws::ROLE, &w.identity(OPERATOR_NAMESPACE, "ecr-puller", json!({})).await?);
    let spec = json!({"source": example("ecr", json!({}))?, "rotation": {"interval": "2s"}});
    let resource = credential(w, OPERATOR_NAMESPACE, "busy", spec).await?;
    works(&resource).await?;
    operator.proxy().stall_watches();
    w.object("ServiceAccount", OPERATOR_NAMESPACE, "ecr-puller")
        .annotate("regcred.dev/identity", "false")
        .await?;
    let before = token_requests(operator, OPERATOR_NAMESPACE);
    fails(&resource, "IdentityNotAllowed", &["does not let"]).await?;
    let after = token_requests(operator, OPERATOR_NAMESPACE) - before;
    ensure!(after <= 1, "{after} tokens were requested after consent ended, and at most one was under way");
    Ok(())
}
