//! Asking each registry about its credentials: each once, however many Secrets hold it.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use chrono::{DateTime, Utc};
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::{
    gitlab::{self, GitLabLookup},
    inventory::{AuditInventory, AuditedLogin, LoginExpiry, RegistryHost},
    kind::{self, LoginKind},
};
use crate::{
    api::Reason,
    cli::common::{Spinner, count},
    gitlab::GitLab,
    net::Client,
    registry::{
        Image, ProbeTarget, Prober, RegistryKey, Verdict,
        probe::grant::{TokenRights, TokenService},
    },
    util::text::{clean, is_within},
};

const HOSTS_AT_ONCE: usize = 8;
/// As many log-ins as the prober lets one host have under way.
const AT_ONCE_PER_HOST: usize = 4;
/// The most repositories in one request for rights, since they all go into its URL.
const MAX_REPOSITORIES: usize = 16;
const OUT_OF_TIME: &str = "--timeout ran out. regcred spaces its log-ins, and sends a registry at most four dead \
                           passwords a minute, since GitLab bans an address that fails often";

pub struct Inspector {
    client: Client,
    api: Option<GitLabLookup>,
    /// Whether to find the public repositories also among those of log-ins that work.
    is_suggesting: bool,
    prober: Prober,
    now: DateTime<Utc>,
    started: Instant,
    timeout: Duration,
    done: Cell<usize>,
    /// Until when log-ins are held back, to stay clear of a ban.
    held_until: Cell<Instant>,
    /// Why log-ins were not tried, as the rest of a sentence that starts "N log-ins", with that number.
    gaps: RefCell<BTreeMap<String, usize>>,
}

/// A credential, and an image of each repository that is pulled with it.
struct LoginToTry<'a> {
    credential: &'a mut AuditedLogin,
    images: Vec<&'a Image>,
}

/// What has been learnt so far from the log-ins to one host.
struct HostInspection {
    service: Option<TokenService>,
    host: RefCell<RegistryHost>,
    /// Repositories in which an image was seen.
    existing: RefCell<BTreeSet<String>>,
    /// Why no more log-ins are sent to the host.
    given_up: RefCell<Option<String>>,
    /// Whether its token service says what a log-in may do.
    lists_rights: Cell<bool>,
}

impl Inspector {
    pub fn new(
        client: Client,
        gitlab: Option<GitLab>,
        is_suggesting: bool,
        now: DateTime<Utc>,
        timeout: Duration,
    ) -> Self {
        Self {
            client,
            api: gitlab.map(GitLabLookup::new),
            is_suggesting,
            prober: Prober::new(),
            now,
            started: Instant::now(),
            timeout,
            done: Cell::new(0),
            held_until: Cell::new(Instant::now()),
            gaps: RefCell::default(),
        }
    }

    pub async fn run(self, inventory: &mut AuditInventory, progress: &Spinner) {
        let total = inventory.credentials.len();
        let mut images = vec![BTreeMap::new(); total];
        for entry in inventory.secrets.values().flat_map(|secret| &secret.entries) {
            entry.credential.into_iter().for_each(|at| images[at].extend(&entry.images));
        }
        let mut by_host: BTreeMap<RegistryKey, Vec<LoginToTry>> = BTreeMap::new();
        for (credential, images) in inventory.credentials.iter_mut().zip(images) {
            let mut images: Vec<&Image> = images.into_values().collect();
            // A key that is a pattern is tried at the host of the first image that is pulled with it.
            let used_at = images.first().and_then(|image| RegistryKey::parse(image.host()).ok());
            let registry = used_at.unwrap_or_else(|| credential.registry.clone());
            images.retain(|image| image.host().eq_ignore_ascii_case(registry.host()));
            by_host.entry(registry).or_default().push(LoginToTry { credential, images });
        }

        let visits = stream::iter(by_host).map(|(registry, questions)| self.visit(registry, questions));
        tokio::select! {
            hosts = visits.buffer_unordered(HOSTS_AT_ONCE).collect() => inventory.hosts = hosts,
            () = self.show(total, progress) => {}
        }
        let gaps = self.gaps.into_inner().into_iter();
        inventory.unchecked.extend(gaps.map(|(rest, number)| format!("{} {rest}.", count(number, "log-in"))));
    }

    async fn show(&self, total: usize, progress: &Spinner) {
        loop {
            let wait = match self.held_until.get().duration_since(Instant::now()).as_secs() {
                0 => String::new(),
                seconds => format!("; waiting {seconds}s, so that dead ones do not get this address banned"),
            };
            progress.set(format!("Trying log-ins ({} of {total}){wait}", self.done.get()));
            sleep(Duration::from_millis(250)).await;
        }
    }

    fn has_time_for(&self, wait: Duration) -> bool {
        self.started.elapsed().saturating_add(wait) < self.timeout
    }

