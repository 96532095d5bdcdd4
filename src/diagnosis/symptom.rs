//! What a node's error text says about a pull, whichever runtime wrote it.

use crate::api::Reason;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Symptom {
    InvalidName,
    /// The runtime wants the registry spelled out.
    ShortName,
    /// The node does not use the image, for a reason of its own that is no failed pull.
    RejectedByNode,
    /// The image is not on the node, and the pod forbids pulling it.
    NeverPulled,
    /// The kubelet could not decode one of the pod's Secrets, and so tried none.
    UnreadableSecret,
    WrongPlatform,
    NotFound,
    RateLimited,
    UntrustedCertificate,
    PlainHttp,
    /// The host answered with a web page in place of a manifest.
    NotARegistry,
    Unreachable,
    /// The node sent no credential, and one is needed.
    Anonymous,
    /// Access was denied; the text does not say whether a credential was sent.
    Denied,
    /// The answer was 401: the node's credential was refused, or a basic-auth registry got none.
    Refused,
    Unrecognised,
    /// The kubelet is waiting to try again and does not repeat why. An earlier text has the cause.
    BackingOff,
}

/// Texts embed image names and URLs, so every phrase has a space, which those cannot. With several
/// credentials a text joins several errors; the first match wins, and so the attempt that got furthest.
const PHRASES: [(Symptom, &[&str]); 12] = [
    (
        Symptom::ShortName,
        &[
            "short name mode is enforcing",
            "did not resolve to an alias",
            "short-name resolution enforced",
            "no unqualified-search registries",
        ],
    ),
    (
        Symptom::UnreadableSecret,
        &[
            "illegal base64 data",
            "unable to parse auth field",
            "into Go struct field",
            "into Go value of type",
        ],
    ),
    (Symptom::WrongPlatform, &["no match for platform", "no matching manifest for", "no image found in"]),
    (Symptom::NotARegistry, &["media type text/html", "MIME type text/html"]),
    (Symptom::NotFound, &[": not found", "manifest unknown", "name unknown"]),
    (
        Symptom::RateLimited,
        &["429 Too Many Requests", "toomanyrequests: ", "too many requests to registry", "pull QPS exceeded"],
    ),
    (Symptom::UntrustedCertificate, &["failed to verify certificate", "x509: certificate", "x509: cannot"]),
    (Symptom::PlainHttp, &["server gave HTTP response to HTTPS client"]),
    (
        Symptom::Unreachable,
        &[
            "no such host",
            "dial tcp",
            "i/o timeout",
            "connection refused",
            "connection reset",
            "TLS handshake timeout",
            "context deadline exceeded",
            "Client.Timeout exceeded",
            "500 Internal Server Error",
            "502 Bad Gateway",
            "503 Service Unavailable",
            "504 Gateway Time",
        ],
    ),
    (Symptom::Anonymous, &["failed to fetch anonymous token", "no basic auth credentials"]),
    (
        Symptom::Denied,
        &[
            "pull access denied",
            "insufficient_scope: ",
            "requested access to the resource is denied",
            "access forbidden",
            "403 Forbidden",
            "403 (Forbidden)",
            "unauthorized: authentication required",
        ],
    ),
    (
        Symptom::Refused,
        &[
            "401 Unauthorized",
            "invalid username/password",
            "HTTP Basic: Access denied",
            "incorrect username or password",
        ],
    ),
];

impl Symptom {
    /// Reads a container's `state.waiting`. `None` if it waits for something other than its image.
    pub fn of(reason: &str, message: &str) -> Option<Self> {
        let otherwise = match reason {
            "InvalidImageName" => return Some(Self::InvalidName),
            "ErrImageNeverPull" => return Some(Self::NeverPulled),
            "RegistryUnavailable" => Self::Unreachable,
            "ErrImagePull" => Self::Unrecognised,
            "ImagePullBackOff" if message.contains(": ErrImagePull") => Self::Unrecognised,
            "ImagePullBackOff" => Self::BackingOff,
            // Not searched for signs of an image: its message has the container's name, which may be any word.
            "CrashLoopBackOff" => return None,
            // Newer kubelets put the error itself where the reason belongs when they cannot decode a Secret.
            _ if Self::named_in(reason) == Some(Self::UnreadableSecret) => {
                return Some(Self::UnreadableSecret);
            }
            _ if Self::named_in(message) == Some(Self::ShortName) => Self::ShortName,
            _ if reason.contains("Pull") || reason.contains("Registry") => Self::Unrecognised,
            _ => {
                let is_named = reason.contains("Image") || reason.contains("Signature");
                return (is_named || mentions_image(reason) || mentions_image(message))
                    .then_some(Self::RejectedByNode);
            }
        };
        Some(Self::named_in(message).unwrap_or(otherwise))
    }

    /// Case is ignored, since a runtime quotes the status line as the server spelt it.
    fn named_in(text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        let found = PHRASES
            .iter()
            .find(|(_, phrases)| phrases.iter().any(|it| text.contains(&it.to_ascii_lowercase())));
        found.map(|(symptom, _)| *symptom)
    }

