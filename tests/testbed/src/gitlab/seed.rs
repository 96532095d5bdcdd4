//! What a test can do to the double: the things that people do in GitLab's UI.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use chrono::{DateTime, Days, NaiveDate, TimeDelta, Utc};

use super::{
    DeployToken, GitLab, RateLimit, Role, Runner, Throttle,
    model::{Ban, Kind, Place, PlaceKey, RunnerRow, State, User, is_within},
};

/// Projects and groups.
impl GitLab {
    /// Makes a private group, and those above it, unless they exist. Gives its id.
    pub fn group(&self, path: &str) -> u64 {
        self.state.lock().ensure(Kind::Group, path)
    }

    /// Makes a private project, and the groups above it, unless they exist. Gives its id.
    pub fn project(&self, path: &str) -> u64 {
        self.state.lock().ensure(Kind::Project, path)
    }

    pub fn make_public(&self, path: &str) {
        let mut state = self.state.lock();
        let key = state.key(path);
        state.places[key].public = true;
    }

    pub fn make_internal(&self, path: &str) {
        let mut state = self.state.lock();
        let key = state.key(path);
        state.places[key].internal = true;
    }

    /// Moves a project, or a group with all that is in it. Ids and tokens stay.
    pub fn rename(&self, from: &str, to: &str) {
        let mut state = self.state.lock();
        state.key(from);
        if let Some((parent, _)) = to.rsplit_once('/') {
            state.ensure(Kind::Group, parent);
        }
        for place in state.places.iter_mut().filter(|place| is_within(&place.path, from)) {
            let path = format!("{to}{}", &place.path[from.len()..]);
            place.former_paths.push(std::mem::replace(&mut place.path, path));
        }
    }
}

/// Users, each known by their API token.
impl GitLab {
    /// The token of a new user with that role. It lasts a year, and is also a password for the registry.
    pub fn api_token(&self, path: &str, role: Role, scopes: &[&str]) -> String {
        let mut state = self.state.lock();
        let key = state.key(path);
        let user = state.add_user(scopes);
        user.home = Some(key);
        user.roles.insert(key, role);
        user.token.clone()
    }

    /// The token of a new administrator, who may do everything everywhere.
    pub fn admin_token(&self, scopes: &[&str]) -> String {
        let mut state = self.state.lock();
        let user = state.add_user(scopes);
        user.admin = true;
        user.token.clone()
    }

    /// Gives, changes or (with None) takes away a role.
    pub fn set_role(&self, api_token: &str, path: &str, role: Option<Role>) {
        let mut state = self.state.lock();
        let key = state.key(path);
        let roles = &mut state.user(api_token).roles;
        roles.remove(&key);
        roles.extend(role.map(|role| (key, role)));
    }

    /// The token dies at the start of that date.
    pub fn set_api_token_expiry(&self, api_token: &str, date: Option<NaiveDate>) {
        self.state.lock().user(api_token).expires_on = date;
    }

    pub fn expire_api_token(&self, api_token: &str) {
        self.set_api_token_expiry(api_token, Some(Utc::now().date_naive() - Days::new(1)));
    }

    pub fn revoke_api_token(&self, api_token: &str) {
        self.state.lock().user(api_token).revoked = true;
    }

    /// Limits the token to deploy tokens: it can read neither itself nor its project.
    pub fn make_fine_grained(&self, api_token: &str) {
        self.state.lock().user(api_token).fine_grained = true;
    }

    pub fn block_user(&self, api_token: &str) {
        self.state.lock().user(api_token).blocked = true;
    }
}

/// Deploy tokens, CI jobs and runners.
impl GitLab {
    pub fn add_deploy_token(
        &self,
        path: &str,
        name: &str,
        scopes: &[&str],
        expires_at: Option<DateTime<Utc>>,
    ) -> DeployToken {
        let mut state = self.state.lock();
        let key = state.key(path);
        let id = state.add_deploy_token(key, name, scopes, expires_at).id;
        state.token_view(&state.deploy_tokens[id as usize - 1])
    }

    /// The UI's Revoke button: the token stops working and stays listed.
    pub fn revoke_deploy_token(&self, id: u64) {
        self.state.lock().deploy_tokens[id as usize - 1].revoked_at = Some(Utc::now());
    }

    /// Gives a `CI_JOB_TOKEN`, which pulls and pushes as `gitlab-ci-token` until the job is finished.
    pub fn start_job(&self, project: &str) -> String {
        let mut state = self.state.lock();
        let (key, token) = (state.key(project), state.new_secret("glcbt-"));
        state.jobs.insert(token.clone(), key);
        token
    }

