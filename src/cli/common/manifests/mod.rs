//! The objects in what `-f` names. It may hold Secrets, so no error quotes a value from it.

mod document;
mod kustomize;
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

use self::document::BadFile;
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

type FileAndJson = (Arc<str>, Box<str>);

/// What `-f` names.
pub struct Manifests {
    objects: Vec<FileAndJson>,
    /// With [`Depth::Subfolders`], the files that something else has yet to complete, each with why.
    pub unread: Vec<String>,
}

impl Manifests {
    /// Each object is built only as it is taken.
    pub fn objects(self) -> impl ExactSizeIterator<Item = Manifest> {
        self.objects.into_iter().map(Manifest::of_json)
    }
}

/// Reads a file, stdin for `-`, or the YAML and JSON files in a folder.
pub fn read(path: &Path, depth: Depth) -> anyhow::Result<Manifests> {
    let cannot_use = |path: &Path| format!("cannot use {}", path.display());
    let mut room = LARGEST_INPUT;
    let mut text_of = |file: &mut dyn Read| {
        let mut bytes = Vec::new();
        file.take(room as u64 + 1).read_to_end(&mut bytes)?;
        room = room.checked_sub(bytes.len()).with_context(|| {
            format!("the input is larger than {} MiB; give a part of it at a time", LARGEST_INPUT >> 20)
        })?;
        decode(&bytes).context("it is not text in UTF-8 or UTF-16")
    };
    if path == Path::new("-") {
        let objects = text_of(&mut std::io::stdin()).and_then(|text| Ok(split(&text, "stdin")?));
        return Ok(Manifests { objects: objects.context("cannot use stdin")?, unread: Vec::new() });
    }
    let files = if path.is_dir() { files_in(path, depth) } else { Ok(vec![path.into()]) };
    let files = files.with_context(|| cannot_use(path))?;
    let below = if depth == Depth::Folder { ", and folders in it are not read" } else { "" };
    ensure!(!files.is_empty(), "{}: it has no .yaml, .yml or .json file{below}", cannot_use(path));
    let mut texts = Vec::new();
    for path in &files {
        let text = File::open(path).map_err(Into::into).and_then(|mut file| text_of(&mut file));
        texts.push((path.as_path(), text.with_context(|| cannot_use(path))?));
    }

    let is_tree = depth == Depth::Subfolders && path.is_dir();
    let built = if is_tree { kustomize::unfinished_folders(&texts) } else { Default::default() };
    let unread = built.iter().map(|folder| {
        format!(
            "The files in {0}: Kustomize completes them. Give -f the output of `kubectl kustomize {0}`.",
            folder.display()
        )
    });
    let mut manifests = Manifests { objects: Vec::new(), unread: unread.collect() };
    for (path, text) in texts.into_iter().filter(|(path, _)| !path.ancestors().any(|it| built.contains(it))) {
        match split(&text, &path.display().to_string()) {
            Err(BadFile::Syntax(_)) if is_tree && text.contains("{{") => manifests.unread.push(format!(
                "{}: it is a template. Give -f the output of `helm template`.",
                path.display()
            )),
            objects => manifests.objects.extend(objects.with_context(|| cannot_use(path))?),
        }
    }
    Ok(manifests)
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

fn split(text: &str, file: &str) -> Result<Vec<FileAndJson>, BadFile> {
    let (mut objects, file) = (Vec::new(), Arc::<str>::from(file));
    for (template, document) in document::split(text)? {
        let file = template.map_or(file.clone(), Arc::from);
        objects.extend(document.0.into_iter().map(|json| (file.clone(), json)));
    }
    Ok(objects)
}

#[cfg(test)]
pub fn parse(bytes: &[u8], file: &str) -> anyhow::Result<Vec<Manifest>> {
    Ok(split(&decode(bytes).context("it is not text")?, file)?.into_iter().map(Manifest::of_json).collect())
}

impl Manifest {
    fn of_json((file, json): FileAndJson) -> Self {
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
        let files = Vec::from_iter(
            read(&repository.join("examples"), Depth::Folder).unwrap().objects().map(|it| it.file),
        );
        assert!(files.len() > 5 && files.is_sorted());
        let error = format!("{:#}", read(&repository.join("tests"), Depth::Folder).err().unwrap());
        assert!(error.contains("tests: it has no .yaml"), "{error}");
    }
}
