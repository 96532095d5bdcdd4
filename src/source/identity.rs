//! Workload identity: getting a ServiceAccount's token to exchange at a provider, so that no key is stored.
//!
//! This is a security boundary. A token can be requested only for an account that [`Account::allow`] has passed, and
//! only with an [`Audience`] from a fixed list.

use std::{collections::BTreeMap, fmt, sync::Arc};

use async_trait::async_trait;
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use serde::Deserialize;
use url::{Host, Url};

use crate::{
    api::{Failure, Reason, ResourceKey, names},
    net,
    util::{data::Data, hash::digest, jwt, text::clean, token::Token},
};

pub const AWS_ROLE: &str = "eks.amazonaws.com/role-arn";
pub const AZURE_CLIENT: &str = "azure.workload.identity/client-id";
pub const AZURE_TENANT: &str = "azure.workload.identity/tenant-id";
pub const GOOGLE_ACCOUNT: &str = "iam.gke.io/gcp-service-account";
/// Annotations are cut to this length. It exceeds every valid value, so that a cut one is still refused.
const LONGEST_ANNOTATION: usize = 1024;

/// A ServiceAccount whose identity the resources of its namespace may use.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Account {
    key: ResourceKey,
    /// The annotations in which the clouds' own tools look for a role or client.
    annotations: BTreeMap<&'static str, String>,
}

impl Account {
    /// `annotations` is `None` for a ServiceAccount that does not exist.
    pub fn allow(
        key: &ResourceKey,
        annotations: Option<&Data>,
        is_operators_namespace: bool,
    ) -> Result<Self, Failure> {
        let (ResourceKey { namespace, name }, consent) = (key, names::IDENTITY);
        let annotate =
            format!("kubectl annotate serviceaccount {name} -n {namespace} {consent}=true --overwrite");
        let fault = match annotations {
            _ if is_operators_namespace && &**name == names::SERVICE_ACCOUNT => {
                "is the operator's own, which no resource may use. Make another for pulling.".to_owned()
            }
            None => format!("does not exist. Correct serviceAccountName, or create it and run: {annotate}"),
            Some(all) if all.get(consent) != Some(b"true") => {
                format!("does not let resources use its identity. To allow that, run: {annotate}")
            }
            Some(all) => {
                let value = |name| Some(clean(&String::from_utf8_lossy(all.get(name)?), LONGEST_ANNOTATION));
                let known = [AWS_ROLE, AZURE_CLIENT, AZURE_TENANT, GOOGLE_ACCOUNT].into_iter();
                let known = known.filter_map(|name| Some((name, value(name).filter(|it| !it.is_empty())?)));
                return Ok(Self { key: key.clone(), annotations: known.collect() });
            }
        };
        Err(Failure::new(Reason::IdentityNotAllowed, format!("ServiceAccount {key} {fault}")))
    }
}

/// Whom a token is good for. A resource supplies at most a part of a name that belongs to the receiver,
/// so no choice yields a token that the API server or another cloud accepts.
#[derive(Clone, Copy)]
pub enum Audience<'a> {
    Aws,
    Azure,
    /// A provider of a workload identity pool, as `projects/NUMBER/locations/…`.
    GoogleProvider(&'a str),
    /// The pool of this project's GKE clusters.
    Gke(&'a str),
    /// For a service whose URL the resource chooses.
    Host(&'a Url),
}

impl Audience<'_> {
    /// Ten minutes is the API server's minimum. Google gets an hour, since its token expires with the one that was
    /// exchanged.
    fn life_in_seconds(self) -> i64 {
        if matches!(self, Self::GoogleProvider(_) | Self::Gke(_)) { 3600 } else { 600 }
    }
}

impl fmt::Display for Audience<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Aws => f.write_str("sts.amazonaws.com"),
            Self::Azure => f.write_str("api://AzureADTokenExchange"),
            Self::GoogleProvider(name) => write!(f, "//iam.googleapis.com/{name}"),
            Self::Gke(project) => write!(f, "{project}.svc.id.goog"),
            Self::Host(url) => write!(f, "regcred.dev/{}", net::authority(url)),
        }
    }
}

/// The API server, as the operator or the command line reaches it.
#[async_trait]
pub trait TokenApi: Send + Sync {
    /// Calls kube's `create_token_request`. The reply holds a token, so it must not be logged.
    async fn create_token(
        &self,
        account: &ResourceKey,
        request: &TokenRequest,
    ) -> Result<TokenRequest, Failure>;
}

/// An allowed ServiceAccount, and the means to get its tokens.
#[derive(Clone)]
pub struct WorkloadIdentity {
    account: Account,
    api: Arc<dyn TokenApi>,
}

impl WorkloadIdentity {
    pub fn new(account: Account, api: Arc<dyn TokenApi>) -> Self {
        Self { account, api }
    }

    /// `name` is one of this module's constants.
    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.account.annotations.get(name).map(String::as_str)
    }

    /// For [`Provider::revision`](super::Provider::revision).
    pub fn revision(&self) -> u64 {
        digest(&self.account)
    }

    /// Requests a new token of the ServiceAccount from the API server.
    pub async fn assertion(&self, audience: Audience<'_>) -> Result<Assertion, Failure> {
        let key = &self.account.key;
        let spec = TokenRequestSpec {
            audiences: vec![audience.to_string()],
            expiration_seconds: Some(audience.life_in_seconds()),
            bound_object_ref: None,
        };
        let reply = self.api.create_token(key, &TokenRequest { spec, ..TokenRequest::default() }).await?;
        reply.status.and_then(|status| Assertion::new(Token::new(status.token), audience)).ok_or_else(|| {
            let message =
                format!("The API server gave no usable token for ServiceAccount {key}. Check its log.");
            Failure::new(Reason::InvalidReply, message)
        })
    }
}

