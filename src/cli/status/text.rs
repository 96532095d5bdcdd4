//! The report as a person reads it.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};

use super::{
    access::NamespaceAccess,
    delivered::Delivered,
    report::{StatusItem, StatusReport},
};
use crate::{
    api::{ConditionType, human_duration, status::Problem},
    cli::common::{
        AnyResource, AnySpec, FEW, Palette, ResourceKind, Style, count, first_of, output, repeats, some_of,
    },
    rules::grants::Entitlement,
    source::{self, gitlab::describe},
    util::text::clean,
};

const MAX_MESSAGE: usize = 1000;
const SHORT_TABLE: usize = 5;
const UNKNOWN: &str = "unknown to this version of regcred";

/// One line a credential, then what is wrong.
pub fn overview(report: &StatusReport, all_namespaces: bool, palette: Palette) -> anyhow::Result<String> {
    let now = report.operator.now;
    let first_column = usize::from(!all_namespaces);
    let header = ["NAMESPACE", "NAME", "STATE", "NAMESPACES", "EXPIRES", "NEXT TOKEN", "REGISTRIES"];
    let row = |item: &StatusItem| {
        let cells = [
            Some(item.namespace.clone()),
            Some(name(item)),
            Some(state(item).to_owned()),
            item.namespaces.map(|count| format!("{}/{}", count.synced, count.targeted)),
            item.expires_at.map(|time| relative(time, now)),
            item.next_rotation_at.map(|time| relative(time, now)),
            first_of(item.registries.first(), item.registries.len()),
        ];
        cells[first_column..].to_vec()
    };
    let issuer_row = |issuer: &StatusItem| {
        let expiry = issuer.api_token_expires_at.map(|time| relative(time, now));
        let users = issuer.resources.map(|it| it.to_string());
        vec![Some(issuer.name.clone()), Some(state(issuer).to_owned()), users, expiry]
    };
    let delivered_row = |it: &Delivered| {
        let from = it.from.clone().or(Some("another namespace".to_owned()));
        vec![Some(it.secret_name.clone()), from, joined(it.registries.iter().cloned())]
    };
    let grant_row = |it: &Entitlement| {
        let [paths, scopes] = [&it.paths, &it.scopes].map(|list| joined(list.iter().cloned()));
        vec![Some(it.issuer.clone()), paths, scopes, it.secret_name.clone()]
    };
    let tables: [(&[&str], Vec<_>); 4] = [
        (&header[first_column..], report.items.iter().map(row).collect()),
        (
            &["ISSUER", "STATE", "RESOURCES", "API TOKEN EXPIRES"],
            report.issuers.iter().map(issuer_row).collect(),
        ),
        (&["SECRET", "DELIVERED FROM", "REGISTRIES"], report.delivered.iter().map(delivered_row).collect()),
        (&["ISSUER", "MAY ASK FOR", "SCOPES", "DELIVERED AS"], report.grants.iter().map(grant_row).collect()),
    ];
    let tables = tables.into_iter().filter(|(_, rows)| !rows.is_empty());
    let tables = tables.map(|(header, rows)| output::table(header, rows)).collect::<Result<Vec<_>, _>>()?;
    let problems = all_problems(report, palette) + &api_token_warnings(report.all(), palette);
    let rights = joined(report.operator.secret_names.iter().cloned()).map(|names| {
        format!("\nThe operator has narrow rights. Outside its own namespace it may use only these Secrets: {names}.\n")
    });
    Ok(tables.join("\n") + &problems + &summary(&report.items) + &rights.unwrap_or_default())
}

