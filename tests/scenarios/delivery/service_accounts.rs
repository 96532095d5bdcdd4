//! A ServiceAccount's list of pull Secrets, which has other writers too.

use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::{Patch, PatchParams};
use testbed::prelude::*;

use crate::credential::app::*;
use crate::pods::support::{admitted, pod};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_rival_that_strips_our_entry_is_named_and_not_fought),
        Scenario::shared(entries_that_others_add_at_the_same_moment_survive),
        Scenario::shared(an_entry_that_was_there_before_us_stays_after_us),
        Scenario::shared(a_late_recreated_or_stripped_account_is_patched),
        Scenario::shared(only_selected_accounts_are_patched),
        Scenario::shared(with_patching_off_no_account_is_written),
        Scenario::shared(a_mountable_secret_is_listed_beside_the_accounts_own),
        Scenario::shared(two_resources_share_an_account),
    ]
}

fn list(names: &[&str]) -> Value {
    json!({"imagePullSecrets": names.iter().map(|name| json!({"name": name})).collect::<Vec<_>>()})
}

async fn account(w: &World, namespace: &str, name: &str, labels: Value, secrets: &[&str]) -> Result<Object> {
    let metadata = json!({"namespace": namespace, "name": name, "labels": labels});
    let manifest = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata});
    w.create(merged(manifest, list(secrets))).await
}

async fn lists(w: &World, account: &Object, names: &[&str]) -> Result<()> {
    eventually(&format!("{account} lists {names:?}"), async || {
        same(w.pull_secrets_of(account.namespace(), account.name()).await?, names)
    })
    .await
}

async fn a_rival_that_strips_our_entry_is_named_and_not_fought(w: World) -> Result<()> {
    let app = App::ready(&w, json!({})).await?;
    app.serves(&app.namespace).await?;
    let since = ready_since(&app.resource).await?;
    let synced = account(&w, &app.namespace, "synced", json!({}), &["theirs"]).await?;
    let accounts = Api::<ServiceAccount>::namespaced(w.client(), &app.namespace);
    let as_rival = PatchParams { field_manager: Some("argocd-controller".into()), ..Default::default() };
    let rival = async {
        loop {
            accounts.patch("synced", &as_rival, &Patch::Merge(list(&["theirs"]))).await?;
            tokio::time::sleep(millis(100)).await;
        }
    };
    let story = async {
        let words = ["argocd-controller", "synced", "leaves it out", "own manifest"];
        let (contest, marked) = eventually("regcred gives way", async || {
            let (contest, marked) = (app.resource.condition("Delivered").await?, synced.get().await?);
            mentions(&contest.message, &words)?;
            same(&marked["metadata"]["annotations"]["regcred.dev/contested-by"], "argocd-controller")?;
            Ok((contest, marked))
        })
        .await?;
        same(&contest.reason, "Contested")?;
        app.rotate().await?;
        let image = format!("{}/{}:1", w.registry().host(), app.project);
        let pod = pod(&image, json!({"serviceAccountName": "synced"}));
        throughout(secs(5), "nothing moves, and pods get the Secret", async || {
            same(&synced.get().await?["metadata"]["annotations"], &marked["metadata"]["annotations"])?;
            same(w.pull_secrets_of(&app.namespace, "synced").await?, ["theirs"])?;
            same(&app.resource.condition("Delivered").await?, &contest)?;
            same(admitted(&w, &app.namespace, pod.clone()).await?, ["theirs", app.name()])
        })
        .await?;
        let bystander = account(&w, &app.namespace, "bystander", json!({}), &[]).await?;
        lists(&w, &bystander, &[app.name()]).await
    };
    tokio::select! {
        failed = rival => return failed,
        outcome = story => outcome?,
    }

    accounts.patch("synced", &as_rival, &Patch::Merge(list(&["theirs", app.name()]))).await?;
    app.resource.wait_for("Delivered", "True", "").await?;
    same(ready_since(&app.resource).await?, since)
}

async fn a_mountable_secret_is_listed_beside_the_accounts_own(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    let (builder, theirs) =
        (account(&w, &app.namespace, "builder", json!({}), &[]).await?, json!({"name": "git"}));
    builder.patch(json!({"secrets": [theirs]})).await?;
    app.start(json!({"target": {"serviceAccounts": {"mountable": true}}})).await?;
    let mounts = async |expected: Value| {
        eventually("its secrets are as asked", async || same(&builder.get().await?["secrets"], &expected))
            .await
    };
    mounts(json!([theirs, {"name": app.name()}])).await?;
    lists(&w, &builder, &[app.name()]).await?;
    app.remove().await?;
    mounts(json!([theirs])).await?;
    same(&builder.get().await?["metadata"]["annotations"], &Value::Null)
}

