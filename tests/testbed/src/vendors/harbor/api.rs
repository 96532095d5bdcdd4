//! `/api/v2.0`. Each handler makes its checks in the order of Harbor's own.

use std::collections::HashMap;

use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get};
use axum::{Json, Router};
use chrono::{DateTime, Utc};
use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use super::{Database, LostReply, PREFIX, Robot, Service, query::Filter};
use crate::{items, text};

/// A status, and the error's code and message.
pub struct Error(StatusCode, &'static str, String);

impl Error {
    pub fn bad_request(message: impl Into<String>) -> Self {
        Self(StatusCode::BAD_REQUEST, "BAD_REQUEST", message.into())
    }

    fn unauthorized() -> Self {
        Self(StatusCode::UNAUTHORIZED, "UNAUTHORIZED", "unauthorized".into())
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.0, Json(json!({"errors": [{"code": self.1, "message": self.2}]}))).into_response()
    }
}

pub fn routes() -> Router<Service> {
    Router::new()
        .route("/projects/{name}", get(get_project))
        .route("/robots", get(list_robots).post(create_robot))
        .route("/robots/{id}", delete(delete_robot))
}

impl Database {
    /// A project that does not exist is forbidden, as one is in which the caller has no rights.
    fn require(&self, headers: &HeaderMap, access: &str, project: Option<i64>) -> Result<Robot, Error> {
        let caller = self.caller(headers).ok_or_else(Error::unauthorized)?;
        let forbidden = Error(StatusCode::FORBIDDEN, "FORBIDDEN", "forbidden".into());
        Some(caller).filter(|caller| caller.may(access, project)).ok_or(forbidden)
    }

    fn project_name(&self, id: i64) -> &str {
        &self.projects[id as usize - 1]
    }

    fn describe(&self, robot: &Robot) -> Value {
        let access = robot.access.iter().filter_map(|access| access.split_once(':'));
        let access: Vec<_> =
            access.map(|(resource, action)| json!({"resource": resource, "action": action})).collect();
        json!({
            "id": robot.id, "name": robot.login.username, "description": robot.description, "level": "project",
            "duration": robot.days, "expires_at": robot.expires_at(), "disable": robot.disabled, "editable": true,
            "creation_time": robot.created_at, "update_time": robot.created_at,
            "permissions": [{"kind": "project", "namespace": self.project_name(robot.project), "access": access}],
        })
    }
}

async fn get_project(
    State(service): State<Service>,
    Path(name): Path<String>,
    headers: HeaderMap,
) -> Result<Json<Value>, Error> {
    let database = service.database();
    let is_name =
        headers.get("x-is-resource-name").is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"true"));
    let id = name.parse().ok().filter(|_| !is_name).or_else(|| database.project(&name));
    let id = database.require(&headers, "project:read", id)?.project;
    Ok(Json(json!({"project_id": id, "name": database.project_name(id), "metadata": {"public": "false"}})))
}

async fn create_robot(
    State(service): State<Service>,
    headers: HeaderMap,
    Json(body): Json<Value>,
) -> Response {
    let created = create(&service, &headers, &body);
    let lost = created.is_ok().then(|| service.database().lost_creation.take()).flatten();
    deliver(lost, created.map(|robot| (StatusCode::CREATED, Json(robot)))).await
}

