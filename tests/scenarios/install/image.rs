//! The Dockerfile's final stage, built for real around the binary under test.

use std::path::{Path, PathBuf};

use testbed::prelude::*;

use super::files;

const CA_ROOTS: &str = "etc/ssl/certs/ca-certificates.crt";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::alone(is_small_static_and_not_root).as_root().on_release_build().needs([Program::Buildah]),
        Scenario::alone(build_context_is_a_whole_workspace).as_root().needs([Program::Buildah]),
    ]
}

fn buildah(site: &Site, store: &Path) -> Cmd {
    let buildah =
        site.command(Program::Buildah).flag("root", store.join("root")).flag("runroot", store.join("run"));
    buildah.args(["--storage-driver=vfs", "build", "--pull-never", "--isolation=chroot"])
}

/// Builds the image, and returns its OCI layout and its files. A folder stands in for the `builder`
/// stage, whose base image tests cannot pull.
pub async fn build(site: &Site) -> Result<(PathBuf, PathBuf)> {
    let dir = site.state_dir("image")?;
    let (builder, layout, root) = (dir.join("builder"), dir.join("layout"), dir.join("files"));
    for (source, target) in
        [(&*testbed::regcred_binary(), "src/out/regcred"), (&Path::new("/").join(CA_ROOTS), CA_ROOTS)]
    {
        Cmd::new("install").arg("-D").arg(source).arg(builder.join(target)).run().await?;
    }
    buildah(site, &dir)
        .flag("build-context", format!("builder={}", builder.display()))
        .flag("tag", format!("oci:{}", layout.display()))
        .arg(files::path(""))
        .run()
        .await?;
    std::fs::create_dir(&root)?;
    for layer in items(&manifest(&layout)?["layers"]) {
        Cmd::new("tar").arg("-xf").arg(blob(&layout, layer)).arg("-C").arg(&root).run().await?;
    }
    Ok((layout, root))
}

fn blob(layout: &Path, descriptor: &Value) -> PathBuf {
    layout.join("blobs").join(text(&descriptor["digest"]).replace(':', "/"))
}

fn read_json(path: PathBuf) -> Result<Value> {
    Ok(serde_json::from_slice(&std::fs::read(path)?)?)
}

fn manifest(layout: &Path) -> Result<Value> {
    read_json(blob(layout, &read_json(layout.join("index.json"))?["manifests"][0]))
}

async fn is_small_static_and_not_root(site: Site) -> Result<()> {
    let flags = format!("RUSTFLAGS=\"{}\"", testbed::build::STATIC_RUSTFLAGS);
    ensure!(files::read("Dockerfile")?.contains(&flags), "the binary under test was built with other flags");
    let (layout, root) = build(&site).await?;
    let config = &read_json(blob(&layout, &manifest(&layout)?["config"]))?["config"];
    ensure!(config["User"] == "65532:65532", "it runs as {}", config["User"]);
    ensure!(config["Labels"]["org.opencontainers.image.version"] == env!("CARGO_PKG_VERSION"), "{config}");
    ensure!(config["Labels"]["org.opencontainers.image.licenses"] == env!("CARGO_PKG_LICENSE"), "{config}");

    ensure!(std::fs::read_to_string(root.join(CA_ROOTS))?.contains("BEGIN CERTIFICATE"));
    // rustc can link a static binary as position-independent only for this architecture.
    if cfg!(target_arch = "x86_64") {
        let binary = std::fs::read(root.join("regcred"))?;
        ensure!(is_position_independent(&binary), "the binary loads at a fixed address");
    }

    // With the image as its root, a binary that needs any library cannot start.
    let entrypoint = items(&config["Entrypoint"]).iter().map(text);
    let version = Cmd::new("unshare").flag("root", &root).args(entrypoint).arg("--version").run().await?;
    ensure!(version.contains(env!("CARGO_PKG_VERSION")), "it says {version}");
    Ok(())
}

/// Whether `e_type` in the header of a little-endian ELF file is `ET_DYN`.
fn is_position_independent(elf: &[u8]) -> bool {
    elf.starts_with(b"\x7fELF") && elf.get(16..18) == Some(&[3, 0])
}

/// What `.dockerignore` lets through must be enough for the `builder` stage, and no more.
async fn build_context_is_a_whole_workspace(site: Site) -> Result<()> {
    let dir = site.state_dir("context")?;
    let (dockerfile, context) = (dir.join("Dockerfile"), dir.join("context"));
    std::fs::write(&dockerfile, "FROM scratch\nCOPY . /\n")?;
    buildah(&site, &dir).flag("file", dockerfile).flag("output", &context).arg(files::path("")).run().await?;
    ensure!(!context.join("target").exists() && !context.join(".git").exists(), "the context is too large");
    testbed::build::cargo()
        .args(["tree", "--frozen", "--package", "regcred"])
        .current_dir(&context)
        .run()
        .await?;

    let base = format!("rust:{}-", env!("CARGO_PKG_RUST_VERSION"));
    ensure!(files::read("Dockerfile")?.contains(&base), "the builder is not based on {base}*");
    Ok(())
}
