//! Keeps failed log-ins under five a minute for each host. GitLab bans an address that fails too
//! often, and the nodes usually share ours.
//!
//! A host has four places. Any log-in may fail, so it takes a place while it is under way, and keeps it for a minute
//! if it did. The last place is reserved for tenants that have not failed at that host lately, so their checks go on
//! beside any number of dead passwords. The tenants that have failed take turns at the other places.

#[cfg(test)]
mod tests;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{api::Failure, util::pruned_map::Prunable};

pub(super) const PLACES: usize = 4;
const WINDOW: Duration = Duration::from_secs(60);
/// How long a failure counts against its tenant: well over the longest gap between two checks.
const MEMORY: Duration = Duration::from_secs(15 * 60);
/// A new token may be refused once while GitLab's replicas catch up, so a refusal gets a second try.
/// A tenant with this many failures in the window gets none: the refusal is repeated from memory.
const FAILURES_WITHOUT_RETRY: usize = 2;
/// How long a place is reserved for a tenant after the time at which it was told to come back.
const GRACE: Duration = Duration::from_secs(10);
/// For one tenant over all hosts, within [`MEMORY`]. Each is remembered under its host, and a registry can name a
/// new log-in host every time.
const FAILURES_PER_TENANT: usize = 1000;

#[derive(Default)]
pub(super) struct HostBudget {
    places: Mutex<Places>,
    log_in_ended: Notify,
}

/// The rules of one host's budget. Pure.
#[derive(Default)]
struct Places {
    /// The tenant of each log-in that is under way.
    under_way: Vec<Arc<str>>,
    /// The oldest first.
    failures: Vec<(Instant, LoginAttempt)>,
    /// The tenants that failed and were then turned away, and until when a place is reserved for each.
    reservations: Vec<(Arc<str>, Instant)>,
}

#[derive(Clone)]
pub(super) struct LoginAttempt {
    /// Empty on the command line, where there are no other tenants to leave room for.
    pub tenant: Arc<str>,
    /// A digest of the user name and password.
    pub login: u64,
    /// None unless it has failed.
    pub fault: Option<LoginFault>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum LoginFault {
    Refused(Failure),
    /// The server may have counted it as failed.
    Unanswered(Failure),
    /// Forbidden or throttled.
    Other,
}

/// Why a log-in is not sent.
#[derive(Debug, PartialEq)]
pub(super) enum Withheld {
    /// This very log-in was refused within the minute.
    Refused(Failure),
    /// The host answers no log-ins, as this tenant has seen for itself.
    Unanswered(Failure),
    /// There may be a place after this long.
    SpentFor(Duration),
}

impl HostBudget {
    /// Fails if earlier failures leave no place for the attempt.
    pub fn check(&self, attempt: &LoginAttempt) -> Result<(), Withheld> {
        self.places.lock().check(attempt, Instant::now())
    }

    /// Takes a place, once the log-ins under way leave one. Give it back with [`Self::finish`].
    pub async fn start(&self, attempt: &LoginAttempt) -> Result<(), Withheld> {
        loop {
            let log_in_ended = self.log_in_ended.notified();
            if self.places.lock().try_start(attempt, Instant::now())? {
                return Ok(());
            }
            log_in_ended.await;
        }
    }

    pub fn finish(&self, attempt: LoginAttempt) {
        self.places.lock().finish(attempt, Instant::now());
        self.log_in_ended.notify_waiters();
    }
}

impl Places {
    fn check(
        &mut self,
        LoginAttempt { tenant, login, .. }: &LoginAttempt,
        now: Instant,
    ) -> Result<(), Withheld> {
        self.failures.retain(|(at, _)| now < *at + MEMORY);
        self.reservations.retain(|(_, until)| now < *until);
        let window = self.window(now);
        let is_spent = window.len() >= self.open_to(tenant);
        let own_failures = window.iter().filter(|(_, failed)| failed.tenant == *tenant).count();
        let refusal = window.iter().find_map(|(_, failed)| match &failed.fault {
            Some(LoginFault::Refused(refusal)) if failed.login == *login => Some(refusal),
            _ => None,
        });
        match refusal {
            Some(refusal) if is_spent || own_failures >= FAILURES_WITHOUT_RETRY => {
                Err(Withheld::Refused(refusal.clone()))
            }
            _ if is_spent => Err(self.turn_away(tenant, now)),
            _ => Ok(()),
        }
    }

