//! Reads and writes a state Secret's JSON. Format 2 is [`RotationState`] as serde writes it. Format 1 is only read.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Credential, RotationState, Time, v1};
use crate::source::TokenLocation;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadState {
    // serde's own message could quote a password.
    #[error("it is not the JSON that regcred writes")]
    Corrupt,
    #[error("a later release wrote it, in format {0}")]
    TooNew(u32),
}

#[derive(Serialize)]
struct Versioned<'a> {
    version: u32,
    #[serde(flatten)]
    state: &'a RotationState,
}

impl RotationState {
    /// Reads a state, less the entries of other clusters: a backup restored here must not revoke the
    /// tokens that the original still uses.
    pub fn parse(bytes: &[u8], cluster: &str) -> Result<Self, BadState> {
        let mut state = Self::parse_whole(bytes)?;
        let is_foreign =
            |credential: &mut Credential| credential.minted_by.as_ref().is_some_and(|by| by != cluster);
        state.candidate.take_if(is_foreign);
        state.current.take_if(is_foreign);
        state
            .retired
            .retain(|retired| retired.handle.iter().all(|handle| handle.location.cluster() == cluster));
        state.locations.retain(|location| location.cluster() == cluster);
        Ok(state)
    }

    /// The ids of the clusters whose revocable tokens a stored state lists.
    pub fn clusters_in(bytes: &[u8]) -> BTreeSet<String> {
        let state = Self::parse_whole(bytes).unwrap_or_default();
        state.handles().map(|handle| handle.location.cluster().to_owned()).collect()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(&Versioned { version: 2, state: self }).unwrap_or_default()
    }

    fn parse_whole(bytes: &[u8]) -> Result<Self, BadState> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let mut state = match read::<Header>(bytes)?.version {
            ..=1 => read::<v1::StateV1>(bytes)?.into(),
            2 => read::<Self>(bytes)?,
            later => return Err(BadState::TooNew(later)),
        };
        // Dates far from any present would overflow the planner's sums.
        if state.times().any(|time| !(0..=i64::from(u32::MAX) * 64).contains(&time.timestamp())) {
            return Err(BadState::Corrupt);
        }
        state.share_locations();
        Ok(state)
    }

    fn times(&self) -> impl Iterator<Item = Time> {
        let ledger = self.retired.iter().flat_map(|it| [it.expires_at, it.replaced_at, it.deadline]);
        let live = self.credentials().flat_map(|it| [Some(it.issued_at), it.expires_at]);
        ledger.chain(live).chain([self.unscheduled_at]).flatten()
    }

    /// Makes equal locations share one allocation, since the JSON repeats the same one for nearly every retired token.
    fn share_locations(&mut self) {
        let mut previous: Option<&TokenLocation> = None;
        for handle in self.retired.iter_mut().flat_map(|retired| &mut retired.handle) {
            if let Some(same) = previous.filter(|previous| **previous == handle.location) {
                handle.location = same.clone();
            }
            previous = Some(&handle.location);
        }
    }
}

fn read<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, BadState> {
    serde_json::from_slice(bytes).map_err(|_| BadState::Corrupt)
}
