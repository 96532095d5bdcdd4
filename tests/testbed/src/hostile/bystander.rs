//! A healthy resource whose tokens are so short-lived that any hold-up shows.

use futures::future::join_all;

use super::monitor::{Monitor, Observed};
use super::tenant::{create_namespace, ensure_no_clock_is_blamed, unique};
use super::{Input, Size, Tenant};
use crate::Launch;
use crate::prelude::*;

const LIFETIME: Duration = secs(20);

/// It is in the operator's namespace, and mints at the GitLab that the tenants use.
pub struct Bystander {
    w: World,
    resource: Object,
    monitor: Monitor,
}

impl Bystander {
    /// Watches it and the running operators from now on.
    pub async fn start(w: &World) -> Result<Self> {
        let name = unique("bystander");
        create_namespace(w, &name).await?;
        let rotation = json!({"lifetime": format!("{}s", LIFETIME.as_secs()), "interval": "8s"});
        let spec = json!({"rotation": rotation, "target": {"namespaces": {"names": [name]}}});
        let resource = w.credential(OPERATOR_NAMESPACE, &name, &w.project(&name), spec).await?;
        resource.ready().await?;
        w.webhook_works().await?;
        let monitor = Monitor::start(w, &name).await?;
        Ok(Self { w: w.clone(), resource, monitor })
    }

    /// Sets the inputs up one after another, restarts the only operator if one of them asks for that,
    /// and goes on as [`Self::beside`] does. The tenants are left in `tenants`.
    pub async fn meet(
        &self,
        inputs: &[Input],
        size: Size,
        successor: Launch,
        tenants: &mut Vec<Tenant>,
    ) -> Result<()> {
        for input in inputs {
            tenants.push(Tenant::set_up(&self.w, *input, size).await?);
        }
        if inputs.iter().any(|input| input.needs_restart()) {
            for operator in self.monitor.follow(Vec::new()) {
                operator.stop().await?;
            }
            let operator = successor.start().await?;
            operator.leading().await?;
            self.monitor.follow(vec![operator]);
        }
        self.beside(tenants).await
    }

    /// Checks each tenant's result, and lasts until every token from before has expired.
    pub async fn beside(&self, tenants: &[Tenant]) -> Result<()> {
        let checks = join_all(tenants.iter().map(Tenant::check));
        let (outcomes, ()) = tokio::join!(checks, tokio::time::sleep(LIFETIME + secs(1)));
        let blame = ensure_no_clock_is_blamed(&self.w, OPERATOR_NAMESPACE).await;
        let errors = outcomes.into_iter().chain([blame]).filter_map(Result::err);
        let errors: Vec<_> = errors.map(|error| format!("{error:#}")).collect();
        ensure!(errors.is_empty(), "{}", errors.join("\n\n"));
        Ok(())
    }

    pub fn observed(&self) -> Observed {
        self.monitor.observed()
    }

    pub async fn remove(self) -> Result<Observed> {
        let observed = self.monitor.observed();
        drop(self.monitor);
        self.resource.delete().await?;
        self.resource.gone().await?;
        self.w.object("Namespace", "", self.resource.name()).delete().await?;
        Ok(observed)
    }
}
