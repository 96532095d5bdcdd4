//! What a test can ask the double. A path means that project or group and all below it; "" means everything.

use chrono::{DateTime, Utc};

use super::{
    Fault, GitLab,
    model::{PlaceKey, RunnerRow, State, TokenRow, is_within},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// `GET /jwt/auth`.
    Login,
    /// Anything under `/v2/`.
    DependencyProxy,
    GitFetch,
    /// A Helm repository's index, or a chart.
    HelmFetch,
    GetUser,
    GetApiToken,
    RotateApiToken,
    /// A project or a group.
    GetOwner,
    GetMember,
    ListProjects,
    ListDeployTokens,
    GetDeployToken,
    CreateDeployToken,
    DeleteDeployToken,
    ListRunners,
    GetRunner,
    CreateRunner,
    UpdateRunner,
    DeleteRunner,
    ResetRunnerToken,
    VerifyRunner,
    RotateOwnRunnerToken,
    UnregisterRunner,
    GraphQl,
    NoSuchApi,
    NoSuchPage,
}

impl Operation {
    pub fn is_about_deploy_tokens(self) -> bool {
        use Operation::*;
        matches!(self, ListDeployTokens | GetDeployToken | CreateDeployToken | DeleteDeployToken)
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub at: DateTime<Utc>,
    pub operation: Operation,
    pub method: String,
    pub path: String,
    pub api_token: Option<String>,
    /// From Basic auth.
    pub username: Option<String>,
    /// Whether its Basic auth is wrong, expired or revoked.
    pub has_bad_login: bool,
    /// None until the double has acted, and for good after [`Fault::Down`] or [`Fault::Hang`].
    pub status: Option<u16>,
    pub fault: Option<Fault>,
    /// Every path that the project or group concerned has had.
    pub(super) owners: Vec<String>,
}

impl Request {
    /// Whether the request names something at or below `path`, or else carries a credential made for it.
    pub fn concerns(&self, path: &str) -> bool {
        path.is_empty() || self.owners.iter().any(|owner| is_within(owner, path))
    }

    pub fn is_api(&self) -> bool {
        !matches!(
            self.operation,
            Operation::Login | Operation::DependencyProxy | Operation::GitFetch | Operation::NoSuchPage
        )
    }

    pub fn is_write(&self) -> bool {
        !matches!(self.method.as_str(), "GET" | "HEAD")
    }
}

/// A deploy token as it is now. Its times are on the test's clock, whatever the skew.
#[derive(Clone, Debug, PartialEq)]
pub struct DeployToken {
    pub id: u64,
    /// The present path of its project or group.
    pub owner: String,
    pub name: String,
    pub username: String,
    pub password: String,
    pub scopes: Vec<String>,
    /// The API token that made it; None if the test seeded it.
    pub created_by: Option<String>,
    pub created_at: DateTime<Utc>,
    pub expires_at: Option<DateTime<Utc>>,
    /// When the test revoked it, as a person does in the UI.
    pub revoked_at: Option<DateTime<Utc>>,
    /// When it was deleted through the API.
    pub deleted_at: Option<DateTime<Utc>>,
    /// Whether it logs in.
    pub live: bool,
    /// Whether its project or group has ever had another path.
    pub has_moved: bool,
}

impl DeployToken {
    /// When it stopped working, or will.
    pub fn end(&self) -> Option<DateTime<Utc>> {
        [self.expires_at, self.revoked_at, self.deleted_at].into_iter().flatten().min()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Runner {
    pub id: u64,
    /// The path of its project or group; empty for an instance runner.
    pub owner: String,
    pub token: String,
    pub description: String,
    pub tags: Vec<String>,
    pub run_untagged: bool,
    pub locked: bool,
    pub protected: bool,
}

impl GitLab {
    /// Every deploy token ever made, oldest first, deleted ones too.
    pub fn minted(&self, path: &str) -> Vec<DeployToken> {
        let state = self.state.lock();
        let tokens =
            state.deploy_tokens.iter().filter(|token| state.is_or_was_within(Some(token.place), path));
        tokens.map(|token| state.token_view(token)).collect()
    }

    /// The deploy tokens that GitLab still lists, expired and revoked ones too.
    pub fn deploy_tokens(&self, path: &str) -> Vec<DeployToken> {
        self.minted(path).into_iter().filter(|token| token.deleted_at.is_none()).collect()
    }

    pub fn live_tokens(&self, path: &str) -> Vec<DeployToken> {
        self.minted(path).into_iter().filter(|token| token.live).collect()
    }

    pub fn token_by_password(&self, password: &str) -> Option<DeployToken> {
        let state = self.state.lock();
        state
            .deploy_tokens
            .iter()
            .rfind(|token| token.password == password)
            .map(|token| state.token_view(token))
    }

    /// The runners that exist, oldest first.
    pub fn runners(&self, path: &str) -> Vec<Runner> {
        let state = self.state.lock();
        let runners = state.runners.iter().filter(|runner| !runner.deleted);
        runners
            .filter(|runner| state.is_or_was_within(runner.place, path))
            .map(|row| state.runner_view(row))
            .collect()
    }

    pub fn requests(&self, path: &str) -> Vec<Request> {
        self.state.lock().log.iter().filter(|request| request.concerns(path)).cloned().collect()
    }

    pub fn count(&self, path: &str, operation: Operation) -> usize {
        let state = self.state.lock();
        state.log.iter().filter(|request| request.operation == operation && request.concerns(path)).count()
    }

    /// Every API, deploy, job and runner token ever issued.
    pub fn secrets(&self) -> Vec<String> {
        self.state.lock().secrets.clone()
    }
}

impl State {
    fn is_or_was_within(&self, place: Option<PlaceKey>, path: &str) -> bool {
        let Some(place) = place.map(|key| &self.places[key]) else { return path.is_empty() };
        place.former_paths.iter().chain([&place.path]).any(|own| is_within(own, path))
    }

    pub(super) fn token_view(&self, token: &TokenRow) -> DeployToken {
        DeployToken {
            id: token.id,
            owner: self.places[token.place].path.clone(),
            name: token.name.clone(),
            username: token.username.clone(),
            password: token.password.clone(),
            scopes: token.scopes.clone(),
            created_by: token.created_by.clone(),
            created_at: token.created_at,
            expires_at: token.expires_at.map(|expiry| expiry - self.skew(Some(token.place))),
            revoked_at: token.revoked_at,
            deleted_at: token.deleted_at,
            live: self.is_live(token),
            has_moved: !self.places[token.place].former_paths.is_empty(),
        }
    }

    pub(super) fn runner_view(&self, runner: &RunnerRow) -> Runner {
        Runner {
            id: runner.id,
            owner: runner.place.map(|key| self.places[key].path.clone()).unwrap_or_default(),
            token: runner.token.clone(),
            description: runner.description.clone(),
            tags: runner.tags.clone(),
            run_untagged: runner.run_untagged,
            locked: runner.locked,
            protected: runner.protected,
        }
    }
}
