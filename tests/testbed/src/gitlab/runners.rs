//! The runner routes.

use chrono::TimeDelta;
use serde_json::{Value, json};

use super::{
    Operation, Role,
    model::{Kind, PlaceKey, RunnerRow, State, User},
    route::Route,
    wire::{Answer, Call, Reply, timestamp},
};

const ONLINE_FOR: TimeDelta = TimeDelta::hours(2);

impl State {
    pub fn create_runner(&mut self, call: &Call, route: &Route) -> Answer {
        let user = self.signed_in(call, route)?;
        let denied = || Reply::message(403, "403 Forbidden - Insufficient permissions");
        let place = |kind, parameter: &str| {
            let id =
                call.text(parameter).ok_or_else(|| Reply::error(400, &format!("{parameter} is missing")))?;
            id.parse::<u64>().map_err(|_| Reply::error(400, &format!("{parameter} is invalid")))?;
            self.by_reference(kind, &id)
                .ok_or_else(|| Reply::message(400, "400 Bad request - Missing/invalid scope"))
        };
        let place = match call.text("runner_type").as_deref() {
            Some("instance_type") => None,
            Some("group_type") => Some(place(Kind::Group, "group_id")?),
            Some("project_type") => Some(place(Kind::Project, "project_id")?),
            Some(_) => return Err(Reply::error(400, "runner_type does not have a valid value")),
            None => return Err(Reply::error(400, "runner_type is missing")),
        };
        if !self.may_manage_runners(user, place) || place.is_some_and(|place| self.is_archived_group(place)) {
            return Err(denied());
        }
        let runner = with_settings(self.blank_runner(place), call)
            .map_err(|fault| Reply::message(400, &format!("400 Bad request - Tags list {fault}")))?;
        let index = self.add_runner(runner);
        Ok(Reply::json(201, registration_json(&self.runners[index])))
    }

    /// A project's or group's list also has the runners of the groups above, and the instance's.
    pub fn list_runners(&self, call: &Call, route: &Route) -> Answer {
        let place = match route.place {
            Some(_) => Some(self.place_for(call, route, Role::Maintainer)?),
            None => self.require_admin(call, route).map(|()| None)?,
        };
        let wanted_type = call.text("type");
        let rows = self
            .runners
            .iter()
            .filter(|runner| !runner.deleted)
            .filter(|runner| runner.place.zip(place).is_none_or(|(home, place)| self.contains(home, place)))
            .filter(|runner| wanted_type.as_ref().is_none_or(|wanted| wanted == self.runner_type(runner)));
        Ok(self.page(call, rows.collect(), |runner| self.runner_json(runner)))
    }

    pub fn get_runner(&self, call: &Call, route: &Route) -> Answer {
        Ok(self.runner_details(self.runner_index(call, route)?))
    }

    pub fn update_runner(&mut self, call: &Call, route: &Route) -> Answer {
        let index = self.runner_index(call, route)?;
        self.runners[index] = with_settings(self.runners[index].clone(), call)
            .map_err(|fault| Reply::json(400, json!({"message": {"tags_list": [fault]}})))?;
        Ok(self.runner_details(index))
    }

    pub fn delete_runner(&mut self, call: &Call, route: &Route) -> Answer {
        let index = self.runner_index(call, route)?;
        self.runners[index].deleted = true;
        Ok(Reply::empty(204))
    }

    pub fn reset_runner_token(&mut self, call: &Call, route: &Route) -> Answer {
        let index = self.runner_index(call, route)?;
        self.renew_runner_token(index);
        let runner = &self.runners[index];
        let expiry = runner.token_expires_at.map(timestamp);
        Ok(Reply::json(201, json!({"token": runner.token, "token_expires_at": expiry})))
    }

    pub fn verify_runner(&self, call: &Call, route: &Route) -> Answer {
        Ok(Reply::json(200, registration_json(&self.runners[self.runner_index(call, route)?])))
    }

    pub fn blank_runner(&self, place: Option<PlaceKey>) -> RunnerRow {
        RunnerRow {
            id: self.runners.len() as u64 + 1,
            place,
            token: String::new(),
            token_expires_at: None,
            description: String::new(),
            tags: Vec::new(),
            run_untagged: true,
            locked: false,
            protected: false,
            paused: false,
            contacted_at: None,
            deleted: false,
        }
    }

    pub fn add_runner(&mut self, runner: RunnerRow) -> usize {
        self.runners.push(runner);
        self.renew_runner_token(self.runners.len() - 1);
        self.runners.len() - 1
    }

