//! Harbor: every robot that regcred makes is deleted again, and no other.

use chrono::TimeDelta;
use testbed::prelude::*;
use testbed::vendors::{Harbor, LostReply};

use super::{credential, example, fails, works};
use crate::credential::app::{announces, mentions, reports, same, time};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(each_mistake_in_the_set_up_is_named),
        Scenario::own(no_robot_is_left_whatever_is_lost),
        Scenario::alone(harborapi_drives_the_double).full_only().needs([Program::PythonHarbor]),
    ]
}

/// Stores `login` in `namespace`, and returns a source that makes robots with it.
pub async fn source(
    w: &World,
    harbor: &Harbor,
    namespace: &str,
    project: &str,
    login: &Login,
) -> Result<Value> {
    let secret = w.name(&format!("{project}-parent"));
    w.secret_with(namespace, &secret, json!({"username": login.username, "password": login.password}))
        .await?;
    example("harbor", json!({"url": harbor.url(), "project": project, "robotSecretRef": {"name": secret}}))
}

/// Waits until the robots that regcred made are exactly those in these Secrets.
pub async fn only_robots_of(w: &World, harbor: &Harbor, namespace: &str, secrets: &[&str]) -> Result<()> {
    eventually(&format!("Harbor has only the robots of {secrets:?}"), async || {
        let mut delivered = Vec::new();
        for secret in secrets {
            delivered.extend(w.logins(namespace, secret).await?.into_values());
        }
        delivered.retain(|login| login.username.starts_with("robot$"));
        let robots: Vec<Login> = harbor.children().into_iter().map(|robot| robot.login).collect();
        ensure!(
            robots.len() == delivered.len() && robots.iter().all(|it| delivered.contains(it)),
            "{robots:?}"
        );
        Ok(())
    })
    .await
}

async fn each_mistake_in_the_set_up_is_named(w: World) -> Result<()> {
    // Without a header that says otherwise, Harbor takes a name of digits for an id.
    let (shop, harbor, project) = (w.namespace("shop").await?, Harbor::start(&w).await?, "2048");
    let parent = harbor.robot(project, "regcred", &Harbor::PARENT);
    let eaten_by_the_shell = Login::new("robot+regcred", &parent.password);
    let source = source(&w, &harbor, &shop, project, &eaten_by_the_shell).await?;
    let create =
        ["create", "harbor", "-n", &shop, "--no-wait", "--harbor", &format!("{}/{project}", harbor.url())];
    w.regcred()
        .args(create)
        .args(["--robot-from", text(&source["harbor"]["robotSecretRef"]["name"])])
        .run()
        .await?;
    let resource = w.object("RegistryCredential", &shop, "harbor");
    fails(&resource, "ApiTokenRejected", &["robot$2048+NAME"]).await?;

    for (lacking, cure) in [
        ("project:read", "Project: Read"),
        ("robot:create", "Robot Account: Create"),
        ("repository:pull", "Repository: Pull"),
    ] {
        let access: Vec<_> = Harbor::PARENT.into_iter().filter(|access| *access != lacking).collect();
        self::source(
            &w,
            &harbor,
            &shop,
            project,
            &harbor.robot(project, &lacking.replace(':', "-"), &access),
        )
        .await?;
        fails(&resource, "Forbidden", &[cure]).await?;
    }
    // Harbor's Terraform provider spelt the default effect out for years.
    harbor.change(&parent, |robot| (robot.effect, robot.days) = ("allow".into(), 10));
    self::source(&w, &harbor, &shop, project, &parent).await?;
    works(&resource).await?;
    reports(&resource, "ApiTokenFresh", "ExpiringSoon", &["parent expires on"]).await?;
    announces(&resource, "Warning", &["ExpiringSoon", "parent expires on"]).await?;
    let series = [("resource_namespace", &*shop), ("reason", "ExpiringSoon")];
    same(w.shared_operator().metric("regcred_api_token_warning", &series).await?, Some(1.0))?;
    self::source(&w, &harbor, &shop, project, &harbor.robot(project, "lasting", &Harbor::PARENT)).await?;
    resource.wait_for("ApiTokenFresh", "True", "").await?;

    let [robot] = &harbor.children()[..] else { bail!("it made {} robots", harbor.made()) };
    same((robot.days, &robot.access), (2, &vec!["repository:pull".to_owned()]))?;
    mentions(&robot.description, &[&format!("{shop}/harbor")])?;
    let status = resource.status().await?;
    same(&status["registries"], &json!([format!("{}/{project}", harbor.registry.host())]))?;
    let hours_to = |field| {
        anyhow::Ok((time(&status[field])? - time(&status["issuedAt"])? + TimeDelta::minutes(1)).num_hours())
    };
    // A rotation may come up to a twentieth early.
    ensure!(hours_to("expiresAt")? == 48 && (11..=12).contains(&hours_to("nextRotationAt")?), "{status}");

    // Harbor gives a dead password a token too, once a repository is named.
    harbor.change(&robot.login, |robot| robot.disabled = true);
    let image = harbor.registry.push(&format!("{project}/app")).await?;
    resource.patch(json!({"spec": {"verify": {"images": [image]}}})).await?;
    eventually("the deactivated robot is replaced", async || {
        ensure!(harbor.is_live(&w.login(&shop, "harbor").await?));
        Ok(())
    })
    .await?;
    works(&resource).await?;

    let said = w.regcred().args(["rotate", "harbor", "-n", &shop, "--revoke"]).run().await?;
    mentions(&said, &["The older ones are revoked"])?;
    same(
        harbor.children().into_iter().map(|robot| robot.login).collect::<Vec<_>>(),
        [w.login(&shop, "harbor").await?],
    )?;
    resource.delete().await?;
    resource.gone().await?;
    same((harbor.children().len(), harbor.made()), (0, 3))
}

