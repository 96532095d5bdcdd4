//! `/api/graphql`, as far as `runner(id:)` and its `shortSha`.

use serde_json::{Value, json};

use super::{
    model::State,
    route::Route,
    wire::{Answer, Call, Reply},
};

const SHORT_SHA_LENGTH: usize = 8;

impl State {
    /// An error in a query is a 200, and what the caller may not read is null.
    pub fn graphql(&self, call: &Call, route: &Route) -> Answer {
        let error = |status, message: &str| Reply::json(status, json!({"errors": [{"message": message}]}));
        let user = self.caller(call, route).map_err(|_| error(401, "Invalid token"))?;
        let query: String = call.text("query").unwrap_or_default().split_whitespace().collect();
        let id = runner_in(&query).ok_or_else(|| error(200, "The double does not know this query"))?;
        let runner = self.runners.iter().find(|runner| runner.id == id && !runner.deleted);
        let runner = runner.filter(|runner| user.is_some_and(|user| self.may_read_runner(user, runner)));
        let fields = runner.map_or(
            Value::Null,
            |runner| json!({"shortSha": runner.token.trim_start_matches("glrt-")[..SHORT_SHA_LENGTH]}),
        );
        Ok(Reply::json(200, json!({"data": {"runner": fields}})))
    }
}

fn runner_in(query: &str) -> Option<u64> {
    let selection = query.strip_prefix("query").unwrap_or(query);
    let id = selection.strip_prefix(r#"{runner(id:"gid://gitlab/Ci::Runner/"#)?;
    id.strip_suffix(r#""){shortSha}}"#)?.parse().ok()
}