async fn entries_that_others_add_at_the_same_moment_survive(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    let shared = account(&w, &app.namespace, "shared", json!({}), &["b", "a"]).await?;
    let hold = || {
        let namespace = app.namespace.clone();
        let proxy = w.shared_operator().proxy();
        proxy.hold(move |call| call.is_write() && call.namespace == namespace && call.name == "shared")
    };

    let append = hold();
    app.apply(json!({})).await?;
    append.arrived().await?;
    shared.patch(list(&["b", "a", "c"])).await?;
    append.release();
    lists(&w, &shared, &["b", "a", "c", app.name()]).await?;
    same(&shared.get().await?["metadata"]["annotations"]["regcred.dev/added"], app.name())?;

    let removal = hold();
    app.resource.delete().await?;
    removal.arrived().await?;
    shared.patch(list(&["b", "a", "c", app.name(), "d"])).await?;
    removal.release();
    app.resource.gone().await?;
    same(w.pull_secrets_of(&app.namespace, "shared").await?, ["b", "a", "c", "d"])
}

async fn an_entry_that_was_there_before_us_stays_after_us(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    let declared = account(&w, &app.namespace, "declared", json!({}), &[app.name(), "other"]).await?;
    let before = declared.get().await?;
    app.start(json!({})).await?;
    app.serves(&app.namespace).await?;
    app.remove().await?;
    same(declared.get().await?, before)
}

async fn a_late_recreated_or_stripped_account_is_patched(w: World) -> Result<()> {
    let app = App::ready(&w, json!({})).await?;
    let since = ready_since(&app.resource).await?;
    // A pipeline that makes its account anew each time is no rival.
    for _ in 0..7 {
        let late = account(&w, &app.namespace, "late", json!({}), &[]).await?;
        lists(&w, &late, &[app.name()]).await?;
        late.delete().await?;
    }
    let stripped = account(&w, &app.namespace, "stripped", json!({}), &[]).await?;
    lists(&w, &stripped, &[app.name()]).await?;
    stripped.patch(list(&["theirs"])).await?;
    lists(&w, &stripped, &["theirs", app.name()]).await?;
    same(ready_since(&app.resource).await?, since)
}

async fn only_selected_accounts_are_patched(w: World) -> Result<()> {
    let app = App::prepare(&w).await?;
    let (pulls, ours) = (json!({"pulls": "yes"}), [app.name()]);
    let make = async |name, labels: &Value| account(&w, &app.namespace, name, labels.clone(), &[]).await;
    let chosen = make("web-front", &pulls).await?;
    let unlabelled = make("web-back", &json!({})).await?;
    let left_out = [
        make("worker", &pulls).await?,
        make("web-ci", &pulls).await?,
        make("web-ignored", &json!({"pulls": "yes", "regcred.dev/ignore": "true"})).await?,
        unlabelled.clone(),
    ];
    let selection = json!({"names": ["web-*"], "selector": {"matchLabels": pulls}, "exclude": ["*-ci"]});
    app.start(json!({"target": {"serviceAccounts": selection}})).await?;
    lists(&w, &chosen, &ours).await?;
    for account in &left_out {
        lists(&w, account, &[]).await?;
    }

    unlabelled.label("pulls", "yes").await?;
    lists(&w, &unlabelled, &ours).await?;
    chosen.label("regcred.dev/ignore", "true").await?;
    lists(&w, &chosen, &[]).await?;
    app.change(json!({"target": {"serviceAccounts": {"patch": false}}})).await?;
    lists(&w, &unlabelled, &[]).await?;
    ensure!(app.copy().exists().await?, "the Secret went with the references");
    Ok(())
}

async fn with_patching_off_no_account_is_written(w: World) -> Result<()> {
    let app = App::ready(&w, json!({"target": {"serviceAccounts": {"patch": false}}})).await?;
    account(&w, &app.namespace, "late", json!({}), &[]).await?;
    app.rotate().await?;
    app.remove().await?;
    same(writes(&w, "serviceaccounts", &app.namespace), 0)
}

async fn two_resources_share_an_account(w: World) -> Result<()> {
    let first = App::ready(&w, json!({})).await?;
    let shared = account(&w, &first.namespace, "shared", json!({}), &["theirs"]).await?;
    lists(&w, &shared, &["theirs", first.name()]).await?;
    let second = App::new(&w, w.gitlab(), "a-second", Some(OPERATOR_NAMESPACE)).await?;
    second.start(json!({"target": {"namespaces": {"names": [first.namespace]}}})).await?;
    lists(&w, &shared, &["theirs", first.name(), second.name()]).await?;

    first.remove().await?;
    lists(&w, &shared, &["theirs", second.name()]).await?;
    second.remove().await?;
    lists(&w, &shared, &["theirs"]).await
}
