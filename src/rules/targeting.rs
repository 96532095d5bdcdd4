//! Which namespaces and ServiceAccounts a resource selects. Pure.

use std::sync::Arc;

use super::{
    consent::Accepts,
    labels::{DigestSet, LabelSelector, Labels},
    objects::{CachedAccount, CachedNamespace},
};
use crate::{
    api::{RegistryCredential, selection::Selection},
    util::{glob::Name, hash::digest},
};

const SYSTEM_NAMESPACES: [&str; 3] = ["kube-system", "kube-public", "kube-node-lease"];
const PLATFORM_PREFIXES: [&str; 3] = ["openshift-", "gke-", "gmp-"];

/// The namespaces that `--protected-namespaces` adds to those that globs and selectors skip.
#[derive(Clone, Debug, Default)]
pub struct ProtectedNamespaces {
    pub globs: Vec<String>,
}

impl ProtectedNamespaces {
    pub fn contains(&self, name: &str) -> bool {
        self.globs.iter().any(|glob| Name::new(name).matches(glob))
    }
}

/// Why globs and selectors put no new copy in a namespace. Prints as a clause about the namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Protection {
    #[error("it belongs to the platform")]
    Platform,
    #[error("it has a RunnerCredential, so anyone's CI job may run there")]
    Runner,
}

/// The objects in a namespace that bear on a resource's [`Reach`].
#[derive(Clone, Copy, Debug, Default)]
pub struct NamespaceContents {
    pub has_runner: bool,
    /// A Secret has the resource's marks. Pods may be pulling with it, so it stays where no new one would go.
    pub has_copy: bool,
}

/// How a resource stands to a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Target,
    /// A tenant named it exactly and it has not agreed, or it has agreed to less than the tenant asks.
    NotAccepted,
    Outside,
}

/// A resource's selections, prepared for many look-ups.
#[derive(Debug)]
pub struct Targeting {
    home: Arc<str>,
    operator_namespace: Arc<str>,
    namespaces: Matcher,
    accounts: Matcher,
    /// What a namespace has to accept for the Secret to be delivered as the spec asks.
    pub needs: Accepts,
    is_for_pods: bool,
    /// The first pattern that was meant as a regular expression, and as a glob matches no valid name.
    pub regex_like: Option<Box<str>>,
}

impl Targeting {
    pub fn new(resource: &RegistryCredential, operator_namespace: Arc<str>) -> Self {
        let target = &resource.spec.target;
        Self {
            home: resource.metadata.namespace.as_deref().unwrap_or_default().into(),
            operator_namespace,
            namespaces: Matcher::new(&target.namespaces),
            accounts: Matcher::new(&target.service_accounts.selection),
            needs: Accepts::needed_for(&target.secret),
            is_for_pods: target.secret.is_for_pods(),
            regex_like: regex_like(&target.namespaces, &["."])
                .or_else(|| regex_like(&target.service_accounts.selection, &["^.", "-.", ".."])),
        }
    }

    /// For a pull Secret that a resource in the operator's namespace delivers to these namespaces.
    pub fn of_selection(namespaces: &Selection, operator_namespace: &Arc<str>) -> Self {
        Self {
            home: operator_namespace.clone(),
            operator_namespace: operator_namespace.clone(),
            namespaces: Matcher::new(namespaces),
            accounts: Matcher::new(&Selection::default()),
            needs: Accepts::PullSecrets,
            is_for_pods: true,
            regex_like: None,
        }
    }

    /// The same for any two that select the same namespaces and ServiceAccounts in the same words.
    pub fn selection_digest(&self) -> u64 {
        digest((&self.namespaces, &self.accounts))
    }

    /// A tenant's resource is any outside the operator's namespace.
    pub fn is_tenant(&self) -> bool {
        self.home != self.operator_namespace
    }

    /// Whether it targets its own namespace by default, and so no other.
    pub fn stays_home(&self) -> bool {
        self.namespaces.names.is_none() && self.namespaces.selector.is_none()
    }

