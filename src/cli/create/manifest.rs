//! From the flags of `create` to the objects that they stand for. Defaults are left unsaid.

use std::collections::BTreeMap;

use anyhow::bail;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DynamicObject, ObjectMeta, TypeMeta};
use serde_json::{Value, json};

use super::{cloud::CloudArgs, sources::SourceArgs, vendor::VendorArgs};
use crate::{
    api::GoDuration,
    cli::common::{
        AnyResource, OutputFormat, ResourceKind, access,
        values::{namespace_name, object_name},
    },
    util::text,
};

const ISSUER: &str = "Issuer options";
const REGISTRY: &str = "Delivery options";
const RUNNER: &str = "Runner options";

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("owner").conflicts_with_all(["project", "group", "from_secret"])))]
pub struct SpecArgs {
    /// The credential's name
    #[arg(value_parser = object_name)]
    name: String,
    /// The name of the Secret that pods use [default: NAME]
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    secret_name: Option<String>,

    #[command(flatten)]
    pub sources: SourceArgs,

    /// The namespaces to serve: names or globs [default: the credential's own]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = trimmed, help_heading = REGISTRY)]
    to: Vec<String>,
    /// Serve the namespaces that have these labels
    #[arg(long, value_name = "KEY[=VALUE]", value_delimiter = ',', value_parser = label, help_heading = REGISTRY)]
    to_labels: Vec<(String, Option<String>)>,
    /// Namespaces to leave out: names or globs
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = trimmed, help_heading = REGISTRY)]
    exclude: Vec<String>,
    /// How long a token lives if it cannot be replaced. Harbor has 48h, and an issuer may have less [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = go_duration, help_heading = REGISTRY)]
    lifetime: Option<String>,
    /// The registry, as HOST[:PORT][/PATH] [default: what GitLab reports]
    #[arg(long, value_delimiter = ',', value_parser = trimmed, help_heading = REGISTRY)]
    registry: Vec<String>,
    /// Take over a pull Secret of that name that someone else made
    #[arg(long, help_heading = REGISTRY)]
    adopt: bool,

    /// Create a RegistryIssuer: an API token in the operator's namespace, which others use without holding it
    #[arg(long, group = "owner", help_heading = ISSUER)]
    #[arg(conflicts_with_all = ["secret_name", "lifetime", "registry", "adopt", "dependency_proxy", "runner"])]
    pub new_issuer: bool,
    /// The paths that the namespaces of --to and --to-labels may ask for, such as 'teams/$(label:team)'
    #[arg(long, value_name = "PATHS", value_delimiter = ',', value_parser = trimmed, help_heading = ISSUER)]
    grant: Vec<String>,
    /// Also give those namespaces a pull Secret of this name for the paths, so that they need no credential
    #[arg(long, value_name = "SECRET", value_parser = object_name, requires = "grant", help_heading = ISSUER)]
    deliver: Option<String>,
    /// The longest lifetime that they may ask for [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = go_duration, help_heading = ISSUER)]
    max_lifetime: Option<String>,

    /// Create a RunnerCredential, which makes a GitLab runner and keeps its token
    #[arg(long, help_heading = RUNNER)]
    #[arg(conflicts_with_all = ["to", "to_labels", "exclude", "lifetime", "registry", "adopt"])]
    runner: bool,
    /// A runner for the whole instance, in place of --project or --group
    #[arg(long, group = "owner", help_heading = RUNNER)]
    instance: bool,
    /// The tags of the jobs that the runner takes
    #[arg(long, value_name = "TAGS", value_delimiter = ',', value_parser = trimmed, help_heading = RUNNER)]
    tag: Vec<String>,
    /// The runner's namespace, where its Secret goes. Only for a credential in the operator's namespace
    #[arg(long, value_name = "NAMESPACE", value_parser = namespace_name, help_heading = RUNNER)]
    secret_namespace: Option<String>,

    #[command(flatten)]
    cloud: CloudArgs,
    #[command(flatten)]
    vendor: VendorArgs,
}

