//! What the manifests hold that bears on a pull. Pure.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{anyhow, ensure};
use k8s_openapi::api::core::v1::{PodTemplateSpec, ServiceAccount};
use serde::Deserialize;
use serde_json::Value;

use super::{first_pods::FirstPods, order::Order};
use crate::{
    api::{Reason, ResourceKey, names, runner::RunnerCredential},
    cli::{
        common::{
            ManifestObjects,
            manifests::{Manifest, schema::spec_of},
            values::{namespace_name, object_name},
        },
        doctor::gather::Overlay,
    },
    diagnosis::{Diagnosis, ObservedSecret, Subject, Workload},
    util::text::clean,
};

/// Where kinds keep the template of their pods. Custom kinds, such as Argo's Rollout, follow suit.
const TEMPLATES: [&str; 4] = ["", "/spec/template", "/spec/jobTemplate/spec/template", "/template"];
/// The fields of a pod that hold quantities. YAML makes numbers of many, which the typed form refuses.
const QUANTITIES: [&str; 4] = ["resources", "overhead", "sizeLimit", "divisor"];
/// Kinds whose controllers make a Secret, and where they give it another name than their own.
const SECRET_MAKERS: [(&str, &str); 3] = [
    ("ExternalSecret", "/spec/target/name"),
    ("SealedSecret", "/spec/template/metadata/name"),
    ("VaultStaticSecret", "/spec/destination/name"),
];

#[derive(Default)]
pub struct ManifestInput {
    pub subjects: Vec<Subject>,
    pub first_pods: BTreeMap<Workload, FirstPods>,
    /// Of the objects whose order is not the default.
    orders: BTreeMap<Workload, Order>,
    pub overlay: Overlay,
    /// regcred's resources, and what they may reference.
    pub objects: ManifestObjects,
    /// The Secrets that another controller will make, with the kind that has it do so.
    pub foreign_secrets: BTreeMap<ResourceKey, &'static str>,
    pub files: BTreeMap<Workload, Arc<str>>,
    /// The faults of the objects themselves, and what could not be checked.
    pub diagnosis: Diagnosis,
}

impl ManifestInput {
    /// Objects without a namespace get `namespace`.
    pub fn add(&mut self, mut manifest: Manifest, namespace: &str) {
        drop_fields(&mut manifest.object, &[]);
        let metadata = &manifest.object["metadata"];
        let text = |field: &str| metadata[field].as_str().filter(|text| !text.is_empty());
        let is_global = ["Namespace", "RegistryIssuer"].contains(&manifest.kind());
        let object = Workload {
            namespace: clean(if is_global { "" } else { text("namespace").unwrap_or(namespace) }, 63),
            kind: clean(manifest.kind(), 63),
            name: clean(text("name").or(text("generateName")).unwrap_or_default(), 253),
        };
        let order = Some(Order::of(&metadata["annotations"])).filter(|order| *order != Order::default());
        self.orders.extend(order.map(|order| (object.clone(), order)));
        let file = manifest.file.clone();
        let kept = self.keep(manifest, &object, namespace).unwrap_or_else(|error| {
            let summary = format!("It is not valid: {}.", error.root_cause());
            let advice = "Correct the manifest, or the values that fill it in.";
            self.diagnosis.add_fault(&object, Reason::InvalidSpec, summary, advice);
            true
        });
        self.files.extend(kept.then_some((object, file)));
    }

    /// Whether `object` is applied only once `other` is Ready.
    pub fn waits_for(&self, object: &Workload, other: &Workload) -> bool {
        self.order(object).sync_wave > self.order(other).sync_wave
    }

    /// Whether `other` is applied only once `workload` has run.
    pub fn comes_before(&self, workload: &Workload, other: &Workload) -> bool {
        self.order(workload) < self.order(other)
    }

    fn order(&self, object: &Workload) -> Order {
        self.orders.get(object).copied().unwrap_or_default()
    }

