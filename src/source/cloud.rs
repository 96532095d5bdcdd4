//! What the sources for AWS, Google and Azure share: checking their fields, and calling their hosts.

use http::Method;

use super::{WorkloadIdentity, exchange};
use crate::{
    api::{Failure, Reason},
    net::{BadReply, Client, Reply, Request, Service},
    registry::RegistryKey,
    util::text,
};

/// Says that `field` must look like `form`. Its value is not shown, as it may be a secret pasted in the wrong place.
pub fn malformed(field: &str, form: &str) -> Failure {
    Failure::new(Reason::InvalidSpec, format!("{field} must be {form}."))
}

pub fn needs_exactly_one(field: &str, other: &str) -> Failure {
    Failure::new(Reason::InvalidSpec, format!("Set exactly one of {field} and {other}."))
}

/// Parses a source's `registry` field. `read_host` returns `None` for a host that is not one of that cloud's
/// registries.
pub fn registry<T>(
    (field, form): (&str, &str),
    typed: &str,
    read_host: fn(&str) -> Option<T>,
) -> Result<(RegistryKey, T), Failure> {
    let key = RegistryKey::parse(typed).ok();
    key.and_then(|key| read_host(key.host()).map(|read| (key, read))).ok_or_else(|| malformed(field, form))
}

/// A field that a ServiceAccount's annotation can stand in for.
pub struct Setting {
    pub field: &'static str,
    pub annotation: &'static str,
    pub form: &'static str,
    pub is_valid: fn(&str) -> bool,
}

impl Setting {
    pub fn read(
        &self,
        given: Option<&str>,
        identity: Option<&WorkloadIdentity>,
    ) -> Result<Option<String>, Failure> {
        let annotated = || identity?.annotation(self.annotation);
        match given.map(text::trim).or_else(annotated) {
            Some(value) if (self.is_valid)(value) => Ok(Some(value.to_owned())),
            Some(_) if given.is_some() => Err(malformed(self.field, self.form)),
            Some(_) => {
                Err(malformed(&format!("The ServiceAccount's annotation {}", self.annotation), self.form))
            }
            None => Ok(None),
        }
    }

    pub fn require(
        &self,
        given: Option<&str>,
        identity: Option<&WorkloadIdentity>,
    ) -> Result<String, Failure> {
        self.read(given, identity)?.ok_or_else(|| {
            let Self { field, annotation, .. } = self;
            Failure::new(
                Reason::InvalidSpec,
                format!("Set {field}, or annotate the ServiceAccount with {annotation}."),
            )
        })
    }
}

/// Lower-case letters, digits and hyphens: safe in a host name and in a path.
pub fn is_label(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

pub fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

pub fn post(host: &str, path: &str) -> Result<Request, Failure> {
    let url = format!("https://{host}{path}").parse().map_err(|_| malformed(host, "a host name"))?;
    Ok(Request::new(Method::POST, url))
}

/// [`exchange::call`], where `explain` gets only refusals: an outage or a rate limit is worded alike for all clouds.
pub async fn call<T>(
    client: &Client,
    request: Request,
    parse: impl FnOnce(&Reply) -> Result<T, BadReply>,
    explain: impl FnOnce(&Reply) -> Failure,
) -> Result<T, Failure> {
    let explain = |host: &str, reply: &Reply| {
        exchange::unavailable(Service::Cloud, host, reply).unwrap_or_else(|| explain(reply))
    };
    exchange::call(client, request, parse, explain).await
}
