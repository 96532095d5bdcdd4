//! One image of one pod, with the Secrets that the kubelet would read for it.

use std::cell::RefCell;

use super::{
    AnswerPending, Answers, Cure, CureStep, Defect, ObservedCluster, ObservedNamespace, ObservedSecret,
    PodContainer, SecretWrite, Subject, Symptom, secret::KubeletEntry,
};
use crate::{
    api::Reason,
    registry::{Image, Login, Verdict, keyring},
    util::text::free_label,
};

/// How many other Secrets are tried in search of a cure. Few, since each may cost a failed log-in.
const MAX_CANDIDATES: usize = 2;

/// Ends the advice of a cure whose command stores a log-in.
pub const NEEDS_LOGIN: &str = " Set REGISTRY_USER and REGISTRY_PASSWORD first.";

pub(super) struct PullCase<'a> {
    pub facts: &'a ObservedCluster,
    pub namespace: &'a ObservedNamespace,
    pub subject: &'a Subject,
    pub container: &'a PodContainer,
    pub image: Image,
    pub answers: RefCell<&'a mut Answers>,
}

/// A Secret with its name, or for a namesake with its namespace.
type NamedSecret<'a> = (&'a str, &'a ObservedSecret);

/// An entry that the kubelet would use.
#[derive(Clone, Copy)]
pub(super) struct MatchedEntry<'a> {
    pub name: &'a str,
    pub secret: &'a ObservedSecret,
    pub entry: &'a KubeletEntry,
}

impl<'a> PullCase<'a> {
    pub fn symptom(&self) -> Option<Symptom> {
        self.container.failure.as_ref().map(|failure| failure.symptom)
    }

    /// What the image's registry says to this log-in, or to none.
    pub fn ask(&self, login: Option<&Login>) -> Result<Verdict, AnswerPending> {
        self.answers.borrow_mut().get(&self.image, login)
    }

