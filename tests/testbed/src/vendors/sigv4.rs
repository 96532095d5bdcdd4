//! Checks AWS Signature Version 4 as a server does, for the path `/` with no query. It shares no code
//! with regcred's signer.

use aws_lc_rs::hmac::{HMAC_SHA256, Key, sign};
use chrono::{DateTime, NaiveDateTime, Utc};
use http::HeaderMap;

use crate::image::sha256;

/// A request, as far as its signature covers it.
pub struct Signed {
    pub key_id: String,
    pub time: DateTime<Utc>,
    pub canonical_request: String,
    scope: String,
    signature: String,
}

impl Signed {
    /// `None` unless it is signed at all, with its host among the signed headers.
    pub fn read(method: &str, headers: &HeaderMap, body: &[u8]) -> Option<Self> {
        let header = |name: &str| headers.get(name)?.to_str().ok();
        let parameters = header("authorization")?.strip_prefix("AWS4-HMAC-SHA256 ")?;
        let parameter = |name: &str| parameters.split(',').find_map(|pair| pair.trim().strip_prefix(name));
        let (key_id, scope) = parameter("Credential=")?.split_once('/')?;
        let names =
            parameter("SignedHeaders=").filter(|names| names.split(';').any(|name| name == "host"))?;
        let mut canonical_request = format!("{method}\n/\n\n");
        for name in names.split(';') {
            canonical_request += &format!("{name}:{}\n", header(name)?.trim());
        }
        Some(Self {
            key_id: key_id.into(),
            time: NaiveDateTime::parse_from_str(header("x-amz-date")?, "%Y%m%dT%H%M%SZ").ok()?.and_utc(),
            canonical_request: format!("{canonical_request}\n{names}\n{}", sha256(body)),
            scope: scope.into(),
            signature: parameter("Signature=")?.into(),
        })
    }

    pub fn is_by(&self, secret: &str, region: &str, service: &str) -> bool {
        let (day, time) = (self.time.format("%Y%m%d").to_string(), self.time.format("%Y%m%dT%H%M%SZ"));
        let text = format!(
            "AWS4-HMAC-SHA256\n{time}\n{}\n{}",
            self.scope,
            sha256(self.canonical_request.as_bytes())
        );
        let mut mac = format!("AWS4{secret}").into_bytes();
        for step in [&day, region, service, "aws4_request", &text] {
            mac = sign(&Key::new(HMAC_SHA256, &mac), step.as_bytes()).as_ref().into();
        }
        self.signature == mac.iter().map(|byte| format!("{byte:02x}")).collect::<String>()
    }
}
