//! Signs the JWTs that the registry accepts.

use anyhow::{Result, anyhow};
use aws_lc_rs::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair},
};
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use chrono::Utc;
use serde_json::{Value, json};

/// The `issuer` of the registry's token auth.
pub const ISSUER: &str = "gitlab-issuer";
/// The `service` of the registry's token auth.
pub const SERVICE: &str = "container_registry";

const LIFETIME_SECONDS: i64 = 300;

pub struct Signer {
    key: EcdsaKeyPair,
    certificate: rcgen::Certificate,
}

impl Signer {
    pub fn generate() -> Result<Self> {
        let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let certificate = rcgen::CertificateParams::new([ISSUER.to_owned()])?.self_signed(&pair)?;
        let pkcs8 = pair.serialize_der();
        let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &pkcs8)
            .map_err(|error| anyhow!("loading the JWT key: {error}"))?;
        Ok(Self { key, certificate })
    }

    pub fn cert_pem(&self) -> String {
        self.certificate.pem()
    }

    /// Adds the standard claims. They ignore any skew, since a registry shares its GitLab's clock.
    pub fn sign(&self, audience: &str, mut claims: Value) -> String {
        let now = Utc::now().timestamp();
        claims["jti"] = json!(format!("{:032x}", fastrand::u128(..)));
        claims["iss"] = json!(ISSUER);
        claims["aud"] = json!(audience);
        claims["iat"] = json!(now);
        claims["nbf"] = json!(now - 5);
        claims["exp"] = json!(now + LIFETIME_SECONDS);
        let header = json!({"typ": "JWT", "alg": "ES256", "x5c": [STANDARD.encode(self.certificate.der())]});
        let signed = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let signature =
            self.key.sign(&SystemRandom::new(), signed.as_bytes()).expect("the system has randomness");
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature))
    }
}
