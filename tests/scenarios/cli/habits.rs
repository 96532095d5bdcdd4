//! What every command shares, seen without a cluster.

use std::{io::pipe, os::unix::fs::symlink, process::Command};

use axum::{Json, Router, http::HeaderMap, http::StatusCode, routing::any};
use base64::{Engine, prelude::BASE64_STANDARD};
use testbed::prelude::*;
use testbed::vendors::{Endpoint, jwt};

use super::expect;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::alone(every_command_has_an_example_and_is_completed),
        Scenario::alone(works_as_a_kubectl_plugin).needs([Program::Kubectl]),
        Scenario::alone(says_why_it_cannot_reach_the_cluster),
        Scenario::alone(an_odd_kubeconfig_connects_or_says_why_not),
        Scenario::alone(a_due_openid_connect_token_is_renewed),
        Scenario::alone(an_error_names_the_proxy_that_was_used),
        Scenario::alone(a_closed_pipe_is_no_error),
        Scenario::alone(a_token_in_an_argument_is_refused_unseen),
    ]
}

async fn every_command_has_an_example_and_is_completed(site: Site) -> Result<()> {
    let help = site.regcred().arg("--help").run().await?;
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands: Vec<&str> = listed.map_while(|line| line.split_whitespace().next()).collect();
    ensure!(commands.contains(&"uninstall"), "{help}");
    for (shell, opening) in [("zsh", "#compdef regcred"), ("fish", "complete -c regcred")] {
        let words: Vec<&str> = commands.iter().copied().chain([opening, "skip-gitlab"]).collect();
        expect(site.regcred().args(["completion", shell]), 0, &words).await?;
    }
    for command in commands.into_iter().filter(|command| *command != "help") {
        let help = site.regcred().args([command, "--help"]).run().await?;
        let examples = help.split_once("\nExample").map_or("", |(_, examples)| examples);
        ensure!(examples.contains(&format!("regcred {command}")), "{command} has no example:\n{help}");
    }
    Ok(())
}

async fn works_as_a_kubectl_plugin(site: Site) -> Result<()> {
    let bin = site.state_dir("bin")?;
    for name in ["kubectl-regcred", "kubectl_complete-regcred"] {
        symlink(testbed::regcred_binary(), bin.join(name))?;
    }
    let path = format!("{}:{}", bin.display(), std::env::var("PATH")?);
    let kubectl = |line: &str| site.command(Program::Kubectl).env("PATH", &path).args(line.split(' '));
    expect(kubectl("regcred status --help"), 0, &["Usage: kubectl regcred status"]).await?;
    let create = kubectl("regcred -n shop create app --project team/app --dry-run");
    expect(create, 0, &["namespace: shop", "kubectl regcred set-token app -n shop"]).await?;
    expect(kubectl("__complete regcred rot"), 0, &["rotate\t"]).await?;
    expect(kubectl("__complete regcred rotate --rev"), 0, &["--revoke\t"]).await?;

    let script = site.regcred().args(["completion", "bash"]).run().await?;
    let press_tab =
        "COMP_WORDS=(regcred set-t); COMP_CWORD=1; _regcred regcred set-t regcred; echo ${COMPREPLY[@]}";
    let completed = Cmd::new("bash").stdin(format!("{script}\n{press_tab}")).run().await?;
    ensure!(completed.trim() == "set-token", "bash completes to {completed:?}");
    Ok(())
}

