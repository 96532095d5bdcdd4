//! `cargo xtask demo`

use std::time::Instant;

use testbed::prelude::*;
use testbed::{Setup, sandbox};

const SHOP: &str = "shop";
const HAND_MADE: &str = "made-by-ci";
const MANAGED: &str = "gitlab";
const BLOG: &str = "blog";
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
        demo.a_team_serves_itself().await?;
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

    async fn a_team_serves_itself(&self) -> Result<()> {
        let w = &self.w;
        self.chapter("For all other teams, the platform applies one issuer.");
        let [web, api] = ["blog/web", "blog/api"].map(|name| w.project(name));
        w.secret_with(OPERATOR_NAMESPACE, ISSUER, json!({"token": web.api_token})).await?;
        let issuer = json!({
            "apiVersion": "regcred.dev/v1", "kind": "RegistryIssuer", "metadata": {"name": ISSUER},
            "spec": {
                "gitlab": {"url": w.gitlab().url(), "apiTokenSecretRef": {"name": ISSUER}},
                "grants": [{"namespaces": {"selector": {}}, "paths": ["team/$(namespace)"]}],
            },
        });
        self.say(serde_saphyr::to_string(&issuer)?);
        w.apply(issuer).await?.ready().await?;

        self.chapter("A team without an API token asks for one Secret: two projects and another registry.");
        w.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": BLOG}})).await?;
        let robot = Login::new("robot", "the-vendors-password");
        let vendor = w.basic_registry(&robot).await?;
        w.pull_secret(BLOG, "vendor", vendor.host(), &robot).await?;
        let projects = format!("--project {} --project {}", web.path, api.path);
        self.command(&format!("create all -n blog --issuer company {projects} --from-secret vendor"), 0)
            .await?;

        self.chapter("It asks for the shop's project too.");
        let resource = w.object("RegistryCredential", BLOG, "all");
        let mut sources = items(&resource.get().await?["spec"]["sources"]).to_vec();
        sources.push(json!({"name": "shop", "gitlab": {"issuer": ISSUER, "project": self.project.path}}));
        resource.patch(json!({"spec": {"sources": sources}})).await?;
        resource.wait_for("Ready", "False", "NotGranted").await?;
        self.command("status all -n blog", 1).await?;
        resource.delete().await?;
        resource.gone().await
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
