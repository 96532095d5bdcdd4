//! `regcred rotate`

mod by_hand;
mod choice;
mod local;

use std::collections::BTreeSet;

use anyhow::bail;
use chrono::{DateTime, SecondsFormat, Utc};
use serde_json::json;

use super::common::{
    AnyResource, AnySpec, Connection, Exit, OperatorState, Readiness, Remark, ScopeArgs, WaitArgs,
    WaitStatus, cluster_id, condense, count, describe_api, output, parse_reason,
};
use crate::{
    api::{ConditionStatus, ConditionType, Reason, RotateRequest, SourceSpec, human_duration, names},
    source::{self, CredentialSource},
};

const BEYOND_RECALL: &str = "
A revocation cannot recall:
  - Registry sessions opened with an older token. They last 5 minutes by default, 15 on GitLab.com, 30 on Harbor
    and 60 on Quay.
  - Images that were pulled already.
  - A stored API token or key. If that leaked too, revoke it and store a new one, for GitLab with set-token.
If whoever took the token can still read the Secret, they can take the new one as well.";

#[derive(clap::Args)]
#[command(after_help = "Examples:
  regcred rotate gitlab -n shop
  regcred rotate registries -n shop --source cart
  regcred rotate --issuer company --path teams/shop --revoke
  regcred rotate --all -A --revoke     After a leak: every token in the cluster")]
pub struct Args {
    #[command(flatten)]
    choice: choice::ChoiceArgs,
    /// Also delete the older tokens at once, even if no new one can be had or it is suspended. Pulls under way may fail
    #[arg(long)]
    revoke: bool,
    #[command(flatten)]
    wait: WaitArgs,
    #[command(flatten)]
    local: local::LocalArgs,
    #[command(flatten)]
    scope: ScopeArgs,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let connection = args.scope.connect().await?;
    let chosen = args.choice.resources(&connection).await?;
    let operator = args.wait.look_for_operator(&connection).await?;
    if args.local.from_here && operator.state == OperatorState::Running {
        bail!("the operator is running, and replaces each token before it revokes it; leave --from-here out");
    }

    let (asked, mut failed) = ask_all(&connection, &args, &chosen, operator.now).await;
    let is_stranded =
        args.revoke && !asked.is_empty() && (operator.state == OperatorState::Down || args.local.from_here);
    let mut unfinished = Vec::new();
    if is_stranded && (args.local.from_here || !args.wait.no_wait) {
        if args.local.is_wanted()? {
            unfinished =
                args.local.revoke(&connection, args.wait.operator.namespace(), &asked, &args.choice).await?;
        } else {
            output::error(
                "nothing is revoked yet. The request stands, and the operator acts on it when it is back",
            );
            unfinished.extend(&asked);
        }
    } else if args.wait.no_wait {
        let remark = |resource| remark(resource, "", format!("Asked the operator to rotate {resource}."));
        condense(asked.iter().map(remark)).iter().try_for_each(output::say)?;
    } else {
        failed.extend(follow(&connection, &args, &asked).await?);
    }

    let (unrotated, remarks): (Vec<&AnyResource>, Vec<Remark>) = failed.into_iter().unzip();
    condense(remarks).iter().for_each(output::error);
    unfinished.extend(unrotated);
    if args.revoke && !unfinished.is_empty() {
        let cluster = cluster_id(&connection, args.local.cluster_id.as_deref()).await.ok();
        let advice = unfinished
            .iter()
            .flat_map(|resource| by_hand::advice(resource, args.choice.source(resource), cluster.as_deref()));
        condense(advice).iter().for_each(output::warn);
    }
    if args.revoke && !asked.is_empty() {
        output::say(BEYOND_RECALL)?;
    }
    Ok(if unfinished.is_empty() { Exit::Fine } else { Exit::Trouble })
}

/// A resource that was not rotated, and why.
type Failed<'a> = (&'a AnyResource, Remark);

fn remark(resource: &AnyResource, kind: &str, text: String) -> Remark {
    Remark { kind: kind.to_owned(), subject: resource.key().to_string(), text }
}

/// Returns those that now carry the request, and those that could not be given it.
async fn ask_all<'a>(
    connection: &Connection,
    args: &Args,
    chosen: &'a [AnyResource],
    now: DateTime<Utc>,
) -> (Vec<AnyResource>, Vec<Failed<'a>>) {
    let annotating = |value: String| json!({"metadata": {"annotations": {names::ROTATE: value}}});
    let (mut asked, mut failed, mut skipped) = (Vec::new(), Vec::new(), Vec::new());
    for resource in chosen {
        let wanted = RotateRequest { revokes: args.revoke, source: args.choice.source(resource) };
        match obstacle(resource, wanted) {
            // With --all, a source that mints nothing is no surprise.
            Some(why) if args.choice.all && resource.copied_secret(None).is_some() => {
                skipped.push(remark(resource, "", format!("Skipped {resource}: {why}")));
            }
            Some(why) => {
                failed.push((resource, remark(resource, &why, format!("cannot rotate {resource}: {why}"))))
            }
            None => match resource.merge(connection, annotating(request(resource, wanted, now))).await {
                Ok(resource) => asked.push(resource),
                Err(why) => {
                    let text = format!("cannot rotate {resource}: {}", describe_api(&why));
                    failed.push((resource, remark(resource, "refused", text)));
                }
            },
        }
    }
    condense(skipped).iter().for_each(output::note);
    (asked, failed)
}