    async fn visit(
        &self,
        registry: RegistryKey,
        mut questions: Vec<LoginToTry<'_>>,
    ) -> (String, RegistryHost) {
        let service = match self.has_time_for(Duration::ZERO) {
            true => self.prober.token_service(&self.client, &registry).await,
            false => None,
        };
        let gitlab = service.as_ref().and_then(gitlab::behind);
        let visit = HostInspection {
            host: RegistryHost { gitlab, ..RegistryHost::default() }.into(),
            lists_rights: service.is_some().into(),
            service,
            existing: RefCell::default(),
            given_up: RefCell::default(),
        };
        // Log-ins in use go first. Job tokens go last, since most are dead and use up the allowed failures.
        let turn = |question: &LoginToTry| {
            (question.credential.facts.kind == LoginKind::JobToken, question.images.is_empty())
        };
        questions.sort_by_key(turn);
        for questions in questions.chunk_by_mut(|a, b| turn(a) == turn(b)) {
            let ask = |question| self.ask(&registry, &visit, question);
            stream::iter(questions).for_each_concurrent(AT_ONCE_PER_HOST, ask).await;
        }

        let mut host = visit.host.into_inner();
        self.find_public(&mut host, &mut questions).await;
        if let Some(api) = self.api_of(&host) {
            for repository in questions.iter().flat_map(|it| &it.images).map(|image| image.repository()) {
                if !host.projects.contains_key(repository) && self.has_time_for(Duration::ZERO) {
                    host.projects
                        .extend(api.project_of(repository).await.map(|it| (repository.to_owned(), it)));
                }
            }
        }
        (registry.to_string(), host)
    }

