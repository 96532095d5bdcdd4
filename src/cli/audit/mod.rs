//! `regcred audit`: every pull Secret, what it holds, who uses it and what is wrong. It changes nothing.

mod cluster;
mod findings;
mod gitlab;
mod inspect;
mod inventory;
mod kind;
mod report;
mod suggest;
#[cfg(test)]
mod tests;
mod text;

use std::{path::PathBuf, time::Duration};

use anyhow::Context;
use serde_json::json;

use self::{inspect::Inspector, report::AuditReport, suggest::Suggestion};
use super::common::{
    Connection, Exit, Liveness, OperatorArgs, OutputArgs, OutputFormat, Palette, ScopeArgs, Spinner, access,
    count, output, read_token, shortened, values,
};
use crate::{
    api::Reason,
    gitlab::{BaseUrl, GitLab},
    net::Client,
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  regcred audit -A                                Every pull Secret, the worst first
  regcred audit -A --gitlab gitlab.example.com    Also learn when deploy tokens expire
  regcred audit -A --suggest > regcred.yaml       Write the resources that would replace them

It needs no operator, changes nothing and prints no password. It exits with 0 if all is well, 1 on
findings, and 2 if it could not look. With --suggest it exits with 0 once it has printed the resources.")]
pub struct Args {
    /// Print the resources that would replace the Secrets, in place of the report
    #[arg(long)]
    suggest: bool,
    /// Replace dead log-ins too. Their namespaces are granted whichever projects their workloads name
    #[arg(long, requires = "suggest")]
    include_dead: bool,
    /// Look up deploy tokens and projects in this GitLab, with an API token from a prompt or stdin
    #[arg(long, value_name = "URL")]
    gitlab: Option<String>,
    /// How long to go on asking registries. Each gets at most four dead passwords a minute
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = values::duration)]
    timeout: Duration,
    /// Certificates to trust when calling registries and GitLab, in PEM
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Log in to registries that speak only plain HTTP
    #[arg(long)]
    allow_http: bool,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    scope: ScopeArgs,
    #[command(flatten)]
    operator: OperatorArgs,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let ca_bundle = access::read_ca_file(args.ca_file.as_deref())?;
    let client = access::local_net(args.allow_http, ca_bundle.clone())?.client(None)?;
    let connection = args.scope.connect().await?;
    let existing = if args.suggest { Some(cluster::issuers(&connection).await?) } else { None };
    let gitlab = args.named_gitlab(&client).await?;

    let progress = Spinner::start("Reading Secrets");
    let mut inventory = cluster::read(&connection, args.operator.namespace(), &progress).await?;
    let now = connection.now().await?;
    Inspector::new(client, gitlab, args.suggest, now, args.timeout).run(&mut inventory, &progress).await;
    drop(progress);

    let report = AuditReport::new(&inventory, now);
    match (existing, args.output.format) {
        (Some(existing), format) => {
            let rights = &Liveness::read(&connection, args.operator.namespace()).await?.rights();
            let options = suggest::SuggestOptions { rights, include_dead: args.include_dead, ca_bundle };
            print_suggestion(Suggestion::new(&inventory, existing, &options)?, &report, format, &connection)?;
            return Ok(Exit::Fine);
        }
        (None, Some(format)) => format.print(&report)?,
        (None, None) => output::print(text::render(&report, connection.scope(), now, Palette::stdout())?)?,
    }
    Ok(if report.findings.is_empty() { Exit::Fine } else { Exit::Trouble })
}

/// Only the objects go to stdout, so that it can be applied as it is.
fn print_suggestion(
    suggestion: Suggestion,
    report: &AuditReport,
    format: Option<OutputFormat>,
    connection: &Connection,
) -> anyhow::Result<()> {
    let Suggestion { objects, new_api_tokens, replaced, left } = suggestion;
    if format == Some(OutputFormat::Json) {
        OutputFormat::Json.print(&json!({"apiVersion": "v1", "kind": "List", "items": objects}))?;
    } else {
        for object in &objects {
            output::print(format!("---\n{}", OutputFormat::Yaml.render(object)?))?;
        }
    }
    for (why, secrets) in left {
        let names = shortened(secrets.iter().map(ToString::to_string).collect(), 4).join(", ");
        output::warn(format!("not replaced: {names}. {why}"));
    }
    shortened(report.unchecked.clone(), 4).iter().for_each(|gap| output::warn(format!("not checked: {gap}")));
    match replaced {
        0 => output::note("There is nothing to apply."),
        _ => output::note(format!(
            "These replace {}. Read the grants, then apply them.",
            count(replaced, "Secret")
        )),
    }
    for (issuer, url) in new_api_tokens {
        let command = connection.regcred(&format!("set-token registryissuer/{issuer}"));
        output::note(format!("After that, store an API token of {url}: {command}"));
    }
    Ok(())
}

impl Args {
    async fn named_gitlab(&self, client: &Client) -> anyhow::Result<Option<GitLab>> {
        let Some(url) = &self.gitlab else { return Ok(None) };
        let base = BaseUrl::parse(url)?;
        let token = read_token(&base, "the scope read_api or api, and the Maintainer role")?;
        let gitlab = GitLab::new(client.clone(), base, token);
        match gitlab.api_token().await {
            // A fine-grained token may not read itself, and can still list deploy tokens.
            Err(failure) if failure.reason != Reason::Forbidden => {
                Err(failure).context("cannot use --gitlab")
            }
            _ => Ok(Some(gitlab)),
        }
    }
}
