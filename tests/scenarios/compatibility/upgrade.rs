//! Today's operator takes over from the released one.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use futures::future::try_join_all;
use testbed::gitlab::{Operation, Role};
use testbed::prelude::*;

use super::Version;
use crate::credential::app::*;

const LONG_OVERLAP: &str = "1h";

pub fn scenarios() -> Vec<Scenario> {
    vec![Scenario::own(takes_over_from_the_release).without_crds()]
}

async fn takes_over_from_the_release(w: World) -> Result<()> {
    // A changed default may call for a new token. `take_over` allows one for each resource.
    w.excuse(Invariant::Bounded);
    w.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": OPERATOR_NAMESPACE}}))
        .await?;
    let operator = install(&w, &Version::released(&w)).await?;
    let resources = Resources::create(&w).await?;
    resources.leave_behind(operator).await.context("the release")?;

    let before = resources.lasting().await?;
    tokio::select! {
        outcome = resources.take_over() => outcome.context("the upgrade")?,
        gap = resources.watch_for_gaps() => gap.context("during the upgrade")?,
    }
    same(resources.lasting().await?, before)?;
    resources.carry_on().await.context("after the upgrade")?;
    resources.delete().await.context("deleting what the release made")
}

/// Each version brings its own CRDs, as its chart does.
pub async fn install(w: &World, version: &Version) -> Result<Operator> {
    for definition in w.apply_yaml(&version.crds().await?, "").await? {
        let definition = definition.get().await?;
        let kind = text(&definition["spec"]["names"]["kind"]);
        eventually(&format!("{kind} is served"), async || w.list(kind, "", "").await).await?;
    }
    version.start(w).await
}

/// One resource of every kind.
struct Resources<'a> {
    w: &'a World,
    project: App,
    group: App,
    adopting: App,
    retaining: App,
    tenant: App,
    /// It has an issuer's token, so the release stores its state in format 2.
    granted: App,
    suspended: App,
    copying: App,
    runner: Object,
    /// The Secret that `adopting` found.
    hand_made: Value,
}

impl<'a> Resources<'a> {
    async fn create(w: &'a World) -> Result<Self> {
        let app = async |name| App::new(w, w.gitlab(), name, Some(OPERATOR_NAMESPACE)).await;
        let adopting = app("adopting").await?;
        let config = br#"{"auths": {"zebra.example": {"username": "shop", "password": "by-hand"}}}"#;
        let (type_, files) = ("kubernetes.io/dockerconfigjson", [(".dockerconfigjson", &config[..])]);
        let hand_made = secret(&adopting.namespace, adopting.name(), type_, &files);
        w.apply(hand_made.clone()).await?;
        let tenant = App::prepare_tenant(w, "tenant").await?;
        let gitlab = &tenant.manifest(json!({}))["spec"]["source"]["gitlab"];
        let mut runner = manifest(&tenant.namespace, "runner", json!({"gitlab": gitlab}));
        runner["kind"] = "RunnerCredential".into();
        let it = Self {
            w,
            project: app("project").await?,
            group: app("group").await?,
            retaining: app("retaining").await?,
            granted: App::prepare_tenant(w, "granted").await?,
            suspended: app("suspended").await?,
            copying: app("copying").await?,
            runner: w.apply(runner).await?,
            adopting,
            tenant,
            hand_made,
        };

        let group = w.project("group").group;
        w.gitlab().set_role(&it.group.api_token, &group, Some(Role::Owner));
        let consent = json!({"annotations": {"regcred.dev/accept-from": it.tenant.namespace}});
        let review = w.namespace_with("review", consent).await?;
        let marks = json!({"labels": {"team": "shop"}, "annotations": {"example.com/note": "kept"}});
        let issuer = it.grant(&it.granted).await?;
        let through_issuer = json!({"url": null, "apiTokenSecretRef": null, "issuer": issuer.name()});
        let specs = [
            (&it.project, json!({"target": {"secret": marks}})),
            (&it.group, json!({"source": {"gitlab": {"project": null, "group": group}}})),
            (&it.adopting, json!({"target": {"secret": {"adopt": true}}})),
            (&it.retaining, json!({"deletionPolicy": "Retain"})),
            (&it.tenant, json!({"target": {"namespaces": {"names": [it.tenant.namespace, review]}}})),
            (&it.granted, json!({"source": {"gitlab": through_issuer}})),
            (&it.suspended, json!({})),
        ];
        for (app, spec) in specs {
            app.start(merged(spec, json!({"rotation": {"overlap": LONG_OVERLAP}}))).await?;
        }
        it.store_source("first").await?;
        it.copying.start(json!({"source": {"gitlab": null, "secret": {"name": w.name("source")}}})).await?;
        it.tenant.serves(&review).await?;
        Ok(it)
    }