    /// The cause, as far as the pod alone can tell it.
    pub fn cause(self, has_pull_secrets: bool) -> Reason {
        match self {
            Self::Denied | Self::Refused if !has_pull_secrets => Reason::NoPullSecret,
            // The Secret may be missing, malformed or for another registry: from the pod alone, these look alike.
            Self::Anonymous => Reason::NoPullSecret,
            Self::Denied => Reason::PullDenied,
            Self::Refused => Reason::LoginRefused,
            Self::InvalidName | Self::ShortName => Reason::InvalidImageName,
            Self::UnreadableSecret => Reason::PullSecretMalformed,
            Self::NeverPulled | Self::WrongPlatform | Self::NotFound => Reason::ImageNotFound,
            Self::RateLimited => Reason::RateLimited,
            Self::UntrustedCertificate => Reason::UntrustedCertificate,
            Self::PlainHttp | Self::NotARegistry | Self::Unreachable => Reason::Unreachable,
            Self::RejectedByNode | Self::Unrecognised | Self::BackingOff => Reason::Unknown,
        }
    }

    /// A clause that says what happened, without quoting the node.
    pub fn describe(self) -> &'static str {
        match self {
            Self::InvalidName => "the image's name is not valid",
            Self::ShortName => "the image's name has no registry, and the node will not guess one",
            Self::RejectedByNode => "the node does not use the image, for a reason of its own",
            Self::NeverPulled => {
                "the node lacks the image or hides it from the pod, and imagePullPolicy is Never"
            }
            Self::UnreadableSecret => "the kubelet cannot decode one of the pod's pull Secrets",
            Self::WrongPlatform => "the image was not built for the node's processor or system",
            Self::NotFound => "the registry has no such image",
            Self::RateLimited => "the node's pulls are being rate-limited",
            Self::UntrustedCertificate => "the node does not trust the registry's certificate",
            Self::PlainHttp => "the registry speaks plain HTTP, and the node expects HTTPS",
            Self::NotARegistry => "the image's host answers with a web page, so it is not a registry",
            Self::Unreachable => "the node cannot reach the registry, or a host that it is sent on to",
            Self::Anonymous => "the node found no credential for the image among the pod's pull Secrets",
            Self::Denied => "the registry denies access to the repository, or has none of that name",
            Self::Refused => "the registry refuses the node's log-in (401)",
            Self::Unrecognised => "the pull fails with an error that regcred does not know",
            Self::BackingOff => "the pull failed, and the node no longer says why",
        }
    }
}

/// Whether the text speaks of an image. It goes by whole words, since names and paths may hold anything.
pub(super) fn mentions_image(text: &str) -> bool {
    let mut words = text.split(' ').map(|word| word.trim_end_matches([':', ',', '.']).to_ascii_lowercase());
    words.any(|word| ["image", "images", "pull", "pulling", "manifest", "layer"].contains(&word.as_str()))
}

