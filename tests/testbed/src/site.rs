//! A place for servers: an address, a host name, a certificate and a folder.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use anyhow::{Context, Result};

use crate::gitlab::{self, GitLab};
use crate::hosts::Hosts;
use crate::process::append;
use crate::registry::Auth;
use crate::tls::Tls;
use crate::{Cmd, Login, Program, Registry, sandbox};

#[derive(Clone)]
pub struct Site {
    place: Arc<Place>,
    dir: PathBuf,
    secrets: Arc<Mutex<Vec<String>>>,
}

struct Place {
    address: Ipv4Addr,
    host: String,
    kubernetes: String,
    tls: Tls,
    http: reqwest::Client,
    state: PathBuf,
    hosts: Hosts,
}

impl Site {
    /// `name` names the folder for logs.
    pub fn new(name: &str, kubernetes: &str) -> Result<Self> {
        static SITES: AtomicU16 = AtomicU16::new(1);
        let (number, sandbox) = (SITES.fetch_add(1, Ordering::Relaxed), sandbox::current());
        let (address, host) = if sandbox.isolated {
            let [high, low] = number.to_be_bytes();
            let (address, host) = (Ipv4Addr::new(10, 64 + high, low, 1), format!("gitlab.w{number}.test"));
            let line = format!("{address} {host} registry.w{number}.test\n");
            std::io::Write::write_all(&mut append(&sandbox.hosts_file())?, line.as_bytes())?;
            (address, host)
        } else {
            (Ipv4Addr::LOCALHOST, "localhost".to_owned())
        };
        let state = sandbox.state().join(number.to_string());
        std::fs::create_dir_all(&state)?;
        let tls =
            Tls::issue(vec![address.to_string(), host.clone(), format!("registry.w{number}.test")], &state)?;
        let (http, hosts) = (tls.client()?, Hosts::default());
        let place = Place { address, host, kubernetes: kubernetes.into(), http, tls, state, hosts };
        Self::at(Arc::new(place), name)
    }

    /// The same place, with another folder for logs.
    pub(crate) fn share(&self, name: &str) -> Result<Self> {
        Self::at(self.place.clone(), name)
    }

    fn at(place: Arc<Place>, name: &str) -> Result<Self> {
        let dir = sandbox::current().logs().join(name.replace("::", "."));
        std::fs::create_dir_all(&dir)?;
        Ok(Self { place, dir, secrets: Arc::default() })
    }

    /// For logs and scratch files; kept if the scenario fails.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// A new folder for bulky files, which are never kept.
    pub fn state_dir(&self, purpose: &str) -> Result<PathBuf> {
        Ok(tempfile::Builder::new().prefix(purpose).tempdir_in(&self.place.state)?.keep())
    }

    pub fn address(&self) -> IpAddr {
        self.place.address.into()
    }

    /// Resolves to [`Self::address`] here and on nodes; pods need a `hostAliases` entry.
    pub fn host(&self) -> &str {
        &self.place.host
    }

    pub fn kubernetes_version(&self) -> &str {
        &self.place.kubernetes
    }

    /// They came with Kubernetes 1.30.
    pub fn has_admission_policies(&self) -> bool {
        !self.kubernetes_version().starts_with("1.29.")
    }

