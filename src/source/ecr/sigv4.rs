//! AWS Signature Version 4, for a request to the path `/` with no query. Pure.

use aws_lc_rs::{digest, hmac};
use chrono::{DateTime, Utc};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";

pub struct Signer<'a> {
    pub key_id: &'a str,
    pub secret: &'a str,
    pub region: &'a str,
    pub service: &'a str,
    pub time: DateTime<Utc>,
}

impl Signer<'_> {
    /// The value of `x-amz-date`.
    pub fn date(&self) -> String {
        self.time.format("%Y%m%dT%H%M%SZ").to_string()
    }

    /// The value of `authorization`. `headers` have distinct lower-case names, among them `host` and
    /// `x-amz-date`, and values without needless spaces.
    pub fn authorization(&self, method: &str, headers: &[(&str, &str)], body: &[u8]) -> String {
        let mut headers = headers.to_vec();
        headers.sort_unstable();
        let lines: String = headers.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
        let names = headers.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(";");
        let request = [method, "/", "", &lines, &names, &sha256(body)].join("\n");

        let day = self.time.format("%Y%m%d").to_string();
        let parts = [&day, self.region, self.service, "aws4_request"];
        let scope = parts.join("/");
        let to_sign = [ALGORITHM, &self.date(), &scope, &sha256(request.as_bytes())].join("\n");
        let key = parts.into_iter().fold(format!("AWS4{}", self.secret).into_bytes(), mac);
        let signature = hex(&mac(key, &to_sign));
        format!(
            "{ALGORITHM} Credential={}/{scope}, SignedHeaders={names}, Signature={signature}",
            self.key_id
        )
    }
}

fn mac(key: Vec<u8>, text: &str) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
}

fn sha256(bytes: &[u8]) -> String {
    hex(digest::digest(&digest::SHA256, bytes).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
