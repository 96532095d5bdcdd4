//! The certificates that the replicas share, and when each takes its turn. Pure.
//!
//! A renewal has no gap because it takes three steps: a new certificate joins the bundle; once the API
//! server has trusted it for a while, it is served; once every replica must be serving it, the old one
//! leaves the bundle.

mod identity;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, time::Duration};

use chrono::{DateTime, TimeDelta, Utc};
pub use identity::ServingCertificate;
use k8s_openapi::ByteString;

use crate::util::data::Data;

const RENEW_BEFORE: TimeDelta = TimeDelta::days(120);
/// For every API server to load a new bundle.
const PROMOTE_AFTER: Duration = Duration::from_secs(10);
/// For a replica whose watch went silent to notice.
const RETIRE_AFTER: Duration = Duration::from_secs(60);
const LOOK_AGAIN: Duration = Duration::from_secs(3600);

const CURRENT: (&str, &str) = ("tls.crt", "tls.key");
const NEXT: (&str, &str) = ("next.crt", "next.key");
const PREVIOUS: &str = "previous.crt";

/// What the certificate Secret holds.
#[derive(Clone, Default)]
pub struct Certificates {
    pub current: Option<ServingCertificate>,
    next: Option<ServingCertificate>,
    previous: Option<String>,
}

pub enum CertificatePlan {
    Store { keyring: Certificates, change: &'static str },
    Wait(Duration),
}

pub struct RenewalContext<'a> {
    pub host: &'a str,
    pub now: DateTime<Utc>,
    /// What this replica serves.
    pub serving: Option<&'a ServingCertificate>,
    /// How long the Secret has been as it is, with its bundle registered.
    pub trusted_for: Option<Duration>,
}

impl Certificates {
    /// What cannot be read counts as absent.
    pub fn read(data: &Data) -> Self {
        let identity = |(certificate, key)| ServingCertificate::read(data.get(certificate)?, data.get(key)?);
        let previous = data.get(PREVIOUS).and_then(|pem| String::from_utf8(pem.to_vec()).ok());
        Self { current: identity(CURRENT), next: identity(NEXT), previous }
    }

    pub fn data(&self) -> BTreeMap<String, ByteString> {
        let identities = [(CURRENT, &self.current), (NEXT, &self.next)].into_iter();
        let identities = identities.filter_map(|((certificate, key), identity)| {
            let identity = identity.as_ref()?;
            Some([(certificate, &*identity.certificate), (key, identity.key.expose())])
        });
        let entries = identities.flatten().chain(self.previous.as_deref().map(|pem| (PREVIOUS, pem)));
        entries.map(|(name, pem)| (name.to_owned(), ByteString(pem.into()))).collect()
    }

    /// The certificates that the API server must trust.
    pub fn bundle(&self) -> String {
        let identities = self.current.iter().chain(&self.next).map(|identity| &*identity.certificate);
        identities.chain(self.previous.as_deref()).collect()
    }

    pub fn plan(&self, situation: &RenewalContext) -> Result<CertificatePlan, rcgen::Error> {
        let &RenewalContext { host, now, serving, trusted_for } = situation;
        let usable = |identity: &&ServingCertificate| identity.is_valid(host, now);
        let fresh = || ServingCertificate::generate(host, now);
        let store = |change, current: &ServingCertificate, next, previous| {
            Ok(CertificatePlan::Store {
                keyring: Self { current: Some(current.clone()), next, previous },
                change,
            })
        };
        let left_of = |pause: Duration| trusted_for.map_or(LOOK_AGAIN, |so_far| pause.saturating_sub(so_far));

        let Some(current) = self.current.as_ref().filter(usable) else {
            return match serving.filter(usable) {
                // The Secret may have been deleted to be rid of a leaked key, so that key only bridges the change.
                Some(serving) => store("restored, and a successor announced", serving, Some(fresh()?), None),
                None => store("made", &fresh()?, None, None),
            };
        };
        let wait = if let Some(next) = self.next.as_ref().filter(usable) {
            if left_of(PROMOTE_AFTER).is_zero() {
                return store("renewed", next, None, Some(current.certificate.clone()));
            }
            left_of(PROMOTE_AFTER)
        } else if self.previous.is_some() {
            if left_of(RETIRE_AFTER).is_zero() {
                return store("now the only one trusted", current, None, None);
            }
            left_of(RETIRE_AFTER)
        } else if !current.is_valid(host, now + RENEW_BEFORE) {
            return store("given a successor", current, Some(fresh()?), None);
        } else {
            LOOK_AGAIN
        };
        Ok(CertificatePlan::Wait(wait))
    }
}
