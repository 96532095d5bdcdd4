//! Reads what people asked for from their objects, as the documentation defines it and with none of regcred's code.

use serde_json::{Value, json};

use super::timeline::{Time, Timeline, Version};
use crate::gitlab::DeployToken;
use crate::{items, merged, text};

const CONSENT: &str = "regcred.dev/accept-from";
const FULL_CONSENT: &str = "regcred.dev/accept-any-from";
/// Only an exact name reaches these, and the operator's own.
const SYSTEM_NAMESPACES: [&str; 3] = ["kube-system", "kube-public", "kube-node-lease"];

/// The source that a token was minted for, by its name: `regcred:CLUSTER:NAMESPACE/NAME[/SOURCE]`.
#[derive(Clone, Copy)]
pub(super) struct Origin<'a> {
    /// `NAMESPACE/NAME`
    pub resource: &'a str,
    pub source: Option<&'a str>,
}

impl<'a> Origin<'a> {
    /// None for anyone else's token, and for one of `regcred check`.
    pub fn of(token: &'a DeployToken) -> Option<Self> {
        let (cluster, key) = token.name.strip_prefix("regcred:")?.split_once(':')?;
        let (resource, source) = match key.match_indices('/').nth(1) {
            Some((slash, _)) => (&key[..slash], Some(&key[slash + 1..])),
            None => (key, None),
        };
        (token.created_by.is_some() && !cluster.starts_with("check-")).then_some(Self { resource, source })
    }

    /// What the resource says that this source's tokens are to be made from. Null if it has no such source.
    pub fn definition(self, resource: &Value) -> Value {
        let spec = &resource["spec"];
        let item = match self.source {
            None => {
                spec.get("source").map(|it| merged(it.clone(), json!({"registries": spec["registries"]})))
            }
            Some(name) => items(&spec["sources"]).iter().find(|item| item["name"] == name).cloned(),
        };
        item.map(|item| merged(item, json!({"rotation": null}))).unwrap_or_default()
    }

    /// The definitions in these versions, from the first that has the source.
    pub fn definitions(self, versions: &[Version<Value>]) -> Vec<Value> {
        let mut all: Vec<_> =
            versions.iter().map(|it| self.definition(&it.state)).skip_while(Value::is_null).collect();
        all.dedup();
        all
    }
}

pub(super) fn namespace_of(key: &str) -> &str {
    key.split('/').next().unwrap_or_default()
}

pub(super) fn is_ending(object: &Version<Value>) -> bool {
    object.is_gone || !object.state["metadata"]["deletionTimestamp"].is_null()
}

pub(super) fn retains(resource: &Value) -> bool {
    resource["spec"]["deletionPolicy"] == "Retain"
}

pub(super) fn rotate_request(resource: &Value) -> &str {
    text(&resource["metadata"]["annotations"]["regcred.dev/rotate"])
}

/// Whether the resource's annotation asks to revoke the tokens of `source`.
pub(super) fn asks_to_revoke(resource: &Value, source: Option<&str>) -> bool {
    let Some(rest) = rotate_request(resource).strip_prefix("revoke:") else { return false };
    let named = rest.strip_prefix("source=").and_then(|rest| rest.split(':').next());
    let named = named.filter(|name| items(&resource["spec"]["sources"]).iter().any(|it| it["name"] == *name));
    named.is_none() || source.is_none() || named == source
}

fn matches_glob(glob: &[u8], name: &[u8]) -> bool {
    // A hostile tenant lists thousands of near misses, which would take minutes below. Their ends tell them apart.
    let ending = glob.rsplit(|symbol| matches!(symbol, b'*' | b'?')).next().unwrap_or_default();
    if !name.ends_with(ending) {
        return false;
    }
    // For each length, whether the glob so far matches that much of the name.
    let mut matched: Vec<bool> = (0..=name.len()).map(|length| length == 0).collect();
    for symbol in glob {
        let mut next = vec![*symbol == b'*' && matched[0]];
        for (index, letter) in name.iter().enumerate() {
            next.push(match symbol {
                b'*' => matched[index + 1] || next[index],
                _ => matched[index] && (*symbol == b'?' || symbol == letter),
            });
        }
        matched = next;
    }
    matched[name.len()]
}

fn is_listed<'a>(mut globs: impl Iterator<Item = &'a str>, name: &str) -> bool {
    globs.any(|glob| matches_glob(glob.trim().as_bytes(), name.as_bytes()))
}

/// A selection that has neither `names` nor `selector` selects the namespace `default`.
fn selects(selection: &Value, default: &str, namespace: &Value) -> bool {
    let (name, labels) = (text(&namespace["metadata"]["name"]), &namespace["metadata"]["labels"]);
    let has = |field: &str| is_listed(items(&selection[field]).iter().map(text), name);
    let (names, selector) = (&selection["names"], &selection["selector"]);
    let meets = |expression: &Value| {
        let label = &labels[text(&expression["key"])];
        match text(&expression["operator"]) {
            "In" => items(&expression["values"]).contains(label),
            "NotIn" => !items(&expression["values"]).contains(label),
            "Exists" => !label.is_null(),
            _ => label.is_null(),
        }
    };
    (if names.is_null() { !selector.is_null() || name == default } else { has("names") })
        && selector["matchLabels"].as_object().into_iter().flatten().all(|(key, value)| labels[key] == *value)
        && items(&selector["matchExpressions"]).iter().all(meets)
        && !has("exclude")
}

