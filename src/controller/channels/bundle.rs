//! What goes into a resource's copies. Pure.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    api::Failure,
    registry::{Logins, docker_config},
    rotation::{
        merge::{MergeInput, Omission, Reservations, combine, is_accepted, is_live},
        state::{Credential, Time},
    },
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

/// The current credentials of all of a resource's sources, merged and rendered. Each is in its state Secret already.
pub struct Bundle {
    /// Identifies it among the resource's bundles. It is a digest, and has no order.
    pub serial: u64,
    /// The [`source_keys`](CachedCredential::source_keys) of the present spec. `None` if some credential in it was
    /// made for an earlier spec.
    pub source_keys: Option<Arc<[u64]>>,
    /// If `source_keys` is `None` and there are several sources: the same bundle without the outdated credentials.
    pub up_to_date: Option<Box<Bundle>>,
    /// Some credential in it has not expired.
    pub is_live: bool,
    /// A source's entries were taken away, which even the copies of a suspended resource must follow.
    pub withdraws: bool,
    /// Every source has a live credential for the present spec, and none is left out.
    pub has_every_source: bool,
    /// It has every source, and the registries have accepted each credential.
    pub is_verified: bool,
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
    /// Merges `parts` and renders them. Fails if the resource's template is bad, or does not suit these log-ins.
    pub fn new(
        serial: u64,
        parts: &[MergeInput],
        credential: &CachedCredential,
        now: Time,
    ) -> Result<Self, Failure> {
        let template = Template::parse(&credential.resource.spec)?;
        let is_for_pods = credential.resource.spec.target.secret.is_for_pods();
        let has_logins = |it: &Credential| !it.is_empty();
        let has_every_source = parts
            .iter()
            .filter(|part| part.source_key.is_some())
            .all(|part| part.live_credential(now).is_some_and(has_logins) && !part.is_outdated())
            && combine(parts, now).1.iter().all(|(_, omission)| *omission != Omission::TooLarge);
        let render = |included: &[MergeInput], left_out: &[MergeInput]| {
            let data = template.render(|name| {
                Some(&*included.iter().find(|part| part.name.as_deref() == name)?.credential?.logins)
            })?;
            let values = data.values.iter().map(|(key, value)| (key, Some(value.expose().as_bytes())));
            let (logins, mut reservations) = (combine(included, now).0, Reservations::of(parts));
            let config = docker_config::render(&logins);
            let left_out = left_out.iter().filter_map(|part| part.credential);
            reservations.kept.extend(left_out.flat_map(|credential| credential.logins.keys()).cloned());
            // Only a Docker config has entries by registry that a write could keep.
            reservations.kept.retain(|key| is_for_pods && !logins.contains_key(key));
            Ok::<_, Failure>(Self {
                serial,
                source_keys: (!included.iter().any(MergeInput::is_outdated))
                    .then(|| credential.source_keys.clone()),
                up_to_date: None,
                is_live: is_live(parts, now),
                withdraws: parts.iter().filter_map(|part| part.credential).any(Credential::is_empty),
                has_every_source,
                is_verified: has_every_source && is_accepted(parts),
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
        let (outdated, others): (Vec<_>, Vec<_>) = parts.iter().cloned().partition(MergeInput::is_outdated);
        let up_to_date = (!outdated.is_empty() && parts.len() > 1).then(|| render(&others, &outdated));
        Ok(Self { up_to_date: up_to_date.transpose()?.map(Box::new), ..render(parts, &[])? })
    }

    /// A digest of the registries' verdicts, which decide whether the log-ins may displace someone else's.
    pub fn trust_digest(&self) -> u64 {
        digest((&self.reservations, self.is_verified))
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
        // Data without a password proves nothing about who wrote it, so the config's digest is repeated in its place.
        let data = if self.is_for_pods || self.data.passwords.is_empty() {
            self.digest
        } else {
            digest(self.data_digest)
        };
        [self.digest, digest(entries), data]
    }
}
