//! Ctrl-C and similar signals. The first asks for a stop once tokens are revoked, and the second for one at once.

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::cli::common::output;

#[derive(Clone, Default)]
pub struct Interrupts {
    pub first: CancellationToken,
    pub second: CancellationToken,
}

impl Interrupts {
    pub fn listen() -> std::io::Result<Self> {
        let interrupts = Self::default();
        for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
            let (mut signals, Self { first, second }) = (signal(kind)?, interrupts.clone());
            tokio::spawn(async move {
                while signals.recv().await.is_some() {
                    if !first.is_cancelled() {
                        first.cancel();
                        output::note(
                            "Stopping once the check's tokens are revoked. Interrupt again to leave them.",
                        );
                    } else if kind != SignalKind::hangup() {
                        // A closing terminal may send several hang-ups, which are no request to leave tokens.
                        second.cancel();
                    }
                }
            });
        }
        Ok(interrupts)
    }
}
