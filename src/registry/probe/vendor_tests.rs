//! How each kind of registry says that a password is dead, or says nothing about it.

use std::sync::Arc;

use axum::{
    Router,
    extract::Request as Incoming,
    response::{IntoResponse, Response},
};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use http::StatusCode;
use parking_lot::Mutex;
use serde_json::json;

use super::{
    tests::{client, login, summary, target},
    *,
};

#[derive(Clone)]
struct Seen {
    host: String,
    path: String,
    scoped: bool,
    /// The password, or the bearer token.
    secret: String,
}

type Log = Arc<Mutex<Vec<Seen>>>;

async fn serve(registry: impl Fn(&Seen) -> Response + Clone + Send + Sync + 'static) -> (String, Log) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (host, log) = (listener.local_addr().unwrap().to_string(), Log::default());
    let state = (host.clone(), log.clone());
    let routes = Router::new().fallback(async move |request: Incoming| {
        let header = request.headers().get("authorization").map_or("", |value| value.to_str().unwrap());
        let secret = match header.split_once(' ') {
            Some(("Basic", pair)) => {
                String::from_utf8(BASE64_STANDARD.decode(pair).unwrap()[3..].to_vec()).unwrap()
            }
            other => other.unwrap_or_default().1.to_owned(),
        };
        let scoped = request.uri().query().is_some_and(|query| query.contains("scope="));
        let seen = Seen { host: state.0.clone(), path: request.uri().path().to_owned(), scoped, secret };
        state.1.lock().push(seen.clone());
        registry(&seen)
    });
    tokio::spawn(async { axum::serve(listener, routes).await });
    (host, log)
}

async fn verdict(host: &str, path: &str, password: &str) -> Verdict {
    let login = Some(login(password)).filter(|_| !password.is_empty());
    Prober::new().check(&client(), &target(host, path), login.as_ref()).await
}

/// Each row has a path, a password or none, and the verdict.
async fn judge(registry: fn(&Seen) -> Response, rows: &[(&str, &str, &str)]) {
    let (host, _) = serve(registry).await;
    for (path, password, expected) in rows {
        assert_eq!(summary(&verdict(&host, path, password).await), *expected, "{path:?} {password:?}");
    }
}

fn with(status: u16, header: &'static str, value: &str, body: &str) -> Response {
    (StatusCode::from_u16(status).unwrap(), [(header, value.to_owned())], body.to_owned()).into_response()
}

fn error(status: u16, message: &str) -> Response {
    let body = json!({"errors": [{"code": "DENIED", "message": message}]});
    with(status, "content-type", "application/json", &body.to_string())
}

fn fine() -> Response {
    with(200, "content-type", "application/json", "{}")
}

fn token(value: &str) -> Response {
    with(200, "content-type", "application/json", &json!({"token": value}).to_string())
}

