use testbed::{gitlab, prelude::*};

use super::{calling_gitlab, expect, regcred, runner_credential};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::own(cleans_up_after_a_dead_operator),
        Scenario::own(works_beside_a_running_operator),
        Scenario::own(takes_over_from_an_operator_that_has_just_died).full_only(),
        Scenario::own(waits_for_no_pod_whose_deployment_is_gone),
        Scenario::own(sends_no_token_astray_and_spares_other_clusters),
        Scenario::own(no_command_stumbles_on_an_unreadable_time).needs([Program::Kubectl]),
    ]
}

/// A credential over two namespaces, of which one had a Secret to adopt, and a runner.
struct Installation {
    shop: String,
    blog: String,
    project: Project,
    hand_made: Login,
    resources: [Object; 2],
}

impl Installation {
    async fn new(w: &World, prefix: &str) -> Result<Self> {
        let (shop, blog) =
            (w.namespace(&format!("{prefix}-shop")).await?, w.namespace(&format!("{prefix}-blog")).await?);
        let project = w.project(prefix);
        // Of two installations, only the second gets back a log-in that works.
        let hand_made = if prefix == "two" { project.login() } else { Login::new("me", "my-own-password") };
        w.pull_secret(&blog, "pull", &project.prefix, &hand_made).await?;
        let metadata = json!({"namespace": shop, "name": "web"});
        w.run_pod(&shop, "needs-it", &format!("{}:1", project.prefix), None, json!({})).await?;
        let own_list = json!([{"name": "mine"}]);
        w.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata, "imagePullSecrets": own_list}))
            .await?;
        let target =
            json!({"secret": {"name": "pull", "adopt": true}, "namespaces": {"names": [shop, blog]}});
        let resources = [
            w.credential(OPERATOR_NAMESPACE, &w.name(prefix), &project, json!({"target": target})).await?,
            runner_credential(w, &shop, "ci", &project).await?,
        ];
        for resource in &resources {
            resource.ready().await?;
        }
        eventually("the pod has its Secret", async || w.login(&shop, "pull").await).await?;
        ensure!(w.pull_secrets_of(&shop, "web").await? == ["mine", "pull"]);
        Ok(Self { shop, blog, project, hand_made, resources })
    }

    async fn has_no_marks(&self, w: &World) -> Result<()> {
        for resource in &self.resources {
            ensure!(!resource.exists().await?, "{} is left", resource.name());
        }
        for namespace in [&self.shop, &self.blog] {
            for kind in ["Secret", "ServiceAccount"] {
                for object in w.list(kind, namespace, "").await? {
                    let annotations = object["metadata"]["annotations"].clone();
                    let annotations = merged(annotations, json!({"regcred.dev/retained-from": null}));
                    let marks = json!([object["metadata"]["labels"], annotations]);
                    ensure!(
                        !marks.to_string().contains("regcred.dev"),
                        "a {kind} in {namespace} has {marks}"
                    );
                }
            }
        }
        Ok(())
    }

    async fn is_gone_from_the_cluster(&self, w: &World) -> Result<()> {
        self.has_no_marks(w).await?;
        for secret in ["pull", "ci-runner"] {
            ensure!(!w.object("Secret", &self.shop, secret).exists().await?, "Secret {secret} is left");
        }
        ensure!(w.login(&self.blog, "pull").await?.password == self.hand_made.password);
        ensure!(w.pull_secrets_of(&self.shop, "web").await? == ["mine"]);
        ensure!(
            w.object("Secret", &self.shop, "ci-runner-api").exists().await?,
            "the user's own Secret is gone"
        );
        Ok(())
    }

    fn is_gone_from_gitlab(&self, w: &World) -> Result<()> {
        let tokens = w.gitlab().deploy_tokens(&self.project.path);
        ensure!(tokens.iter().all(|token| token.created_by.is_none()), "a token is left");
        ensure!(w.gitlab().runners(&self.project.path).is_empty(), "the runner is left");
        Ok(())
    }

    async fn still_works(&self, w: &World) -> Result<()> {
        self.has_no_marks(w).await?;
        ensure!(w.registry().accepts(&w.login(&self.shop, "pull").await?).await?);
        ensure!(w.gitlab().live_tokens(&self.project.path).len() == 1, "a replaced token is left");
        ensure!(w.pull_secrets_of(&self.shop, "web").await? == ["mine", "pull"]);
        let [runner] = &w.gitlab().runners(&self.project.path)[..] else { bail!("the runner is gone") };
        ensure!(runner.token == w.secret_value(&self.shop, "ci-runner", "runner-token").await?);
        Ok(())
    }
}

