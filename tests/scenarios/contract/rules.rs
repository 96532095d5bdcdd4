//! The double's rules that take several users or an administrator's settings. They follow GitLab's source
//! and documentation, and have no run against a real one.

use reqwest::{Method, RequestBuilder};
use testbed::gitlab::{Fault, RateLimit, Role};
use testbed::prelude::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::alone(roles_and_scopes_decide_who_may_mint),
        Scenario::alone(a_moved_project_redirects_reads_and_refuses_writes),
        Scenario::alone(maintenance_and_rate_limits_say_how_long_to_wait),
        Scenario::alone(graphql_shows_the_start_of_a_runners_token_to_its_maintainers),
        Scenario::alone(failed_logins_get_an_address_banned),
        Scenario::alone(the_dependency_proxy_checks_a_group_token_at_each_request),
    ]
}

struct Caller {
    site: Site,
    gitlab: GitLab,
}

impl Caller {
    async fn new(site: Site) -> Result<Self> {
        let gitlab = super::start(&site, "", Some("registry.test")).await?;
        gitlab.project("team/app");
        Ok(Self { site, gitlab })
    }

    fn call(&self, method: Method, path: &str) -> RequestBuilder {
        self.site.http().request(method, format!("{}{path}", self.gitlab.url()))
    }

    fn mint(&self, owner: &str, token: &str) -> RequestBuilder {
        let call = self.call(Method::POST, &format!("/api/v4/{owner}/deploy_tokens")).bearer_auth(token);
        call.json(&json!({"name": "test", "scopes": ["read_registry"]}))
    }

    fn log_in(&self, service: &str, username: &str, password: &str) -> RequestBuilder {
        self.call(Method::GET, &format!("/jwt/auth?service={service}")).basic_auth(username, Some(password))
    }
}

/// `words` may stand in a header or in the body.
async fn expect(call: RequestBuilder, status: u16, words: &str) -> Result<()> {
    let reply = call.send().await?;
    let (code, headers) = (reply.status(), format!("{:?}", reply.headers()));
    let all = format!("{headers} {}", reply.text().await?);
    ensure!(code == status && all.contains(words), "expected {status} with {words:?}, got {code} {all}");
    Ok(())
}

