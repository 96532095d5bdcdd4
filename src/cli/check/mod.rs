//! `regcred check`: each source through a token's whole life, against the real service.

mod interrupt;
mod probe;
mod report;
mod steps;
mod subjects;
mod tokens;

use std::{path::PathBuf, time::Duration};

use anyhow::{bail, ensure};
use chrono::{SubsecRound, TimeDelta, Utc};

use self::{
    interrupt::Interrupts,
    report::{Got, Report, SourceReport, Step, StepReport, without_logins},
    steps::{LIFETIME, OpenSource, Session, SourceCheck},
    subjects::{Subject, SubjectArgs},
};
use super::{
    Outcome,
    common::{
        access,
        connection::NamespaceArgs,
        error,
        liveness::OperatorArgs,
        origins::{Opening, Origins},
        output::{self, OutputArgs, Palette},
        recipients::Recipients,
        resource::Kind,
        values,
    },
};
use crate::{
    api::{Failure, Reason, SourceId, SourceSpec, credential::RegistryCredentialSpec},
    registry::{Image, Prober, RegistryKey},
    rules::{settings::Settings, template::Template},
    source::{self, GrantQuery, OpenRequest, Opened},
};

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

pub async fn run(args: Args) -> anyhow::Result<Outcome> {
    let origins = args.origins().await?;
    let subjects =
        args.subject.subjects(&origins.manifests, &origins.connection, &origins.operator_namespace).await?;
    let checker = Checker {
        args: &args,
        origins: &origins,
        // Operators and other checks revoke only under their own ids, so nobody meets another's tokens.
        id: format!("check-{:08x}", fastrand::u32(..)),
        session: Session {
            prober: Prober::new(),
            interrupts: Interrupts::listen()?,
            expiry_wait: args.expiry.then(|| TimeDelta::from_std(args.timeout).unwrap_or(TimeDelta::MAX)),
            minting: Default::default(),
        },
    };
    let (interrupts, started_at) = (&checker.session.interrupts, Utc::now().trunc_subsecs(0));
    let items = tokio::select! {
        items = checker.check_all(&subjects) => items,
        () = interrupts.second() => bail!("interrupted; a token marked {} may be left until it expires", checker.id),
    };
    let mut report = Report::new(started_at, items);
    report.passed &= !interrupts.has_come();
    match args.output.format {
        Some(format) => format.print(&report)?,
        None if interrupts.has_come() => {}
        None => output::say(report.summary())?,
    }
    ensure!(!interrupts.has_come(), "interrupted before the last step");
    Ok(if report.passed { Outcome::Fine } else { Outcome::Trouble })
}

impl Args {
    async fn origins(&self) -> anyhow::Result<Origins> {
        let net = access::local_net(self.allow_http, access::read_ca_file(self.ca_file.as_deref())?)?;
        let connection = self.cluster.connect().await.map_err(|cause| error::describe(&cause));
        let of_context = connection.as_ref().ok().map(|connection| &*connection.namespace);
        let namespace = self.cluster.explicit().or(of_context).unwrap_or("default");
        let manifests = self.subject.manifests(namespace)?;
        for (key, _) in manifests.resources.iter().filter(|_| self.cluster.explicit().is_some()) {
            ensure!(*key.namespace == *namespace, "the file has {key}, which is not in {namespace}; drop -n");
        }
        let (operator_namespace, recipients) =
            (self.operator.namespace().to_owned(), self.recipients.clone());
        Ok(Origins { manifests, connection, operator_namespace, net, recipients })
    }
}

struct Checker<'a> {
    args: &'a Args,
    origins: &'a Origins,
    /// Stands in token names where an operator's have the cluster's id.
    id: String,
    session: Session,
}

impl Checker<'_> {
    /// One after another, which keeps the lines in order and the failed log-ins apart.
    async fn check_all(&self, subjects: &[Subject]) -> Vec<SourceReport> {
        let (mut reports, only) = (Vec::<SourceReport>::new(), self.args.subject.source.as_deref());
        for subject in subjects {
            // An image that matches none of them is at fault only once all are known.
            let mut registries = only.is_none().then(Vec::new);
            for source in subject.spec.sources().filter(|source| only.is_none() || source.name == only) {
                if self.session.interrupts.has_come() {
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
        subject: &Subject,
        spec: &SourceSpec<'_>,
    ) -> (SourceReport, Option<Vec<RegistryKey>>) {
        let Subject { kind, key, .. } = subject;
        let mut report = SourceReport {
            kind: *kind,
            namespace: (*kind != Kind::RegistryIssuer).then(|| key.namespace.to_string()),
            name: key.name.to_string(),
            source: spec.name.map(str::to_owned),
            description: without_logins(
                &source::of(spec).map(source::CredentialSource::describe).unwrap_or_default(),
            ),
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
                record(StepReport::new(Step::Identity, expected, Got::Expected(used.join(" and "))));
                let images = [images, self.args.image.clone()].concat();
                SourceCheck::new(&self.session, &id, &mut record).run(source, &images).await
            }
            Err(failure) => {
                record(StepReport::new(Step::Identity, expected, Got::Failure(failure)));
                None
            }
        };
        (report, registries)
    }

    /// Reads what the source references, as the operator would. Also returns `verify.images`, and what was read.
    async fn open(
        &self,
        subject: &Subject,
        spec: &SourceSpec<'_>,
        id: &SourceId,
    ) -> Result<(OpenSource, Vec<Image>, Vec<String>), Failure> {
        let Settings { source, registries, images, .. } = Settings::new(spec, &subject.spec.verify, false)?;
        let request = OpenRequest::new(&self.id, id, spec, &registries);
        let template = Template::parse(&subject.spec)?;
        let Opening { opened, used } = self.origins.open(source, spec, request).await?;
        let (opened, namespace) = (opened?, &subject.key.namespace);
        if let Opened::Logins(logins) = &opened {
            template.check(spec.name, logins)?;
        }
        let mut open = OpenSource {
            opened,
            client: self.origins.client(namespace, spec.ca_bundle).await?,
            lifetime: LIFETIME,
        };
        if let Some(name) = source.issuer() {
            // The resource's lifetime has to be granted, and the check's own may not be.
            let (grants, client) = self.origins.issuer(namespace, name).await?;
            let schedule = Settings::schedule(spec, false, Some(grants.longest_lifetime()))?;
            grants.check(&GrantQuery { path: None, scopes: &[], lifetime: Some(schedule.lifetime) })?;
            open.lifetime = LIFETIME.min(schedule.lifetime);
            if spec.ca_bundle.is_none() {
                open.client = client?;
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
        let got = || Got::Failure(Failure::new(Reason::PullDenied, message));
        unmatched
            .map(|image| StepReport::new(Step::Pull, format!("the right to pull {image}"), got()))
            .collect()
    }

    /// A terminal that has gone must not keep tokens from being revoked. The summary reports the error.
    fn show(&self, text: String) {
        if self.args.output.format.is_none() {
            let _ = output::print(text);
        }
    }
}
