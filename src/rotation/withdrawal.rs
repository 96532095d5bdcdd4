//! Taking back the tokens that an issuer no longer grants. This goes on while a resource is suspended, and
//! whatever its spec says by now: each token is judged by the [`GrantedAccess`] that was stored with it.

use chrono::TimeDelta;

use super::{
    RotationPlanner,
    state::{Credential, Time},
};
use crate::{
    api::Failure,
    registry::Logins,
    source::{GrantedAccess, TokenLocation},
    util::backoff::scale,
};

/// How often a project's path is looked up, so that a move out of its grant is noticed within an hour.
pub const LOCATE_EVERY: TimeDelta = TimeDelta::minutes(58);
const LOCATE_RETRY: TimeDelta = TimeDelta::minutes(3);

/// The present paths of the projects in which an issuer's tokens are. None of this is stored.
pub struct ProjectPaths {
    known: Vec<KnownPath>,
    /// The last look-up of a project that is not in `known`.
    earlier: LookUp,
}

struct KnownPath {
    place: u64,
    path: Option<String>,
    last: LookUp,
}

#[derive(Clone, Copy)]
enum LookUp {
    AnsweredAt(Time),
    /// It failed or is in doubt, and is to be repeated then.
    RepeatAt(Time),
}

impl ProjectPaths {
    pub fn new(located_at: Time) -> Self {
        Self { known: Vec::new(), earlier: LookUp::AnsweredAt(located_at) }
    }

    /// Takes in the result of a look-up. `path` is `None` if it failed.
    pub fn take(&mut self, location: &TokenLocation, path: Option<String>, now: Time) {
        let last =
            if path.is_some() { LookUp::AnsweredAt(now) } else { LookUp::RepeatAt(now + LOCATE_RETRY) };
        let (place, path) = (location.place(), path.or_else(|| self.at(location)?.path.clone()));
        self.known.retain(|known| known.place != place);
        self.known.push(KnownPath { place, path, last });
    }

    /// Makes every look-up due: the issuer refused a renewal, which may be because the project has moved.
    pub fn recheck_all(&mut self, now: Time) {
        self.earlier = LookUp::RepeatAt(now);
        self.known.iter_mut().for_each(|known| known.last = self.earlier);
    }

    fn at(&self, location: &TokenLocation) -> Option<&KnownPath> {
        let place = location.place();
        self.known.iter().find(|known| known.place == place)
    }
}

impl RotationPlanner {
    /// Revokes each token for which `denial` gives a reason, and removes the log-ins from the copies if the current one
    /// is among them. `denial` must return `None` when it cannot tell, as when the issuer is missing.
    pub fn withdraw(&mut self, denial: impl Fn(&GrantedAccess) -> Option<Failure>, now: Time) {
        let judge = |location: &TokenLocation| {
            let mut access = location.access()?.clone();
            access.path = self.paths.at(location).and_then(|known| known.path.clone()).unwrap_or(access.path);
            Some((location.clone(), denial(&access)?))
        };
        let granted = self.granted_locations();
        let places: Vec<u64> = granted.iter().map(|location| location.place()).collect();
        let denied: Vec<(TokenLocation, Failure)> = granted.into_iter().filter_map(judge).collect();
        let scope = self.scope.as_ref().and_then(|it| Some(it.scope.location.as_ref()?.place()));
        self.paths.known.retain(|known| places.contains(&known.place) || Some(known.place) == scope);

        self.withdrawn = denied.iter().map(|(location, _)| location.clone()).collect();
        for (location, failure) in denied {
            let is_there = |it: &mut Credential| it.handle.as_ref().is_some_and(|it| it.location == location);
            let candidate = self.state.candidate.take_if(is_there);
            self.retire(candidate, Some(now));
            let current = self.state.current.take_if(is_there);
            // After the state was lost, the tokens that a sweep found there are the ones in the copies.
            if current.is_some() || self.lost.take().is_some() {
                self.retire(current, Some(now));
                // An empty credential is recorded and delivered like any other, so the log-ins are removed even after a
                // crash.
                let empty =
                    Credential { source_key: String::new(), ..self.next_credential(Logins::new(), now) };
                (self.state.serial, self.state.current) = (empty.serial, Some(empty));
                self.renewal = self.state.candidate.is_none().then_some(Err(failure));
            }
            for retired in &mut self.state.retired {
                if retired.handle.as_ref().is_some_and(|handle| handle.location == location) {
                    retired.revoke_by(now);
                }
            }
        }
    }

    /// Takes in a project's present path. If tokens are minted there under another, the next mint looks it up anew.
    pub(super) fn located(&mut self, location: &TokenLocation, path: Option<String>, now: Time) {
        let has_moved = |minted_at: &TokenLocation| {
            minted_at.is_same_place(location) && minted_at.access().map(|it| &it.path) != path.as_ref()
        };
        self.scope.take_if(|it| it.scope.location.as_ref().is_some_and(has_moved));
        self.paths.take(location, path, now);
    }

    /// The project whose path is to be asked for next, and when.
    pub(super) fn to_locate(&self) -> Option<(Time, &TokenLocation)> {
        let due = |location| match self.paths.at(location).map_or(self.paths.earlier, |known| known.last) {
            LookUp::AnsweredAt(at) => at + scale(LOCATE_EVERY, self.desired.schedule.slowdown.path_checks),
            LookUp::RepeatAt(at) => at,
        };
        let granted = self.granted_locations().into_iter().filter(|_| !self.desired.ending);
        granted.map(|location| (due(location), location)).min_by_key(|(due, _)| *due)
    }

    /// The locations that hold a token from an issuer, each once.
    fn granted_locations(&self) -> Vec<&TokenLocation> {
        let mut granted = Vec::new();
        for location in self.state.handles().map(|handle| &handle.location) {
            if location.access().is_some() && !granted.contains(&location) {
                granted.push(location);
            }
        }
        granted
    }
}
