//! Imports point one way: down the layers, and never from one controller to another.

use std::{fs, path::Path};

/// From the top. A module may import from its own layer and from those after it.
const LAYERS: [&[&str]; 13] = [
    &["fuzz"],
    &["cli"],
    &["operator"],
    &["controller", "webhook"],
    &["cluster"],
    &["diagnosis"],
    &["rules"],
    &["rotation"],
    &["source"],
    &["gitlab"],
    &["registry"],
    &["net"],
    &["util", "api"],
];

fn is_allowed(importer: &[String], imported: &[String]) -> bool {
    let layer = |module: &String| LAYERS.iter().position(|layer| layer.contains(&module.as_str()));
    match (importer, imported) {
        ([from, ..], [to, ..]) if from == "cli" && (to == "controller" || to == "webhook") => false,
        ([from, one, ..], [to, other, ..]) if from == "controller" && to == "controller" => {
            one == other || other == "channels"
        }
        // What `lib.rs` itself defines, such as `seeded`, is in no layer.
        ([from, ..], [to, ..]) => layer(to).is_none_or(|to| layer(from).is_some_and(|from| from <= to)),
        _ => true,
    }
}

/// Every path in `code` that starts with `crate` or `super`, from the crate's root and with braces expanded.
fn paths_in(code: &str, module: &[String]) -> Vec<Vec<String>> {
    let mut spaced = code.replace("::", " :: ");
    for mark in ["{", "}", ",", ";", "(", "<", "&", "["] {
        spaced = spaced.replace(mark, &format!(" {mark} "));
    }
    let (mut paths, mut path, mut groups) = (Vec::new(), None::<Vec<String>>, Vec::new());
    let mut previous = "";
    for word in spaced.split_whitespace() {
        match (word, &mut path) {
            ("crate", None) => path = Some(Vec::new()),
            ("super", None) => path = module.split_last().map(|(_, parent)| parent.to_vec()),
            ("super", Some(path)) => _ = path.pop(),
            (_, None) | ("::", _) => {}
            ("{", Some(path)) if previous == "::" => groups.push(path.clone()),
            ("," | "}", Some(_)) if !groups.is_empty() => {
                let prefix = if word == "}" { groups.pop() } else { groups.last().cloned() };
                paths.extend(std::mem::replace(&mut path, prefix));
            }
            (_, Some(path)) if previous == "::" || !groups.is_empty() => path.push(word.to_owned()),
            _ => paths.extend(path.take()),
        }
        previous = word;
    }
    paths
}

fn wrong_imports(path: &Path, module: &[String]) -> Vec<String> {
    if path.is_dir() {
        let children = fs::read_dir(path).unwrap().map(|child| child.unwrap().path());
        let in_child = |child: std::path::PathBuf| {
            let name = child.file_stem().unwrap().to_string_lossy().into_owned();
            wrong_imports(&child, &[module, &Vec::from_iter((name != "mod").then_some(name))].concat())
        };
        return children.flat_map(in_child).collect();
    }
    let is_test = |name: &String| name.ends_with("tests") || name == "fixtures" || name == "simulation";
    if module.iter().any(is_test) || module == ["lib"] || path.extension().is_none_or(|it| it != "rs") {
        return Vec::new();
    }
    let text = fs::read_to_string(path).unwrap();
    let code = text.lines().take_while(|line| !line.ends_with("mod tests {"));
    let code = Vec::from_iter(code.filter(|line| !line.trim_start().starts_with("//"))).join("\n");
    let wrong = paths_in(&code, module).into_iter().filter(|imported| !is_allowed(module, imported));
    wrong.map(|imported| format!("{} imports {}", module.join("::"), imported.join("::"))).collect()
}

#[test]
fn imports_point_down_the_layers() {
    let wrong = wrong_imports(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[]);
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_wrong_import_is_found_however_it_is_spelled() {
    for (module, code, allowed) in [
        ("cli::run", "use crate::{api::{a, b}, operator::{self, Options}};", true),
        ("cli::run", "use crate::{api::{a, b}, controller::runner};", false),
        ("net::tls", "fn f(a: &crate::source::Location) {}", false),
        ("controller::runner::plan", "use super::{super::channels::Pods, secret};", true),
        ("controller::runner::plan", "use super::super::delivery::Plan;", false),
        ("controller::issuer", "use crate::controller::{channels, runner};", false),
        ("unlisted", "use crate::api;", false),
    ] {
        let module = Vec::from_iter(module.split("::").map(String::from));
        assert_eq!(paths_in(code, &module).iter().all(|path| is_allowed(&module, path)), allowed, "{code}");
    }
}
