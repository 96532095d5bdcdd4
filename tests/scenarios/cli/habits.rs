//! What every command shares, seen without a cluster.

use std::{io::pipe, os::unix::fs::symlink, process::Command};

use testbed::prelude::*;

use super::expect;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::alone(every_command_has_an_example_and_is_completed),
        Scenario::alone(works_as_a_kubectl_plugin).needs([Program::Kubectl]),
        Scenario::alone(says_why_it_cannot_reach_the_cluster),
        Scenario::alone(an_odd_kubeconfig_connects_or_says_why_not),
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

async fn an_odd_kubeconfig_connects_or_says_why_not(site: Site) -> Result<()> {
    let (closed, path) = (site.free_address()?, |name: &str| site.dir().join(name).display().to_string());
    let config = |cluster: Value, user: Value| {
        let cluster = merged(json!({"server": format!("https://{closed}")}), cluster);
        json!({
            "clusters": [{"name": "a", "cluster": cluster}], "users": [{"name": "a", "user": user}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}], "current-context": "a",
        })
    };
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
