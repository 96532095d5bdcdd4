//! The calls of one check, within the budget of failed log-ins.

use std::time::Instant;

use http::StatusCode;
use tokio::time::timeout;

use super::{
    Prober, Verdict,
    budget::{LoginAttempt, LoginFault, PLACES, Withheld},
    refusal::{self, Occasion},
};
use crate::{
    api::{Failure, Reason},
    net::{
        self, Caller, Client, Reply, Request,
        limit::{MAX_WAIT, host_key},
    },
    registry::Login,
    util::hash::digest,
};

pub(super) struct ProbeCalls<'a> {
    pub prober: &'a Prober,
    pub client: &'a Client,
}

impl<'a> ProbeCalls<'a> {
    pub fn new(prober: &'a Prober, client: &'a Client) -> Self {
        Self { prober, client }
    }

    pub async fn send(&self, request: Request) -> Result<Reply, net::Error> {
        self.client.send(request).await
    }

    /// Every password is sent through here, so that the budgets see every failure.
    pub async fn log_in(
        &self,
        request: Request,
        login: &Login,
        occasion: Occasion,
    ) -> Result<Reply, Verdict> {
        let (host, caller) = (net::authority(request.url()), Caller::current());
        let tenant_budget = self.prober.tenant_budgets.get(&caller.tenant);
        if let Some(wait) = tenant_budget.spent_for(Instant::now()) {
            return Err(Verdict::deferred("one namespace's failed log-ins", wait));
        }
        let budget = self.prober.host_budgets.get(&host_key(request.url()));
        let (tenant, password) = (caller.tenant.clone(), login.password.clone());
        let attempt =
            LoginAttempt { tenant, login: digest((&login.username, password.expose())), fault: None };
        // Checked ahead too, so that log-ins which will not be sent use none of the host's rate.
        budget.check(&attempt).map_err(|withheld| not_sent(&host, withheld))?;
        let mut call = self.client.admit(request.basic(&login.username, &password)).await?;
        match timeout(MAX_WAIT, call.wait_for(budget.start(&attempt))).await {
            Ok(started) => started.map_err(|withheld| not_sent(&host, withheld))?,
            Err(_) => return Err(Verdict::deferred(&format!("log-ins to {host}"), MAX_WAIT)),
        }

        // The server counts a failure whether or not we still listen. So the call runs to its end in a
        // task of its own, and a slow log-in that works is told from one that fails.
        let sent = tokio::spawn(caller.scope(async move {
            let result = call.send().await;
            let fault = fault_in(&result, |reply| refusal::of(occasion, &host, &password, reply));
            if fault.is_some() {
                tenant_budget.count_failure(Instant::now());
            }
            budget.finish(LoginAttempt { fault: fault.clone(), ..attempt });
            match fault {
                Some(LoginFault::Refused(refusal)) => Err(Verdict::Rejected(refusal)),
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
) -> Option<LoginFault> {
    match result {
        Ok(reply) => refusal(reply).map(LoginFault::Refused).or_else(|| {
            matches!(reply.status, StatusCode::FORBIDDEN | StatusCode::TOO_MANY_REQUESTS)
                .then_some(LoginFault::Other)
        }),
        Err(error) if error.deferred => Some(LoginFault::Other),
        Err(error) => error.maybe_sent.then(|| LoginFault::Unanswered(error.failure.clone())),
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
