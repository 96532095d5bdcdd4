//! Which hosts may get the cluster's secrets. A file can name any Secret that the caller may read, and any host
//! beside it, so a host that a file chose gets one only if the caller has named that host too. Pure.

use std::collections::BTreeSet;

use crate::{
    api::{Failure, Reason, SourceSpec, credential::Source},
    net::{authority, typed_url},
    registry::RegistryKey,
};

#[derive(clap::Args, Clone, Default)]
pub struct Recipients {
    /// Hosts that the manifests name, and that may get the cluster's Secrets and tokens; between commas
    #[arg(long = "send-secrets-to", value_name = "HOSTS", value_delimiter = ',', requires = "filename")]
    #[arg(value_parser = host_of_url)]
    hosts: Vec<String>,
}

/// What opening one source has brought together.
#[derive(Default)]
pub struct Exposure {
    /// The cluster's objects whose secrets it has read, such as `Secret shop/api`.
    secrets: BTreeSet<String>,
    /// The hosts that a file chose for it.
    hosts: BTreeSet<String>,
}

impl Recipients {
    /// Fails unless the source may be used.
    pub fn admit(&self, exposure: &Exposure) -> Result<(), Failure> {
        let unnamed = exposure.hosts.iter().filter(|host| !self.hosts.contains(host));
        let hosts = Vec::from_iter(unnamed.map(String::as_str)).join(",");
        let Some(secret) = exposure.secrets.first().filter(|_| !hosts.is_empty()) else { return Ok(()) };
        let message = format!(
            "The manifests point the cluster's {secret} at {hosts}, and nothing was sent there. If it is meant for \
             that, add --send-secrets-to {hosts}"
        );
        Err(Failure::new(Reason::HostNotAllowed, message))
    }
}

impl Exposure {
    pub fn add_secret(&mut self, object: String) {
        self.secrets.insert(object);
    }

    /// The hosts in a source of a file. Any other that it calls is its vendor's own, or is named by one of these.
    pub fn add_source(&mut self, spec: &SourceSpec) {
        // Without `..`, so that a new kind of source has to say where its secret goes.
        let Source { gitlab, harbor, quay, jfrog, secret: _, ecr, google, acr } = spec.source;
        let urls = [
            gitlab.as_ref().filter(|it| it.issuer.is_none()).map(|it| &it.url),
            harbor.as_ref().map(|it| &it.url),
            quay.as_ref().map(|it| &it.url),
            jfrog.as_ref().map(|it| &it.url),
        ];
        urls.into_iter().flatten().for_each(|url| self.add_url(url));
        let clouds = [
            ecr.as_ref().map(|it| &it.registry),
            google.as_ref().map(|it| &it.registry),
            acr.as_ref().map(|it| &it.registry),
        ];
        // A token that is minted with a secret is tried at each of `registries`, and is as good as a secret.
        self.hosts.extend(clouds.into_iter().flatten().chain(spec.registries).map(|key| {
            let key = RegistryKey::parse(key);
            key.map_or(UNREADABLE.to_owned(), |key| {
                key.host().strip_suffix(":443").unwrap_or(key.host()).to_owned()
            })
        }));
    }

    pub fn add_url(&mut self, url: &str) {
        self.hosts.insert(host_of_url(url).unwrap_or(UNREADABLE.to_owned()));
    }
}

/// Stands for a host that cannot be parsed. No flag can name it.
const UNREADABLE: &str = "an invalid address";

fn host_of_url(text: &str) -> Result<String, String> {
    typed_url(text).map(|url| authority(&url)).map_err(|cause| format!("that address {cause}"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::credential::RegistryCredentialSpec;

    /// The hosts that the caller is asked for, having named these.
    fn asked_for(spec: &Value, named: &[&str]) -> Option<String> {
        let spec: RegistryCredentialSpec = serde_json::from_value(spec.clone()).unwrap();
        let recipients = Recipients { hosts: named.iter().map(|host| host_of_url(host).unwrap()).collect() };
        let mut exposure = Exposure::default();
        exposure.add_source(&spec.source_named(None).unwrap());
        assert!(recipients.admit(&exposure).is_ok(), "a file's own secrets go where it says");
        exposure.add_secret("Secret shop/api".to_owned());
        Some(recipients.admit(&exposure).err()?.message.rsplit_once("--send-secrets-to ")?.1.to_owned())
    }

    #[test]
    fn each_host_that_a_file_chose_has_to_be_named() {
        let issued = json!({"gitlab": {"issuer": "company", "project": "a/b"}});
        let own = json!({"gitlab": {"project": "a/b", "apiTokenSecretRef": {"name": "api"}}});
        let acr = json!({"acr": {"registry": "x.azurecr.io/team", "serviceAccountName": "a"}});
        let quay = json!({"quay": {"url": "q.test:8443/page", "robot": "a+b", "serviceAccountName": "a"}});
        for (spec, hosts) in [
            (json!({"source": issued}), None),
            (json!({"source": issued, "registries": ["R.test:443/a"]}), Some("r.test")),
            (json!({"source": own, "registries": ["r.test"]}), Some("gitlab.com,r.test")),
            (json!({"source": {"secret": {"name": "a"}}, "registries": ["*.test"]}), Some("*.test")),
            (json!({"source": acr}), Some("x.azurecr.io")),
            (json!({"source": quay}), Some("q.test:8443")),
        ] {
            assert_eq!(asked_for(&spec, &["other.test", "q.test"]).as_deref(), hosts, "{spec}");
            assert_eq!(asked_for(&spec, &Vec::from_iter(hosts.iter().flat_map(|it| it.split(',')))), None);
        }
    }

    #[test]
    fn a_host_may_be_typed_as_a_url() {
        for typed in ["git.test", " Git.Test:443", "https://git.test/team/app"] {
            assert_eq!(host_of_url(typed).as_deref(), Ok("git.test"));
        }
        assert!(host_of_url("").is_err() && host_of_url(UNREADABLE).is_err());
    }
}
