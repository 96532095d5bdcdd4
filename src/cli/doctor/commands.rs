//! A cure's steps as commands to paste. None shows a credential, and every outside word is quoted.

use std::{collections::BTreeSet, path::Path};

use serde_json::json;

use super::rights::Right;
use crate::{
    api::{
        ResourceKey,
        names::{IGNORE, PULL_SECRET_KEY, PULL_SECRET_TYPE},
    },
    cli::common::{connection::Connection, invocation, shell::quote, values::object_name},
    diagnosis::{Affected, Step, Workload, Write},
};

/// More pods than this are selected by their labels.
const MAX_NAMED_PODS: usize = 5;

/// How to reach this same cluster from a shell.
#[derive(Default)]
pub struct Shell {
    /// `--kubeconfig` and `--context`, if they were given, after a space.
    flags: String,
    ca_file: Option<String>,
    lacking: BTreeSet<Right>,
}

/// Commands, and what must be said beside them.
#[derive(Default)]
pub struct Script {
    pub commands: Vec<String>,
    pub notes: Vec<String>,
}

impl Shell {
    pub fn new(connection: &Connection, ca_file: Option<&Path>) -> Self {
        let flags = connection.kubectl().trim_start_matches("kubectl").to_owned();
        Self { flags, ca_file: ca_file.map(|path| path.to_string_lossy().into_owned()), ..Self::default() }
    }

    /// For a caller who lacks these rights.
    pub fn without(self, lacking: BTreeSet<Right>) -> Self {
        Self { lacking, ..self }
    }

    pub fn script(&self, workload: &Workload, affected: &Affected) -> Script {
        let kubectl = self.kubectl(&workload.namespace);
        let mut writer = Writer { shell: self, kubectl, workload, affected, script: Script::default() };
        // Later steps build on earlier ones.
        if affected.steps.iter().try_for_each(|step| writer.step(step)).is_none() {
            writer.note("No Secret can have that name, so correct it in the manifest first.");
        }
        writer.script
    }

    fn kubectl(&self, namespace: &str) -> String {
        format!("kubectl{} -n {}", self.flags, quote(namespace))
    }
}

struct Writer<'a> {
    shell: &'a Shell,
    kubectl: String,
    workload: &'a Workload,
    affected: &'a Affected,
    script: Script,
}

