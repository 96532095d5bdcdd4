//! The operator's metrics. No label names a target namespace, so their number follows the resources'.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use k8s_openapi::api::core::v1::ObjectReference;
use parking_lot::Mutex;
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
        info::Info,
    },
    registry::{Metric, Registry},
};

use crate::{
    api::{Reason, ResourceKey, status::SourceStatus},
    gitlab,
    net::{Budget, Call},
};

type LabelSet<const N: usize> = [(&'static str, &'static str); N];
type ResourceLabels = [(&'static str, String); 3];
type WarningLabels = [(&'static str, String); 5];
type SourceLabels = [(&'static str, String); 4];

/// The gauges that each resource has, in the order of [`RESOURCE_GAUGES`].
#[derive(Clone, Copy)]
pub enum ResourceGauge {
    Ready,
    Suspended,
    CredentialExpiry,
    NextRotation,
    ApiTokenExpiry,
    Targets,
    TargetsSynced,
    PodsFailing,
    PodsInjectionMissed,
    IssuerResources,
}

const RESOURCE_GAUGES: [(&str, &str); 10] = [
    ("ready", "Whether the resource's Ready condition is true"),
    ("suspended", "Whether the resource is suspended"),
    ("credential_expiry_timestamp_seconds", "When the delivered credential expires"),
    ("credential_next_rotation_timestamp_seconds", "When the next token is due"),
    ("api_token_expiry_timestamp_seconds", "When the GitLab API token expires"),
    ("targets", "Namespaces that the resource selects"),
    ("targets_synced", "Selected namespaces that are as asked"),
    ("pods_failing", "Pending pods that cannot pull from the resource's registries"),
    ("pods_injection_missed", "Failing pods that should have been given the Secret at admission"),
    ("issuer_resources", "RegistryCredentials that name the issuer"),
];

/// The gauges that each item of `spec.sources` has.
const SOURCE_GAUGES: [(&str, &str); 3] = [
    ("source_ready", "Whether the source has a credential that works"),
    ("source_expiry_timestamp_seconds", "When the source's token expires"),
    ("source_next_rotation_timestamp_seconds", "When the source's next token is due"),
];

/// The gauges of each API token for which GitLab announces a limit.
const BUDGET_GAUGES: [(&str, &str); 2] = [
    ("gitlab_calls_remaining", "Calls that are left of the API token's tightest limit, until that resets"),
    ("gitlab_calls_usable_per_hour", "Calls an hour that rotation may make with the API token"),
];

pub struct Metrics {
    registry: Registry,
    resources: [Family<ResourceLabels, Gauge>; RESOURCE_GAUGES.len()],
    token_warnings: Family<WarningLabels, Gauge>,
    sources: [Family<SourceLabels, Gauge>; SOURCE_GAUGES.len()],
    mints: Family<LabelSet<2>, Counter>,
    revocations: Family<LabelSet<2>, Counter>,
    writes: Family<LabelSet<2>, Counter>,
    injections: Family<LabelSet<1>, Counter>,
    evictions: Family<LabelSet<1>, Counter>,
    provider_requests: Family<[(&'static str, String); 3], Counter>,
    gitlab_requests: Family<[(&'static str, String); 2], Counter>,
    gitlab_duration: Histogram,
    /// By the Secret of their API token. They are read at each scrape.
    budgets: Mutex<HashMap<ResourceKey, Weak<Budget>>>,
    budget_gauges: [Family<[(&'static str, String); 1], Gauge>; BUDGET_GAUGES.len()],
    injection_duration: Histogram,
    pub delivery_duration: Histogram,
    pub leader: Gauge,
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn outcome(succeeded: bool) -> (&'static str, &'static str) {
    ("outcome", if succeeded { "success" } else { "failure" })
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("regcred");
        let r = &mut registry;
        let seconds = |first, count| Histogram::new(exponential_buckets(first, 2.0, count));
        r.register("build", "The running version", Info::new([("version", env!("CARGO_PKG_VERSION"))]));
        let metrics = Self {
            resources: RESOURCE_GAUGES.map(|(name, help)| add(r, name, help, Family::default())),
            token_warnings: add(
                r,
                "api_token_warning",
                "An API token for which ApiTokenFresh is false",
                Family::default(),
            ),
            sources: SOURCE_GAUGES.map(|(name, help)| add(r, name, help, Family::default())),
            mints: add(r, "mints", "Attempts to create a token or runner", Family::default()),
            revocations: add(r, "revocations", "Attempts to delete a token or runner", Family::default()),
            writes: add(r, "writes", "Writes to pull Secrets and ServiceAccounts", Family::default()),
            injections: add(r, "injections", "Pods seen by the webhook", Family::default()),
            evictions: add(r, "evictions", "Attempts to evict a stuck pod", Family::default()),
            provider_requests: add(
                r,
                "provider_requests",
                "Calls to the API of any provider",
                Family::default(),
            ),
            gitlab_requests: add(r, "gitlab_requests", "Calls to GitLab's API", Family::default()),
            gitlab_duration: add(
                r,
                "gitlab_request_duration_seconds",
                "Time per call to GitLab",
                seconds(0.01, 11),
            ),
            budgets: Mutex::default(),
            budget_gauges: BUDGET_GAUGES.map(|(name, help)| add(r, name, help, Family::default())),
            injection_duration: add(
                r,
                "injection_duration_seconds",
                "The webhook's time per pod",
                seconds(0.000_031_25, 16),
            ),
            delivery_duration: add(
                r,
                "delivery_duration_seconds",
                "Time until a new credential was tried on every target",
                seconds(0.01, 15),
            ),
            leader: add(r, "leader", "Whether this replica leads", Gauge::default()),
            registry,
        };
        metrics.start_at_zero();
        metrics
    }
}

impl Metrics {
    /// A counter that first appears at one shows no increase.
    fn start_at_zero(&self) {
        for outcome in [outcome(true), outcome(false)] {
            for kind in [("kind", "RegistryCredential"), ("kind", "RunnerCredential")] {
                self.mints.get_or_create_owned(&[kind, outcome]);
                self.mints.get_or_create_owned(&[kind, ("outcome", "unknown")]);
                self.revocations.get_or_create_owned(&[kind, outcome]);
            }
            for object in ["secret", "serviceaccount"] {
                self.writes.get_or_create_owned(&[("object", object), outcome]);
            }
            self.evictions.get_or_create_owned(&[outcome]);
        }
        for outcome in ["injected", "skipped", "error"] {
            self.injections.get_or_create_owned(&[("outcome", outcome)]);
        }
    }

    pub fn encode(&self) -> Result<String, std::fmt::Error> {
        let (budgets, mut text) = (self.budgets.lock(), String::new());
        self.budget_gauges.iter().for_each(Family::clear);
        for (secret, budget) in budgets.iter() {
            let Some((remaining, usable)) = budget.upgrade().and_then(|it| it.reading()) else { continue };
            for (family, value) in self.budget_gauges.iter().zip([remaining.into(), usable as i64]) {
                family.get_or_create(&[("secret", secret.to_string())]).set(value);
            }
        }
        encode(&mut text, &self.registry)?;
        Ok(text)
    }

    /// `created` is `None` when the provider's answer was lost.
    pub fn mint(&self, kind: &'static str, created: Option<bool>) {
        self.mints.get_or_create(&[("kind", kind), created.map_or(("outcome", "unknown"), outcome)]).inc();
    }

    pub fn revocation(&self, kind: &'static str, succeeded: bool) {
        self.revocations.get_or_create(&[("kind", kind), outcome(succeeded)]).inc();
    }

    pub fn write(&self, object: &'static str, succeeded: bool) {
        self.writes.get_or_create(&[("object", object), outcome(succeeded)]).inc();
    }

    /// `outcome` is `injected`, `skipped` or `error`.
    pub fn injection(&self, outcome: &'static str, elapsed: Duration) {
        self.injections.get_or_create(&[("outcome", outcome)]).inc();
        self.injection_duration.observe(elapsed.as_secs_f64());
    }

    pub fn eviction(&self, succeeded: bool) {
        self.evictions.get_or_create(&[outcome(succeeded)]).inc();
    }

    pub fn provider_call(&self, call: Call) {
        let code = ("code", call.status.map_or("none".to_owned(), |status| status.to_string()));
        let (provider, operation) =
            (("provider", call.provider.to_owned()), ("operation", call.operation.to_owned()));
        if call.provider == gitlab::PROVIDER {
            self.gitlab_requests.get_or_create(&[operation.clone(), code.clone()]).inc();
            self.gitlab_duration.observe(call.elapsed.as_secs_f64());
        }
        self.provider_requests.get_or_create(&[provider, operation, code]).inc();
    }

    /// Reports the budget of the API token in that Secret, for as long as someone holds it.
    pub fn watch_budget(&self, secret: &ResourceKey, budget: &Arc<Budget>) {
        let mut budgets = self.budgets.lock();
        budgets.retain(|_, budget| budget.strong_count() > 0);
        budgets.insert(secret.clone(), Arc::downgrade(budget));
    }

    /// `user` is one of the resources that use the token.
    pub fn token_warning(
        self: &Arc<Self>,
        user: &ObjectReference,
        secret: &ResourceKey,
        reason: Reason,
    ) -> TokenWarning {
        let labels = [
            ("kind", user.kind.clone().unwrap_or_default()),
            ("resource_namespace", user.namespace.clone().unwrap_or_default()),
            ("resource_name", user.name.clone().unwrap_or_default()),
            ("secret", secret.to_string()),
            ("reason", reason.to_string()),
        ];
        self.token_warnings.get_or_create(&labels).set(1);
        TokenWarning { metrics: self.clone(), labels }
    }

    pub fn resource(self: &Arc<Self>, kind: &str, key: &ResourceKey) -> ResourceMetrics {
        let labels = [("kind", kind), ("resource_namespace", &key.namespace), ("resource_name", &key.name)];
        ResourceMetrics {
            metrics: self.clone(),
            labels: labels.map(|(name, value)| (name, value.to_owned())),
            sources: Vec::new(),
        }
    }
}

/// The series of one API token's warning. It goes when this is dropped.
pub struct TokenWarning {
    metrics: Arc<Metrics>,
    labels: WarningLabels,
}

impl Drop for TokenWarning {
    fn drop(&mut self) {
        self.metrics.token_warnings.remove(&self.labels);
    }
}

/// One resource's series. They go when this is dropped.
pub struct ResourceMetrics {
    metrics: Arc<Metrics>,
    labels: ResourceLabels,
    sources: Vec<SourceLabels>,
}

impl ResourceMetrics {
    pub fn set(&self, gauge: ResourceGauge, value: Option<i64>) {
        let family = &self.metrics.resources[gauge as usize];
        match value {
            Some(value) => _ = family.get_or_create(&self.labels).set(value),
            None => _ = family.remove(&self.labels),
        }
    }

    /// Replaces the series of its sources.
    pub fn set_sources(&mut self, sources: &[SourceStatus]) {
        let labelled = |source: &SourceStatus| {
            let [kind, namespace, name] = self.labels.clone();
            [kind, namespace, name, ("source", source.name.clone())]
        };
        let former = std::mem::replace(&mut self.sources, sources.iter().map(labelled).collect());
        for labels in former.iter().filter(|labels| !self.sources.contains(labels)) {
            self.metrics.sources.iter().for_each(|family| _ = family.remove(labels));
        }
        for (source, labels) in sources.iter().zip(&self.sources) {
            let [expiry, next] = [source.expires_at, source.next_rotation_at].map(|at| Some(at?.timestamp()));
            for (family, value) in self.metrics.sources.iter().zip([Some(source.ready.into()), expiry, next])
            {
                match value {
                    Some(value) => _ = family.get_or_create(labels).set(value),
                    None => _ = family.remove(labels),
                }
            }
        }
    }
}

impl Drop for ResourceMetrics {
    fn drop(&mut self) {
        self.set_sources(&[]);
        for family in &self.metrics.resources {
            family.remove(&self.labels);
        }
    }
}
