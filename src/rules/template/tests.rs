use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::registry::RegistryKey;

fn logins(passwords: &[&str]) -> Logins {
    let entry = |(number, password): (usize, &&str)| {
        let login = Login { username: "me".into(), password: Token::new(*password) };
        (RegistryKey::parse(&format!("r{number}.test")).unwrap(), login)
    };
    passwords.iter().enumerate().map(entry).collect()
}

/// The keys, with null for a pending one, or the fault. A source without a name is `spec.source`.
fn render(secret: Value, sources: &[(&str, Option<Logins>)]) -> Result<Value, String> {
    let mut spec = json!({"target": {"secret": secret}});
    match sources {
        [("", _)] => spec["source"] = json!({}),
        _ => spec["sources"] = sources.iter().map(|(name, _)| json!({"name": name})).collect(),
    }
    let spec = serde_json::from_value(spec).unwrap();
    let logins_of = |name: SourceName| sources.iter().find(|it| it.0 == name.unwrap_or(""))?.1.as_ref();
    let rendered =
        Template::parse(&spec).and_then(|template| template.render(logins_of)).map_err(|failure| {
            assert_eq!(failure.reason, Reason::InvalidSpec);
            failure.message
        })?;
    let values = rendered.values.into_iter().map(|(key, value)| (key, json!(value.expose())));
    Ok(values.chain(rendered.pending.into_iter().map(|key| (key, Value::Null))).collect())
}

fn value(text: &str, password: &str) -> Result<String, String> {
    let data = render(json!({"data": {"key": text}}), &[("", Some(logins(&[password])))])?;
    Ok(data["key"].as_str().unwrap().to_owned())
}

#[test]
fn replaces_variables_in_one_pass() {
    for (text, password, expected) in [
        ("https://$(username):$(password)@a.test\n", "pw", "https://me:pw@a.test\n"),
        ("$(auth)", "pw", "bWU6cHc="),
        ("$(password)", "$(username) $$(", "$(username) $$("),
        ("$$(password) $$$(password) $$$$(x", "pw", "$(password) $pw $$(x"),
        ("$ $$ ${password} $password (é) ) $", "pw", "$ $$ ${password} $password (é) ) $"),
        ("", "pw", ""),
    ] {
        assert_eq!(value(text, password).unwrap(), expected);
    }
}

#[test]
fn a_fault_names_its_key_and_its_cure() {
    for (text, words) in [
        ("$(Password)", "unknown variable $(Password). Use $(username), $(password) or $(auth);"),
        ("$( password )", "unknown variable"),
        ("$(a.password)", "unknown variable"),
        ("$()", "unknown variable"),
        ("$(password", "without its )"),
    ] {
        let fault = value(text, "pw").unwrap_err();
        assert!(fault.starts_with(r#"spec.target.secret.data["key"] "#) && fault.contains(words), "{fault}");
    }
    let sources = [("a", None), ("b", None)];
    for (secret, words) in [
        (json!({"data": {"key": "$(password)"}}), "$(NAME.auth), where NAME is one of a, b;"),
        (json!({"data": {"a/b": ""}}), "no key for a Secret"),
        (json!({"data": {"..data": ""}}), "no key for a Secret"),
        (json!({"data": {"": ""}}), "no key for a Secret"),
        (json!({"data": {".dockerconfigjson": ""}}), "sets itself"),
        (json!({"type": "Opaque"}), "no key for the credential"),
        (json!({"type": "Opaque", "data": {"password": "${a.password}"}}), "as in password: $(a.password)"),
        (json!({"type": "kubernetes.io/basic-auth"}), "which source"),
    ] {
        let fault = render(secret, &sources).unwrap_err();
        assert!(fault.contains(words), "{fault}");
    }
}

#[test]
fn basic_auth_has_its_own_keys() {
    for name in ["", "only"] {
        let secret = json!({"type": "kubernetes.io/basic-auth", "data": {"url": "a.test"}});
        let data = render(secret, &[(name, Some(logins(&["pw"])))]).unwrap();
        assert_eq!(data, json!({"username": "me", "password": "pw", "url": "a.test"}));
    }
}

#[test]
fn a_source_without_a_credential_holds_up_no_other() {
    let data =
        json!({"a": "$(a.password)", "new": "x$(new.password)", "withdrawn": "x$(withdrawn.password)"});
    let sources = [("a", Some(logins(&["pw"]))), ("new", None), ("withdrawn", Some(Logins::new()))];
    assert_eq!(
        render(json!({"data": data}), &sources).unwrap(),
        json!({"a": "pw", "new": null, "withdrawn": ""})
    );
}

#[test]
fn only_a_source_that_a_variable_names_needs_a_single_login() {
    let sources = [("same", Some(logins(&["pw", "pw"]))), ("mixed", Some(logins(&["one", "two"])))];
    assert_eq!(render(json!({"data": {"key": "$(same.password)"}}), &sources).unwrap(), json!({"key": "pw"}));
    let fault = render(json!({"data": {"key": "$(mixed.username)"}}), &sources).unwrap_err();
    assert!(fault.contains("different ones for r0.test and r1.test"), "{fault}");
}

#[test]
fn the_result_is_bounded() {
    let password = "p".repeat(MOST_BYTES / 2);
    assert_eq!(value(&"$(password)".repeat(2), &password).unwrap().len(), MOST_BYTES);
    assert!(value(&"$(password)".repeat(700), &password).unwrap_err().contains("more than 64 KiB"));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_text_can_be_escaped_and_any_password_arrives_whole(text in "[()é.a]{0,6}(\\$\\(auth\\))?", password in "[$()éa]{1,9}") {
        let template = format!("{}:$(password)", text.replace("$(", "$$("));
        prop_assert_eq!(value(&template, &password).unwrap(), format!("{text}:{password}"));
    }

    #[test]
    fn any_template_gives_a_value_or_a_fault(text in "([$()é.]|password){0,12}") {
        let result = value(&text, "pw");
        prop_assert!(text.contains("$(") || result == Ok(text));
    }
}