    /// Takes in what bears on a pull. Returns whether a finding may be about this object.
    fn keep(&mut self, mut manifest: Manifest, object: &Workload, namespace: &str) -> anyhow::Result<bool> {
        let version = manifest.object["apiVersion"].as_str().unwrap_or("v1");
        let group = version.rsplit_once('/').map_or("", |(group, _)| group);
        let is_built_in = !group.contains('.');
        match (group, manifest.kind()) {
            (_, kind) if manifest.object["sops"].is_object() => {
                if kind == "Secret" {
                    self.foreign_secrets
                        .insert(ResourceKey::new(&object.namespace, &object.name), "SOPS file");
                }
                self.diagnosis
                    .unchecked
                    .insert(format!("What {} holds: SOPS has encrypted it.", manifest.file));
                return Ok(false);
            }
            ("", "Secret") => match manifest.secret() {
                Ok(secret) => {
                    self.overlay.secrets.insert(manifest.key(namespace)?, ObservedSecret::new(&secret, None));
                    self.objects.add(&manifest, namespace)?;
                }
                Err(error) if manifest.object["type"] == names::PULL_SECRET_TYPE => return Err(error),
                Err(_) => return Ok(false),
            },
            ("", "ServiceAccount") => {
                let account =
                    ServiceAccount::deserialize(&manifest.object).map_err(|_| anyhow!(WRONG_TYPE))?;
                self.overlay.accounts.insert(manifest.key(namespace)?, account);
            }
            // A ConfigMap matters only as a CA bundle, so a fault in it is reported by the resource that names it.
            ("", "ConfigMap") => return Ok(self.objects.add(&manifest, namespace).is_ok()),
            ("", "Namespace") | ("regcred.dev", "RegistryCredential" | "RegistryIssuer") => {
                self.objects.add(&manifest, namespace)?
            }
            ("regcred.dev", "RunnerCredential") => {
                let spec = spec_of::<RunnerCredential>(&manifest.object)?;
                self.overlay.with_runners.insert(spec.secret_namespace.unwrap_or(object.namespace.clone()));
            }
            (_, kind) => {
                if let Some((kind, pointer)) = SECRET_MAKERS.iter().find(|(maker, _)| *maker == kind) {
                    let name =
                        manifest.object.pointer(pointer).and_then(Value::as_str).unwrap_or(&object.name);
                    self.foreign_secrets.insert(ResourceKey::new(&object.namespace, name), kind);
                    return Ok(false);
                }
                return match subject(&mut manifest, object) {
                    Ok(None) if !names_an_image(&manifest.object["spec"]) => Ok(false),
                    Ok(Some((subject, _))) if subject.containers.is_empty() => {
                        let why = "a patch, a trigger or a variable has yet to complete them";
                        self.diagnosis
                            .unchecked
                            .insert(format!("The images of {} {}: {why}.", object.kind, object.name));
                        Ok(false)
                    }
                    Ok(Some((subject, first_pods))) => {
                        self.subjects.push(subject);
                        self.first_pods.extend(first_pods.map(|pods| (object.clone(), pods)));
                        Ok(true)
                    }
                    Err(error) if is_built_in => Err(error),
                    Ok(None) | Err(_) => {
                        self.diagnosis.unchecked.insert(format!(
                            "The images of each {}: it has no pod template that regcred can read.",
                            object.kind
                        ));
                        Ok(false)
                    }
                };
            }
        }
        Ok(true)
    }
}

const WRONG_TYPE: &str = "a field has the wrong type; `kubectl apply --dry-run=server` says which";

/// A workload that is suspended or scaled to zero counts too: it is being installed to run one day. One that is yet to be
/// completed has no containers.
fn subject(
    manifest: &mut Manifest,
    workload: &Workload,
) -> anyhow::Result<Option<(Subject, Option<FirstPods>)>> {
    let has_containers = |at: &&str| manifest.object.pointer(&format!("{at}/spec/containers")).is_some();
    let at = TEMPLATES.into_iter().find(has_containers);
    let Some(template) = at.and_then(|at| manifest.object.pointer_mut(at)) else { return Ok(None) };
    drop_fields(template, &QUANTITIES);
    let template = PodTemplateSpec::deserialize(&*template).map_err(|_| anyhow!(WRONG_TYPE))?;
    let mut subject = Subject::of_template(workload.clone(), &template);

    let spec = template.spec.unwrap_or_default();
    let has_trigger = manifest.object["metadata"]["annotations"].get("image.openshift.io/triggers").is_some()
        || manifest.object["spec"]["triggers"]
            .as_array()
            .is_some_and(|all| all.iter().any(|it| it["type"] == "ImageChange"));
    let images = spec.init_containers.iter().flatten().chain(&spec.containers).map(|it| it.image.as_deref());
    if has_trigger || spec.containers.is_empty() || images.into_iter().any(is_placeholder) {
        subject.containers.clear();
        return Ok(Some((subject, None)));
    }
    let first_pods = FirstPods::of(&manifest.object, &spec);
    let account =
        [spec.service_account_name, spec.service_account].into_iter().flatten().find(|it| !it.is_empty());
    // These names go into request paths.
    subject.service_account = object_name(account.as_deref().unwrap_or("default"))
        .map_err(|rule| anyhow!("its serviceAccountName is wrong: {rule}"))?;
    ensure!(namespace_name(&workload.namespace).is_ok(), "no namespace can have that name");
    // A chart's hooks and operators make many of the Secrets that are mounted, so those are not judged.
    subject.containers.iter_mut().for_each(|container| container.needs = Vec::new());
    Ok(Some((subject, first_pods)))
}

/// Removes those fields at any depth, and each null, which the API server takes for nothing.
fn drop_fields(value: &mut Value, names: &[&str]) {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, field| !field.is_null() && !names.contains(&name.as_str()));
            fields.values_mut().for_each(|field| drop_fields(field, names));
        }
        Value::Array(items) => {
            items.retain(|item| !item.is_null());
            items.iter_mut().for_each(|item| drop_fields(item, names));
        }
        _ => {}
    }
}

/// Whether it has a field such as `image`, `imageName` or `baseImage` that may hold an image's name.
fn names_an_image(value: &Value) -> bool {
    let is_name = |field: &Value| {
        field.is_string() || field["repository"].is_string() || field["name"].is_string() || field.is_array()
    };
    match value {
        Value::Object(fields) => fields.iter().any(|(name, field)| {
            let name = name.to_ascii_lowercase();
            name.contains("image") && !name.contains("pull") && is_name(field) || names_an_image(field)
        }),
        Value::Array(items) => items.iter().any(names_an_image),
        _ => false,
    }
}

/// Whether something else has yet to fill the image in: a patch's base, an OpenShift trigger, envsubst, Flux or ko. An
/// empty one is none of these: it is what a chart renders for a missing value.
fn is_placeholder(image: Option<&str>) -> bool {
    image.is_none_or(|it| {
        it.trim().is_empty() && !it.is_empty() || it.contains(['$', '{', '<']) || it.starts_with("ko://")
    })
}