pub struct NewResource {
    pub kind: ResourceKind,
    pub resource: DynamicObject,
    /// Holds `--ca-file` for the operator.
    pub config_map: Option<ConfigMap>,
}

impl SpecArgs {
    pub fn needs_registry_from_gitlab(&self) -> bool {
        !self.runner && !self.new_issuer && self.registry.is_empty() && !self.sources.dependency_proxy
    }

    /// Whether it means other namespaces than `own`.
    pub fn reaches_out(&self, own: &str) -> bool {
        !self.new_issuer && (!self.to_labels.is_empty() || self.to.iter().any(|name| name != own))
    }

    fn spec(&self) -> anyhow::Result<(ResourceKind, Value)> {
        if !self.runner && (self.instance || !self.tag.is_empty() || self.secret_namespace.is_some()) {
            bail!("--instance, --tag and --secret-namespace are for a runner; add --runner");
        }
        if !self.exclude.is_empty() && self.to.is_empty() && self.to_labels.is_empty() {
            bail!("--exclude needs --to or --to-labels; for every other namespace, add --to '*'");
        }
        if !self.new_issuer && (!self.grant.is_empty() || self.max_lifetime.is_some()) {
            bail!("--grant, --deliver and --max-lifetime are for an issuer; add --new-issuer");
        }
        let (token_secret, pull_secret) = (self.sources.token_secret(&self.name), self.secret_name.as_ref());
        if !self.new_issuer && token_secret == *pull_secret.unwrap_or(&self.name) {
            bail!(
                "the API token and the pods' Secret would both be \"{token_secret}\"; choose another --secret-name"
            );
        }
        let other = self.cloud.source()?.or(self.vendor.source(self.cloud.service_account.as_deref())?);
        if self.new_issuer {
            return Ok((ResourceKind::RegistryIssuer, self.issuer_spec()?));
        }
        if self.runner {
            let mut gitlab = self.sources.only_gitlab(&self.name)?;
            gitlab["instance"] = self.instance.into();
            let spec = json!({"gitlab": gitlab, "runner": {"tags": self.tag}, "secretName": self.secret_name, "secretNamespace": self.secret_namespace});
            return Ok((ResourceKind::RunnerCredential, spec));
        }
        Ok((ResourceKind::RegistryCredential, self.credential_spec(other)?))
    }

    /// `other` is a source that is neither GitLab nor a Secret.
    fn credential_spec(&self, other: Option<Value>) -> anyhow::Result<Value> {
        let mut spec = json!({
            "rotation": {"lifetime": self.lifetime},
            "target": {"secret": {"name": self.secret_name, "adopt": self.adopt}, "namespaces": self.selection()},
        });
        let items: Vec<Value> = match other {
            Some(source) => vec![source],
            None => self.sources.items(&self.name)?,
        };
        match <[Value; 1]>::try_from(items) {
            Ok([mut only]) => {
                let own = only["registries"].take().as_array().cloned().unwrap_or_default();
                spec["registries"] =
                    own.into_iter().chain(self.registry.iter().map(|key| json!(key))).collect();
                only["name"] = Value::Null;
                spec["source"] = only;
            }
            Err(_) if !self.registry.is_empty() => {
                bail!(
                    "--registry goes with one source; for a Secret among several, give --from-secret NAME=REGISTRY"
                )
            }
            Err(several) => spec["sources"] = several.into(),
        }
        Ok(spec)
    }

    fn issuer_spec(&self) -> anyhow::Result<Value> {
        if self.grant.is_empty() != (self.to.is_empty() && self.to_labels.is_empty()) {
            bail!(
                "--grant says what may be asked for, and --to or --to-labels by which namespaces; give both"
            );
        }
        let grant =
            (!self.grant.is_empty()).then(|| json!({"namespaces": self.selection(), "paths": self.grant, "deliver": {"secretName": self.deliver}}));
        let gitlab = self.sources.only_gitlab(&self.name)?;
        Ok(json!({"gitlab": gitlab, "maxLifetime": self.max_lifetime, "grants": Vec::from_iter(grant)}))
    }