/// Waits for the operator, and tells of the resources that it has rotated.
async fn follow<'a>(
    connection: &Connection,
    args: &Args,
    asked: &'a [AnyResource],
) -> anyhow::Result<Vec<Failed<'a>>> {
    let (mut done, mut failed) = (Vec::new(), Vec::new());
    for (before, (resource, failure)) in asked.iter().zip(args.wait.until(connection, asked, judge).await?) {
        let Some(why) = failure else {
            // What a revocation achieves depends on the kinds of source.
            let kinds: BTreeSet<&str> =
                resource.sources(None).into_iter().map(CredentialSource::how_to_revoke).collect();
            let suspension = resource.is_suspended().then_some("suspended");
            let kind: String = kinds.into_iter().chain(suspension).filter(|_| args.revoke).collect();
            done.push(remark(before, &kind, success(before, &resource, connection.now().await?)));
            continue;
        };
        let status = connection.regcred(&format!("status {}", resource.arguments()));
        let text = format!(
            "{resource} has not finished rotating: {why}\nThe request stands. Follow it with: {status}"
        );
        let issued = ConditionType::Issued.find(&resource.status.conditions);
        failed.push((before, remark(before, issued.map_or("", |issued| &issued.reason), text)));
    }
    condense(done).iter().try_for_each(output::say)?;
    Ok(failed)
}

/// Why the operator would not act on a request.
fn obstacle(resource: &AnyResource, wanted: RotateRequest) -> Option<String> {
    if let Some(secret) = resource.copied_secret(wanted.source) {
        return Some(format!(
            "it copies the Secret \"{secret}\" and mints nothing; change the password at the registry and in \
             that Secret"
        ));
    }
    let obstacle = match &resource.spec {
        _ if resource.is_deleted() => "it is being deleted",
        AnySpec::Runner(_) => "a runner's token is not rotated; delete its Secret to have it replaced",
        _ if resource.is_suspended() && !wanted.revokes => {
            "it is suspended; set spec.suspend to false first, or end its tokens with --revoke"
        }
        AnySpec::Registry(_) | AnySpec::Issuer(_) | AnySpec::Unreadable => return None,
    };
    Some(obstacle.to_owned())
}

/// The annotation's new value. It replaces the old one, so it also asks for whatever the operator has not
/// acted on yet.
fn request(resource: &AnyResource, mut wanted: RotateRequest, now: DateTime<Utc>) -> String {
    let pending =
        resource.rotate_request().filter(|old| resource.status.last_handled_rotate.as_deref() != Some(old));
    if let Some(pending) = pending.map(RotateRequest::parse) {
        wanted.revokes |= pending.revokes;
        wanted.source = wanted.source.filter(|_| wanted.source == pending.source);
    }
    wanted.value(&now.to_rfc3339_opts(SecondsFormat::Micros, true))
}

fn judge(asked: &AnyResource, latest: &AnyResource, now: DateTime<Utc>) -> WaitStatus {
    let status = &latest.status;
    if latest.rotate_request() != asked.rotate_request()
        && status.last_handled_rotate.as_deref() != asked.rotate_request()
    {
        return WaitStatus::Failed(format!(
            "something else changed the annotation {} meanwhile",
            names::ROTATE
        ));
    }
    let handled = status.last_handled_rotate.as_deref() == asked.rotate_request();
    // Nothing is minted while it is suspended, so there is only a revocation to wait for.
    if latest.is_suspended() {
        let unanswered = (!handled).then(|| "the operator has not acted on the request yet".to_owned());
        return unrevoked(latest).or(unanswered).map_or(WaitStatus::Done, WaitStatus::Waiting);
    }
    // If one source was named, only its own item of `status.sources` counts.
    let named = asked.rotate_request().and_then(|request| RotateRequest::parse(request).source);
    let own = named.and_then(|name| status.sources.iter().find(|source| source.name == name));
    let failed = match own {
        Some(own) if matches!(parse_reason(&own.reason), Reason::Succeeded | Reason::Shadowed) => None,
        Some(own) => Some((&own.reason, &own.message)),
        None => ConditionType::Issued
            .find(&status.conditions)
            .filter(|issued| issued.status == ConditionStatus::False)
            .map(|issued| (&issued.reason, &issued.message)),
    };
    let readiness = Readiness::of(latest, now);
    match failed {
        Some((reason, why)) if handled && parse_reason(reason).is_terminal() => {
            WaitStatus::Failed(format!("{reason}: {why}"))
        }
        Some((reason, why)) => WaitStatus::Waiting(format!("{reason}: {why}")),
        None if !handled => WaitStatus::Waiting("no new token has been delivered yet".to_owned()),
        None => unrevoked(latest)
            .map_or_else(|| own.map_or(readiness.into(), |_| WaitStatus::Done), WaitStatus::Waiting),
    }
}

