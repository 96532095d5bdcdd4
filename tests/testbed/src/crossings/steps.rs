//! Carries a plan's steps out, and checks the end.

use std::collections::BTreeSet;

use chrono::Utc;

use super::patiently;
use super::plan::{Adoption, Aim, Kind, Password, Step};
use super::resource::{Crossing, Source};
use crate::gitlab::DeployToken;
use crate::prelude::*;

impl Crossing<'_> {
    pub async fn take(&mut self, step: Step) -> Result<()> {
        // Where the first target is the resource's own namespace, the policy would refuse these steps' own writes.
        if matches!(step, Step::SelfRotate | Step::SetPassword(_))
            && self.targets[0] == self.resource.namespace()
        {
            self.admit_updates().await?;
        }
        match step {
            Step::Rotate => return self.ask_to_rotate("").await,
            Step::Revoke => {
                let tokens = self.live_tokens();
                self.ask_to_rotate("revoke:").await?;
                self.give_time(async || self.have_ended(&tokens)).await;
                return Ok(());
            }
            Step::SelfRotate => return self.self_rotate().await,
            Step::RefuseOrAdmitUpdates(_) if self.refusal.is_some() => return self.admit_updates().await,
            Step::RefuseOrAdmitUpdates(count) => {
                let _calm = self.stage.calm.read().await;
                let targets: Vec<_> = self.targets[..count].iter().map(String::as_str).collect();
                self.refusal = Some(self.w.refuse_secret_updates(&targets).await?);
                return Ok(());
            }
            Step::SetPassword(password) => return self.set_password(password).await.map(drop),
            Step::LoseState => return self.lose_state().await,
            Step::StopLeader | Step::KillLeader => return self.change_leader(step == Step::KillLeader).await,
            Step::DeleteAndApply => {
                self.admit_updates().await?;
                self.delete().await?;
                self.has_forgotten |= self.combination.retains;
            }
            Step::SuspendOrResume => self.is_suspended ^= true,
            Step::WithdrawOrGrant => self.is_granted ^= true,
            Step::LeaveOrReturn => self.has_second_target ^= true,
            Step::Point(aim) => self.point(aim),
            Step::AddSource(kind) => self.add_source(kind),
            Step::RemoveSource => self.remove_source(),
            Step::RenameSecret => self.secret_name.push('2'),
            Step::FinishAdoption => self.combination.adoption = Adoption::Replace,
        }
        self.apply().await?;
        match step {
            Step::WithdrawOrGrant if !self.is_granted => self.await_withdrawal().await,
            Step::LeaveOrReturn if !self.has_second_target && self.combination.is_tenant => {
                self.give_time(async || self.has_left(&self.targets[1]).await).await;
            }
            _ => {}
        }
        Ok(())
    }

    fn point(&mut self, aim: Aim) {
        let fits = |it: &Source| it.kind == Kind::OwnToken || it.kind == Kind::Issuer && aim != Aim::TwoHosts;
        let Some(index) = self.sources.iter().position(fits) else { return };
        if aim == Aim::NewProject {
            self.sources[index].project = self.new_project();
        }
        self.sources[index].aim = aim;
    }

    /// The first stays, since templates name it. So does the only one that mints, since the short overlap would go
    /// with it.
    fn remove_source(&mut self) {
        if let [others @ .., last] = &self.sources[..]
            && others.iter().any(|other| other.kind != Kind::Copied || last.kind == Kind::Copied)
        {
            self.sources.pop();
        }
    }

    async fn ask_to_rotate(&self, prefix: &str) -> Result<()> {
        let value = format!("{prefix}{}", fastrand::u64(..));
        patiently("it is annotated", async || self.resource.annotate("regcred.dev/rotate", &value).await)
            .await
    }

    /// Waits until access has ended, or until the operator has had its time in peace. `AccessEnds` judges which.
    async fn give_time(&self, mut has_ended: impl AsyncFnMut() -> Result<()>) {
        if within(secs(5), "", &mut has_ended).await.is_err() {
            let _calm = self.stage.calm.read().await;
            within(secs(40), "", has_ended).await.ok();
        }
    }

    fn have_ended(&self, tokens: &[DeployToken]) -> Result<()> {
        let live =
            self.live_tokens().into_iter().filter(|live| tokens.iter().any(|token| token.id == live.id));
        let live: Vec<_> = live.map(|token| (token.id, token.owner, token.name)).collect();
        ensure!(live.is_empty(), "these tokens work: {live:?}");
        Ok(())
    }

    async fn await_withdrawal(&self) {
        let issued = |token: &DeployToken| {
            self.sources.iter().any(|it| it.kind == Kind::Issuer && it.project.path == token.owner)
        };
        let tokens: Vec<_> = self.live_tokens().into_iter().filter(issued).collect();
        self.give_time(async || self.have_ended(&tokens)).await;
    }

    async fn has_left(&self, namespace: &str) -> Result<()> {
        let copies = self.w.list("Secret", namespace, "regcred.dev/managed=true").await?;
        let owner = format!("{}/{}", self.resource.namespace(), self.resource.name());
        let is_ours = |copy: &Value| copy["metadata"]["annotations"]["regcred.dev/owner"] == owner;
        ensure!(!copies.iter().any(is_ours), "{namespace} has a copy");
        Ok(())
    }

    async fn admit_updates(&mut self) -> Result<()> {
        let Some(refusal) = self.refusal.take() else { return Ok(()) };
        patiently("the policy is lifted", async || refusal.lift().await).await
    }

    /// A leader that is killed within a rotation may lose the API token, so none is meanwhile.
    async fn self_rotate(&mut self) -> Result<()> {
        self.sources.iter_mut().filter(|it| it.aim == Aim::TwoHosts).for_each(|it| it.aim = Aim::NewProject);
        self.apply().await?;
        let _calm = self.stage.calm.read().await;
        for secret in self.sources.iter().filter(|it| it.kind != Kind::Copied).map(|it| self.input(it.kind)) {
            if secret.get().await?["metadata"]["annotations"]["regcred.dev/self-rotate"].is_string() {
                continue;
            }
            let stored = async || self.w.secret_value(secret.namespace(), secret.name(), "token").await;
            let old = stored().await?;
            self.w.expect_self_rotation(&secret);
            // The token has a year left, which is too long for this life.
            secret.annotate("regcred.dev/self-rotate", "720h").await?;
            patiently("the API token has a successor", async || {
                ensure!(stored().await? != old, "{:#}", self.resource.status().await?);
                Ok(())
            })
            .await?;
        }
        Ok(())
    }

    fn running_operators(&self) -> Vec<Operator> {
        self.w.operators().into_iter().filter(Operator::is_running).collect()
    }

    async fn change_leader(&self, kills: bool) -> Result<()> {
        let (w, _storm) = (self.w, self.stage.take_over().await);
        let leader = w.leader().await?;
        if kills {
            leader.kill().await;
        } else {
            leader.stop().await?;
        }
        if kills && self.running_operators().is_empty() {
            // That spares the successor the wait for the Lease to run out.
            w.object("Lease", OPERATOR_NAMESPACE, "regcred")
                .patch(json!({"spec": {"holderIdentity": null}}))
                .await?;
        }
        w.start_operator().await?;
        w.leader().await.map(drop)
    }

    async fn lose_state(&mut self) -> Result<()> {
        let (w, _storm) = (self.w, self.stage.take_over().await);
        let operators = self.running_operators();
        futures::future::try_join_all(operators.iter().map(Operator::stop)).await?;
        let owner = format!("{}/{}", self.resource.namespace(), self.resource.name());
        for state in w.list("Secret", OPERATOR_NAMESPACE, "regcred.dev/state=true").await? {
            if state["metadata"]["annotations"]["regcred.dev/owner"] == owner {
                w.object("Secret", OPERATOR_NAMESPACE, text(&state["metadata"]["name"])).remove().await?;
            }
        }
        self.has_forgotten = true;
        futures::future::try_join_all(operators.iter().map(|_| w.start_operator())).await?;
        w.leader().await.map(drop)
    }

    async fn delete(&self) -> Result<()> {
        patiently("the resource is gone", async || {
            self.resource.remove().await?;
            ensure!(!self.resource.exists().await?, "{:#}", self.resource.status().await?);
            Ok(())
        })
        .await
    }

    /// The live tokens, but for those in a project that only a forgotten state knew of.
    fn traceable_tokens(&self) -> Vec<DeployToken> {
        let is_named = |token: &DeployToken| {
            let is_listed = token.name.matches('/').count() > 1;
            is_listed == self.combination.is_listed
                && self.sources.iter().any(|it| it.project.path == token.owner)
        };
        self.live_tokens().into_iter().filter(|token| !self.has_forgotten || is_named(token)).collect()
    }

    /// Mends every fault. Both targets must then pull with new log-ins, and the old tokens must go.
    pub async fn recovers(&mut self) -> Result<()> {
        self.admit_updates().await?;
        (self.is_suspended, self.is_granted, self.has_second_target) = (false, true, true);
        self.sources.iter_mut().for_each(|source| source.aim = Aim::NewProject);
        let (mended, old) = (Utc::now(), self.traceable_tokens());
        let copied = self.set_password(Password::Good).await?;
        self.apply().await?;
        self.ask_to_rotate("").await?;
        let is_new = |login: &Login| {
            *login == copied
                || self.w.gitlab().token_by_password(&login.password).is_some_and(|it| it.created_at > mended)
        };
        self.pulls(is_new).await?;
        patiently("the resource is Ready, and its old tokens are gone", async || {
            let status = self.resource.status().await?;
            ensure!(self.resource.condition("Ready").await?.status == "True", "{status:#}");
            self.have_ended(&old).with_context(|| format!("{status:#}"))
        })
        .await
    }

    async fn pulls(&self, is_expected: impl Fn(&Login) -> bool) -> Result<()> {
        let (w, name, is_pull_secret) = (self.w, &self.secret_name, self.combination.form.is_pull_secret());
        for source in &self.sources[..if is_pull_secret { self.sources.len() } else { 1 }] {
            let (registry, key, image) = match source.kind {
                Kind::Copied => {
                    (&self.vendor.registry, self.vendor.registry.host(), self.vendor.image.clone())
                }
                _ => (w.registry(), &*source.project.prefix, w.push_image(&source.project).await?),
            };
            for namespace in &self.targets {
                let pull = async || {
                    let value = async |key| w.secret_value(namespace, name, key).await;
                    let login = match is_pull_secret {
                        true => {
                            w.logins(namespace, name).await?.remove(key).context("it has no such entry")?
                        }
                        false => Login::new(value("username").await?, value("password").await?),
                    };
                    ensure!(is_expected(&login), "it holds {login:?}");
                    registry.pull(&image, &login).await
                };
                if let Err(error) = patiently(&format!("{namespace} pulls from {key}"), pull).await {
                    return Err(error.context(format!("with the status {:#}", self.resource.status().await?)));
                }
            }
        }
        Ok(())
    }

    /// Deletes the resource, checks what that leaves, and then deletes the rest.
    pub async fn ends(self) -> Result<()> {
        self.delete().await?;
        patiently("no copy is marked, and only Retain leaves tokens", async || {
            for namespace in &self.targets {
                self.has_left(namespace).await?;
            }
            if self.combination.retains { Ok(()) } else { self.have_ended(&self.traceable_tokens()) }
        })
        .await?;
        if self.combination.retains {
            self.pulls(|_| true).await.context("after a deletion with Retain")?;
        }
        let home = self.combination.is_tenant.then(|| self.resource.namespace());
        let namespaces: BTreeSet<_> = self.targets.iter().map(String::as_str).chain(home).collect();
        let inputs = [Kind::OwnToken, Kind::Issuer, Kind::Copied].map(|kind| self.input(kind));
        let rest = namespaces.into_iter().map(|name| self.w.object("Namespace", "", name));
        for object in [self.issuer()].into_iter().chain(inputs).chain(rest) {
            patiently("it is deleted", async || object.remove().await).await?;
        }
        Ok(())
    }
}
