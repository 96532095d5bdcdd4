use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use futures::future::join_all;

use super::{
    object::{FIRST_PAUSE, FIRST_RETRY},
    retention::{BUNDLE_MIB_PER_TENANT, LARGE_LOGINS_KEPT},
    *,
};
use crate::api::Reason;

/// A Secret whose reads are counted.
struct Fixture {
    object: ReferencedObject,
    answer: RefCell<Result<Option<Data>, ApiError>>,
    reads: Cell<u32>,
}

impl Fixture {
    fn new(keys: &[(&str, &str)]) -> Self {
        let (key, retention) = (ResourceKey::new("shop", "source"), Retention::new("system".into()));
        let object = ReferencedObject::new(Kind::Secret, key, retention.into());
        Self { object, answer: Ok(Some(data(keys))).into(), reads: Cell::new(0) }
    }

    fn reader(&self, key: &str) -> Arc<Reader> {
        let reader = Reader::new(|| ());
        self.object.add_reader(&Part::Token(key.to_owned()), &reader);
        reader
    }

    async fn token(&self, key: &str) -> Result<String, Reason> {
        let token = self.object.read(&Part::Token(key.to_owned()), Value::token).await;
        token.map(|token| token.expose().to_owned()).map_err(|failure| failure.reason)
    }

    fn change(&self, answer: Result<Option<Data>, ApiError>) {
        *self.answer.borrow_mut() = answer;
        self.object.changed();
    }

    async fn during(&self, test: impl Future<Output = ()>) {
        let fetch = || async {
            self.reads.set(self.reads.get() + 1);
            tokio::task::yield_now().await;
            self.answer.borrow().clone()
        };
        tokio::select! {
            () = self.object.refresh(fetch) => panic!("the refresher ended"),
            () = test => {}
        }
    }
}

fn data(keys: &[(&str, &str)]) -> Data {
    keys.iter().map(|(key, value)| (*key, value.as_bytes())).collect()
}

fn revision(reader: &Reader) -> u64 {
    reader.revision.load(Ordering::Acquire)
}

fn outage() -> Result<Option<Data>, ApiError> {
    Err(ApiError::unanswered("it is away"))
}

#[tokio::test]
async fn many_readers_cost_one_read_and_hear_only_of_their_own_key() {
    let secret = Fixture::new(&[("a", "one"), ("b", "two")]);
    let keys = ["a", "b"].repeat(50);
    let readers: Vec<_> = keys.iter().map(|key| secret.reader(key)).collect();
    let test = async {
        let tokens = join_all(keys.iter().map(|key| secret.token(key))).await;
        assert_eq!(tokens.into_iter().flatten().collect::<Vec<_>>(), ["one", "two"].repeat(50));
        assert_eq!(secret.reads.get(), 1);

        secret.change(Ok(Some(data(&[("a", "one"), ("b", "new")]))));
        assert_eq!(secret.token("b").await.unwrap(), "new");
        assert_eq!(readers.iter().map(|reader| revision(reader)).collect::<Vec<_>>(), [0, 1].repeat(50));
        assert_eq!(secret.reads.get(), 2);
    };
    secret.during(test).await;
}

#[tokio::test]
async fn failed_reads_have_one_timer_however_often_they_are_asked_for() {
    let secret = Fixture::new(&[]);
    let (reader, began) = (secret.reader("a"), Instant::now());
    let test = async {
        while secret.reads.get() < 3 {
            secret.change(outage());
            assert_eq!(secret.token("a").await, Err(Reason::Unreachable));
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        assert!(began.elapsed() >= FIRST_RETRY * (1 + 2), "the third read came after {:?}", began.elapsed());

        // The retry alone brings the recovery, and tells the reader.
        *secret.answer.borrow_mut() = Ok(Some(data(&[("a", "one")])));
        while revision(&reader) == 0 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        assert_eq!(secret.token("a").await.unwrap(), "one");
    };
    secret.during(test).await;
}

#[tokio::test]
async fn an_outage_keeps_the_last_value_and_a_deletion_does_not() {
    let secret = Fixture::new(&[("a", "one")]);
    let reader = secret.reader("a");
    let test = async {
        secret.token("a").await.unwrap();
        secret.change(outage());
        assert_eq!((secret.token("a").await.unwrap(), revision(&reader)), ("one".to_owned(), 0));
        secret.change(Ok(None));
        while revision(&reader) == 0 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        assert_eq!(secret.token("a").await, Err(Reason::SecretNotFound));
    };
    secret.during(test).await;
}

#[tokio::test]
async fn changes_without_pause_are_read_ever_more_rarely() {
    let secret = Fixture::new(&[("a", "one")]);
    let (_reader, began) = (secret.reader("a"), Instant::now());
    let test = async {
        while secret.reads.get() < 5 {
            secret.object.changed();
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        assert!(began.elapsed() >= FIRST_PAUSE * (1 + 2 + 4 + 8));
    };
    secret.during(test).await;
}

#[test]
fn only_the_latest_of_the_large_logins_stay_in_memory() {
    let retention = Retention::new("system".into());
    let retained = |length| {
        let source = data(&[("username", "u"), ("password", &"p".repeat(length))]);
        retention.logins(parse::stored_logins(&ResourceKey::new("shop", "source"), &source).unwrap(), 0)
    };
    let (small, large) = ([100; 10].map(retained), [100_000; 10].map(retained));
    let at_hand = |all: [retention::RetainedLogins; 10]| all.iter().filter_map(|logins| logins.get()).count();
    assert_eq!([at_hand(small), at_hand(large)], [10, LARGE_LOGINS_KEPT]);
}

#[test]
fn a_tenants_different_bundles_are_limited_and_equal_ones_count_once() {
    let retention = Retention::new("system".into());
    let admit = |namespace: &str, content: usize| {
        retention.ca_bundle(&namespace.into(), CaBundle::new("ConfigMap a/b", &vec![content as u8; 1 << 20]))
    };
    let fill = |namespace| (0..=BUNDLE_MIB_PER_TENANT).flat_map(|n| admit(namespace, n)).collect::<Vec<_>>();
    let (mut tenant, operator) = (fill("shop"), fill("system"));
    assert_eq!([tenant.len(), operator.len()], [BUNDLE_MIB_PER_TENANT, BUNDLE_MIB_PER_TENANT + 1]);
    assert_eq!(admit("shop", 99).err().map(|failure| failure.reason), Some(Reason::LimitExceeded));
    assert!(admit("shop", 0).is_ok() && admit("other", 99).is_ok());
    tenant.pop();
    assert!(admit("shop", 99).is_ok());
}
