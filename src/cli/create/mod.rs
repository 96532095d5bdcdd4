//! `regcred create`

mod amend;
mod cloud;
mod manifest;
mod sources;
#[cfg(test)]
mod tests;
mod vendor;
mod writes;

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use self::{
    manifest::{NewResource, SpecArgs},
    writes::{rehearse, write},
};
use super::common::{
    AnyResource, AnySpec, Connection, Exit, NamespaceArgs, Origins, OutputFormat, Readiness, SelfRotateArgs,
    Spinner, TokenCheckArgs, TokenJob, WaitArgs, access, count, invocation, output, piped_token, read_token,
    registry_keys, self_rotate, shell,
};
use crate::{
    api::{Failure, ResourceKey, SourceId, TokenRef, names},
    cluster::references::parse,
    gitlab::GitLab,
    source::{self, Inputs, OpenRequest},
    util::{data::Data, token::Token},
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  regcred create gitlab -n shop --project team/app
  regcred create gitlab -n regcred-system --group team --to 'shop,review-*' < token.txt
  regcred create registries -n shop --issuer company --project teams/shop/cart --from-secret docker-hub
  regcred create company --new-issuer --url https://gitlab.com --to-labels team --grant 'teams/$(label:team)' \\
    --deliver gitlab
  regcred create ci -n ci --runner --project https://gitlab.example.com/team/app --tag docker
  regcred create ecr -n shop --ecr 123456789012.dkr.ecr.eu-west-1.amazonaws.com --service-account puller
  regcred create gitlab --project team/app --dry-run > credential.yaml

For GitLab it asks for an access token, or reads one from stdin. The token needs the api scope, and the
Maintainer role in a project or the Owner role in a group.

Run it again to correct the credential, or to add a source or a grant. What the flags do not mention stays.")]
pub struct Args {
    #[command(flatten)]
    spec: SpecArgs,
    /// Print the manifest and do nothing else. It needs no token and no cluster
    #[arg(long)]
    dry_run: bool,
    /// The format of --dry-run [default: yaml]
    #[arg(short, long, value_name = "FORMAT", requires = "dry_run")]
    output: Option<OutputFormat>,
    #[command(flatten)]
    rotation: SelfRotateArgs,
    #[command(flatten)]
    wait: WaitArgs,
    #[command(flatten)]
    check: TokenCheckArgs,
    #[command(flatten)]
    place: NamespaceArgs,
}

impl Args {
    /// The namespace to write to, if the flags settle that.
    fn namespace(&self) -> anyhow::Result<Option<&str>> {
        let (given, operators) = (self.place.namespace.as_deref(), self.wait.operator.namespace());
        match given.filter(|given| *given != operators) {
            _ if !self.spec.new_issuer => Ok(given),
            Some(other) => bail!(
                "an issuer's Secret goes into the operator's namespace; if that is {other}, say so with --operator-namespace"
            ),
            None => Ok(Some(operators)),
        }
    }
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let ca_bundle = access::read_ca_file(args.check.access.ca_file.as_deref())?;
    let net = access::local_net(args.check.access.allow_http, ca_bundle.clone())?;
    if args.dry_run {
        let manifest = NewResource::new(&args.spec, args.namespace()?, ca_bundle)?;
        return print(&manifest, &args).map(|()| Exit::Fine);
    }
    let mut connection = args.place.connect().await?;
    connection.namespace = args.namespace()?.map_or(connection.namespace, str::to_owned);
    let manifest = NewResource::new(&args.spec, Some(&connection.namespace), ca_bundle)?;
    // Whatever the cluster would refuse is found out before the user is asked for a token.
    let (resource, stored) = (manifest.as_resource(), rehearse(&connection, &manifest).await?);
    let origins = Origins::new(Ok(connection.clone()), args.wait.operator.namespace(), net);
    if !args.check.skip_check {
        open_sources(&origins, &resource).await.context("nothing was created")?;
    }
    let uses = resource.gitlab();
    let jobs: Vec<TokenJob> =
        uses.iter().map(|gitlab| TokenJob::of(resource.kind, gitlab)).collect::<Result<_, _>>()?;
    let Some((gitlab, job)) = uses.first().zip(jobs.first()) else {
        if args.rotation.is_given() {
            bail!("--self-rotate is for a GitLab API token, and {resource} would have none of its own");
        }
        let resource = write(&connection, &manifest, stored.is_some(), None).await?;
        return follow(&args, &connection, resource).await;
    };
    let (namespace, secret_name) = (&connection.namespace, gitlab.api_token.name.clone());
    let existing = connection.within::<Secret>(namespace).get(&secret_name).await;
    let existing = existing.with_context(|| format!("cannot look for Secret {namespace}/{secret_name}"))?;
    let is_rotated = args.rotation.applies_to(gitlab.api_token, existing.as_ref())?;

    // A stored token is sent on only to the GitLab that the resource sends it to already.
    let is_in_use = existing.is_some()
        && stored.iter().flat_map(AnyResource::gitlab).any(|it| {
            it.api_token == gitlab.api_token && it.destination.is_ok_and(|to| *to.base() == job.base)
        });
    let given = match args.spec.sources.api_token_secret {
        Some(_) => None,
        None if is_in_use => piped_token()?,
        None => Some(read_token(&job.base, &job.needs())?),
    };
    let token = match given {
        Some(token) => token,
        None => origins.inputs(namespace).token(gitlab.api_token).await?,
    };
    let is_rotated = is_rotated
        && args.rotation.applies_to_token(&connection, &resource, gitlab.api_token, &token).await?;
    let mut secret = new_secret(&connection, gitlab.api_token, existing, &token)?;
    secret.iter_mut().for_each(|secret| args.rotation.annotate(secret));
    for (index, job) in jobs.iter().enumerate().filter(|_| !args.check.skip_check) {
        let progress = Spinner::start(format!("Checking the API token at {}", job.base));
        let checked =
            job.check(&GitLab::new(origins.net.client(None)?, job.base.clone(), token.clone())).await;
        drop(progress);
        let checked = checked.context("nothing was created")?;
        if args.spec.needs_registry_from_gitlab() {
            checked.require_registry().context("nothing was created")?;
        }
        args.rotation.require_scope(&checked).context("nothing was created")?;
        checked.report(job)?;
        if !is_rotated && index + 1 == jobs.len() {
            checked.warn_of_expiry();
        }
    }

    let resource = write(&connection, &manifest, stored.is_some(), secret.as_ref()).await?;
    if args.rotation.is_given() {
        if secret.is_none() {
            opt_in(&connection, &secret_name, &args.rotation).await?;
        }
        self_rotate::announce(&secret_name);
    }
    follow(&args, &connection, resource).await
}

/// Checks the sources' fields and what they name in the cluster, as the operator will, and asks for no token.
/// An API token is checked apart, and a team may not read its issuer.
async fn open_sources(origins: &Origins, resource: &AnyResource) -> Result<(), Failure> {
    for spec in resource.source_specs(None) {
        if source::of(&spec).is_some_and(|it| it.api_token().is_none() && it.issuer().is_none()) {
            let (id, registries) = (&SourceId::new(&resource.key(), spec.name), registry_keys(&spec));
            let request = OpenRequest {
                ca_bundle: None,
                is_for_pods: true,
                ..OpenRequest::new("", id, &spec, &registries)
            };
            origins.open(&spec, request).await?;
        }
    }
    Ok(())
}

/// Waits for the operator to act on a resource that was just created.
async fn follow(args: &Args, connection: &Connection, resource: AnyResource) -> anyhow::Result<Exit> {
    let operator = args.wait.look_for_operator(connection).await?;
    if args.spec.reaches_out(resource.namespace()) && resource.namespace() != operator.namespace {
        output::warn(format!(
            "a credential outside {} serves another namespace only if that is annotated {}={}",
            operator.namespace,
            names::ACCEPT_FROM,
            resource.namespace()
        ));
    }
    if args.wait.no_wait {
        return Ok(Exit::Fine);
    }
    let judge = |_: &AnyResource, latest: &AnyResource, now| Readiness::of(latest, now).into();
    for (resource, failure) in args.wait.until(connection, &[resource], judge).await? {
        if let Some(why) = failure {
            let status = connection.regcred(&format!("status {}", resource.arguments()));
            bail!(
                "{resource} is not ready: {why}\nIt stays, and the operator keeps trying. Follow it with:\n  {status}"
            );
        }
        output::say(success(&resource))?;
    }
    Ok(Exit::Fine)
}

fn print(manifest: &NewResource, args: &Args) -> anyhow::Result<()> {
    output::print(manifest.render(args.output.unwrap_or(OutputFormat::Yaml))?)?;
    let resource = manifest.as_resource();
    if (args.spec.sources.api_token_secret.is_none() || args.rotation.is_given())
        && !resource.gitlab().is_empty()
    {
        let (name, flag) = match args.spec.new_issuer {
            true => (resource.arguments(), "--operator-namespace"),
            false => (resource.name().to_owned(), "-n"),
        };
        let namespace =
            args.namespace()?.filter(|it| !args.spec.new_issuer || *it != names::DEFAULT_NAMESPACE);
        let namespace = namespace.map(|namespace| format!(" {flag} {namespace}")).unwrap_or_default();
        let command =
            format!("{} set-token {name}{namespace}{}", invocation::program(), args.rotation.flag());
        output::note(format!("The API token is left out. Once this is applied, store it with: {command}"));
    }
    Ok(())
}

/// The Secret to create; none if that very token is there already, as after an earlier `create`.
fn new_secret(
    connection: &Connection,
    at: &TokenRef,
    existing: Option<Secret>,
    token: &Token,
) -> anyhow::Result<Option<Secret>> {
    let (namespace, name) = (&connection.namespace, &at.name);
    let Some(mut existing) = existing else { return Ok(Some(self_rotate::with_token(None, at, token))) };
    let held = parse::token(&ResourceKey::new(namespace, name), &Data::of_secret(&mut existing), &at.key);
    if held.as_ref() == Ok(token) {
        return Ok(None);
    }
    bail!(
        "Secret {namespace}/{name} exists and holds something else. Use its token with --api-token-secret {name}, \
         replace that with `regcred set-token`, or store the new one in a Secret of another name and give that to \
         --api-token-secret"
    )
}

/// Annotates a Secret that was there before.
async fn opt_in(connection: &Connection, name: &str, rotation: &SelfRotateArgs) -> anyhow::Result<()> {
    let (namespace, mut patch) = (&connection.namespace, Secret::default());
    rotation.annotate(&mut patch);
    let patched = connection.within::<Secret>(namespace).merge(name, json!(patch)).await;
    patched.map(drop).with_context(|| format!("cannot turn on self-rotation in Secret {namespace}/{name}"))
}

fn success(resource: &AnyResource) -> String {
    let (secret, status) = (resource.secret_name(), &resource.status);
    match (&resource.spec, resource.served()) {
        (AnySpec::Runner(spec), _) => format!(
            "Ready. The runner's token is in Secret {secret}. Give the gitlab-runner chart:\n  --set gitlabUrl={} \
             --set runners.secret={secret}",
            shell::quote(&spec.gitlab.url)
        ),
        (AnySpec::Issuer(spec), _) if spec.grants.iter().any(|grant| grant.deliver.is_some()) => {
            format!(
                "Ready. See which namespaces it serves with: {} status {}",
                invocation::program(),
                resource.arguments()
            )
        }
        (AnySpec::Issuer(_), _) => {
            format!("Ready. A source names it with gitlab.issuer: {}.", resource.name())
        }
        (_, 0) => "Ready, but no namespace matches yet. Each one that does will get the Secret.".to_owned(),
        (_, served) => {
            let (namespaces, registries) = (count(served, "namespace"), status.registries.join(" and "));
            format!("Ready. New pods in {namespaces} can pull from {registries} with Secret {secret}.")
        }
    }
}
