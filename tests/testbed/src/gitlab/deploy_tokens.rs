//! The deploy-token routes.

use chrono::{DateTime, NaiveDate, NaiveTime, Utc};
use serde_json::{Value, json};

use super::{
    Role,
    model::{Kind, PlaceKey, State, TokenRow},
    route::Route,
    wire::{Answer, Call, Reply, timestamp},
};

/// In the order in which replies list them.
const SCOPES: [&str; 7] = [
    "read_repository",
    "read_registry",
    "write_registry",
    "read_package_registry",
    "write_package_registry",
    "read_virtual_registry",
    "write_virtual_registry",
];

impl State {
    pub fn list_deploy_tokens(&self, call: &Call, route: &Route) -> Answer {
        let place = match route.place {
            Some(_) => Some(self.place_for(call, route, Role::Maintainer)?),
            None => self.require_admin(call, route).map(|()| None)?,
        };
        let only_active = call.flag("active") == Some(true);
        let rows = self
            .deploy_tokens
            .iter()
            .filter(|token| token.deleted_at.is_none() && place.is_none_or(|place| token.place == place))
            .filter(|token| !only_active || self.is_live(token));
        Ok(self.page(call, rows.collect(), |token| self.token_json(token)))
    }

    pub fn get_deploy_token(&self, call: &Call, route: &Route) -> Answer {
        let index = self.token_index(self.place_for(call, route, Role::Maintainer)?, route.item)?;
        Ok(Reply::json(200, self.token_json(&self.deploy_tokens[index])))
    }

    pub fn create_deploy_token(&mut self, call: &Call, route: &Route) -> Answer {
        self.caller(call, route)?;
        let (name, scopes) = (call.text("name"), call.list("scopes"));
        let expires_at =
            call.text("expires_at").filter(|text| !text.is_empty()).map(|text| parse_time(&text));
        let unknown_scope = scopes.iter().flatten().any(|scope| !SCOPES.contains(&scope.as_str()));
        let faults = [
            (name.is_none(), "name is missing"),
            (scopes.is_none(), "scopes is missing"),
            (unknown_scope, "scopes does not have a valid value"),
            (expires_at == Some(None), "expires_at is invalid"),
        ];
        let faults: Vec<_> = faults.into_iter().filter_map(|(found, text)| found.then_some(text)).collect();
        if !faults.is_empty() {
            return Err(Reply::error(400, &faults.join(", ")));
        }

        let place = self.place_to_write(call, route)?;
        let (name, scopes) = (name.unwrap_or_default(), scopes.unwrap_or_default());
        let username = call.text("username").filter(|username| !username.trim().is_empty());
        validate(&name, &scopes, username.as_deref().unwrap_or_default())
            .map_err(|message| Reply::message(400, message))?;

        let cap =
            self.deploy_token_caps.get(&place).copied().flatten().map(|cap| self.now(Some(place)) + cap);
        let expires_at = expires_at.flatten().into_iter().chain(cap).min();
        let token = self.add_deploy_token(place, &name, &scopes, expires_at);
        token.created_by = call.api_token().map(str::to_owned);
        if let Some(username) = username {
            token.username = username;
        }
        let token = &self.deploy_tokens[self.deploy_tokens.len() - 1];
        let mut body = self.token_json(token);
        body["token"] = json!(token.password);
        Ok(Reply::json(201, body))
    }

    pub fn delete_deploy_token(&mut self, call: &Call, route: &Route) -> Answer {
        let index = self.token_index(self.place_to_write(call, route)?, route.item)?;
        self.deploy_tokens[index].deleted_at = Some(Utc::now());
        Ok(Reply::empty(204))
    }

    pub fn add_deploy_token(
        &mut self,
        place: PlaceKey,
        name: &str,
        scopes: &[impl AsRef<str>],
        expires_at: Option<DateTime<Utc>>,
    ) -> &mut TokenRow {
        let id = self.deploy_tokens.len() as u64 + 1;
        let password = self.new_secret("gldt-");
        let asked = |scope: &&str| scopes.iter().any(|asked| asked.as_ref() == *scope);
        self.deploy_tokens.push_mut(TokenRow {
            id,
            place,
            name: name.to_owned(),
            username: format!("gitlab+deploy-token-{id}"),
            password,
            scopes: SCOPES.into_iter().filter(asked).map(str::to_owned).collect(),
            expires_at,
            created_by: None,
            created_at: Utc::now(),
            revoked_at: None,
            deleted_at: None,
        })
    }

    fn place_to_write(&self, call: &Call, route: &Route) -> Result<PlaceKey, Reply> {
        let place = self.place_for(call, route, role_to_write(route))?;
        if self.is_archived_group(place) { Err(Reply::forbidden()) } else { Ok(place) }
    }

    fn token_index(&self, place: PlaceKey, id: u64) -> Result<usize, Reply> {
        let found = |token: &TokenRow| token.id == id && token.place == place && token.deleted_at.is_none();
        self.deploy_tokens.iter().position(found).ok_or_else(|| Reply::message(404, "404 Not found"))
    }

    fn token_json(&self, token: &TokenRow) -> Value {
        // Unlike log-in, this flag compares dates: it stays false until the next midnight.
        let today = self.now(Some(token.place)).date_naive();
        json!({
            "id": token.id, "name": token.name, "username": token.username,
            "expires_at": token.expires_at.map(timestamp), "scopes": token.scopes,
            "revoked": token.revoked_at.is_some(),
            "expired": token.expires_at.is_some_and(|expiry| expiry.date_naive() < today),
        })
    }
}

fn role_to_write(route: &Route) -> Role {
    if matches!(route.place, Some((Kind::Group, _))) { Role::Owner } else { Role::Maintainer }
}

fn parse_time(text: &str) -> Option<DateTime<Utc>> {
    let midnight = || text.parse::<NaiveDate>().map(|date| date.and_time(NaiveTime::MIN).and_utc());
    DateTime::parse_from_rfc3339(text).map(|time| time.to_utc()).or_else(|_| midnight()).ok()
}

fn validate(name: &str, scopes: &[String], username: &str) -> Result<(), &'static str> {
    if scopes.is_empty() {
        Err("Scopes can't be blank")
    } else if name.chars().count() > 255 {
        Err("Name is too long (maximum is 255 characters)")
    } else if username.len() > 255 {
        Err("Username is too long (maximum is 255 characters)")
    } else if !username.chars().all(|c| c.is_ascii_alphanumeric() || "_-+.".contains(c)) {
        Err("Username can contain only letters, digits and _ - + .")
    } else {
        Ok(())
    }
}