/// What keeps a revocation from being complete.
fn unrevoked(resource: &AnyResource) -> Option<String> {
    resource.rotate_request().filter(|request| RotateRequest::parse(request).revokes)?;
    let mut problems = resource.status.problems.iter();
    let problem = problems.find(|problem| problem.is_about_a_token())?;
    Some(problem.message.clone())
}

fn success(before: &AnyResource, resource: &AnyResource, now: DateTime<Utc>) -> String {
    let request = RotateRequest::parse(resource.status.last_handled_rotate.as_deref().unwrap_or_default());
    let life = resource
        .expiry(request.source)
        .map(|expiry| format!(" and expires in {}", human_duration(expiry - now)));
    let note = |spec: SourceSpec| {
        Some(match (source::cannot_revoke(source::of(&spec)?, before.expiry(spec.name)), spec.name) {
            (None, _) if resource.is_suspended() => {
                " Its tokens are revoked, so pulls fail until then.".into()
            }
            (None, _) => " The older ones are revoked.".to_owned(),
            (Some(note), None) => format!(" {note}"),
            (Some(note), Some(name)) => format!("\nSource {name}: {note}"),
        })
    };
    let notes =
        resource.source_specs(request.source).into_iter().filter(|_| request.revokes).filter_map(note);
    let (named, general): (BTreeSet<_>, BTreeSet<_>) = notes.partition(|it| it.starts_with('\n'));
    let older: String = general.into_iter().chain(named).collect();
    if resource.is_suspended() {
        return format!("{resource} is suspended, and gets no new token until spec.suspend is false.{older}");
    }
    let namespaces = count(resource.served(), "namespace");
    format!("Rotated {resource}. The new token is in {namespaces}{}.{older}", life.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::common::readiness::tests::{condition, noon, resource};

    fn asked_for(request: &str, status: serde_json::Value) -> AnyResource {
        let mut resource = resource(status);
        resource.metadata.annotations = Some([(names::ROTATE.to_owned(), request.to_owned())].into());
        resource
    }

    #[test]
    fn a_plain_rotation_never_cancels_a_pending_revocation() {
        let next = |handled: &str| {
            request(
                &asked_for("revoke:1", json!({"lastHandledRotate": handled})),
                RotateRequest::parse(""),
                noon(),
            )
        };
        assert_eq!(next("0"), "revoke:2030-01-01T12:00:00.000000Z");
        assert_eq!(next("revoke:1"), "2030-01-01T12:00:00.000000Z");
    }

    #[test]
    fn a_request_for_one_source_never_cancels_one_for_another() {
        let next =
            |pending| request(&asked_for(pending, json!({})), RotateRequest::parse("source=cart"), noon());
        assert_eq!(next("revoke:source=base:1"), "revoke:2030-01-01T12:00:00.000000Z");
        assert_eq!(next("source=cart:1"), "source=cart:2030-01-01T12:00:00.000000Z");
    }

    #[test]
    fn a_suspended_resource_is_done_once_its_tokens_are_gone() {
        let is_done = |handled: &str, problems: serde_json::Value| {
            let conditions = [condition("Ready", "False", "Suspended", "")];
            let status =
                json!({"lastHandledRotate": handled, "conditions": conditions, "problems": problems});
            let mut latest = asked_for("revoke:1", status);
            let AnySpec::Registry(spec) = &mut latest.spec else { unreachable!() };
            spec.suspend = true;
            judge(&asked_for("revoke:1", json!({})), &latest, noon()) == WaitStatus::Done
        };
        let left = json!([{"object": "DeployToken 7", "reason": "Unreachable", "message": "why"}]);
        assert!(is_done("revoke:1", json!([])));
        assert!(!is_done("0", json!([])) && !is_done("revoke:1", left));
    }

    #[test]
    fn ready_is_not_enough_to_be_done() {
        let step = |handled: &str, issued: &str, reason: &str| {
            let conditions =
                [condition("Ready", "True", "Succeeded", ""), condition("Issued", issued, reason, "why")];
            let status =
                json!({"observedGeneration": 2, "lastHandledRotate": handled, "conditions": conditions});
            judge(&asked_for("1", json!({})), &asked_for("1", status), noon())
        };
        assert_eq!(step("1", "True", "Succeeded"), WaitStatus::Done);
        assert!(matches!(step("0", "True", "Succeeded"), WaitStatus::Waiting(_)));
        assert_eq!(step("1", "False", "Unreachable"), WaitStatus::Waiting("Unreachable: why".into()));
        assert_eq!(step("1", "False", "Forbidden"), WaitStatus::Failed("Forbidden: why".into()));
    }
}