async fn no_robot_is_left_whatever_is_lost(w: World) -> Result<()> {
    let (mut operator, shop, harbor) =
        (w.start_operator().await?, w.namespace("shop").await?, Harbor::start(&w).await?);
    let parent = harbor.robot("shop", "regcred", &Harbor::PARENT);
    let source = source(&w, &harbor, &shop, "shop", &parent).await?;
    let resource =
        credential(&w, &shop, "one", json!({"source": source, "rotation": {"overlap": "1s"}})).await?;
    let neighbour = credential(&w, &shop, "two", json!({"source": source})).await?;
    tokio::try_join!(works(&resource), works(&neighbour))?;
    let untouched = w.logins(&shop, "two").await?;

    // A page of robots that are this cluster's by their names, and that no resource here may claim.
    let name = w.login(&shop, "one").await?.username;
    let (prefix, _) =
        name.split_once('+').and_then(|(_, name)| name.split_at_checked(21)).context("an odd name")?;
    let others: Vec<_> =
        (0..100).map(|n| harbor.robot("shop", &format!("{prefix}{n:016x}-00000000"), &[])).collect();

    for (step, lost) in
        [("made", LostReply::BadGateway), ("made", LostReply::Hang), ("deleted", LostReply::Hang)]
    {
        let (old, made) = (w.login(&shop, "one").await?, harbor.made());
        if step == "made" {
            harbor.lose_next_creation(lost)
        } else {
            harbor.lose_next_deletion(lost)
        }
        resource.annotate("regcred.dev/rotate", &format!("{step}-{lost:?}")).await?;
        let has_acted = || if step == "made" { harbor.made() > made } else { !harbor.is_live(&old) };
        eventually(&format!("a robot is {step}"), async || {
            ensure!(has_acted());
            Ok(())
        })
        .await?;
        if lost == LostReply::Hang {
            crash(&w, &operator).await?;
            ensure!(
                harbor.is_live(&w.login(&shop, "one").await?),
                "killed when it had {step} a robot, pulls fail"
            );
            operator = w.start_operator().await?;
        }
        eventually("the old robot is deleted", async || {
            ensure!(!harbor.is_live(&old));
            Ok(())
        })
        .await?;
        only_robots_of(&w, &harbor, &shop, &["one", "two"]).await?;
        ensure!(harbor.made() - made <= 2, "one lost reply cost {} robots", harbor.made() - made);
    }

    harbor.lose_next_deletion(LostReply::BadGateway);
    resource.delete().await?;
    resource.gone().await?;
    only_robots_of(&w, &harbor, &shop, &["two"]).await?;
    same(w.logins(&shop, "two").await?, untouched)?;

    // With the operator dead in the middle of a mint, only the robot's name tells of it.
    let made = harbor.made();
    harbor.lose_next_creation(LostReply::Hang);
    credential(&w, &shop, "three", json!({"source": source})).await?;
    eventually("a robot is made", async || {
        ensure!(harbor.made() > made);
        Ok(())
    })
    .await?;
    crash(&w, &operator).await?;
    let said = w.regcred().args(["uninstall", "--yes", "--ca-file"]).arg(w.ca_file()).run().await?;
    ensure!(harbor.children().is_empty(), "{:?} are left after:\n{said}", harbor.children());
    ensure!(
        harbor.is_live(&parent) && others.iter().all(|other| harbor.is_live(other)),
        "another's robot is gone"
    );
    Ok(())
}

async fn harborapi_drives_the_double(site: Site) -> Result<()> {
    let harbor = Harbor::start(&site).await?;
    let Login { username, password } = harbor.robot("shop", "regcred", &Harbor::PARENT);
    let given = json!({
        "url": harbor.url(), "ca_file": site.ca_file(), "project": "shop", "username": username, "password": password,
    });
    let script = testbed::repository().join("tests/scenarios/registries/harbor_client.py");
    site.command(Program::PythonHarbor).arg(script).arg("-v").stdin(given.to_string()).run().await?;
    same((harbor.made(), harbor.children().len()), (3, 0))
}

pub async fn crash(w: &World, operator: &Operator) -> Result<()> {
    operator.kill().await;
    w.object("Lease", OPERATOR_NAMESPACE, "regcred").patch(json!({"spec": {"holderIdentity": null}})).await
}