fn create(service: &Service, headers: &HeaderMap, body: &Value) -> Result<Value, Error> {
    let (name, days) = (text(&body["name"]), body["duration"].as_i64().unwrap_or_default());
    let is_word =
        |word: &str| !word.is_empty() && word.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit());
    if !name.split(['.', '_', '-']).all(is_word) {
        return Err(Error::bad_request("robot name is not in lower case or contains illegal characters"));
    } else if days != -1 && days < 1 {
        return Err(Error::bad_request(format!("bad request error duration input: {days}")));
    }
    let [permission] = items(&body["permissions"]) else {
        return Err(Error::bad_request("bad request permission"));
    };
    let access = items(&permission["access"]).iter();
    let access: Vec<String> =
        access.map(|it| format!("{}:{}", text(&it["resource"]), text(&it["action"]))).collect();
    if body["level"] != "project" || permission["kind"] != "project" || access.is_empty() {
        return Err(Error::bad_request("bad request permission"));
    }

    let (mut database, project) = (service.database(), text(&permission["namespace"]));
    let creator = database.require(headers, "robot:create", database.project(project))?;
    // Harbor compares `resource:action:effect` as text.
    let has_same_effect = items(&permission["access"]).iter().all(|it| text(&it["effect"]) == creator.effect);
    if !has_same_effect || !access.iter().all(|access| creator.access.contains(access)) {
        let message =
            "permission scope is invalid. It must be equal to or more restrictive than the creator robot's";
        return Err(Error(StatusCode::FORBIDDEN, "DENIED", message.into()));
    } else if database.robots.iter().any(|robot| robot.login.username == format!("{PREFIX}{project}+{name}"))
    {
        return Err(Error(StatusCode::CONFLICT, "CONFLICT", format!("robot account {name} already exists")));
    }
    database.made += 1;
    let robot = database.insert(project, name, access, days);
    (robot.creator, robot.description) = (Some(creator.id), text(&body["description"]).into());
    let expiry = DateTime::from_timestamp(robot.expires_at(), 0).filter(|_| days != -1);
    service.registry.admit(&robot.login, expiry.unwrap_or(DateTime::<Utc>::MAX_UTC));
    Ok(json!({
        "id": robot.id, "name": robot.login.username, "secret": robot.login.password,
        "creation_time": robot.created_at, "expires_at": robot.expires_at(),
    }))
}

async fn list_robots(
    State(service): State<Service>,
    Query(query): Query<HashMap<String, String>>,
    headers: HeaderMap,
) -> Result<Response, Error> {
    let number =
        |name: &str, default| query.get(name).and_then(|value| value.parse().ok()).unwrap_or(default);
    let (page, size): (usize, usize) = (number("page", 1), number("page_size", 10));
    if size > 100 {
        let message = "page_size in query should be less than or equal to 100";
        return Err(Error(StatusCode::UNPROCESSABLE_ENTITY, "UNPROCESSABLE_ENTITY", message.into()));
    }
    let database = service.database();
    database.caller(&headers).ok_or_else(Error::unauthorized)?;
    let filter = Filter::parse(query.get("q").map_or("", String::as_str))?;
    database.require(&headers, "robot:list", filter.project)?;

    let mut robots: Vec<&Robot> = database.robots.iter().filter(|robot| filter.admits(robot)).collect();
    if query.get("sort").is_none_or(|sort| sort != "id") {
        robots.sort_by_key(|robot| &robot.login.username);
    }
    let rows = robots.iter().skip(page.saturating_sub(1) * size).take(size);
    let rows: Vec<Value> = rows.map(|robot| database.describe(robot)).collect();
    Ok(([("x-total-count", robots.len().to_string())], Json(rows)).into_response())
}

async fn delete_robot(State(service): State<Service>, Path(id): Path<i64>, headers: HeaderMap) -> Response {
    let deleted = remove(&service, &headers, id);
    let lost = deleted.is_ok().then(|| service.database().lost_deletion.take()).flatten();
    deliver(lost, deleted).await
}

fn remove(service: &Service, headers: &HeaderMap, id: i64) -> Result<(), Error> {
    let mut database = service.database();
    database.caller(headers).ok_or_else(Error::unauthorized)?;
    let robot = database.robots.iter().find(|robot| robot.id == id);
    let robot =
        robot.ok_or_else(|| Error(StatusCode::NOT_FOUND, "NOT_FOUND", format!("robot {id} not found")))?;
    database.require(headers, "robot:delete", Some(robot.project))?;
    service.registry.dismiss(&robot.login);
    database.robots.retain(|robot| robot.id != id);
    Ok(())
}

async fn deliver(lost: Option<LostReply>, reply: impl IntoResponse) -> Response {
    match lost {
        None => reply.into_response(),
        Some(LostReply::BadGateway) => {
            (StatusCode::BAD_GATEWAY, "<html>502 Bad Gateway</html>").into_response()
        }
        Some(LostReply::Hang) => std::future::pending().await,
    }
}
