//! The objects in what `-f` names. It may hold Secrets, so no error quotes a value from it.

mod document;
mod objects;
pub mod schema;

use std::{
    ffi::OsStr,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, anyhow, ensure};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use serde::Deserialize;
use serde_json::Value;

pub use self::objects::ManifestObjects;
use super::values;
use crate::{
    api::ResourceKey,
    util::text::{clean, decode},
};

/// Of all files together.
const LARGEST_INPUT: usize = 16 << 20;

/// One object, as it was written.
pub struct Manifest {
    /// For messages. Of Helm's output, the template.
    pub file: Arc<str>,
    pub object: Value,
}

/// How far into a folder to read.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// As `kubectl apply -f` does.
    Folder,
    /// All but links and hidden ones, such as `.git`.
    Subfolders,
}

/// Reads a file, stdin for `-`, or the YAML and JSON files in a folder. Each object is built only as it is taken.
pub fn read(path: &Path, depth: Depth) -> anyhow::Result<impl ExactSizeIterator<Item = Manifest> + use<>> {
    let cannot_use = |path: &Path| format!("cannot use {}", path.display());
    let (mut objects, mut room) = (Vec::new(), LARGEST_INPUT);
    let mut read_one = |file: &mut dyn Read, name: &str| {
        let mut bytes = Vec::new();
        file.take(room as u64 + 1).read_to_end(&mut bytes)?;
        room = room.checked_sub(bytes.len()).with_context(|| {
            format!("the input is larger than {} MiB; give a part of it at a time", LARGEST_INPUT >> 20)
        })?;
        objects.extend(split(&bytes, name)?);
        anyhow::Ok(())
    };
    if path == Path::new("-") {
        read_one(&mut std::io::stdin(), "stdin").context("cannot use stdin")?;
    } else {
        let files = if path.is_dir() { files_in(path, depth) } else { Ok(vec![path.into()]) };
        let files = files.with_context(|| cannot_use(path))?;
        let below = if depth == Depth::Folder { ", and folders in it are not read" } else { "" };
        ensure!(!files.is_empty(), "{}: it has no .yaml, .yml or .json file{below}", cannot_use(path));
        for path in &files {
            let mut file = File::open(path).with_context(|| cannot_use(path))?;
            read_one(&mut file, &path.display().to_string()).with_context(|| cannot_use(path))?;
        }
    }
    Ok(objects.into_iter().map(Manifest::of_json))
}

fn files_in(folder: &Path, depth: Depth) -> std::io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in folder.read_dir()? {
        let (entry, is_manifest) = (entry?, |it: &OsStr| it == "yaml" || it == "yml" || it == "json");
        let (path, is_hidden) = (entry.path(), entry.file_name().as_encoded_bytes().starts_with(b"."));
        if entry.file_type()?.is_dir() && depth == Depth::Subfolders && !is_hidden {
            files.extend(files_in(&path, depth)?);
        } else if path.extension().is_some_and(is_manifest) && !path.is_dir() {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}

/// Each object's file, and its JSON.
fn split(bytes: &[u8], file: &str) -> anyhow::Result<Vec<(Arc<str>, Box<str>)>> {
    let text = decode(bytes).context("it is not text in UTF-8 or UTF-16")?;
    let (mut objects, file) = (Vec::new(), Arc::<str>::from(file));
    for (template, document) in document::split(&text)? {
        let file = template.map_or(file.clone(), Arc::from);
        objects.extend(document.0.into_iter().map(|json| (file.clone(), json)));
    }
    Ok(objects)
}

#[cfg(test)]
pub fn parse(bytes: &[u8], file: &str) -> anyhow::Result<Vec<Manifest>> {
    Ok(split(bytes, file)?.into_iter().map(Manifest::of_json).collect())
}

impl Manifest {
    fn of_json((file, json): (Arc<str>, Box<str>)) -> Self {
        Self { file, object: serde_json::from_str(&json).unwrap_or_default() }
    }

    pub fn kind(&self) -> &str {
        self.object["kind"].as_str().unwrap_or_default()
    }

    /// One that names no namespace gets `namespace`.
    pub fn key(&self, namespace: &str) -> anyhow::Result<ResourceKey> {
        let (kind, metadata) = (clean(self.kind(), 64), &self.object["metadata"]);
        let own = metadata["namespace"].as_str().filter(|own| !own.is_empty());
        Ok(ResourceKey::new(
            &values::namespace_name(own.unwrap_or(namespace))
                .map_err(|rule| anyhow!("a {kind}'s metadata.namespace is wrong: {rule}"))?,
            &values::object_name(metadata["name"].as_str().unwrap_or_default())
                .map_err(|rule| anyhow!("a {kind}'s metadata.name is missing or wrong: {rule}"))?,
        ))
    }

    /// With its `stringData` moved into `data`, as the API server would store it.
    pub fn secret(&self) -> anyhow::Result<Secret> {
        let mut object = self.object.clone();
        // The API server skips line ends in base64.
        for value in object["data"].as_object_mut().into_iter().flat_map(|data| data.values_mut()) {
            *value = value.as_str().map_or(value.clone(), |text| text.replace(['\r', '\n'], "").into());
        }
        let mut secret = Secret::deserialize(object).map_err(|_| anyhow!(BAD_DATA))?;
        let plain = secret.string_data.take().into_iter().flatten();
        secret.data.get_or_insert_default().extend(plain.map(|(key, text)| (key, ByteString(text.into()))));
        Ok(secret)
    }
}

const BAD_DATA: &str = "a value is not text, or not base64 where it must be";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_charts_render() {
        let one = "---\n# Source: a.yaml\n---\nkind: Pod\nmode: 0644\nlabels: {app: a, app: b}\n";
        let manifests = parse(one.repeat(1500).as_bytes(), "chart").unwrap();
        assert_eq!(manifests.len(), 1500);
        let expected = serde_json::json!({"kind": "Pod", "mode": 0o644, "labels": {"app": "b"}});
        assert_eq!(manifests[1499].object, expected);
    }

    #[test]
    fn an_object_is_named_after_the_template_that_helm_made_it_from() {
        let text = "---\n# Source: a.yaml\n---\n# Source: b.yaml\n# note\nkind: Pod\n---\nkind: Job\n";
        let files = Vec::from_iter(parse(text.as_bytes(), "stdin").unwrap().into_iter().map(|it| it.file));
        assert_eq!(files, ["b.yaml", "stdin"].map(Arc::from));
    }

    #[test]
    fn reads_a_folders_manifests_in_order_and_nothing_below() {
        let repository = Path::new(env!("CARGO_MANIFEST_DIR"));
        let files =
            Vec::from_iter(read(&repository.join("examples"), Depth::Folder).unwrap().map(|it| it.file));
        assert!(files.len() > 5 && files.is_sorted());
        let error = format!("{:#}", read(&repository.join("tests"), Depth::Folder).err().unwrap());
        assert!(error.contains("tests: it has no .yaml"), "{error}");
    }
}