async fn says_why_it_cannot_reach_the_cluster(site: Site) -> Result<()> {
    let mute = site.listener()?;
    let (hangs, refuses) = (mute.local_addr()?, site.free_address()?);
    let file = site.dir().join("kubeconfig");
    let status = |flags: &str| site.regcred().env("KUBECONFIG", &file).args(flags.split(' '));
    expect(status("status"), 2, &["cannot read the kubeconfig", "--kubeconfig"]).await?;

    site.secret("a-token-in-a-broken-file");
    std::fs::write(&file, "users:\n- user: {token: a-token-in-a-broken-file\n")?;
    for (command, code) in [("status", 2), ("run", 1)] {
        let output = expect(status(command), code, &["the kubeconfig is not valid"]).await?;
        ensure!(!output.stderr.contains("a-token"));
    }

    let cluster = |name, address| json!({"name": name, "cluster": {"server": format!("http://{address}")}});
    let context = |name| json!({"name": name, "context": {"cluster": name, "user": "me"}});
    let config = json!({
        "clusters": [cluster("hangs", hangs), cluster("refuses", refuses)],
        "contexts": [context("hangs"), context("refuses")],
        "users": [{"name": "me", "user": {}}],
    });
    std::fs::write(&file, config.to_string())?;
    expect(status("status"), 2, &["no current context", "hangs, refuses"]).await?;
    expect(status("status --context prod"), 2, &["no context \"prod\"", "hangs, refuses"]).await?;
    expect(status("--context refuses status"), 2, &[&refuses.to_string(), "refused"]).await?;
    let impatient = status("rotate app --context hangs --request-timeout 200ms");
    expect(impatient, 1, &["did not answer in 200ms", "--request-timeout"]).await?;
    Ok(())
}

fn kubeconfig(cluster: Value, user: Value) -> Value {
    json!({
        "clusters": [{"name": "a", "cluster": cluster}], "users": [{"name": "a", "user": user}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}], "current-context": "a",
    })
}

/// A user whose client certificate says that it is of X.509 version 1, which is all that the TLS library looks at.
fn user_of_version_1() -> Result<Value> {
    const VERSION_3: [u8; 5] = [0xa0, 3, 2, 1, 2];
    let made = rcgen::generate_simple_self_signed(["admin".to_owned()])?;
    let mut der = made.cert.der().to_vec();
    let at = der.windows(VERSION_3.len()).position(|it| it == VERSION_3).context("it has no version")?;
    der[at + VERSION_3.len() - 1] = 0;
    let pem =
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", BASE64_STANDARD.encode(der));
    let [certificate, key] = [pem, made.signing_key.serialize_pem()].map(|it| BASE64_STANDARD.encode(it));
    Ok(json!({"client-certificate-data": certificate, "client-key-data": key}))
}

