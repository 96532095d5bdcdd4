//! First delivery: a Secret is made in each namespace, and three ServiceAccounts come to name it.

use testbed::prelude::*;

use super::Bench;
use super::requests::{self, ACCOUNTS};
use super::rig::{RESOURCE, Rig};
use super::statistics::Race;

const ROUNDS: usize = 11;

pub struct FirstDelivery {
    pub namespaces: usize,
    pub race: Race,
    /// In the round with the most.
    pub writes: usize,
}

pub async fn measure(bench: &Bench) -> Result<FirstDelivery> {
    let (rig, namespaces) = (Rig::start(bench, "delivery").await?, bench.scaled(1_000));
    rig.add_namespaces(0..namespaces, ACCOUNTS.len()).await?;
    let mut result = FirstDelivery { namespaces, race: Race::default(), writes: 0 };
    for round in 1..=ROUNDS {
        let mut steps = vec![requests::create_bare_copy(&rig.project.prefix)];
        steps.extend(requests::name_bare_copy(true));
        rig.level().await?;
        let bare = rig.write(0..namespaces, &steps).await?;
        let mut undo = vec![requests::delete_bare_copy()];
        undo.extend(requests::name_bare_copy(false));
        rig.write(0..namespaces, &undo).await?;

        let (operator, _) = rig.start_operator().await?;
        rig.level().await?;
        let delivered = rig.deliver(&operator, async { rig.resource(RESOURCE).await.map(drop) }).await?;
        rig.say(format!("round {round} of {ROUNDS}: {:.2} s, bare {bare:.2} s", delivered.seconds));
        result.race.bare.push(bare);
        result.race.regcred.push(delivered.seconds);
        result.writes = result.writes.max(delivered.writes);
        if round < ROUNDS {
            let resource = rig.w.object("RegistryCredential", OPERATOR_NAMESPACE, RESOURCE);
            resource.delete().await?;
            resource.gone().await?;
            operator.stop().await?;
            rig.calm().await?;
        }
    }
    Ok(result)
}
