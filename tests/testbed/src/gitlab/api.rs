//! `/api/v4`: who may call, and the routes for users, projects and groups.

use chrono::Utc;
use serde_json::{Value, json};

use super::{
    Operation, Role, Setting,
    model::{Kind, PlaceKey, State, User},
    route::Route,
    wire::{Answer, Call, Reply, timestamp},
};

impl State {
    pub fn answer(&mut self, call: &Call, route: &Route) -> Answer {
        use Operation::*;
        match route.operation {
            NoSuchPage if call.path.ends_with("/jwt/auth") => Ok(Reply::empty(404)),
            NoSuchPage => Ok(Reply::typed(404, "text/html", "<!DOCTYPE html><title>Not Found</title>")),
            NoSuchApi => Ok(Reply::error(404, "404 Not Found")),
            Login => self.log_in(call, true),
            DependencyProxy => self.dependency_proxy(call),
            GitFetch => self.git_fetch(call, route),
            HelmFetch => self.helm_fetch(call, route),
            GetUser => self.get_user(call, route),
            GetApiToken => self.get_api_token(call, route),
            RotateApiToken => self.rotate_api_token(call, route),
            GetOwner => self.get_place(call, route),
            GetMember => self.get_member(call, route),
            ListProjects => self.list_projects(call, route),
            ListDeployTokens => self.list_deploy_tokens(call, route),
            GetDeployToken => self.get_deploy_token(call, route),
            CreateDeployToken => self.create_deploy_token(call, route),
            DeleteDeployToken => self.delete_deploy_token(call, route),
            ListRunners => self.list_runners(call, route),
            GetRunner => self.get_runner(call, route),
            CreateRunner => self.create_runner(call, route),
            UpdateRunner => self.update_runner(call, route),
            DeleteRunner | UnregisterRunner => self.delete_runner(call, route),
            ResetRunnerToken | RotateOwnRunnerToken => self.reset_runner_token(call, route),
            VerifyRunner => self.verify_runner(call, route),
            GraphQl => self.graphql(call, route),
        }
    }

    /// The caller, or None for an anonymous call.
    pub fn caller(&self, call: &Call, route: &Route) -> Result<Option<&User>, Reply> {
        let Some(token) = call.api_token() else { return Ok(None) };
        let user = self.users.get(token).ok_or_else(Reply::unauthorized)?;
        let refuse = |status, error: &str, description: &str| {
            Err(Reply::json(status, json!({"error": error, "error_description": description})))
        };
        if self.has_expired(user) {
            return refuse(401, "invalid_token", "Token is expired. Make a new one.");
        }
        if user.revoked {
            return refuse(401, "invalid_token", "Token was revoked. Make a new one.");
        }
        if let Some(description) = self.lacking_permission(user, route) {
            return refuse(403, "insufficient_granular_scope", &description);
        }
        if !user.fine_grained
            && let Some(scopes) = scopes_for(call, route.operation)
            && !scopes.iter().any(|scope| user.has_scope(scope))
        {
            let description = "The token's scopes do not cover this request.";
            let body = json!({"error": "insufficient_scope", "error_description": description, "scope": scopes.join(" ")});
            return Err(Reply::json(403, body));
        }
        if user.blocked {
            return Err(Reply::message(403, "403 Forbidden - Your account has been blocked."));
        }
        Ok(Some(user))
    }

    pub fn signed_in(&self, call: &Call, route: &Route) -> Result<&User, Reply> {
        self.caller(call, route)?.ok_or_else(Reply::unauthorized)
    }

    /// The project or group in the route. One that the caller may not see does not exist.
    pub fn visible_place(&self, call: &Call, route: &Route) -> Result<PlaceKey, Reply> {
        let user = self.caller(call, route)?;
        let (kind, reference) = route.place.as_ref().expect("the route has an :id");
        let visible = |key: &PlaceKey| self.places[*key].kind == *kind && self.is_visible(user, *key);
        if let Some(key) = self.by_reference(*kind, reference).filter(visible) {
            return Ok(key);
        }
        Err(match (kind, self.by_former_path(reference).filter(visible)) {
            (Kind::Group, _) => Reply::message(404, "404 Group Not Found"),
            (Kind::Project, None) => Reply::message(404, "404 Project Not Found"),
            (Kind::Project, Some(moved)) if call.is_read() => {
                let below = call.segments(&self.root).unwrap_or_default().into_iter().skip(4);
                let start = format!("{}/api/v4/projects/{}", self.url, self.places[moved].id);
                let location = below.fold(start, |url, segment| format!("{url}/{segment}"));
                Reply::typed(301, "text/plain", format!("Moved to {location}")).with("location", location)
            }
            (Kind::Project, Some(_)) => {
                Reply::message(405, "Non GET methods are not allowed for moved projects")
            }
        })
    }

    /// The project or group in the route, if the caller has at least that role there.
    pub fn place_for(&self, call: &Call, route: &Route, needed: Role) -> Result<PlaceKey, Reply> {
        let place = self.visible_place(call, route)?;
        let role = self.caller(call, route)?.and_then(|user| self.role(user, place));
        if role >= Some(needed) { Ok(place) } else { Err(Reply::forbidden()) }
    }

    pub fn require_admin(&self, call: &Call, route: &Route) -> Result<(), Reply> {
        if self.is_admin(self.signed_in(call, route)?) { Ok(()) } else { Err(Reply::forbidden()) }
    }

