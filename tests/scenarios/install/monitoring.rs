//! The metrics, alerts and dashboard, against a real Prometheus.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use testbed::gitlab::{Fault, Operation, RateLimit};
use testbed::prelude::*;

use super::files;

const ALERTS: &str = "config/chart/files/alerts.yaml";
const PAGE: &str = "docs/reference/monitoring.md";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::own(prometheus_answers_every_query).needs([Program::Prometheus]),
        Scenario::alone(alerts_pass_their_unit_tests).needs([Program::Promtool]),
        Scenario::alone(each_alert_has_a_runbook_and_a_unit_test),
    ]
}

fn rules() -> Result<Vec<Value>> {
    Ok(items(&files::read_yaml(ALERTS)?["groups"])
        .iter()
        .flat_map(|group| items(&group["rules"]))
        .cloned()
        .collect())
}

fn dashboard_queries() -> Result<Vec<String>> {
    let dashboard: Value = serde_json::from_str(&files::read("config/chart/files/dashboard.json")?)?;
    let targets = items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"]));
    Ok(targets.map(|target| text(&target["expr"]).replace("$__rate_interval", "1m")).collect())
}

async fn alerts_pass_their_unit_tests(site: Site) -> Result<()> {
    let tests = files::path("tests/scenarios/install/alerts.test.yaml");
    site.command(Program::Promtool).args(["test", "rules"]).arg(tests).run().await?;
    Ok(())
}

async fn each_alert_has_a_runbook_and_a_unit_test(_: Site) -> Result<()> {
    let (page, tests) = (files::read(PAGE)?, files::read("tests/scenarios/install/alerts.test.yaml")?);
    let runbooks: Vec<_> = page.lines().filter_map(|line| line.strip_prefix("### ")).collect();
    let rules = rules()?;
    ensure!(
        rules.iter().map(|rule| text(&rule["alert"])).eq(runbooks.iter().copied()),
        "runbooks: {runbooks:?}"
    );
    for rule in &rules {
        let link = format!("{PAGE}#{}", text(&rule["alert"]).to_lowercase());
        ensure!(rule["annotations"]["runbook"] == link, "{} does not link to {link}", rule["alert"]);
        ensure!(tests.contains(&link), "no unit test sees {} fire", rule["alert"]);
    }
    Ok(())
}

struct Prometheus {
    _process: Process,
    address: SocketAddr,
    http: reqwest::Client,
}

impl Prometheus {
    async fn scraping(site: &Site, operator: &Operator) -> Result<Self> {
        let config = json!({
            "global": {"scrape_interval": "1s"},
            "rule_files": [files::path(ALERTS)],
            "scrape_configs": [{"job_name": "regcred", "static_configs": [{"targets": [operator.http_addr()]}]}],
        });
        let (dir, address) = (site.state_dir("prometheus")?, site.free_address()?);
        std::fs::write(dir.join("config.yaml"), config.to_string())?;
        let command = site.command(Program::Prometheus).flag("config.file", dir.join("config.yaml"));
        let command = command
            .flag("storage.tsdb.path", dir.join("data"))
            .flag("web.listen-address", address.to_string());
        Ok(Self { _process: command.spawn(site.dir().join("prometheus.log"))?, address, http: site.http() })
    }

    async fn query(&self, query: &str) -> Result<Vec<Value>> {
        let request =
            self.http.get(format!("http://{}/api/v1/query", self.address)).query(&[("query", query)]);
        let reply: Value = request.send().await?.json().await?;
        ensure!(reply["status"] == "success", "{reply}");
        Ok(items(&reply["data"]["result"]).to_vec())
    }

    /// Waits until the query has a result that is a number.
    async fn finds(&self, query: &str) -> Result<Vec<Value>> {
        eventually(query, async || {
            let results = self.query(query).await?;
            ensure!(results.iter().any(|result| result["value"][1] != "NaN"), "it gives {results:?}");
            Ok(results)
        })
        .await
    }

    /// Waits until the alert's expression holds for exactly the named resources.
    async fn alerts(&self, alert: &str, resources: &[&str]) -> Result<()> {
        let rule = rules()?.into_iter().find(|rule| rule["alert"] == alert).context("no such alert")?;
        eventually(alert, async || {
            let results = self.query(text(&rule["expr"])).await?;
            let names: BTreeSet<_> =
                results.iter().map(|result| text(&result["metric"]["resource_name"])).collect();
            ensure!(names.iter().eq(resources), "it holds for {names:?}");
            Ok(())
        })
        .await
    }
}

