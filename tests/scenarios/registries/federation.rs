//! Quay and JFrog, whose addresses a resource chooses.

use testbed::prelude::*;
use testbed::vendors::{ISSUER, Integration, Issuer, JFrog, Quay, claims};

use super::{HOUR, credential, example, fails, works};
use crate::credential::app::same;

pub fn scenarios() -> Vec<Scenario> {
    vec![Scenario::shared(a_chosen_url_gets_a_token_that_is_good_only_there)]
}

async fn a_chosen_url_gets_a_token_that_is_good_only_there(w: World) -> Result<()> {
    let shop = w.namespace("shop").await?;
    let (quay, jfrog) = tokio::try_join!(Quay::start(&w, HOUR), JFrog::start(&w))?;
    tokio::try_join!(set_up_quay(&w, &shop, &quay), set_up_jfrog(&w, &shop, &jfrog))?;

    // The tenant runs the server at `url`, and writes another audience wherever a URL has room for one.
    let (host, other) = (quay.registry.host(), format!("regcred.dev/{}", jfrog.registry.host()));
    let tries = [
        ("path", format!("https://{host}/../{other}")),
        ("query", format!("https://{host}?audience=sts.amazonaws.com#{ISSUER}")),
        ("backslash", format!("https://{host}\\@{}", jfrog.registry.host())),
    ];
    for (name, url) in tries {
        works(&credential(&w, &shop, name, json!({"source": example("quay", json!({"url": url}))?})).await?)
            .await?;
    }
    let as_user = example("quay", json!({"url": format!("https://{}@{host}", jfrog.registry.host())}))?;
    fails(&credential(&w, &shop, "user", json!({"source": as_user})).await?, "InvalidSpec", &["user name"])
        .await?;

    let (issuer, own) = (Issuer::of(&w), format!("regcred.dev/{host}"));
    for token in quay.presented() {
        same(&claims(&token)["aud"], &json!([own]))?;
        ensure!(issuer.review(&token, Some(&own)).await.is_some());
        for audience in [None, Some("sts.amazonaws.com"), Some(&*other)] {
            same(issuer.review(&token, audience).await, None)?;
        }
    }

    // Nor does a ServiceAccount that has not consented ever reach it.
    let before = (quay.presented().len(), jfrog.presented().len());
    for (kind, url) in [("quay", quay.url()), ("jfrog", jfrog.url())] {
        let source = example(kind, json!({"url": url, "serviceAccountName": "default"}))?;
        let resource = credential(&w, &shop, &format!("{kind}-default"), json!({"source": source})).await?;
        fails(&resource, "IdentityNotAllowed", &["regcred.dev/identity"]).await?;
    }
    same((quay.presented().len(), jfrog.presented().len()), before)?;
    w.object("Namespace", "", &shop).delete().await
}

async fn create(w: &World, shop: &str, kind: &str, flags: [&str; 3]) -> Result<Object> {
    let (flag, account) = (format!("--{kind}"), format!("{kind}-puller"));
    let create =
        w.regcred().args(["create", kind, "-n", shop, "--no-wait", "--service-account", &account, &flag]);
    create.args(flags).run().await?;
    Ok(w.object("RegistryCredential", shop, kind))
}

async fn set_up_quay(w: &World, shop: &str, quay: &Quay) -> Result<()> {
    let (subject, robot) = (w.identity(shop, "quay-puller", json!({})).await?, "example+puller");
    quay.federate(robot, ISSUER, "system:serviceaccount:other:quay-puller");
    let resource = create(w, shop, "quay", [quay.registry.host(), "--robot", robot]).await?;
    let audience = format!("audience regcred.dev/{}", quay.registry.host());
    fails(&resource, "IdentityRejected", &[ISSUER, &subject, &audience, "Set robot federation"]).await?;
    quay.federate(robot, ISSUER, &subject);
    works(&resource).await?;
    same(&resource.status().await?["registries"], &json!([format!("{}/example", quay.registry.host())]))
}

async fn set_up_jfrog(w: &World, shop: &str, jfrog: &JFrog) -> Result<()> {
    let subject = w.identity(shop, "jfrog-puller", json!({})).await?;
    let right = jfrog.integration_for(&subject, HOUR);
    jfrog.integrate("k8s", Integration { audience: Some("jfrog".into()), ..right.clone() });
    let resource =
        create(w, shop, "jfrog", [&format!("{}/ui/packages", jfrog.url()), "--provider-name", "k8s"]).await?;
    let audience = right.audience.as_deref().unwrap();
    fails(&resource, "IdentityRejected", &[&subject, audience, "the claims iss, sub and aud"]).await?;
    jfrog.integrate("k8s", Integration { username: None, ..right.clone() });
    fails(&resource, "IdentityRejected", &["give the identity mapping a user as its token scope"]).await?;
    jfrog.integrate("k8s", Integration { project_key: Some("shop".into()), ..right });
    fails(&resource, "IdentityRejected", &["set projectKey"]).await?;
    resource.patch(json!({"spec": {"source": {"jfrog": {"projectKey": "shop"}}}})).await?;
    works(&resource).await?;
    create(w, shop, "jfrog", [&jfrog.url(), "--provider-name", "k8s"]).await?;
    same(&resource.get().await?["spec"]["source"]["jfrog"]["projectKey"], &json!("shop"))?;
    same(w.login(shop, "jfrog").await?.username, "puller")
}
