//! `regcred doctor -f` on what something else will complete, on Helm's order, and on too much.

use testbed::prelude::*;

use super::clinic::{Clinic, mentions, naming, only_finding};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::alone(what_something_else_completes_is_not_checked),
        Scenario::alone(too_much_is_refused_in_every_format),
        Scenario::shared(a_hook_runs_before_the_charts_own_secret),
    ]
}

fn deployment(metadata: Value, container: Value) -> Value {
    let template = json!({"spec": {"containers": [merged(json!({"name": "main"}), container)]}});
    let metadata = merged(json!({"name": "web"}), metadata);
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": {"template": template}})
}

async fn what_something_else_completes_is_not_checked(site: Site) -> Result<()> {
    let encrypted = json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"name": "pull"}, "type": "kubernetes.io/dockerconfigjson",
        "data": {".dockerconfigjson": "ENC[AES256_GCM,data:Zm9v,iv:YmFy,tag:YmF6,type:str]"}, "sops": {"version": "3.9.0"},
    });
    let trigger = json!({"annotations": {"image.openshift.io/triggers": "[]"}});
    let database = json!({"apiVersion": "example.com/v1", "kind": "Cluster", "metadata": {"name": "db"}, "spec": {"imageName": "registry.test/db:1"}});
    let overlay = [
        ("kustomization.yaml", "images: [{name: App}]".to_owned()),
        ("web.yaml", deployment(json!({}), json!({"image": "App"})).to_string()),
    ];
    for (files, words) in [
        (vec![("secret.yaml", encrypted.to_string())], "SOPS"),
        (vec![("patch.yaml", deployment(json!({}), json!({"env": []})).to_string())], "a patch"),
        (vec![("web.yaml", deployment(trigger, json!({"image": " "})).to_string())], "a trigger"),
        (vec![("db.yaml", database.to_string())], "each Cluster"),
        (vec![("web.yaml", "{{- if .Values.web }}\nkind: Pod\n{{- end }}\n".to_owned())], "helm template"),
        (overlay.into(), "kubectl kustomize"),
    ] {
        let folder = site.state_dir("manifests")?;
        std::fs::create_dir(folder.join("part"))?;
        std::fs::write(
            folder.join("good.json"),
            deployment(json!({"name": "good"}), json!({"image": "registry.test/app:1"})).to_string(),
        )?;
        for (name, content) in files {
            std::fs::write(folder.join("part").join(name), content)?;
        }
        let said =
            site.regcred().args(["doctor", "--offline", "-f"]).arg(&folder).run().await.context(words)?;
        let unchecked = said.split_once("Not checked").map_or("", |(_, rest)| rest);
        ensure!(unchecked.contains(words), "{words:?} is not in:\n{said}");
    }
    Ok(())
}

async fn too_much_is_refused_in_every_format(site: Site) -> Result<()> {
    let json = |containers: &str| {
        format!(
            r#"{{"apiVersion": "v1", "kind": "Pod", "metadata": {{"name": "a"}}, "spec": {{"containers": [{containers}{{}}]}}}}"#
        )
    };
    let yaml = |containers: &str| {
        format!("apiVersion: v1\nkind: Pod\nmetadata: {{name: a}}\nspec:\n containers:\n{containers}")
    };
    let deep = format!("{}{}", "[".repeat(10_000), "]".repeat(10_000));
    for (input, words) in [
        (json(&"{},".repeat(3_000_000)), "larger than 3 MiB"),
        (json(&"{},".repeat(20_000)), "over 16,384 maps"),
        (yaml(&" - {}\n".repeat(20_000)), "over 16,384 maps"),
        (json(&format!("{deep},")), "too deep"),
        (yaml(&format!(" - {deep}")), "too deep"),
    ] {
        let output = site.regcred().args(["doctor", "--offline", "-f", "-"]).stdin(input).output().await?;
        ensure!(
            output.code == 2 && output.stderr.contains(words),
            "exit code {}, and no {words:?} in: {}",
            output.code,
            output.stderr
        );
    }
    Ok(())
}

async fn a_hook_runs_before_the_charts_own_secret(w: World) -> Result<()> {
    let clinic = Clinic::open(&w, "shop").await?;
    let hook = |weight: &str| json!({"metadata": {"annotations": {"helm.sh/hook": "pre-install", "helm.sh/hook-weight": weight}}});
    let template = json!({"spec": merged(testbed::pod_spec(&clinic.image), naming(&["pull"]))});
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "migrate"}, "spec": {"template": template}});
    let data = json!({".dockerconfigjson": clinic.login.docker_config(w.registry().host()).to_string()});
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "pull"}, "type": super::clinic::DOCKER_CONFIG, "stringData": data});
    let doctor =
        |secret: &Value, job: &Value| clinic.doctor(&["-f", "-"]).stdin(format!("{secret}\n{job}\n"));

    doctor(&secret, &job).run().await?;
    let early_job = merged(job, hook("0"));
    mentions(&only_finding(doctor(&secret, &early_job), "PullSecretMissing").await?, "hook")?;
    doctor(&merged(secret, hook("-1")), &early_job).run().await.map(drop)
}
