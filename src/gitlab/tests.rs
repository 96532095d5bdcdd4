//! The client against replies that no GitLab sends. The scenarios use the faithful double.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::Request,
    response::IntoResponse,
    routing::{get, post},
};
use chrono::{SubsecRound, TimeDelta, Utc};
use futures::{future::join_all, poll};
use http::{Method, StatusCode};
use serde_json::{Value, json};

use super::*;
use crate::{
    api::Reason,
    net::{Net, Policy},
    util::{hash::digest, token::Token},
};

const PROJECT: OwnerId = OwnerId { kind: OwnerKind::Project, id: 1 };

async fn serve(routes: Router) -> GitLab {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let base = BaseUrl::parse(&format!("http://{}", listener.local_addr().unwrap())).unwrap();
    tokio::spawn(async { axum::serve(listener, routes).await });
    let net = Net::new(Policy { allow_http: true, allow_loopback: true, ..Policy::default() }, |_| {});
    GitLab::new(net.unwrap().client(None).unwrap(), base, Token::new("api"))
}

async fn answering(header: (&'static str, &'static str), body: Value) -> GitLab {
    let body: Arc<str> = body.to_string().into();
    serve(Router::new().fallback(async move |_: Request| ([header], body.to_string()).into_response())).await
}

#[tokio::test]
async fn an_implausible_reply_to_a_mint_says_that_a_token_may_exist() {
    for (date, username, part) in [("31 Dec 262142 23:59:59 GMT", "me", "Date header"), ("", "", "user name")]
    {
        let gitlab = answering(("date", date), json!({"id": 1, "username": username, "token": "new"})).await;
        let error = gitlab.create_deploy_token(PROJECT, "a", &[], TimeDelta::hours(1)).await.unwrap_err();
        assert_eq!((error.failure.reason, error.maybe_created), (Reason::InvalidReply, true));
        assert!(error.failure.cause().ends_with(&format!("an implausible {part}")), "{error}");
        assert_eq!(gitlab.clock_offset(), None);
    }
}

#[tokio::test]
async fn a_listing_keeps_only_what_is_wanted_and_only_so_much() {
    let rows =
        json!([{"id": 1, "name": "x".repeat(41_000)}, {"id": 2, "name": "ours"}, {"id": 3, "name": "too"}]);
    let gitlab = answering(("x-next-page", ""), rows).await;
    let tokens = gitlab.deploy_tokens(PROJECT, |name| name != "too").await.unwrap();
    assert_eq!(tokens, [(digest("ours"), DeployToken { id: 2, expires_at: None })]);

    for (pages, limit) in [(51, "5000"), (201, "20000")] {
        let page = async move |request: Request| {
            let is_last = request.uri().query().unwrap().ends_with(&format!("&page={pages}"));
            let next = if is_last { "" } else { "more" };
            let headers = [("x-total-pages", pages.to_string()), ("x-next-page", next.to_owned())];
            (headers, Json(vec![json!({"id": 1, "name": "ours"}); 100]))
        };
        let crowded = serve(Router::new().fallback(page)).await;
        let failure = crowded.deploy_tokens(PROJECT, |name| name == "ours").await.unwrap_err();
        assert!(failure.reason == Reason::LimitExceeded && failure.message.contains(limit), "{failure}");
    }
}

#[tokio::test]
async fn only_a_server_that_shows_itself_to_be_gitlab_is_quoted() {
    for status in [400, 403, 418, 500, 503] {
        for (header, is_quoted) in [("x-gitlab-meta", true), ("x-other", false)] {
            let status = StatusCode::from_u16(status).unwrap();
            let refuse = async move || (status, [(header, "{}")], Json(json!({"message": "internal"})));
            let failure = serve(Router::new().fallback(refuse)).await.api_token().await.unwrap_err();
            assert_eq!(failure.message.contains("internal"), is_quoted, "{failure}");
        }
    }
}

#[tokio::test]
async fn time_in_our_queue_does_not_shorten_a_token() {
    let echo = async |Json(asked): Json<Value>| {
        Json(json!({"id": 1, "username": "me", "token": "new", "expires_at": asked["expires_at"]}))
    };
    let gitlab = serve(Router::new().fallback(post(echo))).await;
    let others = join_all((0..8).map(|_| gitlab.http.admit(gitlab.request(Method::GET, &[])))).await;
    let mut mint = std::pin::pin!(gitlab.create_deploy_token(PROJECT, "a", &[], TimeDelta::minutes(1)));
    assert!(poll!(&mut mint).is_pending());
    // An expiry is given in whole seconds.
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    let let_through = Utc::now().trunc_subsecs(0);
    drop(others);
    assert!(mint.await.unwrap().expires_at.unwrap() >= let_through + TimeDelta::minutes(1));
}

#[tokio::test]
async fn a_runner_that_may_be_hidden_is_gone_only_if_its_owner_does_not_list_it() {
    let routes = Router::new()
        .route("/api/v4/projects/1/runners", get(async || Json(json!([{"id": 5, "description": null}]))))
        .fallback(async || (StatusCode::NOT_FOUND, Json(json!({"message": "404 Not Found"}))));
    let gitlab = serve(routes).await;
    let unlistable = OwnerId { id: 2, ..PROJECT };
    for (owner, id, gone) in [(PROJECT, 6, true), (PROJECT, 5, false), (unlistable, 6, false)] {
        assert_eq!(gitlab.runner(Some(owner), id).await.ok(), gone.then_some(None), "{owner} {id}");
        assert_eq!(gitlab.delete_runner(Some(owner), id).await.is_ok(), gone, "{owner} {id}");
    }
}
