//! `regcred doctor -f`: trouble that is found before anything is applied.

use testbed::{prelude::*, vendors::Endpoint};

use super::clinic::{Clinic, mentions, naming, only_finding};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_charts_dead_secret_is_caught_before_it_is_installed).needs([Program::Helm]),
        Scenario::shared(resources_in_the_input_and_in_the_cluster_are_counted_on),
        Scenario::shared(first_pods_that_nothing_would_replace_are_found),
        Scenario::shared(a_password_goes_to_a_manifests_host_only_on_request),
        Scenario::alone(manifests_are_read_offline_as_people_have_them),
    ]
}

fn deployment(image: &str, pod: Value) -> Value {
    let template = json!({"spec": merged(testbed::pod_spec(image), pod)});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": {"template": template}})
}

fn documents(objects: &[&Value]) -> String {
    objects.iter().map(|object| format!("---\n{object}\n")).collect()
}

async fn a_charts_dead_secret_is_caught_before_it_is_installed(w: World) -> Result<()> {
    let clinic = Clinic::open(&w, "shop").await?;
    let old = w.gitlab().add_deploy_token(&clinic.project.path, "old", &["read_registry"], None);
    w.gitlab().revoke_deploy_token(old.id);
    let dead = Login::new(&old.username, &old.password);
    let [good_config, dead_config] = [&clinic.login, &dead].map(|it| it.docker_config(w.registry().host()));
    let doctor = async |logins: Value| {
        let chart = testbed::repository().join("tests/scenarios/doctor/chart");
        let helm = w.command(Program::Helm).args(["template", "shop", "--values", "-"]).arg(chart);
        let rendered = helm.stdin(json!({"image": clinic.image, "logins": logins}).to_string()).run().await?;
        anyhow::Ok(clinic.doctor(&["-f", "-"]).stdin(rendered))
    };
    let only_web = || json!({"web": good_config});
    only_finding(doctor(only_web()).await?, "PullSecretMissing").await?;

    clinic.secret("reports", &dead).await?;
    let finding = only_finding(doctor(only_web()).await?, "LoginRefused").await?;
    let [workload] = items(&finding["workloads"]) else { bail!("{finding:#}") };
    let named = json!([workload["kind"], workload["name"], workload["file"]]);
    ensure!(named == json!(["CronJob", "report", "shop/templates/report.yaml"]), "{finding:#}");
    let page = doctor(only_web()).await?.output().await?.stdout;
    ensure!(
        page.contains("/report, in shop/templates/report.yaml") && page.contains("2 workloads"),
        "{page}"
    );

    // The chart's own Secret will replace the cluster's, for better or worse.
    let page = doctor(json!({"web": good_config, "reports": good_config})).await?.run().await?;
    ensure!(page.starts_with("No findings. "), "{page}");
    clinic.secret("reports", &clinic.login).await?;
    doctor(only_web()).await?.run().await?;
    let spoilt = doctor(json!({"web": good_config, "reports": dead_config})).await?;
    let finding = only_finding(spoilt, "LoginRefused").await?;
    mentions(&finding, "shop/templates/secrets.yaml")?;
    ensure!(items(&finding["cure"]["commands"]).is_empty(), "{finding:#}");
    ensure!(w.list("CronJob", &clinic.namespace, "").await?.is_empty());
    Ok(())
}

