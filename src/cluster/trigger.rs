//! Waking a task: any number of notifications while it is busy wake it once.

use chrono::{DateTime, Utc};
use tokio::sync::watch;

#[derive(Clone, Default)]
pub struct Trigger(watch::Sender<()>);

/// Receives the notifications that come after it was made.
pub struct Listener {
    notifications: watch::Receiver<()>,
    _kept_open: Trigger,
}

impl Trigger {
    pub fn notify(&self) {
        self.0.send_replace(());
    }

    pub fn listen(&self) -> Listener {
        Listener { notifications: self.0.subscribe(), _kept_open: self.clone() }
    }
}

impl Listener {
    pub async fn notified(&mut self) {
        // The channel cannot close while this holds a sender.
        let _ = self.notifications.changed().await;
    }

    /// Forgets earlier notifications. Call it before reading what they are about.
    pub fn clear(&mut self) {
        self.notifications.mark_unchanged();
    }
}

/// Sleeps until the wall clock shows `time`, or for ever. It looks at the clock every minute, since
/// the timer does not notice a clock that was set or a machine that was suspended.
pub async fn sleep_until(time: Option<DateTime<Utc>>) {
    let Some(time) = time else { return std::future::pending().await };
    while let Ok(left) = (time - Utc::now()).to_std() {
        tokio::time::sleep(left.min(std::time::Duration::from_secs(60))).await;
    }
}
