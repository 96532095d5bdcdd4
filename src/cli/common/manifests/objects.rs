//! The objects of `-f` that are regcred's, or that those may reference. Pure.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use serde::Deserialize;

use super::{BAD_DATA, Manifest, schema::spec_of};
use crate::{
    api::{
        CaBundleKind, RegistryCredential, ResourceKey, credential::RegistryCredentialSpec,
        issuer::RegistryIssuer,
    },
    util::data::Data,
};

#[derive(Default)]
pub struct ManifestObjects {
    pub resources: Vec<(ResourceKey, RegistryCredentialSpec)>,
    pub issuers: BTreeMap<String, RegistryIssuer>,
    /// An issuer's grants go by their labels.
    pub namespaces: BTreeMap<String, Namespace>,
    secrets: BTreeMap<ResourceKey, Data>,
    config_maps: BTreeMap<ResourceKey, Data>,
}

impl ManifestObjects {
    /// Objects without a namespace get `namespace`. Other kinds are passed over.
    pub fn new(objects: impl IntoIterator<Item = Manifest>, namespace: &str) -> anyhow::Result<Self> {
        let mut manifests = Self::default();
        for object in objects {
            manifests.add(&object, namespace).with_context(|| format!("cannot use {}", object.file))?;
        }
        let is_empty = manifests.resources.is_empty() && manifests.issuers.is_empty();
        ensure!(!is_empty, "what -f names holds no RegistryCredential and no RegistryIssuer");
        Ok(manifests)
    }

    pub fn data(&self, kind: CaBundleKind, object: &ResourceKey) -> Option<&Data> {
        match kind {
            CaBundleKind::Secret => self.secrets.get(object),
            CaBundleKind::ConfigMap => self.config_maps.get(object),
        }
    }

    pub fn add(&mut self, object: &Manifest, namespace: &str) -> anyhow::Result<()> {
        let kind = object.kind();
        if !["RegistryCredential", "RegistryIssuer", "Namespace", "Secret", "ConfigMap"].contains(&kind) {
            return Ok(());
        }
        let key = object.key(namespace)?;
        let invalid = format!("{kind} {} is not valid", key.name);
        self.insert(key, object).context(invalid)
    }

    fn insert(&mut self, key: ResourceKey, manifest: &Manifest) -> anyhow::Result<()> {
        let (name, object) = (key.name.to_string(), &manifest.object);
        match manifest.kind() {
            "Secret" => _ = self.secrets.insert(key, Data::of_secret(&mut manifest.secret()?)),
            "ConfigMap" => {
                let map = ConfigMap::deserialize(object).ok().context(BAD_DATA)?;
                self.config_maps.insert(key, Data::of_config_map(map));
            }
            "Namespace" => {
                let namespace =
                    Namespace::deserialize(object).ok().context("a label or annotation is not text")?;
                self.namespaces.insert(name, namespace);
            }
            "RegistryIssuer" => {
                let issuer = RegistryIssuer::new(&name, spec_of::<RegistryIssuer>(object)?);
                self.issuers.insert(name, issuer);
            }
            _ => {
                let spec = spec_of::<RegistryCredential>(object)?;
                ensure!(
                    spec.source.is_some() == spec.sources.is_empty(),
                    "set exactly one of spec.source and spec.sources"
                );
                self.resources.push((key, spec));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cli::common::manifests;

    const RESOURCE: &str = "kind: RegistryCredential\nmetadata: {name: pull}\nspec:\n";

    fn parse(bytes: &[u8]) -> anyhow::Result<ManifestObjects> {
        ManifestObjects::new(manifests::parse(bytes, "file")?, "shop")
    }

    #[test]
    fn reads_every_example() {
        for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples")).unwrap() {
            let text = std::fs::read_to_string(file.unwrap().path()).unwrap();
            let read = parse(text.as_bytes()).map(|it| it.resources.len());
            assert_eq!(read.unwrap_or(0), text.matches("\nkind: RegistryCredential").count(), "{text}");
        }
    }

    #[test]
    fn reads_files_as_people_save_them() {
        let secret =
            "apiVersion: v1\nkind: Secret\nmetadata: {name: a}\ndata: {x: eA==}\nstringData: {w: z}\n";
        let plain = format!(
            "---\n# note\n---\n{secret}---\n{RESOURCE}  source: {{secret: {{name: a}}}}\n  verify:\n"
        );
        let wide = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let list = json!({"kind": "List", "items": serde_saphyr::from_multiple::<Value>(&plain).unwrap()});
        for bytes in [plain.replace('\n', "\r\n").into_bytes(), wide, list.to_string().into_bytes()] {
            let manifests = parse(&bytes).unwrap();
            assert_eq!(manifests.resources[0].0, ResourceKey::new("shop", "pull"));
            let data = manifests.data(CaBundleKind::Secret, &ResourceKey::new("shop", "a")).unwrap();
            assert_eq!(["x", "w"].map(|key| data.get(key).unwrap()), [b"x", b"z"]);
        }
    }

    #[test]
    fn says_where_a_file_is_wrong_and_never_what_stands_there() {
        let gitlab = |fields: &str| format!("{RESOURCE}  source: {{gitlab: {{project: a/b, {fields}}}}}");
        for (text, complaint) in [
            (
                gitlab("apiTokenSecretRef: hunter2"),
                "spec.source.gitlab.apiTokenSecretRef must be of type object",
            ),
            (format!("{RESOURCE}  sources: []"), "exactly one of spec.source and spec.sources"),
            (
                "kind: RegistryIssuer\nmetadata: {name: a}\nspec: {token: hunter2}".into(),
                "no field spec.token",
            ),
            (
                gitlab("apiTokenSecretRef: {key: hunter2}"),
                "spec.source.gitlab.apiTokenSecretRef.name is missing",
            ),
            (gitlab("apiToken: hunter2"), "there is no field spec.source.gitlab.apiToken"),
            (gitlab("apiTokenSecretRef: {name: a}, scopes: [[hunter2]]"), "scopes[0] must be of type string"),
            ("a: b\nstringData: {token: hunter2\n".into(), "not valid YAML or JSON at line"),
            ("kind: Secret\nmetadata: {name: a}\ndata: {token: hunter2!}".into(), "not base64"),
            ("kind: RegistryCredential\nmetadata: {name: ../hunter2}".into(), "metadata.name"),
            (RESOURCE.into(), "it has no spec"),
            ("hunter2".into(), "holds no RegistryCredential"),
            (String::new(), "holds no RegistryCredential"),
        ] {
            let error = format!("{:#}", parse(text.as_bytes()).err().unwrap());
            assert!(error.contains(complaint) && !error.contains("hunter2"), "{text}: {error}");
        }
    }
}
