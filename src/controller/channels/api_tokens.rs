//! Which resources use each API token, and how each token stands.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use futures::{Stream, StreamExt, channel::mpsc, stream};
use k8s_openapi::api::core::v1::ObjectReference;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{
    api::{
        CaBundleRef, Failure, Reason, ResourceKey, TokenHealth, TokenRef,
        issuer::{RegistryIssuer, RegistryIssuerSpec},
    },
    cluster::{Cache, ChangeSender, Changes, Trigger},
    gitlab::{BaseUrl, Destination},
    util::{hash::digest, token::Token},
};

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
        // With its version, every write to the resource would be a change of user.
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

    /// `None` if the spec is invalid, which the issuer reports itself.
    pub fn of_issuer(issuer: &RegistryIssuer, operator_namespace: &str) -> Option<Self> {
        let RegistryIssuerSpec { gitlab, ca_bundle_ref, .. } = &issuer.spec;
        let to = Destination::parse(&gitlab.url, None, None).ok()?;
        Some(Self::new(operator_namespace, &gitlab.api_token_secret_ref, &to, ca_bundle_ref.as_ref()))
    }
}

/// A token that is in use. Once its last user has gone it stays unused: a later user gets another.
pub struct UsedToken {
    pub key: TokenKey,
    /// Notified when anything here changes but what is reported of it.
    pub trigger: Trigger,
    state: Mutex<TokenState>,
}

#[derive(Default)]
struct TokenState {
    users: BTreeMap<UserKey, Arc<TokenUser>>,
    health: Option<TokenHealth>,
    /// Why GitLab gave no answer when it was last asked.
    outage: Option<Failure>,
    /// A digest of the value in the Secret.
    value: Option<u64>,
    /// A user's call with it has failed.
    is_doubted: bool,
}

impl UsedToken {
    /// `None` once it is unused.
    pub fn first_user(&self) -> Option<ObjectReference> {
        self.state.lock().users.values().next().map(|user| user.reference.clone())
    }

    /// The different bundles that its users trust.
    pub fn ca_bundles(&self, at_most: usize) -> Vec<Option<CaBundleRef>> {
        let (state, mut bundles) = (self.state.lock(), Vec::new());
        for used in state.users.values().flat_map(|user| &user.tokens).filter(|used| used.token == self.key) {
            if bundles.len() < at_most && !bundles.contains(&used.ca_bundle) {
                bundles.push(used.ca_bundle.clone());
            }
        }
        bundles
    }

    /// Whether a user's call with it has failed since this was last asked.
    pub fn take_doubt(&self) -> bool {
        std::mem::take(&mut self.state.lock().is_doubted)
    }
}

type Tokens = HashMap<TokenKey, Arc<UsedToken>>;

pub struct ApiTokens {
    index: Mutex<Index>,
    /// The kinds of which every resource has been registered.
    listed: watch::Sender<BTreeSet<UserKind>>,
    new_tokens: mpsc::UnboundedSender<Arc<UsedToken>>,
}

#[derive(Default)]
struct Index {
    users: HashMap<UserKey, Arc<TokenUser>>,
    by_secret: HashMap<ResourceKey, Tokens>,
    by_value: HashMap<u64, Tokens>,
    readers: HashMap<UserKind, ChangeSender>,
}

/// For the controllers of the resources.
impl ApiTokens {
    pub(super) fn new() -> (Self, mpsc::UnboundedReceiver<Arc<UsedToken>>) {
        let (new_tokens, receiver) = mpsc::unbounded();
        (Self { index: Mutex::default(), listed: Default::default(), new_tokens }, receiver)
    }

