//! `cargo xtask demo`

use std::time::Instant;

use testbed::prelude::*;
use testbed::{Setup, sandbox};

const SHOP: &str = "shop";
const HAND_MADE: &str = "made-by-ci";
const MANAGED: &str = "gitlab";
const BLOG: [&str; 2] = ["blog", "blog-review-1"];
const ISSUER: &str = "company";

#[derive(clap::Args)]
pub struct Args {
    /// Leave everything running until Ctrl-C, and say how to reach it with kubectl
    #[arg(long)]
    keep: bool,
}

pub fn run(args: Args) -> Result<()> {
    let setup = Setup::new(sandbox::has_root());
    sandbox::enter(setup.programs(if args.keep { &[Program::Kubectl] } else { &[] }), testbed::build::debug)?;
    crate::block_on(async {
        let started = Instant::now();
        let nodes =
            if setup.nodes { "two nodes" } else { "no nodes (they need root, so we pull in their place)" };
        println!(
            "Starting Kubernetes {} with {nodes}, a registry and a stand-in for GitLab.",
            setup.kubernetes
        );
        let w = World::start("demo", "team", &setup).await?;
        let demo = Demo { project: w.project("app"), w, started };
        demo.the_problem().await?;
        let resource = demo.the_cure().await?;
        demo.the_proof().await?;
        demo.the_whole_cluster().await?;
        demo.w.check_invariants().await?;
        if args.keep { demo.stay().await } else { demo.leave(resource).await }
    })
}

struct Demo {
    w: World,
    project: Project,
    started: Instant,
}

impl Demo {
    fn chapter(&self, title: &str) {
        println!("\n[{:>2} s] {title}", self.started.elapsed().as_secs());
    }

    fn say(&self, lines: impl AsRef<str>) {
        lines.as_ref().lines().for_each(|line| println!("       {line}"));
    }

    /// Shows a command of regcred's and what it prints, which must end with `code`.
    async fn command(&self, line: &str, code: i32) -> Result<()> {
        self.say(format!("$ regcred {line}"));
        let command = self.w.regcred().args(line.split(' ')).env("SSL_CERT_FILE", self.w.ca_file());
        let output = command.output().await?;
        self.say(&output.stdout);
        ensure!(output.code == code, "it exited with {}: {}", output.code, output.stderr);
        Ok(())
    }

    /// A pod as the chart has it: it names the Secret that CI made.
    async fn pod(&self, name: &str, image: &str, node: &str) -> Result<Object> {
        let spec = json!({"imagePullSecrets": [{"name": HAND_MADE}]});
        self.w.run_pod(SHOP, &format!("{name}-{node}"), image, Some(node), spec).await
    }

    async fn the_problem(&self) -> Result<()> {
        let (w, [first, second]) = (&self.w, NODES);
        self.chapter("A CI job deploys, and leaves its own token in the pull Secret.");
        w.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": SHOP}})).await?;
        eventually("the namespace is usable", async || w.pull_secrets_of(SHOP, "default").await).await?;
        let image = w.push_image(&self.project).await?;
        let job = Login::new("gitlab-ci-token", w.gitlab().start_job(&self.project.path));
        w.pull_secret(SHOP, HAND_MADE, w.registry().host(), &job).await?;
        if w.has_nodes() {
            self.pod("web", &image, first).await?.running().await?;
            self.say(format!("{first}: pulled {image}, and runs it"));
        } else {
            w.registry().pull(&image, &job).await?;
            self.say(format!("pulled {image}"));
        }

        self.chapter("The job ends, and its token with it.");
        w.gitlab().finish_job(&job.password);
        if w.has_nodes() {
            let (cached, fresh) =
                (self.pod("report", &image, first).await?, self.pod("report", &image, second).await?);
            cached.running().await?;
            self.say(format!("{first}: a new pod runs, from the node's cache"));
            let cause = fresh.failing_to_pull().await?;
            let cause = cause.find("failed to authorize").map_or(cause.as_str(), |start| &cause[start..]);
            self.say(format!("{second}: ImagePullBackOff: {cause}"));
            fresh.delete().await?;
        } else {
            let refusal =
                w.registry().pull(&image, &job).await.err().context("the dead token still pulls")?;
            let refusal = refusal.root_cause().to_string();
            self.say(format!("the same pull fails: {}", refusal.split(": ").next().unwrap_or_default()));
        }
        self.command("audit -n shop", 1).await
    }

