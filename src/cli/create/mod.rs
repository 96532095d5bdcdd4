//! `regcred create`

mod cloud;
mod manifest;
mod sources;
#[cfg(test)]
mod tests;
mod vendor;

use anyhow::{Context, anyhow, bail};
use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Secret},
};
use kube::{
    ResourceExt,
    api::{DeleteParams, ObjectMeta, Patch, PostParams},
};

use super::{
    Outcome,
    common::{
        access::{self, LiveInputs},
        connection::{Connection, NamespaceArgs, patch_params, post_params},
        error::has_code,
        invocation,
        output::{self, Format, count},
        readiness::Readiness,
        resource::{self, Kind, Resource},
        self_rotate::{self, SelfRotateArgs},
        shell,
        token_check::{CheckArgs, Job},
        token_input,
        wait::{WaitArgs, Waited},
    },
};
use crate::{
    api::{Failure, ResourceKey, SourceId, TokenRef, names},
    cluster::references::parse,
    gitlab::GitLab,
    net::Net,
    registry::RegistryKey,
    source::{self, OpenRequest},
    util::{data::Data, token::Token},
};
use manifest::{Manifest, SpecArgs};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  regcred create gitlab -n shop --project team/app
  regcred create gitlab -n regcred-system --group team --to 'shop,review-*' < token.txt
  regcred create registries -n shop --issuer company --project teams/shop/cart --from-secret docker-hub
  regcred create company --new-issuer --url https://gitlab.com --to-labels team --grant 'teams/$(label:team)'
  regcred create ci -n ci --runner --project https://gitlab.example.com/team/app --tag docker
  regcred create ecr -n shop --ecr 123456789012.dkr.ecr.eu-west-1.amazonaws.com --service-account puller
  regcred create gitlab --project team/app --dry-run > credential.yaml

For GitLab it asks for an access token, or reads one from stdin. The token needs the api scope, and the
Maintainer role in a project or the Owner role in a group.")]
pub struct Args {
    #[command(flatten)]
    spec: SpecArgs,
    /// Print the manifest and do nothing else. It needs no token and no cluster
    #[arg(long)]
    dry_run: bool,
    /// The format of --dry-run [default: yaml]
    #[arg(short, long, value_name = "FORMAT", requires = "dry_run")]
    output: Option<Format>,
    #[command(flatten)]
    rotation: SelfRotateArgs,
    #[command(flatten)]
    wait: WaitArgs,
    #[command(flatten)]
    check: CheckArgs,
    #[command(flatten)]
    place: NamespaceArgs,
}

impl Args {
    /// The namespace to write to, if the flags settle that.
    fn namespace(&self) -> anyhow::Result<Option<&str>> {
        let (given, operators) = (self.place.explicit(), self.wait.operator_namespace());
        match given.filter(|given| *given != operators) {
            _ if !self.spec.new_issuer => Ok(given),
            Some(other) => bail!(
                "an issuer's Secret goes into the operator's namespace; if that is {other}, say so with --operator-namespace"
            ),
            None => Ok(Some(operators)),
        }
    }
}

