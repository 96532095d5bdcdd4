//! Pods that are stuck: what `PodsPulling` says of them, and which are evicted.

use std::collections::BTreeMap;

use testbed::{pod_spec, prelude::*};

use super::{other_webhook, support::*};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::own(pods_are_admitted_without_the_operator_and_cured_after).with_nodes(),
        Scenario::shared(evicts_only_pods_that_a_fresh_start_cures).with_nodes(),
        Scenario::shared(without_injection_relies_on_the_service_account).with_nodes(),
        Scenario::shared(stops_when_a_successor_lacks_the_secret_too).with_nodes(),
        Scenario::shared(a_refused_pod_has_a_revoked_token_replaced).with_nodes(),
    ]
}

fn evictions_in(namespace: &str) -> impl Fn(&Request) -> bool + Send + use<> {
    let namespace = namespace.to_owned();
    move |request| request.subresource == "eviction" && request.namespace == namespace
}

fn evicted(operator: &Operator, namespace: &str) -> usize {
    operator.proxy().count(|request| evictions_in(namespace)(request) && request.status == 201)
}

async fn restore_the_default(resource: &Object) -> Result<()> {
    resource.patch(json!({"spec": {"target": {"pods": {"replaceStuck": null}}}})).await
}

/// Waits until `status.problems` names these pods and no others, each with that phrase.
async fn problems_are(resource: &Object, expected: &[(&Object, &str)]) -> Result<()> {
    eventually("status says why each pod is stuck", async || {
        let status = resource.status().await?;
        let problems: BTreeMap<&str, String> = items(&status["problems"])
            .iter()
            .map(|problem| {
                (text(&problem["object"]), format!("{} {}", problem["reason"], problem["message"]))
            })
            .collect();
        let says = |(pod, phrase): &(&Object, &str)| {
            problems.get(&*pod.to_string()).is_some_and(|p| p.contains(phrase))
        };
        ensure!(problems.len() == expected.len() && expected.iter().all(says), "{problems:#?}");
        Ok(())
    })
    .await
}

async fn job(w: &World, shop: &Shop, name: &str, backoff_limit: u32) -> Result<Object> {
    let spec =
        merged(pod_spec(&shop.image), json!({"restartPolicy": "Never", "containers": [always(&shop.image)]}));
    w.create(json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"namespace": shop.namespace, "name": name},
        "spec": {"backoffLimit": backoff_limit, "template": {"metadata": {"labels": {"app": name}}, "spec": spec}},
    }))
    .await
}

/// A container that stays stuck even after a neighbour has pulled its image.
fn always(image: &str) -> Value {
    json!({"name": "main", "image": image, "imagePullPolicy": "Always"})
}

async fn pods_are_admitted_without_the_operator_and_cured_after(w: World) -> Result<()> {
    let (operator, shop) = (w.start_operator().await?, Shop::new(&w).await?);
    let resource = shop.serve(&w, json!({"pods": {"replaceStuck": false}})).await?;
    resource.wait_for("PodsPulling", "True", "").await?;
    shop.is_injected(&w).await?;
    operator.pause();
    ensure!(admitted(&w, &shop.namespace, pod(&shop.image, naming("own"))).await? == ["own"]);
    operator.resume();
    operator.stop().await?;
    w.run_pod(&shop.namespace, "plain", &w.push_image(&shop.project).await?, None, json!({}))
        .await?
        .running()
        .await?;
    shop.deploy(&w, "web", 1, naming("own")).await?;
    let missed = shop.stuck(&w, "web").await?;

    let operator = w.start_operator().await?;
    let condition = resource.wait_for("PodsPulling", "False", "InjectionMissed").await?;
    ensure!(
        condition.message.contains(missed.name()) && condition.message.contains("replaceStuck"),
        "{condition:?}"
    );
    ensure!(resource.condition("Ready").await?.status == "True");
    let gauge = async |name| operator.metric(name, &[("resource_name", resource.name())]).await;
    eventually("the metrics count it", async || {
        ensure!(
            [gauge("regcred_pods_failing").await?, gauge("regcred_pods_injection_missed").await?]
                == [Some(1.0); 2]
        );
        Ok(())
    })
    .await?;

    let version =
        async |object: &Object| anyhow::Ok(object.get().await?["metadata"]["resourceVersion"].take());
    let (pod_before, status_before) = (version(&missed).await?, resource.status().await?);
    eventually("the kubelet tries again", async || {
        ensure!(version(&missed).await? != pod_before);
        Ok(())
    })
    .await?;
    throughout(secs(2), "status stays as it is", async || {
        let status = resource.status().await?;
        ensure!(status == status_before, "{status_before:#} became {status:#}");
        Ok(())
    })
    .await?;
    ensure!(operator.proxy().count(evictions_in(&shop.namespace)) == 0, "it evicts with replaceStuck: false");

    restore_the_default(&resource).await?;
    ensure!(secrets_of(&shop.runs(&w, "web").await?) == ["own", "pull"]);
    resource.wait_for("PodsPulling", "True", "").await?;
    ensure!(operator.metric("regcred_evictions_total", &[("outcome", "success")]).await? == Some(1.0));
    let events = resource.events().await?;
    ensure!(
        events.iter().any(|e| e.reason == "PodReplaced" && e.message.contains(missed.name())),
        "{events:#?}"
    );
    let asks_for_all = |r: &Request| r.resource == "pods" && !r.is_write() && !r.query.contains("Pending");
    ensure!(operator.proxy().count(asks_for_all) == 0, "it looks at pods that are not pending");
    Ok(())
}