async fn resources_in_the_input_and_in_the_cluster_are_counted_on(w: World) -> Result<()> {
    let clinic = Clinic::open(&w, "shop").await?;
    let doctor = |objects: &[&Value]| clinic.doctor(&["-f", "-"]).stdin(documents(objects));
    let waits_for_delivery = async |objects: &[&Value]| {
        let page = doctor(objects).run().await?;
        ensure!(
            page.contains("has yet to") && page.contains("No findings in what could be checked"),
            "{page}"
        );
        anyhow::Ok(())
    };
    let web = deployment(&clinic.image, json!({}));
    only_finding(doctor(&[&web]), "NoPullSecret").await?;

    let minting = w.credential_manifest(&clinic.namespace, "gitlab", &clinic.project, json!({}));
    let finding = only_finding(doctor(&[&web, &minting]), "SecretNotFound").await?;
    ensure!(finding["workloads"][0]["kind"] == "RegistryCredential", "{finding:#}");
    w.secret_with(&clinic.namespace, "gitlab-api", json!({"token": clinic.project.api_token})).await?;
    waits_for_delivery(&[&web, &minting]).await?;
    let other = deployment(&w.push_image(&w.project("other")).await?, naming(&["gitlab"]));
    only_finding(doctor(&[&other, &minting]), "RegistryMismatch").await?;
    ensure!(w.gitlab().minted(&clinic.project.path).len() == 1, "more than the hand-made token");

    // A Secret that something else will make, or that is in the way.
    let chart = deployment(&clinic.image, naming(&["chart"]));
    let external = json!({"apiVersion": "external-secrets.io/v1", "kind": "ExternalSecret", "metadata": {"name": "chart"}});
    ensure!(doctor(&[&chart, &external]).run().await?.contains("ExternalSecret"));
    clinic.secret("chart", &clinic.login).await?;
    let clashing = merged(minting.clone(), json!({"spec": {"target": {"secret": {"name": "chart"}}}}));
    only_finding(doctor(&[&chart, &clashing]), "Conflict").await?;
    waits_for_delivery(&[
        &chart,
        &merged(clashing, json!({"spec": {"target": {"secret": {"adopt": true}}}})),
    ])
    .await?;

    // A copied log-in is tried.
    let copying =
        merged(minting.clone(), json!({"spec": {"source": {"gitlab": null, "secret": {"name": "source"}}}}));
    clinic.secret("source", &Login::new("nobody", "long-dead")).await?;
    only_finding(doctor(&[&web, &copying]), "LoginRefused").await?;
    clinic.secret("source", &clinic.login).await?;
    ensure!(doctor(&[&web, &copying]).run().await?.starts_with("No findings. "));

    // The platform's resource serves a namespace that does not exist yet, if it has the label.
    let (label, review) = (w.name("pull"), w.name("review"));
    let target = json!({"target": {"namespaces": {"selector": {"matchLabels": {&label: "yes"}}}}});
    w.credential(OPERATOR_NAMESPACE, &w.name("all"), &clinic.project, target).await?.ready().await?;
    let web = merged(web, json!({"metadata": {"namespace": review}}));
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": review}});
    ensure!(doctor(&[&namespace, &web]).output().await?.code == 1);
    waits_for_delivery(&[&merged(namespace, json!({"metadata": {"labels": {&label: "yes"}}})), &web]).await
}

async fn first_pods_that_nothing_would_replace_are_found(w: World) -> Result<()> {
    let clinic = Clinic::open(&w, "shop").await?;
    let doctor = |objects: &[&Value]| clinic.doctor(&["-f", "-"]).stdin(documents(objects));
    let is_stuck = async |objects: &[&Value], why: &str| {
        mentions(&only_finding(doctor(objects), "CreatedBeforeServiceAccountPatch").await?, why)
    };
    w.secret_with(&clinic.namespace, "gitlab-api", json!({"token": clinic.project.api_token})).await?;
    let resource = w.credential_manifest(&clinic.namespace, "gitlab", &clinic.project, json!({}));
    let web = deployment(&clinic.image, json!({}));
    let bare = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "bare"}, "spec": testbed::pod_spec(&clinic.image)});

    doctor(&[&web, &resource]).run().await?;
    let turned_off = merged(resource.clone(), json!({"spec": {"target": {"pods": {"replaceStuck": false}}}}));
    is_stuck(&[&web, &turned_off], "replaceStuck is false").await?;
    is_stuck(&[&bare, &resource], "it has no controller").await?;

    // Each of these gets the Secret from its first pod on.
    doctor(&[&merged(bare.clone(), json!({"spec": naming(&["gitlab"])})), &turned_off]).run().await?;
    let later = json!({"metadata": {"annotations": {"argocd.argoproj.io/sync-wave": "1"}}});
    doctor(&[&merged(bare.clone(), later), &resource]).run().await?;
    w.apply(turned_off.clone()).await?.ready().await?;
    doctor(&[&web, &bare, &turned_off]).run().await.map(drop)
}

async fn a_password_goes_to_a_manifests_host_only_on_request(w: World) -> Result<()> {
    let clinic = Clinic::open(&w, "shop").await?;
    let Login { username, password } = &clinic.login;
    w.secret_with(&clinic.namespace, "database", json!({"username": username, "password": password})).await?;
    let doctor = |host: &str, image: &str| {
        let spec = json!({"source": {"secret": {"name": "database"}}, "registries": [host]});
        let resource = json!({"apiVersion": "regcred.dev/v1", "kind": "RegistryCredential", "metadata": {"name": "pull"}, "spec": spec});
        clinic.doctor(&["-f", "-"]).stdin(documents(&[&resource, &deployment(image, json!({}))]))
    };
    let endpoint = Endpoint::any(&w)?;
    let (host, server) = (endpoint.host().to_owned(), endpoint.serve(axum::Router::new())?);

    let page = doctor(&host, &format!("{host}/app:1")).run().await?;
    ensure!(server.calls().is_empty(), "it called {:?}", server.calls());
    ensure!(page.contains("Not checked") && page.contains("--send-secrets-to"), "{page}");

    let registry = w.registry().host();
    let page = doctor(registry, &clinic.image).flag("send-secrets-to", registry).run().await?;
    ensure!(page.starts_with("No findings. "), "{page}");
    Ok(())
}