async fn graphql_shows_the_start_of_a_runners_token_to_its_maintainers(site: Site) -> Result<()> {
    let caller = Caller::new(site).await?;
    let runner = caller.gitlab.add_runner("team/app", "");
    let query = format!(r#"query {{ runner(id: "gid://gitlab/Ci::Runner/{}") {{ shortSha }} }}"#, runner.id);
    let shown = format!(r#""shortSha":"{}""#, &runner.token["glrt-".len()..][..8]);
    for (role, scope, status, words) in [
        (Role::Maintainer, "read_api", 200, &*shown),
        (Role::Developer, "api", 200, r#""runner":null"#),
        (Role::Maintainer, "manage_runner", 401, "Invalid token"),
    ] {
        let token = caller.gitlab.api_token("team/app", role, &[scope]);
        let call = caller.call(Method::POST, "/api/graphql").bearer_auth(token);
        expect(call.json(&json!({"query": query})), status, words).await?;
    }
    Ok(())
}

async fn roles_and_scopes_decide_who_may_mint(site: Site) -> Result<()> {
    let caller = Caller::new(site).await?;
    let gitlab = &caller.gitlab;
    gitlab.group("other");
    let owner_with = |change: fn(&GitLab, &str)| {
        let token = gitlab.api_token("team", Role::Owner, &["api"]);
        change(gitlab, &token);
        token
    };
    let (project, group) = ("projects/team%2Fapp", "groups/team");
    for (owner, token, status, words) in [
        (project, gitlab.api_token("team", Role::Maintainer, &["api"]), 201, "gldt-"),
        (project, gitlab.api_token("team", Role::Developer, &["api"]), 403, "403 Forbidden"),
        (project, gitlab.api_token("team", Role::Owner, &["read_api"]), 403, "insufficient_scope"),
        (project, gitlab.api_token("other", Role::Owner, &["api"]), 404, "404 Project Not Found"),
        (project, gitlab.start_job("team/app"), 401, "401 Unauthorized"),
        (group, gitlab.api_token("team", Role::Maintainer, &["api"]), 403, "403 Forbidden"),
        (group, owner_with(GitLab::make_fine_grained), 201, "gldt-"),
        (group, owner_with(GitLab::expire_api_token), 401, "Token is expired."),
        (group, owner_with(GitLab::revoke_api_token), 401, "Token was revoked."),
        (group, owner_with(GitLab::block_user), 403, "403 Forbidden - "),
        ("projects/team/app", gitlab.admin_token(&["api"]), 404, r#"{"error":"404 Not Found"}"#),
    ] {
        expect(caller.mint(owner, &token), status, words).await?;
    }
    Ok(())
}

async fn a_moved_project_redirects_reads_and_refuses_writes(site: Site) -> Result<()> {
    let caller = Caller::new(site).await?;
    let token = caller.gitlab.api_token("team", Role::Owner, &["api"]);
    caller.gitlab.rename("team", "crew");
    let read = |path| caller.call(Method::GET, path).bearer_auth(&token);
    expect(read("/api/v4/projects/team%2Fapp"), 301, "/api/v4/projects/1\"").await?;
    expect(read("/api/v4/groups/team"), 404, "404 Group Not Found").await?;
    expect(caller.mint("projects/team%2Fapp", &token), 405, "moved projects").await?;
    expect(caller.mint("projects/1", &token), 201, "gldt-").await
}

async fn maintenance_and_rate_limits_say_how_long_to_wait(site: Site) -> Result<()> {
    let caller = Caller::new(site).await?;
    let token = caller.gitlab.api_token("team", Role::Owner, &["api"]);
    let call = |method, path| caller.call(method, path).bearer_auth(&token);
    let maintenance = caller.gitlab.break_api("team", Fault::Maintenance);
    expect(caller.mint("projects/1", &token), 503, r#""retry-after": "900""#).await?;
    expect(call(Method::DELETE, "/api/v4/projects/1/deploy_tokens/1"), 301, "location").await?;
    expect(call(Method::GET, "/api/v4/projects/1"), 200, "team/app").await?;
    drop(maintenance);

    // Only the limit with the fewest calls left is announced, and always by the minute.
    caller.gitlab.limit_rate(&token, &RateLimit::FREE);
    expect(caller.mint("projects/1", &token), 201, r#""ratelimit-limit": "100""#).await?;
    caller.gitlab.limit_rate(&token, &[RateLimit { calls: 1, seconds: 1 << 32 }, RateLimit::FREE[1]]);
    expect(caller.mint("projects/1", &token), 201, r#""ratelimit-limit": "1""#).await?;
    expect(caller.mint("projects/1", &token), 429, "retry-after").await
}

async fn failed_logins_get_an_address_banned(site: Site) -> Result<()> {
    let caller = Caller::new(site).await?;
    let token = caller.gitlab.add_deploy_token("team/app", "test", &["read_registry"], None);
    caller.gitlab.ban_failed_logins(2, secs(3600));
    let (good, bad) = ((&*token.username, &*token.password), (&*token.username, "wrong"));
    let old_job = ("gitlab-ci-token", "finished");
    // A success resets the count, and job tokens never count.
    for ((username, password), status) in [
        (bad, 401),
        (good, 200),
        (bad, 401),
        (old_job, 401),
        (good, 200),
        (bad, 401),
        (bad, 401),
        (good, 403),
    ] {
        expect(caller.log_in("container_registry", username, password), status, "").await?;
    }
    Ok(())
}

async fn the_dependency_proxy_checks_a_group_token_at_each_request(site: Site) -> Result<()> {
    let caller = Caller::new(site).await?;
    let pair = ["read_virtual_registry", "write_virtual_registry"];
    expect(caller.call(Method::GET, "/v2/"), 401, "dependency_proxy").await?;
    for (owner, scopes) in [("team/app", &pair[..]), ("team", &pair[..1])] {
        let token = caller.gitlab.add_deploy_token(owner, "test", scopes, None);
        expect(caller.log_in("dependency_proxy", &token.username, &token.password), 403, "access forbidden")
            .await?;
    }
    let token = caller.gitlab.add_deploy_token("team", "test", &pair, None);
    let reply: Value =
        caller.log_in("dependency_proxy", &token.username, &token.password).send().await?.json().await?;
    let ping = || caller.call(Method::GET, "/v2/").bearer_auth(text(&reply["token"]));
    expect(ping(), 200, "").await?;
    caller.gitlab.revoke_deploy_token(token.id);
    expect(ping(), 401, "dependency_proxy").await
}