    /// A quick test that matches no globs or selectors. If it is false, the namespace is [`Reach::Outside`].
    pub fn may_reach(&self, name: &str, namespace: &CachedNamespace) -> bool {
        if namespace.terminating || namespace.opts_out {
            return false;
        }
        if self.stays_home() {
            return name == &*self.home;
        }
        let protected =
            namespace.protected || SYSTEM_NAMESPACES.contains(&name) || name == &*self.operator_namespace;
        let is_open = !protected && (!self.needs_consent(name) || namespace.consent.is_some());
        self.names_exactly(name) || (is_open && self.namespaces.is_open_ended())
    }

    /// The one answer that delivery, the webhook and the commands go by.
    pub fn reach(&self, name: &str, namespace: &CachedNamespace, contents: NamespaceContents) -> Reach {
        let is_skipped =
            !contents.has_copy && self.protection(name, namespace, contents.has_runner).is_some();
        if is_skipped || !self.may_reach(name, namespace) || !self.namespaces.matches(name, &namespace.labels)
        {
            return Reach::Outside;
        }
        // A pull Secret that is there already is kept fresh, without the part that is not accepted.
        let needs = if contents.has_copy && self.is_for_pods { Accepts::PullSecrets } else { self.needs };
        match namespace.accepts(name, &self.home, &self.operator_namespace) {
            accepts if accepts >= needs => Reach::Target,
            Accepts::Nothing if !self.names_exactly(name) => Reach::Outside,
            _ => Reach::NotAccepted,
        }
    }

    /// Whether the namespace is a target only for as long as it has a copy.
    pub fn serves_only_existing(&self, name: &str, namespace: &CachedNamespace, has_runner: bool) -> bool {
        let gets_no_new_copy = self.protection(name, namespace, has_runner).is_some()
            || namespace.accepts(name, &self.home, &self.operator_namespace) < self.needs;
        gets_no_new_copy
            && self.reach(name, namespace, NamespaceContents { has_runner, has_copy: true }) == Reach::Target
    }

    /// Why the namespace gets no new copy, even if it matches.
    pub fn protection(
        &self,
        name: &str,
        namespace: &CachedNamespace,
        has_runner: bool,
    ) -> Option<Protection> {
        let is_platforms = namespace.managed_by_aks
            || name == "openshift"
            || PLATFORM_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        let protection =
            is_platforms.then_some(Protection::Platform).or(has_runner.then_some(Protection::Runner));
        protection.filter(|_| self.reaches_by_pattern(name))
    }

    /// Whether this target is one only by the administrator's glob or selector, so that protecting it is a cure.
    pub fn would_skip_if_protected(&self, target: &str) -> bool {
        !self.is_tenant() && self.reaches_by_pattern(target)
    }

    pub fn selects_account(&self, name: &str, account: &CachedAccount) -> bool {
        !account.opts_out && self.accounts.matches(name, &account.labels)
    }

    /// Whether it selects every account that is neither excluded nor opted out.
    pub fn selects_any_account(&self) -> bool {
        let Matcher { names, selector, .. } = &self.accounts;
        names.as_ref().is_none_or(|names| names.globs.split(',').any(|glob| glob == "*"))
            && selector.as_ref().is_none_or(LabelSelector::selects_all)
    }

    fn needs_consent(&self, namespace: &str) -> bool {
        self.is_tenant() && namespace != &*self.home
    }

    fn reaches_by_pattern(&self, target: &str) -> bool {
        !self.stays_home() && !self.names_exactly(target)
    }

    fn names_exactly(&self, namespace: &str) -> bool {
        self.namespaces.names.as_ref().is_some_and(|names| names.exact.contains(namespace))
    }
}

/// The first glob that holds one of the `impossible` strings, which no valid name does. `^` stands for the start.
fn regex_like(selection: &Selection, impossible: &[&str]) -> Option<Box<str>> {
    let mut globs =
        selection.names.iter().flatten().chain(&selection.exclude).filter(|it| it.contains(['*', '?']));
    globs
        .find(|glob| impossible.iter().any(|part| format!("^{glob}").contains(part)))
        .map(|it| it.as_str().into())
}

#[derive(Debug, Hash)]
pub(super) struct Matcher {
    names: Option<NamePatterns>,
    selector: Option<LabelSelector>,
    exclude: NamePatterns,
}

