//! The report for a person: a table, then each cause once.

use std::collections::HashMap;

use chrono::{DateTime, Utc};

use super::{
    findings::Risk,
    kind::LoginKind,
    report::{AuditFinding, AuditItem, AuditReport},
};
use crate::{
    api::human_duration,
    cli::common::{Palette, Style, TextPage, count, first_of, output, shortened},
};

const HEADER: [&str; 9] =
    ["NAMESPACE", "SECRET", "REGISTRY", "KIND", "WORKS", "PUSH", "EXPIRES", "USED BY", "ALSO IN"];
/// The most items that are shown of any one list. `-o json` has them all.
const MAX_ITEMS: usize = 6;

/// `namespace` is `None` for all.
pub fn render(
    report: &AuditReport,
    namespace: Option<&str>,
    now: DateTime<Utc>,
    palette: Palette,
) -> anyhow::Result<String> {
    let mut page = TextPage { text: String::new(), palette };
    if !report.items.is_empty() {
        let rows = folded(&report.items).into_iter().map(|copies| row(&copies, now));
        page.line(output::table(&HEADER, rows)?);
    }
    report.findings.iter().for_each(|it| finding(&mut page, it));
    let place = namespace.map_or("all namespaces".to_owned(), |name| format!("namespace {name}"));
    let looked_at = format!("{} in {place}", count(report.checked.secrets, "pull Secret"));
    page.conclude(report.findings.len(), &report.unchecked, MAX_ITEMS, &looked_at);
    if !report.findings.is_empty() {
        page.line("Add --suggest to print the resources that would replace them.");
    }
    Ok(page.text)
}

/// One Secret that is copied to many namespaces takes one row.
fn folded<'a>(items: &'a [AuditItem]) -> Vec<Vec<&'a AuditItem>> {
    let likeness =
        |item: &'a AuditItem| (&item.name, &item.registry, item.password_id, &item.managed_by, item.works);
    let mut alike: HashMap<_, Vec<&AuditItem>> = HashMap::new();
    items.iter().for_each(|item| alike.entry(likeness(item)).or_default().push(item));
    let rows = items.iter().filter_map(|item| match alike.get(&likeness(item))?.len() {
        ..=MAX_ITEMS => Some(vec![item]),
        _ => alike.remove(&likeness(item)),
    });
    rows.collect()
}

fn row(copies: &[&AuditItem], now: DateTime<Utc>) -> Vec<Option<String>> {
    let Some(item) = copies.first() else { return Vec::new() };
    let yes_or_no =
        |answer: Option<bool>| answer.map_or("?", |yes| if yes { "yes" } else { "no" }).to_owned();
    let workloads = copies.iter().flat_map(|copy| &copy.workloads);
    let is_ours = item.managed_by.as_ref().is_some_and(|by| by.starts_with("RegistryCredential "));
    let may_work = item.works != Some(false);
    vec![
        first_of(Some(&item.namespace), copies.len()),
        Some(item.name.clone()),
        item.registry.clone(),
        Some(format!(
            "{}{}",
            item.kind.map_or("-", LoginKind::noun),
            if is_ours { " (regcred)" } else { "" }
        )),
        Some(yes_or_no(item.works)),
        may_work.then(|| yes_or_no(item.may_push)),
        match (item.expires, item.expires_at) {
            (_, Some(end)) if end > now => Some(format!("in {}", human_duration(end - now))),
            (_, Some(_)) => Some("expired".to_owned()),
            (Some(_), None) => Some("never".to_owned()),
            (None, None) => may_work.then(|| "?".to_owned()),
        },
        first_of(
            workloads.clone().next().map(|it| format!("{}/{}", it.kind.to_lowercase(), it.name)),
            workloads.count(),
        ),
        first_of(item.also_in.first(), item.other_copies),
    ]
}

fn finding(page: &mut TextPage, finding: &AuditFinding) {
    let (style, label) = match finding.severity {
        Risk::High => (Style::Bad, "HIGH"),
        Risk::Medium => (Style::Warning, "MEDIUM"),
        Risk::Low => (Style::Faint, "LOW"),
    };
    let (label, cause) = (format!("{label:7}"), format!("{:?}", finding.cause));
    let (label, cause) = (page.palette.paint(style, label), page.palette.paint(Style::Strong, cause));
    // A Secret is named once, though it may have several such entries.
    let secrets = finding.secrets.chunk_by(|a, b| (&a.namespace, &a.name) == (&b.namespace, &b.name));
    let secrets = secrets.filter_map(<[_]>::first).map(|it| match it.detail.as_str() {
        "" => format!("{}/{}", it.namespace, it.name),
        detail => format!("{}/{}: {detail}", it.namespace, it.name),
    });
    let secrets: Vec<String> = secrets.collect();
    page.line(format!("{label}  {cause}, in {}", count(secrets.len(), "Secret")));
    page.field("Where", &shortened(secrets, MAX_ITEMS));
    page.field("Why", &[finding.summary.to_owned()]);
    page.field("Cure", std::slice::from_ref(&finding.advice));
    page.line("");
}
