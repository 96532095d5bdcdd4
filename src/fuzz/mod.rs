//! What must hold of our parsers for any bytes at all, with one function for each fuzz target.
//!
//! `fuzz/` runs these under libFuzzer, and the unit tests run them on damaged copies of `fuzz/seeds`.

mod cloud;
#[cfg(test)]
mod tests;
mod vendor;

use std::{collections::BTreeMap, time::Duration};

use chrono::{DateTime, Datelike, TimeDelta, Utc};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use k8s_openapi::{ByteString, api::core::v1::Secret};

pub use self::{cloud::cloud_reply, vendor::vendor_reply};
use crate::{
    api::{
        GoDuration, ResourceKey,
        names::{PULL_SECRET_KEY, PULL_SECRET_TYPE},
    },
    diagnosis::{ObservedSecret, Symptom, without_password},
    gitlab::{BaseUrl, OwnerKind, OwnerRef, refusal, replies},
    net::{ClockOffset, Reply, json},
    registry::{
        Image, ProbeTarget, RegistryKey, Verdict,
        docker_config::{self, RawConfig, StoredLogins},
        keyring,
        probe::{challenge, verdict},
    },
    rotation::state::RotationState,
    source::ServiceUrl,
    util::{text, token::Token},
};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// The input is a status, header lines, an empty line and a body.
fn reply(input: &[u8]) -> Option<Reply> {
    let end = input.windows(2).position(|pair| pair == b"\n\n")?;
    let mut lines = input[..end].split(|byte| *byte == b'\n');
    let status = StatusCode::from_bytes(lines.next()?).ok()?;
    let header = |line: &[u8]| {
        let (name, value) = line.split_at(line.iter().position(|byte| *byte == b':')?);
        Some((HeaderName::from_bytes(name).ok()?, HeaderValue::from_bytes(&value[1..]).ok()?))
    };
    let reply =
        Reply::new(status, lines.filter_map(header).collect::<HeaderMap>(), input[end + 2..].to_vec());
    assert!(reply.retry_after().is_none_or(|wait| wait <= DAY));
    Some(reply)
}

fn assert_fit_to_show(message: &str) {
    assert!(message.chars().count() < 1200 && !message.contains(char::is_control), "{message:?}");
}

pub fn gitlab_reply(input: &[u8]) {
    let (Some(reply), Ok(base)) = (reply(input), BaseUrl::parse("gitlab.test")) else { return };
    let purpose = refusal::CallPurpose::new("act", "a role", "api");
    assert_fit_to_show(&refusal::ErrorReply::of(&reply).explain(&base, &purpose).message);

    let now = DateTime::UNIX_EPOCH + TimeDelta::days(20_000);
    let offset = reply.header("date").and_then(|date| ClockOffset::measure(date, now, now).ok()?);
    let offset = offset.map(TimeDelta::from).unwrap_or_default();
    let check_expiry = |expiry: Option<DateTime<Utc>>| {
        assert!((1959..=10_010).contains(&(expiry.unwrap_or(now) - offset).year()));
    };
    let check_word =
        |word: &str| assert!(word.len() <= 1024 && Token::parse(format!("a{word}").as_bytes()).is_ok());
    let rows = json::rows(&reply.body).unwrap_or_default();
    replies::registry_host(&reply.body).iter().flatten().for_each(|host| assert_fit_to_show(host));
    for object in rows.into_iter().chain([&reply.body[..]]) {
        let marked = replies::listed_runner(object, "regcred").ok().flatten();
        assert!(replies::id(object).into_iter().chain(marked).all(|id| i64::try_from(id).is_ok()));
        if let Ok(token) = replies::api_token(object) {
            check_expiry(token.expires_at);
            token.scopes.iter().for_each(|scope| assert_fit_to_show(scope));
        }
        if let Ok(owner) = replies::owner(object, OwnerKind::Project) {
            owner.path.iter().chain(&owner.image_prefix).for_each(|text| assert_fit_to_show(text));
        }
        if let Ok(minted) = replies::new_deploy_token(object) {
            check_expiry(minted.expires_at);
            [&minted.username, minted.token.expose()].into_iter().for_each(check_word);
        }
        if let Ok(Some((_, listed))) = replies::listed_deploy_token(object, |_| true) {
            check_expiry(listed.expires_at);
        }
        if let Ok(runner) = replies::runner_token(object) {
            check_expiry(runner.expires_at);
            check_word(runner.token.expose());
        }
        if let Ok(Some(short_sha)) = replies::runner_short_sha(object) {
            assert!((1..256).contains(&short_sha.len()));
        }
        if let Ok(settings) = replies::runner(object).map(|runner| runner.settings) {
            let written = serde_json::to_vec(&settings).unwrap_or_default();
            assert_eq!(replies::runner_settings(&written), Ok(settings));
        }
    }
}

