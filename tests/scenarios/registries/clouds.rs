//! Each way to sign in to a cloud, and what is said when it fails.

use testbed::prelude::*;
use testbed::vendors::{Aws, Azure, Clouds, Google, random_secret};

use super::{HOUR, credential, example, fails, works};

pub fn scenarios() -> Vec<Scenario> {
    vec![Scenario::shared(each_way_to_sign_in_works_or_says_why_not).as_root()]
}

async fn each_way_to_sign_in_works_or_says_why_not(w: World) -> Result<()> {
    let shop = w.namespace("shop").await?;
    let clouds = Clouds::start(&w, HOUR).await?;
    tokio::try_join!(
        access_keys(&w, &shop, &clouds.aws),
        client_secrets(&w, &shop, &clouds.azure),
        impersonation(&w, &shop, &clouds.google),
        create(&w, &shop, &clouds),
    )?;
    a_damaged_password_replaces_no_good_one(&w, &shop).await?;
    a_quoted_token_is_not_repeated(&w, &shop, &clouds).await
}

/// ECR answers it with 400, as it does the password of another region.
async fn a_damaged_password_replaces_no_good_one(w: &World, shop: &str) -> Result<()> {
    let good = w.login(shop, "ecr").await?;
    w.pull_secret(shop, "by-hand", Aws::REGISTRY, &good).await?;
    let copy = credential(w, shop, "copy", json!({"source": {"secret": {"name": "by-hand"}}})).await?;
    works(&copy).await?;
    w.pull_secret(shop, "by-hand", Aws::REGISTRY, &Login::new("AWS", &good.password[1..])).await?;
    fails(&copy, "LoginRefused", &["400", "another region"]).await?;
    ensure!(w.login(shop, "copy").await? == good, "the damaged password was delivered");
    Ok(())
}