    pub fn page<T>(&self, call: &Call, rows: Vec<T>, show: impl Fn(T) -> Value) -> Reply {
        Reply::page(call, &self.url[..self.url.len() - self.root.len()], rows, show)
    }

    fn get_user(&self, call: &Call, route: &Route) -> Answer {
        Ok(Reply::json(200, user_json(self.signed_in(call, route)?)))
    }

    fn get_api_token(&self, call: &Call, route: &Route) -> Answer {
        let user = self.signed_in(call, route)?;
        let now = timestamp(Utc::now());
        Ok(Reply::json(
            200,
            json!({
                "id": user.id, "name": "token", "revoked": false, "created_at": now, "description": null,
                "scopes": user.scopes, "user_id": user.id, "last_used_at": now, "active": true,
                "expires_at": user.expires_on,
            }),
        ))
    }

    fn get_place(&self, call: &Call, route: &Route) -> Answer {
        let place = self.visible_place(call, route)?;
        Ok(Reply::json(200, self.place_json(place, self.caller(call, route)?)))
    }

    fn get_member(&self, call: &Call, route: &Route) -> Answer {
        let place = self.visible_place(call, route)?;
        let user = self.users.values().find(|user| user.id == route.item);
        let member = user.and_then(|user| Some((user, self.membership(user, place)?)));
        let (user, role) = member.ok_or_else(|| Reply::message(404, "404 Not found"))?;
        let mut body = user_json(user);
        body["access_level"] = json!(role as u8);
        Ok(Reply::json(200, body))
    }

    fn list_projects(&self, call: &Call, route: &Route) -> Answer {
        let user = self.caller(call, route)?;
        if route.place.is_none() {
            let only_internal = call.text("visibility").as_deref() == Some("internal");
            let rows = (0..self.places.len()).rev().filter(|&key| {
                let place = &self.places[key];
                place.kind == Kind::Project
                    && self.is_visible(user, key)
                    && (place.internal || !only_internal)
            });
            return Ok(self.page(call, rows.collect(), |key| self.place_json(key, None)));
        }
        let group = self.visible_place(call, route)?;
        let depth = |key: PlaceKey| self.places[key].path.matches('/').count();
        let rows = (0..self.places.len())
            .rev()
            .filter(|&key| self.places[key].kind == Kind::Project && self.contains(group, key))
            .filter(|&key| call.flag("include_subgroups") == Some(true) || depth(key) == depth(group) + 1)
            .filter(|&key| self.is_visible(user, key));
        Ok(self.page(call, rows.collect(), |key| self.place_json(key, None)))
    }

    fn place_json(&self, key: PlaceKey, viewer: Option<&User>) -> Value {
        let place = &self.places[key];
        let (parent, name) = place.path.rsplit_once('/').unwrap_or(("", &place.path));
        let visibility = if place.public {
            "public"
        } else if place.internal {
            "internal"
        } else {
            "private"
        };
        let mut body = json!({"id": place.id, "name": name, "path": name, "visibility": visibility});
        body["marked_for_deletion_on"] = json!(place.marked_for_deletion.then(|| Utc::now().date_naive()));
        if place.kind == Kind::Group {
            body["full_path"] = json!(place.path);
            body["web_url"] = json!(format!("{}/groups/{}", self.url, place.path));
            return body;
        }
        body["path_with_namespace"] = json!(place.path);
        body["web_url"] = json!(format!("{}/{}", self.url, place.path));
        let has_registry = !self.has(key, Setting::RegistryOff);
        body["container_registry_enabled"] = json!(has_registry);
        body["container_registry_access_level"] = json!(if has_registry { "enabled" } else { "disabled" });
        if let Some(registry) = &self.registry {
            body["container_registry_image_prefix"] =
                json!(format!("{registry}/{}", place.path.to_lowercase()));
        }
        if let Some(user) = viewer {
            let access = |role: Role| json!({"access_level": role as u8, "notification_level": 3});
            let inherited = self.by_path(parent).and_then(|group| self.membership(user, group));
            body["permissions"] = json!({
                "project_access": user.roles.get(&key).copied().map(access),
                "group_access": inherited.map(access),
            });
        }
        body
    }
}

/// The scopes of which a token needs one. None: any will do.
fn scopes_for(call: &Call, operation: Operation) -> Option<&'static [&'static str]> {
    use Operation::*;
    Some(match operation {
        GetApiToken => return None,
        RotateApiToken => &["api", "self_rotate"],
        GetUser => &["read_user", "api", "read_api"],
        GraphQl => &["api", "read_api"],
        CreateRunner => &["create_runner", "api"],
        // GitLab matches the routes of `manage_runner` against the whole path, relative root included.
        GetRunner if !call.path.starts_with("/api/") => &["api", "read_api"],
        UpdateRunner | DeleteRunner | ResetRunnerToken if !call.path.starts_with("/api/") => &["api"],
        GetRunner => &["manage_runner", "api", "read_api"],
        UpdateRunner | DeleteRunner | ResetRunnerToken => &["manage_runner", "api"],
        _ if call.is_read() => &["api", "read_api"],
        _ => &["api"],
    })
}

fn user_json(user: &User) -> Value {
    json!({"id": user.id, "username": format!("user{}", user.id), "state": "active"})
}
