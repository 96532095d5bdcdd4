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

/// The credentials of a resource's sources. They are recorded, and so may be delivered.
pub struct Bundle {
    /// Tells it from the resource's other bundles.
    pub serial: u64,
    /// The [`source_keys`](CachedCredential::source_keys) of the spec that all of it was made for.
    pub source_keys: Option<Arc<[u64]>>,
    /// If only some of it was made for the present spec, that part.
    pub up_to_date: Option<Box<Bundle>>,
    /// Some credential in it has not expired.
    pub is_live: bool,
    /// A source's entries were taken away, which even the copies of a suspended resource must follow.
    pub withdraws: bool,
    /// Every source has a live credential for the present spec, and none is left out.
    pub has_every_source: bool,
    /// Besides that, each one's registry accepts it.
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
            reservations.kept.retain(|key| is_for_pods && !logins.contains_key(key));
            Ok::<_, Failure>(Self {
                serial,
                source_keys: (!included.iter().any(MergeInput::is_outdated))
                    .then(|| credential.source_keys.clone()),
                up_to_date: None,
                is_live: is_live(parts, now),
                withdraws: parts.iter().filter_map(|part| part.credential).any(Credential::is_empty),
                has_every_source,
                is_complete: has_every_source && is_accepted(parts),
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