async fn a_quoted_token_is_not_repeated(w: &World, shop: &str, clouds: &Clouds) -> Result<()> {
    for (name, server, body) in [
        ("ecr", &clouds.aws.sts, "<Error><Code>No</Code><Message>bad $(WebIdentityToken)</Message></Error>"),
        ("google", &clouds.google.sts, r#"{"error":"no","error_description":"bad $(subject_token)"}"#),
        ("acr", &clouds.azure.entra, r#"{"error":"no","error_description":"bad $(client_assertion)"}"#),
    ] {
        server.fail_with(Some((400, body)));
        let resource = w.object("RegistryCredential", shop, name);
        resource.annotate("regcred.dev/rotate", "now").await?;
        fails(&resource, "IdentityRejected", &["bad [redacted])"]).await?;
    }
    Ok(())
}

async fn access_keys(w: &World, shop: &str, aws: &Aws) -> Result<()> {
    let changes = json!({"serviceAccountName": null, "roleArn": null, "accessKeySecretRef": {"name": "aws"}});
    let resource = credential(w, shop, "keys", json!({"source": example("ecr", changes)?})).await?;
    fails(&resource, "SecretNotFound", &["/aws"]).await?;

    let key = aws.access_key(true);
    let swapped =
        json!({"AWS_ACCESS_KEY_ID": random_secret(), "AWS_SECRET_ACCESS_KEY": key["AWS_ACCESS_KEY_ID"]});
    for (data, reason, cure) in [
        (json!({"id": "misnamed"}), "SecretInvalid", "AWS_ACCESS_KEY_ID (it has: id). Add that key."),
        (swapped, "IdentityRejected", "that it is active"),
        (
            merged(key.clone(), json!({"AWS_SECRET_ACCESS_KEY": "mistyped"})),
            "IdentityRejected",
            "secret access key",
        ),
        (aws.access_key(false), "Forbidden", "allow it ecr:GetAuthorizationToken"),
    ] {
        w.secret_with(shop, "aws", data).await?;
        fails(&resource, reason, &[cure]).await?;
    }
    let as_echo_saves_it = format!("{}\n", text(&key["AWS_SECRET_ACCESS_KEY"]));
    w.secret_with(shop, "aws", merged(key, json!({"AWS_SECRET_ACCESS_KEY": as_echo_saves_it}))).await?;
    works(&resource).await?;

    let temporary = aws.temporary_key();
    w.secret_with(shop, "temporary", merged(temporary.clone(), json!({"AWS_SESSION_TOKEN": null}))).await?;
    let source =
        |registry| json!({"ecr": {"registry": registry, "accessKeySecretRef": {"name": "temporary"}}});
    let resource = credential(w, shop, "session", json!({"source": source(Aws::REGISTRY)})).await?;
    fails(&resource, "IdentityRejected", &["needs its AWS_SESSION_TOKEN"]).await?;
    w.secret_with(shop, "temporary", temporary).await?;
    works(&resource).await?;
    let public = json!({"source": source("public.ecr.aws"), "verify": {"enabled": false}});
    credential(w, shop, "public", public).await?.ready().await?;
    ensure!(aws.registry().is_live(&w.logins(shop, "public").await?["public.ecr.aws"]));

    // This user may do nothing but assume the role.
    let (key, role) = (aws.access_key(false), "arn:aws:iam::123456789012:role/by-key");
    w.secret_with(shop, "assuming", key.clone()).await?;
    let ecr = json!({"registry": Aws::REGISTRY, "roleArn": role, "accessKeySecretRef": {"name": "assuming"}});
    let resource = credential(w, shop, "assumed", json!({"source": {"ecr": ecr}})).await?;
    fails(&resource, "Forbidden", &["sts:AssumeRole on", role]).await?;
    aws.trust(role, text(&key["AWS_ACCESS_KEY_ID"]));
    works(&resource).await
}

async fn client_secrets(w: &World, shop: &str, azure: &Azure) -> Result<()> {
    const WITHOUT_ROLE: &str = "33333333-3333-3333-3333-333333333333";
    w.secret_with(shop, "azure", json!({"token": azure.client_secret(WITHOUT_ROLE)})).await?;
    let changes =
        json!({"serviceAccountName": null, "clientId": WITHOUT_ROLE, "clientSecretRef": {"name": "azure"}});
    let resource = credential(w, shop, "secret", json!({"source": example("acr", changes)?})).await?;
    fails(&resource, "Forbidden", &[WITHOUT_ROLE, "AcrPull"]).await?;

    resource.patch(json!({"spec": {"source": {"acr": {"clientId": Azure::CLIENT}}}})).await?;
    fails(&resource, "IdentityRejected", &["AADSTS7000215", "secret's value"]).await?;
    w.secret_with(shop, "azure", json!({"token": azure.client_secret(Azure::CLIENT)})).await?;
    works(&resource).await
}

async fn impersonation(w: &World, shop: &str, google: &Google) -> Result<()> {
    let subject =
        w.identity(shop, "google-puller", json!({"iam.gke.io/gcp-service-account": Google::ACCOUNT})).await?;
    google.trust(&subject);
    let resource = credential(w, shop, "acting", json!({"source": example("google", json!({}))?})).await?;
    fails(&resource, "IdentityRejected", &[&subject, Google::ACCOUNT, "roles/iam.workloadIdentityUser"])
        .await?;
    google.allow_impersonation(&subject);
    works(&resource).await?;
    let holder = google.holder_of(&w.login(shop, "acting").await?.password);
    ensure!(holder.as_deref() == Some(Google::ACCOUNT), "the token is that of {holder:?}");
    Ok(())
}

/// Also shows that the ServiceAccount's annotations stand in for fields.
async fn create(w: &World, shop: &str, clouds: &Clouds) -> Result<()> {
    let create = |name: &str, flags: String| {
        w.regcred()
            .args(["create", name, "-n", shop, "--service-account", "annotated"])
            .args(flags.split(' '))
    };
    let refused = async |cure: &str| {
        let output = create("early", format!("--ecr {}", Aws::REGISTRY)).output().await?;
        ensure!(output.code == 1 && output.stderr.contains(cure), "{}", output.stderr);
        ensure!(!w.object("RegistryCredential", shop, "early").exists().await?);
        Ok(())
    };
    refused("kubectl annotate serviceaccount annotated").await?;
    w.identity(shop, "annotated", json!({})).await?;
    refused("eks.amazonaws.com/role-arn").await?;

    let annotations = json!({
        "eks.amazonaws.com/role-arn": Aws::ROLE,
        "azure.workload.identity/tenant-id": Azure::TENANT,
        "azure.workload.identity/client-id": Azure::CLIENT,
    });
    let subject = w.identity(shop, "annotated", annotations).await?;
    clouds.aws.trust(Aws::ROLE, &subject);
    clouds.azure.trust(Azure::CLIENT, &subject);
    for (kind, registry, more) in [
        ("ecr", Aws::REGISTRY, ""),
        ("google", Google::REGISTRY, " --gke my-project/europe-west1/prod"),
        ("acr", Azure::REGISTRY, ""),
    ] {
        let said = create(kind, format!("--{kind} {registry}{more}")).run().await?;
        ensure!(said.contains(&format!("can pull from {registry} with Secret {kind}")), "{said}");
        works(&w.object("RegistryCredential", shop, kind)).await?;
    }
    Ok(())
}