async fn prometheus_answers_every_query(w: World) -> Result<()> {
    let operator = w.start_operator().await?;
    let prometheus = Prometheus::scraping(&w, &operator).await?;
    prometheus.finds("regcred_leader == 1").await?;

    let (shop, project) = (w.namespace("shop").await?, w.project("app"));
    w.gitlab().limit_rate(&project.api_token, &[RateLimit { calls: 100_000, seconds: 3600 }]);
    let rotation = json!({"lifetime": "10m", "interval": "2s", "overlap": "1s"});
    let spec = json!({"rotation": rotation, "target": {"namespaces": {"names": [shop]}}});
    let resource = w.credential(OPERATOR_NAMESPACE, "gitlab", &project, spec).await?;
    resource.ready().await?;
    w.run_pod(&shop, "app", &format!("{}:1", project.prefix), None, json!({})).await?;
    prometheus.finds(r#"regcred_targets_synced{resource_name="gitlab"} == 1"#).await?;
    for rule in rules()? {
        prometheus.alerts(text(&rule["alert"]), &[]).await?;
    }

    let troubled = alerts_name_what_is_wrong(&w, &prometheus, &shop).await?;
    for query in dashboard_queries()? {
        prometheus.finds(&query).await?;
    }
    the_page_lists_every_metric(&prometheus).await?;
    for series in prometheus.query(r#"{job="regcred",resource_name="gitlab"}"#).await? {
        ensure!(!series["metric"].to_string().contains(&shop), "a label names a target: {series}");
    }
    failed_calls_show(&w, &prometheus, &project).await?;

    // The issuer is the last, since revoking takes its API token.
    for resource in troubled {
        resource.delete().await?;
        resource.gone().await?;
    }
    resource.delete().await?;
    prometheus.finds(r#"absent({resource_name!=""}) and on () up == 1"#).await?;
    operator.stop().await?;
    prometheus.alerts("RegcredOperatorAbsent", &[""]).await
}

async fn alerts_name_what_is_wrong(w: &World, prometheus: &Prometheus, shop: &str) -> Result<[Object; 4]> {
    let project = w.project("other");
    let next_week = chrono::Utc::now().date_naive() + chrono::Days::new(7);
    w.gitlab().set_api_token_expiry(&project.api_token, Some(next_week));
    w.pull_secret(shop, "taken", &project.prefix, &Login::new("someone", "else")).await?;
    let taken = w.credential(shop, "taken", &project, json!({})).await?;
    let gitlab =
        json!({"url": w.gitlab().url(), "project": project.path, "apiTokenSecretRef": {"name": "absent"}});
    let runner = w
        .apply(json!({
            "apiVersion": "regcred.dev/v1",
            "kind": "RunnerCredential",
            "metadata": {"name": "runner", "namespace": shop},
            "spec": {"gitlab": gitlab},
        }))
        .await?;
    prometheus.alerts("RegcredApiTokenExpiring", &["taken"]).await?;
    prometheus.alerts("RegcredDeliveryFailing", &["taken"]).await?;
    let [several, issuer] = half_granted(w, shop).await?;
    prometheus.alerts("RegcredNotReady", &["runner", "several", "taken"]).await?;
    Ok([taken, runner, several, issuer])
}

/// A resource with two sources, and the issuer that grants one of them.
async fn half_granted(w: &World, shop: &str) -> Result<[Object; 2]> {
    let (granted, other) = (w.project("granted"), w.project("foreign"));
    w.secret_with(OPERATOR_NAMESPACE, "company", json!({"token": granted.api_token})).await?;
    let object = |kind, metadata, spec| json!({"apiVersion": "regcred.dev/v1", "kind": kind, "metadata": metadata, "spec": spec});
    let gitlab = json!({"url": w.gitlab().url(), "apiTokenSecretRef": {"name": "company"}});
    let spec =
        json!({"gitlab": gitlab, "grants": [{"namespaces": {"names": [shop]}, "paths": [granted.path]}]});
    let issuer = w.apply(object("RegistryIssuer", json!({"name": "company"}), spec)).await?;
    issuer.ready().await?;
    let source =
        |name, it: &Project| json!({"name": name, "gitlab": {"issuer": "company", "project": it.path}});
    let spec = json!({"sources": [source("granted", &granted), source("foreign", &other)]});
    let several =
        w.apply(object("RegistryCredential", json!({"namespace": shop, "name": "several"}), spec)).await?;
    Ok([several, issuer])
}

async fn failed_calls_show(w: &World, prometheus: &Prometheus, project: &Project) -> Result<()> {
    let refused =
        w.gitlab().inject(|request| request.operation == Operation::DeleteDeployToken, Fault::Crash);
    prometheus.alerts("RegcredRevocationsFailing", &[""]).await?;
    drop(refused);

    // The alerts on rotation wait for minutes; what they rely on is that the due time stays put.
    let _outage = w.gitlab().break_api(&project.path, Fault::Maintenance);
    prometheus
        .finds(r#"time() - regcred_credential_next_rotation_timestamp_seconds{resource_name="gitlab"} > 5"#)
        .await?;
    prometheus.finds(r#"regcred_mints_total{outcome="failure"} > 0"#).await?;
    Ok(())
}

async fn the_page_lists_every_metric(prometheus: &Prometheus) -> Result<()> {
    let series = prometheus.query(r#"count by (__name__) ({__name__=~"regcred_.*"})"#).await?;
    let served: BTreeSet<_> =
        series.iter().map(|series| family(text(&series["metric"]["__name__"]))).collect();
    let rows = files::table_rows(&files::read(PAGE)?);
    let listed: BTreeSet<_> =
        rows.iter().map(|row| &*row[0]).filter(|name| name.starts_with("regcred_")).collect();
    ensure!(served == listed, "served or listed, but not both: {:?}", served.symmetric_difference(&listed));

    // A misspelt name is no error to Prometheus: the alert would just never fire.
    let queries = rules()?.into_iter().map(|rule| text(&rule["expr"]).to_owned()).chain(dashboard_queries()?);
    for query in queries {
        let words = query.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        for name in words.filter(|word| word.starts_with("regcred_")) {
            ensure!(served.contains(family(name)), "{name} is not served, in {query}");
        }
    }
    Ok(())
}

fn family(series: &str) -> &str {
    ["_bucket", "_sum", "_count"].iter().find_map(|suffix| series.strip_suffix(suffix)).unwrap_or(series)
}
