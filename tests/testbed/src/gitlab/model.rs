//! GitLab's database.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use chrono::{DateTime, NaiveDate, TimeDelta, Utc};
use url::Url;

use super::{
    Permission, Request, Setting, Throttle, content::Content, faults::Rule, rotation::Rotations,
    signer::Signer,
};
use crate::hosts::Receipt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Guest = 10,
    Reporter = 20,
    Developer = 30,
    Maintainer = 40,
    Owner = 50,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Project,
    Group,
}

/// An index into [`State::places`]. GitLab's own ids are not unique across projects and groups.
pub type PlaceKey = usize;

/// A project or a group.
pub struct Place {
    pub kind: Kind,
    pub id: u64,
    pub path: String,
    pub former_paths: Vec<String>,
    pub public: bool,
    /// Whoever is logged in and is not an external user may read it. A deploy token never is one.
    pub internal: bool,
    pub marked_for_deletion: bool,
    pub settings: Vec<Setting>,
}

/// A user, with their one API token.
#[derive(Clone)]
pub struct User {
    pub id: u64,
    pub token: String,
    pub scopes: Vec<String>,
    pub expires_on: Option<NaiveDate>,
    pub revoked: bool,
    /// A fine-grained token that may create, read and delete deploy tokens, and has these `permissions`.
    pub fine_grained: bool,
    pub permissions: Vec<Permission>,
    pub blocked: bool,
    pub admin: bool,
    pub roles: BTreeMap<PlaceKey, Role>,
    /// What the token was made for, so that calls which name no project can be told apart.
    pub home: Option<PlaceKey>,
}

impl User {
    pub fn has_scope(&self, scope: &str) -> bool {
        self.scopes.iter().any(|held| held == scope)
    }
}

/// Rows are kept after deletion, for tests to inspect. Only `expires_at` is on GitLab's clock.
pub struct TokenRow {
    pub id: u64,
    pub place: PlaceKey,
    pub name: String,
    pub username: String,
    pub password: String,
    pub scopes: Vec<String>,
    pub expires_at: Option<DateTime<Utc>>,
    pub created_by: Option<String>,
    pub created_at: DateTime<Utc>,
    pub revoked_at: Option<DateTime<Utc>>,
    pub deleted_at: Option<DateTime<Utc>>,
}

impl TokenRow {
    pub fn has_scope(&self, scope: &str) -> bool {
        self.scopes.iter().any(|held| held == scope)
    }
}

#[derive(Clone)]
pub struct RunnerRow {
    pub id: u64,
    /// None for an instance runner.
    pub place: Option<PlaceKey>,
    pub token: String,
    pub token_expires_at: Option<DateTime<Utc>>,
    pub description: String,
    pub tags: Vec<String>,
    pub run_untagged: bool,
    pub locked: bool,
    pub protected: bool,
    pub paused: bool,
    pub contacted_at: Option<DateTime<Utc>>,
    pub deleted: bool,
}

pub struct Ban {
    pub after: usize,
    pub lasts: Duration,
    pub failures: HashMap<IpAddr, Vec<Instant>>,
    pub until: HashMap<IpAddr, Instant>,
}

pub struct State {
    pub url: String,
    pub root: String,
    pub registry: Option<String>,
    pub signer: Signer,
    pub places: Vec<Place>,
    pub content: HashMap<PlaceKey, Content>,
    /// By API token.
    pub users: HashMap<String, User>,
    pub rotations: Rotations,
    pub deploy_tokens: Vec<TokenRow>,
    pub runners: Vec<RunnerRow>,
    /// The project of each running CI job, by job token.
    pub jobs: HashMap<String, PlaceKey>,
    /// The deploy token behind each of the dependency proxy's JWTs.
    pub proxy_sessions: HashMap<String, u64>,
    pub secrets: Vec<String>,
    /// What callers showed that it never issued.
    pub(crate) unknown_secrets: Vec<Receipt>,
    pub log: Vec<Request>,
    pub rules: Vec<Rule>,
    /// By path; the empty path is the whole instance.
    pub skews: BTreeMap<String, TimeDelta>,
    pub deploy_token_caps: HashMap<PlaceKey, Option<TimeDelta>>,
    pub runner_token_lifetimes: HashMap<PlaceKey, TimeDelta>,
    pub admin_mode: bool,
    pub ban: Option<Ban>,
    /// By user id.
    pub throttles: HashMap<u64, Throttle>,
    pub log_in_throttle: Throttle,
}

