//! `regcred set-token`

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::Secret;

use super::common::{
    AnyResource, CheckedToken, Connection, Exit, GitLabUse, GroupRoles, NamespaceArgs, OperatorArgs, Origins,
    ResourceName, SelfRotateArgs, Spinner, TokenCheckArgs, TokenJob, count, output, read_token, resource,
    self_rotate,
};
use crate::{
    api::{CaBundleRef, TokenRef, self_rotation::manager},
    cluster::ApiError,
    gitlab::GitLab,
    source::Inputs,
    util::token::Token,
};

/// With more jobs than this, a role in a group stands for each project in it.
const CHECKED_SINGLY: usize = 5;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  regcred set-token gitlab -n shop                Asks for the token
  regcred set-token gitlab -n shop < token.txt
  regcred set-token gitlab -n shop --self-rotate 720h
  regcred set-token registryissuer/company

The token goes into the Secret that the credential names. If the check fails, the old one stays.")]
pub struct Args {
    /// The credential or issuer
    name: ResourceName,
    /// The item of its spec.sources, if they do not all read one Secret
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
    #[command(flatten)]
    operator: OperatorArgs,
    #[command(flatten)]
    rotation: SelfRotateArgs,
    #[command(flatten)]
    check: TokenCheckArgs,
    #[command(flatten)]
    place: NamespaceArgs,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let mut connection = args.place.connect().await?;
    let (mut resources, issuers) =
        (resource::list(&connection).await?, resource::issuers(&connection).await?);
    if !resources.iter().any(|it| args.name.means(it)) && issuers.iter().any(|it| args.name.means(it)) {
        args.operator.namespace().clone_into(&mut connection.namespace);
        resources = resource::list(&connection).await?;
    }
    if connection.namespace == args.operator.namespace() {
        resources.extend(issuers);
    }
    let found = resource::named(&resources, &args.name, &connection)?;
    let [resource] = found[..] else {
        let choices = Vec::from_iter(found.iter().map(|resource| resource.arguments()));
        bail!("several credentials have that name; give one of: {}", choices.join(", "))
    };
    let gitlab = chosen_use(resource, args.source.as_deref())?;
    let job = TokenJob::of(resource.kind, &gitlab).with_context(|| format!("{resource} is not valid"))?;
    let users = users_of(gitlab.api_token, &job, &resources)?;
    let origins = Origins::new(Ok(connection.clone()), args.operator.namespace(), args.check.access.net()?);
    let at = format!("Secret {}/{}", connection.namespace, gitlab.api_token.name);
    let existing = connection.within::<Secret>(&connection.namespace).get(&gitlab.api_token.name).await;
    let existing = existing.with_context(|| format!("cannot read {at}"))?;
    let is_rotated = args.rotation.applies_to(gitlab.api_token, existing.as_ref())?;

    let token = read_token(&job.base, &job.needs())?;
    let is_rotated =
        is_rotated && args.rotation.applies_to_token(&connection, resource, gitlab.api_token, &token).await?;
    if !args.check.skip_check {
        let (mut checks, mut groups) = (Vec::new(), GroupRoles::default());
        let progress = Spinner::start(format!("Checking the API token at {}", job.base));
        for (number, (user, ca_bundle, job)) in users.iter().enumerate() {
            let client = origins.inputs(&connection.namespace).client(*ca_bundle).await?;
            let gitlab = GitLab::new(client, job.base.clone(), token.clone());
            if users.len() > CHECKED_SINGLY && groups.cover(job, &checks, &gitlab).await {
                continue;
            }
            progress.set(format!("Checking the API token for {user} ({} of {})", number + 1, users.len()));
            let refused = || match user.key() == resource.key() && user.kind == resource.kind {
                true => "the token was not stored".to_owned(),
                false => format!("the token was not stored, since {user} reads the same Secret"),
            };
            checks.push(job.check(&gitlab).await.with_context(refused)?);
        }
        drop(progress);
        if let Some((checked, others)) = checks.split_first() {
            args.rotation.require_scope(checked).context("the token was not stored")?;
            checked.report(&job)?;
            if users.len() > 1 {
                output::say(format!(
                    "It can also do {} for which that Secret is read.",
                    count(users.len() - 1, "other job")
                ))?;
            }
            others.iter().for_each(CheckedToken::warn_of_deletion);
            if !is_rotated {
                checked.warn_of_expiry();
            }
        }
    }

