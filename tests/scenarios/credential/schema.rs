//! What the API server makes of a resource before the operator sees it.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use testbed::prelude::*;

use super::app::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_wrong_shape_is_rejected_with_the_field_and_the_cure),
        Scenario::shared(values_at_the_limits_are_accepted),
        Scenario::shared(the_smallest_resource_gets_its_defaults),
        Scenario::shared(every_field_is_described_and_bounded),
        Scenario::shared(kubectl_shows_the_state_in_columns).needs([Program::Kubectl]),
    ]
}

/// Nothing is stored, so the operator never calls the default address.
async fn dry_run(w: &World, spec: Value) -> Result<Value, String> {
    let smallest =
        json!({"source": {"gitlab": {"project": "team/app", "apiTokenSecretRef": {"name": "api"}}}});
    let manifest = manifest("default", &w.name("dry-run"), merged(smallest, spec));
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("regcred.dev", "v1", "RegistryCredential"));
    let api = Api::<DynamicObject>::namespaced_with(w.client(), "default", &kind);
    match api.patch(&w.name("dry-run"), &PatchParams::apply("test").dry_run(), &Patch::Apply(manifest)).await
    {
        Ok(object) => Ok(object.data),
        Err(kube::Error::Api(status)) => Err(status.message),
        Err(error) => Err(error.to_string()),
    }
}

fn gitlab(fields: Value) -> Value {
    json!({"source": {"gitlab": fields}})
}

fn rotation(fields: Value) -> Value {
    json!({"rotation": fields})
}

fn namespaces(fields: Value) -> Value {
    json!({"target": {"namespaces": fields}})
}

fn copies(fields: Value) -> Value {
    json!({"target": {"secret": fields}})
}