    /// Keeps the users of one kind in step with their cache, for as long as the stream is polled. It yields
    /// the resources for whose tokens [`Self::health`] may have changed.
    ///
    /// A resource's own task would register too late: it may be waiting for a URL that its spec no longer
    /// names, and a token that is stored meanwhile must not go there.
    pub fn follow<'a, T: Send + Sync>(
        &'a self,
        kind: UserKind,
        cache: &'a Cache<T>,
        user: impl Fn(&T) -> Option<TokenUser> + Copy + Send + Sync + 'a,
    ) -> impl Stream<Item = ResourceKey> + Send + 'a {
        let (changes, (reader, news)) = (cache.changes(), Changes::channel());
        self.index.lock().readers.insert(kind, reader);
        let register = move |key: ResourceKey| {
            self.register((kind, key.clone()), cache.get(&key).and_then(|it| user(&it)))
        };
        let registering = async move {
            cache.filled().await;
            cache.collect(|key, _| Some(key.clone())).into_iter().for_each(register);
            self.listed.send_modify(|kinds| _ = kinds.insert(kind));
            changes.map(register).collect::<()>().await;
        };
        stream::select(news, stream::once(registering).flat_map(|()| stream::empty()))
    }

    /// How a token stands; `None` until that is known. `issued` is why the caller's last call with it failed,
    /// which the answer agrees with.
    pub fn health(&self, used: &TokenUse, issued: Option<&Failure>) -> Option<TokenHealth> {
        let known = self.index.lock().token(&used.token).and_then(|token| token.state.lock().health.clone());
        let rejection = issued.filter(|failure| failure.reason == Reason::ApiTokenRejected);
        let Some(failure) = rejection.filter(|_| !known.as_ref().is_some_and(TokenHealth::is_dead)) else {
            return known;
        };
        self.doubt(used);
        Some(TokenHealth::rejected(&used.token.secret, failure))
    }

    /// Why GitLab gave no answer when it was last asked about the token. That leaves its health as it was.
    pub fn outage(&self, used: &TokenUse) -> Option<Failure> {
        self.index.lock().token(&used.token)?.state.lock().outage.clone()
    }

    /// Has GitLab asked about the token within seconds, instead of within the hour.
    pub fn doubt(&self, used: &TokenUse) {
        if let Some(token) = self.index.lock().token(&used.token) {
            token.state.lock().is_doubted = true;
            token.trigger.notify();
        }
    }

    fn register(&self, key: UserKey, user: Option<TokenUser>) {
        let mut index = self.index.lock();
        let user = user.filter(|user| !user.tokens.is_empty()).map(Arc::new);
        if index.users.get(&key) == user.as_ref() {
            return;
        }
        let before = match &user {
            Some(user) => index.users.insert(key.clone(), user.clone()),
            None => index.users.remove(&key),
        };
        let named = |user: &Option<Arc<TokenUser>>| -> Vec<TokenKey> {
            user.iter().flat_map(|user| &user.tokens).map(|used| used.token.clone()).collect()
        };
        let now_named = named(&user);
        for (token, user) in now_named.iter().zip(user.iter().cycle()) {
            let token = index.token(token).cloned().unwrap_or_else(|| self.add(&mut index, token));
            token.state.lock().users.insert(key.clone(), user.clone());
            token.trigger.notify();
        }
        for token in named(&before).iter().filter(|token| !now_named.contains(token)) {
            index.remove_user(token, &key);
        }
        index.notify(&key);
    }

    fn add(&self, index: &mut Index, key: &TokenKey) -> Arc<UsedToken> {
        let token =
            Arc::new(UsedToken { key: key.clone(), trigger: Trigger::default(), state: Mutex::default() });
        join(&mut index.by_secret, key.secret.clone(), &token);
        // Sending fails only while the term is ending.
        let _ = self.new_tokens.unbounded_send(token.clone());
        token
    }
}

/// For the API token controller.
impl ApiTokens {
    /// Waits until no user is unknown.
    pub async fn all_listed(&self) {
        let _ = self.listed.subscribe().wait_for(|kinds| kinds.len() == USER_KINDS).await;
    }

    pub fn report(&self, token: &UsedToken, health: TokenHealth) {
        let (index, mut state) = (self.index.lock(), token.state.lock());
        state.health = Some(health);
        state.users.keys().for_each(|user| index.notify(user));
    }

    pub fn report_outage(&self, token: &UsedToken, outage: Option<&Failure>) {
        let (index, mut state) = (self.index.lock(), token.state.lock());
        if state.outage.as_ref() != outage {
            state.outage = outage.cloned();
            // Other users learn of it from their own calls.
            let issuers = state.users.keys().take_while(|(kind, _)| *kind == UserKind::RegistryIssuer);
            issuers.for_each(|user| index.notify(user));
        }
    }

    /// Notes what the Secret holds, so that the same token is noticed in another.
    pub fn set_value(&self, token: &Arc<UsedToken>, value: Option<&Token>) {
        let value = value.filter(|_| token.first_user().is_some()).map(|value| digest(value.expose()));
        self.index.lock().set_value(token, value);
    }

    /// Another use of the same Secret, or else of the same value in another Secret.
    pub fn other_use(&self, token: &UsedToken) -> Option<TokenKey> {
        let index = self.index.lock();
        let same_value = token.state.lock().value.and_then(|value| index.by_value.get(&value));
        let groups = index.by_secret.get(&token.key.secret).into_iter().chain(same_value);
        groups.flat_map(HashMap::keys).find(|other| **other != token.key).cloned()
    }
}

