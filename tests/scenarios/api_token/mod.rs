//! The API token: its warnings, and its self-rotation.

mod destinations;
mod losses;
mod refusals;
mod rotations;
mod warnings;

use chrono::{Days, TimeDelta, Utc};
use testbed::gitlab::{self, Operation};
use testbed::prelude::*;

const SELF_ROTATE: &str = "regcred.dev/self-rotate";

pub fn scenarios() -> Vec<Scenario> {
    let themes = [
        destinations::scenarios(),
        rotations::scenarios(),
        losses::scenarios(),
        refusals::scenarios(),
        warnings::scenarios(),
    ];
    themes.into_iter().flatten().collect()
}

/// An API token with 30 days left, in a Secret that has not asked for rotation yet.
struct Account<'a> {
    w: &'a World,
    /// The token was made for this project and is used on another, so that days can pass for it alone.
    home: Project,
    project: Project,
    secret: Object,
}

impl<'a> Account<'a> {
    async fn new(w: &'a World, namespace: &str, name: &str) -> Result<Self> {
        let (home, project) = (w.project(&format!("{name}-home")), w.project(name));
        w.gitlab().set_api_token_expiry(&home.api_token, Some(Utc::now().date_naive() + Days::new(30)));
        let secret = w.secret_with(namespace, &w.name("api"), json!({"token": home.api_token})).await?;
        w.expect_self_rotation(&secret);
        Ok(Self { w, home, project, secret })
    }

    async fn of_a_tenant(w: &'a World, name: &str) -> Result<Self> {
        Self::new(w, &w.namespace(name).await?, name).await
    }

    fn gitlab(&self) -> Value {
        let secret = json!({"name": self.secret.name()});
        json!({"url": self.w.gitlab().url(), "project": self.project.path, "apiTokenSecretRef": secret})
    }

    async fn apply(&self, kind: &str, name: &str, spec: Value) -> Result<Object> {
        let metadata = json!({"namespace": self.secret.namespace(), "name": self.w.name(name)});
        self.w
            .apply(json!({"apiVersion": "regcred.dev/v1", "kind": kind, "metadata": metadata, "spec": spec}))
            .await
    }

    /// A RegistryCredential that is Ready, with `spec` merged in.
    async fn credential(&self, name: &str, spec: Value) -> Result<Object> {
        let spec = merged(json!({"source": {"gitlab": self.gitlab()}}), spec);
        let resource = self.apply("RegistryCredential", name, spec).await?;
        resource.ready().await.map(|()| resource)
    }

    async fn runner(&self) -> Result<Object> {
        let resource = self.apply("RunnerCredential", "runner", json!({"gitlab": self.gitlab()})).await?;
        resource.ready().await.map(|()| resource)
    }

    /// A RegistryIssuer with this token, which must be in the operator's namespace. It serves `tenant`.
    async fn issuer(&self, tenant: &str) -> Result<Object> {
        let gitlab = merged(self.gitlab(), json!({"project": null}));
        let grant = json!({"namespaces": {"names": [tenant]}, "paths": [self.project.group]});
        let (metadata, spec) =
            (json!({"name": self.secret.name()}), json!({"gitlab": gitlab, "grants": [grant]}));
        let issuer = json!({"apiVersion": "regcred.dev/v1", "kind": "RegistryIssuer", "metadata": metadata, "spec": spec});
        let issuer = self.w.apply(issuer).await?;
        issuer.ready().await.map(|()| issuer)
    }

    /// A RegistryCredential of `tenant` that is Ready, with a project and a group through that issuer.
    async fn issued_to(&self, tenant: &str, name: &str) -> Result<Object> {
        let (issuer, Project { path, group, .. }) = (self.secret.name(), &self.project);
        let sources = json!([
            {"name": "project", "gitlab": {"issuer": issuer, "project": path}},
            {"name": "group", "gitlab": {"issuer": issuer, "group": group}},
        ]);
        let spec =
            json!({"sources": sources, "rotation": {"lifetime": "1h", "interval": "30m", "overlap": "2s"}});
        let metadata = json!({"namespace": tenant, "name": name});
        let resource = json!({"apiVersion": "regcred.dev/v1", "kind": "RegistryCredential", "metadata": metadata, "spec": spec});
        let resource = self.w.apply(resource).await?;
        resource.ready().await.map(|()| resource)
    }

    /// The first token, and each that has replaced it.
    fn family(&self) -> Vec<String> {
        self.w.gitlab().api_token_family(&self.home.api_token)
    }

    fn rotate_calls(&self) -> usize {
        self.w.gitlab().count(&self.home.path, Operation::RotateApiToken)
    }

    fn break_rotation(&self, fault: gitlab::Fault) -> gitlab::Guard {
        let home = self.home.path.clone();
        self.w
            .gitlab()
            .inject(move |it| it.operation == Operation::RotateApiToken && it.concerns(&home), fault)
    }

    /// Moves GitLab's clock to that day, and asks for a life of about 30 days. Each new value of the
    /// annotation has GitLab asked at once, instead of within the hour.
    async fn reach_day(&self, day: i64) -> Result<()> {
        self.w.gitlab().skew_clock(&self.home.path, TimeDelta::days(day));
        self.secret.annotate(SELF_ROTATE, &format!("720h{day}s")).await
    }

    async fn stored(&self) -> Result<String> {
        self.w.secret_value(self.secret.namespace(), self.secret.name(), "token").await
    }

    async fn store(&self, token: &str) -> Result<()> {
        self.secret.patch(json!({"stringData": {"token": token}})).await
    }

    /// Waits until there have been exactly that many rotations, and the Secret holds the last one's token.
    async fn has_rotated(&self, times: usize) -> Result<String> {
        eventually(&format!("rotation {times} is stored"), async || {
            let (stored, family) = (self.stored().await?, self.family());
            ensure!(family.len() == times + 1, "there have been {}", family.len() - 1);
            ensure!(family.last() == Some(&stored), "the Secret holds an older token");
            Ok(stored)
        })
        .await
    }

    /// The series of `regcred_api_token_warning` for this token and reason.
    async fn warnings(&self, reason: &str) -> Result<Option<f64>> {
        let labels = [("secret", &*self.secret_key()), ("reason", reason)];
        self.w.shared_operator().metric("regcred_api_token_warning", &labels).await
    }

    fn secret_key(&self) -> String {
        format!("{}/{}", self.secret.namespace(), self.secret.name())
    }
}

/// The reasons of the Warning Events on all of these.
async fn warning_events(resources: &[Object]) -> Result<Vec<String>> {
    let events = futures::future::try_join_all(resources.iter().map(Object::events)).await?;
    Ok(events.into_iter().flatten().filter(|it| it.kind == "Warning").map(|it| it.reason).collect())
}
