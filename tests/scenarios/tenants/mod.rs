//! No tenant can hurt another. `testbed::hostile` has the inputs, and the right result of each.
//!
//! Every input runs at its limit, beside a bystander that must keep a valid token under one Lease.

use testbed::gitlab::Operation;
use testbed::hostile::{Bystander, Input, Size};
use testbed::prelude::*;

/// Inputs share a world to save time. `--full` also gives each one its own, which tells whose a harm is.
pub fn scenarios() -> Vec<Scenario> {
    let mut groups: Vec<(&str, Vec<Input>)> = Vec::new();
    for input in Input::ALL {
        match groups.iter_mut().find(|(name, _)| *name == group(input)) {
            Some((_, inputs)) => inputs.push(input),
            None => groups.push((group(input), vec![input])),
        }
    }
    let together = groups.into_iter().map(|(name, inputs)| {
        let scenario = Scenario::own(move |w| nobody_else_notices(w, inputs.clone())).named(name);
        if name == LIGHT { scenario } else { scenario.heavy() }
    });
    let alone = Input::ALL.map(|input| {
        let scenario = Scenario::own(move |w| nobody_else_notices(w, vec![input]));
        let scenario = scenario.named(&format!("alone::{input:?}")).full_only();
        if group(input) == LIGHT { scenario } else { scenario.heavy() }
    });
    together.chain(alone).collect()
}

const LIGHT: &str = "implausible_replies_and_small_mishaps";

fn group(input: Input) -> &'static str {
    use Input::*;
    match input {
        FarDate | FarExpiry | HugeId | EmptyLogin | EndlessRetryAfter => LIGHT,
        TypoAfterDeadPasswords | ForgedCopy | ImmutableState => LIGHT,
        HugeServiceAccount | AccountGlobs | ConsentGlobs | HugePod => "large_objects",
        LargeReferences | TooManyResources | LargeMarkedSecrets => "large_objects",
        LongLists | DeadPasswords | RevokeInFlood | ForgedOwners | UnfinishedReviews => "floods",
    }
}

async fn nobody_else_notices(w: World, inputs: Vec<Input>) -> Result<()> {
    // Without the proxy, which is unoptimised and would set the pace.
    let operator = || w.operator().direct();
    operator().start().await?.leading().await?;
    let bystander = Bystander::start(&w).await?;
    let idle_mib = bystander.observed().peak_mib;
    let outcome = bystander.meet(&inputs, Size::Limit, operator(), &mut Vec::new()).await;
    let observed = bystander.observed();
    outcome.with_context(|| format!("the bystander: {observed}"))?;
    observed.ensure_unharmed(idle_mib)?;

    // GitLab bans an address for these, and the nodes often share the operator's.
    let mut failed = w.gitlab().requests("");
    failed.retain(|request| request.operation == Operation::Login && request.status == Some(401));
    let too_many = failed.windows(5).any(|five| (five[4].at - five[0].at).num_seconds() < 59);
    ensure!(!too_many, "of {} failed log-ins, five were within a minute", failed.len());
    Ok(())
}
