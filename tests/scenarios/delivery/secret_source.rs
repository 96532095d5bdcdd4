//! `source.secret`: a credential for any registry, copied from a Secret.

use testbed::gitlab::Role;
use testbed::prelude::*;

use crate::credential::app::*;

const TYPE: &str = "kubernetes.io/dockerconfigjson";
const KEY: &str = ".dockerconfigjson";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::shared(a_refused_password_does_not_replace_a_working_one),
        Scenario::shared(a_wrong_password_is_reported_by_either_kind_of_registry),
        Scenario::shared(a_password_that_no_registry_asked_for_is_not_called_verified),
        Scenario::shared(every_form_of_source_gives_the_same_copy),
        Scenario::shared(a_login_is_read_from_the_keys_that_the_spec_names),
        Scenario::shared(a_change_spreads_at_once_and_in_place),
        Scenario::shared(the_last_good_copies_outlive_a_bad_or_missing_source),
        Scenario::shared(an_unusable_source_is_explained),
        Scenario::shared(registries_picks_entries_from_a_docker_config),
        Scenario::shared(a_source_is_not_overwritten_by_its_own_copy),
    ]
}

/// A resource in `namespace` that copies the Secret `NAME-source` beside it.
async fn copy_of(w: &World, namespace: &str, name: &str, spec: Value) -> Result<Object> {
    let base = json!({"source": {"secret": {"name": format!("{name}-source")}}});
    w.apply(manifest(namespace, name, merged(base, spec))).await
}

async fn holds(w: &World, namespace: &str, name: &str, login: &Login) -> Result<()> {
    eventually(&format!("{namespace}/{name} holds {login:?}"), async || {
        same(&w.login(namespace, name).await?, login)
    })
    .await
}

/// A long-lived credential for the registry with token auth.
fn robot(w: &World, name: &str) -> Login {
    let project = w.project("app");
    Login::new(name, w.gitlab().api_token(&project.path, Role::Reporter, &["read_registry"]))
}

async fn a_refused_password_does_not_replace_a_working_one(w: World) -> Result<()> {
    let (shop, good) = (w.namespace("shop").await?, Login::new("robot", "the-right-password"));
    let registry = w.basic_registry(&good).await?;
    w.pull_secret(&shop, "vendor-source", registry.host(), &good).await?;
    let resource = copy_of(&w, &shop, "vendor", json!({})).await?;
    resource.ready().await?;
    let since = ready_since(&resource).await?;

    w.secret("a-mistyped-password");
    w.pull_secret(&shop, "vendor-source", registry.host(), &Login::new("robot", "a-mistyped-password"))
        .await?;
    reports(&resource, "Issued", "LoginRefused", &[registry.host()]).await?;
    throughout(A_WHILE, "the copy works", async || same(&w.login(&shop, "vendor").await?, &good)).await?;

    w.pull_secret(&shop, "vendor-source", registry.host(), &good).await?;
    resource.wait_for("Issued", "True", "").await?;
    same(ready_since(&resource).await?, since)
}

async fn a_wrong_password_is_reported_by_either_kind_of_registry(w: World) -> Result<()> {
    let shop = w.namespace("shop").await?;
    let basic_login = Login::new("robot", "the-right-password");
    let basic = w.basic_registry(&basic_login).await?;
    let (gitlab, bearer) = w.start_gitlab().await?;
    gitlab.project("team/app");
    let bearer_login = Login::new("robot", gitlab.api_token("team/app", Role::Maintainer, &["api"]));

    each(
        [("basic", (&basic, &basic_login)), ("bearer", (&bearer, &bearer_login))],
        async |name, (registry, good)| {
            let (source, wrong) = (format!("{name}-source"), Login::new("robot", "a-mistyped-password"));
            let image = registry.push("team/app", good).await?;
            w.pull_secret(&shop, &source, registry.host(), &wrong).await?;
            let resource = copy_of(&w, &shop, name, json!({"verify": {"images": [image]}})).await?;
            reports(&resource, "Verified", "LoginRefused", &[w.host()]).await?;
            resource.wait_for("Ready", "False", "LoginRefused").await?;
            holds(&w, &shop, name, &wrong).await?;

            w.pull_secret(&shop, &source, registry.host(), good).await?;
            resource.ready().await?;
            resource.wait_for("Verified", "True", "").await?;
            registry.pull(&image, &w.login(&shop, name).await?).await
        },
    )
    .await
}

