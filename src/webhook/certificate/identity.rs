//! One self-signed certificate with its key. The API server trusts it directly, so there is no CA key to guard.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, TimeDelta, Utc};
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair};
use rustls::{
    RootCertStore, ServerConfig,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};

use crate::net::tls_provider;
use crate::util::token::Token;

const LIFE: TimeDelta = TimeDelta::days(365);
/// For an API server whose clock is behind ours.
const BACKDATING: TimeDelta = TimeDelta::days(1);

#[derive(Clone)]
pub struct ServingCertificate {
    /// In PEM, like the key.
    pub certificate: String,
    pub key: Token,
    pub tls: Arc<ServerConfig>,
    der: CertificateDer<'static>,
}

impl ServingCertificate {
    pub fn generate(host: &str, now: DateTime<Utc>) -> Result<Self, rcgen::Error> {
        let date = |time| rcgen::date_time_ymd(1970, 1, 1) + since_epoch(time);
        let mut params = CertificateParams::new([host.to_owned()])?;
        // Verifiers look a trusted certificate up by its subject, so each has its own.
        params
            .distinguished_name
            .push(DnType::CommonName, format!("regcred webhook {:08x}", fastrand::u32(..)));
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        (params.not_before, params.not_after) = (date(now - BACKDATING), date(now + LIFE));
        let key = KeyPair::generate()?;
        let certificate = params.self_signed(&key)?.pem();
        Self::read(certificate.as_bytes(), key.serialize_pem().as_bytes())
            .ok_or(rcgen::Error::CouldNotParseCertificate)
    }

    /// `None` unless both can be read and belong together.
    pub fn read(certificate: &[u8], key: &[u8]) -> Option<Self> {
        let der = CertificateDer::from_pem_slice(certificate).ok()?;
        let tls = ServerConfig::builder_with_provider(tls_provider());
        let tls = tls.with_safe_default_protocol_versions().ok()?.with_no_client_auth();
        let tls = tls.with_single_cert(vec![der.clone()], PrivateKeyDer::from_pem_slice(key).ok()?).ok()?;
        Some(Self {
            certificate: format!("{}\n", str::from_utf8(certificate).ok()?.trim()),
            key: Token::new(str::from_utf8(key).ok()?),
            tls: Arc::new(tls),
            der,
        })
    }

    /// Whether a client that trusts it would accept it from `host` at that time.
    pub fn is_valid(&self, host: &str, time: DateTime<Utc>) -> bool {
        let verify = || {
            let mut roots = RootCertStore::empty();
            roots.add(self.der.clone()).ok()?;
            let provider = tls_provider();
            let verifier =
                WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build().ok()?;
            let time = UnixTime::since_unix_epoch(since_epoch(time));
            verifier.verify_server_cert(&self.der, &[], &ServerName::try_from(host).ok()?, &[], time).ok()
        };
        verify().is_some()
    }
}

fn since_epoch(time: DateTime<Utc>) -> Duration {
    Duration::from_secs(time.timestamp().try_into().unwrap_or(0))
}
