use super::*;
use crate::{
    registry::{Image, Login},
    rotation::{CheckResults, state::RotationState},
    util::token::Token,
};

const NOW: Time = Time::UNIX_EPOCH;

fn key(text: &str) -> RegistryKey {
    RegistryKey::parse(text).unwrap()
}

/// A copied credential with a password for `a.test` and one for `b.test`.
fn copied(passwords: [&str; 2]) -> Credential {
    let state = RotationState::parse(include_bytes!("../state/format-2.json"), "here").unwrap();
    let login = |password| Login { username: "u".into(), password: Token::new(password) };
    let logins = [key("a.test"), key("b.test")].into_iter().zip(passwords.map(login)).collect();
    Credential { logins: std::sync::Arc::new(logins), minted_by: None, ..state.current.unwrap() }
}

/// Checked twice. The letters are the answers for `a.test`, `b.test` and an image: accepted, refused, denied,
/// not found, or unreachable.
fn checked(answers: &str) -> Verification {
    let mut verification = Verification::new(NOW, false);
    verification.take(findings(answers), NOW, 0.0);
    verification.take(findings(answers), NOW, 0.0);
    verification
}

fn findings(answers: &str) -> CheckResults {
    let verdict = |answer| match answer {
        'a' => Verdict::Accepted,
        'r' => Verdict::Rejected(Failure::new(Reason::LoginRefused, "")),
        'd' => Verdict::Rejected(Failure::new(Reason::PullDenied, "")),
        'n' => Verdict::Rejected(Failure::new(Reason::ImageNotFound, "")),
        _ => Verdict::Unknown(Failure::new(Reason::Unreachable, "")),
    };
    let targets = [
        ProbeTarget::Registry(key("a.test")),
        ProbeTarget::Registry(key("b.test")),
        ProbeTarget::Image(Image::parse("a.test/app:1").unwrap()),
    ];
    let verdicts: Vec<Verdict> = answers.chars().map(verdict).collect();
    CheckResults {
        login: Verdict::worst(verdicts[..2].iter().cloned()).unwrap(),
        images: verdicts.get(2).cloned(),
        targets: targets.into_iter().zip(verdicts).collect(),
    }
}

fn is_held(old: &str, new: &str, new_passwords: [&str; 2]) -> bool {
    let (credential, verification) = (&copied(["1", "2"]), &checked(old));
    let incumbent = Incumbent { credential: Some(credential), verification, expires_at: None };
    let (credential, verification) = (&copied(new_passwords), &checked(new));
    objection(Successor { credential, verification, follows_a_refusal: false }, Some(incumbent)).is_some()
}

#[test]
fn a_password_is_held_back_only_if_it_may_open_less_than_the_one_in_use() {
    for (old, new, expected) in [
        ("aaa", "aaa", false),
        ("aaa", "ar", true),
        ("aaa", "aad", true),
        ("aaa", "aan", true),
        ("aa", "aad", true),
        ("aan", "aan", false),
        ("aad", "aad", false),
        ("aaa", "uu", true),
        ("aaa", "aau", true),
        ("uu", "uu", false),
        ("rr", "rr", false),
        ("ra", "ra", false),
        ("ra", "ar", true),
        ("ra", "ru", true),
        ("raa", "rad", true),
    ] {
        assert_eq!(is_held(old, new, ["3", "4"]), expected, "{old} then {new}");
    }
    assert!(!is_held("aa", "uu", ["1", "2"]), "no log-in changes, so none can be lost");
}

#[test]
fn a_token_needs_no_verdict_unless_one_was_denied_before() {
    let token = &Credential { minted_by: Some("here".into()), ..copied(["1", "2"]) };
    let is_held = |old: &str, verification: &Verification, follows_a_refusal| {
        let incumbent = Incumbent { credential: Some(token), verification: &checked(old), expires_at: None };
        objection(Successor { credential: token, verification, follows_a_refusal }, Some(incumbent)).is_some()
    };
    for (old, new) in [("aaa", checked("uu")), ("uu", Verification::new(NOW, false))] {
        assert_eq!([false, true].map(|follows| is_held(old, &new, follows)), [false, true]);
    }
    let mut denied = checked("aad");
    for (answers, expected) in [("aau", true), ("uu", true), ("aaa", false)] {
        denied.take(findings(answers), NOW, 0.0);
        assert_eq!(is_held("aaa", &denied, false), expected, "{answers}");
    }
}

#[test]
fn only_a_credential_that_pulls_everything_is_trusted_to_replace_for_good() {
    use TrustLevel::*;
    for (answers, level, refused) in [
        ("aaa", Accepted, None),
        ("aan", Presumed, None),
        ("uu", Presumed, None),
        ("aad", Unproven, None),
        ("ar", Unproven, Some(key("b.test"))),
    ] {
        let expected = Trust { level, refused: Vec::from_iter(refused) };
        assert_eq!(Trust::of(&copied(["1", "2"]), &checked(answers)), expected, "{answers}");
    }
    assert_eq!(Trust::of(&copied(["1", "2"]), &Verification::new(NOW, true)).level, Unproven);
}