    async fn grant(&self, app: &App) -> Result<Object> {
        let (w, name) = (self.w, self.w.name("company"));
        w.secret_with(OPERATOR_NAMESPACE, &name, json!({"token": app.api_token})).await?;
        let spec = json!({
            "gitlab": {"url": w.gitlab().url(), "apiTokenSecretRef": {"name": name}},
            "grants": [{"namespaces": {"names": [app.namespace]}, "paths": [app.project]}],
        });
        let issuer = json!({"kind": "RegistryIssuer", "metadata": {"namespace": null}});
        w.apply(merged(manifest("", &name, spec), issuer)).await
    }

    fn rotating(&self) -> [&App; 6] {
        [&self.project, &self.group, &self.adopting, &self.retaining, &self.tenant, &self.granted]
    }

    fn minting(&self) -> impl Iterator<Item = &App> {
        self.rotating().into_iter().chain([&self.suspended])
    }

    fn delivering(&self) -> impl Iterator<Item = &App> {
        self.minting().chain([&self.copying])
    }

    fn all(&self) -> impl Iterator<Item = &Object> {
        self.delivering().map(|app| &app.resource).chain([&self.runner])
    }

    /// The ids of the resource's tokens that GitLab lists.
    fn tokens_of(&self, app: &App) -> Vec<u64> {
        let tokens = self.w.gitlab().deploy_tokens("").into_iter();
        tokens.filter(|token| token.name.ends_with(&format!("/{}", app.name()))).map(|it| it.id).collect()
    }

    async fn store_source(&self, username: &str) -> Result<Login> {
        let Self { w, copying, .. } = self;
        let login =
            Login::new(username, w.gitlab().api_token(&copying.project, Role::Reporter, &["read_registry"]));
        w.pull_secret(OPERATOR_NAMESPACE, &w.name("source"), w.registry().host(), &login).await?;
        Ok(login)
    }

    /// Stops the operator at rest, with a token of each resource in its overlap and one resource suspended.
    async fn leave_behind(&self, operator: Operator) -> Result<()> {
        let retire_one = async |app: &App| {
            app.rotate().await?;
            app.resource.wait_for("Delivered", "True", "").await?;
            same(self.tokens_of(app).len(), 2)
        };
        try_join_all(self.minting().map(retire_one)).await?;
        at_rest(&operator).await?;
        self.suspended.change(json!({"suspend": true})).await?;
        self.suspended.resource.wait_for("Ready", "True", "Suspended").await?;
        try_join_all(self.all().map(Object::ready)).await?;
        at_rest(&operator).await?;
        operator.stop().await?;

        let formats: BTreeSet<_> =
            self.states().await?.iter().map(|state| state["version"].as_u64()).collect();
        same(formats, BTreeSet::from([Some(1), Some(2)]))
    }

    async fn states(&self) -> Result<Vec<Value>> {
        let secrets = self.w.list("Secret", OPERATOR_NAMESPACE, "regcred.dev/state=true").await?;
        secrets.iter().map(|secret| Ok(serde_json::from_slice(&data(secret, "state"))?)).collect()
    }

    /// What an upgrade must not change: the identity of each Secret, and since when each resource is Ready.
    async fn lasting(&self) -> Result<(Vec<Value>, Vec<DateTime<Utc>>)> {
        let others = [self.tenant.copy_in(&self.w.name("review")), self.runner_secret()];
        let uid = async |secret: Object| anyhow::Ok(secret.get().await?["metadata"]["uid"].clone());
        let uids = try_join_all(self.delivering().map(App::copy).chain(others).map(uid)).await?;
        Ok((uids, try_join_all(self.all().map(ready_since)).await?))
    }

    fn runner_secret(&self) -> Object {
        self.w.object("Secret", self.runner.namespace(), "runner")
    }

