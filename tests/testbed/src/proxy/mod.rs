//! Stands between an operator and the API server, to record its requests and to spoil some.

mod relay;
mod request;

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use chrono::{DateTime, Utc};
pub use request::Request;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::Site;
use crate::wait::{PATIENCE, secs};

/// The operator gives up a request within this time.
const GIVEN_UP: Duration = secs(30);
/// And reopens a silent watch within this one.
const SILENCE_NOTICED: Duration = secs(65);

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Answers with this status; the API server sees nothing.
    Refuse(u16),
    /// The API server carries the request out, but the answer is this status.
    CommitThen(u16),
    /// Answers 429, with a `Retry-After` of this time.
    Throttle(Duration),
    /// Answers 200 with nothing, as a watch that ends at once.
    EndAtOnce,
    Delay(Duration),
    /// Neither passes the request on nor answers it, ever.
    Hang,
}

/// A time for which a fault may have held the operator up.
#[derive(Clone)]
pub(crate) struct Upset {
    /// That of the request which was struck. Empty if it had none, or if watches were.
    pub namespace: String,
    pub span: Range<DateTime<Utc>>,
}

#[derive(Clone)]
enum Effect {
    Fault(Fault),
    Hold(watch::Sender<Held>),
    DelayEvents(Duration),
}

#[derive(Clone, Copy, PartialEq)]
enum Held {
    NotYet,
    Arrived,
    Released,
}

struct Rule {
    id: u64,
    matches: Box<dyn Fn(&Request) -> bool + Send>,
    effect: Effect,
    once: bool,
}

/// How often each thing was done to whatever was open at the time.
#[derive(Clone, Copy, Default)]
struct Blows {
    cuts: u64,
    stalls: u64,
    expiries: u64,
}

struct Shared {
    upstream: String,
    http: reqwest::Client,
    requests: Mutex<Vec<Request>>,
    upsets: Mutex<Vec<Upset>>,
    rules: Mutex<Vec<Rule>>,
    blows: watch::Sender<Blows>,
}

pub struct ApiProxy {
    url: String,
    shared: Arc<Shared>,
    server: JoinHandle<()>,
}

/// Ends a fault when dropped.
#[must_use = "the fault ends when its guard is dropped"]
pub struct Guard {
    id: u64,
    shared: Arc<Shared>,
}

/// Keeps one request from the API server until it is released or dropped.
#[must_use]
pub struct Hold {
    state: watch::Sender<Held>,
    _guard: Guard,
}

impl ApiProxy {
    pub fn start(site: &Site, upstream: String) -> Result<Self> {
        let listener = tokio::net::TcpListener::from_std(site.listener()?)?;
        let shared = Arc::new(Shared {
            upstream,
            http: site.tls().client()?,
            requests: Mutex::default(),
            upsets: Mutex::default(),
            rules: Mutex::default(),
            blows: watch::Sender::default(),
        });
        let url = format!("http://{}", listener.local_addr()?);
        Ok(Self { url, server: tokio::spawn(relay::serve(listener, shared.clone())), shared })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Every request so far, in order of arrival.
    pub fn requests(&self) -> Vec<Request> {
        self.shared.requests.lock().unwrap().clone()
    }

    pub(crate) fn upsets(&self) -> Vec<Upset> {
        self.shared.upsets.lock().unwrap().clone()
    }

    pub fn count(&self, matches: impl Fn(&Request) -> bool) -> usize {
        self.shared.requests.lock().unwrap().iter().filter(|request| matches(request)).count()
    }

    pub fn inject(&self, matches: impl Fn(&Request) -> bool + Send + 'static, fault: Fault) -> Guard {
        self.add(matches, Effect::Fault(fault), false)
    }

    /// Spoils only the first request that matches.
    pub fn inject_once(&self, matches: impl Fn(&Request) -> bool + Send + 'static, fault: Fault) -> Guard {
        self.add(matches, Effect::Fault(fault), true)
    }

    /// Holds the first request that matches, so that another writer can get in before it.
    pub fn hold(&self, matches: impl Fn(&Request) -> bool + Send + 'static) -> Hold {
        let state = watch::Sender::new(Held::NotYet);
        Hold { _guard: self.add(matches, Effect::Hold(state.clone()), true), state }
    }

    /// Every watch event arrives this much later.
    pub fn delay_watches(&self, delay: Duration) -> Guard {
        self.add(|_| true, Effect::DelayEvents(delay), false)
    }

    /// The watches that are open now stay open, and say nothing more.
    pub fn stall_watches(&self) {
        self.shared.upset("", SILENCE_NOTICED);
        self.shared.blows.send_modify(|blows| blows.stalls += 1);
    }

    /// The watches that are open now, stalled or not, end with 410 Gone.
    pub fn expire_watches(&self) {
        self.shared.upset("", Duration::ZERO);
        self.shared.blows.send_modify(|blows| blows.expiries += 1);
    }

    /// Closes every connection.
    pub fn cut(&self) {
        self.shared.upset("", Duration::ZERO);
        self.shared.blows.send_modify(|blows| blows.cuts += 1);
    }

    fn add(&self, matches: impl Fn(&Request) -> bool + Send + 'static, effect: Effect, once: bool) -> Guard {
        let id = fastrand::u64(..);
        self.shared.rules.lock().unwrap().push(Rule { id, matches: Box::new(matches), effect, once });
        Guard { id, shared: self.shared.clone() }
    }
}

impl Drop for ApiProxy {
    fn drop(&mut self) {
        self.server.abort();
        self.cut();
    }
}

impl Shared {
    fn effect_on(&self, request: &Request) -> Option<Effect> {
        let mut rules = self.rules.lock().unwrap();
        let applies = |rule: &Rule| !matches!(rule.effect, Effect::DelayEvents(_)) && (rule.matches)(request);
        let index = rules.iter().position(applies)?;
        let lasts = match rules[index].effect {
            Effect::Fault(Fault::Refuse(_) | Fault::CommitThen(_)) => Duration::ZERO,
            Effect::Fault(Fault::Delay(delay) | Fault::Throttle(delay)) => delay,
            _ => GIVEN_UP,
        };
        self.upset(&request.namespace, lasts);
        Some(if rules[index].once { rules.remove(index).effect } else { rules[index].effect.clone() })
    }

    fn event_delay(&self) -> Duration {
        let delay =
            |rule: &Rule| if let Effect::DelayEvents(delay) = rule.effect { delay } else { Duration::ZERO };
        let delay: Duration = self.rules.lock().unwrap().iter().map(delay).sum();
        if !delay.is_zero() {
            self.upset("", delay);
        }
        delay
    }

    fn upset(&self, namespace: &str, lasts: Duration) {
        let now = Utc::now();
        self.upsets.lock().unwrap().push(Upset { namespace: namespace.into(), span: now..now + lasts });
    }
}

impl Guard {
    /// Whether the one request that [`ApiProxy::inject_once`] waits for has come.
    pub fn has_struck(&self) -> bool {
        !self.shared.rules.lock().unwrap().iter().any(|rule| rule.id == self.id)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.shared.rules.lock().unwrap().retain(|rule| rule.id != self.id);
    }
}

impl Hold {
    pub async fn arrived(&self) -> Result<()> {
        let mut state = self.state.subscribe();
        let arrival = tokio::time::timeout(PATIENCE, state.wait_for(|state| *state != Held::NotYet));
        arrival.await.context("the request to hold never came")??;
        Ok(())
    }

    pub fn release(self) {}
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.state.send_replace(Held::Released);
    }
}
