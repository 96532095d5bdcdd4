use std::cell::{Cell, RefCell};

use futures::future::join_all;
use tokio::time::{Instant, sleep};

use super::{
    value::{AFTER_A_FAILURE, AFTER_A_READ},
    *,
};

type Answer = Result<Result<Token, Failure>, Failure>;

/// A Secret whose reads are counted, and a resource that follows it.
struct Fixture {
    watch: Arc<MetadataWatch>,
    value: Arc<CachedValue<Token>>,
    resource: FollowedValues,
    answer: RefCell<Answer>,
    reads: Cell<u32>,
}

fn object(name: &str) -> ResourceKey {
    ResourceKey::new("shop", name)
}

fn holding(token: &str) -> Answer {
    Ok(Ok(Token::new(token)))
}

fn outage() -> Answer {
    Err(Failure::new(Reason::Unreachable, "it is away"))
}

impl Fixture {
    fn new() -> Self {
        let (watch, mut resource) = (Arc::<MetadataWatch>::default(), FollowedValues::new(|| ()));
        let value = Arc::new(CachedValue::new(&watch, object("source"), Semaphore::new(0).into()));
        resource.follow(value.clone(), &watch, &object("source"));
        Self { watch, value, resource, answer: holding("one").into(), reads: Cell::new(0) }
    }

    async fn token(&self) -> Result<String, Reason> {
        let read = async {
            self.reads.set(self.reads.get() + 1);
            let answer = self.answer.borrow().clone();
            sleep(Duration::from_millis(1)).await;
            answer
        };
        self.value.get(read).await.map(|token| token.expose().to_owned()).map_err(|failure| failure.reason)
    }

    fn change(&self, answer: Answer) {
        *self.answer.borrow_mut() = answer;
        self.watch.changed(&object("source"));
    }

    fn revision(&self) -> u64 {
        self.resource.revision.load(Ordering::Acquire)
    }
}

#[tokio::test(start_paused = true)]
async fn many_readers_cost_one_read_for_each_change() {
    let secret = Fixture::new();
    for (reads, token) in [(1, "one"), (2, "two")] {
        secret.change(holding(token));
        assert_eq!(join_all((0..100).map(|_| secret.token())).await, vec![Ok(token.to_owned()); 100]);
        assert_eq!((secret.reads.get(), secret.revision()), (reads, reads.into()));
    }
}

#[tokio::test(start_paused = true)]
async fn failed_reads_back_off_however_often_they_are_asked_for_and_the_retry_is_announced() {
    let (secret, began) = (Fixture::new(), Instant::now());
    while secret.reads.get() < 3 {
        secret.change(outage());
        assert_eq!(secret.token().await, Err(Reason::Unreachable));
        sleep(Duration::from_millis(5)).await;
    }
    assert!(
        began.elapsed() >= AFTER_A_FAILURE.0 * (1 + 2),
        "the third read came after {:?}",
        began.elapsed()
    );

    *secret.answer.borrow_mut() = holding("one");
    let revision = secret.revision();
    sleep(AFTER_A_FAILURE.1).await;
    assert_eq!((secret.revision(), secret.token().await), (revision + 1, Ok("one".to_owned())));
}

#[tokio::test(start_paused = true)]
async fn an_outage_keeps_the_last_value_and_a_deletion_does_not() {
    let secret = Fixture::new();
    secret.token().await.unwrap();
    secret.change(outage());
    assert_eq!(secret.token().await.unwrap(), "one");
    secret.change(Ok(Err(Failure::new(Reason::SecretNotFound, ""))));
    sleep(AFTER_A_FAILURE.1).await;
    assert_eq!(secret.token().await, Err(Reason::SecretNotFound));
}

#[tokio::test(start_paused = true)]
async fn changes_without_pause_are_read_ever_more_rarely_and_all_readers_share_each_read() {
    let (secret, began) = (Fixture::new(), Instant::now());
    let change = async {
        loop {
            secret.change(holding("one"));
            sleep(Duration::from_millis(1)).await;
        }
    };
    let read = async {
        for _ in 0..10 {
            join_all((0..50).map(|_| secret.token())).await;
            sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::select! {
        () = change => {}
        () = read => {}
    }
    assert!((10..=11).contains(&secret.reads.get()), "{} reads", secret.reads.get());
    assert!(began.elapsed() >= 2 * AFTER_A_READ.1, "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_change_is_not_lost_with_a_reader_that_gives_up() {
    let secret = Fixture::new();
    secret.token().await.unwrap();
    sleep(AFTER_A_READ.1).await;
    secret.change(holding("two"));
    assert!(futures::poll!(Box::pin(secret.token())).is_pending());
    assert_eq!(secret.token().await.unwrap(), "two");
}

/// A source reads its spec's references only when the revision changes, and its revokers read through it too.
#[test]
fn a_resource_hears_of_its_own_secret_however_many_others_it_has_read_since() {
    let mut secret = Fixture::new();
    for number in 0..2 * FOLLOWED {
        let revision = secret.revision();
        secret.resource.follow(Arc::new(number), &secret.watch, &object(&number.to_string()));
        if secret.revision() != revision {
            secret.resource.follow(secret.value.clone(), &secret.watch, &object("source"));
        }
        let revision = secret.revision();
        secret.change(holding("new"));
        assert_ne!(secret.revision(), revision, "after {number} others");
        assert!(secret.resource.values.len() <= FOLLOWED);
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenants_bundles_are_limited_and_a_refused_one_gets_the_room_that_another_leaves() {
    let (watch, quota) = (Arc::<MetadataWatch>::default(), Arc::new(Semaphore::new(MIB_PER_TENANT << 20)));
    let new = |number: usize| CachedValue::new(&watch, object(&number.to_string()), quota.clone());
    let mut bundles: Vec<CachedValue<CaBundle>> = (0..=MIB_PER_TENANT).map(new).collect();
    let refusal = async |bundle: &CachedValue<CaBundle>, content: u8| {
        let read = async { Ok(Ok(CaBundle::new("ConfigMap a/b", &vec![content; 1 << 20]))) };
        bundle.get(read).await.err().map(|failure| failure.reason)
    };
    let last = bundles.pop().unwrap();
    for bundle in &bundles {
        assert_eq!(refusal(bundle, 0).await, None);
    }
    assert_eq!(refusal(&last, 0).await, Some(Reason::LimitExceeded));
    watch.changed(&object("0"));
    assert_eq!(refusal(&bundles[0], 1).await, None, "a new content takes the place of the old");

    bundles.pop();
    sleep(Duration::from_secs(61)).await;
    assert_eq!(refusal(&last, 0).await, None);
}
