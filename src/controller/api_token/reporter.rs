//! Tells of a token's health: in status to all of its users, and once in an Event and a metric.

use super::Shared;
use crate::{
    api::{ConditionStatus, ConditionType, TokenHealth},
    cluster::{Severity, metrics::TokenWarning},
    controller::channels::UsedToken,
};

pub struct Reporter<'a> {
    shared: &'a Shared,
    token: &'a UsedToken,
    reported: Option<TokenHealth>,
    warning: Option<TokenWarning>,
}

impl<'a> Reporter<'a> {
    pub fn new(shared: &'a Shared, token: &'a UsedToken) -> Self {
        Self { shared, token, reported: None, warning: None }
    }

    /// `None` leaves the last report standing.
    pub fn report(&mut self, health: Option<TokenHealth>) {
        if let Some(health) = health.filter(|health| Some(health) != self.reported.as_ref()) {
            let before = self.reported.as_ref();
            match health.status() {
                ConditionStatus::False if before.is_none_or(|before| before.reason != health.reason) => {
                    self.event(Severity::Warning, &health.reason.to_string(), &health.message);
                }
                ConditionStatus::True if self.warning.is_some() => {
                    self.event(Severity::Normal, &ConditionType::ApiTokenFresh.to_string(), &health.message);
                }
                _ => {}
            }
            self.shared.channels.api_tokens.report(self.token, health.clone());
            self.reported = Some(health);
        }
        // Its first user may have changed. The old series goes first, since the new one may be the same.
        self.warning = None;
        let warning = self.reported.as_ref().filter(|health| health.status() == ConditionStatus::False);
        self.warning = warning.zip(self.token.first_user()).map(|(health, user)| {
            self.shared.leader.cluster.metrics.token_warning(&user, &self.token.key.secret, health.reason)
        });
    }

    /// `kubectl describe` shows no Events of a Secret, so they go to the first resource that uses it.
    pub fn event(&self, severity: Severity, reason: &str, note: &str) {
        if let Some(user) = self.token.first_user() {
            self.shared.leader.event(user, severity, reason, note);
        }
    }
}
