//! The replies of Harbor, Quay and JFrog, whose address a tenant chooses.

use chrono::{DateTime, Datelike, Utc};
use http::HeaderValue;

use super::{assert_fit_to_show, reply};
use crate::{
    registry::Login,
    source::{harbor, identity::Assertion, jfrog, quay},
    util::token::Token,
};

pub fn vendor_reply(input: &[u8]) {
    let Some(reply) = reply(input) else { return };
    let [issuer, subject, audience] = Default::default();
    let assertion = Assertion { token: Token::new("assertion"), issuer, subject, audience };
    for failure in [
        harbor::refusal::explain("a.test", harbor::refusal::HarborCall::CreateRobot, "shop", &reply),
        quay::explain("a.test", &assertion, &reply),
        jfrog::explain("a.test", &assertion, &reply),
    ] {
        assert_fit_to_show(&failure.message);
    }

    assert!(harbor::replies::project_id(&reply).into_iter().all(|id| i64::try_from(id).is_ok()));
    for robot in harbor::replies::robots(&reply).into_iter().flatten() {
        assert!(i64::try_from(robot.id).is_ok());
        assert_fit_to_show(&robot.name);
        assert_plausible(robot.expires_at);
    }
    let robot = harbor::replies::new_robot(&reply).ok();
    let robot = robot.map(|(robot, password)| (Login { username: robot.name, password }, robot.expires_at));
    let of_jfrog = jfrog::read(&reply, DateTime::UNIX_EPOCH).ok().and_then(|it| jfrog::usable("", it).ok());
    let exchanged = quay::read("org+robot", &reply).into_iter().chain(of_jfrog);
    for (Login { username, password }, expiry) in exchanged.map(|it| (it.login, it.expires_at)).chain(robot) {
        assert_fit_to_show(&username);
        assert!(!username.is_empty() && !username.contains(':'), "{username:?}");
        assert!(!password.expose().is_empty() && HeaderValue::from_str(password.expose()).is_ok());
        assert_plausible(expiry);
    }
}

fn assert_plausible(expiry: Option<DateTime<Utc>>) {
    assert!(expiry.is_none_or(|expiry| (1970..=9999).contains(&expiry.year())));
}
