//! Tiny container images, made from a static busybox.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
const APPLETS: [&str; 12] =
    ["cat", "echo", "env", "false", "grep", "ls", "sh", "sleep", "test", "tr", "true", "wget"];

pub struct Image {
    pub manifest: Vec<u8>,
    /// By digest.
    pub blobs: BTreeMap<String, Vec<u8>>,
}

pub fn sha256(content: &[u8]) -> String {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, content);
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn digest(content: &[u8]) -> String {
    format!("sha256:{}", sha256(content))
}

fn descriptor(media_type: &str, content: &[u8]) -> Value {
    json!({"mediaType": media_type, "digest": digest(content), "size": content.len()})
}

fn add_file(archive: &mut tar::Builder<Vec<u8>>, path: &str, content: &[u8]) -> Result<()> {
    let mut header = header(tar::EntryType::Regular, content.len());
    Ok(archive.append_data(&mut header, path, content)?)
}

fn header(kind: tar::EntryType, size: usize) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size as u64);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

impl Image {
    /// An image that sleeps. Each `label` makes a different one, so a node's cache never hides a pull.
    pub fn busybox(busybox: &Path, label: &str) -> Result<Self> {
        let mut layer = tar::Builder::new(Vec::new());
        layer.append_data(&mut header(tar::EntryType::Directory, 0), "bin", std::io::empty())?;
        add_file(&mut layer, "bin/busybox", &std::fs::read(busybox)?)?;
        for applet in APPLETS {
            layer.append_link(&mut header(tar::EntryType::Symlink, 0), format!("bin/{applet}"), "busybox")?;
        }
        let layer = layer.into_inner()?;
        let config = serde_json::to_vec(&json!({
            "os": "linux",
            "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
            "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "86400"], "Labels": {"testbed": label}},
            "rootfs": {"type": "layers", "diff_ids": [digest(&layer)]},
        }))?;
        let manifest = serde_json::to_vec(&json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": descriptor("application/vnd.oci.image.config.v1+json", &config),
            "layers": [descriptor("application/vnd.oci.image.layer.v1.tar", &layer)],
        }))?;
        Ok(Self { manifest, blobs: [config, layer].map(|blob| (digest(&blob), blob)).into() })
    }

    /// Reads the first image of an OCI layout.
    pub fn from_layout(dir: &Path) -> Result<Self> {
        let blob = |digest: &str| std::fs::read(dir.join("blobs").join(digest.replace(':', "/")));
        let index: Value = serde_json::from_slice(&std::fs::read(dir.join("index.json"))?)?;
        let manifest = blob(index["manifests"][0]["digest"].as_str().context("the layout has no image")?)?;
        let blobs = blob_digests(&manifest)?.into_iter().map(|digest| Ok((digest.clone(), blob(&digest)?)));
        Ok(Self { blobs: blobs.collect::<Result<_>>()?, manifest })
    }

    /// An OCI layout in a tar, as `ctr images import` takes it.
    pub fn archive(&self, name: &str) -> Result<Vec<u8>> {
        let mut manifest = descriptor(MANIFEST_TYPE, &self.manifest);
        manifest["annotations"] = json!({"io.containerd.image.name": name});
        let index = json!({"schemaVersion": 2, "manifests": [manifest]});
        let mut archive = tar::Builder::new(Vec::new());
        add_file(&mut archive, "oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#)?;
        add_file(&mut archive, "index.json", &serde_json::to_vec(&index)?)?;
        for blob in self.blobs.values().chain([&self.manifest]) {
            add_file(&mut archive, &format!("blobs/sha256/{}", sha256(blob)), blob)?;
        }
        Ok(archive.into_inner()?)
    }
}

pub fn blob_digests(manifest: &[u8]) -> Result<Vec<String>> {
    let manifest: Value = serde_json::from_slice(manifest)?;
    let blobs = manifest["layers"].as_array().into_iter().flatten().chain([&manifest["config"]]);
    blobs.map(|blob| Ok(blob["digest"].as_str().context("a blob without a digest")?.to_owned())).collect()
}
