//! `install.yaml` on the oldest Kubernetes, and the rights that it grants.

use std::collections::BTreeSet;

use testbed::{
    prelude::*,
    vendors::{Aws, ISSUER, Quay},
};

use super::{files, helm};

const INSTALL: &str = "config/install.yaml";

/// A resource, with its subresource if any, and a verb.
type Right = (String, String);

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::own(one_apply_grants_exactly_what_is_used)
            .without_crds()
            .on_oldest_kubernetes()
            .needs([Program::Kubectl]),
        Scenario::alone(the_page_explains_each_right),
        Scenario::own(a_role_narrows_the_right_to_one_identity)
            .without_crds()
            .full_only()
            .needs([Program::Kubectl]),
    ]
}

fn granted() -> Result<BTreeSet<Right>> {
    let objects = files::documents(&files::read(INSTALL)?)?;
    let mut rights = BTreeSet::new();
    for kind in ["ClusterRole", "Role"] {
        for rule in items(&files::find(&objects, kind, "regcred")?["rules"]) {
            for resource in items(&rule["resources"]) {
                rights.extend(
                    items(&rule["verbs"]).iter().map(|verb| (text(resource).into(), text(verb).into())),
                );
            }
        }
    }
    Ok(rights)
}

async fn the_page_explains_each_right(_: Site) -> Result<()> {
    let page = files::read("docs/reference/rights.md")?;
    let mut explained = BTreeSet::new();
    for row in files::table_rows(page.split("## For users").next().unwrap_or_default()) {
        for resource in row[0].split(", ") {
            explained.extend(row[1].split(", ").map(|verb| (resource.to_owned(), verb.to_owned())));
        }
    }
    let granted = granted()?;
    ensure!(
        granted == explained,
        "granted or explained, not both: {:?}",
        granted.symmetric_difference(&explained)
    );
    Ok(())
}

async fn one_apply_grants_exactly_what_is_used(w: World) -> Result<()> {
    install(&w).await?;
    users_have_their_roles(&w).await?;

    // There are no nodes, so a process outside plays the pod: its identity, and no URL to register.
    let identity = json!({"token": w.token_for(OPERATOR_NAMESPACE, "regcred").await?});
    let operator = w.operator().user(identity).env_remove("REGCRED_WEBHOOK_URL");
    let operator = operator.env("REGCRED_ALLOWED_HOSTS", w.host()).spawn()?;
    // Some reads follow only a lost race.
    let _races = ["serviceaccounts", "registrycredentials", "runnercredentials"].map(|resource| {
        let is_patch = move |request: &Request| request.resource == resource && request.verb == "patch";
        operator.proxy().inject_once(is_patch, Fault::Refuse(409))
    });
    let outcome = use_every_feature(&w, &operator).await;

    let requests = operator.proxy().requests();
    let refused: Vec<_> = requests.iter().filter(|request| request.status == 403).collect();
    ensure!(refused.is_empty(), "the rights are not enough for {refused:#?}");
    outcome?;
    let used = requests.into_iter().map(|Request { resource, subresource, verb, .. }| {
        (format!("{resource}/{subresource}").trim_end_matches('/').to_owned(), verb)
    });
    let (granted, used) = (granted()?, used.collect());
    ensure!(
        granted.is_subset(&used),
        "granted but never used: {:?}",
        granted.difference(&used).collect::<Vec<_>>()
    );
    Ok(())
}

