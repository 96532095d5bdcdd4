//! `regcred status`

mod access;
mod delivered;
mod report;
#[cfg(test)]
mod tests;
mod text;

use std::collections::BTreeSet;

use self::report::{StatusItem, StatusReport};
use super::common::{
    AnyResource, Exit, OperatorArgs, OperatorState, OutputArgs, Palette, ResourceKind, ResourceName,
    ScopeArgs, error, grants, invocation, output, resource,
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  regcred status -A
  regcred status gitlab -n shop
  regcred status registryissuer/company     Also which namespaces may ask it for what
  regcred status -A -o json

Exits 0 if all is well, 1 if something is not ready or the operator is down, 2 if it could not look.")]
pub struct Args {
    /// One credential or issuer, to show in full
    name: Option<ResourceName>,
    /// Exit with 1 also for a problem of a ready credential, such as an API token that expires soon
    #[arg(long)]
    fail_on_warnings: bool,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    scope: ScopeArgs,
    #[command(flatten)]
    operator: OperatorArgs,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let connection = args.scope.connect().await?;
    let (mut resources, issuers) =
        (resource::list(&connection).await?, resource::issuers(&connection).await?);
    let used: BTreeSet<&str> =
        resources.iter().flat_map(|it| it.sources(None)).filter_map(|it| it.issuer()).collect();
    let is_wanted = |issuer: &AnyResource| match &args.name {
        Some(name) => !resources.iter().any(|resource| name.means(resource)),
        None => connection.all_namespaces || used.contains(issuer.name()),
    };
    let issuers: Vec<AnyResource> = issuers.into_iter().filter(is_wanted).collect();
    resources.extend(issuers);
    let shown = match &args.name {
        Some(name) => resource::named(&resources, name, &connection)?,
        None => resources.iter().collect(),
    };
    let operator = args.operator.liveness(&connection).await?;
    let now = operator.now;
    let (mut issuers, items): (Vec<_>, _) = shown
        .into_iter()
        .map(|one| StatusItem::new(one, now))
        .partition(|item| item.kind == ResourceKind::RegistryIssuer);
    for issuer in issuers.iter_mut().filter(|_| args.name.is_some()) {
        let access = access::of_issuer(&connection, &issuer.name, &operator.namespace).await;
        issuer.access = access.inspect_err(|why| output::warn(error::describe(why))).ok();
    }
    let (delivered, grants) = match args.name.is_none() && !connection.all_namespaces {
        true => tokio::join!(
            delivered::find(&connection, &resources),
            grants::published(&connection, &connection.namespace)
        ),
        false => Default::default(),
    };
    let report = StatusReport { operator, items, issuers, delivered, grants };

    match args.output.format {
        Some(format) => format.print(&report)?,
        None if report.all().next().is_none() && report.delivered.is_empty() && report.grants.is_empty() => {
            output::note(format!(
                "No credentials in {}. To make one, see: {} create --help",
                connection.place(),
                invocation::program()
            ))
        }
        None if args.name.is_some() => output::print(text::in_full(&report, Palette::stdout())?)?,
        None => output::print(text::overview(&report, connection.all_namespaces, Palette::stdout())?)?,
    }
    if let Some(complaint) = report.operator.complaint(&connection) {
        output::warn(complaint);
    }
    let passes = |item: &StatusItem| item.ready && (item.problems.is_empty() || !args.fail_on_warnings);
    let fine = report.operator.state != OperatorState::Down && report.all().all(passes);
    Ok(if fine { Exit::Fine } else { Exit::Trouble })
}
