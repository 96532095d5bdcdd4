//! The calls of one check, within the budget of failed log-ins.

use std::time::Instant;

use http::StatusCode;

use super::{
    Prober, Verdict,
    budget::{Fault, PLACES, Withheld},
    refusal::{self, Occasion},
};
use crate::{
    api::{Failure, Reason},
    net::{
        self, Admitted, Client, Reply, Request,
        limit::{MAX_WAIT, host_key},
    },
    registry::Login,
    util::{hash::digest, task},
};

pub(super) struct Calls<'a> {
    pub prober: &'a Prober,
    pub client: &'a Client,
}

impl<'a> Calls<'a> {
    pub fn new(prober: &'a Prober, client: &'a Client) -> Self {
        Self { prober, client }
    }

    async fn admit(&self, request: Request) -> Result<Admitted, net::Error> {
        // Boxed, since most checks wait for the budget and not here.
        Box::pin(self.client.admit(request)).await
    }

    pub async fn send(&self, request: Request) -> Result<Reply, net::Error> {
        self.admit(request).await?.send().await
    }

    /// The only place where a password leaves, so the only place where one can be refused.
    pub async fn log_in(
        &self,
        request: Request,
        login: &Login,
        occasion: Occasion,
    ) -> Result<Reply, Verdict> {
        let (host, tenant) = (net::authority(request.url()), self.prober.tenant());
        if let Some(wait) = tenant.out_of_failures_for(Instant::now()) {
            return Err(Verdict::deferred("one namespace's failed log-ins", wait));
        }
        let budget = self.prober.budgets.get(&host_key(request.url()));
        let place = budget.enter(digest((&login.username, login.password.expose())));
        let mut attempt = match tokio::time::timeout(MAX_WAIT, place).await {
            Ok(place) => place.map_err(|withheld| not_sent(&host, withheld))?,
            Err(_) => return Err(Verdict::deferred(&format!("log-ins to {host}"), MAX_WAIT)),
        };
        let call = self.admit(request.basic(&login.username, &login.password)).await?;
        let password = login.password.clone();

        // The server counts a failure whether or not we still listen. So the call runs to its end in a
        // task of its own, and a slow log-in that works is told from one that fails.
        let sent = tokio::spawn(task::boxed(async move {
            let result = call.send().await;
            let fault = fault_in(&result, |reply| refusal::of(occasion, &host, &password, reply));
            if fault.is_some() {
                tenant.count_failure(Instant::now());
            }
            attempt.held.fault = fault.clone();
            drop(attempt);
            match fault {
                Some(Fault::Refused(refusal)) => Err(Verdict::Rejected(refusal)),
                _ => Ok(result?),
            }
        }));
        sent.await
            .unwrap_or_else(|_| Err(Verdict::unknown(Reason::Unreachable, "the log-in was cut off".into())))
    }
}

fn fault_in(
    result: &Result<Reply, net::Error>,
    refusal: impl Fn(&Reply) -> Option<Failure>,
) -> Option<Fault> {
    match result {
        Ok(reply) => refusal(reply).map(Fault::Refused).or_else(|| {
            matches!(reply.status, StatusCode::FORBIDDEN | StatusCode::TOO_MANY_REQUESTS)
                .then_some(Fault::Other)
        }),
        Err(error) if error.deferred => Some(Fault::Other),
        Err(error) => error.maybe_sent.then(|| Fault::Unanswered(error.failure.clone())),
    }
}

fn not_sent(host: &str, withheld: Withheld) -> Verdict {
    match withheld {
        Withheld::Refused(refusal) => Verdict::Rejected(refusal),
        Withheld::Unanswered(failure) => Verdict::Unknown(failure),
        Withheld::SpentFor(wait) => {
            let message = format!(
                "regcred's own limit of {PLACES} failed log-ins a minute to {host} leaves no room for this one now: \
                 more could get this address banned"
            );
            Verdict::Deferred(Failure {
                retry_after: Some(wait),
                ..Failure::new(Reason::RateLimited, message)
            })
        }
    }
}
