//! Taking a grant away is certain, and nothing else takes anything away.

use testbed::gitlab::{self, Operation};
use testbed::prelude::*;

use super::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(suspension_and_a_hanging_call_hold_up_no_withdrawal),
        Scenario::shared(endless_edits_and_a_hanging_revocation_hold_up_no_withdrawal),
        Scenario::shared(a_withdrawal_empties_templated_keys_and_no_bad_template_holds_it_up),
        Scenario::shared(a_deleted_issuer_withdraws_nothing),
        Scenario::own(a_withdrawal_survives_kill_9_and_uninstall_revokes_the_rest),
    ]
}

/// A team whose resource pulls from its own project and from the platform's.
pub struct Team {
    company: Company,
    pub namespace: String,
    pub cart: Project,
    pub base: Project,
    pub resource: Object,
}

impl Team {
    pub async fn new(w: &World) -> Result<Self> {
        let company = Company::new(w).await?;
        let (namespace, cart, base) =
            (company.team(w, "shop").await?, w.project("shop/cart"), w.project("platform/os"));
        let sources = [company.source("cart", &*cart.path), company.source("base", &*base.path)];
        let resource = w.apply(manifest(&namespace, NAME, json!({"sources": sources}))).await?;
        resource.ready().await?;
        Ok(Self { company, namespace, cart, base, resource })
    }

    pub async fn keep_only_the_platforms_grant(&self) -> Result<()> {
        let mut grants = self.company.grants.clone();
        grants[0]["paths"] = json!([grants[0]["paths"][1]]);
        self.company.issuer.patch(json!({"spec": {"grants": grants}})).await
    }

    async fn has_lost_its_own_project(&self, w: &World) -> Result<()> {
        has_live_tokens(w, &self.cart, 0).await?;
        has_keys(w, &self.namespace, NAME, &[&self.base.prefix]).await?;
        source_says(&self.resource, "cart", "NotGranted").await?;
        eventually("status lists only the platform's registry", async || {
            ensure!(self.resource.status().await?["registries"] == json!([self.base.prefix]));
            Ok(())
        })
        .await?;
        ensure!(w.registry().accepts(&w.login(&self.namespace, NAME).await?).await?);
        Ok(())
    }
}

async fn suspension_and_a_hanging_call_hold_up_no_withdrawal(w: World) -> Result<()> {
    let team = Team::new(&w).await?;
    let Team { company, namespace, cart, base, resource } = &team;
    resource.patch(json!({"spec": {"suspend": true}})).await?;
    resource.wait_for("Ready", "True", "Suspended").await?;
    team.keep_only_the_platforms_grant().await?;
    team.has_lost_its_own_project(&w).await?;

    company.issuer.patch(json!({"spec": {"grants": company.grants}})).await?;
    resource.patch(json!({"spec": {"suspend": false}})).await?;
    resource.ready().await?;
    has_keys(&w, namespace, NAME, &[&cart.prefix, &base.prefix]).await?;

    // The tenant points the source at a call that never ends, with an API token of its own.
    let trap = w.project("trap");
    let _hang = w.gitlab().break_api(&trap.path, gitlab::Fault::Hang);
    w.secret_with(namespace, "own", json!({"token": trap.api_token})).await?;
    let own = json!({"url": w.gitlab().url(), "project": trap.path, "apiTokenSecretRef": {"name": "own"}});
    resource.patch(json!({"spec": {"sources": [{"name": "cart", "gitlab": own}]}})).await?;
    eventually("the call hangs", async || {
        ensure!(w.gitlab().count(&trap.path, Operation::GetOwner) > 0);
        Ok(())
    })
    .await?;
    w.excuse(Invariant::NotRevokedEarly);
    w.excuse(Invariant::ValidToken);
    w.object("Namespace", "", namespace).patch(json!({"metadata": {"labels": {"team": null}}})).await?;
    has_live_tokens(&w, cart, 0).await?;
    has_live_tokens(&w, base, 0).await?;
    has_keys(&w, namespace, NAME, &[]).await
}

