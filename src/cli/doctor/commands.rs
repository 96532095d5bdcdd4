//! A cure's steps as commands to paste. None shows a credential, and every outside word is quoted.

use std::{collections::BTreeSet, path::Path};

use serde_json::{Value, json};

use super::rights::{self, Right};
use crate::{
    api::{
        ResourceKey,
        names::{IGNORE, PULL_SECRET_KEY, PULL_SECRET_TYPE},
    },
    cli::common::{Connection, invocation, shell::quote, values::object_name},
    diagnosis::{Affected, CureStep, Diagnosis, GitLabAccess, SecretWrite, Workload},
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
    pub async fn new(connection: &Connection, ca_file: Option<&Path>, diagnosis: &Diagnosis) -> Self {
        let ca_file = ca_file.map(|path| path.to_string_lossy().into_owned());
        Self {
            flags: connection.flags.clone(),
            ca_file,
            lacking: rights::lacking(connection, diagnosis).await,
        }
    }

    pub fn script(&self, workload: &Workload, affected: &Affected) -> Script {
        let kubectl = self.kubectl(&workload.namespace);
        let mut writer = ScriptWriter { shell: self, kubectl, workload, affected, script: Script::default() };
        // Stop at the first impossible step, since later ones build on it.
        if affected.steps.iter().try_for_each(|step| writer.step(step)).is_none() {
            writer.note("No Secret can have that name, so correct it in the manifest first.");
        }
        writer.script
    }

    fn kubectl(&self, namespace: &str) -> String {
        format!("kubectl{} -n {}", self.flags, quote(namespace))
    }
}

struct ScriptWriter<'a> {
    shell: &'a Shell,
    kubectl: String,
    workload: &'a Workload,
    affected: &'a Affected,
    script: Script,
}

