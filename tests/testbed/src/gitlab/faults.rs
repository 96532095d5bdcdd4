//! Ways in which GitLab, or what stands in front of it, misbehaves.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use serde_json::Value;

use super::{
    GitLab, Operation, Request,
    model::State,
    wire::{Call, Reply},
};
use crate::merged;

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// Closes the connection without acting or answering.
    Down,
    /// Neither acts nor answers, for as long as the caller waits.
    Hang,
    /// Waits, then acts and answers.
    Delay(Duration),
    /// Refuses the API's writes with 503 and `Retry-After: 900`; reads and log-ins go on.
    Maintenance,
    /// Refuses the API's writes with 403.
    ReadOnly,
    /// 429, with this many seconds in `Retry-After`.
    RateLimited(u64),
    /// GitLab's own 500.
    Crash,
    /// A proxy's HTML page, with this status.
    Html(u16),
    /// 411 to a POST without `Content-Length`, as from Google's load balancer.
    LengthRequired,
    /// Any status and JSON body.
    Json(u16, Value),
    /// 307 to this URL.
    Redirect(String),
    /// 200 with a body that never ends.
    EndlessBody,
    /// Acts, then closes the connection without answering.
    LoseReply,
    /// Acts, then never answers: the moment at which to kill the caller.
    CommitThenHang,
    /// A good log-in gets a JWT that grants no pull.
    NoPullAccess,
    /// Acts, and answers with this in `Date`.
    Date(&'static str),
    /// 429, with this in `Retry-After`, be it a number or not.
    RetryAfter(&'static str),
    /// Acts, and answers with these fields merged into the object, or into each one of a list.
    Fields(Value),
    /// Answers with that many full pages of other people's tokens or runners, whose names are that long.
    LongList { pages: u64, name_bytes: usize },
}

impl Fault {
    fn can_strike(&self, request: &Request) -> bool {
        match self {
            Self::Maintenance | Self::ReadOnly => request.is_write(),
            Self::NoPullAccess => request.operation == Operation::Login,
            Self::LongList { .. } => {
                matches!(request.operation, Operation::ListDeployTokens | Operation::ListRunners)
            }
            _ => true,
        }
    }
}

/// A fault lasts until its guard is dropped.
#[must_use = "the fault ends when this is dropped"]
pub struct Guard {
    _alive: Arc<()>,
}

pub struct Rule {
    matches: Box<dyn Fn(&Request) -> bool + Send>,
    fault: Fault,
    once: bool,
    guard: Weak<()>,
}

impl GitLab {
    /// Strikes every request that matches. The test runs under the double's lock: it must not call the handle.
    pub fn inject(&self, matches: impl Fn(&Request) -> bool + Send + 'static, fault: Fault) -> Guard {
        self.add_rule(Box::new(matches), fault, false)
    }

    /// Strikes the next request that matches.
    pub fn inject_once(&self, matches: impl Fn(&Request) -> bool + Send + 'static, fault: Fault) -> Guard {
        self.add_rule(Box::new(matches), fault, true)
    }

    /// Strikes the API calls about a project or group, and leaves log-ins alone.
    pub fn break_api(&self, path: &str, fault: Fault) -> Guard {
        let path = path.to_owned();
        self.inject(move |request| request.is_api() && request.concerns(&path), fault)
    }

    /// Keeps each log-in of that user waiting if it is to be refused, as Harbor does. Good ones pass at once.
    pub fn refuse_slowly(&self, username: &str, delay: Duration) -> Guard {
        let username = Some(username.to_owned());
        self.inject(move |request| request.has_bad_login && request.username == username, Fault::Delay(delay))
    }

    fn add_rule(&self, matches: Box<dyn Fn(&Request) -> bool + Send>, fault: Fault, once: bool) -> Guard {
        let alive = Arc::new(());
        self.state.lock().rules.push(Rule { matches, fault, once, guard: Arc::downgrade(&alive) });
        Guard { _alive: alive }
    }
}

impl State {
    pub fn fault_for(&mut self, request: &Request) -> Option<Fault> {
        self.rules.retain(|rule| rule.guard.strong_count() > 0);
        let index =
            self.rules.iter().position(|rule| rule.fault.can_strike(request) && (rule.matches)(request))?;
        Some(if self.rules[index].once {
            self.rules.remove(index).fault
        } else {
            self.rules[index].fault.clone()
        })
    }
}

/// The reply of [`Fault::Fields`]. An error, or a reply without a JSON body, stays as it is.
pub fn with_fields(reply: Reply, fields: &Value) -> Reply {
    let body = match serde_json::from_slice(&reply.body) {
        Ok(Value::Array(rows)) => rows.into_iter().map(|row| merged(row, fields.clone())).collect(),
        Ok(object) if reply.status < 300 => merged(object, fields.clone()),
        _ => return reply,
    };
    Reply { body: body.to_string().into(), ..reply }
}

/// One page of [`Fault::LongList`], put together as text: an unoptimised serialiser would set the pace.
pub fn long_page(call: &Call, operation: Operation, pages: u64, name_bytes: usize) -> Reply {
    let (page, name) = (call.number("page").unwrap_or(1), "n".repeat(name_bytes));
    let field = if operation == Operation::ListRunners { "description" } else { "name" };
    let row = |index| format!(r#"{{"id":{},"{field}":"{name}","expires_at":null}}"#, 1000 * page + index);
    let rows: Vec<String> = (0..100).map(row).collect();
    let next = if page < pages { (page + 1).to_string() } else { String::new() };
    Reply::typed(200, "application/json", format!("[{}]", rows.join(","))).with("x-next-page", next)
}