impl State {
    pub fn new(url: &str, registry: Option<String>) -> Result<Self> {
        Ok(Self {
            url: url.trim_end_matches('/').to_owned(),
            root: Url::parse(url)?.path().trim_end_matches('/').to_owned(),
            registry,
            signer: Signer::generate()?,
            places: Vec::new(),
            content: HashMap::new(),
            users: HashMap::new(),
            rotations: Rotations::default(),
            deploy_tokens: Vec::new(),
            runners: Vec::new(),
            jobs: HashMap::new(),
            proxy_sessions: HashMap::new(),
            secrets: Vec::new(),
            unknown_secrets: Vec::new(),
            log: Vec::new(),
            rules: Vec::new(),
            skews: BTreeMap::new(),
            deploy_token_caps: HashMap::new(),
            runner_token_lifetimes: HashMap::new(),
            admin_mode: false,
            ban: None,
            throttles: HashMap::new(),
            log_in_throttle: Throttle::default(),
        })
    }

    pub fn new_secret(&mut self, prefix: &str) -> String {
        let alphabet = || ('a'..='z').chain('A'..='Z').chain('0'..='9').chain(['_', '-']).collect::<Vec<_>>();
        let secret: String =
            prefix.chars().chain((0..20).filter_map(|_| fastrand::choice(alphabet()))).collect();
        self.secrets.push(secret.clone());
        secret
    }

    pub fn skew(&self, place: Option<PlaceKey>) -> TimeDelta {
        let path = place.map_or("", |place| &self.places[place].path);
        let nearest = self.skews.iter().rev().find(|(scope, _)| is_within(path, scope));
        nearest.map_or(TimeDelta::zero(), |(_, skew)| *skew)
    }

    pub fn now(&self, place: Option<PlaceKey>) -> DateTime<Utc> {
        Utc::now() + self.skew(place)
    }

    pub fn by_path(&self, path: &str) -> Option<PlaceKey> {
        self.places.iter().position(|place| place.path.eq_ignore_ascii_case(path))
    }

    pub fn by_former_path(&self, path: &str) -> Option<PlaceKey> {
        self.places
            .iter()
            .position(|place| place.former_paths.iter().any(|old| old.eq_ignore_ascii_case(path)))
    }

    /// Resolves the `:id` of a route: all digits are an id, and anything else is a path.
    pub fn by_reference(&self, kind: Kind, reference: &str) -> Option<PlaceKey> {
        match reference.parse::<u64>() {
            Ok(id) => self.places.iter().position(|place| place.kind == kind && place.id == id),
            Err(_) => self.by_path(reference).filter(|&key| self.places[key].kind == kind),
        }
    }

    /// The project that an image repository belongs to.
    pub fn by_repository(&self, repository: &str) -> Option<PlaceKey> {
        self.places.iter().position(|place| place.kind == Kind::Project && is_within(repository, &place.path))
    }

    pub fn contains(&self, outer: PlaceKey, inner: PlaceKey) -> bool {
        is_within(&self.places[inner].path, &self.places[outer].path)
    }

    /// The highest role that the user has there, directly or through a group above.
    pub fn membership(&self, user: &User, place: PlaceKey) -> Option<Role> {
        user.roles.iter().filter(|(held, _)| self.contains(**held, place)).map(|(_, role)| *role).max()
    }

    pub fn role(&self, user: &User, place: PlaceKey) -> Option<Role> {
        if self.is_admin(user) { Some(Role::Owner) } else { self.membership(user, place) }
    }

    /// A member of a project also sees the groups above it.
    pub fn is_visible(&self, user: Option<&User>, place: PlaceKey) -> bool {
        self.places[place].public
            || user.is_some_and(|user| {
                self.places[place].internal
                    || self.role(user, place).is_some()
                    || user.roles.keys().any(|&held| self.contains(place, held))
            })
    }

    /// An API token dies at the start of its date.
    pub fn has_expired(&self, user: &User) -> bool {
        user.expires_on.is_some_and(|date| date <= self.now(user.home).date_naive())
    }

    /// The test that log-in applies, to the instant.
    pub fn is_live(&self, token: &TokenRow) -> bool {
        let has_expired = token.expires_at.is_some_and(|expiry| expiry < self.now(Some(token.place)));
        (token.deleted_at.is_none() || self.has(token.place, Setting::DeletedTokensLogIn))
            && token.revoked_at.is_none()
            && (!has_expired || self.has(token.place, Setting::ExpiredTokensLogIn))
    }
}

/// Whether `path` is `outer` or lies below it. Everything lies below the empty path.
pub fn is_within(path: &str, outer: &str) -> bool {
    outer.is_empty()
        || path.split_at_checked(outer.len()).is_some_and(|(head, rest)| {
            head.eq_ignore_ascii_case(outer) && (rest.is_empty() || rest.starts_with('/'))
        })
}
