//! A pod that calls the webhook's port itself, as any pod can.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use kube::api::PostParams;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio_rustls::TlsConnector;

use super::Tenant;
use super::tenant::manifest;
use crate::prelude::*;
use crate::{object, pod_spec};

/// On loopback, and not the address that the API server calls from.
const POD: Ipv4Addr = Ipv4Addr::new(127, 255, 0, 2);

/// Each caller sends all but the end of a review, waits until it is cut off, and comes back.
pub async fn unfinished_reviews(t: &mut Tenant) -> Result<()> {
    t.source(["registry.example".into()].into_iter()).await?;
    t.copiers("pull", 1, json!({"target": {"serviceAccounts": {"patch": false}}})).await?;
    t.all_ready().await?;

    let registration = t.w.object("MutatingWebhookConfiguration", "", "regcred").get().await?;
    let k8s_openapi::ByteString(bundle) =
        serde_json::from_value(registration["webhooks"][0]["clientConfig"]["caBundle"].clone())?;
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&bundle).flatten());
    let provider = rustls::crypto::CryptoProvider::get_default().context("no TLS provider is installed")?;
    let config = rustls::ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?;
    let config = config.with_root_certificates(roots).with_no_client_auth();
    let tls = TlsConnector::from(Arc::new(config));
    let webhook: SocketAddr = t.w.leader().await?.webhook_url().trim_start_matches("https://").parse()?;

    let (callers, connected) = (t.size.of(9, 900), Arc::new(AtomicUsize::new(0)));
    let [small, large] = [60_000, 250_000].map(|bytes| {
        let head = format!("POST /inject HTTP/1.1\r\nhost: regcred\r\ncontent-length: {bytes}\r\n\r\n");
        Arc::<str>::from(head + &" ".repeat(bytes - 1000))
    });
    for index in 0..callers {
        let request = if index % 4 == 0 { small.clone() } else { large.clone() };
        let (tls, connected) = (tls.clone(), connected.clone());
        t.tasks.spawn(async move {
            // Not all in one instant, or most would be closed before they had sent anything.
            tokio::time::sleep(millis(5 * index as u64)).await;
            loop {
                call(&tls, webhook, &request, &connected).await.ok();
                tokio::time::sleep(secs(5)).await;
            }
        });
    }
    let have_called = || connected.load(Ordering::Relaxed) >= callers;
    eventually("the callers have connected", async || have_called().then_some(()).context("not yet")).await
}

async fn call(tls: &TlsConnector, webhook: SocketAddr, request: &str, connected: &AtomicUsize) -> Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((POD, 0).into())?;
    let mut stream = tls.connect(webhook.ip().into(), socket.connect(webhook).await?).await?;
    connected.fetch_add(1, Ordering::Relaxed);
    stream.write_all(request.as_bytes()).await?;
    stream.flush().await?;
    Ok(stream.read_to_end(&mut Vec::new()).await.map(drop)?)
}

/// The API server's own reviews get through, small and large.
pub async fn pods_get_their_secret(t: &Tenant) -> Result<()> {
    let dry_run = PostParams { dry_run: true, field_manager: None };
    for bytes in [0, 200_000] {
        let metadata = json!({"annotations": {"padding": "p".repeat(bytes)}});
        let pod = json!({"metadata": metadata, "spec": pod_spec("registry.example/app")});
        let pod = serde_json::from_value(manifest("Pod", &t.namespace, "app", pod))?;
        eventually(&format!("a pod with {bytes} bytes of padding is given its Secret"), async || {
            let admitted = object::api(&t.w.client(), "Pod", &t.namespace).create(&dry_run, &pod).await?;
            let given = &admitted.json["spec"]["imagePullSecrets"];
            ensure!(*given == json!([{"name": "pull-0"}]), "it got {given}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}