/// The problems under each resource's name. Of many resources with the same reason, only the first is shown in full.
fn all_problems(report: &StatusReport, palette: Palette) -> String {
    let by_reason = report.all().flat_map(|item| {
        let own: Vec<&Problem> = item.problems.iter().filter(|it| !is_about_api_token(item, it)).collect();
        own.chunk_by(|a, b| a.reason == b.reason)
            .map(|problems| (item, problems.to_vec()))
            .collect::<Vec<_>>()
    });
    let (mut text, mut title) = (String::new(), String::new());
    for members in repeats::group(by_reason, |(_, problems)| problems.first().map(|it| it.reason.clone())) {
        let Some(((item, shown), others)) = members.split_first() else { continue };
        if std::mem::replace(&mut title, item.resource.to_string()) != title {
            text += &format!("\n{}\n", palette.paint(Style::Strong, &item.resource));
        }
        text += &problems(item, shown.iter().copied(), palette);
        if !others.is_empty() {
            let names =
                some_of(others.iter().map(|(item, _)| format!("{}/{}", item.namespace, item.name)), FEW);
            text +=
                &output::inert(&format!("    The same reason holds for {} others: {names}.\n", others.len()));
        }
    }
    text
}

fn is_about_api_token(item: &StatusItem, problem: &Problem) -> bool {
    ConditionType::ApiTokenFresh
        .find(&item.resource.status.conditions)
        .is_some_and(|it| it.message == problem.message)
}

/// Each warning once, however many resources use the token.
fn api_token_warnings<'a>(items: impl Iterator<Item = &'a StatusItem>, palette: Palette) -> String {
    // The first sentence names the Secret; what follows may be one resource's own.
    let mut warnings = BTreeMap::<&str, (&Problem, usize)>::new();
    for item in items {
        for problem in item.problems.iter().filter(|problem| is_about_api_token(item, problem)) {
            let first_sentence = problem.message.split(". ").next().unwrap_or_default();
            let (_, users) = warnings.entry(first_sentence).or_insert((problem, 0));
            *users += 1;
        }
    }
    let paragraph = |(problem, users): (&Problem, usize)| {
        let title = palette.paint(Style::Strong, format!("An API token of {}", count(users, "resource")));
        let reason = palette.paint(Style::Warning, clean(&problem.reason, MAX_MESSAGE));
        format!("\n{title}\n  {reason}: {}\n", clean(&problem.message, MAX_MESSAGE))
    };
    warnings.into_values().map(paragraph).collect()
}

/// For a table too long to take in at a glance.
fn summary(items: &[StatusItem]) -> String {
    let ready = || items.iter().filter(|item| item.ready);
    let counts = [
        (ready().count(), "ready"),
        (ready().filter(|item| !item.problems.is_empty()).count(), "with a warning"),
        (items.len() - ready().count(), "not ready"),
    ];
    let parts = counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}"));
    let parts = joined(parts).filter(|_| items.len() > SHORT_TABLE);
    parts.map(|parts| format!("\n{} credentials: {parts}.\n", items.len())).unwrap_or_default()
}

pub fn in_full(report: &StatusReport, palette: Palette) -> anyhow::Result<String> {
    let pages = report.all().map(|item| page(item, report.operator.now, palette));
    Ok(pages.collect::<anyhow::Result<Vec<_>>>()?.join("\n"))
}