async fn endless_edits_and_a_hanging_revocation_hold_up_no_withdrawal(w: World) -> Result<()> {
    let Team { namespace, cart, resource, .. } = Team::new(&w).await?;
    w.excuse(Invariant::NotRevokedEarly);
    w.excuse(Invariant::ValidToken);
    // The team's own server lists an expired token of the source's name, hangs on its deletion, and mints nothing.
    let (trap, name) = (w.project("trap"), w.gitlab().live_tokens(&cart.path).remove(0).name);
    let strikes = |operation: Operation, fault| {
        let path = trap.path.clone();
        w.gitlab().inject(move |it| it.operation == operation && it.concerns(&path), fault)
    };
    let listed = json!([{"id": 7, "name": name, "expires_at": "2020-01-01T00:00:00Z", "revoked": false}]);
    let _faults = [
        strikes(Operation::ListDeployTokens, gitlab::Fault::Json(200, listed)),
        strikes(Operation::DeleteDeployToken, gitlab::Fault::Hang),
        strikes(Operation::CreateDeployToken, gitlab::Fault::ReadOnly),
    ];
    w.secret_with(&namespace, "own", json!({"token": trap.api_token})).await?;
    let own = json!({"url": w.gitlab().url(), "project": trap.path, "apiTokenSecretRef": {"name": "own"}});
    resource.patch(json!({"spec": {"sources": [{"name": "cart", "gitlab": own}]}})).await?;
    eventually("the deletion hangs", async || {
        ensure!(w.gitlab().count(&trap.path, Operation::DeleteDeployToken) > 0);
        Ok(())
    })
    .await?;

    let keep_editing = async {
        for minutes in 1.. {
            resource.patch(json!({"spec": {"rotation": {"overlap": format!("{minutes}m")}}})).await?;
            tokio::time::sleep(secs(2)).await;
        }
        Ok(())
    };
    w.object("Namespace", "", &namespace).patch(json!({"metadata": {"labels": {"team": null}}})).await?;
    tokio::select! {
        edits = keep_editing => edits,
        ended = has_live_tokens(&w, &cart, 0) => ended,
    }
}

async fn a_withdrawal_empties_templated_keys_and_no_bad_template_holds_it_up(w: World) -> Result<()> {
    let team = Team::new(&w).await?;
    let Team { company, namespace, base, resource, .. } = &team;
    let templated = |data| json!({"spec": {"target": {"secret": {"data": data}}}});
    resource.patch(templated(json!({"cart": "$(cart.password)", "base": "$(base.password)"}))).await?;
    resource.ready().await?;
    let kept = w.secret_value(namespace, NAME, "base").await?;
    ensure!(!w.secret_value(namespace, NAME, "cart").await?.is_empty());
    team.keep_only_the_platforms_grant().await?;
    team.has_lost_its_own_project(&w).await?;
    ensure!(w.secret_value(namespace, NAME, "cart").await?.is_empty());
    ensure!(w.secret_value(namespace, NAME, "base").await? == kept);

    resource.patch(templated(json!({"base": "$(typo)"}))).await?;
    resource.wait_for("Ready", "False", "InvalidSpec").await?;
    w.excuse(Invariant::ValidToken);
    company.issuer.patch(json!({"spec": {"grants": []}})).await?;
    has_live_tokens(&w, base, 0).await
}

async fn a_deleted_issuer_withdraws_nothing(w: World) -> Result<()> {
    let Team { company, namespace, cart, resource, .. } = Team::new(&w).await?;
    let before = w.logins(&namespace, NAME).await?;
    company.issuer.delete().await?;
    resource.wait_for("Issued", "False", "IssuerNotFound").await?;
    resource.wait_for("Ready", "False", "IssuerNotFound").await?;
    ensure!(
        w.logins(&namespace, NAME).await? == before && w.registry().accepts(&before[&cart.prefix]).await?
    );

    company.apply(&w).await?;
    resource.wait_for("Issued", "True", "").await?;
    w.regcred().args(["rotate", NAME, "-n", &namespace, "--revoke"]).run().await?;
    ensure!(!w.registry().accepts(&before[&cart.prefix]).await?);
    Ok(())
}

async fn a_withdrawal_survives_kill_9_and_uninstall_revokes_the_rest(w: World) -> Result<()> {
    let operator = w.start_operator().await?;
    let team = Team::new(&w).await?;
    w.excuse(Invariant::ValidToken);
    w.excuse(Invariant::NotRevokedEarly);
    let is_revocation = |it: &gitlab::Request| it.operation == Operation::DeleteDeployToken;
    let unanswered = w.gitlab().inject(is_revocation, gitlab::Fault::Hang);
    team.keep_only_the_platforms_grant().await?;
    eventually("the revocation is under way", async || {
        ensure!(w.gitlab().count(&team.cart.path, Operation::DeleteDeployToken) > 0);
        Ok(())
    })
    .await?;
    operator.kill().await;
    drop(unanswered);
    ensure!(w.gitlab().live_tokens(&team.cart.path).len() == 1);

    // The 30 s include the wait for the dead leader's Lease.
    let operator = w.operator().spawn()?;
    team.has_lost_its_own_project(&w).await?;

    operator.stop().await?;
    let said = w.regcred().args(["uninstall", "--yes"]).flag("ca-file", w.ca_file()).run().await?;
    ensure!(said.contains("1 RegistryIssuer"), "{said}");
    ensure!(w.gitlab().live_tokens(&team.base.path).is_empty() && !team.company.issuer.exists().await?);
    ensure!(w.list("Secret", OPERATOR_NAMESPACE, "regcred.dev/state").await?.is_empty());
    Ok(())
}
