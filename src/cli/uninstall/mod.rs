//! `regcred uninstall`
//!
//! The resources are deleted first, so that an operator, running now or back in a minute, works with
//! us and puts nothing back. Their finalizers go last, so that a run that fails can be repeated.

mod inventory;
mod listing;
mod release;
mod revoke;
mod saved_entries;

use std::{
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use anyhow::bail;
use k8s_openapi::api::apps::v1::Deployment;

use self::{
    inventory::Inventory,
    revoke::{Cleaner, Unrevoked},
};
use super::common::{
    AccessArgs, AnyResource, ClusterArgs, Connection, Exit, Liveness, OperatorState, Origins, Spinner,
    WaitStatus, access, cluster_id, condense, connection, count, error, output, values, wait,
};
use crate::{api::names, cluster::FINALIZER_DEADLINE};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  regcred uninstall
  regcred uninstall --keep-secrets --yes

It covers the whole cluster, and lists what it will remove before it asks. The Deployment, roles and
CustomResourceDefinitions are left to Helm or kubectl, which installed them.")]
pub struct Args {
    /// Leave the Secrets, their references, their tokens and the runners, no longer managed
    #[arg(long)]
    keep_secrets: bool,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// Call no GitLab or Harbor from here; unless the operator removes them, tokens expire and runners stay
    #[arg(long, help_heading = access::HEADING)]
    skip_gitlab: bool,
    #[command(flatten)]
    access: AccessArgs,
    /// The operator's namespace
    #[arg(long, value_name = "NAMESPACE", default_value = names::DEFAULT_NAMESPACE)]
    #[arg(value_parser = values::namespace_name, help_heading = connection::HEADING)]
    operator_namespace: String,
    /// The operator's --cluster-id, if it was given one [default: the UID of kube-system]
    #[arg(long, value_name = "ID", value_parser = values::cluster_id, help_heading = connection::HEADING)]
    cluster_id: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let net = args.access.net()?;
    let connection = args.cluster.connect().await?;
    let mut operator = find_operator(&connection, &args.operator_namespace).await?;
    let id_was_given = args.cluster_id.is_some();
    let cluster_id = &cluster_id(&connection, args.cluster_id.as_deref()).await?;
    let origins = &Origins::for_clean_up(&connection, &operator.namespace, net);
    let take_stock =
        async |operator: &_| Inventory::take(&connection, operator, cluster_id, args.keep_secrets).await;
    let shown = take_stock(&operator).await?;
    if shown.is_empty() {
        output::say(format!("There is nothing to remove in the cluster at {}.", connection.server))?;
        return say_what_stays(&connection, &operator).map(|()| Exit::Fine);
    }
    output::say(listing::describe(&shown, &connection.server, args.skip_gitlab, &operator))?;
    if !args.skip_gitlab {
        saved_entries::warnings(origins, &shown).await.iter().for_each(output::warn);
    }
    if !args.yes && !confirmed()? {
        output::note("Nothing was changed.");
        return Ok(Exit::Trouble);
    }

    let mut unfinished = release::delete_resources(&connection, &shown, args.keep_secrets).await?;
    if operator.state == OperatorState::Running {
        tokio::select! {
            waited = wait_for_operator(&connection, &unfinished) => unfinished = waited?,
            stopped = until_stopped(&connection, &args.operator_namespace) => operator = stopped,
        }
    }
    let mut left = take_stock(&operator).await?;
    // Some went without a finalizer. Their specs still say how to clean up after them.
    unfinished.retain(|resource| !left.has(resource));
    left.resources.extend(unfinished);
    if let Some(new) = left.resources.iter().find(|resource| !shown.has(resource)) {
        bail!(
            "{new} has appeared meanwhile. If Argo CD or Flux applies it, remove it from Git first; then run \
             this again"
        );
    }

    let progress = Spinner::start("Cleaning up at the providers");
    let cleaner = Cleaner { connection: &connection, origins, inventory: &left, cluster_id, id_was_given };
    let leftovers = if args.skip_gitlab { Vec::new() } else { cleaner.clear(&progress).await };
    let to_retry: Vec<_> = leftovers.iter().filter(|it| it.worth_retrying).map(|it| &it.owner).collect();
    let mut failures = release::release_copies(&connection, &left, &to_retry, &progress).await;
    if failures.is_empty() {
        failures = release::drop_records(&connection, &left, &to_retry).await;
    }
    drop(progress);

    condense(leftovers.iter().map(Unrevoked::remark)).iter().for_each(output::warn);
    failures.iter().take(listing::MOST_NAMES).for_each(|failure| output::warn(error::describe(failure)));
    if !failures.is_empty() {
        bail!("could not remove {}; mend that and run this again", count(failures.len(), "object"));
    }
    if !to_retry.is_empty() {
        bail!(
            "not all is gone from the providers, so the records of that are kept. Run this again when they can \
             be called, or with --skip-gitlab to leave it there"
        );
    }
    output::say(if leftovers.is_empty() {
        "Done."
    } else {
        "Done in the cluster, but not at the providers."
    })?;
    say_what_stays(&connection, &operator)?;
    Ok(if leftovers.is_empty() { Exit::Fine } else { Exit::Trouble })
}

/// Makes sure that the operator is in `namespace`. State Secrets say where API tokens are sent, so they are trusted
/// only in a namespace that the user has named. A Lease elsewhere, which anyone might have made, stops the command.
async fn find_operator(connection: &Connection, namespace: &str) -> anyhow::Result<Liveness> {
    let mut operator = Liveness::read(connection, namespace).await?;
    // Helm removes the operator's rights with its Deployment, so a pod that is stopping cannot release the Lease.
    if operator.pod.is_some() && connection.within::<Deployment>(namespace).get("regcred").await?.is_none() {
        operator.state = OperatorState::Down;
    }
    let Some(all) = Liveness::search(connection).await? else {
        bail!(
            "you may not list Leases in all namespaces; uninstalling takes a cluster administrator's rights"
        )
    };
    let running = all.iter().find(|other| other.state == OperatorState::Running);
    let likelier = running.or(all.first().filter(|_| operator.last_seen.is_none()));
    match likelier.filter(|other| operator.state != OperatorState::Running && other.namespace != namespace) {
        Some(Liveness { namespace: other, .. }) => bail!(
            "the operator seems to be in {other}, not in {namespace}. If that is so, add --operator-namespace \
             {other}; if not, delete the Lease {} there",
            names::LEASE
        ),
        None => Ok(operator),
    }
}

fn confirmed() -> anyhow::Result<bool> {
    if !io::stdin().is_terminal() {
        bail!("nothing was changed, as there is no terminal to ask on; add --yes to go ahead");
    }
    output::confirm("Go ahead?")
}

/// Returns the resources that the operator may not have cleaned up after.
async fn wait_for_operator(
    connection: &Connection,
    deleted: &[AnyResource],
) -> anyhow::Result<Vec<AnyResource>> {
    // After this deadline the operator drops a finalizer with the work undone, so take over just before it.
    let patience = FINALIZER_DEADLINE.to_std()?.saturating_sub(Duration::from_secs(5));
    let started = Instant::now();
    let judge = |_: &AnyResource, latest: Option<&AnyResource>, _| match latest {
        Some(resource) if release::has_our_finalizer(resource) => {
            WaitStatus::Waiting("cleaning up".to_owned())
        }
        _ => WaitStatus::Done,
    };
    let waited = wait::poll(connection, deleted, patience, judge).await?;
    let unfinished = Vec::from_iter(waited.into_iter().filter_map(|(it, failure)| failure.and(Some(it))));
    if !unfinished.is_empty() {
        let seconds = started.elapsed().as_secs();
        output::note(format!("The operator has not finished after {seconds}s; taking over."));
    }
    Ok(unfinished)
}

async fn until_stopped(connection: &Connection, namespace: &str) -> Liveness {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        match find_operator(connection, namespace).await {
            Ok(operator) if operator.state == OperatorState::Down => {
                output::note("The operator has stopped; taking over.");
                return operator;
            }
            _ => {}
        }
    }
}

fn say_what_stays(connection: &Connection, operator: &Liveness) -> anyhow::Result<()> {
    let (kubectl, namespace) = (connection.kubectl(), &operator.namespace);
    output::say(format!(
        "\nWhat Helm or kubectl installed is left to them. If it is still there:\n  {} uninstall regcred -n {namespace}    # or kubectl \
         delete, with the files that you applied\n  {kubectl} delete crd registrycredentials.regcred.dev \
         registryissuers.regcred.dev runnercredentials.regcred.dev\nSecrets with API tokens and other keys are yours, \
         and stay. Revoke those if nothing else uses them.",
        connection.helm()
    ))?;
    if operator.state == OperatorState::Running {
        output::say(
            "The operator is running, so its Lease and webhook certificate stay. Once it is gone, delete its \
             namespace or run this again.",
        )?;
    }
    Ok(())
}