async fn evicts_only_pods_that_a_fresh_start_cures(w: World) -> Result<()> {
    let shop = Shop::new(&w).await?;
    let (here, image) = (&shop.namespace, &shop.image);
    let pulling = |image: &str| json!({"containers": [always(image)]});
    let open_registry = w.open_registry().await?;
    let public = open_registry.push("public", &Login::new("any", "one")).await?;
    let foreign = w.push_image(&w.project("foreign")).await?;

    shop.deploy(&w, "web", 1, pulling(image)).await?;
    job(&w, &shop, "patient", 6).await?;
    job(&w, &shop, "last-retry", 1).await?;
    let init =
        json!({"initContainers": [{"name": "init", "image": public, "command": ["/bin/sh", "-c", ":"]}]});
    shop.deploy(&w, "started", 1, merged(pulling(image), init)).await?;
    shop.deploy(&w, "foreign", 1, pulling(&foreign)).await?;
    let ignore = json!({"spec": {"template": {"metadata": {"labels": {"regcred.dev/ignore": "true"}}}}});
    w.apply(merged(deployment(here, "ignored", 1, pulling(image)), ignore)).await?;
    let bare = w.run_pod(here, "bare", image, None, pulling(image)).await?;
    let workflow = w.create(
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": here, "name": "run"}}),
    );
    let uid = workflow.await?.get().await?["metadata"]["uid"].take();
    let owner =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "run", "uid": uid, "controller": true});
    let metadata = json!({"metadata": {"namespace": here, "name": "step", "ownerReferences": [owner]}});
    let step = w
        .create(merged(pod(image, merged(pulling(image), json!({"restartPolicy": "Never"}))), metadata))
        .await?;
    let mut stuck = BTreeMap::new();
    for name in ["web", "patient", "last-retry", "started", "foreign", "ignored"] {
        stuck.insert(name, shop.stuck(&w, name).await?);
    }

    let resource = shop.serve(&w, json!({})).await?;
    resource.ready().await?;
    shop.deploy(&w, "typo", 1, pulling(&format!("{}:typo", shop.project.prefix))).await?;
    let typo = shop.stuck(&w, "typo").await?;
    for name in ["web", "patient"] {
        ensure!(secrets_of(&shop.runs(&w, name).await?) == ["pull"]);
    }
    let kept = [
        (&bare, "it has no controller"),
        (&step, "it has no controller"),
        (&stuck["started"], "has already run"),
        (&stuck["last-retry"], "last retry"),
        (&typo, "ImageNotFound"),
    ];
    problems_are(&resource, &kept).await?;
    let condition = resource.condition("PodsPulling").await?;
    ensure!(condition.message.starts_with("5 pods"), "{condition:?}");
    ensure!(evicted(w.shared_operator(), here) == 2);
    ensure!(stuck["foreign"].exists().await? && stuck["ignored"].exists().await?);
    Ok(())
}

