//! Which new pods get the Secret, and that none is ever turned away.

use testbed::{pod_spec, prelude::*};

use super::{other_webhook, support::*};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(fifty_namespaces_made_back_to_back_all_pull).with_nodes(),
        Scenario::shared(adds_the_secret_once_and_takes_none_away),
        Scenario::shared(keeps_out_where_it_is_not_wanted),
        Scenario::shared(skips_a_secret_that_is_not_ours_until_it_is_adopted),
        Scenario::shared(skips_a_source_secret_since_it_is_never_adopted),
        Scenario::shared(serves_a_sidecar_that_a_later_webhook_adds),
        Scenario::shared(answers_odd_reviews),
        Scenario::shared(patches_a_service_account_that_comes_late_or_again),
        Scenario::own(reads_live_only_what_it_has_not_seen),
    ]
}

const ELSEWHERE: &str = "registry.invalid/public/app:1";

async fn fifty_namespaces_made_back_to_back_all_pull(w: World) -> Result<()> {
    let shop = Shop::new(&w).await?;
    shop.serve(&w, json!({"namespaces": {"names": [w.name("*")]}})).await?.ready().await?;
    shop.is_injected(&w).await?;

    let rounds: Vec<String> = (0..50).map(|round| w.name(&format!("round-{round}"))).collect();
    for (round, name) in rounds.iter().enumerate() {
        // No pod may ride on an image that another has pulled.
        let container = json!({"name": "main", "image": shop.image, "imagePullPolicy": "Always"});
        let spec = json!({"serviceAccountName": "app", "containers": [container]});
        let (inherited, own, expected) = match round % 3 {
            0 => (json!({}), json!({}), vec!["pull"]),
            1 => (naming("inherited"), json!({}), vec!["inherited", "pull"]),
            _ => (json!({}), naming("own"), vec!["own", "pull"]),
        };
        w.create(namespace(name)).await?;
        w.create(account(name, "app", inherited)).await?;
        let unscheduled = merged(merged(spec.clone(), own), json!({"schedulerName": "none"}));
        let pod = w.run_pod(name, "first", &shop.image, None, unscheduled).await?;
        w.create(deployment(name, "app", 1, merged(pod_spec(&shop.image), spec))).await?;
        let secrets = secrets_of(&pod.get().await?);
        ensure!(secrets == expected, "round {round}: {secrets:?}");
    }
    for name in &rounds {
        within(secs(240), &format!("the Deployment in {name} runs"), async || {
            let pods = w.list("Pod", name, "app=app").await?;
            ensure!(pods.len() == 1 && has_run(&pods[0]), "{:#}", json!(pods));
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn adds_the_secret_once_and_takes_none_away(w: World) -> Result<()> {
    let shop = Shop::new(&w).await?;
    let (here, image) = (&shop.namespace, &shop.image);
    w.create(account(here, "listing", naming("inherited"))).await?;
    shop.serve(&w, json!({"serviceAccounts": {"patch": false}})).await?.ready().await?;
    let (second, target) =
        (w.project("second"), json!({"secret": {"name": "second"}, "serviceAccounts": {"patch": false}}));
    w.credential(here, &w.name("second"), &second, json!({"target": target})).await?.ready().await?;

    let init = |image: &str| json!({"initContainers": [{"name": "init", "image": image}]});
    let both = pod(image, init(&format!("{}:1", second.prefix)));
    eventually("each image brings its Secret", async || {
        let secrets = admitted(&w, here, both.clone()).await?;
        ensure!(secrets == ["pull", "second"], "{secrets:?}");
        Ok(())
    })
    .await?;
    for (pod, expected) in [
        (pod(image, json!({})), &["pull"][..]),
        (pod(image, naming("own")), &["own", "pull"]),
        (pod(image, naming("pull")), &["pull"]),
        (pod(image, json!({"serviceAccountName": "listing"})), &["inherited", "pull"]),
        (pod(ELSEWHERE, init(image)), &["pull"]),
        (pod(image, init(image)), &["pull"]),
        (pod(ELSEWHERE, json!({})), &[]),
    ] {
        let secrets = admitted(&w, here, pod.clone()).await?;
        ensure!(secrets == expected, "{secrets:?} for {pod}");
    }
    let patches = |r: &Request| r.is_write() && r.resource == "serviceaccounts" && r.namespace == *here;
    ensure!(
        w.shared_operator().proxy().count(patches) == 0,
        "a ServiceAccount was written with patch: false"
    );
    Ok(())
}

async fn keeps_out_where_it_is_not_wanted(w: World) -> Result<()> {
    let shop = Shop::new(&w).await?;
    let (here, image) = (&shop.namespace, &shop.image);
    let ignore = json!({"labels": {"regcred.dev/ignore": "true"}});
    let enforce = json!({"annotations": {"kubernetes.io/enforce-mountable-secrets": "true"}});
    let (ignored, outside) =
        (w.namespace_with("ignored", ignore.clone()).await?, w.namespace("outside").await?);
    w.create(account(here, "ignored", json!({"metadata": ignore}))).await?;
    w.create(account(here, "excluded", json!({}))).await?;
    w.create(account(here, "strict", json!({"metadata": enforce}))).await?;
    let lists_both = json!({"metadata": enforce, "imagePullSecrets": [{"name": "own"}, {"name": "pull"}]});
    w.create(account(here, "strict-with-ours", lists_both)).await?;
    let target = json!({
        "namespaces": {"names": [here, ignored]},
        "serviceAccounts": {"patch": false, "exclude": ["excluded"]},
    });
    let resource = shop.serve(&w, target).await?;
    shop.is_injected(&w).await?;

    let run_as = |account: &str| pod(image, json!({"serviceAccountName": account}));
    for (namespace, pod) in [
        (here, merged(run_as("default"), json!({"metadata": ignore}))),
        (here, run_as("ignored")),
        (here, run_as("excluded")),
        (here, run_as("strict")),
        (&ignored, run_as("default")),
        (&outside, run_as("default")),
    ] {
        let secrets = admitted(&w, namespace, pod.clone()).await?;
        ensure!(secrets.is_empty(), "{secrets:?} in {namespace} for {pod}");
    }
    let secrets =
        admitted(&w, here, merged(run_as("strict-with-ours"), json!({"spec": naming("own")}))).await?;
    ensure!(secrets == ["own", "pull"], "{secrets:?}");

    resource.patch(json!({"spec": {"target": {"pods": {"inject": false}}}})).await?;
    resource.ready().await?;
    ensure!(admitted(&w, here, run_as("default")).await?.is_empty());
    Ok(())
}

async fn skips_a_secret_that_is_not_ours_until_it_is_adopted(w: World) -> Result<()> {
    let shop = Shop::new(&w).await?;
    w.pull_secret(&shop.namespace, "pull", "registry.invalid", &Login::new("ada", "by hand")).await?;
    let free = w.namespace("free").await?;
    let resource = shop.serve(&w, json!({"namespaces": {"names": [shop.namespace, free]}})).await?;
    resource.wait_for("Delivered", "False", "Conflict").await?;
    Shop { namespace: free, project: shop.project.clone(), image: shop.image.clone() }
        .is_injected(&w)
        .await?;
    let secrets = admitted(&w, &shop.namespace, pod(&shop.image, json!({}))).await?;
    ensure!(secrets.is_empty(), "{secrets:?}");

    // It need not wait for the adoption itself.
    let here = shop.namespace.clone();
    let writes = move |r: &Request| r.is_write() && r.resource == "secrets" && r.namespace == here;
    let held = w.shared_operator().proxy().hold(writes);
    resource.patch(json!({"spec": {"target": {"secret": {"adopt": true}}}})).await?;
    held.arrived().await?;
    shop.check_injected(&w).await?;
    held.release();
    resource.ready().await
}

async fn skips_a_source_secret_since_it_is_never_adopted(w: World) -> Result<()> {
    let shop = Shop::new(&w).await?;
    w.pull_secret(&shop.namespace, "pull", "registry.invalid", &Login::new("ada", "by hand")).await?;
    let spec = json!({"source": {"secret": {"name": "pull"}}, "verify": {"enabled": false}});
    let metadata = json!({"namespace": shop.namespace, "name": "reader"});
    let reader = json!({"apiVersion": "regcred.dev/v1", "kind": "RegistryCredential", "metadata": metadata, "spec": spec});
    w.apply(reader).await?.ready().await?;

    let free = w.namespace("free").await?;
    let target = json!({"namespaces": {"names": [shop.namespace, free]}, "secret": {"adopt": true}});
    shop.serve(&w, target).await?.wait_for("Delivered", "False", "Conflict").await?;
    Shop { namespace: free, project: shop.project.clone(), image: shop.image.clone() }
        .is_injected(&w)
        .await?;
    let secrets = admitted(&w, &shop.namespace, pod(&shop.image, naming("own"))).await?;
    ensure!(secrets == ["own"], "{secrets:?}");
    Ok(())
}

async fn serves_a_sidecar_that_a_later_webhook_adds(w: World) -> Result<()> {
    let shop = Shop::new(&w).await?;
    shop.serve(&w, json!({})).await?;
    shop.is_injected(&w).await?;
    let plain = pod(ELSEWHERE, naming("own"));
    ensure!(admitted(&w, &shop.namespace, plain.clone()).await? == ["own"]);

    let sidecar = json!({"name": "sidecar", "image": shop.image});
    let patch = json!([{"op": "add", "path": "/spec/containers/-", "value": sidecar}]);
    let _mesh = other_webhook::patching(&w, &shop.namespace, patch).await?;
    eventually("the sidecar's image brings the Secret", async || {
        let secrets = admitted(&w, &shop.namespace, plain.clone()).await?;
        ensure!(secrets == ["own", "pull"], "{secrets:?}");
        Ok(())
    })
    .await?;
    shop.check_injected(&w).await
}

/// These go straight to the webhook: this cluster has no image volumes, and only a kubelet makes mirror pods.
async fn answers_odd_reviews(w: World) -> Result<()> {
    let shop = Shop::new(&w).await?;
    shop.serve(&w, json!({})).await?;
    shop.is_injected(&w).await?;
    let with = |change: Value| merged(pod(&shop.image, json!({})), change);
    let volume = json!({"volumes": [{"name": "data", "image": {"reference": shop.image}}]});
    for (case, pod, patched) in [
        ("an image volume", pod(ELSEWHERE, volume), true),
        (
            "a mirror pod",
            with(json!({"metadata": {"annotations": {"kubernetes.io/config.mirror": "1"}}})),
            false,
        ),
        ("a pod of 3 MB", with(json!({"metadata": {"annotations": {"big": "x".repeat(3 << 20)}}})), true),
        ("no containers", with(json!({"spec": {"containers": null}})), false),
        ("no such account", with(json!({"spec": {"serviceAccountName": "absent"}})), false),
        ("no account's name", with(json!({"spec": {"serviceAccountName": "not a name"}})), false),
    ] {
        let reply = review(&w, w.shared_operator(), &review_of(&shop.namespace, pod)).await?;
        let response = reply.json::<Value>().await.context(case)?["response"].take();
        ensure!(response["allowed"] == true && response["uid"] == "7", "{case}: {response}");
        ensure!(response["patch"].is_string() == patched, "{case}: {response}");
    }
    let long_uid = json!({"request": {"uid": "7".repeat(10_000), "operation": "CREATE"}});
    for body in [json!("no review"), long_uid] {
        ensure!(review(&w, w.shared_operator(), &body).await?.status() == 400);
    }
    Ok(())
}

async fn patches_a_service_account_that_comes_late_or_again(w: World) -> Result<()> {
    let shop = Shop::new(&w).await?;
    shop.serve(&w, json!({"pods": {"inject": false}})).await?.ready().await?;
    for _ in 0..2 {
        let late = w.create(account(&shop.namespace, "late", json!({}))).await?;
        eventually("its pods get the Secret", async || {
            let secrets =
                admitted(&w, &shop.namespace, pod(&shop.image, json!({"serviceAccountName": "late"})))
                    .await?;
            ensure!(secrets == ["pull"], "{secrets:?}");
            Ok(())
        })
        .await?;
        late.delete().await?;
    }
    Ok(())
}

async fn reads_live_only_what_it_has_not_seen(w: World) -> Result<()> {
    let (operator, shop) = (w.start_operator().await?, Shop::new(&w).await?);
    shop.serve(&w, json!({"namespaces": {"names": [w.name("*")]}})).await?.ready().await?;
    shop.is_injected(&w).await?;
    let proxy = operator.proxy();
    let about = |name: &str| {
        let name = name.to_owned();
        move |r: &Request| r.verb == "get" && (r.namespace == name || r.name == name)
    };
    let before = proxy.count(about(&shop.namespace));
    shop.check_injected(&w).await?;
    ensure!(proxy.count(about(&shop.namespace)) == before, "a known namespace needs no read");

    let _lists = proxy.inject(|r| r.verb == "list", Fault::Hang);
    let _lag = proxy.delay_watches(secs(600));
    let (new, taken, slow) =
        (w.namespace("new").await?, w.namespace("taken").await?, w.namespace("slow").await?);
    w.pull_secret(&taken, "pull", "registry.invalid", &Login::new("ada", "by hand")).await?;
    let _hang = proxy.inject(about(&slow), Fault::Hang);
    for (namespace, expected, reads) in [(&new, &["pull"][..], 3), (&taken, &[], 3), (&slow, &[], 1)] {
        let secrets = admitted(&w, namespace, pod(&shop.image, json!({}))).await?;
        let made = proxy.count(about(namespace));
        ensure!(secrets == expected && made == reads, "{secrets:?} in {namespace}, after {made} reads");
    }
    ensure!(operator.metric("regcred_injections_total", &[("outcome", "error")]).await? == Some(1.0));
    Ok(())
}