impl Writer<'_> {
    /// `None` if the step's Secret has a name that none can have. A valid one needs no quotes, and
    /// cannot be taken for a flag.
    fn step(&mut self, step: &Step) -> Option<()> {
        let kubectl = self.kubectl.clone();
        let right = Right::of(step, &self.workload.namespace);
        if let Some(right) = right.filter(|right| self.shell.lacking.contains(right)) {
            self.note(&format!(
                "You may not {} there, so pass this finding on to someone who may.",
                right.describe()
            ));
            // The others are worth passing on as they are, and concern the caller's own namespace.
            if matches!(
                step,
                Step::ShowStatus(_)
                    | Step::ShowOperator(_)
                    | Step::Resume(_)
                    | Step::Target(_)
                    | Step::AcceptFrom(..)
                    | Step::StopIgnoring { .. }
            ) {
                return Some(());
            }
        }
        let patch_resource = |key: &ResourceKey, kind: &str, patch: serde_json::Value| {
            let (kubectl, patch) = (self.shell.kubectl(&key.namespace), single_quoted(&patch.to_string()));
            format!(
                "{kubectl} patch registrycredential {} --type {kind} \\\n    -p {patch}",
                quote(&key.name)
            )
        };
        let valid = |name: &str| object_name(name).ok();
        let config_of = |kubectl: &str, secret: &str| {
            format!(
                "{kubectl} get secret {secret} -o go-template='{{{{index .data \"{PULL_SECRET_KEY}\" | base64decode}}}}'"
            )
        };
        let from_stdin =
            format!("--type {PULL_SECRET_TYPE} \\\n    --from-file {PULL_SECRET_KEY}=/dev/stdin");
        let command = match step {
            Step::StoreLogin { secret, server, write } => {
                let flags = format!(
                    "--docker-server {} \\\n    --docker-username \"${{REGISTRY_USER:?}}\" --docker-password \"${{REGISTRY_PASSWORD:?}}\"",
                    quote(server)
                );
                self.store("docker-registry", &valid(secret)?, &flags, *write)
            }
            Step::CopySecret { secret, from } => {
                let secret = valid(secret)?;
                let create = self.store("generic", &secret, &from_stdin, Write::Create);
                format!("{} |\n  {create}", config_of(&self.shell.kubectl(from), &secret))
            }
            Step::Retype { secret, key } => {
                let mut patch = vec![json!({"op": "replace", "path": "/type", "value": PULL_SECRET_TYPE})];
                if key != PULL_SECRET_KEY {
                    let path = format!("/data/{PULL_SECRET_KEY}");
                    patch.push(json!({"op": "copy", "from": format!("/data/{key}"), "path": path}));
                }
                self.replace(&format!("secret {} --type json", valid(secret)?), &json!(patch))
            }
            Step::AddKey { secret, like, key } => {
                let secret = valid(secret)?;
                let edit = format!(r#"s#"{}"[: ]*([^}}]*\}})#&,"{key}":\1#"#, like.replace('.', r"\."));
                let patch = self.store("generic", &secret, &from_stdin, Write::Patch);
                format!(
                    "{} |\n  tr -d '\\r\\n\\t' | sed -E {} |\n  {patch}",
                    config_of(&kubectl, &secret),
                    single_quoted(&edit)
                )
            }
            Step::StoreFiles { secret, keys, write } => {
                let files: Vec<String> =
                    keys.iter().map(|key| format!("--from-file={}", quote(key))).collect();
                let flags = if keys.is_empty() {
                    r#"--from-file "${SECRET_DIR:?}""#.to_owned()
                } else {
                    files.join(" ")
                };
                self.store("generic", &valid(secret)?, &flags, *write)
            }
            Step::AddEmptyKey { secret, key } => {
                format!(
                    "{kubectl} patch secret {} -p {}",
                    valid(secret)?,
                    single_quoted(&json!({"data": {key: ""}}).to_string())
                )
            }
            Step::CreateRunner { secret, url } => {
                let flag = |name: &str, value: &Option<String>| {
                    value.iter().map(|it| format!(" --{name}={}", quote(it))).collect::<String>()
                };
                let rest = format!(
                    "--project \"${{GITLAB_PROJECT:?}}\"{}{}",
                    flag("url", url),
                    flag("ca-file", &self.shell.ca_file)
                );
                format!(
                    "{} --runner \\\n    {rest}",
                    self.regcred("create", &valid(secret)?, &self.workload.namespace)
                )
            }
            Step::ShowStatus(resource) => self.regcred("status", &resource.name, &resource.namespace),
            Step::ShowOperator(namespace) => {
                format!("{} get deployments,pods", self.shell.kubectl(namespace))
            }
            Step::Resume(key) => patch_resource(key, "merge", json!({"spec": {"suspend": false}})),
            Step::Target(key) => {
                let path = "/spec/target/namespaces/names/-";
                patch_resource(
                    key,
                    "json",
                    json!([{"op": "add", "path": path, "value": self.workload.namespace}]),
                )
            }
            Step::AcceptFrom(annotation, homes) => format!(
                "{kubectl} annotate --overwrite namespace {} {annotation}={}",
                quote(&self.workload.namespace),
                quote(&homes.join(","))
            ),
            Step::StopIgnoring { kind, name } => format!("{kubectl} label {kind} {} {IGNORE}-", valid(name)?),
            Step::NameSecrets(names) | Step::NameOnlySecrets(names) => {
                // The default, a strategic patch, adds to the list and cannot take from it.
                let flag = if matches!(step, Step::NameOnlySecrets(_)) { " --type merge" } else { "" };
                let names: Vec<_> = names.iter().map(|name| json!({"name": name})).collect();
                self.name_secrets(json!({"spec": {"imagePullSecrets": names}}), flag);
                return Some(());
            }
            Step::SetImage { container, image } => {
                self.change(format!(
                    "{kubectl} set image {} {}={}",
                    self.target(),
                    quote(container),
                    quote(image)
                ));
                return Some(());
            }
            Step::ReplacePods => {
                self.replace_pods();
                return Some(());
            }
        };
        self.script.commands.push(command);
        Some(())
    }

    fn store(&self, kind: &str, secret: &str, flags: &str, write: Write) -> String {
        let kubectl = &self.kubectl;
        let create = format!("{kubectl} create secret {kind} {secret} {flags}");
        let rendered = format!("{create} \\\n    --dry-run=client -o json |\n  {kubectl}");
        match write {
            Write::Create => create,
            Write::Patch => format!("{rendered} patch secret {secret} --patch-file /dev/stdin"),
        }
    }

    /// For a change that the API server refuses to make in place. If the first half fails, the
    /// second gets no object and deletes nothing.
    fn replace(&self, object: &str, patch: &serde_json::Value) -> String {
        let (kubectl, patch) = (&self.kubectl, single_quoted(&patch.to_string()));
        format!(
            "{kubectl} patch {object} --dry-run=client -o json \\\n    -p {patch} |\n  {kubectl} replace --force -f -"
        )
    }

    fn name_secrets(&mut self, pod: serde_json::Value, flag: &str) {
        let template = json!({"spec": {"template": pod}});
        let patch = match self.workload.kind.as_str() {
            "Pod" => {
                self.note("The pod is deleted and created again.");
                return self.script.commands.push(self.replace(&format!("{}{flag}", self.target()), &pod));
            }
            "CronJob" => json!({"spec": {"jobTemplate": template}}),
            _ => template,
        };
        self.change(format!(
            "{} patch {}{flag} \\\n    -p {}",
            self.kubectl,
            self.target(),
            single_quoted(&patch.to_string())
        ));
    }

    /// Changes the workload, and clears away the stuck pods that it would not replace by itself.
    fn change(&mut self, command: String) {
        const KEEP: &str = "Make the same change in the chart or manifest, or the next deploy undoes it.";
        match self.workload.kind.as_str() {
            "Pod" | "Deployment" | "DaemonSet" => self.script.commands.push(command),
            "StatefulSet" | "ReplicaSet" | "ReplicationController" => {
                self.script.commands.push(command);
                self.replace_pods();
            }
            "CronJob" => {
                self.script.commands.push(command);
                if !self.affected.jobs.is_empty() {
                    self.script.commands.push(format!(
                        "{} delete job {}",
                        self.kubectl,
                        words(&self.affected.jobs)
                    ));
                    self.note("The stuck runs are dropped; the next one gets the change.");
                }
            }
            "Job" => return self.note("A Job cannot be changed: change its manifest, and create it again."),
            _ => return self.note("Change the pod template of the resource that makes these pods."),
        }
        if self.workload.kind != "Pod" {
            self.note(KEEP);
        }
    }

    fn replace_pods(&mut self) {
        let (kubectl, Affected { pods, labels, .. }) = (&self.kubectl, self.affected);
        let command = if pods.is_empty() {
            return;
        } else if pods.len() <= MAX_NAMED_PODS || labels.is_empty() {
            format!("{kubectl} delete pod {}", words(pods))
        } else {
            let selector: Vec<String> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
            format!(
                "{kubectl} delete pod --field-selector status.phase=Pending -l {}",
                quote(&selector.join(","))
            )
        };
        self.script.commands.push(command);
        if matches!(self.workload.kind.as_str(), "Job" | "CronJob") {
            self.note("A deleted pod counts against its Job's backoffLimit.");
        }
    }

    fn target(&self) -> String {
        quote(&format!("{}/{}", self.workload.kind.to_ascii_lowercase(), self.workload.name))
    }

    fn regcred(&self, command: &str, name: &str, namespace: &str) -> String {
        format!(
            "{} {command} {} -n {}{}",
            invocation::program(),
            quote(name),
            quote(namespace),
            self.shell.flags
        )
    }

    fn note(&mut self, note: &str) {
        self.script.notes.push(note.to_owned());
    }
}