impl ScriptWriter<'_> {
    /// `None` if the step's Secret has a name that none can have. A valid one needs no quotes, and
    /// cannot be taken for a flag.
    fn step(&mut self, step: &CureStep) -> Option<()> {
        let (kubectl, namespace) = (self.kubectl.clone(), &self.workload.namespace);
        let right = Right::of(step, namespace);
        if let Some(Right { verb, resource, .. }) = right.filter(|right| self.shell.lacking.contains(right)) {
            self.note(&format!(
                "You may not {verb} {resource} there, so pass this finding on to someone who may."
            ));
            // A command for the namespace's own Secrets and pods is still shown, to be passed on as it is.
            if !matches!((verb, resource), (_, "secrets") | ("delete", "pods") | ("create", _)) {
                return Some(());
            }
        }
        let patch_resource = |key: &ResourceKey, kind: &str, patch: Value| {
            let (kubectl, name, patch) =
                (self.shell.kubectl(&key.namespace), quote(&key.name), single_quoted(patch));
            format!("{kubectl} patch registrycredential {name} --type {kind} \\\n    -p {patch}")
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
            CureStep::StoreLogin { secret, server, write } => {
                let flags = format!(
                    "--docker-server {} \\\n    --docker-username \"${{REGISTRY_USER:?}}\" --docker-password \"${{REGISTRY_PASSWORD:?}}\"",
                    quote(server)
                );
                self.store("docker-registry", &valid(secret)?, &flags, *write)
            }
            CureStep::CopySecret { secret, from } => {
                let secret = valid(secret)?;
                let create = self.store("generic", &secret, &from_stdin, SecretWrite::Create);
                format!("{} |\n  {create}", config_of(&self.shell.kubectl(from), &secret))
            }
            CureStep::Retype { secret, key } => {
                let mut patch = vec![json!({"op": "replace", "path": "/type", "value": PULL_SECRET_TYPE})];
                if key != PULL_SECRET_KEY {
                    let path = format!("/data/{PULL_SECRET_KEY}");
                    patch.push(json!({"op": "copy", "from": format!("/data/{key}"), "path": path}));
                }
                self.replace(&format!("secret {} --type json", valid(secret)?), &json!(patch))
            }
            CureStep::AddKey { secret, like, key } => {
                let secret = valid(secret)?;
                let edit = single_quoted(format!(
                    r#"s#"{}"[: ]*([^}}]*\}})#&,"{key}":\1#"#,
                    like.replace('.', r"\.")
                ));
                let patch = self.store("generic", &secret, &from_stdin, SecretWrite::Patch);
                let config = config_of(&kubectl, &secret);
                format!("{config} |\n  tr -d '\\r\\n\\t' | sed -E {edit} |\n  {patch}")
            }
            CureStep::StoreFiles { secret, keys, write } => {
                let files = keys.iter().map(|key| format!("--from-file={}", quote(key)));
                let flags = files.reduce(|flags, file| format!("{flags} {file}"));
                let flags = flags.as_deref().unwrap_or(r#"--from-file "${SECRET_DIR:?}""#);
                self.store("generic", &valid(secret)?, flags, *write)
            }
            CureStep::AddEmptyKey { secret, key } => {
                let patch = single_quoted(json!({"data": {key: ""}}));
                format!("{kubectl} patch secret {} -p {patch}", valid(secret)?)
            }
            CureStep::CreateRunner { secret, url } => {
                let given = [("url", url), ("ca-file", &self.shell.ca_file)].into_iter();
                let flags =
                    given.filter_map(|(name, value)| Some(format!(" --{name}={}", quote(value.as_ref()?))));
                let (create, flags) =
                    (self.regcred("create", &valid(secret)?, namespace), String::from_iter(flags));
                format!("{create} --runner \\\n    --project \"${{GITLAB_PROJECT:?}}\"{flags}")
            }
            CureStep::ShowStatus(resource) => self.regcred("status", &resource.name, &resource.namespace),
            CureStep::ShowIssuer(name) => {
                format!(
                    "{} status registryissuer/{}{}",
                    invocation::program(),
                    valid(name)?,
                    self.shell.flags
                )
            }
            CureStep::AddSource { resource, project, access, adopt } => {
                let access = match access {
                    GitLabAccess::Issuer(issuer) => format!("--issuer {}", valid(issuer)?),
                    GitLabAccess::ApiToken { url, secret } => {
                        format!("--url={} --api-token-secret {}", quote(url), valid(secret)?)
                    }
                };
                let (create, adopt) = (
                    self.regcred("create", &valid(&resource.name)?, &resource.namespace),
                    if *adopt { " --adopt" } else { "" },
                );
                format!("{create}{adopt} \\\n    {access} --project {}", quote(project))
            }
            CureStep::ShowOperator(namespace) => {
                format!("{} get deployments,pods", self.shell.kubectl(namespace))
            }
            CureStep::Resume(key) => patch_resource(key, "merge", json!({"spec": {"suspend": false}})),
            CureStep::Target(key) => {
                let path = "/spec/target/namespaces/names/-";
                patch_resource(key, "json", json!([{"op": "add", "path": path, "value": namespace}]))
            }
            CureStep::AcceptFrom(annotation, homes) => {
                let (namespace, homes) = (quote(namespace), quote(&homes.join(",")));
                format!("{kubectl} annotate --overwrite namespace {namespace} {annotation}={homes}")
            }
            CureStep::StopIgnoring { kind, name } => {
                format!("{kubectl} label {kind} {} {IGNORE}-", valid(name)?)
            }
            CureStep::NameSecrets { names, replace } => {
                // The default, a strategic patch, adds to the list and cannot take from it.
                let flag = if *replace { " --type merge" } else { "" };
                let names: Vec<_> = names.iter().map(|name| json!({"name": name})).collect();
                self.name_secrets(json!({"spec": {"imagePullSecrets": names}}), flag);
                return Some(());
            }
            CureStep::SetImage { container, image } => {
                let (target, container, image) = (self.target(), quote(container), quote(image));
                self.change(format!("{kubectl} set image {target} {container}={image}"));
                return Some(());
            }
            CureStep::ReplacePods => {
                self.replace_pods();
                return Some(());
            }
        };
        self.script.commands.push(command);
        Some(())
    }

    fn store(&self, kind: &str, secret: &str, flags: &str, write: SecretWrite) -> String {
        let kubectl = &self.kubectl;
        let create = format!("{kubectl} create secret {kind} {secret} {flags}");
        let rendered = format!("{create} \\\n    --dry-run=client -o json |\n  {kubectl}");
        match write {
            SecretWrite::Create => create,
            SecretWrite::Patch => format!("{rendered} patch secret {secret} --patch-file /dev/stdin"),
        }
    }

    /// For a change that the API server refuses to make in place. If the first half fails, the
    /// second gets no object and deletes nothing.
    fn replace(&self, object: &str, patch: &serde_json::Value) -> String {
        let (kubectl, patch) = (&self.kubectl, single_quoted(patch));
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
        let (kubectl, target, patch) = (&self.kubectl, self.target(), single_quoted(patch));
        self.change(format!("{kubectl} patch {target}{flag} \\\n    -p {patch}"));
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
                    let jobs = words(&self.affected.jobs);
                    self.script.commands.push(format!("{} delete job {jobs}", self.kubectl));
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
            let selector = quote(&selector.join(","));
            format!("{kubectl} delete pod --field-selector status.phase=Pending -l {selector}")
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
        let (program, flags) = (invocation::program(), &self.shell.flags);
        format!("{program} {command} {} -n {}{flags}", quote(name), quote(namespace))
    }

    fn note(&mut self, note: &str) {
        self.script.notes.push(note.to_owned());
    }
}

