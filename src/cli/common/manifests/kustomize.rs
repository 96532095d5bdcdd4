//! Telling which folders hold the inputs of Kustomize, and not what will be applied. Pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use serde::de::IgnoredAny;

/// The fields of a kustomization that change nothing about a pull.
const HARMLESS: [&str; 7] =
    ["apiVersion", "kind", "metadata", "resources", "labels", "commonLabels", "commonAnnotations"];

/// All folders that have a kustomization, if any of those does more than list files: an overlay completes its bases too.
pub fn unfinished_folders<'a>(files: &[(&'a Path, String)]) -> BTreeSet<&'a Path> {
    let kustomizations =
        || files.iter().filter(|(path, _)| path.file_stem().is_some_and(|stem| stem == "kustomization"));
    let transforms = kustomizations().any(|(_, text)| {
        let fields = serde_saphyr::from_str::<BTreeMap<String, IgnoredAny>>(text).unwrap_or_default();
        fields.keys().any(|field| !HARMLESS.contains(&field.as_str()))
    });
    kustomizations().filter(|_| transforms).filter_map(|(path, _)| path.parent()).collect()
}
