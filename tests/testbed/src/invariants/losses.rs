//! The rule `KeepsWorking`: a log-in that works is taken from a selected namespace only for a stated cause.

use std::collections::HashMap;
use std::ops::Range;

use chrono::TimeDelta;
use serde_json::{Value, json};

use super::evidence::Evidence;
use super::history::OBSERVER_LAG;
use super::rules::CLOCK_ERROR;
use super::timeline::{Life, STALENESS, Secret, Time, Timeline, Version, around, during};
use super::wishes::{Origin, asks_to_revoke, is_ending, namespace_of, normalised, retains, rotate_request};
use super::{Invariant, Violation};
use crate::gitlab::DeployToken;
use crate::hosts::Attempt;
use crate::{Login, items, text};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    /// The token was deleted while the Secret held it.
    Revoked,
    /// The Secret was deleted, or given back.
    Released,
    /// The Secret has no entry for that registry any more.
    Dropped,
    /// A worse log-in took its place.
    Overwritten,
}

/// An entry of a Secret, as long as it has one log-in.
#[derive(Clone)]
struct Entry<'a> {
    key: &'a str,
    login: &'a Login,
    since: Time,
    /// The resource that put it there. None if someone else did.
    writer: Option<&'a str>,
}

struct Loss<'a> {
    entry: &'a Entry<'a>,
    way: Way,
    at: Time,
    owner: &'a str,
    /// The write that did it.
    write: Option<&'a Version<Secret>>,
}

pub(super) fn unexplained(timeline: &Timeline, evidence: &Evidence) -> Vec<Violation> {
    let tokens = evidence.tokens.iter().map(|token| (token.password.as_str(), token)).collect();
    let is_judged =
        |life: &Life<Secret>| life.0.iter().filter_map(|it| it.state.owner.as_deref()).any(evidence.covers);
    let lives = timeline.secrets.iter().filter(|(_, life)| is_judged(life));
    lives
        .flat_map(|(secret, life)| Judge { timeline, evidence, tokens: &tokens, secret }.follow(life))
        .collect()
}

/// Judges one Secret.
struct Judge<'a> {
    timeline: &'a Timeline,
    evidence: &'a Evidence<'a>,
    /// By password.
    tokens: &'a HashMap<&'a str, &'a DeployToken>,
    secret: &'a str,
}

