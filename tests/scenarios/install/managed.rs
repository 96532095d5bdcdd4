//! What managed clusters do to an installation, reproduced on a plain API server.

use testbed::{pod_spec, prelude::*};

use super::{files, helm};

pub fn scenarios() -> Vec<Scenario> {
    let programs = [Program::Helm, Program::Kubectl];
    vec![Scenario::own(installs_and_runs_under_a_platforms_rules).without_crds().needs(programs)]
}

async fn installs_and_runs_under_a_platforms_rules(w: World) -> Result<()> {
    w.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": OPERATOR_NAMESPACE}}))
        .await?;
    critical_pods_start_only_with_the_quota(&w).await?;
    upgrades_live_with_a_rewritten_selector(&w).await?;

    // There are no nodes, so a process outside plays the pod.
    let identity = json!({"token": w.token_for(OPERATOR_NAMESPACE, "regcred").await?});
    let operator = w.operator().user(identity).start().await?;
    w.webhook_works().await?;
    ensure!(is_rewritten(&w).await?, "an operator with --webhook-url took the selector back");
    only_the_lease_has_the_leader_election_level(&w, &operator).await?;
    protected_namespaces_are_left_alone(&w, operator).await?;
    // Emptying the cluster for the next scenario would leave the FlowSchema.
    helm::uninstall(&w).await
}

async fn upgrade(w: &World, values: Value) -> Result<()> {
    let base = json!({
        "image": {"repository": "regcred"},
        "priorityClassName": "system-cluster-critical",
        "flowSchema": {"enabled": true},
        "hostNetwork": true,
        "httpPort": 10270,
        "webhook": {"port": 10271},
    });
    let (chart, values) = (files::path("config/chart"), merged(base, values));
    helm::release(w.command(Program::Helm), "upgrade", &chart, &values).arg("--install").run().await.map(drop)
}

/// Every test cluster has GKE's `limitedResources`.
async fn critical_pods_start_only_with_the_quota(w: &World) -> Result<()> {
    upgrade(w, json!({"priorityClassQuota": false})).await?;
    eventually("the pods are refused", async || {
        let status = w.object("Deployment", OPERATOR_NAMESPACE, "regcred").status().await?;
        ensure!(status.to_string().contains("insufficient quota to match these scopes"), "{status}");
        Ok(())
    })
    .await?;
    ensure!(helm::operator_pods(w).await?.is_empty());

    // A new ReplicaSet does not have to wait out the old one's back-off.
    upgrade(w, json!({"podLabels": {"attempt": "second"}})).await?;
    let spec = eventually("a pod is admitted", async || {
        let pods = w.list("Pod", OPERATOR_NAMESPACE, "attempt=second").await?;
        Ok(pods.first().context("there is none")?["spec"].clone())
    })
    .await?;
    let on_the_node: Vec<_> =
        items(&spec["containers"][0]["ports"]).iter().map(|it| &it["hostPort"]).collect();
    ensure!(on_the_node == [10270, 10271] && spec["dnsPolicy"] == "ClusterFirstWithHostNet", "{spec}");
    let args = &spec["containers"][0]["args"];
    ensure!(args[1] == "--http-addr=[::]:10270" && args[2] == "--webhook-addr=[::]:10271", "{args}");
    Ok(())
}

fn registration(w: &World) -> Object {
    w.object("MutatingWebhookConfiguration", "", "regcred")
}

fn added_by_aks() -> Value {
    json!({"key": "kubernetes.azure.com/managedby", "operator": "NotIn", "values": ["aks"]})
}

async fn is_rewritten(w: &World) -> Result<bool> {
    let selector = &registration(w).get().await?["webhooks"][0]["namespaceSelector"];
    Ok(items(&selector["matchExpressions"]).contains(&added_by_aks()))
}