async fn state_secrets(w: &World) -> Result<usize> {
    Ok(w.list("Secret", OPERATOR_NAMESPACE, "regcred.dev/state=true").await?.len())
}

async fn cleans_up_after_a_dead_operator(w: World) -> Result<()> {
    let operator = w.start_operator().await?;
    let (installed, unlucky) = (Installation::new(&w, "one").await?, Installation::new(&w, "two").await?);
    let path = &installed.project.path;
    let name = format!("regcred:another-cluster:{OPERATOR_NAMESPACE}/{}", installed.resources[0].name());
    let foreign = w.gitlab().add_deploy_token(path, &name, &["read_registry"], None);
    expect(regcred(&w, "status -A"), 0, &[]).await?;

    // As the Lease will look once the operator has been dead for long enough.
    operator.kill().await;
    let lease = w.object("Lease", OPERATOR_NAMESPACE, "regcred");
    lease.patch(json!({"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}})).await?;
    expect(regcred(&w, "status -A"), 1, &["the operator is not running", "kubectl get pods"]).await?;
    installed.resources[0].delete().await?;
    // As a crash leaves the states while immutable ones are being replaced.
    for mut state in w.list("Secret", OPERATOR_NAMESPACE, "regcred.dev/state=true").await? {
        let name = text(&state["metadata"]["name"]).to_owned();
        w.object("Secret", OPERATOR_NAMESPACE, &name).delete().await?;
        state["metadata"]["name"] = format!("{name}-backup").into();
        state["metadata"]["resourceVersion"].take();
        (state["apiVersion"], state["kind"]) = ("v1".into(), "Secret".into());
        w.create(state).await?;
    }

    let dead =
        format!("1 adopted Secret would get back a log-in that no longer works: {}/pull", installed.blog);
    let listed = [installed.resources[0].name(), "2 runners", "2 deploy tokens", &dead, "--yes"];
    expect(calling_gitlab(&w, "uninstall").stdin("yes\n"), 1, &listed).await?;
    ensure!(installed.resources[1].exists().await? && state_secrets(&w).await? == 2);

    let outage = w.gitlab().break_api(&unlucky.project.path, gitlab::Fault::Maintenance);
    expect(calling_gitlab(&w, "uninstall --yes"), 1, &["maintenance", "again"]).await?;
    installed.is_gone_from_the_cluster(&w).await?;
    installed.is_gone_from_gitlab(&w)?;
    ensure!(state_secrets(&w).await? == 1, "the record of a token that is left must stay");
    drop(outage);
    expect(calling_gitlab(&w, "uninstall --yes"), 0, &["helm uninstall"]).await?;
    unlucky.is_gone_from_the_cluster(&w).await?;
    unlucky.is_gone_from_gitlab(&w)?;

    ensure!(w.gitlab().live_tokens(path).iter().any(|token| token.id == foreign.id));
    ensure!(state_secrets(&w).await? == 0 && !lease.exists().await?);
    ensure!(!w.object("Secret", OPERATOR_NAMESPACE, "regcred-webhook-tls").exists().await?);
    ensure!(!w.object("MutatingWebhookConfiguration", "", "regcred").exists().await?);

    for plural in ["registrycredentials", "runnercredentials"] {
        let definition = w.object("CustomResourceDefinition", "", &format!("{plural}.regcred.dev"));
        definition.delete().await?;
        definition.gone().await?;
    }
    expect(regcred(&w, "uninstall"), 0, &["nothing to remove"]).await?;
    expect(regcred(&w, "status"), 2, &["regcred is not installed"]).await?;
    Ok(())
}

async fn works_beside_a_running_operator(w: World) -> Result<()> {
    let operator = w.start_operator().await?;
    let removed = Installation::new(&w, "removed").await?;
    let elsewhere = regcred(&w, "uninstall --yes --operator-namespace default");
    expect(elsewhere, 1, &[&format!("--operator-namespace {OPERATOR_NAMESPACE}")]).await?;

    // No --ca-file: only the operator can call GitLab.
    expect(regcred(&w, "uninstall --yes"), 0, &["The operator is running", "helm uninstall"]).await?;
    removed.is_gone_from_the_cluster(&w).await?;
    removed.is_gone_from_gitlab(&w)?;
    ensure!(w.object("Lease", OPERATOR_NAMESPACE, "regcred").exists().await?);

    let kept = Installation::new(&w, "kept").await?;
    expect(regcred(&w, "uninstall --yes --keep-secrets"), 0, &["stop working"]).await?;
    kept.still_works(&w).await?;

    let kept_without_help = Installation::new(&w, "late").await?;
    let rotate = format!("rotate --all -n {OPERATOR_NAMESPACE}");
    expect(regcred(&w, &rotate), 0, &[]).await?;
    operator.stop().await?;
    expect(calling_gitlab(&w, "uninstall --yes --keep-secrets"), 0, &["stop working"]).await?;
    kept_without_help.still_works(&w).await?;
    kept.still_works(&w).await?;
    ensure!(state_secrets(&w).await? == 0);
    removed.is_gone_from_the_cluster(&w).await
}

async fn sends_no_token_astray_and_spares_other_clusters(w: World) -> Result<()> {
    let operator = w.start_operator().await?;
    let shop = w.namespace("shop").await?;
    let [moved, restored, forgotten] = ["moved", "restored", "forgotten"].map(|name| w.project(name));
    for (name, project) in [("moved", &moved), ("restored", &restored), ("forgotten", &forgotten)] {
        w.credential(&shop, name, project, json!({})).await?.ready().await?;
    }
    w.credential(&shop, "bereft", &w.project("bereft"), json!({})).await?.ready().await?;
    let orphaned = w.project("orphaned");
    let runner = runner_credential(&w, &shop, "ci", &orphaned).await?;
    runner.ready().await?;
    operator.stop().await?;

    runner.patch(json!({"metadata": {"finalizers": null}})).await?;
    runner.delete().await?;
    w.object("Secret", &shop, "bereft-api").delete().await?;
    // One credential now names another GitLab, and its Secret holds the token for that one.
    let for_elsewhere = w.gitlab().api_token(&moved.path, gitlab::Role::Owner, &["api"]);
    let elsewhere =
        json!({"spec": {"source": {"gitlab": {"url": format!("https://{}", w.free_address()?)}}}});
    w.object("RegistryCredential", &shop, "moved").patch(elsewhere).await?;
    w.secret_with(&shop, "moved-api", json!({"token": for_elsewhere})).await?;
    // One state came from another cluster's backup, and one is lost.
    let cluster_id = w.object("Namespace", "", "kube-system").get().await?["metadata"]["uid"].clone();
    for state in w.list("Secret", OPERATOR_NAMESPACE, "regcred.dev/state=true").await? {
        let secret = w.object("Secret", OPERATOR_NAMESPACE, text(&state["metadata"]["name"]));
        let owner = text(&state["metadata"]["annotations"]["regcred.dev/owner"]);
        if owner.ends_with("/restored") {
            let json = w.secret_value(OPERATOR_NAMESPACE, secret.name(), "state").await?;
            secret
                .patch(json!({"stringData": {"state": json.replace(text(&cluster_id), "original")}}))
                .await?;
        } else if owner.ends_with("/forgotten") {
            secret.delete().await?;
        }
    }

    let said = [
        "cluster original",
        "--cluster-id",
        "no longer holds the API token",
        "shop/bereft may be left",
        "but not at the providers",
    ];
    expect(calling_gitlab(&w, "uninstall --yes"), 1, &said).await?;
    ensure!(w.gitlab().requests("").iter().all(|request| request.api_token.as_ref() != Some(&for_elsewhere)));
    let live = [&moved, &restored, &forgotten].map(|project| w.gitlab().live_tokens(&project.path).len());
    ensure!(live == [1, 1, 0], "live tokens: {live:?}");
    ensure!(w.gitlab().runners(&orphaned.path).is_empty());
    ensure!(w.list("RegistryCredential", &shop, "").await?.is_empty() && state_secrets(&w).await? == 0);
    ensure!(w.list("Secret", &shop, "regcred.dev/managed").await?.is_empty());
    takes_a_cluster_id_and_can_give_up_on_gitlab(&w).await
}

async fn takes_a_cluster_id_and_can_give_up_on_gitlab(w: &World) -> Result<()> {
    let operator = w.operator().args(["--cluster-id", "clone"]).start().await?;
    let (reached, cut_off) = (Installation::new(w, "reached").await?, Installation::new(w, "cut").await?);
    operator.stop().await?;
    let path = &cut_off.project.path;
    let outage = w.gitlab().break_api(path, gitlab::Fault::Maintenance);
    expect(calling_gitlab(w, "uninstall --yes --cluster-id clone"), 1, &["--skip-gitlab"]).await?;
    reached.is_gone_from_gitlab(w)?;
    drop(outage);

    let calls = w.gitlab().requests(path).len();
    let skipping = calling_gitlab(w, "uninstall --yes --cluster-id clone --skip-gitlab");
    expect(skipping, 0, &["it leaves:", "1 deploy token", "1 runner:"]).await?;
    cut_off.is_gone_from_the_cluster(w).await?;
    ensure!(w.gitlab().requests(path).len() == calls && state_secrets(w).await? == 0);
    ensure!(w.gitlab().live_tokens(path).len() == 1 && w.gitlab().runners(path).len() == 1);
    Ok(())
}

/// Its Lease still looks held, so the command first waits for it, for most of a minute.
async fn takes_over_from_an_operator_that_has_just_died(w: World) -> Result<()> {
    let operator = w.start_operator().await?;
    let (removed, retained) =
        (Installation::new(&w, "removed").await?, Installation::new(&w, "retained").await?);
    operator.kill().await;
    for resource in &retained.resources {
        resource.patch(json!({"spec": {"deletionPolicy": "Retain"}})).await?;
    }
    expect(calling_gitlab(&w, "uninstall --yes"), 0, &["taking over"]).await?;
    removed.is_gone_from_the_cluster(&w).await?;
    removed.is_gone_from_gitlab(&w)?;
    retained.still_works(&w).await
}

/// Helm takes the operator's rights away first, so its pod cannot release the Lease.
async fn waits_for_no_pod_whose_deployment_is_gone(w: World) -> Result<()> {
    let operator = w.start_operator().await?;
    let installation = Installation::new(&w, "removed").await?;
    operator.kill().await;
    let held = json!({"holderIdentity": "regcred-5d4f8-x7k2p_1", "leaseDurationSeconds": 3600});
    w.object("Lease", OPERATOR_NAMESPACE, "regcred").patch(json!({"spec": held})).await?;
    let output = expect(calling_gitlab(&w, "uninstall --yes"), 0, &["Done."]).await?;
    let said = output.stdout + &output.stderr;
    ensure!(!said.contains("taking over") && !said.contains("is running"), "{said}");
    installation.is_gone_from_gitlab(&w)
}

/// Whoever can write an object can set the times in its `managedFields`, also to one that k8s-openapi cannot parse.
async fn no_command_stumbles_on_an_unreadable_time(w: World) -> Result<()> {
    const TIME: &str = "9999-12-31T23:59:59Z";
    let operator = w.start_operator().await?;
    let (shop, project) = (w.namespace("shop").await?, w.project("app"));
    let resource = w.credential(&shop, "app", &project, json!({})).await?;
    resource.ready().await?;
    operator.stop().await?;
    let pod = w.run_pod(&shop, "web", &w.push_image(&project).await?, None, json!({})).await?;

    let kubectl = |line: &str| w.command(Program::Kubectl).args(["-n", &shop]).args(line.split(' '));
    let manager = json!({
        "manager": "team", "operation": "Update", "time": TIME, "fieldsType": "FieldsV1",
        "fieldsV1": {"f:metadata": {"f:labels": {"f:team": {}}}},
    });
    for (object, version) in [
        ("registrycredential/app", "regcred.dev/v1"),
        ("secret/app", "v1"),
        ("serviceaccount/default", "v1"),
        ("pod/web", "v1"),
    ] {
        let managers = [merged(manager.clone(), json!({"apiVersion": version}))];
        let patch = json!({"metadata": {"managedFields": managers}});
        kubectl(&format!("patch {object} --type merge -p {patch}")).run().await?;
        let stored = kubectl(&format!("get {object} --show-managed-fields -o json")).run().await?;
        ensure!(stored.contains(TIME), "{object} did not keep the time");
    }

    // Each command has to show that it read the object, and did not just pass over it.
    expect(regcred(&w, "status -A"), 1, &["the operator is not running", &project.prefix]).await?;
    expect(calling_gitlab(&w, "audit -A"), 0, &["deploy token (regcred)", "pod/web"]).await?;
    for line in [format!("doctor web -n {shop}"), "doctor -A".to_owned()] {
        let output = calling_gitlab(&w, &line).args(["-o", "json"]).output().await?;
        let report: Value = serde_json::from_str(&output.stdout).context(output.stderr)?;
        ensure!(report["checked"]["pods"] == 1 && report["unchecked"] == json!([]), "{report:#}");
    }
    expect(calling_gitlab(&w, "uninstall --yes"), 0, &["1 pull Secret", "1 reference", "Done."]).await?;
    ensure!(!resource.exists().await? && !w.object("Secret", &shop, "app").exists().await?);
    ensure!(w.gitlab().live_tokens(&project.path).is_empty(), "a token is left");
    ensure!(!kubectl("get serviceaccount/default -o json").run().await?.contains("imagePullSecrets"));

    // The testbed cannot parse such objects either.
    kubectl("delete pod/web serviceaccount/default").run().await?;
    pod.gone().await
}