async fn a_password_that_no_registry_asked_for_is_not_called_verified(w: World) -> Result<()> {
    let (shop, login, registry) =
        (w.namespace("shop").await?, Login::new("any", "one"), w.open_registry().await?);
    let image = registry.push("app", &login).await?;
    w.pull_secret(&shop, "open-source", registry.host(), &login).await?;
    let resource =
        copy_of(&w, &shop, "open", json!({"verify": {"images": [format!("{image}-typo")]}})).await?;
    reports(&resource, "Verified", "ImageNotFound", &["-typo"]).await?;

    resource.patch(json!({"spec": {"verify": {"images": [image]}}})).await?;
    mentions(
        &resource.wait_for("Verified", "Unknown", "LoginNotRequested").await?.message,
        &["verify.images"],
    )?;
    resource.ready().await
}

async fn every_form_of_source_gives_the_same_copy(w: World) -> Result<()> {
    let (shop, login) = (w.namespace("shop").await?, Login::new("robot$shop", "pass:word with \"é\""));
    let registry = w.basic_registry(&login).await?;
    let (host, Login { username, password }) = (registry.host(), &login);
    let (auth, pair) = (json!({"auth": login.auth()}), json!({"username": username, "password": password}));
    let config = |key: &str, entry: &Value| json!({"auths": {key: entry}});
    let file = |type_, key, content: Value| (type_, vec![(key, content.to_string())], None);
    let keys = |type_, end| {
        let files = vec![("username", format!("{username}{end}")), ("password", format!("{password}{end}"))];
        (type_, files, Some([format!("https://{host}/")]))
    };
    let desktop = json!({"auths": {host: auth, "hub.example": {}}, "credsStore": "desktop"});
    let notepad = format!("\u{feff}{:#}\n", config(host, &auth)).replace('\n', "\r\n");
    let rows = [
        ("kubectl", file(TYPE, KEY, login.docker_config(host))),
        ("auth-only", file(TYPE, KEY, config(host, &auth))),
        ("pair-only", file(TYPE, KEY, config(host, &pair))),
        ("unwrapped", file(TYPE, KEY, json!({host: auth}))),
        ("url", file(TYPE, KEY, config(&format!("https://{host}/v2/"), &auth))),
        ("desktop", file(TYPE, KEY, desktop)),
        ("legacy", file("kubernetes.io/dockercfg", ".dockercfg", json!({host: pair}))),
        ("opaque", file("Opaque", KEY, config(host, &auth))),
        ("from-file", file("Opaque", "config.json", config(host, &auth))),
        ("notepad", ("Opaque", vec![(KEY, notepad)], None)),
        ("keys", keys("Opaque", "")),
        ("echoed", keys("Opaque", "\n")),
        ("basic-auth", keys("kubernetes.io/basic-auth", "")),
    ];
    each(rows, async |name, (type_, files, registries)| {
        let files: Vec<_> = files.iter().map(|(key, content)| (*key, content.as_bytes())).collect();
        store(&w, &shop, &format!("{name}-source"), type_, &files).await?;
        let resource = copy_of(&w, &shop, name, json!({"registries": registries})).await?;
        resource.ready().await?;
        resource.wait_for("Verified", "True", "").await?;
        let copy = w.object("Secret", &shop, name).get().await?;
        same(&copy["type"], TYPE)?;
        same(serde_json::from_slice::<Value>(&data(&copy, KEY))?, login.docker_config(host))?;
        let status = resource.status().await?;
        same(
            json!([status["registries"], status["expiresAt"], status["nextRotationAt"]]),
            json!([[host], null, null]),
        )
    })
    .await
}