async fn a_wrong_shape_is_rejected_with_the_field_and_the_cure(w: World) -> Result<()> {
    let copied = json!({"gitlab": null, "secret": {"name": "vendor"}});
    let (item, several) = (
        |name: &str| json!({"name": name, "secret": {"name": "x"}}),
        |items: Value| json!({"source": null, "sources": items}),
    );
    let expression = |fields: Value| namespaces(json!({"selector": {"matchExpressions": [fields]}}));
    let rows = [
        (json!({"source": null}), "spec", "exactly one of source and sources"),
        (json!({"source": {"gitlab": null}}), "spec.source", "exactly one of gitlab, secret"),
        (json!({"source": {"secret": {"name": "x"}}}), "spec.source", "exactly one of gitlab, secret"),
        (json!({"sources": [item("a")]}), "spec", "exactly one of source and sources"),
        (several(json!([])), "spec.sources", "at least 1"),
        (several((0..33).map(|number| item(&format!("s{number}"))).collect()), "spec.sources", "at most 32"),
        (several(json!([item("a"), item("a")])), "sources", "duplicate"),
        (several(json!([item("a.b")])), "sources[0].name", "match"),
        (several(json!([{"name": "a"}])), "sources[0]", "exactly one of gitlab, secret"),
        (
            several(json!([merged(item("a"), rotation(json!({"interval": "1m"})))])),
            "sources[0]",
            "a source that mints",
        ),
        (merged(several(json!([item("a")])), json!({"registries": ["a.test"]})), "spec", "give each item"),
        (gitlab(json!({"project": null})), "gitlab", "exactly one of project and group"),
        (gitlab(json!({"group": "team"})), "gitlab", "exactly one of project and group"),
        (gitlab(json!({"project": ""})), "project", "at least 1"),
        (gitlab(json!({"project": 0})), "project", "greater than or equal to 1"),
        (gitlab(json!({"dependencyProxy": true})), "gitlab", "dependencyProxy needs a group"),
        (gitlab(json!({"scopes": ["api", "read_registry"]})), "scopes", "a deploy token's scopes are"),
        (gitlab(json!({"scopes": ["read_repository"]})), "spec", "must include read_registry"),
        (gitlab(json!({"scopes": []})), "scopes", "at least 1"),
        (gitlab(json!({"apiTokenSecretRef": null})), "gitlab", "exactly one of issuer and apiTokenSecretRef"),
        (gitlab(json!({"issuer": "company"})), "gitlab", "exactly one of issuer and apiTokenSecretRef"),
        (gitlab(json!({"apiTokenSecretRef": {"name": "other/api"}})), "apiTokenSecretRef.name", "match"),
        (gitlab(json!({"apiTokenSecretRef": {"namespace": "other"}})), "namespace", "not declared"),
        (rotation(json!({"lifetime": "9s"})), "rotation", "lifetime must be at least 10s"),
        (rotation(json!({"lifetime": "1d"})), "lifetime", "there is no unit for days"),
        (rotation(json!({"lifetime": "15"})), "lifetime", "such as 90s, 15m or 24h"),
        (rotation(json!({"overlap": "-5m"})), "overlap", "such as 90s, 15m or 24h"),
        (rotation(json!({"overlap": ""})), "overlap", "such as 90s, 15m or 24h"),
        (rotation(json!({"interval": "0s"})), "rotation", "interval must be at least 1s"),
        (rotation(json!({"interval": "19h12m1s"})), "spec", "at most 80% of lifetime"),
        (rotation(json!({"lifetime": "1h", "interval": "49m"})), "rotation", "at most 80% of lifetime"),
        (json!({"source": copied, "rotation": {"lifetime": "1h"}}), "spec", "only to a source that mints"),
        (namespaces(json!({"names": []})), "namespaces.names", "must not be empty"),
        (namespaces(json!({"names": ["Shop"]})), "namespaces.names[0]", "match"),
        (namespaces(json!({"names": ["a, b"]})), "namespaces.names[0]", "match"),
        (namespaces(json!({"names": vec!["shop"; 1001]})), "namespaces.names", "at most 1000"),
        (namespaces(json!({"exclude": vec!["ci-*"; 65]})), "namespaces.exclude", "use a selector"),
        (json!({"target": {"serviceAccounts": {"names": []}}}), "serviceAccounts.names", "must not be empty"),
        (expression(json!({"key": "a", "operator": "In"})), "matchExpressions[0]", "need values"),
        (expression(json!({"key": "a", "operator": "Equals"})), "operator", "DoesNotExist"),
        (copies(json!({"name": "My_Secret"})), "secret.name", "match"),
        (copies(json!({"labels": {"team": "a b"}})), "labels.team", "match"),
        (copies(json!({"labels": {"a b": "c"}})), "labels", "each key must be a name"),
        (copies(json!({"annotations": {"regcred.dev/owner": "a/b"}})), "annotations", "set by regcred"),
        (copies(json!({"type": "kubernetes.io/tls"})), "secret.type", "Opaque"),
        (
            copies(json!({"data": (0..17).map(|key| (key.to_string(), "")).collect::<Value>()})),
            "data",
            "at most 16",
        ),
        (copies(json!({"adopt": true, "data": {"a": "b"}})), "secret", "adoptionPolicy to Replace"),
        (copies(json!({"adopt": true, "type": "Opaque"})), "secret", "adoptionPolicy to Replace"),
        (
            several(
                json!([{"name": "a", "gitlab": {"issuer": "a", "group": "a", "scopes": ["read_repository"]}}]),
            ),
            "spec",
            "must include read_registry",
        ),
        (json!({"registries": [""]}), "registries[0]", "at least 1"),
        (json!({"caBundleRef": {"kind": "File", "name": "ca"}}), "caBundleRef.kind", "ConfigMap"),
        (json!({"deletionPolicy": "Orphan"}), "deletionPolicy", "Retain"),
    ];
    let mut failures = Vec::new();
    for (spec, field, words) in rows {
        let message = dry_run(&w, spec.clone()).await.err().unwrap_or("it was accepted".into());
        failures
            .extend(mentions(&message, &[field, words]).err().map(|error| format!("{spec:.200}: {error}")));
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

async fn values_at_the_limits_are_accepted(w: World) -> Result<()> {
    let names: Vec<_> = (0..1000).map(|number| format!("{number:063}")).collect();
    let specs = [
        rotation(json!({"lifetime": "10s", "interval": "8s", "overlap": "0s"})),
        rotation(json!({"interval": "19h12m"})),
        rotation(json!({"lifetime": "8760h", "interval": "1.5h"})),
        gitlab(json!({"project": 9_007_199_254_740_993_u64})),
        gitlab(json!({"project": null, "group": 7, "dependencyProxy": true})),
        namespaces(json!({"names": names, "exclude": names, "selector": {}})),
        copies(json!({"name": "a.b-c", "labels": {"app.kubernetes.io/part-of": ""}})),
        json!({"source": {"gitlab": null, "secret": {"name": "vendor"}}}),
    ];
    for spec in specs {
        dry_run(&w, spec).await.map_err(|message| anyhow!(message))?;
    }
    Ok(())
}

async fn the_smallest_resource_gets_its_defaults(w: World) -> Result<()> {
    let stored = dry_run(&w, json!({})).await.map_err(|message| anyhow!(message))?;
    let gitlab = json!({
        "url": "https://gitlab.com",
        "project": "team/app",
        "apiTokenSecretRef": {"name": "api", "key": "token"},
        "scopes": ["read_registry"],
        "dependencyProxy": false,
    });
    same(
        &stored["spec"],
        &json!({"source": {"gitlab": gitlab}, "suspend": false, "deletionPolicy": "Delete"}),
    )
}

async fn every_field_is_described_and_bounded(w: World) -> Result<()> {
    let definitions = Api::<CustomResourceDefinition>::all(w.client());
    let definition = json!(definitions.get("registrycredentials.regcred.dev").await?);
    let root = &definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    let mut unseen = vec![("spec".to_owned(), &root["properties"]["spec"])];
    let mut seen = 0;
    while let Some((path, schema)) = unseen.pop() {
        let bounded = match text(&schema["type"]) {
            "string" => schema["maxLength"].is_number() || !items(&schema["enum"]).is_empty(),
            "array" => schema["maxItems"].is_number(),
            _ => schema["additionalProperties"].is_null() || schema["maxProperties"].is_number(),
        };
        ensure!(bounded, "{path} has no bound");
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            ensure!(!text(&field["description"]).is_empty(), "{path}.{name} has no description");
            unseen.push((format!("{path}.{name}"), field));
        }
        let elements = [&schema["items"], &schema["additionalProperties"]];
        unseen.extend(elements.into_iter().filter(|e| e.is_object()).map(|e| (format!("{path}[]"), e)));
        seen += 1;
    }
    ensure!(seen > 50, "only {seen} fields were found");
    Ok(())
}

async fn kubectl_shows_the_state_in_columns(w: World) -> Result<()> {
    let app = App::prepare_tenant(&w, "shop").await?;
    app.start(json!({})).await?;
    let table = w.command(Program::Kubectl).args(["get", "regcred", "-n", &app.namespace]).run().await?;
    let rows: Vec<Vec<_>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
    same(rows.len(), 2)?;
    same(&rows[0], &["NAME", "READY", "REASON", "NAMESPACES", "EXPIRES", "AGE"])?;
    let status = app.resource.status().await?;
    same(&rows[1][..5], [app.name(), "True", "Succeeded", "1", text(&status["expiresAt"])])
}
