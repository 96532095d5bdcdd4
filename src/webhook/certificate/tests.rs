use k8s_openapi::api::core::v1::Secret;

use super::*;

const HOST: &str = "regcred-webhook.regcred-system.svc";

fn start() -> DateTime<Utc> {
    "2030-01-01T00:00:00Z".parse().unwrap()
}

fn stored(data: BTreeMap<String, ByteString>) -> Certificates {
    Certificates::read(&Data::of_secret(&mut Secret { data: Some(data), ..Secret::default() }))
}

/// Follows the plan until `end`, and returns each keyring that it stored, with the time.
fn follow(
    mut keyring: Certificates,
    serving: Option<&ServingCertificate>,
    end: DateTime<Utc>,
) -> Vec<(DateTime<Utc>, Certificates)> {
    let (mut now, mut changed) = (start(), start());
    let mut history = Vec::new();
    while now < end {
        let trusted_for = (now - changed).to_std().ok();
        match keyring.plan(&RenewalContext { host: HOST, now, serving, trusted_for }).unwrap() {
            CertificatePlan::Store { keyring: next, .. } => {
                (keyring, changed) = (stored(next.data()), now);
                history.push((now, keyring.clone()));
                assert!(history.len() < 100, "it never settles");
            }
            // A sleeper may be late, and days of it keep the test short.
            CertificatePlan::Wait(LOOK_AGAIN) => now += TimeDelta::days(5),
            CertificatePlan::Wait(wait) => now += wait,
        }
        assert!(keyring.current.as_ref().unwrap().is_valid(HOST, now), "at {now}");
    }
    history
}

fn served(keyring: &Certificates) -> &str {
    &keyring.current.as_ref().unwrap().certificate
}

#[test]
fn years_of_renewals_leave_no_gap() {
    let history = follow(Certificates::default(), None, start() + TimeDelta::days(3 * 365));
    assert_eq!(history.len(), 1 + 4 * 3, "one certificate, and four renewals of three steps");
    for [(since, before), (at, after)] in history.array_windows() {
        assert!(before.bundle().contains(served(after)), "an API server that lags refuses the new one");
        assert!(after.bundle().contains(served(before)), "a replica that lags is refused");
        if served(before) != served(after) {
            assert!(*at >= *since + PROMOTE_AFTER);
        } else if before.previous.is_some() {
            assert!(*at >= *since + RETIRE_AFTER);
        }
    }
}

#[test]
fn a_deleted_secret_changes_the_key_without_a_gap() {
    let old = ServingCertificate::generate(HOST, start()).unwrap();
    let history = follow(Certificates::default(), Some(&old), start() + TimeDelta::days(1));
    assert_eq!(served(&history[0].1), old.certificate);
    let (at, last) = history.last().unwrap();
    assert!(!last.bundle().contains(&old.certificate));
    assert_eq!(*at, start() + PROMOTE_AFTER + RETIRE_AFTER);
}

#[test]
fn a_successor_is_not_served_before_it_is_registered() {
    let identity = || ServingCertificate::generate(HOST, start()).ok();
    let keyring = Certificates { current: identity(), next: identity(), previous: None };
    let plan = keyring.plan(&RenewalContext { host: HOST, now: start(), serving: None, trusted_for: None });
    assert!(matches!(plan, Ok(CertificatePlan::Wait(_))));
}

#[test]
fn a_useless_certificate_is_replaced_at_once() {
    let data = |host, made| {
        Certificates { current: ServingCertificate::generate(host, made).ok(), ..Certificates::default() }
            .data()
    };
    let with_key = |key| {
        let mut data = data(HOST, start());
        data.insert("tls.key".to_owned(), key);
        data
    };
    for (case, data) in [
        ("expired", data(HOST, start() - TimeDelta::days(366))),
        ("for another host", data("10.0.0.1", start())),
        ("with another's key", with_key(data(HOST, start())["tls.key"].clone())),
        ("corrupt", with_key(ByteString(vec![0xff]))),
    ] {
        let history = follow(stored(data), None, start() + TimeDelta::days(1));
        assert_eq!(history.iter().map(|(at, _)| *at).collect::<Vec<_>>(), [start()], "{case}");
    }
}
