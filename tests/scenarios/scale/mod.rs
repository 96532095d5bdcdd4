//! What many namespaces cost, in counts. Times and memory are the benchmark's.

use futures::{StreamExt, TryStreamExt, stream};
use testbed::RotationCost;
use testbed::gitlab::Operation;
use testbed::prelude::*;

const NAMESPACES: usize = 200;
const NAME: &str = "gitlab";
const FOREIGN: &str = "someone-elses";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::own(requests_grow_only_with_the_work),
        Scenario::own(a_rotation_takes_at_most_eight_requests),
    ]
}

async fn a_rotation_takes_at_most_eight_requests(w: World) -> Result<()> {
    let cost = RotationCost::measure(&w, &w.start_operator().await?).await?;
    ensure!(cost.registry > 0, "the registry's log shows no check");
    ensure!(cost.total() <= RotationCost::TARGET, "{cost}");
    Ok(())
}

/// One story, because the namespaces are the costly part.
async fn requests_grow_only_with_the_work(w: World) -> Result<()> {
    let numbers = stream::iter(0..NAMESPACES).map(|number| number.to_string());
    let namespaces: Vec<String> =
        numbers.map(async |number| w.namespace(&number).await).buffered(16).try_collect().await?;
    for namespace in &namespaces[..5] {
        w.secret_with(namespace, FOREIGN, json!({"password": "theirs"})).await?;
    }
    let start = || w.operator().env("RUST_LOG", "debug").start();

    let first = start().await?;
    let fleet = Fleet::deliver(&w, &first).await?;
    fleet.a_rotation_writes_each_copy_once_and_reads_nothing(&first).await?;
    fleet.nothing_is_written_but_the_lease(&first, first.proxy().requests().len()).await?;
    first.stop().await?;

    let second = start().await?;
    fleet.settled(&second, NAMESPACES).await?;
    fleet.nothing_is_written_but_the_lease(&second, 0).await?;
    fleet.a_new_namespace_overtakes_a_rotation(&second).await?;
    [first, second].iter().try_for_each(other_peoples_secrets_were_never_listed)
}

struct Fleet<'a> {
    w: &'a World,
    resource: Object,
}

fn writes_a_copy(request: &Request) -> bool {
    request.is_write() && request.resource == "secrets" && request.namespace != OPERATOR_NAMESPACE
}

fn once_in_each_namespace<'a>(what: &str, requests: impl Iterator<Item = &'a Request>) -> Result<()> {
    let mut namespaces: Vec<&str> = requests.map(|request| &*request.namespace).collect();
    let writes = namespaces.len();
    namespaces.sort_unstable();
    namespaces.dedup();
    let reached = namespaces.len();
    ensure!(
        (writes, reached) == (NAMESPACES, NAMESPACES),
        "{writes} writes to {what} in {reached} namespaces"
    );
    Ok(())
}

impl<'a> Fleet<'a> {
    async fn deliver(w: &'a World, operator: &Operator) -> Result<Self> {
        let spec = json!({"rotation": {"overlap": "1s"}, "target": {"namespaces": {"names": [w.name("*")]}}});
        let fleet =
            Self { w, resource: w.credential(OPERATOR_NAMESPACE, NAME, &w.project("app"), spec).await? };
        fleet.resource.ready().await?;
        fleet.resource.wait_for("ApiTokenFresh", "True", "").await?;
        fleet.settled(operator, NAMESPACES).await?;
        let requests = operator.proxy().requests();
        once_in_each_namespace("Secrets", requests.iter().filter(|request| writes_a_copy(request)))?;
        // One write adds the entry, and the next gives up ownership of the list.
        let mut patches: Vec<_> =
            requests.iter().filter(|it| it.is_write() && it.resource == "serviceaccounts").collect();
        patches.sort_by_key(|request| &request.namespace);
        for first in [0, 1] {
            once_in_each_namespace("ServiceAccounts", patches.iter().copied().skip(first).step_by(2))?;
        }
        fleet.has_minted(1)?;
        Ok(fleet)
    }

    fn has_minted(&self, expected: usize) -> Result<()> {
        let mints = self.w.gitlab().count("", Operation::CreateDeployToken);
        ensure!(mints == expected, "{mints} mints in place of {expected}");
        Ok(())
    }

