//! `target.secret.data`: the keys of a copy besides its Docker config. Pure.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::{
    api::{Failure, Reason, credential::RegistryCredentialSpec, names, target::SecretType},
    registry::{Login, Logins},
    util::{hash::digest, text::clean, token::Token},
};

/// Bounds the rendered data, since a short template can name a long password hundreds of times.
const MOST_BYTES: usize = 64 * 1024;

/// The name of an item of `spec.sources`. `spec.source` has none.
type SourceName<'a> = Option<&'a str>;

pub struct Template<'a> {
    type_: SecretType,
    keys: BTreeMap<&'a str, Vec<Piece<'a>>>,
}

#[derive(Clone, Copy)]
enum Piece<'a> {
    Text(&'a str),
    Variable(SourceName<'a>, Field),
}

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Username,
    Password,
    Auth,
}

/// A template with its variables replaced.
#[derive(Default)]
pub struct Rendered {
    pub values: BTreeMap<String, Token>,
    /// Keys whose source has no credential yet. A copy keeps what it has under them.
    pub pending: BTreeSet<String>,
    /// Those that are somewhere in `values`.
    pub passwords: Vec<Token>,
}

impl<'a> Template<'a> {
    pub fn parse(spec: &'a RegistryCredentialSpec) -> Result<Self, Failure> {
        let (target, sources) = (&spec.target.secret, Vec::from_iter(spec.sources().map(|it| it.name)));
        let mut keys = BTreeMap::new();
        if let (SecretType::BasicAuth, &[source]) = (target.type_, sources.as_slice()) {
            keys.insert("username", vec![Piece::Variable(source, Field::Username)]);
            keys.insert("password", vec![Piece::Variable(source, Field::Password)]);
        }
        for (key, text) in &target.data {
            let pieces = check_key(key).and_then(|()| pieces(text, &sources));
            keys.insert(key, pieces.map_err(|fault| invalid(format!("data[{:?}] {fault}", clean(key, 80))))?);
        }
        let template = Self { type_: target.type_, keys };
        let has_pair = ["username", "password"].iter().all(|key| template.keys.contains_key(key));
        let has_password = template.variables().any(|(_, field)| field != Field::Username);
        let password = spelling(sources.first().copied().flatten(), "password");
        match target.type_ {
            SecretType::BasicAuth if !has_pair => Err(invalid(format!(
                "data must say which source gives username and password, as in password: {password}."
            ))),
            SecretType::BasicAuth | SecretType::Opaque if !has_password => Err(invalid(format!(
                "data has no key for the credential. Add one, as in password: {password}."
            ))),
            _ => Ok(template),
        }
    }

    /// Fails if a variable stands for that source, and cannot tell which of its log-ins is meant.
    pub fn check(&self, source: SourceName, logins: &Logins) -> Result<(), Failure> {
        let is_used = self.variables().any(|(used, _)| used == source);
        if is_used { only_login(source, logins).map(drop) } else { Ok(()) }
    }

    /// `logins_of` gives `None` for a source that has no credential yet, and no log-ins for one whose credential
    /// was withdrawn. That empties its keys, which a pod may have mounted.
    pub fn render<'l>(
        &self,
        logins_of: impl Fn(SourceName) -> Option<&'l Logins>,
    ) -> Result<Rendered, Failure> {
        let mut logins = BTreeMap::new();
        for source in BTreeSet::from_iter(self.variables().map(|(source, _)| source)) {
            if let Some(all) = logins_of(source) {
                logins.insert(source, only_login(source, all)?);
            }
        }
        let (mut rendered, mut room) = (Rendered::default(), MOST_BYTES);
        for (&key, pieces) in &self.keys {
            let used = || pieces.iter().filter_map(Piece::variable).map(|(source, _)| logins.get(&source));
            if used().any(|login| matches!(login, Some(None))) {
                rendered.values.insert(key.to_owned(), Token::new(""));
                continue;
            } else if used().any(|login| login.is_none()) {
                rendered.pending.insert(key.to_owned());
                continue;
            }
            let mut value = String::new();
            for piece in pieces {
                match *piece {
                    Piece::Text(text) => value.push_str(text),
                    Piece::Variable(source, field) => {
                        value.extend(logins.get(&source).copied().flatten().map(|login| field.of(login)));
                    }
                }
                if value.len() > room {
                    let most = MOST_BYTES / 1024;
                    return Err(invalid(format!("data comes to more than {most} KiB. Shorten it.")));
                }
            }
            room -= value.len();
            rendered.values.insert(key.to_owned(), Token::new(value));
            for login in used().flatten().flatten() {
                if !rendered.passwords.contains(&login.password) {
                    rendered.passwords.push(login.password.clone());
                }
            }
        }
        // The API server refuses such a Secret if it has neither key.
        if self.type_ == SecretType::BasicAuth && rendered.pending.contains("password") {
            rendered.passwords.clear();
        }
        Ok(rendered)
    }

    fn variables(&self) -> impl Iterator<Item = (SourceName<'a>, Field)> {
        self.keys.values().flatten().filter_map(Piece::variable)
    }
}

