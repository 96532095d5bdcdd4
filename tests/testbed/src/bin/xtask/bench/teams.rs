//! One issuer that delivers to many teams, each with many namespaces, under the chart's own rights.

use testbed::prelude::*;

use super::Bench;
use super::ladder::Arrival;
use super::requests::{NAMESPACE, Step};
use super::rig::{RESOURCE, Rig};
use super::statistics::Race;

const NAMESPACES_PER_TEAM: usize = 25;
/// The resource whose rotations are timed. It reaches all teams' namespaces, so that a round is long enough to measure.
const TIMED: &str = "timed";
const ROUNDS: usize = 9;

pub struct Teams {
    pub teams: usize,
    pub namespaces: usize,
    /// Until every namespace was served.
    pub mints: usize,
    pub gitlab_calls: usize,
    pub arrivals: Vec<Arrival>,
    pub peak_mib: f64,
    /// Narrow rights against wide ones.
    pub rights: Race,
}

pub async fn measure(bench: &Bench) -> Result<Teams> {
    let (rig, teams) = (Rig::start(bench, "teams").await?, bench.scaled(40));
    let (w, group, namespaces) = (&rig.w, &rig.project.group, teams * NAMESPACES_PER_TEAM);
    rig.add_namespaces(0..namespaces, 1).await?;
    for team in 0..teams {
        w.gitlab().project(&format!("{group}/team-{team}/app"));
        let label = json!({"metadata": {"labels": {"team": format!("team-{team}")}}});
        let numbers = team * NAMESPACES_PER_TEAM..(team + 1) * NAMESPACES_PER_TEAM;
        rig.write(numbers, &[Step::patch(&format!("/api/v1/namespaces/{NAMESPACE}"), label)]).await?;
    }
    w.install_rights(&[RESOURCE, TIMED]).await?;
    let (operator, _) = rig.start_operator().await?;
    w.secret_with(OPERATOR_NAMESPACE, RESOURCE, json!({"token": rig.project.api_token})).await?;
    let grant = json!({"namespaces": {"selector": {}}, "paths": [format!("{group}/$(label:team)")], "deliver": {"secretName": RESOURCE}});
    let gitlab = json!({"url": w.gitlab().url(), "apiTokenSecretRef": {"name": RESOURCE}});
    let spec = json!({"gitlab": gitlab, "grants": [grant]});
    w.apply(json!({"apiVersion": "regcred.dev/v1", "kind": "RegistryIssuer", "metadata": {"name": RESOURCE}, "spec": spec})).await?;
    rig.synced(&operator, namespaces).await?;
    let (mints, gitlab_calls) =
        (w.gitlab().minted("").len(), w.gitlab().requests("").iter().filter(|it| it.is_api()).count());
    let last = w.object("ServiceAccount", &format!("n-{}", namespaces - 1), "default");
    eventually("each namespace is told its grants", async || {
        ensure!(last.get().await?["metadata"]["annotations"]["regcred.dev/grants"].is_string());
        Ok(())
    })
    .await?;
    rig.calm().await?;

    let (count, name) = (bench.scaled(300), "review-{n}");
    let create =
        Step::create("/api/v1/namespaces", json!({"metadata": {"name": name, "labels": {"team": "team-0"}}}));
    let job = json!({"numbers": 0..count, "create": create, "namespace": name, "secret": RESOURCE, "pause": millis(20)});
    let arrivals = rig.load(json!({"arrive": job})).await?;
    let peak_mib = operator.peak_mib()?;

    rig.resource(TIMED).await?;
    let copies = 2 * namespaces + count;
    rig.synced(&operator, copies).await?;
    operator.stop().await?;
    let mut rights = Race::default();
    for round in 1..=bench.rounds(ROUNDS) {
        let mut modes = [(&[][..], &mut rights.bare), (&[RESOURCE, TIMED], &mut rights.regcred)];
        modes.rotate_left(round % 2);
        for (secret_names, times) in modes {
            w.install_rights(secret_names).await?;
            let (operator, _) = rig.start_operator().await?;
            rig.synced(&operator, copies).await?;
            rig.level().await?;
            times.push(rig.deliver(&operator, rig.ask_for_rotation(TIMED)).await?.seconds);
            operator.stop().await?;
        }
        rig.say(format!(
            "round {round}: narrow {:.2} s, wide {:.2} s",
            rights.regcred[round - 1],
            rights.bare[round - 1]
        ));
    }
    Ok(Teams { teams, namespaces, mints, gitlab_calls, arrivals, peak_mib, rights })
}
