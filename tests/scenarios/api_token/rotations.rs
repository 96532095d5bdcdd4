//! Rotations go unnoticed by all who share the token, whatever happens to the leader meanwhile.

use futures::future::try_join_all;
use testbed::gitlab::{self, Operation};
use testbed::prelude::*;

use super::{Account, warning_events};
use crate::credential::app::{same, status_shows};

pub fn scenarios() -> Vec<Scenario> {
    vec![Scenario::own(a_shared_token_is_rotated_and_nobody_notices)]
}

struct Users {
    /// They mint only with the first API token: one has it itself, and one through the issuer.
    calm: [Object; 2],
    restless: Object,
    /// A tenant's, which is asked for new tokens from the issuer at each rotation.
    tenant: Object,
    /// With `calm[0]` and `restless`, all that name the Secret.
    others: [Object; 3],
    shop: String,
}

impl Users {
    async fn of(account: &Account<'_>) -> Result<Self> {
        let shop = account.w.namespace("shop").await?;
        let spec = |interval: &str| {
            let rotation = json!({"lifetime": "1h", "interval": interval, "overlap": "2s"});
            json!({"rotation": rotation, "target": {"namespaces": {"names": [shop]}}})
        };
        let group = merged(account.gitlab(), json!({"project": null, "group": account.project.group}));
        let sources =
            json!([{"name": "project", "gitlab": account.gitlab()}, {"name": "group", "gitlab": group}]);
        let issuer = account.issuer(&shop).await?;
        let (calm, restless, several, runner, calm_tenant, tenant) = futures::try_join!(
            account.credential("calm", spec("30m")),
            account.credential("restless", spec("4s")),
            account.credential("several", merged(json!({"source": null, "sources": sources}), spec("4s"))),
            account.runner(),
            account.issued_to(&shop, "calm-tenant"),
            account.issued_to(&shop, "tenant"),
        )?;
        Ok(Self { calm: [calm, calm_tenant], restless, tenant, others: [several, runner, issuer], shop })
    }

    fn holders(&self) -> impl Iterator<Item = &Object> {
        [&self.calm[0], &self.restless].into_iter().chain(&self.others)
    }

    fn all(&self) -> Vec<Object> {
        self.holders().chain([&self.calm[1], &self.tenant]).cloned().collect()
    }

    async fn renew_the_tenants_tokens(&self, w: &World, request: &str) -> Result<()> {
        let old = w.logins(&self.shop, self.tenant.name()).await?;
        self.tenant.annotate("regcred.dev/rotate", request).await?;
        eventually("the tenant has new tokens", async || {
            let new = w.logins(&self.shop, self.tenant.name()).await?;
            ensure!(new.len() == 2 && new.iter().all(|(key, login)| old[key] != *login));
            Ok(())
        })
        .await
    }

    /// When each condition that an API token bears on last flipped.
    async fn transitions(&self) -> Result<Vec<String>> {
        let mut transitions = Vec::new();
        for resource in self.all() {
            let status = resource.status().await?;
            let conditions = items(&status["conditions"]).iter();
            let affected =
                conditions.filter(|it| matches!(text(&it["type"]), "Ready" | "Issued" | "ApiTokenFresh"));
            transitions.extend(affected.map(|it| {
                format!("{resource} {} {} {}", it["type"], it["status"], it["lastTransitionTime"])
            }));
        }
        Ok(transitions)
    }

    /// Real pulls, for ever. A token may be retired between reading and using it.
    async fn keep_pulling(&self, w: &World, image: &str) -> Result<()> {
        loop {
            for secret in [self.restless.name(), self.tenant.name()] {
                let login = w.login(&self.shop, secret).await?;
                let pulled = w.registry().pull(image, &login).await;
                if w.login(&self.shop, secret).await? == login {
                    pulled?;
                }
            }
            tokio::time::sleep(millis(400)).await;
        }
    }
}

