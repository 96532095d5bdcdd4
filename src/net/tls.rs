//! Which certificates a client trusts.

use std::sync::{Arc, LazyLock};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, Der, ServerName, TrustAnchor, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};

use crate::{
    api::{Failure, Reason},
    util::{hash::fingerprint, text},
};

/// The system's roots, read once: every client borrows them rather than holding a copy.
static SYSTEM: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    store
});

/// The cryptography of every connection.
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

#[derive(Clone, Debug)]
pub(super) struct Roots {
    store: RootCertStore,
    /// The fingerprints of the certificates that a person named.
    given: Vec<String>,
}

impl Roots {
    pub fn system() -> Self {
        let borrowed = SYSTEM.roots.iter().map(|root| TrustAnchor {
            subject: Der::from_slice(&root.subject),
            subject_public_key_info: Der::from_slice(&root.subject_public_key_info),
            name_constraints: root.name_constraints.as_deref().map(Der::from_slice),
        });
        Self { store: borrowed.collect(), given: Vec::new() }
    }

    pub fn with(mut self, bundle: Option<&[u8]>) -> Result<Self, Failure> {
        let Some(bundle) = bundle else { return Ok(self) };
        let certificates = read_bundle(bundle);
        let (added, _) = self.store.add_parsable_certificates(certificates.iter().cloned());
        if added == 0 {
            return Err(Failure::new(
                Reason::UntrustedCertificate,
                "the CA bundle holds no readable certificate; it must be PEM, with a line \
                 -----BEGIN CERTIFICATE-----",
            ));
        }
        self.given.extend(certificates.iter().map(|certificate| fingerprint(certificate)));
        Ok(self)
    }

    pub fn into_config(self) -> Result<ClientConfig, Error> {
        let builder =
            ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let algorithms = builder.crypto_provider().signature_verification_algorithms;
        let verifier = Arc::new(Verifier { roots: self, algorithms });
        Ok(builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth())
    }
}

/// PEM however it was saved or indented, or the single binary certificate that Windows exports.
fn read_bundle(bundle: &[u8]) -> Vec<CertificateDer<'static>> {
    let Some(pem) = text::decode(bundle) else { return vec![bundle.to_vec().into()] };
    let pem = pem.split(['\r', '\n']).map(text::trim).collect::<Vec<_>>().join("\n");
    CertificateDer::pem_slice_iter(pem.as_bytes()).filter_map(Result::ok).collect()
}

/// The standard checks, with one allowance that Go's clients, and so container runtimes, make too: a server may
/// present the very certificate that is in the bundle, whoever signed it and even if it is marked as a CA, as
/// those of `openssl req -x509` are. rustls has no option for this.
#[derive(Debug)]
struct Verifier {
    roots: Roots,
    algorithms: WebPkiSupportedAlgorithms,
}

/// Whether all that is wrong is who signed a certificate, or that it is a CA. Its dates are checked before either.
fn is_about_the_chain(fault: &CertificateError) -> bool {
    match fault {
        CertificateError::UnknownIssuer => true,
        CertificateError::Other(other) => format!("{other:?}").contains("CaUsedAsEndEntity"),
        _ => false,
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(presented)?;
        let (store, algorithms) = (&self.roots.store, self.algorithms.all);
        match verify_server_cert_signed_by_trust_anchor(&parsed, store, intermediates, now, algorithms) {
            Err(Error::InvalidCertificate(fault))
                if is_about_the_chain(&fault) && self.roots.given.contains(&fingerprint(presented)) => {}
            result => result?,
        }
        verify_server_name(&parsed, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use base64::{Engine, prelude::BASE64_STANDARD};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_bundle_is_read_however_it_was_indented(
            certificates in prop::collection::vec(prop::collection::vec(any::<u8>(), 1..40), 1..4),
            gap in "[ \t]{0,3}(\r|\n|\r\n)[ \t]{0,3}",
        ) {
            let lines = certificates.iter().flat_map(|der| {
                let (begin, end) = ("-----BEGIN CERTIFICATE-----", "-----END CERTIFICATE-----");
                ["a comment".into(), begin.into(), BASE64_STANDARD.encode(der), end.into()]
            });
            let read = read_bundle(Vec::from_iter(lines).join(&gap).as_bytes());
            prop_assert_eq!(Vec::from_iter(read.iter().map(|der| der.to_vec())), certificates);
        }
    }
}
