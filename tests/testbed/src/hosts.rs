//! What the servers of one site know about secrets: which they gave out, and which they were shown.

use std::sync::{Arc, Mutex, MutexGuard};

use chrono::{DateTime, Utc};

use crate::Login;
use crate::gitlab::Records;

#[derive(Clone, Default)]
pub(crate) struct Hosts(Arc<Mutex<Directory>>);

#[derive(Default)]
struct Directory {
    gitlabs: Vec<Records>,
    /// The log-ins of the registries that have no GitLab.
    accounts: Vec<Account>,
    receipts: Vec<Receipt>,
    /// A registry's host, and that of the log-in service which it names.
    realms: Vec<(String, String)>,
}

struct Account {
    host: String,
    login: Login,
    until: DateTime<Utc>,
}

/// A server was shown a secret.
#[derive(Clone)]
pub(crate) struct Receipt {
    pub at: DateTime<Utc>,
    /// The server's own `host:port`, and those of the registries that send their clients to it.
    pub hosts: Vec<String>,
    pub secret: String,
}

/// What a log-in is tried on.
#[derive(Clone, Copy)]
pub(crate) struct Attempt<'a> {
    /// Empty if the Secret does not say which host it is for.
    pub host: &'a str,
    pub login: &'a Login,
    /// Without one, only the log-in is tried.
    pub repository: Option<&'a str>,
    pub at: DateTime<Utc>,
}

impl Hosts {
    fn lock(&self) -> MutexGuard<'_, Directory> {
        self.0.lock().unwrap()
    }

    pub fn add_gitlab(&self, records: Records) {
        self.lock().gitlabs.push(records);
    }

    /// The registry at `host` takes `login` until then, whatever was said of it before.
    pub fn admit(&self, host: &str, login: &Login, until: DateTime<Utc>) {
        self.lock().accounts.push(Account { host: host.into(), login: login.clone(), until });
    }

    pub fn received(&self, host: &str, secret: &str) {
        self.lock().receipts.push(Receipt {
            at: Utc::now(),
            hosts: vec![host.into()],
            secret: secret.into(),
        });
    }

    pub fn named_realm(&self, registry: &str, realm: &str) {
        let (pair, realms) = ((registry.into(), realm.into()), &mut self.lock().realms);
        if !realms.contains(&pair) {
            realms.push(pair);
        }
    }

    /// Whether the attempt would have worked, if any server here can tell.
    pub fn works(&self, attempt: Attempt) -> Option<bool> {
        let directory = self.lock();
        let is_meant = |host: &String| attempt.host.is_empty() || host == attempt.host;
        let gitlabs = directory.gitlabs.iter().filter(|gitlab| gitlab.registry().iter().any(is_meant));
        let mut verdicts: Vec<_> = gitlabs.map(|gitlab| gitlab.works(attempt)).collect();
        let accounts = || directory.accounts.iter().filter(|account| is_meant(&account.host));
        if accounts().next().is_some() {
            let account = accounts().rfind(|account| account.login == *attempt.login);
            verdicts.push(Some(account.is_some_and(|account| account.until > attempt.at)));
        }
        // One server that takes it settles the matter, and one that cannot tell leaves it open.
        [Some(true), None, Some(false)].into_iter().find(|verdict| verdicts.contains(verdict)).flatten()
    }

    /// Each time that a server was shown what only another one had given out.
    pub fn crossed_receipts(&self) -> Vec<Receipt> {
        let directory = self.lock();
        let mut receipts = directory.receipts.clone();
        receipts.extend(directory.gitlabs.iter().flat_map(Records::unknown_secrets));
        receipts.retain(|Receipt { hosts, secret, .. }| {
            let mut accounts = directory.accounts.iter().filter(|it| it.login.password == *secret).peekable();
            let is_real =
                accounts.peek().is_some() || directory.gitlabs.iter().any(|it| it.has_issued(secret));
            is_real && !accounts.any(|account| hosts.contains(&account.host))
        });
        for receipt in &mut receipts {
            let senders = directory.realms.iter().filter(|(_, realm)| receipt.hosts.contains(realm));
            let senders: Vec<_> = senders.map(|(registry, _)| registry.clone()).collect();
            receipt.hosts.extend(senders);
        }
        receipts
    }
}
