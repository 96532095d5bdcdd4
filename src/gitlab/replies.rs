//! Parses GitLab's replies. Every value is bounded here, and trusted from here on.
//!
//! The limits are in bytes of JSON, and are several times what GitLab's own validations let through.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use serde::Deserialize;

use super::{
    ApiToken, DeployToken, NewDeployToken, Owner, OwnerId, OwnerKind, RotatedToken, Runner, RunnerSettings,
    RunnerToken,
};
use crate::{
    net::{
        BadReply, Timestamp,
        json::{Bounded, object, rows},
    },
    util::{text::clean, token::Token},
};

/// GitLab itself allows a runner 50 tags.
const MAX_TAGS: usize = 256;

/// Eighteen digits always fit Kubernetes' `int64`, in which a runner's id is stored.
type IdField = Bounded<u64, 18>;
type ExpiryField = Bounded<Option<Timestamp>, 64>;
type NameField = Bounded<Option<String>, 2048>;
type DescriptionField = Bounded<Option<String>, 8192>;

/// Printable ASCII, not empty and without a space: fit for a header, a Docker config and a TOML file.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Word(String);

impl TryFrom<String> for Word {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_word = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
        is_word.then_some(Self(text)).ok_or("not one word")
    }
}

fn expiry(field: ExpiryField) -> Result<Option<DateTime<Utc>>, BadReply> {
    Ok(field.get("expiry")?.map(Into::into))
}

fn token(field: Bounded<Word, 1024>) -> Result<Token, BadReply> {
    Ok(Token::new(field.get("token")?.0))
}

/// The `id` field of any object.
pub fn id(json: &[u8]) -> Result<u64, BadReply> {
    #[derive(Deserialize)]
    struct Fields {
        id: IdField,
    }
    object::<Fields>(json)?.id.get("id")
}

pub fn api_token(json: &[u8]) -> Result<ApiToken, BadReply> {
    #[derive(Deserialize)]
    struct Fields {
        user_id: Bounded<Option<u64>, 18>,
        scopes: Bounded<Option<Vec<String>>, 2048>,
        expires_at: ExpiryField,
    }
    let fields: Fields = object(json)?;
    Ok(ApiToken {
        user_id: fields.user_id.get("user id")?,
        scopes: fields.scopes.get("list of scopes")?.iter().flatten().map(|scope| clean(scope, 40)).collect(),
        expires_at: expiry(fields.expires_at)?,
    })
}

pub fn rotated_token(json: &[u8]) -> Result<RotatedToken, BadReply> {
    #[derive(Deserialize)]
    struct Fields {
        token: Bounded<Word, 1024>,
        expires_at: ExpiryField,
    }
    let fields: Fields = object(json)?;
    // An unreadable expiry counts as none: refusing the reply would lose the only copy of the new token.
    Ok(RotatedToken {
        token: token(fields.token)?,
        expires_at: expiry(fields.expires_at).unwrap_or_default(),
    })
}

pub fn owner(json: &[u8], kind: OwnerKind) -> Result<Owner, BadReply> {
    #[derive(Deserialize)]
    struct Fields {
        id: IdField,
        /// A project's path.
        path_with_namespace: NameField,
        /// A group's path.
        full_path: NameField,
        container_registry_image_prefix: NameField,
        container_registry_access_level: Bounded<Option<String>, 64>,
        marked_for_deletion_on: Bounded<Option<String>, 64>,
        visibility: Bounded<Option<String>, 64>,
        permissions: Bounded<Option<Permissions>, 2048>,
    }
    #[derive(Deserialize)]
    struct Permissions {
        project_access: Option<Membership>,
        group_access: Option<Membership>,
    }
    #[derive(Deserialize)]
    struct Membership {
        access_level: u8,
    }
    let fields: Fields = object(json)?;
    let path = fields.path_with_namespace.get("path")?.or(fields.full_path.get("path")?);
    let image_prefix = fields.container_registry_image_prefix.get("registry address")?;
    let permissions = fields.permissions.get("role")?;
    let roles = permissions.into_iter().flat_map(|held| [held.project_access, held.group_access]);
    let registry_level = fields.container_registry_access_level.ok().flatten();
    Ok(Owner {
        id: OwnerId { kind, id: fields.id.get("id")? },
        withheld: None,
        path: path.map(|path| clean(&path, 512)),
        image_prefix: image_prefix.map(|prefix| clean(&prefix, 1024)),
        access_level: roles.flatten().map(|role| role.access_level).max(),
        registry_off: registry_level.is_some_and(|level| level == "disabled"),
        marked_for_deletion: fields.marked_for_deletion_on.ok().flatten().is_some(),
        is_open: fields.visibility.ok().flatten().is_some_and(|level| level != "private"),
    })
}

pub fn projects(json: &[u8]) -> Result<Vec<Owner>, BadReply> {
    rows(json)?.iter().take(100).map(|row| owner(row, OwnerKind::Project)).collect()
}

