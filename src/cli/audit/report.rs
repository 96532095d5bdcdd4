//! The report. Its JSON is a public format, described in `docs/reference/audit.md`. Pure.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use chrono::{DateTime, Utc};
use serde::Serialize;

use super::{
    findings::{Cause, EntryContext, FINISH_ADOPTION, Risk},
    inventory::{AuditInventory, AuditedLogin, LoginExpiry},
    kind::LoginKind,
};
use crate::{
    api::ResourceKey,
    diagnosis::without_password,
    util::{hash::digest, text::clean},
};

/// Bounds `alsoIn`: naming every copy beside every other would take the square of their number.
const MAX_ALSO_IN: usize = 5;
const MAX_TEXT: usize = 600;

#[derive(Serialize)]
pub struct AuditReport {
    pub findings: Vec<AuditFinding>,
    pub items: Vec<AuditItem>,
    pub unchecked: Vec<String>,
    pub checked: AuditTotals,
}

#[derive(Serialize)]
pub struct AuditTotals {
    pub secrets: usize,
    pub passwords: usize,
}

#[derive(Serialize)]
pub struct AuditFinding {
    pub cause: Cause,
    pub severity: Risk,
    pub summary: &'static str,
    pub advice: String,
    pub secrets: Vec<Occurrence>,
}

#[derive(Serialize)]
pub struct Occurrence {
    pub namespace: String,
    pub name: String,
    pub registry: Option<String>,
    pub detail: String,
    #[serde(skip)]
    is_left_from_adoption: bool,
}

/// One entry of a Secret, or a Secret without any.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AuditItem {
    pub namespace: String,
    pub name: String,
    pub registry: Option<String>,
    pub managed_by: Option<String>,
    pub kind: Option<LoginKind>,
    pub user: Option<String>,
    pub works: Option<bool>,
    pub may_push: Option<bool>,
    pub expires: Option<bool>,
    pub expires_at: Option<DateTime<Utc>>,
    pub workloads: Vec<WorkloadName>,
    /// Equal for equal passwords. It is only a count, so it tells nothing about them.
    pub password_id: Option<usize>,
    pub other_copies: usize,
    pub also_in: Vec<String>,
    pub causes: Vec<Cause>,
}

#[derive(Serialize)]
pub struct WorkloadName {
    pub kind: String,
    pub name: String,
}

/// Where one password is, under whatever user name and for whatever registry.
#[derive(Default)]
struct PasswordCopies<'a> {
    id: usize,
    secrets: BTreeSet<&'a ResourceKey>,
    unmanaged_in: BTreeSet<&'a str>,
}

impl AuditReport {
    pub fn new(inventory: &AuditInventory, now: DateTime<Utc>) -> Self {
        let password = |credential: &AuditedLogin| digest(credential.login.password.expose());
        let mut passwords: HashMap<u64, PasswordCopies> = HashMap::new();
        let secrets = inventory.secrets.iter();
        for (key, entry) in secrets.flat_map(|(key, secret)| secret.entries.iter().map(move |it| (key, it))) {
            let Some(credential) = inventory.credential(entry) else { continue };
            let new = PasswordCopies { id: passwords.len() + 1, ..PasswordCopies::default() };
            let copies = passwords.entry(password(credential)).or_insert(new);
            copies.secrets.insert(key);
            copies.unmanaged_in.extend((!entry.managed).then_some(&*key.namespace));
        }

        let (mut items, mut occurrences) = (Vec::new(), BTreeMap::<Cause, Vec<Occurrence>>::new());
        for (key, secret) in &inventory.secrets {
            for entry in secret.entries.iter().map(Some).chain(secret.entries.is_empty().then_some(None)) {
                let credential = entry.and_then(|entry| inventory.credential(entry));
                let copies = credential.and_then(|credential| passwords.get(&password(credential)));
                let namespaces = copies.map_or(0, |copies| copies.unmanaged_in.len());
                let (facts, users_unknown) = (credential.map(|it| &it.facts), inventory.users_unknown);
                let case = EntryContext { secret, entry, facts, namespaces, users_unknown, now };
                let mut item = AuditItem::new(key, &case, copies);
                for (cause, detail) in case.causes() {
                    item.causes.push(cause);
                    occurrences.entry(cause).or_default().push(Occurrence {
                        namespace: item.namespace.clone(),
                        name: item.name.clone(),
                        registry: item.registry.clone(),
                        detail: clean(&detail, MAX_TEXT),
                        is_left_from_adoption: cause == Cause::Unused && secret.owner.is_some(),
                    });
                }
                items.push(item);
            }
        }
        items.sort_by_key(|item| (item.causes.is_empty(), item.causes.first().copied()));
        let findings = occurrences.into_iter().map(|(cause, secrets)| {
            let (summary, usual) = cause.explain();
            let has = |adopted| secrets.iter().any(|it| it.is_left_from_adoption == adopted);
            let advice = Vec::from_iter(
                has(false).then_some(usual).into_iter().chain(has(true).then_some(FINISH_ADOPTION)),
            )
            .join(" ");
            AuditFinding { cause, severity: cause.severity(), summary, advice, secrets }
        });
        Self {
            findings: findings.collect(),
            items,
            unchecked: inventory.unchecked.iter().map(|gap| clean(gap, MAX_TEXT)).collect(),
            checked: AuditTotals { secrets: inventory.secrets.len(), passwords: passwords.len() },
        }
    }
}

impl AuditItem {
    fn new(
        key: &ResourceKey,
        &EntryContext { secret, entry, facts, .. }: &EntryContext,
        copies: Option<&PasswordCopies>,
    ) -> Self {
        let expiry = facts.and_then(|facts| facts.expiry);
        let owner = secret.owner.as_ref().filter(|_| entry.is_none_or(|entry| entry.managed));
        let workloads = entry.map_or(&secret.named_by, |entry| &entry.workloads).iter();
        let others = copies.iter().flat_map(|copies| &copies.secrets).filter(|other| **other != key);
        Self {
            namespace: key.namespace.to_string(),
            name: key.name.to_string(),
            registry: entry.map(|entry| clean(without_password(&entry.key), MAX_TEXT)),
            managed_by: (owner.map(|owner| format!("RegistryCredential {owner}")))
                .or(secret.controller.as_deref().map(str::to_owned)),
            kind: facts.map(|facts| facts.kind),
            user: facts.and_then(|facts| facts.user.clone()),
            works: facts.map_or(Some(false), |facts| facts.works.as_ref().map(Result::is_ok)),
            may_push: facts.and_then(|facts| facts.may_push),
            expires: expiry.map(|expiry| expiry != LoginExpiry::Never),
            expires_at: expiry
                .and_then(|expiry| if let LoginExpiry::At(end) = expiry { Some(end) } else { None }),
            workloads: workloads
                .map(|it| WorkloadName { kind: clean(&it.kind, 63), name: clean(&it.name, 253) })
                .collect(),
            password_id: copies.map(|copies| copies.id),
            other_copies: copies.map_or(0, |copies| copies.secrets.len() - 1),
            also_in: others.take(MAX_ALSO_IN).map(ToString::to_string).collect(),
            causes: Vec::new(),
        }
    }
}