async fn a_change_spreads_at_once_and_in_place(w: World) -> Result<()> {
    let namespaces = [w.namespace("one").await?, w.namespace("two").await?];
    let (name, host) = (w.name("vendor"), w.registry().host());
    let source = format!("{name}-source");
    w.pull_secret(OPERATOR_NAMESPACE, &source, host, &robot(&w, "first")).await?;
    let spec = json!({"target": {"namespaces": {"names": namespaces}}});
    let resource = copy_of(&w, OPERATOR_NAMESPACE, &name, spec).await?;
    resource.ready().await?;
    let (since, copy) = (ready_since(&resource).await?, w.object("Secret", &namespaces[0], &name));
    let uid = copy.get().await?["metadata"]["uid"].take();

    for username in ["second", "third"] {
        let login = robot(&w, username);
        w.pull_secret(OPERATOR_NAMESPACE, &source, host, &login).await?;
        for namespace in &namespaces {
            holds(&w, namespace, &name, &login).await?;
        }
    }
    same(&copy.get().await?["metadata"]["uid"], &uid)?;
    same(ready_since(&resource).await?, since)?;

    let source = w.object("Secret", OPERATOR_NAMESPACE, &source);
    let before = source.get().await?;
    resource.delete().await?;
    resource.gone().await?;
    ensure!(!copy.exists().await?, "a copy outlived the resource");
    same(source.get().await?, before)
}

async fn the_last_good_copies_outlive_a_bad_or_missing_source(w: World) -> Result<()> {
    let (shop, host, good) = (w.namespace("shop").await?, w.registry().host(), robot(&w, "good"));
    w.pull_secret(&shop, "vendor-source", host, &good).await?;
    let resource = copy_of(&w, &shop, "vendor", json!({})).await?;
    resource.ready().await?;
    let source = w.object("Secret", &shop, "vendor-source");

    source.patch(json!({"stringData": {KEY: "{\"auths\": {}}"}})).await?;
    reports(&resource, "Issued", "SecretInvalid", &["vendor-source"]).await?;
    announces(&resource, "Warning", &["SecretInvalid"]).await?;
    same(&w.login(&shop, "vendor").await?, &good)?;

    source.delete().await?;
    reports(&resource, "Issued", "SecretNotFound", &["vendor-source"]).await?;
    same(&w.login(&shop, "vendor").await?, &good)?;
    ready_since(&resource).await?;
    // There is no token to revoke, so the request must not cost the credential either.
    resource.annotate("regcred.dev/rotate", "revoke:all").await?;
    status_shows(&resource, "lastHandledRotate", json!("revoke:all")).await?;
    announces(&resource, "Warning", &["NothingToRevoke"]).await?;
    w.object("Secret", &shop, "vendor").delete().await?;
    holds(&w, &shop, "vendor", &good).await?;

    let next = robot(&w, "next");
    w.pull_secret(&shop, "vendor-source", host, &next).await?;
    holds(&w, &shop, "vendor", &next).await?;
    resource.wait_for("Issued", "True", "").await.map(drop)
}

async fn an_unusable_source_is_explained(w: World) -> Result<()> {
    let (shop, host) = (w.namespace("shop").await?, w.registry().host());
    let password = "not-for-any-message";
    w.secret(password);
    let config = Login::new("robot", password).docker_config(host).to_string();
    let entry = |entry: Value| json!({"auths": {host: entry}}).to_string();
    let rows = [
        (
            "keychain",
            (vec![(KEY, json!({"auths": {host: {}}, "credsStore": "desktop"}).to_string())], "credsStore"),
        ),
        ("cut-off", (vec![(KEY, config[..config.len() - 3].to_owned())], "JSON")),
        ("bad-auth", (vec![(KEY, entry(json!({"auth": password})))], "auth")),
        ("wrong-type", (vec![(KEY, json!({"auths": password}).to_string())], "auths")),
        ("unknown-keys", (vec![("user", "robot".into()), ("pass", password.into())], "username")),
        ("half", (vec![("username", "robot".into())], "password")),
        ("hostless", (vec![("username", "robot".into()), ("password", password.into())], "registries")),
    ];
    each(rows, async |name, (files, word)| {
        let files: Vec<_> = files.iter().map(|(key, content)| (*key, content.as_bytes())).collect();
        let source = store(&w, &shop, &format!("{name}-source"), "Opaque", &files).await?;
        let resource = copy_of(&w, &shop, name, json!({})).await?;
        let reason = if name == "hostless" { "RegistryUnknown" } else { "SecretInvalid" };
        let message = reports(&resource, "Issued", reason, &[source.name()]).await?.message;
        mentions(&message.replace(source.name(), ""), &[word])?;
        resource.wait_for("Ready", "False", reason).await?;
        same(w.object("Secret", &shop, name).exists().await?, false)
    })
    .await
}

