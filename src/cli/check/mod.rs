//! `regcred check`: each source through a token's whole life, against the real service.

mod interrupt;
mod probe;
mod report;
mod steps;
mod subjects;
mod tokens;

use std::{path::PathBuf, time::Duration};

use anyhow::{bail, ensure};
use chrono::{SubsecRound, Utc};

use self::{
    interrupt::Interrupts,
    report::{Actual, CheckReport, CheckStep, CheckedSource, StepReport, without_logins},
    steps::{LIFETIME, OpenSource, SourceCheck},
    subjects::{CheckSubject, SubjectArgs},
};
use super::common::{
    Exit, ManifestObjects, NamespaceArgs, Opening, OperatorArgs, Origins, OutputArgs, Palette, Recipients,
    ResourceKind, access, error,
    manifests::{self, Depth},
    output, values,
};
use crate::{
    api::{Failure, Reason, SourceId, SourceSpec, credential::RegistryCredentialSpec},
    registry::{Image, Prober, RegistryKey},
    rules::{settings::Settings, template::Template},
    source::{self, GrantQuery, Inputs, Issuer, OpenRequest, Opened},
};
use tokio::sync::Mutex;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  regcred check gitlab -n shop                             Mint a token, pull with it, revoke it
  regcred check gitlab -n shop --expiry                    Also see a token expire
  regcred check -f new.yaml --send-secrets-to gitlab.com   Before applying, with the cluster's API token
  regcred check ecr -n shop --image $REGISTRY/app:1        Prove the right to pull that image
  regcred check registryissuer/company --project team/app  Try an issuer's API token there

Exit codes: 0 no step failed, 1 a step failed, 2 the check could not be made.")]
pub struct Args {
    #[command(flatten)]
    subject: SubjectArgs,
    /// Also prove the right to pull this image, besides verify.images; repeat it for more
    #[arg(long, value_parser = |text: &str| Image::parse(text.trim()).map_err(|error| error.to_string()))]
    image: Vec<Image>,
    /// Also wait for a short token to expire, and see that it is refused then
    #[arg(long)]
    expiry: bool,
    /// The longest wait for a token to expire
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = values::duration, requires = "expiry")]
    timeout: Duration,
    #[command(flatten)]
    recipients: Recipients,
    #[command(flatten)]
    output: OutputArgs,
    /// Certificates to trust, in PEM, as the operator's flag of that name gives
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Let credentials go to http:// addresses
    #[arg(long)]
    allow_http: bool,
    #[command(flatten)]
    operator: OperatorArgs,
    #[command(flatten)]
    cluster: NamespaceArgs,
}

pub async fn run(args: Args) -> anyhow::Result<Exit> {
    let origins = args.origins().await?;
    let subjects = args.subject.subjects(&origins).await?;
    let checker = Checker {
        args: &args,
        origins: &origins,
        // Operators and other checks revoke only tokens with their own ids, so none touches this check's.
        id: format!("check-{:08x}", fastrand::u32(..)),
        prober: Prober::new(),
        interrupts: Interrupts::listen()?,
        minting: Mutex::default(),
    };
    let (interrupts, started_at) = (&checker.interrupts, Utc::now().trunc_subsecs(0));
    let items = tokio::select! {
        items = checker.check_all(&subjects) => items,
        () = interrupts.second.cancelled() => bail!("interrupted; a token marked {} may be left until it expires", checker.id),
    };
    let mut report = CheckReport::new(started_at, items);
    report.passed &= !interrupts.first.is_cancelled();
    match args.output.format {
        Some(format) => format.print(&report)?,
        None if interrupts.first.is_cancelled() => {}
        None => output::say(report.summary())?,
    }
    ensure!(!interrupts.first.is_cancelled(), "interrupted before the last step");
    Ok(if report.passed { Exit::Fine } else { Exit::Trouble })
}

impl Args {
    async fn origins(&self) -> anyhow::Result<Origins> {
        let net = access::local_net(self.allow_http, access::read_ca_file(self.ca_file.as_deref())?)?;
        let connection = self.cluster.connect().await.map_err(|cause| error::describe(&cause));
        let of_context = connection.as_ref().ok().map(|connection| &*connection.namespace);
        let namespace = self.cluster.namespace.as_deref().or(of_context).unwrap_or("default");
        let read = |path| ManifestObjects::new(manifests::read(path, Depth::Folder)?.objects(), namespace);
        let manifests = self.subject.filename.as_deref().map(read).transpose()?.unwrap_or_default();
        for (key, _) in manifests.resources.iter().filter(|_| self.cluster.namespace.is_some()) {
            ensure!(*key.namespace == *namespace, "the file has {key}, which is not in {namespace}; drop -n");
        }
        let recipients = self.recipients.clone();
        Ok(Origins { manifests, recipients, ..Origins::new(connection, self.operator.namespace(), net) })
    }
}

/// What all sources of a run share.
struct Checker<'a> {
    args: &'a Args,
    origins: &'a Origins,
    /// Stands in token names where an operator's have the cluster's id.
    id: String,
    prober: Prober,
    interrupts: Interrupts,
    /// Locked during a mint, so that an interrupt waits for it: an abandoned mint could create its token after the
    /// clean-up had looked for it.
    minting: Mutex<()>,
}