async fn a_shared_token_is_rotated_and_nobody_notices(w: World) -> Result<()> {
    w.start_operator().await?.leading().await?;
    w.start_operator().await?;
    let account = Account::new(&w, OPERATOR_NAMESPACE, "app").await?;
    let (image, users) = (w.push_image(&account.project).await?, Users::of(&account).await?);
    account.reach_day(0).await?;
    for resource in users.holders() {
        resource.wait_for("ApiTokenFresh", "True", "").await?;
    }
    let (before, runners) = (users.transitions().await?, w.gitlab().runners(""));

    let rotations = async {
        calls_with_the_old_token_are_made_again(&account, &users).await?;
        a_leader_that_stops_sees_the_call_through(&account).await?;
        account.reach_day(51).await?;
        let token = account.has_rotated(3).await?;
        let expiry = w.gitlab().api_token_expiry(&token).context("it never expires")?;
        same((expiry - chrono::Utc::now().date_naive()).num_days() >= 51 + 30, true)?;
        users.renew_the_tenants_tokens(&w, "third").await?;
        for resource in users.holders() {
            status_shows(resource, "apiTokenExpiresAt", json!(format!("{expiry}T00:00:00Z"))).await?;
        }
        same(users.transitions().await?, before)?;
        same(warning_events(&users.all()).await?, [""; 0])?;
        a_leader_that_loses_the_lease_still_stores_the_token(&account).await
    };
    tokio::select! {
        result = rotations => result?,
        result = users.keep_pulling(&w, &image) => result?,
    }
    same((account.rotate_calls(), w.gitlab().runners("")), (4, runners))?;
    nothing_is_left_after_a_restart(&account, &users).await
}

/// The leader's writes to the token's Secret, once GitLab has made that rotation.
fn stores(account: &Account, rotation: usize) -> impl Fn(&Request) -> bool + use<> {
    let (gitlab, first) = (account.w.gitlab().clone(), account.home.api_token.clone());
    let secret = account.secret.name().to_owned();
    // The issuer has the same name.
    move |it| {
        it.is_write()
            && it.resource == "secrets"
            && it.name == secret
            && gitlab.api_token_family(&first).len() > rotation
    }
}

async fn calls_with_the_old_token_are_made_again(account: &Account<'_>, users: &Users) -> Result<()> {
    let (w, leader) = (account.w, account.w.leader().await?);
    let store = leader.proxy().hold(stores(account, 1));
    account.reach_day(17).await?;
    store.arrived().await?;
    users.restless.annotate("regcred.dev/rotate", "now").await?;
    let [old, new] = account.family().try_into().map_err(|_| anyhow!("not one rotation"))?;
    eventually("a mint is refused with the old token, and made with the new", async || {
        let calls = w.gitlab().requests(&account.project.path);
        let minted = |token: &String, status| {
            let mut mints = calls.iter().filter(|it| it.operation == Operation::CreateDeployToken);
            mints.any(|it| it.api_token.as_ref() == Some(token) && it.status == Some(status))
        };
        same((minted(&old, 401), minted(&new, 201)), (true, true))
    })
    .await?;
    users.renew_the_tenants_tokens(w, "first").await?;
    store.release();
    account.has_rotated(1).await.map(drop)
}

async fn a_leader_that_stops_sees_the_call_through(account: &Account<'_>) -> Result<()> {
    // Longer than a leader keeps its Lease for work that is under way.
    let _slow = account.break_rotation(gitlab::Fault::Delay(secs(7)));
    let leader = account.w.leader().await?;
    account.reach_day(34).await?;
    eventually("the call is under way", async || same(account.rotate_calls(), 2)).await?;
    leader.stop().await?;
    same(Some(&account.stored().await?), account.family().get(2))?;
    account.w.start_operator().await.map(drop)
}

async fn a_leader_that_loses_the_lease_still_stores_the_token(account: &Account<'_>) -> Result<()> {
    let (w, leader) = (account.w, account.w.leader().await?);
    let refused = leader.proxy().inject(stores(account, 4), Fault::Refuse(500));
    account.reach_day(68).await?;
    eventually("the token is rotated", async || same(account.family().len(), 5)).await?;
    let lease = w.object("Lease", OPERATOR_NAMESPACE, "regcred");
    lease.patch(json!({"spec": {"holderIdentity": "another"}})).await?;
    eventually("the term is over", async || same(leader.is_leader().await?, false)).await?;
    drop(refused);
    account.has_rotated(4).await?;
    lease.patch(json!({"spec": {"holderIdentity": null}})).await
}

/// Of two resources, nothing remains but states that know only the first API token.
async fn nothing_is_left_after_a_restart(account: &Account<'_>, users: &Users) -> Result<()> {
    let w = account.w;
    try_join_all(w.operators().iter().filter(|it| it.is_running()).map(Operator::stop)).await?;
    try_join_all(users.calm.iter().map(|it| it.patch(json!({"metadata": {"finalizers": null}})))).await?;
    // Only the issuer knows where its API token is.
    let resources: Vec<_> = users.all().into_iter().filter(|it| !it.namespace().is_empty()).collect();
    try_join_all(resources.iter().map(Object::delete)).await?;
    w.start_operator().await?;
    try_join_all(resources.iter().map(Object::gone)).await?;
    eventually("GitLab holds nothing of ours", async || {
        same((w.gitlab().deploy_tokens(""), w.gitlab().runners("")), (vec![], vec![]))
    })
    .await
}
