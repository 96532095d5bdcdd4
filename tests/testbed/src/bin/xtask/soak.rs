//! `cargo xtask soak`

use std::cell::Cell;
use std::collections::VecDeque;
use std::time::Instant;

use futures::future::try_join_all;
use testbed::crossings::Stage;
use testbed::gitlab::{self, Operation};
use testbed::hostile::{Bystander, Input, Size, Tenant};
use testbed::prelude::*;
use testbed::{Setup, build, sandbox};

const NAME: &str = "gitlab";
/// A resource with two sources, which an issuer serves.
const SEVERAL: &str = "several";
const NAMESPACES: usize = 10;
/// A resource for a project of its own, which delivers on demand.
const ON_DEMAND: &str = "on-demand";
/// When another hostile tenant comes, the oldest leaves.
const TENANTS_AT_ONCE: usize = 2;
const CROSSINGS_AT_ONCE: u64 = 4;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 15)]
    minutes: u64,
    /// Repeat the faults and crossings of the run that printed this seed
    #[arg(long)]
    seed: Option<u64>,
    /// Run the debug binary, to save the release build. REGCRED_BIN names one that is built already
    #[arg(long)]
    debug: bool,
}

pub fn run(args: Args) -> Result<()> {
    let setup = Setup::new(sandbox::has_root());
    sandbox::enter(setup.programs(&[]), if args.debug { build::debug } else { build::release })?;
    let seed = args.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    println!("Soaking for {} minutes, with seed {seed}.", args.minutes);
    crate::block_on(async {
        let soak = Soak::start(&setup, secs(60 * args.minutes)).await?;
        let outcome = tokio::try_join!(
            soak.strike(seed),
            soak.cross(seed),
            soak.pull(),
            soak.run_pods(),
            soak.run_first_pods()
        );
        // A broken invariant is often why something did not recover.
        if outcome.is_err()
            && let Err(breach) = soak.w.check_invariants().await
        {
            eprintln!("{breach:#}");
        }
        let ((faults, tenants), crossings, pulls, pods, first_pods) = outcome?;
        soak.finish().await?;
        let mints = soak.w.gitlab().minted("").len();
        println!(
            "{faults} faults, {tenants} hostile tenants, {crossings} crossings, {mints} mints, {pulls} pulls, \
             {pods} pods on nodes, {first_pods} copies on demand: no invariant was broken."
        );
        Ok(())
    })
}

struct Soak {
    w: World,
    stage: Stage,
    project: Project,
    namespaces: Vec<String>,
    resource: Object,
    several: (Object, [Project; 2]),
    on_demand: (Object, Project),
    /// The leader's peak memory before any hostile tenant.
    idle_mib: f64,
    started: Instant,
    span: Duration,
    /// Odd while the API server is being restarted, when the soak's own calls may fail.
    restarts: Cell<u32>,
}

#[derive(Clone, Debug)]
enum Blow {
    KillLeader,
    StopLeader,
    PauseLeader,
    RestartApiServer,
    CutConnections,
    StallWatches,
    ExpireWatches,
    DelayWatches,
    SecretWrites(Fault),
    GitLab(gitlab::Fault),
    LoseMintReply,
    DeleteCopy,
}

impl Blow {
    fn all() -> Vec<Self> {
        use Blow::*;
        use gitlab::Fault::{Down, EndlessBody, Hang, Html, Maintenance, RateLimited};
        let mut all = vec![KillLeader, StopLeader, PauseLeader, RestartApiServer, LoseMintReply, DeleteCopy];
        all.extend([CutConnections, StallWatches, ExpireWatches, DelayWatches]);
        all.extend([Fault::CommitThen(504), Fault::Refuse(500), Fault::Hang].map(SecretWrites));
        all.extend([Down, Hang, Maintenance, RateLimited(5), Html(502), EndlessBody].map(GitLab));
        all
    }
}

