//! The chart's admission policies, as the API server applies them to the operator's own token.

use testbed::prelude::*;
use testbed::vendors::{Aws, Azure, Google};

use super::{files, helm};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::alone(are_rendered_where_the_cluster_has_them).needs([Program::Helm]),
        Scenario::own(refuse_only_what_the_operator_never_needs)
            .on_newest_kubernetes()
            .without_crds()
            .needs([Program::Helm, Program::Kubectl]),
    ]
}

async fn are_rendered_where_the_cluster_has_them(site: Site) -> Result<()> {
    for (kubernetes, values, wanted) in [
        ("1.29.9-gke.1", json!({}), 0),
        ("1.30.0-eks-1", json!({}), 3),
        // `helm upgrade --reuse-values` leaves out a value that the installed chart did not have.
        ("1.34.0", json!({"admissionPolicies": null}), 3),
        ("1.34.0", json!({"admissionPolicies": {"enabled": false}}), 0),
        ("1.34.0", json!({"priorityClassName": "platform"}), 2),
    ] {
        let template = helm::template(&site, &values).flag("set", "image.repository=regcred");
        let objects = files::documents(&template.flag("kube-version", kubernetes).run().await?)?;
        let found = ["ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"]
            .map(|kind| objects.iter().filter(|object| object["kind"] == kind).count());
        ensure!(found == [wanted; 2], "{found:?} policies and bindings on {kubernetes} with {values}");
    }
    Ok(())
}

async fn refuse_only_what_the_operator_never_needs(w: World) -> Result<()> {
    helm::restricted_namespace(&w).await?;
    let values = json!({"image": {"repository": "regcred"}});
    helm::release(w.command(Program::Helm), "install", &files::path("config/chart"), &values).run().await?;
    let shop = w.namespace("shop").await?;
    w.identity(&shop, "puller", json!({})).await?;

    only_the_operator_is_refused(&w, &shop).await?;
    the_priority_class_is_the_operators_alone(&w, &shop).await?;
    every_source_gets_its_token(&w, &shop).await
}

async fn is_refused(what: &str, words: &str, command: impl Fn() -> Cmd) -> Result<()> {
    // The API server takes a moment to load a new policy.
    eventually(&format!("{what} is refused"), async || {
        let Output { code, stderr, .. } = command().output().await?;
        ensure!(code != 0 && stderr.contains(words), "kubectl exits {code}: {stderr}");
        Ok(())
    })
    .await
}

async fn only_the_operator_is_refused(w: &World, shop: &str) -> Result<()> {
    let operator = w.kubeconfig_for(OPERATOR_NAMESPACE, "regcred").await?;
    let create = || w.command(Program::Kubectl).arg("create").flag("namespace", shop);

    for audiences in [&[][..], &[testbed::vendors::ISSUER], &["vault"], &[Aws::AUDIENCE, "vault"]] {
        let flags = || audiences.iter().map(|audience| format!("--audience={audience}"));
        let token = || create().args(["token", "puller"]).args(flags());
        let what = format!("a token for {audiences:?}");
        is_refused(&what, "audience of a registry", || token().flag("kubeconfig", &operator)).await?;
        token().run().await.with_context(|| format!("{what}, for an administrator"))?;
    }
    for type_ in ["kubernetes.io/service-account-token", "bootstrap.kubernetes.io/token"] {
        let metadata =
            json!({"name": "token", "annotations": {"kubernetes.io/service-account.name": "puller"}});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": type_});
        let write = || create().args(["--dry-run=server", "--filename=-"]).stdin(secret.to_string());
        is_refused(type_, "logs in to the cluster", || write().flag("kubeconfig", &operator)).await?;
        write().run().await.with_context(|| format!("{type_}, for an administrator"))?;
    }
    Ok(())
}

/// Every test cluster has GKE's rule on critical pods, and the chart has added no quota.
async fn the_priority_class_is_the_operators_alone(w: &World, shop: &str) -> Result<()> {
    let pod = |spec: Value| {
        let spec = merged(testbed::pod_spec("example.test/app"), spec);
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": spec});
        let create = w.command(Program::Kubectl).args(["create", "--dry-run=server", "--filename=-"]);
        create.flag("namespace", shop).stdin(pod.to_string())
    };
    let important = || pod(json!({"priorityClassName": "regcred"}));
    is_refused("a team's pod of that class", "only for pods in regcred-system", important).await?;
    pod(json!({})).run().await?;

    // The pods so far may have come before the policy.
    w.object("Deployment", OPERATOR_NAMESPACE, "regcred").patch(json!({"spec": {"replicas": 3}})).await?;
    eventually("the operator's pods are admitted with it", async || {
        let pods = helm::operator_pods(w).await?;
        let priorities: Vec<_> = pods.iter().map(|pod| &pod["spec"]["priority"]).collect();
        ensure!(priorities == [1_000_000_000; 3], "they have {priorities:?}");
        Ok(())
    })
    .await
}

/// Each gets as far as its token: the operator may call no host but the testbed's.
async fn every_source_gets_its_token(w: &World, shop: &str) -> Result<()> {
    let identity = json!({"token": w.token_for(OPERATOR_NAMESPACE, "regcred").await?});
    let operator = w.operator().user(identity).env_remove("REGCRED_WEBHOOK_URL");
    let operator = operator.env("REGCRED_ALLOWED_HOSTS", w.host()).start().await?;
    w.credential(shop, "gitlab", &w.project("app"), json!({})).await?.ready().await?;

    let gke = json!({"project": "my-project", "location": "europe-west1", "cluster": "prod"});
    for (name, kind, source) in [
        ("aws", "ecr", json!({"registry": Aws::REGISTRY, "roleArn": Aws::ROLE})),
        (
            "azure",
            "acr",
            json!({"registry": Azure::REGISTRY, "tenantId": Azure::TENANT, "clientId": Azure::CLIENT}),
        ),
        (
            "pool",
            "google",
            json!({"registry": Google::REGISTRY, "workloadIdentityProvider": Google::PROVIDER}),
        ),
        ("gke", "google", json!({"registry": Google::REGISTRY, "gke": gke})),
        ("host", "quay", json!({"url": "https://quay.example.test", "robot": "example+puller"})),
    ] {
        w.identity(shop, name, json!({})).await?;
        let spec = json!({"source": {kind: merged(source, json!({"serviceAccountName": name}))}});
        let resource = w.apply(crate::credential::app::manifest(shop, name, spec)).await?;
        resource.wait_for("Issued", "False", "HostNotAllowed").await?;
        let is_granted = |it: &Request| it.subresource == "token" && it.name == name && it.succeeded();
        ensure!(operator.proxy().count(is_granted) > 0, "{name} got no token");
    }
    Ok(())
}
