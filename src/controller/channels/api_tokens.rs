//! Which resources use each API token, and how each token stands.

use std::{
    collections::{BTreeSet, HashMap},
    future::ready,
};

use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::core::v1::ObjectReference;
use parking_lot::Mutex;

use crate::{
    api::{
        CaBundleRef, Failure, Reason, ResourceKey, TokenHealth, TokenRef,
        issuer::{RegistryIssuer, RegistryIssuerSpec},
        runner::RunnerCredential,
    },
    cluster::{Cache, ChangeSender, Changes, Queue},
    gitlab::{BaseUrl, Destination},
    rules::rights::Rights,
};

/// Users may trust different CA bundles, and one of them may be wrong.
const BUNDLES_TRIED: usize = 3;

/// In the order in which they are chosen to carry a token's Events and alerts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum UserKind {
    RegistryIssuer,
    RegistryCredential,
    RunnerCredential,
}

const USER_KINDS: usize = 3;

type UserKey = (UserKind, ResourceKey);

/// A resource, and the API tokens that its spec names.
#[derive(PartialEq)]
pub struct TokenUser {
    reference: ObjectReference,
    tokens: Vec<TokenUse>,
}

impl TokenUser {
    pub fn new(reference: ObjectReference, tokens: impl IntoIterator<Item = TokenUse>) -> Self {
        // The version is left out, so that users compare equal after a write to the resource.
        let reference = ObjectReference { resource_version: None, ..reference };
        Self { reference, tokens: tokens.into_iter().collect() }
    }
}

#[derive(Clone, PartialEq)]
pub struct TokenUse {
    token: TokenKey,
    ca_bundle: Option<CaBundleRef>,
}

/// Where a token is stored, and the GitLab that it is sent to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TokenKey {
    pub secret: ResourceKey,
    pub key: String,
    pub url: BaseUrl,
}

impl TokenUse {
    pub fn new(namespace: &str, token: &TokenRef, to: &Destination, ca_bundle: Option<&CaBundleRef>) -> Self {
        let (secret, url) = (ResourceKey::new(namespace, &token.name), to.base().clone());
        Self { token: TokenKey { secret, key: token.key.clone(), url }, ca_bundle: ca_bundle.cloned() }
    }

    pub fn is_readable(&self, rights: &Rights) -> bool {
        rights.covers_secret(&self.token.secret)
    }

    /// `None` if the spec is invalid, which the issuer reports itself.
    pub fn of_issuer(issuer: &RegistryIssuer, operator_namespace: &str) -> Option<Self> {
        let RegistryIssuerSpec { gitlab, ca_bundle_ref, .. } = &issuer.spec;
        let to = Destination::parse(&gitlab.url, None, None).ok()?;
        Some(Self::new(operator_namespace, &gitlab.api_token_secret_ref, &to, ca_bundle_ref.as_ref()))
    }

    pub fn of_runner(RunnerCredential { metadata, spec, .. }: &RunnerCredential) -> Option<Self> {
        let (namespace, to) = (metadata.namespace.as_deref()?, Destination::of_runner(&spec.gitlab).ok()?);
        Some(Self::new(namespace, &spec.gitlab.api_token_secret_ref, &to, spec.ca_bundle_ref.as_ref()))
    }
}

/// What the API token controller has found out about a token.
#[derive(Default, PartialEq)]
pub struct TokenReport {
    pub health: Option<TokenHealth>,
    /// Why GitLab gave no answer when it was last asked. That leaves the health as it was.
    pub outage: Option<Failure>,
    /// A digest of the token, by which the same one is noticed in another Secret.
    pub digest: Option<u64>,
}

/// What the API token controller needs to know of a token's users.
#[derive(Default)]
pub struct TokenUsers {
    /// The resource that carries the token's Events and alerts.
    pub first: ObjectReference,
    pub ca_bundles: Vec<Option<CaBundleRef>>,
    /// A user has called [`ApiTokens::request_check`] since this was last asked.
    pub wants_check: bool,
}

pub struct ApiTokens {
    index: Mutex<TokenIndex>,
    /// The API token controller's queue.
    pub queue: Queue<TokenKey>,
}

#[derive(Default)]
struct TokenIndex {
    users: HashMap<UserKey, TokenUser>,
    /// Those that have a user.
    tokens: HashMap<TokenKey, UsedToken>,
    /// Tells each kind's controller which of its resources have news.
    readers: HashMap<UserKind, ChangeSender>,
}

