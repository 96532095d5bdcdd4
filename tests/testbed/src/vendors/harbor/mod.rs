//! Harbor's projects, its robot accounts and its log-in service, as in its version 2.14.

mod api;
mod query;

use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use axum::extract::{Query, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use chrono::{DateTime, TimeDelta, Utc};
use http::{HeaderMap, StatusCode};
use serde_json::json;

use super::{Challenge, Endpoint, Server, VendorRegistry, basic_login, random_secret};
use crate::{Login, Site};

const PREFIX: &str = "robot$";
const REALM: &str = "/service/token";

/// Stops when it is dropped.
pub struct Harbor {
    pub registry: VendorRegistry,
    pub server: Server,
    service: Service,
}

#[derive(Clone, Debug)]
pub struct Robot {
    pub id: i64,
    pub login: Login,
    pub description: String,
    /// Each is `resource:action`, within its project.
    pub access: Vec<String>,
    /// The `effect` of all its rights: empty, or `allow`, which means the same.
    pub effect: String,
    /// -1 means that it never expires.
    pub days: i64,
    pub disabled: bool,
    project: i64,
    created_at: DateTime<Utc>,
    /// The robot that made it through the API.
    creator: Option<i64>,
}

/// What becomes of the reply, once a robot has been made or deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LostReply {
    BadGateway,
    Hang,
}

#[derive(Clone)]
struct Service {
    database: Arc<Mutex<Database>>,
    registry: VendorRegistry,
    site: Site,
}

#[derive(Default)]
struct Database {
    /// A project's id is its index plus one.
    projects: Vec<String>,
    robots: Vec<Robot>,
    last_id: i64,
    made: usize,
    lost_creation: Option<LostReply>,
    lost_deletion: Option<LostReply>,
}

impl Harbor {
    /// All that an account needs to make robots that pull.
    pub const PARENT: [&str; 5] =
        ["project:read", "repository:pull", "robot:create", "robot:list", "robot:delete"];

    pub async fn start(site: &Site) -> Result<Self> {
        let endpoint = Endpoint::any(site)?;
        let registry = VendorRegistry::start(site, endpoint.host(), Challenge::OwnRealm(REALM)).await?;
        let service = Service { database: Arc::default(), registry: registry.clone(), site: site.clone() };
        let routes = Router::new().route(REALM, get(log_in)).nest("/api/v2.0", api::routes());
        let server = endpoint.serve(routes.with_state(service.clone()).merge(registry.routes()))?;
        Ok(Self { registry, server, service })
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.registry.host())
    }

    /// Makes a robot that never expires, as a person would, and its project if that is new.
    pub fn robot(&self, project: &str, name: &str, access: &[&str]) -> Login {
        let mut database = self.service.database();
        if database.project(project).is_none() {
            database.projects.push(project.into());
        }
        let access = access.iter().map(|&access| access.into()).collect();
        let login = database.insert(project, name, access, -1).login.clone();
        self.service.site.secret(&login.password);
        login
    }

    pub fn change(&self, login: &Login, change: impl FnOnce(&mut Robot)) {
        self.service.database().robots.iter_mut().find(|robot| robot.login == *login).map(change);
    }

    /// Whether it would be let in.
    pub fn is_live(&self, login: &Login) -> bool {
        self.service.database().authenticate(login).is_some()
    }

    /// The robots that were made through the API, and are still there.
    pub fn children(&self) -> Vec<Robot> {
        self.service.database().robots.iter().filter(|robot| robot.creator.is_some()).cloned().collect()
    }

    /// How many robots were ever made through the API.
    pub fn made(&self) -> usize {
        self.service.database().made
    }

    pub fn lose_next_creation(&self, how: LostReply) {
        self.service.database().lost_creation = Some(how);
    }

    pub fn lose_next_deletion(&self, how: LostReply) {
        self.service.database().lost_deletion = Some(how);
    }
}

impl Service {
    fn database(&self) -> MutexGuard<'_, Database> {
        self.database.lock().unwrap()
    }
}

impl Database {
    fn project(&self, name: &str) -> Option<i64> {
        self.projects.iter().position(|project| project == name).map(|index| index as i64 + 1)
    }

    fn insert(&mut self, project: &str, name: &str, access: Vec<String>, days: i64) -> &mut Robot {
        self.last_id += 1;
        let robot = Robot {
            id: self.last_id,
            login: Login::new(format!("{PREFIX}{project}+{name}"), &random_secret()[..32]),
            description: String::new(),
            effect: String::new(),
            disabled: false,
            project: self.project(project).expect("the project exists"),
            created_at: Utc::now(),
            creator: None,
            access,
            days,
        };
        self.robots.push_mut(robot)
    }

    /// A log-in that fails is no error in Harbor: the caller goes on as nobody.
    fn authenticate(&self, login: &Login) -> Option<Robot> {
        let is_live = |robot: &&Robot| {
            !robot.disabled && (robot.days == -1 || robot.expires_at() > Utc::now().timestamp())
        };
        self.robots.iter().find(|robot| robot.login == *login).filter(is_live).cloned()
    }

    fn caller(&self, headers: &HeaderMap) -> Option<Robot> {
        self.authenticate(&basic_login(headers)?)
    }
}

impl Robot {
    fn expires_at(&self) -> i64 {
        if self.days == -1 { -1 } else { (self.created_at + TimeDelta::days(self.days)).timestamp() }
    }

    fn may(&self, access: &str, project: Option<i64>) -> bool {
        project == Some(self.project) && self.access.iter().any(|held| held == access)
    }
}

/// Nobody gets a token too, as long as it names a scope. That one just opens nothing.
async fn log_in(
    State(service): State<Service>,
    Query(query): Query<Vec<(String, String)>>,
    headers: HeaderMap,
) -> Response {
    let database = service.database();
    let caller = database.caller(&headers);
    let mut scopes: Vec<&str> =
        query.iter().filter(|(key, _)| key == "scope").flat_map(|(_, it)| it.split(' ')).collect();
    if caller.is_none() && scopes.is_empty() {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    scopes.retain(|scope| {
        let project = scope
            .trim_start_matches("repository:")
            .split_once('/')
            .and_then(|(name, _)| database.project(name));
        caller.as_ref().is_some_and(|robot| robot.may("repository:pull", project))
    });
    Json(json!({"token": service.registry.grant(&scopes), "access_token": "", "expires_in": 1800}))
        .into_response()
}
