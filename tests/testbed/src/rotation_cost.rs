//! The requests of one scheduled rotation of a resource with one token and one copy.

use std::fmt;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::gitlab::Operation;
use crate::{OPERATOR_NAMESPACE, Operator, Project, World, eventually};

#[derive(Clone, Copy, Debug)]
pub struct RotationCost {
    /// All but watches and the Lease.
    pub api_server: usize,
    pub gitlab: usize,
    pub registry: usize,
}

impl RotationCost {
    pub const TARGET: usize = 8;

    /// Counts from one revocation to the next, as each server saw it. The operator
    /// must have a proxy, and nothing else to do.
    pub async fn measure(w: &World, operator: &Operator) -> Result<Self> {
        let (namespace, project) = (w.namespace("single").await?, w.project("single"));
        let rotation = json!({"lifetime": "2m", "interval": "5s", "overlap": "1s"});
        let spec = json!({"rotation": rotation, "target": {"namespaces": {"names": [namespace]}}});
        w.credential(OPERATOR_NAMESPACE, "single", &project, spec).await?.ready().await?;
        // On a busy machine a rotation may run into the next, or be slow enough for status to report on it.
        eventually("a rotation passes undisturbed", async || {
            let before = Totals::after_a_revocation(w, operator, &project).await?;
            let after = Totals::after_a_revocation(w, operator, &project).await?;
            let steps: Vec<usize> =
                after.steps.iter().zip(before.steps).map(|(after, before)| after - before).collect();
            ensure!(
                steps == [0, 1, 1, 1, 1, 1],
                "look-ups, mints, log-ins, revocations, copies and statuses: {steps:?}"
            );
            Ok(Self {
                api_server: after.cost.api_server - before.cost.api_server,
                gitlab: after.cost.gitlab - before.cost.gitlab,
                registry: after.cost.registry - before.cost.registry,
            })
        })
        .await
    }

    pub fn total(&self) -> usize {
        self.api_server + self.gitlab + self.registry
    }
}

impl fmt::Display for RotationCost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { api_server, gitlab, registry } = self;
        write!(f, "{api_server} to the API server, {gitlab} to GitLab, {registry} to the registry")
    }
}

struct Totals {
    cost: RotationCost,
    /// Look-ups, which a routine rotation needs none of, and the requests that it makes exactly once.
    steps: [usize; 6],
}

impl Totals {
    async fn after_a_revocation(w: &World, operator: &Operator, project: &Project) -> Result<Self> {
        use Operation::{CreateDeployToken, DeleteDeployToken, GetOwner, Login};
        let calls = |operation| w.gitlab().count(&project.path, operation);
        let revoked = calls(DeleteDeployToken);
        let revokes = async || (calls(DeleteDeployToken) > revoked).then_some(()).context("not yet");
        eventually("a token is revoked", revokes).await?;

        let proxy = operator.proxy();
        let cost = RotationCost {
            api_server: proxy.count(|it| it.verb != "watch" && it.resource != "leases"),
            gitlab: w.gitlab().requests("").len(),
            registry: w.registry().process().log().lines().filter(|line| line.contains(" HTTP/")).count(),
        };
        let copies = proxy.count(|it| it.is_write() && it.resource == "secrets" && it.name == "single");
        let statuses = proxy.count(|it| it.subresource == "status");
        let [lookups, mints, logins, revocations] =
            [GetOwner, CreateDeployToken, Login, DeleteDeployToken].map(calls);
        Ok(Self { cost, steps: [lookups, mints, logins, revocations, copies, statuses] })
    }
}