/// Whether an error that we do not know may come from being turned away, and not from after being let in.
pub(super) fn may_be_about_access(text: &str) -> bool {
    let signs = [
        "failed to resolve ",
        "authoriz",
        "authentic",
        "denied: ",
        "initializing source ",
        " status",
        "credential",
    ];
    signs.iter().any(|sign| text.contains(sign))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{Symptom::*, *};

    const CONTAINERD: &[(&str, Symptom)] = &[
        ("failed to authorize: failed to fetch anonymous token: unexpected status: 403 Forbidden", Anonymous),
        (
            "pull access denied, repository does not exist or may require authorization: authorization failed: no basic auth credentials",
            Anonymous,
        ),
        (
            "failed to authorize: failed to fetch oauth token: unexpected status from GET request to URL: 401 Unauthorized",
            Refused,
        ),
        ("pulling from host reg.test failed with status code [manifests 1]: 401 Unauthorized", Refused),
        ("failed to fetch oauth token: unexpected status: 401 UNAUTHORIZED", Refused),
        ("unexpected media type text/html for sha256:1: not found", NotARegistry),
        ("failed to authorize: failed to fetch oauth token: unexpected status: 403 Forbidden", Denied),
        (
            "pull access denied, repository does not exist or may require authorization: server message: insufficient_scope: authorization failed",
            Denied,
        ),
        ("IMAGE: not found", NotFound),
        ("[failed to fetch oauth token: unexpected status: 401 Unauthorized, IMAGE: not found]", NotFound),
        ("no match for platform in manifest: not found", WrongPlatform),
        (
            "failed to do request: Head \"URL\": tls: failed to verify certificate: x509: certificate signed by unknown authority",
            UntrustedCertificate,
        ),
        ("failed to do request: Head \"URL\": http: server gave HTTP response to HTTPS client", PlainHttp),
        (
            "failed to do request: Head \"URL\": dial tcp: lookup reg.test on 10.0.0.2:53: no such host",
            Unreachable,
        ),
        ("failed to fetch anonymous token: unexpected status: 503 Service Unavailable", Unreachable),
        (
            "unexpected status code URL: 429 Too Many Requests - Server message: toomanyrequests: slow down",
            RateLimited,
        ),
        ("write /var/lib/containerd/ingest: no space left on device", Unrecognised),
    ];
    const CRI_O: &[(&str, Symptom)] = &[
        (
            "unable to retrieve auth token: invalid username/password: unauthorized: HTTP Basic: Access denied",
            Refused,
        ),
        ("Requesting bearer token: received unexpected HTTP status: 403 Forbidden", Denied),
        ("Requesting bear token: invalid status code from registry 403 (Forbidden)", Denied),
        ("reading manifest 1 in IMAGE: requested access to the resource is denied", Denied),
        ("reading manifest 1 in IMAGE: manifest unknown", NotFound),
        ("too many requests to registry", RateLimited),
        (
            "pinging container registry reg.test: Get \"URL\": tls: failed to verify certificate: x509: unknown",
            UntrustedCertificate,
        ),
        (
            "pinging container registry reg.test: Get \"URL\": dial tcp: lookup reg.test: no such host",
            Unreachable,
        ),
    ];
    const DOCKER: &[(&str, Symptom)] = &[
        ("Head \"URL\": unauthorized: HTTP Basic: Access denied", Refused),
        ("Head \"URL\": denied: access forbidden", Denied),
        ("pull access denied for IMAGE, repository does not exist or may require 'docker login'", Denied),
        ("Get URL: no basic auth credentials", Anonymous),
        ("manifest for IMAGE not found: manifest unknown", NotFound),
        ("no matching manifest for linux/arm64 in the manifest list entries", WrongPlatform),
        ("Get URL: x509: certificate signed by unknown authority", UntrustedCertificate),
        ("Get URL: dial tcp: lookup reg.test on 10.0.0.2:53: no such host", Unreachable),
        ("toomanyrequests: You have reached your pull rate limit", RateLimited),
    ];

    fn texts(image: &str) -> impl Iterator<Item = (String, Symptom)> {
        [
            (
                "failed to pull and unpack image \"IMAGE\": failed to resolve reference \"IMAGE\": ",
                CONTAINERD,
            ),
            ("initializing source docker://IMAGE: ", CRI_O),
            ("Error response from daemon: ", DOCKER),
        ]
        .into_iter()
        .flat_map(|(prefix, texts)| {
            texts.iter().map(move |(text, symptom)| (format!("{prefix}{text}"), *symptom))
        })
        .map(move |(text, symptom)| (text.replace("URL", "https://IMAGE").replace("IMAGE", image), symptom))
    }

    #[test]
    fn each_runtimes_texts_are_recognised_also_during_back_off() {
        for (text, symptom) in texts("reg.test/team/app:1") {
            assert_eq!(Symptom::of("ErrImagePull", &text), Some(symptom), "{text}");
            let repeated = format!("Back-off pulling image \"app\": ErrImagePull: {text}");
            assert_eq!(Symptom::of("ImagePullBackOff", &repeated), Some(symptom), "{text}");
        }
    }

    #[test]
    fn the_kubelets_own_texts_are_recognised() {
        for (reason, message, expected) in [
            ("ImagePullBackOff", "Back-off pulling image \"app\"", Some(BackingOff)),
            ("ErrImagePull", "illegal base64 data at input byte 2", Some(UnreadableSecret)),
            ("unable to parse auth field", "unable to parse auth field", Some(UnreadableSecret)),
            ("InvalidImageName", "", Some(InvalidName)),
            ("ErrImageNeverPull", "", Some(NeverPulled)),
            ("CreateContainerConfigError", "secret \"x\": not found", None),
            ("ContainerCreating", "", None),
            (
                "ImageInspectError",
                "short name mode is enforcing, but image name x returns ambiguous list",
                Some(ShortName),
            ),
            ("ErrImagePull", "short-name \"x\" did not resolve to an alias", Some(ShortName)),
            ("ImageInspectError", "context deadline exceeded", Some(RejectedByNode)),
            ("SignatureValidationFailed", "", Some(RejectedByNode)),
            ("CreateContainerError", "error unpacking image: no space left on device", Some(RejectedByNode)),
            ("Quarantined", "The scanner has not passed this image.", Some(RejectedByNode)),
            ("PullThrottled", "429 Too Many Requests", Some(RateLimited)),
            ("CreateContainerConfigError", "secret \"image\" not found", None),
            ("RunContainerError", "exec: \"/image-server\": no such file", None),
            ("CrashLoopBackOff", "back-off 10s restarting failed container=image pod=image", None),
        ] {
            assert_eq!(Symptom::of(reason, message), expected);
        }
    }

    #[test]
    fn a_pod_without_secrets_was_denied_for_that_reason() {
        assert_eq!((Denied.cause(false), Denied.cause(true)), (Reason::NoPullSecret, Reason::PullDenied));
        assert_eq!(NotFound.cause(false), Reason::ImageNotFound);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_images_name_never_changes_the_symptom(
            image in "reg\\.test:(401|403|429)/(x509|toomanyrequests|insufficient_scope|denied):(x509|404|[a-z0-9]{1,8})",
        ) {
            for (text, symptom) in texts(&image) {
                prop_assert_eq!(Symptom::of("ErrImagePull", &text), Some(symptom), "{}", text);
            }
        }
    }
}