    let stored = store(&connection, gitlab.api_token, &token, &args.rotation).await;
    let stored = stored.with_context(|| format!("cannot store the token in {at}"))?;
    let status = connection.regcred(&format!("status {}", resource.arguments()));
    output::say(format!("Stored it in {at}. The operator takes it up at once:\n  {status}"))?;
    if is_rotated {
        self_rotate::announce(&gitlab.api_token.name);
    }
    if let Some(manager) = manager(&stored, &gitlab.api_token.key) {
        output::warn(format!(
            "{manager} manages that Secret and may put the old token back; change it there too"
        ));
    }
    Ok(Exit::Fine)
}

fn chosen_use<'a>(resource: &'a AnyResource, source: Option<&str>) -> anyhow::Result<GitLabUse<'a>> {
    resource.require_source(source)?;
    let mut uses = resource.gitlab().into_iter().filter(|it| source.is_none() || it.source == source);
    let Some(first) = uses.next() else {
        let issuer = resource.sources(source).into_iter().find_map(|source| source.issuer());
        let hint = issuer
            .map(|name| format!(" of its own; its issuer's is set with: set-token registryissuer/{name}"));
        let copied =
            resource.copied_secret(source).map(|name| format!("; change its source, the Secret \"{name}\""));
        bail!("{resource} uses no GitLab API token{}", hint.or(copied).unwrap_or_default());
    };
    if let Some(other) = uses.find(|other| other.api_token != first.api_token) {
        let [first, other] = [first, other].map(|it| it.source.unwrap_or_default());
        bail!(
            "the sources {first} and {other} of {resource} have different API tokens; choose with --source"
        );
    }
    Ok(first)
}

type User<'a> = (&'a AnyResource, Option<&'a CaBundleRef>, TokenJob);

/// The resources that will send whatever is stored at `at`, one for each different job.
fn users_of<'a>(
    at: &TokenRef,
    job: &TokenJob,
    resources: &'a [AnyResource],
) -> anyhow::Result<Vec<User<'a>>> {
    let mut users: Vec<User> = Vec::new();
    let uses = resources.iter().flat_map(|user| user.gitlab().into_iter().map(move |gitlab| (user, gitlab)));
    for (user, gitlab) in uses.filter(|(_, gitlab)| gitlab.api_token == at) {
        let Ok(other) = TokenJob::of(user.kind, &gitlab) else { continue };
        if other.base != job.base {
            bail!(
                "{user} reads the same Secret, and would send a token for {} to {}; give one of the two a Secret \
                 of its own in apiTokenSecretRef",
                job.base,
                other.base
            );
        }
        if users.iter().all(|(.., known)| *known != other) {
            users.push((user, gitlab.ca_bundle, other));
        }
    }
    users.sort_by_key(|(.., other)| other != job);
    Ok(users)
}

/// Reads the Secret afresh, since the prompt may have taken long, and leaves its other keys as they are.
async fn store(
    connection: &Connection,
    at: &TokenRef,
    token: &Token,
    rotation: &SelfRotateArgs,
) -> Result<Secret, ApiError> {
    let api = connection.within::<Secret>(&connection.namespace);
    let mut secret = self_rotate::with_token(api.get(&at.name).await?, at, token);
    rotation.annotate(&mut secret);
    let exists = secret.metadata.resource_version.is_some();
    if exists { api.replace(&at.name, &secret, false).await } else { api.create(&secret, false).await }
}