impl Soak {
    async fn start(setup: &Setup, span: Duration) -> Result<Self> {
        let w = World::start("soak", "soak", setup).await?;
        w.gitlab().ban_failed_logins(10, secs(3600));
        let project = w.project("app");
        let mut namespaces = Vec::new();
        for index in 0..NAMESPACES {
            namespaces.push(w.namespace(&index.to_string()).await?);
        }
        tokio::try_join!(w.start_operator(), w.start_operator())?;
        // No fault here outlasts a token, so every pull has to work.
        let rotation = json!({"lifetime": "3m", "interval": "10s", "overlap": "30s"});
        let stage = Stage::new(&w);
        let selection = json!({"names": [w.name("*")], "exclude": [stage.namespaces()]});
        let spec = json!({"rotation": rotation, "target": {"namespaces": selection}});
        let several = several_sources(&w, spec.clone()).await?;
        let resource = w.credential(OPERATOR_NAMESPACE, NAME, &project, spec.clone()).await?;
        let on_demand = json!({"enabled": true, "releaseAfter": "10s"});
        let (spec, other) = (merged(spec, json!({"target": {"onDemand": on_demand}})), w.project("other"));
        let on_demand = (w.credential(OPERATOR_NAMESPACE, ON_DEMAND, &other, spec).await?, other);
        tokio::try_join!(resource.ready(), on_demand.0.ready())?;
        let idle_mib = w.leader().await?.peak_mib()?;
        Ok(Self {
            w,
            stage,
            project,
            namespaces,
            resource,
            several,
            on_demand,
            idle_mib,
            started: Instant::now(),
            span,
            restarts: Cell::new(0),
        })
    }

    fn goes_on(&self) -> bool {
        self.started.elapsed() < self.span
    }

    /// Returns the numbers of faults and of hostile tenants.
    async fn strike(&self, seed: u64) -> Result<(usize, usize)> {
        let (mut random, mut faults, mut arrivals) = (fastrand::Rng::with_seed(seed), 0, 0);
        let (mut blows, mut inputs, mut tenants) = (Vec::new(), Vec::new(), VecDeque::new());
        while self.goes_on() {
            if random.u8(..3) == 0 {
                let input = draw(&mut random, &mut inputs, || Input::ALL.into());
                let size = if random.bool() { Size::Limit } else { Size::TenTimesUsual };
                self.say(format!("A hostile tenant: {input:?}, {size}"));
                self.admit(&mut tenants, input, size).await.with_context(|| format!("beside {input:?}"))?;
                arrivals += 1;
            }
            let (blow, span) = (draw(&mut random, &mut blows, Blow::all), secs(random.u64(3..25)));
            tokio::time::sleep(millis(random.u64(..10_000))).await;
            self.deal(blow.clone(), span).await?;
            self.recovers().await.with_context(|| format!("after {blow:?}"))?;
            faults += 1;
        }
        for tenant in tenants {
            tenant.remove().await?;
        }
        Ok((faults, arrivals))
    }

    /// Returns how many crossings were played.
    async fn cross(&self, seed: u64) -> Result<usize> {
        let lanes = (0..CROSSINGS_AT_ONCE).map(async |lane| {
            let mut count = 0;
            for seed in (seed + lane..).step_by(CROSSINGS_AT_ONCE as usize).take_while(|_| self.goes_on()) {
                self.stage.play(seed).await?;
                self.say(format!("The crossing x{seed} has ended well"));
                count += 1;
            }
            anyhow::Ok(count)
        });
        Ok(try_join_all(lanes).await?.into_iter().sum())
    }

    fn say(&self, news: String) {
        let elapsed = self.started.elapsed().as_secs();
        println!("[{:02}:{:02}] {news}", elapsed / 60, elapsed % 60);
    }

    /// The tenant stays through the next faults. The bystander does not: they outlast its tokens and
    /// cost the Lease, and neither would be the tenant's doing.
    async fn admit(&self, tenants: &mut VecDeque<Tenant>, input: Input, size: Size) -> Result<()> {
        let _turn = self.stage.take_over().await;
        let bystander = Bystander::start(&self.w).await?;
        if tenants.len() == TENANTS_AT_ONCE
            && let Some(oldest) = tenants.pop_front()
        {
            oldest.remove().await?;
        }
        let tenant = Tenant::set_up(&self.w, input, size).await?;
        bystander.beside(std::slice::from_ref(&tenant)).await?;
        tenants.push_back(tenant);
        let observed = bystander.remove().await?;
        self.say(format!("The bystander: {observed}"));
        observed.ensure_unharmed(self.idle_mib)
    }

