//! What a whole run needs, known before the scenarios are compiled.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::Program::{self, *};
use super::{NEWEST_KUBERNETES, OLDEST_KUBERNETES, default_kubernetes};

/// Programs, each with the version of Kubernetes that it must suit.
pub type Programs = BTreeSet<(Program, String)>;

/// What the scenarios ask for, but for those of `--full`, which fetch their own. [`check_list`] keeps this true.
pub fn for_scenarios(with_root: bool) -> Programs {
    let control_plane = [ApiServer, ControllerManager, Etcd, Kubectl, Registry, Busybox];
    let tools = [Etcdctl, Helm, Jq, Lua, Prometheus, Promtool, PythonGitlab, ReleasedRegcred];
    let linters = [Actionlint, CargoDeny, Luacheck, Shellcheck];
    let for_nodes = [CniBridge, Containerd, Kubelet, Runc, Scheduler];
    let for_root = |tool| for_nodes.into_iter().chain([tool]).filter(move |_| with_root);

    let programs = control_plane.into_iter().chain(tools).chain(linters).chain(for_root(Buildah));
    let oldest = control_plane.map(|program| (program, OLDEST_KUBERNETES.into()));
    let newest = control_plane.into_iter().chain([Helm]).chain(for_root(Jq));
    let newest = newest.map(|program| (program, NEWEST_KUBERNETES.into()));
    programs.map(|program| (program, default_kubernetes())).chain(oldest).chain(newest).collect()
}

/// Fails unless [`for_scenarios`] is exactly what is `asked` for, and can be had with those rights.
pub(crate) fn check_list(asked: &Programs, with_root: bool) -> Result<()> {
    let listed = for_scenarios(with_root);
    let (unlisted, unused): (Vec<_>, Vec<_>) =
        (asked.difference(&listed).collect(), listed.difference(asked).collect());
    ensure!(
        unlisted.is_empty() && unused.is_empty(),
        "in {}, for a run {} root, add {unlisted:?} and remove {unused:?}",
        file!(),
        if with_root { "with" } else { "without" },
    );
    for (program, kubernetes) in asked.iter().filter(|_| !with_root) {
        let sources = program.entry(kubernetes).sources;
        ensure!(
            !sources.iter().any(super::Source::needs_root),
            "only root can install {program:?}: give it another source, or mark its scenarios `as_root`"
        );
    }
    Ok(())
}
