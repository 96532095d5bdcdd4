//! The client against real servers on loopback.

use std::net::TcpListener;

use axum::{Router, response::Redirect, routing::get};
use axum_server::tls_rustls::RustlsConfig;
use http::{HeaderMap, Method};
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};

use super::{client::MAX_BODY, *};
use crate::util::token::Token;

fn routes() -> Router {
    let echo = async |headers: HeaderMap| format!("refused {:?}", headers["authorization"].to_str());
    Router::new()
        .route("/", get("hello"))
        .route("/echo", get(echo))
        .route("/moved", get(Redirect::temporary("/")))
        .route("/hang", get(std::future::pending::<()>))
        .route("/full", get(async || vec![0; MAX_BODY]))
        .route("/huge", get(async || vec![0; MAX_BODY + 1]))
}

async fn serve_http() -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async { axum::serve(listener, routes()).await });
    address.to_string()
}

/// The URL and the PEM of a server whose certificate is as `openssl req -x509` makes it.
async fn serve_https(name: &str, last_year: i32) -> (String, String) {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
    let key = KeyPair::generate().unwrap();
    let pem = params.self_signed(&key).unwrap().pem();
    (serve_with(&pem, &key).await, pem)
}

async fn serve_with(pem: &str, key: &KeyPair) -> String {
    let config = RustlsConfig::from_pem(pem.into(), key.serialize_pem().into()).await.unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    tokio::spawn(axum_server::from_tcp_rustls(listener, config).unwrap().serve(routes().into_make_service()));
    url
}

fn local() -> Policy {
    Policy { allow_http: true, allow_loopback: true, ..Policy::default() }
}

fn client(ca_pem: Option<&[u8]>) -> Client {
    Net::new(local(), |_| {}).unwrap().client(ca_pem).unwrap()
}

fn request(url: &str) -> Request {
    Request::new(Method::GET, url.parse().unwrap())
}

#[tokio::test]
async fn a_redirect_is_returned_not_followed() {
    let host = serve_http().await;
    assert_eq!(client(None).send(request(&format!("http://{host}/moved"))).await.unwrap().status, 307);
}

#[tokio::test]
async fn an_echoed_credential_is_blanked() {
    let (url, secret) = (format!("http://{}/echo", serve_http().await), Token::new("hunter2"));
    let reply = client(None).send(request(&url).basic("me", &secret)).await.unwrap();
    assert_eq!(reply.message(Service::Cloud).unwrap(), r#"refused Ok("Basic [redacted]")"#);
    let reply = client(None).send(request(&url).bearer(&secret)).await.unwrap();
    assert_eq!(reply.message(Service::Cloud).unwrap(), r#"refused Ok("Bearer [redacted]")"#);
}

#[tokio::test]
async fn a_reply_is_bounded_in_size_and_time() {
    let (host, client) = (serve_http().await, client(None));
    assert_eq!(client.send(request(&format!("http://{host}/full"))).await.unwrap().body.len(), MAX_BODY);
    let huge = client.send(request(&format!("http://{host}/huge"))).await.unwrap_err();
    assert!(huge.maybe_sent && huge.to_string().contains("4 MiB"), "{huge}");
    let hang = request(&format!("http://{host}/hang")).timeout(Duration::from_millis(50));
    let hang = client.send(hang).await.unwrap_err();
    assert!(hang.maybe_sent && hang.to_string().contains("did not answer"), "{hang}");
}

#[tokio::test]
async fn a_request_that_never_left_says_so() {
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let error =
        client(None).send(request(&format!("http://{}", closed.local_addr().unwrap()))).await.unwrap_err();
    assert_eq!((error.failure.reason, error.maybe_sent), (Reason::Unreachable, false));

    let host = serve_http().await;
    let error = client(None).send(request(&format!("https://{host}"))).await.unwrap_err();
    assert!(error.not_tls && !error.maybe_sent, "{error}");

    let strict = Net::new(Policy { allow_loopback: false, ..local() }, |_| {}).unwrap().client(None).unwrap();
    let error = strict.send(request(&format!("http://{host}"))).await.unwrap_err();
    assert_eq!((error.failure.reason, error.maybe_sent), (Reason::HostNotAllowed, false));
}

#[tokio::test]
async fn a_self_signed_server_is_trusted_only_through_its_own_certificate() {
    let (url, pem) = serve_https("127.0.0.1", 2200).await;
    let (_, other) = serve_https("127.0.0.1", 2200).await;
    let from_windows = format!("\u{feff}  {}", pem.replace('\n', "\r\n  "));
    for bundle in [&pem, &from_windows, &format!("{other}{pem}")] {
        assert_eq!(client(Some(bundle.as_bytes())).send(request(&url)).await.unwrap().body, b"hello");
    }
    for bundle in [None, Some(other.as_bytes())] {
        let error = client(bundle).send(request(&url)).await.unwrap_err();
        assert_eq!((error.failure.reason, error.maybe_sent), (Reason::UntrustedCertificate, false));
    }
}

#[tokio::test]
async fn a_bundle_may_hold_a_p521_authority_or_the_servers_own_certificate() {
    let mut authority = CertificateParams::new([]).unwrap();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, "authority");
    let authority_key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P521_SHA512).unwrap();
    let authority = rcgen::CertifiedIssuer::self_signed(authority, authority_key).unwrap();
    let signed = |key: &KeyPair| {
        CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(key, &authority).unwrap().pem()
    };
    let key = KeyPair::generate().unwrap();
    let (own, sibling) = (signed(&key), signed(&KeyPair::generate().unwrap()));
    let url = serve_with(&own, &key).await;
    for (bundle, is_trusted) in [(authority.pem(), true), (own, true), (sibling, false)] {
        assert_eq!(client(Some(bundle.as_bytes())).send(request(&url)).await.is_ok(), is_trusted);
    }
}

