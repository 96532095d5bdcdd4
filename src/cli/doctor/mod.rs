//! `regcred doctor`: reads the cluster, asks the registries, and reports. It changes nothing.

mod commands;
mod gather;
mod installation;
mod known_resource;
mod manifests;
mod owners;
mod prefix;
mod remedy;
mod report;
mod rewrites;
mod rights;
mod subjects;
mod text;

use std::path::PathBuf;

use futures::{StreamExt, stream};

use self::{commands::Shell, report::DoctorReport};
use super::common::{
    Connection, Exit, OperatorArgs, OutputArgs, Recipients, ScopeArgs, Spinner, access, output, values,
};
use crate::{
    diagnosis::{self, Answers, Diagnosis, ObservedCluster},
    net::{Client, Net},
    registry::{ProbeTarget, Prober},
};

/// Calls under way at once, to the API server or to registries.
const CONCURRENCY: usize = 8;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  regcred doctor -n shop               Explain every stuck pod in a namespace
  regcred doctor web-7d4b9-x2x8q       Explain one pod
  regcred doctor -A --workloads        Also find what would fail on a node without the image
  helm template . | regcred doctor -f -
                                       Find what would fail, before it is installed

It needs no operator and changes nothing. It exits with 0 if all is well, 1 on findings, and 2 if it
could not look.")]
pub struct Args {
    /// Look at this pod only, stuck or not
    #[arg(value_parser = pod_name, conflicts_with = "all_namespaces")]
    pod: Option<String>,
    /// Also check that each workload, and whatever else owns a running pod, could pull afresh
    #[arg(long)]
    workloads: bool,
    /// Judge the manifests in this file or folder, or with - in stdin, before they are applied; at most 16 MiB
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["pod", "workloads", "all_namespaces"])]
    filename: Option<PathBuf>,
    /// With -f, call no cluster and no registry: judge only image names, Secrets' shapes and regcred's resources
    #[arg(long, requires = "filename")]
    offline: bool,
    #[command(flatten)]
    recipients: Recipients,
    /// Certificates to trust when calling registries, in PEM
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Log in to registries that speak only plain HTTP
    #[arg(long)]
    allow_http: bool,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    scope: ScopeArgs,
    #[command(flatten)]
    operator: OperatorArgs,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let net = access::local_net(args.allow_http, access::read_ca_file(args.ca_file.as_deref())?)?;
    let (report, connection) = match &args.filename {
        Some(path) => (manifests::run(&args, path, net).await?, None),
        None => {
            let connection = args.scope.connect().await?;
            (examine_cluster(&args, &connection, net).await?, Some(connection))
        }
    };
    let suggest_workloads = args.pod.is_none() && !args.workloads && connection.is_some();
    match args.output.format {
        Some(format) => format.print(&report)?,
        None => output::print(text::render(&report, connection.as_ref(), suggest_workloads))?,
    }
    Ok(if report.findings.is_empty() { Exit::Fine } else { Exit::Trouble })
}

async fn examine_cluster(args: &Args, connection: &Connection, net: Net) -> anyhow::Result<DoctorReport> {
    let progress = Spinner::start("Reading pods");
    let found = subjects::find(connection, args.pod.as_deref(), args.workloads).await?;
    let (facts, gaps) =
        gather::facts(connection, &args.operator, found.subjects, &Default::default(), &progress).await;
    let mut diagnosis = consult(&facts, &net.client(None)?, &progress).await;
    rewrites::set_aside(connection, &mut diagnosis).await;
    diagnosis.unchecked.extend(found.gaps.into_iter().chain(gaps));
    let shell = Shell::new(connection, args.ca_file.as_deref(), &diagnosis).await;
    Ok(DoctorReport::new(diagnosis, found.checked, &shell))
}

/// Runs the rules and answers their questions, until they have no more.
async fn consult(facts: &ObservedCluster, client: &Client, progress: &Spinner) -> Diagnosis {
    let (prober, mut answers) = (&Prober::new(), Answers::default());
    loop {
        let diagnosis = diagnosis::diagnose(facts, &mut answers);
        let questions = answers.open_questions();
        if questions.is_empty() {
            return diagnosis;
        }
        let total = questions.len();
        let mut verdicts = stream::iter(questions.into_iter().enumerate())
            .map(|(index, question)| async move {
                progress.set(format!("Asking {} ({} of {total})", question.image.host(), index + 1));
                let target = ProbeTarget::Image(question.image.clone());
                (prober.check(client, &target, question.login.as_ref()).await, question)
            })
            .buffer_unordered(CONCURRENCY);
        while let Some((verdict, question)) = verdicts.next().await {
            answers.record(question, verdict);
        }
    }
}

/// Takes a name as `kubectl get -o name` prints it, too.
fn pod_name(text: &str) -> Result<String, String> {
    match text.split_once('/') {
        None => values::object_name(text),
        Some(("pod" | "pods" | "po", name)) => values::object_name(name),
        Some(_) => Err("name a pod, or leave the name out to look at the whole namespace (-n)".to_owned()),
    }
}
