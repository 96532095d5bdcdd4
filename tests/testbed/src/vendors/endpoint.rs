//! Where a double listens, also under a vendor's real host name.

use std::collections::HashMap;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum_server::Handle;
use axum_server::tls_rustls::RustlsConfig;
use http::StatusCode;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

use crate::hosts::Hosts;
use crate::process::append;
use crate::{Site, sandbox, secs, within};

/// A host that nothing is served on yet.
pub struct Endpoint {
    host: String,
    listener: TcpListener,
    cert_pem: String,
    key_pem: String,
    hosts: Hosts,
}

/// Stops when it is dropped.
pub struct Server {
    handle: Handle<SocketAddr>,
    traffic: Arc<Mutex<Traffic>>,
}

#[derive(Default)]
struct Traffic {
    paths: Vec<String>,
    fault: Option<(u16, String)>,
}

impl Endpoint {
    /// A free port of the site's own host.
    pub fn any(site: &Site) -> Result<Self> {
        let listener = site.listener()?;
        let host = format!("{}:{}", site.host(), listener.local_addr()?.port());
        let (cert_pem, key_pem) = (site.cert_pem().into(), site.key_pem().into());
        Ok(Self { host, listener, cert_pem, key_pem, hosts: site.hosts().clone() })
    }

    /// Port 443 of `name`, for the whole sandbox and its nodes, with a certificate from the site's authority.
    /// It waits while another scenario has that name, so take several names in one order everywhere.
    pub async fn named(site: &Site, name: &str) -> Result<Self> {
        let address = address_of(name)?;
        let bind = async || Ok(TcpListener::bind((address, 443))?);
        let listener = within(secs(600), &format!("{name} is free"), bind).await?;
        listener.set_nonblocking(true)?;
        let (cert_pem, key_pem) = site.tls().certify(vec![name.into()])?;
        Ok(Self { host: name.into(), listener, cert_pem, key_pem, hosts: site.hosts().clone() })
    }

    /// With its port, unless that is 443.
    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn serve(self, routes: Router) -> Result<Server> {
        let chain = vec![CertificateDer::from_pem_slice(self.cert_pem.as_bytes())?];
        let tls =
            rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(chain, PrivateKeyDer::from_pem_slice(self.key_pem.as_bytes())?)?;
        let server = Server { handle: Handle::new(), traffic: Arc::default() };
        let routes = routes.layer(from_fn_with_state(server.traffic.clone(), receive));
        let routes = routes.layer(from_fn_with_state((self.hosts, self.host), witness));
        let listening = axum_server::from_tcp_rustls(self.listener, RustlsConfig::from_config(tls.into()))?;
        tokio::spawn(listening.handle(server.handle.clone()).serve(routes.into_make_service()));
        Ok(server)
    }
}

/// Each name keeps one address in the sandbox's hosts file, since clients cache what they resolve.
fn address_of(name: &str) -> Result<Ipv4Addr> {
    static NAMES: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let (mut names, sandbox) = (NAMES.lock().unwrap(), sandbox::current());
    ensure!(sandbox.isolated, "only root can serve as {name}: add .as_root()");
    let known = names.iter().position(|known| known == name);
    let address = Ipv4Addr::new(10, 79, u8::try_from(known.unwrap_or(names.len()))?, 1);
    if known.is_none() {
        append(&sandbox.hosts_file())?.write_all(format!("{address} {name}\n").as_bytes())?;
        names.push(name.into());
    }
    Ok(address)
}

async fn receive(State(traffic): State<Arc<Mutex<Traffic>>>, request: Request, next: Next) -> Response {
    let fault = {
        let mut traffic = traffic.lock().unwrap();
        traffic.paths.push(request.uri().path().into());
        traffic.fault.clone()
    };
    match fault {
        Some((status, mut body)) => {
            for (name, value) in fields_of(request).await {
                body = body.replace(&format!("$({name})"), &value);
            }
            (StatusCode::from_u16(status).expect("a status"), body).into_response()
        }
        None => next.run(request).await,
    }
}

/// Notes the secrets that the host is shown, and the log-in service that it sends its clients to.
async fn witness(State((hosts, host)): State<(Hosts, String)>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let password = super::basic_login(headers).map(|login| login.password);
    let api_token = headers.get("private-token").and_then(|value| value.to_str().ok());
    let bearer = super::registry::authorization(headers).strip_prefix("Bearer ");
    [password.as_deref(), api_token, bearer].into_iter().flatten().for_each(|it| hosts.received(&host, it));
    let response = next.run(request).await;
    let challenge = response.headers().get("www-authenticate").and_then(|value| value.to_str().ok());
    if let Some(realm) = challenge.and_then(|it| it.split_once("://")?.1.split(['/', '"']).next()) {
        hosts.named_realm(&host, realm);
    }
    response
}

/// Those of its JSON or its form, and the `password` of its Basic log-in.
async fn fields_of(request: Request) -> HashMap<String, String> {
    let login = super::basic_login(request.headers());
    let body = axum::body::to_bytes(request.into_body(), 1 << 20).await.unwrap_or_default();
    let mut fields: HashMap<_, _> = serde_json::from_slice(&body)
        .unwrap_or_else(|_| url::form_urlencoded::parse(&body).into_owned().collect());
    fields.extend(login.map(|login| ("password".into(), login.password)));
    fields
}

impl Server {
    /// The path of each request so far.
    pub fn calls(&self) -> Vec<String> {
        self.traffic.lock().unwrap().paths.clone()
    }

    /// Answers every request with this status and body, until it is given `None`. In the body, `$(NAME)`
    /// quotes that field of the request, and `$(password)` its Basic log-in's.
    pub fn fail_with(&self, fault: Option<(u16, &str)>) {
        self.traffic.lock().unwrap().fault = fault.map(|(status, body)| (status, body.into()));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.handle.shutdown();
    }
}