fn basic() -> Response {
    with(401, "www-authenticate", r#"Basic realm="registry""#, "")
}

fn bearer(seen: &Seen) -> Response {
    with(401, "www-authenticate", &format!(r#"Bearer realm="http://{}/token""#, seen.host), "")
}

const REFUSED: &str = "rejected LoginRefused";
const DENIED: &str = "rejected PullDenied";
const NOT_ASKED: &str = "unknown LoginNotRequested";
const UNREACHABLE: &str = "unknown Unreachable";

#[tokio::test]
async fn ecr_refuses_with_400_and_403() {
    let ecr = |seen: &Seen| match (&*seen.secret, &*seen.path) {
        ("", _) => basic(),
        ("other-region", _) => with(400, "content-type", "text/plain", ""),
        ("old", _) => error(403, "Your authorization token has expired. Reauthenticate and try again."),
        ("dead", _) => error(403, "requested access to the resource is denied"),
        (_, "/v2/" | "/v2/own/manifests/1") => fine(),
        _ => error(403, "User is not authorized to perform: ecr:BatchGetImage"),
    };
    let rows = [
        ("", "good", "accepted"),
        ("own:1", "good", "accepted"),
        ("", "other-region", REFUSED),
        ("", "old", REFUSED),
        ("own:1", "old", REFUSED),
        ("own:1", "dead", REFUSED),
        ("foreign:1", "good", DENIED),
    ];
    judge(ecr, &rows).await;
}

#[tokio::test]
async fn harbor_bars_an_unsigned_image_with_412() {
    let harbor = |seen: &Seen| match (&*seen.secret, &*seen.path) {
        ("", _) => basic(),
        (_, "/v2/") => fine(),
        _ => with(412, "content-type", "application/json", ""),
    };
    judge(harbor, &[("shop/app:1", "good", DENIED)]).await;
}

#[tokio::test]
async fn gitea_may_answer_a_dead_token_with_its_ghost_users() {
    let gitea = |seen: &Seen| {
        let of_user = |id: i64| {
            token(&format!("e30.{}.c2ln", BASE64_URL_SAFE_NO_PAD.encode(json!({"UserID": id}).to_string())))
        };
        match (&*seen.path, &*seen.secret) {
            ("/token", "good") => of_user(1),
            ("/token", _) => of_user(-1),
            (_, "") => bearer(seen),
            _ => fine(),
        }
    };
    judge(gitea, &[("", "good", "accepted"), ("", "old", REFUSED), ("app:1", "", "accepted")]).await;
}

#[tokio::test]
async fn ghcr_refuses_with_the_same_403_as_it_denies() {
    let ghcr = |seen: &Seen| match (&*seen.path, &*seen.secret) {
        ("/token", "good") if !seen.scoped => token("session"),
        ("/token", _) => error(403, "denied"),
        (_, "session") => fine(),
        _ => bearer(seen),
    };
    let rows = [
        ("", "good", "accepted"),
        ("", "old", REFUSED),
        ("app:1", "old", REFUSED),
        ("app:1", "good", DENIED),
        ("app:1", "", DENIED),
    ];
    judge(ghcr, &rows).await;
}

#[tokio::test]
async fn harbor_takes_a_dead_password_for_none_when_a_scope_is_named() {
    let harbor = |seen: &Seen| match (&*seen.path, &*seen.secret) {
        ("/token", "good") => token("robot"),
        ("/token", _) if seen.scoped => token("anonymous"),
        ("/token", _) => with(401, "content-type", "text/plain", ""),
        (_, "") => bearer(seen),
        ("/v2/" | "/v2/shop/app/manifests/1", "robot") | ("/v2/public/app/manifests/1", _) => fine(),
        _ => basic(),
    };
    let rows = [
        ("shop/app:1", "good", "accepted"),
        ("", "old", REFUSED),
        ("shop/app:1", "old", REFUSED),
        ("other/app:1", "good", DENIED),
        // A node gets this image too.
        ("public/app:1", "old", "accepted"),
    ];
    judge(harbor, &rows).await;
}

#[tokio::test]
async fn quay_fails_on_its_own_expired_token_and_answers_in_html() {
    let quay = |seen: &Seen| match (&*seen.path, &*seen.secret) {
        ("/token", "good") => token("session"),
        ("/token", _) => with(500, "content-type", "text/html", "<html>"),
        (_, "session") => with(200, "content-type", "text/html; charset=utf-8", "true"),
        _ => bearer(seen),
    };
    let jwt =
        |exp: i64| format!("e30.{}.c2ln", BASE64_URL_SAFE_NO_PAD.encode(json!({"exp": exp}).to_string()));
    judge(quay, &[("", "good", "accepted"), ("", &jwt(1000), REFUSED), ("", &jwt(1 << 35), UNREACHABLE)])
        .await;
}

#[tokio::test]
async fn an_open_registry_proves_nothing_until_it_judges_the_password() {
    let zot = |seen: &Seen| match (&*seen.secret, &*seen.path) {
        ("old", _) => basic(),
        (_, "/v2/" | "/v2/public/manifests/1") => fine(),
        _ => error(404, "manifest unknown"),
    };
    let rows = [
        ("", "old", REFUSED),
        ("public", "old", REFUSED),
        ("", "good", NOT_ASKED),
        ("public", "good", NOT_ASKED),
        ("public:1", "old", "accepted"),
    ];
    judge(zot, &rows).await;

    let wants_a_token = |seen: &Seen| match (&*seen.path, &*seen.secret) {
        ("/token", "good") => token("session"),
        ("/token", _) => basic(),
        (_, "" | "session") => fine(),
        _ => bearer(seen),
    };
    judge(wants_a_token, &[("", "good", "accepted"), ("", "old", REFUSED)]).await;
}

#[tokio::test]
async fn a_private_image_proves_what_an_open_registry_does_not() {
    let (host, _) = serve(|seen| match (&*seen.path, &*seen.secret) {
        ("/v2/private/manifests/1", secret) if secret != "good" => basic(),
        _ => fine(),
    })
    .await;
    for (names, password, expected) in [
        (&["public:1"][..], "old", NOT_ASKED),
        (&["public:1", "private:1"], "old", REFUSED),
        (&["public:1", "private:1"], "good", "accepted"),
    ] {
        let images: Vec<_> =
            names.iter().map(|name| Image::parse(&format!("{host}/{name}")).unwrap()).collect();
        let verdicts = Prober::new()
            .check_all(&client(), &[(target(&host, ""), &login(password))], &images, Start::AtRegistry)
            .await;
        assert_eq!(verdicts.iter().map(|(_, verdict)| summary(verdict)).collect::<Vec<_>>(), [expected]);
    }
}

#[tokio::test]
async fn a_web_page_is_no_registry_and_gets_no_password() {
    let (host, log) = serve(|_| with(200, "content-type", "text/html", "<!doctype html>")).await;
    for path in ["", "app", "app:1"] {
        let Verdict::Unknown(failure) = verdict(&host, path, "good").await else { panic!("{path}") };
        assert!(failure.message.contains("web page"), "{failure}");
    }
    assert!(log.lock().iter().all(|seen| seen.secret.is_empty()));
}

#[tokio::test]
async fn another_service_is_not_quoted_as_a_registry_nor_as_its_log_in() {
    for status in [401, 403, 404, 429, 500] {
        let (other, _) = serve(move |_| with(status, "server", "other", r#"{"message":"db-7"}"#)).await;
        let realm = format!(r#"Bearer realm="http://{other}/token""#);
        let (registry, _) = serve(move |_| with(401, "www-authenticate", &realm, "")).await;
        for host in [other, registry] {
            let verdict = format!("{:?}", verdict(&host, "app", "good").await);
            assert!(verdict.contains("127.0.0.1") && !verdict.contains("db-7"), "{verdict}");
        }
    }
}

#[tokio::test]
async fn a_firewall_is_no_refusal() {
    let rows = [("", "good", UNREACHABLE), ("app:1", "good", UNREACHABLE), ("app:1", "", UNREACHABLE)];
    judge(|_| with(403, "content-type", "text/html", "<h1>Forbidden</h1>"), &rows).await;
    let acr = |seen: &Seen| match &*seen.path {
        "/token" => {
            error(403, "client with IP '192.0.2.1' is not allowed access. Refer to the documentation.")
        }
        _ => bearer(seen),
    };
    judge(acr, &rows).await;
}

#[tokio::test]
async fn gitlab_is_quoted_and_not_asked_twice() {
    let (host, log) = serve(|seen| match (&*seen.path, &*seen.secret) {
        ("/token", "unscoped") => error(403, "access forbidden"),
        ("/token", "good") => token("session"),
        ("/token", _) => error(404, "registry not enabled"),
        (_, "session") => error(404, "manifest unknown"),
        _ => bearer(seen),
    })
    .await;
    assert_eq!(summary(&verdict(&host, "app", "unscoped").await), DENIED);
    assert_eq!(verdict(&host, "app", "good").await, Verdict::Accepted);
    let (tag, token) = ("/v2/app/manifests/regcred-probe", "/token");
    assert_eq!(log.lock().iter().map(|seen| &seen.path).collect::<Vec<_>>(), [tag, token, tag, token, tag]);

    let Verdict::Unknown(failure) = verdict(&host, "app", "any").await else { panic!() };
    assert!(failure.message.contains("registry not enabled"), "{failure}");
}

#[tokio::test]
async fn redirects_are_followed_and_credentials_stay_at_their_host() {
    let (elsewhere, log) = serve(|seen| if seen.path == "/locked" { basic() } else { fine() }).await;
    let (host, _) = serve(move |seen| {
        let to = |location: &str| with(307, "location", location, "");
        match (&*seen.path, &*seen.secret) {
            ("/v2/", _) => to("/moved/v2/"),
            ("/v2/mirrored/manifests/1", _) => to(&format!("http://{elsewhere}/locked")),
            ("/v2/loop/manifests/1", _) => to("1"),
            (_, secret) if secret != "good" => basic(),
            ("/v2/stored/manifests/1", _) => to(&format!("http://{elsewhere}/bucket")),
            _ => fine(),
        }
    })
    .await;
    for (path, password, expected) in [
        ("", "good", "accepted"),
        ("", "old", REFUSED),
        ("stored:1", "good", "accepted"),
        ("mirrored:1", "good", UNREACHABLE),
        ("loop:1", "good", UNREACHABLE),
    ] {
        assert_eq!(summary(&verdict(&host, path, password).await), expected, "{path}");
    }
    assert_eq!(log.lock().iter().map(|seen| &seen.secret).collect::<Vec<_>>(), ["", ""]);
}
