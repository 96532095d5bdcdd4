//! What a request asks for, and whom it concerns.

use super::{
    Operation,
    model::{Kind, PlaceKey, State},
    wire::Call,
};

pub struct Route {
    pub operation: Operation,
    /// The kind and the `:id` of a route under `/projects` or `/groups`.
    pub place: Option<(Kind, String)>,
    /// The id of the deploy token, member or runner; 0 where the route has none.
    pub item: u64,
}

impl Route {
    pub fn of(call: &Call, root: &str) -> Self {
        let plain = |operation| Self { operation, place: None, item: 0 };
        // Docker clients know nothing of a relative root.
        if call.path == "/v2" || call.path.starts_with("/v2/") {
            return plain(Operation::DependencyProxy);
        }
        let segments = call.segments(root).unwrap_or_default();
        let segments: Vec<&str> = segments.iter().map(String::as_str).collect();
        let route = match (call.method.as_str(), segments.as_slice()) {
            ("GET", ["jwt", "auth"]) => Some(plain(Operation::Login)),
            ("GET" | "POST", ["api", "graphql"]) => Some(plain(Operation::GraphQl)),
            (method, ["api", "v4", rest @ ..]) => {
                Self::of_api(method, rest).or(Some(plain(Operation::NoSuchApi)))
            }
            ("GET", [path @ .., "info", "refs"]) | ("POST", [path @ .., "git-upload-pack"]) => {
                let place = path.join("/").strip_suffix(".git").map(|path| (Kind::Project, path.to_owned()));
                place.is_some().then_some(Self { operation: Operation::GitFetch, place, item: 0 })
            }
            _ => None,
        };
        route.unwrap_or(plain(Operation::NoSuchPage))
    }

    fn of_api(method: &str, segments: &[&str]) -> Option<Self> {
        use Operation::*;
        let (place, rest) = match segments {
            ["projects", id, rest @ ..] => (Some((Kind::Project, id.to_string())), rest),
            ["groups", id, rest @ ..] => (Some((Kind::Group, id.to_string())), rest),
            rest => (None, rest),
        };
        let (operation, item) = match (place.as_ref().map(|(kind, _)| kind), method, rest) {
            (Some(_), "GET", []) => (GetOwner, "0"),
            (Some(Kind::Group) | None, "GET", ["projects"]) => (ListProjects, "0"),
            (Some(Kind::Project), "GET", ["packages", "helm", ..]) => (HelmFetch, "0"),
            (Some(_), "GET", ["members", "all", id]) => (GetMember, *id),
            (Some(_), "GET", ["deploy_tokens"]) => (ListDeployTokens, "0"),
            (Some(_), "POST", ["deploy_tokens"]) => (CreateDeployToken, "0"),
            (Some(_), "GET", ["deploy_tokens", id]) => (GetDeployToken, *id),
            (Some(_), "DELETE", ["deploy_tokens", id]) => (DeleteDeployToken, *id),
            (Some(_), "GET", ["runners"]) | (None, "GET", ["runners", "all"]) => (ListRunners, "0"),
            (None, "GET", ["deploy_tokens"]) => (ListDeployTokens, "0"),
            (None, "GET", ["user"]) => (GetUser, "0"),
            (None, "GET", ["personal_access_tokens", "self"]) => (GetApiToken, "0"),
            (None, "POST", ["personal_access_tokens", "self", "rotate"]) => (RotateApiToken, "0"),
            (None, "POST", ["user", "runners"]) => (CreateRunner, "0"),
            (None, "POST", ["runners", "verify"]) => (VerifyRunner, "0"),
            (None, "POST", ["runners", "reset_authentication_token"]) => (RotateOwnRunnerToken, "0"),
            (None, "DELETE", ["runners"]) => (UnregisterRunner, "0"),
            (None, "GET", ["runners", id]) => (GetRunner, *id),
            (None, "PUT", ["runners", id]) => (UpdateRunner, *id),
            (None, "DELETE", ["runners", id]) => (DeleteRunner, *id),
            (None, "POST", ["runners", id, "reset_authentication_token"]) => (ResetRunnerToken, *id),
            _ => return None,
        };
        Some(Self { operation, place, item: item.parse().ok()? })
    }

    /// The project or group that the request names, or else the one that its credential was made for.
    pub fn concerns(&self, call: &Call, state: &State) -> Option<PlaceKey> {
        let named = || {
            let (kind, reference) = self.place.as_ref()?;
            state.by_reference(*kind, reference).or_else(|| state.by_former_path(reference))
        };
        let by_password = || {
            let (_, password) = call.basic()?;
            let token = state.deploy_tokens.iter().rfind(|token| token.password == password);
            token.map(|token| token.place).or_else(|| state.jobs.get(&password).copied())
        };
        let by_scope = || state.by_repository(call.text("scope")?.split(':').nth(1)?);
        let by_runner_token = || {
            let token = call.text("token")?;
            state.runners.iter().find(|runner| runner.token == token)?.place
        };
        let by_api_token = || state.users.get(call.api_token()?)?.home;
        named().or_else(by_password).or_else(by_scope).or_else(by_runner_token).or_else(by_api_token)
    }
}
