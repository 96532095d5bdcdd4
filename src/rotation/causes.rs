//! Why a token is minted or revoked, in the words of the record of access.

use super::{
    RotationPlanner,
    state::{Credential, Time, TokenHandle},
};

impl RotationPlanner {
    /// Ask before the mint's outcome is taken in.
    pub fn why_minted(&self, now: Time) -> &'static str {
        match self.newest() {
            _ if self.replaces_leak => "Leak",
            None => "First",
            Some((newest, _)) if newest.is_empty() => "First",
            Some((newest, _)) if newest.superseded => "Requested",
            Some((newest, _)) if self.is_unwanted(newest) => "SpecChanged",
            Some((newest, verification)) if verification.is_dead() || newest.is_expired(now) => "Dead",
            Some(_) => "Scheduled",
        }
    }

    /// Why a token of the ledger is revoked, and when it would have expired.
    pub fn why_revoked(&self, handle: &TokenHandle) -> (&'static str, Option<Time>) {
        let retired = self.state.retired.iter().find(|it| it.handle.as_ref() == Some(handle));
        let why = match retired {
            _ if self.desired.ending => "Deleted",
            Some(it) if it.deadline.is_some() && self.withdrawn.contains(&handle.location) => "NotGranted",
            Some(it) if it.deadline.is_some() && self.last_request_revokes() => "Leak",
            Some(it) if it.serial.is_none() => "Unrecorded",
            _ => "Replaced",
        };
        (why, retired.and_then(|it| it.expires_at))
    }

    /// The expiry of each token that may still exist, with its handle, and its credential unless it is retired.
    pub fn expiries(&self) -> impl Iterator<Item = (Time, Option<&TokenHandle>, Option<&Credential>)> {
        let in_use =
            self.state.credentials().filter_map(|it| Some((it.expires_at?, it.handle.as_ref(), Some(it))));
        in_use.chain(
            self.state.retired.iter().filter_map(|it| Some((it.expires_at?, it.handle.as_ref(), None))),
        )
    }
}
