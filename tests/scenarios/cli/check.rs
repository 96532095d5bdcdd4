//! `regcred check`. Other registries' doubles meet it in `registries::`.

use testbed::{
    Signal,
    gitlab::{Fault, Operation, Role, Setting},
    prelude::*,
    vendors::Endpoint,
};

use super::{calling_gitlab, expect};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(passes_beside_the_operator_and_leaves_nothing),
        Scenario::shared(fails_where_deletion_or_expiry_is_ignored),
        Scenario::shared(revokes_after_a_failed_step_or_an_interrupt),
        Scenario::shared(takes_each_of_several_sources_and_an_issuer),
        Scenario::shared(sends_the_clusters_secrets_to_a_files_host_only_on_request),
        Scenario::alone(needs_no_cluster_and_keeps_clear_of_the_ban),
    ]
}

/// The exit code, and each source's steps: a failed one ends in `!` and its reason, a skipped one in `?`.
pub async fn steps(check: Cmd) -> Result<(i32, String)> {
    let output = check.args(["-o", "json"]).output().await?;
    let report: Value = serde_json::from_str(&output.stdout).context(output.stderr)?;
    ensure!(report["passed"] == (output.code == 0), "exit code {}: {report}", output.code);
    let brief = |step: &Value| match text(&step["result"]) {
        "Passed" => text(&step["step"]).to_owned(),
        "Skipped" => format!("{}?", text(&step["step"])),
        _ => format!("{}!{}", text(&step["step"]), text(&step["reason"])),
    };
    let of_source = |item: &Value| items(&item["steps"]).iter().map(brief).collect::<Vec<_>>().join(" ");
    Ok((output.code, items(&report["items"]).iter().map(of_source).collect::<Vec<_>>().join(", ")))
}

pub async fn expect_steps(check: Cmd, wanted: &str) -> Result<()> {
    let (code, steps) = steps(check).await?;
    ensure!(steps == wanted && code == i32::from(wanted.contains('!')), "exit code {code} after: {steps}");
    Ok(())
}

/// A file with a resource for `project`, and its API token.
fn file(w: &World, project: &Project) -> String {
    let resource = w.credential_manifest("default", "trial", project, json!({}));
    format!("{resource}\n---\n{}", secret("trial-api", json!({"token": project.api_token})))
}

fn secret(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})
}

fn check_file(w: &World, project: &Project, flags: &str) -> Cmd {
    calling_gitlab(w, &format!("check -f - {flags}")).stdin(file(w, project))
}

async fn passes_beside_the_operator_and_leaves_nothing(w: World) -> Result<()> {
    let (shop, project) = (w.namespace("shop").await?, w.project("app"));
    let image = w.push_image(&project).await?;
    let resource = w.credential(&shop, "gitlab", &project, json!({"verify": {"images": [image]}})).await?;
    resource.ready().await?;
    let operators = w.gitlab().deploy_tokens(&project.path);

    // Someone who may only read can run it, so it writes nothing.
    let (rbac, metadata) = ("rbac.authorization.k8s.io/v1", json!({"namespace": shop, "name": "reader"}));
    let rules = json!([{"apiGroups": ["", "regcred.dev"], "resources": ["*"], "verbs": ["get", "list"]}]);
    w.apply(json!({"apiVersion": rbac, "kind": "Role", "metadata": metadata, "rules": rules})).await?;
    let subjects = json!([{"kind": "ServiceAccount", "name": "default", "namespace": shop}]);
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "reader"});
    w.apply(json!({"apiVersion": rbac, "kind": "RoleBinding", "metadata": metadata, "roleRef": role, "subjects": subjects}))
        .await?;
    let reader = w.kubeconfig_for(&shop, "default").await?;
    let check =
        |line: &str| calling_gitlab(&w, &format!("check -n {shop} {line}")).env("KUBECONFIG", &reader);
    eventually("the reader has its rights", async || {
        w.regcred().args(["status", "-n", &shop]).env("KUBECONFIG", &reader).run().await
    })
    .await?;

    // A lost reply makes the operator sweep the project while the check's tokens are in it.
    let sweep = async {
        let is_waiting = async || {
            ensure!(w.gitlab().deploy_tokens(&project.path).len() == 3);
            Ok(())
        };
        eventually("the check has both of its tokens", is_waiting).await?;
        let path = project.path.clone();
        let is_mint = move |it: &testbed::gitlab::Request| {
            it.operation == Operation::CreateDeployToken && it.concerns(&path)
        };
        let _lost = w.gitlab().inject_once(is_mint, Fault::LoseReply);
        resource.annotate("regcred.dev/rotate", "now").await?;
        eventually("the operator has swept", async || {
            let minted = w.gitlab().minted(&project.path);
            ensure!(minted.get(3).is_some_and(|lost| lost.deleted_at.is_some()));
            Ok(())
        })
        .await
    };
    let whole = "Identity Lookup Mint Login Pull Pull Expiry Revocation Refusal";
    tokio::try_join!(expect_steps(check("gitlab --expiry"), whole), sweep)?;
    let left = w.gitlab().deploy_tokens(&project.path);
    ensure!(left.contains(&operators[0]) && left.iter().all(|it| it.name == operators[0].name), "{left:?}");

    w.pull_secret(&shop, "login", &project.prefix, &project.login()).await?;
    let copy = json!({"source": {"gitlab": null, "secret": {"name": "login"}}});
    w.apply(w.credential_manifest(&shop, "copy", &project, copy)).await?;
    expect(check("copy"), 0, &[&format!("got Secret {shop}/login"), "skipped  pull right", "0 failed"])
        .await?;
    expect_steps(check(&format!("copy --image {image}")), "Identity Lookup Login Pull").await?;
    let wrong = format!("copy --image {image}-typo --image other.test/app");
    expect_steps(check(&wrong), "Identity Lookup Login Pull!ImageNotFound Pull!PullDenied").await?;
    expect(check("absent"), 2, &["there is no credential"]).await.map(drop)
}

