//! Building regcred.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{Cmd, repository, text};

/// As in the Dockerfile. They link the C library in, so that the binary runs in an image that has nothing else.
pub const STATIC_RUSTFLAGS: &str = "-C target-feature=+crt-static";

/// Cargo, at the root of the checkout.
pub fn cargo() -> Cmd {
    let cargo = Cmd::new(std::env::var_os("CARGO").unwrap_or("cargo".into())).current_dir(repository());
    // `cargo run` sets these, and some build scripts watch them: passed on, they cause rebuilds.
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let inherited =
        names.filter(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"));
    inherited.fold(cargo, |cargo, name| cargo.env_remove(&name))
}

pub(crate) fn git() -> Cmd {
    Cmd::new("git").current_dir(repository())
}

fn read(command: Cmd) -> Result<String> {
    let output = command.into_command().output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// This machine's target triple.
pub fn host() -> Result<String> {
    let version = read(cargo().arg("-vV"))?;
    Ok(version.lines().find_map(|line| line.strip_prefix("host: ")).context("cargo names no host")?.into())
}

pub fn target_dir() -> Result<PathBuf> {
    let metadata: Value =
        serde_json::from_str(&read(cargo().args(["metadata", "--no-deps", "--format-version=1"]))?)?;
    Ok(text(&metadata["target_directory"]).into())
}

pub fn debug() -> Result<PathBuf> {
    cargo().args(["build", "--locked", "--bin", "regcred"]).show()?;
    Ok(target_dir()?.join("debug/regcred"))
}

/// The static binary that ships.
pub fn release() -> Result<PathBuf> {
    optimised("release", "regcred")
}

/// The static binary of `package`. Naming regcred gives the dependencies its features and not the testbed's, so
/// that one build of them serves both it and the benchmark's baseline.
pub fn optimised(profile: &str, package: &str) -> Result<PathBuf> {
    let host = host()?;
    let build = cargo().args(["build", "--locked", "--profile", profile, "--target", &host]);
    let build = build.args(["--package", "regcred", "--package", package, "--bin", package]);
    build.env("RUSTFLAGS", STATIC_RUSTFLAGS).show()?;
    Ok(target_dir()?.join(host).join(profile).join(package))
}

/// Unpacks a commit into `folder`, and builds its regcred there with the dependencies that are compiled already.
pub(crate) async fn commit(commit: &str, folder: &Path) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let archive = scratch.path().join("source.tar");
    git().args(["archive", commit]).flag("output", &archive).run().await?;
    std::fs::create_dir_all(folder)?;
    Cmd::new("tar").arg("-xf").arg(archive).arg("-C").arg(folder).run().await?;

    let build =
        cargo().args(["build", "--locked", "--bin", "regcred"]).env("CARGO_BUILD_BUILD_DIR", target_dir()?);
    let build = build.flag("manifest-path", folder.join("Cargo.toml")).flag("target-dir", scratch.path());
    // Cargo names its files after the package and the profile, so without a profile of its own this build
    // and today's would be taken for each other.
    let profile = ["debug-assertions=false", "incremental=false"];
    build.args(profile.map(|setting| format!("--config=profile.dev.package.regcred.{setting}"))).show()?;
    std::fs::copy(scratch.path().join("debug/regcred"), folder.join("regcred"))?;
    Ok(())
}
