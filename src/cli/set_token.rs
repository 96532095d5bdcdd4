//! `regcred set-token`

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::Secret;
use kube::api::ObjectMeta;

use super::{
    Outcome,
    common::{
        access,
        connection::{self, Connection, NamespaceArgs},
        liveness::OperatorArgs,
        output::{self, count},
        progress::Progress,
        resource::{self, GitLabUse, Name, Resource},
        self_rotate::{self, SelfRotateArgs},
        token_check::{CheckArgs, Checked, GroupRoles, Job},
        token_input,
    },
};
use crate::{
    api::{CaBundleRef, TokenRef, self_rotation::manager},
    gitlab::GitLab,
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
    name: Name,
    /// The item of its spec.sources, if they do not all read one Secret
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
    #[command(flatten)]
    operator: OperatorArgs,
    #[command(flatten)]
    rotation: SelfRotateArgs,
    #[command(flatten)]
    check: CheckArgs,
    #[command(flatten)]
    place: NamespaceArgs,
}

pub async fn run(args: Args) -> anyhow::Result<Outcome> {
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
    let resource = resource::only(&resource::named(&resources, &args.name, &connection)?)?;
    let gitlab = chosen_use(resource, args.source.as_deref())?;
    let job = Job::of(resource.kind, &gitlab).with_context(|| format!("{resource} is not valid"))?;
    let users = users_of(gitlab.api_token, &job, &resources)?;
    let net = args.check.access.net()?;
    let at = format!("Secret {}/{}", connection.namespace, gitlab.api_token.name);
    let existing = connection.within::<Secret>(&connection.namespace).get_opt(&gitlab.api_token.name).await;
    let existing = existing.with_context(|| format!("cannot read {at}"))?;
    let is_rotated = args.rotation.applies_to(gitlab.api_token, existing.as_ref())?;

    let token = token_input::read(&job)?;
    let is_rotated =
        is_rotated && args.rotation.applies_to_token(&connection, resource, gitlab.api_token, &token).await?;
    if !args.check.skip_check {
        let (mut checks, mut groups) = (Vec::new(), GroupRoles::default());
        let progress = Progress::start(format!("Checking the API token at {}", job.base));
        for (number, (user, ca_bundle, job)) in users.iter().enumerate() {
            let ca_bundle = access::stored_ca_bundle(&connection, &connection.namespace, *ca_bundle).await?;
            let gitlab = GitLab::new(ca_bundle.client(&net)?, job.base.clone(), token.clone());
            if users.len() > CHECKED_SINGLY && groups.cover(job, &checks, &gitlab).await {
                continue;
            }
            progress.set(format!("Checking the API token for {user} ({} of {})", number + 1, users.len()));
            let refused = || match user.key() == resource.key() && user.kind == resource.kind {
                true => "the token was not stored".to_owned(),
                false => format!("the token was not stored, since {user} reads the same Secret"),
            };
            checks.push(job.check_quietly(&gitlab).await.with_context(refused)?);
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
            others.iter().for_each(Checked::warn_of_deletion);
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
    Ok(Outcome::Fine)
}

fn chosen_use<'a>(resource: &'a Resource, source: Option<&str>) -> anyhow::Result<GitLabUse<'a>> {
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

type User<'a> = (&'a Resource, Option<&'a CaBundleRef>, Job);

/// The resources that will send whatever is stored at `at`, one for each different job.
fn users_of<'a>(at: &TokenRef, job: &Job, resources: &'a [Resource]) -> anyhow::Result<Vec<User<'a>>> {
    let mut users: Vec<User> = Vec::new();
    let uses = resources.iter().flat_map(|user| user.gitlab().into_iter().map(move |gitlab| (user, gitlab)));
    for (user, gitlab) in uses.filter(|(_, gitlab)| gitlab.api_token == at) {
        let Ok(other) = Job::of(user.kind, &gitlab) else { continue };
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

/// Leaves other people's keys as they are.
async fn store(
    connection: &Connection,
    at: &TokenRef,
    token: &Token,
    rotation: &SelfRotateArgs,
) -> kube::Result<Secret> {
    let api = connection.within::<Secret>(&connection.namespace);
    let params = connection::post_params();
    let existing = api.get_opt(&at.name).await?;
    let exists = existing.is_some();
    let mut secret = existing.unwrap_or_else(|| Secret {
        metadata: ObjectMeta { name: Some(at.name.clone()), ..Default::default() },
        ..Default::default()
    });
    self_rotate::put(&mut secret, &at.key, token);
    rotation.annotate(&mut secret);
    if exists { api.replace(&at.name, &params, &secret).await } else { api.create(&params, &secret).await }
}