async fn takes_each_of_several_sources_and_an_issuer(w: World) -> Result<()> {
    let (name, shop) =
        (w.name("company"), w.namespace_with("shop", json!({"labels": {"team": "shop"}})).await?);
    let [cart, base, vault] = ["shop/cart", "base", "bank/vault"].map(|path| w.project(path));
    let grant = json!({"namespaces": {"selector": {}}, "paths": [format!("{}/$(label:team)", cart.group)]});
    let gitlab = json!({"url": w.gitlab().url(), "apiTokenSecretRef": {"name": name}});
    // Less than `check` asks for elsewhere.
    let spec = json!({"gitlab": gitlab, "maxLifetime": "5m", "grants": [grant]});
    let issuer = json!({"apiVersion": "regcred.dev/v1", "kind": "RegistryIssuer", "metadata": {"name": name}, "spec": spec});
    let api_token = merged(
        secret(&name, json!({"token": cart.api_token})),
        json!({"metadata": {"namespace": OPERATOR_NAMESPACE}}),
    );
    let issued = |name: &str, project: &Project, lifetime: &str| {
        let gitlab = json!({"issuer": issuer["metadata"]["name"], "project": project.path});
        json!({"name": name, "gitlab": gitlab, "rotation": {"lifetime": lifetime}})
    };
    let resource = |sources: Value| {
        let (metadata, spec) =
            (json!({"namespace": shop, "name": "all"}), json!({"sources": sources, "suspend": true}));
        json!({"apiVersion": "regcred.dev/v1", "kind": "RegistryCredential", "metadata": metadata, "spec": spec})
    };
    let whole = "Identity Lookup Mint Login Pull Expiry? Revocation Refusal";

    // Before anything is applied. The file's namespace has other labels than the cluster's.
    let as_bank = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": shop, "labels": {"team": "bank"}}});
    let trial = resource(json!([issued("cart", &cart, "5m"), issued("vault", &vault, "5m")]));
    let file = json!({"kind": "List", "items": [issuer, api_token, as_bank, trial]}).to_string();
    let wanted = format!("Identity Lookup!NotGranted, {whole}");
    expect_steps(calling_gitlab(&w, "check -f -").stdin(file), &wanted).await?;

    w.secret_with(OPERATOR_NAMESPACE, &name, json!({"token": cart.api_token})).await?;
    w.apply(issuer.clone()).await?;
    w.pull_secret(&shop, "login", &base.prefix, &base.login()).await?;
    let copied = json!({"name": "base", "secret": {"name": "login"}});
    let sources =
        [issued("vault", &vault, "5m"), issued("long", &cart, "6m"), issued("cart", &cart, "5m"), copied];
    w.apply(resource(json!(sources))).await?;
    let (check, image) =
        (|line: &str| calling_gitlab(&w, &format!("check {line}")), w.push_image(&base).await?);
    let wanted =
        format!("Identity Lookup!NotGranted, Identity!NotGranted, {whole}, Identity Lookup Login Pull");
    expect_steps(check(&format!("all -n {shop} --image {image}")), &wanted).await?;
    let only = [&*format!("{shop}/all, source base"), "3 steps passed, 0 failed"];
    expect(check(&format!("all -n {shop} --source base")), 0, &only).await?;
    expect(check(&format!("all -n {shop} --source typo")), 2, &["no item of spec.sources"]).await?;

    expect(check(&format!("registryissuer/{name}")), 2, &["--project PATH"]).await?;
    let said = [&*format!("RegistryIssuer {name}: project {}", vault.path), "7 steps passed, 0 failed"];
    expect(check(&format!("registryissuer/{name} --project {}", vault.path)), 0, &said).await?;
    ensure!(w.gitlab().minted(&cart.group).len() == 3 && w.gitlab().deploy_tokens(&cart.group).is_empty());
    Ok(())
}

