//! `--self-rotate`, for the commands that store an API token.

use std::collections::BTreeSet;

use anyhow::{Context, bail};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::ResourceExt;

use super::{AnyResource, AnySpec, CheckedToken, Connection, access, output, resource};
use crate::{
    api::{ResourceKey, TokenRef, lineage, names, self_rotation},
    cluster::references::parse,
    source,
    util::{data::Data, token::Token},
};

#[derive(clap::Args)]
pub struct SelfRotateArgs {
    /// Have the operator rotate the API token, giving each new one this life, such as 720h. Only for a token
    /// that nothing else uses
    #[arg(long, value_name = "DURATION", value_parser = life, help_heading = access::HEADING)]
    self_rotate: Option<String>,
}

fn life(text: &str) -> Result<String, &'static str> {
    self_rotation::life(text).map(|_| text.trim().to_owned())
}

impl SelfRotateArgs {
    /// As it was typed, with a space in front; empty if it was not.
    pub fn flag(&self) -> String {
        self.self_rotate.as_ref().map(|life| format!(" --self-rotate {life}")).unwrap_or_default()
    }

    pub fn is_given(&self) -> bool {
        self.self_rotate.is_some()
    }

    /// Whether the operator will rotate a token that is stored `at`, as far as that Secret tells. It fails if the flag
    /// cannot be obeyed.
    pub fn applies_to(&self, at: &TokenRef, secret: Option<&Secret>) -> anyhow::Result<bool> {
        let is_asked = secret.is_some_and(|secret| secret.annotations().contains_key(names::SELF_ROTATE));
        let obstacle = secret.and_then(|secret| self_rotation::obstacle(secret, &at.key));
        Ok(self.passes(at, obstacle)? && (is_asked || self.is_given()))
    }

    /// Like [`Self::applies_to`], but for the token: it is not rotated if a resource of this namespace also copies it
    /// as a password. `user` is the resource that it is for, which may not exist yet.
    pub async fn applies_to_token(
        &self,
        connection: &Connection,
        user: &AnyResource,
        at: &TokenRef,
        token: &Token,
    ) -> anyhow::Result<bool> {
        let (namespace, resources) = (&connection.namespace, resource::list(connection).await?);
        let specs = resources.iter().chain([user]).filter_map(|resource| match &resource.spec {
            AnySpec::Registry(spec) => Some(&**spec),
            _ => None,
        });
        for copied in specs.flat_map(source::copied_secrets).collect::<BTreeSet<_>>() {
            let name = &copied.name;
            let shown = format!("Secret {namespace}/{name}");
            let secret = connection.within::<Secret>(namespace).get(name).await;
            let mut secret = secret.with_context(|| format!("cannot read {shown}"))?.unwrap_or_default();
            if *name == at.name {
                secret = with_token(Some(secret), at, token);
            }
            let stored = parse::stored_logins(
                &ResourceKey::new(namespace, name),
                &Data::of_secret(&mut secret),
                copied.login_keys(),
            );
            if stored.is_ok_and(|stored| stored.has_password(token)) {
                return self.passes(at, Some(self_rotation::copied_from(&shown)));
            }
        }
        Ok(true)
    }

    fn passes(&self, at: &TokenRef, obstacle: Option<String>) -> anyhow::Result<bool> {
        match obstacle {
            Some(why) if self.is_given() => bail!("--self-rotate cannot work for Secret {}: {why}", at.name),
            obstacle => Ok(obstacle.is_none()),
        }
    }

    pub fn require_scope(&self, checked: &CheckedToken) -> anyhow::Result<()> {
        if self.is_given() && !checked.may_rotate() {
            bail!("--self-rotate needs a token with the api or self_rotate scope");
        }
        Ok(())
    }

    pub fn annotate(&self, secret: &mut Secret) {
        secret
            .annotations_mut()
            .extend(self.self_rotate.clone().map(|life| (names::SELF_ROTATE.into(), life)));
    }
}

/// The Secret with the token stored in it, or a new one. If the token replaces an unrelated one, the operator's backup
/// of that is removed, since it may still work.
pub fn with_token(existing: Option<Secret>, at: &TokenRef, token: &Token) -> Secret {
    let mut secret = existing.unwrap_or_default();
    secret.metadata.name = Some(at.name.clone());
    let (_, lineage) = lineage::resolve(token.clone(), &Data::of_secret(&mut secret.clone()));
    let data = secret.data.get_or_insert_default();
    if lineage == Default::default() {
        data.retain(|key, _| key != names::LATEST_KEY && key != names::REPLACED_KEY);
    }
    data.insert(at.key.clone(), ByteString(token.expose().into()));
    secret
}

pub fn announce(secret: &str) {
    output::note(format!(
        "The operator rotates the token in Secret {secret}, perhaps at once. Any other copy of it then stops working."
    ));
}
