//! The operator as a process.

use std::ffi::{OsStr, OsString};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};

use crate::cluster::write_kubeconfig;
use crate::process::Signal;
use crate::wait::{PATIENCE, secs};
use crate::{ApiProxy, Cmd, OPERATOR_NAMESPACE, Process, World};

/// How to start an operator. Defaults are set through `REGCRED_*` variables, so any flag overrides them.
#[must_use]
pub struct Launch {
    world: World,
    binary: PathBuf,
    args: Vec<OsString>,
    env: Vec<(String, Option<OsString>)>,
    webhook: bool,
    kubeconfig: Option<PathBuf>,
    is_direct: bool,
    user: serde_json::Value,
    proxy: Option<Arc<ApiProxy>>,
}

/// Runs until it is stopped or its world ends.
#[derive(Clone)]
pub struct Operator {
    process: Arc<Process>,
    proxy: Option<Arc<ApiProxy>>,
    http: reqwest::Client,
    http_addr: SocketAddr,
    webhook_addr: Option<SocketAddr>,
}

impl Launch {
    pub(crate) fn new(world: &World) -> Self {
        let (mut user, mut env) = (json!({"token": world.cluster().admin_token()}), Vec::new());
        if let Some(rights) = world.chart_rights() {
            user["token"] = rights.token.into();
            let names = Some(rights.secret_names.join(",")).filter(|names| !names.is_empty());
            env.push(("REGCRED_SECRET_NAMES".into(), names.map(OsString::from)));
        }
        Self {
            world: world.clone(),
            binary: crate::regcred_binary(),
            args: Vec::new(),
            env,
            webhook: true,
            kubeconfig: None,
            is_direct: false,
            user,
            proxy: None,
        }
    }

    pub fn binary(mut self, path: impl Into<PathBuf>) -> Self {
        self.binary = path.into();
        self
    }

    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.args.push(arg.as_ref().into());
        self
    }

    pub fn args(self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        args.into_iter().fold(self, Self::arg)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), Some(value.as_ref().into())));
        self
    }

    /// Drops a default, such as `REGCRED_CA_FILE` or `REGCRED_ALLOW_LOOPBACK`.
    pub fn env_remove(mut self, name: &str) -> Self {
        self.env.push((name.into(), None));
        self
    }

    pub fn without_webhook(mut self) -> Self {
        self.webhook = false;
        self
    }

    /// Talks to the API server with no proxy between.
    pub fn direct(mut self) -> Self {
        self.is_direct = true;
        self
    }

    /// Uses this kubeconfig, and so no proxy.
    pub fn kubeconfig(mut self, path: impl Into<PathBuf>) -> Self {
        self.kubeconfig = Some(path.into());
        self
    }

    /// Authenticates with this user entry of a kubeconfig, not as the administrator.
    pub fn user(mut self, user: serde_json::Value) -> Self {
        self.user = user;
        self
    }

    /// Uses a proxy from [`World::api_proxy`], which can have faults from the first request on.
    pub fn through(mut self, proxy: &Arc<ApiProxy>) -> Self {
        self.proxy = Some(proxy.clone());
        self
    }

    /// Starts the operator and waits until it is ready.
    pub async fn start(self) -> Result<Operator> {
        let operator = self.spawn()?;
        operator.ready().await?;
        Ok(operator)
    }

    pub fn spawn(self) -> Result<Operator> {
        let world = &self.world;
        let (kubeconfig, proxy) = match self.kubeconfig {
            Some(path) => (path, None),
            None if self.is_direct => (write_kubeconfig(world, &world.cluster().url(), self.user)?, None),
            None => {
                let proxy = self.proxy.map_or_else(|| world.api_proxy(), Ok)?;
                (write_kubeconfig(world, proxy.url(), self.user)?, Some(proxy))
            }
        };
        let http_addr = world.free_address()?;
        let webhook_addr = self.webhook.then(|| world.free_address()).transpose()?;
        let mut command = Cmd::new(self.binary)
            .current_dir(world.dir())
            .arg("run")
            .args(&self.args)
            .env("KUBECONFIG", kubeconfig)
            .env("RUST_LOG", "trace")
            .env("REGCRED_NAMESPACE", OPERATOR_NAMESPACE)
            .env("REGCRED_ALLOW_LOOPBACK", "true")
            .env("REGCRED_CA_FILE", world.ca_file())
            .env("REGCRED_HTTP_ADDR", http_addr.to_string());
        if let Some(address) = webhook_addr {
            let url = world.webhook_service().add(address);
            command =
                command.env("REGCRED_WEBHOOK_ADDR", address.to_string()).env("REGCRED_WEBHOOK_URL", url);
        }
        for (name, value) in &self.env {
            command = match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let log = world.dir().join(format!("operator-{}.log", world.operators().len() + 1));
        let process = Arc::new(command.spawn(log)?);
        let operator = Operator { process, proxy, http: world.http(), http_addr, webhook_addr };
        world.adopt(operator.clone());
        Ok(operator)
    }
}

