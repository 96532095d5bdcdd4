//! One combination as a RegistryCredential, with all that it refers to.

use super::plan::{Adoption, Aim, Combination, Form, Kind, MOST_SOURCES, Password, STEPS};
use super::{Stage, patiently};
use crate::gitlab::{self, DeployToken, Role};
use crate::prelude::*;
use crate::{Refusal, pod_spec};

const VENDOR_PROJECT: &str = "vendor/app";
const VENDOR_USER: &str = "robot";

pub(super) struct Crossing<'a> {
    pub stage: &'a Stage,
    pub w: &'a World,
    /// `xSEED`
    id: String,
    pub combination: Combination,
    pub resource: Object,
    pub targets: [String; 2],
    pub vendor: Vendor,
    pub sources: Vec<Source>,
    /// How many sources and projects there have been, so that each new one has a new name.
    made: usize,
    pub secret_name: String,
    pub is_suspended: bool,
    pub is_granted: bool,
    pub has_second_target: bool,
    pub refusal: Option<Refusal>,
    /// Its state was lost, or was dropped with `Retain`.
    pub has_forgotten: bool,
}

pub(super) struct Source {
    name: String,
    pub kind: Kind,
    pub project: Project,
    pub aim: Aim,
}

/// The registry of the copied source. It is each crossing's own, since refused log-ins are limited by host.
pub(super) struct Vendor {
    gitlab: GitLab,
    pub registry: Registry,
    pub image: String,
    _slowness: gitlab::Guard,
}

impl Vendor {
    async fn start(w: &World) -> Result<Self> {
        let (gitlab, registry) = w.start_gitlab().await?;
        gitlab.project(VENDOR_PROJECT);
        let pusher = Login::new("pusher", gitlab.api_token(VENDOR_PROJECT, Role::Developer, &["api"]));
        let image = registry.push(VENDOR_PROJECT, &pusher).await?;
        Ok(Self { _slowness: gitlab.refuse_slowly(VENDOR_USER, secs(5)), gitlab, registry, image })
    }

    fn login(&self, password: Password) -> Login {
        let token = |role| self.gitlab.api_token(VENDOR_PROJECT, role, &["read_registry"]);
        let password = match password {
            Password::Good => token(Role::Reporter),
            Password::Weak => token(Role::Guest),
            Password::Mistyped => crate::vendors::random_secret(),
        };
        Login::new(VENDOR_USER, password)
    }
}

impl<'a> Crossing<'a> {
    pub async fn start(stage: &'a Stage, seed: u64, combination: Combination) -> Result<Self> {
        let (w, id, calm) = (&stage.w, format!("x{seed}"), stage.calm.read().await);
        let namespace = async |suffix| w.namespace(&format!("{id}-{suffix}")).await;
        let home = if combination.is_tenant { namespace("home").await? } else { OPERATOR_NAMESPACE.into() };
        // Only a pull Secret is adopted outside the resource's own namespace.
        let is_first_home = combination.is_tenant
            && !combination.form.is_pull_secret()
            && combination.adoption != Adoption::Off;
        let first = if is_first_home { home.clone() } else { namespace("first").await? };
        let mut crossing = Self {
            resource: w.object("RegistryCredential", &home, &w.name(&id)),
            targets: [first, namespace("second").await?],
            vendor: Vendor::start(w).await?,
            secret_name: "pull".into(),
            sources: Vec::new(),
            made: 0,
            is_suspended: false,
            is_granted: true,
            has_second_target: true,
            refusal: None,
            has_forgotten: false,
            stage,
            w,
            id,
            combination,
        };
        for kind in crossing.combination.sources.clone() {
            crossing.add_source(kind);
        }
        crossing.make_what_it_needs().await?;
        drop(calm);

        let Combination { first_password, ref sources, .. } = crossing.combination;
        let is_sound = first_password == Password::Good || !sources.contains(&Kind::Copied);
        crossing.set_password(first_password).await?;
        crossing.apply().await?;
        patiently("the resource is served, or its password refused", async || {
            let status = crossing.resource.status().await?;
            let is_ready = crossing.resource.condition("Ready").await?.status == "True";
            ensure!(
                if is_sound { is_ready } else { status.to_string().contains("LoginRefused") },
                "{status:#}"
            );
            Ok(())
        })
        .await?;
        Ok(crossing)
    }

