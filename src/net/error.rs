//! Why a call got no reply, in words that say what to do about it.

use std::{error::Error as StdError, io, time::Duration};

use hyper_util::client::proxy::matcher::Matcher;
use rustls::CertificateError;
use url::Url;

use crate::{
    api::{Failure, MintError, Reason},
    util::text,
};

#[derive(Clone, Debug, thiserror::Error)]
#[error("{failure}")]
pub struct Error {
    pub failure: Failure,
    /// Whether the server may have acted on the request.
    pub maybe_sent: bool,
    /// The server answered the TLS greeting with something that is not TLS.
    pub not_tls: bool,
    /// One of our own limits held it back. The server is not to blame.
    pub deferred: bool,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        error.failure
    }
}

impl From<Error> for MintError {
    fn from(error: Error) -> Self {
        Self { failure: error.failure, maybe_created: error.maybe_sent }
    }
}

impl Error {
    pub(super) fn unsent(failure: Failure) -> Self {
        Self { failure, maybe_sent: false, not_tls: false, deferred: false }
    }

    /// `limit` completes "limit on".
    pub fn deferred(limit: &str) -> Self {
        let message = format!(
            "regcred's own limit on {limit} held this call back for too long; it will be tried again"
        );
        Self { deferred: true, ..Self::unsent(Failure::new(Reason::RateLimited, message)) }
    }

    /// `renewed_in` is when GitLab will allow more calls, if it is known.
    pub(super) fn out_of_budget(renewed_in: Option<Duration>) -> Self {
        let message = "GitLab's rate limit for this API token leaves no room for the call now, so it will be tried \
                       again. If this lasts, raise the limit, or spread the sources over the tokens of more users";
        let failure = Failure { retry_after: renewed_in, ..Failure::new(Reason::RateLimited, message) };
        Self { deferred: true, ..Self::unsent(failure) }
    }

    fn unanswered(message: String) -> Self {
        Self { maybe_sent: true, ..Self::unsent(Failure::new(Reason::Unreachable, message)) }
    }

    pub(super) fn timed_out(host: &str, deadline: Duration) -> Self {
        Self::unanswered(format!("{host} did not answer within {deadline:?}; check that it is up"))
    }

    pub(super) fn too_large(host: &str) -> Self {
        Self::unanswered(format!("{host} sent a reply of more than 4 MiB; check that the address is right"))
    }

    /// Names the proxy, if the call to `url` went to one. People do not expect that where `NO_PROXY` has a form that
    /// Go's clients take and this one does not.
    pub(super) fn naming_proxy(mut self, url: &Url) -> Self {
        let proxy = url.as_str().parse().ok().and_then(|uri| Matcher::from_env().intercept(&uri));
        if let Some(proxy) = proxy.as_ref().and_then(|proxy| proxy.uri().authority()) {
            self.failure.message += &format!(
                ". The call went to the proxy {proxy} of {}_PROXY. To go round that, list {} in NO_PROXY, with no * \
                 and no port",
                url.scheme().to_uppercase(),
                url.host_str().unwrap_or_default()
            );
        }
        self
    }

    pub(super) fn from_transport(host: &str, error: reqwest::Error) -> Self {
        let error = error.without_url();
        let unreachable = |message| Self::unsent(Failure::new(Reason::Unreachable, message));
        let detail =
            causes(&error).last().map(|cause| text::clean(&cause.to_string(), 120)).unwrap_or_default();
        if let Some(refusal) = find::<Failure>(&error) {
            return Self::unsent(refusal.clone());
        }
        if error.is_builder() {
            let message = format!("the credential for {host} has a character that HTTP cannot carry");
            return Self::unsent(Failure::new(Reason::SecretInvalid, message));
        }
        if !error.is_connect() {
            return Self::unanswered(format!(
                "the connection to {host} broke ({detail}); check that it is up"
            ));
        }
        match find::<rustls::Error>(&error) {
            Some(rustls::Error::InvalidCertificate(fault)) => Self::unsent(untrusted(host, fault)),
            Some(rustls::Error::InvalidMessage(_)) => {
                Self { not_tls: true, ..unreachable(format!("{host} does not speak HTTPS; check the port")) }
            }
            _ if error.is_dns() => {
                unreachable(format!("the name of {host} does not resolve; check its spelling, and DNS"))
            }
            _ => unreachable(format!("cannot connect to {host} ({detail}); check the address and firewalls")),
        }
    }
}

fn untrusted(host: &str, fault: &CertificateError) -> Failure {
    use CertificateError::*;
    let fault = match fault {
        Expired | ExpiredContext { .. } => "has expired; renew it",
        NotValidYet | NotValidYetContext { .. } => "is not valid yet; check the clocks",
        NotValidForName | NotValidForNameContext { .. } => {
            "is for another name; use a name among its subject alternative names"
        }
        _ => {
            "is not signed by a trusted authority; give its CA certificate with --ca-file, or in a resource's caBundleRef"
        }
    };
    Failure::new(Reason::UntrustedCertificate, format!("the certificate of {host} {fault}"))
}

fn find<T: StdError + 'static>(error: &reqwest::Error) -> Option<&T> {
    causes(error).find_map(|cause| cause.downcast_ref())
}

fn causes(error: &reqwest::Error) -> impl Iterator<Item = &(dyn StdError + 'static)> {
    std::iter::successors(Some(error as &(dyn StdError + 'static)), |&error| {
        // An io::Error's `source` skips the very error that it wraps.
        match error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
            Some(wrapped) => Some(wrapped as &(dyn StdError + 'static)),
            None => error.source(),
        }
    })
}