fn page(item: &StatusItem, now: DateTime<Utc>, palette: Palette) -> anyhow::Result<String> {
    let moment = |time: DateTime<Utc>| format!("{} ({})", relative(time, now), time.format("%F %T UTC"));
    let conditions = item
        .resource
        .status
        .conditions
        .iter()
        .map(|condition| format!("{}={:?}", condition.type_, condition.status));

    let served = item.namespaces.map(|count| {
        let on_demand = count.eligible.map(|eligible| format!(", on demand among {eligible}"));
        format!("{} of {} served{}", count.synced, count.targeted, on_demand.unwrap_or_default())
    });
    let usernames = item.username.iter().chain(item.sources.iter().flat_map(|it| &it.username));
    let facts = [
        ("Source:", origin(&item.resource, None)),
        ("Used by:", item.resources.map(|users| count(usize::try_from(users).unwrap_or(0), "resource"))),
        ("Registries:", joined(item.registries.iter().cloned())),
        ("Secret:", Some(item.secret_name.clone()).filter(|name| !name.is_empty())),
        ("Namespaces:", served),
        ("User name:", joined(usernames.cloned())),
        ("Token expires:", item.expires_at.map(moment)),
        ("Next token:", item.next_rotation_at.map(moment)),
        ("API token expires:", item.api_token_expires_at.map(moment)),
        ("Conditions:", joined(conditions)),
    ];
    let rows =
        facts.into_iter().filter_map(|(label, fact)| Some(vec![Some(format!("  {label}")), Some(fact?)]));
    let verdict = match item.ready {
        true if item.suspended => palette.paint(Style::Warning, "suspended"),
        true => palette.paint(Style::Good, "ready"),
        false => palette.paint(Style::Bad, "not ready"),
    };
    let mut text = format!(
        "{} is {verdict}\n{}",
        palette.paint(Style::Strong, &item.resource),
        output::table(&[], rows)?
    );
    if !item.sources.is_empty() {
        text += &format!("\n{}\n{}", palette.paint(Style::Strong, "Sources"), sources(item, now)?);
    }
    if let Some(access) = item.access.as_ref().filter(|access| !access.is_empty()) {
        let row = |it: &NamespaceAccess| {
            let [may_ask_for, asks_for] =
                [&it.may_ask_for, &it.asks_for].map(|paths| joined(paths.iter().cloned()));
            vec![Some(format!("  {}", it.namespace)), may_ask_for, asks_for]
        };
        let table = output::table(&["  NAMESPACE", "MAY ASK FOR", "ASKS FOR"], access.iter().map(row))?;
        text += &format!("\n{}\n{table}", palette.paint(Style::Strong, "Access"));
    }
    if !item.problems.is_empty() {
        let problems = problems(item, &item.problems, palette);
        text += &format!("\n{}\n{problems}", palette.paint(Style::Strong, "Problems"));
    }
    Ok(text)
}

fn sources(item: &StatusItem, now: DateTime<Utc>) -> anyhow::Result<String> {
    let rows = item.sources.iter().map(|source| {
        vec![
            Some(format!("  {}", source.name)),
            Some(if source.ready { "Ready".to_owned() } else { source.reason.clone() }),
            source.expires_at.map(|time| relative(time, now)),
            Some(origin(&item.resource, Some(&source.name)).unwrap_or_default()),
        ]
    });
    output::table(&["  NAME", "STATE", "EXPIRES", "FROM"], rows)
}

/// Where the credentials of that source come from. `None` stands for the only one of a resource without `spec.sources`.
fn origin(resource: &AnyResource, source: Option<&str>) -> Option<String> {
    Some(match &resource.spec {
        AnySpec::Registry(spec) => {
            source::of(&spec.source_named(source)?).map_or(UNKNOWN.to_owned(), |it| it.describe())
        }
        AnySpec::Runner(spec) => {
            describe(&spec.gitlab.url, spec.gitlab.project.as_ref(), spec.gitlab.group.as_ref())
        }
        AnySpec::Issuer(spec) => spec.gitlab.url.clone(),
        AnySpec::Unreadable => UNKNOWN.to_owned(),
    })
}

fn joined(words: impl Iterator<Item = String>) -> Option<String> {
    words.reduce(|list, word| format!("{list}, {word}"))
}

fn problems<'a>(item: &StatusItem, shown: impl IntoIterator<Item = &'a Problem>, palette: Palette) -> String {
    let style = if item.ready { Style::Warning } else { Style::Bad };
    let lines = shown.into_iter().map(|problem| {
        let plain = problem.object == item.resource.to_string() || problem.message.contains(&problem.object);
        let said =
            if plain { problem.message.clone() } else { format!("{}: {}", problem.object, problem.message) };
        let reason = palette.paint(style, clean(&problem.reason, MAX_MESSAGE));
        format!("  {reason}: {}\n", clean(&said, MAX_MESSAGE))
    });
    lines.collect()
}

/// The resource's name as our commands take it.
fn name(item: &StatusItem) -> String {
    match item.kind {
        ResourceKind::RegistryCredential => item.name.clone(),
        _ => format!("{}/{}", item.kind.word(), item.name),
    }
}

fn state(item: &StatusItem) -> &str {
    if item.ready && !item.suspended { "Ready" } else { &item.reason }
}

fn relative(time: DateTime<Utc>, now: DateTime<Utc>) -> String {
    if time > now {
        format!("in {}", human_duration(time - now))
    } else {
        format!("{} ago", human_duration(now - time))
    }
}