/// Changes with anything in a spec that the same log-ins would be rendered differently for. It is 0 for a
/// plain pull Secret.
pub fn revision(spec: &RegistryCredentialSpec) -> u64 {
    let target = &spec.target.secret;
    if target.is_for_pods() && target.data.is_empty() {
        return 0;
    }
    digest((target.type_, &target.data, Vec::from_iter(spec.sources().map(|source| source.name))))
}

impl<'a> Piece<'a> {
    fn variable(&self) -> Option<(SourceName<'a>, Field)> {
        let Self::Variable(source, field) = *self else { return None };
        Some((source, field))
    }
}

impl Field {
    fn of(self, Login { username, password }: &Login) -> String {
        match self {
            Self::Username => username.clone(),
            Self::Password => password.expose().to_owned(),
            Self::Auth => BASE64_STANDARD.encode(format!("{username}:{}", password.expose())),
        }
    }
}

/// One bad key would make the API server refuse every write of the Secret, rotations included.
fn check_key(key: &str) -> Result<(), String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    if [names::PULL_SECRET_KEY, names::ADOPTION_KEY].contains(&key) {
        Err("is a key that regcred sets itself. Remove it.".to_owned())
    } else if !(1..=253).contains(&key.len())
        || !key.bytes().all(is_allowed)
        || key == "."
        || key.starts_with("..")
    {
        Err("is no key for a Secret. Use up to 253 letters, digits, '-', '_' and '.'.".to_owned())
    } else {
        Ok(())
    }
}

/// Before a bracket, each pair of dollar signs stands for one, as in a container's `args`.
fn pieces<'a>(mut text: &'a str, sources: &[SourceName<'a>]) -> Result<Vec<Piece<'a>>, String> {
    let mut pieces = Vec::new();
    while let Some(at) = text.find("$(") {
        let (head, rest) = (&text[..=at], &text[at + 2..]);
        let dollars = head.len() - head.trim_end_matches('$').len();
        pieces.push(Piece::Text(&head[..head.len() - dollars.div_ceil(2)]));
        if dollars % 2 == 0 {
            text = &text[at + 1..];
            continue;
        }
        let (name, rest) =
            rest.split_once(')').ok_or("has a $( without its ). Close it, or write $$( for a literal $(.")?;
        pieces.push(variable(name, sources).ok_or_else(|| unknown_variable(name, sources))?);
        text = rest;
    }
    pieces.push(Piece::Text(text));
    Ok(pieces)
}

fn variable<'a>(name: &'a str, sources: &[SourceName<'a>]) -> Option<Piece<'a>> {
    let (source, field) = name.split_once('.').map_or((None, name), |(source, field)| (Some(source), field));
    let field = match field {
        "username" => Field::Username,
        "password" => Field::Password,
        "auth" => Field::Auth,
        _ => return None,
    };
    sources.contains(&source).then_some(Piece::Variable(source, field))
}

fn unknown_variable(name: &str, sources: &[SourceName]) -> String {
    let named: Vec<&str> = sources.iter().flatten().copied().collect();
    let [username, password, auth] =
        ["username", "password", "auth"].map(|field| spelling(named.first().map(|_| "NAME"), field));
    let names =
        if named.is_empty() { String::new() } else { format!(", where NAME is one of {}", named.join(", ")) };
    format!(
        "has the unknown variable $({}). Use {username}, {password} or {auth}{names}; write $$( for a literal $(.",
        clean(name, 80)
    )
}

fn spelling(source: SourceName, field: &str) -> String {
    source.map_or(format!("$({field})"), |source| format!("$({source}.{field})"))
}

fn only_login<'l>(source: SourceName, logins: &'l Logins) -> Result<Option<&'l Login>, Failure> {
    let mut entries = logins.iter();
    let Some((first, login)) = entries.next() else { return Ok(None) };
    let Some((other, _)) = entries.find(|(_, other)| *other != login) else { return Ok(Some(login)) };
    Err(invalid(format!(
        "data cannot tell which log-in {} means: the source has different ones for {first} and {other}. Choose \
         one with registries.",
        spelling(source, "password")
    )))
}

fn invalid(fault: String) -> Failure {
    Failure::new(Reason::InvalidSpec, format!("spec.target.secret.{fault}"))
}
