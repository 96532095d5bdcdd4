//! Where a runner is, and the mark and the record by which it is found again.

use std::fmt;

use chrono::{DateTime, Datelike, Utc};
use serde::{Deserialize, Serialize};

use crate::{
    api::{ResourceKey, runner::Location},
    gitlab::{BaseUrl, OwnerId, OwnerKind},
    util::{hash::fingerprint, token::Token},
};

/// Short enough that a description of the longest kind stays within the 255 characters of older GitLabs.
const NAME_IN_MARK: usize = 96;
/// Room for a URL of the greatest length that the schema allows, with every character escaped.
const LONGEST_RECORD: usize = 8 * 1024;

/// A project, a group or, without an owner, a whole instance.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RunnerScope {
    pub url: BaseUrl,
    pub owner: Option<OwnerId>,
}

impl RunnerScope {
    pub fn of(location: &Location) -> Option<Self> {
        let project = location.project.map(|id| OwnerId { kind: OwnerKind::Project, id });
        let group = location.group.map(|id| OwnerId { kind: OwnerKind::Group, id });
        Some(Self { url: BaseUrl::parse(&location.url).ok()?, owner: project.or(group) })
    }

    pub fn location(&self) -> Location {
        let id = |kind| self.owner.filter(|owner| owner.kind == kind).map(|owner| owner.id);
        Location { url: self.url.to_string(), project: id(OwnerKind::Project), group: id(OwnerKind::Group) }
    }

    /// What ends the description of the resource's runner here. The owner is part of it because a group's
    /// list of runners includes those of the groups above.
    pub fn mark(&self, cluster: &str, resource: &ResourceKey) -> String {
        let owner = self.owner.map(|owner| format!("{}/{}", owner.kind, owner.id)).unwrap_or_default();
        let hash = fingerprint(format!("{cluster}\n{resource}\n{owner}").as_bytes());
        format!("[regcred {:.NAME_IN_MARK$} {hash:.16}]", resource.to_string())
    }
}

impl fmt::Display for RunnerScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.owner {
            Some(owner) => write!(f, "{owner} of {}", self.url),
            None => self.url.fmt(f),
        }
    }
}

/// What a Secret's annotation says about the token in it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TokenRecord {
    /// A Secret that was restored from another cluster's backup holds that cluster's runner.
    pub cluster: String,
    #[serde(flatten)]
    pub scope: RunnerScope,
    pub id: u64,
    pub issued_at: DateTime<Utc>,
    pub expires_at: Option<DateTime<Utc>>,
    /// The deletion policy, for when the resource is removed without its finalizer having run.
    pub retain: bool,
}

impl TokenRecord {
    /// Whoever may edit the Secret can write anything here, and the dates go into the status.
    pub fn parse(annotation: &str) -> Option<Self> {
        let record: Self =
            serde_json::from_str(Some(annotation).filter(|text| text.len() <= LONGEST_RECORD)?).ok()?;
        let mut dates = record.expires_at.into_iter().chain([record.issued_at]);
        dates.all(|date| (1970..=9999).contains(&date.year())).then_some(record)
    }
}

/// A runner's token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IssuedToken {
    pub token: Token,
    pub record: TokenRecord,
}

impl IssuedToken {
    pub fn is_at(&self, cluster: &str, scope: &RunnerScope) -> bool {
        self.record.cluster == cluster && self.record.scope == *scope
    }
}

/// The runners that may be the resource's, best first. The Secret's counts even without its mark, which
/// anyone can edit away.
pub fn candidates(recorded: Option<u64>, marked: &[u64]) -> impl Iterator<Item = u64> {
    recorded.into_iter().chain(marked.iter().copied().filter(move |id| Some(*id) != recorded))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn scope(kind: OwnerKind, id: u64) -> RunnerScope {
        RunnerScope { url: BaseUrl::parse("gitlab.com").unwrap(), owner: Some(OwnerId { kind, id }) }
    }

    /// Runners that earlier releases made are found only while this stays the same.
    #[test]
    fn the_mark_is_stable() {
        for (scope, mark) in [
            (scope(OwnerKind::Project, 7), "[regcred ci/runner 40ef8f69d9e75e4c]"),
            (scope(OwnerKind::Group, 7), "[regcred ci/runner e2f421c92eaa229b]"),
            (
                RunnerScope { owner: None, ..scope(OwnerKind::Group, 7) },
                "[regcred ci/runner e8f089b1f3b0dd47]",
            ),
        ] {
            assert_eq!(scope.mark("cluster", &ResourceKey::new("ci", "runner")), mark);
        }
    }

    #[test]
    fn marks_differ_by_cluster_resource_and_owner_even_when_names_are_cut() {
        let key = |last| ResourceKey::new("ci", &format!("{}{last}", "x".repeat(252)));
        let marks = [
            scope(OwnerKind::Project, 7).mark("one", &key('a')),
            scope(OwnerKind::Project, 7).mark("two", &key('a')),
            scope(OwnerKind::Project, 7).mark("one", &key('b')),
            scope(OwnerKind::Group, 7).mark("one", &key('a')),
        ];
        assert_eq!(marks.iter().collect::<std::collections::HashSet<_>>().len(), marks.len());
        assert!(128 + 1 + marks[0].len() <= 255);
    }

    #[test]
    fn a_stored_record_and_location_read_back_and_forged_ones_do_not() {
        let stored = r#"{"cluster":"c","url":"https://gitlab.com","owner":{"kind":"group","id":7},"id":3,"issuedAt":"2026-01-01T00:00:00Z","expiresAt":null,"retain":false}"#;
        for forged in ["+262142-12-31", "-262143-01-01"] {
            assert_eq!(TokenRecord::parse(&stored.replace("2026-01-01", forged)), None);
            assert_eq!(
                TokenRecord::parse(&stored.replace("null", &format!(r#""{forged}T00:00:00Z""#))),
                None
            );
        }
        assert_eq!(TokenRecord::parse(&stored.replace("gitlab", &"a".repeat(LONGEST_RECORD))), None);
        let record = TokenRecord::parse(stored).unwrap();
        assert_eq!(serde_json::to_string(&record).unwrap(), stored);
        assert_eq!(RunnerScope::of(&record.scope.location()), Some(scope(OwnerKind::Group, 7)));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_record_that_is_accepted_is_plausible_and_reads_back(
            year in "[-+]?[0-9]{4,6}",
            id in "-?[1-9][0-9]{0,20}",
        ) {
            let date = format!("{year}-12-31T23:59:59Z");
            let text = format!(
                r#"{{"cluster":"c","url":"https://a.test","id":{id},"issuedAt":"{date}","expiresAt":"{date}","retain":true}}"#
            );
            if let Some(record) = TokenRecord::parse(&text) {
                prop_assert!((1970..=9999).contains(&record.issued_at.year()));
                prop_assert_eq!(TokenRecord::parse(&serde_json::to_string(&record).unwrap()), Some(record));
            }
        }
    }
}