#[tokio::test]
async fn a_named_certificate_must_still_be_current_and_for_that_host() {
    for (name, last_year, words) in [("127.0.0.1", 2001, "has expired"), ("other.test", 2200, "another name")]
    {
        let (url, pem) = serve_https(name, last_year).await;
        let error = client(Some(pem.as_bytes())).send(request(&url)).await.unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_bundle_without_a_certificate_is_refused() {
    let net = Net::new(local(), |_| {}).unwrap();
    for bundle in [&b""[..], b"hello", b"\xff\x00\x80", b"-----BEGIN CERTIFICATE-----\nAAAA\n"] {
        assert_eq!(net.client(Some(bundle)).err().unwrap().reason, Reason::UntrustedCertificate);
    }
}

#[tokio::test]
async fn only_named_calls_are_observed() {
    let (sender, calls) = std::sync::mpsc::channel();
    let client = Net::new(local(), move |call| sender.send(call).unwrap()).unwrap().client(None).unwrap();
    let url = format!("http://{}", serve_http().await);
    client.send(request(&url)).await.unwrap();
    client.send(request(&url).provider("shop").operation("greet")).await.unwrap();
    let seen: Vec<_> = calls.try_iter().map(|call| (call.provider, call.operation, call.status)).collect();
    assert_eq!(seen, [("shop", "greet", Some(200))]);
}

#[tokio::test]
async fn a_tenant_keeps_connections_to_only_a_few_hosts() {
    let (client, mut closing) = (client(None), Vec::new());
    for _ in 0..6 {
        let reply = client.send(request(&format!("http://{}", serve_http().await))).await.unwrap();
        closing.push(reply.header("connection") == Some("close"));
    }
    assert_eq!(closing, [false, false, false, false, true, true]);
}

#[tokio::test]
async fn a_large_reply_waits_for_the_tenants_last_and_a_small_one_does_not() {
    let (host, client) = (serve_http().await, client(None));
    let large = || client.send(request(&format!("http://{host}/full")));
    let first = large().await.unwrap();
    let mut second = std::pin::pin!(large());
    for _ in 0..20 {
        tokio::select! {
            _ = &mut second => panic!("two large replies at once"),
            small = client.send(request(&format!("http://{host}"))) => assert!(small.is_ok()),
        }
    }
    let impatient = request(&format!("http://{host}/full")).timeout(Duration::from_secs(2));
    let error = client.send(impatient).await.unwrap_err();
    assert!(error.deferred && error.to_string().contains("regcred's own limit on large replies"), "{error}");
    let other = Caller { tenant: "other".into(), priority: Priority::Renewal };
    assert!(other.scope(large()).await.is_ok());
    drop(first);
    assert_eq!(second.await.unwrap().body.len(), MAX_BODY);
}
