//! Runs the current program again where it can leave nothing behind.
//!
//! The outer process fetches programs, starts the inner one, and tidies up after it. With root, the inner
//! one has network, mount and PID namespaces of its own: no packet leaves, and when it ends the kernel
//! ends all that it started. Without root, servers listen on loopback and die with their parent.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, OnceLock};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};

use crate::programs::{self, Program};
use crate::{Cmd, cluster};

const HANDOVER: &str = "REGCRED_TESTBED_SANDBOX";
const FOLDER_PREFIX: &str = "regcred-testbed-";
const LOCK_FILE: &str = "lock";
const PID_FILE: &str = "pid";
const NAMESPACES: [&str; 6] = ["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"];
const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"];

#[derive(Serialize, Deserialize)]
pub struct Sandbox {
    pub(crate) isolated: bool,
    pub(crate) regcred: PathBuf,
    pub(crate) this_program: PathBuf,
    root: PathBuf,
    programs: BTreeMap<String, PathBuf>,
}

static SANDBOX: OnceLock<Sandbox> = OnceLock::new();

/// Whether this run gets namespaces of its own, and can therefore have nodes.
pub fn has_root() -> bool {
    static HAS_ROOT: LazyLock<bool> = LazyLock::new(|| {
        if let Some(sandbox) = handed_over() {
            return sandbox.isolated;
        }
        let mut probe = Command::new("unshare");
        probe.args(NAMESPACES).arg("true").stderr(Stdio::null());
        std::env::var_os("REGCRED_TESTBED_LOOPBACK").is_none()
            && geteuid().is_root()
            && probe.status().is_ok_and(|status| status.success())
    });
    *HAS_ROOT
}

fn handed_over() -> Option<Sandbox> {
    serde_json::from_str(&std::env::var(HANDOVER).ok()?).ok()
}

/// Returns only in the inner process. `programs` pairs each program with a Kubernetes version, and
/// `regcred` gives the binary to test unless `REGCRED_BIN` names one; it is called in the outer process.
pub fn enter(
    programs: impl IntoIterator<Item = (Program, String)>,
    regcred: impl FnOnce() -> Result<PathBuf>,
) -> Result<()> {
    if let Some(sandbox) = handed_over() {
        return SANDBOX.get_or_init(|| sandbox).furnish();
    }
    let regcred = std::env::var_os("REGCRED_BIN").map_or_else(regcred, |path| Ok(path.into()))?;
    let regcred = regcred.canonicalize().with_context(|| format!("no binary at {}", regcred.display()))?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::process::exit(runtime.block_on(supervise(programs.into_iter().collect(), regcred))?)
}

async fn supervise(mut wanted: BTreeSet<(Program, String)>, regcred: PathBuf) -> Result<i32> {
    if has_root() {
        wanted.insert((Program::Ip, programs::default_kubernetes()));
    }
    let mut programs = BTreeMap::new();
    for (program, kubernetes) in wanted {
        programs.insert(key(program, &kubernetes), programs::fetch(program, &kubernetes).await?);
    }
    remove_abandoned_state();
    let root = tempfile::Builder::new().prefix(FOLDER_PREFIX).tempdir()?.keep();
    let lock = File::create(root.join(LOCK_FILE))?;
    lock.lock()?;
    let this_program = std::env::current_exe()?;
    let sandbox = Sandbox { isolated: has_root(), regcred, this_program, root, programs };

    let mut inner = match sandbox.isolated {
        true => Cmd::new("unshare").args(NAMESPACES).arg(&sandbox.this_program),
        false => Cmd::new(&sandbox.this_program),
    };
    for variable in PROXY_VARIABLES {
        inner = inner.env_remove(variable).env_remove(&variable.to_uppercase());
    }
    // Waits make errors by the thousand, and a failure's message says more than its backtrace.
    inner = inner.env("RUST_LIB_BACKTRACE", "0");
    let inner = inner.args(std::env::args_os().skip(1)).env(HANDOVER, serde_json::to_string(&sandbox)?);
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut inner = tokio::process::Command::from(inner.into_command()).spawn()?;
    std::fs::write(sandbox.root.join(PID_FILE), inner.id().unwrap_or_default().to_string())?;
    let code = tokio::select! {
        status = inner.wait() => status?.code().unwrap_or(130),
        _ = interrupt.recv() => 130,
        _ = terminate.recv() => 143,
    };
    end(&mut inner, sandbox.isolated).await;
    sandbox.tidy(code == 0).await;
    Ok(code)
}

