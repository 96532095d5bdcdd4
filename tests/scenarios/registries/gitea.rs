//! A real Gitea, for the `secret` source, the probe and the doctor.

use testbed::Registry;
use testbed::prelude::*;

use super::{credential, fails, works};
use crate::credential::app::{mentions, reports, same};

pub fn scenarios() -> Vec<Scenario> {
    let with_gitea = |scenario: Scenario| scenario.full_only().needs([Program::Gitea]);
    vec![
        with_gitea(Scenario::shared(a_copied_token_pulls_and_a_dead_one_is_named).with_nodes()),
        with_gitea(Scenario::shared(a_dead_token_is_refused_where_basic_log_ins_are_off)),
    ]
}

struct Gitea {
    w: World,
    registry: Registry,
    home: std::path::PathBuf,
}

impl Gitea {
    /// It has the private users `shop` and `bank`. `service` holds more settings for the section of that name.
    async fn start(w: &World, service: &str) -> Result<Self> {
        let (home, address) = (w.state_dir("gitea")?, w.free_address()?);
        let (host, ip, port) = (format!("{}:{}", w.host(), address.port()), address.ip(), address.port());
        std::fs::write(home.join("cert.pem"), w.cert_pem())?;
        std::fs::write(home.join("key.pem"), w.key_pem())?;
        let dir = home.display();
        let config = format!(
            "I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
             [server]
             PROTOCOL = https
             HTTP_ADDR = {ip}
             HTTP_PORT = {port}
             ROOT_URL = https://{host}/
             CERT_FILE = {dir}/cert.pem
             KEY_FILE = {dir}/key.pem
             DISABLE_SSH = true
             [database]
             DB_TYPE = sqlite3
             [security]
             INSTALL_LOCK = true
             [cron.update_checker]
             ENABLED = false
             [service]
             DEFAULT_USER_VISIBILITY = private
             {service}"
        );
        std::fs::write(home.join("app.ini"), config)?;
        let gitea = || command(w, &home);
        gitea().arg("migrate").run().await?;
        for user in ["shop", "bank"] {
            let create = gitea().args([
                "admin",
                "user",
                "create",
                "--random-password",
                "--must-change-password=false",
            ]);
            create.flag("username", user).flag("email", format!("{user}@example.test")).run().await?;
        }
        let process = gitea().arg("web").spawn(home.join("gitea.log"))?;
        let realm = format!("https://{host}/v2/token");
        process.until("Gitea answers", async || Ok(w.http().get(&realm).send().await?)).await?;
        Ok(Self { registry: Registry::served_by(w, process, host, realm), w: w.clone(), home })
    }

    async fn token(&self, user: &str, scope: &str) -> Result<Login> {
        let generate = command(&self.w, &self.home).args(["admin", "user", "generate-access-token", "--raw"]);
        let token =
            generate.flag("username", user).flag("token-name", scope).flag("scopes", scope).run().await?;
        // Run as root, it prints a warning first.
        let token = token.lines().last().context("Gitea printed no token")?;
        self.w.secret(token);
        Ok(Login::new(user, token))
    }
}

fn command(w: &World, home: &std::path::Path) -> Cmd {
    let gitea = w.command(Program::Gitea).env("HOME", home).env("GITEA_WORK_DIR", home);
    gitea.flag("config", home.join("app.ini"))
}

async fn a_copied_token_pulls_and_a_dead_one_is_named(w: World) -> Result<()> {
    let (shop, gitea) = (w.namespace("shop").await?, Gitea::start(&w, "").await?);
    let (registry, host) = (&gitea.registry, gitea.registry.host());
    let image = registry.push("shop/app", &gitea.token("shop", "write:package").await?).await?;
    let foreign = registry.push("bank/app", &gitea.token("bank", "write:package").await?).await?;
    let reader = gitea.token("shop", "read:package").await?;
    w.pull_secret(&shop, "by-hand", host, &reader).await?;
    let spec = json!({"source": {"secret": {"name": "by-hand"}}, "verify": {"images": [image]}});
    let resource = credential(&w, &shop, "gitea", spec).await?;
    works(&resource).await?;
    w.run_pod(&shop, "app", &image, None, json!({})).await?.running().await?;

    w.pull_secret(&shop, "by-hand", host, &gitea.token("shop", "read:user").await?).await?;
    fails(&resource, "LoginRefused", &["held back", "no scope to read images"]).await?;
    same(w.login(&shop, "gitea").await?, reader.clone())?;
    w.pull_secret(&shop, "by-hand", host, &reader).await?;

    // Gitea answers a plain 401 for a repository that a good log-in may not read.
    w.run_pod(&shop, "foreign", &foreign, None, json!({})).await?.failing_to_pull().await?;
    reports(&resource, "PodsPulling", "PullDenied", &[]).await?;
    let doctor = w.regcred().args(["doctor", "foreign", "-n", &shop, "--ca-file"]).arg(w.ca_file());
    mentions(&doctor.output().await?.stdout, &["PullDenied", "bank/app"])
}

async fn a_dead_token_is_refused_where_basic_log_ins_are_off(w: World) -> Result<()> {
    let (shop, gitea) =
        (w.namespace("shop").await?, Gitea::start(&w, "ENABLE_BASIC_AUTHENTICATION = false").await?);
    let (host, reader) = (gitea.registry.host(), gitea.token("shop", "read:package").await?);
    w.pull_secret(&shop, "by-hand", host, &reader).await?;
    let resource = credential(&w, &shop, "gitea", json!({"source": {"secret": {"name": "by-hand"}}})).await?;
    works(&resource).await?;
    w.pull_secret(&shop, "by-hand", host, &Login::new("shop", "0".repeat(40))).await?;
    fails(&resource, "LoginRefused", &["held back"]).await?;
    same(w.login(&shop, "gitea").await?, reader)
}