impl Operator {
    pub fn process(&self) -> &Process {
        &self.process
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn is_running(&self) -> bool {
        self.process.exit_status().is_none()
    }

    /// The largest resident size that it has had, the pages of its binary included.
    pub fn peak_mib(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid()))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("it has ended")?;
        Ok(peak.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
    }

    pub fn log(&self) -> String {
        self.process.log()
    }

    pub fn proxy(&self) -> &ApiProxy {
        self.proxy.as_ref().expect("this operator was started without a proxy")
    }

    pub(crate) fn try_proxy(&self) -> Option<&ApiProxy> {
        self.proxy.as_deref()
    }

    pub fn http_addr(&self) -> SocketAddr {
        self.http_addr
    }

    /// This replica's own base URL.
    pub fn webhook_url(&self) -> String {
        format!("https://{}", self.webhook_addr.expect("this operator was started without a webhook"))
    }

    /// Sends SIGTERM, and expects a clean exit.
    pub async fn stop(&self) -> Result<()> {
        self.process.signal(Signal::SIGTERM);
        let status =
            tokio::time::timeout(PATIENCE, self.process.wait()).await.context("it ignores SIGTERM")?;
        ensure!(status.success(), "the operator ended with {status}:\n{}", self.process.tail());
        Ok(())
    }

    pub async fn kill(&self) {
        self.process.signal(Signal::SIGKILL);
        self.process.wait().await;
    }

    pub fn pause(&self) {
        self.process.signal(Signal::SIGSTOP);
    }

    pub fn resume(&self) {
        self.process.signal(Signal::SIGCONT);
    }

    pub async fn get(&self, path: &str) -> Result<(u16, String)> {
        let response =
            self.http.get(format!("http://{}{path}", self.http_addr)).timeout(secs(10)).send().await?;
        Ok((response.status().as_u16(), response.text().await?))
    }

    pub async fn ready(&self) -> Result<()> {
        let ready = async || {
            let (status, body) = self.get("/readyz").await?;
            ensure!(status == 200, "/readyz answers {status}: {body}");
            Ok(())
        };
        self.process.until("the operator is ready", ready).await
    }

    pub async fn metrics(&self) -> Result<String> {
        let (status, body) = self.get("/metrics").await?;
        ensure!(status == 200, "/metrics answers {status}: {body}");
        Ok(body)
    }

    /// The sum of the series that have all these labels, if there are any.
    pub async fn metric(&self, name: &str, labels: &[(&str, &str)]) -> Result<Option<f64>> {
        let has = |series: &str, (label, value): &(&str, &str)| {
            ['{', ','].iter().any(|before| series.contains(&format!("{before}{label}=\"{value}\"")))
        };
        let metrics = self.metrics().await?;
        let values = metrics.lines().filter_map(|line| {
            let (series, value) = line.rsplit_once(' ')?;
            let wanted =
                series.split('{').next() == Some(name) && labels.iter().all(|label| has(series, label));
            wanted.then(|| value.parse::<f64>().ok())?
        });
        Ok(values.reduce(|sum, value| sum + value))
    }

    pub async fn is_leader(&self) -> Result<bool> {
        Ok(self.metric("regcred_leader", &[]).await? == Some(1.0))
    }

    /// Waits until this replica leads.
    pub async fn leading(&self) -> Result<()> {
        let leads = async || self.is_leader().await?.then_some(()).context("it stands by");
        self.process.until("the operator leads", leads).await
    }
}

/// Does for a world's replicas what a Service does: one webhook address, served by any that is up.
pub(crate) struct WebhookService {
    url: String,
    replicas: Arc<Mutex<Vec<SocketAddr>>>,
    server: tokio::task::JoinHandle<()>,
}

impl WebhookService {
    pub fn start(listener: std::net::TcpListener) -> Result<Self> {
        let (url, listener) =
            (format!("https://{}", listener.local_addr()?), TcpListener::from_std(listener)?);
        let replicas = Arc::<Mutex<Vec<SocketAddr>>>::default();
        let (known, turn) = (replicas.clone(), AtomicUsize::new(0));
        let server = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let mut replicas = known.lock().unwrap().clone();
                let first = turn.fetch_add(1, Ordering::Relaxed) % replicas.len().max(1);
                replicas.rotate_left(first);
                tokio::spawn(forward(client, replicas));
            }
        });
        Ok(Self { url, replicas, server })
    }

    fn add(&self, replica: SocketAddr) -> &str {
        self.replicas.lock().unwrap().push(replica);
        &self.url
    }
}

async fn forward(mut client: TcpStream, replicas: Vec<SocketAddr>) -> std::io::Result<()> {
    for address in replicas {
        if let Ok(mut replica) = TcpStream::connect(address).await {
            client.set_nodelay(true)?;
            replica.set_nodelay(true)?;
            return tokio::io::copy_bidirectional(&mut client, &mut replica).await.map(drop);
        }
    }
    Ok(())
}

impl Drop for WebhookService {
    fn drop(&mut self) {
        self.server.abort();
    }
}