    pub fn listener(&self) -> Result<TcpListener> {
        // Below the ephemeral range, so that no outgoing connection takes a port that a program is to bind.
        static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(..12_000).into());
        let port = || 20_000 + NEXT.fetch_add(1, Ordering::Relaxed) % 12_000;
        let listener = (0..1000).find_map(|_| TcpListener::bind((self.address(), port())).ok());
        let listener = listener.context("no free port")?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    }

    /// An address for another program to listen on.
    pub fn free_address(&self) -> Result<SocketAddr> {
        Ok(self.listener()?.local_addr()?)
    }

    pub(crate) fn tls(&self) -> &Tls {
        &self.place.tls
    }

    pub(crate) fn hosts(&self) -> &Hosts {
        &self.place.hosts
    }

    pub fn ca_pem(&self) -> &str {
        &self.tls().ca_pem
    }

    pub fn ca_file(&self) -> &Path {
        &self.tls().ca_file
    }

    pub fn cert_pem(&self) -> &str {
        &self.tls().cert_pem
    }

    pub fn key_pem(&self) -> &str {
        &self.tls().key_pem
    }

    /// Trusts this site's certificate, and follows no redirect.
    pub fn http(&self) -> reqwest::Client {
        self.place.http.clone()
    }

    pub fn program(&self, program: Program) -> PathBuf {
        sandbox::current().program(program, self.kubernetes_version()).into()
    }

    pub fn command(&self, program: Program) -> Cmd {
        self.without_cluster(Cmd::new(self.program(program)))
    }

    /// The binary under test. What it prints is scanned for leaks.
    pub fn regcred(&self) -> Cmd {
        self.without_cluster(Cmd::new(crate::regcred_binary())).transcript(self.transcript())
    }

    /// Keeps a program away from the developer's own cluster.
    fn without_cluster(&self, command: Cmd) -> Cmd {
        let command = command.env("KUBECONFIG", self.place.state.join("no-kubeconfig"));
        command.env("KUBECACHEDIR", self.place.state.join("kubectl")).env_remove("KUBERNETES_SERVICE_HOST")
    }

    pub(crate) fn transcript(&self) -> PathBuf {
        self.dir.join("cli.log")
    }

    /// Adds a value to those that must not leak. The double's tokens are known already.
    pub fn secret(&self, value: &str) {
        self.secrets.lock().unwrap().push(value.into());
    }

    pub(crate) fn secrets(&self) -> Vec<String> {
        self.secrets.lock().unwrap().clone()
    }

    /// Starts the double, and a real registry that trusts it.
    pub async fn start_gitlab(&self) -> Result<(GitLab, Registry)> {
        let (listener, registry) = (self.listener()?, self.free_address()?);
        let url = format!("https://{}:{}", self.host(), listener.local_addr()?.port());
        let gitlab = GitLab::start(gitlab::Config {
            listener,
            url: url.clone(),
            registry: Some(format!("{}:{}", self.host(), registry.port())),
            cert_pem: self.cert_pem().into(),
            key_pem: self.key_pem().into(),
        })
        .await?;
        self.hosts().add_gitlab(gitlab.records());
        let auth = Auth::Token { realm: format!("{url}/jwt/auth"), signer_pem: gitlab.jwt_cert_pem().into() };
        let registry = Registry::start(self, registry, self.tls(), auth).await?;
        Ok((gitlab, registry))
    }

    /// A registry with basic auth, which accepts `login` alone.
    pub async fn basic_registry(&self, login: &Login) -> Result<Registry> {
        self.secret(&login.password);
        let registry =
            Registry::start(self, self.free_address()?, self.tls(), Auth::Basic(login.clone())).await?;
        self.hosts().admit(registry.host(), login, chrono::DateTime::<chrono::Utc>::MAX_UTC);
        Ok(registry)
    }

    /// A registry that anyone may use, with a certificate that nobody trusts.
    pub async fn untrusted_registry(&self) -> Result<Registry> {
        let tls = Tls::issue(vec![self.host().into(), self.address().to_string()], &self.state_dir("tls")?)?;
        Registry::start(self, self.free_address()?, &tls, Auth::Open).await
    }

    /// A registry that anyone may use, and that redirects every download of a blob to `store`.
    pub async fn registry_with_blobs_at(&self, store: &str) -> Result<Registry> {
        let more = serde_json::json!({"middleware": {"storage": [{"name": "redirect", "options": {"baseurl": store}}]}});
        Registry::start_with(self, self.free_address()?, self.tls(), Auth::Open, more).await
    }

    /// A registry that anyone may use.
    pub async fn open_registry(&self) -> Result<Registry> {
        Registry::start(self, self.free_address()?, self.tls(), Auth::Open).await
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        // Nodes are left to the sandbox, which needs their container ids to remove their cgroups.
        for entry in std::fs::read_dir(&self.state).into_iter().flatten().flatten() {
            if !entry.file_name().to_string_lossy().starts_with("node") {
                std::fs::remove_dir_all(entry.path()).ok();
            }
        }
    }
}