#[derive(Default)]
struct UsedToken {
    users: BTreeSet<UserKey>,
    report: TokenReport,
    wants_check: bool,
}

/// For the controllers of the resources.
impl ApiTokens {
    pub(super) fn new(queue: Queue<TokenKey>) -> Self {
        Self { index: Mutex::default(), queue }
    }

    /// Keeps the users of one kind in step with their filled cache, for as long as the stream is polled. It yields
    /// the resources for whose tokens [`Self::health`] may have changed.
    ///
    /// A resource's own reconcile would register too late: it may be waiting for a URL that its spec no longer
    /// names, and a token that is stored meanwhile must not go there.
    pub fn follow<'a, T: Send + Sync>(
        &'a self,
        kind: UserKind,
        cache: &'a Cache<T>,
        user: impl Fn(&T) -> Option<TokenUser> + Copy + Send + Sync + 'a,
    ) -> impl Stream<Item = ResourceKey> + Send + 'a {
        let (changes, (reader, news)) = (cache.changes(), Changes::channel());
        let register = move |key: ResourceKey| {
            self.register((kind, key.clone()), cache.get(&key).and_then(|it| user(&it)))
        };
        cache.keys().into_iter().for_each(register);
        self.index.lock().readers.insert(kind, reader);
        stream::select(news, changes.map(register).filter_map(|()| ready(None)))
    }

    /// How a token stands; `None` until that is known. `failure` is why the caller's last call with it failed. If
    /// GitLab rejected the token there, the answer says so before the next check has confirmed it.
    pub fn health(&self, used: &TokenUse, failure: Option<&Failure>) -> Option<TokenHealth> {
        let known = self.index.lock().tokens.get(&used.token).and_then(|token| token.report.health.clone());
        let rejection = failure.filter(|failure| failure.reason == Reason::ApiTokenRejected);
        let Some(failure) = rejection.filter(|_| !known.as_ref().is_some_and(TokenHealth::is_dead)) else {
            return known;
        };
        self.request_check(used);
        Some(TokenHealth::rejected(&used.token.secret, failure))
    }

    pub fn outage(&self, used: &TokenUse) -> Option<Failure> {
        self.index.lock().tokens.get(&used.token)?.report.outage.clone()
    }

    /// Has GitLab asked about the token within seconds, instead of within the hour.
    pub fn request_check(&self, used: &TokenUse) {
        if let Some(token) = self.index.lock().tokens.get_mut(&used.token) {
            token.wants_check = true;
            self.queue.push(used.token.clone());
        }
    }

    fn register(&self, key: UserKey, user: Option<TokenUser>) {
        let TokenIndex { users, tokens, readers } = &mut *self.index.lock();
        let user = user.filter(|user| !user.tokens.is_empty());
        if users.get(&key) == user.as_ref() {
            return;
        }
        let before = users.remove(&key).map(|user| user.tokens).unwrap_or_default();
        let after = user.as_ref().map_or(&[][..], |user| &user.tokens);
        for TokenUse { token, .. } in before.iter().chain(after) {
            let token_users = &mut tokens.entry(token.clone()).or_default().users;
            if after.iter().any(|used| used.token == *token) {
                token_users.insert(key.clone());
            } else {
                token_users.remove(&key);
            }
            if token_users.is_empty() {
                tokens.remove(token);
            }
            self.queue.push(token.clone());
        }
        readers.get(&key.0).inspect(|reader| _ = reader.send(&key.1));
        users.extend(user.map(|user| (key, user)));
    }
}

/// For the API token controller.
impl ApiTokens {
    /// Whether the controllers of all three kinds have registered their resources.
    pub fn knows_all_users(&self) -> bool {
        self.index.lock().readers.len() == USER_KINDS
    }

    pub fn is_used(&self, key: &TokenKey) -> bool {
        self.index.lock().tokens.contains_key(key)
    }

    pub fn users(&self, key: &TokenKey) -> Option<TokenUsers> {
        let TokenIndex { users, tokens, .. } = &mut *self.index.lock();
        let (token, mut ca_bundles) = (tokens.get_mut(key)?, Vec::new());
        let uses = token.users.iter().filter_map(|user| users.get(user)).flat_map(|user| &user.tokens);
        for used in uses.filter(|used| used.token == *key) {
            if ca_bundles.len() < BUNDLES_TRIED && !ca_bundles.contains(&used.ca_bundle) {
                ca_bundles.push(used.ca_bundle.clone());
            }
        }
        let first = users.get(token.users.first()?)?.reference.clone();
        Some(TokenUsers { first, ca_bundles, wants_check: std::mem::take(&mut token.wants_check) })
    }

