//! From what the planner knows to what `ApiTokenFresh` says. Pure.

use super::{
    planner::{STORE_TAKES, Time, TokenPlanner},
    secret::RotationPolicy,
};
use crate::{
    api::{Failure, Reason, ResourceKey, TokenHealth, condition::API_TOKEN_NOTICE},
    gitlab::Inspection,
};

const CURE: &str = "Create a new one in GitLab and store it with `regcred set-token`.";

/// `None` leaves the condition as it is, which may be as another replica wrote it.
pub fn health(planner: &TokenPlanner, secret: &ResourceKey, now: Time) -> Option<TokenHealth> {
    let unknown = |failure: &Failure| {
        TokenHealth::new(
            failure.reason,
            format!("The token in Secret {secret} cannot be checked: {failure}"),
            None,
        )
    };
    if let Some(unstored) = &planner.unstored {
        let why = unstored.error.as_ref().filter(|_| now > unstored.since + STORE_TAKES)?;
        let message = format!(
            "The API token was rotated, and the new one cannot be stored in Secret {secret}. It is only in the \
             operator's memory: let that Secret be written, and do not restart the operator until then ({why})."
        );
        return Some(TokenHealth::new(Reason::WriteFailed, message, unstored.rotation.expires_at));
    }
    if let Err(failure) = planner.secret.as_ref()? {
        return Some(TokenHealth::new(failure.reason, &failure.message, None));
    }
    Some(match &planner.answer {
        None => unknown(planner.outage().filter(|_| planner.has_been_replaced)?),
        Some(Err(_)) if planner.awaits_successor(now) => return None,
        Some(Err(failure)) if failure.reason == Reason::ApiTokenRejected => dead(planner, secret, failure),
        Some(Err(failure)) => unknown(failure),
        Some(Ok(Inspection { expires_at, .. })) => {
            let hidden = expires_at.as_ref().err().filter(|_| planner.expires_at().is_none());
            refusal(planner, secret).or(hidden.map(unknown)).unwrap_or_else(|| alive(planner, secret, now))
        }
    })
}

fn dead(planner: &TokenPlanner, secret: &ResourceKey, failure: &Failure) -> TokenHealth {
    let cause = if planner.is_reverted() {
        "an older one, which a rotation had ended, was put back over it"
    } else if planner.has_unsettled_call() {
        "GitLab rotated it, and the new one never reached the Secret"
    } else {
        return TokenHealth::rejected(secret, failure);
    };
    let message = format!(
        "The API token in Secret {secret} is lost: {cause}. Pulls go on until the delivered tokens expire, and \
         runners keep theirs. {CURE}"
    );
    TokenHealth::new(Reason::ApiTokenLost, message, None)
}

fn refusal(planner: &TokenPlanner, secret: &ResourceKey) -> Option<TokenHealth> {
    let why = match planner.policy() {
        RotationPolicy::Off => return None,
        RotationPolicy::Refused(why) => why,
        RotationPolicy::Rotate(_) => {
            planner
                .last_failure
                .clone()
                .filter(|failure| failure.reason == Reason::SelfRotationRefused)?
                .message
        }
    };
    let expires_at = planner.expires_at();
    let expiry = expires_at.map(|at| format!(" It expires on {}.", at.date_naive())).unwrap_or_default();
    let message = format!("The API token in Secret {secret} is not rotated: {why}.{expiry}");
    Some(TokenHealth::new(Reason::SelfRotationRefused, message, expires_at))
}

fn alive(planner: &TokenPlanner, secret: &ResourceKey, now: Time) -> TokenHealth {
    let expires_at = planner.expires_at();
    let fresh = |message| TokenHealth::new(Reason::Succeeded, message, expires_at);
    let Some(expiry) = expires_at else { return fresh("The API token never expires.".to_owned()) };
    let day = expiry.date_naive();
    let expiring = |why: &str| {
        let message = format!("The API token in Secret {secret} expires on {day}{why}. {CURE}");
        TokenHealth::new(Reason::ExpiringSoon, message, expires_at)
    };
    let Some(schedule) = planner.schedule() else {
        let is_near = expiry - now <= API_TOKEN_NOTICE;
        return if is_near { expiring("") } else { fresh(format!("The API token expires on {day}.")) };
    };
    // A token that renews itself is often near its end. It is in danger once its rotation is well overdue.
    let now = now + planner.clock_offset();
    let is_near = expiry - now <= API_TOKEN_NOTICE.min(schedule.life / 4);
    match &planner.last_failure {
        Some(failure) if is_near => expiring(&format!(", and rotating it fails: {failure}")),
        None if schedule.due_at(now) >= expiry => expiring(", before it may be rotated again"),
        _ => fresh(format!("The API token expires on {day}, and is rotated before then.")),
    }
}
