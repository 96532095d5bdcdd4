//! Harbor, Quay and JFrog while they throttle, fail or quote what they were sent.

use testbed::prelude::*;
use testbed::vendors::{Harbor, ISSUER, JFrog, Quay, Server};

use super::{HOUR, credential, example, fails, harbor, works};

pub fn scenarios() -> Vec<Scenario> {
    vec![Scenario::shared(the_old_token_stays_until_the_provider_is_back).full_only()]
}

async fn the_old_token_stays_until_the_provider_is_back(w: World) -> Result<()> {
    let shop = w.namespace("shop").await?;
    let (harbor, quay, jfrog) = tokio::try_join!(Harbor::start(&w), Quay::start(&w, HOUR), JFrog::start(&w))?;
    let subject = w.identity(&shop, "puller", json!({})).await?;
    quay.federate("example+puller", ISSUER, &subject);
    jfrog.integrate("k8s", jfrog.integration_for(&subject, HOUR));
    let at = |kind, url| example(kind, json!({"url": url, "serviceAccountName": "puller"}));
    let parent = harbor.robot("shop", "regcred", &Harbor::PARENT);
    let robots = harbor::source(&w, &harbor, &shop, "shop", &parent).await?;
    tokio::try_join!(
        rides_out(&w, &shop, "harbor", robots, &harbor.server, "password"),
        rides_out(&w, &shop, "quay", at("quay", quay.url())?, &quay.server, "password"),
        rides_out(&w, &shop, "jfrog", at("jfrog", jfrog.url())?, &jfrog.server, "subject_token"),
    )?;
    for name in ["harbor", "quay", "jfrog"] {
        let resource = w.object("RegistryCredential", &shop, name);
        resource.delete().await?;
        resource.gone().await?;
    }
    Ok(())
}

/// `secret` is the part of a request that the provider quotes back.
async fn rides_out(
    w: &World,
    shop: &str,
    name: &str,
    source: Value,
    server: &Server,
    secret: &str,
) -> Result<()> {
    let resource = credential(w, shop, name, json!({"source": source})).await?;
    works(&resource).await?;
    let (first, calls) = (w.login(shop, name).await?, server.calls().len());

    // Each provider would put it this way. Other words are not shown at all.
    let quoting = json!({"errors": [{"code": "UNKNOWN", "message": format!("Invalid token: $({secret})")}]});
    server.fail_with(Some((503, &quoting.to_string())));
    resource.annotate("regcred.dev/rotate", "now").await?;
    fails(&resource, "Unreachable", &["503: Invalid token: [redacted])"]).await?;
    server.fail_with(Some((429, "")));
    fails(&resource, "RateLimited", &["429"]).await?;
    resource.ready().await?;
    ensure!(w.login(shop, name).await? == first, "{name} lost its token");
    let tries = server.calls().len() - calls;
    ensure!(tries < 12, "{name} did not back off: {tries} calls");

    server.fail_with(None);
    eventually(&format!("{name} has a new token"), async || {
        ensure!(w.login(shop, name).await? != first);
        Ok(())
    })
    .await?;
    works(&resource).await
}