    pub fn report(&self, key: &TokenKey, report: TokenReport) {
        let TokenIndex { tokens, readers, .. } = &mut *self.index.lock();
        let Some(token) = tokens.get_mut(key).filter(|token| token.report != report) else { return };
        // Only an issuer's status shows an outage. Other users learn of one from their own calls.
        let concerns_all = token.report.health != report.health;
        for (kind, user) in token.users.iter().filter(|it| concerns_all || it.0 == UserKind::RegistryIssuer) {
            readers.get(kind).inspect(|reader| _ = reader.send(user));
        }
        token.report = report;
    }

    /// Another use of the same Secret, or of a token with this digest in another Secret.
    pub fn other_use(&self, key: &TokenKey, digest: Option<u64>) -> Option<TokenKey> {
        let index = self.index.lock();
        let others = index.tokens.iter().filter(|(other, token)| {
            *other != key && (other.secret == key.secret || digest.is_some() && token.report.digest == digest)
        });
        // The choice must not depend on the map's order, or the status would change without cause.
        others
            .map(|(other, _)| other)
            .min_by_key(|it| (it.secret != key.secret, &it.secret, &it.key))
            .cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn used(secret: &str, url: &str) -> TokenUse {
        let to = Destination::parse(url, None, None).unwrap();
        TokenUse::new("shop", &TokenRef { name: secret.into(), key: "token".into() }, &to, None)
    }

    fn register(tokens: &ApiTokens, name: &str, uses: &[(&str, &str)]) {
        let reference = ObjectReference { name: Some(name.into()), ..Default::default() };
        let user = TokenUser::new(reference, uses.iter().map(|(secret, url)| used(secret, url)));
        tokens.register((UserKind::RunnerCredential, ResourceKey::new("shop", name)), Some(user));
    }

    #[test]
    fn a_token_is_one_however_many_use_it_and_leaves_nothing_behind() {
        let (tokens, token) = (ApiTokens::new(Queue::new().0), used("api", "a.test").token);
        register(&tokens, "b", &[("api", "https://a.test"), ("api", "a.test/")]);
        register(&tokens, "a", &[("api", "A.test")]);
        assert_eq!(tokens.index.lock().tokens.len(), 1);
        assert_eq!(tokens.other_use(&token, None), None);
        assert_eq!(tokens.users(&token).unwrap().first.name.unwrap(), "a");

        register(&tokens, "c", &[("api", "b.test")]);
        assert_eq!(tokens.other_use(&token, None), Some(used("api", "b.test").token));
        register(&tokens, "c", &[("copy", "a.test")]);
        let copy = used("copy", "a.test").token;
        assert_eq!(tokens.other_use(&token, None), None);
        tokens.report(&copy, TokenReport { digest: Some(7), ..TokenReport::default() });
        assert_eq!([7, 8].map(|digest| tokens.other_use(&token, Some(digest))), [Some(copy), None]);

        ["a", "b", "c"].into_iter().for_each(|name| register(&tokens, name, &[]));
        let index = tokens.index.lock();
        assert!(index.users.is_empty() && index.tokens.is_empty());
    }

    #[test]
    fn a_resource_that_was_refused_is_never_told_that_its_token_is_fresh() {
        let (tokens, used) = (ApiTokens::new(Queue::new().0), used("api", "a.test"));
        register(&tokens, "a", &[("api", "a.test")]);
        let report = |reason| {
            let health = Some(TokenHealth::new(reason, "", None));
            tokens.report(&used.token, TokenReport { health, ..TokenReport::default() });
        };
        let wants_check = || tokens.users(&used.token).unwrap().wants_check;
        let health = |reason| tokens.health(&used, Some(&Failure::new(reason, "no"))).unwrap();
        report(Reason::Succeeded);
        assert!(health(Reason::Unreachable).reason == Reason::Succeeded && !wants_check());
        let refused = health(Reason::ApiTokenRejected);
        assert!(refused.is_dead() && refused.message.contains("Secret shop/api") && wants_check());
        report(Reason::ApiTokenLost);
        assert_eq!(health(Reason::ApiTokenRejected).reason, Reason::ApiTokenLost);
    }
}