    /// Every target is served, and the old token is gone from GitLab.
    async fn settled(&self, operator: &Operator, targets: usize) -> Result<()> {
        eventually("the operator has nothing left to do", async || {
            let synced = operator.metric("regcred_targets_synced", &[]).await?;
            ensure!(synced == Some(targets as f64), "{synced:?} targets are synced");
            ensure!(self.w.gitlab().deploy_tokens("").len() == 1, "an old token is left");
            let last = operator.proxy().requests().into_iter().rfind(is_news);
            ensure!(
                last.is_none_or(|last| last.status != 0 && last.at.elapsed() > secs(2)),
                "it still writes"
            );
            Ok(())
        })
        .await
    }

    async fn rotate(&self, request: &str) -> Result<()> {
        self.resource.annotate("regcred.dev/rotate", request).await
    }

    async fn a_rotation_writes_each_copy_once_and_reads_nothing(&self, operator: &Operator) -> Result<()> {
        let before = operator.proxy().requests().len();
        self.rotate("first").await?;
        eventually("the new token is minted", async || self.has_minted(2)).await?;
        self.settled(operator, NAMESPACES).await?;

        let mut requests = operator.proxy().requests().split_off(before);
        requests.retain(|request| request.verb != "watch" && request.resource != "leases");
        let (copies, others): (Vec<_>, Vec<_>) = requests.into_iter().partition(writes_a_copy);
        once_in_each_namespace("Secrets", copies.iter())?;
        // The state and the status, a few times each.
        let is_bookkeeping =
            |request: &Request| request.is_write() && request.namespace == OPERATOR_NAMESPACE;
        ensure!(others.iter().all(is_bookkeeping) && others.len() <= 12, "{others:#?}");
        self.has_minted(2)
    }

    async fn nothing_is_written_but_the_lease(&self, operator: &Operator, from: usize) -> Result<()> {
        throughout(secs(3), "no write but the Lease, and no mint", async || {
            let writes: Vec<_> = operator.proxy().requests().into_iter().skip(from).filter(is_news).collect();
            ensure!(writes.is_empty(), "{writes:#?}");
            self.has_minted(2)
        })
        .await
    }

    /// Judged by the order of the writes. The delay only makes the rotation last.
    async fn a_new_namespace_overtakes_a_rotation(&self, operator: &Operator) -> Result<()> {
        let (proxy, rotates) = (operator.proxy(), |it: &Request| writes_a_copy(it) && it.verb == "patch");
        let slowly = proxy.inject(rotates, Fault::Delay(millis(900)));
        self.rotate("second").await?;
        eventually("the rotation begins", async || {
            (proxy.count(rotates) > 0).then_some(()).context("no write")
        })
        .await?;
        let newcomer = self.w.namespace("newcomer").await?;
        eventually("the newcomer is served", async || self.w.login(&newcomer, NAME).await).await?;
        drop(slowly);
        self.settled(operator, NAMESPACES + 1).await?;

        let requests = proxy.requests();
        let served =
            requests.iter().position(|request| writes_a_copy(request) && request.namespace == newcomer);
        let overtaken = requests[served.context("no write")?..].iter().filter(|it| rotates(it)).count();
        ensure!(overtaken > 0, "the newcomer waited for the whole rotation");
        self.has_minted(3)
    }
}

fn is_news(request: &Request) -> bool {
    request.is_write() && request.resource != "leases"
}

/// A list of Secrets must be narrowed to regcred's own, unless it only asks where to start a watch.
fn other_peoples_secrets_were_never_listed(operator: &Operator) -> Result<()> {
    let mut lists = 0;
    for request in operator.proxy().requests().iter().filter(|request| request.resource == "secrets") {
        let query: Vec<&str> = request.query.split('&').collect();
        let has = |start: &str| query.iter().any(|parameter| parameter.starts_with(start));
        let only_ours = has("fieldSelector=metadata.name")
            || (has("labelSelector=regcred.dev") && !request.query.contains("%21"));
        let is_modest = match &*request.verb {
            "list" => only_ours || (query.contains(&"limit=1") && !has("continue=")),
            // A watch from nowhere begins with everything that there is.
            "watch" => only_ours || (has("resourceVersion=") && !query.contains(&"resourceVersion=0")),
            _ => request.name != FOREIGN,
        };
        ensure!(is_modest, "{request:?}");
        lists += usize::from(request.verb == "list");
    }
    ensure!(lists > 0, "the proxy saw no list of Secrets at all");
    Ok(())
}