    pub fn finish_job(&self, job_token: &str) {
        self.state.lock().jobs.remove(job_token).expect("a running job has that token");
    }

    pub fn add_runner(&self, path: &str, description: &str) -> Runner {
        let mut state = self.state.lock();
        let runner =
            RunnerRow { description: description.to_owned(), ..state.blank_runner(Some(state.key(path))) };
        let index = state.add_runner(runner);
        state.runner_view(&state.runners[index])
    }

    pub fn remove_runner(&self, id: u64) {
        self.state.lock().runners[id as usize - 1].deleted = true;
    }

    /// Replaces a runner's token, as the runner itself does before an expiry.
    pub fn rotate_runner_token(&self, id: u64) {
        let (mut state, index) = (self.state.lock(), id as usize - 1);
        state.runners[index].contacted_at = Some(state.now(state.runners[index].place));
        state.renew_runner_token(index);
    }

    /// Replaces a runner's token, as a person does.
    pub fn reset_runner_token(&self, id: u64) {
        self.state.lock().renew_runner_token(id as usize - 1);
    }

    /// Cuts the life of the deploy tokens that are made there from now on. This stands for any
    /// server that grants less than it is asked for.
    pub fn cap_deploy_token_life(&self, path: &str, cap: Option<TimeDelta>) {
        let mut state = self.state.lock();
        let key = state.key(path);
        state.deploy_token_caps.insert(key, cap);
    }

    /// Makes the runner tokens that are issued there from now on expire.
    pub fn set_runner_token_lifetime(&self, path: &str, lifetime: TimeDelta) {
        let mut state = self.state.lock();
        let key = state.key(path);
        state.runner_token_lifetimes.insert(key, lifetime);
    }
}

/// The instance's settings.
impl GitLab {
    /// Puts GitLab's clock ahead of ours, for all at or below `path` ("" for the whole instance).
    pub fn skew_clock(&self, path: &str, ahead: TimeDelta) {
        self.state.lock().skews.insert(path.to_owned(), ahead);
    }

    /// Bans an address after that many failed log-ins in a minute. It strikes all who share the double.
    pub fn ban_failed_logins(&self, after: usize, lasts: Duration) {
        self.state.lock().ban = Some(Ban { after, lasts, failures: HashMap::new(), until: HashMap::new() });
    }

    /// Puts the token's user on a plan, or under a self-managed GitLab's limit. The counts start at zero.
    pub fn limit_rate(&self, api_token: &str, limits: &[RateLimit]) {
        let mut state = self.state.lock();
        let id = state.user(api_token).id;
        state.throttles.insert(id, Throttle::new(limits));
    }

    /// Limits log-ins to the registry. It strikes all who share the double.
    pub fn limit_log_ins(&self, limit: RateLimit) {
        self.state.lock().log_in_throttle = Throttle::new(&[limit]);
    }
}

impl State {
    pub fn key(&self, path: &str) -> PlaceKey {
        let key = self.by_path(path).or_else(|| self.by_former_path(path));
        key.unwrap_or_else(|| panic!("the GitLab double has no project or group {path}"))
    }

    pub fn user(&mut self, api_token: &str) -> &mut User {
        self.users.get_mut(api_token).expect("the GitLab double issued that API token")
    }

    fn ensure(&mut self, kind: Kind, path: &str) -> u64 {
        if let Some(key) = self.by_path(path) {
            assert_eq!(self.places[key].kind, kind, "{path} is taken");
            return self.places[key].id;
        }
        if let Some((parent, _)) = path.rsplit_once('/') {
            self.ensure(Kind::Group, parent);
        }
        let id = self.places.iter().rfind(|place| place.kind == kind).map_or(1, |last| last.id + 1);
        self.places.push(Place {
            kind,
            id,
            path: path.to_owned(),
            former_paths: Vec::new(),
            public: false,
            internal: false,
            marked_for_deletion: false,
            settings: Vec::new(),
        });
        id
    }

    fn add_user(&mut self, scopes: &[&str]) -> &mut User {
        let token = self.new_secret("glpat-");
        let user = User {
            id: self.users.len() as u64 + 1,
            token: token.clone(),
            scopes: scopes.iter().map(|scope| scope.to_string()).collect(),
            expires_on: Some(Utc::now().date_naive() + Days::new(365)),
            revoked: false,
            fine_grained: false,
            permissions: Vec::new(),
            blocked: false,
            admin: false,
            roles: BTreeMap::new(),
            home: None,
        };
        self.users.entry(token).or_insert(user)
    }
}
