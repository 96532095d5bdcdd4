//! Downloads a maker's release, and keeps it only if its checksum is right.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::Cmd;
use crate::image::sha256;
use crate::wait::secs;

pub async fn download(url: &str, checksums: &str, program: &str, folder: &Path) -> Result<()> {
    let client = reqwest::Client::builder().connect_timeout(secs(30)).read_timeout(secs(60)).build()?;
    let get = async |url: &str| client.get(url).send().await?.error_for_status()?.bytes().await;

    let file = url.rsplit('/').next().unwrap_or(url);
    let listing = get(checksums).await?;
    let listing = String::from_utf8_lossy(&listing);
    let expected =
        checksum_of(file, &listing).with_context(|| format!("{checksums} does not list {file}"))?;
    let content = get(url).await?;
    let actual = sha256(&content);
    ensure!(
        actual.eq_ignore_ascii_case(expected),
        "its SHA-256 is {actual}, but {checksums} says {expected}"
    );

    std::fs::create_dir_all(folder)?;
    if file.ends_with("gz") {
        Cmd::new("tar").args(["-xz", "--no-same-owner", "-C"]).arg(folder).stdin(content).run().await?;
    } else {
        super::install::write_program(&folder.join(program), &content)?;
    }
    Ok(())
}

/// Reads the output of `sha256sum`, or a bare checksum.
fn checksum_of<'a>(file: &str, listing: &'a str) -> Option<&'a str> {
    listing.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let sum = words.next().filter(|sum| sum.len() == 64 && sum.bytes().all(|b| b.is_ascii_hexdigit()))?;
        words.next().is_none_or(|name| name.rsplit(['/', '*']).next() == Some(file)).then_some(sum)
    })
}