/// The registry's host, by the first of a list of projects.
pub fn registry_host(json: &[u8]) -> Result<Option<String>, BadReply> {
    let project = rows(json)?.first().map(|row| owner(row, OwnerKind::Project)).transpose()?;
    Ok(project.and_then(|project| Some(clean(project.image_prefix?.split_once('/')?.0, 260))))
}

pub fn access_level(json: &[u8]) -> Result<u8, BadReply> {
    #[derive(Deserialize)]
    struct Fields {
        access_level: Bounded<u8, 3>,
    }
    object::<Fields>(json)?.access_level.get("role")
}

pub fn new_deploy_token(json: &[u8]) -> Result<NewDeployToken, BadReply> {
    #[derive(Deserialize)]
    struct Fields {
        id: IdField,
        username: Bounded<Word, 512>,
        token: Bounded<Word, 1024>,
        expires_at: ExpiryField,
    }
    let fields: Fields = object(json)?;
    // A registry would take a colon for the start of the password.
    let username = fields.username.ok().filter(|name| !name.0.contains(':'));
    Ok(NewDeployToken {
        id: fields.id.get("id")?,
        username: username.ok_or(BadReply::Implausible("user name"))?.0,
        token: token(fields.token)?,
        expires_at: expiry(fields.expires_at)?,
    })
}

/// A row of the list with its name, if that is `wanted`. Other people's rows may hold anything.
pub fn listed_deploy_token(
    row: &[u8],
    wanted: impl Fn(&str) -> bool,
) -> Result<Option<(String, DeployToken)>, BadReply> {
    // GitLab's `expired` field is left out: it stays false until the midnight after the expiry.
    #[derive(Deserialize)]
    struct Fields {
        id: IdField,
        name: NameField,
        expires_at: ExpiryField,
    }
    let fields: Fields = object(row)?;
    let Some(name) = fields.name.ok().flatten().filter(|name| wanted(name)) else { return Ok(None) };
    // An unreadable expiry counts as none, so that the token can still be deleted.
    let expires_at = expiry(fields.expires_at).unwrap_or_default();
    Ok(Some((name, DeployToken { id: fields.id.get("id")?, expires_at })))
}

/// The id in a row of the list, if its description holds `mark`.
pub fn listed_runner(row: &[u8], mark: &str) -> Result<Option<u64>, BadReply> {
    #[derive(Deserialize)]
    struct Fields {
        id: IdField,
        description: DescriptionField,
    }
    let fields: Fields = object(row)?;
    let is_marked = fields.description.ok().flatten().is_some_and(|description| description.contains(mark));
    is_marked.then(|| fields.id.get("id")).transpose()
}

pub fn runner(json: &[u8]) -> Result<Runner, BadReply> {
    #[derive(Deserialize)]
    struct Fields {
        online: Bounded<Option<bool>, 5>,
    }
    // `online` is null for a runner that never made contact.
    let is_online = object::<Fields>(json)?.online.get("online")?.unwrap_or_default();
    Ok(Runner { settings: runner_settings(json)?, is_online })
}

/// The start of a runner's token, from GraphQL, which answers null for a runner that is gone or hidden.
pub fn runner_short_sha(json: &[u8]) -> Result<Option<String>, BadReply> {
    #[derive(Deserialize)]
    struct Fields {
        data: Bounded<Option<serde_json::Value>, 256>,
    }
    let data = object::<Fields>(json)?.data.get("runner")?.unwrap_or_default();
    Ok(data["runner"]["shortSha"].as_str().filter(|sha| !sha.is_empty()).map(str::to_owned))
}

pub fn runner_settings(json: &[u8]) -> Result<RunnerSettings, BadReply> {
    #[derive(Deserialize)]
    struct Fields {
        description: DescriptionField,
        tag_list: Bounded<BTreeSet<String>, { 80 * 1024 }>,
        run_untagged: Bounded<bool, 5>,
        locked: Bounded<bool, 5>,
        access_level: Bounded<Word, 64>,
    }
    let fields: Fields = object(json)?;
    let tags = fields.tag_list.ok().filter(|tags| tags.len() <= MAX_TAGS);
    Ok(RunnerSettings {
        description: fields.description.get("description")?.unwrap_or_default(),
        tag_list: tags.ok_or(BadReply::Implausible("list of tags"))?,
        run_untagged: fields.run_untagged.get("run_untagged")?,
        locked: fields.locked.get("locked")?,
        access_level: fields.access_level.get("access_level")?.0,
    })
}

pub fn runner_token(json: &[u8]) -> Result<RunnerToken, BadReply> {
    #[derive(Deserialize)]
    struct Fields {
        token: Bounded<Word, 1024>,
        token_expires_at: ExpiryField,
    }
    let fields: Fields = object(json)?;
    Ok(RunnerToken { token: token(fields.token)?, expires_at: expiry(fields.token_expires_at)? })
}
