use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::registry::RegistryKey;

fn login(username: &str, password: &str) -> Login {
    Login { username: username.to_owned(), password: Token::new(password) }
}

fn logins(key: &str, login: Login) -> Logins {
    Logins::from([(RegistryKey::parse(key).unwrap(), login)])
}

fn read_one(key: &str, value: impl Into<Vec<u8>>) -> Result<StoredLogins, BadConfig> {
    read(&BTreeMap::from([(key.to_owned(), value.into())]))
}

fn read_pair(username: &str, password: &str) -> Result<StoredLogins, BadConfig> {
    read(&BTreeMap::from([("username".into(), username.into()), ("password".into(), password.into())]))
}

#[test]
fn every_form_of_a_config_gives_the_same_login() {
    let plain = r#"{"auths":{"reg.test":{"auth":"bWU6cHc="}}}"#;
    let expected = Ok(StoredLogins::Config(logins("reg.test", login("me", "pw"))));
    for config in [
        plain,
        r#"{"auths":{"https://reg.test/v2/":{"username":"me","password":"pw\n","email":null}}}"#,
        r#"{"Auths":{"reg.test":{"Username":"me","Password":"pw","auth":""}}}"#,
        r#"{"reg.test":{"auth":"bWU6\ncHc"}}"#,
        r#"{"auths":{"reg.test":{"auth":"bWU6cHcK","username":"old","password":"old"}}}"#,
        r#"{"auths":{"reg.test":{"auth":"bWU6cHc="},"https://reg.test":{"auth":"bWU6cHc="}}}"#,
        r#"{"auths":{"reg.test":{"auth":"bWU6cHc="},"ghcr.io":{}},"credsStore":"desktop"}"#,
        r#"{"auths":{"reg.test":{"auth":"bWU6cHc="},"https://index.docker.io/v1/access-token":{"auth":"YTpi"}}}"#,
        r#"{"auths":{"reg.test":{"auth":"bWU6cHc="},"a.test":{"username":"","password":"","auth":"Og=="}}}"#,
        r#"{"auths":{"reg.test":{"auth":"bWU6cHc="},"a.test":{"username":"half"},"b.test":null}}"#,
        r#"{"auths":{"reg.test":{"auth":"bWU6cHc="},"reg.test ":{"auth":"YTpi"}}}"#,
        r#"{"auths":{"me@reg.test?x":{"auth":"YTpi","AUTH":"bWU6cHd=","auth":null,"email":"\ud800"}}}"#,
        r#"{"auths":{"reg.test":{"auth":"bQBlADoAcAB3AA==","email":7}},"HttpHeaders":[]}"#,
        r#"{"auths":{"reg.test":{"auth":" bWU6 cHc"}}}"#,
        &format!("\u{feff}{plain}\r\n"),
        &format!("{}\n", BASE64_STANDARD.encode(plain)),
    ] {
        assert_eq!(read_one(".dockerconfigjson", config), expected, "{config}");
    }
    let utf16: Vec<u8> = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read_one("config.json", utf16), expected);
    assert_eq!(read_one(".dockercfg", r#"{"reg.test":{"auth":"bWU6cHc="}}"#), expected);
}

#[test]
fn an_unusable_config_says_why() {
    let host = || "reg.test".to_owned();
    for (config, fault) in [
        (" \n", BadConfig::Lacks("Docker config")),
        ("{\n\"auths\": hunter2", BadConfig::NotJson { line: 2, column: 10 }),
        (r#"{"auths":[]}"#, BadConfig::Shape),
        (r#"{"auths":{"reg.test":"hunter2"}}"#, BadConfig::Shape),
        (r#"{"auths":{}}"#, BadConfig::NoEntries),
        (r#"{"credsStore":"desktop"}"#, BadConfig::OnlyHelper),
        (r#"{"auths":{"reg.test":{}},"credsStore":"osxkeychain"}"#, BadConfig::OnlyHelper),
        (r#"{"auths":{"hunter2":{"auth":"bWU6cHc="}}}"#, BadConfig::NoRegistry),
        (r#"{"auths":{"reg.test":{"username":"me"}}}"#, BadConfig::NoPassword(host())),
        (r#"{"auths":{"reg.test":{"password":"pw"}}}"#, BadConfig::NoPassword(host())),
        (r#"{"auths":{"reg.test":{"auth":"me:hunter2"}}}"#, BadConfig::BadAuth(host())),
        (r#"{"auths":{"reg.test":{"auth":"bWU6","identitytoken":"x"}}}"#, BadConfig::IdentityToken(host())),
        (r#"{"reg.test":{"auth":"bWU6cHc="},"reg.test/":{"auth":"YTpi"}}"#, BadConfig::Ambiguous(host())),
    ] {
        assert_eq!(read_one(".dockerconfigjson", config), Err(fault), "{config}");
    }
}

#[test]
fn a_username_and_password_are_trimmed_but_not_altered() {
    assert_eq!(
        read_pair("\u{feff}me\r\n", "{\n \"a\": 1}\n"),
        Ok(StoredLogins::Bare(login("me", "{\n \"a\": 1}")))
    );
    assert_eq!(read_pair("me", "\n"), Err(BadConfig::Lacks("password")));
    assert_eq!(read_pair("me:pw", "pw"), Err(BadConfig::ColonInUsername));
    assert_eq!(read_one("password", "pw"), Err(BadConfig::Lacks("username")));
    assert_eq!(read_one("token", "pw"), Err(BadConfig::NoKnownKey));
}

#[test]
fn a_log_in_from_a_config_is_kept_as_the_kubelet_would_send_it() {
    for ((username, password), expected) in [
        (("me", "pw "), login("me", "pw ")),
        ((" me", "\t\u{200b}pw"), login(" me", "\t\u{200b}pw")),
        (("org:me", "pw"), login("org", "me:pw")),
    ] {
        let config = json!({"auths": {"reg.test": {"username": username, "password": password}}});
        assert_eq!(
            read_one(".dockerconfigjson", config.to_string()),
            Ok(StoredLogins::Config(logins("reg.test", expected)))
        );
    }
}

#[test]
fn of_two_spellings_the_one_that_the_kubelet_uses_wins() {
    for other in ["https://index.docker.io/v1/", "registry-1.docker.io", "Docker.io"] {
        let config = json!({"auths": {"docker.io": {"auth": "bWU6cHc="}, other: {"auth": "YTpi"}}});
        let Ok(StoredLogins::Config(logins)) = read_one(".dockerconfigjson", config.to_string()) else {
            panic!("{other}")
        };
        assert_eq!(logins[&RegistryKey::parse("docker.io").unwrap()], login("me", "pw"));
    }
}

#[test]
fn a_rendered_entry_has_both_forms() {
    assert_eq!(
        render(&logins("reg.test:5050/team", login("me", "pw"))).expose(),
        r#"{"auths":{"reg.test:5050/team":{"auth":"bWU6cHc=","password":"pw","username":"me"}}}"#
    );
}

#[test]
fn a_copy_has_every_key_that_its_readers_look_for() {
    for (key, written) in [
        ("https://index.docker.io/v1/", &["docker.io", "https://index.docker.io/v1/"][..]),
        ("docker.io", &["docker.io", "https://index.docker.io/v1/"]),
        ("registry-1.docker.io", &["docker.io", "https://index.docker.io/v1/", "registry-1.docker.io"]),
        ("docker.io/team", &["docker.io/team"]),
        ("https://Reg.test/", &["Reg.test", "reg.test"]),
    ] {
        let config = json!({"auths": {key: {"auth": "bWU6cHc="}}}).to_string();
        let Ok(StoredLogins::Config(logins)) = read_one(".dockerconfigjson", config) else { panic!("{key}") };
        assert_eq!(entries(&logins).into_keys().collect::<Vec<_>>(), written);
        assert_eq!(read_one(".dockerconfigjson", render(&logins).expose()), Ok(StoredLogins::Config(logins)));
    }
}

#[test]
fn a_raw_config_keeps_all_that_was_not_touched() {
    let original = json!({"auths": {"https://Old.test/v1/": {"auth": "!", "email": "a@b"}}, "psFormat": "x"});
    let mut config = RawConfig::parse(original.to_string().as_bytes()).unwrap();
    assert_eq!(config.insert("reg.test".into(), entry(&login("me", "pw"))), None);
    assert_eq!(config.entries().count(), 2);
    config.remove("reg.test");
    assert_eq!(serde_json::from_slice::<Value>(&config.to_bytes()).unwrap(), original);
    assert_eq!(RawConfig::parse(b"{}").unwrap().to_bytes(), br#"{"auths":{}}"#);
    assert_eq!(RawConfig::parse(br#"{"auths":7}"#).err(), Some(BadConfig::Shape));
}

#[test]
fn a_config_is_bounded_by_its_structure_not_by_its_strings() {
    let fault = |extra: Value| RawConfig::parse(json!({"extra": extra}).to_string().as_bytes()).err();
    assert_eq!(fault(vec![json!({"a": 1, "b": 2}); 10_000].into()), None);
    assert_eq!(fault(r#"",{\"#.repeat(100_000).into()), None);
    assert_eq!(fault(vec![json!({}); 20_000].into()), Some(BadConfig::TooComplex));
    assert_eq!(fault(vec![0; 70_000].into()), Some(BadConfig::TooComplex));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn what_is_rendered_reads_back(username in "[!-9;-~]{1,20}", password in "[!-~](\\PC{0,30}[!-~])?") {
        let logins = logins("reg.test/team", login(&username, &password));
        prop_assert_eq!(read_one(".dockerconfigjson", render(&logins).expose()), Ok(StoredLogins::Config(logins)));
    }

    #[test]
    fn a_damaged_config_is_never_quoted(at in 0..110usize, length in 0..8usize, noise: Option<u8>) {
        let mut bytes = render(&logins("reg.test", login("me", "hunter2hunter2"))).expose().as_bytes().to_vec();
        let end = bytes.len();
        bytes.splice(at.min(end)..(at + length).min(end), noise);
        for fault in [RawConfig::parse(&bytes).err(), read_one(".dockerconfigjson", bytes).err()].into_iter().flatten() {
            prop_assert!(!fault.to_string().contains("hunter"));
        }
    }
}
