//! Watches break, go mute, expire or lag, and the operator never falls asleep.

use std::time::Instant;

use testbed::ApiProxy;
use testbed::prelude::*;

use super::rig::{Rig, calm, restless};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::own(every_connection_is_cut_twenty_times),
        Scenario::own(mute_watches_are_reopened_while_rotation_goes_on),
        Scenario::own(watches_that_end_at_once_back_off_and_resume),
        Scenario::own(a_throttled_watch_waits_as_long_as_it_is_told_and_resumes),
        Scenario::own(after_a_410_the_gap_is_made_up),
        Scenario::own(lagging_watches_cause_no_second_mint),
    ]
}

/// Makes a change that each of the main watches must bring, then waits for its effect.
async fn every_watch_works(w: &World, rig: &Rig, meanwhile: impl AsyncFnOnce() -> Result<()>) -> Result<()> {
    let late = w.namespace("shop-late").await?;
    let (first, second) = (&rig.namespaces[0], &rig.namespaces[1]);
    w.object("Namespace", "", &rig.namespaces[2]).annotate("note", "irrelevant").await?;
    w.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": first, "name": "late"}})).await?;
    rig.resource.patch(json!({"spec": {"target": {"secret": {"labels": {"late": "yes"}}}}})).await?;
    rig.copy(second).delete().await?;
    meanwhile().await?;
    eventually("the operator has noticed everything", async || {
        rig.token_in(&late).await?;
        ensure!(
            w.pull_secrets_of(first, "late").await? == [rig.resource.name()],
            "the account is not patched"
        );
        ensure!(rig.copy(second).get().await?["metadata"]["labels"]["late"] == "yes", "the label is missing");
        Ok(())
    })
    .await
}

async fn every_connection_is_cut_twenty_times(w: World) -> Result<()> {
    let operator = w.start_operator().await?;
    let rig = Rig::new(&w, restless()).await?;
    for _ in 0..20 {
        operator.proxy().cut();
        tokio::time::sleep(millis(fastrand::u64(50..1000))).await;
        ensure!(operator.get("/healthz").await?.0 == 200);
    }
    every_watch_works(&w, &rig, async || Ok(())).await?;
    rig.rotates().await?;
    rig.is_sound().await
}

async fn mute_watches_are_reopened_while_rotation_goes_on(w: World) -> Result<()> {
    let operator = w.start_operator().await?;
    let rig = Rig::new(&w, restless()).await?;
    // Delayed beyond the scenario, even reopened watches bring nothing: rotation needs none of them.
    let mute = operator.proxy().delay_watches(secs(3600));
    rig.rotates().await?;
    rig.rotates().await?;
    operator.proxy().stall_watches();
    drop(mute);

    every_watch_works(&w, &rig, async || Ok(())).await?;
    rig.is_sound().await
}

/// The lists of the kinds that are watched, since then.
fn lists_since(proxy: &ApiProxy, since: Instant) -> usize {
    let is_watched =
        |resource: &str| ["namespaces", "serviceaccounts", "registrycredentials"].contains(&resource);
    proxy.count(|it| it.verb == "list" && is_watched(&it.resource) && it.at > since)
}

/// When the watch of namespaces was opened, since then.
fn openings_since(proxy: &ApiProxy, since: Instant) -> Vec<Instant> {
    let watches = proxy.requests().into_iter().filter(|it| it.verb == "watch" && it.resource == "namespaces");
    watches.map(|it| it.at).filter(|at| *at > since).collect()
}

async fn watches_that_end_at_once_back_off_and_resume(w: World) -> Result<()> {
    let operator = w.start_operator().await?;
    let (rig, proxy, since) = (Rig::new(&w, calm()).await?, operator.proxy(), Instant::now());
    let fault = proxy.inject(|it| it.verb == "watch", Fault::EndAtOnce);
    proxy.cut();
    let openings = eventually("the watch is opened a seventh time", async || {
        Some(openings_since(proxy, since)).filter(|openings| openings.len() >= 7).context("not yet")
    })
    .await?;
    ensure!(openings[6] - openings[5] > secs(2), "the pause has not grown: {openings:?}");

    drop(fault);
    every_watch_works(&w, &rig, async || Ok(())).await?;
    ensure!(lists_since(proxy, since) == 0);
    rig.is_sound().await
}

async fn a_throttled_watch_waits_as_long_as_it_is_told_and_resumes(w: World) -> Result<()> {
    let operator = w.start_operator().await?;
    let (rig, proxy, since) = (Rig::new(&w, calm()).await?, operator.proxy(), Instant::now());
    let _fault =
        proxy.inject_once(|it| it.verb == "watch" && it.resource == "namespaces", Fault::Throttle(secs(8)));
    proxy.cut();
    every_watch_works(&w, &rig, async || Ok(())).await?;
    let openings = openings_since(proxy, since);
    ensure!(openings.len() >= 2 && openings[1] - openings[0] >= secs(8), "it did not wait: {openings:?}");
    ensure!(lists_since(proxy, since) == 0);
    rig.is_sound().await
}

async fn after_a_410_the_gap_is_made_up(w: World) -> Result<()> {
    let operator = w.start_operator().await?;
    let rig = Rig::new(&w, calm()).await?;
    let (proxy, stalled) = (operator.proxy(), Instant::now());
    proxy.stall_watches();
    let expire = async || {
        proxy.expire_watches();
        Ok(())
    };
    every_watch_works(&w, &rig, expire).await?;
    ensure!(proxy.count(|it| it.verb == "list" && it.resource == "secrets" && it.at > stalled) > 0);

    // A deletion alone: no event will ever tell of it, only its absence from the new list.
    let copy = rig.copy(&rig.namespaces[2]);
    rig.resource.ready().await?;
    proxy.stall_watches();
    copy.delete().await?;
    proxy.expire_watches();
    eventually("the copy returns", async || copy.get().await).await?;
    ensure!(rig.mints() == 1, "{} mints", rig.mints());
    rig.is_sound().await
}

async fn lagging_watches_cause_no_second_mint(w: World) -> Result<()> {
    let (first, second) = tokio::try_join!(w.start_operator(), w.start_operator())?;
    let _lag = [&first, &second].map(|operator| operator.proxy().delay_watches(secs(5)));
    let rig = Rig::new(&w, calm()).await?;
    rig.rotate().await?;
    // The successor's caches are five seconds behind what the leader has just done.
    w.leader().await?.stop().await?;
    w.leader().await?;
    rig.rotate().await?;
    throughout(secs(7), "two rotations took two mints", async || {
        ensure!(rig.mints() == 3, "{} mints in all", rig.mints());
        Ok(())
    })
    .await?;
    rig.is_sound().await
}
