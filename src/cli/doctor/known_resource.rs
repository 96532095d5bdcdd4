//! How one RegistryCredential stands to an image and a namespace, by its spec and its status. Pure.

use chrono::{DateTime, Utc};

use super::prefix::ImagePrefix;
use crate::{
    api::{ConditionType, Reason, RegistryCredential, SourceSpec, credential::Source},
    cli::common::{overdue_by, parse_reason},
    diagnosis::{GitLabAccess, Obstacle},
    registry::{Image, RegistryKey},
    rules::{
        credential::CachedCredential,
        objects::CachedNamespace,
        targeting::{NamespaceContents, Reach},
    },
};

pub struct KnownResource {
    pub credential: CachedCredential,
    sources: Vec<KnownSource>,
    /// Its namespaces are those in `names`, with no selector or exclusion.
    targets_by_name: bool,
}

pub struct KnownSource {
    name: Option<String>,
    /// Empty if neither its status nor its spec says which images it is for.
    prefixes: Vec<ImagePrefix>,
    pub how_to_grant: String,
    /// For a GitLab source.
    access: Option<GitLabAccess>,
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
        self.sources.iter().find(|source| source.prefixes.is_empty())
    }

    /// What its sources of that registry, or of that issuer, call GitLab's API with.
    pub fn gitlab_access(&self, image: &Image, issuer: Option<&str>) -> Option<&GitLabAccess> {
        self.sources.iter().find_map(|source| {
            let access = source.access.as_ref()?;
            let is_of_issuer = matches!(access, GitLabAccess::Issuer(name) if Some(&**name) == issuer);
            let is_of_host =
                |it: &ImagePrefix| matches!(it, ImagePrefix::Key(key) if key.host() == image.host());
            (is_of_issuer || source.prefixes.iter().any(is_of_host)).then_some(access)
        })
    }

    /// What keeps its Secret out of the namespace. `consenting` is the namespace as it would be if it accepted anything.
    pub fn namespace_obstacle(
        &self,
        name: &str,
        namespace: &CachedNamespace,
        contents: NamespaceContents,
        opts_out: bool,
        consenting: &CachedNamespace,
    ) -> Option<Obstacle> {
        let targeting = &self.credential.targeting;
        match targeting.reach(name, namespace, contents) {
            Reach::Target => opts_out.then_some(Obstacle::NamespaceIgnored),
            Reach::NotAccepted => Some(Obstacle::NotAccepted(targeting.needs)),
            Reach::Outside if targeting.reach(name, consenting, contents) == Reach::Target => {
                Some(Obstacle::NotAccepted(targeting.needs))
            }
            Reach::Outside => Some(Obstacle::NotTargeted {
                by_name: self.targets_by_name && !targeting.is_tenant() && !opts_out,
            }),
        }
    }

    /// The failure that its status reports for that source, or for its copy in `namespace`.
    pub fn failure(&self, source: &KnownSource, namespace: &str) -> Option<(Reason, String)> {
        let resource = &self.credential.resource;
        let status = resource.status.as_ref()?;
        let own = status.source(source.name.as_deref());
        let opening = source.name.as_ref().map(|name| format!("Source {name}: ")).unwrap_or_default();
        let own = (!own.reason.is_empty()).then(|| (&own.reason, opening + &own.message));
        let copy = format!("Secret {namespace}/{}", resource.secret_name());
        let of_copy =
            status.problems.iter().filter(|it| it.object == copy).map(|it| (&it.reason, it.message.clone()));
        own.into_iter().chain(of_copy).map(|(reason, message)| (parse_reason(reason), message)).find(
            |(reason, _)| {
                !matches!(
                    reason,
                    Reason::Succeeded | Reason::Progressing | Reason::Shadowed | Reason::Suspended
                )
            },
        )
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
        let (source, delivered) = (spec.source, resource.source_status(spec.name).registries);
        let delivered = Vec::from_iter(delivered.iter().flat_map(|key| RegistryKey::as_typed(key)));
        let mut prefixes = ImagePrefix::of(spec);
        // Once a source has delivered, its keys tell more exactly than its path or its service's address.
        prefixes.retain(|it| match it {
            ImagePrefix::Key(_) => delivered.is_empty() || !spec.registries.is_empty(),
            ImagePrefix::Path(_) => delivered.is_empty(),
            ImagePrefix::Any => false,
        });
        prefixes.extend(delivered.into_iter().map(ImagePrefix::Key));
        let access =
            source.gitlab.as_ref().and_then(|gitlab| match (&gitlab.issuer, &gitlab.api_token_secret_ref) {
                (Some(issuer), _) => Some(GitLabAccess::Issuer(issuer.clone())),
                // `regcred create` can name a token only under the usual key.
                (None, token) => {
                    let token = token.as_ref().filter(|token| token.key == "token")?;
                    Some(GitLabAccess::ApiToken { url: gitlab.url.clone(), secret: token.name.clone() })
                }
            });
        Self { name: spec.name.map(str::to_owned), prefixes, how_to_grant: how_to_grant(source), access }
    }

    /// `None` if it is not for the image, else whether it is for the whole registry.
    fn width(&self, image: &Image) -> Option<bool> {
        self.prefixes.iter().filter(|it| it.covers(image)).map(ImagePrefix::is_whole_registry).min()
    }
}

/// See [`Coverage::how_to_grant`](crate::diagnosis::Coverage::how_to_grant).
fn how_to_grant(source: &Source) -> String {
    match source {
        Source { quay: Some(quay), .. } => format!("give the robot {} the permission Read on that repository in Quay", quay.robot),
        Source { jfrog: Some(jfrog), .. } => {
            format!("let the user in the identity mapping of {} read that repository in JFrog", jfrog.provider_name)
        }
        Source { secret: Some(secret), .. } => {
            format!("let the account whose password is in Secret {} read that repository, at the registry", secret.name)
        }
        Source { ecr: Some(_), .. } => {
            "allow its IAM role or user ecr:BatchGetImage and ecr:GetDownloadUrlForLayer on that repository".to_owned()
        }
        Source { google: Some(_), .. } => "give its identity roles/artifactregistry.reader on that repository".to_owned(),
        Source { acr: Some(_), .. } => {
            "give its identity the role AcrPull, and then run `regcred rotate`, since a token keeps the rights that it had".to_owned()
        }
        _ => "add a source for the image's project to it, since a token pulls only from its own project or group".to_owned(),
    }
}
