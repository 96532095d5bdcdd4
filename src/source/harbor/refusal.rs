//! Turns Harbor's error replies into failures that name the cause and the cure. Pure.

use crate::{
    api::{Failure, Reason},
    net::{Reply, Service},
    source::exchange,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HarborCall {
    GetProject,
    CreateRobot,
    ListRobots,
    DeleteRobot,
}

impl HarborCall {
    /// The `operation` label in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::GetProject => "get_project",
            Self::CreateRobot => "create_robot",
            Self::ListRobots => "list_robots",
            Self::DeleteRobot => "delete_robot",
        }
    }

    /// The call's verb for a message, and the permission that it needs, as Harbor's pages spell it.
    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::GetProject => ("read", "Project: Read"),
            Self::CreateRobot => ("create robots in", "Robot Account: Create"),
            Self::ListRobots => ("list the robots of", "Robot Account: List"),
            Self::DeleteRobot => ("delete robots in", "Robot Account: Delete"),
        }
    }
}

/// The error code, if Harbor itself sent the reply and not a proxy in front of it.
pub fn code(reply: &Reply) -> Option<String> {
    Some(reply.quote(reply.error_json()?.pointer("/errors/0/code")?.as_str()?))
}

pub fn explain(host: &str, operation: HarborCall, project: &str, reply: &Reply) -> Failure {
    if let Some(failure) = exchange::unavailable(Service::Harbor, host, reply) {
        return failure;
    }
    let Some(code) = code(reply) else { return exchange::foreign(host, reply) };
    let ((action, permission), said) = (operation.words(), exchange::said(Service::Harbor, reply));
    let may_not = |cure: &str| {
        format!("The account in robotSecretRef may not {action} project {project} on {host}{cure}")
    };
    let (reason, message) = match (reply.status.as_u16(), code.as_str()) {
        (401, _) => (
            Reason::ApiTokenRejected,
            format!(
                "{host} does not accept the account in robotSecretRef. Check under the project's Robot Accounts that \
                 it is active and has not expired, and store its secret and its whole name, as in robot${project}+NAME. \
                 If the project was deleted, all of its robots went with it. A user who signs in by OIDC cannot serve."
            ),
        ),
        (403, _) if reply.words().mentions("read only") => {
            (Reason::Unreachable, format!("{host} is in read-only mode; it will be tried again."))
        }
        (403, "DENIED") => (
            Reason::Forbidden,
            may_not(&format!(
                " ({said}). It can hand on only what it has, so give it Repository: Pull there. Before Harbor 2.14.1 \
                 it must be a robot of that project, not of the system."
            )),
        ),
        (403, _) => (
            Reason::Forbidden,
            may_not(&format!(
                ", or there is no such project. Check its name, and under its Robot Accounts give the account the \
                 permission {permission}, which needs Harbor 2.12."
            )),
        ),
        (404, _) => (Reason::NotFound, format!("{host} has no project {project}. Check its name.")),
        _ => (
            Reason::InvalidReply,
            format!("{host} would not {action} project {project} ({said}). Check its version and its log."),
        ),
    };
    Failure::new(reason, message)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_refusal_has_its_reason_and_cure() {
        use Reason::*;
        let error =
            |code: &str, message: &str| json!({"errors": [{"code": code, "message": message}]}).to_string();
        for (status, body, reason, cure) in [
            (401, error("UNAUTHORIZED", "unauthorized"), ApiTokenRejected, "robot$shop+NAME"),
            (403, error("FORBIDDEN", "forbidden"), Forbidden, "Robot Account: Create"),
            (403, error("DENIED", "permission scope is invalid"), Forbidden, "Repository: Pull"),
            (403, error("DENIED", "The system is in read only mode."), Unreachable, "read-only"),
            (404, error("NOT_FOUND", "project shop not found"), NotFound, "no project shop"),
            (409, error("CONFLICT", "robot account 7:a already exists"), InvalidReply, "already exists"),
            (401, "<html>".to_owned(), Unreachable, "proxy"),
            (429, String::new(), RateLimited, "tried again"),
            (500, error("UNKNOWN", "internal server error"), Unreachable, "tried again"),
        ] {
            let failure =
                explain("harbor.test", HarborCall::CreateRobot, "shop", &Reply::sample(status, &body));
            assert!(failure.reason == reason && failure.message.contains(cure), "{body}: {failure:?}");
        }
    }
}
