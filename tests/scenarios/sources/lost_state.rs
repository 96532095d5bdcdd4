//! Without its state, a source keeps its entry, and its tokens can still be ended.

use testbed::gitlab::{self, Operation};
use testbed::prelude::*;

use super::{withdrawal::Team, *};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::own(a_source_whose_state_is_unreadable_or_lost_keeps_its_entry),
        Scenario::own(a_suspended_teams_tokens_can_be_ended_after_all_state_is_lost),
    ]
}

async fn delete_states(w: &World, suffix: &str) -> Result<()> {
    let states = w.list("Secret", OPERATOR_NAMESPACE, "regcred.dev/state=true").await?;
    let names = states.iter().map(|state| text(&state["metadata"]["name"]));
    for name in names.filter(|name| name.ends_with(suffix)) {
        w.object("Secret", OPERATOR_NAMESPACE, name).delete().await?;
    }
    Ok(())
}

async fn a_source_whose_state_is_unreadable_or_lost_keeps_its_entry(w: World) -> Result<()> {
    let operator = w.start_operator().await?;
    let Team { namespace, cart, base, resource, .. } = Team::new(&w).await?;
    let kept = w.logins(&namespace, NAME).await?[&cart.prefix].clone();
    let base_rotates_beside_it = async |request: &str| {
        let before = w.logins(&namespace, NAME).await?[&base.prefix].clone();
        resource.annotate("regcred.dev/rotate", &format!("source=base:{request}")).await?;
        let logins = eventually("the other source's new token is delivered", async || {
            let logins = w.logins(&namespace, NAME).await?;
            ensure!(logins[&base.prefix] != before);
            Ok(logins)
        })
        .await?;
        ensure!(logins.get(&cart.prefix) == Some(&kept), "the Secret holds {logins:?}");
        ensure!(w.registry().accepts(&kept).await?);
        Ok(())
    };

    operator.stop().await?;
    let proxy = w.api_proxy()?;
    let throttled = proxy.inject(|it| it.verb == "get" && it.name.ends_with(".cart"), Fault::Refuse(429));
    let operator = w.operator().through(&proxy).start().await?;
    source_says(&resource, "cart", "StateUnavailable").await?;
    base_rotates_beside_it("1").await?;
    drop(throttled);
    resource.ready().await?;
    ensure!(w.gitlab().minted(&cart.path).len() == 1);

    operator.stop().await?;
    delete_states(&w, ".cart").await?;
    let outage = w.gitlab().break_api(&cart.path, gitlab::Fault::Down);
    w.start_operator().await?;
    source_says(&resource, "cart", "Unreachable").await?;
    base_rotates_beside_it("2").await?;
    drop(outage);
    resource.ready().await
}

async fn a_suspended_teams_tokens_can_be_ended_after_all_state_is_lost(w: World) -> Result<()> {
    let operator = w.start_operator().await?;
    let team = Team::new(&w).await?;
    let Team { cart, base, resource, .. } = &team;
    resource.patch(json!({"spec": {"suspend": true}})).await?;
    resource.wait_for("Ready", "True", "Suspended").await?;
    operator.stop().await?;
    delete_states(&w, "").await?;
    w.excuse(Invariant::ValidToken);
    w.excuse(Invariant::NotRevokedEarly);
    team.keep_only_the_platforms_grant().await?;

    let path = base.path.clone();
    let is_listing =
        move |it: &gitlab::Request| it.operation == Operation::ListDeployTokens && it.concerns(&path);
    let unlisted = w.gitlab().inject(is_listing, gitlab::Fault::Crash);
    w.start_operator().await?;
    has_live_tokens(&w, cart, 0).await?;
    has_keys(&w, &team.namespace, NAME, &[&base.prefix]).await?;
    let token = w.gitlab().live_tokens(&base.path).pop().context("the granted token is gone")?;

    resource.annotate("regcred.dev/rotate", "revoke:leak").await?;
    eventually("status names the token that could not be ended", async || {
        let problems = resource.status().await?["problems"].take();
        ensure!(items(&problems).iter().any(|it| text(&it["message"]).contains(&token.name)), "{problems}");
        Ok(())
    })
    .await?;
    drop(unlisted);
    has_live_tokens(&w, base, 0).await?;
    ensure!([cart, base].iter().all(|project| w.gitlab().minted(&project.path).len() == 1));
    Ok(())
}