    /// The pod's pull Secrets that exist.
    pub fn named(&self) -> impl Iterator<Item = NamedSecret<'a>> {
        self.existing(self.subject.pull_secrets.iter())
    }

    pub fn existing(&self, names: impl Iterator<Item = &'a String>) -> impl Iterator<Item = NamedSecret<'a>> {
        names.filter_map(|name| Some((name.as_str(), self.namespace.secret(name)?)))
    }

    pub fn absent(&self) -> impl Iterator<Item = &'a String> {
        self.subject.pull_secrets.iter().filter(|name| self.namespace.lacks(name))
    }

    pub fn hidden(&self) -> impl Iterator<Item = &'a String> {
        self.subject.pull_secrets.iter().filter(|name| self.namespace.hides(name))
    }

    /// The entries of `secrets` that match the image, in the order in which the kubelet would try them.
    pub fn matches<'s>(&self, secrets: impl Iterator<Item = NamedSecret<'s>>) -> Vec<MatchedEntry<'s>> {
        let entries = secrets.flat_map(|(name, secret)| {
            let entries = secret.usable_entries().iter();
            entries.map(move |entry| (entry.key.as_str(), MatchedEntry { name, secret, entry }))
        });
        keyring::lookup(entries, &self.image)
    }

    /// One of `secrets` that has a log-in for the image which the registry does not reject, and
    /// whether the registry confirmed it.
    pub fn working(
        &self,
        secrets: impl Iterator<Item = NamedSecret<'a>>,
    ) -> Result<Option<(MatchedEntry<'a>, bool)>, AnswerPending> {
        let mut tried: Vec<&Login> = Vec::new();
        for found in self.matches(secrets) {
            let Some(login) = found.entry.login.as_ref().filter(|login| !tried.contains(login)) else {
                continue;
            };
            match self.ask(Some(login))? {
                Verdict::Accepted => return Ok(Some((found, true))),
                Verdict::Unknown(_) | Verdict::Deferred(_) => return Ok(Some((found, false))),
                Verdict::Rejected(_) if tried.len() + 1 == MAX_CANDIDATES => break,
                Verdict::Rejected(_) => tried.push(login),
            }
        }
        Ok(None)
    }

    /// Whether the registry refuses the first log-in that the kubelet would try.
    pub fn is_refused_from_here(&self) -> Result<bool, AnswerPending> {
        let Some(login) = self.matches(self.named()).into_iter().find_map(|it| it.entry.login.as_ref())
        else {
            return Ok(false);
        };
        Ok(matches!(self.ask(Some(login))?, Verdict::Rejected(why) if why.reason == Reason::LoginRefused))
    }

    /// Has the pod name `secret` besides those that it names now.
    pub fn also_name(&self, secret: &str) -> CureStep {
        let names = self.subject.pull_secrets.iter().cloned().chain([secret.to_owned()]).collect();
        CureStep::NameSecrets { names, replace: false }
    }

    /// The cure of storing a log-in in a new Secret, which disturbs no existing one.
    pub fn new_secret(&self, advice: &str) -> Cure {
        let is_free = |name: &str| self.namespace.secret(name).is_none();
        let secret = free_label(&format!("pull-{}", self.image.host()), usize::MAX, is_free);
        let name_it = self.also_name(&secret);
        let mut cure = self.store_login(advice, &secret, SecretWrite::Create);
        cure.steps.push(name_it);
        cure
    }

    pub fn store_login(&self, advice: &str, secret: &str, write: SecretWrite) -> Cure {
        let step =
            CureStep::StoreLogin { secret: secret.to_owned(), server: self.image.host().to_owned(), write };
        Cure::new(format!("{advice}{NEEDS_LOGIN}"), [step])
    }

    /// Puts a working log-in where the pod will find it: in `secret`, unless that would lose other data.
    pub fn renew(&self, advice: &str, name: &str, secret: &ObservedSecret) -> Cure {
        let only_for_this_image = match &secret.entries {
            Ok(entries) => entries.len() == 1 && self.matches([("", secret)].into_iter()).len() == 1,
            Err(defect) => !matches!(defect, Defect::WrongType { .. }),
        };
        match &secret.owner {
            Some(owner) => Cure::new(
                format!(
                    "regcred keeps this Secret, through RegistryCredential {}. See what is wrong there.",
                    owner.resource
                ),
                [CureStep::ShowStatus(owner.resource.clone())],
            ),
            None if !only_for_this_image => self.new_secret(advice),
            None if secret.patchable => self.store_login(advice, name, SecretWrite::Patch),
            // A kubelet never reads an immutable Secret again, even one that is deleted and made anew.
            None => {
                let mut cure = self.new_secret(advice);
                if let Some(CureStep::NameSecrets { names, replace }) = cure.steps.last_mut() {
                    names.retain(|named| named != name);
                    *replace = true;
                }
                cure
            }
        }
    }

    /// The node's error, without any password.
    pub fn node_says(&self) -> Option<String> {
        let text = self.subject.quote_node(&self.container.failure.as_ref()?.text);
        let logins =
            self.named().flat_map(|(_, secret)| secret.usable_entries()).filter_map(|it| it.login.as_ref());
        let passwords =
            logins.map(|login| login.password.expose().trim()).filter(|password| password.len() > 3);
        Some(passwords.fold(text, |text, password| text.replace(password, "[redacted]")))
    }
}

pub(super) fn hidden_secrets(namespace: &str) -> String {
    format!(
        "The Secrets in namespace {namespace} could not be read, so only pods' status and Events were used."
    )
}

/// Removes a `user:password@` before a registry's host, which people do put in keys and in images' names.
pub fn without_password(name: &str) -> &str {
    let last_separator = name.rfind(['.', '/']).unwrap_or(0);
    let is_digest = |at: &usize| *at >= last_separator && name[at + 1..].starts_with("sha");
    name.rmatch_indices('@').map(|(at, _)| at).find(|at| !is_digest(at)).map_or(name, |at| &name[at + 1..])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_password_is_dropped_and_a_digest_kept(
            login in "([a-z]{1,5}:[a-z@/.]{1,9}@)?",
            image in "(sha)?[a-z]{1,5}[.]test/app(@sha256:[0-9a-f]{8})?",
        ) {
            let typed = format!("{login}{image}");
            prop_assert_eq!(without_password(&typed), image);
        }
    }
}
