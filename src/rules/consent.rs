//! Which tenants a namespace accepts Secrets from, and which Secrets.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;

use crate::{
    api::{
        names,
        target::{AdoptionPolicy, SecretTarget},
    },
    util::glob::Name,
};

/// Answers are remembered only for lists longer than this. A list can be 256 KiB of globs, and each sync and each pod
/// asks several times for every resource.
const SHORT: usize = 256;
/// Bounds the remembered answers: a forged Secret can name any tenant as its owner.
const MOST_ANSWERS: usize = 4096;

/// What a namespace accepts from one tenant. Each includes the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Accepts {
    Nothing,
    /// Those that hold only log-ins, and whose adoption can be undone.
    PullSecrets,
    AnySecret,
}

impl Accepts {
    pub fn needed_for(target: &SecretTarget) -> Self {
        if beyond_pull_secret(target).is_some() { Self::AnySecret } else { Self::PullSecrets }
    }

    /// The annotation in which a namespace lists a tenant to accept this much.
    pub fn annotation(self) -> &'static str {
        if self == Self::AnySecret { names::ACCEPT_ANY_FROM } else { names::ACCEPT_FROM }
    }
}

/// The first field of `spec.target.secret` that takes [`Accepts::AnySecret`]. Other controllers act on a Secret's
/// type, keys, labels and annotations: Argo CD, for one, takes a label as leave to add a cluster or a repository.
pub fn beyond_pull_secret(target: &SecretTarget) -> Option<&'static str> {
    // Spelled out, so that a new field has to be judged here.
    let SecretTarget { name: _, adopt: _, type_: _, data, labels, annotations, adoption_policy } = target;
    let fields = [
        ("type", !target.is_for_pods()),
        ("data", !data.is_empty()),
        ("labels", !labels.is_empty()),
        ("annotations", !annotations.is_empty()),
        ("adoptionPolicy", *adoption_policy == AdoptionPolicy::Replace),
    ];
    fields.into_iter().find_map(|(field, is_set)| is_set.then_some(field))
}

/// The values of [`names::ACCEPT_FROM`] and [`names::ACCEPT_ANY_FROM`].
#[derive(Debug)]
pub struct Consent {
    pull_secrets: Box<str>,
    any_secret: Box<str>,
    answers: Mutex<HashMap<Box<str>, Accepts>>,
}

impl Consent {
    /// `None` for a namespace that has neither annotation.
    pub fn of(annotations: &BTreeMap<String, String>) -> Option<Self> {
        let lists = [names::ACCEPT_FROM, names::ACCEPT_ANY_FROM].map(|key| annotations.get(key));
        lists.iter().any(Option::is_some).then(|| {
            let [pull_secrets, any_secret] = lists.map(|list| list.map_or("", String::as_str).into());
            Self { pull_secrets, any_secret, answers: Mutex::default() }
        })
    }

    pub fn accepts(&self, tenant: &str) -> Accepts {
        if self.pull_secrets.len() + self.any_secret.len() <= SHORT {
            return self.read(tenant);
        }
        let mut answers = self.answers.lock();
        if answers.len() >= MOST_ANSWERS {
            answers.clear();
        }
        *answers.entry(tenant.into()).or_insert_with(|| self.read(tenant))
    }

    fn read(&self, tenant: &str) -> Accepts {
        let tenant = Name::new(tenant);
        let is_in =
            |list: &str| list.split(|c: char| c == ',' || c.is_whitespace()).any(|glob| tenant.matches(glob));
        if is_in(&self.any_secret) {
            Accepts::AnySecret
        } else if is_in(&self.pull_secrets) {
            Accepts::PullSecrets
        } else {
            Accepts::Nothing
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{Accepts::*, *};

    fn listing(accepts: Accepts, list: String) -> Consent {
        Consent::of(&[(accepts.annotation().to_owned(), list)].into()).unwrap()
    }

    #[test]
    fn a_long_list_is_read_once_for_each_tenant() {
        let consent = listing(PullSecrets, format!("{}team-*", "*a*b,".repeat(50_000)));
        let answers = || [consent.accepts("team-a"), consent.accepts("bank")];
        assert!((0..100_000).all(|_| answers() == [PullSecrets, Nothing]));
    }

    #[test]
    fn invented_tenants_take_bounded_memory() {
        let consent = listing(AnySecret, format!("{} team-*", "a".repeat(SHORT)));
        assert!((0..3 * MOST_ANSWERS).all(|number| consent.accepts(&format!("team-{number}")) == AnySecret));
        assert!(consent.answers.lock().len() <= MOST_ANSWERS);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_list_accepts_the_names_in_it_however_it_is_spaced(
            list in prop::collection::vec(("[ab]{1,3}", "[, \t\n]{1,90}"), 0..8),
            tenant in "[ab]{1,3}",
            accepts in prop::sample::select(vec![PullSecrets, AnySecret]),
        ) {
            let consent = listing(accepts, list.iter().map(|(name, gap)| format!("{name}{gap}")).collect());
            let is_listed = list.iter().any(|(name, _)| *name == tenant);
            prop_assert_eq!(consent.accepts(&tenant), if is_listed { accepts } else { Nothing });
        }
    }
}
