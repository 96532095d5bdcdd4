//! The registries other than GitLab's, each against its double.

mod check;
mod clouds;
mod contract;
mod federation;
mod gitea;
mod harbor;
mod identity;
mod life;
mod outages;
mod providers;
mod pulls;
mod several;

use testbed::prelude::*;

/// A life that outlasts any scenario.
const HOUR: Duration = secs(3600);

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        pulls::scenarios(),
        identity::scenarios(),
        clouds::scenarios(),
        gitea::scenarios(),
        harbor::scenarios(),
        federation::scenarios(),
        several::scenarios(),
        life::scenarios(),
        check::scenarios(),
        outages::scenarios(),
        contract::scenarios(),
    ];
    all.into_iter().flatten().collect()
}

/// The source in `examples/KIND.yaml`, with these fields changed.
fn example(kind: &str, changes: Value) -> Result<Value> {
    let yaml = std::fs::read_to_string(testbed::repository().join(format!("examples/{kind}.yaml")))?;
    let resource = serde_saphyr::from_multiple::<Value>(&yaml)?.pop().context("the example is empty")?;
    Ok(merged(resource["spec"]["source"].clone(), json!({kind: changes})))
}

async fn credential(w: &World, namespace: &str, name: &str, spec: Value) -> Result<Object> {
    let metadata = json!({"namespace": namespace, "name": name});
    w.apply(json!({"apiVersion": "regcred.dev/v1", "kind": "RegistryCredential", "metadata": metadata, "spec": spec})).await
}

/// Waits until `Issued` is False for that reason, with each of `phrases` in its message.
async fn fails(resource: &Object, reason: &str, phrases: &[&str]) -> Result<()> {
    eventually(&format!("{resource} reports {reason} and says {phrases:?}"), async || {
        let issued = resource.condition("Issued").await?;
        let says_all = phrases.iter().all(|phrase| issued.message.contains(phrase));
        ensure!(issued.status == "False" && issued.reason == reason && says_all, "{issued:?}");
        Ok(())
    })
    .await
}

/// Waits until the registry has accepted the resource's credential.
async fn works(resource: &Object) -> Result<()> {
    resource.wait_for("Verified", "True", "").await?;
    resource.ready().await
}

/// How many tokens of that namespace's ServiceAccounts the operator has asked for.
fn token_requests(operator: &Operator, namespace: &str) -> usize {
    operator.proxy().count(|request| request.subresource == "token" && request.namespace == namespace)
}