async fn registries_picks_entries_from_a_docker_config(w: World) -> Result<()> {
    let (shop, host) = (w.namespace("shop").await?, w.registry().host());
    let (wanted, private) = (robot(&w, "wanted"), Login::new("private", "not-for-the-cluster"));
    let other = w.basic_registry(&private).await?;
    let config = merged(wanted.docker_config(host), private.docker_config(other.host()));
    store(&w, &shop, "vendor-source", TYPE, &[(KEY, config.to_string().as_bytes())]).await?;
    let resource = copy_of(&w, &shop, "vendor", json!({})).await?;
    resource.ready().await?;
    same(w.logins(&shop, "vendor").await?.len(), 2)?;

    resource.patch(json!({"spec": {"registries": [format!("https://{host}/")]}})).await?;
    let only_wanted =
        async || same(Vec::from_iter(w.logins(&shop, "vendor").await?), [(host.to_owned(), wanted.clone())]);
    eventually("only that entry is left", only_wanted).await?;
    status_shows(&resource, "registries", json!([host])).await?;

    let absent = format!("{}:{}", w.host(), w.free_address()?.port());
    resource.patch(json!({"spec": {"registries": [absent]}})).await?;
    reports(&resource, "Issued", "", &[&absent, host]).await?;
    only_wanted().await
}

async fn a_source_is_not_overwritten_by_its_own_copy(w: World) -> Result<()> {
    let shop = w.namespace("shop").await?;
    let guest = w.namespace_with("guest", json!({"annotations": {"regcred.dev/accept-from": shop}})).await?;
    let login = robot(&w, "robot");
    w.pull_secret(&shop, "regcred", w.registry().host(), &login).await?;
    let source = w.object("Secret", &shop, "regcred");
    let before = source.get().await?;

    w.run_pod(&guest, "web", &format!("{}/app:1", w.registry().host()), None, json!({})).await?;
    let target = json!({"secret": {"adopt": true}, "namespaces": {"names": [shop, guest]}});
    let resource =
        copy_of(&w, &shop, "regcred", json!({"source": {"secret": {"name": "regcred"}}, "target": target}))
            .await?;
    holds(&w, &guest, "regcred", &login).await?;
    reports(&resource, "Delivered", "Conflict", &["source"]).await?;
    resource.delete().await?;
    resource.gone().await?;
    same(writes(&w, "secrets", &shop), 0)?;
    same(source.get().await?, before)
}

async fn a_login_is_read_from_the_keys_that_the_spec_names(w: World) -> Result<()> {
    let (shop, login) = (w.namespace("shop").await?, robot(&w, "robot"));
    let data = json!({"user": login.username, "api-key": login.password, "password": "of a database"});
    w.secret_with(&shop, "vendor-source", data).await?;
    let keys = |password| json!({"source": {"secret": {"usernameKey": "user", "passwordKey": password}}});
    let spec = merged(keys("apikey"), json!({"registries": [w.registry().host()]}));
    let resource = copy_of(&w, &shop, "vendor", spec).await?;
    reports(&resource, "Issued", "SecretInvalid", &["apikey"]).await?;
    resource.patch(json!({"spec": keys("api-key")})).await?;
    resource.ready().await?;
    holds(&w, &shop, "vendor", &login).await
}
