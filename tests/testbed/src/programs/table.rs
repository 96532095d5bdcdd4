//! The programs that tests run, and where each can be had.

/// The commit of the last release, whose users and stored objects today's regcred must go on serving.
const RELEASE: &str = "592e938c01724fc1bde4f7b36c34349de13c4412";
const FIRST_RELEASE: &str = "3f373690489a12249866de02bab05a63901848e0";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Program {
    Actionlint,
    ApiServer,
    /// The command line, which is also each of the servers.
    ArgoCd,
    Buildah,
    Busybox,
    CargoDeny,
    /// The `bridge` plugin; the other plugins lie beside it.
    CniBridge,
    Containerd,
    ControllerManager,
    Etcd,
    Etcdctl,
    /// regcred as it was first released, with state format 1.
    FirstRegcred,
    Gitea,
    Helm,
    Ip,
    JFrogCli,
    Jq,
    Kubectl,
    Kubelet,
    Kustomize,
    Lua,
    Luacheck,
    Prometheus,
    Promtool,
    /// A Python that can import the three clouds' clients, and moto.
    PythonClouds,
    /// A Python that can import python-gitlab.
    PythonGitlab,
    /// A Python that can import harborapi.
    PythonHarbor,
    Redis,
    Registry,
    /// regcred as it was released, built from this repository's history.
    ReleasedRegcred,
    Ruff,
    Runc,
    Scheduler,
    Shellcheck,
}

#[derive(Clone, Debug)]
pub enum Source {
    /// A conda-forge package, with or without `=VERSION`.
    Conda(String),
    /// A Debian package, unpacked into the cache: installing it would start a service, and need root.
    Debian(&'static str),
    /// A Lua 5.1 program from Debian, unpacked with the packages that it needs, which come after it.
    DebianLua(&'static [&'static str]),
    /// A Debian package that root installs, because it needs many others. Only for scenarios that need root.
    Apt(&'static str),
    /// PyPI packages, between spaces, in a virtual environment.
    Pip(&'static str),
    /// The makers' own build (a program or a gzipped tar), and the file that lists its SHA-256.
    Release { url: String, checksums: String },
    /// A commit of this repository. The program lies in its files, at their root.
    Commit(&'static str),
}

/// What a copy that is already on the machine must be like.
pub enum Demand {
    Nothing,
    /// Run with these arguments, it prints this.
    Prints(&'static [&'static str], String),
    Static,
    /// It lies in one of these folders; PATH has another program of that name.
    Within(&'static [&'static str]),
    /// No copy will do but that from its source.
    NeverInstalled,
}

pub struct Entry {
    /// File names, the usual one first.
    pub names: &'static [&'static str],
    pub demand: Demand,
    pub sources: Vec<Source>,
}

