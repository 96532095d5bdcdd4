//! What the registries said, and what they must still be asked.

use std::collections::BTreeMap;

use crate::{
    api::Reason,
    registry::{Image, Login, Verdict},
};

/// A rule cannot go on until a registry has answered.
pub(super) struct AnswerPending;

pub struct PullQuestion {
    pub image: Image,
    pub login: Option<Login>,
}

#[derive(Default)]
pub struct Answers(BTreeMap<String, HostAnswers>);

#[derive(Default)]
struct HostAnswers {
    logins: Vec<LoginAnswers>,
    /// The host's first answer. If it could not be asked then, it is not asked again.
    first: Option<Verdict>,
}

#[derive(Default)]
struct LoginAnswers {
    login: Option<Login>,
    images: BTreeMap<Image, Option<Verdict>>,
    first: Option<Verdict>,
}

impl Answers {
    pub(super) fn get(&mut self, image: &Image, login: Option<&Login>) -> Result<Verdict, AnswerPending> {
        let host = self.0.entry(image.host().to_owned()).or_default();
        if let Some(verdict) = host.blanket_verdict() {
            return Ok(verdict.clone());
        }
        let of_login = host.of_login(login);
        match of_login.blanket_verdict() {
            Some(verdict) => Ok(verdict.clone()),
            None => of_login.images.entry(image.clone()).or_default().clone().ok_or(AnswerPending),
        }
    }

    /// The questions to ask next, side by side. The first one to a host, and the first with each
    /// log-in, goes alone, since its answer may settle all the others.
    pub fn open_questions(&self) -> Vec<PullQuestion> {
        let at_most = |first: &Option<Verdict>| if first.is_some() { usize::MAX } else { 1 };
        let hosts = self.0.values().filter(|host| host.blanket_verdict().is_none());
        let questions = hosts.flat_map(|host| {
            let logins = host.logins.iter().filter(|of_login| of_login.blanket_verdict().is_none());
            let questions = logins.flat_map(|of_login| {
                let open = of_login.images.iter().filter(|(_, verdict)| verdict.is_none());
                open.take(at_most(&of_login.first))
                    .map(|(image, _)| PullQuestion { image: image.clone(), login: of_login.login.clone() })
            });
            questions.take(at_most(&host.first))
        });
        questions.collect()
    }

    pub fn record(&mut self, question: PullQuestion, verdict: Verdict) {
        let host = self.0.entry(question.image.host().to_owned()).or_default();
        host.first.get_or_insert_with(|| verdict.clone());
        let of_login = host.of_login(question.login.as_ref());
        of_login.first.get_or_insert_with(|| verdict.clone());
        of_login.images.insert(question.image, Some(verdict));
    }
}

impl HostAnswers {
    /// The answer that holds for every question to this host.
    fn blanket_verdict(&self) -> Option<&Verdict> {
        self.first.as_ref().filter(|first| matches!(first, Verdict::Unknown(_) | Verdict::Deferred(_)))
    }

    fn of_login(&mut self, login: Option<&Login>) -> &mut LoginAnswers {
        let known = self.logins.iter().position(|of_login| of_login.login.as_ref() == login);
        let at = known.unwrap_or_else(|| {
            self.logins.push(LoginAnswers { login: login.cloned(), ..LoginAnswers::default() });
            self.logins.len() - 1
        });
        &mut self.logins[at]
    }
}

impl LoginAnswers {
    /// The answer that holds for every image asked for with this log-in.
    fn blanket_verdict(&self) -> Option<&Verdict> {
        self.first
            .as_ref()
            .filter(|first| matches!(first, Verdict::Rejected(it) if it.reason == Reason::LoginRefused))
    }
}