impl Index {
    fn token(&self, key: &TokenKey) -> Option<&Arc<UsedToken>> {
        self.by_secret.get(&key.secret)?.get(key)
    }

    fn notify(&self, (kind, key): &UserKey) {
        if let Some(reader) = self.readers.get(kind) {
            reader.send(key);
        }
    }

    fn remove_user(&mut self, key: &TokenKey, user: &UserKey) {
        let Some(token) = self.token(key).cloned() else { return };
        token.state.lock().users.remove(user);
        token.trigger.notify();
        if token.first_user().is_none() {
            self.set_value(&token, None);
            leave(&mut self.by_secret, &key.secret, key);
        }
    }

    fn set_value(&mut self, token: &Arc<UsedToken>, value: Option<u64>) {
        let before = std::mem::replace(&mut token.state.lock().value, value);
        if before != value {
            before.inspect(|before| leave(&mut self.by_value, before, &token.key));
            value.inspect(|value| join(&mut self.by_value, *value, token));
        }
    }
}

/// A token is told when it is no longer alone in its group, and by [`leave`] when it is again.
fn join<K: Eq + std::hash::Hash>(groups: &mut HashMap<K, Tokens>, name: K, token: &Arc<UsedToken>) {
    let group = groups.entry(name).or_default();
    notify_if_alone(group);
    group.insert(token.key.clone(), token.clone());
}

fn leave<K: Eq + std::hash::Hash>(groups: &mut HashMap<K, Tokens>, name: &K, token: &TokenKey) {
    let Some(group) = groups.get_mut(name) else { return };
    group.remove(token);
    notify_if_alone(group);
    if group.is_empty() {
        groups.remove(name);
    }
}

fn notify_if_alone(group: &Tokens) {
    if group.len() == 1 {
        group.values().for_each(|token| token.trigger.notify());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn register(tokens: &ApiTokens, name: &str, uses: &[(&str, &str)]) {
        let used = |(secret, url): &(&str, &str)| {
            let to = Destination::parse(url, None, None).unwrap();
            TokenUse::new("shop", &TokenRef { name: (*secret).into(), key: "token".into() }, &to, None)
        };
        let reference = ObjectReference { name: Some(name.into()), ..Default::default() };
        let user = TokenUser::new(reference, uses.iter().map(used));
        tokens.register((UserKind::RunnerCredential, ResourceKey::new("shop", name)), Some(user));
    }

    #[test]
    fn a_token_is_one_however_many_use_it_and_leaves_nothing_behind() {
        let (tokens, mut new) = ApiTokens::new();
        register(&tokens, "b", &[("api", "https://a.test"), ("api", "a.test/")]);
        register(&tokens, "a", &[("api", "A.test")]);
        let token = new.try_recv().unwrap();
        assert!(new.try_recv().is_err() && tokens.other_use(&token).is_none());
        assert_eq!(token.first_user().unwrap().name.unwrap(), "a");

        register(&tokens, "c", &[("api", "b.test")]);
        assert_eq!(tokens.other_use(&token), Some(new.try_recv().unwrap().key.clone()));
        register(&tokens, "c", &[("copy", "a.test")]);
        let copy = new.try_recv().unwrap();
        assert_eq!(tokens.other_use(&token), None);
        [&token, &copy].into_iter().for_each(|it| tokens.set_value(it, Some(&Token::new("same"))));
        assert_eq!(tokens.other_use(&token), Some(copy.key.clone()));

        ["a", "b", "c"].into_iter().for_each(|name| register(&tokens, name, &[]));
        let index = tokens.index.lock();
        assert!(token.first_user().is_none());
        assert!(index.users.is_empty() && index.by_secret.is_empty() && index.by_value.is_empty());
    }

    #[test]
    fn a_resource_that_was_refused_is_never_told_that_its_token_is_fresh() {
        let (tokens, mut new) = ApiTokens::new();
        register(&tokens, "a", &[("api", "a.test")]);
        let token = new.try_recv().unwrap();
        tokens.report(&token, TokenHealth::new(Reason::Succeeded, "", None));
        let used = TokenUse { token: token.key.clone(), ca_bundle: None };
        let health = |reason| tokens.health(&used, Some(&Failure::new(reason, "no"))).unwrap();
        assert!(health(Reason::Unreachable).reason == Reason::Succeeded && !token.take_doubt());
        let refused = health(Reason::ApiTokenRejected);
        assert!(refused.is_dead() && refused.message.contains("Secret shop/api") && token.take_doubt());
        tokens.report(&token, TokenHealth::new(Reason::ApiTokenLost, "", None));
        assert_eq!(health(Reason::ApiTokenRejected).reason, Reason::ApiTokenLost);
    }
}
