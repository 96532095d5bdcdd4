//! Waking a task: any number of notifications while it is busy wake it once.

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

    pub fn callback(&self) -> impl Fn() + Send + Sync + use<> {
        let this = self.clone();
        move || this.notify()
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
