//! The API tokens with which one resource's tokens can be revoked.

use std::sync::Arc;

use super::{Inputs, Retry, RevokeError, Revoker, TokenLocation};

/// Keeps revokers in memory, so that tokens can be revoked after the API token's Secret has gone with its namespace.
#[derive(Default)]
pub struct Revokers {
    /// Those of earlier specs and API tokens, the oldest first.
    former: Vec<Arc<dyn Revoker>>,
    /// The one that the spec names now.
    current: Option<Arc<dyn Revoker>>,
}

impl Revokers {
    pub fn set_current(&mut self, revoker: Option<Arc<dyn Revoker>>) {
        self.former.extend(std::mem::replace(&mut self.current, revoker));
    }

    /// Forgets the former revokers that none of these locations needs.
    pub fn retain_for<'a>(&mut self, locations: impl Iterator<Item = &'a TokenLocation>) {
        if self.former.is_empty() {
            return;
        }
        let mut needed: Vec<_> = locations.flat_map(|location| self.for_location(location)).collect();
        needed.dedup_by(|a, b| Arc::ptr_eq(a, b));
        self.former.retain(|known| needed.iter().any(|needed| Arc::ptr_eq(known, needed)));
    }

    /// Makes a call with the latest API token for the location's address. That token may have rights only in another
    /// project, so if it is refused, the one that the location was first reached with is tried.
    pub async fn call<T, Call: Future<Output = Result<T, RevokeError>>>(
        &mut self,
        location: &TokenLocation,
        inputs: &mut dyn Inputs,
        call: impl Fn(Arc<dyn Revoker>) -> Call,
    ) -> Result<T, RevokeError> {
        let mut refusal = None;
        for revoker in self.for_location(location) {
            let is_original = revoker.fingerprint() == location.fingerprint();
            match call(revoker).await {
                Err(error) if error.retry != Retry::Later && is_original => {
                    return Err(refusal.unwrap_or(error));
                }
                Err(error) if error.retry != Retry::Later => refusal = Some(error),
                result => return result,
            }
        }
        let original = location.revoker(inputs).await.map_err(|error| refusal.unwrap_or(error))?;
        self.former.insert(0, original.clone());
        call(original).await
    }

    fn for_location(&self, location: &TokenLocation) -> Vec<Arc<dyn Revoker>> {
        let all = self.former.iter().chain(&self.current).rev();
        let mut reaching = all.filter(|revoker| revoker.reaches(location));
        let is_original = |revoker: &&Arc<dyn Revoker>| revoker.fingerprint() == location.fingerprint();
        let latest = reaching.next();
        let original = latest.filter(|latest| !is_original(latest)).and_then(|_| reaching.find(is_original));
        latest.into_iter().chain(original).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use async_trait::async_trait;
    use futures::FutureExt;

    use super::*;
    use crate::{
        api::{CaBundleRef, Failure, Reason, TokenRef},
        net::Client,
        registry::docker_config::StoredLogins,
        source::{Listing, TokenId},
        util::token::Token,
    };

    struct Fake {
        fingerprint: &'static str,
        reaches: bool,
        fails: Option<Retry>,
    }

    #[async_trait]
    impl Revoker for Fake {
        fn reaches(&self, _: &TokenLocation) -> bool {
            self.reaches
        }

        fn fingerprint(&self) -> &str {
            self.fingerprint
        }

        async fn list(&self, _: &TokenLocation, _: Option<&str>) -> Result<Listing, RevokeError> {
            Ok(Listing::default())
        }

        async fn revoke(&self, _: &TokenLocation, _: &TokenId) -> Result<(), RevokeError> {
            let failure = Failure::new(Reason::Unknown, self.fingerprint);
            self.fails.map_or(Ok(()), |retry| Err(RevokeError { failure, retry }))
        }
    }

    struct EmptyNamespace;

    #[async_trait]
    impl Inputs for EmptyNamespace {
        async fn token(&mut self, _: &TokenRef) -> Result<Token, Failure> {
            Err(Failure::new(Reason::SecretNotFound, ""))
        }

        async fn stored_logins(
            &mut self,
            _: &crate::api::SecretSource,
        ) -> Result<Arc<StoredLogins>, Failure> {
            Err(Failure::new(Reason::SecretNotFound, ""))
        }

        async fn identity(&mut self, _: &str) -> Result<crate::source::WorkloadIdentity, Failure> {
            unreachable!()
        }

        async fn issuer(&mut self, _: &str) -> Result<crate::source::Issuer, Failure> {
            Err(Failure::new(Reason::IssuerNotFound, ""))
        }

        async fn client(&mut self, _: Option<&CaBundleRef>) -> Result<Client, Failure> {
            Err(Failure::new(Reason::SecretNotFound, ""))
        }
    }

    fn given(tokens: &[(&'static str, bool, Option<Retry>)]) -> Revokers {
        let mut revokers = Revokers::default();
        for &(fingerprint, reaches, fails) in tokens {
            revokers.set_current(Some(Arc::new(Fake { fingerprint, reaches, fails })));
        }
        revokers
    }

    /// The fingerprint of the API token that revoked.
    fn revoke(revokers: &mut Revokers) -> Result<String, Retry> {
        let location = &TokenLocation::sample(1);
        let call = |revoker: Arc<dyn Revoker>| async move {
            revoker.revoke(location, &1.into()).await.map(|()| revoker.fingerprint().to_owned())
        };
        revokers
            .call(location, &mut EmptyNamespace, call)
            .now_or_never()
            .unwrap()
            .map_err(|error| error.retry)
    }

    #[test]
    fn the_original_token_is_tried_only_when_the_latest_is_turned_away() {
        let original = ("original", true, None);
        for (latest, expected) in [
            (("latest", true, None), Ok("latest")),
            (("latest", true, Some(Retry::WithOtherRights)), Ok("original")),
            (("latest", true, Some(Retry::Later)), Err(Retry::Later)),
            (("for another address", false, None), Ok("original")),
        ] {
            assert_eq!(revoke(&mut given(&[original, latest])), expected.map(str::to_owned));
        }
    }

    #[test]
    fn an_api_token_is_kept_only_while_a_location_needs_it() {
        let mut revokers = given(&[("original", true, None)]);
        revokers.set_current(None);
        revokers.retain_for([TokenLocation::sample(1)].iter());
        assert_eq!(revoke(&mut revokers).unwrap(), "original");
        revokers.retain_for([].iter());
        assert_eq!(revoke(&mut revokers), Err(Retry::Never));
    }
}