pub fn registry_reply(input: &[u8]) {
    let (Some(reply), Ok(image)) = (reply(input), Image::parse("registry.test/team/app")) else { return };
    if let Ok(challenge::Challenge::Bearer { realm, .. }) = challenge::Challenge::of(&reply) {
        assert_fit_to_show(&crate::net::authority(&realm));
    }
    if let Ok(token) = challenge::bearer_token(&reply.body) {
        assert!(HeaderValue::from_str(&format!("Bearer {}", token.expose())).is_ok());
    }
    let target = ProbeTarget::Image(image);
    for verdict in [
        verdict::of_answer(&target, None, &reply),
        verdict::of_anonymous(&target, "a.test", &reply),
        verdict::of_no_token(&target, None, "a.test", &reply),
    ] {
        match verdict {
            Verdict::Accepted => assert!(reply.status.is_success()),
            Verdict::Rejected(failure) => {
                assert!(reply.status.is_client_error());
                assert_fit_to_show(&failure.message);
            }
            Verdict::Unknown(failure) | Verdict::Deferred(failure) => assert_fit_to_show(&failure.message),
        }
    }
}

pub fn docker_config(input: &[u8]) {
    let read =
        |bytes: &[u8]| docker_config::read(&BTreeMap::from([(PULL_SECRET_KEY.to_owned(), bytes.to_vec())]));
    let as_the_kubelet = |bytes: &[u8]| {
        let data = Some([(PULL_SECRET_KEY.to_owned(), ByteString(bytes.to_vec()))].into());
        ObservedSecret::new(&Secret { type_: Some(PULL_SECRET_TYPE.into()), data, ..Secret::default() }, None)
    };
    as_the_kubelet(input);
    match read(input) {
        Ok(StoredLogins::Config(logins)) => {
            let written = docker_config::render(&logins);
            let seen = as_the_kubelet(written.expose().as_bytes());
            for (key, login) in &logins {
                let entry = seen.usable_entries().iter().find(|entry| entry.key == key.as_str());
                assert_eq!(entry.and_then(|entry| entry.login.as_ref()), Some(login));
            }
            assert_eq!(read(written.expose().as_bytes()), Ok(StoredLogins::Config(logins)));
        }
        Ok(StoredLogins::Bare(_)) => unreachable!("the Secret has no user name"),
        Err(fault) => assert_fit_to_show(&fault.to_string()),
    }
    if let Ok(config) = RawConfig::parse(input) {
        let again = RawConfig::parse(&config.to_bytes());
        assert!(
            again.is_ok_and(|again| again
                .entries()
                .map(|(key, _)| key)
                .eq(config.entries().map(|(key, _)| key)))
        );
    }
}

/// Names, addresses, tokens and durations, as people type them.
pub fn typed_text(input: &[u8]) {
    if let Ok(token) = Token::parse(input) {
        assert!(HeaderValue::from_str(token.expose()).is_ok());
    }
    let Some(typed) = &text::decode(input) else { return };
    assert_fit_to_show(&text::clean(typed, 100));
    assert!(GoDuration(typed.clone()).parse().is_none_or(|duration| duration >= TimeDelta::zero()));
    assert!(ResourceKey::parse(typed).is_none_or(|key| key.to_string() == *typed));
    assert!(typed.ends_with(without_password(typed)));
    Symptom::of("ErrImagePull", typed);
    if let Ok(image) = Image::parse(typed) {
        assert_eq!(keyring::lookup([(image.name(), ())], &image).len(), 1, "{image}");
        assert_eq!(Image::parse(&image.to_string()), Ok(image));
    }
    // Keys and addresses are stored in their normal form, and parsed again when the state is read.
    if let Ok(key) = RegistryKey::as_typed(typed) {
        assert_eq!(RegistryKey::as_typed(key.as_str()), Ok(key));
    }
    if let Ok(base) = BaseUrl::parse(typed) {
        assert_eq!(BaseUrl::parse(&base.to_string()), Ok(base));
    }
    if let Ok(url) = ServiceUrl::parse(typed) {
        assert_eq!(url.route(&["api"]).origin(), url.as_url().origin());
        assert_eq!(ServiceUrl::parse(&url.to_string()), Ok(url));
    }
    let Ok(base) = BaseUrl::parse("gitlab.test/root") else { return };
    for owner in
        [OwnerKind::Project, OwnerKind::Group].iter().flat_map(|kind| OwnerRef::parse(*kind, typed, &base))
    {
        assert!(owner.to_string().split('/').all(|segment| !matches!(segment, "" | "." | "..")));
    }
}

pub fn state(input: &[u8]) {
    RotationState::clusters_in(input);
    if let Ok(state) = RotationState::parse(input, "here") {
        assert_eq!(RotationState::parse(&state.to_bytes(), "here"), Ok(state));
    }
}
