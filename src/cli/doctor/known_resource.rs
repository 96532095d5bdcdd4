//! How one RegistryCredential stands to an image and a namespace, by its spec and its status. Pure.

use chrono::{DateTime, Utc};

use crate::{
    api::{ConditionStatus, ConditionType, Reason, RegistryCredential, SourceSpec},
    cli::common::{overdue_by, parse_reason},
    diagnosis::Obstacle,
    gitlab::Destination,
    registry::{Image, RegistryKey},
    rules::{
        credential::CachedCredential,
        objects::CachedNamespace,
        targeting::{NamespaceContents, Reach},
    },
    util::text::is_within,
};

pub struct KnownResource {
    pub credential: CachedCredential,
    sources: Vec<KnownSource>,
    /// Its namespaces are those in `names`, with no selector or exclusion.
    targets_by_name: bool,
}

pub struct KnownSource {
    name: Option<String>,
    keys: Vec<RegistryKey>,
    /// Its path in GitLab. Until it has had a token, only this tells which images it is for.
    path: Option<String>,
}

impl KnownResource {
    pub fn new(resource: RegistryCredential, operator_namespace: &str) -> Self {
        let sources = resource.spec.sources().map(|source| KnownSource::new(&source, &resource)).collect();
        let selection = &resource.spec.target.namespaces;
        let targets_by_name =
            selection.names.is_some() && selection.selector.is_none() && selection.exclude.is_empty();
        let credential = CachedCredential::new(resource, operator_namespace.into());
        Self { credential, sources, targets_by_name }
    }

    /// The source that is for the image, and whether it is for the image's whole registry.
    pub fn source_for(&self, image: &Image) -> Option<(&KnownSource, bool)> {
        let each = self.sources.iter().filter_map(|source| Some((source, source.width(image)?)));
        each.min_by_key(|(_, whole_registry)| *whole_registry)
    }

    /// A source whose spec and status do not say which images it is for.
    pub fn unread_source(&self) -> Option<&KnownSource> {
        self.sources.iter().find(|source| source.keys.is_empty() && source.path.is_none())
    }

    /// What keeps its Secret out of the namespace.
    pub fn namespace_obstacle(
        &self,
        name: &str,
        namespace: &CachedNamespace,
        contents: NamespaceContents,
        opts_out: bool,
    ) -> Option<Obstacle> {
        let targeting = &self.credential.targeting;
        match targeting.reach(name, namespace, contents) {
            Reach::Target => opts_out.then_some(Obstacle::NamespaceIgnored),
            Reach::NotAccepted => Some(Obstacle::NotAccepted(targeting.needs)),
            Reach::Outside => Some(Obstacle::NotTargeted {
                by_name: self.targets_by_name && !targeting.is_tenant() && !opts_out,
            }),
        }
    }

    /// The failure that its status reports for that source, or for its copy in `namespace`.
    pub fn failure(&self, source: &KnownSource, namespace: &str) -> Option<(Reason, String)> {
        let resource = &self.credential.resource;
        let status = resource.status.as_ref()?;
        let own = status.sources.iter().find(|it| Some(&it.name) == source.name.as_ref());
        let own = own.map(|it| (&it.reason, format!("Source {}: {}", it.name, it.message)));
        let issued = ConditionType::Issued.find(&status.conditions);
        let issued = issued.filter(|issued| source.name.is_none() && issued.status == ConditionStatus::False);
        let copy = format!("Secret {namespace}/{}", resource.secret_name());
        let of_copy =
            status.problems.iter().filter(|it| it.object == copy).map(|it| (&it.reason, it.message.clone()));
        let all = own.or(issued.map(|it| (&it.reason, it.message.clone()))).into_iter().chain(of_copy);
        all.map(|(reason, message)| (parse_reason(reason), message)).find(|(reason, _)| {
            !matches!(reason, Reason::Succeeded | Reason::Progressing | Reason::Shadowed | Reason::Suspended)
        })
    }

    /// Whether its status shows that the operator is dead, for a caller who may not read the Lease.
    pub fn is_overdue(&self, now: DateTime<Utc>) -> bool {
        self.credential.resource.status.as_ref().is_some_and(|status| {
            let has_lapsed = status.expires_at.is_some_and(|expiry| expiry < now)
                && ConditionType::Ready.holds(&status.conditions);
            has_lapsed || overdue_by(status, now).is_some()
        })
    }
}

impl KnownSource {
    fn new(spec: &SourceSpec, resource: &RegistryCredential) -> Self {
        let delivered = resource.status.iter().flat_map(|status| match spec.name {
            None => &status.registries[..],
            Some(name) => {
                status.sources.iter().find(|it| it.name == name).map_or(&[][..], |it| &it.registries)
            }
        });
        let source = spec.source;
        let clouds = (source.ecr.iter().map(|it| &it.registry))
            .chain(source.google.iter().map(|it| &it.registry))
            .chain(source.acr.iter().map(|it| &it.registry))
            .filter(|_| spec.registries.is_empty());
        let keys: Vec<RegistryKey> = delivered
            .chain(spec.registries)
            .chain(clouds)
            .filter_map(|key| RegistryKey::as_typed(key).ok())
            .collect();
        let path = source.gitlab.as_ref().filter(|_| keys.is_empty()).and_then(|gitlab| {
            let place =
                Destination::parse(&gitlab.url, gitlab.project.as_ref(), gitlab.group.as_ref()).ok()?;
            let owner = place.owner()?;
            owner.id().is_none().then(|| owner.to_string().to_ascii_lowercase())
        });
        Self { name: spec.name.map(str::to_owned), keys, path }
    }

    /// `None` if it is not for the image, else whether it is for the whole registry.
    fn width(&self, image: &Image) -> Option<bool> {
        let by_path = self.path.as_ref().filter(|path| is_within(image.repository(), path)).map(|_| false);
        self.keys.iter().filter(|key| key.matches(image)).map(|key| key.path().is_empty()).min().or(by_path)
    }
}
