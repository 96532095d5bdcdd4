//! What stands in the way of a rotation, and what only seems to.

use chrono::{Days, Utc};
use testbed::gitlab::{self, Permission, Role};
use testbed::prelude::*;

use super::{Account, SELF_ROTATE};
use crate::credential::app::{each, manifest, refuse_writes, reports, same};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_rotation_that_could_not_last_is_refused).needs([Program::Kubectl]),
        Scenario::shared(a_shorter_life_counts_and_a_fine_grained_token_will_do),
    ]
}

#[derive(PartialEq)]
enum Obstacle {
    Secret(Value),
    Unwritable,
    OtherGitLab,
    SecondSecret,
    Applied(&'static str),
    /// By a `secret` source of this namespace, or of another.
    Copied {
        elsewhere: bool,
    },
    Scopes,
    OldGitLab,
    ShortLimit,
}

async fn a_rotation_that_could_not_last_is_refused(w: World) -> Result<()> {
    let by_flux = json!({"metadata": {"labels": {"kustomize.toolkit.fluxcd.io/name": "apps"}}});
    let by_label = json!({"metadata": {"labels": {"app.kubernetes.io/instance": "apps"}}});
    let rows = [
        ("immutable", (Obstacle::Secret(json!({"immutable": true})), "is immutable")),
        ("flux", (Obstacle::Secret(by_flux), "Flux manages")),
        ("argo", (Obstacle::Secret(by_label), "Argo CD")),
        ("applied", (Obstacle::Applied("--server-side=false"), "kubectl apply")),
        ("ssa", (Obstacle::Applied("--server-side=true"), "kubectl apply")),
        ("password", (Obstacle::Copied { elsewhere: false }, "/login, which a RegistryCredential copies")),
        ("afar", (Obstacle::Copied { elsewhere: true }, "a password in a Secret of another namespace")),
        ("policy", (Obstacle::Unwritable, "cannot be written")),
        ("urls", (Obstacle::OtherGitLab, "different GitLabs")),
        ("copy", (Obstacle::SecondSecret, "holds the same token")),
        ("scopes", (Obstacle::Scopes, "self_rotate")),
        ("old", (Obstacle::OldGitLab, "16.10")),
        ("limit", (Obstacle::ShortLimit, "allows no expiry after")),
    ];
    each(rows, async |name, (obstacle, words)| {
        let account = Account::of_a_tenant(&w, name).await?;
        let (namespace, home) = (account.secret.namespace(), &account.home);
        let resource = account.runner().await?;
        let other_user = async |gitlab: Value| {
            let spec = json!({"gitlab": merged(account.gitlab(), gitlab)});
            account.apply("RunnerCredential", "other", spec).await
        };
        let _unwritable = (obstacle == Obstacle::Unwritable).then(|| refuse_writes(&w, "secrets", namespace));
        let no_route = gitlab::Fault::Json(404, json!({"error": "404 Not Found"}));
        let _old = (obstacle == Obstacle::OldGitLab).then(|| account.break_rotation(no_route));
        match &obstacle {
            Obstacle::Secret(patch) => account.secret.patch(patch.clone()).await?,
            Obstacle::OtherGitLab => {
                let other = other_user(json!({"url": format!("https://{}", w.free_address()?)})).await?;
                other.wait_for("Issued", "False", "Unreachable").await?;
            }
            Obstacle::SecondSecret => {
                w.secret_with(namespace, "copy", json!({"token": home.api_token})).await?;
                let other = other_user(json!({"apiTokenSecretRef": {"name": "copy"}})).await?;
                other.wait_for("ApiTokenFresh", "True", "").await?;
            }
            Obstacle::Applied(side) => {
                let (metadata, data) =
                    (json!({"name": account.secret.name()}), json!({"token": home.api_token}));
                let secret =
                    json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data});
                let apply = w.command(Program::Kubectl).args(["apply", side, "-n", namespace, "-f", "-"]);
                apply.stdin(secret.to_string()).run().await?;
            }
            Obstacle::Copied { elsewhere } => {
                let namespace = if *elsewhere { &w.namespace("other").await? } else { namespace };
                w.pull_secret(namespace, "login", w.registry().host(), &Login::new("me", &home.api_token))
                    .await?;
                let spec = json!({"source": {"secret": {"name": "login"}}});
                w.apply(manifest(namespace, "copy", spec)).await?.ready().await?;
            }
            Obstacle::Scopes => {
                let scopes = ["read_api", "create_runner", "manage_runner"];
                let token = w.gitlab().api_token(&home.path, Role::Owner, &scopes);
                w.gitlab().set_role(&token, &home.group, Some(Role::Owner));
                account.store(&token).await?;
            }
            Obstacle::ShortLimit => w.gitlab().limit_api_token_life(&home.api_token, 2),
            Obstacle::Unwritable | Obstacle::OldGitLab => {}
        }
        let token = account.stored().await?;
        account.reach_day(17).await?;
        reports(&resource, "ApiTokenFresh", "SelfRotationRefused", &[&account.secret_key(), words]).await?;
        let only_gitlab_knows = matches!(obstacle, Obstacle::OldGitLab | Obstacle::ShortLimit);
        same((account.rotate_calls(), account.stored().await?), (usize::from(only_gitlab_knows), token))?;

        account.secret.patch(json!({"metadata": {"annotations": {SELF_ROTATE: null}}})).await?;
        resource.wait_for("ApiTokenFresh", "True", "").await.map(drop)
    })
    .await
}

async fn a_shorter_life_counts_and_a_fine_grained_token_will_do(w: World) -> Result<()> {
    let account = Account::of_a_tenant(&w, "shop").await?;
    let (gitlab, first) = (w.gitlab(), &account.home.api_token);
    gitlab.make_fine_grained(first);
    gitlab.permit(first, Permission::ReadProject);
    gitlab.permit(first, Permission::RotateToken);
    gitlab.limit_api_token_life(first, 10);
    let resource = account.credential("app", json!({})).await?;
    resource.wait_for("ApiTokenFresh", "Unknown", "Forbidden").await?;
    account.secret.annotate(SELF_ROTATE, "30d").await?;
    reports(&resource, "ApiTokenFresh", "SelfRotationRefused", &["no unit for days"]).await?;

    account.reach_day(0).await?;
    let expiry = gitlab.api_token_expiry(&account.has_rotated(1).await?).context("it never expires")?;
    ensure!(expiry <= Utc::now().date_naive() + Days::new(10), "it expires on {expiry}");
    // With under 14 days left, it is still no cause for a warning.
    resource.wait_for("ApiTokenFresh", "True", "").await?;
    account.reach_day(6).await?;
    account.has_rotated(2).await.map(drop)
}