    async fn the_cure(&self) -> Result<Object> {
        let w = &self.w;
        self.chapter(
            "We start regcred and apply this. By default a token is gone after 15 minutes; today, after seconds.",
        );
        w.start_operator().await?;
        w.webhook_works().await?;
        let spec = json!({"rotation": {"interval": "7s", "overlap": "7s"}, "target": {"namespaces": {"names": [SHOP]}}});
        let manifest = w.credential_manifest(OPERATOR_NAMESPACE, MANAGED, &self.project, spec.clone());
        self.say(serde_saphyr::to_string(&manifest)?);
        let resource = w.credential(OPERATOR_NAMESPACE, MANAGED, &self.project, spec).await?;
        resource.ready().await?;

        self.chapter("It is Ready, and the token in the Secret rotates.");
        let first = w.login(SHOP, MANAGED).await?;
        let mut current = first.clone();
        self.say(format!("Secret {SHOP}/{MANAGED} holds {}", current.username));
        for _ in 0..2 {
            let changed =
                async || Some(w.login(SHOP, MANAGED).await?).filter(|now| *now != current).context("not yet");
            current = eventually("a rotation", changed).await?;
            ensure!(w.registry().accepts(&current).await?, "the registry refuses {current:?}");
            self.say(format!("now {}, which the registry accepts", current.username));
        }
        let refused = async || (!w.registry().accepts(&first).await?).then_some(()).context("it still works");
        eventually("the first token dies", refused).await?;
        self.say(format!("{} is dead: the registry refuses it", first.username));
        Ok(resource)
    }

    async fn the_proof(&self) -> Result<()> {
        let w = &self.w;
        self.chapter("A new release, which no cache has. The chart is unchanged, dead Secret and all.");
        let image = w.push_image(&self.project).await?;
        if !w.has_nodes() {
            w.registry().pull(&image, &w.login(SHOP, MANAGED).await?).await?;
            self.say(format!("pulled {image} with the Secret {MANAGED}"));
            return Ok(());
        }
        for node in NODES {
            let pod = self.pod("release", &image, node).await?;
            pod.running().await?;
            let spec = pod.get().await?["spec"].take();
            let secrets: Vec<_> =
                items(&spec["imagePullSecrets"]).iter().map(|it| text(&it["name"])).collect();
            self.say(format!("{node}: pulled and runs, with the pull Secrets {}", secrets.join(" and ")));
        }
        Ok(())
    }

    async fn the_whole_cluster(&self) -> Result<()> {
        let w = &self.w;
        self.chapter(
            "For all other teams, the platform applies one issuer, and nobody writes anything else.",
        );
        let (web, vault) = (w.project("blog/web"), w.project("bank/vault"));
        w.secret_with(OPERATOR_NAMESPACE, ISSUER, json!({"token": web.api_token})).await?;
        let grant = json!({"namespaces": {"selector": {}}, "paths": ["team/$(label:team)"], "deliver": {"secretName": MANAGED}});
        let issuer = json!({
            "apiVersion": "regcred.dev/v1", "kind": "RegistryIssuer", "metadata": {"name": ISSUER},
            "spec": {"gitlab": {"url": w.gitlab().url(), "apiTokenSecretRef": {"name": ISSUER}}, "grants": [grant]},
        });
        self.say(serde_saphyr::to_string(&issuer)?);
        let issuer = w.apply(issuer).await?;
        issuer.ready().await?;

        self.chapter(
            "Two namespaces appear with the label team=blog. They pull that team's images, and no other's.",
        );
        let (own, foreign) = (w.push_image(&web).await?, w.push_image(&vault).await?);
        for name in BLOG {
            w.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": {"team": "blog"}}})).await?;
            let login = eventually("it is served", async || w.login(name, MANAGED).await).await?;
            w.registry().pull(&own, &login).await?;
            ensure!(w.registry().pull(&foreign, &login).await.is_err(), "{name} pulls {foreign}");
            self.say(format!("{name}: {} pulls {}, and is refused {}", login.username, web.path, vault.path));
        }
        self.command("status registryissuer/company", 0).await?;

        self.chapter("The team is offboarded: its namespaces lose the label.");
        for name in BLOG {
            w.object("Namespace", "", name).patch(json!({"metadata": {"labels": {"team": null}}})).await?;
        }
        let revoked =
            async || w.gitlab().live_tokens("team/blog").is_empty().then_some(()).context("not yet");
        eventually("its tokens are revoked", revoked).await?;
        self.say("its Secrets are gone, and GitLab has none of its tokens left");
        Ok(())
    }

    async fn leave(&self, resource: Object) -> Result<()> {
        let w = &self.w;
        self.chapter("We delete the resources.");
        resource.delete().await?;
        resource.gone().await?;
        self.say(format!(
            "left behind: {} tokens in GitLab, {} Secrets, {} references in ServiceAccounts",
            w.gitlab().deploy_tokens("").len(),
            w.list("Secret", "", "regcred.dev/managed").await?.len(),
            w.pull_secrets_of(SHOP, "default").await?.len(),
        ));
        println!("\nTo look around yourself: cargo xtask demo --keep");
        Ok(())
    }

    async fn stay(&self) -> Result<()> {
        let (kubectl, kubeconfig) = (self.w.program(Program::Kubectl), self.w.kubeconfig());
        self.chapter("It all stays up until Ctrl-C. In another terminal, as the same user:");
        self.say(format!(
            "alias k='{}{} --kubeconfig {}'",
            sandbox::entrance()?,
            kubectl.display(),
            kubeconfig.display()
        ));
        self.say(format!("k get regcred --all-namespaces --watch\nk --namespace {SHOP} get secrets,pods"));
        self.say(format!("The logs are in {}", self.w.dir().display()));
        std::future::pending().await
    }
}