pub async fn run(args: Args) -> anyhow::Result<Outcome> {
    let ca_bundle = args.check.access.ca_bundle()?;
    let net = args.check.access.net_trusting(ca_bundle.clone())?;
    if args.dry_run {
        let manifest = Manifest::new(&args.spec, args.namespace()?, ca_bundle)?;
        return print(&manifest, &args).map(|()| Outcome::Fine);
    }
    let mut connection = args.place.connect().await?;
    connection.namespace = args.namespace()?.map_or(connection.namespace, str::to_owned);
    let manifest = Manifest::new(&args.spec, Some(&connection.namespace), ca_bundle)?;
    // All that can be refused is found out before anyone is sent to fetch a token.
    let resource = rehearse(&connection, &manifest).await?;
    let config_map = unless_there(&connection, manifest.config_map.as_ref()).await?;
    if !args.check.skip_check {
        open_sources(&connection, &net, &resource).await.context("nothing was created")?;
    }
    let uses = resource.gitlab();
    let jobs: Vec<Job> =
        uses.iter().map(|gitlab| Job::of(resource.kind, gitlab)).collect::<Result<_, _>>()?;
    let Some((gitlab, job)) = uses.first().zip(jobs.first()) else {
        if args.rotation.is_given() {
            bail!("--self-rotate is for a GitLab API token, and {resource} would have none of its own");
        }
        let resource = write(&connection, &manifest, None, config_map).await?;
        return follow(&args, &connection, resource).await;
    };
    let (namespace, secret_name) = (&connection.namespace, gitlab.api_token.name.clone());
    let existing = connection.within::<Secret>(namespace).get_opt(&secret_name).await;
    let existing = existing.with_context(|| format!("cannot look for Secret {namespace}/{secret_name}"))?;
    let is_rotated = args.rotation.applies_to(gitlab.api_token, existing.as_ref())?;

    let token = match args.spec.sources.api_token_secret {
        Some(_) => access::stored_token(&connection, &connection.namespace, gitlab.api_token).await?,
        None => token_input::read(job)?,
    };
    let is_rotated = is_rotated
        && args.rotation.applies_to_token(&connection, &resource, gitlab.api_token, &token).await?;
    let mut secret = new_secret(&connection, gitlab.api_token, existing, &token)?;
    secret.iter_mut().for_each(|secret| args.rotation.annotate(secret));
    for (index, job) in jobs.iter().enumerate().filter(|_| !args.check.skip_check) {
        let checked = job.check(&GitLab::new(net.client(None)?, job.base.clone(), token.clone())).await;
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

    let resource = write(&connection, &manifest, secret.as_ref(), config_map).await?;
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
async fn open_sources(connection: &Connection, net: &Net, resource: &Resource) -> Result<(), Failure> {
    for spec in resource.source_specs() {
        let Some(source) = source::of(&spec).filter(|it| it.api_token().is_none() && it.issuer().is_none())
        else {
            continue;
        };
        let registries: Vec<_> =
            spec.registries.iter().filter_map(|key| RegistryKey::parse(key).ok()).collect();
        let id = &SourceId::new(&resource.key(), spec.name);
        let request = OpenRequest {
            ca_bundle: None,
            is_for_pods: true,
            ..OpenRequest::new("", id, &spec, &registries)
        };
        let (namespace, operator_namespace) = (resource.namespace(), names::DEFAULT_NAMESPACE);
        source.open(request, &mut LiveInputs { connection, namespace, operator_namespace, net }).await?;
    }
    Ok(())
}

/// Waits for the operator to act on a resource that was just created.
async fn follow(args: &Args, connection: &Connection, resource: Resource) -> anyhow::Result<Outcome> {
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
        return Ok(Outcome::Fine);
    }
    let judge = |_: &Resource, latest: &Resource, now| Readiness::of(latest, now).into();
    for Waited { resource, failure } in args.wait.until(connection, &[resource], judge).await? {
        if let Some(why) = failure {
            let status = connection.regcred(&format!("status {}", resource.arguments()));
            bail!(
                "{resource} is not ready: {why}\nIt stays, and the operator keeps trying. Follow it with:\n  {status}"
            );
        }
        output::say(success(&resource))?;
    }
    Ok(Outcome::Fine)
}

fn print(manifest: &Manifest, args: &Args) -> anyhow::Result<()> {
    output::print(manifest.render(args.output.unwrap_or(Format::Yaml))?)?;
    let resource = Resource::new(manifest.kind, manifest.resource.clone());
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

/// The resource as the API server would store it.
async fn rehearse(connection: &Connection, manifest: &Manifest) -> anyhow::Result<Resource> {
    let (kind, namespace) = (manifest.kind, &connection.namespace);
    let dry_run = PostParams { dry_run: true, ..post_params() };
    let error = match kind.api(connection, Some(namespace)).create(&dry_run, &manifest.resource).await {
        Ok(object) => return Ok(Resource::new(kind, object)),
        Err(error) => error,
    };
    let wanted = Resource::new(kind, manifest.resource.clone());
    let words = wanted.arguments();
    let about_namespace =
        matches!(&error, kube::Error::Api(status) if status.message.starts_with("namespaces "));
    Err(if has_code(&error, 409) {
        anyhow!(
            "{wanted} exists already. To give it a new API token, or to change it:\n  {}\n  {} edit {words}",
            connection.regcred(&format!("set-token {words}")),
            connection.kubectl()
        )
    } else if has_code(&error, 404) && about_namespace {
        anyhow!(
            "there is no namespace {namespace}; make it with: {} create namespace {namespace}",
            connection.kubectl()
        )
    } else if has_code(&error, 404) {
        resource::not_installed(connection)
    } else {
        anyhow::Error::new(error).context(format!("cannot create {wanted}"))
    })
}

/// The Secret to create; none if that very token is there already, as after an earlier `create`.
fn new_secret(
    connection: &Connection,
    at: &TokenRef,
    existing: Option<Secret>,
    token: &Token,
) -> anyhow::Result<Option<Secret>> {
    let (namespace, name) = (&connection.namespace, &at.name);
    let Some(mut existing) = existing else {
        return Ok(Some(Secret {
            metadata: ObjectMeta { name: Some(name.clone()), ..Default::default() },
            data: Some([(at.key.clone(), ByteString(token.expose().into()))].into()),
            ..Default::default()
        }));
    };
    let held = parse::token(&ResourceKey::new(namespace, name), &Data::of_secret(&mut existing), &at.key);
    if held.as_ref() == Ok(token) {
        return Ok(None);
    }
    bail!(
        "Secret {namespace}/{name} exists and holds something else. Use its token with --api-token-secret {name}, \
         or delete it first: {} delete secret {name} -n {namespace}",
        connection.kubectl()
    )
}

/// Annotates a Secret that was there before.
async fn opt_in(connection: &Connection, name: &str, rotation: &SelfRotateArgs) -> anyhow::Result<()> {
    let (namespace, mut patch) = (&connection.namespace, Secret::default());
    rotation.annotate(&mut patch);
    let patched =
        connection.within::<Secret>(namespace).patch(name, &patch_params(), &Patch::Merge(&patch)).await;
    patched.map(drop).with_context(|| format!("cannot turn on self-rotation in Secret {namespace}/{name}"))
}

/// The ConfigMap to create; none if that very bundle is there already.
async fn unless_there<'a>(
    connection: &Connection,
    wanted: Option<&'a ConfigMap>,
) -> anyhow::Result<Option<&'a ConfigMap>> {
    let Some(wanted) = wanted else { return Ok(None) };
    let (namespace, name) = (&connection.namespace, wanted.name_any());
    let existing = connection.within::<ConfigMap>(namespace).get_opt(&name).await;
    match existing.with_context(|| format!("cannot look for ConfigMap {namespace}/{name}"))? {
        None => Ok(Some(wanted)),
        Some(map) if (&map.data, &map.binary_data) == (&wanted.data, &wanted.binary_data) => Ok(None),
        Some(_) => bail!(
            "ConfigMap {namespace}/{name} exists and holds something else than --ca-file. Choose another name \
             for the credential, or delete it first: {} delete configmap {name} -n {namespace}",
            connection.kubectl()
        ),
    }
}

