//! One question to a registry, by the steps that a node takes.

use http::{Method, StatusCode};
use url::Url;

use super::{
    ProbeTarget, Prober, Start, TIMEOUT, Verdict,
    calls::ProbeCalls,
    challenge::{self, Challenge},
    realms::Realm,
    refusal::{self, Occasion},
    verdict,
};
use crate::{
    api::{Failure, Reason},
    net::{self, BadReply, Client, RateClass, Reply, Request},
    registry::{Image, Login},
    util::token::Token,
};

/// As many as containerd follows.
const MAX_REDIRECTS: usize = 10;
/// A signed link to a storage bucket has about 2,000 bytes.
const MAX_LOCATION: usize = 8192;

pub(super) struct TargetCheck<'a> {
    calls: ProbeCalls<'a>,
    pub target: &'a ProbeTarget,
    login: Option<&'a Login>,
    /// The images to try the password on, if the registry asks for no log-in.
    images: &'a [Image],
}

/// What one request for a target comes to.
enum TargetAnswer {
    Settled(Verdict),
    /// It was served at this URL without a log-in.
    Open(Url),
    /// The log-in got no access, which some registries also say of a dead one.
    Denied(Failure),
}

/// What a request carries, for as long as redirects keep it at the same host.
#[derive(Clone, Copy)]
enum SentCredential<'a> {
    None,
    Basic(&'a Login, Occasion),
    Bearer(&'a Token),
}

impl<'a> TargetCheck<'a> {
    pub fn new(
        prober: &'a Prober,
        client: &'a Client,
        target: &'a ProbeTarget,
        login: Option<&'a Login>,
        images: &'a [Image],
    ) -> Self {
        Self { calls: ProbeCalls::new(prober, client), target, login, images }
    }

    pub async fn run_from(&self, start: Start) -> Verdict {
        let known = self.calls.prober.realms.take(self.target).filter(|_| start == Start::AtKnownRealm);
        let Some(realm) = known else { return self.run().await };
        self.judge(
            Box::pin(self.answer_bearer(self.target, realm)).await.unwrap_or_else(TargetAnswer::Settled),
        )
        .await
    }

    pub async fn run(&self) -> Verdict {
        self.judge(self.ask(self.target).await).await
    }

    async fn judge(&self, finding: TargetAnswer) -> Verdict {
        match (finding, self.login) {
            (TargetAnswer::Settled(verdict), _) => verdict,
            (TargetAnswer::Denied(denial), _) => {
                Verdict::Rejected(self.refusal_behind_denial().await.unwrap_or(denial))
            }
            (TargetAnswer::Open(url), Some(login)) if !matches!(self.target, ProbeTarget::Image(_)) => {
                let verdict = Box::pin(self.try_unasked(url, login)).await;
                verdict.unwrap_or_else(|| verdict::not_requested(self.target.host()))
            }
            // A node sends a password only when it is asked for one, so its pull works too.
            (TargetAnswer::Open(_), _) => Verdict::Accepted,
        }
    }

    /// Harbor treats a dead password as none at all when a repository is named, and GHCR and Amazon ECR
    /// deny it in the same way as one without rights. A log-in by itself tells the two apart.
    async fn refusal_behind_denial(&self) -> Option<Failure> {
        self.login.and(self.target.repository())?;
        match self.ask(&self.target.registry()?).await {
            TargetAnswer::Settled(Verdict::Rejected(failure)) if failure.reason == Reason::LoginRefused => {
                Some(failure)
            }
            _ => None,
        }
    }

    /// Looks for a request on which an open registry judges the password. None if there is none.
    async fn try_unasked(&self, url: Url, login: &Login) -> Option<Verdict> {
        let registry = self.target.registry()?;
        let finding = match self.target.repository() {
            Some(_) => self.ask(&registry).await,
            None => TargetAnswer::Open(url),
        };
        let finding = match finding {
            TargetAnswer::Open(url) => self.offer(&registry, url, login).await,
            judged => Some(judged),
        };
        match finding {
            Some(TargetAnswer::Settled(verdict)) => Some(verdict),
            Some(TargetAnswer::Denied(denial)) => Some(Verdict::Rejected(denial)),
            Some(TargetAnswer::Open(_)) | None => self.try_images().await,
        }
    }

    /// Sends the password although the registry asked for none. Only a 401 tells anything, since a registry that ignores the password answers as before.
    async fn offer(&self, target: &ProbeTarget, url: Url, login: &Login) -> Option<TargetAnswer> {
        is_own_host(target, &url).then_some(())?;
        match self.follow(target, url, SentCredential::Basic(login, Occasion::Unasked)).await {
            Ok((url, reply)) if reply.status == StatusCode::UNAUTHORIZED => {
                Some(self.answer_challenge(target, url, reply).await.unwrap_or_else(TargetAnswer::Settled))
            }
            Ok(_) => None,
            Err(verdict) => Some(TargetAnswer::Settled(verdict)),
        }
    }

    /// Tries the password on each image. A missing or forbidden image says nothing about the log-in.
    async fn try_images(&self) -> Option<Verdict> {
        let (ProbeTarget::Registry(key) | ProbeTarget::Repository(key)) = self.target else { return None };
        for image in self.images.iter().filter(|image| key.matches(image)) {
            match self.ask(&ProbeTarget::Image(image.clone())).await {
                TargetAnswer::Settled(Verdict::Rejected(failure))
                    if failure.reason != Reason::LoginRefused => {}
                TargetAnswer::Settled(verdict) => return Some(verdict),
                TargetAnswer::Open(_) | TargetAnswer::Denied(_) => {}
            }
        }
        None
    }

    async fn ask(&self, target: &ProbeTarget) -> TargetAnswer {
        let ask = async {
            let (url, reply) = self.first_reply(target).await?;
            if reply.status == StatusCode::UNAUTHORIZED {
                return self.answer_challenge(target, url, reply).await;
            }
            Ok(match verdict::of_anonymous(target, &net::authority(&url), &reply) {
                Verdict::Accepted => TargetAnswer::Open(url),
                verdict => TargetAnswer::Settled(verdict),
            })
        };
        Box::pin(ask).await.unwrap_or_else(TargetAnswer::Settled)
    }

    pub async fn first_reply(&self, target: &ProbeTarget) -> Result<(Url, Reply), Verdict> {
        let host = target.host();
        if host.contains('*') {
            let message = format!("{host} is a pattern; name an image in verify.images to check it");
            return Err(Verdict::unknown(Reason::Disabled, message));
        }
        let mut url = target.url("https")?;
        let mut first = self.calls.send(target.request(&url)).await;
        if self.calls.client.allows_http() && first.as_ref().is_err_and(|error| error.not_tls) {
            url = target.url("http")?;
            first = self.calls.send(target.request(&url)).await;
        }
        let first = first?;
        let Some(next) = redirect(&url, &first) else { return Ok((url, first)) };
        drop(first);
        self.follow(target, next, SentCredential::None).await
    }

    async fn answer_challenge(
        &self,
        target: &ProbeTarget,
        url: Url,
        reply: Reply,
    ) -> Result<TargetAnswer, Verdict> {
        let (host, challenge) = (net::authority(&url), Challenge::of(&reply));
        let as_it_stands = verdict::of_answer(target, None, &reply);
        drop(reply);
        let authorization = match (challenge, self.login) {
            (Ok(_), Some(_)) if !is_own_host(target, &url) => {
                return Err(verdict::wanted_elsewhere(target.host(), &host));
            }
            (Ok(Challenge::Basic), None) => return Err(as_it_stands),
            (Ok(Challenge::Basic), Some(login)) if target.repository().is_none() => {
                SentCredential::Basic(login, Occasion::BareChallenged)
            }
            (Ok(Challenge::Basic), Some(login)) => SentCredential::Basic(login, Occasion::Challenged),
            (Ok(Challenge::Bearer { realm, service, .. }), _) => {
                return self.answer_bearer(target, Realm { challenger: url, url: realm, service }).await;
            }
            (Err(BadReply::Implausible(part)), _) => return Err(verdict::implausible(&host, part)),
            (Err(BadReply::Foreign), _) => {
                let message =
                    format!("{host} wants a log-in but does not say how; check that it is a registry");
                return Err(Verdict::unknown(Reason::Unreachable, message));
            }
        };
        self.present(target, &url, authorization).await
    }

    async fn answer_bearer(&self, target: &ProbeTarget, realm: Realm) -> Result<TargetAnswer, Verdict> {
        let token = match self.fetch_token(target, realm.url.clone(), realm.service.clone()).await {
            Ok(token) => token,
            Err(finding) => return Ok(finding),
        };
        let finding = self.present(target, &realm.challenger, SentCredential::Bearer(&token)).await?;
        // An anonymous check may have been redirected, so its challenge must not decide where a password goes later.
        if self.login.is_some() && matches!(finding, TargetAnswer::Settled(Verdict::Accepted)) {
            self.calls.prober.realms.remember(target, realm);
        }
        Ok(finding)
    }

    async fn present(
        &self,
        target: &ProbeTarget,
        url: &Url,
        authorization: SentCredential<'_>,
    ) -> Result<TargetAnswer, Verdict> {
        let (end, reply) = self.follow(target, url.clone(), authorization).await?;
        let (host, last) = (net::authority(url), net::authority(&end));
        Ok(match reply.status {
            _ if end.origin() == url.origin() => verdict::of_answer(target, self.login, &reply).into(),
            StatusCode::UNAUTHORIZED => verdict::wanted_elsewhere(&host, &last).into(),
            _ => verdict::of_anonymous(target, &last, &reply).into(),
        })
    }

    /// Follows redirects, and returns the last reply and its URL.
    async fn follow(
        &self,
        target: &ProbeTarget,
        mut url: Url,
        mut authorization: SentCredential<'_>,
    ) -> Result<(Url, Reply), Verdict> {
        for _ in 0..MAX_REDIRECTS {
            let request =
                self.login.iter().fold(target.request(&url), |it, login| it.conceal(&login.password));
            let reply = match authorization {
                SentCredential::None => self.calls.send(request).await?,
                SentCredential::Basic(login, occasion) => self.calls.log_in(request, login, occasion).await?,
                SentCredential::Bearer(token) => self.calls.send(request.bearer(token)).await?,
            };
            let Some(next) = redirect(&url, &reply) else { return Ok((url, reply)) };
            if next.origin() != url.origin() {
                authorization = SentCredential::None;
            }
            url = next;
        }
        let message = format!("{} redirects without end; check the proxy in front of it", target.host());
        Err(Verdict::unknown(Reason::Unreachable, message))
    }

    async fn fetch_token(
        &self,
        target: &ProbeTarget,
        mut realm: Url,
        service: Option<String>,
    ) -> Result<Token, TargetAnswer> {
        let scope = target.repository().map(|name| ("scope", format!("repository:{name}:pull")));
        let occasion = if scope.is_some() { Occasion::ScopedToken } else { Occasion::BareToken };
        realm.query_pairs_mut().extend_pairs(service.map(|service| ("service", service))).extend_pairs(scope);
        let host = net::authority(&realm);
        let request = Request::new(Method::GET, realm).rate_class(RateClass::LogIn).timeout(TIMEOUT);
        let reply = match self.login {
            Some(login) => self.calls.log_in(request, login, occasion).await?,
            None => self.calls.send(request).await.map_err(Verdict::from)?,
        };
        let verdict = match reply.status.is_success().then(|| challenge::bearer_token(&reply.body)) {
            Some(Ok(token)) => match self.login.and_then(|_| refusal::in_token(&host, &token)) {
                Some(refusal) => Verdict::Rejected(refusal),
                None => return Ok(token),
            },
            Some(Err(BadReply::Implausible(part))) => verdict::implausible(&host, part),
            _ => verdict::of_no_token(target, self.login, &host, &reply),
        };
        // The password is known to be good, so a second log-in to test it would only use up the budget.
        Err(if refusal::knows_the_login(&reply) { TargetAnswer::Settled(verdict) } else { verdict.into() })
    }
}

impl From<Verdict> for TargetAnswer {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Rejected(failure) if failure.reason == Reason::PullDenied => Self::Denied(failure),
            verdict => Self::Settled(verdict),
        }
    }
}

/// Whether `url` is at the host that the password is for.
pub(super) fn is_own_host(target: &ProbeTarget, url: &Url) -> bool {
    target.url(url.scheme()).is_ok_and(|home| home.origin() == url.origin())
}

fn redirect(from: &Url, reply: &Reply) -> Option<Url> {
    let location = reply.header("location").filter(|location| location.len() <= MAX_LOCATION);
    from.join(location.filter(|_| reply.status.is_redirection())?).ok()
}