fn words<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    names.into_iter().map(|name| quote(name)).collect::<Vec<_>>().join(" ")
}

/// For JSON and sed, which the general quoting would fill with backslashes.
fn single_quoted(text: &str) -> String {
    if text.contains(|c: char| c == '\'' || !c.is_ascii() || c.is_control()) {
        quote(text)
    } else {
        format!("'{text}'")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn script(kind: &str, pods: usize, step: Step) -> Script {
        let workload = Workload { namespace: "shop".into(), kind: kind.into(), name: "web".into() };
        let affected = Affected {
            pods: (0..pods).map(|number| format!("web-{number}")).collect(),
            labels: [("app".into(), "web".into())].into(),
            steps: vec![step],
            ..Affected::default()
        };
        Shell::default().script(&workload, &affected)
    }

    #[test]
    fn a_name_from_a_pod_stays_one_inert_word() {
        let name = "x'; echo $(echo ran) \u{1b}[2J`echo ran`\n";
        let command = script("Deployment", 1, Step::NameSecrets(vec![name.into()])).commands.remove(0);
        let program = format!("kubectl() {{ printf %s \"$6\"; }}\n{command}");
        let printed = std::process::Command::new("sh").args(["-c", &program]).output().unwrap().stdout;
        let patch: serde_json::Value = serde_json::from_slice(&printed).unwrap();
        assert_eq!(patch["spec"]["template"]["spec"]["imagePullSecrets"][0]["name"], name);
        assert!(!command.contains('\u{1b}'));
    }

    #[test]
    fn no_command_is_offered_for_an_impossible_secret() {
        let step =
            Step::StoreLogin { secret: "--server=x".into(), server: "a.test".into(), write: Write::Create };
        let script = script("Pod", 1, step);
        assert_eq!((script.commands.len(), script.notes.len()), (0, 1));
    }

    #[test]
    fn many_pods_are_selected_and_only_pending_ones() {
        assert_eq!(
            script("Deployment", 2, Step::ReplacePods).commands,
            ["kubectl -n shop delete pod web-0 web-1"]
        );
        assert_eq!(
            script("Deployment", 500, Step::ReplacePods).commands,
            ["kubectl -n shop delete pod --field-selector status.phase=Pending -l 'app=web'"]
        );
    }

    #[test]
    fn a_workload_that_cannot_be_patched_gets_words() {
        for kind in ["Job", "Rollout"] {
            let script = script(kind, 1, Step::NameSecrets(vec!["a".into()]));
            assert_eq!((script.commands.len(), script.notes.len()), (0, 1));
        }
    }
}
