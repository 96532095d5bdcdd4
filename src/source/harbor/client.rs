//! The four calls to Harbor's API.

use chrono::{DateTime, Utc};
use http::{Method, StatusCode};
use serde_json::{Value, json};
use url::Url;

use super::{
    HarborLocation,
    project::short_name,
    refusal::{self, HarborCall},
    replies::{self, Robot},
};
use crate::{
    api::{Failure, Reason},
    net::{BadReply, Client, Reply, Request},
    registry::Login,
    source::{MintError, ServiceUrl, exchange},
    util::{hash::fingerprint, token::Token},
};

/// The largest page that Harbor allows.
const PAGE_SIZE: usize = 100;
/// A thousand resources in one project have about 2,000 robots at most.
const MAX_PAGES: usize = 25;

/// One Harbor, and the log-in of the account that creates robots there.
pub struct Harbor {
    http: Client,
    pub url: ServiceUrl,
    creator: Login,
    pub fingerprint: String,
}

pub fn fingerprint_of(creator: &Login) -> String {
    fingerprint(format!("{}:{}", creator.username, creator.password.expose()).as_bytes())
}

impl Harbor {
    pub fn new(http: Client, url: ServiceUrl, creator: Login) -> Self {
        Self { fingerprint: fingerprint_of(&creator), http, url, creator }
    }

    pub async fn project_id(&self, name: &str) -> Result<u64, Failure> {
        let request = self.request(Method::GET, self.route(&["projects", name]), HarborCall::GetProject);
        // Without the header, a name of digits is taken for an id.
        let reply = self.http.send(request.header("x-is-resource-name", "true")).await?;
        self.read(&reply, HarborCall::GetProject, name, replies::project_id)
    }

    pub async fn create_robot(
        &self,
        project: &HarborLocation,
        name: &str,
        description: &str,
        days: i64,
    ) -> Result<(Robot, Token), MintError> {
        let create = |pull: Value| {
            let body = json!({
                "name": name, "description": description, "level": "project", "duration": days,
                "permissions": [{"kind": "project", "namespace": project.name, "access": [pull]}],
            });
            self.http.send(
                self.request(Method::POST, self.route(&["robots"]), HarborCall::CreateRobot).json(&body),
            )
        };
        let mut reply = create(json!({"resource": "repository", "action": "pull"})).await?;
        // Harbor compares a robot's rights with its creator's as text, and those may spell out the default effect.
        if refusal::code(&reply).as_deref() == Some("DENIED") {
            drop(reply);
            reply = create(json!({"resource": "repository", "action": "pull", "effect": "allow"})).await?;
        }
        // Sweeps recognise our robots by name, so one that came back under another name would never be deleted.
        let parse = |reply: &Reply| match replies::new_robot(reply)? {
            (robot, secret) if short_name(&robot.name) == name => Ok((robot, secret)),
            _ => Err(BadReply::Implausible("robot name")),
        };
        // After a 5xx the robot may exist: a crash or a gateway's timeout can come after Harbor's commit.
        let maybe_created = !reply.status.is_client_error() && !reply.status.is_redirection();
        self.read(&reply, HarborCall::CreateRobot, &project.name, parse)
            .map_err(|failure| MintError { failure, maybe_created })
    }

    /// The robots with `part` in their names, expired and deactivated ones too. Each page starts after the
    /// last id of the one before, since numbered pages skip rows while robots are being deleted.
    pub async fn robots(&self, project: &HarborLocation, part: &str) -> Result<Vec<Robot>, Failure> {
        let mut robots: Vec<Robot> = Vec::new();
        for _ in 0..MAX_PAGES {
            let first = robots.last().map_or(0, |last| last.id + 1);
            let filter = format!("Level=project,ProjectID={},name=~{part},id=[{first}~]", project.id);
            let mut url = self.route(&["robots"]);
            url.query_pairs_mut().extend_pairs([
                ("q", &*filter),
                ("sort", "id"),
                ("page_size", &PAGE_SIZE.to_string()),
            ]);
            let reply = self.http.send(self.request(Method::GET, url, HarborCall::ListRobots)).await?;
            let page = self.read(&reply, HarborCall::ListRobots, &project.name, |reply| {
                Some(replies::robots(reply)?)
                    .filter(|page| page.len() <= PAGE_SIZE)
                    .ok_or(BadReply::Implausible("number of rows"))
            })?;
            let is_last = page.len() < PAGE_SIZE;
            robots.extend(page);
            if is_last {
                return Ok(robots);
            }
        }
        let message = format!(
            "This cluster has over {} robots in {project}. Delete those that are not in use.",
            MAX_PAGES * PAGE_SIZE
        );
        Err(Failure::new(Reason::LimitExceeded, message))
    }

    /// When the account that creates robots expires. `None` if it never does, or is not one of the project's robots.
    pub async fn creator_expiry(&self, project: &HarborLocation) -> Result<Option<DateTime<Utc>>, Failure> {
        let (username, name) = (&self.creator.username, short_name(&self.creator.username));
        // Any other character would be part of the filter's syntax, and is in no robot's name.
        if !name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)) || name == username {
            return Ok(None);
        }
        let robots = self.robots(project, name).await?;
        Ok(robots.into_iter().find(|robot| robot.name == *username).and_then(|robot| robot.expires_at))
    }

    /// Succeeds only if the robot is known to be gone.
    pub async fn delete_robot(&self, project: &HarborLocation, id: u64) -> Result<(), Failure> {
        let request =
            self.request(Method::DELETE, self.route(&["robots", &id.to_string()]), HarborCall::DeleteRobot);
        let reply = self.http.send(request).await?;
        if reply.status == StatusCode::NOT_FOUND && refusal::code(&reply).as_deref() == Some("NOT_FOUND") {
            return Ok(());
        }
        // Harbor confirms with an empty body. A 200 with content may be a proxy's sign-in page.
        let is_empty =
            |reply: &Reply| reply.body.trim_ascii().is_empty().then_some(()).ok_or(BadReply::Foreign);
        self.read(&reply, HarborCall::DeleteRobot, &project.name, is_empty)
    }

    fn route(&self, segments: &[&str]) -> Url {
        self.url.route(&[&["api", "v2.0"], segments].concat())
    }

    fn request(&self, method: Method, url: Url, operation: HarborCall) -> Request {
        let Login { username, password } = &self.creator;
        Request::new(method, url).provider("harbor").operation(operation.name()).basic(username, password)
    }

    fn read<T>(
        &self,
        reply: &Reply,
        operation: HarborCall,
        project: &str,
        parse: impl FnOnce(&Reply) -> Result<T, BadReply>,
    ) -> Result<T, Failure> {
        match reply.status.is_success() {
            true => parse(reply).map_err(|fault| exchange::invalid(&self.url.host(), fault)),
            false => Err(refusal::explain(&self.url.host(), operation, project, reply)),
        }
    }
}