/// The rewriting goes ahead despite the annotation that turns AKS's off, as Autopilot's does.
async fn upgrades_live_with_a_rewritten_selector(w: &World) -> Result<()> {
    let shipped = files::documents(&files::read("config/install.yaml")?)?;
    let shipped = files::find(&shipped, "MutatingWebhookConfiguration", "regcred")?;
    ensure!(shipped["metadata"]["annotations"]["admissions.enforcer/disabled"] == "true");
    let kubectl = |line: &str| w.command(Program::Kubectl).args(line.split(' '));
    let path = "/webhooks/0/namespaceSelector/matchExpressions/-";
    let patch = json!([{"op": "add", "path": path, "value": added_by_aks()}]).to_string();
    let enforcer = kubectl("patch mutatingwebhookconfiguration regcred --type=json");
    enforcer.flag("field-manager", "admissionsenforcer").flag("patch", patch).run().await?;

    let apply = kubectl("apply --server-side --dry-run=server -f -").stdin(shipped.to_string());
    let refusal = apply.output().await?.stderr;
    ensure!(refusal.contains(r#"conflict with "admissionsenforcer""#), "kubectl says {refusal:?}");
    upgrade(w, json!({"webhook": {"timeoutSeconds": 5}})).await?;
    let live = registration(w).get().await?;
    ensure!(is_rewritten(w).await? && live["webhooks"][0]["timeoutSeconds"] == 5, "{live}");

    let examples = files::documents(&files::read("config/gitops/argocd.yaml")?)?;
    let ignored = &files::find(&examples, "Application", "regcred")?["spec"]["ignoreDifferences"][0];
    for (field, declared) in shipped["webhooks"][0].as_object().context("no webhook is shipped")? {
        let is_ignored = items(&ignored["jsonPointers"]).contains(&json!(format!("/webhooks/0/{field}")));
        let is_in_sync = live["webhooks"][0][field] == *declared || field == "timeoutSeconds";
        ensure!(is_in_sync || is_ignored, "Argo CD would find {field} out of sync");
    }
    Ok(())
}

async fn only_the_lease_has_the_leader_election_level(w: &World, operator: &Operator) -> Result<()> {
    let series = r#"apiserver_flowcontrol_dispatched_requests_total{flow_schema="regcred-leader-election",priority_level="leader-election"} "#;
    let is_lease = |request: &Request| request.resource == "leases";
    eventually("the Lease is renewed", async || {
        ensure!(operator.proxy().count(|it| is_lease(it) && it.verb == "update" && it.status == 200) > 0);
        Ok(())
    })
    .await?;
    let answered = operator.proxy().count(|request| is_lease(request) && request.status > 0);
    let metrics = w.client().request_text(http::Request::get("/metrics").body(Vec::new())?).await?;
    let dispatched = metrics.lines().find_map(|line| line.strip_prefix(series));
    let dispatched: usize = dispatched.context("no request had the FlowSchema")?.parse()?;
    let sent = operator.proxy().count(is_lease);
    ensure!((answered..=sent).contains(&dispatched), "{dispatched} had it, of {sent} for the Lease");
    Ok(())
}

async fn protected_namespaces_are_left_alone(w: &World, unprotecting: Operator) -> Result<()> {
    let (project, shop) = (w.project("app"), w.namespace("shop").await?);
    let [locked, open, named] = ["locked", "open", "named"].map(|name| w.name(&format!("gke-{name}")));
    let refused = locked.clone();
    let is_refused = move |request: &Request| request.is_write() && request.namespace == refused;
    let _refusal = unprotecting.proxy().inject(is_refused, Fault::Refuse(403));
    for name in ["locked", "open", "named"] {
        w.namespace(&format!("gke-{name}")).await?;
    }
    let spec = json!({"target": {"namespaces": {"names": [w.name("*"), named]}}});
    let resource = w.credential(OPERATOR_NAMESPACE, "pull", &project, spec).await?;
    let message = resource.wait_for("Ready", "False", "WriteFailed").await?.message;
    ensure!(message.contains(&locked) && message.contains("protectedNamespaces"), "{message}");
    eventually("the open one is served", async || w.login(&open, "pull").await).await?;
    unprotecting.stop().await?;

    // The flag takes a working copy out of the open namespace, and the observer sees no flags.
    w.excuse(Invariant::KeepsWorking);
    let operator = w.operator().arg(format!("--protected-namespaces=openshift, {},", w.name("gke-*")));
    let operator = operator.start().await?;
    resource.ready().await?;
    w.object("Secret", &open, "pull").gone().await?;
    w.webhook_works().await?;
    let image = w.push_image(&project).await?;
    let spec = merged(pod_spec(&image), naming("own"));
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}, "spec": spec});
    for (namespace, is_served) in [(&shop, true), (&named, true), (&locked, false), (&open, false)] {
        let admitted = w.post(&format!("/api/v1/namespaces/{namespace}/pods?dryRun=All"), &pod).await?;
        let is_injected = items(&admitted["spec"]["imagePullSecrets"]).contains(&json!({"name": "pull"}));
        let has_copy = w.object("Secret", namespace, "pull").exists().await?;
        ensure!([is_injected, has_copy] == [is_served; 2], "{namespace}: {is_injected} {has_copy}");
    }
    ensure!(operator.proxy().count(|request| request.is_write() && request.namespace == locked) == 0);

    let spec = merged(pod_spec(&image), naming("pull"));
    let template = json!({"spec": merged(spec, json!({"restartPolicy": "Never"}))});
    let spec = json!({"schedule": "0 0 1 1 *", "jobTemplate": {"spec": {"template": template}}});
    let metadata = json!({"namespace": locked, "name": "report"});
    w.apply(json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": metadata, "spec": spec})).await?;
    let doctor = w.regcred().args(["doctor", "--workloads", "-n", &locked]).flag("ca-file", w.ca_file());
    let report = doctor.output().await?.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    ensure!(report.contains("Only its exact name reaches a protected namespace"), "{report}");

    operator.stop().await?;
    w.regcred().args(["uninstall", "--yes"]).flag("ca-file", w.ca_file()).run().await?;
    ensure!(!w.object("Secret", &named, "pull").exists().await?, "uninstall left the copy in {named}");
    Ok(())
}

fn naming(secret: &str) -> Value {
    json!({"imagePullSecrets": [{"name": secret}]})
}