    async fn make_what_it_needs(&self) -> Result<()> {
        let (w, first) = (self.w, &self.targets[0]);
        for kind in [Kind::OwnToken, Kind::Issuer] {
            let (secret, token) =
                (self.input(kind), self.project(&format!("{kind:?}").to_lowercase()).api_token);
            let metadata = json!({"namespace": secret.namespace(), "name": secret.name()});
            // Created and not applied, since an applied token may not rotate itself.
            w.create(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"token": token}}))
                .await?;
        }
        let may_adopt = self.combination.form.is_pull_secret() || first == self.resource.namespace();
        if may_adopt && self.combination.adoption != Adoption::Off {
            let project = &self.sources[0].project;
            let token = w.gitlab().add_deploy_token(&project.path, "by hand", &["read_registry"], None);
            let (old, vendors) =
                (Login::new(token.username, token.password), self.vendor.login(Password::Good));
            let config = merged(
                old.docker_config(&project.prefix),
                vendors.docker_config(self.vendor.registry.host()),
            );
            // Another type holds one log-in, and the spec fills it from the first source.
            let first_source = if self.sources[0].kind == Kind::Copied { vendors } else { old };
            let data = match self.combination.form.is_pull_secret() {
                true => json!({".dockerconfigjson": config.to_string()}),
                false => json!({"username": first_source.username, "password": first_source.password}),
            };
            w.typed_secret(first, &self.secret_name, self.secret_type(), data).await?;
        }
        // These make a Secret only for a pod.
        if self.combination.form == Form::OnDemand || self.combination.adoption == Adoption::Share {
            let images = (0..MOST_SOURCES + STEPS).map(|index| self.project(&format!("p{index}")).prefix);
            let images = images.chain([self.vendor.image.clone()]).enumerate();
            let containers: Value =
                images.map(|(index, image)| json!({"name": format!("c{index}"), "image": image})).collect();
            let spec = merged(pod_spec(""), json!({"containers": containers, "schedulerName": "none"}));
            for namespace in &self.targets {
                w.run_pod(namespace, "needs-it", "", None, spec.clone()).await?;
            }
        }
        Ok(())
    }

    fn project(&self, name: &str) -> Project {
        self.w.project(&format!("crossings/{}/{name}", self.id))
    }

    fn group(&self) -> String {
        format!("{}/crossings/{}", self.sources[0].project.group, self.id)
    }

    pub fn new_project(&mut self) -> Project {
        self.made += 1;
        self.project(&format!("p{}", self.made - 1))
    }

    pub fn add_source(&mut self, kind: Kind) {
        let (name, project) = (format!("s{}", self.made), self.new_project());
        self.sources.push(Source { name, kind, project, aim: Aim::NewProject });
        self.combination.is_listed |= self.sources.len() > 1;
    }

    /// The Secret that sources of that kind read.
    pub fn input(&self, kind: Kind) -> Object {
        let namespace = if kind == Kind::Issuer { OPERATOR_NAMESPACE } else { self.resource.namespace() };
        self.w.object("Secret", namespace, &format!("{}-{kind:?}", self.resource.name()).to_lowercase())
    }

    pub fn issuer(&self) -> Object {
        self.w.object("RegistryIssuer", "", self.resource.name())
    }

    pub fn live_tokens(&self) -> Vec<DeployToken> {
        let mut tokens = self.w.gitlab().live_tokens(&self.group());
        tokens.retain(|token| token.created_by.is_some());
        tokens
    }

    pub async fn set_password(&self, password: Password) -> Result<Login> {
        let (secret, login, host) =
            (self.input(Kind::Copied), self.vendor.login(password), self.vendor.registry.host());
        self.w.secret(&login.password);
        patiently("the password is stored", async || {
            self.w.pull_secret(secret.namespace(), secret.name(), host, &login).await
        })
        .await?;
        Ok(login)
    }

    /// Brings the issuer, the namespaces and the resource in line with the fields of `self`.
    pub async fn apply(&self) -> Result<()> {
        let (w, home, name) = (self.w, self.resource.namespace(), self.resource.name());
        let manifest = |kind, metadata, spec| json!({"apiVersion": "regcred.dev/v1", "kind": kind, "metadata": metadata, "spec": spec});
        let path = if self.is_granted { self.group() } else { format!("{}/none", self.group()) };
        let issuer = json!({
            "gitlab": {"url": w.gitlab().url(), "apiTokenSecretRef": {"name": self.input(Kind::Issuer).name()}},
            "grants": [{"namespaces": {"names": [home]}, "paths": [path]}],
        });
        let is_plain = self.combination.form.is_pull_secret() && self.combination.adoption == Adoption::Off;
        patiently("the objects are applied", async || {
            w.apply(manifest("RegistryIssuer", json!({"name": name}), issuer.clone())).await?;
            for (namespace, is_wanted) in self.targets.iter().zip([true, self.has_second_target]) {
                let tenant = Some(home).filter(|_| is_wanted && self.combination.is_tenant);
                let consent = json!({
                    "regcred.dev/accept-from": tenant, "regcred.dev/accept-any-from": tenant.filter(|_| !is_plain),
                });
                w.object("Namespace", "", namespace).patch(json!({"metadata": {"annotations": consent}})).await?;
            }
            w.apply(manifest("RegistryCredential", json!({"namespace": home, "name": name}), self.spec())).await.map(drop)
        })
        .await
    }

    fn secret_type(&self) -> &'static str {
        match self.combination.form {
            Form::Eager | Form::OnDemand => "kubernetes.io/dockerconfigjson",
            Form::BasicAuth => "kubernetes.io/basic-auth",
            Form::Opaque => "Opaque",
        }
    }

    fn spec(&self) -> Value {
        let Combination { is_tenant, is_listed, form, adoption, retains, .. } = self.combination;
        let is_copied = |source: &Source| source.kind == Kind::Copied;
        let named = |source: &Source| merged(self.definition(source), json!({"name": source.name}));
        let first = if is_listed { format!("{}.", self.sources[0].name) } else { String::new() };
        let data =
            json!({"username": format!("$({first}username)"), "password": format!("$({first}password)")});
        let has_data = form == Form::Opaque || form == Form::BasicAuth && is_listed;
        let rotation = json!({"interval": if is_tenant { "1m" } else { "4s" }, "overlap": "4s"});
        let spec = json!({
            "source": (!is_listed).then(|| self.definition(&self.sources[0])),
            "sources": is_listed.then(|| self.sources.iter().map(named).collect::<Value>()),
            "rotation": (!self.sources.iter().all(is_copied)).then_some(rotation),
            "verify": self.sources.iter().any(is_copied).then(|| json!({"images": [self.vendor.image]})),
            "target": {
                "namespaces": {"names": if self.has_second_target || is_tenant { &self.targets[..] } else { &self.targets[..1] }},
                "secret": {
                    "name": self.secret_name,
                    "type": self.secret_type(),
                    "data": has_data.then_some(data),
                    "adopt": adoption != Adoption::Off,
                    "adoptionPolicy": (adoption == Adoption::Replace).then_some("Replace"),
                },
                "onDemand": (form == Form::OnDemand).then(|| json!({"enabled": true})),
            },
            "suspend": self.is_suspended,
            "deletionPolicy": if retains { "Retain" } else { "Delete" },
        });
        // Merging drops the fields that are null.
        merged(json!({}), spec)
    }

    fn definition(&self, Source { kind, project, aim, .. }: &Source) -> Value {
        let (secret, url) = (json!({"name": self.input(*kind).name()}), self.w.gitlab().url());
        let (url, path) = match aim {
            Aim::NewProject => (url, project.path.clone()),
            Aim::Misspelt => (url, format!("{}-misspelt", project.path)),
            // The two GitLabs have one host name, so the first goes by its address here.
            Aim::TwoHosts => {
                let url = url.replace(self.w.host(), &self.w.address().to_string());
                (self.vendor.gitlab.url(), format!("{url}/{}", project.path))
            }
        };
        match kind {
            Kind::OwnToken => json!({"gitlab": {"url": url, "project": path, "apiTokenSecretRef": secret}}),
            Kind::Issuer => json!({"gitlab": {"issuer": self.issuer().name(), "project": path}}),
            Kind::Copied => json!({"secret": secret}),
        }
    }
}