fn accepts(namespace: &Value, annotation: &str, tenant: &str) -> bool {
    is_listed(text(&namespace["metadata"]["annotations"][annotation]).split(','), tenant)
}

impl Timeline {
    /// Whether the namespace lets a resource in `home` write a pull Secret, at least.
    pub(super) fn consents(&self, namespace: &Value, home: &str) -> bool {
        !self.is_tenant(home)
            || namespace["metadata"]["name"] == home
            || [CONSENT, FULL_CONSENT].iter().any(|annotation| accepts(namespace, annotation, home))
    }

    /// Whether the resource asks for a Secret of that name in the namespace, and may.
    pub(super) fn targets(&self, resource: &Value, namespace: &Value, name: &str) -> bool {
        let (home, target) = (text(&resource["metadata"]["namespace"]), &resource["spec"]["target"]);
        let secret = &target["secret"];
        let is_plain = ["data", "labels", "annotations"].iter().all(|field| secret[field].is_null())
            && secret["adoptionPolicy"] != "Replace"
            && matches!(text(&secret["type"]), "" | "kubernetes.io/dockerconfigjson");
        let is_unlimited = !self.is_tenant(home)
            || namespace["metadata"]["name"] == home
            || accepts(namespace, FULL_CONSENT, home);
        let place = &namespace["metadata"]["name"];
        let is_protected = SYSTEM_NAMESPACES.contains(&text(place)) || !self.is_tenant(text(place));
        let is_default = ["names", "selector"].iter().all(|field| target["namespaces"][field].is_null());
        secret.get("name").unwrap_or(&resource["metadata"]["name"]) == name
            && selects(&target["namespaces"], home, namespace)
            && (!is_protected || is_default || items(&target["namespaces"]["names"]).contains(place))
            && namespace["metadata"]["labels"]["regcred.dev/ignore"] != "true"
            && (is_unlimited || is_plain && accepts(namespace, CONSENT, home))
    }

    /// From each change of the issuer or of the namespace `home` on: whether the issuer denies it the token.
    pub(super) fn denials(&self, issuer: &str, home: &str, token: &DeployToken) -> Vec<(Time, bool)> {
        let lives = self.issuers.get(&format!("/{issuer}")).zip(self.namespaces.get(&format!("/{home}")));
        let Some((issuer, namespace)) = lives.filter(|_| self.is_tenant(home)) else { return Vec::new() };
        let mut moments: Vec<_> = issuer.0.iter().chain(&namespace.0).map(|it| it.seen).collect();
        moments.sort();
        let verdict = |moment| {
            let (issuer, namespace) = (issuer.at(moment)?, namespace.at(moment)?);
            let mut grants = items(&issuer.state["spec"]["grants"]).iter();
            Some((moment, !issuer.is_gone && !grants.any(|grant| covers(grant, &namespace.state, token))))
        };
        moments.into_iter().filter_map(verdict).collect()
    }
}

fn covers(grant: &Value, namespace: &Value, token: &DeployToken) -> bool {
    let metadata = &namespace["metadata"];
    let labels = metadata["labels"].as_object().into_iter().flatten();
    let variables = labels.map(|(key, value)| (format!("$(label:{key})"), text(value)));
    let variables: Vec<_> = variables.chain([("$(namespace)".into(), text(&metadata["name"]))]).collect();
    let has_path = |path: &Value| {
        let set = variables.iter().filter(|(_, value)| !value.is_empty());
        let path = set.fold(text(path).to_owned(), |path, (name, value)| path.replace(name, value));
        format!("{}/", token.owner.to_lowercase())
            .starts_with(&format!("{}/", path.trim_matches('/').to_lowercase()))
    };
    let has_scope = |scope: &String| match grant.get("scopes") {
        Some(scopes) => items(scopes).iter().any(|granted| granted == scope),
        None => scope == "read_registry",
    };
    selects(&grant["namespaces"], "", namespace)
        && items(&grant["paths"]).iter().any(has_path)
        && token.scopes.iter().all(has_scope)
}

/// A registry key or an image without what the kubelet ignores, and with a final slash.
pub(super) fn normalised(key: &str) -> String {
    let key = format!("{}/", key.rsplit("://").next().unwrap_or(key).trim_end_matches('/')).to_lowercase();
    let (host, path) = key.split_once('/').unwrap_or_default();
    format!("{host}/{}", path.strip_prefix("v1/").or(path.strip_prefix("v2/")).unwrap_or(path))
}
