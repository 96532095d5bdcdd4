//! What goes into a resource's copies. Pure.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    api::Failure,
    registry::{Logins, docker_config},
    rotation::merge::{Merged, Reservations},
    rules::{
        applied::DataDigest,
        credential::CachedCredential,
        template::{Rendered, Template},
    },
    util::{
        hash::{digest, fingerprint},
        token::Token,
    },
};

/// The credentials of a resource's sources. They are recorded, and so may be delivered.
pub struct Bundle {
    /// Tells it from the resource's other bundles.
    pub serial: u64,
    /// The [`source_keys`](CachedCredential::source_keys) of the spec that all of it was made for.
    pub source_keys: Option<Arc<[u64]>>,
    /// If only some of it was made for the present spec, that part.
    pub up_to_date: Option<Box<Bundle>>,
    /// A source's entries were taken away, which even the copies of a suspended resource must follow.
    pub withdraws: bool,
    /// See [`Merged::has_every_source`].
    pub has_every_source: bool,
    /// See [`Merged::is_complete`].
    pub is_complete: bool,
    pub reservations: Reservations,
    pub logins: Logins,
    /// The logins as a Docker config, and its digest.
    pub config: Token,
    pub digest: u64,
    /// The [`template`](CachedCredential::template) that `data` was rendered from.
    pub template: u64,
    pub data: Rendered,
    pub data_digest: DataDigest,
    is_for_pods: bool,
}

impl Bundle {
    /// Fails if the resource's template is bad, or does not suit these log-ins.
    pub fn new(merged: Merged, credential: &CachedCredential) -> Result<Self, Failure> {
        let Merged {
            serial,
            logins,
            is_outdated,
            up_to_date,
            sources,
            reservations,
            has_every_source,
            is_complete,
            withdraws,
            ..
        } = merged;
        let template = Template::parse(&credential.resource.spec)?;
        let is_for_pods = credential.resource.spec.target.secret.is_for_pods();
        let of = |logins: Logins, with_outdated: bool| {
            let data = template.render(|name| {
                let source = sources.iter().find(|source| source.name.as_deref() == name)?;
                (with_outdated || !source.is_outdated).then_some(&*source.logins)
            })?;
            let values = data.values.iter().map(|(key, value)| (key, Some(value.expose().as_bytes())));
            let config = docker_config::render(&logins);
            let mut reservations = reservations.clone();
            let left_out = sources.iter().filter(|source| source.is_outdated && !with_outdated);
            reservations.kept.extend(left_out.flat_map(|source| source.logins.keys()).cloned());
            reservations.kept.retain(|key| is_for_pods && !logins.contains_key(key));
            Ok::<_, Failure>(Self {
                serial,
                source_keys: (!with_outdated).then(|| credential.source_keys.clone()),
                up_to_date: None,
                withdraws,
                has_every_source,
                is_complete,
                reservations,
                logins,
                digest: digest(config.expose().as_bytes()),
                config,
                template: credential.template,
                data_digest: DataDigest::of(values),
                data,
                is_for_pods,
            })
        };
        let up_to_date = up_to_date.map(|logins| of(logins, false).map(Box::new)).transpose()?;
        Ok(Self { up_to_date, ..of(logins, is_outdated)? })
    }

    /// Changes with what may be done to someone else's content, while the log-ins stay the same.
    pub fn trust_digest(&self) -> u64 {
        digest((&self.reservations, self.is_complete))
    }

    pub fn passwords(&self) -> impl Iterator<Item = &Token> {
        self.logins.values().map(|login| &login.password).chain(&self.data.passwords)
    }

    /// The values that [`CachedSecret::credential`](crate::rules::secret::CachedSecret) can have for a copy of
    /// this: as a pull Secret that is regcred's alone, as a shared one, and as a Secret of another type.
    pub(super) fn digests(&self) -> [u64; 3] {
        let entries = docker_config::entries(&self.logins).into_iter();
        let entries: BTreeMap<String, String> =
            entries.map(|(key, entry)| (key, fingerprint(entry.to_string().as_bytes()))).collect();
        // Anyone could forge data that has no password in it.
        let data = if self.is_for_pods || self.data.passwords.is_empty() {
            self.digest
        } else {
            digest(self.data_digest)
        };
        [self.digest, digest(entries), data]
    }
}
