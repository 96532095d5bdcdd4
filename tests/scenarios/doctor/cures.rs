//! The right cure on a cluster that has regcred. There are no nodes, so the scenarios write the pods' status.

use axum::{Router, response::Html};
use testbed::{prelude::*, vendors::Endpoint};

use super::clinic::{Clinic, mentions, naming};
use crate::credential::app::manifest;
use crate::pods::other_webhook;

const ANONYMOUS: &str =
    "failed to authorize: failed to fetch anonymous token: unexpected status: 403 Forbidden";
const DENIED: &str = "pull access denied, repository does not exist or may require authorization";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::own(a_cure_is_regcreds_own_wherever_it_could_serve).needs([Program::Kubectl]),
        Scenario::own(the_right_thing_is_blamed).needs([Program::Kubectl]),
    ]
}

async fn a_cure_is_regcreds_own_wherever_it_could_serve(w: World) -> Result<()> {
    w.start_operator().await?;
    let (clinic, second, foreign) =
        (Clinic::open(&w, "shop").await?, w.project("second"), w.project("foreign"));
    w.secret_with(OPERATOR_NAMESPACE, "company", json!({"token": second.api_token})).await?;
    let spec = json!({
        "gitlab": {"url": w.gitlab().url(), "apiTokenSecretRef": {"name": "company"}},
        "grants": [{"namespaces": {"names": [clinic.namespace]}, "paths": [clinic.project.path, second.path]}],
    });
    let kind = json!({"kind": "RegistryIssuer", "metadata": {"namespace": null}});
    w.apply(merged(manifest("", "company", spec), kind)).await?.ready().await?;
    let cure_for = async |clinic: &Clinic<'_>, cause: &str| {
        let pod = clinic.stuck_pod("web", naming(&["pull"]), "ErrImagePull", ANONYMOUS).await?;
        let finding = clinic.only_finding(&[], cause).await?;
        ensure!(!finding["cure"].to_string().contains("create secret"), "{finding:#}");
        pod.delete().await?;
        anyhow::Ok(finding)
    };

    // The first cure makes a resource for the Secret that the pod names, and the second adds a source to it.
    clinic.cure(&cure_for(&clinic, "PullSecretMissing").await?)?.run().await?;
    let clinic = Clinic { image: w.push_image(&second).await?, ..clinic };
    let finding = cure_for(&clinic, "RegistryMismatch").await?;
    mentions(
        &finding["cure"],
        &format!("Add a source for the image's project to RegistryCredential {}/pull", clinic.namespace),
    )?;
    clinic.cure(&finding)?.run().await?;
    let logins = w.logins(&clinic.namespace, "pull").await?;
    ensure!(logins.keys().eq([&second.prefix, &clinic.project.prefix]), "{logins:?}");

    let clinic = Clinic { image: w.push_image(&foreign).await?, ..clinic };
    mentions(
        &cure_for(&clinic, "RegistryMismatch").await?["cure"],
        "have the owner of RegistryIssuer company add",
    )
}

async fn the_right_thing_is_blamed(w: World) -> Result<()> {
    w.start_operator().await?;
    tokio::try_join!(
        a_glob_matches_a_namespace_that_has_not_consented(&w),
        a_good_login_lacks_a_right(&w),
        a_host_serves_web_pages(&w),
        a_webhook_sends_pods_to_a_mirror(&w),
    )
    .map(drop)
}

async fn a_glob_matches_a_namespace_that_has_not_consented(w: &World) -> Result<()> {
    let (clinic, giver) = (Clinic::open(w, "review-1").await?, w.namespace("giver").await?);
    let spec = json!({"target": {"namespaces": {"names": [w.name("review-*")]}}});
    w.credential(&giver, "gitlab", &clinic.project, spec).await?.ready().await?;
    clinic.stuck_pod("web", naming(&["gitlab"]), "ErrImagePull", ANONYMOUS).await?;
    clinic.cure(&clinic.only_finding(&[], "NotAccepted").await?)?.run().await?;
    eventually("the namespace is served", async || w.login(&clinic.namespace, "gitlab").await).await.map(drop)
}

async fn a_good_login_lacks_a_right(w: &World) -> Result<()> {
    let clinic = Clinic::open(w, "denied").await?;
    clinic.secret("source", &clinic.login).await?;
    let clinic = Clinic { image: w.push_image(&w.project("closed")).await?, ..clinic };
    w.apply(manifest(&clinic.namespace, "pull", json!({"source": {"secret": {"name": "source"}}})))
        .await?
        .ready()
        .await?;
    clinic.stuck_pod("web", naming(&["pull"]), "ErrImagePull", DENIED).await?;
    let cure = &clinic.only_finding(&[], "PullDenied").await?["cure"];
    ensure!(
        !cure.to_string().contains("regcred status"),
        "it sends people to a status that sends them back: {cure}"
    );
    mentions(cure, "right")
}

async fn a_host_serves_web_pages(w: &World) -> Result<()> {
    let endpoint = Endpoint::any(w)?;
    let clinic =
        Clinic { image: format!("{}/team/app:1", endpoint.host()), ..Clinic::open(w, "pages").await? };
    let _server = endpoint.serve(Router::new().fallback(async || Html("<html>Welcome</html>")))?;
    clinic
        .stuck_pod(
            "web",
            json!({}),
            "ErrImagePull",
            "unexpected media type text/html for sha256:1: not found",
        )
        .await?;
    mentions(&clinic.only_finding(&[], "Unreachable").await?["summary"], "not a registry")
}

async fn a_webhook_sends_pods_to_a_mirror(w: &World) -> Result<()> {
    let clinic = Clinic::open(w, "mirrored").await?;
    clinic.workload("CronJob", json!({})).await?;
    clinic.only_finding(&["--workloads"], "RunsFromCacheOnly").await?;
    let to_mirror =
        json!([{"op": "replace", "path": "/spec/containers/0/image", "value": "mirror.test/app:1"}]);
    let _webhook = other_webhook::patching(w, &clinic.namespace, to_mirror).await?;
    let said =
        eventually("the webhook is called", async || clinic.doctor(&["--workloads"]).run().await).await?;
    ensure!(said.contains("Not checked") && said.contains("mirror.test"), "{said}");
    Ok(())
}