impl Program {
    pub(super) fn entry(self, kubernetes: &str) -> Entry {
        use Source::{Apt, Commit, Debian, DebianLua, Pip};
        let arch = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
        let conda = |package: &str| Source::Conda(package.into());
        let any = |names, sources| Entry { names, demand: Demand::Nothing, sources };
        let beside = |url: String, suffix: &str| Source::Release { checksums: format!("{url}{suffix}"), url };
        let github = |repository: &str, tag: &str, file: String, checksums: &str| {
            let base = format!("https://github.com/{repository}/releases/download/{tag}");
            let checksums = format!("{base}/{}", checksums.replace("{}", &file));
            Source::Release { url: format!("{base}/{file}"), checksums }
        };
        let kube = |names: &'static [&'static str], package: &str, ask| Entry {
            names,
            demand: Demand::Prints(ask, format!("v{kubernetes}\n")),
            sources: vec![
                conda(&format!("kubernetes-{package}={kubernetes}")),
                beside(
                    format!("https://dl.k8s.io/release/v{kubernetes}/bin/linux/{arch}/{}", names[0]),
                    ".sha256",
                ),
            ],
        };
        let etcd = || {
            let file = format!("etcd-v3.5.21-linux-{arch}.tar.gz");
            vec![conda("etcd"), github("etcd-io/etcd", "v3.5.21", file, "SHA256SUMS")]
        };
        let prometheus = || {
            let file = format!("prometheus-2.53.4.linux-{arch}.tar.gz");
            vec![Debian("prometheus"), github("prometheus/prometheus", "v2.53.4", file, "sha256sums.txt")]
        };
        match self {
            Self::ApiServer => kube(&["kube-apiserver"], "server", &["--version"]),
            Self::ControllerManager => kube(&["kube-controller-manager"], "server", &["--version"]),
            Self::Scheduler => kube(&["kube-scheduler"], "server", &["--version"]),
            Self::Kubelet => kube(&["kubelet"], "server", &["--version"]),
            Self::Kubectl => kube(&["kubectl"], "client", &["version", "--client"]),
            Self::Etcd => any(&["etcd"], etcd()),
            Self::Etcdctl => any(&["etcdctl"], etcd()),
            Self::Prometheus => any(&["prometheus"], prometheus()),
            Self::Promtool => any(&["promtool"], [prometheus(), vec![Debian("promtool")]].concat()),
            Self::Registry => {
                let file = format!("registry_2.8.3_linux_{arch}.tar.gz");
                let release = github("distribution/distribution", "v2.8.3", file, "{}.sha256");
                any(&["docker-registry", "registry"], vec![Debian("docker-registry"), release])
            }
            Self::Containerd => {
                let file = format!("containerd-1.7.27-linux-{arch}.tar.gz");
                let release = github("containerd/containerd", "v1.7.27", file, "{}.sha256sum");
                any(&["containerd"], vec![Debian("containerd"), release])
            }
            Self::Runc => {
                let release =
                    github("opencontainers/runc", "v1.2.6", format!("runc.{arch}"), "runc.sha256sum");
                any(&["runc"], vec![Debian("runc"), release])
            }
            Self::CniBridge => {
                let file = format!("cni-plugins-linux-{arch}-v1.6.2.tgz");
                let release = github("containernetworking/plugins", "v1.6.2", file, "{}.sha256");
                Entry {
                    names: &["bridge"],
                    demand: Demand::Within(&["/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"]),
                    sources: vec![Debian("containernetworking-plugins"), release],
                }
            }
            Self::Busybox => {
                Entry { names: &["busybox"], demand: Demand::Static, sources: vec![Debian("busybox-static")] }
            }
            Self::Helm => {
                let release =
                    beside(format!("https://get.helm.sh/helm-v4.0.0-linux-{arch}.tar.gz"), ".sha256sum");
                // Helm 3 has no server-side apply.
                let demand = Demand::Prints(&["version", "--short"], "v4.".into());
                Entry { names: &["helm"], demand, sources: vec![conda("kubernetes-helm"), release] }
            }
            Self::Kustomize => {
                let file = format!("kustomize_v5.7.1_linux_{arch}.tar.gz");
                let release =
                    github("kubernetes-sigs/kustomize", "kustomize%2Fv5.7.1", file, "checksums.txt");
                any(&["kustomize"], vec![conda("kustomize"), release])
            }
            Self::Actionlint => {
                let file = format!("actionlint_1.7.7_linux_{arch}.tar.gz");
                let release = github("rhysd/actionlint", "v1.7.7", file, "actionlint_1.7.7_checksums.txt");
                any(&["actionlint"], vec![conda("actionlint"), release])
            }
            Self::ArgoCd => any(&["argocd"], vec![conda("argocd-cli")]),
            Self::Gitea => any(&["gitea"], vec![conda("gitea")]),
            Self::Redis => any(&["redis-server"], vec![conda("redis-server")]),
            Self::CargoDeny => any(&["cargo-deny"], vec![conda("cargo-deny")]),
            Self::JFrogCli => any(&["jf"], vec![conda("jfrog-cli")]),
            Self::Jq => any(&["jq"], vec![conda("jq")]),
            Self::Ip => any(&["ip"], vec![Apt("iproute2")]),
            Self::Buildah => any(&["buildah"], vec![Apt("buildah")]),
            Self::Lua => any(&["lua5.1", "lua"], vec![Debian("lua5.1"), conda("lua")]),
            Self::Luacheck => any(
                &["luacheck"],
                vec![DebianLua(&["lua-check", "lua-argparse", "lua-filesystem", "lua5.1"])],
            ),
            Self::ReleasedRegcred | Self::FirstRegcred => {
                let commit = if self == Self::FirstRegcred { FIRST_RELEASE } else { RELEASE };
                Entry { names: &["regcred"], demand: Demand::NeverInstalled, sources: vec![Commit(commit)] }
            }
            Self::Shellcheck => any(&["shellcheck"], vec![conda("shellcheck"), Debian("shellcheck")]),
            Self::Ruff => any(&["ruff"], vec![conda("ruff"), Pip("ruff")]),
            Self::PythonClouds => Entry {
                names: &["python3"],
                demand: Demand::NeverInstalled,
                sources: vec![Pip(
                    "moto flask flask-cors google-auth azure-identity azure-containerregistry",
                )],
            },
            Self::PythonHarbor => {
                Entry { names: &["python3"], demand: Demand::NeverInstalled, sources: vec![Pip("harborapi")] }
            }
            Self::PythonGitlab => Entry {
                names: &["python3"],
                demand: Demand::Prints(
                    &["-c", "import gitlab; print(gitlab.__title__)"],
                    "python-gitlab".into(),
                ),
                sources: vec![Pip("python-gitlab"), conda("python-gitlab")],
            },
        }
    }
}