/// What `identity.enabled: false` leaves, and the commands that the docs give for it.
async fn a_role_narrows_the_right_to_one_identity(w: World) -> Result<()> {
    install(&w).await?;
    let role = w.object("ClusterRole", "", "regcred");
    let mut rules = items(&role.get().await?["rules"]).to_vec();
    rules.retain(|rule| rule["resources"] != json!(["serviceaccounts/token"]));
    role.patch(json!({"rules": rules})).await?;
    let identity = json!({"token": w.token_for(OPERATOR_NAMESPACE, "regcred").await?});
    let _operator = w.operator().user(identity).env_remove("REGCRED_WEBHOOK_URL").start().await?;

    let (shop, quay) = (w.namespace("shop").await?, Quay::start(&w, secs(3600)).await?);
    let refused = async |account: &str| {
        quay.federate("example+puller", ISSUER, &w.identity(&shop, account, json!({})).await?);
        let source = json!({"url": quay.url(), "robot": "example+puller", "serviceAccountName": account});
        let resource = json!({
            "apiVersion": "regcred.dev/v1", "kind": "RegistryCredential",
            "metadata": {"namespace": shop, "name": account}, "spec": {"source": {"quay": source}},
        });
        let resource = w.apply(resource).await?;
        resource.wait_for("Issued", "False", "IdentityNotAllowed").await?;
        anyhow::Ok(resource)
    };
    let puller = refused("puller").await?;
    let page = files::read("docs/reference/rights.md")?.replace("-n shop", &format!("-n {shop}"));
    for command in page.lines().filter(|line| line.starts_with("kubectl create role")) {
        w.command(Program::Kubectl).args(command.split(' ').skip(1)).run().await?;
    }
    puller.ready().await?;
    refused("other").await?;
    ensure!(quay.presented().len() == 1, "Quay was shown {} tokens", quay.presented().len());
    Ok(())
}

async fn install(w: &World) -> Result<()> {
    let (config, image) = (w.state_dir("config")?, "registry.example.com/platform/regcred");
    std::fs::copy(files::path(INSTALL), config.join("install.yaml"))?;
    let kustomization = files::read("config/kustomization.yaml")?;
    std::fs::write(
        config.join("kustomization.yaml"),
        kustomization.replace("newName: regcred", &format!("newName: {image}")),
    )?;
    let built = w.command(Program::Kubectl).arg("kustomize").arg(config).run().await?;
    let apply = w.command(Program::Kubectl).args(["apply", "--server-side"]);
    let apply = apply.flag("filename", files::path("config/prerequisites.yaml")).flag("filename", "-");
    let applied = apply.stdin(built).output().await?;
    ensure!(applied.code == 0 && applied.stderr.is_empty(), "kubectl says: {}", applied.stderr);

    eventually("Pod Security admits both replicas", async || {
        let pods = helm::operator_pods(w).await?;
        let images: Vec<_> = pods.iter().map(|pod| text(&pod["spec"]["containers"][0]["image"])).collect();
        ensure!(
            images == [&format!("{image}:{}", env!("CARGO_PKG_VERSION")); 2],
            "there are pods for {images:?}"
        );
        Ok(())
    })
    .await
}

async fn users_have_their_roles(w: &World) -> Result<()> {
    for (role, may_write) in [("view", false), ("edit", true), ("admin", true)] {
        let binding =
            w.command(Program::Kubectl).args(["create", "rolebinding", role, "--namespace=default"]);
        binding.flag("clusterrole", role).flag("user", role).run().await?;
        for resource in ["registrycredentials", "runnercredentials"] {
            let may = async |verb: &str, subresource: &str| {
                let attributes = json!({
                    "namespace": "default", "group": "regcred.dev", "resource": resource,
                    "subresource": subresource, "verb": verb,
                });
                let review = json!({"spec": {"user": role, "resourceAttributes": attributes}});
                let answer = w.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review).await?;
                anyhow::Ok(answer["status"]["allowed"] == true)
            };
            eventually(&format!("{role} has its rights on {resource}"), async || {
                let rights =
                    [may("list", "").await?, may("create", "").await?, may("patch", "status").await?];
                ensure!(rights == [true, may_write, false], "list, create and write status: {rights:?}");
                Ok(())
            })
            .await?;
        }
    }
    Ok(())
}

