//! What the chart renders, without a cluster.

use testbed::prelude::*;

use super::files::{self, find};
use super::helm;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::alone(generated_manifests_are_current).needs([Program::Helm]),
        Scenario::alone(carries_the_crates_version).needs([Program::Helm]),
        Scenario::alone(refuses_wrong_values_by_name).needs([Program::Helm]),
        Scenario::alone(spells_the_image_as_asked).needs([Program::Helm]),
        Scenario::alone(passes_settings_to_the_operator).needs([Program::Helm]),
        Scenario::alone(common_labels_reach_every_object_and_the_operator).needs([Program::Helm]),
        Scenario::alone(the_right_to_tokens_can_be_withheld).needs([Program::Helm]),
        Scenario::alone(service_monitor_finds_the_metrics_port).needs([Program::Helm]),
    ]
}

async fn generated_manifests_are_current(site: Site) -> Result<()> {
    for (path, wanted) in testbed::manifests::render(&site.program(Program::Helm)).await? {
        let current = std::fs::read_to_string(&path).is_ok_and(|text| text == wanted);
        ensure!(current, "{} is out of date: run `cargo xtask generate`", path.display());
    }
    let copies = std::fs::read_dir(files::path("config/chart/files/crds"))?.count();
    ensure!(copies == helm::CRDS.len(), "the chart has {copies} CRDs");
    Ok(())
}

async fn carries_the_crates_version(site: Site) -> Result<()> {
    let (chart, version) = (files::read_yaml("config/chart/Chart.yaml")?, env!("CARGO_PKG_VERSION"));
    ensure!(chart["version"] == version && chart["appVersion"] == version, "Chart.yaml is not at {version}");
    ensure!(
        files::read("Dockerfile")?.contains(&format!("ARG VERSION={version}\n")),
        "the Dockerfile is not at {version}"
    );
    let lint = site.command(Program::Helm).args(["lint", "--strict", "--set=image.repository=regcred"]);
    lint.flag("kube-version", "1.29.0").arg(files::path("config/chart")).run().await?;
    Ok(())
}

async fn refuses_wrong_values_by_name(site: Site) -> Result<()> {
    let image = json!({"repository": "registry.example.com/regcred"});
    let with_key = format!("{}{}", site.cert_pem(), site.key_pem());
    for (values, complaint) in [
        (json!({}), "set image.repository"),
        (json!({"image": {"repository": "registry.example.com:5050/regcred:1"}}), "image.tag"),
        (json!({"image": {"repository": "https://registry.example.com/regcred"}}), "without a scheme"),
        (json!({"image": image, "replicaCount": 3}), "replicaCount"),
        (json!({"image": image, "webhook": {"enable": false}}), "enable"),
        (json!({"image": image, "imagePullSecrets": ["static"]}), "imagePullSecrets"),
        (json!({"image": image, "allowedHosts": "gitlab.com"}), "allowedHosts"),
        (json!({"image": image, "protectedNamespaces": ["gke-*,gmp-*"]}), "protectedNamespaces"),
        (json!({"image": image, "httpPort": 9443}), "give each its own"),
        (json!({"image": image, "proxy": {"url": "proxy:3128"}}), "proxy"),
        (json!({"image": image, "caBundle": "ca.pem"}), "--set-file"),
        (json!({"image": image, "caBundle": with_key}), "private key"),
    ] {
        let output = helm::template(&site, &values).output().await?;
        ensure!(
            output.code != 0 && output.stderr.contains(complaint),
            "no word of {complaint:?}: {}",
            output.stderr
        );
    }
    Ok(())
}

async fn container(site: &Site, values: Value) -> Result<Value> {
    let objects = helm::render(site, &values).await?;
    Ok(find(&objects, "Deployment", "regcred")?["spec"]["template"]["spec"]["containers"][0].clone())
}

async fn spells_the_image_as_asked(site: Site) -> Result<()> {
    let (version, digest) = (env!("CARGO_PKG_VERSION"), format!("sha256:{}", "ab".repeat(32)));
    for (image, wanted) in [
        (json!({"repository": "host:5050/regcred"}), format!("host:5050/regcred:{version}")),
        (json!({"repository": " regcred\n", "tag": "1.10"}), "regcred:1.10".to_owned()),
        (json!({"repository": "regcred", "tag": 20260101}), "regcred:20260101".to_owned()),
        (json!({"repository": "regcred", "digest": digest}), format!("regcred:{version}@{digest}")),
    ] {
        let container = container(&site, json!({"image": image})).await?;
        ensure!(container["image"] == wanted, "{image} gave {}", container["image"]);
    }
    Ok(())
}