/// A ServiceAccount's token, and the three claims that a provider matches.
pub struct Assertion {
    pub token: Token,
    pub issuer: String,
    pub subject: String,
    pub audience: String,
}

impl Assertion {
    fn new(token: Token, audience: Audience<'_>) -> Option<Self> {
        #[derive(Deserialize)]
        struct Claims {
            iss: String,
            sub: String,
        }

        let Claims { iss, sub } = jwt::claims(&token)?;
        Some(Self {
            token,
            issuer: clean(&iss, 300),
            subject: clean(&sub, 400),
            audience: audience.to_string(),
        })
    }

    #[cfg(test)]
    pub fn sample() -> Self {
        let [issuer, subject, audience] = ["ISSUER", "SUBJECT", "AUDIENCE"].map(String::from);
        Self { token: Token::new("assertion"), issuer, subject, audience }
    }

    /// The failure for an exchange that `host` refused. `cure` is a sentence on what to change there.
    pub fn rejected(&self, host: &str, said: &str, cure: &str) -> Failure {
        let Self { issuer, subject, audience, .. } = self;
        let is_internal = Url::parse(issuer).is_ok_and(|url| match url.host() {
            Some(Host::Domain(name)) => name.ends_with(".svc") || name.contains(".svc."),
            Some(Host::Ipv4(address)) => address.is_private() || address.is_loopback(),
            _ => false,
        });
        let internal = match (is_internal, audience.starts_with("//iam.googleapis.com/")) {
            (false, _) => "",
            (true, true) => {
                "That issuer cannot be reached from outside the cluster, so upload the output of `kubectl get --raw \
                 /openid/v1/jwks` to the provider, with --jwk-json-path. "
            }
            (true, false) => {
                "That issuer cannot be reached from outside the cluster. Publish its keys and set the API server's \
                 --service-account-issuer, as \"A cluster without a public issuer\" in the manual shows. "
            }
        };
        let message = format!(
            "{host} refused the token with issuer {issuer}, subject {subject} and audience {audience} ({said}). \
             {internal}{cure}"
        );
        Failure::new(Reason::IdentityRejected, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_issuer_inside_the_cluster_is_named_as_the_cause() {
        for (issuer, audience, cure) in [
            ("https://kubernetes.default.svc.cluster.local", "sts.amazonaws.com", "--service-account-issuer"),
            ("https://10.0.0.1:6443", "regcred.dev/quay.io", "--service-account-issuer"),
            ("https://kubernetes.default.svc", "//iam.googleapis.com/projects/1", "--jwk-json-path"),
            ("https://oidc.example.com", "sts.amazonaws.com", "(no). CURE"),
        ] {
            let assertion =
                Assertion { issuer: issuer.into(), audience: audience.into(), ..Assertion::sample() };
            let message = assertion.rejected("host", "no", "CURE").message;
            assert!(message.contains(cure), "{message}");
        }
    }

    fn allow(name: &str, annotations: &[(&str, &str)], is_operators: bool) -> Result<Account, Reason> {
        let data: Data = annotations.iter().map(|(key, value)| (*key, value.as_bytes())).collect();
        Account::allow(&ResourceKey::new("shop", name), Some(&data), is_operators).map_err(|it| it.reason)
    }

    #[test]
    fn only_an_account_that_consents_and_is_not_the_operators_may_be_used() {
        let consent = [(names::IDENTITY, "true")];
        assert!(allow("puller", &consent, true).is_ok() && allow("regcred", &consent, false).is_ok());
        assert_eq!(allow("regcred", &consent, true), Err(Reason::IdentityNotAllowed));
        for value in ["", "false", "True", "yes", "true "] {
            assert_eq!(allow("puller", &[(names::IDENTITY, value)], false), Err(Reason::IdentityNotAllowed));
        }
        assert_eq!(allow("puller", &[(AWS_ROLE, "arn")], false), Err(Reason::IdentityNotAllowed));
        assert!(Account::allow(&ResourceKey::new("shop", "puller"), None, false).is_err());
    }

    #[test]
    fn little_is_kept_of_the_annotations() {
        let long = "x".repeat(100_000);
        let all = [(names::IDENTITY, "true"), (AWS_ROLE, &*long), (AZURE_CLIENT, " "), ("other", "x")];
        let kept = allow("puller", &all, false).unwrap().annotations;
        assert_eq!(
            kept.iter().map(|(name, value)| (*name, value.len())).collect::<Vec<_>>(),
            [(AWS_ROLE, 1024)]
        );
    }

    #[test]
    fn a_chosen_url_never_yields_another_services_audience() {
        for (url, audience) in [
            ("https://Quay.io:443/path?x#y", "regcred.dev/quay.io"),
            ("https://sts.amazonaws.com", "regcred.dev/sts.amazonaws.com"),
            ("https://quay.io@kubernetes.default.svc:6443", "regcred.dev/kubernetes.default.svc:6443"),
        ] {
            assert_eq!(Audience::Host(&url.parse().unwrap()).to_string(), audience);
        }
    }
}