async fn use_every_feature(w: &World, operator: &Operator) -> Result<()> {
    operator.ready().await?;
    let (shop, project) = (w.namespace("shop").await?, w.project("app"));
    let image = w.push_image(&project).await?;
    let stuck = stuck_pod_of_a_job(w, &shop, &image).await?;

    let metadata = |name: &str| json!({"name": name, "namespace": shop});
    let ca = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata("ca"), "data": {"ca.crt": w.ca_pem()}});
    w.apply(ca).await?;
    let spec = json!({"caBundleRef": {"name": "ca"}});
    let credential = w.credential(&shop, "gitlab", &project, spec).await?;
    let gitlab = json!({"url": w.gitlab().url(), "project": project.path, "apiTokenSecretRef": {"name": "gitlab-api"}});
    let runner = json!({
        "apiVersion": "regcred.dev/v1", "kind": "RunnerCredential", "metadata": metadata("runner"),
        "spec": {"gitlab": gitlab},
    });
    let runner = w.apply(runner).await?;
    w.secret_with(OPERATOR_NAMESPACE, "gitlab-api", json!({"token": project.api_token})).await?;
    let issuer = json!({
        "apiVersion": "regcred.dev/v1", "kind": "RegistryIssuer", "metadata": {"name": "company"},
        "spec": {"gitlab": {"url": w.gitlab().url(), "apiTokenSecretRef": {"name": "gitlab-api"}}},
    });
    let blog = w.namespace("blog").await?;
    let grant =
        json!({"namespaces": {"names": [blog]}, "paths": [project.path], "deliver": {"secretName": "pull"}});
    w.apply(merged(issuer.clone(), json!({"spec": {"grants": [grant]}}))).await?;
    eventually("the grant delivers", async || w.login(&blog, "pull").await).await?;
    w.apply(issuer).await?.ready().await?;
    eventually("its resource is deleted", async || {
        ensure!(w.list("RegistryCredential", OPERATOR_NAMESPACE, "").await?.is_empty());
        Ok(())
    })
    .await?;
    credential.ready().await?;
    runner.ready().await?;
    ensure!(w.pull_secrets_of(&shop, "default").await? == ["gitlab"]);

    let first = w.login(&shop, "gitlab").await?;
    credential.annotate("regcred.dev/rotate", "now").await?;
    eventually("the next token pulls", async || {
        let next = w.login(&shop, "gitlab").await?;
        ensure!(next.password != first.password);
        w.registry().pull(&image, &next).await
    })
    .await?;
    stuck.gone().await?;
    use_an_identity(w, &shop).await?;

    for resource in [credential, runner] {
        resource.delete().await?;
        resource.gone().await?;
    }
    ensure!(w.gitlab().live_tokens(&project.path).is_empty(), "tokens are left in GitLab");

    // All of the above can be over before the first renewal is due.
    eventually("the Lease is renewed", async || {
        let is_renewal = |request: &Request| request.resource == "leases" && request.verb == "update";
        ensure!(operator.proxy().requests().iter().any(is_renewal));
        Ok(())
    })
    .await
}

/// It gets as far as a token: the operator may not call the cloud.
async fn use_an_identity(w: &World, namespace: &str) -> Result<()> {
    w.identity(namespace, "puller", json!({"eks.amazonaws.com/role-arn": Aws::ROLE})).await?;
    let resource = json!({
        "apiVersion": "regcred.dev/v1", "kind": "RegistryCredential", "metadata": {"namespace": namespace, "name": "ecr"},
        "spec": {"source": {"ecr": {"registry": Aws::REGISTRY, "serviceAccountName": "puller"}}},
    });
    w.apply(resource).await?.wait_for("Issued", "False", "HostNotAllowed").await.map(drop)
}

/// Reports for a kubelet, since there is none.
async fn stuck_pod_of_a_job(w: &World, namespace: &str, image: &str) -> Result<Object> {
    let spec = merged(testbed::pod_spec(image), json!({"restartPolicy": "Never"}));
    let metadata = json!({"name": "migrate", "namespace": namespace});
    w.apply(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"template": {"spec": spec}}}))
        .await?;
    let pod =
        eventually("the Job has a pod", async || w.list("Pod", namespace, "").await?.pop().context("none"))
            .await?;
    let pod = w.object("Pod", namespace, text(&pod["metadata"]["name"]));
    let waiting =
        json!({"reason": "ErrImagePull", "message": "failed to fetch anonymous token: 403 Forbidden"});
    let container = json!({"name": "main", "image": image, "imageID": "", "ready": false, "restartCount": 0, "state": {"waiting": waiting}});
    pod.patch_status(json!({"containerStatuses": [container]})).await?;
    Ok(pod)
}
