//! Finds the programs that tests run, fetching and caching those that the machine lacks.

mod install;
pub(crate) mod needed;
mod release;
mod table;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
pub use needed::{Programs, for_scenarios};
pub use table::Program;
use table::{Demand, Entry, Source};

use crate::Cmd;

pub const NEWEST_KUBERNETES: &str = "1.34.3";
pub const OLDEST_KUBERNETES: &str = "1.29.4";

/// The version that scenarios get unless they ask for the oldest or the newest.
pub fn default_kubernetes() -> String {
    match std::env::var("REGCRED_KUBERNETES").as_deref() {
        Err(_) | Ok("" | "1.34") => NEWEST_KUBERNETES.into(),
        Ok("1.29") => OLDEST_KUBERNETES.into(),
        Ok(version) => version.trim_start_matches('v').into(),
    }
}

/// Returns the path of `program`, from the cache or the machine, else from the first source that has it.
pub async fn fetch(program: Program, kubernetes: &str) -> Result<PathBuf> {
    fetch_entry(&program.entry(kubernetes), &cache()?).await
}

/// Fails if it is plain that [`fetch`] would. It uses no network, and so answers at once.
pub async fn check_obtainable(program: Program, kubernetes: &str) -> Result<()> {
    check_entry(&program.entry(kubernetes), &cache()?).await
}

async fn check_entry(entry: &Entry, cache: &Path) -> Result<()> {
    if find(entry, cache).await.is_some() {
        return Ok(());
    }
    let mut attempts = String::new();
    for source in &entry.sources {
        let Err(error) = source.check_usable().await else { return Ok(()) };
        attempts += &format!("\n- {source}: {error:#}");
    }
    Err(unobtainable(entry, &attempts))
}

fn unobtainable(entry: &Entry, attempts: &str) -> anyhow::Error {
    match entry.demand {
        Demand::NeverInstalled => anyhow!("cannot get {}:{attempts}", entry.names[0]),
        _ => anyhow!("cannot get {}. Put it on PATH, or mend one of its sources:{attempts}", entry.names[0]),
    }
}

async fn find(entry: &Entry, cache: &Path) -> Option<PathBuf> {
    match entry.sources.iter().find_map(|source| find_cached(entry, source, cache)) {
        Some(path) => Some(path),
        None => find_installed(entry).await,
    }
}

fn cache() -> Result<PathBuf> {
    let base = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let base = base.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    Ok(base.context("set HOME or XDG_CACHE_HOME, for the testbed's cache")?.join("regcred-testbed"))
}

async fn fetch_entry(entry: &Entry, cache: &Path) -> Result<PathBuf> {
    if let Some(path) = find(entry, cache).await {
        return Ok(path);
    }

    std::fs::create_dir_all(cache).with_context(|| format!("cannot create {}", cache.display()))?;
    let lock = File::create(cache.join("lock"))?;
    lock.lock()?;
    let name = entry.names[0];
    let mut attempts = String::new();
    for source in &entry.sources {
        let folder = cache.join(source.folder());
        if !is_complete(&folder) {
            eprintln!("fetching {name}: {source}");
            std::fs::remove_dir_all(&folder).ok();
            if let Err(error) = source.install(name, &folder).await {
                attempts += &format!("\n- {source}: {error:#}");
                continue;
            }
        }
        if let Some(path) = find_within(&folder, entry.names) {
            if let Err(error) = check_starts(&path).await {
                attempts += &format!("\n- {source}: {error:#}");
                continue;
            }
            File::create(folder.join(COMPLETE))?;
            return Ok(path);
        }
        if let Some(path) = find_installed(entry).await {
            return Ok(path);
        }
        attempts += &format!("\n- {source}: it has no {name}");
    }
    Err(unobtainable(entry, &attempts))
}

/// An unpacked program may lack a shared library. It need not know the flag.
async fn check_starts(program: &Path) -> Result<()> {
    let output = Cmd::new(program).arg("--help").output().await?;
    ensure!(!matches!(output.code, 126 | 127), "it does not start: {}", output.stderr.trim());
    Ok(())
}

/// Marks a folder whose installation was not interrupted.
const COMPLETE: &str = ".complete";

fn is_complete(folder: &Path) -> bool {
    folder.join(COMPLETE).exists()
}

fn find_cached(entry: &Entry, source: &Source, cache: &Path) -> Option<PathBuf> {
    let folder = cache.join(source.folder());
    is_complete(&folder).then(|| find_within(&folder, entry.names))?
}

fn find_within(folder: &Path, names: &[&str]) -> Option<PathBuf> {
    let usual = ["", "bin", "sbin", "usr/bin", "usr/sbin", "usr/lib/cni"].map(|dir| folder.join(dir));
    // A release archive often has one folder, named after its version.
    let children = std::fs::read_dir(folder).ok()?.flatten().map(|child| child.path());
    candidates(usual.into_iter().chain(children).collect(), names).into_iter().next()
}

fn candidates(folders: Vec<PathBuf>, names: &[&str]) -> Vec<PathBuf> {
    let paths = names.iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name)));
    paths.filter(|path| path.is_file()).collect()
}

/// The programs with one of these names, on `PATH` or among the administrator's.
pub fn on_path(names: &[&str]) -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    candidates(std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]).collect(), names)
}

async fn find_installed(entry: &Entry) -> Option<PathBuf> {
    let found = match entry.demand {
        Demand::Within(folders) => candidates(folders.iter().map(PathBuf::from).collect(), entry.names),
        Demand::NeverInstalled => Vec::new(),
        _ => on_path(entry.names),
    };
    for path in found {
        let suits = match &entry.demand {
            Demand::Nothing | Demand::Within(_) | Demand::NeverInstalled => true,
            Demand::Static => is_static(&path),
            Demand::Prints(args, text) => {
                Cmd::new(&path).args(*args).output().await.is_ok_and(|output| output.stdout.contains(text))
            }
        };
        if suits {
            return Some(path);
        }
    }
    None
}

/// A dynamically linked program names its loader within its first page.
fn is_static(path: &Path) -> bool {
    let mut page = [0; 4096];
    File::open(path).and_then(|mut file| file.read_exact(&mut page)).is_ok()
        && !page.windows(4).any(|bytes| bytes == b"/ld-")
}

#[cfg(test)]
mod tests;