    pub fn renew_runner_token(&mut self, index: usize) {
        let place = self.runners[index].place;
        let lifetime = place.and_then(|place| self.runner_token_lifetimes.get(&place).copied());
        self.runners[index].token_expires_at = lifetime.map(|lifetime| self.now(place) + lifetime);
        self.runners[index].token = self.new_secret("glrt-");
    }

    /// The runner that a call means and may touch: by its own token, or by id with an API token.
    fn runner_index(&self, call: &Call, route: &Route) -> Result<usize, Reply> {
        use Operation::*;
        if matches!(route.operation, VerifyRunner | RotateOwnRunnerToken | UnregisterRunner) {
            let token = call.text("token").ok_or_else(|| Reply::error(400, "token is missing"))?;
            let accepts = |runner: &RunnerRow| {
                let unexpired = runner.token_expires_at.is_none_or(|expiry| expiry > self.now(runner.place));
                !runner.deleted && runner.token == token && unexpired
            };
            return self.runners.iter().position(accepts).ok_or_else(Reply::forbidden);
        }
        let user = self.signed_in(call, route)?;
        let index = self.runners.iter().position(|runner| runner.id == route.item && !runner.deleted);
        let index = index.ok_or_else(|| self.no_such_runner(user))?;
        let place = self.runners[index].place;
        let allowed = match route.operation {
            GetRunner => self.may_read_runner(user, &self.runners[index]),
            _ => self.may_manage_runners(user, place),
        };
        if allowed { Ok(index) } else { Err(Reply::message(403, "403 Forbidden - No access granted")) }
    }

    pub fn may_read_runner(&self, user: &User, runner: &RunnerRow) -> bool {
        runner.place.is_none_or(|place| self.role(user, place) >= Some(Role::Maintainer))
    }

    fn may_manage_runners(&self, user: &User, place: Option<PlaceKey>) -> bool {
        place.map_or(self.is_admin(user), |place| {
            let needed = if self.places[place].kind == Kind::Group { Role::Owner } else { Role::Maintainer };
            self.role(user, place) >= Some(needed)
        })
    }

    fn runner_type(&self, runner: &RunnerRow) -> &'static str {
        match runner.place.map(|place| self.places[place].kind) {
            Some(Kind::Project) => "project_type",
            Some(Kind::Group) => "group_type",
            None => "instance_type",
        }
    }

    fn runner_json(&self, runner: &RunnerRow) -> Value {
        let online = runner.contacted_at.map(|at| self.now(runner.place) - at < ONLINE_FOR);
        let status = online.map_or("never_contacted", |online| if online { "online" } else { "offline" });
        json!({
            "id": runner.id, "description": runner.description, "active": !runner.paused,
            "paused": runner.paused, "is_shared": runner.place.is_none(),
            "runner_type": self.runner_type(runner), "name": null, "online": online, "status": status,
        })
    }

    fn runner_details(&self, index: usize) -> Reply {
        let runner = &self.runners[index];
        let mut body = self.runner_json(runner);
        body["tag_list"] = json!(runner.tags);
        body["run_untagged"] = json!(runner.run_untagged);
        body["locked"] = json!(runner.locked);
        body["access_level"] = json!(if runner.protected { "ref_protected" } else { "not_protected" });
        Reply::json(200, body)
    }
}

/// Applies the settings that the call names. The error is what is wrong with the list of tags.
fn with_settings(mut runner: RunnerRow, call: &Call) -> Result<RunnerRow, &'static str> {
    runner.description = call.text("description").unwrap_or(runner.description);
    runner.tags = call.list("tag_list").unwrap_or(runner.tags);
    runner.tags.sort();
    runner.tags.dedup();
    runner.run_untagged = call.flag("run_untagged").unwrap_or(runner.run_untagged);
    runner.locked = call.flag("locked").unwrap_or(runner.locked);
    runner.paused = call.flag("paused").unwrap_or(runner.paused);
    runner.protected = call.text("access_level").map_or(runner.protected, |level| level == "ref_protected");
    if runner.tags.is_empty() && !runner.run_untagged {
        return Err("can not be empty when runner is not allowed to pick untagged jobs");
    }
    Ok(runner)
}

fn registration_json(runner: &RunnerRow) -> Value {
    json!({"id": runner.id, "token": runner.token, "token_expires_at": runner.token_expires_at.map(timestamp)})
}