async fn end(inner: &mut tokio::process::Child, isolated: bool) {
    let Some(pid) = inner.id() else { return };
    let child = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).ok().filter(|_| isolated);
    inner.kill().await.ok();
    // The first process of a PID namespace is the last of it to end.
    let Some(first) = child.filter(|child| !child.is_empty()) else { return };
    let ended = async || {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", first.trim()));
        stat.map_or(true, |stat| stat.contains(") Z ")).then_some(()).context("it runs")
    };
    crate::within(crate::secs(10), "the sandbox is empty", ended).await.ok();
}

fn remove_state(state: &Path) -> std::io::Result<()> {
    cluster::remove_cgroups(state);
    if state.exists() { std::fs::remove_dir_all(state) } else { Ok(()) }
}

/// A run that got kill -9 leaves no process, but it does leave its files.
fn remove_abandoned_state() {
    let folders = std::fs::read_dir(std::env::temp_dir()).into_iter().flatten().flatten();
    for folder in folders.filter(|folder| folder.file_name().to_string_lossy().starts_with(FOLDER_PREFIX)) {
        let (ours, path) =
            (|it: std::fs::Metadata| it.is_dir() && it.uid() == geteuid().as_raw(), folder.path());
        let abandoned = || File::open(path.join(LOCK_FILE)).is_ok_and(|lock| lock.try_lock().is_ok());
        if folder.metadata().is_ok_and(ours) && path.join("state").exists() && abandoned() {
            remove_state(&path.join("state")).ok();
        }
    }
}

/// What to put before a command in another terminal, so that it reaches the sandbox's network.
pub fn entrance() -> Result<String> {
    let Sandbox { isolated: true, root, .. } = current() else { return Ok(String::new()) };
    Ok(format!("nsenter --net --target {} ", std::fs::read_to_string(root.join(PID_FILE))?))
}

fn key(program: Program, kubernetes: &str) -> String {
    format!("{program:?} {kubernetes}")
}

pub(crate) fn current() -> &'static Sandbox {
    SANDBOX.get().expect("sandbox::enter comes first")
}

impl Sandbox {
    pub(crate) fn program(&self, program: Program, kubernetes: &str) -> &Path {
        let path = self.programs.get(&key(program, kubernetes));
        path.unwrap_or_else(|| panic!("{program:?} was not fetched: add .needs([Program::{program:?}])"))
    }

    /// Logs and scratch files, which a failure keeps.
    pub(crate) fn logs(&self) -> PathBuf {
        self.root.join("logs")
    }

    /// Databases and images, which are never kept.
    pub(crate) fn state(&self) -> PathBuf {
        self.root.join("state")
    }

    pub(crate) fn hosts_file(&self) -> PathBuf {
        self.state().join("hosts")
    }

    /// Runs lines of `ip` commands, in the named network namespace or in the sandbox's.
    pub(crate) fn ip(&self, namespace: Option<&str>) -> Cmd {
        let ip = Cmd::new(self.program(Program::Ip, &programs::default_kubernetes()));
        ip.args(namespace.into_iter().flat_map(|name| ["-netns", name])).args(["-batch", "-"])
    }

    fn furnish(&self) -> Result<()> {
        std::fs::create_dir_all(self.logs())?;
        std::fs::create_dir_all(self.state())?;
        if !self.isolated {
            return Ok(());
        }
        std::fs::write(self.hosts_file(), "127.0.0.1 localhost\n")?;
        bind(&self.hosts_file(), Path::new("/etc/hosts"))?;
        std::fs::create_dir_all("/run/netns")?;
        mount_tmpfs("/run/netns")?;
        std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
        // On the loopback device the whole range is local, so each site can just pick an address.
        let network = self.ip(None).stdin("link set lo up\naddress add 10.64.0.1/12 dev lo\n");
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(network.run())?;
        Ok(())
    }

    async fn tidy(&self, succeeded: bool) {
        // Without root, the servers are still ending, and write until then.
        let remove = async || Ok(remove_state(&self.state())?);
        crate::within(crate::secs(5), "the state is removed", remove).await.ok();
        std::fs::remove_dir(self.logs()).ok();
        if self.logs().exists() && (!succeeded || keeps_logs()) {
            eprintln!("logs are in {}", self.logs().display());
        } else {
            std::fs::remove_dir_all(&self.root).ok();
        }
    }
}

pub(crate) fn keeps_logs() -> bool {
    std::env::var_os("REGCRED_TESTBED_KEEP_LOGS").is_some()
}

pub(crate) fn bind(source: &Path, target: &Path) -> Result<()> {
    mount(Some(source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)
        .with_context(|| format!("cannot mount over {}", target.display()))
}

pub(crate) fn mount_tmpfs(target: &str) -> Result<()> {
    mount(Some("tmpfs"), target, Some("tmpfs"), MsFlags::empty(), None::<&str>)
        .with_context(|| format!("cannot mount over {target}"))
}