impl Judge<'_> {
    fn follow(&self, Life(versions): &Life<Secret>) -> Vec<Violation> {
        let (mut entries, mut violations) = (Vec::<Entry>::new(), Vec::new());
        for (index, version) in versions.iter().enumerate() {
            let logins = version.state.logins.iter().filter(|_| !version.is_gone);
            let entry = |(key, login)| {
                let (key, login): (&String, &Login) = (key, login);
                let kept = entries.iter().find(|entry| entry.key == key && entry.login == login);
                let writer = version.state.owner.as_deref().filter(|_| version.state.written_at.is_some());
                kept.cloned().unwrap_or(Entry { key, login, since: version.seen, writer })
            };
            entries = logins.map(entry).collect();
            let next = versions.get(index + 1);
            for entry in &entries {
                let loss =
                    self.revocation(entry, version, next).or_else(|| self.removal(entry, version, next?));
                let loss = loss.filter(|it| !self.timeline.was_blind_around(it.at) && !self.has_cause(it));
                violations.extend(loss.map(|Loss { way, at, owner, .. }| Violation {
                    invariant: Invariant::KeepsWorking,
                    subject: owner.into(),
                    detail: format!(
                        "{} lost {:?} for {:?} at {at}: {way:?}",
                        self.secret, entry.login, entry.key
                    ),
                }));
            }
        }
        violations
    }

    fn revocation<'a>(
        &self,
        entry: &'a Entry,
        version: &Version<Secret>,
        next: Option<&Version<Secret>>,
    ) -> Option<Loss<'a>> {
        let token = self.tokens.get(entry.login.password.as_str())?;
        let at = token.deleted_at.filter(|at| token.revoked_at.is_none() && version.seen <= *at)?;
        // The next version may have been there before it was seen.
        let held_until = match next {
            None => self.evidence.now - OBSERVER_LAG,
            Some(next) if next.is_gone => next.seen - OBSERVER_LAG,
            Some(next) if next.state.has_login(&token.password) => next.seen,
            Some(next) => next.state.written_at.unwrap_or(next.seen - OBSERVER_LAG),
        };
        let had_life_left = token.expires_at.is_none_or(|expiry| at < expiry - CLOCK_ERROR);
        let owner = entry.writer.filter(|_| at < held_until && had_life_left)?;
        Some(Loss { entry, way: Way::Revoked, at, owner, write: None })
    }

    fn removal<'a>(
        &self,
        entry: &'a Entry,
        before: &'a Version<Secret>,
        after: &'a Version<Secret>,
    ) -> Option<Loss<'a>> {
        let logins = || after.state.logins.iter().filter(|_| !after.is_gone);
        let is_operators = match after.is_gone {
            true => self.evidence.operator_deleted(self.secret, after.seen),
            false => after.state.written_at.is_some(),
        };
        let owner =
            before.state.owner.as_deref().or(after.state.owner.as_deref()).filter(|_| is_operators)?;
        // What has only moments to live is as good as dead.
        let works = |repository| self.works(entry.key, entry.login, repository, after.seen + CLOCK_ERROR);
        if logins().any(|(_, login)| login == entry.login) || works(None) != Some(true) {
            return None;
        }

        let repositories = self.verified_repositories(owner, entry.key, after.seen);
        let pulled = repositories.iter().map(|it| Some(it.as_str())).filter(|it| works(*it) == Some(true));
        let trials: Vec<_> = pulled.chain([None]).collect();
        let name_of = |login: &Login| self.tokens.get(login.password.as_str()).map(|token| &token.name);
        // A project that is renamed takes its source's entry to another key.
        let rivals = logins().filter(|(key, login)| {
            normalised(entry.key).starts_with(&normalised(key))
                || name_of(login).is_some_and(|name| Some(name) == name_of(entry.login))
        });
        let rivals: Vec<_> = rivals.collect();
        let written_at = after.state.written_at.unwrap_or(after.seen);
        let is_no_worse = |(key, login): &(&String, &Login)| {
            trials.iter().all(|repository| self.works(key, login, *repository, written_at) != Some(false))
        };
        let way = match () {
            () if rivals.iter().any(is_no_worse) => return None,
            () if after.is_gone || after.state.owner.is_none() => Way::Released,
            () if rivals.is_empty() => Way::Dropped,
            () => Way::Overwritten,
        };
        Some(Loss { entry, way, at: after.seen, owner, write: Some(after) })
    }

    fn works(&self, key: &str, login: &Login, repository: Option<&str>, at: Time) -> Option<bool> {
        (self.evidence.works)(Attempt { host: namespace_of(&normalised(key)), login, repository, at })
    }

    /// Those of `verify.images` that the entry for `key` is to pull.
    fn verified_repositories(&self, owner: &str, key: &str, at: Time) -> Vec<String> {
        let versions = during(&self.timeline.credentials, owner, around(at));
        let lists: Vec<_> = versions.iter().map(|it| items(&it.state["spec"]["verify"]["images"])).collect();
        let images = lists.first().copied().unwrap_or_default().iter();
        let images = images.filter(|image| lists.iter().all(|list| list.contains(image))).map(text);
        let repository = |image: &str| {
            let (host, path) = image.split_once('/')?;
            let repository = path.split([':', '@']).next()?;
            let is_served =
                key.is_empty() || normalised(&format!("{host}/{repository}")).starts_with(&normalised(key));
            is_served.then(|| repository.to_owned())
        };
        images.filter_map(repository).collect()
    }

    fn has_cause(&self, loss: &Loss) -> bool {
        let Loss { entry, at, owner, write, .. } = *loss;
        let token = self.tokens.get(entry.login.password.as_str());
        let since = entry.since - STALENESS..at + OBSERVER_LAG;
        let versions = during(&self.timeline.credentials, owner, since.clone());
        let has_changed = |part: fn(&Value) -> Value| {
            versions.windows(2).any(|pair| part(&pair[0].state["spec"]) != part(&pair[1].state["spec"]))
        };
        let recent = during(&self.timeline.credentials, owner, around(at));
        let says =
            |pointer, value: bool| recent.iter().any(|it| it.state.pointer(pointer) == Some(&json!(value)));
        let has_other_form = || has_changed(|spec| spec["target"]["secret"].clone());
        let is_unwanted = || match entry.writer {
            Some(_) => {
                has_changed(|spec| json!([spec["source"], spec["sources"], spec["registries"]]))
                    || self.source_has_other_keys(versions, since.clone())
                    || token.is_none() && has_open_revocation(versions, None)
                    || entry.key.is_empty() && has_other_form()
            }
            None => write.is_some_and(|write| self.is_sound_copy(write)),
        };
        !self.is_selected(loss)
            || token.is_some_and(|token| self.was_ended(token, at))
            || match loss.way {
                Way::Revoked => false,
                Way::Released => {
                    says("/spec/target/onDemand/enabled", true)
                        || write.is_some_and(|write| write.state.is_immutable)
                        || has_other_form()
                        || is_unwanted()
                }
                Way::Dropped => is_unwanted(),
                Way::Overwritten => says("/spec/verify/enabled", false),
            }
    }

    /// Whether all that the operator can have known said that this Secret is wanted.
    fn is_selected(&self, Loss { at, owner, write, .. }: &Loss) -> bool {
        let (namespace, name) = self.secret.split_once('/').unwrap_or_default();
        let namespaces = during(&self.timeline.namespaces, &format!("/{namespace}"), around(*at));
        let Some(life) = self.timeline.credentials.get(*owner) else { return false };
        let resources = life.during(around(*at));
        // A deletion that retains is no cause once the resource is back.
        let is_deleted = resources.iter().any(|it| is_ending(it) && !retains(&it.state))
            || life.during(*at - TimeDelta::seconds(1)..*at + OBSERVER_LAG).iter().any(is_ending);
        let existed = write.is_none_or(|write| life.0[0].revision < write.revision);
        let is_wanted_in = |namespace: &Version<Value>| {
            !is_ending(namespace)
                && resources.iter().all(|it| self.timeline.targets(&it.state, &namespace.state, name))
        };
        existed
            && !is_deleted
            && !resources.is_empty()
            && !namespaces.is_empty()
            && namespaces.iter().all(is_wanted_in)
    }

    /// By `revoke:`, a withdrawal, or a spec that asks for other tokens.
    fn was_ended(&self, token: &DeployToken, at: Time) -> bool {
        let Some(origin) = Origin::of(token) else { return false };
        let versions = |from| during(&self.timeline.credentials, origin.resource, from..at + OBSERVER_LAG);
        let is_withdrawn = |issuer: &str| {
            let denials = self.timeline.denials(issuer, namespace_of(origin.resource), token);
            let first =
                denials.iter().rposition(|(moment, _)| *moment <= token.created_at).unwrap_or_default();
            token.has_moved
                || denials[first..].iter().any(|(moment, denies)| *denies && *moment < at + OBSERVER_LAG)
        };
        has_open_revocation(versions(token.created_at), origin.source)
            || match origin.definitions(versions(token.created_at - STALENESS)).as_slice() {
                [only] => only["gitlab"]["issuer"].as_str().is_some_and(is_withdrawn),
                _ => true,
            }
    }

    /// Whether a Secret that these versions copy from has gained or lost a registry.
    fn source_has_other_keys(&self, versions: &[Version<Value>], span: Range<Time>) -> bool {
        let Some(Version { state: resource, .. }) = versions.last() else { return false };
        let sources = items(&resource["spec"]["sources"]).iter().chain([&resource["spec"]["source"]]);
        sources.filter_map(|source| source["secret"]["name"].as_str()).any(|name| {
            let key = format!("{}/{name}", text(&resource["metadata"]["namespace"]));
            let contents = during(&self.timeline.secrets, &key, span.clone()).iter().map(|it| &it.state);
            // A source that turns bad or empty asks for nothing, but one in a form that is not read here may.
            let is_unread =
                |it: &Secret| it.logins.is_empty() && it.values.iter().any(|it| it.contains("\"auth\""));
            let usable: Vec<_> = contents.filter(|it| !it.logins.is_empty() || is_unread(it)).collect();
            usable
                .windows(2)
                .any(|pair| is_unread(pair[1]) || !pair[0].logins.keys().eq(pair[1].logins.keys()))
        })
    }

    /// Whether the Secret is regcred's alone, and no registry refuses what it holds. Others' entries go then.
    fn is_sound_copy(&self, Version { state, seen, is_gone, .. }: &Version<Secret>) -> bool {
        let is_refused = |(key, login): (&String, &Login)| {
            self.works(key, login, None, state.written_at.unwrap_or(*seen)) == Some(false)
        };
        !is_gone && !state.is_adopted && !state.logins.is_empty() && !state.logins.iter().any(is_refused)
    }
}

fn has_open_revocation(versions: &[Version<Value>], source: Option<&str>) -> bool {
    let mut resources = versions.iter().map(|version| &version.state);
    resources.any(|it| asks_to_revoke(it, source) && it["status"]["lastHandledRotate"] != rotate_request(it))
}