    /// A public image needs no source, and at some registries a dead log-in does not stop its pull.
    async fn find_public(&self, host: &mut RegistryHost, questions: &mut [LoginToTry<'_>]) {
        let pulls = async |image: &Image, login| {
            self.has_time_for(Duration::ZERO)
                && self.prober.check(&self.client, &ProbeTarget::Image(image.clone()), login).await
                    == Verdict::Accepted
        };
        let mut tried = BTreeSet::new();
        for LoginToTry { credential, images } in questions {
            let AuditedLogin { login, facts, .. } = &mut **credential;
            let is_dead = matches!(facts.works, Some(Err(_)));
            for image in images.iter().filter(|_| is_dead || self.is_suggesting) {
                if tried.insert(image.repository()) && pulls(image, None).await {
                    host.public.insert(image.repository().to_owned());
                }
            }
            let are_public = is_dead && images.iter().all(|image| host.public.contains(image.repository()));
            if let Some(image) = images.first().filter(|_| are_public) {
                facts.is_needless = pulls(image, Some(login)).await;
            }
        }
    }

    fn api_of(&self, host: &RegistryHost) -> Option<&GitLabLookup> {
        self.api.as_ref().filter(|api| Some(api.gitlab.base()) == host.gitlab.as_ref())
    }

    async fn ask(&self, registry: &RegistryKey, visit: &HostInspection, question: &mut LoginToTry<'_>) {
        match self.log_in(registry, visit, question.credential).await {
            Ok(works) => question.credential.facts.works = Some(works),
            Err(why) => *self.gaps.borrow_mut().entry(format!("to {registry}: {why}")).or_default() += 1,
        }
        if question.credential.facts.works == Some(Ok(())) {
            let grant = self.grant(visit, question).await.unwrap_or_default();
            self.ask_gitlab(visit, question, &grant).await;
        }
        self.done.set(self.done.get() + 1);
    }

    /// The inner result says whether the log-in works. The outer error says why that could not be learnt.
    async fn log_in(
        &self,
        registry: &RegistryKey,
        visit: &HostInspection,
        credential: &AuditedLogin,
    ) -> Result<Result<(), String>, String> {
        if matches!(credential.facts.expiry, Some(LoginExpiry::At(end)) if end <= self.now) {
            return Ok(Err("it has expired".to_owned()));
        } else if registry.host().contains('*') {
            return Err("that is a pattern, and no workload shows which host it stands for".to_owned());
        }
        let target = ProbeTarget::Registry(registry.clone());
        while self.has_time_for(Duration::ZERO) {
            visit.given_up.borrow().clone().map_or(Ok(()), Err)?;
            match self.prober.check(&self.client, &target, Some(&credential.login)).await {
                Verdict::Accepted => return Ok(Ok(())),
                Verdict::Rejected(failure) => return Ok(Err(failure.cause().to_owned())),
                Verdict::Unknown(failure) if failure.reason == Reason::LoginNotRequested => {
                    return Err("it asks for no password".to_owned());
                }
                Verdict::Unknown(failure) => *visit.given_up.borrow_mut() = Some(failure.message),
                // The finding is the same for a job token, dead or alive.
                Verdict::Deferred(_) if credential.facts.kind == LoginKind::JobToken => {
                    return Err("job tokens are not tried once four log-ins have failed".to_owned());
                }
                Verdict::Deferred(failure) => {
                    let wait = failure.retry_after.unwrap_or_default() + Duration::from_secs(1);
                    if !self.has_time_for(wait) {
                        break;
                    }
                    self.held_until.set(Instant::now() + wait);
                    sleep(wait).await;
                }
            }
        }
        Err(visit.given_up.borrow().clone().unwrap_or_else(|| OUT_OF_TIME.to_owned()))
    }

    /// Learns what a log-in may pull and push. For one that no workload uses, it asks about others' repositories.
    async fn grant(&self, visit: &HostInspection, question: &mut LoginToTry<'_>) -> Option<TokenRights> {
        let service = visit.service.as_ref().filter(|_| visit.lists_rights.get())?;
        let AuditedLogin { login, facts, .. } = &mut *question.credential;
        let images = &question.images;
        if let Some(image) = images.first()
            && !images.iter().any(|image| visit.existing.borrow().contains(image.repository()))
            && self.prober.check(&self.client, &ProbeTarget::Image((*image).clone()), Some(login)).await
                == Verdict::Accepted
        {
            visit.existing.borrow_mut().insert(image.repository().to_owned());
        }
        let repositories: Vec<(String, bool)> = match (images.as_slice(), &*visit.existing.borrow()) {
            ([], existing) => {
                existing.iter().take(MAX_REPOSITORIES).map(|name| (name.clone(), true)).collect()
            }
            (_, existing) => images
                .iter()
                .map(|it| (it.repository().to_owned(), existing.contains(it.repository())))
                .collect(),
        };

        let mut grant = TokenRights::default();
        for asked in repositories.chunks(MAX_REPOSITORIES).take_while(|_| self.has_time_for(Duration::ZERO)) {
            let mut asked: Vec<(&str, bool)> =
                asked.iter().map(|(name, push)| (name.as_str(), *push)).collect();
            let mut part = self.prober.grant(&self.client, service, login, &asked).await;
            // Each refusal counts as a failed log-in. GitLab refuses only a push to a protected repository.
            let is_gitlab = visit.host.borrow().gitlab.is_some();
            if part.is_none() && is_gitlab && asked.iter().any(|(_, push)| *push) {
                asked.iter_mut().for_each(|(_, push)| *push = false);
                part = self.prober.grant(&self.client, service, login, &asked).await;
            }
            let Some(part) = part else {
                visit.lists_rights.set(is_gitlab);
                return None;
            };
            if !images.is_empty() && asked.iter().any(|(_, push)| *push) {
                facts.may_push.get_or_insert(false);
            }
            grant.repositories.extend(part.repositories);
            grant = TokenRights { repositories: grant.repositories, ..part };
        }
        let may_pull = |image: &&&Image| grant.repositories.get(image.repository()).is_some_and(|it| it.pull);
        facts.pulls.extend(images.iter().filter(may_pull).map(|image| image.name().to_owned()));
        for (repository, rights) in &grant.repositories {
            facts.may_push = rights.push.then_some(true).or(facts.may_push);
            if let Some(project) =
                rights.project.as_ref().filter(|it| !it.is_empty() && is_within(repository, it))
            {
                visit.host.borrow_mut().projects.insert(repository.clone(), project.clone());
            }
        }
        Some(grant)
    }

    /// An access token can look up its own expiry in GitLab. That of a deploy token takes the API token of `--gitlab`.
    async fn ask_gitlab(&self, visit: &HostInspection, question: &mut LoginToTry<'_>, grant: &TokenRights) {
        let Some(base) = visit.host.borrow().gitlab.clone() else { return };
        let AuditedLogin { login, facts, .. } = &mut *question.credential;
        if let Some(id) = grant.deploy_token_id.or(kind::deploy_token_id(login)) {
            facts.kind = LoginKind::DeployToken;
            let api = self.api_of(&visit.host.borrow()).filter(|_| facts.expiry.is_none());
            let projects: BTreeSet<String> = {
                let known = &visit.host.borrow().projects;
                let granted =
                    grant.repositories.iter().filter(|(_, it)| it.pull).map(|(name, _)| name.as_str());
                // The dependency proxy's token lists no rights.
                let repositories = granted.chain(question.images.first().map(|image| image.repository()));
                repositories.map(|it| known.get(it).map_or(it, String::as_str).to_owned()).collect()
            };
            if let Some(api) = api {
                facts.expiry = api.expiry_of(id, &projects).await;
            }
        } else if facts.kind != LoginKind::JobToken && facts.kind != LoginKind::DeployToken {
            if let Some(user) = grant.subject.as_ref().filter(|user| !user.contains(login.password.expose()))
            {
                (facts.kind, facts.user) = (LoginKind::of_gitlab_user(user), Some(clean(user, 64)));
            }
            // This is the server that has just taken the same token as a password.
            let itself = GitLab::new(self.client.clone(), base, login.password.clone());
            if let Ok(token) = itself.api_token().await {
                let writes = token.scopes.iter().any(|scope| scope == "api" || scope == "write_registry");
                facts.may_push = facts.may_push.or((!writes && !token.scopes.is_empty()).then_some(false));
                facts.expiry = Some(token.expires_at.into());
                facts.scopes = token.scopes.into_iter().filter(|it| it != login.password.expose()).collect();
            }
        }
    }
}