    /// Returns only when a pod would have failed to pull.
    async fn watch_for_gaps(&self) -> Result<()> {
        loop {
            for app in self.delivering() {
                ensure!(self.w.registry().accepts(&app.login().await?).await?, "{} is refused", app.copy());
                let named = self.w.pull_secrets_of(&app.namespace, "default").await?;
                ensure!(named.iter().any(|name| name == app.name()), "{} is not named", app.copy());
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    /// Starts today's operator, which must know every token that the release left.
    async fn take_over(&self) -> Result<()> {
        let (calls_before, inherited) =
            (self.w.gitlab().requests("").len(), self.rotating().map(|app| self.tokens_of(app)));
        let operator = install(self.w, &Version::today()).await?;
        for app in [&self.project, &self.adopting, &self.retaining, &self.tenant, &self.granted] {
            eventually(&format!("{} is swept", app.resource), async || {
                let calls = self.w.gitlab().requests("").split_off(calls_before);
                ensure!(
                    calls
                        .iter()
                        .any(|it| it.operation == Operation::ListDeployTokens && it.concerns(&app.project))
                );
                Ok(())
            })
            .await?;
        }
        for resource in self.all() {
            let labels = [("resource_namespace", resource.namespace()), ("resource_name", resource.name())];
            eventually(&format!("it finds {resource} ready"), async || {
                same(operator.metric("regcred_ready", &labels).await?, Some(1.0))
            })
            .await?;
        }
        at_rest(&operator).await?;
        same(self.tokens_of(&self.suspended).len(), 2)?;
        for (app, inherited) in self.rotating().into_iter().zip(&inherited) {
            let tokens = self.tokens_of(app);
            let is_kept = inherited.iter().all(|id| tokens.contains(id));
            ensure!(is_kept && tokens.len() <= inherited.len() + 1, "{inherited:?} became {tokens:?}");
        }

        // A rotation makes it write what it has read. A token that only a sweep had found would have no serial.
        try_join_all(self.rotating().map(App::rotate)).await?;
        eventually("the ledgers list the release's tokens", async || {
            let states = self.states().await?;
            let retired = states.iter().flat_map(|state| items(&state["retired"]));
            let known: Vec<_> =
                retired.filter(|it| it["serial"].is_u64()).map(|it| text(&it["handle"]["id"])).collect();
            ensure!(
                inherited.iter().flatten().all(|id| known.contains(&&*id.to_string())),
                "they list {known:?}"
            );
            Ok(())
        })
        .await
    }

    /// Has every resource do its job, which includes revoking both tokens that the release left.
    async fn carry_on(&self) -> Result<()> {
        let word = "upgraded";
        let replace_tokens = async |app: &App| {
            app.change(json!({"suspend": false, "rotation": {"overlap": "1s"}})).await?;
            app.rotate().await?;
            eventually("only the new token is left", async || {
                ensure!(self.w.registry().accepts(&app.login().await?).await?);
                same(self.tokens_of(app), [app.token().await?.id])
            })
            .await
        };
        try_join_all(self.minting().map(replace_tokens)).await?;

        let login = self.store_source(word).await?;
        eventually("the new password is copied", async || same(&self.copying.login().await?, &login)).await?;

        self.runner.patch(json!({"spec": {"runner": {"tags": [word]}}})).await?;
        let token = self.w.secret_value(self.runner.namespace(), "runner", "runner-token").await?;
        eventually("the runner has the new tag", async || {
            let runners = self.w.gitlab().runners("");
            ensure!(matches!(&runners[..], [it] if it.tags == [word] && it.token == token), "{runners:?}");
            Ok(())
        })
        .await?;
        same(self.w.gitlab().count("", Operation::CreateRunner), 1)
    }

    async fn delete(&self) -> Result<()> {
        let kept = self.retaining.token().await?;
        try_join_all(self.all().map(Object::delete)).await?;
        try_join_all(self.all().map(Object::gone)).await?;

        let listed: Vec<_> = self.w.gitlab().deploy_tokens("").iter().map(|token| token.id).collect();
        same((listed, self.w.gitlab().runners("").len()), (vec![kept.id], 0))?;
        same(self.retaining.token().await?.id, kept.id)?;
        same(&self.adopting.copy().get().await?["data"], &self.hand_made["data"])?;
        for app in [&self.project, &self.group, &self.tenant, &self.granted, &self.suspended, &self.copying] {
            app.is_absent_from(&app.namespace).await?;
        }
        eventually("no Secret has a mark left", async || {
            for label in ["regcred.dev/managed", "regcred.dev/state"] {
                same(self.w.list("Secret", "", label).await?.len(), 0).context(label)?;
            }
            Ok(())
        })
        .await
    }
}

/// A status follows its cause after a pause, so only a quiet spell shows that all is written.
async fn at_rest(operator: &Operator) -> Result<()> {
    eventually("the operator is at rest", async || {
        let last =
            operator.proxy().requests().into_iter().rfind(|it| it.is_write() && it.resource != "leases");
        ensure!(last.as_ref().is_none_or(|it| it.status != 0 && it.at.elapsed() > A_WHILE), "{last:?}");
        Ok(())
    })
    .await
}