async fn without_injection_relies_on_the_service_account(w: World) -> Result<()> {
    let (shop, proxy) = (Shop::new(&w).await?, w.shared_operator().proxy());
    w.create(account(&shop.namespace, "app", naming("shared"))).await?;
    let spec = json!({"serviceAccountName": "app", "containers": [always(&shop.image)]});
    shop.deploy(&w, "inherits", 1, spec.clone()).await?;
    shop.deploy(&w, "overrides", 1, merged(spec, naming("shared"))).await?;
    let (inherits, overrides) = (shop.stuck(&w, "inherits").await?, shop.stuck(&w, "overrides").await?);
    let overridden = (&overrides, "ServiceAccountSecretsOverridden");
    let resource = shop.serve(&w, json!({"pods": {"inject": false, "replaceStuck": false}})).await?;
    problems_are(&resource, &[(&inherits, "CreatedBeforeServiceAccountPatch"), overridden]).await?;

    w.excuse(Invariant::ValidToken);
    resource.patch(json!({"spec": {"suspend": true}})).await?;
    restore_the_default(&resource).await?;
    throughout(secs(3), "a suspended resource evicts nothing", async || {
        ensure!(proxy.count(evictions_in(&shop.namespace)) == 0);
        Ok(())
    })
    .await?;

    // The answer of a disruption budget. A real one never gives it for a pending pod.
    let budget = proxy.inject(evictions_in(&shop.namespace), Fault::Refuse(429));
    resource.patch(json!({"spec": {"suspend": false}})).await?;
    problems_are(&resource, &[(&inherits, "refuses its eviction"), overridden]).await?;
    drop(budget);
    ensure!(secrets_of(&shop.runs(&w, "inherits").await?) == ["shared", "pull"]);
    problems_are(&resource, &[overridden]).await?;
    ensure!(evicted(w.shared_operator(), &shop.namespace) == 1);
    ensure!(proxy.count(|r| r.verb == "delete" && r.resource == "pods") == 0, "a deletion ignores budgets");
    Ok(())
}

async fn stops_when_a_successor_lacks_the_secret_too(w: World) -> Result<()> {
    let shop = Shop::new(&w).await?;
    let patch = json!([{"op": "add", "path": "/spec/imagePullSecrets", "value": [{"name": "policy"}]}]);
    let _policy = other_webhook::patching(&w, &shop.namespace, patch).await?;
    eventually("a policy overwrites every pod's list", async || {
        ensure!(admitted(&w, &shop.namespace, pod(&shop.image, json!({}))).await? == ["policy"]);
        Ok(())
    })
    .await?;
    shop.deploy(&w, "web", 2, json!({})).await?;
    shop.pods(&w, "web", 2).await?;
    let resource = shop.serve(&w, json!({"pods": {"inject": false}})).await?;
    eventually("it gives up", async || {
        let condition = resource.condition("PodsPulling").await?;
        ensure!(condition.message.contains("came back without the Secret"), "{condition:?}");
        Ok(())
    })
    .await?;
    let so_far = evicted(w.shared_operator(), &shop.namespace);
    throughout(secs(7), "no more pods are evicted", async || {
        ensure!(evicted(w.shared_operator(), &shop.namespace) == so_far);
        Ok(())
    })
    .await
}

async fn a_refused_pod_has_a_revoked_token_replaced(w: World) -> Result<()> {
    let shop = Shop::new(&w).await?;
    let resource = shop.serve(&w, json!({})).await?;
    resource.ready().await?;
    for token in w.gitlab().live_tokens(&shop.project.path) {
        w.gitlab().revoke_deploy_token(token.id);
    }
    let pod = w.run_pod(&shop.namespace, "web", &shop.image, None, json!({})).await?;
    pod.running().await?;
    // Its status shows the failure only until the next attempt, but the Event stays.
    eventually("the registry refused it first", async || {
        let events = pod.events().await?;
        ensure!(events.iter().any(|event| event.message.contains("401 Unauthorized")), "{events:#?}");
        Ok(())
    })
    .await?;
    ensure!(w.gitlab().minted(&shop.project.path).len() == 2);
    resource.wait_for("PodsPulling", "True", "").await.map(drop)
}
