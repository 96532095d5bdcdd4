//! The ServiceAccounts and pull Secrets that charts render, each in two versions.

use testbed::prelude::*;

use crate::credential::app::secret;
use crate::pods::support::{account, naming};

/// The Secret that regcred delivers or adopts.
pub const OURS: &str = "gitlab";
const KEY: &str = ".dockerconfigjson";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    /// The second version gains a list.
    AccountWithoutList,
    AccountWithEmptyList,
    AccountWithNullList,
    /// The second version loses its list.
    AccountWithOwnList,
    AccountThatListsOurs,
    /// The chart declares the ServiceAccount `default`, which exists already.
    DefaultAccount,
    /// The chart has a Secret of another name, with a job's token, and its pods name that.
    OwnSecret,
    AdoptedSecret,
    AdoptedStringData,
    /// Helm and Argo CD delete and create it at each deploy.
    AdoptedHook,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Version {
    First,
    Second,
}

impl Shape {
    pub const ALL: [Self; 10] = [
        Self::AccountWithoutList,
        Self::AccountWithEmptyList,
        Self::AccountWithNullList,
        Self::AccountWithOwnList,
        Self::AccountThatListsOurs,
        Self::DefaultAccount,
        Self::OwnSecret,
        Self::AdoptedSecret,
        Self::AdoptedStringData,
        Self::AdoptedHook,
    ];

    pub fn is_adopted(self) -> bool {
        matches!(self, Self::AdoptedSecret | Self::AdoptedStringData | Self::AdoptedHook)
    }

    pub fn account_name(self) -> &'static str {
        if self == Self::DefaultAccount { "default" } else { "app" }
    }

    pub fn secret_name(self) -> Option<&'static str> {
        self.is_adopted().then_some(OURS).or((self == Self::OwnSecret).then_some("from-the-chart"))
    }

    /// The names that the chart lists on its ServiceAccount.
    pub fn listed(self, version: Version) -> &'static [&'static str] {
        match (self, version) {
            (Self::AccountWithOwnList | Self::DefaultAccount, Version::First) => &["vendor"],
            (Self::AccountThatListsOurs, Version::First) => &[OURS],
            (Self::AccountThatListsOurs, Version::Second) => &["vendor", OURS],
            (Self::AccountWithoutList | Self::AccountWithEmptyList, Version::Second) => &["vendor"],
            (Self::AccountWithNullList | Self::DefaultAccount, Version::Second) => &["mirror", "vendor"],
            _ => &[],
        }
    }

    /// The log-in in the chart's Secret. It died with the job that deployed it.
    pub fn job_login(version: Version) -> Login {
        Login::new("gitlab-ci-token", format!("token-of-the-{version:?}-job"))
    }

    pub fn pod_spec(self) -> Value {
        let secrets = self.secret_name().map_or(json!({}), naming);
        merged(secrets, json!({"serviceAccountName": self.account_name()}))
    }

    pub fn objects(self, version: Version, namespace: &str, registry: &str) -> Vec<Value> {
        let mut account = account(namespace, self.account_name(), json!({}));
        match self.listed(version) {
            [] if self == Self::AccountWithNullList => account["imagePullSecrets"] = Value::Null,
            [] if self != Self::AccountWithEmptyList => {}
            names => account["imagePullSecrets"] = names.iter().map(|name| json!({"name": name})).collect(),
        }
        let config = Self::job_login(version).docker_config(registry).to_string();
        let secret = self.secret_name().map(|name| {
            let plain =
                secret(namespace, name, "kubernetes.io/dockerconfigjson", &[(KEY, config.as_bytes())]);
            let hook = json!({"annotations": {"helm.sh/hook": "pre-install,pre-upgrade,pre-rollback"}});
            match self {
                Self::AdoptedStringData => merged(plain, json!({"data": null, "stringData": {KEY: config}})),
                Self::AdoptedHook => merged(plain, json!({"metadata": hook})),
                _ => plain,
            }
        });
        secret.into_iter().chain([account]).collect()
    }
}
