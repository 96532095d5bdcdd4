//! Lets a clean stop wait for work that should not be cut short.

use tokio::sync::RwLock;

#[derive(Default)]
pub struct ShutdownLatch(RwLock<()>);

impl ShutdownLatch {
    /// Keep the result from creating a token until it is recorded.
    pub async fn hold(&self) -> impl Sized + '_ {
        self.0.read().await
    }

    /// Waits for every [`Self::hold`] to end, and lets no new one begin while the result is kept.
    pub async fn drain(&self) -> impl Sized + '_ {
        self.0.write().await
    }
}
