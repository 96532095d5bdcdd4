//! The marks that each release left on Secrets and ServiceAccounts become today's, with no gap in pulls.

use testbed::prelude::*;

use super::Version;
use super::upgrade::install;
use crate::credential::app::*;
use crate::pods::support::{account, namespace};

pub fn scenarios() -> Vec<Scenario> {
    let from = |release| {
        Scenario::own(move |w| are_migrated(w, release)).without_crds().needs([release, Program::Kubectl])
    };
    vec![
        from(Program::ReleasedRegcred).named("are_migrated_from_the_last_release"),
        from(Program::FirstRegcred).named("are_migrated_from_the_first_release").full_only(),
    ]
}

async fn are_migrated(w: World, release: Program) -> Result<()> {
    // A changed default may call for a new token.
    w.excuse(Invariant::Bounded);
    w.create(namespace(OPERATOR_NAMESPACE)).await?;
    let old = install(&w, &Version::of(&w, release)).await?;
    let app = async |name| App::new(&w, w.gitlab(), name, Some(OPERATOR_NAMESPACE)).await;
    let (plain, adopting) = (app("plain").await?, app("adopting").await?);
    let config = Login::new("shop", "by-hand").docker_config("vendor.example").to_string();
    let files = [(".dockerconfigjson", config.as_bytes())];
    let made = secret(&adopting.namespace, adopting.name(), "kubernetes.io/dockerconfigjson", &files);
    let declared = account(&plain.namespace, "app", json!({"imagePullSecrets": []}));
    let deploy = async || {
        let apply = w.command(Program::Kubectl).args(["apply", "--server-side", "-f", "-"]);
        apply.stdin(format!("{made}{declared}")).run().await
    };
    deploy().await?;
    plain.start(json!({})).await?;
    adopting.start(json!({"target": {"secret": {"adopt": true}}})).await?;
    let pulls = async || {
        for app in [&plain, &adopting] {
            let login = w.logins(&app.namespace, app.name()).await?.remove(&format!(
                "{}/{}",
                w.registry().host(),
                app.project
            ));
            ensure!(
                w.registry().accepts(&login.context("there is no entry")?).await?,
                "{} is refused",
                app.copy()
            );
        }
        same(w.pull_secrets_of(&plain.namespace, "app").await?, [plain.name()])
    };
    eventually("the release has delivered", pulls).await?;
    old.stop().await?;
    let before = [plain.copy().get().await?, adopting.copy().get().await?];

    let upgrade = async {
        install(&w, &Version::today()).await?;
        eventually(
            "each mark names its Secret, and regcred owns no list or data that was deployed",
            async || {
                for (app, before) in [&plain, &adopting].into_iter().zip(&before) {
                    let metadata = app.copy().get().await?["metadata"].take();
                    same(
                        &metadata["annotations"]["regcred.dev/marked"],
                        &json!(format!("{}/{}", app.namespace, app.name())),
                    )?;
                    same(&metadata["uid"], &before["metadata"]["uid"])?;
                }
                let dry_run = w.command(Program::Kubectl).args([
                    "apply",
                    "--server-side",
                    "--dry-run=server",
                    "-f",
                    "-",
                ]);
                dry_run.stdin(format!("{made}{declared}")).run().await
            },
        )
        .await
    };
    tokio::select! {
        outcome = upgrade => drop(outcome?),
        gap = throughout(Duration::MAX, "pods pull", pulls) => gap?,
    }

    deploy().await?;
    eventually("pods pull after the next deploy", pulls).await?;
    tokio::try_join!(plain.remove(), adopting.remove())?;
    plain.is_absent_from(&plain.namespace).await?;
    same(&adopting.copy().get().await?["data"], &made["data"])
}