impl Checker<'_> {
    /// Checks one source after another, which keeps the output in order and spaces out failed log-ins.
    async fn check_all(&self, subjects: &[CheckSubject]) -> Vec<CheckedSource> {
        let (mut reports, only) = (Vec::<CheckedSource>::new(), self.args.subject.source.as_deref());
        for subject in subjects {
            // The registries of all its sources. Unless all are known, an image that matches none is no fault.
            let mut registries = only.is_none().then(Vec::new);
            for source in subject.spec.sources().filter(|source| only.is_none() || source.name == only) {
                if self.interrupts.first.is_cancelled() {
                    return reports;
                }
                let (report, found) = self.check_source(subject, &source).await;
                registries = registries.zip(found).map(|(known, found)| [known, found].concat());
                reports.push(report);
            }
            if let Some((registries, last)) = registries.zip(reports.last_mut()) {
                for step in self.unmatched_images(&subject.spec, &registries) {
                    self.show(step.text(Palette::stdout()));
                    last.steps.push(step);
                }
            }
        }
        reports
    }

    async fn check_source(
        &self,
        subject: &CheckSubject,
        spec: &SourceSpec<'_>,
    ) -> (CheckedSource, Option<Vec<RegistryKey>>) {
        let CheckSubject { kind, key, .. } = subject;
        let mut report = CheckedSource {
            kind: *kind,
            namespace: (*kind != ResourceKind::RegistryIssuer).then(|| key.namespace.to_string()),
            name: key.name.to_string(),
            source: spec.name.map(str::to_owned),
            description: source::of(spec).map(|it| without_logins(&it.describe())).unwrap_or_default(),
            steps: Vec::new(),
        };
        self.show(report.heading(Palette::stdout()));
        let mut record = |step: StepReport| {
            self.show(step.text(Palette::stdout()));
            report.steps.push(step);
        };
        let id = SourceId::new(key, spec.name);
        let expected = "a usable Secret, ServiceAccount or issuer".to_owned();
        let registries = match self.open(subject, spec, &id).await {
            Ok((source, images, used)) => {
                record(StepReport::new(CheckStep::Identity, expected, Actual::Expected(used.join(" and "))));
                let images = [images, self.args.image.clone()].concat();
                SourceCheck::new(self, &id, &mut record).run(source, &images).await
            }
            Err(failure) => {
                record(StepReport::new(CheckStep::Identity, expected, Actual::Failure(failure)));
                None
            }
        };
        (report, registries)
    }

    /// Reads what the source references, as the operator would. Also returns `verify.images`, and what was read.
    async fn open(
        &self,
        subject: &CheckSubject,
        spec: &SourceSpec<'_>,
        id: &SourceId,
    ) -> Result<(OpenSource, Vec<Image>, Vec<String>), Failure> {
        let Settings { source, registries, images, .. } = Settings::new(spec, &subject.spec.verify, false)?;
        let request = OpenRequest::new(&self.id, id, spec, &registries);
        let template = Template::parse(&subject.spec)?;
        let Opening { opened, used } = self.origins.open(spec, request).await?;
        let (opened, mut inputs) = (opened?, self.origins.inputs(&subject.key.namespace));
        if let Opened::Logins(logins) = &opened {
            template.check(spec.name, logins)?;
        }
        let mut open =
            OpenSource { opened, client: inputs.client(spec.ca_bundle).await?, lifetime: LIFETIME };
        if let Some(name) = source.issuer() {
            // The issuer must grant the resource's lifetime. The check's own is cut to that, so it is granted too.
            let Issuer { grants, api, .. } = inputs.issuer(name).await?;
            let schedule = Settings::schedule(spec, false, Some(grants.longest_lifetime()))?;
            grants.check(&GrantQuery { path: None, scopes: &[], lifetime: Some(schedule.lifetime) })?;
            open.lifetime = LIFETIME.min(schedule.lifetime);
            if spec.ca_bundle.is_none() {
                (_, open.client) = api?;
            }
        }
        Ok((open, images, used))
    }

    fn unmatched_images(&self, spec: &RegistryCredentialSpec, registries: &[RegistryKey]) -> Vec<StepReport> {
        let images = spec.verify.images.iter().filter_map(|text| Image::parse(text.trim()).ok());
        let images = images.chain(self.args.image.iter().cloned());
        let unmatched = images.filter(|image| !registries.iter().any(|key| key.matches(image)));
        let message = "no registry of this resource matches it, so no node would use the credential for it; \
                       compare its host, port and path with the look-up";
        let got = || Actual::Failure(Failure::new(Reason::PullDenied, message));
        unmatched
            .map(|image| StepReport::new(CheckStep::Pull, format!("the right to pull {image}"), got()))
            .collect()
    }

    /// Ignores errors, since a terminal that has gone must not keep tokens from being revoked.
    fn show(&self, text: String) {
        if self.args.output.format.is_none() {
            let _ = output::print(text);
        }
    }
}