    async fn deal(&self, blow: Blow, span: Duration) -> Result<()> {
        let _turn = self.stage.take_over().await;
        self.say(format!("{blow:?}"));
        let (w, leader) = (&self.w, self.w.leader().await?);
        let meanwhile = tokio::time::sleep(span);
        match blow {
            Blow::KillLeader => {
                leader.kill().await;
                w.start_operator().await?;
            }
            Blow::StopLeader => {
                leader.stop().await?;
                w.start_operator().await?;
            }
            Blow::PauseLeader => {
                leader.pause();
                meanwhile.await;
                leader.resume();
            }
            Blow::RestartApiServer => {
                self.restarts.update(|count| count + 1);
                w.cluster().restart_api_server().await?;
                self.restarts.update(|count| count + 1);
            }
            Blow::CutConnections => leader.proxy().cut(),
            Blow::StallWatches => leader.proxy().stall_watches(),
            Blow::ExpireWatches => leader.proxy().expire_watches(),
            Blow::DelayWatches => during(leader.proxy().delay_watches(secs(5)), meanwhile).await,
            Blow::SecretWrites(fault) => {
                during(
                    leader.proxy().inject(|it| it.resource == "secrets" && it.is_write(), fault),
                    meanwhile,
                )
                .await;
            }
            Blow::GitLab(fault) => during(w.gitlab().break_api("", fault), meanwhile).await,
            Blow::LoseMintReply => {
                let mint = |request: &gitlab::Request| request.operation == Operation::CreateDeployToken;
                during(w.gitlab().inject_once(mint, gitlab::Fault::LoseReply), tokio::time::sleep(secs(10)))
                    .await;
            }
            Blow::DeleteCopy => w.object("Secret", &self.namespaces[0], NAME).delete().await?,
        }
        Ok(())
    }

    /// Every target gets a token that was minted after the fault ended.
    async fn recovers(&self) -> Result<()> {
        let (w, healed) = (&self.w, chrono::Utc::now());
        within(secs(150), "every target has a new token", async || {
            for namespace in &self.namespaces {
                let several = w.logins(namespace, SEVERAL).await?;
                ensure!(several.len() == 2, "{namespace} has lost a source's entry");
                for login in several.into_values().chain([w.login(namespace, NAME).await?]) {
                    let token = w.gitlab().token_by_password(&login.password);
                    ensure!(token.is_some_and(|it| it.created_at > healed), "{namespace} has an old one");
                }
            }
            Ok(())
        })
        .await
    }

    /// The first namespace is left out, because its copy gets deleted.
    fn any_namespace(&self) -> &str {
        &self.namespaces[fastrand::usize(1..NAMESPACES)]
    }

