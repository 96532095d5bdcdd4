//! Replies that are hard to get from a real registry on demand. The scenarios use a real one.

use std::sync::atomic::{AtomicUsize, Ordering};

use axum::{
    Router,
    extract::Request as Incoming,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::StatusCode;
use tokio::sync::Semaphore;

use super::*;
use crate::net::Caller;
use crate::{
    net::{Net, Policy, Priority},
    util::token::Token,
};

struct Server {
    host: String,
    log_ins: Arc<AtomicUsize>,
    /// The log-in service answers only while it can take a permit.
    open: Arc<Semaphore>,
    client: Client,
    prober: Prober,
}

/// The password chooses the log-in service's reply, and the path the registry's.
fn answer(host: &str, basic: bool, log_ins: &AtomicUsize, request: &Incoming) -> Response {
    let authorization = request.headers().get("authorization").map_or("", |value| value.to_str().unwrap());
    let password = authorization.strip_prefix("Basic ").map(|encoded| {
        log_ins.fetch_add(1, Ordering::SeqCst);
        let pair = String::from_utf8(BASE64_STANDARD.decode(encoded).unwrap()).unwrap();
        pair.split_once(':').unwrap().1.to_owned()
    });
    let reply = |status, body: &'static str| (StatusCode::from_u16(status).unwrap(), body).into_response();
    let challenge = |error: &str| {
        let bearer = format!(r#"Bearer realm="http://{host}/auth",service="s"{error}"#);
        let header = if basic { r#"Basic realm="r""#.to_owned() } else { bearer };
        (StatusCode::UNAUTHORIZED, [("www-authenticate", header)]).into_response()
    };
    match (request.uri().path(), password.as_deref()) {
        ("/auth", Some("good")) => reply(200, r#"{"access_token":"full"}"#),
        ("/auth", Some("foreign")) => reply(200, r#"{"token":"empty"}"#),
        ("/auth", Some("skewed")) => reply(200, r#"{"token":"invalid"}"#),
        ("/auth", Some("unscoped") | None) => reply(403, r#"{"errors":[{"message":"access forbidden"}]}"#),
        ("/auth", Some("banned")) => reply(403, "Forbidden"),
        ("/auth", Some("banned-json")) => {
            reply(403, r#"{"errors":[{"message":"Too many failed attempts"}]}"#)
        }
        ("/auth", Some("throttled")) => reply(429, "Retry later"),
        ("/auth", Some("down")) => reply(502, "<html>"),
        ("/auth", Some("garbled")) => reply(200, r#"{"token":"a\nb"}"#),
        ("/auth", Some("portal")) => reply(200, "<html>"),
        ("/auth", _) => reply(401, r#"{"errors":[{"message":"HTTP Basic: Access denied. More."}]}"#),
        ("/v2/", _) if authorization == "Bearer empty" => reply(200, "{}"),
        _ if authorization == "Bearer empty" => challenge(r#",error="insufficient_scope""#),
        _ if authorization == "Bearer invalid" => challenge(r#",error="invalid_token""#),
        (_, password) if authorization != "Bearer full" && password != Some("good") => challenge(""),
        ("/v2/" | "/v2/team/app/manifests/1", _) => reply(200, "{}"),
        _ => reply(404, r#"{"errors":[{"code":"NAME_UNKNOWN"}]}"#),
    }
}

impl Server {
    async fn start(basic: bool) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (host, log_ins) = (listener.local_addr().unwrap().to_string(), Arc::new(AtomicUsize::new(0)));
        let open = Arc::new(Semaphore::new(1));
        let state = (host.clone(), log_ins.clone(), open.clone());
        let routes = Router::new().fallback(async move |request: Incoming| {
            let response = answer(&state.0, basic, &state.1, &request);
            if request.uri().path() == "/auth" {
                drop(state.2.acquire().await);
            }
            response
        });
        tokio::spawn(async { axum::serve(listener, routes).await });
        Self { host, log_ins, open, client: client(), prober: Prober::new() }
    }

    /// A candidate's check of one user for each of `users`.
    async fn check_all(&self, users: usize, password: &str) -> Vec<Verdict> {
        let target = ProbeTarget::Registry(RegistryKey::parse(&self.host).unwrap());
        let login = |user: usize| Login { username: user.to_string(), password: Token::new(password) };
        let logins: Vec<Login> = (0..users).map(login).collect();
        let targets: Vec<_> = logins.iter().map(|login| (target.clone(), login)).collect();
        let verdicts = self.prober.check_all(&self.client, &targets, &[], Start::AtKnownRealm).await;
        verdicts.into_iter().map(|(_, verdict)| verdict).collect()
    }

    /// Starts a check, and gives it up once its log-in has reached the server.
    async fn abandon(&self, password: &str) {
        let before = self.log_ins.load(Ordering::SeqCst);
        let arrived = async {
            while self.log_ins.load(Ordering::SeqCst) == before {
                tokio::task::yield_now().await;
            }
        };
        tokio::select! {
            verdict = self.check("", Some(password)) => panic!("{verdict}"),
            () = arrived => {}
        }
    }

    async fn check(&self, path: &str, password: Option<&str>) -> String {
        let (target, login) = (target(&self.host, path), password.map(login));
        summary(&self.prober.check(&self.client, &target, login.as_ref()).await)
    }
}

pub(super) fn client() -> Client {
    let policy = Policy { allow_http: true, allow_loopback: true, ..Policy::default() };
    Net::new(policy, |_| {}).unwrap().client(None).unwrap()
}

pub(super) fn target(host: &str, path: &str) -> ProbeTarget {
    let name = format!("{host}/{path}");
    match path {
        "" => ProbeTarget::Registry(RegistryKey::parse(&name).unwrap()),
        _ if path.contains(':') => ProbeTarget::Image(Image::parse(&name).unwrap()),
        _ => ProbeTarget::Repository(RegistryKey::parse(&name).unwrap()),
    }
}

pub(super) fn login(password: &str) -> Login {
    Login { username: "me".into(), password: Token::new(password) }
}

pub(super) fn summary(verdict: &Verdict) -> String {
    match verdict {
        Verdict::Accepted => "accepted".to_owned(),
        Verdict::Rejected(failure) => format!("rejected {}", failure.reason),
        Verdict::Deferred(failure) => format!("deferred {}", failure.reason),
        Verdict::Unknown(failure) => format!("unknown {}", failure.reason),
    }
}

#[tokio::test]
async fn each_reply_proves_only_what_it_can() {
    for (basic, path, password, expected) in [
        (false, "", Some("good"), "accepted"),
        (false, "team/app:1", Some("good"), "accepted"),
        (false, "team/empty", Some("good"), "accepted"),
        (false, "team/app:2", Some("good"), "rejected ImageNotFound"),
        (false, "team/app", Some("wrong"), "rejected LoginRefused"),
        (false, "", Some("foreign"), "accepted"),
        (false, "team/dependency_proxy/containers", Some("foreign"), "accepted"),
        (false, "team/app", Some("foreign"), "rejected PullDenied"),
        (false, "", Some("unscoped"), "rejected PullDenied"),
        (false, "team/app:1", None, "rejected PullDenied"),
        (false, "", Some("banned"), "unknown RateLimited"),
        (false, "", Some("banned-json"), "unknown RateLimited"),
        (false, "", Some("throttled"), "unknown RateLimited"),
        (false, "", Some("down"), "unknown Unreachable"),
        (false, "", Some("garbled"), "unknown InvalidReply"),
        (false, "", Some("portal"), "unknown Unreachable"),
        (false, "team/app", Some("skewed"), "unknown Unreachable"),
        (true, "team/app:1", Some("good"), "accepted"),
        (true, "team/app:2", Some("good"), "rejected ImageNotFound"),
        (true, "", Some("wrong"), "rejected LoginRefused"),
        (true, "team/app:1", None, "rejected PullDenied"),
    ] {
        assert_eq!(Server::start(basic).await.check(path, password).await, expected, "{path} {password:?}");
    }
}

#[tokio::test]
async fn many_dead_credentials_at_once_cost_four_log_ins() {
    let server = Server::start(false).await;
    let passwords: Vec<String> = (0..30).map(|n| format!("dead-{n}")).collect();
    let verdicts = join_all(passwords.iter().map(|password| server.check("", Some(password)))).await;
    assert_eq!(server.log_ins.load(Ordering::SeqCst), 4);
    assert_eq!(verdicts.iter().filter(|verdict| *verdict == "deferred RateLimited").count(), 26);
}

#[tokio::test]
async fn one_dead_credential_leaves_room_for_the_good_ones() {
    let server = Server::start(false).await;
    for _ in 0..10 {
        assert_eq!(server.check("", Some("dead")).await, "rejected LoginRefused");
    }
    assert_eq!(server.log_ins.load(Ordering::SeqCst), 2);
    let verdicts = join_all((0..30).map(|_| server.check("team/app", Some("good")))).await;
    assert!(verdicts.iter().all(|verdict| verdict == "accepted"), "{verdicts:?}");
}

fn tenant(name: &str) -> Caller {
    Caller { tenant: name.into(), priority: Priority::Renewal }
}

#[tokio::test]
async fn a_log_in_that_was_given_up_counts_as_what_it_turned_out_to_be() {
    for (password, then) in [("good", "accepted"), ("dead", "deferred RateLimited")] {
        let server = Server::start(false).await;
        let slow = server.open.acquire().await;
        for _ in 0..budget::PLACES {
            server.abandon(password).await;
        }
        drop(slow);
        assert_eq!(server.check("", Some("good")).await, then);
    }
}

#[tokio::test]
async fn a_credential_with_64_entries_is_checked_whole_unless_one_is_refused() {
    let server = Server::start(false).await;
    let good = tenant("good").scope(server.check_all(64, "good")).await;
    assert_eq!(good, vec![Verdict::Accepted; 64]);

    tenant("bad").scope(join_all((0..20).map(|_| server.check_all(64, "dead")))).await;
    assert!((65..=67).contains(&server.log_ins.load(Ordering::SeqCst)));
    assert_eq!(tenant("good").scope(server.check("", Some("good"))).await, "accepted");
}

#[tokio::test]
async fn a_remembered_realm_serves_one_tenant_until_a_check_fails() {
    let (server, former) = (Server::start(false).await, Server::start(false).await);
    let target = target(&server.host, "team/app");
    let caller = |tenant: &str| Caller { tenant: tenant.into(), priority: Priority::Renewal };
    let check = async |tenant: &str, password: &str| {
        let login = login(password);
        let targets = [(target.clone(), &login)];
        let verdicts = caller(tenant)
            .scope(server.prober.check_all(&server.client, &targets, &[], Start::AtKnownRealm))
            .await;
        let log_ins = [&former, &server].map(|it| it.log_ins.load(Ordering::SeqCst));
        (summary(&verdicts[0].1), log_ins)
    };
    let url = Url::parse(&format!("http://{}/auth", former.host)).unwrap();
    let realm = realms::Realm { challenger: target.url("http").unwrap(), url, service: None };
    caller("shop").scope(async { server.prober.realms.remember(&target, realm) }).await;

    assert_eq!(check("bank", "good").await, ("accepted".into(), [0, 1]));
    assert_eq!(check("shop", "good").await, ("accepted".into(), [1, 1]));
    assert_eq!(check("shop", "down").await, ("unknown Unreachable".into(), [2, 1]));
    assert_eq!(check("shop", "good").await, ("accepted".into(), [2, 2]));
}