fn words<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    names.into_iter().map(|name| quote(name)).collect::<Vec<_>>().join(" ")
}

/// Quotes JSON or a sed script, which the general quoting would fill with backslashes.
fn single_quoted(text: impl ToString) -> String {
    let text = text.to_string();
    let is_plain = !text.contains(|c: char| c == '\'' || !c.is_ascii() || c.is_control());
    if is_plain { format!("'{text}'") } else { quote(&text) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn script(kind: &str, pods: usize, step: CureStep) -> Script {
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
        let command =
            script("Deployment", 1, CureStep::NameSecrets { names: vec![name.into()], replace: false })
                .commands
                .remove(0);
        let program = format!("kubectl() {{ printf %s \"$6\"; }}\n{command}");
        let printed = std::process::Command::new("sh").args(["-c", &program]).output().unwrap().stdout;
        let patch: serde_json::Value = serde_json::from_slice(&printed).unwrap();
        assert_eq!(patch["spec"]["template"]["spec"]["imagePullSecrets"][0]["name"], name);
        assert!(!command.contains('\u{1b}'));
    }

    #[test]
    fn no_command_is_offered_for_an_impossible_secret() {
        let step = CureStep::StoreLogin {
            secret: "--server=x".into(),
            server: "a.test".into(),
            write: SecretWrite::Create,
        };
        let script = script("Pod", 1, step);
        assert_eq!((script.commands.len(), script.notes.len()), (0, 1));
    }

    #[test]
    fn many_pods_are_selected_and_only_pending_ones() {
        assert_eq!(
            script("Deployment", 2, CureStep::ReplacePods).commands,
            ["kubectl -n shop delete pod web-0 web-1"]
        );
        assert_eq!(
            script("Deployment", 500, CureStep::ReplacePods).commands,
            ["kubectl -n shop delete pod --field-selector status.phase=Pending -l 'app=web'"]
        );
    }

    #[test]
    fn a_workload_that_cannot_be_patched_gets_words() {
        for kind in ["Job", "Rollout"] {
            let script = script(kind, 1, CureStep::NameSecrets { names: vec!["a".into()], replace: false });
            assert_eq!((script.commands.len(), script.notes.len()), (0, 1));
        }
    }
}