async fn manifests_are_read_offline_as_people_have_them(site: Site) -> Result<()> {
    let doctor =
        |path: &str| site.regcred().args(["doctor", "--offline", "-f", path]).current_dir(site.dir());
    let good = deployment("registry.test/app:1", naming(&["pull"]));
    let bad = deployment("registry.test/app:", json!({}));
    let unknown =
        json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "a"}, "spec": []});
    let stream = format!("# nothing\n---\n---\n{}---\n", documents(&[&unknown, &bad]));
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [unknown, bad]});
    let rollout = merged(bad.clone(), json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout"}));
    let forms: [Vec<u8>; 6] = [
        stream.clone().into(),
        format!("\u{feff}{}", stream.replace('\n', "\r\n")).into(),
        format!("\u{feff}{stream}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("{list:#}").into(),
        serde_saphyr::to_string(&list)?.into(),
        format!("{unknown:#}\n{rollout:#}\n").into(),
    ];
    for form in forms {
        only_finding(doctor("-").stdin(&form), "InvalidImageName")
            .await
            .context(String::from_utf8_lossy(&form).into_owned())?;
    }

    let secret = |kind: &str, config: &str| {
        let data = json!({".dockerconfigjson": config});
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "pull"}, "type": kind, "stringData": data})
    };
    let config = Login::new("me", "hunter2").docker_config("registry.test").to_string();
    let folder = site.dir().join("deploy");
    std::fs::create_dir_all(folder.join("nested"))?;
    std::fs::write(folder.join("web.json"), good.to_string())?;
    let typo = json!({"source": {"secret": {"name": "a"}}, "rotaton": "hunter2"});
    let typo = json!({"apiVersion": "regcred.dev/v1", "kind": "RegistryCredential", "metadata": {"name": "a"}, "spec": typo});
    for (object, cause) in [
        (secret("Opaque", &config), "PullSecretMalformed"),
        (secret("kubernetes.io/dockerconfigjson", "{hunter2"), "PullSecretMalformed"),
        (typo, "InvalidSpec"),
    ] {
        std::fs::write(folder.join("nested/more.yaml"), object.to_string())?;
        let finding = only_finding(doctor("deploy"), cause).await?;
        ensure!(finding["workloads"][0]["file"] == "deploy/nested/more.yaml", "{finding:#}");
        ensure!(!finding.to_string().contains("hunter2"), "{finding:#}");
    }
    doctor("-").stdin(documents(&[&good, &secret("kubernetes.io/dockerconfigjson", &config)])).run().await?;
    doctor("-").stdin(std::fs::read(testbed::repository().join("config/install.yaml"))?).run().await?;
    doctor(&testbed::repository().join("examples").to_string_lossy()).run().await?;

    let example = std::fs::read_to_string(testbed::repository().join("examples/issuer.yaml"))?;
    only_finding(doctor("-").stdin(example.replace("teams/shop/cart", "teams/bank/vault")), "NotGranted")
        .await?;
    let database = merged(unknown, json!({"spec": {"image": "registry.test/db:1"}}));
    ensure!(doctor("-").stdin(database.to_string()).run().await?.contains("The images of each Widget"));

    let doubling = |level| format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1);
    for (input, complaint) in [
        (String::new(), "no Kubernetes object"),
        ("a: b\nstringData: {token: hunter2\n".to_owned(), "not valid YAML or JSON at line"),
        (format!("a0: &a0 x\n{}", (1..40).map(doubling).collect::<String>()), "65,536 values"),
        ("[".repeat(100_000), "cannot use stdin"),
    ] {
        let output = doctor("-").stdin(input).output().await?;
        ensure!(output.code == 2 && output.stderr.contains(complaint), "{complaint}: {}", output.stderr);
        ensure!(!output.stderr.contains("hunter2"), "{}", output.stderr);
    }
    let endless = doctor("/dev/zero").output().await?;
    ensure!(endless.code == 2 && endless.stderr.contains("larger than 16 MiB"), "{}", endless.stderr);
    Ok(())
}