async fn an_odd_kubeconfig_connects_or_says_why_not(site: Site) -> Result<()> {
    let (closed, path) = (site.free_address()?, |name: &str| site.dir().join(name).display().to_string());
    let config =
        |cluster, user| kubeconfig(merged(json!({"server": format!("https://{closed}")}), cluster), user);
    let status = |before: &str, config: Value| {
        std::fs::write(path("kubeconfig"), config.to_string())?;
        anyhow::Ok(site.regcred().arg("status").env("KUBECONFIG", format!("{before}{}", path("kubeconfig"))))
    };
    // A refused connection shows that the file was understood.
    std::fs::write(path("first"), r#"current-context: """#)?;
    for before in ["missing", "first"].map(|name| format!("{}:", path(name))) {
        expect(status(&before, config(json!({}), json!({})))?, 2, &[&closed.to_string(), "refused"]).await?;
    }
    let no_scheme = config(json!({"server": format!("localhost:{}", closed.port())}), json!({}));
    expect(status("", no_scheme)?, 2, &["does not start with https://"]).await?;
    site.secret("a2V5LW1hdGVyaWFs");
    let wrapped =
        json!({"client-certificate-data": "Y2Vy\ndA==", "client-key-data": "a2V5LW1hdGVyaWFs\nIQ=="});
    let output = expect(status("", config(json!({}), wrapped))?, 2, &["kubectl config view --raw"]).await?;
    ensure!(!output.stderr.contains("a2V5"), "{}", output.stderr);
    expect(status("", config(json!({}), user_of_version_1()?))?, 2, &["version 1", "kubectl create token"])
        .await?;

    let proxy = tokio::net::TcpListener::from_std(site.listener()?)?;
    let socks = config(json!({"proxy-url": format!("socks5://{}", proxy.local_addr()?)}), json!({}));
    let greeting =
        async { anyhow::Ok(tokio::io::AsyncReadExt::read_u8(&mut proxy.accept().await?.0).await?) };
    tokio::select! {
        version = greeting => ensure!(version? == 5, "that is no SOCKS5 greeting"),
        output = status("", socks)?.output() => bail!("it never called the proxy: {}", output?.stderr),
    }
    Ok(())
}

async fn a_due_openid_connect_token_is_renewed(site: Site) -> Result<()> {
    let [due, fresh] = [-60, 3600].map(|life| jwt(json!({"exp": chrono::Utc::now().timestamp() + life})));
    [&due, &fresh, "the-refresh-token"].iter().for_each(|it| site.secret(it));
    let (provider, cluster) = (Endpoint::any(&site)?, Endpoint::any(&site)?);
    let [issuer, server] = [&provider, &cluster].map(|it| format!("https://{}", it.host()));

    let (discovery, tokens) =
        (json!({"token_endpoint": format!("{issuer}/token")}), json!({"id_token": fresh}));
    let routes = Router::new().route("/.well-known/openid-configuration", any(Json(discovery)));
    let provider = provider.serve(routes.route("/token", any(Json(tokens))))?;
    // A cluster without regcred answers 404 to someone whom it knows.
    let bearer = format!("Bearer {fresh}");
    let _cluster = cluster.serve(Router::new().fallback(async move |headers: HeaderMap| {
        let is_known = headers.get("authorization").is_some_and(|it| *it == bearer);
        if is_known { StatusCode::NOT_FOUND } else { StatusCode::UNAUTHORIZED }
    }))?;

    let oidc = json!({
        "id-token": due, "refresh-token": "the-refresh-token", "idp-issuer-url": issuer,
        "client-id": "kubectl", "client-secret": "public",
    });
    let cluster = json!({"server": server, "certificate-authority": site.ca_file()});
    let file = site.state_dir("oidc")?.join("kubeconfig");
    std::fs::write(
        &file,
        kubeconfig(cluster, json!({"auth-provider": {"name": "oidc", "config": oidc}})).to_string(),
    )?;
    let status =
        || site.regcred().arg("status").env("KUBECONFIG", &file).env("SSL_CERT_FILE", site.ca_file());
    expect(status(), 2, &["regcred is not installed"]).await?;
    provider.fail_with(Some((400, r#"{"error": "invalid_grant"}"#)));
    expect(status(), 2, &["OpenID Connect token cannot be renewed", "400", "log in again"]).await.map(drop)
}

async fn an_error_names_the_proxy_that_was_used(site: Site) -> Result<()> {
    let source =
        json!({"url": "https://gitlab.test", "project": "team/app", "apiTokenSecretRef": {"name": "api"}});
    let resource = crate::credential::app::manifest("shop", "app", json!({"source": {"gitlab": source}}));
    let secret = crate::credential::app::secret("shop", "api", "Opaque", &[("token", b"glpat-made-up")]);
    let proxy = site.free_address()?.to_string();
    let check = site.regcred().args(["check", "-f", "-"]).stdin(format!("{resource}\n{secret}\n"));
    let check = check.env("HTTPS_PROXY", format!("http://{proxy}")).env("NO_PROXY", "*.test");
    expect(check, 1, &[&proxy, "HTTPS_PROXY", "NO_PROXY"]).await.map(drop)
}

async fn a_closed_pipe_is_no_error(_: Site) -> Result<()> {
    for line in ["crds", "completion zsh", "--help"] {
        let (reader, writer) = pipe()?;
        drop(reader);
        let output = Command::new(testbed::regcred_binary()).args(line.split(' ')).stdout(writer).output()?;
        ensure!(output.status.success() && output.stderr.is_empty(), "{line}: {output:?}");
    }
    Ok(())
}

async fn a_token_in_an_argument_is_refused_unseen(site: Site) -> Result<()> {
    let token = format!("glpat-{}", "k".repeat(20));
    let output = expect(site.regcred().args(["set-token", "app", &token]), 2, &["prompt or stdin"]).await?;
    ensure!(!output.stderr.contains(&token));
    Ok(())
}