async fn sends_the_clusters_secrets_to_a_files_host_only_on_request(w: World) -> Result<()> {
    let (shop, project, name) = (w.namespace("shop").await?, w.project("app"), w.name("company"));
    w.identity(&shop, "puller", json!({})).await?;
    w.secret_with(&shop, "api", json!({"token": project.api_token, "username": "a", "password": "hunter2"}))
        .await?;
    w.secret_with(OPERATOR_NAMESPACE, &name, json!({"token": project.api_token})).await?;
    let issuer = |url: &str| {
        let grant = json!({"namespaces": {"names": [shop]}, "paths": [project.path]});
        let spec = json!({"gitlab": {"url": url, "apiTokenSecretRef": {"name": name}}, "grants": [grant]});
        json!({"apiVersion": "regcred.dev/v1", "kind": "RegistryIssuer", "metadata": {"name": name}, "spec": spec})
    };
    w.apply(issuer(w.gitlab().url())).await?;
    let resource =
        |spec: Value| json!({"kind": "RegistryCredential", "metadata": {"name": "trial"}, "spec": spec});
    let check = |objects: Value| {
        let file = json!({"kind": "List", "items": objects}).to_string();
        calling_gitlab(&w, &format!("check -n {shop} -f -")).stdin(file)
    };
    let own = |url: &str| json!({"gitlab": {"url": url, "project": project.path, "apiTokenSecretRef": {"name": "api"}}});
    let issued = json!({"gitlab": {"issuer": name, "project": project.path}});
    let endpoint = Endpoint::any(&w)?;
    let (host, server) = (endpoint.host().to_owned(), endpoint.serve(axum::Router::new())?);

    for objects in [
        json!([resource(json!({"source": own(&host)}))]),
        json!([resource(json!({"source": {"secret": {"name": "api"}}, "registries": [host]}))]),
        json!([resource(
            json!({"source": {"quay": {"url": host, "robot": "my-project+puller", "serviceAccountName": "puller"}}})
        )]),
        json!([resource(json!({"source": issued, "registries": [host]}))]),
        json!([resource(json!({"source": issued})), issuer(&host)]),
    ] {
        let check = check(objects.clone()).flag("send-secrets-to", w.gitlab().url());
        expect_steps(check, "Identity!HostNotAllowed").await.context(objects)?;
    }
    expect_steps(check(json!([issuer(&host)])).flag("project", &project.path), "Identity!HostNotAllowed")
        .await?;
    ensure!(server.calls().is_empty(), "it called {:?}", server.calls());

    let whole = "Identity Lookup Mint Login Pull Expiry? Revocation Refusal";
    expect_steps(check(json!([resource(json!({"source": issued}))])), whole).await?;
    let named = check(json!([resource(json!({"source": own(w.gitlab().url())}))]));
    expect_steps(named.flag("send-secrets-to", w.gitlab().url()), whole).await
}

async fn fails_where_deletion_or_expiry_is_ignored(w: World) -> Result<()> {
    let [listed, cached, lasting, rounded] =
        ["listed", "cached", "lasting", "rounded"].map(|it| w.project(it));
    let fault = |project: &Project, operation, fault| {
        let path = project.path.clone();
        w.gitlab().inject(move |it| it.operation == operation && it.concerns(&path), fault)
    };
    let _kept = fault(&listed, Operation::DeleteDeployToken, Fault::Json(204, Value::Null));
    w.gitlab().set(&cached.path, Setting::DeletedTokensLogIn);
    w.gitlab().set(&lasting.path, Setting::ExpiredTokensLogIn);
    let tomorrow = json!({"expires_at": chrono::Utc::now() + chrono::Days::new(1)});
    let _rounded = fault(&rounded, Operation::CreateDeployToken, Fault::Fields(tomorrow));

    let ends = async |project, flags, end: &str| {
        expect_steps(check_file(&w, project, flags), &format!("Identity Lookup Mint Login Pull {end}")).await
    };
    let as_text =
        ["FAILED   revocation", "still listed", "delete it", "FAILED   refusal", "still works", "bug report"];
    tokio::try_join!(
        expect(check_file(&w, &listed, ""), 1, &as_text),
        ends(&cached, "", "Expiry? Revocation Refusal!"),
        ends(&lasting, "--expiry", "Expiry! Revocation Refusal"),
        ends(&rounded, "--expiry", "Expiry! Revocation Refusal"),
    )
    .map(drop)
}

