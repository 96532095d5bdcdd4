//! Revoking a source's tokens from the caller's machine, for `rotate --from-here` and `uninstall`.

use std::collections::BTreeSet;

use anyhow::Context;

use super::Connection;
use crate::{
    api::SourceId,
    cluster::{ApiError, id::default_id},
    source::{RevokeError, Revoker, TokenLocation},
};

/// Sources whose tokens are revoked at the same time.
pub const REVOCATIONS_AT_ONCE: usize = 4;

/// The id in the names of this cluster's tokens: the operator's `--cluster-id` if it is `given`, else the default.
pub async fn cluster_id(connection: &Connection, given: Option<&str>) -> anyhow::Result<String> {
    match given {
        Some(id) => Ok(id.to_owned()),
        None => default_id(&connection.client)
            .await
            .map_err(ApiError::from)
            .context("cannot read the cluster's id; give --cluster-id"),
    }
}

/// Finds a source's tokens by their name, which needs no state and also finds one whose minting was never recorded.
/// Revokes all but those with a `spared` user name, and returns their number.
pub async fn revoke_by_name(
    revoker: &dyn Revoker,
    location: &TokenLocation,
    id: &SourceId,
    spared: &BTreeSet<String>,
) -> Result<usize, RevokeError> {
    let (name, mut revoked) = (location.token_name(id), 0);
    for token in revoker.list(location, Some(&name)).await?.named(&name) {
        if !spared.contains(&location.username(&token.id)) {
            revoker.revoke(location, &token.id).await?;
            revoked += 1;
        }
    }
    Ok(revoked)
}