async fn passes_settings_to_the_operator(site: Site) -> Result<()> {
    let values = json!({
        "image": {"repository": "regcred"},
        "allowedHosts": ["*.example.com", "gitlab.com"],
        "allowHttp": true,
        "protectedNamespaces": ["openshift", "gke-*"],
        "caBundle": site.ca_pem(),
        "clusterId": "clone",
        "concurrency": 4,
        "bindAddress": "0.0.0.0",
        "log": {"format": "json", "level": "debug"},
        "proxy": {"url": "http://proxy.example.com:3128", "noProxy": [".internal", "10.0.0.0/8"]},
    });
    let container = container(&site, values).await?;
    let args = json!([
        "run",
        "--http-addr=0.0.0.0:8080",
        "--webhook-addr=0.0.0.0:9443",
        "--concurrency=4",
        "--log-format=json",
        "--protected-namespaces=openshift,gke-*",
        "--allowed-hosts=*.example.com,gitlab.com",
        "--allow-http",
        "--cluster-id=clone",
        "--ca-file=/etc/regcred/ca.crt",
    ]);
    ensure!(container["args"] == args, "the arguments are {}", container["args"]);
    // The command line is parsed up to --help, so this fails on a flag that the binary lacks.
    site.regcred().args(items(&args).iter().map(text)).arg("--help").run().await?;

    for (name, value) in [
        ("RUST_LOG", "debug"),
        ("HTTPS_PROXY", "http://proxy.example.com:3128"),
        ("NO_PROXY", ".internal,10.0.0.0/8"),
    ] {
        let wanted = json!({"name": name, "value": value});
        ensure!(items(&container["env"]).contains(&wanted), "{} lacks {wanted}", container["env"]);
    }
    Ok(())
}

async fn the_right_to_tokens_can_be_withheld(site: Site) -> Result<()> {
    for enabled in [true, false] {
        let values = json!({"image": {"repository": "regcred"}, "identity": {"enabled": enabled}});
        let rendered = helm::template(&site, &values).run().await?;
        ensure!(rendered.contains("serviceaccounts/token") == enabled, "with identity.enabled: {enabled}");
    }
    Ok(())
}

async fn service_monitor_finds_the_metrics_port(site: Site) -> Result<()> {
    let monitoring =
        json!({"serviceMonitor": true, "rules": true, "dashboard": true, "labels": {"release": "kps"}});
    let objects =
        helm::render(&site, &json!({"image": {"repository": "regcred"}, "monitoring": monitoring})).await?;
    let monitor = find(&objects, "ServiceMonitor", "regcred")?;
    let rules = find(&objects, "PrometheusRule", "regcred")?;
    let dashboard = find(&objects, "ConfigMap", "regcred-dashboard")?;
    ensure!(
        [monitor, rules, dashboard].iter().all(|object| object["metadata"]["labels"]["release"] == "kps")
    );
    ensure!(rules["spec"] == files::read_yaml("config/chart/files/alerts.yaml")?);
    ensure!(text(&dashboard["data"]["regcred.json"]) == files::read("config/chart/files/dashboard.json")?);

    let selects = |selector: &Value, object: &Value| {
        let labels = &object["metadata"]["labels"];
        selector.as_object().is_some_and(|wanted| wanted.iter().all(|(key, value)| labels[key] == *value))
    };
    let services = objects.iter().filter(|object| object["kind"] == "Service");
    let scraped: Vec<_> =
        services.filter(|service| selects(&monitor["spec"]["selector"]["matchLabels"], service)).collect();
    let [service] = scraped[..] else { bail!("the ServiceMonitor selects {} Services", scraped.len()) };
    let pod = &find(&objects, "Deployment", "regcred")?["spec"]["template"];
    ensure!(selects(&service["spec"]["selector"], pod));

    let named = |ports: &Value, name: &Value| items(ports).iter().find(|port| port["name"] == *name).cloned();
    let port =
        named(&service["spec"]["ports"], &monitor["spec"]["endpoints"][0]["port"]).context("no such port")?;
    let port =
        named(&pod["spec"]["containers"][0]["ports"], &port["targetPort"]).context("no such target port")?;
    let flag = format!("--http-addr=[::]:{}", port["containerPort"]);
    ensure!(items(&pod["spec"]["containers"][0]["args"]).iter().any(|arg| *arg == flag), "no {flag}");
    Ok(())
}

async fn common_labels_reach_every_object_and_the_operator(site: Site) -> Result<()> {
    let labels = json!({"team": "platform", "example.com/tier": "0"});
    let objects =
        helm::render(&site, &json!({"image": {"repository": "regcred"}, "commonLabels": labels})).await?;
    let pod = &find(&objects, "Deployment", "regcred")?["spec"]["template"];
    for metadata in objects.iter().filter(|it| it.is_object()).chain([pod]).map(|it| &it["metadata"]) {
        ensure!(merged(metadata["labels"].clone(), labels.clone()) == metadata["labels"], "{metadata}");
    }
    let args = items(&pod["spec"]["containers"][0]["args"]);
    for flag in ["--labels=team=platform", "--labels=example.com/tier=0"] {
        ensure!(args.contains(&flag.into()), "{args:?}");
    }
    Ok(())
}
