//! Whether the operator runs, told from its Lease. A dead operator leaves every status as it was.

use anyhow::Context;
use chrono::{DateTime, TimeDelta, Utc};
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde::Serialize;

use super::{Connection, connection, shell, values, with_fields};
use crate::{
    api::{human_duration, names},
    cluster::utc,
    rules::rights::Rights,
};

/// Allows for a leader whose clock is a little behind the API server's.
const CLOCK_SLACK: TimeDelta = TimeDelta::seconds(5);

#[derive(clap::Args, Clone, Debug)]
pub struct OperatorArgs {
    /// The operator's namespace [default: regcred-system, else wherever its Lease is]
    #[arg(long, value_name = "NAMESPACE", value_parser = values::namespace_name)]
    #[arg(help_heading = connection::HEADING)]
    operator_namespace: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum OperatorState {
    Running,
    Down,
    /// The caller may not read the Lease.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Liveness {
    pub state: OperatorState,
    pub namespace: String,
    /// When the Lease was last renewed.
    pub last_seen: Option<DateTime<Utc>>,
    /// Its `--secret-names`, if its rights are narrow.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secret_names: Vec<String>,
    /// The pod that holds the Lease, if the chart's Deployment made it.
    #[serde(skip)]
    pub pod: Option<String>,
    /// The API server's time.
    #[serde(skip)]
    pub now: DateTime<Utc>,
}

impl OperatorArgs {
    /// The flag's value, or the default. Unlike [`Self::liveness`] it trusts no Lease, since anyone can make one.
    pub fn namespace(&self) -> &str {
        self.operator_namespace.as_deref().unwrap_or(names::DEFAULT_NAMESPACE)
    }

    pub async fn liveness(&self, connection: &Connection) -> anyhow::Result<Liveness> {
        let expected = Liveness::read(connection, self.namespace()).await?;
        if self.operator_namespace.is_some() || expected.state == OperatorState::Running {
            return Ok(expected);
        }
        Ok(match Liveness::search(connection).await? {
            Some(found) => {
                let freshest =
                    found.into_iter().max_by_key(|one| (one.state == OperatorState::Running, one.last_seen));
                freshest.unwrap_or(expected)
            }
            // The operator may be running in a namespace that the caller cannot see.
            None if expected.last_seen.is_none() => Liveness { state: OperatorState::Unknown, ..expected },
            None => expected,
        })
    }
}

impl Liveness {
    pub async fn read(connection: &Connection, namespace: &str) -> anyhow::Result<Self> {
        let now = connection.now().await?;
        match connection.within::<Lease>(namespace).get(names::LEASE).await {
            Ok(lease) => Ok(Self::judge(namespace, lease.as_ref(), now)),
            Err(error) if error.code == Some(403) => {
                Ok(Self { state: OperatorState::Unknown, ..Self::judge(namespace, None, now) })
            }
            Err(error) => Err(error).context("cannot read the operator's Lease"),
        }
    }

    /// Every Lease of our name in the cluster, if the caller may list them.
    pub async fn search(connection: &Connection) -> anyhow::Result<Option<Vec<Self>>> {
        let now = connection.now().await?;
        let params = with_fields(&format!("metadata.name={}", names::LEASE));
        let judge = |lease: &Lease| Self::judge(&lease.namespace().unwrap_or_default(), Some(lease), now);
        match connection.all::<Lease>().list(params).await {
            Ok(leases) => Ok(Some(leases.iter().map(judge).collect())),
            Err(error) if error.code == Some(403) => Ok(None),
            Err(error) => Err(error).context("cannot look for the operator's Lease"),
        }
    }

    fn judge(namespace: &str, lease: Option<&Lease>, now: DateTime<Utc>) -> Self {
        let spec = lease.and_then(|lease| lease.spec.clone()).unwrap_or_default();
        let last_seen = spec.renew_time.and_then(|time| utc(time.0));
        let term = TimeDelta::seconds(spec.lease_duration_seconds.unwrap_or_default().into());
        let holder = spec.holder_identity.filter(|holder| !holder.is_empty());
        let fresh = last_seen.is_some_and(|seen| now - seen <= term + CLOCK_SLACK);
        let state = if holder.is_some() && fresh { OperatorState::Running } else { OperatorState::Down };
        let listed = lease.and_then(|lease| lease.annotations().get(names::SECRET_NAMES));
        let secret_names =
            listed.into_iter().flat_map(|names| names.split(',')).flat_map(values::object_name).collect();
        let pod = holder.and_then(|holder| Some(holder.split_once('_')?.0.to_owned()));
        let pod = pod.filter(|pod| pod.starts_with("regcred-"));
        Self { state, namespace: namespace.to_owned(), last_seen, secret_names, pod, now }
    }

    pub fn rights(&self) -> Rights {
        Rights { operator_namespace: self.namespace.as_str().into(), secret_names: self.secret_names.clone() }
    }

    /// What is wrong and where to look, if the operator is down.
    pub fn complaint(&self, connection: &Connection) -> Option<String> {
        let evidence = match self.last_seen {
            Some(seen) => format!("last seen {} ago", human_duration(self.now - seen)),
            None => "it has never taken its Lease".to_owned(),
        };
        (self.state == OperatorState::Down).then(|| {
            format!(
                "the operator is not running ({evidence}), so nothing is renewed or delivered; look at: {} get \
                 pods -n {}",
                connection.kubectl(),
                shell::quote(&self.namespace)
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_held_and_fresh_lease_is_a_running_operator() {
        let state = |holder: &str, age: i64| {
            let spec = json!({
                "holderIdentity": holder, "leaseDurationSeconds": 15, "renewTime": "1970-01-01T00:01:40.000000Z",
            });
            let lease = serde_json::from_value(json!({"spec": spec})).unwrap();
            Liveness::judge("ops", Some(&lease), DateTime::from_timestamp(100 + age, 0).unwrap()).state
        };
        assert_eq!([-60, 0, 20].map(|age| state("a", age)), [OperatorState::Running; 3]);
        assert_eq!([state("a", 21), state("", 0)], [OperatorState::Down; 2]);
        assert_eq!(Liveness::judge("ops", None, Utc::now()).state, OperatorState::Down);
    }
}
