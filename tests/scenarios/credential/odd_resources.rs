//! Resources that the API server accepts, and that a controller could trip over.

use futures::{StreamExt, TryStreamExt, stream};
use testbed::hostile::Bystander;
use testbed::prelude::*;

use super::app::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::own(sources_past_the_limit_cost_next_to_nothing).heavy(),
        Scenario::shared(a_date_in_managed_fields_stops_neither_rotation_nor_deletion),
        Scenario::shared(a_finalizer_of_someone_elses_stays_and_the_tokens_go),
        Scenario::shared(the_longest_name_gets_its_events),
    ]
}

async fn sources_past_the_limit_cost_next_to_nothing(w: World) -> Result<()> {
    const RESOURCES: usize = 600;
    w.operator().direct().start().await?.leading().await?;
    let bystander = Bystander::start(&w).await?;
    let (idle_mib, team) = (bystander.observed().peak_mib, w.namespace("team").await?);
    w.pull_secret(&team, "source", "registry.example", &Login::new("team", "a-password")).await?;
    let source = |index| json!({"name": format!("source-{index}"), "secret": {"name": "source"}});
    let spec = json!({"sources": (0..32).map(source).collect::<Vec<_>>(), "verify": {"enabled": false}});
    let create = |index| w.create(manifest(&team, &format!("many-{index}"), spec.clone()));
    stream::iter(0..RESOURCES).map(create).buffer_unordered(8).try_for_each(async |_| Ok(())).await?;

    // A tenant is served 100 sources, which three of these resources fit in.
    within(secs(240), "all but three resources say that they are past the limit", async || {
        let last = w.object("RegistryCredential", &team, &format!("many-{}", RESOURCES - 1));
        ensure!(last.condition("Issued").await?.reason == "LimitExceeded");
        let resources = w.list("RegistryCredential", &team, "").await?;
        let is_refused =
            |it: &&Value| Condition::of(it, "Issued").is_some_and(|it| it.reason == "LimitExceeded");
        same(resources.iter().filter(is_refused).count(), RESOURCES - 3)
    })
    .await?;
    bystander.observed().ensure_unharmed(idle_mib)
}

async fn a_date_in_managed_fields_stops_neither_rotation_nor_deletion(w: World) -> Result<()> {
    let app = App::prepare_tenant(&w, "shop").await?;
    app.start(json!({})).await?;
    for object in [&app.resource, &app.copy(), &w.object("ServiceAccount", &app.namespace, "default")] {
        object.label("owner", "team").await?;
        let manager = json!({
            "manager": "team", "operation": "Update", "apiVersion": object.get().await?["apiVersion"],
            "time": "9999-12-31T23:59:59Z", "fieldsType": "FieldsV1",
            "fieldsV1": {"f:metadata": {"f:labels": {"f:owner": {}}}},
        });
        object.patch(json!({"metadata": {"managedFields": [manager]}})).await?;
        mentions(&object.get().await?.to_string(), &["9999-12-31"])?;
    }
    app.rotate().await?;
    app.serves(&app.namespace).await?;
    app.remove().await?;
    app.leaves(&app.namespace).await?;
    same(app.listed(), [0; 0])
}

async fn a_finalizer_of_someone_elses_stays_and_the_tokens_go(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    let theirs = json!(["example.com/backup"]);
    w.apply(merged(app.manifest(json!({})), json!({"metadata": {"finalizers": theirs}})))
        .await?
        .ready()
        .await?;
    app.resource.delete().await?;
    eventually("only their finalizer is left", async || {
        same(&app.resource.get().await?["metadata"]["finalizers"], &theirs)
    })
    .await?;
    same(app.listed(), [0; 0])?;
    app.resource.wait_for("Ready", "False", "Progressing").await?;
    app.resource.patch(json!({"metadata": {"finalizers": null}})).await
}

async fn the_longest_name_gets_its_events(w: World) -> Result<()> {
    let (team, name) = (w.namespace("team").await?, "n".repeat(253));
    let resource =
        w.create(manifest(&team, &name, json!({"source": {"secret": {"name": "missing"}}}))).await?;
    announces(&resource, "Warning", &["missing", "does not exist"]).await.map(drop)
}