    fn selection(&self) -> Value {
        let equal: BTreeMap<_, _> =
            self.to_labels.iter().filter_map(|(key, value)| Some((key, value.as_ref()?))).collect();
        let present = self.to_labels.iter().filter(|(_, value)| value.is_none());
        let present: Vec<_> = present.map(|(key, _)| json!({"key": key, "operator": "Exists"})).collect();
        json!({"names": self.to, "selector": {"matchLabels": equal, "matchExpressions": present}, "exclude": self.exclude})
    }
}

impl NewResource {
    pub fn new(args: &SpecArgs, namespace: Option<&str>, ca_bundle: Option<Vec<u8>>) -> anyhow::Result<Self> {
        let metadata = |name| ObjectMeta {
            name: Some(name),
            namespace: namespace.map(Into::into),
            ..Default::default()
        };
        let (kind, mut spec) = args.spec()?;
        let config_map = ca_bundle
            .map(|bundle| access::ca_config_map(bundle, metadata(format!("{}-ca", args.name))))
            .transpose()?;
        spec["caBundleRef"] = json!({"name": config_map.as_ref().map(|map| &map.metadata.name)});
        drop_unset(&mut spec);
        let resource = DynamicObject {
            metadata: ObjectMeta {
                namespace: namespace.filter(|_| !args.new_issuer).map(Into::into),
                ..metadata(args.name.clone())
            },
            types: Some(TypeMeta { api_version: "regcred.dev/v1".into(), kind: kind.to_string() }),
            data: json!({"spec": spec}),
        };
        Ok(Self { kind, resource, config_map })
    }

    pub fn as_resource(&self) -> AnyResource {
        AnyResource::new(self.kind, self.resource.clone())
    }

    pub fn render(&self, format: OutputFormat) -> anyhow::Result<String> {
        Ok(match (&self.config_map, format) {
            (None, _) => format.render(&self.resource)?,
            (Some(map), OutputFormat::Yaml) => {
                format!("{}---\n{}", format.render(map)?, format.render(&self.resource)?)
            }
            (Some(map), OutputFormat::Json) => {
                format.render(&json!({"apiVersion": "v1", "kind": "List", "items": [map, self.resource]}))?
            }
        })
    }
}

/// Removes the fields of flags that were not given, and the sections that this leaves empty.
fn drop_unset(value: &mut Value) {
    value.as_array_mut().into_iter().flatten().for_each(drop_unset);
    let Value::Object(fields) = value else { return };
    fields.retain(|_, field| {
        drop_unset(field);
        ![Value::Null, json!(false), json!([]), json!({})].contains(field)
    });
}

fn trimmed(value: &str) -> Result<String, &'static str> {
    Some(text::trim(value).to_owned()).filter(|value| !value.is_empty()).ok_or("it is empty")
}

fn label(pair: &str) -> Result<(String, Option<String>), &'static str> {
    let parts = pair.split_once("==").or(pair.split_once('='));
    let (key, value) = parts.map_or((pair, None), |(key, value)| (key, Some(value.trim().to_owned())));
    if key.trim().is_empty() || key.trim().contains(['!', ' ']) {
        return Err("give KEY=VALUE or KEY; for other kinds of selector, edit the output of --dry-run");
    }
    Ok((key.trim().to_owned(), value))
}

fn go_duration(value: &str) -> Result<String, &'static str> {
    let duration = GoDuration(value.to_owned());
    duration
        .parse()
        .map(|_| duration.0)
        .ok_or("give a duration such as 15m or 24h; there is no unit for days")
}