impl Matcher {
    pub fn new(selection: &Selection) -> Self {
        Self {
            names: selection.names.as_deref().map(NamePatterns::new),
            selector: selection.selector.as_ref().map(LabelSelector::new),
            exclude: NamePatterns::new(&selection.exclude),
        }
    }

    /// Whether it can match a name that it does not spell out.
    fn is_open_ended(&self) -> bool {
        self.names.as_ref().is_none_or(|names| !names.globs.is_empty())
    }

    pub fn matches(&self, name: &str, labels: &Labels) -> bool {
        self.selector.as_ref().is_none_or(|selector| selector.selects(labels))
            && self.names.as_ref().is_none_or(|names| names.contains(name))
            && !self.exclude.contains(name)
    }
}

#[derive(Debug, Hash)]
struct NamePatterns {
    exact: DigestSet,
    /// Joined with commas, which the schema allows in no glob.
    globs: String,
}

impl NamePatterns {
    fn new(names: &[String]) -> Self {
        let (globs, exact): (Vec<_>, Vec<_>) = names.iter().partition(|name| name.contains(['*', '?']));
        let globs: Vec<&str> = globs.into_iter().map(String::as_str).collect();
        Self { exact: DigestSet::of(exact), globs: globs.join(",") }
    }

    fn contains(&self, name: &str) -> bool {
        let matches_a_glob = |name: Name| self.globs.split(',').any(|glob| name.matches(glob));
        self.exact.contains(name) || (!self.globs.is_empty() && matches_a_glob(Name::new(name)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{Reach::*, *};

    fn reach_in(home: &str, target: Value, metadata: Value, contents: NamespaceContents) -> Reach {
        let resource = serde_json::from_value(json!({
            "metadata": {"name": "pull", "namespace": home},
            "spec": {"source": {}, "target": target},
        }));
        let protected = ProtectedNamespaces { globs: vec!["vault".into(), "infra-*".into()] };
        let namespace = serde_json::from_value(json!({"metadata": metadata})).unwrap();
        let (name, namespace) =
            (metadata["name"].as_str().unwrap(), CachedNamespace::new(&namespace, &protected));
        Targeting::new(&resource.unwrap(), "operator".into()).reach(name, &namespace, contents)
    }

    fn reach(home: &str, selection: Value, name: &str, labels: Value, accept_from: Option<&str>) -> Reach {
        let annotations = accept_from.map(|list| json!({"regcred.dev/accept-from": list}));
        let metadata = json!({"name": name, "labels": labels, "annotations": annotations});
        reach_in(home, json!({"namespaces": selection}), metadata, NamespaceContents::default())
    }

    #[test]
    fn patterns_skip_a_platforms_or_runners_namespace_unless_it_has_a_copy() {
        let aks = json!({"kubernetes.azure.com/managedby": "aks"});
        for (name, labels, has_runner) in [
            ("openshift", json!({}), false),
            ("openshift-monitoring", json!({}), false),
            ("gke-managed-system", json!({}), false),
            ("gmp-public", json!({}), false),
            ("app-routing-system", aks, false),
            ("ci", json!({}), true),
        ] {
            let reach = |home, selection, has_copy| {
                let metadata = json!({"name": name, "labels": labels});
                reach_in(
                    home,
                    json!({"namespaces": selection}),
                    metadata,
                    NamespaceContents { has_runner, has_copy },
                )
            };
            for pattern in [json!({"selector": {}}), json!({"names": ["*"]})] {
                assert_eq!(reach("operator", pattern.clone(), false), Outside, "{name} {pattern}");
                assert_eq!(reach("operator", pattern, true), Target, "{name}");
            }
            assert_eq!(reach("operator", json!({"names": ["*", name]}), false), Target, "{name}");
            assert_eq!(
                reach("operator", json!({"selector": {}, "exclude": [name]}), true),
                Outside,
                "{name}"
            );
            assert_eq!(reach(name, json!({}), false), Target, "{name}");
        }
    }

    #[test]
    fn accept_from_admits_a_shared_pull_secret_and_no_more() {
        // With accept-from: where there is no copy, and where there is one.
        for (secret, expected) in [
            (json!({"name": "other", "adopt": true}), [Target, Target]),
            (json!({"type": "Opaque"}), [NotAccepted, NotAccepted]),
            (json!({"type": "kubernetes.io/basic-auth"}), [NotAccepted, NotAccepted]),
            (json!({"data": {"url": "a"}}), [NotAccepted, Target]),
            (json!({"labels": {"argocd.argoproj.io/secret-type": "cluster"}}), [NotAccepted, Target]),
            (json!({"annotations": {"a": "b"}}), [NotAccepted, Target]),
            (json!({"adoptionPolicy": "Replace"}), [NotAccepted, Target]),
        ] {
            let reach = |home, annotations: Value| {
                [false, true].map(|has_copy| {
                    let target = json!({"namespaces": {"names": ["sh*"]}, "secret": secret});
                    let metadata = json!({"name": "shop", "annotations": annotations});
                    reach_in(home, target, metadata, NamespaceContents { has_copy, has_runner: false })
                })
            };
            let (pull, any) = ("regcred.dev/accept-from", "regcred.dev/accept-any-from");
            assert_eq!(reach("team", json!({pull: "team", any: "other"})), expected, "{secret}");
            assert_eq!(reach("team", json!({any: "other, te*"})), [Target; 2], "{secret}");
            assert_eq!(reach("team", json!({any: "other"})), [Outside; 2], "{secret}");
            assert_eq!(
                [reach("shop", json!({})), reach("operator", json!({}))],
                [[Target; 2]; 2],
                "{secret}"
            );
        }
    }

    #[test]
    fn selects_namespaces() {
        let not_in =
            json!({"selector": {"matchExpressions": [{"key": "a", "operator": "NotIn", "values": ["1"]}]}});
        let both = json!({"names": ["sh*"], "selector": {"matchLabels": {"a": "1"}}});
        for (selection, name, labels, expected) in [
            (json!({}), "operator", json!({}), Target),
            (json!({"exclude": ["other"]}), "shop", json!({}), Outside),
            (json!({"selector": {}}), "shop", json!({}), Target),
            (json!({"selector": {}}), "kube-system", json!({}), Outside),
            (json!({"names": ["*"]}), "operator", json!({}), Outside),
            (json!({"names": ["*", "kube-system"]}), "kube-system", json!({}), Target),
            (json!({"selector": {}}), "infra-dns", json!({}), Outside),
            (json!({"names": ["va*"]}), "vault", json!({}), Outside),
            (json!({"names": ["va*"]}), "vault-like", json!({}), Target),
            (json!({"names": ["open*"]}), "openshifty", json!({}), Target),
            (json!({"names": ["*", "infra-dns"]}), "infra-dns", json!({}), Target),
            (json!({"names": ["shop"], "exclude": ["s???"]}), "shop", json!({}), Outside),
            (json!({"names": ["shop"]}), "shop", json!({"regcred.dev/ignore": "true"}), Outside),
            (both.clone(), "shop", json!({"a": "1"}), Target),
            (both.clone(), "shop", json!({"a": "2"}), Outside),
            (both, "bank", json!({"a": "1"}), Outside),
            (not_in.clone(), "shop", json!({}), Target),
            (not_in, "shop", json!({"a": "1"}), Outside),
        ] {
            assert_eq!(
                reach("operator", selection.clone(), name, labels, None),
                expected,
                "{selection} {name}"
            );
        }
    }

    #[test]
    fn a_tenant_needs_consent_outside_its_own_namespace() {
        for (names, name, accept_from, expected) in [
            (["*"], "team-a", None, Target),
            (["*"], "shop", None, Outside),
            (["shop"], "shop", None, NotAccepted),
            (["shop"], "shop", Some(""), NotAccepted),
            (["shop"], "shop", Some("team-ab,team"), NotAccepted),
            (["shop"], "shop", Some("bank, team-a\n"), Target),
            (["*"], "shop", Some("team-*"), Target),
            (["*"], "kube-system", Some("*"), Outside),
            (["*"], "gke-gmp-system", Some("*"), Outside),
        ] {
            let reach = reach("team-a", json!({"names": names}), name, json!({}), accept_from);
            assert_eq!(reach, expected, "{names:?} {name} {accept_from:?}");
        }
    }
}
