//! Google's names for registries, pools and service accounts. Pure.

use crate::{
    api::{
        Failure,
        google::{GkeCluster, GoogleSource},
    },
    source::{
        cloud::{is_label, is_number, malformed, needs_exactly_one},
        identity::Audience,
    },
    util::text,
};

/// The workload identity pool that trusts the cluster's ServiceAccount tokens.
pub enum Pool {
    /// As `projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/ID`.
    Provider(String),
    Gke(GkeCluster),
}

impl Pool {
    pub fn of(source: &GoogleSource) -> Result<Self, Failure> {
        match (&source.workload_identity_provider, &source.gke) {
            (Some(typed), None) => provider(typed).map(Self::Provider).ok_or_else(|| {
                let form = "projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/ID, with the \
                     project's number and not its ID";
                malformed("google.workloadIdentityProvider", form)
            }),
            (None, Some(gke)) if [&gke.project, &gke.location, &gke.cluster].iter().all(|it| is_label(it)) => {
                Ok(Self::Gke(gke.clone()))
            }
            (None, Some(_)) => Err(malformed("Each field of google.gke", "lower-case letters, digits and hyphens")),
            _ => Err(needs_exactly_one("google.workloadIdentityProvider", "google.gke")),
        }
    }

    /// The audience that the ServiceAccount's token must have.
    pub fn audience(&self) -> Audience<'_> {
        match self {
            Self::Provider(name) => Audience::GoogleProvider(name),
            Self::Gke(gke) => Audience::Gke(&gke.project),
        }
    }

    /// The `audience` parameter of the token exchange.
    pub fn target(&self) -> String {
        let audience = self.audience();
        match self {
            Self::Provider(_) => audience.to_string(),
            Self::Gke(GkeCluster { project, location, cluster }) => format!(
                "identitynamespace:{audience}:https://container.googleapis.com/v1/projects/{project}/locations/{location}/clusters/{cluster}"
            ),
        }
    }
}

/// Parses a provider's name, with or without the prefixes that the console and credential files show.
fn provider(typed: &str) -> Option<String> {
    let typed = text::trim(typed).trim_start_matches("https:").trim_matches('/');
    let name = typed.strip_prefix("iam.googleapis.com/").unwrap_or(typed);
    let ["projects", project, "locations", "global", "workloadIdentityPools", pool, "providers", id] =
        name.split('/').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    (is_number(project) && is_label(pool) && is_label(id)).then(|| name.to_owned())
}

pub fn is_registry(host: &str) -> bool {
    let regional = host.strip_prefix("docker.").and_then(|rest| rest.strip_suffix(".rep.pkg.dev"));
    host == "gcr.io"
        || regional.is_some_and(is_label)
        || ["-docker.pkg.dev", ".gcr.io"].iter().any(|end| host.strip_suffix(end).is_some_and(is_label))
}

/// Strict, because the address becomes part of a URL's path.
pub fn is_service_account(email: &str) -> bool {
    let parts = email.strip_suffix(".gserviceaccount.com").and_then(|rest| rest.split_once('@'));
    parts.is_some_and(|(name, domain)| is_label(name) && domain.split('.').all(is_label))
}