/// The resource goes last, so that the operator never finds it without its references.
async fn write(
    connection: &Connection,
    manifest: &Manifest,
    secret: Option<&Secret>,
    config_map: Option<&ConfigMap>,
) -> anyhow::Result<Resource> {
    let namespace = &connection.namespace;
    let secrets = connection.within::<Secret>(namespace);
    let mut made = Vec::new();
    if let Some(map) = config_map {
        let what = format!("ConfigMap {namespace}/{}", map.name_any());
        connection
            .within(namespace)
            .create(&post_params(), map)
            .await
            .with_context(|| format!("cannot create {what}"))?;
        made.push(what);
    }
    if let Some(secret) = secret {
        let what = format!("Secret {namespace}/{}", secret.name_any());
        secrets.create(&post_params(), secret).await.with_context(|| format!("cannot create {what}"))?;
        made.push(what);
    }
    let created =
        manifest.kind.api(connection, Some(namespace)).create(&post_params(), &manifest.resource).await;
    let refused = matches!(&created, Err(kube::Error::Api(status)) if matches!(status.code, 400 | 403 | 422));
    if let Some(secret) = secret.filter(|_| refused)
        && secrets.delete(&secret.name_any(), &DeleteParams::default()).await.is_err()
    {
        output::warn(format!("the API token is left in Secret {namespace}/{}", secret.name_any()));
    }
    let created = created.with_context(|| format!("cannot create the {}", manifest.kind))?;
    let resource = Resource::new(manifest.kind, created);
    let with = if made.is_empty() { String::new() } else { format!(", with {}", made.join(" and ")) };
    output::say(format!("Created {resource}{with}."))?;
    Ok(resource)
}

fn success(resource: &Resource) -> String {
    let (secret, status) = (resource.secret_name(), &resource.status);
    match (resource.kind, resource.served()) {
        (Kind::RunnerCredential, _) => format!(
            "Ready. The runner's token is in Secret {secret}. Give the gitlab-runner chart:\n  --set gitlabUrl={} \
             --set runners.secret={secret}",
            shell::quote(resource.gitlab().first().map_or("", |gitlab| gitlab.url))
        ),
        (Kind::RegistryIssuer, _) => {
            format!("Ready. A source names it with gitlab.issuer: {}.", resource.name())
        }
        (Kind::RegistryCredential, 0) => {
            "Ready, but no namespace matches yet. Each one that does will get the Secret.".to_owned()
        }
        (Kind::RegistryCredential, served) => format!(
            "Ready. New pods in {} can pull from {} with Secret {secret}.",
            count(served, "namespace"),
            status.registries.join(" and ")
        ),
    }
}
