//! What a registry's token service lets a log-in do, read from the token that it signs. Nothing is pushed.

use std::collections::BTreeMap;

use http::Method;
use serde::Deserialize;
use url::Url;

use super::{
    ProbeTarget, Prober, TIMEOUT,
    calls::ProbeCalls,
    challenge::{self, Challenge},
    check::{TargetCheck, is_own_host},
    refusal::Occasion,
};
use crate::{
    net::{Client, RateClass, Request},
    registry::{Login, RegistryKey},
    util::{jwt, token::Token},
};

/// Where a registry sends those who want to log in.
#[derive(Clone, Debug)]
pub struct TokenService {
    pub realm: Url,
    pub service: Option<String>,
}

/// What a registry's token says of its log-in. The texts are the server's own, and may be as long as the token.
#[derive(Debug, Default, PartialEq)]
pub struct TokenRights {
    /// Who the service takes the log-in for.
    pub subject: Option<String>,
    /// GitLab's number for the log-in, if it is a deploy token.
    pub deploy_token_id: Option<u64>,
    /// Those of the repositories asked about on which anything was granted.
    pub repositories: BTreeMap<String, Rights>,
    /// The `RateLimit-*` headers that came with the token, for showing.
    pub rate_limits: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub struct Rights {
    pub pull: bool,
    pub push: bool,
    /// GitLab says which project the repository belongs to.
    pub project: Option<String>,
}

impl Prober {
    /// Sends no credential. `None` for a registry that takes passwords itself, or wants none.
    pub async fn token_service(&self, client: &Client, registry: &RegistryKey) -> Option<TokenService> {
        let target = ProbeTarget::Registry(registry.clone());
        let (url, reply) =
            TargetCheck::new(self, client, &target, None, &[]).first_reply(&target).await.ok()?;
        match Challenge::of(&reply) {
            Ok(Challenge::Bearer { realm, service, .. }) if is_own_host(&target, &url) => {
                Some(TokenService { realm, service })
            }
            _ => None,
        }
    }

    /// Asks for the right to pull each repository, and where its flag is set to push too. `None` if the
    /// service refuses, or its token does not list what was granted.
    ///
    /// GitLab creates a repository as soon as it grants a push, so ask that only of one that exists.
    pub async fn grant(
        &self,
        client: &Client,
        service: &TokenService,
        login: &Login,
        repositories: &[(&str, bool)],
    ) -> Option<TokenRights> {
        let scopes = repositories.iter().map(|(name, push)| {
            ("scope", format!("repository:{name}:pull{}", if *push { ",push" } else { "" }))
        });
        let mut url = service.realm.clone();
        url.query_pairs_mut()
            .extend_pairs(service.service.iter().map(|it| ("service", it)))
            .extend_pairs(scopes);
        let request = Request::new(Method::GET, url).rate_class(RateClass::LogIn).timeout(TIMEOUT);
        let reply = ProbeCalls::new(self, client).log_in(request, login, Occasion::ScopedToken).await.ok()?;
        let token = challenge::bearer_token(&reply.body).ok().filter(|_| reply.status.is_success())?;
        let mut grant = TokenRights::in_token(&token)?;
        grant.repositories.retain(|name, _| repositories.iter().any(|(asked, _)| asked == name));
        let limits = reply.headers.keys().filter(|name| name.as_str().starts_with("ratelimit-")).take(8);
        let shown = |name: &str| Some(reply.quote(&format!("{name}: {}", reply.header(name)?)));
        grant.rate_limits = limits.filter_map(|name| shown(name.as_str())).collect();
        Some(grant)
    }
}

impl TokenRights {
    fn in_token(token: &Token) -> Option<Self> {
        #[derive(Deserialize)]
        struct Claims {
            sub: Option<String>,
            access: Vec<Access>,
            /// GitLab's is a token of its own.
            #[serde(default)]
            user: serde_json::Value,
        }
        #[derive(Deserialize)]
        struct Access {
            name: String,
            actions: Option<Vec<String>>,
            #[serde(default)]
            meta: serde_json::Value,
        }

        let claims: Claims = jwt::claims(token)?;
        let user = claims.user.as_str().and_then(|user| jwt::claims::<serde_json::Value>(&Token::new(user)));
        let rights = |Access { name, actions, meta }| {
            let may = |action| actions.iter().flatten().any(|granted| granted == action || granted == "*");
            let project = meta["project_path"].as_str().map(str::to_owned);
            (name, Rights { pull: may("pull"), push: may("push"), project })
        };
        Some(Self {
            subject: claims.sub.filter(|subject| !subject.is_empty()),
            deploy_token_id: user.and_then(|user| user["user_info"]["deploy_token_id"].as_u64()),
            repositories: claims.access.into_iter().map(rights).collect(),
            rate_limits: Vec::new(),
        })
    }
}

#[cfg(test)]
mod tests {
    use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
    use serde_json::{Value, json};

    use super::*;

    fn signed(claims: Value) -> String {
        format!("e30.{}.c2ln", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()))
    }

    fn read(claims: Value) -> Option<TokenRights> {
        TokenRights::in_token(&Token::new(signed(claims)))
    }

    #[test]
    fn gitlabs_token_names_the_project_and_the_deploy_token() {
        let grant = read(json!({
            "sub": null,
            "user": signed(json!({"user_info": {"username": "k8s", "deploy_token_id": 7}})),
            "access": [{"name": "team/app/web", "actions": ["pull"], "meta": {"project_path": "team/app"}}],
        }));
        let rights = Rights { pull: true, push: false, project: Some("team/app".into()) };
        let repositories = [("team/app/web".into(), rights)].into();
        assert_eq!(
            grant,
            Some(TokenRights {
                rate_limits: Vec::new(),
                subject: None,
                deploy_token_id: Some(7),
                repositories
            })
        );
    }

    #[test]
    fn a_push_is_granted_by_name_or_by_a_star() {
        for (actions, push) in [(json!(["pull", "push"]), true), (json!(["*"]), true), (json!(null), false)] {
            let grant = read(json!({"access": [{"name": "a", "actions": actions}]})).unwrap();
            assert_eq!(grant.repositories["a"].push, push, "{actions}");
        }
    }

    #[test]
    fn a_token_without_a_list_of_rights_tells_nothing() {
        assert_eq!(read(json!({"sub": "me"})), None);
        assert_eq!(TokenRights::in_token(&Token::new("opaque")), None);
    }
}