    /// Whether `work` succeeded. It may fail only if the API server was away.
    async fn attempt(&self, work: impl Future<Output = Result<()>>) -> Result<bool> {
        let before = self.restarts.get();
        let outcome = work.await;
        tokio::time::sleep(millis(500)).await;
        match outcome {
            Err(_) if before % 2 == 1 || before != self.restarts.get() => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    async fn pull(&self) -> Result<usize> {
        let (w, mut count) = (&self.w, 0);
        let (mut images, [first, second]) = (Vec::new(), &self.several.1);
        for (secret, project) in [(NAME, &self.project), (SEVERAL, first), (SEVERAL, second)] {
            images.push((secret, &project.prefix, w.push_image(project).await?));
        }
        while self.goes_on() {
            let (secret, key, image) = &images[count % images.len()];
            let pull = async {
                let logins = w.logins(self.any_namespace(), secret).await?;
                w.registry().pull(image, logins.get(*key).context("the Secret has no entry for it")?).await
            };
            count += usize::from(self.attempt(pull).await.context("a pull failed")?);
        }
        Ok(count)
    }

    async fn run_pods(&self) -> Result<usize> {
        let (w, mut count) = (&self.w, 0);
        while self.goes_on() && w.has_nodes() {
            let run = async {
                let (image, name) =
                    (w.push_image(&self.project).await?, format!("pod-{}", fastrand::u32(..)));
                let pod =
                    w.run_pod(self.any_namespace(), &name, &image, Some(NODES[count % 2]), json!({})).await?;
                pod.running().await?;
                pod.delete().await
            };
            count += usize::from(self.attempt(run).await.context("a pod did not start")?);
            tokio::time::sleep(secs(2)).await;
        }
        Ok(count)
    }

    /// Goes round the namespaces. Each gets a pod that needs the copy, and later loses that copy again.
    async fn run_first_pods(&self) -> Result<usize> {
        let (w, mut count) = (&self.w, 0);
        let image = w.push_image(&self.on_demand.1).await?;
        for namespace in self.namespaces.iter().cycle().take_while(|_| self.goes_on()) {
            // A fault may keep the webhook from adding the name, and then only the leader can deliver.
            let spec = json!({"imagePullSecrets": [{"name": ON_DEMAND}], "schedulerName": "none"});
            let run = async {
                self.is_released(namespace).await?;
                w.run_pod(namespace, ON_DEMAND, &image, None, spec).await?;
                let login =
                    within(secs(150), "the copy is made", async || w.login(namespace, ON_DEMAND).await);
                w.registry().pull(&image, &login.await?).await?;
                // Longer than a rotation, and than the copy would stay if the pod were overlooked.
                throughout(secs(12), "the copy stays", async || {
                    w.login(namespace, ON_DEMAND).await.map(drop)
                })
                .await?;
                w.object("Pod", namespace, ON_DEMAND).delete().await
            };
            count +=
                usize::from(self.attempt(run).await.with_context(|| format!("on demand in {namespace}"))?);
        }
        Ok(count)
    }

    async fn is_released(&self, namespace: &str) -> Result<()> {
        let (pod, copy) =
            (self.w.object("Pod", namespace, ON_DEMAND), self.w.object("Secret", namespace, ON_DEMAND));
        within(secs(150), "the unused copy goes", async || {
            // A restart of the API server may have cut the last round short.
            if pod.exists().await? {
                pod.delete().await?;
            }
            ensure!(!pod.exists().await? && !copy.exists().await?, "{copy} is still there");
            Ok(())
        })
        .await
    }

    async fn finish(&self) -> Result<()> {
        let w = &self.w;
        // The current token, and those of the last 30 s.
        w.settled(&self.project.path, 5).await?;
        w.settled(&self.on_demand.1.path, 5).await?;
        for namespace in &self.namespaces {
            self.is_released(namespace).await?;
        }
        w.check_invariants().await?;
        for resource in [&self.resource, &self.several.0, &self.on_demand.0] {
            resource.delete().await?;
            resource.gone().await?;
        }
        let left =
            w.gitlab().deploy_tokens("").iter().filter(|it| !self.stage.has_project(&it.owner)).count();
        ensure!(left == 0, "{left} tokens are left in GitLab");
        Ok(())
    }
}

async fn several_sources(w: &World, mut spec: Value) -> Result<(Object, [Project; 2])> {
    let projects = ["cart", "base"].map(|name| w.project(name));
    w.secret_with(OPERATOR_NAMESPACE, SEVERAL, json!({"token": projects[0].api_token})).await?;
    let object = |kind, metadata, spec| json!({"apiVersion": "regcred.dev/v1", "kind": kind, "metadata": metadata, "spec": spec});
    let gitlab = json!({"url": w.gitlab().url(), "apiTokenSecretRef": {"name": SEVERAL}});
    w.apply(object("RegistryIssuer", json!({"name": SEVERAL}), json!({"gitlab": gitlab}))).await?;
    let source = |name, project: &Project| json!({"name": name, "gitlab": {"issuer": SEVERAL, "project": project.path}});
    spec["sources"] = json!([source("cart", &projects[0]), source("base", &projects[1])]);
    let metadata = json!({"namespace": OPERATOR_NAMESPACE, "name": SEVERAL});
    let resource = w.apply(object("RegistryCredential", metadata, spec)).await?;
    resource.ready().await?;
    Ok((resource, projects))
}

/// Takes a random one from `deck`, so that each has its turn before any comes again.
fn draw<T>(random: &mut fastrand::Rng, deck: &mut Vec<T>, all: impl Fn() -> Vec<T>) -> T {
    if deck.is_empty() {
        *deck = all();
    }
    deck.swap_remove(random.usize(..deck.len()))
}

async fn during<Fault>(_fault: Fault, wait: impl Future<Output = ()>) {
    wait.await;
}
