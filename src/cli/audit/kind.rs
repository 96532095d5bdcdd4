//! Telling what a log-in is from how it is spelt. Pure.

use base64::{Engine, prelude::BASE64_STANDARD};
use chrono::{DateTime, Utc};
use serde::Serialize;

use crate::{registry::Login, util::jwt};

const DEPLOY_TOKEN_USER: &str = "gitlab+deploy-token-";
/// Those of Amazon ECR, Google and Azure Container Registry.
const CLOUD_USERS: [&str; 3] = ["AWS", "oauth2accesstoken", "00000000-0000-0000-0000-000000000000"];

/// A variant's name is its public spelling.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum LoginKind {
    /// Ends with the CI job that it was made for.
    JobToken,
    /// Acts as a person.
    PersonalToken,
    DeployToken,
    /// A machine's lasting account.
    Robot,
    /// Lasts for hours.
    CloudToken,
    #[default]
    Unknown,
}

impl LoginKind {
    pub fn of(login: &Login) -> Self {
        let (user, password) = (login.username.as_str(), login.password.expose());
        let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| password.starts_with(prefix));
        if user == "gitlab-ci-token" && !starts(&["glpat-"]) || starts(&["glcbt-", "ghs_"]) {
            Self::JobToken
        } else if deploy_token_id(login).is_some() || starts(&["gldt-"]) {
            Self::DeployToken
        } else if starts(&["glpat-", "ghp_", "gho_", "github_pat_", "dckr_pat_"]) {
            Self::PersonalToken
        } else if CLOUD_USERS.contains(&user) {
            Self::CloudToken
        } else if user.starts_with("robot$")
            || user.starts_with("_json_key")
            || starts(&["dckr_oat_"])
            // Quay's `org+robot`, which is not an address such as `me+ci@example.com`.
            || user.contains('+') && !user.contains('@')
        {
            Self::Robot
        } else {
            Self::Unknown
        }
    }

    /// GitLab's project, group and service account tokens look like personal ones. Their user's name differs.
    pub fn of_gitlab_user(name: &str) -> Self {
        let is_bot = |prefix| {
            let rest = name.strip_prefix(prefix).unwrap_or_default();
            rest.trim_start_matches(|c: char| c.is_ascii_digit()).starts_with("_bot")
        };
        let is_robot = is_bot("project_") || is_bot("group_") || name.starts_with("service_account_");
        if is_robot { Self::Robot } else { Self::PersonalToken }
    }

    pub fn noun(self) -> &'static str {
        match self {
            Self::JobToken => "job token",
            Self::PersonalToken => "personal token",
            Self::DeployToken => "deploy token",
            Self::Robot => "robot",
            Self::CloudToken => "cloud token",
            Self::Unknown => "password",
        }
    }
}

/// A deploy token's id, which is part of the user name that GitLab gives it by default.
pub fn deploy_token_id(login: &Login) -> Option<u64> {
    login.username.strip_prefix(DEPLOY_TOKEN_USER)?.parse().ok()
}

/// The expiry that a password carries in itself: a JSON Web Token's, or that in one of Amazon ECR.
pub fn stated_expiry(login: &Login) -> Option<DateTime<Utc>> {
    jwt::expiry(&login.password).or_else(|| {
        let envelope =
            BASE64_STANDARD.decode(login.password.expose()).ok().filter(|_| login.username == "AWS")?;
        let seconds = serde_json::from_slice::<serde_json::Value>(&envelope).ok()?["expiration"].as_i64()?;
        DateTime::from_timestamp(seconds, 0)
    })
}
