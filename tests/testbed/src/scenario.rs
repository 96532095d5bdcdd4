//! What a scenario is, and what it asks of the testbed.

use std::sync::Arc;

use anyhow::Result;
use futures::future::LocalBoxFuture;

use crate::programs::{NEWEST_KUBERNETES, OLDEST_KUBERNETES};
use crate::{ApiProxy, Cluster, Program, Setup, Site, World};

type Run<T> = Arc<dyn Fn(T) -> LocalBoxFuture<'static, Result<()>> + Send + Sync>;

pub(crate) enum Body {
    Alone(Run<Site>),
    Shared(Run<World>),
    Own(Run<World>),
}

pub struct Scenario {
    pub(crate) name: String,
    pub(crate) body: Body,
    pub(crate) setup: Setup,
    pub(crate) needs_root: bool,
    needs_variable: Option<&'static str>,
    needs_release: bool,
    pub(crate) full_only: bool,
    pub(crate) heavy: bool,
    programs: Vec<Program>,
}

impl Scenario {
    /// Needs no cluster.
    pub fn alone<F: Future<Output = Result<()>> + 'static>(
        run: impl Fn(Site) -> F + Send + Sync + 'static,
    ) -> Self {
        Self::new(run, Body::Alone)
    }

    /// Runs beside others, in a world whose operator is running. It must touch only what it names.
    pub fn shared<F: Future<Output = Result<()>> + 'static>(
        run: impl Fn(World) -> F + Send + Sync + 'static,
    ) -> Self {
        Self::new(run, Body::Shared)
    }

    /// Has a world to itself, as good as new, with the CRDs installed and no operator.
    pub fn own<F: Future<Output = Result<()>> + 'static>(
        run: impl Fn(World) -> F + Send + Sync + 'static,
    ) -> Self {
        Self::new(run, Body::Own)
    }

    fn new<T, F, R>(run: R, body: fn(Run<T>) -> Body) -> Self
    where
        F: Future<Output = Result<()>> + 'static,
        R: Fn(T) -> F + Send + Sync + 'static,
    {
        // A function's type is named after its path, which starts with the crate.
        let path = std::any::type_name::<R>().trim_end_matches("::{{closure}}");
        Self {
            name: path.split_once("::").map_or(path, |(_, rest)| rest).into(),
            body: body(Arc::new(move |place| Box::pin(run(place)))),
            setup: Setup::own(),
            needs_root: false,
            needs_variable: None,
            needs_release: false,
            full_only: false,
            heavy: false,
            programs: vec![Program::Registry, Program::Busybox],
        }
    }

    /// Tells apart several scenarios made from one function, or names a closure.
    pub fn named(mut self, suffix: &str) -> Self {
        self.name = format!("{}::{suffix}", self.name.trim_end_matches("::scenarios"));
        self
    }

    pub fn with_nodes(mut self) -> Self {
        self.setup.nodes = true;
        self.as_root()
    }

    pub fn as_root(mut self) -> Self {
        self.needs_root = true;
        self
    }

    /// Its own world starts bare: no CRDs, and no namespace for the operator.
    pub fn without_crds(mut self) -> Self {
        assert!(!matches!(self.body, Body::Shared(_)), "{} needs a world of its own", self.name);
        self.setup.crds = false;
        self
    }

    pub fn on_oldest_kubernetes(self) -> Self {
        self.on_kubernetes(OLDEST_KUBERNETES)
    }

    /// For what the manual says needs a later Kubernetes than the oldest, such as admission policies.
    pub fn on_newest_kubernetes(self) -> Self {
        self.on_kubernetes(NEWEST_KUBERNETES)
    }

    fn on_kubernetes(mut self, version: &str) -> Self {
        assert!(!matches!(self.body, Body::Shared(_)), "{} needs a world of its own", self.name);
        self.setup.kubernetes = version.into();
        self
    }

    /// Needs the static release build, which `cargo xtask test` names in `REGCRED_BIN`.
    pub fn on_release_build(mut self) -> Self {
        self.needs_release = true;
        self
    }

    /// Needs something that the repository cannot supply, and that this variable names.
    pub fn given(mut self, variable: &'static str) -> Self {
        self.needs_variable = Some(variable);
        self
    }

    /// Runs only with `--full`.
    pub fn full_only(mut self) -> Self {
        self.full_only = true;
        self
    }

    /// Runs at the end, by itself.
    pub fn heavy(mut self) -> Self {
        self.heavy = true;
        self
    }

    pub fn needs(mut self, programs: impl IntoIterator<Item = Program>) -> Self {
        self.programs.extend(programs);
        self
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The same scenario in a world of its own, under the chart's rights for the Secrets that `secret_names` gives.
    pub fn under_narrow_rights(
        mut self,
        secret_names: impl Fn(&World) -> Vec<String> + Send + Sync + 'static,
    ) -> Self {
        let (run, is_shared) = match self.body {
            Body::Shared(run) => (run, true),
            Body::Own(run) => (run, false),
            Body::Alone(_) => panic!("{} has no operator", self.name),
        };
        self.body = Body::Own(Arc::new(move |w| {
            let (run, names) = (run.clone(), secret_names(&w));
            Box::pin(async move {
                w.install_rights(&names).await?;
                if is_shared {
                    w.start_resident_operator().await?;
                }
                run(w.clone()).await?;
                let requests =
                    w.operators().into_iter().flat_map(|it| it.try_proxy().map(ApiProxy::requests)).flatten();
                let refused: Vec<_> = requests.filter(|it| it.status == 403 && !it.is_write()).collect();
                anyhow::ensure!(refused.is_empty(), "it tried to read past its rights: {refused:#?}");
                Ok(())
            })
        }));
        self.name = format!("narrow_rights::{}", self.name);
        self.needs([Program::Helm])
    }

    pub(crate) fn unset_variable(&self) -> Option<&'static str> {
        self.needs_variable.filter(|name| std::env::var_os(name).is_none_or(|value| value.is_empty()))
    }

    /// What this run lacks for the scenario, if anything.
    pub(crate) fn lacks(&self) -> Option<&'static str> {
        if self.needs_root && !crate::sandbox::has_root() {
            return Some("root");
        }
        let lacks_release = self.needs_release && std::env::var_os("REGCRED_BIN").is_none();
        lacks_release.then_some("the release build").or(self.unset_variable())
    }

    pub(crate) fn programs(&self) -> impl Iterator<Item = (Program, String)> {
        let cluster = if matches!(self.body, Body::Alone(_)) {
            Vec::new()
        } else {
            Cluster::programs(self.setup.nodes)
        };
        cluster
            .into_iter()
            .chain(self.programs.clone())
            .map(|program| (program, self.setup.kubernetes.clone()))
    }
}
