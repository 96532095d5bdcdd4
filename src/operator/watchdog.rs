//! A second thread for the Lease and the probes, so that they do not wait while the main thread is busy.
//!
//! Since they would then outlive a main thread that is stuck, both go by its heartbeat.

use std::time::Duration;

use tokio::runtime::{Builder, Handle};

use crate::cluster::Health;

const BEAT_EVERY: Duration = Duration::from_secs(2);

/// Starts the thread, which lasts as long as the process, and the calling thread's heartbeat.
pub fn start(health: &Health) -> std::io::Result<Handle> {
    let handle = spawn_runtime("watchdog")?;
    let health = health.clone();
    tokio::spawn(async move {
        loop {
            health.beat();
            tokio::time::sleep(BEAT_EVERY).await;
        }
    });
    Ok(handle)
}

/// A runtime on a thread of its own, which lasts as long as the process.
pub fn spawn_runtime(name: &str) -> std::io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    let thread = std::thread::Builder::new().name(name.to_owned());
    thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}
