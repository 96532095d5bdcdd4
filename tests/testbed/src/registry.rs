//! A real registry (Distribution), and a client that logs in to it as a node does.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, LOCATION};
use reqwest::{RequestBuilder, Response, StatusCode};
use serde_json::{Value, json};

use crate::image::{self, Image, MANIFEST_TYPE};
use crate::tls::Tls;
use crate::{Login, Process, Program, Site};

const SERVICE: &str = "container_registry";

#[derive(Clone)]
pub(crate) enum Auth {
    Open,
    Basic(Login),
    Token { realm: String, signer_pem: String },
}

/// Stops when the last clone is dropped.
#[derive(Clone)]
pub struct Registry {
    host: String,
    auth: Auth,
    http: reqwest::Client,
    site: Site,
    process: Arc<Process>,
}

impl Registry {
    pub(crate) async fn start(site: &Site, address: SocketAddr, tls: &Tls, auth: Auth) -> Result<Self> {
        Self::start_with(site, address, tls, auth, json!({})).await
    }

    /// `more` is merged into its configuration.
    pub(crate) async fn start_with(
        site: &Site,
        address: SocketAddr,
        tls: &Tls,
        auth: Auth,
        more: Value,
    ) -> Result<Self> {
        let dir = site.state_dir("registry")?;
        let mut config = json!({
            "version": "0.1",
            "log": {"level": "warn"},
            "storage": {"filesystem": {"rootdirectory": dir}},
            "http": {"addr": address, "secret": "testbed", "tls": {"certificate": tls.cert_file, "key": tls.key_file}},
        });
        let credentials = dir.join("credentials");
        match &auth {
            Auth::Open => {}
            Auth::Basic(login) => {
                let hash = bcrypt::hash_with_salt(&login.password, 4, [0; 16]).map_err(anyhow::Error::msg)?;
                std::fs::write(&credentials, format!("{}:{hash}\n", login.username))?;
                config["auth"] = json!({"htpasswd": {"realm": "testbed", "path": credentials}});
            }
            Auth::Token { realm, signer_pem } => {
                std::fs::write(&credentials, signer_pem)?;
                config["auth"] = json!({"token": {
                    "realm": realm, "service": SERVICE, "issuer": "gitlab-issuer", "rootcertbundle": credentials,
                }});
            }
        }
        std::fs::write(dir.join("config.yaml"), crate::merged(config, more).to_string())?;
        let serve = site.command(Program::Registry).arg("serve").arg(dir.join("config.yaml"));
        let process = Arc::new(serve.spawn(site.dir().join(format!("registry-{}.log", address.port())))?);
        let host = format!("{}:{}", site.host(), address.port());
        let registry = Self { host, auth, http: tls.client()?, site: site.clone(), process };
        let answers = async || Ok(registry.http.get(registry.url("")).send().await?);
        registry.process.until("the registry answers", answers).await?;
        Ok(registry)
    }

    /// The client for another program's registry, which `process` serves at `host`.
    pub fn served_by(site: &Site, process: Process, host: String, realm: String) -> Self {
        let auth = Auth::Token { realm, signer_pem: String::new() };
        Self { host, auth, http: site.http(), site: site.clone(), process: process.into() }
    }

    /// `host:port`
    pub fn host(&self) -> &str {
        &self.host
    }

    /// To pause or kill the registry, and to read its access log.
    pub fn process(&self) -> &Process {
        &self.process
    }

    /// Pushes an image that no node has yet, and returns its reference.
    pub async fn push(&self, repository: &str, login: &Login) -> Result<String> {
        self.push_as(repository, &format!("t{:08x}", fastrand::u32(..)), login).await
    }

    pub async fn push_as(&self, repository: &str, tag: &str, login: &Login) -> Result<String> {
        let image = Image::busybox(&self.site.program(Program::Busybox), &format!("{repository}:{tag}"))?;
        self.upload(image, repository, tag, login).await
    }

    pub async fn push_layout(
        &self,
        dir: &Path,
        repository: &str,
        tag: &str,
        login: &Login,
    ) -> Result<String> {
        self.upload(Image::from_layout(dir)?, repository, tag, login).await
    }

    async fn upload(&self, image: Image, repository: &str, tag: &str, login: &Login) -> Result<String> {
        let pass = self.pass(login, Some(format!("repository:{repository}:pull,push"))).await?;
        for (digest, blob) in image.blobs {
            if pass.send(self.http.head(self.url(&format!("{repository}/blobs/{digest}")))).await.is_ok() {
                continue;
            }
            let upload = pass.send(self.http.post(self.url(&format!("{repository}/blobs/uploads/")))).await?;
            let location = upload.headers().get(LOCATION).context("no upload location")?.to_str()?;
            let location = upload.url().join(location)?;
            pass.send(self.http.put(location).query(&[("digest", digest)]).body(blob)).await?;
        }
        let put = self.http.put(self.url(&format!("{repository}/manifests/{tag}")));
        pass.send(put.header(CONTENT_TYPE, MANIFEST_TYPE).body(image.manifest)).await?;
        Ok(format!("{}/{repository}:{tag}", self.host))
    }

    /// Whether `docker login` would succeed.
    pub async fn accepts(&self, login: &Login) -> Result<bool> {
        let attempt = async { self.pass(login, None).await?.send(self.http.get(self.url(""))).await };
        match attempt.await {
            Ok(_) => Ok(true),
            Err(error) if error.is::<Refused>() => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Downloads the whole of `image`, checking each digest.
    pub async fn pull(&self, image: &str, login: &Login) -> Result<()> {
        let name = image.split_once('/').and_then(|(_, name)| name.rsplit_once(':'));
        let (repository, tag) = name.with_context(|| format!("{image} is not HOST/REPOSITORY:TAG"))?;
        let pass = self.pass(login, Some(format!("repository:{repository}:pull"))).await?;
        let get = self.http.get(self.url(&format!("{repository}/manifests/{tag}")));
        let manifest = pass.send(get.header(ACCEPT, MANIFEST_TYPE)).await?.bytes().await?;
        for digest in image::blob_digests(&manifest)? {
            let blob = pass.send(self.http.get(self.url(&format!("{repository}/blobs/{digest}")))).await?;
            ensure!(image::digest(&blob.bytes().await?) == digest, "the blob {digest} is corrupt");
        }
        Ok(())
    }

    fn url(&self, path: &str) -> String {
        format!("https://{}/v2/{path}", self.host)
    }

    async fn pass(&self, login: &Login, scope: Option<String>) -> Result<Pass> {
        let basic = Pass(format!("Basic {}", login.auth()));
        let Auth::Token { realm, .. } = &self.auth else { return Ok(basic) };
        let request = self.http.get(realm).query(&[("service", Some(SERVICE)), ("scope", scope.as_deref())]);
        let reply = basic.send(request).await.with_context(|| format!("{login:?} cannot log in"))?;
        let reply: Value = reply.json().await?;
        Ok(Pass(format!("Bearer {}", reply["token"].as_str().context("the realm sent no token")?)))
    }
}

/// The value of an Authorization header.
struct Pass(String);

impl Pass {
    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.header(AUTHORIZATION, &self.0).send().await?;
        let (status, path) = (response.status(), response.url().path().to_owned());
        if status.is_success() {
            return Ok(response);
        }
        let text = format!("{path} answered {status}: {}", response.text().await?.trim());
        match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => bail!(Refused(text)),
            _ => bail!(text),
        }
    }
}

#[derive(Debug)]
struct Refused(String);

impl std::fmt::Display for Refused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}
