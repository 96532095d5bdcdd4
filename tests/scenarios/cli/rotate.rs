use testbed::{gitlab, prelude::*};

use super::{expect, regcred};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(returns_once_every_copy_is_new),
        Scenario::shared(all_names_what_it_cannot_rotate),
        Scenario::shared(claims_no_revocation_that_did_not_happen),
        Scenario::shared(revokes_while_suspended_and_mints_nothing),
    ]
}

async fn returns_once_every_copy_is_new(w: World) -> Result<()> {
    let (project, name) = (w.project("app"), w.name("gitlab"));
    let namespaces = [w.namespace("shop").await?, w.namespace("blog").await?];
    let spec = json!({"target": {"namespaces": {"names": namespaces}}});
    w.credential(OPERATOR_NAMESPACE, &name, &project, spec).await?.ready().await?;
    let rotate = |flags: &str| regcred(&w, &format!("rotate {name} -n {OPERATOR_NAMESPACE} {flags}"));
    let first = w.login(&namespaces[0], &name).await?;

    expect(rotate(""), 0, &["Rotated", "in 2 namespaces"]).await?;
    for namespace in &namespaces {
        ensure!(w.login(namespace, &name).await?.password != first.password, "{namespace} has the old token");
    }
    ensure!(w.registry().accepts(&first).await?, "a plain rotation leaves the old token its overlap");

    expect(rotate("--revoke"), 0, &["The older ones are revoked", "cannot recall"]).await?;
    let [only] = &w.gitlab().live_tokens(&project.path)[..] else { bail!("older tokens are still live") };
    ensure!(only.password == w.login(&namespaces[1], &name).await?.password);
    ensure!(w.gitlab().minted(&project.path).len() == 3);
    Ok(())
}

async fn all_names_what_it_cannot_rotate(w: World) -> Result<()> {
    let (shop, project) = (w.namespace("shop").await?, w.project("app"));
    let rotate = |flags: &str| regcred(&w, &format!("rotate -n {shop} {flags}"));
    expect(rotate("--all"), 1, &["there is no RegistryCredential", "-A"]).await?;

    w.credential(&shop, "app", &project, json!({})).await?.ready().await?;
    let paused = w.credential(&shop, "paused", &project, json!({"suspend": true})).await?;
    w.apply(json!({
        "apiVersion": "regcred.dev/v1",
        "kind": "RegistryCredential",
        "metadata": {"namespace": shop, "name": "copied"},
        "spec": {"source": {"secret": {"name": "hub"}}},
    }))
    .await?;
    let said =
        [&format!("Rotated RegistryCredential {shop}/app"), "it is suspended", "Skipped", "mints nothing"];
    expect(rotate("--all"), 1, &said).await?;
    ensure!(paused.get().await?["metadata"]["annotations"]["regcred.dev/rotate"].is_null());
    expect(rotate("copied"), 1, &["change the password at the registry"]).await?;
    expect(rotate("ap"), 1, &["there is no credential \"ap\"", "regcred status -A"]).await?;

    paused.delete().await?;
    paused.gone().await?;
    let output =
        expect(rotate("--all --revoke"), 0, &["are revoked", "change the password at the registry"]).await?;
    ensure!(!output.stderr.contains("may still work"), "{}", output.stderr);
    Ok(())
}

async fn claims_no_revocation_that_did_not_happen(w: World) -> Result<()> {
    let (shop, project) = (w.namespace("shop").await?, w.project("app"));
    w.credential(&shop, "app", &project, json!({})).await?.ready().await?;
    let path = project.path.clone();
    let deletions = move |request: &gitlab::Request| request.concerns(&path) && request.method == "DELETE";
    let _broken = w.gitlab().inject(deletions, gitlab::Fault::Maintenance);

    let rotate = regcred(&w, &format!("rotate app -n {shop} --revoke --timeout 3s"));
    let name = &w.gitlab().minted(&project.path)[0].name;
    let advice = format!("older tokens of {shop}/app may still work. Their name is \"{name}\".");
    let output = expect(rotate, 1, &["gave up waiting after 3s", &advice]).await?;
    ensure!(!output.stdout.contains("are revoked"));

    let unawaited = regcred(&w, &format!("rotate app -n {shop} --revoke --no-wait"));
    let output = expect(unawaited, 0, &["Asked the operator to rotate"]).await?;
    ensure!(!output.stdout.contains("are revoked"));
    Ok(())
}

async fn revokes_while_suspended_and_mints_nothing(w: World) -> Result<()> {
    let (shop, project) = (w.namespace("shop").await?, w.project("app"));
    let resource = w.credential(&shop, "app", &project, json!({})).await?;
    resource.ready().await?;
    w.excuse(Invariant::ValidToken);
    resource.patch(json!({"spec": {"suspend": true}})).await?;
    resource.wait_for("Ready", "True", "Suspended").await?;

    let rotate = regcred(&w, &format!("rotate app -n {shop} --revoke"));
    expect(rotate, 0, &["gets no new token", "Its tokens are revoked"]).await?;
    ensure!(w.gitlab().live_tokens(&project.path).is_empty(), "a token is still live");
    ensure!(w.gitlab().minted(&project.path).len() == 1, "a token was minted");
    Ok(())
}