async fn revokes_after_a_failed_step_or_an_interrupt(w: World) -> Result<()> {
    let (project, gitlab) = (w.project("app"), w.gitlab());
    let fault = |operation, fault| {
        let path = project.path.clone();
        gitlab.inject(move |it| it.operation == operation && it.concerns(&path), fault)
    };
    let is_clean = || {
        ensure!(gitlab.deploy_tokens(&project.path).is_empty(), "a token is left");
        Ok(())
    };
    for (operation, kind, wanted) in [
        (Operation::CreateDeployToken, Fault::LoseReply, "Mint!Unreachable Revocation Refusal?"),
        (Operation::Login, Fault::Crash, "Mint Login!Unreachable Expiry? Revocation Refusal?"),
        (Operation::Login, Fault::NoPullAccess, "Mint Login Pull!PullDenied Expiry? Revocation Refusal"),
        (
            Operation::ListDeployTokens,
            Fault::Json(200, json!([])),
            "Mint Login Pull Expiry? Revocation! Refusal",
        ),
    ] {
        let _fault = fault(operation, kind);
        expect_steps(check_file(&w, &project, ""), &format!("Identity Lookup {wanted}")).await?;
        is_clean()?;
    }
    let developer =
        Project { api_token: gitlab.api_token(&project.path, Role::Developer, &["api"]), ..project.clone() };
    expect_steps(check_file(&w, &developer, ""), "Identity Lookup Mint!Forbidden").await?;

    let path = w.state_dir("check")?.join("trial.yaml");
    std::fs::write(&path, file(&w, &project))?;
    // However late the signal comes, the check has not finished.
    let _stalled = fault(Operation::Login, Fault::Hang);
    for (signal, operation, kind) in [
        (Signal::SIGINT, Operation::CreateDeployToken, Fault::Delay(secs(2))),
        (Signal::SIGTERM, Operation::Login, Fault::Hang),
    ] {
        let (_fault, calls, minted) = (
            fault(operation, kind),
            gitlab.count(&project.path, operation),
            gitlab.minted(&project.path).len(),
        );
        let check = calling_gitlab(&w, "check")
            .flag("filename", &path)
            .spawn(w.dir().join(format!("{signal}.log")))?;
        check
            .until("the call is under way", async || {
                ensure!(gitlab.count(&project.path, operation) > calls);
                Ok(())
            })
            .await?;
        check.signal(signal);
        ensure!(
            check.wait().await.code() == Some(2) && check.log().contains("ok       revocation"),
            "{}",
            check.log()
        );
        ensure!(gitlab.minted(&project.path).len() == minted + 1);
        is_clean()?;
    }
    Ok(())
}

async fn needs_no_cluster_and_keeps_clear_of_the_ban(site: Site) -> Result<()> {
    let (gitlab, registry) = site.start_gitlab().await?;
    gitlab.ban_failed_logins(5, secs(600));
    let mut objects = Vec::new();
    for name in ["a", "b", "c", "d", "e", "f"] {
        let spec = json!({"source": {"secret": {"name": name}}, "registries": [registry.host()]});
        objects.push(json!({"kind": "RegistryCredential", "metadata": {"name": name}, "spec": spec}));
        objects.push(secret(name, json!({"username": name, "password": "long-dead"})));
    }
    let check = || site.regcred().arg("check").flag("ca-file", site.ca_file());
    let lone = check().args(["-f", "-"]).stdin(objects[0].to_string());
    expect(lone, 1, &["FAILED   identity", "Secret default/a has to come from a cluster"]).await?;

    let path = site.state_dir("check")?.join("dead.json");
    std::fs::write(&path, json!({"kind": "List", "items": objects}).to_string())?;
    let check = check().arg("-f").arg(path).spawn(site.dir().join("check.log"))?;
    check
        .until("it holds back", async || {
            ensure!(check.log().contains("could get this address banned"));
            Ok(())
        })
        .await?;
    let refused = gitlab.requests("").iter().filter(|it| it.status == Some(401)).count();
    ensure!(refused == 4 && check.log().matches("LoginRefused").count() == 4, "{refused}: {}", check.log());
    Ok(())
}
