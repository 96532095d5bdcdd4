//! `/jwt/auth`, its ban on failed log-ins, and the dependency proxy's front door.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{
    Role, SERVICE, Setting,
    model::{Kind, PlaceKey, State, TokenRow, User},
    wire::{Answer, Call, Reply},
};

const JOB_USERNAME: &str = "gitlab-ci-token";
const PROXY_SERVICE: &str = "dependency_proxy";

pub enum Identity<'a> {
    Anonymous,
    DeployToken(&'a TokenRow),
    User(&'a User),
    Job(PlaceKey),
}

impl State {
    /// Without `grant`, a good log-in gets a JWT that opens nothing.
    pub fn log_in(&mut self, call: &Call, grant: bool) -> Answer {
        self.apply_ban(call)?;
        let identity = self.identify(call).ok_or_else(|| {
            registry_error(
                401,
                "UNAUTHORIZED",
                "HTTP Basic: Access denied. The password or token is not valid.",
            )
        })?;
        let jwt = match call.text("service").as_deref() {
            Some(SERVICE) => self.registry_jwt(call, &identity, grant)?,
            Some(PROXY_SERVICE) => {
                let id =
                    self.proxy_token(&identity).ok_or_else(|| Reply::message(403, "access forbidden"))?;
                let jwt = self.signer.sign(PROXY_SERVICE, json!({}));
                self.proxy_sessions.insert(jwt.clone(), id);
                jwt
            }
            _ => return Err(Reply::empty(404)),
        };
        Ok(Reply::json(200, json!({"token": jwt})))
    }

    /// The proxy's upstream has one image here, `alpine`, with an empty manifest. Log-in works even
    /// where the proxy is turned off.
    pub fn dependency_proxy(&self, call: &Call) -> Answer {
        let session = call.bearer().and_then(|jwt| self.proxy_sessions.get(jwt));
        let token =
            session.map(|id| &self.deploy_tokens[*id as usize - 1]).filter(|token| self.is_live(token));
        let Some(token) = token else {
            let challenge = format!("Bearer realm=\"{}/jwt/auth\",service=\"{PROXY_SERVICE}\"", self.url);
            return Err(Reply::empty(401).with("www-authenticate", challenge));
        };
        let Some((group, image)) =
            call.path.trim_start_matches("/v2/").split_once("/dependency_proxy/containers/")
        else {
            return Ok(Reply::empty(200));
        };
        match self.by_path(group).filter(|&group| !self.has(group, Setting::DependencyProxyOff)) {
            Some(group) if self.contains(token.place, group) && image.starts_with("alpine/manifests/") => {
                Ok(Reply::typed(200, "application/vnd.oci.image.manifest.v1+json", "{}"))
            }
            Some(group) if self.contains(token.place, group) => {
                Err(registry_error(404, "MANIFEST_UNKNOWN", "manifest unknown"))
            }
            _ => Err(Reply::empty(404)),
        }
    }

    pub fn identify(&self, call: &Call) -> Option<Identity<'_>> {
        let Some((username, password)) = call.basic() else { return Some(Identity::Anonymous) };
        self.identify_as(&username, &password)
    }

    pub fn identify_as(&self, username: &str, password: &str) -> Option<Identity<'_>> {
        if username == JOB_USERNAME {
            return self.jobs.get(password).copied().map(Identity::Job);
        }
        if let Some(user) = self.users.get(password) {
            return (!user.revoked && !user.blocked && !self.has_expired(user))
                .then_some(Identity::User(user));
        }
        let token = self.deploy_tokens.iter().rfind(|token| token.password == password)?;
        (token.username == username && self.is_live(token)).then_some(Identity::DeployToken(token))
    }

    pub fn apply_ban(&mut self, call: &Call) -> Result<(), Reply> {
        let failed = self.identify(call).is_none();
        let counts = call.basic().is_some_and(|(username, _)| username != JOB_USERNAME);
        let (Some(ban), true) = (&mut self.ban, counts) else { return Ok(()) };
        let now = Instant::now();
        if ban.until.get(&call.peer).is_some_and(|until| now < *until) {
            return Err(registry_error(403, "DENIED", "Too many failed log-ins from this address."));
        }
        let failures = ban.failures.entry(call.peer).or_default();
        failures.retain(|at| failed && now - *at < Duration::from_secs(60));
        failures.extend(failed.then_some(now));
        if failures.len() >= ban.after {
            ban.until.insert(call.peer, now + ban.lasts);
        }
        Ok(())
    }

    fn registry_jwt(&self, call: &Call, identity: &Identity, grant: bool) -> Result<String, Reply> {
        if self.registry.is_none() {
            return Err(registry_error(404, "UNAVAILABLE", "registry not enabled"));
        }
        let scopes =
            call.query.iter().filter(|(key, _)| key == "scope").flat_map(|(_, value)| value.split(' '));
        let access: Vec<Value> =
            scopes.filter(|_| grant).filter_map(|scope| self.access(identity, scope)).collect();
        let any_of =
            |held: &[String], wanted: &[&str]| held.iter().any(|scope| wanted.contains(&scope.as_str()));
        let (admitted, auth_type) = match identity {
            Identity::Anonymous => (!access.is_empty(), None),
            Identity::DeployToken(token) => {
                (any_of(&token.scopes, &["read_registry", "write_registry"]), Some("deploy_token"))
            }
            Identity::User(user) => {
                let scopes = ["api", "read_registry", "write_registry"];
                (any_of(&user.scopes, &scopes), Some("personal_access_token"))
            }
            Identity::Job(_) => (true, Some("build")),
        };
        if !admitted {
            let errors = json!([{"code": "DENIED", "message": "access forbidden"}]);
            return Err(Reply::json(403, json!({"errors": errors, "http_status": 403})));
        }
        let (subject, user_info) = match identity {
            Identity::User(user) => {
                let name = format!("user{}", user.id);
                (json!(name), json!({"token_type": auth_type, "username": name, "user_id": user.id}))
            }
            Identity::DeployToken(token) => {
                let info =
                    json!({"token_type": auth_type, "username": token.username, "deploy_token_id": token.id});
                (Value::Null, info)
            }
            Identity::Anonymous | Identity::Job(_) => (Value::Null, Value::Null),
        };
        let user = self.signer.sign(SERVICE, json!({"user_info": user_info}));
        Ok(self
            .signer
            .sign(SERVICE, json!({"sub": subject, "access": access, "auth_type": auth_type, "user": user})))
    }

    /// The part of one `repository:NAME:ACTIONS` scope that is granted.
    pub fn access(&self, identity: &Identity, scope: &str) -> Option<Value> {
        let (name, actions) = scope.strip_prefix("repository:")?.rsplit_once(':')?;
        let project = self.by_repository(name).filter(|_| name == name.to_lowercase())?;
        if self.has(project, Setting::RegistryOff) {
            return None;
        }
        let (pull, push) = match identity {
            Identity::Anonymous => (false, false),
            Identity::Job(own) => (*own == project, *own == project),
            Identity::DeployToken(token) => {
                let pull = self.contains(token.place, project) && token.has_scope("read_registry");
                (pull, pull && token.has_scope("write_registry"))
            }
            Identity::User(user) => {
                let may = |scope, role| {
                    (user.has_scope("api") || user.has_scope(scope)) && self.role(user, project) >= Some(role)
                };
                (may("read_registry", Role::Reporter), may("write_registry", Role::Developer))
            }
        };
        let is_insider = self.places[project].internal && !matches!(identity, Identity::Anonymous);
        let pull = pull || is_insider || self.places[project].public;
        let granted = |action: &&str| (*action == "pull" && pull) || (*action == "push" && push);
        let actions: Vec<&str> = actions.split(',').filter(granted).collect();
        let meta = json!({"project_path": self.places[project].path.to_lowercase()});
        (!actions.is_empty())
            .then(|| json!({"type": "repository", "name": name, "actions": actions, "meta": meta}))
    }

    /// The proxy takes only a group's deploy token, with both scopes of one pair.
    fn proxy_token(&self, identity: &Identity) -> Option<u64> {
        let Identity::DeployToken(token) = identity else { return None };
        let has_pair = ["registry", "virtual_registry"].iter().any(|kind| {
            token.has_scope(&format!("read_{kind}")) && token.has_scope(&format!("write_{kind}"))
        });
        (has_pair && self.places[token.place].kind == Kind::Group).then_some(token.id)
    }
}

fn registry_error(status: u16, code: &str, message: &str) -> Reply {
    Reply::json(status, json!({"errors": [{"code": code, "message": message}]}))
}
