//! Objects that are dear to match or to hold. All are valid, so the tenant is simply served.

use std::iter::once;

use kube::api::PostParams;

use super::Tenant;
use super::tenant::{SOURCE, for_each, manifest};
use crate::prelude::*;
use crate::{object, pod_spec};

const ACCOUNT: &str = "huge";

/// One of 62³ names of three characters, so that the most fit into one object.
fn short_name(number: usize) -> String {
    const DIGITS: &[u8; 62] = b"abcdefghijklmnopqrstuvwxyz0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ";
    [number / 62 / 62, number / 62, number].map(|digit| char::from(DIGITS[digit % 62])).iter().collect()
}

/// A glob that fails only at its end, wherever it is tried in a name of many `a`s.
fn near_miss(length: usize, number: usize) -> String {
    format!("*{}b{number}", "a".repeat(length))
}

fn own_pull_secrets(t: &Tenant) -> Value {
    (0..t.size.of(3, 84_000)).map(|index| json!({"name": short_name(100_000 + index)})).collect()
}

/// Nothing targets its namespace, and it lists none of the names that it says regcred added.
pub async fn huge_account(t: &mut Tenant) -> Result<()> {
    let added: Vec<_> = (0..t.size.of(3, 64_000)).map(short_name).collect();
    let metadata = json!({"annotations": {"regcred.dev/added": added.join(",")}});
    let account = json!({"metadata": metadata, "imagePullSecrets": own_pull_secrets(t)});
    t.create("ServiceAccount", ACCOUNT, account).await.map(drop)
}

/// Its namespace is then served like any other, and the account keeps its list.
pub async fn account_keeps_its_own(t: &Tenant) -> Result<()> {
    t.start_resource().await?;
    let account = t.w.object("ServiceAccount", &t.namespace, ACCOUNT).get().await?;
    let listed = items(&account["imagePullSecrets"]);
    ensure!(listed.starts_with(items(&own_pull_secrets(t))), "it lists {} pull Secrets", listed.len());
    Ok(())
}

fn long_account_name(index: usize) -> String {
    format!("{}{index}", "a".repeat(249))
}

pub async fn account_globs(t: &mut Tenant) -> Result<()> {
    let create = async |index| t.create("ServiceAccount", &long_account_name(index), json!({})).await;
    for_each(t.size.of(5, 200), create).await?;
    let globs = || (0..t.size.of(2, 64)).map(|number| near_miss(124, number));
    let names: Vec<_> = globs().chain(once("default".into())).collect();
    let accounts = json!({"names": names, "exclude": globs().collect::<Vec<_>>()});
    t.source(once("registry.example".into())).await?;
    t.copiers("globs", t.size.of(1, 10), json!({"target": {"serviceAccounts": accounts}})).await
}

pub async fn only_the_named_account_is_served(t: &Tenant) -> Result<()> {
    t.all_ready().await?;
    for account in t.w.list("ServiceAccount", &t.namespace, "").await? {
        let (name, listed) = (&account["metadata"]["name"], items(&account["imagePullSecrets"]).len());
        let wanted = if name == "default" { t.size.of(1, 10) } else { 0 };
        ensure!(listed == wanted, "{name} lists {listed} pull Secrets, not {wanted}");
    }
    Ok(())
}

/// The neighbour consents at the very end of a list that, at the limit, fills the 256 KiB of annotations.
pub async fn consent_globs(t: &mut Tenant) -> Result<()> {
    let globs = (0..t.size.of(2, 7_300)).map(|number| near_miss(28, number));
    let list = globs.chain(once(t.namespace.clone())).collect::<Vec<_>>().join(",");
    t.w.object("Namespace", "", &t.neighbour).annotate("regcred.dev/accept-from", &list).await?;
    t.source(once("registry.example".into())).await?;
    let target = json!({"namespaces": {"names": [t.neighbour]}});
    t.copiers("guest", t.size.resources(), json!({"target": target})).await
}

pub async fn wildcard_keys(t: &mut Tenant) -> Result<()> {
    t.source((0..t.size.entries()).map(|index| format!("*.*.r{index}.example"))).await?;
    t.copiers("keys", t.size.resources(), json!({"target": {"serviceAccounts": {"patch": false}}})).await
}

/// Only the last container's image matches a key. The pod is a dry run, so it can be sent at will.
pub async fn huge_pod_gets_its_secrets(t: &Tenant) -> Result<()> {
    t.all_ready().await?;
    let strangers = (1..t.size.of(3, 5_000)).map(|index| format!("a.b.other{index}.example/app"));
    let images = strangers.chain(once("a.b.r0.example/app".into())).enumerate();
    let containers: Value =
        images.map(|(index, image)| json!({"name": format!("c{index}"), "image": image})).collect();
    let spec = merged(pod_spec(""), json!({"containers": containers, "automountServiceAccountToken": false}));
    let pod = serde_json::from_value(manifest("Pod", &t.namespace, "huge", json!({"spec": spec})))?;
    let dry_run = PostParams { dry_run: true, field_manager: None };
    eventually("the pod is given every Secret", async || {
        let admitted = object::api(&t.w.client(), "Pod", &t.namespace).create(&dry_run, &pod).await?;
        let given = items(&admitted.json["spec"]["imagePullSecrets"]).len();
        ensure!(given == t.size.resources(), "it got {given}");
        Ok(())
    })
    .await
}

/// The source has one good entry in a large Docker config, and the bundle repeats one certificate.
pub async fn large_references(t: &mut Tenant) -> Result<()> {
    let (w, bytes) = (&t.w, t.size.bytes());
    let config = t.project.login().docker_config(w.registry().host());
    let config = merged(config, json!({"HttpHeaders": {"X-Padding": "p".repeat(bytes)}}));
    w.secret_with(&t.namespace, SOURCE, json!({"config.json": config.to_string()})).await?;
    t.create("ConfigMap", "roots", json!({"data": {"ca.crt": w.ca_pem().repeat(bytes / w.ca_pem().len())}}))
        .await?;
    let spec = json!({"caBundleRef": {"name": "roots"}, "verify": {"enabled": true}});
    t.copiers("large", t.size.resources(), spec).await
}