    /// False if the log-ins under way would use up the tenant's places, should they all fail.
    fn try_start(&mut self, attempt: &LoginAttempt, now: Instant) -> Result<bool, Withheld> {
        self.check(attempt, now)?;
        let (tenant, failed) = (&attempt.tenant, self.window(now).len());
        // A tenant's second log-in does not get the last place, or log-ins that hang would keep everyone else out.
        let is_second = !tenant.is_empty() && self.under_way.contains(tenant);
        let likely_to_fail = self.under_way.iter().filter(|other| self.last_failure(other).is_some()).count();
        if failed + self.under_way.len() >= PLACES - usize::from(is_second)
            || failed + likely_to_fail >= self.open_to(tenant)
        {
            return Ok(false);
        }
        // Its reservation lasts a little longer, for its other resources that were told the same time.
        for (_, until) in self.reservations.iter_mut().filter(|(other, _)| other == tenant) {
            *until = (now + GRACE / 2).min(*until);
        }
        self.under_way.push(tenant.clone());
        Ok(true)
    }

    fn finish(&mut self, attempt: LoginAttempt, now: Instant) {
        if let Some(index) = self.under_way.iter().position(|tenant| *tenant == attempt.tenant) {
            self.under_way.swap_remove(index);
        }
        self.failures.extend(attempt.fault.is_some().then_some((now, attempt)));
    }

    /// The failures that still take a place.
    fn window(&self, now: Instant) -> &[(Instant, LoginAttempt)] {
        &self.failures[self.failures.partition_point(|(at, _)| *at + WINDOW < now)..]
    }

    /// The index in `failures` of the tenant's latest.
    fn last_failure(&self, tenant: &Arc<str>) -> Option<usize> {
        self.failures.iter().rposition(|(_, failed)| failed.tenant == *tenant)
    }

    /// How many places are open to a tenant. One that has failed lately gets neither the last, nor those that are
    /// reserved for tenants whose last failure is older than its own.
    fn open_to(&self, tenant: &Arc<str>) -> usize {
        let Some(own) = self.last_failure(tenant).filter(|_| !tenant.is_empty()) else { return PLACES };
        let theirs = self.reservations.iter().filter_map(|(other, _)| self.last_failure(other));
        (PLACES - 1).saturating_sub(theirs.filter(|theirs| *theirs < own).count())
    }

    fn turn_away(&mut self, tenant: &Arc<str>, now: Instant) -> Withheld {
        let (window, own) = (self.window(now), self.last_failure(tenant));
        let is_host_silent = !window.is_empty()
            && window.iter().all(|(_, failed)| matches!(failed.fault, Some(LoginFault::Unanswered(_))));
        let wait =
            window.first().map_or(GRACE, |(oldest, _)| (*oldest + WINDOW).saturating_duration_since(now));
        match own.and_then(|index| self.failures[index].1.fault.as_ref()) {
            Some(LoginFault::Unanswered(failure)) if is_host_silent => {
                return Withheld::Unanswered(failure.clone());
            }
            Some(_) => {
                self.reservations.retain(|(other, _)| other != tenant);
                self.reservations.push((tenant.clone(), now + wait + GRACE));
            }
            None => {}
        }
        Withheld::SpentFor(wait)
    }
}

impl Prunable for HostBudget {
    fn is_idle(&self, now: Instant) -> bool {
        self.places.lock().failures.last().is_none_or(|(at, _)| *at + MEMORY <= now)
    }
}

/// When each of one tenant's recent log-ins failed, at any host. The oldest is first.
#[derive(Default)]
pub(super) struct TenantBudget(Mutex<Vec<Instant>>);

impl TenantBudget {
    pub fn count_failure(&self, now: Instant) {
        self.0.lock().push(now);
    }

    /// How long the tenant must wait for its next log-in, if it has failed too often.
    pub fn spent_for(&self, now: Instant) -> Option<Duration> {
        let mut failed_at = self.0.lock();
        failed_at.retain(|at| now < *at + MEMORY);
        failed_at
            .first()
            .filter(|_| failed_at.len() >= FAILURES_PER_TENANT)
            .map(|oldest| *oldest + MEMORY - now)
    }
}

impl Prunable for TenantBudget {
    fn is_idle(&self, now: Instant) -> bool {
        self.0.lock().last().is_none_or(|at| *at + MEMORY <= now)
    }
}
