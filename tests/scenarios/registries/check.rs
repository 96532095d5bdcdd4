//! `regcred check` on every provider's double.

use futures::future::try_join_all;
use testbed::prelude::*;
use testbed::vendors::{Aws, Azure, Clouds, Harbor, ISSUER, JFrog, Quay, VendorRegistry};

use super::{HOUR, example};
use crate::cli::check::expect_steps;

/// Enough for the steps before the expiry on a loaded machine.
const SHORT_LIFE: Duration = secs(30);

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(passes_on_each_double).as_root(),
        Scenario::shared(sees_each_token_expire).as_root().full_only(),
        Scenario::shared(fails_at_the_step_where_a_service_does),
    ]
}

/// Checks a resource with this source in `namespace`, before it is applied.
fn check(w: &World, namespace: &str, source: &Value) -> Cmd {
    let resource =
        json!({"kind": "RegistryCredential", "metadata": {"name": "trial"}, "spec": {"source": source}});
    let mut kinds = source.as_object().into_iter().flat_map(|kinds| kinds.values());
    let host = kinds.find_map(|it| it["url"].as_str().or(it["registry"].as_str())).unwrap_or_default();
    w.regcred()
        .args(["check", "-n", namespace, "-f", "-", "--send-secrets-to", host])
        .flag("ca-file", w.ca_file())
        .stdin(resource.to_string())
}

fn at_quay(quay: &Quay) -> Result<Value> {
    example("quay", json!({"url": quay.url(), "robot": "my-project+puller", "serviceAccountName": "puller"}))
}

fn at_jfrog(jfrog: &JFrog) -> Result<Value> {
    example("jfrog", json!({"url": jfrog.url(), "serviceAccountName": "puller"}))
}

async fn passes_on_each_double(w: World) -> Result<()> {
    check_each(&w, HOUR, &[], "Expiry?").await
}

async fn sees_each_token_expire(w: World) -> Result<()> {
    check_each(&w, SHORT_LIFE, &["--expiry"], "Expiry").await
}

async fn check_each(w: &World, life: Duration, flags: &[&str], expiry: &str) -> Result<()> {
    let shop = w.namespace("shop").await?;
    let subject = w.identity(&shop, "puller", json!({})).await?;
    let (harbor, quay, jfrog) = tokio::try_join!(Harbor::start(w), Quay::start(w, life), JFrog::start(w))?;
    let parent = harbor.robot("my-project", "regcred", &Harbor::PARENT);
    let at_harbor = super::harbor::source(w, &harbor, &shop, "my-project", &parent).await?;
    quay.federate("my-project+puller", ISSUER, &subject);
    jfrog.integrate("k8s", jfrog.integration_for(&subject, life));
    let Clouds { aws, google, azure, .. } = Clouds::start(w, life).await?;
    aws.trust(Aws::ROLE, &subject);
    google.trust(&subject);
    azure.trust(Azure::CLIENT, &subject);

    let by_identity = |kind| example(kind, json!({"serviceAccountName": "puller"}));
    let expiring = format!("{expiry} Revocation?");
    let rows: [(Value, &VendorRegistry, &str); 6] = [
        (by_identity("ecr")?, aws.registry(), &expiring),
        (by_identity("google")?, google.registry(), &expiring),
        (by_identity("acr")?, azure.registry(), &expiring),
        (at_quay(&quay)?, &quay.registry, &expiring),
        (at_jfrog(&jfrog)?, &jfrog.registry, &expiring),
        // Its shortest token lives a day.
        (at_harbor, &harbor.registry, "Expiry? Revocation Refusal"),
    ];
    try_join_all(rows.map(async |(source, registry, end)| {
        let check =
            check(w, &shop, &source).args(flags).flag("image", registry.push("my-project/app").await?);
        expect_steps(check, &format!("Identity Lookup Mint Login Pull {end}")).await.context(source)
    }))
    .await?;
    ensure!(harbor.made() == 1 && harbor.children().is_empty(), "Harbor made {} robots", harbor.made());
    Ok(())
}

async fn fails_at_the_step_where_a_service_does(w: World) -> Result<()> {
    let shop = w.namespace("shop").await?;
    let (harbor, jfrog) = tokio::try_join!(Harbor::start(&w), JFrog::start(&w))?;
    let source = at_jfrog(&jfrog)?;
    expect_steps(check(&w, &shop, &source), "Identity!IdentityNotAllowed").await?;
    let subject = w.identity(&shop, "puller", json!({})).await?;
    jfrog.integrate("k8s", jfrog.integration_for("system:serviceaccount:bank:puller", HOUR));
    expect_steps(check(&w, &shop, &source), "Identity Lookup Mint!IdentityRejected").await?;

    let ignored_expiry = async {
        jfrog.integrate("k8s", jfrog.integration_for(&subject, SHORT_LIFE));
        jfrog.registry.ignore_expiry();
        let check = check(&w, &shop, &source).arg("--expiry");
        expect_steps(check, "Identity Lookup Mint Login Pull? Expiry! Revocation?").await
    };
    let refused_deletion = async {
        let access: Vec<_> = Harbor::PARENT.into_iter().filter(|access| *access != "robot:delete").collect();
        let parent = harbor.robot("my-project", "regcred", &access);
        let source = super::harbor::source(&w, &harbor, &shop, "my-project", &parent).await?;
        expect_steps(
            check(&w, &shop, &source),
            "Identity Lookup Mint Login Pull? Expiry? Revocation!Forbidden",
        )
        .await
    };
    tokio::try_join!(ignored_expiry, refused_deletion).map(drop)
}
