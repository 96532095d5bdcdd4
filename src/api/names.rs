//! Names that outlive a release: clusters store them and users' manifests mention them.

pub const DEFAULT_NAMESPACE: &str = "regcred-system";
pub const FIELD_MANAGER: &str = "regcred";
pub const FINALIZER: &str = "regcred.dev/cleanup";
pub const LEASE: &str = "regcred";
pub const SERVICE_ACCOUNT: &str = "regcred";
/// Starts the name of every state Secret.
pub const STATE_PREFIX: &str = "regcred-state-";
pub const WEBHOOK_CONFIGURATION: &str = "regcred";
pub const WEBHOOK_SECRET: &str = "regcred-webhook-tls";

/// Label, `"true"`: regcred keeps this Secret up to date.
pub const MANAGED: &str = "regcred.dev/managed";
/// Label, `"true"`: this Secret in the operator's namespace holds one resource's state.
pub const STATE: &str = "regcred.dev/state";
/// Label, `"true"`: keep out of this namespace, ServiceAccount or pod.
pub const IGNORE: &str = "regcred.dev/ignore";
/// Label on a RegistryCredential: the RegistryIssuer that made it for a grant.
pub const DELIVERED_BY: &str = "regcred.dev/issuer";

/// Annotation on the Lease: the operator's `--secret-names`, between commas.
pub const SECRET_NAMES: &str = "regcred.dev/secret-names";
/// Annotation on a namespace's `default` ServiceAccount: what the namespace may ask each issuer for, as JSON.
pub const GRANTS: &str = "regcred.dev/grants";
/// Annotation on a Secret: the resource that it belongs to, as `NAMESPACE/NAME`.
pub const OWNER: &str = "regcred.dev/owner";
/// Annotation on a Secret: the Secret that these marks were put on, as `NAMESPACE/NAME`. Cloners and restores copy
/// marks, and this tells their replicas from the original.
pub const MARKED: &str = "regcred.dev/marked";
/// Annotation on a Secret: the kind of its owner, when that is not RegistryCredential.
pub const OWNER_KIND: &str = "regcred.dev/owner-kind";
/// Annotation on a Secret, `"true"`: it holds someone else's content too, and is given back, not deleted.
pub const ADOPTED: &str = "regcred.dev/adopted";
/// Annotation on a Secret: the resource that left it with `Retain`, and takes it back if it returns.
pub const RETAINED_FROM: &str = "regcred.dev/retained-from";
/// Annotation on a Secret: the keys of the labels, annotations and data that its resource asked for.
pub const APPLIED: &str = "regcred.dev/applied";
/// Annotation on a ServiceAccount: the pull Secrets that regcred put on its list, between commas.
pub const ADDED: &str = "regcred.dev/added";
/// Annotation on a ServiceAccount: the names that regcred put under its `secrets`, between commas.
pub const ADDED_MOUNTABLE: &str = "regcred.dev/added-mountable";
/// Annotation on a ServiceAccount: the field manager that kept taking regcred's entry out of its list.
pub const CONTESTED_BY: &str = "regcred.dev/contested-by";
/// Annotation on a ServiceAccount, `"true"`: resources of its namespace may exchange its tokens.
pub const IDENTITY: &str = "regcred.dev/identity";
/// Annotation on a resource: a new value rotates now.
pub const ROTATE: &str = "regcred.dev/rotate";
/// A [`ROTATE`] value that starts with this also deletes every older token.
pub const REVOKE_PREFIX: &str = "revoke:";
/// Annotation on a namespace: the namespaces whose resources may deliver plain pull Secrets here.
pub const ACCEPT_FROM: &str = "regcred.dev/accept-from";
/// Annotation on a namespace: the namespaces whose resources may deliver any Secret here.
pub const ACCEPT_ANY_FROM: &str = "regcred.dev/accept-any-from";
/// Annotation on an API token's Secret: rotate the token, and give each new one this life.
pub const SELF_ROTATE: &str = "regcred.dev/self-rotate";
/// Annotation on an API token's Secret: the last rotation, and any that is under way.
pub const SELF_ROTATION_STATE: &str = "regcred.dev/self-rotation-state";
/// The key in an API token's Secret that shows which GitLab made the token, if a rotation did.
pub const ORIGIN_KEY: &str = "regcred.origin";
/// The key in an API token's Secret with a second copy of the token that the last rotation made.
pub const LATEST_KEY: &str = "regcred.latest";
/// The key in an API token's Secret with hashes of the tokens that [`LATEST_KEY`]'s has replaced.
pub const REPLACED_KEY: &str = "regcred.replaced";

pub const PULL_SECRET_TYPE: &str = "kubernetes.io/dockerconfigjson";
pub const PULL_SECRET_KEY: &str = ".dockerconfigjson";
/// The key in an adopted Secret that holds what is needed to give it back.
pub const ADOPTION_KEY: &str = "regcred.adoption";
